//! What each event does: text is stored, and calls and spending are counted and guarded.

use crate::reporter::Urgency;
use crate::runner::Event;
use subvisor_protocol::limits::Key;
use subvisor_protocol::text::{clip, harmless};
use subvisor_protocol::units::show_size;
use subvisor_protocol::{EventKind, Reason, Usage};

use super::loops::Finding;
use super::{Agent, Conclusion, MAX_DETAIL_BYTES, MAX_NAME_BYTES, Surroundings};

const MAX_CHECKPOINT_BYTES: usize = 1 << 20;

const MAX_UNREAD_REPLIES: usize = 1000;

const MAX_UNREAD_BYTES: usize = 4 << 20;

const MAX_DENIED_TOOLS: usize = 50;

impl Agent {
    pub(super) fn apply(&mut self, event: Event, around: &mut Surroundings) {
        match event {
            // Money that is spent after the end is still spent.
            Event::Usage(more) => self.spend(more, around),
            Event::Checkpoint(resume) if resume.len() > MAX_CHECKPOINT_BYTES => {
                let max = show_size(MAX_CHECKPOINT_BYTES as u64);
                around.reporter.warn(format!(
                    "A checkpoint over {max} was ignored; hand back the name of a file instead."
                ));
            }
            Event::Checkpoint(resume) => {
                let tally = &mut around.reporter.state.tally;
                (tally.checkpoint, tally.has_checkpointed) =
                    (Some(around.output.secrets.mask(&resume)), true);
            }
            Event::Other | Event::Malformed(_) => {}
            Event::Warning(message) => around.reporter.warn(message),
            Event::Write(_)
                if around.feed.waiting() > MAX_UNREAD_REPLIES
                    || around.feed.waiting_bytes() > MAX_UNREAD_BYTES =>
            {
                around
                    .reporter
                    .warn("The agent does not read its stdin, so a reply to it was dropped.".into());
            }
            Event::Write(bytes) => around.feed.push(bytes),
            Event::CloseStdin => around.feed.close(),
            Event::Interrupt => around.interrupt(),
            Event::Denied(tool) => {
                let tool = around.excerpt(&tool, MAX_NAME_BYTES);
                let denied = &mut around.reporter.state.tally.denied_tools;
                if denied.len() < MAX_DENIED_TOOLS && !denied.contains(&tool) {
                    denied.push(tool);
                }
            }
            _ if self.has_concluded() => {}
            Event::Heartbeat => self.sends_heartbeats = true,
            Event::Break => self.passage_ended = true,
            Event::Thinking => around.reporter.progress(),
            Event::Text(text) => self.say(&text, around),
            Event::ToolCall { id, name, input } => self.call(id.as_deref(), name, input, around),
            Event::ToolResult { id, output } => {
                self.calls.close(id.as_deref(), &output);
                let result = |around: &Surroundings| EventKind::ToolResult {
                    output: around.excerpt(&output, MAX_DETAIL_BYTES),
                };
                self.transcript.add(around, result);
                around.reporter.progress();
            }
            // It was stopped at an earlier event, so this only adds to its last text.
            Event::Answer(text) if around.reporter.state.verdict.is_some() => {
                if !around
                    .output
                    .out
                    .excerpt
                    .result(None)
                    .text
                    .contains(clip(&text, MAX_NAME_BYTES).trim_end_matches('…'))
                {
                    self.say(&text, around);
                }
                around.feed.close();
            }
            Event::Answer(text) => {
                around.output.answer.write(text.as_bytes());
                self.conclude(Conclusion::Answered, around);
            }
            Event::Failure { message, retryable } => {
                let message = around.excerpt(message.trim(), MAX_DETAIL_BYTES);
                let reason = if retryable { Reason::RateLimited } else { Reason::AgentError };
                let verdict = reason.because(format!("The agent reported an error: {}", harmless(&message)));
                self.conclude(Conclusion::Failed(verdict), around);
            }
        }
    }

    fn conclude(&mut self, conclusion: Conclusion, around: &mut Surroundings) {
        self.conclusion = Some(conclusion);
        around.reporter.state.concluded = true;
        around.reporter.progress();
        // An agent that reads stdin in a loop takes its end as leave to exit.
        around.feed.close();
    }

    fn say(&mut self, text: &str, around: &mut Surroundings) {
        if !text.is_empty() {
            let out = &mut around.output.out;
            if std::mem::take(&mut self.passage_ended) && around.reporter.state.verdict.is_none() {
                out.begin_passage(if self.at_line_start { b"" } else { b"\n" });
            }
            out.write(text.as_bytes());
            self.transcript.hear();
            self.at_line_start = text.ends_with('\n');
        }
        around.reporter.progress();
    }

    fn call(
        &mut self,
        id: Option<&str>,
        name: String,
        input: Option<serde_json::Value>,
        around: &mut Surroundings,
    ) {
        around.reporter.progress();
        self.passage_ended = true;
        // The count that a guard stopped the run at is the one that the record keeps.
        if around.reporter.state.verdict.is_some() {
            return;
        }
        let brings_input = input.is_some() && self.calls.awaits_input(id);
        let (is_new, finding) = self.calls.open(id, &name, input.as_ref());
        if is_new || brings_input {
            self.transcript.add(around, |around| EventKind::ToolCall {
                name: around.excerpt(&name, MAX_NAME_BYTES),
                input: input.as_ref().map(|input| around.excerpt(&input.to_string(), MAX_DETAIL_BYTES)),
            });
        }
        if is_new || input.is_some() {
            self.unreported_call = Some((name, input));
        }
        let threshold = self.limits.cite(Key::BreakerThreshold);
        match finding {
            Some(Finding { looping: true, what }) => {
                let what = around.excerpt(&what, MAX_DETAIL_BYTES);
                around.condemn(Reason::ToolLoop.because(format!("The agent {what}; {threshold}.")));
            }
            Some(Finding { looping: false, what }) => {
                let what = around.excerpt(&what, MAX_DETAIL_BYTES);
                around.reporter.warn(format!("The agent {what}; {threshold}."));
                if around.feed.waiting() == 0 {
                    self.tell(
                        &format!("You have {what}. Try something else, or you will be stopped."),
                        around,
                    );
                }
            }
            None => {}
        }
        around.reporter.state.tally.tool_calls += u64::from(is_new);
        self.guard_call_count(around);
    }

    pub(super) fn guard_call_count(&self, around: &mut Surroundings) {
        let count = around.reporter.state.tally.tool_calls;
        if count >= self.limits.cap(Key::MaxToolCalls) && !self.has_concluded() {
            let limit = self.limits.cite(Key::MaxToolCalls);
            around.condemn(
                Reason::MaxToolCalls.because(format!("The agent made {count} tool calls; {limit}.")),
            );
        }
    }

    fn spend(&mut self, more: Usage, around: &mut Surroundings) {
        self.usage = self.usage.plus(more);
        let cost_usd = self.usage.cost_usd.or_else(|| self.price.map(|price| price.of(self.usage)));
        let total = self.usage_before.plus(Usage { cost_usd, ..self.usage });
        around.reporter.state.tally.usage = total;
        around.reporter.progress();
        around.reporter.mark(Urgency::Soon);
        if let Some(verdict) = self.limits.overspent(total)
            && !self.has_concluded()
        {
            around.condemn(verdict);
        }
    }
}
