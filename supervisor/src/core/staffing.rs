//! Workers: keeping a few warm, hiring more, and handing each its job.

use std::collections::{BTreeMap, VecDeque};

use subvisor_protocol::job::{Job, Order, Source, WorkerId};
use subvisor_protocol::limits::Key;
use subvisor_protocol::os::{ProcessId, Tag};
use subvisor_protocol::{TaskId, TaskResult};

use super::storing::Then;
use super::task::{Attempt, Contact};
use super::{Core, Effect, State};

/// Enough for two tasks at a time to follow each other with no fork between them.
const MAX_IDLE: usize = 4;
/// A burst of starts must not starve the tasks that already run.
const MAX_HIRING: usize = 8;

#[derive(Default)]
pub struct Staff {
    /// Tasks that have a slot and wait for a worker.
    pub granted: VecDeque<TaskId>,
    pub idle: Vec<WorkerId>,
    hiring: usize,
    /// Keep one worker ready. Off until the first task, and after a hire has failed.
    pub wants_spare: bool,
    busy: BTreeMap<ProcessId, (Tag, TaskId)>,
    /// Their endings are on the way to the store; true for one that can then be used again.
    finishing: BTreeMap<WorkerId, bool>,
}

impl Staff {
    pub fn task_of(&self, worker: ProcessId) -> Option<TaskId> {
        self.busy.get(&worker).map(|(_, task)| *task)
    }

    pub fn oldest(&self) -> Option<u64> {
        self.busy.keys().map(|worker| worker.started).min()
    }

    pub fn task_tagged(&self, tag: Tag) -> Option<TaskId> {
        self.busy.values().find(|(own, _)| *own == tag).map(|(_, task)| *task)
    }

    pub fn put_on(&mut self, worker: WorkerId, task: TaskId) {
        self.busy.insert(worker.process, (worker.tag, task));
    }

    pub fn is_finishing(&self, worker: WorkerId) -> bool {
        self.finishing.contains_key(&worker)
    }
}

impl Core {
    pub(super) fn order(&mut self, worker: WorkerId, order: Order) {
        self.effects.push(Effect::Order(worker, order, Vec::new()));
    }

    pub(super) fn staff_up(&mut self) {
        while let Some(&id) = self.staff.granted.front() {
            match self.waiting_source(id) {
                Some(_) if !self.furnish(id) => {}
                Some(_) if self.staff.idle.is_empty() => break,
                Some(source) => self.assign(id, source),
                None => {}
            }
            self.staff.granted.pop_front();
        }
        let staff = &mut self.staff;
        let returning =
            staff.finishing.values().filter(|reusable| **reusable && !self.journal.is_failing()).count();
        let wanted = staff.granted.len() + usize::from(staff.wants_spare);
        while staff.idle.len() + returning + staff.hiring < wanted && staff.hiring < MAX_HIRING {
            staff.hiring += 1;
            self.effects.push(Effect::Hire);
        }
        for worker in staff.idle.split_off(staff.idle.len().min(MAX_IDLE)) {
            self.order(worker, Order::Dismiss);
        }
    }

    /// `None` for a task that was stopped after it got its slot.
    fn waiting_source(&self, id: TaskId) -> Option<Source> {
        let task = self.tasks.get(&id).filter(|task| task.slot.is_some())?;
        task.entry
            .plan
            .spool
            .filter(|_| matches!(task.entry.state, State::Pending { .. }))
            .map(Source::Spooled)
    }

    /// Gives an idle worker the job. It is told to go only once the store knows who has it.
    pub(super) fn assign(&mut self, id: TaskId, source: Source) {
        let Some((task, worker)) = self.tasks.get_mut(&id).zip(self.staff.idle.pop()) else { return };
        let entry = &mut task.entry;
        entry.record.worker_pid = Some(worker.process.pid);
        let earlier = match &mut entry.state {
            State::Pending { earlier, .. } => std::mem::take(earlier),
            _ => TaskResult::default(),
        };
        entry.state = State::Held(Box::new(Attempt {
            earlier,
            worker,
            program: None,
            stop: None,
            began: self.now.tick,
            reported: self.now.tick,
            progress: None,
            pulse: None,
            frozen_since: None,
            concluded: false,
            killing: false,
            notes_seen: 0,
            cost_cap: entry.plan.limits.get(Key::MaxCostUsd),
            contact: Contact::Uncleared,
            messages_waiting: 0,
        }));
        let (attempt, plan) = (entry.attempt_id(), &entry.plan);
        let job = Job {
            id: attempt,
            source,
            program: plan.candidate,
            has_fallback: plan.has_fallback(),
            is_attended: plan.owner.is_some(),
            limits: plan.limits.clone(),
            tally: entry.tally(),
        };
        self.effects.push(Effect::Order(
            worker,
            Order::Prepare(job.into()),
            std::mem::take(&mut task.streams),
        ));
        self.staff.put_on(worker, id);
        self.journal.task(id);
        self.journal.then(Then::Go(worker));
        self.rearm(id);
    }

    pub(super) fn hired(&mut self, worker: Result<WorkerId, String>) {
        self.staff.hiring = self.staff.hiring.saturating_sub(1);
        match worker {
            Ok(worker) => {
                self.watch_process(worker.process);
                self.staff.idle.push(worker);
            }
            Err(why) => {
                self.staff.wants_spare = false;
                // One failure costs one task, so that a machine out of processes is not asked for ever.
                if let Some(id) =
                    self.staff.granted.pop_front().filter(|&id| self.waiting_source(id).is_some())
                {
                    self.fail_to_start(id, format!("Cannot start a worker: {why}."));
                }
            }
        }
    }

    /// Takes a worker off its task. It keeps the ending until the store has it too.
    pub(super) fn relieve(&mut self, worker: WorkerId, reusable: bool) {
        self.staff.busy.remove(&worker.process);
        self.staff.finishing.insert(worker, reusable);
        self.journal.then(Then::Release(worker));
    }

    pub(super) fn release(&mut self, worker: WorkerId) {
        match self.staff.finishing.remove(&worker) {
            Some(true) => {
                self.order(worker, Order::Release);
                self.staff.idle.push(worker);
            }
            Some(false) => self.order(worker, Order::Dismiss),
            None => {}
        }
    }

    /// A worker with no job exits when its link breaks, and one with a job comes back.
    pub(super) fn unlinked(&mut self, worker: WorkerId) {
        self.retire(worker.process);
    }

    pub(super) fn retire(&mut self, process: ProcessId) {
        self.staff.idle.retain(|worker| worker.process != process);
        for (worker, reusable) in &mut self.staff.finishing {
            *reusable &= worker.process != process;
        }
    }
}
