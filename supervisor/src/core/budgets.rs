//! Spending that rolls up: to every ancestor of a task, and to the batches that they belong to.

use serde::{Deserialize, Serialize};
use subvisor_protocol::job::{Tally, Verdict};
use subvisor_protocol::units::Usd;
use subvisor_protocol::{CallId, Reason, TaskId, Usage};

use super::{Core, Entry, State};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BatchState {
    pub jobs: Option<u64>,
    pub max_cost: Option<Usd>,
    pub spent: Usage,
}

pub struct Batch {
    pub state: BatchState,
    pub unfinished: usize,
}

impl Entry {
    pub(super) fn overspent(&self) -> Option<Verdict> {
        self.plan
            .limits
            .overspent(self.record.usage.plus(self.plan.spent_below))
            .filter(|_| !self.has_concluded())
    }

    /// A budget has nothing left to stop then, only an answer to lose.
    fn has_concluded(&self) -> bool {
        matches!(self.state, State::Closing { .. }) || self.attempt().is_some_and(|attempt| attempt.concluded)
    }
}

impl Core {
    /// The task, its parent, and so on up.
    pub(super) fn lineage(&self, id: Option<TaskId>) -> impl Iterator<Item = &Entry> {
        let entry = |id: Option<TaskId>| self.tasks.get(&id?).map(|task| &task.entry);
        std::iter::successors(entry(id), move |child| entry(child.record.parent))
    }

    pub(super) fn chain(&self, id: TaskId) -> Vec<TaskId> {
        self.lineage(Some(id)).map(|entry| entry.record.id).collect()
    }

    /// Takes a running task's latest counts.
    pub(super) fn count(&mut self, id: TaskId, tally: Tally) {
        let Some(entry) = self.tasks.get_mut(&id).map(|task| &mut task.entry) else { return };
        let spent = tally.usage.minus(entry.record.usage);
        entry.set_tally(tally);
        self.charge(self.chain(id), spent);
    }

    /// Adds what the first task of `chain` has newly spent, and stops what has reached its cap.
    pub(super) fn charge(&mut self, chain: Vec<TaskId>, spent: Usage) {
        if spent.tokens() == 0 && spent.cost_usd.is_none_or(|cost| cost.0 == 0) {
            return;
        }
        let (mut overspent, mut batches) = (Vec::new(), Vec::new());
        for (height, id) in chain.into_iter().enumerate() {
            let Some(entry) = self.tasks.get_mut(&id).map(|task| &mut task.entry) else { continue };
            if height > 0 {
                entry.plan.spent_below = entry.plan.spent_below.plus(spent);
            }
            overspent.extend(entry.overspent().map(|verdict| (id, verdict)));
            batches.extend(entry.batch());
            self.journal.task_later(id);
            self.revise(id);
        }
        // From the bottom, so that a task with a cap of its own gives that as its reason.
        for (id, verdict) in overspent {
            self.stop(id, &verdict, None);
        }
        for call in batches {
            self.charge_batch(call, spent);
        }
    }

    fn charge_batch(&mut self, call: CallId, spent: Usage) {
        let Some(Batch { state, .. }) = self.batches.get_mut(&call) else { return };
        let before = state.spent.cost_usd;
        state.spent = state.spent.plus(spent);
        self.journal.batch(call);
        if let Some((cap, cost)) = state.max_cost.zip(state.spent.cost_usd)
            && before < Some(cap)
            && cost >= cap
        {
            let verdict =
                Reason::Budget.because(format!("Its batch spent {cost}; the batch's --max-cost is {cap}."));
            self.stop_where(|entry| entry.batch() == Some(call) && !entry.has_concluded(), &verdict);
        }
    }

    pub(super) fn leave_batch(&mut self, call: CallId) {
        let Some(batch) = self.batches.get_mut(&call) else { return };
        batch.unfinished -= 1;
        if batch.unfinished == 0 {
            self.batches.remove(&call);
            self.journal.batch(call);
        }
    }
}
