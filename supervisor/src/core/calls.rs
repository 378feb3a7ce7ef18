//! Connections: what each has asked, what it watches, and when it gets its answer.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::OwnedFd;
use std::time::Duration;

use subvisor_protocol::job::{MAX_UNREAD_MESSAGES, Order};
use subvisor_protocol::messages::{Accepted, Control, MAX_MESSAGE_BYTES, Reply, Target, Until};
use subvisor_protocol::units::show_size;
use subvisor_protocol::{Code, Error, Reason, Result, RunId, Status, Task, TaskId};
use subvisor_worker::runner;

use super::storing::Then;
use super::time::Timer;
use super::{Answer, Ask, Caller, ConnId, Core, Effect, MAX_REPLY_BYTES, Query, Row};

pub const MAX_RESULTS_IN_REPLY: usize = 256;
/// A background start returns with its pid, unless that takes longer than this.
const START_PATIENCE: Duration = Duration::from_millis(500);

pub struct Conn {
    pub caller: Caller,
    /// `None` once its latest question is answered.
    pub waiting: Option<Waiting>,
    /// The store is being read for it.
    pub recalling: bool,
    /// The runs that the latest reading was for.
    recalled: Vec<RunId>,
    pub out_of_time: bool,
    pub watch: Option<Watch>,
    /// Results that were set aside for its call on an earlier connection.
    pub to_repeat: Vec<RunId>,
}

pub enum Waiting {
    /// To be asked again with the store's rows.
    Rows(Ask),
    /// For a commit or a worker.
    Elsewhere,
    Start(Accepted),
    Next {
        most: usize,
    },
    Join,
    Output(TaskId, u64),
}

pub struct Watch {
    until: Until,
    awaited: BTreeSet<RunId>,
    pub ready: VecDeque<RunId>,
}

impl Core {
    pub(super) fn ask(&mut self, caller: Caller, ask: Ask) {
        // A kept connection goes on to another call, and owes the last one nothing.
        if self.conns.get(&caller.conn).is_some_and(|conn| conn.caller.call != caller.call) {
            self.drop_conn(caller.conn);
        }
        let is_first = !self.conns.contains_key(&caller.conn);
        let conn = self.conns.entry(caller.conn).or_insert_with(|| Conn {
            caller: caller.clone(),
            waiting: None,
            recalling: false,
            recalled: Vec::new(),
            out_of_time: false,
            watch: None,
            to_repeat: Vec::new(),
        });
        (conn.caller, conn.waiting, conn.out_of_time) = (caller.clone(), Some(Waiting::Elsewhere), false);
        if let Ask::Control(Control::Join { .. }, _) = ask {
            self.begin_join(&caller, is_first);
        }
        // A stop must not wait for the store, so what is in memory is stopped before anything is read.
        if let Ask::Control(Control::Stop { targets: Some(ids), grace }, _) = &ask {
            self.stop_for(&caller, ids, *grace);
        }
        match self.query_for(&caller, &ask) {
            Some(query) => {
                self.wait(caller.conn, Waiting::Rows(ask), None);
                self.recall(caller.conn, query);
            }
            None => self.decide(&caller, ask, &[]),
        }
    }

    fn query_for(&self, caller: &Caller, ask: &Ask) -> Option<Query> {
        let targets: Vec<Target> = match ask {
            Ask::Admit(admission) => return admission.query(caller),
            Ask::Control(Control::Watch { targets, .. }, _) => targets.clone(),
            Ask::Control(Control::Stop { targets: Some(ids), .. }, _) => {
                ids.iter().map(|&id| id.into()).collect()
            }
            Ask::Control(Control::Send { task, .. }, _) => vec![(*task).into()],
            Ask::Control(..) | Ask::Output(..) => return None,
        };
        // All of them: one that is in memory now may have left by the time the rows are here.
        targets
            .iter()
            .any(|&target| self.in_memory(target).is_none())
            .then(|| Query { targets, ..Query::default() })
    }

    fn recall(&mut self, id: ConnId, query: Query) {
        self.conns.entry(id).and_modify(|conn| conn.recalling = true);
        self.effects.push(Effect::Recall(id, query));
    }

