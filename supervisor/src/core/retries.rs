//! Queueing a run again: after a rate limit, or where its program never started.

use std::time::Duration;

use subvisor_protocol::job::Ending;
use subvisor_protocol::limits::Key;
use subvisor_protocol::{EventKind, Reason, Status, TaskId};

use super::{Core, Entry, State};

const LONGEST_BACK_OFF: Duration = Duration::from_secs(600);

enum Next {
    Fallback,
    /// The candidate at this place, after a pause.
    Retry(usize),
}

impl Entry {
    /// What to try after a rate limit or a fallback that cannot start, or why nothing is left.
    fn next_attempt(&self, could_start: bool) -> Result<Next, String> {
        let Self { plan, record, .. } = self;
        // Starting afresh would do again what the tools have done.
        let has_acted = record.tool_calls > Some(0);
        if !has_acted && plan.has_fallback() {
            Ok(Next::Fallback)
        } else if has_acted && !plan.has_checkpointed {
            Err("it had called tools and left no checkpoint, so it was not tried again".into())
        } else if u64::from(plan.retries) >= plan.limits.cap(Key::MaxRetries) {
            Err(format!("that was attempt {}, and {}", record.attempt, plan.limits.cite(Key::MaxRetries)))
        } else {
            Ok(Next::Retry(if could_start { plan.candidate } else { 0 }))
        }
    }

    fn turn_to(&mut self, candidate: usize) {
        let plan = &mut self.plan;
        if std::mem::replace(&mut plan.candidate, candidate) != candidate {
            plan.checkpoint = None;
            plan.has_checkpointed = false;
        }
        let next = self.candidate().cloned().map(|next| (next.role, next.model));
        (self.record.role, self.record.model) = next.unwrap_or_default();
        self.record.attempt += 1;
    }
}

impl Core {
    /// Queues the run again if its failure allows that, and else says in the failure why not.
    pub(super) fn try_again(&mut self, id: TaskId, ending: &mut Ending) -> bool {
        let Some(entry) = self.tasks.get(&id).map(|task| &task.entry) else { return false };
        let plan = &entry.plan;
        if ending.untouched {
            let lost =
                || Reason::SupervisorLost.because("The supervisor died before it could start the task.");
            ending.failure.get_or_insert_with(lost);
            return plan.spool.is_some() && !plan.needs_streams && self.requeue(id, ending, |_| {});
        }
        let Some(failure) = &mut ending.failure else { return false };
        let could_start = match failure.reason {
            Reason::RateLimited => true,
            // A fallback that is not installed must not be worse than none.
            Reason::SpawnFailed if plan.candidate > 0 => false,
            _ => return false,
        };
        let next = match entry.next_attempt(could_start) {
            Ok(next) => next,
            Err(why) => {
                let preface =
                    if could_start { "" } else { "After a rate limit, its fallback could not start. " };
                *failure = Reason::RateLimited
                    .because(format!("{preface}{}; {why}.", failure.message.trim_end_matches('.')));
                return false;
            }
        };
        let first_delay = plan.limits.duration(Key::RetryDelay).unwrap_or_default();
        let delay = first_delay
            .saturating_mul(2u32.saturating_pow(plan.retries))
            .min(LONGEST_BACK_OFF.max(first_delay));
        let (candidate, delay_ms) = match next {
            Next::Fallback => (plan.candidate + 1, 0),
            Next::Retry(candidate) => (candidate, delay.as_millis() as u64),
        };
        let role = plan.candidates.get(candidate).and_then(|next| next.role.clone());
        let event = EventKind::Retrying { role, delay_ms, message: failure.message.clone() };
        self.journal.event(self.now.wall, entry.record.run_id(), event);
        let (until, limited) =
            (self.now.tick + delay, plan.pool_of(if could_start { plan.candidate } else { 0 }));
        self.pause(limited, until);
        self.requeue(id, ending, |entry| {
            entry.turn_to(candidate);
            if let (Next::Retry(_), State::Pending { not_before, .. }) = (next, &mut entry.state) {
                *not_before = Some(until);
                entry.plan.retries += 1;
                entry.plan.candidates.truncate(candidate + 1);
            }
        })
    }

    fn requeue(&mut self, id: TaskId, ending: &mut Ending, prepare: impl FnOnce(&mut Entry)) -> bool {
        self.vacate(id);
        let Some(entry) = self.tasks.get_mut(&id).map(|task| &mut task.entry) else { return false };
        entry.state = State::Pending {
            since: self.now.tick,
            not_before: None,
            earlier: std::mem::take(&mut ending.result),
        };
        entry.record.status = Status::Pending;
        entry.record.pid = None;
        entry.record.worker_pid = None;
        prepare(entry);
        self.journal.task(id);
        self.enqueue(id);
        self.end_nested(id, None);
        true
    }
}
