//! The core decides everything and does nothing: it takes an [`Input`] and the time, and returns
//! [`Effect`]s and its next deadline. With no I/O and no clock of its own, a test can play an hour
//! of timeouts or a million crashes in seconds.

mod adjusting;
mod admission;
mod attempts;
mod budgets;
mod burial;
mod calls;
mod clocks;
mod creation;
mod delivery;
mod ending;
mod host_turns;
mod hosts;
mod housekeeping;
mod interface;
mod ledger;
mod queue;
mod recovery;
mod reports;
mod retries;
mod sending;
mod sessions;
mod staffing;
mod stopping;
mod storing;
mod task;
mod time;
mod views;
mod watches;
mod workspaces;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use subvisor_protocol::job::SpoolId;
use subvisor_protocol::metrics::Metrics;
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::{CallId, Home, Reason, SessionName, TaskId};

pub use interface::*;
pub use ledger::Debt;
pub use queue::Settings;
pub use task::{Candidate, Entry, Origin, Plan, State};
pub use time::{Clock, Now, Tick};
pub use views::{Context, Glance};

pub use budgets::BatchState;
use calls::Conn;
use housekeeping::Lifecycle;
use ledger::Ledger;
use queue::Queue;
use sessions::Session;
pub use sessions::SessionState;
use staffing::Staff;
use storing::Journal;
use task::Live;
use time::{Timer, Timers};

pub struct Core {
    /// Only to name paths by.
    home: Home,
    now: Now,
    settings: Settings,
    /// Every id from the first to the next was a task once.
    first_id: TaskId,
    next_id: TaskId,
    /// Unfinished tasks, and ended ones until that is stored.
    tasks: BTreeMap<TaskId, Live>,
    keys: BTreeMap<(SessionName, String), TaskId>,
    /// Tasks in memory, by the process that owns them.
    owned: BTreeSet<(ProcessId, TaskId)>,
    sessions: BTreeMap<SessionName, Session>,
    batches: BTreeMap<CallId, budgets::Batch>,
    /// How many tasks still need each spool file.
    spools: BTreeMap<SpoolId, usize>,
    queue: Queue,
    staff: Staff,
    ledger: Ledger,
    conns: BTreeMap<ConnId, Conn>,
    /// Connections that wait for a result of a session.
    joins: BTreeSet<(SessionName, ConnId)>,
    /// Processes whose exit the driver will report.
    watched: BTreeSet<ProcessId>,
    /// Goes up with each change to a task, for those who survey them.
    revision: u64,
    journal: Journal,
    timers: Timers,
    lifecycle: Lifecycle,
    /// Of the runs that have ended under this supervisor.
    ended: Metrics,
    effects: Vec<Effect>,
}

impl Core {
    pub fn handle(&mut self, input: Input, now: Now) {
        self.now = now;
        match input {
            Input::Ask(caller, ask) => {
                if !self.lifecycle.closing {
                    self.timers.set(Timer::Leave, None);
                }
                self.ask(caller, ask);
            }
            Input::HungUp(conn) => self.hang_up(conn),
            Input::Recalled(conn, rows) => self.recalled(conn, rows),
            Input::Hired(worker) => self.hired(worker),
            Input::Rejoined(worker, attempt) => self.rejoined(worker, attempt),
            Input::Unlinked(worker) => self.unlinked(worker),
            Input::Report(worker, report) => self.reported(worker, *report),
            Input::Ended(worker, ending) => self.attempt_ended(worker, *ending),
            Input::Exited(process) => self.exited(process),
            Input::Buried(worker, remains) => self.buried(worker, *remains),
            Input::Furnished(run, outcome) => self.furnished(run, outcome),
            Input::Tidied(run) => self.tidied(run),
            Input::Committed(outcome) => self.committed(outcome),
            Input::Pruned(pruned) => self.pruned(pruned),
            Input::Configured(settings) => self.configure(settings),
            Input::Shutdown => self.shut_down(),
            Input::Tick => {
                while let Some(timer) = self.timers.pop_due(now.tick) {
                    self.fire(timer);
                }
            }
        }
    }

    /// What to do about the inputs since the last call, in order. Several inputs share one commit.
    pub fn effects(&mut self) -> Vec<Effect> {
        self.dispatch();
        self.staff_up();
        self.commit();
        self.consider_leaving();
        std::mem::take(&mut self.effects)
    }

    /// When to send [`Input::Tick`].
    pub fn deadline(&self) -> Option<Tick> {
        self.timers.earliest()
    }

    fn fire(&mut self, timer: Timer) {
        match timer {
            Timer::Task(id) => self.check_clocks(id),
            Timer::Call(conn) => self.give_up(conn),
            Timer::Unserved => self.end_unserved(),
            Timer::Unpause => self.unpause(),
            Timer::Commit => self.journal.hurry(),
            Timer::Prune => self.prune(),
            Timer::Leave => self.effects.push(Effect::Exit),
        }
    }

    fn watch_process(&mut self, process: ProcessId) {
        if self.watched.insert(process) {
            self.effects.push(Effect::Watch(process));
        }
    }

    /// A process can be a worker, the owner of tasks or sessions, a host or its server, and the reader of results.
    fn exited(&mut self, process: ProcessId) {
        self.watched.remove(&process);
        self.worker_exited(process);
        let verdict =
            Reason::OwnerGone.because(format!("The process that owned it (pid {}) died.", process.pid));
        for (_, id) in
            self.owned.range((process, TaskId(0))..=(process, TaskId(u64::MAX))).copied().collect::<Vec<_>>()
        {
            self.stop(id, &verdict, None);
        }
        let owned = self.sessions.iter().filter(|(_, session)| session.state.owner == Some(process));
        for name in owned.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.close_session(&name, &verdict);
        }
        self.leave_hosting(process, &verdict);
        self.release_claims(|reader| reader.process == Some(process));
    }
}
