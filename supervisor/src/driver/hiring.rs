//! Getting workers from the nursery, and a new nursery when that one fails.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use subvisor_protocol::Home;
use subvisor_protocol::job::{Notice, OWN_BINARY, WorkerId};
use subvisor_protocol::os::{ProcessId, socket};
use subvisor_protocol::wire::Wire;

use super::{Handle, serve_worker};
use crate::core::Input;

/// A fork takes a millisecond. Past this the nursery is taken for frozen.
const PATIENCE: Duration = Duration::from_secs(3);
const TRIES: u32 = 4;

struct Running {
    requests: UnixStream,
    process: Option<ProcessId>,
}

pub struct Nursery {
    home: Home,
    running: Mutex<Option<Arc<Running>>>,
}

impl Nursery {
    pub fn new(home: &Home) -> Self {
        Self { home: home.clone(), running: Mutex::default() }
    }

    /// Tells the core of one new worker, or of why there is none, and then serves its link.
    pub async fn hire(self: Arc<Self>, handle: Handle) {
        let mut tries = 0;
        let hired = loop {
            tries += 1;
            match self.try_hire().await {
                Err(error) if tries < TRIES => {
                    tracing::warn!(%error, "cannot start a worker; trying again");
                    tokio::time::sleep(Duration::from_millis(20) * (tries - 1)).await;
                }
                hired => break hired,
            }
        };
        match hired {
            Ok((wire, worker)) => serve_worker(handle, wire, worker, Input::Hired(Ok(worker))).await,
            Err(error) => handle.input(Input::Hired(Err(error.to_string()))),
        }
    }

    async fn try_hire(&self) -> io::Result<(Wire, WorkerId)> {
        let nursery = self.running()?;
        let (ours, theirs) = UnixStream::pair()?;
        let mut wire = Wire::new(ours)?;
        let greeted = async {
            socket::send(nursery.requests.as_fd(), b"w", &[theirs.into()])?;
            match wire.receive().await {
                Ok(Notice::Hello(worker, None)) => Ok(worker),
                _ => {
                    Err(io::Error::other("it ended at once, as it does when the machine is out of processes"))
                }
            }
        };
        let greeted = tokio::time::timeout(PATIENCE, greeted).await.unwrap_or_else(|late| Err(late.into()));
        if greeted.is_err() {
            // It is not killed: it still clears up after its workers, and leaves with the last of them.
            self.slot().take_if(|current| Arc::ptr_eq(current, &nursery));
        }
        greeted.map(|worker| (wire, worker))
    }

    fn running(&self) -> io::Result<Arc<Running>> {
        let mut slot = self.slot();
        if let Some(running) = &*slot {
            return Ok(running.clone());
        }
        let (requests, theirs) = UnixStream::pair()?;
        requests.set_nonblocking(true)?;
        // The running binary, not the installed one, so that an upgrade on disk cannot mix versions.
        let mut command = Command::new(OWN_BINARY);
        command
            .arg0("subvisor")
            .arg("worker")
            .args(self.home.arguments())
            .env_clear()
            .envs(Home::passed_variables());
        // It is reaped with all other children.
        let pid =
            command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?.id();
        Ok(slot.insert(Running { requests, process: ProcessId::of(pid as i32) }.into()).clone())
    }

    /// Gives the process, which now leaves with the last of its workers.
    pub fn close(&self) -> Option<ProcessId> {
        self.slot().take()?.process
    }

    fn slot(&self) -> MutexGuard<'_, Option<Arc<Running>>> {
        self.running.lock().unwrap_or_else(|poisoned| poisoned.into_inner())
    }
}