    pub(super) fn recalled(&mut self, id: ConnId, rows: Result<Vec<Row>>) {
        let Some(conn) = self.conns.get_mut(&id) else { return };
        conn.recalling = false;
        let caller = conn.caller.clone();
        match (conn.waiting.replace(Waiting::Elsewhere), rows) {
            (Some(Waiting::Rows(ask)), Ok(rows)) => self.decide(&caller, ask, &rows),
            (waiting, Ok(rows)) => {
                let is_join = matches!(waiting, Some(Waiting::Join));
                conn.waiting = waiting;
                if is_join { self.serve_join(id, Some(rows)) } else { self.serve_next(id, Some(rows)) }
            }
            (waiting, Err(error)) => {
                self.discard(waiting);
                self.refuse(id, error);
            }
        }
    }

    fn decide(&mut self, caller: &Caller, ask: Ask, rows: &[Row]) {
        let outcome = match ask {
            Ask::Admit(admission) => return self.admit(caller, admission, rows),
            Ask::Control(control, streams) => self.control(caller, control, streams, rows),
            Ask::Output(task, seen) => {
                self.wait(caller.conn, Waiting::Output(task, seen), None);
                match self.tasks.get_mut(&task) {
                    Some(live) => live.watchers.push(caller.conn),
                    None => self.reply(caller.conn, Reply::Done),
                }
                return self.tell_watchers(task);
            }
        };
        outcome.unwrap_or_else(|error| self.refuse(caller.conn, error));
    }

    fn control(
        &mut self,
        caller: &Caller,
        control: Control,
        streams: Vec<OwnedFd>,
        rows: &[Row],
    ) -> Result<()> {
        let conn = caller.conn;
        match control {
            Control::Watch { targets, until } => {
                let runs = self.locate_all(caller, targets, rows)?;
                self.begin_watch(caller, runs.clone(), until, streams);
                self.reply(conn, Reply::Watching(runs));
            }
            Control::Stop { targets, grace } => {
                let unfinished = || {
                    self.sessions
                        .iter()
                        .filter(|(name, _)| caller.sees(name))
                        .flat_map(|(_, session)| &session.unfinished)
                };
                let ids = targets
                    .unwrap_or_else(|| unfinished().copied().collect::<BTreeSet<_>>().into_iter().collect());
                let runs = self.locate_all(caller, ids.iter().map(|&id| id.into()).collect(), rows)?;
                self.stop_for(caller, &ids, grace);
                self.begin_watch(caller, runs.clone(), Until::Ended, Vec::new());
                self.reply_once_stored(conn, Reply::Watching(runs));
            }
            Control::Next { timeout, most } => {
                self.wait(
                    conn,
                    Waiting::Next { most: (most as usize).clamp(1, MAX_RESULTS_IN_REPLY) },
                    timeout,
                );
                self.serve_next(conn, None);
            }
            Control::Join { timeout } => {
                self.wait(conn, Waiting::Join, timeout);
                self.serve_join(conn, None);
            }
            Control::Acknowledge(runs) => self.acknowledge(caller, runs),
            Control::Send { task, text } => {
                self.locate_all(caller, vec![task.into()], rows)?;
                self.send(caller, task, text, rows)?;
            }
            Control::EndTurn => self.end_turn(caller).map(|reply| self.reply_once_stored(conn, reply))?,
            Control::OpenSession => {
                self.own_session(caller).map(|reply| self.reply_once_stored(conn, reply))?
            }
            Control::EndSession { name, owner_died } => {
                self.end_session(caller, &name, owner_died)
                    .map(|reply| self.reply_once_stored(conn, reply))?;
            }
            Control::Sessions => self.reply(conn, Reply::Sessions(self.list_sessions(caller))),
            Control::Status => self.reply(conn, Reply::Status(self.status(caller))),
        }
        Ok(())
    }

