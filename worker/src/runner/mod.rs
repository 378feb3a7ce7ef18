//! Runners: each turns one kind of program's stream into the same [`Event`]s. Guards, masking and
//! the ladder come after that, so they are the same for all.

mod acp;
mod acp_calls;
mod claude;
mod codex;
mod codex_rollout;
mod codex_subagents;
mod events;
mod gemini;
mod json;
mod opencode;
mod opencode_subagents;
mod shared;
mod stand_in;
mod tail;
mod text;

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use subvisor_protocol::job::{AttemptId, Program};
use subvisor_protocol::units::Usd;
use subvisor_protocol::{Bytes, Home, Runner, Usage};

pub use events::translate as translate_event;
pub use json::mend as mend_json;

pub fn definition(runner: Runner) -> &'static Definition {
    match runner {
        Runner::Claude => &claude::DEFINITION,
        Runner::Codex => &codex::DEFINITION,
        Runner::Opencode => &opencode::DEFINITION,
        Runner::Gemini => &gemini::DEFINITION,
        Runner::Acp => &acp::DEFINITION,
        Runner::Events => &events::DEFINITION,
        Runner::Text => &text::DEFINITION,
    }
}

/// All that a runner tells about itself.
pub struct Definition {
    /// A runner with a program of its own is a built-in role too.
    pub cli: Option<Cli>,
    pub takes_messages: bool,
    pub reports_tokens: bool,
    pub reports_cost: bool,
    /// Its cost comes too late to act on, so it is given its cap at the start.
    pub keeps_own_budget: bool,
    /// It prints nothing until it is done, so silence says nothing.
    pub is_silent: bool,
    pub(crate) start: fn(&Brief) -> Started,
}

pub type Variables<'a> = dyn Fn(&str) -> Option<PathBuf> + 'a;

/// The folder that a variable names, or else the usual one in `HOME`.
fn folder_or(named: &Variables, variable: &str, usual: &str) -> Option<PathBuf> {
    named(variable).or_else(|| Some(named("HOME")?.join(usual)))
}

pub struct Cli {
    pub program: &'static str,
    /// On npm.
    pub package: &'static str,
    pub title: &'static str,
    /// What it must write in a sandbox to refresh its login, given the path that each variable names.
    pub login: fn(&Variables) -> Option<PathBuf>,
}

impl Cli {
    /// Whether a role's `command` is this very program. Another might take `--version` for its work.
    pub fn is_all_of(&self, command: &[impl AsRef<OsStr>]) -> bool {
        matches!(command, [only] if Path::new(only).ends_with(self.program))
    }
}

/// With no adapter, the program's stdout is its answer. The error says why it cannot start.
pub(crate) type Started = Result<(Invocation, Option<Box<dyn Adapter>>), String>;

/// What an agent is to do.
pub(crate) struct Brief<'a> {
    pub id: AttemptId,
    pub program: &'a Program,
    pub prompt: &'a str,
    /// The latest [`Event::Checkpoint`] of the task.
    pub resume: Option<&'a str>,
    /// What is left of its own cost cap.
    pub budget: Option<Usd>,
    /// Another role can take over if this one is rate-limited.
    pub has_fallback: bool,
    /// In an earlier attempt of this run.
    pub has_called_tools: bool,
    pub cwd: &'a Path,
    pub is_sandboxed: bool,
    pub env: &'a BTreeMap<&'a Bytes, &'a Bytes>,
    pub home: &'a Home,
}

