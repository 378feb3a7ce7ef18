//! How a run ends, with the one function that makes it terminal.

use subvisor_protocol::job::{Ending, Tally, Verdict};
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{Code, EventKind, Reason, Record, SessionName, Status, Task, TaskId};

use super::storing::Then;
use super::task::End;
use super::time::Timer;
use super::{Core, Effect, Entry, State};

impl Entry {
    /// The record as it is stored at the end. A stop's reason beats any failure that followed it.
    fn final_record(&self, stop: Option<Verdict>, ending: &mut Ending, now: Timestamp) -> Record {
        let mut record = self.record.clone();
        let verdict = stop.or(ending.failure.take());
        record.status = verdict.as_ref().map_or(Status::Completed, |verdict| verdict.reason.status());
        (record.reason, record.message) = verdict.map(|verdict| (verdict.reason, verdict.message)).unzip();
        record.exit_code = ending.exit_code;
        record.signal = ending.signal;
        record.stopped_by = ending.stopped_by;
        record.leftovers = ending.leftovers;
        record.survivors = std::mem::take(&mut ending.survivors);
        let waited_for_nested = self.plan.descendants > 0;
        record.ended_at = ending.ended_at.filter(|_| !waited_for_nested).or(Some(now));
        record
    }
}

impl Core {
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
        if is_cut_short
            && ending.result.total_bytes == 0
            && let Some(attempt) = task.entry.attempt_mut()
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

    /// Ends a run that no worker was given, with the code of a shell that cannot start a program.
    pub(super) fn fail_to_start(&mut self, id: TaskId, message: String) {
        let failure = Some(Reason::SpawnFailed.because(message));
        self.close(id, None, Ending { failure, exit_code: Some(126), ..Ending::default() });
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
        let State::Closing { stop, mut ending } = std::mem::replace(&mut task.entry.state, State::Ended)
        else {
            return;
        };
        let record = task.entry.final_record(stop, &mut ending, self.now.wall);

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
