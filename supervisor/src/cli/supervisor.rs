//! The verbs about the supervisor itself: `status`, `serve`, `shutdown` and `restart`.

use serde_json::json;
use subvisor_protocol::Code;
use subvisor_protocol::messages::SupervisorStatus;

use super::{Context, Outcome, print};
use crate::life::{self, Mode};

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor status --json")]
pub struct Status {}

#[derive(clap::Args)]
#[command(after_help = "Nothing restarts it after a crash, and it does not leave when idle.

Example:
  subvisor serve --home /srv/subvisor")]
pub struct Serve {}

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor shutdown")]
pub struct Shutdown {}

#[derive(clap::Args)]
#[command(after_help = "Example:
  cargo install --locked --path supervisor && subvisor restart")]
pub struct Restart {}

impl Status {
    pub async fn run(self, context: &Context) -> Outcome {
        print_status(context, context.client.status().await?)
    }
}

impl Serve {
    pub async fn run(self, context: &Context) -> Outcome {
        life::serve(context.client.home(), Mode::Foreground, None).await?;
        Ok(0)
    }
}

impl Shutdown {
    pub async fn run(self, context: &Context) -> Outcome {
        match (context.client.shutdown().await?, context.json) {
            (stopped, true) => print::json(&json!({"running": false, "stopped": stopped}))?,
            (true, false) => print::line("the supervisor has stopped")?,
            (false, false) => print::line("no supervisor was running")?,
        }
        Ok(0)
    }
}

impl Restart {
    pub async fn run(self, context: &Context) -> Outcome {
        let binary = std::env::current_exe()
            .map_err(|error| Code::Unavailable.because(format!("cannot find this binary: {error}")))?;
        print_status(context, Some(context.client.restart(binary).await?))
    }
}

fn print_status(context: &Context, status: Option<SupervisorStatus>) -> Outcome {
    let home = context.client.home().root();
    match (&status, context.json) {
        (status, true) => print::json(&json!({
            "running": status.is_some(),
            "pid": status.as_ref().map(|status| status.pid),
            "version": status.as_ref().map(|status| &status.version),
            "home": home.to_string_lossy(),
            "tasks": {
                "pending": status.as_ref().map(|status| status.pending),
                "running": status.as_ref().map(|status| status.running),
            },
        }))?,
        (Some(SupervisorStatus { pid, version, pending, running }), false) => {
            print::line(format_args!(
                "subvisor {version} runs as pid {pid} in {}\n{running} running, {pending} pending",
                home.display()
            ))?;
        }
        (None, false) => print::line(format_args!(
            "no supervisor runs in {}; the first call that needs one starts it",
            home.display()
        ))?,
    }
    Ok(0)
}
