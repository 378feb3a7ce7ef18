//! The `acp` runner: any agent that speaks the Agent Client Protocol. This side offers it no files
//! and no terminal, and answers its questions by the task's permissions.

use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::Duration;

use agent_client_protocol_schema::ProtocolVersion;
use agent_client_protocol_schema::v1::{
    self as acp, PermissionOptionKind, SessionUpdate, StopReason, ToolKind,
};
use serde::Serialize;
use serde_json::{Value, json};
use subvisor_protocol::{Permissions, Usage};

use super::acp_calls::Calls;
use super::json::{Loose, line, parse};
use super::shared::{Conversation, Passage, failure};
use super::{Adapter, Brief, Cancel, Definition, Event, Started, claude};

pub(super) const DEFINITION: Definition = Definition {
    cli: None,
    takes_messages: false,
    reports_tokens: true,
    reports_cost: false,
    keeps_own_budget: false,
    is_silent: false,
    start,
};

const METHOD_NOT_FOUND: i32 = -32601;

/// One request is open at a time, and its method is its id.
struct Acp {
    conversation: Conversation,
    passage: Passage,
    /// The id of the message that the passage is of.
    message: Value,
    calls: Calls,
    cwd: PathBuf,
    model: Option<String>,
    permissions: Permissions,
    prompt: String,
    /// The requests between opening the session and the end, the prompt last.
    to_send: VecDeque<(&'static str, Value)>,
    /// Before that, updates are a loaded session's history.
    is_prompted: bool,
    /// Codex reports an outage only this way, and then ends its turn as if it had answered.
    is_broken: bool,
    is_cancelled: bool,
    /// Its context's size in tokens at the latest update, and what this run has counted from that.
    context: Option<u64>,
    counted: Usage,
}

fn start(brief: &Brief) -> Started {
    let mut call = brief.invocation();
    call.argv.extend(brief.program.args.clone());
    claude::keep_in_foreground(brief, &mut call);
    (call.stdin, call.keep_stdin_open) =
        (request("initialize", acp::InitializeRequest::new(ProtocolVersion::V1)), true);
    let adapter = Acp {
        conversation: Conversation::resumed_if_begun(brief),
        passage: Passage::default(),
        message: Value::Null,
        calls: Calls::default(),
        cwd: brief.cwd.into(),
        model: brief.program.model.clone(),
        permissions: brief.program.permissions,
        prompt: brief.instructed_prompt(),
        to_send: VecDeque::new(),
        is_prompted: false,
        is_broken: false,
        is_cancelled: false,
        context: None,
        counted: Usage::default(),
    };
    Ok((call, Some(Box::new(adapter))))
}

fn request(method: &str, params: impl Serialize) -> Vec<u8> {
    line(&json!({"jsonrpc": "2.0", "id": method, "method": method, "params": params}))
}

impl Adapter for Acp {
    fn translate(&mut self, text: &str, events: &mut Vec<Event>) {
        let mut message = parse(text);
        let (id, error) = (message["id"].clone(), message["error"].clone());
        let respond = |field: &str, value: Value| {
            Event::Write(line(&json!({"jsonrpc": "2.0", "id": id, field: value})))
        };
        match (message["method"].as_str(), &id) {
            _ if !message.is_object() => events.push(Event::Other),
            (Some("session/update"), _) if self.is_prompted => self
                .update(message.pointer_mut("/params/update").map(Value::take).unwrap_or_default(), events),
            (Some("session/update"), _) => {}
            (Some("session/request_permission"), _) => {
                let outcome = serde_json::from_value(message["params"].take())
                    .ok()
                    .filter(|_| !self.is_cancelled)
                    .and_then(|question| self.decide(question, events));
                let outcome = outcome.map_or(
                    acp::RequestPermissionOutcome::Cancelled,
                    acp::RequestPermissionOutcome::Selected,
                );
                events.push(respond("result", json!(acp::RequestPermissionResponse::new(outcome))));
            }
            (Some(_), Value::Null) => events.push(Event::Other),
            (Some(_), _) => events
                .push(respond("error", json!({"code": METHOD_NOT_FOUND, "message": "Method not found"}))),
            (None, Value::String(method)) if !error.is_null() => {
                let status = error["code"].as_u64().filter(|code| (400..600).contains(code));
                events.push(failure(
                    format!("{method}: {} {}", error["message"].text(), error["data"].prose()),
                    status,
                ));
            }
            (None, Value::String(method)) => self.answered(method, message["result"].take(), events),
            (None, _) => events.push(Event::Other),
        }
    }

