//! What the supervisor shows of its tasks, its sessions and itself.

use serde::{Deserialize, Serialize};

use crate::limits::{Key, Limits};
use crate::units::Timestamp;
use crate::{Bytes, Event, Record, RunId, SessionName, Status, Task, Usage};

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SessionInfo {
    pub name: SessionName,
    pub turn: u64,
    pub owner_pid: Option<i32>,
    pub opened_at: Timestamp,
    pub unfinished: u64,
    pub undelivered: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SupervisorStatus {
    pub pid: i32,
    pub version: String,
    pub pending: u64,
    pub running: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Detail {
    pub task: Task,
    pub limits: Limits,
    pub deadline: Option<Deadline>,
    /// Its events, but for the transcript.
    pub timeline: Vec<Event>,
    /// Parents before their children.
    pub processes: Vec<ProcessInfo>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ProcessInfo {
    pub pid: i32,
    pub depth: u32,
    /// Not the command line, which may hold a secret.
    pub name: String,
    pub memory_bytes: u64,
    pub cpu_ms: u64,
}

/// The clock that will stop a task first, if nothing changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deadline {
    pub at: Timestamp,
    pub key: Key,
}

/// A task's latest run, with what it is held against.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Vitals {
    pub record: Record,
    /// What its descendants have spent, which counts against its budgets too.
    pub spent_below: Usage,
    pub limits: Limits,
    pub deadline: Option<Deadline>,
}

/// How far a survey has got. It means something only to the supervisor that gave it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    pub change: u64,
    pub event: u64,
}

/// Figures of a whole process tree.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    pub processes: u32,
    pub memory_bytes: u64,
    /// Since the run began, with processes that have ended.
    pub cpu_ms: u64,
}

impl Record {
    pub fn set_load(&mut self, load: Load) {
        self.memory_bytes = Some(load.memory_bytes);
        self.cpu_ms = Some(load.cpu_ms);
    }
}

/// A piece of a stream. Offsets count the dropped bytes too.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Page {
    pub run: RunId,
    /// Past the offset that was asked for, where that fell among the dropped bytes.
    pub offset: u64,
    pub content: Bytes,
    pub total_bytes: u64,
    pub dropped_bytes: u64,
    pub status: Status,
    /// The stream is an agent's final answer, which has offsets of its own, not its text so far.
    pub is_answer: bool,
}

impl Page {
    pub fn next_offset(&self) -> u64 {
        self.offset + self.content.0.len() as u64
    }
}
