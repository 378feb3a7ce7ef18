//! What the supervisor and a worker say to each other, and the two files that stand in for it:
//! the spool, for a task that starts later, and the end file, for one that ends unheard.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::isolation::Isolation;
use crate::limits::{Key, Limits};
use crate::os::{ProcessId, Tag};
use crate::units::{Timestamp, Usd};
use crate::{Bytes, CallId, EventKind, Permissions, Reason, RunId, Runner, Step, TaskResult, Usage, World};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct WorkerId {
    pub process: ProcessId,
    /// Carried by every process that the worker starts.
    pub tag: Tag,
}

/// One start of a program. A retry is the next attempt of the same run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct AttemptId {
    pub run: RunId,
    pub attempt: u32,
}

/// A task's large or secret parts. They never enter the database.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Launch {
    pub cwd: Bytes,
    pub env: BTreeMap<Bytes, Bytes>,
    /// A command's stdin, or an agent's prompt.
    pub input: Bytes,
    /// The program, then its fallbacks.
    pub programs: Vec<Program>,
    #[serde(default)]
    pub isolation: Isolation,
}

impl Launch {
    /// The variables that `program` starts with. A later one replaces an earlier of the same name.
    pub fn variables<'a>(
        &'a self,
        world: &'a World,
        program: &'a Program,
    ) -> impl Iterator<Item = (&'a Bytes, &'a Bytes)> {
        world.env.iter().map(|(name, value)| (name, value)).chain(&program.env).chain(&self.env)
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Program {
    /// `None` for a command.
    pub runner: Option<Runner>,
    pub argv: Vec<Bytes>,
    /// An agent's further arguments, which its runner puts among its own.
    pub args: Vec<Bytes>,
    pub env: BTreeMap<Bytes, Bytes>,
    pub model: Option<String>,
    pub instructions: Option<String>,
    pub permissions: Permissions,
    pub price: Option<Price>,
    /// The command prefix that runs it on another machine, if any.
    #[serde(default)]
    pub launcher: Vec<Bytes>,
}

/// Stands in an `argv` for the subvisor binary itself.
pub const OWN_BINARY: &str = "/proc/self/exe";

/// Dollars for a million tokens.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Price {
    pub input: f64,
    pub output: f64,
}

impl Price {
    pub fn of(self, usage: Usage) -> Usd {
        let part = |tokens: Option<u64>, price| tokens.unwrap_or(0) as f64 * price / 1e6;
        (part(usage.input_tokens, self.input) + part(usage.output_tokens, self.output)).into()
    }
}

/// A place in a spool file: JSON Lines of one [`World`] and a [`Launch`] for each task.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spooled {
    pub file: SpoolId,
    pub offset: u64,
    /// The length of its line, if that has variables of its own, which must not outlast the task.
    pub private_bytes: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct SpoolId(pub u64);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    /// A command that starts at once never touches the disk.
    Inline(Box<(World, Launch)>),
    Spooled(Spooled),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub id: AttemptId,
    pub source: Source,
    /// Which of the launch's programs to start.
    pub program: usize,
    /// Another can take over if this one is rate-limited.
    pub has_fallback: bool,
    /// Its caller waits for its end, and nobody for its start.
    pub is_attended: bool,
    pub limits: Limits,
    /// What earlier attempts and runs left: counts to go on from, a conversation to resume.
    pub tally: Tally,
}

/// From the supervisor. Each may be sent again after a link was lost, but for `Prepare`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Order {
    /// Hold this job. The caller's streams, if any, come with the frame.
    Prepare(Box<Job>),
    /// The store knows who holds the job, so it may start.
    Go,
    /// Climb the ladder, or with no grace go to its last rung. A second stop can only shorten it.
    /// The worker keeps the verdict, as the supervisor may die before it has stored it.
    Stop {
        verdict: Verdict,
        grace: Option<Duration>,
    },
    Message(CallId, String),
    /// The job's limits are these now.
    Limits(Limits),
    /// The ending is stored. Wait for another job.
    Release,
    /// Kill whatever is left and exit.
    Dismiss,
}

