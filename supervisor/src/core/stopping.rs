//! Stopping a run, and the tasks nested in it. The first stop decides why it ends.

use std::time::Duration;

use subvisor_protocol::job::{Ending, Verdict};
use subvisor_protocol::units::MAX_DURATION;
use subvisor_protocol::{EventKind, Reason, Record, SessionName, Status, TaskId};

use super::task::Stop;
use super::{Core, Entry, State};

/// The event that says so, unless the record does already.
pub(super) fn show_stopping(record: &mut Record, verdict: &Verdict) -> Option<EventKind> {
    let Verdict { reason, message } = verdict.clone();
    if record.status == Status::Stopping {
        return None;
    }
    record.status = Status::Stopping;
    record.reason = Some(reason);
    record.message = Some(message.clone());
    Some(EventKind::Stopping { reason, message })
}

impl Core {
    /// Accepts a stop, and says whether this is the one that decides the run's end. A later stop
    /// can only shorten the grace.
    pub(super) fn stop(&mut self, id: TaskId, verdict: &Verdict, grace: Option<Duration>) -> bool {
        let Some(entry) = self.tasks.get_mut(&id).map(|task| &mut task.entry) else { return false };
        let (now, grace) = (self.now.tick, grace.map(|grace| grace.min(MAX_DURATION)));
        // What is frozen or gone could not use a grace.
        let own_grace =
            grace.or(Some(entry.plan.limits.grace())).filter(|_| verdict.reason != Reason::SessionGone);
        let is_first = match &mut entry.state {
            State::Ended => return false,
            State::Pending { earlier, .. } => {
                let ending = Ending {
                    result: std::mem::take(earlier),
                    log_bytes: entry.plan.log_bytes,
                    ..Ending::default()
                };
                self.close(id, Some(verdict.clone()), ending);
                return true;
            }
            State::Closing { stop: Some(_), .. } => false,
            State::Closing { stop, .. } => {
                *stop = Some(verdict.clone());
                true
            }
            State::Held(attempt) => match &mut attempt.stop {
                Some(stop) if grace.is_some() && grace < stop.grace_left(now) => {
                    stop.at = now;
                    stop.grace = own_grace;
                    false
                }
                Some(_) => return false,
                None => {
                    attempt.stop = Some(Stop { verdict: verdict.clone(), at: now, grace: own_grace });
                    true
                }
            },
        };
        if is_first && let Some(event) = show_stopping(&mut entry.record, verdict) {
            self.journal.event(self.now.wall, entry.record.run_id(), event);
        }
        // The order goes out now; it does not wait for this to be stored.
        self.send_orders(id);
        self.journal.task(id);
        self.rearm(id);
        self.end_nested(id, grace);
        is_first
    }

    pub(super) fn stop_where(&mut self, chosen: impl Fn(&Entry) -> bool, verdict: &Verdict) {
        let ids: Vec<_> =
            self.tasks.iter().filter(|(_, task)| chosen(&task.entry)).map(|(id, _)| *id).collect();
        for id in ids {
            self.stop(id, verdict, None);
        }
    }

    /// Stops the tasks that were started from inside this one.
    pub(super) fn end_nested(&mut self, id: TaskId, grace: Option<Duration>) {
        for child in self.nested(id) {
            self.stop(child, &Reason::TurnEnded.because(format!("Its parent task {id} ended.")), grace);
        }
    }

    pub(super) fn nested(&self, id: TaskId) -> Vec<TaskId> {
        if self.tasks.get(&id).is_none_or(|task| task.entry.plan.descendants == 0) {
            return Vec::new();
        }
        self.sessions
            .get(&SessionName::of_task(id))
            .into_iter()
            .flat_map(|own| &own.unfinished)
            .copied()
            .collect()
    }
}
