//! `session` and `turn`.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitStatus};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use subvisor_protocol::messages::TurnEnd;
use subvisor_protocol::text::quote;
use subvisor_protocol::units::{Timestamp, show_duration};
use subvisor_protocol::{Client, Home, SessionName};
use tokio::signal::unix::{SignalKind, signal};

use super::table::{self, Column};
use super::{BY_SIGNAL, Context, Failure, Outcome, SESSION_VARIABLE, print};

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor session run -- ./orchestrate.sh")]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Run a program in a new session, whose tasks are cancelled when it ends
    #[command(after_help = "Example:
  subvisor session run -- sh -c 'subvisor run --background -- date; subvisor join'")]
    Run {
        #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
        program: Vec<OsString>,
    },
    /// List the open sessions
    #[command(after_help = "Example:
  subvisor session list")]
    List,
    /// Cancel all of a session's tasks, and forget it
    #[command(after_help = "Example:
  subvisor session end review")]
    End { name: SessionName },
}

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor turn end --session review")]
pub struct TurnArgs {
    #[command(subcommand)]
    verb: TurnVerb,
}

#[derive(clap::Subcommand)]
enum TurnVerb {
    /// Cancel the turn's unfinished tasks; none of its results is delivered later
    #[command(after_help = "Example:
  subvisor turn end --session review")]
    End,
}

impl TurnArgs {
    pub async fn run(self, context: &Context) -> Outcome {
        let TurnVerb::End = self.verb;
        let end = context.client.end_turn().await.map_err(|error| match error.code {
            subvisor_protocol::Code::InvalidInput => Failure::Usage(error.message),
            _ => error.into(),
        })?;
        print_end(context, &format!("turn {}", end.turn), &end)
    }
}

fn print_end(context: &Context, what: &str, end: &TurnEnd) -> Outcome {
    let ids: Vec<_> = end.cancelled.iter().map(ToString::to_string).collect();
    match (context.json, ids.is_empty()) {
        (true, _) => print::json(end)?,
        (false, true) => print::line(format_args!("{what} ended"))?,
        (false, false) => print::line(format_args!("{what} ended; cancelled {}", ids.join(", ")))?,
    }
    Ok(0)
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        match self.verb {
            Verb::Run { program } => run_parent(context, &program).await,
            Verb::End { name } => print_end(
                context,
                &format!("session {name}"),
                &context.client.end_session(name.clone(), false).await?,
            ),
            Verb::List => list(context).await,
        }
    }
}

async fn list(context: &Context) -> Outcome {
    let sessions = context.client.sessions().await?;
    let each = || sessions.iter();
    match (context.json, sessions.is_empty()) {
        (true, _) => print::json(&sessions)?,
        (false, true) => print::note("no sessions"),
        (false, false) => print::bytes(table::render(vec![
            Column::new("TURN", each().map(|session| session.turn)).right_aligned(),
            Column::new("UNFINISHED", each().map(|session| session.unfinished)).right_aligned(),
            Column::new("UNDELIVERED", each().map(|session| session.undelivered)).right_aligned(),
            Column::new(
                "AGE",
                each().map(|session| show_duration(Timestamp::now().since(session.opened_at))),
            )
            .right_aligned(),
            Column::new(
                "OWNER",
                each().map(|session| session.owner_pid.map(|pid| pid.to_string()).unwrap_or_default()),
            )
            .optional(),
            Column::new("SESSION", each().map(|session| &session.name)),
        ]))?,
    }
    Ok(0)
}

async fn run_parent(context: &Context, program: &[OsString]) -> Outcome {
    let name = context.named_session().unwrap_or_else(SessionName::single_use);
    let client = context.client.clone().in_session(Some(name.clone()));
    let opened = client.open_session().await?;

    let mut command = Command::new(&program[0]);
    command.args(&program[1..]).env(SESSION_VARIABLE, opened.as_str());
    let home = client.home();
    if Home::locate(None).as_ref() != Ok(home) {
        command.env(Home::VARIABLE, home.root());
    }
    subvisor_worker::os::die_with_parent(&mut command);
    let status = supervise(command).await;
    // Inside a task the session is the task's own, and lasts as long as that.
    if opened == name {
        end(&client, name, status.as_ref().is_ok_and(|status| status.signal().is_some())).await?;
    }
    Ok(match status {
        Ok(status) => status.code().or(status.signal().map(|signal| BY_SIGNAL + signal)).unwrap_or(1),
        Err(error) => {
            let (code, cause) = match is_missing(&program[0]) {
                true => (127, "there is no such program".into()),
                false => (126, error.to_string()),
            };
            print::note(format_args!("cannot run {}: {cause}", quote(&program[0].to_string_lossy())));
            code
        }
    })
}

/// The error cannot tell: one closed folder on the `PATH` makes it "permission denied".
fn is_missing(program: &OsStr) -> bool {
    match program.as_encoded_bytes().contains(&b'/') {
        true => !Path::new(program).exists(),
        false => !std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
            .any(|folder| folder.join(program).exists()),
    }
}

/// Waits for the program and passes signals on, but for a Ctrl-C that the terminal has sent it too.
async fn supervise(mut command: Command) -> std::io::Result<ExitStatus> {
    let (mut changes, mut terminate) = (signal(SignalKind::child())?, signal(SignalKind::terminate())?);
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut child = command.spawn()?;
    let shares_terminal = || {
        std::fs::File::open("/dev/tty")
            .is_ok_and(|tty| nix::unistd::tcgetpgrp(tty) == Ok(nix::unistd::getpgrp()))
    };
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let passed_on = tokio::select! {
            _ = changes.recv() => None,
            _ = terminate.recv() => Some(Signal::SIGTERM),
            _ = interrupt.recv() => Some(Signal::SIGINT).filter(|_| !shares_terminal()),
        };
        // It is not reaped yet, so the pid is still its own.
        let _ = passed_on.map(|signal| kill(Pid::from_raw(child.id() as i32), signal));
    }
}

/// Ends the session, and returns when nothing of it is left running.
async fn end(client: &Client, name: SessionName, owner_died: bool) -> subvisor_protocol::Result<()> {
    match client.end_session(name, owner_died).await {
        Err(error) if error.code != subvisor_protocol::Code::UnknownSession => Err(error),
        _ => client.stop(None, None).await?.all().await.map(drop),
    }
}
