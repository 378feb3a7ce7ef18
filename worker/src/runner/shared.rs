//! What the runners of real agent CLIs have in common.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use subvisor_protocol::Usage;

use super::{Brief, Event};

/// Words that only explain a call to a person. A model varies them from one repeat to the next.
const FREE_TEXT: [&str; 2] = ["description", "justification"];
const MAX_ANSWER_BYTES: usize = 64 << 20;

pub(super) fn tool_call(id: &str, name: &str, mut input: Value) -> Event {
    // Where it is all that there is, as in a call that creates an item, it is the input.
    if let Some(fields) =
        input.as_object_mut().filter(|fields| fields.keys().any(|key| !FREE_TEXT.contains(&key.as_str())))
    {
        fields.retain(|key, _| !FREE_TEXT.contains(&key.as_str()));
    }
    Event::ToolCall {
        id: Some(id.into()),
        name: name.into(),
        input: Some(input).filter(|input| !input.is_null()),
    }
}

pub(super) fn tool_result(id: &str, output: String) -> Event {
    Event::ToolResult { id: Some(id.into()), output }
}

/// A failure, which is worth another try if it is a rate limit or an outage. A wrong key, an empty
/// account or a bad request would only fail again.
pub(super) fn failure(message: impl Into<String>, status: Option<u64>) -> Event {
    // These come with status 429 too.
    const OUT_OF_MONEY: [&str; 2] = ["insufficient_quota", "credit balance"];
    const PASSING: [&str; 16] = [
        "rate limit",
        "rate_limit",
        "too many requests",
        "usage limit",
        "quota",
        "resource_exhausted",
        "overloaded",
        "high demand",
        "capacity",
        "unavailable",
        "internal server",
        "server-side",
        "connection",
        "disconnected",
        "timed out",
        "fetch failed",
    ];
    let message = message.into();
    let words = message.to_lowercase();
    // A port or an id in the text is no status.
    let status_in_text = || {
        let mut numbers = words
            .split(|c: char| !c.is_ascii_alphanumeric() && !matches!(c, '.' | '-' | '/'))
            .map(|word| word.trim_end_matches('.'));
        numbers.find_map(|word| word.parse().ok().filter(|status| matches!(status, 400..=429 | 500..=529)))
    };
    let is_passing = match status.or_else(status_in_text) {
        Some(status) => matches!(status, 408 | 429 | 500..),
        None => PASSING.iter().any(|phrase| words.contains(phrase)),
    };
    Event::Failure {
        retryable: is_passing && !OUT_OF_MONEY.iter().any(|phrase| words.contains(phrase)),
        message,
    }
}

/// The program's own conversation, and what all its runs have spent. It is the task's checkpoint.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Conversation {
    pub id: Option<String>,
    spent: Usage,
    /// The program has named it in this attempt.
    #[serde(skip)]
    is_confirmed: bool,
}

impl Conversation {
    pub(super) fn resumed(brief: &Brief) -> Self {
        brief.resume.and_then(|checkpoint| serde_json::from_str(checkpoint).ok()).unwrap_or_default()
    }

    /// For a program that keeps no conversation until its model has replied, so that a retry of the
    /// very first request finds none to resume.
    pub(super) fn resumed_if_begun(brief: &Brief) -> Self {
        let has_begun =
            |known: &Self| brief.id.run.run > 1 || brief.has_called_tools || known.spent.tokens() > 0;
        Some(Self::resumed(brief)).filter(has_begun).unwrap_or_default()
    }

    /// An id that could be read as a flag or a path is none.
    pub(super) fn identify(&mut self, id: &str, events: &mut Vec<Event>) {
        let is_plain = id.starts_with(char::is_alphanumeric) && !id.contains(['/', '\0']);
        if is_plain && (self.id.as_deref() != Some(id) || !self.is_confirmed) {
            self.id = Some(id.into());
            self.is_confirmed = true;
            self.save(events);
        }
    }

    pub(super) fn add(&mut self, more: Usage, events: &mut Vec<Event>) {
        self.spent = self.spent.plus(more);
        events.push(Event::Usage(more));
        self.save(events);
    }

    /// For a program that gives totals, earlier runs included. Only what is new is counted.
    pub(super) fn reach(&mut self, total: Usage, events: &mut Vec<Event>) {
        let more = total.minus(self.spent);
        let known = Usage {
            input_tokens: total.input_tokens.and(more.input_tokens),
            output_tokens: total.output_tokens.and(more.output_tokens),
            cost_usd: total.cost_usd.and(more.cost_usd),
        };
        self.add(known, events);
    }

    fn save(&self, events: &mut Vec<Event>) {
        events.extend(self.id.as_ref().and(serde_json::to_string(self).ok()).map(Event::Checkpoint));
    }
}

/// Something about each of the latest calls or messages, by id.
#[derive(Default)]
pub(super) struct Recent<T>(Vec<(String, T)>);

impl<T: Default> Recent<T> {
    const REMEMBERED: usize = 100;

    pub(super) fn entry(&mut self, id: &str) -> &mut T {
        let at = self.0.iter().position(|(known, _)| known == id).unwrap_or_else(|| {
            self.0.truncate(Self::REMEMBERED);
            self.0.insert(0, (id.into(), T::default()));
            0
        });
        &mut self.0[at].1
    }
}

/// The text since the last tool call, which is the answer if the run ends there.
#[derive(Default)]
pub(super) struct Passage(String);

impl Passage {
    pub(super) fn say(&mut self, text: &str, events: &mut Vec<Event>) {
        if self.0.len() < MAX_ANSWER_BYTES {
            self.0.push_str(text);
        }
        events.push(Event::Text(text.into()));
    }

    /// For a program that sends whole messages, of which the last is the answer.
    pub(super) fn say_anew(&mut self, text: &str, events: &mut Vec<Event>) {
        self.clear();
        events.push(Event::Break);
        self.say(text, events);
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }

    pub(super) fn text(&self) -> &str {
        self.0.trim()
    }

    /// These programs call a run a success even where it gave up with nothing to say.
    pub(super) fn answer(&mut self, otherwise: &str) -> Event {
        match self.text().is_empty() {
            true => Event::Failure { message: otherwise.into(), retryable: false },
            false => Event::Answer(std::mem::take(&mut self.0)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_retried(message: &str, status: Option<u64>) -> bool {
        matches!(failure(message, status), Event::Failure { retryable: true, .. })
    }

    #[test]
    fn rate_limits_and_outages_are_retried_and_a_wrong_key_is_not() {
        for passing in [
            "[API Error: mock error 500]",
            "You exceeded your current quota, please check your plan and billing details",
            "exceeded retry limit, last status: 429 Too Many Requests",
            "We're experiencing high demand",
        ] {
            assert!(is_retried(passing, None), "{passing}");
        }
        for lasting in [
            "unexpected status 401 Unauthorized, url: http://127.0.0.1:503/v1",
            "No such model gpt-500",
            "429 insufficient_quota",
            "odd",
        ] {
            assert!(!is_retried(lasting, None), "{lasting}");
        }
        assert!(is_retried("odd", Some(529)) && !is_retried("too many requests", Some(400)));
    }
}
