//! How a run ends: stopping it, and the one function that makes it terminal.

use std::time::Duration;

use subvisor_protocol::job::{Ending, Tally, Verdict};
use subvisor_protocol::{Code, EventKind, Reason, Record, SessionName, Status, Task, TaskId};

use super::storing::Then;
use super::task::{End, Stop};
use super::time::Timer;
use super::{Core, Effect, Entry, State};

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
        let now = self.now.tick;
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

    fn nested(&self, id: TaskId) -> Vec<TaskId> {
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

    /// An attempt's tree is empty. The run ends, or is queued for another.
    pub(super) fn after_attempt(
        &mut self,
        id: TaskId,
        stop: Option<Verdict>,
        mut ending: Ending,
        tally: Tally,
    ) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        let spent = tally.usage.minus(task.entry.record.usage);
        task.entry.set_tally(tally);
        let is_cut_short = stop.is_some() || ending.failure.is_some() || ending.untouched;
        if let Some(attempt) =
            task.entry.attempt_mut().filter(|_| is_cut_short && ending.result.total_bytes == 0)
        {
            ending.result = std::mem::take(&mut attempt.earlier);
        }
        task.entry.plan.log_bytes = task.entry.plan.log_bytes.max(ending.log_bytes);
        for (_, conn, _) in std::mem::take(&mut task.messages) {
            self.refuse(conn, Code::InvalidInput.because(format!("{id} ended before it got the message")));
        }
        let chain = self.chain(id);
        if stop.is_some() || !self.try_again(id, &mut ending) {
            self.close(id, stop, ending);
        }
        // After the run has ended: what it spent last may stop its parents, but cannot undo its answer.
        self.charge(chain, spent);
    }

    /// Nothing of the run's own is alive any more.
    pub(super) fn close(&mut self, id: TaskId, stop: Option<Verdict>, ending: Ending) {
        if self.tasks.get(&id).is_some_and(|task| matches!(task.entry.state, State::Pending { .. })) {
            self.vacate(id);
        }
        let Some(task) = self.tasks.get_mut(&id) else { return };
        task.entry.state = State::Closing { stop, ending: ending.into() };
        self.journal.task(id);
        self.timers.set(Timer::Task(id), None);
        self.end_nested(id, None);
        self.finish(id);
    }

    /// Makes a closing run terminal and frees its slot, once its nested tasks have ended and its
    /// worktree is tidied.
    pub(super) fn finish(&mut self, id: TaskId) {
        let is_closing =
            self.tasks.get(&id).is_some_and(|task| matches!(task.entry.state, State::Closing { .. }));
        if !is_closing || !self.nested(id).is_empty() || !self.tidy(id) {
            return;
        }
        self.vacate(id);
        let Some(task) = self.tasks.get_mut(&id) else { return };
        let State::Closing { stop, ending } = std::mem::replace(&mut task.entry.state, State::Ended) else {
            return;
        };
        let mut record = task.entry.record.clone();
        let verdict = stop.or(ending.failure);
        record.status = verdict.as_ref().map_or(Status::Completed, |verdict| verdict.reason.status());
        (record.reason, record.message) = verdict.map(|verdict| (verdict.reason, verdict.message)).unzip();
        record.exit_code = ending.exit_code;
        record.signal = ending.signal;
        record.stopped_by = ending.stopped_by;
        record.leftovers = ending.leftovers;
        record.survivors = ending.survivors;
        let waited_for_nested = task.entry.plan.descendants > 0;
        record.ended_at = ending.ended_at.filter(|_| !waited_for_nested).or(Some(self.now.wall));

        self.ended.count(&record, self.now.wall);
        let (run, session, parent) = (record.run_id(), record.session.clone(), record.parent);
        self.journal.event(
            self.now.wall,
            run,
            EventKind::Ended { status: record.status, reason: record.reason },
        );
        self.journal.task(id);
        self.journal.then(Then::Announce(run));
        task.end = Some(End { task: Task { record, result: Some(ending.result) }, announced: false }.into());
        task.streams.clear();
        if task.entry.record.sandbox {
            self.effects.push(Effect::RemoveScratch(run));
        }
        let (spool, batch) = (task.entry.plan.spool.take(), task.entry.batch());
        if let Some(place) = spool {
            self.release_spool(place);
        }
        if let Some(call) = batch {
            self.leave_batch(call);
        }
        self.leave_session(&session, id);
        let own = SessionName::of_task(id);
        if self.sessions.contains_key(&own) {
            self.forget_session(&own);
        }
        if let Some(parent) = parent {
            self.finish(parent);
        }
    }
}
