//! Connections that wait for runs to start, print or end.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::OwnedFd;
use std::time::Duration;

use subvisor_protocol::messages::{Accepted, Reply, Until};
use subvisor_protocol::{RunId, Status, Task, TaskId};

use super::calls::Waiting;
use super::{Caller, ConnId, Core, MAX_REPLY_BYTES, Query, Row};

/// A background start returns with its pid, unless that takes longer than this.
const START_PATIENCE: Duration = Duration::from_millis(500);

pub struct Watch {
    until: Until,
    pub awaited: BTreeSet<RunId>,
    pub ready: VecDeque<RunId>,
}

fn has_reached(status: Status, until: Until) -> bool {
    status.is_terminal() || until == Until::Running && status != Status::Pending
}

impl Core {
    pub(super) fn begin_watch(
        &mut self,
        caller: &Caller,
        runs: Vec<RunId>,
        until: Until,
        mut streams: Vec<OwnedFd>,
    ) {
        let mut watch = Watch { until, awaited: BTreeSet::new(), ready: VecDeque::new() };
        let mut seen = BTreeSet::new();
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
        if let Some(conn) = self.conns.get_mut(&caller.conn) {
            conn.watch = Some(watch);
        }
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
        if let Some(task) = self.tasks.get_mut(&id) {
            task.watchers.extend(still_waiting);
        }
    }

    pub(super) fn serve_next(&mut self, id: ConnId, rows: Option<Vec<Row>>) {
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
}
