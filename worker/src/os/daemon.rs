//! Becoming a process that owes nothing to whoever started it.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::libc;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, raise, sigaction};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{self, ForkResult};
use subvisor_protocol::os::{Inheritance, Stat, own_pid};

pub enum Fork {
    Parent { child: i32 },
    Child,
}

/// Refuses in a process with other threads, whose locks the child could inherit held.
pub fn fork() -> io::Result<Fork> {
    static CHECKED: std::sync::OnceLock<bool> = std::sync::OnceLock::new();
    if !CHECKED.get_or_init(|| Stat::of(own_pid()).is_some_and(|own| own.threads == 1)) {
        return Err(io::Error::other("only a process with one thread can fork, and it needs /proc"));
    }
    // SAFETY: the keeper, the nursery and the outpost, which alone call this, never start a thread.
    Ok(match unsafe { unistd::fork() }? {
        ForkResult::Parent { child } => Fork::Parent { child: child.as_raw() },
        ForkResult::Child => Fork::Child,
    })
}

/// Drops the starter's terminal, folder, descriptors, signal settings and soft limits. It must run
/// before this process opens anything.
pub fn detach() -> io::Result<()> {
    leave_session();
    std::env::set_current_dir("/")?;
    umask(Mode::from_bits_truncate(0o077));
    Inheritance::lift_own_limits();
    let open: Vec<RawFd> = fs::read_dir("/proc/self/fd")?
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
        .collect();
    for fd in open.into_iter().filter(|&fd| fd > libc::STDERR_FILENO) {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(fd) };
    }
    for signal in 1..=libc::SIGRTMAX() {
        let handler = if IGNORED.contains(&signal) { libc::SIG_IGN } else { libc::SIG_DFL };
        // SAFETY: neither is a function that could be called.
        unsafe { libc::signal(signal, handler) };
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

/// A closed pipe or a file size limit is an error to handle, not a reason to die.
pub(super) const IGNORED: [i32; 2] = [libc::SIGPIPE, libc::SIGXFSZ];

/// Gives a signal its default action. It is the bare system call, as libc refuses to touch its own signals.
pub fn restore_default(signal: i32) {
    let (default, mask_bytes) = ([0u64; 4], 8usize);
    // SAFETY: the kernel reads at most four words, in which zeros mean `SIG_DFL`, and writes nothing.
    unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0usize, mask_bytes) };
}

/// Stops as SIGTSTP does by default, in a process that catches it.
pub fn suspend() {
    let default = SigAction::new(SigHandler::SigDfl, SaFlags::empty(), SigSet::empty());
    // SAFETY: the only handler that is set is the one that was there before.
    unsafe {
        if let Ok(caught) = sigaction(Signal::SIGTSTP, &default) {
            let _ = raise(Signal::SIGTSTP);
            let _ = sigaction(Signal::SIGTSTP, &caught);
        }
    }
}

pub(crate) fn leave_session() {
    // It fails only for a group's leader, which was put there on purpose.
    let _ = unistd::setsid();
}

/// Points one of the three standard streams at `/dev/null`.
pub fn silence(stream: impl AsRawFd) -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    // SAFETY: the standard stream stays open, so its handle stays valid.
    nix::errno::Errno::result(unsafe { libc::dup2(null.as_raw_fd(), stream.as_raw_fd()) })?;
    Ok(())
}

/// What `ps` shows. A program started through `/proc/self/exe` would be called "exe".
pub fn set_name(name: &CStr) {
    let _ = nix::sys::prctl::set_name(name);
}

pub fn keep_across_exec(fd: impl AsFd) -> io::Result<()> {
    fcntl(fd, FcntlArg::F_SETFD(FdFlag::empty()))?;
    Ok(())
}

/// Takes over a descriptor that was [kept across](keep_across_exec) the exec of this process.
pub fn inherit(fd: RawFd) -> io::Result<File> {
    // SAFETY: the number is checked to be open, and is claimed once, before anything else is opened.
    unsafe {
        nix::errno::Errno::result(libc::fcntl(fd, libc::F_SETFD, libc::FD_CLOEXEC))?;
        Ok(File::from_raw_fd(fd))
    }
}

/// Has the child sent SIGTERM when the thread that spawns it ends.
pub fn die_with_parent(command: &mut Command) {
    // SAFETY: the closure makes one system call and allocates nothing.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?)) };
}
