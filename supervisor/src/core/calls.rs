//! Connections: what each has asked, and when it gets its answer.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::time::Duration;

use subvisor_protocol::messages::{Accepted, Control, Reply, Target, Until};
use subvisor_protocol::{Error, Reason, Result, RunId, TaskId};

use super::storing::Then;
use super::time::Timer;
use super::watches::Watch;
use super::{Answer, Ask, Caller, ConnId, Core, Effect, Query, Row};

pub const MAX_RESULTS_IN_REPLY: usize = 256;

pub struct Conn {
    pub caller: Caller,
    /// `None` once its latest question is answered.
    pub waiting: Option<Waiting>,
    /// The store is being read for it.
    pub recalling: bool,
    /// The runs that the latest reading was for.
    pub recalled: Vec<RunId>,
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
    /// For something to join, or for nothing to be owed.
    Finish,
    Output(TaskId, u64),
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
        conn.caller = caller.clone();
        conn.waiting = Some(Waiting::Elsewhere);
        conn.out_of_time = false;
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
            Ask::Control(Control::Send { task, .. } | Control::Set { task, .. }, _) => vec![(*task).into()],
            Ask::Control(..) | Ask::Output(..) => return None,
        };
        // All of them: one that is in memory now may have left by the time the rows are here.
        targets
            .iter()
            .any(|&target| self.in_memory(target).is_none())
            .then(|| Query { targets, ..Query::default() })
    }

    pub(super) fn recall(&mut self, id: ConnId, query: Query) {
        if let Some(conn) = self.conns.get_mut(&id) {
            conn.recalling = true;
        }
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
        if let Err(error) = outcome {
            self.refuse(caller.conn, error);
        }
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
                let most = (most as usize).clamp(1, MAX_RESULTS_IN_REPLY);
                self.wait(conn, Waiting::Next { most }, timeout);
                self.serve_next(conn, None);
            }
            Control::Join { timeout } => {
                self.wait(conn, Waiting::Join, timeout);
                self.serve_join(conn, None);
            }
            Control::Acknowledge(runs) => self.acknowledge(caller, runs),
            Control::GiveBack(runs) => self.give_back(caller, runs),
            Control::Settled(runs) => self.reply(conn, Reply::Settled(self.settled(caller, runs))),
            Control::Send { task, text } => {
                self.locate_all(caller, vec![task.into()], rows)?;
                self.send(caller, task, text, rows)?;
            }
            Control::Set { task, limits } => {
                caller.check_is_operator()?;
                self.locate_all(caller, vec![task.into()], rows)?;
                self.set_limits(task, &limits)?;
                self.reply_once_stored(conn, Reply::Done);
            }
            Control::EndTurn => {
                let reply = self.end_turn(caller)?;
                self.reply_once_stored(conn, reply);
            }
            Control::FinishTurn { timeout } => {
                self.wait(conn, Waiting::Finish, Some(timeout));
                self.joins.insert((caller.own_session(), conn));
                self.serve_finish(conn);
            }
            Control::Standing => self.reply(conn, Reply::Standing(self.standing(&caller.own_session()))),
            Control::Serve { host, hosting } => self.serve_host(caller, host, hosting),
            Control::NoteRequest(id) => {
                self.note_request(&caller.own_session(), Some(id));
                self.reply(conn, Reply::Done);
            }
            Control::BeginRequest(id) => self.begin_request(caller, id)?,
            Control::FindSession { thread, hosts } => {
                let found = self.find_session(caller, thread, &hosts);
                self.reply(conn, found.map_or(Reply::Done, Reply::Session));
            }
            Control::OpenSession => {
                let reply = self.open_owned_session(caller)?;
                self.reply_once_stored(conn, reply);
            }
            Control::EndSession { name, owner_died } => {
                let reply = self.end_session(caller, &name, owner_died)?;
                self.reply_once_stored(conn, reply);
            }
            Control::Sessions => self.reply(conn, Reply::Sessions(self.list_sessions(caller))),
            Control::Metrics => self.reply(conn, Reply::Metrics(self.metrics(caller)?)),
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

    pub(super) fn wait(&mut self, id: ConnId, waiting: Waiting, timeout: Option<Duration>) {
        if let Some(conn) = self.conns.get_mut(&id) {
            conn.waiting = Some(waiting);
        }
        self.timers.set(Timer::Call(id), timeout.map(|timeout| self.now.tick + timeout));
    }

    pub(super) fn give_up(&mut self, id: ConnId) {
        let Some(conn) = self.conns.get_mut(&id) else { return };
        conn.out_of_time = true;
        match conn.waiting {
            Some(Waiting::Start(only)) => self.reply(id, Reply::Accepted(vec![only])),
            Some(Waiting::Join) => self.serve_join(id, None),
            Some(Waiting::Finish) => self.serve_finish(id),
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
        if let Some(conn) =
            self.conns.get(&id).filter(|conn| matches!(conn.waiting, Some(Waiting::Join | Waiting::Finish)))
        {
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
            if let Some(task) = self.tasks.get_mut(&task) {
                task.watchers.retain(|watcher| *watcher != id);
            }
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
