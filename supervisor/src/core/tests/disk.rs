//! What the store does, in maps.

use std::collections::{BTreeMap, BTreeSet};

use subvisor_protocol::job::SpoolId;
use subvisor_protocol::messages::Target;
use subvisor_protocol::{CallId, RunId, SessionName, Status, TaskId};

use crate::core::*;

const FIRST_ID: TaskId = TaskId(1);

#[derive(Default)]
pub struct Disk {
    pub rows: BTreeMap<RunId, Row>,
    pub debts: BTreeMap<RunId, Debt>,
    pub sessions: BTreeMap<SessionName, SessionState>,
    pub batches: BTreeMap<CallId, BatchState>,
    pub spools: BTreeSet<SpoolId>,
    pub is_full: bool,
    next_id: Option<TaskId>,
}

fn update<K: Ord, V>(map: &mut BTreeMap<K, V>, changes: Vec<(K, Option<V>)>) {
    for (key, value) in changes {
        match value {
            Some(value) => map.insert(key, value),
            None => map.remove(&key),
        };
    }
}

impl Disk {
    pub fn commit(&mut self, changes: Changes) -> bool {
        self.spools.retain(|spool| !changes.spent_spools.contains(spool));
        if self.is_full {
            return false;
        }
        for mut row in changes.rows {
            let record = &mut row.entry.record;
            record.delivered = self.rows.get(&record.run_id()).is_some_and(|old| old.entry.record.delivered);
            self.next_id = self.next_id.max(Some(record.id.next()));
            self.rows.insert(record.run_id(), row);
        }
        for (run, only_of) in changes.delivered {
            if let Some(record) = self.rows.get_mut(&run).map(|row| &mut row.entry.record) {
                record.delivered |=
                    record.status.is_terminal() && only_of.is_none_or(|session| session == record.session);
            }
        }
        update(&mut self.debts, changes.debts);
        update(&mut self.sessions, changes.sessions);
        update(&mut self.batches, changes.batches);
        true
    }

    pub fn find(&self, Target { task, run }: Target) -> Option<&Row> {
        let span = RunId { task, run: run.unwrap_or(0) }..=RunId { task, run: run.unwrap_or(u32::MAX) };
        self.rows.range(span).next_back().map(|(_, row)| row)
    }

    pub fn recall(&self, query: &Query) -> Vec<Row> {
        let of_call = self
            .rows
            .values()
            .filter(|row| query.call.is_some() && row.entry.plan.call.map(|(call, _)| call) == query.call);
        let by_key = query.keys.iter().filter_map(|(session, key)| {
            self.rows.values().rfind(|Row { entry: Entry { record, .. }, .. }| {
                let is_latest =
                    self.find(record.id.into()).is_some_and(|latest| latest.entry.record.run == record.run);
                is_latest
                    && record.status == Status::Completed
                    && record.session == *session
                    && record.key.as_ref() == Some(key)
            })
        });
        query
            .targets
            .iter()
            .filter_map(|&target| self.find(target))
            .chain(of_call)
            .chain(by_key)
            .cloned()
            .collect()
    }

    /// By age only.
    pub fn prune(&mut self, order: &Prune) -> Pruned {
        let ended = |task: TaskId| self.find(task.into()).and_then(|latest| latest.entry.record.ended_at);
        let is_old = |run: &RunId| {
            ended(run.task).is_some_and(|at| Some(at) < order.ended_before) && !order.keep.contains(&run.task)
        };
        let removed: Vec<_> = self.rows.keys().copied().filter(is_old).collect();
        let oldest =
            self.rows.keys().filter(|run| !removed.contains(run)).filter_map(|run| ended(run.task)).min();
        self.rows.retain(|run, _| !removed.contains(run));
        self.debts.retain(|run, _| !removed.contains(run));
        Pruned { removed, oldest, unfinished: false }
    }

    pub fn load(&mut self, rebooted: bool) -> Stored {
        let unfinished: Vec<_> = self
            .rows
            .values()
            .map(|row| row.entry.clone())
            .filter(|entry| !entry.record.status.is_terminal())
            .collect();
        self.spools.retain(|file| {
            unfinished.iter().any(|entry| entry.plan.spool.is_some_and(|place| place.file == *file))
        });
        Stored {
            first_id: FIRST_ID,
            next_id: self.next_id.unwrap_or(FIRST_ID),
            unfinished,
            debts: self.debts.clone().into_iter().collect(),
            sessions: self.sessions.clone().into_iter().collect(),
            batches: self.batches.clone().into_iter().collect(),
            rebooted,
        }
    }
}
