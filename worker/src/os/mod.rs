//! What is particular to Linux about holding a process tree.

#![allow(unsafe_code)]

mod children;
mod confinement;
mod daemon;
mod files;
pub mod landlock;
mod oom;
mod spawn;
mod terminations;
pub mod tree;

pub(crate) use children::Children;
pub use children::{Change, reap};
pub use confinement::Confinement;
pub(crate) use daemon::leave_session;
pub use daemon::{
    Fork, detach, die_with_parent, fork, inherit, keep_across_exec, restore_default, set_name, silence,
    suspend,
};
pub use files::{remove_tree, tree_bytes};
pub use spawn::find_program;
pub(crate) use spawn::{SpawnError, Stage, spawn};
pub(crate) use terminations::Terminations;

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, ppoll};

/// The read end and the write end.
pub(crate) fn pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(nix::unistd::pipe2(OFlag::O_CLOEXEC)?)
}

pub(crate) fn set_nonblocking(fd: impl AsFd, nonblocking: bool) -> io::Result<()> {
    fcntl(fd, FcntlArg::F_SETFL(if nonblocking { OFlag::O_NONBLOCK } else { OFlag::empty() }))?;
    Ok(())
}

/// Fewer, larger reads for a pipe that proves busy. Pipe memory has a quota, so not for all.
pub(crate) fn enlarge_pipe(fd: impl AsFd, bytes: usize) {
    let _ = fcntl(fd, FcntlArg::F_SETPIPE_SZ(bytes as i32));
}

/// What to wait for, each under a name of the caller's.
pub(crate) struct Interests<'a, Name> {
    fds: Vec<PollFd<'a>>,
    names: Vec<Name>,
}

impl<'a, Name> Interests<'a, Name> {
    pub(crate) fn new() -> Self {
        Self { fds: Vec::new(), names: Vec::new() }
    }

    pub(crate) fn read(&mut self, name: Name, fd: Option<BorrowedFd<'a>>) {
        self.add(name, fd, PollFlags::POLLIN);
    }

    pub(crate) fn write(&mut self, name: Name, fd: Option<BorrowedFd<'a>>) {
        self.add(name, fd, PollFlags::POLLOUT);
    }

    fn add(&mut self, name: Name, fd: Option<BorrowedFd<'a>>, flags: PollFlags) {
        if let Some(fd) = fd {
            self.fds.push(PollFd::new(fd, flags));
            self.names.push(name);
        }
    }

    pub(crate) fn retain(&mut self, keep: impl Fn(&Name) -> bool) {
        (self.names, self.fds) =
            self.names.drain(..).zip(self.fds.drain(..)).filter(|(name, _)| keep(name)).unzip();
    }

    /// The names of what is ready, in the order in which they were added.
    pub(crate) fn wait(mut self, deadline: Option<Instant>) -> Vec<Name> {
        let timeout = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()).into());
        // An interrupted wait is an empty one.
        let _ = ppoll(&mut self.fds, timeout, None);
        self.names
            .into_iter()
            .zip(self.fds)
            .filter(|(_, fd)| fd.any() != Some(false))
            .map(|(name, _)| name)
            .collect()
    }
}
