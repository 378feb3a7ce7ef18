//! Process settings that survive `exec`, so that a task must be given its caller's.

use std::fs::File;
use std::io::Read;

use nix::libc;
use nix::sys::resource::Resource::{self, *};
use nix::sys::resource::{getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use serde::{Deserialize, Serialize};

/// The order is stored, so new ones go at the end.
const RESOURCES: [Resource; 10] = [
    RLIMIT_NOFILE,
    RLIMIT_FSIZE,
    RLIMIT_CPU,
    RLIMIT_AS,
    RLIMIT_DATA,
    RLIMIT_NPROC,
    RLIMIT_CORE,
    RLIMIT_STACK,
    RLIMIT_MEMLOCK,
    RLIMIT_SIGPENDING,
];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inheritance {
    umask: u32,
    niceness: i32,
    /// Soft and hard, for each of [`RESOURCES`].
    limits: Vec<(u64, u64)>,
}

impl Inheritance {
    pub(crate) fn current() -> Self {
        Self {
            umask: current_umask().unwrap_or(0o022),
            // SAFETY: the call takes no pointer, and cannot fail for the calling process.
            niceness: unsafe { libc::getpriority(libc::PRIO_PROCESS, 0) },
            limits: RESOURCES.into_iter().map_while(|resource| getrlimit(resource).ok()).collect(),
        }
    }

    /// Takes these settings on, as far as this process may. It allocates nothing, so it can run
    /// between `fork` and `exec`.
    pub fn apply(&self) {
        umask(Mode::from_bits_truncate(self.umask));
        // SAFETY: the call takes no pointer.
        unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, self.niceness) };
        for (resource, &(soft, hard)) in RESOURCES.into_iter().zip(&self.limits) {
            if setrlimit(resource, soft, hard).is_err()
                && let Ok((_, ceiling)) = getrlimit(resource)
            {
                let _ = setrlimit(resource, soft.min(ceiling), ceiling);
            }
        }
    }

    /// Lifts the soft limits that whoever started this process may have lowered.
    pub fn lift_own_limits() {
        for resource in [RLIMIT_NOFILE, RLIMIT_FSIZE, RLIMIT_CPU, RLIMIT_AS, RLIMIT_DATA, RLIMIT_NPROC] {
            let _ = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
        }
    }
}

/// The system call can only read it by changing it, which another thread might see.
fn current_umask() -> Option<u32> {
    let mut status = [0; 256];
    let length = File::open("/proc/self/status").ok()?.read(&mut status).ok()?;
    let status = String::from_utf8_lossy(&status[..length]);
    u32::from_str_radix(status.lines().find_map(|line| line.strip_prefix("Umask:"))?.trim(), 8).ok()
}
