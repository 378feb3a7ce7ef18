//! `run` and `continue`.

use std::ffi::OsString;
use std::io::{self, IsTerminal};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

use indicatif::ProgressBar;
use subvisor_protocol::text::harmless;
use subvisor_protocol::{Bytes, Code, Kind, Reason, RunId, Runner, Status, Task, TaskSpec, Work};
use tokio::sync::Notify;

use super::attend::{self, Attendant};
use super::options::{self, Options, choice};
use super::{Context, Failure, Outcome, exit_code, output, print, relay, table};

pub const AFTER_DASHES: &str =
    "give the program after `--`, as in `subvisor run -- ls -l`, or a role with --agent";

#[derive(clap::Args)]
#[command(
    override_usage = "subvisor run [OPTIONS] -- PROGRAM [ARG]...
       subvisor run [OPTIONS] --agent ROLE PROMPT
       subvisor run [OPTIONS] --runner KIND [--prompt TEXT] -- PROGRAM [ARG]...",
    after_help = "Examples:
  subvisor run --timeout 10m -- cargo test
  subvisor run --background --agent scripted 'sleep 2s; answer hello'"
)]
pub struct Run {
    /// Print the task's id and return at once
    #[arg(long, short)]
    background: bool,
    /// Run an agent in this role
    #[arg(long, value_name = "ROLE", conflicts_with_all = ["runner", "stdin"])]
    agent: Option<String>,
    /// Run PROGRAM as an agent of this kind
    #[arg(long, value_name = "KIND", value_parser = choice::<Runner>(), conflicts_with = "stdin")]
    runner: Option<Runner>,
    /// The agent's prompt; - reads it from stdin
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<OsString>,
    /// The command's stdin; - passes this one on [default: empty]
    #[arg(long, value_name = "FILE")]
    stdin: Option<PathBuf>,
    /// Start nothing if an unfinished or completed task of the session has this key
    #[arg(long)]
    key: Option<String>,
    #[command(flatten)]
    options: Options,
    #[arg(hide = true)]
    words: Vec<OsString>,
    #[arg(last = true, hide = true)]
    program: Vec<OsString>,
}

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor continue t-k3f9q2 'now fix the first fault'")]
pub struct Continue {
    /// The task, or the beginning of its id
    id: String,
    /// - reads it from stdin
    prompt: OsString,
    /// Print the task's id and return at once
    #[arg(long, short)]
    background: bool,
    #[command(flatten)]
    options: Options,
}

impl Run {
    pub async fn run(self, context: &Context) -> Outcome {
        let Self { background, agent, runner, prompt, stdin, key, options, words, program } = self;
        let usage = |message: &str| Err(Failure::Usage(message.into()));
        let argv = |program: Vec<OsString>| program.into_iter().map(Bytes::from).collect();
        let mut streamed = None;
        let work = match (agent, runner) {
            (Some(role), _) => {
                match <[_; 1]>::try_from(prompt.into_iter().chain(words).chain(program).collect::<Vec<_>>()) {
                    Ok([prompt]) => Work::Agent { role: Some(role), prompt: options::text_or_stdin(prompt)? },
                    Err(_) => {
                        return usage(
                            "--agent takes one prompt; put it in quotes, or pass - to read it from stdin",
                        );
                    }
                }
            }
            _ if program.is_empty() || !words.is_empty() => {
                return usage(AFTER_DASHES);
            }
            (None, Some(runner)) => Work::Program {
                runner,
                argv: argv(program),
                prompt: prompt.map(options::text_or_stdin).transpose()?.unwrap_or_default(),
            },
            (None, None) if prompt.is_some() => {
                return usage("--prompt is for an agent; add --runner, or use --stdin");
            }
            (None, None) => {
                // A caller that stays can lend the file itself, whatever its size.
                let (lent, read) = if background { (None, stdin) } else { (stdin, None) };
                streamed = lent.as_deref().map(options::open).transpose()?.map(OwnedFd::from);
                Work::Command {
                    argv: argv(program),
                    stdin: Bytes(read.as_deref().map(options::read).transpose()?.unwrap_or_default()),
                }
            }
        };
        start(context, options.spec(work, key), background, streamed).await
    }
}

impl Continue {
    pub async fn run(self, context: &Context) -> Outcome {
        let work = Work::Continue {
            task: context.client.resolve(&self.id).await?,
            prompt: options::text_or_stdin(self.prompt)?,
        };
        start(context, self.options.spec(work, None), self.background, None).await
    }
}

async fn start(context: &Context, spec: TaskSpec, in_background: bool, stdin: Option<OwnedFd>) -> Outcome {
    if !in_background {
        return foreground(context, spec, stdin).await;
    }
    let (run, warnings) = context.client.start_with_warnings(spec).await?;
    warnings.iter().for_each(print::note);
    match context.json {
        true => print::json(&context.client.show(run).await?.task.flat())?,
        false => print::line(run.task)?,
    }
    Ok(0)
}