    fn cancel(&mut self, _: Duration) -> Cancel {
        self.is_cancelled = true;
        match self.conversation.id.clone().filter(|_| self.is_prompted) {
            Some(session) => Cancel::Write(line(
                &json!({"jsonrpc": "2.0", "method": "session/cancel", "params": acp::CancelNotification::new(session)}),
            )),
            None => Cancel::Interrupt,
        }
    }
}

impl Acp {
    fn answered(&mut self, method: &str, result: Value, events: &mut Vec<Event>) {
        let refuse = |message: &str| Event::Failure { message: message.into(), retryable: false };
        let abilities = &result["agentCapabilities"];
        match (method, self.conversation.id.clone()) {
            ("initialize", _) if result["protocolVersion"] != json!(ProtocolVersion::V1) => {
                return events.push(refuse("it does not speak version 1 of ACP"));
            }
            ("initialize", Some(session)) if abilities["loadSession"] == true => self
                .to_send
                .push_back(("session/load", json!(acp::LoadSessionRequest::new(session, &self.cwd)))),
            ("initialize", Some(session)) if abilities["sessionCapabilities"]["resume"].is_object() => self
                .to_send
                .push_back(("session/resume", json!(acp::ResumeSessionRequest::new(session, &self.cwd)))),
            ("initialize", Some(_)) => return events.push(refuse("it cannot load an earlier session")),
            ("initialize", None) => {
                self.to_send.push_back(("session/new", json!(acp::NewSessionRequest::new(&self.cwd))))
            }
            ("session/new" | "session/load" | "session/resume", loaded) => {
                let session = loaded.unwrap_or_else(|| result["sessionId"].prose());
                self.conversation.identify(&session, events);
                self.set_up(&session, &result, events);
            }
            ("session/prompt", _) => return self.ended(result, events),
            _ => {}
        }
        if let Some((method, params)) = self.to_send.pop_front() {
            self.is_prompted = method == "session/prompt";
            events.push(Event::Write(request(method, params)));
        }
    }

    fn set_up(&mut self, session: &str, offer: &Value, events: &mut Vec<Event>) {
        let option = |category: &str| {
            offer["configOptions"].items().iter().find(|option| option["category"] == category)
        };
        let set = |option: &Value, value: &str| {
            let request = acp::SetSessionConfigOptionRequest::new(
                session.to_owned(),
                option["id"].prose(),
                acp::SessionConfigValueId::new(value),
            );
            ("session/set_config_option", json!(request))
        };
        // The protocol names no modes. These are the ones in which known agents ask before they write.
        let wanted: &[&str] = match self.permissions {
            Permissions::ReadOnly => &["read-only", "default", "plan"],
            Permissions::Edit => &["workspace-write", "acceptEdits", "autoEdit"],
            Permissions::Default | Permissions::Full => &[],
        };
        let is_among =
            |list: &Value, field: &str, mode: &str| list.items().iter().any(|offered| offered[field] == mode);
        let mode = wanted.iter().find_map(|&mode| match option("mode") {
            _ if is_among(&offer["modes"]["availableModes"], "id", mode) => {
                Some(("session/set_mode", json!(acp::SetSessionModeRequest::new(session.to_owned(), mode))))
            }
            Some(option) if is_among(&option["options"], "value", mode) => Some(set(option, mode)),
            _ => None,
        });
        if mode.is_none() && self.permissions == Permissions::ReadOnly {
            events.push(Event::Warning(
                "The agent has no known read-only mode, so only what it asks about can be denied.".into(),
            ));
        }
        let model = self.model.as_ref().map(|model| match option("model") {
            Some(option) => set(option, model),
            None => ("session/set_model", json!({"sessionId": session, "modelId": model})),
        });
        let prompt =
            acp::PromptRequest::new(session.to_owned(), vec![std::mem::take(&mut self.prompt).into()]);
        self.to_send.extend(mode.into_iter().chain(model).chain([("session/prompt", json!(prompt))]));
    }

