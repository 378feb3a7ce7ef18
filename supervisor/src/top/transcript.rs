//! The last lines of what the chosen task said and did.

use std::collections::VecDeque;

use subvisor_protocol::text::{clip, harmless};
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{Event, EventKind};

use super::feeds::Piece;

const MOST_LINES: usize = 1000;
const LINE_BYTES: usize = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tone {
    Text,
    Call,
    Result,
    Stderr,
    /// Something that happened to the task.
    Note,
    Warning,
}

pub struct Entry {
    pub at: Option<Timestamp>,
    pub tone: Tone,
    raw: String,
    /// Its stream has not ended the line yet.
    is_open: bool,
}

impl Entry {
    pub fn text(&self) -> String {
        harmless(&self.raw.trim_end().replace('\t', "    ")).into()
    }
}

#[derive(Default)]
pub struct Transcript {
    pub lines: VecDeque<Entry>,
    /// How many lines at the end are scrolled out of sight.
    pub scrolled: usize,
    last_seq: u64,
}

impl Transcript {
    pub fn take(&mut self, piece: Piece) {
        match piece {
            Piece::Events(events) => {
                for event in events {
                    self.event(event);
                }
            }
            Piece::Output { is_stderr, follows_gap, text } => {
                if follows_gap {
                    for line in &mut self.lines {
                        line.is_open = false;
                    }
                    self.push(None, Tone::Note, "…");
                }
                self.output(if is_stderr { Tone::Stderr } else { Tone::Text }, &text);
            }
            Piece::Unreadable(why) => self.push(None, Tone::Warning, &why),
        }
    }

    pub fn scroll_back(&mut self, lines: isize) {
        self.scrolled = self.scrolled.saturating_add_signed(lines).min(self.lines.len().saturating_sub(1));
    }

    fn event(&mut self, Event { seq, at, kind, .. }: Event) {
        if seq <= self.last_seq {
            return;
        }
        self.last_seq = seq;
        let tone = match kind {
            EventKind::Text { .. } => Tone::Text,
            EventKind::ToolCall { .. } => Tone::Call,
            EventKind::ToolResult { .. } => Tone::Result,
            EventKind::Warning { .. } | EventKind::Retrying { .. } | EventKind::Stopping { .. } => {
                Tone::Warning
            }
            _ => Tone::Note,
        };
        let text = kind.to_string();
        let mut lines = text.lines().filter(|line| !line.trim().is_empty());
        match tone {
            Tone::Text => {
                for (n, line) in lines.enumerate() {
                    self.push((n == 0).then_some(at), tone, line);
                }
            }
            Tone::Result if text.trim() == "←" => {}
            // A call or its result gets one line, or a file that was read would hide all else.
            _ => self.push(Some(at), tone, &lines.by_ref().map(str::trim).collect::<Vec<_>>().join(" ⏎ ")),
        }
    }

    fn output(&mut self, tone: Tone, text: &str) {
        for part in text.split_inclusive('\n') {
            let open =
                self.lines.iter().rposition(|line| line.tone == tone).filter(|&at| self.lines[at].is_open);
            let begun = open.and_then(|at| self.lines.remove(at)).map(|line| line.raw);
            self.scrolled -= usize::from(begun.is_some() && self.scrolled > 1);
            let line = begun.unwrap_or_default() + part;
            // A progress bar draws over itself.
            let start = line.trim_end_matches(['\r', '\n']).rfind('\r').map_or(0, |at| at + 1);
            self.push(None, tone, &line[start..]);
            if let Some(line) = self.lines.back_mut() {
                line.is_open = !part.ends_with('\n');
            }
        }
    }

    fn push(&mut self, at: Option<Timestamp>, tone: Tone, text: &str) {
        if self.lines.len() == MOST_LINES {
            self.lines.pop_front();
        }
        self.lines.push_back(Entry { at, tone, raw: clip(text, LINE_BYTES).into(), is_open: false });
        // What is being read stays where it is.
        self.scroll_back((self.scrolled > 0).into());
    }
}
