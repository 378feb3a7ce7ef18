//! What is particular to Linux, as far as a client needs it too. A port replaces this module and
//! the worker's `os`.

#![allow(unsafe_code)]

mod inheritance;
pub mod lock;
mod process;
pub mod socket;
mod tag;

use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

pub use inheritance::Inheritance;
pub use process::{Handle, ProcessId, Stat, ancestors, arguments, executable, line_since, shares_input};
pub use tag::Tag;

/// Lets the runtime wait on a descriptor, without changing its mode.
pub fn register(fd: OwnedFd, interest: Interest) -> std::io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open, and the same, for as long as its owner lives.
    Ok(unsafe { AsyncFd::register_with_interest(fd, interest) }?)
}

pub fn own_pid() -> i32 {
    nix::unistd::getpid().as_raw()
}

pub(crate) fn own_uid() -> u32 {
    nix::unistd::geteuid().as_raw()
}

pub fn random() -> u64 {
    let mut bytes = [0; 8];
    // SAFETY: the pointer is valid for that length.
    let filled = unsafe { nix::libc::getrandom(bytes.as_mut_ptr().cast(), bytes.len(), 0) };
    assert_eq!(filled, 8, "the kernel gives random numbers");
    u64::from_ne_bytes(bytes)
}

/// Differs after the machine restarts, when every stored pid has lost its meaning.
pub fn boot_id() -> std::io::Result<String> {
    std::fs::read_to_string("/proc/sys/kernel/random/boot_id").map(|id| id.trim().into())
}

/// Time that all processes of one boot agree on, and that does not pass while the machine sleeps.
pub fn monotonic() -> std::time::Duration {
    nix::time::ClockId::CLOCK_MONOTONIC.now().expect("the monotonic clock exists").into()
}