/// An agent that leaves this many messages unread takes no more.
pub const MAX_UNREAD_MESSAGES: usize = 16;

/// From a worker.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    /// Opens each link, with the job that the worker holds.
    Hello(WorkerId, Option<AttemptId>),
    /// News, or just a heartbeat.
    Report(Box<Report>),
    Ended(Box<Ending>),
}

/// Totals, not increments, so that one which is lost or repeated does no harm.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    /// A worker is used again, so a late word about its last job must not pass for news of the next.
    pub of: Option<AttemptId>,
    pub program: Option<ProcessId>,
    pub started_at: Option<Timestamp>,
    pub tally: Tally,
    /// Goes up with each sign of progress.
    pub progress: u64,
    /// How long before this report the last of them was.
    pub progress_age: Duration,
    /// Goes up with each line from an agent, once it has sent a heartbeat.
    pub pulse: u64,
    /// The program is stopped by a signal.
    pub frozen: bool,
    /// The program has answered or exited, so its silence means nothing.
    pub concluded: bool,
    /// Messages that the agent has not read yet.
    pub messages_waiting: usize,
    /// Its stdin is closed.
    pub takes_no_messages: bool,
    /// The latest messages that were written to it.
    pub messages_received: Vec<CallId>,
    /// Why the run is being stopped, by order or by a guard of the worker's own.
    pub verdict: Option<Verdict>,
    /// What happened, from this position on in the attempt's list.
    pub first_note: usize,
    pub notes: Vec<(Timestamp, EventKind)>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Tally {
    pub tool_calls: u64,
    pub last_tool: Option<String>,
    pub last_tool_input: Option<String>,
    pub denied_tools: Vec<String>,
    pub usage: Usage,
    pub output_bytes: u64,
    pub dropped_bytes: u64,
    pub cpu_ms: Option<u64>,
    /// What it was stopped for using.
    pub memory_bytes: Option<u64>,
    /// What the agent needs to take its conversation up again.
    pub checkpoint: Option<String>,
    /// It is of this run. An earlier run's knows nothing of what this one has done.
    pub has_checkpointed: bool,
}

/// Why a run does not complete, and one sentence on it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Verdict {
    pub reason: Reason,
    pub message: String,
}

impl Reason {
    pub fn because(self, message: impl Into<String>) -> Verdict {
        Verdict { reason: self, message: message.into() }
    }
}

impl Limits {
    /// The verdict on a task that has spent this much, with its descendants, if it reaches a cap.
    pub fn overspent(&self, spent: Usage) -> Option<Verdict> {
        let reaches = |key, figure| self.get(key).is_some_and(|cap| figure >= cap);
        let (what, key) = match spent.cost_usd {
            Some(cost) if reaches(Key::MaxCostUsd, cost.0) => (cost.to_string(), Key::MaxCostUsd),
            _ if reaches(Key::MaxTokens, spent.tokens()) => {
                (format!("{} tokens", spent.tokens()), Key::MaxTokens)
            }
            _ => return None,
        };
        Some(Reason::Budget.because(format!("Spent {what}, nested tasks included; {}.", self.cite(key))))
    }
}

/// How an attempt ended, once its tree is empty. As JSON it is the end file, which every later
/// version must read: fields may be added, and none may change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ending {
    pub report: Report,
    /// `None` where the program did its job.
    pub failure: Option<Verdict>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub stopped_by: Option<Step>,
    pub leftovers: Option<u32>,
    pub survivors: Vec<i32>,
    pub result: TaskResult,
    pub log_bytes: u64,
    pub ended_at: Option<Timestamp>,
    /// The worker was never told to go, so another may be.
    pub untouched: bool,
    /// The worker is clean and can take another job.
    pub reusable: bool,
}
