//! A task's state. Whatever is serialised here is in the store, and later versions must read it.

use std::os::fd::OwnedFd;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use subvisor_protocol::isolation::Isolation;
use subvisor_protocol::job::{AttemptId, Ending, Spooled, Tally, Verdict, WorkerId};
use subvisor_protocol::limits::Limits;
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::{Bytes, CallId, Permissions, Record, Runner, Task, TaskResult, Usage};

use subvisor_worker::runner;

use super::queue::Lane;
use super::workspaces::Upkeep;
use super::{ConnId, Row, Tick};

/// One run: what users see of it, what was settled before it began, and how far it has got.
#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub record: Record,
    pub plan: Plan,
    pub state: State,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Plan {
    /// The call that started it, and its place among that call's tasks.
    pub call: Option<(CallId, usize)>,
    pub in_batch: bool,
    pub owner: Option<ProcessId>,
    /// It must not start without its foreground caller's streams.
    pub needs_streams: bool,
    pub spool: Option<Spooled>,
    pub limits: Limits,
    /// They were changed with `set`, which its worker may not have heard.
    pub is_adjusted: bool,
    /// An agent's role and its fallbacks, and which of them has its turn. Empty for a command.
    pub candidates: Vec<Candidate>,
    pub candidate: usize,
    pub retries: u32,
    /// The most that tasks nested in it may be given.
    pub permissions: Option<Permissions>,
    pub origin: Option<Origin>,
    pub isolation: Isolation,
    pub checkpoint: Option<String>,
    pub has_checkpointed: bool,
    pub queued: Tick,
    pub started: Option<Tick>,
    /// Tasks ever started below it, and what they have spent.
    pub descendants: u64,
    pub spent_below: Usage,
    /// The store keeps it beside the plan, and clears it with the logs.
    #[serde(skip)]
    pub log_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Candidate {
    pub runner: Runner,
    pub role: Option<String>,
    pub model: Option<String>,
    #[serde(default)]
    pub is_priced: bool,
}

/// What `continue` needs of an agent's first run.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    /// The role that was asked for, whose bounds hold for its fallbacks too.
    pub role: Option<String>,
    pub cwd: Bytes,
    /// For one with no role. A secret in it is replaced by its variable's name.
    pub argv: Vec<Bytes>,
    pub permissions: Option<Permissions>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum State {
    /// It waits for a slot or a worker, perhaps after an attempt that left some output.
    Pending {
        since: Tick,
        not_before: Option<Tick>,
        earlier: TaskResult,
    },
    /// A worker holds it.
    Held(Box<Attempt>),
    /// Its tree is empty, and it waits for its nested tasks.
    Closing {
        stop: Option<Verdict>,
        ending: Box<Ending>,
    },
    Ended,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attempt {
    pub worker: WorkerId,
    pub program: Option<ProcessId>,
    pub stop: Option<Stop>,
    pub began: Tick,
    pub reported: Tick,
    pub progress: Option<Mark>,
    pub pulse: Option<Mark>,
    pub frozen_since: Option<Tick>,
    pub concluded: bool,
    /// The worker has reached the ladder's last rung.
    pub killing: bool,
    pub notes_seen: usize,
    /// `maxCostUsd` as it was when the attempt began.
    #[serde(default)]
    pub cost_cap: Option<u64>,
    /// The output of the attempt before, for a run that is cut short before it has any more.
    pub earlier: TaskResult,
    #[serde(skip)]
    pub contact: Contact,
    #[serde(skip)]
    pub messages_waiting: usize,
}

/// A worker's counter, and when it last moved.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    pub count: u64,
    pub at: Tick,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Contact {
    /// The worker has the job, and waits for the store to know that.
    #[default]
    Uncleared,
    /// Taken over at this time, and not heard from since. It may have ended long ago.
    Sought(Tick),
    Heard(Tick),
    /// Dead or frozen, and being buried. It cannot have started if it was never cleared to.
    Lost {
        cleared: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    pub verdict: Verdict,
    pub at: Tick,
    /// `None` for a tree that is killed at once.
    pub grace: Option<Duration>,
}

impl Stop {
    pub fn grace_left(&self, now: Tick) -> Option<Duration> {
        self.grace.map(|grace| grace.saturating_sub(now.since(self.at)))
    }
}

/// A task in memory.
pub struct Live {
    pub entry: Entry,
    /// The lane whose slot it takes up.
    pub slot: Option<Lane>,
    pub streams: Vec<OwnedFd>,
    /// Connections to tell when it starts, prints or ends.
    pub watchers: Vec<ConnId>,
    /// Messages that its worker has not confirmed.
    pub messages: Vec<(CallId, ConnId, String)>,
    /// Kept apart from the entry's record, which others see, until it is stored.
    pub end: Option<Box<End>>,
    /// The core's revision at its latest change.
    pub revision: u64,
    pub upkeep: Upkeep,
}

pub struct End {
    pub task: Task,
    pub announced: bool,
}

impl Live {
    pub fn new(entry: Entry) -> Self {
        Self {
            entry,
            slot: None,
            streams: Vec::new(),
            watchers: Vec::new(),
            messages: Vec::new(),
            end: None,
            revision: 0,
            upkeep: Upkeep::Unknown,
        }
    }

    /// What the store is to hold.
    pub fn row(&self) -> Row {
        let mut entry = self.entry.clone();
        let Some(end) = &self.end else { return Row { entry, result: None } };
        entry.record = end.task.record.clone();
        Row { entry, result: end.task.result.clone() }
    }

    /// What callers may be told.
    pub fn visible(&self) -> Task {
        match &self.end {
            Some(end) if end.announced => end.task.clone(),
            _ => Task { record: self.entry.record.clone(), result: None },
        }
    }

    pub fn visible_record(&self) -> &Record {
        self.end.as_ref().filter(|end| end.announced).map_or(&self.entry.record, |end| &end.task.record)
    }
}

impl Entry {
    pub fn attempt_id(&self) -> AttemptId {
        AttemptId { run: self.record.run_id(), attempt: self.record.attempt }
    }

    pub fn attempt(&self) -> Option<&Attempt> {
        if let State::Held(attempt) = &self.state { Some(attempt) } else { None }
    }

    pub fn attempt_mut(&mut self) -> Option<&mut Attempt> {
        if let State::Held(attempt) = &mut self.state { Some(attempt) } else { None }
    }

    pub fn candidate(&self) -> Option<&Candidate> {
        self.plan.candidates.get(self.plan.candidate)
    }

    pub fn batch(&self) -> Option<CallId> {
        self.plan.call.filter(|_| self.plan.in_batch).map(|(call, _)| call)
    }

    /// Whether it may still start nested tasks.
    pub fn is_active(&self) -> bool {
        self.attempt()
            .is_some_and(|held| held.stop.is_none() && !matches!(held.contact, Contact::Lost { .. }))
    }

    /// The counts that the next attempt goes on from.
    pub fn tally(&self) -> Tally {
        let record = self.record.clone();
        Tally {
            tool_calls: record.tool_calls.unwrap_or(0),
            last_tool: record.last_tool,
            last_tool_input: record.last_tool_input,
            denied_tools: record.denied_tools,
            usage: record.usage,
            output_bytes: record.output_bytes,
            dropped_bytes: record.dropped_bytes,
            cpu_ms: record.cpu_ms,
            memory_bytes: record.memory_bytes,
            checkpoint: self.plan.checkpoint.clone(),
            has_checkpointed: self.plan.has_checkpointed,
        }
    }

    pub fn set_tally(&mut self, tally: Tally) {
        let counts_calls = self.candidate().is_some_and(|agent| !runner::definition(agent.runner).is_silent);
        let record = &mut self.record;
        record.tool_calls = counts_calls.then_some(tally.tool_calls);
        record.last_tool = tally.last_tool;
        record.last_tool_input = tally.last_tool_input;
        record.denied_tools = tally.denied_tools;
        record.usage = tally.usage;
        record.output_bytes = tally.output_bytes;
        record.dropped_bytes = tally.dropped_bytes;
        record.cpu_ms = tally.cpu_ms;
        record.memory_bytes = tally.memory_bytes;
        self.plan.checkpoint = tally.checkpoint;
        self.plan.has_checkpointed = tally.has_checkpointed;
    }
}
