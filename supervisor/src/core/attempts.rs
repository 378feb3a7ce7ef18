//! What a worker says about its attempt, and what it means when it says nothing more.

use subvisor_protocol::job::{AttemptId, Ending, Order, Report, Tally, WorkerId};
use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::Reply;
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::{Code, EventKind, Kind, Reason, Status, Step, TaskId};

use super::ending::show_stopping;
use super::task::{Contact, Mark};
use super::{Core, Effect, Grave, Remains};

impl Core {
    /// The task that this worker holds, unless the worker is already given up on.
    fn task_held_by(&self, worker: WorkerId) -> Option<TaskId> {
        let id = self.staff.task_of(worker.process)?;
        let attempt = self.tasks.get(&id)?.entry.attempt()?;
        (attempt.worker == worker && !matches!(attempt.contact, Contact::Lost { .. })).then_some(id)
    }

    /// As [`Self::task_held_by`], if it is this attempt that the worker speaks of.
    fn task_meant_by(&self, worker: WorkerId, attempt: Option<AttemptId>) -> Option<TaskId> {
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
    fn absorb(&mut self, id: TaskId, report: Report) -> Tally {
        let now = self.now;
        let Some(task) = self.tasks.get_mut(&id) else { return report.tally };
        let (record, plan) = (&mut task.entry.record, &mut task.entry.plan);
        let super::State::Held(attempt) = &mut task.entry.state else { return report.tally };
        let mut events = Vec::new();

        if let Some((program, at)) =
            report.program.zip(report.started_at).filter(|_| attempt.program.is_none())
        {
            attempt.program = Some(program);
            // The start may have been some time ago, under another supervisor.
            attempt.began = (now.tick - now.wall.since(at)).max(attempt.began);
            plan.started.get_or_insert(attempt.began);
            record.pid = Some(program.pid);
            record.started_at.get_or_insert(at);
            // For a run that this very report ends or stops, whose clocks never run.
            record.deadline_at =
                record.deadline_at.or(plan.limits.duration(Key::Timeout).map(|whole| at + whole));
            record.status = record.status.max(Status::Running);
            events.push((at, EventKind::Started { pid: program.pid, attempt: record.attempt }));
        }
        // Nobody looks up a task that its caller is waiting for, so its start can share a later commit.
        let mut urgent = !events.is_empty() && plan.owner.is_none();
        let progressed = report.progress > attempt.progress.map_or(0, |mark| mark.count);
        if progressed {
            // The worker's clock also counts a standstill, which must not age the progress.
            let at = (now.tick - report.progress_age)
                .max(attempt.reported)
                .max(attempt.progress.map_or(attempt.began, |mark| mark.at));
            attempt.progress = Some(Mark { count: report.progress, at });
            record.last_progress_at = Some(now.wall - report.progress_age);
        }
        let pulse_moved = report.pulse > attempt.pulse.map_or(0, |mark| mark.count);
        if pulse_moved {
            attempt.pulse = Some(Mark { count: report.pulse, at: now.tick });
        }
        attempt.frozen_since = attempt.frozen_since.or(Some(now.tick)).filter(|_| report.frozen);
        attempt.concluded = report.concluded;
        attempt.messages_waiting = report.messages_waiting;
        attempt.reported = now.tick;
        if attempt.contact != Contact::Uncleared {
            attempt.contact = Contact::Heard(now.tick);
        }
        for note in report.notes.into_iter().skip(attempt.notes_seen.saturating_sub(report.first_note)) {
            attempt.notes_seen += 1;
            attempt.killing |= note.1 == EventKind::StopStep { step: Step::Kill };
            urgent |= !note.1.is_transcript();
            events.push(note);
        }
        // A worker that stops a run by itself has taken the first step by now, and the cause comes before that.
        if let Some(event) = report.verdict.and_then(|verdict| show_stopping(record, &verdict)) {
            let place =
                events.iter().take_while(|(_, kind)| !matches!(kind, EventKind::StopStep { .. })).count();
            events.insert(place, (events.get(place).map_or(now.wall, |(at, _)| *at), event));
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
        let run = record.run_id();
        for (at, kind) in events {
            self.journal.event(at, run, kind);
        }
        let confirmed: Vec<_> =
            task.messages.extract_if(.., |(call, ..)| report.messages_received.contains(call)).collect();
        let unread = if report.takes_no_messages { std::mem::take(&mut task.messages) } else { Vec::new() };
        for (_, conn, _) in confirmed {
            self.reply(conn, Reply::Done);
        }
        for (_, conn, _) in unread {
            self.refuse(
                conn,
                Code::InvalidInput
                    .because(format!("{id} reads no more messages; use `continue` once it has ended")),
            );
        }
        if progressed {
            self.pass_progress_up(id);
        }
        report.tally
    }

    /// A parent that waits for a busy nested task is not stale, and nor is the queue behind either.
    fn pass_progress_up(&mut self, id: TaskId) {
        for (height, id) in self.chain(id).into_iter().enumerate() {
            if let Some(attempt) =
                self.tasks.get_mut(&id).and_then(|task| task.entry.attempt_mut()).filter(|_| height > 0)
            {
                attempt.progress =
                    Some(Mark { count: attempt.progress.map_or(0, |mark| mark.count), at: self.now.tick });
            }
            self.made_progress(id);
        }
    }

    pub(super) fn attempt_ended(&mut self, worker: WorkerId, ending: Ending) {
        if let Some(id) = self.task_meant_by(worker, ending.report.of) {
            self.relieve(worker, ending.reusable);
            self.take_ending(id, ending);
        }
    }

    fn take_ending(&mut self, id: TaskId, mut ending: Ending) {
        let report = std::mem::take(&mut ending.report);
        let verdict = report.verdict.clone();
        let tally = self.absorb(id, report);
        let stop = self.tasks.get(&id).and_then(|task| task.entry.attempt()?.stop.clone());
        self.after_attempt(id, stop.map(|stop| stop.verdict).or(verdict), ending, tally);
    }

    pub(super) fn worker_exited(&mut self, process: ProcessId) {
        self.retire(process);
        if let Some(id) = self.staff.task_of(process) {
            self.bury(id, true);
        }
    }

    pub(super) fn bury(&mut self, id: TaskId, sweep: bool) {
        let Some(entry) = self.tasks.get_mut(&id).map(|task| &mut task.entry) else { return };
        let (attempt_id, limits) = (entry.attempt_id(), entry.plan.limits.clone());
        let Some(attempt) = entry.attempt_mut().filter(|held| !matches!(held.contact, Contact::Lost { .. }))
        else {
            return;
        };
        attempt.contact = Contact::Lost { cleared: attempt.contact != Contact::Uncleared };
        let grave =
            Grave { worker: attempt.worker, program: attempt.program, attempt: attempt_id, limits, sweep };
        self.effects.push(Effect::Bury(grave));
        self.end_nested(id, None);
        self.rearm(id);
    }

    pub(super) fn buried(&mut self, worker: WorkerId, remains: Remains) {
        let Some(entry) = self.staff.task_of(worker.process).and_then(|id| Some(&self.tasks.get(&id)?.entry))
        else {
            return;
        };
        let Some(attempt) = entry.attempt() else { return };
        let (id, stop) = (entry.record.id, attempt.stop.as_ref().map(|stop| stop.verdict.clone()));
        let (mut tally, untouched) = (entry.tally(), attempt.contact == Contact::Lost { cleared: false });
        let lost = match self.lifecycle.rebooted.remove(&id) {
            true => super::recovery::rebooted(),
            false => Reason::SessionGone.because(format!("Its worker (pid {}) died.", worker.process.pid)),
        };
        self.relieve(worker, false);
        self.journal.buried(worker);
        match remains {
            Remains::EndFile(mut ending) => {
                if ending.untouched && lost.reason == Reason::SupervisorLost {
                    ending.untouched = false;
                    ending.failure = Some(lost);
                }
                self.take_ending(id, ending);
            }
            Remains::Salvage(salvage) => {
                let logged = &salvage.report.tally;
                if logged.output_bytes >= tally.output_bytes {
                    tally.output_bytes = logged.output_bytes;
                    tally.dropped_bytes = logged.dropped_bytes;
                }
                let stopped_by = (!untouched && lost.reason == Reason::SessionGone).then_some(Step::Kill);
                self.after_attempt(
                    id,
                    stop,
                    Ending { failure: Some(lost), stopped_by, untouched, ..salvage },
                    tally,
                );
            }
        }
    }
}
