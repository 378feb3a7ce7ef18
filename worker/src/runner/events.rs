//! The `events` runner: one JSON object a line, both ways, for an agent in any language.

use std::time::Duration;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use serde_json::value::RawValue;
use subvisor_protocol::Usage;

use super::json::{line, mend};
use super::{Adapter, Brief, Cancel, Definition, Event, Started};

pub(super) const DEFINITION: Definition = Definition {
    cli: None,
    takes_messages: true,
    reports_tokens: true,
    reports_cost: true,
    keeps_own_budget: false,
    is_silent: false,
    start,
};

struct Events;

fn start(brief: &Brief) -> Started {
    let start = json!({
        "type": "start",
        "taskId": brief.id.run.task,
        "run": brief.id.run.run,
        "attempt": brief.id.attempt,
        "prompt": brief.prompt,
        "instructions": brief.program.instructions,
        "model": brief.program.model,
        "permissions": brief.program.permissions,
        "resume": brief.resume,
    });
    let mut call = brief.invocation();
    call.argv.extend(brief.program.args.clone());
    call.stdin = line(&start);
    call.keep_stdin_open = true;
    Ok((call, Some(Box::new(Events))))
}

impl Adapter for Events {
    fn translate(&mut self, line: &str, events: &mut Vec<Event>) {
        events.push(translate(line));
    }

    fn message(&mut self, text: &str) -> Option<Vec<u8>> {
        Some(line(&json!({"type": "message", "text": text})))
    }

    fn cancel(&mut self, grace: Duration) -> Cancel {
        Cancel::Write(line(&json!({"type": "cancel", "graceMs": grace.as_millis() as u64})))
    }
}

type Field<'a> = Option<&'a RawValue>;

/// Fields stay unread until the type is known, so a type of the agent's own may use their names.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Line<'a> {
    #[serde(borrow, rename = "type")]
    kind: Field<'a>,
    text: Field<'a>,
    id: Field<'a>,
    name: Field<'a>,
    input: Field<'a>,
    output: Field<'a>,
    input_tokens: Field<'a>,
    output_tokens: Field<'a>,
    cost_usd: Field<'a>,
    resume: Field<'a>,
    message: Field<'a>,
    retryable: Field<'a>,
}

/// What one line of an `events` agent means.
pub fn translate(line: &str) -> Event {
    if !line.starts_with('{') {
        return Event::Other;
    }
    match serde_json::from_str(&mend(line)) {
        Ok(line) => event(&line).unwrap_or_else(Event::Malformed),
        Err(error) if line.contains("\"type\"") => {
            Event::Malformed(format!("it is not JSON (column {})", error.column()))
        }
        Err(_) => Event::Other,
    }
}

fn event(line: &Line) -> Result<Event, String> {
    Ok(match line.kind.map(any_text).unwrap_or_default().as_str() {
        "progress" => Event::Text(optional(line.text, "text", "a string")?.unwrap_or_default()),
        "tool_call" => Event::ToolCall {
            id: line.id.map(any_text),
            // A call with no name still counts against the cap.
            name: line.name.map(any_text).unwrap_or_default(),
            input: line.input.map(|raw| serde_json::from_str(raw.get()).unwrap_or_else(|_| raw.get().into())),
        },
        "tool_result" => Event::ToolResult {
            id: line.id.map(any_text),
            output: line.output.map(any_text).unwrap_or_default(),
        },
        "usage" => Event::Usage(Usage {
            input_tokens: figure(line.input_tokens, "inputTokens")?.map(|tokens| tokens as u64),
            output_tokens: figure(line.output_tokens, "outputTokens")?.map(|tokens| tokens as u64),
            cost_usd: figure(line.cost_usd, "costUsd")?.map(Into::into),
        }),
        "checkpoint" => Event::Checkpoint(text(line.resume, "resume")?),
        "heartbeat" => Event::Heartbeat,
        "result" => Event::Answer(text(line.text, "text")?),
        "error" => Event::Failure {
            message: line.message.map(any_text).unwrap_or_default(),
            retryable: line.retryable.is_some_and(|flag| flag.get() == "true"),
        },
        _ => Event::Other,
    })
}

fn optional<T: DeserializeOwned>(field: Field, name: &str, kind: &str) -> Result<Option<T>, String> {
    field
        .map(|raw| serde_json::from_str(raw.get()).map_err(|_| format!("`{name}` must be {kind}")))
        .transpose()
}

fn text(field: Field, name: &str) -> Result<String, String> {
    optional(field, name, "a string")?.ok_or_else(|| format!("`{name}` is missing"))
}

fn figure(field: Field, name: &str) -> Result<Option<f64>, String> {
    match optional::<f64>(field, name, "a number")? {
        Some(..0.0) => Err(format!("`{name}` must not be negative")),
        figure => Ok(figure),
    }
}

/// A string's text, or any other value as it was written.
fn any_text(raw: &RawValue) -> String {
    serde_json::from_str::<String>(raw.get()).unwrap_or_else(|_| raw.get().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn half_a_surrogate_pair_does_not_cost_the_answer() {
        let Event::Answer(text) = translate(r#"{"type":"result","text":"done \ud83d \ud83d\ude42 \\ud83d"}"#)
        else {
            panic!()
        };
        assert_eq!(text, "done \u{fffd} 🙂 \\ud83d");
    }

    #[test]
    fn a_wrong_field_is_named() {
        assert_eq!(
            translate(r#"{"type":"result","text":7}"#),
            Event::Malformed("`text` must be a string".into())
        );
        assert_eq!(
            translate(r#"{"type":"usage","costUsd":-1}"#),
            Event::Malformed("`costUsd` must not be negative".into())
        );
    }

    #[test]
    fn other_lines_and_unknown_types_are_not_faults() {
        for line in
            ["starting up", "[1, 2]", "{'a': 1}", r#"{"type":"mood","text":7}"#, r#"{"level":"info"}"#]
        {
            assert_eq!(translate(line), Event::Other, "{line}");
        }
    }
}
