//! The task record: what every command and tool reports about one run.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::units::{Timestamp, Usd};
use crate::{RunId, Scope, SessionName, TaskId};

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Status {
    Pending,
    Running,
    Stopping,
    Completed,
    Failed,
    Cancelled,
}

impl Status {
    pub fn is_terminal(self) -> bool {
        self >= Self::Completed
    }
}

/// Why a run did not complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Reason {
    Exit,
    Crashed,
    SessionGone,
    AgentError,
    RateLimited,
    SpawnFailed,
    SupervisorLost,
    Stopped,
    TurnEnded,
    OwnerGone,
    Timeout,
    SyncTimeout,
    NoFirstProgress,
    Stale,
    Ttl,
    MaxToolCalls,
    ToolLoop,
    Budget,
    Memory,
}

impl Reason {
    pub fn status(self) -> Status {
        use Reason::*;
        match self {
            Exit | Crashed | SessionGone | AgentError | RateLimited | SpawnFailed | SupervisorLost => {
                Status::Failed
            }
            Stopped | TurnEnded | OwnerGone | Timeout | SyncTimeout | NoFirstProgress | Stale | Ttl
            | MaxToolCalls | ToolLoop | Budget | Memory => Status::Cancelled,
        }
    }
}

/// A rung of the stop ladder.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Step {
    Request,
    Term,
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Kind {
    Command,
    Agent,
}

/// What a run has spent. A figure that the agent never gave is `None`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub input_tokens: Option<u64>,
    pub output_tokens: Option<u64>,
    pub cost_usd: Option<Usd>,
}

impl Usage {
    pub fn tokens(self) -> u64 {
        self.input_tokens.unwrap_or(0).saturating_add(self.output_tokens.unwrap_or(0))
    }

    pub fn plus(self, more: Self) -> Self {
        self.combine(more, u64::saturating_add)
    }

    pub fn minus(self, earlier: Self) -> Self {
        self.combine(earlier, u64::saturating_sub)
    }

    fn combine(self, other: Self, operation: fn(u64, u64) -> u64) -> Self {
        let each =
            |a: Option<u64>, b: Option<u64>| a.or(b).map(|_| operation(a.unwrap_or(0), b.unwrap_or(0)));
        Self {
            input_tokens: each(self.input_tokens, other.input_tokens),
            output_tokens: each(self.output_tokens, other.output_tokens),
            cost_usd: each(self.cost_usd.map(|usd| usd.0), other.cost_usd.map(|usd| usd.0)).map(Usd),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Worktree {
    pub path: String,
    pub branch: String,
    /// The commit that it began at.
    pub base: String,
    /// The git folder that it shares with the checkout.
    pub repository: String,
}

/// One run of a task, without its result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub id: TaskId,
    pub session: SessionName,
    pub turn: u64,
    pub scope: Scope,
    pub run: u32,
    pub attempt: u32,
    pub parent: Option<TaskId>,
    pub kind: Kind,
    pub role: Option<String>,
    pub model: Option<String>,
    pub description: String,
    pub key: Option<String>,
    pub cwd: String,
    pub worktree: Option<Worktree>,
    #[serde(default)]
    pub sandbox: bool,
    pub status: Status,
    pub reason: Option<Reason>,
    pub message: Option<String>,
    pub stopped_by: Option<Step>,
    pub pid: Option<i32>,
    pub worker_pid: Option<i32>,
    pub exit_code: Option<i32>,
    pub signal: Option<i32>,
    pub leftovers: Option<u32>,
    pub survivors: Vec<i32>,
    pub queued_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub last_progress_at: Option<Timestamp>,
    pub deadline_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    pub tool_calls: Option<u64>,
    pub last_tool: Option<String>,
    pub last_tool_input: Option<String>,
    pub denied_tools: Vec<String>,
    pub memory_bytes: Option<u64>,
    pub cpu_ms: Option<u64>,
    pub usage: Usage,
    pub output_bytes: u64,
    pub dropped_bytes: u64,
    pub delivered: bool,
}

impl Record {
    pub fn run_id(&self) -> RunId {
        RunId { task: self.id, run: self.run }
    }

    pub fn role_or_kind(&self) -> String {
        self.role.clone().unwrap_or_else(|| self.kind.to_string())
    }

    /// How long it has run, or waited.
    pub fn elapsed(&self, now: Timestamp) -> Duration {
        self.ended_at.unwrap_or(now).since(self.started_at.unwrap_or(self.queued_at))
    }

    /// How long a run that has started and not ended has shown no progress.
    pub fn idle(&self, now: Timestamp) -> Option<Duration> {
        self.last_progress_at
            .or(self.started_at)
            .filter(|_| !self.status.is_terminal())
            .map(|since| now.since(since))
    }
}

/// An agent's final answer or a command's output, cut to `maxResultBytes`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TaskResult {
    pub text: String,
    pub truncated: bool,
    pub total_bytes: u64,
}

/// A run's record and, once it has ended, its result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Task {
    pub record: Record,
    pub result: Option<TaskResult>,
}

impl Task {
    /// The documented JSON shape, with `result` among the record's fields. The wire cannot carry
    /// a flattened struct.
    pub fn flat(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct Flat<'a> {
            #[serde(flatten)]
            record: &'a Record,
            result: &'a Option<TaskResult>,
        }
        Flat { record: &self.record, result: &self.result }
    }
}