async fn foreground(context: &Context, spec: TaskSpec, stdin: Option<OwnedFd>) -> Outcome {
    let is_command = matches!(spec.work, Work::Command { .. });
    let passes_through = is_command && !context.json;
    let (mut readers, mut streams) = (Vec::new(), Vec::new());
    if passes_through || stdin.is_some() {
        let (out, err) = relay::pipes()
            .map_err(|error| Code::Unavailable.because(format!("cannot make a pipe: {error}")))?;
        readers.extend([out.reader, err.reader].into_iter().filter(|_| passes_through));
        streams.extend([out.writer, err.writer].into_iter().chain(stdin));
    }
    let mut attendant = Attendant::new()?;
    let mut watch = attendant.or_exit(context.client.attend(spec, streams)).await?;
    watch.warnings().iter().for_each(print::note);
    let (accepted, owned, unwritable) = (watch.accepted()[0], attend::owned(&watch), Notify::new());

    let copies = async {
        let Ok([out, err]) = <[_; 2]>::try_from(readers) else { return Ok(()) };
        let out = async { relay::copy(out, io::stdout()).await.inspect_err(|_| unwritable.notify_one()) };
        tokio::join!(out, relay::copy(err, io::stderr())).0
    };
    let ended = async {
        tokio::select! {
            biased;
            ended = watch.next(None, 1) => ended,
            never = show_progress(context, accepted.run), if !is_command && io::stderr().is_terminal() => never,
        }
    };
    let both = async { tokio::try_join!(ended, async { Ok(copies.await) }) };
    let (ended, copied) = attendant.during(&context.client, owned, &unwritable, both).await?;
    let Some(task) = ended.first() else {
        return Err(Code::Unavailable.because("the supervisor named no task").into());
    };

    let was_deserted = attendant.was_deserted && task.record.reason == Some(Reason::Stopped);
    attendant.leave();
    let record = &task.record;
    let lost_reader = record.status == Status::Cancelled
        && copied.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::BrokenPipe);
    match (context.json, passes_through && accepted.fresh) {
        (true, _) => print::json(&task.flat())?,
        (false, true) if lost_reader => {}
        (false, true) => copied?,
        (false, false) => print_answer(context, task).await?,
    }
    watch.acknowledge().await?;
    // A command that fails, or whose reader has had enough, needs no more said than in a shell.
    let is_plain = |reason| reason == Reason::Exit || reason == Reason::Stopped && lost_reader;
    if !context.json && (!record.reason.is_none_or(is_plain) || !record.survivors.is_empty()) {
        let cause = if was_deserted { " Nobody was reading its output any more." } else { "" };
        print::note(print::summary(record) + cause);
    }
    if !context.json && record.worktree.as_ref().is_some_and(|worktree| Path::new(&worktree.path).exists()) {
        print::note(format_args!("`subvisor diff {}` gives its changes", record.id));
    }
    Ok(exit_code(record))
}

/// The whole answer, which the result may hold only the ends of, or a command's stored streams.
async fn print_answer(context: &Context, task: &Task) -> Result<(), Failure> {
    let is_cut = task.result.as_ref().is_some_and(|result| result.truncated);
    let is_command = task.record.kind == Kind::Command;
    if is_command || is_cut && task.record.status == Status::Completed {
        match output::print_whole(context, task.record.run_id(), task.record.kind).await {
            Err(Failure::Refused(error)) if error.code == Code::Expired => {}
            printed => return printed,
        }
    }
    Ok(print::result(task, task.record.reason.is_some())?)
}

/// A line on the terminal that follows the agent, until this is dropped.
async fn show_progress<Never>(context: &Context, run: RunId) -> Never {
    let spinner = ProgressBar::new_spinner().with_finish(indicatif::ProgressFinish::AndClear);
    spinner.println(format!("subvisor: {}", run.task));
    loop {
        if let Ok(record) = context.client.show(run).await.map(|detail| detail.task.record) {
            let calls = record.tool_calls.filter(|&calls| calls > 0).map(|calls| format!("{calls} calls"));
            let cost = record.usage.cost_usd.map(|cost| cost.to_string());
            let tool = record
                .last_tool
                .as_ref()
                .map(|tool| format!("{tool} {}", record.last_tool_input.as_deref().unwrap_or("")));
            let parts: Vec<_> =
                [Some(record.status.to_string()), Some(print::elapsed(&record)), calls, cost, tool]
                    .into_iter()
                    .flatten()
                    .collect();
            spinner.set_message(table::fit(&harmless(&parts.join(" · ")), table::width().saturating_sub(3)));
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
