//! An agent while it runs: its stream is cut into lines, which its runner turns into events.
//!
//! The guards of one run are applied here, not in the supervisor, so they act at the very event
//! that reaches a limit, and also while no supervisor runs.

mod activity;
mod calls;
mod effects;
pub(crate) mod lines;
mod loops;
mod transcript;

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use subvisor_protocol::Usage;
use subvisor_protocol::job::{Price, Verdict};
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::text::{clip, harmless};
use subvisor_protocol::units::show_size;

use crate::feed::Feed;
use crate::os::Change;
use crate::outcome;
use crate::output::Output;
use crate::reporter::{Reporter, Urgency};
use crate::runner::{Adapter, Cancel, Event};
use activity::Activity;
use calls::Calls;
use lines::{Line, Lines, MAX_LINE_BYTES};
use transcript::Transcript;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_NAME_BYTES: usize = 100;
const MAX_DETAIL_BYTES: usize = 500;

/// The parts of a run that an agent's events act on.
pub(crate) struct Surroundings {
    pub output: Output,
    pub reporter: Reporter,
    pub feed: Feed,
}

impl Surroundings {
    /// The first verdict stands.
    pub(crate) fn condemn(&mut self, verdict: Verdict) {
        if self.reporter.state.verdict.is_none() {
            self.reporter.state.verdict = Some(verdict);
            self.reporter.mark(Urgency::Immediate);
        }
    }

    pub(crate) fn interrupt(&self) {
        if let Some(program) = self.reporter.state.program {
            program.signal(&[Signal::SIGINT]);
        }
    }

    /// Masked before it is cut, or the cut could leave most of a secret.
    fn excerpt(&self, text: &str, max: usize) -> String {
        clip(&self.output.secrets.mask(text), max).into()
    }
}

enum Conclusion {
    Answered,
    Failed(Verdict),
}

pub(crate) struct Agent {
    adapter: Option<Box<dyn Adapter>>,
    lines: Lines,
    line_number: u64,
    /// What was said of the latest line that was too long, which may have been the answer.
    dropped_line: Option<String>,
    limits: Limits,
    price: Option<Price>,
    /// Of earlier attempts, and of this one as the agent gave it.
    usage_before: Usage,
    usage: Usage,
    calls: Calls,
    activity: Activity,
    transcript: Transcript,
    /// The latest call's input, kept whole until it is reported, as most never are.
    unreported_call: Option<(String, Option<serde_json::Value>)>,
    /// A tool call came after the latest text, so the next text is a new passage.
    passage_ended: bool,
    at_line_start: bool,
    sends_heartbeats: bool,
    was_understood: bool,
    polled_at: Instant,
    conclusion: Option<Conclusion>,
}

impl Agent {
    pub(crate) fn new(
        adapter: Option<Box<dyn Adapter>>,
        price: Option<Price>,
        limits: &Limits,
        usage_before: Usage,
    ) -> Self {
        Self {
            adapter,
            lines: Lines::default(),
            line_number: 0,
            dropped_line: None,
            limits: limits.clone(),
            price,
            usage_before,
            usage: Usage::default(),
            calls: Calls::new(limits),
            activity: Activity::new(limits),
            transcript: Transcript::default(),
            unreported_call: None,
            passage_ended: false,
            at_line_start: true,
            sends_heartbeats: false,
            was_understood: false,
            polled_at: Instant::now(),
            conclusion: None,
        }
    }

    pub(crate) fn set_limits(&mut self, limits: &Limits, around: &mut Surroundings) {
        self.limits = limits.clone();
        self.calls.set_limits(limits);
        self.activity = Activity::new(limits);
        self.guard_call_count(around);
    }

    /// To be called once the output is closed.
    pub(crate) fn close_transcript(&mut self, around: &mut Surroundings) {
        self.transcript.close(around);
    }

    pub(crate) fn speaks_in_lines(&self) -> bool {
        self.adapter.is_some()
    }

    pub(crate) fn has_concluded(&self) -> bool {
        self.conclusion.is_some()
    }

    pub(crate) fn has_answered(&self) -> bool {
        matches!(self.conclusion, Some(Conclusion::Answered))
    }

    /// Whether any line of its stream meant something.
    pub(crate) fn was_understood(&self) -> bool {
        self.was_understood
    }

    /// What the agent said counts, not its exit code. `version` is a known CLI's, where nothing was understood.
    pub(crate) fn failure(
        &self,
        end: Option<Change>,
        version: Option<String>,
        around: &Surroundings,
    ) -> Option<Verdict> {
        let output = &around.output;
        let has_exited = matches!(end, Some(Change::Exited(_)));
        if has_exited && self.speaks_in_lines() && !self.was_understood && self.conclusion.is_none() {
            let stderr = output.err.excerpt.result(None).text;
            let stderr = &stderr[stderr.ceil_char_boundary(stderr.len().saturating_sub(MAX_DETAIL_BYTES))..];
            let Verdict { reason, mut message } = self.speechless(end);
            message += " Nothing that it printed could be read";
            if let Some(version) = version {
                message +=
                    &format!("; its version is {}", harmless(&around.excerpt(&version, MAX_NAME_BYTES)));
            }
            return Some(reason.because(match stderr.trim() {
                "" => message + ".",
                stderr => format!("{message}; its stderr ends: {}", harmless(stderr)),
            }));
        }
        match &self.conclusion {
            Some(Conclusion::Answered) => None,
            Some(Conclusion::Failed(verdict)) => Some(verdict.clone()),
            None if self.speaks_in_lines() => Some(self.speechless(end)),
            None => outcome::of_plain_agent(end, !output.out.excerpt.is_empty()),
        }
    }

