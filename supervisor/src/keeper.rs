//! The small parent of a supervisor that was started on demand. It starts another after a crash.

use std::collections::VecDeque;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use subvisor_protocol::job::OWN_BINARY;
use subvisor_protocol::os::lock;
use subvisor_protocol::{Code, Home, Result};
use subvisor_worker::os::{self, Fork};

use crate::cli::REFUSED;
use crate::life::{Mode, supervisor_command};
use crate::logging;

/// Past this many crashes within [`WINDOW`] it gives up, and the next call starts afresh.
const BUDGET: usize = 20;
const WINDOW: Duration = Duration::from_secs(30);
/// Times the number of recent crashes.
const DELAY: Duration = Duration::from_millis(20);

pub fn keep(home: &Home) -> Result<()> {
    let failed = |error: io::Error| {
        Code::Storage.because(format!(
            "cannot start a supervisor in {}: {error}; pass another home with --home",
            home.root().display()
        ))
    };
    // The starter reaps the first process at once, and is then nobody's parent.
    if let Fork::Parent { .. } = os::fork().map_err(failed)? {
        return Ok(());
    }
    os::detach().map_err(failed)?;
    os::set_name(c"subvisor-keeper");
    let _held = lock::take(&home.keeper_lock())
        .map_err(failed)?
        .ok_or_else(|| Code::Busy.because("another keeper runs"))?;
    let _ = std::fs::remove_file(home.binary_link());
    let mut crashes = VecDeque::new();
    loop {
        let start = |binary: &Path| supervisor_command(home, binary, Mode::OnDemand).spawn();
        let mut supervisor =
            start(&home.binary_link()).or_else(|_| start(OWN_BINARY.as_ref())).map_err(failed)?;
        os::silence(io::stderr()).map_err(failed)?;
        let status = supervisor.wait().map_err(failed)?;
        // One that refused to start has said why, and would only say it again.
        if matches!(status.code(), Some(0 | REFUSED)) {
            return Ok(());
        }
        logging::start(home, false);
        crashes.retain(|at: &Instant| at.elapsed() < WINDOW);
        crashes.push_back(Instant::now());
        if crashes.len() > BUDGET {
            tracing::error!(%status, "the supervisor crashed more than {BUDGET} times in {WINDOW:?}; the next call starts it again");
            return Ok(());
        }
        tracing::error!(%status, "the supervisor crashed; starting it again");
        std::thread::sleep(DELAY * crashes.len() as u32);
    }
}
