//! When to tell the supervisor what. News is merged, so a flood here is a trickle there.

use std::time::{Duration, Instant};

use subvisor_protocol::EventKind;
use subvisor_protocol::job::Report;
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::os::monotonic;
use subvisor_protocol::units::Timestamp;

const ROUTINE_INTERVAL: Duration = Duration::from_millis(50);
/// A budget that several tasks share is only as exact as this.
const SOON: Duration = Duration::from_millis(5);
/// The moments in one heartbeat interval at which workers send theirs.
const BEATS: u128 = 8;
const MAX_WARNINGS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    Heartbeat,
    Routine,
    Soon,
    Immediate,
}

pub(crate) struct Reporter {
    /// All notes are kept, for a supervisor that takes over.
    pub state: Report,
    urgency: Urgency,
    heartbeat: Option<Duration>,
    /// Sending that much early puts it beside other workers' heartbeats, which then share a wake-up.
    off_beat: Duration,
    routine: Duration,
    sent_at: Instant,
    notes_sent: usize,
    progress_at: Instant,
    warnings: usize,
}

impl Reporter {
    pub(crate) fn new(state: Report, limits: &Limits) -> Self {
        let now = Instant::now();
        let mut reporter = Self {
            state,
            urgency: Urgency::Immediate,
            heartbeat: None,
            off_beat: Duration::ZERO,
            routine: ROUTINE_INTERVAL,
            sent_at: now,
            notes_sent: 0,
            progress_at: now,
            warnings: 0,
        };
        reporter.set_limits(limits);
        reporter
    }

    pub(crate) fn set_limits(&mut self, limits: &Limits) {
        let gone = limits.duration(Key::SessionGoneTimeout);
        // News must arrive well inside the clocks that it resets.
        let clocks = Key::SILENCE_CLOCKS.into_iter().filter_map(|key| limits.duration(key)).chain(gone);
        self.heartbeat = gone.map(|timeout| timeout / 4);
        self.routine = clocks.map(|clock| clock / 20).fold(ROUTINE_INTERVAL, Duration::min);
    }

    /// Lets the first report wait a moment, so that a short run needs none but its ending.
    pub(crate) fn defer_start(&mut self) {
        self.urgency = Urgency::Soon;
    }

    pub(crate) fn unsent_notes(&self) -> usize {
        self.state.notes.len() - self.notes_sent
    }

    pub(crate) fn mark(&mut self, urgency: Urgency) {
        self.urgency = self.urgency.max(urgency);
    }

    pub(crate) fn progress(&mut self) {
        self.state.progress += 1;
        self.progress_at = Instant::now();
        self.mark(Urgency::Routine);
    }

    /// Says when the latest progress was, where another worker counts it.
    pub(crate) fn date_progress(&mut self, age: Duration) {
        self.progress_at = Instant::now().checked_sub(age).unwrap_or(self.progress_at);
    }

    pub(crate) fn note(&mut self, note: EventKind) {
        self.state.notes.push((Timestamp::now(), note));
        self.mark(Urgency::Routine);
    }

    pub(crate) fn warn(&mut self, message: String) {
        self.warnings += 1;
        if self.warnings <= MAX_WARNINGS {
            self.note(EventKind::Warning { message });
        }
    }

    pub(crate) fn due(&self) -> Option<Instant> {
        let interval = match self.urgency {
            Urgency::Heartbeat => self.heartbeat?.saturating_sub(self.off_beat),
            Urgency::Routine => self.routine,
            Urgency::Soon => self.routine.min(SOON),
            Urgency::Immediate => Duration::ZERO,
        };
        Some(self.sent_at + interval)
    }

    /// Makes the next report one that assumes nothing was heard before.
    pub(crate) fn rewind(&mut self) {
        self.notes_sent = 0;
    }

    pub(crate) fn take(&mut self) -> Report {
        let notes = std::mem::take(&mut self.state.notes);
        let mut report = Report { notes: notes[self.notes_sent..].into(), ..self.state.clone() };
        self.state.notes = notes;
        report.first_note = std::mem::replace(&mut self.notes_sent, self.state.notes.len());
        self.sent_at = Instant::now();
        self.urgency = Urgency::Heartbeat;
        let beat = self.heartbeat.unwrap_or_default().as_nanos() / BEATS;
        self.off_beat = Duration::from_nanos(monotonic().as_nanos().checked_rem(beat).unwrap_or(0) as u64);
        report.progress_age = self.sent_at - self.progress_at;
        report
    }
}
