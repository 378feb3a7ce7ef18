//! The ordered log of what happened to tasks.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::limits::Key;
use crate::units::{Timestamp, show_duration};
use crate::{Reason, RunId, Status, Step};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub seq: u64,
    pub at: Timestamp,
    pub run: RunId,
    pub kind: EventKind,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", rename_all_fields = "camelCase")]
pub enum EventKind {
    Queued {},
    Started {
        pid: i32,
        attempt: u32,
    },
    Warning {
        message: String,
    },
    Retrying {
        role: Option<String>,
        delay_ms: u64,
        message: String,
    },
    Recovered {},
    Stopping {
        reason: Reason,
        message: String,
    },
    StopStep {
        step: Step,
    },
    Ended {
        status: Status,
        reason: Option<Reason>,
    },
    LimitSet {
        key: Key,
        value: String,
    },
    Text {
        text: String,
    },
    ToolCall {
        name: String,
        input: Option<String>,
    },
    ToolResult {
        output: String,
    },
    /// Events of the transcript that came too fast, or were too many, to be kept.
    Skipped {
        count: u64,
    },
}

impl EventKind {
    /// Whether it is something that the agent said or did, and not something that happened to it.
    pub fn is_transcript(&self) -> bool {
        matches!(
            self,
            Self::Text { .. } | Self::ToolCall { .. } | Self::ToolResult { .. } | Self::Skipped { .. }
        )
    }
}

impl Event {
    /// The documented JSON shape: `{seq, at, taskId, run, type, …}`.
    pub fn flat(&self) -> Value {
        let mut flat = json!({"seq": self.seq, "at": self.at, "taskId": self.run.task, "run": self.run.run});
        // A variant is written as one key, its name, over its fields.
        for (name, fields) in json!(self.kind).as_object().into_iter().flatten() {
            flat["type"] = json!(name);
            for (key, value) in fields.as_object().unwrap_or(&Map::new()) {
                flat[key] = value.clone();
            }
        }
        flat
    }
}

impl fmt::Display for EventKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Queued {} => write!(f, "queued"),
            Self::Started { pid, attempt: 1 } => write!(f, "started as pid {pid}"),
            Self::Started { pid, attempt } => write!(f, "attempt {attempt} started as pid {pid}"),
            Self::Warning { message } => write!(f, "warning: {message}"),
            Self::Retrying { role, delay_ms, message } => {
                let role = role.as_deref().unwrap_or("the agent");
                let delay = show_duration(std::time::Duration::from_millis(*delay_ms));
                write!(f, "trying {role} in {delay}, after: {message}")
            }
            Self::Recovered {} => write!(f, "taken over by a new supervisor"),
            Self::Stopping { reason, .. } => write!(f, "stopping ({reason})"),
            Self::StopStep { step: Step::Request } => write!(f, "asked the agent to cancel"),
            Self::StopStep { step: Step::Term } => write!(f, "sent SIGTERM to the tree"),
            Self::StopStep { step: Step::Kill } => write!(f, "sent SIGKILL to the tree"),
            Self::Ended { status, reason: None } => write!(f, "{status}"),
            Self::Ended { status, reason: Some(reason) } => write!(f, "{status} ({reason})"),
            Self::LimitSet { key, value } => write!(f, "{key} set to {value}"),
            Self::Text { text } => f.write_str(text.trim()),
            Self::ToolCall { name, input } => write!(f, "→ {name} {}", input.as_deref().unwrap_or_default()),
            Self::ToolResult { output } => write!(f, "← {}", output.trim()),
            Self::Skipped { count } => write!(f, "({count} events of the transcript were left out)"),
        }
    }
}
