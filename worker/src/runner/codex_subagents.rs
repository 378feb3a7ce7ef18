//! Codex's own subagents. Neither its stream nor its rollout has their calls and tokens: each has a
//! rollout of its own, whose first line names the session that it is part of.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Seek};
use std::path::{Path, PathBuf};

use subvisor_protocol::Usage;
use subvisor_protocol::units::Timestamp;

use super::Event;
use super::codex_rollout::{Calls, total_usage};
use super::json::{Loose, parse};
use super::stand_in::open_plain_file;
use super::tail::Tail;

const MAX_FILES: usize = 4096;
const MAX_HEADER_BYTES: u64 = 1 << 20;

pub(super) struct Subagents {
    /// What one did before this belongs to an earlier run.
    began: String,
    /// `None` for another session's.
    files: HashMap<PathBuf, Option<Subagent>>,
}

struct Subagent {
    tail: Tail,
    /// The entries before this one are a copy of its parent's.
    first_own: Option<u64>,
    calls: Calls,
    total: Usage,
}

impl Subagents {
    pub(super) fn new() -> Self {
        Self { began: Timestamp::now().to_string(), files: HashMap::new() }
    }

    pub(super) fn read(
        &mut self,
        session: &str,
        rollouts: impl Iterator<Item = PathBuf>,
        events: &mut Vec<Event>,
    ) {
        for path in rollouts {
            if self.files.len() < MAX_FILES
                && !self.files.contains_key(&path)
                && let Some(subagent) = Subagent::open(&path, session)
            {
                self.files.insert(path, subagent);
            }
        }
        for subagent in self.files.values_mut().flatten() {
            subagent.read(&self.began, events);
        }
    }
}

impl Subagent {
    /// The outer `None` means that it is too early to tell whose it is.
    fn open(path: &Path, session: &str) -> Option<Option<Self>> {
        let (mut file, mut header) = (open_plain_file(path).ok()?, String::new());
        BufReader::new((&file).take(MAX_HEADER_BYTES)).read_line(&mut header).ok()?;
        let header = &parse(header.strip_suffix('\n')?)["payload"];
        file.rewind().ok()?;
        Some((header["session_id"] == session && header["id"] != session).then(|| Self {
            tail: Tail::new(file),
            first_own: header["subagent_history_start_ordinal"].as_u64(),
            calls: Calls::default(),
            total: Usage::default(),
        }))
    }

    fn read(&mut self, began: &str, events: &mut Vec<Event>) {
        self.tail.read(|line| {
            let is_new = line["ordinal"].as_u64() >= self.first_own && line["timestamp"].text() >= began;
            if let Some(total) = total_usage(&line["payload"]) {
                let before = std::mem::replace(&mut self.total, total);
                if is_new {
                    events.push(Event::Usage(total.minus(before)));
                }
            } else if is_new {
                self.calls.read(&line["payload"], events);
            }
        });
    }
}
