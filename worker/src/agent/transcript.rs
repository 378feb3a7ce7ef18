//! What an agent says and does, as events. They go into the store, so they are short and bounded.

use std::time::{Duration, Instant};

use subvisor_protocol::EventKind;

use super::Surroundings;

/// Text that comes a word at a time is gathered for this long.
const GATHERING: Duration = Duration::from_secs(1);
const MAX_EVENTS: u64 = 10_000;
/// Between two reports, so that a flood does not become one commit that a stop has to wait for.
const MAX_UNSENT: usize = 250;

#[derive(Default)]
pub(super) struct Transcript {
    kept: u64,
    skipped: u64,
    text_since: Option<Instant>,
    last_text: String,
}

impl Transcript {
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.text_since.map(|since| since + GATHERING)
    }

    /// There is new text in the output.
    pub(super) fn hear(&mut self) {
        self.text_since.get_or_insert_with(Instant::now);
    }

    /// Adds an event after the text so far. `make` is spared where it would be skipped.
    pub(super) fn add(&mut self, around: &mut Surroundings, make: impl FnOnce(&Surroundings) -> EventKind) {
        self.flush(around);
        if self.has_room(around) {
            around.reporter.note(make(around));
        }
    }

    pub(super) fn flush(&mut self, around: &mut Surroundings) {
        if self.text_since.take().is_none() {
            return;
        }
        if self.has_room(around) {
            self.last_text = around.output.out.latest.result(None).text;
            around.reporter.note(EventKind::Text { text: self.last_text.clone() });
        }
        around.output.out.latest.clear();
    }

    /// The answer is kept whatever came before it, unless that was the same text.
    pub(super) fn close(&mut self, around: &mut Surroundings) {
        self.flush(around);
        self.note_skipped(around);
        let text = around.output.answer.latest.result(None).text;
        if !text.is_empty() && text.trim() != self.last_text.trim() {
            around.reporter.note(EventKind::Text { text });
        }
    }

    fn has_room(&mut self, around: &mut Surroundings) -> bool {
        let has_room = self.kept < MAX_EVENTS && around.reporter.unsent_notes() < MAX_UNSENT;
        *if has_room { &mut self.kept } else { &mut self.skipped } += 1;
        if has_room {
            self.note_skipped(around);
        }
        has_room
    }

    fn note_skipped(&mut self, around: &mut Surroundings) {
        if let count @ 1.. = std::mem::take(&mut self.skipped) {
            around.reporter.note(EventKind::Skipped { count });
        }
    }
}