    fn update(&mut self, update: Value, events: &mut Vec<Event>) {
        self.is_broken |= update["_meta"]["codex"]["threadStatus"]["type"] == "systemError";
        // Some agents' notices to the user come as messages too, and are no part of the answer.
        if update["sessionUpdate"] == "agent_message_chunk" && update["messageId"] != self.message {
            self.message = update["messageId"].clone();
            self.passage.say_anew("", events);
        }
        match serde_json::from_value(update) {
            Ok(SessionUpdate::AgentMessageChunk(acp::ContentChunk {
                content: acp::ContentBlock::Text(text),
                ..
            })) => self.passage.say(&text.text, events),
            // Gemini reports each retry as a thought.
            Ok(SessionUpdate::AgentThoughtChunk(acp::ContentChunk {
                content: acp::ContentBlock::Text(text),
                ..
            })) if text.text.starts_with("[Retry ") => events.push(Event::Other),
            Ok(
                SessionUpdate::AgentMessageChunk(_)
                | SessionUpdate::AgentThoughtChunk(_)
                | SessionUpdate::Plan(_),
            ) => events.push(Event::Thinking),
            Ok(SessionUpdate::ToolCall(call)) => {
                self.passage.clear();
                self.calls.update(call.into(), events);
            }
            Ok(SessionUpdate::ToolCallUpdate(update)) => self.calls.update(update, events),
            Ok(SessionUpdate::UsageUpdate(usage)) => {
                // One that only adds the cost, at the turn's end, is of no new request.
                if usage.cost.is_none() || self.context != Some(usage.used) {
                    self.count_request(usage.used, events);
                }
                if let Some(cost) = usage.cost.filter(|cost| cost.currency == "USD" && cost.amount > 0.0) {
                    self.conversation
                        .reach(Usage { cost_usd: Some(cost.amount.into()), ..Usage::default() }, events);
                }
            }
            Ok(_) => {}
            Err(_) => events.push(Event::Other),
        }
    }

    /// Tokens come only at the end, too late for a budget. But the request after a tool call sends the
    /// whole context again, so it has cost at least that.
    fn count_request(&mut self, context: u64, events: &mut Vec<Event>) {
        let is_next_request = std::mem::take(&mut self.calls.latest_has_ended);
        if let Some(before) = self.context.replace(context).filter(|_| is_next_request) {
            let least = Usage { input_tokens: Some(before.min(context)), ..Usage::default() };
            self.counted = self.counted.plus(least);
            self.conversation.add(least, events);
        }
    }

    /// Always for this once: the agent would keep an "always" in the user's settings.
    fn decide(
        &mut self,
        question: acp::RequestPermissionRequest,
        events: &mut Vec<Event>,
    ) -> Option<acp::SelectedPermissionOutcome> {
        self.passage.clear();
        let (name, kind) = self.calls.asks(question.tool_call, events);
        let needs = match kind {
            ToolKind::Edit | ToolKind::Move | ToolKind::Delete => Permissions::Edit,
            _ => Permissions::Full,
        };
        let offered = |kind| question.options.iter().find(|option| option.kind == kind);
        let yes = offered(PermissionOptionKind::AllowOnce).filter(|_| self.permissions >= needs);
        if yes.is_none() {
            events.push(Event::Denied(name));
        }
        yes.or(offered(PermissionOptionKind::RejectOnce))
            .map(|option| acp::SelectedPermissionOutcome::new(option.option_id.clone()))
    }

    fn ended(&mut self, result: Value, events: &mut Vec<Event>) {
        // Agents differ on whether `inputTokens` has the cached ones; the total always has.
        let usage = &result["usage"];
        let output_tokens = usage["outputTokens"].as_u64();
        let input_tokens = usage["totalTokens"]
            .as_u64()
            .zip(output_tokens)
            .map(|(total, output)| total.saturating_sub(output));
        self.conversation.add(
            Usage {
                input_tokens: input_tokens.or(usage["inputTokens"].as_u64()),
                output_tokens,
                cost_usd: None,
            }
            .minus(self.counted),
            events,
        );
        events.push(match serde_json::from_value(result["stopReason"].clone()) {
            Ok(StopReason::EndTurn) if self.is_broken => failure(self.passage.text(), None),
            Ok(StopReason::EndTurn) => self.passage.answer("its turn ended with no answer"),
            _ => Event::Failure {
                message: format!("its turn ended early ({})", result["stopReason"].prose()),
                retryable: false,
            },
        });
    }
}
