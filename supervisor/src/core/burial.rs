//! A worker that has died or frozen: its tree is swept, and its attempt ends by what it left.

use subvisor_protocol::job::{Ending, WorkerId};
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::{Reason, Step, TaskId};

use super::recovery::rebooted;
use super::task::Contact;
use super::{Core, Effect, Grave, Remains};

impl Core {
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
        let id = entry.record.id;
        let stop = attempt.stop.as_ref().map(|stop| stop.verdict.clone());
        let mut tally = entry.tally();
        let untouched = attempt.contact == Contact::Lost { cleared: false };
        let lost = if self.lifecycle.rebooted.remove(&id) {
            rebooted()
        } else {
            Reason::SessionGone.because(format!("Its worker (pid {}) died.", worker.process.pid))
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
