//! Starting from what the store holds. A first start is a recovery with nothing to recover.

use subvisor_protocol::job::Verdict;
use subvisor_protocol::metrics::Metrics;
use subvisor_protocol::{EventKind, Home, Reason};

use super::budgets::Batch;
use super::housekeeping::Lifecycle;
use super::sessions::Session;
use super::task::{Contact, Live};
use super::time::Timer;
use super::{Core, Debt, Now, Settings, State, Stored};

pub fn rebooted() -> Verdict {
    Reason::SupervisorLost.because("The machine restarted before the task had ended.")
}

impl Core {
    pub fn recover(
        home: Home,
        stored: Stored,
        settings: Settings,
        pid: i32,
        leaves_when_idle: bool,
        now: Now,
    ) -> Self {
        let sessions =
            stored.sessions.into_iter().map(|(name, state)| (name, Session { state, unfinished: [].into() }));
        let mut core = Self {
            home,
            now,
            settings,
            first_id: stored.first_id,
            next_id: stored.next_id,
            tasks: Default::default(),
            owned: Default::default(),
            keys: Default::default(),
            sessions: sessions.collect(),
            batches: stored
                .batches
                .into_iter()
                .map(|(call, state)| (call, Batch { state, unfinished: 0 }))
                .collect(),
            spools: Default::default(),
            queue: Default::default(),
            staff: Default::default(),
            ledger: Default::default(),
            conns: Default::default(),
            joins: Default::default(),
            watched: Default::default(),
            revision: 0,
            journal: Default::default(),
            timers: Default::default(),
            lifecycle: Lifecycle { pid, leaves_when_idle, ..Lifecycle::default() },
            ended: Metrics { started_at: now.wall, ..Metrics::default() },
            effects: Vec::new(),
        };
        for mut entry in stored.unfinished {
            entry.plan.owner.take_if(|_| stored.rebooted);
            core.enrol(Live::new(entry));
        }
        for (run, debt) in stored.debts {
            let reader = debt.reader.filter(|_| !stored.rebooted);
            if let Some(process) = reader.and_then(|reader| reader.process) {
                core.watch_process(process);
            }
            let is_due = core.in_memory(run.into()).is_none();
            if reader != debt.reader {
                core.journal.debt(run);
            }
            core.ledger.insert(run, Debt { reader, is_due, ..debt });
        }
        // Children first, so that each ends for its own reason.
        for id in core.tasks.keys().rev().copied().collect::<Vec<_>>() {
            core.take_over(id, stored.rebooted);
        }
        let owned: Vec<_> = core
            .sessions
            .iter()
            .filter_map(|(name, session)| Some((name.clone(), session.state.owner?)))
            .collect();
        for (name, owner) in owned {
            if stored.rebooted {
                core.close_session(&name, &rebooted());
            } else {
                core.watch_process(owner);
            }
        }
        core.recover_hosting(stored.rebooted);
        core.timers.set(Timer::Prune, Some(now.tick));
        core
    }

    fn take_over(&mut self, id: subvisor_protocol::TaskId, after_reboot: bool) {
        let Some(entry) = self.tasks.get_mut(&id).map(|task| &mut task.entry) else { return };
        let (now, run, pool) = (self.now, entry.record.run_id(), entry.plan.pool());
        match &mut entry.state {
            // Whoever queued it is gone, and its files may not have reached the disk.
            State::Pending { .. } if after_reboot => {
                self.stop(id, &rebooted(), None);
            }
            State::Pending { since, not_before, .. } => {
                *since = now.tick;
                if let Some(until) = not_before.filter(|until| *until > now.tick) {
                    self.pause(pool, until);
                }
                self.enqueue(id);
            }
            State::Held(attempt) => {
                attempt.contact = Contact::Sought(now.tick);
                // The worker may never have got the order, so its time to obey starts now.
                if let Some(stop) = &mut attempt.stop {
                    stop.grace = stop.grace_left(now.tick);
                    stop.at = now.tick;
                }
                let worker = attempt.worker;
                self.staff.put_on(worker, id);
                self.occupy(id);
                self.journal.event(now.wall, run, EventKind::Recovered {});
                self.journal.task_later(id);
                if after_reboot {
                    self.lifecycle.rebooted.insert(id);
                    self.bury(id, false);
                } else {
                    self.watch_process(worker.process);
                    self.rearm(id);
                }
            }
            State::Closing { .. } => {
                self.occupy(id);
                self.finish(id);
            }
            State::Ended => {}
        }
    }
}