impl Brief<'_> {
    /// The role's `command`, to add to.
    fn invocation(&self) -> Invocation {
        Invocation::plain(self.program.argv.clone(), Vec::new())
    }

    fn variable(&self, name: &str) -> Option<&Bytes> {
        self.env.get(&Bytes::from(name)).copied().filter(|value| !value.0.is_empty())
    }

    /// The folder that a variable names.
    fn folder(&self, variable: &str) -> Option<PathBuf> {
        self.variable(variable).map(|path| self.cwd.join(path.as_os_str()))
    }

    fn folder_or(&self, variable: &str, usual: &str) -> Option<PathBuf> {
        folder_or(&|name| self.folder(name), variable, usual)
    }

    /// The prompt for a model, which on a retry may have done half of it.
    fn model_prompt(&self) -> String {
        let note = "An outage interrupted this request. Go on with it, and do not repeat what is done.\n\n";
        [if self.has_called_tools { note } else { "" }, self.prompt].concat()
    }

    /// For a program that has no other place for instructions. A continued conversation has them already.
    fn instructed_prompt(&self) -> String {
        match self.program.instructions.as_ref().filter(|_| self.id.run.run == 1) {
            Some(instructions) => format!("{instructions}\n\n{}", self.model_prompt()),
            None => self.model_prompt(),
        }
    }

    /// A file in the home with this content, for a program that takes settings in no other way.
    fn file(&self, name: &str, content: &str) -> Result<PathBuf, String> {
        let path = self.home.handouts().join(name);
        // Another worker's program may be reading it.
        let draft = path.with_extension(self.id.run.task.to_string());
        // On the far side of a launcher, the home is a scratch folder that nothing else needs.
        let _ = std::fs::DirBuilder::new().recursive(true).mode(0o700).create(self.home.handouts());
        let written = std::fs::write(&draft, content).and_then(|()| std::fs::rename(&draft, &path));
        written.map_err(|error| format!("cannot write {}: {error}", path.display())).map(|()| path)
    }
}

/// How to start its program.
pub(crate) struct Invocation {
    pub argv: Vec<Bytes>,
    /// On top of the task's environment.
    pub env: BTreeMap<Bytes, Bytes>,
    pub stdin: Vec<u8>,
    pub keep_stdin_open: bool,
}

impl Invocation {
    pub(crate) fn plain(argv: Vec<Bytes>, stdin: Vec<u8>) -> Self {
        Self { argv, env: BTreeMap::new(), stdin, keep_stdin_open: false }
    }

    fn add(&mut self, words: impl IntoIterator<Item = impl Into<Bytes>>) {
        self.argv.extend(words.into_iter().map(Into::into));
    }

    fn option(&mut self, name: &str, value: Option<impl Into<Bytes>>) {
        self.argv.extend(value.into_iter().flat_map(|value| [name.into(), value.into()]));
    }
}

pub(crate) trait Adapter {
    /// Adds what one line of stdout means to `events`.
    fn translate(&mut self, line: &str, events: &mut Vec<Event>);

    /// What to write to stdin to pass on a message, where the program takes any.
    fn message(&mut self, _text: &str) -> Option<Vec<u8>> {
        None
    }

    fn cancel(&mut self, _grace: Duration) -> Cancel {
        Cancel::Interrupt
    }

    /// Whether it has a source of events beside stdout, which [`Self::poll`] reads.
    fn wants_polling(&self) -> bool {
        false
    }

    fn poll(&mut self, _events: &mut Vec<Event>) {}

    /// Whether a tool may be running that the stream shows only when it is over.
    fn may_hide_a_call(&self) -> bool {
        false
    }

    /// The stream has ended.
    fn finish(&mut self, _exit_code: Option<i32>, _events: &mut Vec<Event>) {}
}

pub(crate) enum Cancel {
    /// To stdin.
    Write(Vec<u8>),
    /// SIGINT to the program alone.
    Interrupt,
}

#[derive(Debug, PartialEq)]
pub enum Event {
    /// Appended as it is to the text so far.
    Text(String),
    /// The next text is a new message.
    Break,
    /// Progress with nothing to show.
    Thinking,
    /// May come several times for one id, as when the input is known only later.
    ToolCall {
        id: Option<String>,
        name: String,
        input: Option<serde_json::Value>,
    },
    ToolResult {
        id: Option<String>,
        output: String,
    },
    /// A call of this tool was not allowed.
    Denied(String),
    /// An increment.
    Usage(Usage),
    Checkpoint(String),
    Heartbeat,
    Answer(String),
    Failure {
        message: String,
        retryable: bool,
    },
    Warning(String),
    /// The line means nothing here, and goes to the log.
    Other,
    /// The line was meant as an event, and is wrong in this way.
    Malformed(String),
    /// For the program's stdin.
    Write(Vec<u8>),
    CloseStdin,
    /// SIGINT to a program that would go on after its failure.
    Interrupt,
}
