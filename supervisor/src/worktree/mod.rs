//! Tasks' git worktrees, through the git command.
//!
//! The supervisor reaps all its children in one place and has no environment to speak of, so it
//! sends each errand to a process of its own, which runs git as the task's caller would.

mod git;
mod keeping;
mod snapshot;

use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;
use subvisor_protocol::job::OWN_BINARY;
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::units::show_duration;
use subvisor_protocol::{Bytes, Code, Home, Result, Worktree, World};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use git::Git;
pub use keeping::draft_of;
pub use snapshot::patch;

#[derive(Serialize, Deserialize)]
pub enum Errand {
    /// Gives the folder's `Checkout`, and whether it has uncommitted changes.
    Find(Bytes),
    /// With the subfolder that the task runs in.
    Make(Worktree, String),
    Tidy(Worktree),
}

/// Kills the errand and its git, unless they are done.
struct Running(Option<ProcessId>);

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(leader) = self.0.filter(|leader| ProcessId::of(leader.pid) == Some(*leader)) {
            let _ = killpg(Pid::from_raw(leader.pid), Signal::SIGKILL);
        }
    }
}

impl Errand {
    fn patience(&self) -> Duration {
        Duration::from_secs(if let Self::Make(..) = self { 600 } else { 60 })
    }

    /// With no `world`, git gets the supervisor's.
    pub async fn run<T: DeserializeOwned>(self, world: Option<&World>) -> Result<T> {
        let answer = async {
            let (ours, theirs) = UnixStream::pair()?;
            let mut command = Command::new(OWN_BINARY);
            command
                .arg0("subvisor")
                .arg("worktree")
                .process_group(0)
                .env_clear()
                .envs(Home::passed_variables());
            command
                .stdin(OwnedFd::from(theirs.try_clone()?))
                .stdout(OwnedFd::from(theirs))
                .stderr(Stdio::null());
            let _running = Running(ProcessId::of(command.spawn()?.id() as i32));
            drop(command);
            ours.set_nonblocking(true)?;
            let (mut link, mut answer) = (tokio::net::UnixStream::from_std(ours)?, Vec::new());
            link.write_all(&serde_json::to_vec(&(&self, world))?).await?;
            link.shutdown().await?;
            link.read_to_end(&mut answer).await?;
            std::io::Result::Ok(serde_json::from_slice(&answer)?)
        };
        match tokio::time::timeout(self.patience(), answer).await {
            Ok(answer) => answer
                .unwrap_or_else(|error| Err(Code::Unavailable.because(format!("cannot run git: {error}")))),
            Err(_) => {
                Err(Code::Unavailable
                    .because(format!("git took more than {}", show_duration(self.patience()))))
            }
        }
    }
}

/// The hidden verb: one errand from stdin, and its answer to stdout.
pub fn do_errand() -> serde_json::Result<()> {
    let (errand, world): (Errand, Option<World>) = serde_json::from_reader(std::io::stdin().lock())?;
    if let Some(world) = &world {
        world.inheritance.apply();
    }
    let git = Git::new(world.map(|world| world.env));
    let answer = match errand {
        Errand::Find(folder) => keeping::find(&git, folder.as_os_str().as_ref()).map(|found| json!(found)),
        Errand::Make(worktree, subfolder) => keeping::make(&git, &worktree, &subfolder).map(|()| json!(null)),
        Errand::Tidy(worktree) => keeping::tidy(&git, &worktree).map(|()| json!(null)),
    };
    serde_json::to_writer(std::io::stdout(), &answer)
}
