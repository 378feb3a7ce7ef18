//! The supervisor's own log: two files of bounded size. `SUBVISOR_LOG=debug` adds each task's events.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Mutex;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use subvisor_protocol::Home;
use tracing::Level;
use tracing_subscriber::fmt::writer::MakeWriterExt;

const MAX_BYTES: u64 = 1 << 20;
/// The target of a line that the person at the terminal is shown in another way.
pub const FILE_ONLY: &str = "file";

/// Opens the file for each line, as the keeper writes to it too and either may rotate it.
struct Rotating(PathBuf);

impl Write for Rotating {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.0.metadata().is_ok_and(|file| file.len() > MAX_BYTES) {
            fs::rename(&self.0, self.0.with_extension("log.old"))?;
        }
        File::options().append(true).create(true).open(&self.0)?.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Only the first call has an effect.
pub fn start(home: &Home, to_stderr_too: bool) {
    let level =
        std::env::var("SUBVISOR_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(Level::INFO);
    let has_room =
        move |line: &tracing::Metadata| to_stderr_too && line.target() != FILE_ONLY && stderr_has_room();
    let writer = Mutex::new(Rotating(home.supervisor_log())).and(io::stderr.with_filter(has_room));
    let _ = tracing_subscriber::fmt()
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false)
        .with_writer(writer)
        .try_init();
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!("{panic}");
        // A supervisor with a dead thread would seem alive. A dead one is restarted.
        std::process::abort();
    }));
}

/// A stderr that nobody reads must not block the supervisor.
fn stderr_has_room() -> bool {
    poll(&mut [PollFd::new(io::stderr().as_fd(), PollFlags::POLLOUT)], PollTimeout::ZERO) == Ok(1)
}
