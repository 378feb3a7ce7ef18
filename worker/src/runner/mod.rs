//! Runners: each file turns one kind of program's stream into the same [`Event`]s. Guards, masking
//! and the ladder come after that, so they are the same for all.

mod events;
mod json;
mod text;

use std::collections::BTreeMap;
use std::time::Duration;

use subvisor_protocol::job::{AttemptId, Program};
use subvisor_protocol::{Bytes, Runner, Usage};

pub use events::translate as translate_event;

/// All that a runner tells about itself.
pub struct Definition {
    pub takes_messages: bool,
    pub reports_tokens: bool,
    pub reports_cost: bool,
    /// It prints nothing until it is done, so silence says nothing.
    pub is_silent: bool,
    start: fn(&Brief) -> Started,
}

pub fn definition(runner: Runner) -> &'static Definition {
    match runner {
        Runner::Events => &events::DEFINITION,
        Runner::Text => &text::DEFINITION,
    }
}

/// With no adapter, the program's stdout is its answer.
type Started = (Invocation, Option<Box<dyn Adapter>>);

pub(crate) fn start(runner: Runner, brief: &Brief) -> Started {
    (definition(runner).start)(brief)
}

/// What an agent is to do.
pub(crate) struct Brief<'a> {
    pub id: AttemptId,
    pub program: &'a Program,
    pub prompt: &'a str,
    /// The latest [`Event::Checkpoint`] of the task.
    pub resume: Option<&'a str>,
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
    pub fn plain(argv: Vec<Bytes>, stdin: Vec<u8>) -> Self {
        Self { argv, env: BTreeMap::new(), stdin, keep_stdin_open: false }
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
    /// An increment.
    Usage(Usage),
    Checkpoint(String),
    Heartbeat,
    Answer(String),
    Failure {
        message: String,
        retryable: bool,
    },
    /// The line means nothing here, and goes to the log.
    Other,
    /// The line was meant as an event, and is wrong in this way.
    Malformed(String),
}
