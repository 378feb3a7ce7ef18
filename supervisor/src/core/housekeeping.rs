//! What the supervisor does for itself: pruning history, taking new settings, and leaving.

use std::collections::BTreeSet;
use std::time::Duration;

use subvisor_protocol::limits::Key;
use subvisor_protocol::{Reason, TaskId};

use super::time::Timer;
use super::{Core, Effect, Prune, Pruned, Settings};

const IDLE_EXIT: Duration = Duration::from_secs(600);
/// At a shutdown, how long waiting clients get to collect their results.
const FAREWELL: Duration = Duration::from_secs(1);
/// Many ends share one look at the store's size.
const PRUNE_DELAY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct Lifecycle {
    pub pid: i32,
    /// It was started on demand, so it leaves when there is nothing to do.
    pub leaves_when_idle: bool,
    pub closing: bool,
    /// Tasks that were running when the machine went down.
    pub rebooted: BTreeSet<TaskId>,
}

impl Core {
    pub(super) fn configure(&mut self, settings: Settings) {
        self.settings = settings;
        self.queue.stirred = true;
        self.timers.no_later_than(Timer::Prune, self.now.tick);
    }

    pub(super) fn prune_soon(&mut self) {
        self.timers.no_later_than(Timer::Prune, self.now.tick + PRUNE_DELAY);
    }

    pub(super) fn prune(&mut self) {
        let ended_before =
            self.settings.limits.duration(Key::Retention).map(|retention| self.now.wall - retention);
        let unused = self.sessions.iter().filter(|(name, session)| {
            let is_empty = session.unfinished.is_empty()
                && session.state.owner.is_none()
                && session.state.hosted.is_none()
                && name.task().is_none();
            is_empty && Some(session.state.used_at) < ended_before && self.ledger.all_of(name).is_empty()
        });
        for name in unused.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.forget_session(&name);
        }
        // A task that is being continued, or whose end is not stored yet, is in memory.
        let in_memory = self.tasks.values().filter(|task| task.entry.record.run > 1 || task.end.is_some());
        let unread =
            self.conns.values().filter_map(|conn| conn.watch.as_ref()).flat_map(|watch| &watch.ready);
        let keep = in_memory.map(|task| task.entry.record.id).chain(unread.map(|run| run.task)).collect();
        self.effects.push(Effect::Prune(Prune {
            ended_before,
            max_bytes: self.settings.limits.cap(Key::MaxStoreBytes),
            keep,
        }));
    }

    pub(super) fn pruned(&mut self, pruned: Pruned) {
        for run in pruned.removed {
            self.cancel_debt(run);
        }
        let expiry = pruned
            .oldest
            .zip(self.settings.limits.duration(Key::Retention))
            .map(|(oldest, retention)| oldest + retention);
        let next = if pruned.unfinished {
            Some(Duration::ZERO)
        } else {
            expiry.map(|at| at.since(self.now.wall) + PRUNE_DELAY)
        };
        if let Some(wait) = next {
            self.timers.no_later_than(Timer::Prune, self.now.tick + wait);
        }
    }

    /// Stops every task and then leaves. Asked again, it allows no more grace.
    pub(super) fn shut_down(&mut self) {
        let grace = std::mem::replace(&mut self.lifecycle.closing, true).then_some(Duration::ZERO);
        self.staff.wants_spare = false;
        self.timers.set(Timer::Leave, None);
        for id in self.tasks.keys().rev().copied().collect::<Vec<_>>() {
            self.stop(id, &Reason::Stopped.because("The supervisor was shut down."), grace);
        }
        self.journal.hurry();
    }

    pub(super) fn consider_leaving(&mut self) {
        let is_done = self.journal.is_settled() && self.tasks.values().all(|task| task.end.is_some());
        let wait = match is_done {
            true if self.lifecycle.closing => {
                Some(if self.conns.is_empty() { Duration::ZERO } else { FAREWELL })
            }
            // With no task, all that a session is lies in the store.
            true if self.lifecycle.leaves_when_idle && self.tasks.is_empty() => Some(IDLE_EXIT),
            _ => None,
        };
        match wait {
            Some(wait) => self.timers.no_later_than(Timer::Leave, self.now.tick + wait),
            None => self.timers.set(Timer::Leave, None),
        }
    }
}