    fn stop_for(&mut self, caller: &Caller, ids: &[TaskId], grace: Option<Duration>) {
        let verdict = Reason::Stopped.because("It was stopped on request.");
        // Children first, so that one which was named itself gives this as its reason.
        for &id in ids.iter().rev() {
            if self.tasks.get(&id).is_some_and(|task| caller.sees(&task.entry.record.session)) {
                self.stop(id, &verdict, grace);
            }
        }
    }

    fn send(&mut self, caller: &Caller, id: TaskId, text: String, rows: &[Row]) -> Result<()> {
        let entry = self.tasks.get(&id).map(|task| &task.entry).or(rows.first().map(|row| &row.entry));
        if !entry
            .and_then(|entry| entry.candidate())
            .is_some_and(|agent| runner::definition(agent.runner).takes_messages)
        {
            return Err(
                Code::Unsupported.because(format!("{id} takes no messages; only some runners' agents do"))
            );
        }
        if text.len() > MAX_MESSAGE_BYTES {
            let max = show_size(MAX_MESSAGE_BYTES as u64);
            return Err(
                Code::TooLarge.because(format!("a message holds at most {max}; name a file in it instead"))
            );
        }
        let task = self
            .tasks
            .get_mut(&id)
            .filter(|task| task.entry.record.status <= Status::Running && task.end.is_none());
        let ended = || {
            Code::InvalidInput.because(format!("{id} is no longer running; use `continue` once it has ended"))
        };
        let task = task.ok_or_else(ended)?;
        let waits = || Code::Busy.because(format!("{id} has not started; use `wait --until running` first"));
        let attempt = task
            .entry
            .attempt()
            .filter(|held| held.contact != super::task::Contact::Uncleared)
            .ok_or_else(waits)?;
        if attempt.concluded {
            return Err(ended());
        }
        if attempt.messages_waiting + task.messages.len() >= MAX_UNREAD_MESSAGES {
            return Err(Code::Busy
                .because(format!("{id} has {MAX_UNREAD_MESSAGES} messages unread; try again later")));
        }
        let worker = attempt.worker;
        task.messages.push((caller.call, caller.conn, text.clone()));
        self.order(worker, Order::Message(caller.call, text));
        Ok(())
    }

    fn locate_all(&self, caller: &Caller, targets: Vec<Target>, rows: &[Row]) -> Result<Vec<RunId>> {
        let stored: BTreeMap<_, _> =
            rows.iter().map(|row| (row.entry.record.run_id(), &row.entry.record)).collect();
        let locate = |target: Target| {
            let runs = |run| RunId { task: target.task, run };
            let range = runs(target.run.unwrap_or(0))..=runs(target.run.unwrap_or(u32::MAX));
            let record = self
                .in_memory(target)
                .map(|task| &task.entry.record)
                .or(stored.range(range).next_back().map(|(_, record)| *record));
            match record {
                Some(record) if caller.sees(&record.session) => Ok(record.run_id()),
                Some(_) => Err(Error::unknown_task(target.task)),
                None => Err(self.not_found(target)),
            }
        };
        targets.into_iter().map(locate).collect()
    }

    pub(super) fn begin_watch(
        &mut self,
        caller: &Caller,
        runs: Vec<RunId>,
        until: Until,
        mut streams: Vec<OwnedFd>,
    ) {
        let (mut watch, mut seen) =
            (Watch { until, awaited: BTreeSet::new(), ready: VecDeque::new() }, BTreeSet::new());
        for run in runs.into_iter().filter(|run| seen.insert(*run)) {
            if until == Until::Delivered {
                self.claim(caller, run);
            }
            let live = self.tasks.get_mut(&run.task).filter(|task| task.entry.record.run == run.run);
            let Some(task) = live.filter(|task| !has_reached(task.visible_record().status, until)) else {
                watch.ready.push_back(run);
                continue;
            };
            task.watchers.push(caller.conn);
            watch.awaited.insert(run);
            let plan = &task.entry.plan;
            if plan.needs_streams
                && task.entry.attempt().is_none()
                && plan.call.is_some_and(|(call, _)| call == caller.call)
                && !streams.is_empty()
            {
                task.streams = std::mem::take(&mut streams);
                self.enqueue(run.task);
            }
        }
        self.conns.entry(caller.conn).and_modify(|conn| conn.watch = Some(watch));
    }

