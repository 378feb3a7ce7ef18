//! Finding a test's processes by means that the product does not use.

#![allow(unsafe_code)]

use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::libc;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal;

/// A random `RLIMIT_RSS`, which Linux does not enforce and subvisor neither reads nor sets. Every
/// descendant inherits it, whatever becomes of its session, parent or environment.
pub struct Mark(u64);

impl Mark {
    pub fn new() -> Self {
        use std::hash::{BuildHasher, RandomState};
        Self(RandomState::new().hash_one(std::process::id()) >> 2 | 1 << 50)
    }

    pub fn put_on(&self, command: &mut Command) {
        let mark = self.0;
        // SAFETY: the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || Ok(setrlimit(Resource::RLIMIT_RSS, mark, mark)?)) };
    }

    fn is_on(&self, pid: i32) -> bool {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: nothing is set, and the pointer to be filled is valid.
        pid > 0
            && unsafe { libc::prlimit(pid, libc::RLIMIT_RSS, std::ptr::null(), &mut limit) } == 0
            && limit.rlim_max == self.0
    }

    pub fn bearers(&self) -> Vec<i32> {
        let pids =
            fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        pids.filter(|&pid| self.is_on(pid) && is_alive(pid)).collect()
    }

    /// Through a pidfd that is opened before the check, so a reused pid cannot be hit.
    pub fn signal(&self, pid: i32, signal: Signal) -> bool {
        // SAFETY: the descriptor is new and so has no other owner, and the only pointer may be null.
        unsafe {
            let fd @ 0.. = libc::syscall(libc::SYS_pidfd_open, pid, 0) else { return false };
            let fd = OwnedFd::from_raw_fd(fd as i32);
            self.is_on(pid)
                && libc::syscall(libc::SYS_pidfd_send_signal, fd.as_raw_fd(), signal as i32, 0usize, 0) == 0
        }
    }
}

/// A field of `/proc/PID/status`.
pub fn status(pid: i32, field: &str) -> Option<String> {
    let status = fs::read(format!("/proc/{pid}/status")).ok()?;
    String::from_utf8_lossy(&status)
        .lines()
        .find_map(|line| Some(line.strip_prefix(field)?.strip_prefix(':')?.trim().into()))
}

/// A zombie is not.
pub fn is_alive(pid: i32) -> bool {
    status(pid, "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
}

pub fn is_stopped(pid: i32) -> bool {
    status(pid, "State").is_some_and(|state| state.starts_with('T'))
}

pub fn resident_kib(pid: i32) -> u64 {
    status(pid, "VmRSS").unwrap().trim_end_matches(" kB").parse().unwrap()
}

pub fn open_descriptors(pid: i32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

pub fn arguments(pid: i32) -> Vec<String> {
    let line = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&line).split_terminator('\0').map(Into::into).collect()
}

/// `keeper`, `supervisor` or `worker` for subvisor's own processes. A nursery is a `worker` too, and
/// so is one that is exiting, whose arguments are gone already.
pub fn hidden_verb(pid: i32) -> Option<&'static str> {
    match status(pid, "Name")?.as_str() {
        "subvisor-keeper" => Some("keeper"),
        "subvisor-worker" | "subvisor-nurse" => Some("worker"),
        _ => match arguments(pid).get(1).map(String::as_str) {
            Some("serve") => Some("supervisor"),
            verb => ["keeper", "supervisor", "worker"].into_iter().find(|&hidden| verb == Some(hidden)),
        },
    }
}

pub fn describe(pid: i32) -> String {
    format!("{pid} {} {}", status(pid, "Name").unwrap_or_default(), arguments(pid).join(" "))
}

/// Waits until a process that looks for something at intervals has woken this often more, or is gone.
#[track_caller]
pub fn await_wakings(pid: i32, more: u64) {
    let wakings = || status(pid, "voluntary_ctxt_switches").map(|count| count.parse::<u64>().unwrap());
    let enough = wakings().unwrap_or(0) + more;
    super::eventually("it has looked again", || !is_alive(pid) || wakings() >= Some(enough));
}

/// Under `nohup` or a script's `&` the suite inherits ignored signals, which its tests mean to send.
pub fn heed_signals(command: &mut Command) {
    let signals = [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT];
    // SAFETY: the closure makes three system calls and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            signals.into_iter().for_each(subvisor_worker::os::restore_default);
            Ok(())
        })
    };
}

/// Has these system calls fail with EPERM, in the program and all that it starts.
pub fn forbid(calls: &[libc::c_long], command: &mut Command) {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, skip, k| libc::sock_filter { code: code as u16, jt: 0, jf: skip, k };
    let refuse = step(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32);
    let mut filter = vec![step(BPF_LD | BPF_W | BPF_ABS, 0, 0)];
    filter.extend(calls.iter().flat_map(|&call| [step(BPF_JMP | BPF_JEQ, 1, call as u32), refuse]));
    filter.push(step(BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    // SAFETY: the closure allocates nothing, and the filter outlives the call that copies it.
    unsafe {
        command.pre_exec(move || {
            let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
            nix::sys::prctl::set_no_new_privs()?;
            let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
            Ok(nix::errno::Errno::result(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program))
                .map(drop)?)
        })
    };
}
