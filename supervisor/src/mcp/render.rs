//! A task's text for a model: labelled, and cut to what the host shows whole.

use std::fmt::Write;

use subvisor_protocol::messages::Page;
use subvisor_protocol::text::{clip, harmless, whole_characters};
use subvisor_protocol::units::{Timestamp, show_duration};
use subvisor_protocol::{Record, Task, label};
use subvisor_worker::output::Excerpt;

use super::host::Room;
use super::news::outcome;

const NAME_BYTES: usize = 200;

/// As much of the result as is stored.
pub fn whole_result(task: &Task) -> String {
    let pointer = task.result.as_ref().filter(|result| result.truncated).map(|result| {
        format!(
            "\nThis is cut. task_output pages through all {} bytes of {}.",
            result.total_bytes, task.record.id
        )
    });
    label::for_model(task) + &pointer.unwrap_or_default()
}

pub fn result(task: &Task, room: Room) -> String {
    let text = task.result.as_ref().map_or("", |result| &result.text);
    let mut record = task.record.clone();
    record.description = clip(&record.description, NAME_BYTES).into();
    record.message = record.message.map(|message| clip(&message, 2 * NAME_BYTES).into());
    record.denied_tools.truncate(5);
    room.fit(text.len(), |bytes| {
        let mut result = task.result.clone().unwrap_or_default();
        if bytes < text.len() {
            (result.text, result.truncated) = (Excerpt::of_result(&result, bytes).result(None).text, true);
        }
        whole_result(&Task { record: record.clone(), result: Some(result) })
    })
}

pub fn page(record: &Record, page: &Page, asked_offset: u64, room: Room) -> String {
    let (content, Page { offset, total_bytes, status, .. }) = (&page.content.0, page);
    room.fit(content.len(), |bytes| {
        let bytes = if bytes < content.len() { whole_characters(&content[..bytes]) } else { bytes };
        let next = offset + bytes as u64;
        let mut text = label::of_run(record, &String::from_utf8_lossy(&content[..bytes]));
        let _ = write!(text, "\nBytes {offset} to {next} of {total_bytes}.");
        if *offset > asked_offset {
            let _ = write!(text, " The {} before them were dropped.", offset - asked_offset);
        }
        let _ = match (next < *total_bytes, status.is_terminal()) {
            (true, _) => write!(text, " Go on with offset {next}."),
            (false, false) => write!(text, " It is still {status}; task_wait waits for it."),
            (false, true) => write!(text, " That is all."),
        };
        text
    })
}

/// Unfinished tasks first, then the latest.
pub fn list(mut records: Vec<Record>, room: Room) -> String {
    if records.is_empty() {
        return "No tasks.".into();
    }
    records.sort_by_key(|record| (record.status.is_terminal(), std::cmp::Reverse(record.id)));
    let lines: String = records.iter().take(room.bytes).map(list_line).collect();
    room.fit(lines.len(), |bytes| {
        let shown = &lines[..memchr::memrchr(b'\n', &lines.as_bytes()[..bytes]).unwrap_or(0)];
        match records.len() - shown.lines().count() {
            0 => label::of_many(shown),
            more => format!("{}\n{more} more are left out; filter by status or kind.", label::of_many(shown)),
        }
    })
}

fn list_line(record: &Record) -> String {
    let who = record.role_or_kind();
    let mut line = format!(
        "{} | {who} | {} | {}",
        outcome(record),
        show_duration(record.elapsed(Timestamp::now())),
        clip(&record.description, NAME_BYTES)
    );
    if let Some((calls, tool)) = record.tool_calls.zip(record.last_tool.as_ref()) {
        let _ = write!(line, " | {calls} tool calls, last {}", clip(tool, NAME_BYTES));
    }
    format!("{}\n", harmless(&line))
}