    /// The tasks are stored.
    pub(super) fn accept(&mut self, conn: ConnId, accepted: Vec<Accepted>, foreground: bool) {
        if let [only] = accepted[..]
            && let Some(task) =
                self.tasks.get_mut(&only.run.task).filter(|task| !foreground && task.slot.is_some())
        {
            task.watchers.push(conn);
            self.wait(conn, Waiting::Start(only), Some(START_PATIENCE));
            return self.tell_watchers(only.run.task);
        }
        self.reply(conn, Reply::Accepted(accepted));
    }

    /// Answers those who waited for what has happened to the task.
    pub(super) fn tell_watchers(&mut self, id: TaskId) {
        let Some(task) = self.tasks.get_mut(&id).filter(|task| !task.watchers.is_empty()) else { return };
        let record = task.visible_record();
        let (run, status, bytes) = (record.run_id(), record.status, record.output_bytes);
        let mut still_waiting = Vec::new();
        for watcher in std::mem::take(&mut task.watchers) {
            let Some(conn) = self.conns.get_mut(&watcher) else { continue };
            match (&conn.waiting, conn.watch.as_mut().filter(|watch| watch.awaited.contains(&run))) {
                (_, Some(watch)) if has_reached(status, watch.until) => {
                    watch.awaited.remove(&run);
                    watch.ready.push_back(run);
                    if watch.until == Until::Delivered {
                        let caller = conn.caller.clone();
                        self.claim(&caller, run);
                    }
                    self.serve_next(watcher, None);
                }
                (&Some(Waiting::Start(only)), _)
                    if only.run == run && has_reached(status, Until::Running) =>
                {
                    self.reply(watcher, Reply::Accepted(vec![only]));
                }
                (&Some(Waiting::Output(of, seen)), _)
                    if of == id && (seen != bytes || status.is_terminal()) =>
                {
                    self.reply(watcher, Reply::Done);
                }
                (_, Some(_)) | (Some(Waiting::Start(_) | Waiting::Output(..)), _) => {
                    still_waiting.push(watcher)
                }
                _ => {}
            }
        }
        self.tasks.entry(id).and_modify(|task| task.watchers.extend(still_waiting));
    }

    fn serve_next(&mut self, id: ConnId, rows: Option<Vec<Row>>) {
        let Some(conn) = self.conns.get(&id).filter(|conn| !conn.recalling) else { return };
        let Some(Waiting::Next { most }) = conn.waiting else { return };
        let wanted: Vec<_> = conn.watch.iter().flat_map(|watch| &watch.ready).take(most).copied().collect();
        if wanted.is_empty()
            && !conn.out_of_time
            && conn.watch.as_ref().is_some_and(|watch| !watch.awaited.is_empty())
        {
            return;
        }
        let Some(tasks) = self.gather(id, &wanted, rows) else { return };
        if let Some(watch) = self.conns.get_mut(&id).and_then(|conn| conn.watch.as_mut()) {
            watch.ready.drain(..tasks.len());
        }
        self.reply(id, Reply::Tasks(tasks));
    }

    /// The first of these runs, as many as are at hand and fit into a reply. `None` where the store
    /// must be read first, or the caller was refused.
    pub(super) fn gather(
        &mut self,
        id: ConnId,
        wanted: &[RunId],
        rows: Option<Vec<Row>>,
    ) -> Option<Vec<Task>> {
        let was_asked_for = rows.is_some() && self.conns.get(&id)?.recalled.first() == wanted.first();
        let mut rows: BTreeMap<_, _> =
            rows.into_iter().flatten().map(|row| (row.entry.record.run_id(), row)).collect();
        let (mut tasks, mut bytes) = (Vec::new(), 0);
        for &run in wanted {
            let task = self
                .in_memory(run.into())
                .map(|task| task.visible())
                .or_else(|| rows.remove(&run).map(Task::from));
            let Some(task) = task.filter(|_| bytes < MAX_REPLY_BYTES) else { break };
            bytes += task.result.as_ref().map_or(0, |result| result.text.len());
            tasks.push(task);
        }
        match wanted.first() {
            Some(&missing) if tasks.is_empty() && was_asked_for => {
                self.refuse(id, self.not_found(missing.into()));
                self.cancel_debt(missing);
            }
            Some(_) if tasks.is_empty() => {
                self.conns.get_mut(&id)?.recalled = wanted.into();
                self.recall(
                    id,
                    Query {
                        targets: wanted.iter().map(|&run| run.into()).collect(),
                        with_results: true,
                        ..Query::default()
                    },
                );
            }
            _ => return Some(tasks),
        }
        None
    }

