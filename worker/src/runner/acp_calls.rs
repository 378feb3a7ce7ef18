//! An ACP agent's tool calls, which arrive in pieces. The first piece often has an empty input, and
//! signing that would make every call look the same.

use agent_client_protocol_schema::v1::{ToolCallStatus, ToolCallUpdate, ToolKind};
use serde_json::{Value, json};

use super::Event;
use super::json::Loose;
use super::shared::{tool_call, tool_result};

const REMEMBERED: usize = 100;

#[derive(Default)]
struct Call {
    id: String,
    name: Option<String>,
    kind: ToolKind,
    input: Value,
    /// Stands in for the input of an agent that gives none.
    outline: Value,
    is_signed: bool,
}

impl Call {
    fn name(&self) -> String {
        self.name.clone().unwrap_or_else(|| json!(self.kind).prose())
    }

    /// Its input will not change any more.
    fn sign(&mut self, events: &mut Vec<Event>) {
        if !std::mem::replace(&mut self.is_signed, true) {
            let input = if self.input.is_null() { self.outline.take() } else { self.input.take() };
            events.push(tool_call(&self.id, &self.name(), input));
        }
    }
}

#[derive(Default)]
pub(super) struct Calls {
    /// The latest first.
    recent: Vec<Call>,
    /// Set by the end of the latest call, and cleared by a new one.
    pub latest_has_ended: bool,
}

impl Calls {
    pub(super) fn update(&mut self, update: ToolCallUpdate, events: &mut Vec<Event>) {
        let (status, output) =
            (update.fields.status, update.fields.raw_output.clone().unwrap_or(json!(update.fields.content)));
        let call = self.merge(update, events);
        match status {
            Some(ToolCallStatus::Completed | ToolCallStatus::Failed) => {
                call.sign(events);
                events.push(tool_result(&call.id, output.prose()));
                let id = call.id.clone();
                self.latest_has_ended |= self.recent[0].id == id;
            }
            Some(ToolCallStatus::InProgress) if !call.input.is_null() => call.sign(events),
            _ => events.push(Event::Thinking),
        }
    }

    /// The name and kind of a call that the agent asks about.
    pub(super) fn asks(&mut self, update: ToolCallUpdate, events: &mut Vec<Event>) -> (String, ToolKind) {
        let call = self.merge(update, events);
        call.sign(events);
        (call.name(), call.kind)
    }

    fn merge(
        &mut self,
        ToolCallUpdate { tool_call_id, fields, .. }: ToolCallUpdate,
        events: &mut Vec<Event>,
    ) -> &mut Call {
        let id = tool_call_id.to_string();
        let known = self.recent.iter().position(|call| call.id == id);
        if known.is_none() {
            self.latest_has_ended = false;
            if let Some(previous) = self.recent.first_mut().filter(|previous| !previous.input.is_null()) {
                previous.sign(events);
            }
            self.recent.truncate(REMEMBERED);
            self.recent.insert(0, Call { id: id.clone(), ..Call::default() });
        }
        let call = &mut self.recent[known.unwrap_or(0)];
        call.name = fields.name.or(call.name.take());
        call.kind = fields.kind.unwrap_or(call.kind);
        let is_over = matches!(fields.status, Some(ToolCallStatus::Completed | ToolCallStatus::Failed));
        match (fields.raw_input, fields.title) {
            _ if call.is_signed => {}
            (Some(input), _) if input != json!({}) => call.input = input,
            // A title alone says enough of a command or a read, but not of an edit.
            (None, Some(title)) if !is_over && call.kind == ToolKind::Edit => {
                call.outline = json!([title, fields.content])
            }
            (None, Some(title)) if !is_over && call.kind != ToolKind::Other => call.outline = title.into(),
            _ => {}
        }
        if known.is_none() {
            events.push(tool_call(&id, &call.name(), Value::Null));
        }
        call
    }
}
