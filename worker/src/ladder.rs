//! The stop ladder: wait, SIGTERM, SIGKILL. Its owner leaves it the moment the tree is empty.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use subvisor_protocol::Step;
use subvisor_protocol::os::ProcessId;

use crate::os::tree::{self, Member};

/// What cannot be killed in this time is named, and the run ends.
pub const KILL_PATIENCE: Duration = Duration::from_secs(5);
const KILL_INTERVAL: Duration = Duration::from_millis(10);

enum Rung {
    /// Nothing is being stopped.
    Ground,
    /// The program may end by itself.
    Wait {
        until: Instant,
        then_term_for: Duration,
    },
    Term {
        until: Instant,
        told: HashSet<ProcessId>,
    },
    Kill {
        again_at: Instant,
        until: Instant,
    },
    GaveUp,
}

pub(crate) struct Ladder {
    worker: ProcessId,
    rung: Rung,
}

impl Ladder {
    pub(crate) fn new(worker: ProcessId) -> Self {
        Self { worker, rung: Rung::Ground }
    }

    /// The latest signal that was sent.
    pub(crate) fn signalled(&self) -> Option<Step> {
        match self.rung {
            Rung::Ground | Rung::Wait { .. } => None,
            Rung::Term { .. } => Some(Step::Term),
            Rung::Kill { .. } | Rung::GaveUp => Some(Step::Kill),
        }
    }

    pub(crate) fn has_given_up(&self) -> bool {
        matches!(self.rung, Rung::GaveUp)
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        match self.rung {
            Rung::Ground | Rung::GaveUp => None,
            Rung::Wait { until, .. } | Rung::Term { until, .. } => Some(until),
            Rung::Kill { again_at, .. } => Some(again_at),
        }
    }

    /// SIGTERM after `wait`, and SIGKILL `term_for` later. A ladder under way can only be shortened.
    pub(crate) fn climb(&mut self, wait: Duration, term_for: Duration) {
        let term_at = Instant::now() + wait;
        match &mut self.rung {
            Rung::Ground => self.rung = Rung::Wait { until: term_at, then_term_for: term_for },
            Rung::Wait { until, then_term_for } => {
                *until = term_at.min(*until);
                *then_term_for = term_for.min(*then_term_for);
            }
            Rung::Term { until, .. } => *until = (term_at + term_for).min(*until),
            Rung::Kill { .. } | Rung::GaveUp => {}
        }
    }

    pub(crate) fn kill(&mut self) {
        if self.signalled() != Some(Step::Kill) {
            let now = Instant::now();
            self.rung = Rung::Kill { again_at: now, until: now + KILL_PATIENCE };
        }
    }

    /// A death may have left orphans that the last walk did not see. `living` is a walk since then.
    pub(crate) fn after_death(&mut self, living: Option<Vec<Member>>) {
        match &mut self.rung {
            Rung::Term { told, .. } => {
                terminate_new_branches(living.unwrap_or_else(|| tree::descendants(self.worker)), told)
            }
            Rung::Kill { .. } => tree::kill_children(|_| false),
            Rung::Ground | Rung::Wait { .. } | Rung::GaveUp => {}
        }
    }

    /// Takes one step, if one is due.
    pub(crate) fn advance(&mut self) {
        let now = Instant::now();
        if self.deadline().is_none_or(|deadline| now < deadline) {
            return;
        }
        match &mut self.rung {
            Rung::Wait { then_term_for, .. } => {
                let (until, mut told) = (now + *then_term_for, HashSet::new());
                terminate_new_branches(tree::descendants(self.worker), &mut told);
                self.rung = Rung::Term { until, told };
            }
            Rung::Term { .. } => self.kill(),
            Rung::Kill { until, .. } if now >= *until => self.rung = Rung::GaveUp,
            Rung::Kill { again_at, .. } => {
                let members = tree::descendants(self.worker);
                tree::kill_children(|_| false);
                for member in members.iter().filter(|member| member.depth > 0) {
                    member.stat.id.signal(&[Signal::SIGKILL]);
                }
                *again_at = Instant::now() + KILL_INTERVAL;
            }
            Rung::Ground | Rung::GaveUp => {}
        }
    }
}

/// Signals each branch whose top was not told before. What a told process starts afterwards is its
/// clean-up, and is left to run.
fn terminate_new_branches(living: Vec<Member>, told: &mut HashSet<ProcessId>) {
    let mut branch_is_new = false;
    for member in living {
        if member.depth == 0 {
            branch_is_new = !told.contains(&member.stat.id);
        }
        if branch_is_new && told.insert(member.stat.id) {
            // A stopped process cannot act on SIGTERM.
            member.stat.id.signal(&[Signal::SIGTERM, Signal::SIGCONT]);
        }
    }
}
