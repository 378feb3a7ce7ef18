//! What a client hands in to have tasks started.

use std::collections::HashSet;
use std::hash::{BuildHasher, Hash};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::Usd;
use crate::{TaskSpec, World};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Submission {
    pub world: World,
    pub tasks: Vec<TaskSpec>,
    /// The calling process owns the tasks: they stop when it dies, and their results are its own.
    /// A single command then uses the stdout, stderr and, if given, stdin that come with the frame.
    pub foreground: bool,
    pub batch: Option<Batch>,
    /// Set for a model's tool call: how long its host lets that last. Its task may outlive the
    /// call, so it belongs to the session and not to the calling process.
    pub tool_call: Option<Duration>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Batch {
    pub jobs: Option<u64>,
    pub max_cost: Option<Usd>,
    /// The line of each task in its file, for messages.
    pub lines: Vec<u64>,
}

/// What decides whether the queue can hold a batch.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct BatchSize {
    pub jobs: Option<u64>,
    pub tasks: u64,
    pub keyless: u64,
    pub distinct_keys: u64,
}

impl BatchSize {
    /// Takes each task's key, if it has one.
    pub fn of(jobs: Option<u64>, keys: impl Iterator<Item = Option<impl Hash>>) -> Self {
        let (mut size, mut seen) = (Self { jobs, ..Self::default() }, HashSet::new());
        for key in keys {
            size.tasks += 1;
            match key {
                // Hashes take little room, and a collision only leaves the refusal to the queue itself.
                Some(key) => size.distinct_keys += u64::from(seen.insert(seen.hasher().hash_one(key))),
                None => size.keyless += 1,
            }
        }
        size
    }
}