    /// Its program has died, so it is too late for an answer.
    pub(crate) fn cut_off(&mut self, end: Change) {
        if self.speaks_in_lines() && self.conclusion.is_none() {
            self.conclusion = Some(Conclusion::Failed(self.speechless(Some(end))));
        }
    }

    fn speechless(&self, end: Option<Change>) -> Verdict {
        let mut verdict = outcome::of_speechless_agent(end);
        verdict.message.extend(self.dropped_line.iter().flat_map(|dropped| [" ", dropped]));
        verdict
    }

    pub(crate) fn cancel(&mut self, grace: Duration, around: &mut Surroundings) -> Cancel {
        self.transcript.flush(around);
        self.adapter.as_mut().map_or(Cancel::Interrupt, |adapter| adapter.cancel(grace))
    }

    pub(crate) fn tell(&mut self, text: &str, around: &mut Surroundings) {
        if let Some(bytes) = self.adapter.as_mut().and_then(|adapter| adapter.message(text)) {
            around.feed.push(bytes);
        }
    }

    pub(crate) fn deadline(&self) -> Option<Instant> {
        let wants_polling = self.adapter.as_ref().is_some_and(|adapter| adapter.wants_polling());
        self.activity
            .deadline()
            .into_iter()
            .chain(self.transcript.deadline())
            .chain(wants_polling.then(|| self.polled_at + POLL_INTERVAL))
            .min()
    }

    pub(crate) fn advance(&mut self, worker: ProcessId, around: &mut Surroundings) {
        if self.polled_at.elapsed() >= POLL_INTERVAL {
            self.polled_at = Instant::now();
            self.consult(around, |adapter, events| adapter.poll(events));
        }
        if self.transcript.deadline().is_some_and(|due| due <= Instant::now()) {
            self.transcript.flush(around);
        }
        let may_be_in_a_call =
            self.calls.any_open() || self.adapter.as_ref().is_some_and(|adapter| adapter.may_hide_a_call());
        if self.activity.is_working(may_be_in_a_call, worker, around.reporter.state.program) {
            around.reporter.progress();
        }
    }

    /// Takes the next bytes of stdout.
    pub(crate) fn read(&mut self, bytes: &[u8], around: &mut Surroundings) {
        let mut lines = std::mem::take(&mut self.lines);
        lines.push(bytes, |line| self.line(line, around));
        self.lines = lines;
        self.report_latest_call(around);
    }

    fn consult(&mut self, around: &mut Surroundings, ask: impl FnOnce(&mut dyn Adapter, &mut Vec<Event>)) {
        let mut events = Vec::new();
        if let Some(adapter) = self.adapter.as_deref_mut() {
            ask(adapter, &mut events);
        }
        for event in events {
            self.apply(event, around);
        }
        self.report_latest_call(around);
    }

    fn report_latest_call(&mut self, around: &mut Surroundings) {
        if let Some((name, input)) = self.unreported_call.take() {
            let input = input.map(|input| around.excerpt(&input.to_string(), MAX_DETAIL_BYTES));
            let name = Some(around.excerpt(&name, MAX_NAME_BYTES));
            let tally = &mut around.reporter.state.tally;
            tally.last_tool = name;
            tally.last_tool_input = input;
        }
    }

    /// The last line counts even with no line break after it.
    pub(crate) fn finish(&mut self, exit_code: Option<i32>, around: &mut Surroundings) {
        self.read(b"\n", around);
        self.consult(around, |adapter, events| adapter.finish(exit_code, events));
        let usage = around.reporter.state.tally.usage;
        let unmeasured = [
            (Key::MaxCostUsd, usage.cost_usd.is_none()),
            (Key::MaxTokens, usage.input_tokens.or(usage.output_tokens).is_none()),
        ];
        for (key, _) in unmeasured
            .into_iter()
            .filter(|(key, is_unknown)| *is_unknown && self.has_answered() && self.limits.get(*key).is_some())
        {
            around.reporter.warn(format!("The agent gave no figure that {key} could be held against."));
        }
    }

    fn line(&mut self, line: Line, around: &mut Surroundings) {
        self.line_number += 1;
        let number = self.line_number;
        let bytes = match line {
            Line::Whole(bytes) => bytes,
            Line::TooLong(bytes) => {
                around.output.skipped_bytes += bytes;
                let (size, max) = (show_size(bytes), show_size(MAX_LINE_BYTES as u64));
                let dropped =
                    format!("Line {number} of stdout was dropped: it has {size}, and a line may have {max}.");
                self.dropped_line = Some(dropped.clone());
                return around.reporter.warn(dropped);
            }
        };
        let text = String::from_utf8_lossy(bytes);
        let text = text.trim_start_matches('\u{feff}').trim();
        let Some(adapter) = self.adapter.as_mut().filter(|_| !text.is_empty()) else { return };
        let mut events = Vec::new();
        adapter.translate(text, &mut events);
        self.was_understood |= !matches!(events[..], [Event::Other | Event::Malformed(_)]);
        for event in events {
            if let Event::Malformed(why) = &event {
                around.reporter.warn(format!("Line {number} of stdout was ignored: {why}."));
            }
            if let Event::Other | Event::Malformed(_) = event {
                around.output.set_aside(text);
            }
            self.apply(event, around);
        }
        around.reporter.state.pulse += u64::from(self.sends_heartbeats);
        around.reporter.mark(Urgency::Routine);
    }
}
