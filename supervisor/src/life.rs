//! A supervisor process from its lock to its exit, or to the binary that takes its place.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use subvisor_protocol::greeting::PROTOCOL_VERSION;
use subvisor_protocol::messages::Reply;
use subvisor_protocol::os::{Inheritance, lock, register, socket};
use subvisor_protocol::{Bytes, Code, Home, Result};
use subvisor_worker::os;
use tokio::io::Interest;
use tokio::signal::unix::{SignalKind, signal};

use crate::core::{Caller, Input};
use crate::driver::{Departure, Driver, Handle};
use crate::store::Store;
use crate::{logging, server};

#[derive(Clone, Copy, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum Mode {
    /// By `serve`: it logs to stderr too, and stays until it is told to leave.
    Foreground,
    /// By a keeper: it closes stderr once it listens, and leaves when idle.
    OnDemand,
}

/// `inherited` is the descriptor of the lock, where this process held it before an exec.
pub async fn serve(home: &Home, mode: Mode, inherited: Option<RawFd>) -> Result<()> {
    let failed = |what: &str| {
        let what = format!("cannot {what} in {}", home.root().display());
        move |error: io::Error| {
            Code::Storage.because(format!("{what}: {error}; pass another home with --home"))
        }
    };
    os::set_name(c"subvisor");
    Inheritance::lift_own_limits();
    os::tree::check_kernel().map_err(|why| Code::Unsupported.because(why))?;
    home.create()?;
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o077));
    let held = match inherited {
        Some(fd) => os::inherit(fd).map(Some),
        None => lock::take(&home.supervisor_lock()),
    };
    let held = held.map_err(failed("take the lock"))?.ok_or_else(|| {
        let pid = lock::holder(&home.supervisor_lock()).unwrap_or(0);
        Code::Busy.because(format!(
            "a supervisor (pid {pid}) already runs in {}; `subvisor shutdown` stops it",
            home.root().display()
        ))
    })?;
    logging::start(home, mode == Mode::Foreground);
    let started = Driver::start(home, mode == Mode::OnDemand);
    let (driver, handle) =
        started.inspect_err(|error| tracing::error!(target: logging::FILE_ONLY, "{error}"))?;
    forward_signals(&handle).map_err(failed("handle signals"))?;
    let listener = socket::listen(&home.socket()).and_then(|listener| {
        listener.set_nonblocking(true).and(register(listener.into(), Interest::READABLE))
    });
    let accepting = tokio::spawn(server::accept(listener.map_err(failed("listen"))?, handle));
    if mode == Mode::OnDemand {
        os::silence(io::stderr()).map_err(failed("close stderr"))?;
    }
    tracing::info!(pid = std::process::id(), version = env!("CARGO_PKG_VERSION"), home = %home.root().display(), "listening");

    // As a task of its own, it is woken with no look at the sockets in between.
    let departure = tokio::spawn(driver.run()).await.map_err(|error| Code::Unavailable.because(error))?;
    accepting.abort();
    match departure {
        Departure::Exit => {
            tracing::info!("leaving");
            // This tells a worker whose job was never stored that nobody will come for it.
            if still_owns(home, &held) {
                let _ = fs::remove_file(home.socket());
            }
            // The lock goes with the process, so that nobody who finds it free meets this one's socket.
            std::mem::forget(held);
            Ok(())
        }
        Departure::Restart(binary, asker) => {
            tracing::info!(binary = %binary.display(), "restarting");
            let _ = tokio::time::timeout(Duration::from_secs(1), asker.send(&Reply::Done, &[])).await;
            let error = become_successor(home, mode, &binary, &held);
            tracing::error!(%error, "cannot restart");
            // As a crash, so that a keeper or service manager starts a supervisor for the tasks.
            std::process::exit(1)
        }
    }
}

/// A home that was removed or moved may have been made anew, by another supervisor.
fn still_owns(home: &Home, held: &File) -> bool {
    let identity = |file: io::Result<fs::Metadata>| file.ok().map(|file| (file.dev(), file.ino()));
    identity(fs::metadata(home.supervisor_lock())) == identity(held.metadata())
}

fn forward_signals(handle: &Handle) -> io::Result<()> {
    for kind in [SignalKind::terminate(), SignalKind::interrupt()] {
        let (mut signals, handle) = (signal(kind)?, handle.clone());
        tokio::spawn(async move {
            while signals.recv().await.is_some() {
                handle.input(Input::Shutdown);
            }
        });
    }
    // Handled, so that a file size limit is a failed write and not the end.
    drop(signal(SignalKind::from_raw(nix::libc::SIGXFSZ))?);
    let mut children = signal(SignalKind::child())?;
    // Nurseries, and whatever children this process had before it became the supervisor.
    tokio::spawn(async move {
        os::reap(|_, _| {});
        while children.recv().await.is_some() {
            os::reap(|_, _| {});
        }
    });
    Ok(())
}

/// What `subvisor compatibility` prints, in every version.
pub fn compatibility() -> String {
    format!("subvisor protocol {PROTOCOL_VERSION} schema {}", Store::SCHEMA_VERSION)
}

/// Refuses a binary that could not take over the workers, the waiting clients and the store.
pub async fn check_successor(caller: &Caller, binary: &Bytes) -> Result<PathBuf> {
    if caller.inside.is_some() {
        return Err(Code::NotPermitted.because("a task cannot restart its own supervisor"));
    }
    let binary = PathBuf::from(binary.as_os_str());
    let mut command = Command::new(&binary);
    command.arg("compatibility").stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    let ask = tokio::task::spawn_blocking(move || {
        let mut answer = String::new();
        // It is reaped with all other children.
        command.spawn().ok()?.stdout?.take(200).read_to_string(&mut answer).ok().map(|_| answer)
    });
    let answer = tokio::time::timeout(Duration::from_secs(10), ask)
        .await
        .ok()
        .and_then(Result::ok)
        .flatten()
        .unwrap_or_default();
    let (name, own) = (binary.display(), compatibility());
    match answer.split_whitespace().collect::<Vec<_>>()[..] {
        ["subvisor", "protocol", protocol, "schema", schema]
            if protocol.parse() == Ok(PROTOCOL_VERSION) && schema.parse().is_ok_and(|schema: u32| schema >= Store::SCHEMA_VERSION) =>
        {
            Ok(binary)
        }
        ["subvisor", ..] => Err(Code::VersionMismatch.because(format!(
            "{name} ({}) cannot take over from this one ({own}); run `subvisor shutdown` once the tasks have ended",
            answer.trim()
        ))),
        _ => Err(Code::InvalidInput.because(format!("{name} does not run as subvisor; nothing was changed"))),
    }
}

/// Returns only where the exec fails. Workers and clients reconnect as they do after a crash.
fn become_successor(home: &Home, mode: Mode, binary: &Path, held: &File) -> io::Error {
    let _ = fs::remove_file(home.binary_link());
    let _ = std::os::unix::fs::symlink(binary, home.binary_link());
    let mut command = supervisor_command(home, binary, mode);
    let error =
        os::keep_across_exec(held).err().unwrap_or_else(|| command.arg(held.as_raw_fd().to_string()).exec());
    let _ = fs::remove_file(home.binary_link());
    error
}

/// These arguments never change, as one version starts another with them.
pub fn supervisor_command(home: &Home, binary: &Path, mode: Mode) -> Command {
    let mut command = Command::new(binary);
    command.arg0("subvisor").arg("supervisor").args(home.arguments()).arg(mode.to_string());
    command
}
