//! Questions that change nothing.

use std::time::Duration;

use subvisor_protocol::isolation::Isolation;
use subvisor_protocol::job::WorkerId;
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::messages::{Deadline, SupervisorStatus, Target, Vitals};
use subvisor_protocol::metrics::Metrics;
use subvisor_protocol::os::{ProcessId, Tag};
use subvisor_protocol::{Code, Error, Permissions, Record, Result, RunId, SessionName, Status, TaskId};

use super::task::Live;
use super::{Caller, Core, Row};

/// What a new task inherits from the task that it is nested in.
#[derive(Clone, Debug, Default)]
pub struct Context {
    /// Those of each task above it.
    pub limits: Vec<Limits>,
    pub permissions: Option<Permissions>,
    /// What a task or batch above it has a budget for.
    pub caps: Vec<Key>,
    pub parent: Option<(RunId, Isolation)>,
    /// How long a model's call will wait for the task, before it leaves it in the background.
    pub awaited_for: Option<Duration>,
}

/// A run in memory, as callers may see it.
pub struct Glance {
    pub row: Row,
    pub worker: Option<WorkerId>,
    pub program: Option<ProcessId>,
    pub deadline: Option<Deadline>,
}

impl Core {
    pub(super) fn in_memory(&self, target: Target) -> Option<&Live> {
        self.tasks.get(&target.task).filter(|task| target.run.is_none_or(|run| run == task.entry.record.run))
    }

    pub fn has_tasks(&self) -> bool {
        !self.tasks.is_empty()
    }

    /// When the oldest worker that has a task started.
    pub fn oldest_worker(&self) -> Option<u64> {
        self.staff.oldest()
    }

    /// The task that a process runs in, by its ancestors or, where the worker is dead, by its tag.
    pub fn task_around(&self, ancestors: &[ProcessId], tag: Option<Tag>) -> Option<TaskId> {
        ancestors
            .iter()
            .find_map(|&ancestor| self.staff.task_of(ancestor))
            .or_else(|| self.staff.task_tagged(tag?))
    }

    /// Where the next run of a task of `earlier` goes: its own session, for as long as that lasts.
    pub fn session_to_continue(&self, caller: &Caller, earlier: &SessionName) -> SessionName {
        if self.is_open(earlier) { earlier.clone() } else { caller.own_session() }
    }

    pub fn context(&self, session: &SessionName) -> Context {
        let above = || self.lineage(session.task());
        let batch_is_capped = |entry: &super::Entry| {
            entry.batch().and_then(|call| self.batches.get(&call)?.state.max_cost).is_some()
        };
        let is_capped = |key: &Key| {
            above().any(|entry| {
                entry.plan.limits.get(*key).is_some() || *key == Key::MaxCostUsd && batch_is_capped(entry)
            })
        };
        Context {
            limits: above().map(|entry| entry.plan.limits.clone()).collect(),
            permissions: above().filter_map(|entry| entry.plan.permissions).min(),
            caps: [Key::MaxCostUsd, Key::MaxTokens].into_iter().filter(is_capped).collect(),
            parent: above().next().map(|entry| (entry.record.run_id(), entry.plan.isolation.clone())),
            awaited_for: None,
        }
    }

    pub fn glance(&self, target: Target) -> Option<Glance> {
        let task = self.in_memory(target)?;
        let (visible, attempt) = (task.visible(), task.entry.attempt());
        let row = Row {
            entry: super::Entry { record: visible.record, ..task.entry.clone() },
            result: visible.result,
        };
        Some(Glance {
            row,
            worker: attempt.map(|held| held.worker),
            program: attempt.and_then(|held| held.program),
            deadline: self.deadline_of(&task.entry),
        })
    }

    /// The records in memory after `after` that the caller sees, by id.
    pub fn records<'a>(
        &'a self,
        caller: &'a Caller,
        after: Option<TaskId>,
    ) -> impl Iterator<Item = &'a Record> {
        let later = self.tasks.range(after.map_or(TaskId(0), TaskId::next)..);
        later.map(|(_, task)| task.visible_record()).filter(|record| caller.sees(&record.session))
    }

    pub(super) fn revise(&mut self, id: TaskId) {
        self.revision += 1;
        if let Some(task) = self.tasks.get_mut(&id) {
            task.revision = self.revision;
        }
    }

    pub fn revision(&self) -> u64 {
        self.revision
    }

    /// The first `most` tasks in memory to have changed after a revision, and the revision that they reach.
    pub fn changes(&self, caller: &Caller, after: u64, most: usize) -> (Vec<Vitals>, u64) {
        let is_news = |task: &&Live| task.revision > after && caller.sees(&task.entry.record.session);
        let mut changed: Vec<_> = self.tasks.values().filter(is_news).collect();
        changed.sort_unstable_by_key(|task| task.revision);
        let reached = changed.get(most).map_or(self.revision, |next| next.revision - 1);
        let vitals = |task: &Live| Vitals {
            record: task.visible_record().clone(),
            spent_below: task.entry.plan.spent_below,
            limits: task.entry.plan.limits.clone(),
            deadline: self.deadline_of(&task.entry),
        };
        (changed.into_iter().take(most).map(vitals).collect(), reached)
    }

    /// The worker of a running task that the caller sees, and the CPU time of what that has reaped.
    pub fn tree_of(&self, caller: &Caller, id: TaskId) -> Option<(ProcessId, u64)> {
        let entry =
            self.tasks.get(&id).map(|task| &task.entry).filter(|entry| caller.sees(&entry.record.session))?;
        Some((entry.attempt()?.worker.process, entry.record.cpu_ms.unwrap_or(0)))
    }

    /// For a run that is neither in memory nor in the store.
    pub fn not_found(&self, target: Target) -> Error {
        let id = target.task;
        if !(self.first_id..self.next_id).contains(&id) {
            return Error::unknown_task(id);
        }
        let limits = &self.settings.limits;
        let (age, size) = (limits.cite(Key::Retention), limits.cite(Key::MaxStoreBytes));
        Code::Expired.because(format!("{id} is no longer stored; {age} and {size}"))
    }

    pub(super) fn metrics(&self, caller: &Caller) -> Result<Metrics> {
        if caller.inside.is_some() {
            return Err(
                Code::NotPermitted.because("the metrics are of all sessions, which a task does not see")
            );
        }
        let sessions = self.list_sessions(&Caller { session: None, ..caller.clone() });
        let mut metrics = Metrics {
            version: env!("CARGO_PKG_VERSION").into(),
            sessions: sessions.len() as u64,
            undelivered: sessions.iter().map(|session| session.undelivered).sum(),
            is_storage_failing: self.journal.is_failing(),
            ..self.ended.clone()
        };
        for task in self.tasks.values().filter(|task| task.end.is_none()) {
            metrics.count(&task.entry.record, self.now.wall);
        }
        Ok(metrics)
    }

    pub(super) fn status(&self, caller: &Caller) -> SupervisorStatus {
        let count = |wanted: &[Status]| {
            self.records(caller, None).filter(|record| wanted.contains(&record.status)).count() as u64
        };
        SupervisorStatus {
            pid: self.lifecycle.pid,
            version: env!("CARGO_PKG_VERSION").into(),
            pending: count(&[Status::Pending]),
            running: count(&[Status::Running, Status::Stopping]),
        }
    }
}
