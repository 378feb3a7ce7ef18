//! The command line: a file for each verb, each a thin user of the client.

mod attend;
mod batch;
mod batch_file;
mod config;
mod diff;
mod doctor;
mod events;
mod hook;
mod inject;
mod join;
mod list;
mod manuals;
mod mcp;
mod metrics;
mod options;
pub mod order;
mod output;
pub mod print;
mod relay;
mod run;
mod send;
mod session;
mod set;
mod setup;
mod show;
mod stop;
mod supervisor;
mod table;
mod top;
mod usage;
mod wait;

use std::ffi::OsString;
use std::io;
use std::path::PathBuf;
use std::pin::Pin;

use clap::error::ErrorKind;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use serde_json::json;
use subvisor_protocol::job::OWN_BINARY;
use subvisor_protocol::text::harmless;
use subvisor_protocol::{Client, Code, Error, Home, Reason, Record, SessionName, Status, TaskId};

pub const REFUSED: i32 = 125;
const USAGE: i32 = 2;
const GAVE_UP: i32 = 75;
const CANCELLED: i32 = 124;
/// As a shell reports a death by that signal.
const BY_SIGNAL: i32 = 128;
const HELP_WIDTH: usize = 100;
const SESSION_VARIABLE: &str = "SUBVISOR_SESSION";

/// Runs subagents and commands so that none crashes unnoticed, outlives its stop or floods its parent.
#[derive(Parser)]
#[command(
    name = "subvisor",
    version,
    max_term_width = HELP_WIDTH,
    after_help = "Example:
  id=$(subvisor run --background -- cargo build)
  subvisor list
  subvisor stop $id"
)]
struct Cli {
    #[command(subcommand)]
    verb: Verb,
    /// The supervisor's folder [default: $SUBVISOR_HOME, else ~/.local/state/subvisor]
    #[arg(long, global = true, value_name = "DIR", help_heading = "Everywhere")]
    home: Option<PathBuf>,
    /// Act as this session, which sees only its own tasks [default: $SUBVISOR_SESSION]
    #[arg(long, global = true, value_name = "NAME", help_heading = "Everywhere")]
    session: Option<SessionName>,
    /// Print only JSON on stdout
    #[arg(long, global = true, help_heading = "Everywhere")]
    json: bool,
}

// Deferred, so that a call builds the arguments of its own verb alone.
#[derive(Subcommand)]
#[command(defer = true)]
enum Verb {
    /// Run a command or an agent, and wait for it
    Run(run::Run),
    /// Run many tasks from a file of JSON lines, and wait for them all
    Batch(batch::Args),
    /// List live and recent tasks
    List(list::Args),
    /// Show one task with its timeline, its processes and its result
    Show(show::Args),
    /// Watch tasks live, and stop or spare them
    Top(top::Args),
    /// Print a command's output, or an agent's whole answer
    Output(output::Args),
    /// Wait for tasks and print their results
    Wait(wait::Args),
    /// Stop tasks, and return when all their processes are gone
    Stop(stop::Args),
    /// Change a live task's limits; only the operator may
    Set(set::Args),
    /// Print what a worktree task has changed, as one patch: commits, edits and new files
    Diff(diff::Args),
    /// Wait for the turn's tasks, and print each result that nobody was given, labelled for a model
    Join(join::Args),
    /// End a session's turn
    Turn(session::TurnArgs),
    /// Run a parent in a session of its own, or list or end sessions
    Session(session::Args),
    /// Give an ended agent task its next prompt, in the same conversation
    Continue(run::Continue),
    /// Give a running agent a message
    Send(send::Args),
    /// Print the ordered log of what happened, or one task's transcript
    Events(events::Args),
    /// Do real harm to a running task, to test what its parent does then
    Inject(inject::Args),
    /// Serve the tools of a parent agent over stdio, in the Model Context Protocol
    Mcp(mcp::Args),
    /// Answer a host's hook event from stdin: hold a final answer until the turn's results are read
    Hook(hook::Args),
    /// Say whether a supervisor runs, without starting one
    Status(supervisor::Status),
    /// Run the supervisor in the foreground, for a service manager
    Serve(supervisor::Serve),
    /// Stop all tasks and the supervisor, whatever its version
    Shutdown(supervisor::Shutdown),
    /// Move the supervisor to this binary, keeping its tasks, its queue and its waiting clients
    Restart(supervisor::Restart),
    /// Check or show the configuration, or print its JSON Schema
    Config(config::Args),
    /// Check the configuration, the home, the kernel, the supervisor, agent CLIs and hosts
    Doctor(doctor::Args),
    /// Print the supervisor's figures in Prometheus's text format, without starting one
    Metrics(metrics::Args),
    /// Print a shell's completions
    Completions(manuals::Completions),
    /// Print the manual page
    Man(manuals::Manual),
    /// Give an agent CLI subvisor's tools, and the hook that joins its tasks before it answers
    Setup(setup::Args),
}

/// What every verb works with.
struct Context {
    client: Client,
    session: Option<SessionName>,
    json: bool,
}

impl Context {
    /// The session that the command line names. An inherited one is an outer parent's.
    fn named_session(&self) -> Option<SessionName> {
        let inherited = std::env::var(SESSION_VARIABLE).ok();
        self.session.clone().filter(|name| Some(name.as_str()) != inherited.as_deref())
    }

    async fn resolve_all(&self, names: &[String]) -> Result<Vec<TaskId>, Error> {
        let mut ids = Vec::new();
        for name in names {
            ids.push(self.client.resolve(name).await?);
        }
        Ok(ids)
    }
}

enum Failure {
    Usage(String),
    Refused(Error),
    /// Stdout cannot be written.
    Output(io::Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Output(error)
    }
}

