//! The one wait for any child. A second would steal its statuses.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::libc;
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::TimeValLike;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Exited(i32),
    /// By this signal.
    Killed(i32),
    Stopped,
    Continued,
}

impl Change {
    pub(crate) fn is_death(self) -> bool {
        matches!(self, Self::Exited(_) | Self::Killed(_))
    }
}

/// Makes this process the parent of every orphan below it. Readable when a child has changed.
pub(crate) struct Children(SignalFd);

impl Children {
    pub(crate) fn adopt() -> io::Result<Self> {
        nix::sys::prctl::set_child_subreaper(true)?;
        let signal = SigSet::from(Signal::SIGCHLD);
        signal.thread_block()?;
        Ok(Self(SignalFd::with_flags(&signal, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?))
    }

    /// As [`reap`].
    pub(crate) fn reap(&self, changed: impl FnMut(i32, Change)) -> bool {
        // Cleared first, so that a change during the reaping signals again.
        let _ = self.0.read_signal();
        reap(changed)
    }

    /// CPU time of all that was reaped so far.
    pub(crate) fn cpu_time() -> Duration {
        let micros = getrusage(UsageWho::RUSAGE_CHILDREN)
            .map_or(0, |usage| (usage.user_time() + usage.system_time()).num_microseconds());
        Duration::from_micros(micros as u64)
    }
}

impl AsFd for Children {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Reports each child that has changed, without blocking, and says whether any child is left.
pub fn reap(mut changed: impl FnMut(i32, Change)) -> bool {
    loop {
        let mut status = 0;
        let flags = libc::WNOHANG | libc::WUNTRACED | libc::WCONTINUED | libc::__WALL;
        // SAFETY: the pointer is valid. nix's wrapper would lose a death by a real-time signal.
        match unsafe { libc::waitpid(-1, &mut status, flags) } {
            0 => return true,
            ..0 => return false,
            pid if libc::WIFEXITED(status) => changed(pid, Change::Exited(libc::WEXITSTATUS(status))),
            pid if libc::WIFSIGNALED(status) => changed(pid, Change::Killed(libc::WTERMSIG(status))),
            pid if libc::WIFSTOPPED(status) => changed(pid, Change::Stopped),
            pid => changed(pid, Change::Continued),
        }
    }
}
