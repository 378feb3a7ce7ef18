//! `maxMemoryBytes`: looking at the tree's memory, more often the nearer it is to its limit.

use std::time::{Duration, Instant};

use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::os::ProcessId;

use crate::os::tree;

const FASTEST: Duration = Duration::from_millis(20);
const SLOWEST: Duration = Duration::from_secs(1);
/// The next look comes before a tree that grows this fast could reach its limit.
const BYTES_A_MILLISECOND: u64 = 2 << 20;
/// Looking takes at most one part in this of a core, however large the tree.
const REST: u32 = 20;

pub(crate) struct MemoryGuard {
    limit: u64,
    due: Instant,
}

pub(crate) struct Excess {
    pub bytes: u64,
    /// It is so far over that the machine cannot wait for its grace.
    pub is_dire: bool,
}

impl MemoryGuard {
    pub(crate) fn new(limits: &Limits) -> Option<Self> {
        limits.get(Key::MaxMemoryBytes).map(|limit| Self { limit, due: Instant::now() + FASTEST })
    }

    pub(crate) fn deadline(&self) -> Instant {
        self.due
    }

    /// Takes a look if one is due.
    pub(crate) fn check(&mut self, worker: ProcessId) -> Option<Excess> {
        let began = Some(Instant::now()).filter(|now| *now >= self.due)?;
        let members = tree::descendants(worker);
        let mut bytes = members.iter().map(tree::resident_bytes).sum();
        // The exact figure costs a walk of every page, so it is taken only where it matters.
        if bytes > self.limit && members.len() > 1 {
            bytes = members.iter().map(tree::proportional_bytes).sum();
        }
        let room = Duration::from_millis(self.limit.saturating_sub(bytes) / BYTES_A_MILLISECOND);
        self.due = Instant::now() + room.max(began.elapsed() * REST).clamp(FASTEST, SLOWEST);
        (bytes > self.limit).then(|| Excess { bytes, is_dire: bytes - self.limit > self.limit / 4 })
    }
}
