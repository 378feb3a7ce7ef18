//! The exchange with the worker that holds an attempt: telling it to go, catching it up, and
//! hearing that it has ended.

use subvisor_protocol::TaskId;
use subvisor_protocol::job::{AttemptId, Ending, Order, WorkerId};

use super::task::Contact;
use super::{Core, Effect};

impl Core {
    /// The task that this worker holds, unless the worker is already given up on.
    fn task_held_by(&self, worker: WorkerId) -> Option<TaskId> {
        let id = self.staff.task_of(worker.process)?;
        let attempt = self.tasks.get(&id)?.entry.attempt()?;
        (attempt.worker == worker && !matches!(attempt.contact, Contact::Lost { .. })).then_some(id)
    }

    /// As [`Self::task_held_by`], if it is this attempt that the worker speaks of.
    pub(super) fn task_meant_by(&self, worker: WorkerId, attempt: Option<AttemptId>) -> Option<TaskId> {
        self.task_held_by(worker).filter(|id| Some(self.tasks[id].entry.attempt_id()) == attempt)
    }

    /// The store knows who holds the job.
    pub(super) fn clear_to_go(&mut self, worker: WorkerId) {
        let Some(id) = self.task_held_by(worker) else { return };
        if let Some(attempt) = self.tasks.get_mut(&id).and_then(|task| task.entry.attempt_mut()) {
            attempt.contact = Contact::Heard(self.now.tick);
        }
        self.send_orders(id);
        self.rearm(id);
    }

    /// Says all that the worker should know by now. It ignores what it has heard before.
    pub(super) fn send_orders(&mut self, id: TaskId) {
        let Some(task) = self.tasks.get(&id) else { return };
        let Some(attempt) = task.entry.attempt() else { return };
        let order = match (&attempt.stop, attempt.contact) {
            (_, Contact::Lost { .. }) | (None, Contact::Uncleared) => return,
            (Some(stop), _) => {
                Order::Stop { verdict: stop.verdict.clone(), grace: stop.grace_left(self.now.tick) }
            }
            (None, _) => Order::Go,
        };
        let messages = task.messages.iter().map(|(call, _, text)| Order::Message(*call, text.clone()));
        let limits = task.entry.plan.is_adjusted.then(|| Order::Limits(task.entry.plan.limits.clone()));
        let orders = limits.into_iter().chain([order]).chain(messages);
        self.effects.extend(orders.map(|order| Effect::Order(attempt.worker, order, Vec::new())));
    }

    pub(super) fn rejoined(&mut self, worker: WorkerId, holding: Option<AttemptId>) {
        self.retire(worker.process);
        match self.task_meant_by(worker, holding) {
            Some(id) => self.send_orders(id),
            None if self.staff.is_finishing(worker) => {}
            // Its job was never stored, or its ending already is.
            None => self.order(worker, Order::Dismiss),
        }
    }

    pub(super) fn attempt_ended(&mut self, worker: WorkerId, ending: Ending) {
        if let Some(id) = self.task_meant_by(worker, ending.report.of) {
            self.relieve(worker, ending.reusable);
            self.take_ending(id, ending);
        }
    }

    pub(super) fn take_ending(&mut self, id: TaskId, mut ending: Ending) {
        let report = std::mem::take(&mut ending.report);
        let verdict = report.verdict.clone();
        let tally = self.absorb(id, report);
        let stop = self.tasks.get(&id).and_then(|task| task.entry.attempt()?.stop.clone());
        self.after_attempt(id, stop.map(|stop| stop.verdict).or(verdict), ending, tally);
    }
}