/// The exit code, or why there is none of the verb's own.
type Outcome = Result<i32, Failure>;

pub fn main(args: Vec<OsString>) -> i32 {
    let (json, outcome) = match parse(&args) {
        Ok(cli) => (cli.json, crate::block_on(dispatch(cli)).unwrap_or_else(|error| Err(error.into()))),
        Err(help)
            if !help.use_stderr() || help.kind() == ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            let _ = help.print();
            return help.exit_code();
        }
        Err(error) => (
            args.iter().take_while(|arg| *arg != "--").any(|arg| arg == "--json"),
            Err(Failure::Usage(usage::explain(&error, &args))),
        ),
    };
    let (error, code) = match outcome {
        Ok(code) => return code,
        // Whoever reads has had enough, as with `| head`.
        Err(Failure::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            return BY_SIGNAL + nix::libc::SIGPIPE;
        }
        Err(Failure::Output(error)) => {
            (Code::InvalidInput.because(format!("cannot write to stdout: {error}")), REFUSED)
        }
        Err(Failure::Usage(message)) => (Code::InvalidInput.because(message), USAGE),
        Err(Failure::Refused(error)) => (error, REFUSED),
    };
    if !json || print::json(&json!({"error": error})).is_err() {
        print::note(harmless(&error.message));
    }
    // Hosts take a hook's failure for an order to block.
    let verb = Cli::command().ignore_errors(true).try_get_matches_from(&args).ok();
    if verb.is_some_and(|verb| verb.subcommand_name() == Some("hook")) { 0 } else { code }
}

fn parse(args: &[OsString]) -> Result<Cli, clap::Error> {
    let whole = Cli::command();
    // clap copies the global arguments into each verb that it has, which is most of what parsing costs.
    let command = match args.get(1).and_then(|name| whole.find_subcommand(name)) {
        Some(verb) => clap::Command::new("subvisor")
            .max_term_width(HELP_WIDTH)
            .args(whole.get_arguments())
            .subcommand(verb),
        None => whole,
    };
    Cli::from_arg_matches_mut(&mut command.try_get_matches_from(args)?)
}

async fn dispatch(cli: Cli) -> Outcome {
    let from_variable = || {
        std::env::var_os(SESSION_VARIABLE)
            .filter(|name| !name.is_empty())
            .map(|name| name.to_string_lossy().parse())
    };
    let session = cli.session.map(Ok).or_else(from_variable).transpose()?;
    let client = Client::new(Home::locate(cli.home)?).in_session(session.clone()).with_binary(OWN_BINARY);
    let context = &Context { client, session, json: cli.json };
    match cli.verb {
        Verb::Run(verb) => apart(|| verb.run(context)).await,
        Verb::Batch(verb) => apart(|| verb.run(context)).await,
        Verb::List(verb) => apart(|| verb.run(context)).await,
        Verb::Show(verb) => apart(|| verb.run(context)).await,
        Verb::Top(verb) => apart(|| verb.run(context)).await,
        Verb::Output(verb) => apart(|| attend::while_read(verb.run(context))).await,
        Verb::Wait(verb) => apart(|| verb.run(context)).await,
        Verb::Stop(verb) => apart(|| verb.run(context)).await,
        Verb::Set(verb) => apart(|| verb.run(context)).await,
        Verb::Diff(verb) => apart(|| verb.run(context)).await,
        Verb::Join(verb) => apart(|| verb.run(context)).await,
        Verb::Turn(verb) => apart(|| verb.run(context)).await,
        Verb::Session(verb) => apart(|| verb.run(context)).await,
        Verb::Continue(verb) => apart(|| verb.run(context)).await,
        Verb::Send(verb) => apart(|| verb.run(context)).await,
        Verb::Events(verb) => apart(|| attend::while_read(verb.run(context))).await,
        Verb::Inject(verb) => apart(|| verb.run(context)).await,
        Verb::Mcp(verb) => apart(|| verb.run(context)).await,
        Verb::Hook(verb) => apart(|| verb.run(context)).await,
        Verb::Status(verb) => apart(|| verb.run(context)).await,
        Verb::Serve(verb) => apart(|| verb.run(context)).await,
        Verb::Shutdown(verb) => apart(|| verb.run(context)).await,
        Verb::Restart(verb) => apart(|| verb.run(context)).await,
        Verb::Config(verb) => verb.run(context),
        Verb::Doctor(verb) => apart(|| verb.run(context)).await,
        Verb::Metrics(verb) => apart(|| verb.run(context)).await,
        Verb::Completions(verb) => verb.run(),
        Verb::Man(verb) => verb.run(),
        Verb::Setup(verb) => verb.run(context),
    }
}

/// Keeps a verb's state and stack frame out of [`dispatch`], or each call would touch those of the largest.
#[inline(never)]
fn apart<'a, Work: Future<Output = Outcome> + 'a>(
    begin: impl FnOnce() -> Work,
) -> Pin<Box<dyn Future<Output = Outcome> + 'a>> {
    Box::pin(begin())
}

/// The exit code that stands for a run.
fn exit_code(record: &Record) -> i32 {
    match (record.status, record.reason, record.signal) {
        (Status::Cancelled, ..) => CANCELLED,
        (Status::Failed, Some(Reason::Exit | Reason::SpawnFailed), _) => record.exit_code.unwrap_or(1),
        (Status::Failed, Some(Reason::Crashed), Some(signal)) => BY_SIGNAL + signal,
        (Status::Failed, ..) => 1,
        (Status::Pending | Status::Running | Status::Stopping | Status::Completed, ..) => 0,
    }
}
