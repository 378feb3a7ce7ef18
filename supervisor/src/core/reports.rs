//! Taking in a worker's report. It holds totals, so one that is lost or repeated does no harm.

use subvisor_protocol::job::{Report, Tally, WorkerId};
use subvisor_protocol::limits::Key;
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{EventKind, Kind, Record, Status, Step, TaskId};

use super::stopping::show_stopping;
use super::task::{Attempt, Contact, Mark};
use super::{Core, Entry, Now, Plan, State, Tick};

type Note = (Timestamp, EventKind);

impl Core {
    pub(super) fn reported(&mut self, worker: WorkerId, report: Report) {
        let Some(id) = self.task_meant_by(worker, report.of) else { return };
        let verdict = report.verdict.clone();
        let tally = self.absorb(id, report);
        if let Some(verdict) = verdict {
            self.stop(id, &verdict, None);
        }
        self.count(id, tally);
        self.tell_watchers(id);
        self.rearm(id);
    }

    /// Takes in a report, and gives its counts. The caller acts on those and on its verdict.
    pub(super) fn absorb(&mut self, id: TaskId, report: Report) -> Tally {
        let now = self.now;
        let entry = self.tasks.get_mut(&id).map(|task| &mut task.entry);
        let Some(Entry { record, plan, state: State::Held(attempt) }) = entry else { return report.tally };

        let mut events = Vec::new();
        events.extend(attempt.take_start(&report, record, plan, now));
        // Nobody looks up a task that its caller is waiting for, so its start can share a later commit.
        let mut urgent = !events.is_empty() && plan.owner.is_none();
        let progressed = attempt.take_progress(&report, now.tick);
        if progressed {
            record.last_progress_at = Some(now.wall - report.progress_age);
        }
        attempt.take_signs_of_life(&report, now.tick);
        for note in report.notes.into_iter().skip(attempt.notes_seen.saturating_sub(report.first_note)) {
            attempt.notes_seen += 1;
            attempt.killing |= note.1 == EventKind::StopStep { step: Step::Kill };
            urgent |= !note.1.is_transcript();
            events.push(note);
        }
        if let Some(cause) = report.verdict.and_then(|verdict| show_stopping(record, &verdict)) {
            insert_before_steps(&mut events, cause, now.wall);
        }

        // A command's counts can be had from its logs; an agent's are worth storing as they go.
        if !events.is_empty()
            || record.kind == Kind::Agent && (progressed || plan.checkpoint != report.tally.checkpoint)
        {
            self.journal.task_later(id);
        }
        if urgent {
            self.journal.hurry();
        }
        for (at, kind) in events {
            self.journal.event(at, record.run_id(), kind);
        }
        self.answer_senders(id, &report.messages_received, report.takes_no_messages);
        if progressed {
            self.pass_progress_up(id);
        }
        report.tally
    }

    /// A parent that waits for a busy nested task is not stale, and nor is the queue behind either.
    fn pass_progress_up(&mut self, id: TaskId) {
        for (height, id) in self.chain(id).into_iter().enumerate() {
            if height > 0
                && let Some(attempt) = self.tasks.get_mut(&id).and_then(|task| task.entry.attempt_mut())
            {
                attempt.progress =
                    Some(Mark { count: attempt.progress.map_or(0, |mark| mark.count), at: self.now.tick });
            }
            self.made_progress(id);
        }
    }
}

impl Attempt {
    /// Gives the event of the program's start, if this is the first report to name it.
    fn take_start(
        &mut self,
        report: &Report,
        record: &mut Record,
        plan: &mut Plan,
        now: Now,
    ) -> Option<Note> {
        if self.program.is_some() {
            return None;
        }
        let (program, at) = report.program.zip(report.started_at)?;
        self.program = Some(program);
        // The start may have been some time ago, under another supervisor.
        self.began = (now.tick - now.wall.since(at)).max(self.began);
        plan.started.get_or_insert(self.began);
        record.pid = Some(program.pid);
        record.started_at.get_or_insert(at);
        // For a run that this very report ends or stops, whose clocks never run.
        record.deadline_at =
            record.deadline_at.or(plan.limits.duration(Key::Timeout).map(|whole| at + whole));
        record.status = record.status.max(Status::Running);
        Some((at, EventKind::Started { pid: program.pid, attempt: record.attempt }))
    }

    /// Says whether there was any.
    fn take_progress(&mut self, report: &Report, now: Tick) -> bool {
        let progressed = report.progress > self.progress.map_or(0, |mark| mark.count);
        if progressed {
            // The worker's clock also counts a standstill, which must not age the progress.
            let at = (now - report.progress_age)
                .max(self.reported)
                .max(self.progress.map_or(self.began, |mark| mark.at));
            self.progress = Some(Mark { count: report.progress, at });
        }
        progressed
    }

    fn take_signs_of_life(&mut self, report: &Report, now: Tick) {
        if report.pulse > self.pulse.map_or(0, |mark| mark.count) {
            self.pulse = Some(Mark { count: report.pulse, at: now });
        }
        self.frozen_since = if report.frozen { self.frozen_since.or(Some(now)) } else { None };
        self.concluded = report.concluded;
        self.messages_waiting = report.messages_waiting;
        self.reported = now;
        if self.contact != Contact::Uncleared {
            self.contact = Contact::Heard(now);
        }
    }
}

/// A worker that stops a run by itself has taken the first step by now, and the cause comes before that.
fn insert_before_steps(events: &mut Vec<Note>, cause: EventKind, now: Timestamp) {
    let place = events.iter().take_while(|(_, kind)| !matches!(kind, EventKind::StopStep { .. })).count();
    let at = events.get(place).map_or(now, |(at, _)| *at);
    events.insert(place, (at, cause));
}
