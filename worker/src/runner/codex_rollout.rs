//! The file in which Codex records a thread as it goes. It has every call that the model made, also
//! those that the sandbox refused and the stream leaves out, and the tokens of each request.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::path::{Path, PathBuf};

use serde_json::Value;
use subvisor_protocol::Usage;

use super::codex_subagents::Subagents;
use super::json::{Loose, parse};
use super::shared::{Conversation, tool_call, tool_result};
use super::tail::{Tail, latest_first, open_by_id};
use super::{Event, codex};

/// A new thread is in today's folder, or in that of a day which has just ended.
const RECENT_DAYS: usize = 2;
const DELEGATING: [&str; 2] = ["spawn_agent", "resume_agent"];
/// What a refused write or command leaves in a call's output.
const REFUSALS: [&str; 4] = [
    "Read-only file system",
    "patch rejected",
    "blocked by read-only sandbox",
    "rejected by user approval settings",
];

pub(super) struct Rollout {
    sessions: PathBuf,
    tail: Option<Tail>,
    calls: Calls,
    subagents: Subagents,
    /// Until then there are no subagents to look for.
    has_delegated: bool,
    turn_is_over: bool,
}

impl Rollout {
    /// A thread that is resumed is read from its present end.
    pub(super) fn new(sessions: PathBuf, resumed: Option<&str>) -> Option<Self> {
        let mut file = None;
        if let Some(thread) = resumed {
            file.insert(find(&sessions, thread, usize::MAX)?).seek(SeekFrom::End(0)).ok()?;
        }
        Some(Self {
            sessions,
            tail: file.map(Tail::new),
            calls: Calls::default(),
            subagents: Subagents::new(),
            has_delegated: false,
            turn_is_over: false,
        })
    }

    pub(super) fn is_open(&self) -> bool {
        self.tail.is_some()
    }

    pub(super) fn has_no_more(&self) -> bool {
        self.turn_is_over || !self.is_open()
    }

    pub(super) fn read(&mut self, conversation: &mut Conversation, events: &mut Vec<Event>) {
        let found = || find(&self.sessions, conversation.id.as_ref()?, RECENT_DAYS).map(Tail::new);
        if let Some(mut tail) = self.tail.take().or_else(found) {
            tail.read(|line| self.entry(&line["payload"], conversation, events));
            self.tail = Some(tail);
        }
        if let Some(session) = conversation.id.as_ref().filter(|_| self.has_delegated) {
            self.subagents.read(session, rollouts(&self.sessions, RECENT_DAYS), events);
        }
    }

    fn entry(&mut self, entry: &Value, conversation: &mut Conversation, events: &mut Vec<Event>) {
        match total_usage(entry) {
            Some(total) => conversation.reach(total, events),
            None => self.calls.read(entry, events),
        }
        self.turn_is_over |= matches!(entry["type"].text(), "task_complete" | "turn_aborted");
        // In code mode a tool's name is part of a script.
        let names = |tool: &&str| entry["name"] == *tool || entry["input"].text().contains(tool);
        self.has_delegated |= DELEGATING.iter().any(names);
    }
}

pub(super) fn total_usage(entry: &Value) -> Option<Usage> {
    (entry["type"] == "token_count" && entry["info"].is_object())
        .then(|| codex::usage(&entry["info"]["total_token_usage"]))
}

/// The calls of one thread.
#[derive(Default)]
pub(super) struct Calls {
    latest_tool: String,
}

impl Calls {
    pub(super) fn read(&mut self, entry: &Value, events: &mut Vec<Event>) {
        let id = entry["call_id"].text();
        match entry["type"].text() {
            "function_call" | "custom_tool_call" => {
                self.latest_tool = entry["name"].prose();
                let input = entry["arguments"].as_str().map_or_else(|| entry["input"].clone(), parse);
                // Waiting for a command or a subagent that still runs is no repeat.
                let is_wait = ["wait", "wait_agent"].contains(&&*self.latest_tool)
                    || self.latest_tool == "write_stdin" && input["chars"].text().is_empty();
                events.push(tool_call(id, &self.latest_tool, if is_wait { Value::Null } else { input }));
            }
            "function_call_output" | "custom_tool_call_output" => {
                let output = without_chunk_id(entry["output"].prose());
                events.extend(
                    REFUSALS
                        .iter()
                        .any(|refusal| output.contains(refusal))
                        .then(|| Event::Denied(self.latest_tool.clone())),
                );
                events.push(tool_result(id, output));
            }
            "web_search_call" => events.extend([
                Event::ToolCall { id: None, name: "web_search".into(), input: Some(entry["action"].clone()) },
                Event::ToolResult { id: None, output: String::new() },
            ]),
            _ => {}
        }
    }
}

/// Each output has a random id in it, which would make every repeat look like news.
fn without_chunk_id(mut output: String) -> String {
    for label in ["Chunk ID: ", "\"chunk_id\":\""] {
        if let Some(start) = output.find(label).map(|at| at + label.len()) {
            let length = output[start..].bytes().take_while(u8::is_ascii_hexdigit).count();
            output.replace_range(start..start + length, "");
        }
    }
    output
}

fn find(sessions: &Path, thread: &str, days: usize) -> Option<File> {
    open_by_id(rollouts(sessions, days), thread)
}

/// The files in `sessions/YYYY/MM/DD`, the latest first.
fn rollouts(sessions: &Path, days: usize) -> impl Iterator<Item = PathBuf> {
    let days = latest_first(sessions.into()).flat_map(latest_first).flat_map(latest_first).take(days);
    days.flat_map(latest_first)
}
