//! A mark that a whole process tree carries through `fork`, `exec`, `setsid` and an emptied
//! environment: the hard `RLIMIT_LOCKS`, which Linux stores and never enforces.

use std::io;

use nix::errno::Errno;
use nix::libc;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Tag(pub u64);

/// Below this a limit is somebody's real setting, and too likely to be another process's as well.
const LEAST: u64 = 1 << 40;

fn ceiling() -> u64 {
    getrlimit(Resource::RLIMIT_LOCKS).map_or(0, |(_, hard)| hard.min(i64::MAX as u64))
}

impl Tag {
    /// Marks this process, and all that it starts, with a new tag.
    pub fn adopt() -> io::Result<Self> {
        if !Self::has_room() {
            // No process will match this one; sweeps then rest on ancestry alone.
            return Ok(Self(super::random() >> 1 | LEAST));
        }
        // A limit can only be lowered. Halving at most leaves room for supervisors inside tasks.
        let ceiling = ceiling();
        let tag = ceiling / 2 + super::random() % (ceiling / 2);
        setrlimit(Resource::RLIMIT_LOCKS, tag, tag)?;
        Ok(Self(tag))
    }

    /// Whether this process could adopt a tag that its children would carry.
    pub fn has_room() -> bool {
        ceiling() >= 2 * LEAST
    }

    /// The tag of this process.
    pub(crate) fn inherited() -> Option<Self> {
        Self::of(0)
    }

    pub fn of(pid: i32) -> Option<Self> {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: nothing is set, and the pointer to be filled is valid.
        let read = unsafe { libc::prlimit(pid, libc::RLIMIT_LOCKS, std::ptr::null(), &mut limit) };
        let hard = match Errno::result(read) {
            Ok(_) => limit.rlim_max,
            // The file is slower, but shows another user's process too.
            Err(Errno::EPERM) => {
                let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).ok()?;
                let figures = limits.lines().find_map(|line| line.strip_prefix("Max file locks"))?;
                figures.split_whitespace().nth(1)?.parse().ok()?
            }
            Err(_) => return None,
        };
        (LEAST..RLIM_INFINITY).contains(&hard).then_some(Self(hard))
    }
}