    fn wait(&mut self, id: ConnId, waiting: Waiting, timeout: Option<Duration>) {
        self.conns.entry(id).and_modify(|conn| conn.waiting = Some(waiting));
        self.timers.set(Timer::Call(id), timeout.map(|timeout| self.now.tick + timeout));
    }

    pub(super) fn give_up(&mut self, id: ConnId) {
        let Some(conn) = self.conns.get_mut(&id) else { return };
        conn.out_of_time = true;
        match conn.waiting {
            Some(Waiting::Start(only)) => self.reply(id, Reply::Accepted(vec![only])),
            Some(Waiting::Join) => self.serve_join(id, None),
            _ => self.serve_next(id, None),
        }
    }

    pub(super) fn reply(&mut self, id: ConnId, reply: Reply) {
        self.stop_waiting(id);
        if self.conns.get_mut(&id).and_then(|conn| conn.waiting.take()).is_some() {
            self.effects.push(Effect::Answer(id, Answer::Reply(reply)));
        }
    }

    pub(super) fn reply_once_stored(&mut self, id: ConnId, reply: Reply) {
        self.stop_waiting(id);
        self.wait(id, Waiting::Elsewhere, None);
        self.journal.then(Then::Reply(id, reply));
    }

    pub(super) fn refuse(&mut self, id: ConnId, error: Error) {
        self.reply(id, Reply::Refused(error));
    }

    fn stop_waiting(&mut self, id: ConnId) {
        self.timers.set(Timer::Call(id), None);
        if let Some(conn) = self.conns.get(&id).filter(|conn| matches!(conn.waiting, Some(Waiting::Join))) {
            self.joins.remove(&(conn.caller.own_session(), id));
        }
    }

    pub(super) fn hang_up(&mut self, id: ConnId) {
        // Where the caller's process cannot be watched, its connection stands in for it.
        if let Some(Caller { call, process: None, .. }) =
            self.drop_conn(id).filter(|conn| conn.watch.is_some()).map(|conn| conn.caller)
        {
            let verdict = Reason::OwnerGone.because("The caller that owned it hung up.");
            self.stop_where(|entry| entry.plan.call.is_some_and(|(own, _)| own == call), &verdict);
        }
    }

    fn drop_conn(&mut self, id: ConnId) -> Option<Conn> {
        self.stop_waiting(id);
        let mut conn = self.conns.remove(&id)?;
        let followed = if let Some(Waiting::Output(task, _)) = conn.waiting { Some(task) } else { None };
        for task in conn.watch.iter().flat_map(|watch| &watch.awaited).map(|run| run.task).chain(followed) {
            self.tasks.entry(task).and_modify(|task| task.watchers.retain(|watcher| *watcher != id));
        }
        self.discard(conn.waiting.take());
        // The same call may be back on another connection already.
        let call = conn.caller.call;
        if self.conns.values().all(|other| other.caller.call != call) {
            self.release_claims(|reader| reader.call == call);
        }
        Some(conn)
    }

    /// A submission that is never decided must not leave its caller's environment on disk.
    fn discard(&mut self, waiting: Option<Waiting>) {
        if let Some(Waiting::Rows(Ask::Admit(admission))) = waiting {
            self.journal.spent_spools(admission.spool());
        }
    }
}

fn has_reached(status: Status, until: Until) -> bool {
    status.is_terminal() || until == Until::Running && status != Status::Pending
}
