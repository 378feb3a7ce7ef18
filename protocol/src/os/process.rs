//! Naming, reading and signalling a process without mistaking another for it.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use nix::errno::Errno;
use nix::libc;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;

/// A process of this boot. The start time tells it from a later one with the same pid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: i32,
    /// Clock ticks after boot.
    pub started: u64,
}

/// The part of `/proc/PID/stat` that matters here.
#[derive(Clone, Copy, Debug)]
pub struct Stat {
    pub id: ProcessId,
    pub parent: i32,
    /// It has exited with all its threads, and only waits to be reaped.
    pub is_dead: bool,
    pub threads: u64,
    /// Clock ticks of CPU time, with those of the children that it has reaped.
    pub cpu_ticks: u64,
    pub resident_pages: u64,
}

impl Stat {
    pub fn of(pid: i32) -> Option<Self> {
        Self::read(pid).ok()
    }

    fn parent(&self) -> Option<Self> {
        // A "parent" that is younger than its child merely reuses the pid.
        Self::of(self.parent).filter(|parent| parent.id.started <= self.id.started)
    }

    fn read(pid: i32) -> io::Result<Self> {
        let mut buffer = [0; 1024];
        let length = File::open(format!("/proc/{pid}/stat"))?.read(&mut buffer)?;
        Self::parse(pid, &buffer[..length]).ok_or(io::ErrorKind::InvalidData.into())
    }

    fn parse(pid: i32, line: &[u8]) -> Option<Self> {
        // The name in brackets can hold anything, brackets and spaces too.
        let after_name = line.rsplit(|&byte| byte == b')').next()?;
        let fields: Vec<_> = str::from_utf8(after_name).ok()?.split_ascii_whitespace().take(22).collect();
        // Numbered as in proc(5).
        let number = |field: usize| fields.get(field - 3)?.parse::<u64>().ok();
        let threads = number(20)?;
        Some(Self {
            id: ProcessId { pid, started: number(22)? },
            parent: number(4)? as i32,
            // A first thread that exits before the others shows as a zombie too.
            is_dead: matches!(fields[0], "Z" | "X") && threads <= 1,
            threads,
            cpu_ticks: (14..=17).map(number).sum::<Option<u64>>()?,
            resident_pages: number(24)?,
        })
    }
}

impl ProcessId {
    pub fn of(pid: i32) -> Option<Self> {
        Stat::of(pid).map(|stat| stat.id)
    }

    /// `None` once the process is reaped. An error says nothing of whether it lives.
    pub fn open(self) -> io::Result<Option<Handle>> {
        let open = || {
            // SAFETY: the call takes no pointer.
            let fd = Errno::result(unsafe { libc::syscall(libc::SYS_pidfd_open, self.pid, 0) })?;
            // SAFETY: the descriptor is new, so nothing else owns it.
            let handle = Handle(unsafe { OwnedFd::from_raw_fd(fd as i32) });
            // Checked after opening: the handle then cannot be of a later process.
            io::Result::Ok((Stat::read(self.pid)?.id == self).then_some(handle))
        };
        match open() {
            // EINVAL: the number now belongs to a thread.
            Err(e) if matches!(e.raw_os_error(), Some(libc::ESRCH | libc::ENOENT | libc::EINVAL)) => Ok(None),
            opened => opened,
        }
    }

    /// Sends the signals in order, if this very process is still there and may be signalled.
    pub fn signal(self, signals: &[Signal]) -> bool {
        let Ok(Some(handle)) = self.open() else { return false };
        signals.iter().all(|&signal| handle.signal(signal))
    }

    /// Resolves once the process has exited.
    pub async fn exited(self) {
        loop {
            let watch = |handle: Handle| super::register(handle.0, Interest::READABLE);
            match self.open().and_then(|handle| handle.map(watch).transpose()) {
                Ok(None) => return,
                Ok(Some(fd)) if fd.readable().await.is_ok() => return,
                // Out of descriptors, which is no reason to call it dead.
                _ => tokio::time::sleep(std::time::Duration::from_millis(100)).await,
            }
        }
    }
}

/// A pidfd. It becomes readable when the process exits.
pub struct Handle(OwnedFd);

impl Handle {
    pub(crate) fn signal(&self, signal: Signal) -> bool {
        let no_info = std::ptr::null::<libc::siginfo_t>();
        // SAFETY: the descriptor is open, and the only pointer may be null.
        unsafe {
            libc::syscall(libc::SYS_pidfd_send_signal, self.0.as_raw_fd(), signal as i32, no_info, 0) == 0
        }
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The process itself, its parent, and so on up.
pub fn ancestors(pid: i32) -> impl Iterator<Item = ProcessId> {
    std::iter::successors(Stat::of(pid), Stat::parent).map(|stat| stat.id)
}

/// As [`ancestors`], up to the first that started before `tick`. `None` where the process is dead, or
/// an ancestor's exit has cut the walk short.
pub fn line_since(pid: i32, tick: u64) -> Option<Vec<ProcessId>> {
    let (mut child, mut line) = (Stat::of(pid).filter(|own| !own.is_dead)?, Vec::new());
    loop {
        line.push(child.id);
        if child.id.started < tick || child.parent == 0 {
            return Some(line);
        }
        match child.parent() {
            Some(parent) => child = parent,
            // Another user's process may be hidden, and is none of ours.
            None => {
                return Stat::of(child.id.pid)
                    .filter(|now| now.id == child.id && now.parent == child.parent)
                    .map(|_| line);
            }
        }
    }
}

pub fn arguments(pid: i32) -> Vec<OsString> {
    let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let words = line.strip_suffix(b"\0").unwrap_or(&line).split(|&byte| byte == 0);
    words.map(|word| OsString::from_vec(word.into())).collect()
}

pub fn executable(pid: i32) -> Option<PathBuf> {
    fs::read_link(format!("/proc/{pid}/exe")).ok()
}

/// Whether the process reads from the same pipe or socket as this one.
pub fn shares_input(pid: i32) -> bool {
    let input = |pid| fs::read_link(format!("/proc/{pid}/fd/0")).ok().filter(|name| name.is_relative());
    input(pid).is_some_and(|name| Some(name) == input(super::own_pid()))
}
