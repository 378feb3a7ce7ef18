//! The socket: who may connect, and what each connection is allowed to cost.

mod conversation;
mod faults;
mod processes;
mod reads;
mod submit;
mod survey;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use subvisor_protocol::greeting::Intent;
use subvisor_protocol::job::Notice;
use subvisor_protocol::messages::Reply;
use subvisor_protocol::os::{self, ProcessId, Tag, socket};
use subvisor_protocol::wire::{Broken, Wire};
use subvisor_protocol::{Code, TaskId};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Semaphore;

use crate::core::{ConnId, Core, Input};
use crate::driver::{self, Handle};
use conversation::Conversation;

const GREETING_PATIENCE: Duration = Duration::from_secs(5);
const WALKS: u32 = 8;
const MAX_CLIENTS: u64 = 4096;
/// For the large frames of all clients together.
const RECEIVING_BYTES: usize = 256 << 20;

/// What all clients share, so that none can use up what tasks need.
struct Allowance {
    clients: Semaphore,
    receiving: Semaphore,
}

/// The process at the other end.
#[derive(Clone, Copy)]
struct Peer {
    /// `None` for one in an outer pid namespace.
    process: Option<ProcessId>,
    /// The task that it runs in, which it cannot leave.
    inside: Option<TaskId>,
}

impl Peer {
    /// `None` for one that has died, whose task may have ended and left it looking like the operator.
    /// It runs between two inputs of the core, so no task ends meanwhile.
    fn identify(pid: i32, core: &Core) -> Option<Self> {
        if pid <= 0 {
            return Some(Self { process: None, inside: None });
        }
        // No worker stands above a process that is older than all of them.
        let line = (0..WALKS).find_map(|_| os::line_since(pid, core.oldest_worker().unwrap_or(u64::MAX)))?;
        Some(Self { process: line.first().copied(), inside: core.task_around(&line, Tag::of(pid)) })
    }
}

pub async fn accept(listener: AsyncFd<OwnedFd>, handle: Handle) {
    // A client can take four descriptors, and half of them are kept for workers.
    let clients =
        getrlimit(Resource::RLIMIT_NOFILE).map_or(MAX_CLIENTS, |(soft, _)| (soft / 4).min(MAX_CLIENTS));
    let allowance = Arc::new(Allowance {
        clients: Semaphore::new(clients as usize),
        receiving: Semaphore::new(RECEIVING_BYTES),
    });
    for conn in (0..).map(ConnId) {
        match listener.async_io(Interest::READABLE, socket::accept).await {
            Ok(stream) => {
                let (handle, allowance) = (handle.clone(), allowance.clone());
                tokio::spawn(async move {
                    if let Err(Broken::Protocol(error)) = welcome(stream, conn, handle, &allowance).await {
                        tracing::warn!(%error, "dropped a connection");
                    }
                });
            }
            Err(error) => {
                tracing::warn!(%error, "cannot accept a connection");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
}

async fn welcome(
    stream: UnixStream,
    conn: ConnId,
    handle: Handle,
    allowance: &Allowance,
) -> Result<(), Broken> {
    let pid = socket::same_user_peer(&stream).map_err(|error| Code::NotPermitted.because(error))?;
    let mut wire = Wire::new(stream)?;
    let greeting = promptly(wire.greeting()).await?;
    let Some(peer) = handle.inspect(move |core| Peer::identify(pid, core)).await else { return Ok(()) };
    if greeting.intent == Intent::Shutdown {
        let is_nested = peer.inside.is_some();
        wire.send_bytes(&if is_nested { Intent::Refused } else { Intent::Welcome }.greeting(), &[]).await?;
        if !is_nested {
            handle.input(Input::Shutdown);
            // The connection closes when this process ends, which is the answer.
            let _ = wire.fill().await;
        }
        return Ok(());
    }
    wire.send_bytes(&Intent::Welcome.greeting(), &[]).await?;
    greeting.check_version().map_err(|_| {
        Code::VersionMismatch.because(format!("pid {pid} speaks version {}", greeting.version))
    })?;
    match (greeting.intent, allowance.clients.try_acquire()) {
        (Intent::Worker, permit) => {
            drop(permit);
            if let Notice::Hello(worker, holding) = promptly(wire.receive()).await?
                && peer.process == Some(worker.process)
            {
                driver::serve_worker(handle, wire, worker, Input::Rejoined(worker, holding)).await;
            }
            Ok(())
        }
        (Intent::Client, Ok(_permit)) => {
            Conversation { conn, peer, handle }.hold(wire, &allowance.receiving).await
        }
        (Intent::Client, Err(_)) => {
            wire.send(
                &Reply::Refused(Code::Busy.because("the supervisor has too many clients; try again later")),
                &[],
            )
            .await
        }
        (Intent::Shutdown | Intent::Welcome | Intent::Refused, _) => Ok(()),
    }
}

async fn promptly<T>(step: impl Future<Output = Result<T, Broken>>) -> Result<T, Broken> {
    tokio::time::timeout(GREETING_PATIENCE, step).await.unwrap_or(Err(Broken::Closed))
}
