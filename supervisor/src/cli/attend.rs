//! Ending a foreground call, and the tasks that it owns, when it is interrupted or nobody reads its
//! output any more.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use subvisor_protocol::{Client, Code, Error, TaskId, Watch, os};
use tokio::io::Interest;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Notify;

use super::{BY_SIGNAL, Outcome};

/// `… | head -1` leaves just as a short task ends, which must not turn its success into a stop.
const READER_ALLOWANCE: Duration = Duration::from_millis(250);
/// Once its tasks are stopped, how long an interrupted call waits for a reader that has stalled.
const STALL_ALLOWANCE: Duration = Duration::from_secs(2);
/// `timeout` signals both its child and its group, which is one request and not two.
const ECHO: Duration = Duration::from_millis(100);

pub struct Attendant {
    interrupt: Signal,
    terminate: Signal,
    /// It has stopped its tasks because the reader of stdout left.
    pub was_deserted: bool,
}

impl Attendant {
    pub fn new() -> Result<Self, Error> {
        let catch = |kind| {
            signal(kind).map_err(|error| Code::Unavailable.because(format!("cannot catch signals: {error}")))
        };
        Ok(Self {
            interrupt: catch(SignalKind::interrupt())?,
            terminate: catch(SignalKind::terminate())?,
            was_deserted: false,
        })
    }

    async fn signalled(&mut self) -> i32 {
        tokio::select! {
            _ = self.interrupt.recv() => nix::libc::SIGINT,
            _ = self.terminate.recv() => nix::libc::SIGTERM,
        }
    }

    async fn signalled_anew(&mut self) -> i32 {
        let last = Instant::now();
        loop {
            let signal = self.signalled().await;
            if last.elapsed() >= ECHO {
                return signal;
            }
        }
    }

    /// Does `work`, or exits at a signal. Tasks that were started then stop as their owner is gone.
    pub async fn or_exit<T>(&mut self, work: impl Future<Output = T>) -> T {
        tokio::select! {
            biased;
            value = work => value,
            signal = self.signalled() => std::process::exit(BY_SIGNAL + signal),
        }
    }

    /// Lets signals end this process again, as no handler can interrupt a write that blocks.
    pub fn leave(self) {
        [nix::libc::SIGINT, nix::libc::SIGTERM].into_iter().for_each(subvisor_worker::os::restore_default);
    }

    /// Does `work`, which waits for the `owned` tasks. The first signal stops them, the second
    /// allows no more grace, and the third exits. `unwritable` is told when stdout has failed.
    /// `work` must not block this thread.
    pub async fn during<T>(
        &mut self,
        client: &Client,
        owned: Vec<TaskId>,
        unwritable: &Notify,
        work: impl Future<Output = T>,
    ) -> T {
        let stop = |grace| {
            let (client, owned) = (client.clone(), owned.clone());
            tokio::spawn(async move { client.stop(Some(owned), grace).await?.all().await.map(drop) })
        };
        let react = async {
            let signal = tokio::select! {
                signal = self.signalled() => signal,
                () = unwritable.notified() => nix::libc::SIGPIPE,
                () = reader_gone() => {
                    self.was_deserted = true;
                    nix::libc::SIGPIPE
                }
            };
            if owned.is_empty() {
                return signal;
            }
            let stopping = stop(None);
            let stalled = async {
                let _ = stopping.await;
                tokio::time::sleep(STALL_ALLOWANCE).await
            };
            let insisted = async {
                self.signalled_anew().await;
                stop(Some(Duration::ZERO));
                self.signalled_anew().await
            };
            tokio::select! {
                signal = insisted => signal,
                () = stalled => signal,
            }
        };
        tokio::select! {
            biased;
            value = work => value,
            signal = react => std::process::exit(BY_SIGNAL + signal),
        }
    }
}

/// The tasks that this call started, and not those that a key named.
pub fn owned(watch: &Watch) -> Vec<TaskId> {
    watch.accepted().iter().filter(|each| each.fresh).map(|each| each.run.task).collect()
}

/// Does `work`, which only prints. While it has nothing to print, no failed write would end it.
pub async fn while_read(work: impl Future<Output = Outcome>) -> Outcome {
    tokio::select! {
        biased;
        outcome = work => outcome,
        () = reader_gone() => Err(io::Error::from(io::ErrorKind::BrokenPipe).into()),
    }
}

/// Resolves when stdout is a pipe whose reader has left, even if nothing is being written.
async fn reader_gone() {
    tokio::time::sleep(READER_ALLOWANCE).await;
    match io::stdout().as_fd().try_clone_to_owned().and_then(|stdout| os::register(stdout, Interest::ERROR)) {
        Ok(stdout) if stdout.ready(Interest::ERROR).await.is_ok() => {
            tokio::time::sleep(READER_ALLOWANCE).await
        }
        _ => std::future::pending().await,
    }
}
