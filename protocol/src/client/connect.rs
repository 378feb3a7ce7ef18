//! Reaching the supervisor: connecting, starting one, and calling again when it goes away.

use std::io::{ErrorKind, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use nix::sys::socket::{Shutdown, shutdown};

use super::Client;
use crate::greeting::Intent;
use crate::messages::{Call, Reply, Request};
use crate::os::{ProcessId, lock, socket};
use crate::wire::{Broken, Wire};
use crate::{CallId, Code, Error, Home, Result, codec};

/// How long a call waits for a supervisor to listen and answer its greeting.
const PATIENCE: Duration = Duration::from_secs(60);
/// A service manager that restarts `serve` gets this long before a client starts its own.
const RESTART_ALLOWANCE: Duration = Duration::from_millis(500);
const ONLOOKER_PAUSE: Duration = Duration::from_millis(250);
const MAX_IDLE_CONNECTIONS: usize = 8;
/// A request that kills each supervisor it reaches must not be sent for ever.
const MAX_QUICK_RESENDS: u32 = 50;

/// One conversation, which keeps its [`CallId`] over as many connections as it takes.
pub(super) struct Line {
    client: Client,
    id: CallId,
    wire: Option<Wire>,
    /// A connection broke after something was sent on it.
    resent: bool,
    quick_breaks: u32,
    /// Sent with each opening request, as a task that is still queued needs them again.
    pub streams: Vec<OwnedFd>,
}

impl Line {
    pub(super) fn new(client: &Client, streams: Vec<OwnedFd>) -> Self {
        Self {
            client: client.clone(),
            id: CallId::fresh(),
            wire: None,
            resent: false,
            quick_breaks: 0,
            streams,
        }
    }

    pub(super) fn is_connected(&self) -> bool {
        self.wire.is_some()
    }

    /// Sends `request` until a supervisor answers it.
    pub(super) async fn call(&mut self, request: Request) -> Result<Reply> {
        let mut call = self.envelope(request);
        loop {
            if let Some(reply) = self.exchange(&mut call, true).await? {
                return Ok(reply);
            }
        }
    }

    /// Sends `request` once. `None` means that the connection broke, and what it watched is forgotten.
    pub(super) async fn try_call(&mut self, request: Request) -> Result<Option<Reply>> {
        self.exchange(&mut self.envelope(request), true).await
    }

    pub(super) async fn call_if_running(mut self, request: Request) -> Result<Option<Reply>> {
        let mut call = self.envelope(request);
        while is_held(&self.client.home)? {
            if let Some(reply) = self.exchange(&mut call, false).await? {
                self.put_back();
                return Ok(Some(reply));
            }
        }
        Ok(None)
    }

    /// For a wait with no end, which must not undo a shutdown: once its client has had a supervisor,
    /// it waits for somebody else to start the next.
    pub(super) async fn call_as_onlooker(&mut self, request: Request) -> Result<Reply> {
        let is_first_contact = self.client.idle.lock().is_ok_and(|idle| idle.is_empty());
        if is_first_contact && let Some(reply) = self.try_call(request.clone()).await? {
            return Ok(reply);
        }
        self.call_when_running(request).await
    }

    /// As [`Self::call`], but it waits for somebody else to start a supervisor.
    pub(super) async fn call_when_running(&mut self, request: Request) -> Result<Reply> {
        let mut call = self.envelope(request);
        loop {
            if let Some(reply) = self.exchange(&mut call, false).await? {
                return Ok(reply);
            }
            tokio::time::sleep(ONLOOKER_PAUSE).await;
        }
    }

    pub(super) async fn shutdown(self) -> Result<bool> {
        let home = &self.client.home;
        while let Some(mut wire) = self.connect(false).await? {
            let supervisor = socket::same_user_peer(&wire.stream).ok().and_then(ProcessId::of);
            let _ = wire.send_bytes(&Intent::Shutdown.greeting(), &[]).await;
            match self.greeting(&mut wire).await {
                Ok(greeting) if greeting.intent == Intent::Refused => {
                    return Err(Code::NotPermitted.because("a task cannot shut its own supervisor down"));
                }
                Ok(_) => while wire.fill().await.is_ok() {},
                Err(Broken::Closed) => continue,
                Err(Broken::Protocol(error)) => return Err(error),
            }
            // Its keeper leaves right behind it, unless it crashed and has a successor to stop.
            while rouse_keeper(home)
                && lock::holder(&home.supervisor_lock())
                    .is_none_or(|pid| Some(pid) == supervisor.map(|s| s.pid))
            {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
            if let Some(supervisor) = supervisor {
                supervisor.exited().await;
            }
            if !is_held(home)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Offers the connection to later calls. It must have no watch or delivery left on it.
    pub(super) fn put_back(&mut self) {
        if let (Some(wire), Ok(mut idle)) = (self.wire.take(), self.client.idle.lock())
            && idle.len() < MAX_IDLE_CONNECTIONS
        {
            idle.push(wire);
        }
    }

    fn envelope(&self, request: Request) -> Call {
        Call { id: self.id, resent: false, session: self.client.session.clone(), request }
    }

    async fn exchange(&mut self, call: &mut Call, may_start: bool) -> Result<Option<Reply>> {
        call.resent = self.resent;
        let mut frame = codec::encode(call)?;
        // Taken out for the length of the call, so that a call which is dropped closes it.
        let opening = self.wire.is_none();
        let pooled = || self.client.idle.lock().ok()?.pop();
        // A kept connection whose supervisor has left would make this look like a second copy.
        let (mut wire, is_new) =
            match self.wire.take().or_else(|| std::iter::from_fn(pooled).find(Wire::is_quiet)) {
                Some(wire) => (wire, false),
                None => match self.connect(may_start).await? {
                    Some(wire) => (wire, true),
                    None => return Ok(None),
                },
            };
        let began = Instant::now();
        if is_new {
            frame.splice(..0, Intent::Client.greeting());
        }
        let exchange = async {
            // A refusal may be waiting even where the write fails.
            let _ = wire.send_bytes(&frame, if opening { &self.streams } else { &[] }).await;
            if is_new {
                self.greeting(&mut wire).await?.check_version()?;
            }
            wire.receive().await
        };
        match exchange.await {
            Ok(Reply::Refused(error)) | Err(Broken::Protocol(error)) => Err(error),
            Ok(reply) => {
                self.wire = Some(wire);
                self.quick_breaks = 0;
                Ok(Some(reply))
            }
            Err(Broken::Closed) if self.quick_breaks >= MAX_QUICK_RESENDS => {
                Err(unavailable(&self.client.home, "keeps closing the connection"))
            }
            Err(Broken::Closed) => {
                self.resent = true;
                self.quick_breaks =
                    if began.elapsed() < Duration::from_secs(1) { self.quick_breaks + 1 } else { 0 };
                tokio::time::sleep(Duration::from_millis(2) * self.quick_breaks).await;
                Ok(None)
            }
        }
    }

    async fn greeting(&self, wire: &mut Wire) -> Result<crate::greeting::Greeting, Broken> {
        let silent = |_| unavailable(&self.client.home, "does not answer, and may be stopped");
        tokio::time::timeout(PATIENCE, wire.greeting()).await.map_err(silent)?
    }

    /// `None` where no supervisor runs and none may be started.
    async fn connect(&self, may_start: bool) -> Result<Option<Wire>> {
        let home = &self.client.home;
        let began = Instant::now();
        loop {
            match socket::connect(&home.socket()) {
                Ok(stream) => {
                    socket::same_user_peer(&stream).map_err(|error| {
                        home.check().err().unwrap_or_else(|| {
                            Code::NotPermitted.because(format!("not your supervisor: {error}"))
                        })
                    })?;
                    return Wire::new(stream)
                        .map(Some)
                        .map_err(|error| unavailable(home, &format!("is out of reach: {error}")));
                }
                Err(e)
                    if matches!(
                        e.kind(),
                        ErrorKind::NotFound | ErrorKind::ConnectionRefused | ErrorKind::WouldBlock
                    ) => {}
                Err(error) => {
                    home.check()?;
                    return Err(unavailable(home, &format!("is out of reach: {error}")));
                }
            }
            let waited = began.elapsed();
            if waited > PATIENCE {
                return Err(unavailable(home, "is not listening"));
            }
            if !is_held(home)? {
                if !may_start {
                    return Ok(None);
                }
                if !self.client.may_start {
                    return Err(unavailable(home, "is not running"));
                }
                // One started from inside a task would be that task's descendant, and die with it.
                if (!self.resent || waited > RESTART_ALLOWANCE)
                    && !home.encloses_caller()
                    && start(&self.client).await?
                {
                    continue;
                }
            }
            tokio::time::sleep((waited / 8).clamp(Duration::from_millis(1), Duration::from_millis(50))).await;
        }
    }
}

impl Drop for Line {
    /// Closing gives back the results that were set aside for this line. A call on a kept connection
    /// could overtake that; one that must first be accepted and greeted comes after it.
    fn drop(&mut self) {
        if let (Some(wire), Ok(mut idle)) = (self.wire.take(), self.client.idle.lock()) {
            // A close alone is not seen while another thread's fork holds a copy.
            let _ = shutdown(wire.stream.as_raw_fd(), Shutdown::Both);
            idle.clear();
        }
    }
}

/// Whether a supervisor runs, or is about to.
fn is_held(home: &Home) -> Result<bool> {
    home.check()?;
    Ok(lock::holder(&home.supervisor_lock()).is_some() || rouse_keeper(home))
}

/// Whether there is a keeper. One that was stopped would hold its lock for ever, and start nothing.
fn rouse_keeper(home: &Home) -> bool {
    let keeper = lock::holder(&home.keeper_lock());
    keeper.and_then(ProcessId::of).map(|keeper| keeper.signal(&[Signal::SIGCONT]));
    keeper.is_some()
}

/// Starts a keeper and returns once its supervisor listens, or another's does.
async fn start(client: &Client) -> Result<bool> {
    client.home.create()?;
    let mut command = Command::new(&client.binary);
    command.arg0("subvisor").arg("keeper").args(client.home.arguments());
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    command.env_clear().envs(Home::passed_variables());
    let run = move || {
        let mut keeper = command.spawn()?;
        // Closed once the supervisor listens. Before that it carries why it cannot.
        let mut complaint = Vec::new();
        keeper.stderr.take().map(|mut pipe| pipe.read_to_end(&mut complaint)).transpose()?;
        keeper.wait().map(|_| complaint)
    };
    let complaint = tokio::task::spawn_blocking(run)
        .await
        .unwrap_or_else(|error| Err(error.into()))
        .map_err(|error| {
            Code::Unavailable
                .because(format!("cannot start {}: {error}; is subvisor installed?", client.binary.display()))
        })?;
    match serde_json::from_slice::<Error>(&complaint) {
        Ok(error) if error.code == Code::Busy => Ok(false),
        Ok(error) => Err(error),
        Err(_) if complaint.is_empty() => Ok(true),
        Err(_) => Err(unavailable(
            &client.home,
            &format!("did not start: {}", crate::text::quote(&String::from_utf8_lossy(&complaint))),
        )),
    }
}

fn unavailable(home: &Home, what: &str) -> Error {
    Code::Unavailable.because(format!("the supervisor {what}; see {}", home.supervisor_log().display()))
}
