//! The `claude` runner: Claude Code, with `stream-json` both ways.

use std::path::PathBuf;

use serde_json::{Value, json};
use subvisor_protocol::{Permissions, Usage};

use super::json::{Loose, line, parse};
use super::shared::{Conversation, Recent, failure, tool_call, tool_result};
use super::stand_in::StandIn;
use super::{Adapter, Brief, Cli, Definition, Event, Invocation, Started, Variables, folder_or};

pub(super) const DEFINITION: Definition = Definition {
    cli: Some(Cli { program: "claude", package: "@anthropic-ai/claude-code", title: "Claude Code", login }),
    takes_messages: true,
    reports_tokens: true,
    reports_cost: true,
    keeps_own_budget: true,
    is_silent: false,
    start,
};

/// It would go on for three minutes. The first failure may be a token that it then refreshes.
const RETRIES_BEFORE_GIVING_UP: u64 = 2;

#[derive(Default)]
struct Claude {
    conversation: Conversation,
    allows_all: bool,
    has_fallback: bool,
    /// What is counted of each recent message's usage, which each of its lines repeats.
    counted: Recent<Usage>,
    /// The message whose text comes in pieces, so that the whole of it is a repeat.
    streaming: Option<String>,
    /// The name of each open call.
    calls: Recent<String>,
    was_told: bool,
    /// It has begun work that outlasts a turn, and takes another when that is done.
    has_background_work: bool,
    /// After either of those, a result may not be the last.
    held: Option<Event>,
}

const FOLDER: &str = "CLAUDE_CONFIG_DIR";
const LOGIN_FOLDER: &str = "CLAUDE_SECURESTORAGE_CONFIG_DIR";

fn login_folder(named: &Variables) -> Option<PathBuf> {
    named(LOGIN_FOLDER).or_else(|| folder_or(named, FOLDER, ".claude"))
}

/// A refresh makes a lock and a new file beside the old one, so it takes the whole folder.
fn login(named: &Variables) -> Option<PathBuf> {
    let keys = ["CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"];
    let has_key = keys.iter().any(|key| named(key).is_some());
    login_folder(named).filter(|folder| !has_key && folder.join(".credentials.json").exists())
}

fn fit_sandbox(brief: &Brief, call: &mut Invocation) -> Result<(), String> {
    let stand_in = StandIn {
        variable: FOLDER,
        original: brief.folder_or(FOLDER, ".claude"),
        opened: &["plugins", "plugins/store"],
        private: &[
            "backups",
            "cache",
            "debug",
            "file-history",
            "plans",
            "rm-guard",
            "session-env",
            "sessions",
            "shell-snapshots",
            "tasks",
            "telemetry",
            "todos",
            "*plugins/store/",
            "*.lock",
        ],
        conversation: Some("projects"),
        copied: brief.folder_or(FOLDER, "").map(|folder| folder.join(".claude.json")),
    };
    stand_in.give(brief, call)?;
    call.env.extend(login_folder(&|name| brief.folder(name)).map(|path| (LOGIN_FOLDER.into(), path.into())));
    // Some of its files go to /tmp whatever TMPDIR says.
    call.env.insert("CLAUDE_CODE_TMPDIR".into(), brief.home.scratch(brief.id.run).into());
    Ok(())
}

/// Left to itself it starts subagents and long commands in the background, and ends its turn with
/// "I will wait". Nothing tells a build that it waits for from a server that it has left running.
pub(super) fn keep_in_foreground(brief: &Brief, call: &mut Invocation) {
    const SWITCH: &str = "CLAUDE_CODE_DISABLE_BACKGROUND_TASKS";
    if brief.variable(SWITCH).is_none() {
        call.env.insert(SWITCH.into(), "1".into());
    }
}

fn start(brief: &Brief) -> Started {
    let (program, conversation) = (brief.program, Conversation::resumed(brief));
    let mut call = brief.invocation();
    if brief.is_sandboxed {
        fit_sandbox(brief, &mut call)?;
    }
    keep_in_foreground(brief, &mut call);
    call.env.insert("CLAUDE_CODE_EMIT_SESSION_STATE_EVENTS".into(), "1".into());
    call.add([
        "-p",
        "--verbose",
        "--output-format",
        "stream-json",
        "--input-format",
        "stream-json",
        "--include-partial-messages",
    ]);
    call.add(match program.permissions {
        // A list of tools, as the user's own rules may allow others in any mode.
        Permissions::ReadOnly => &[
            "--permission-mode",
            "dontAsk",
            "--tools",
            "Read,Grep,Glob,WebFetch,WebSearch",
            "--strict-mcp-config",
        ][..],
        Permissions::Default => &[],
        Permissions::Edit => &["--permission-mode", "acceptEdits"],
        // Each question is answered with yes. Its mode that asks nothing is refused to root.
        Permissions::Full => &["--permission-mode", "acceptEdits", "--permission-prompt-tool", "stdio"],
    });
    call.option("--model", program.model.as_ref());
    call.option("--append-system-prompt", program.instructions.as_ref());
    // Its cost is known only at the end, so it has to keep to the cap itself.
    call.option("--max-budget-usd", brief.budget.map(|left| f64::from(left).to_string()));
    call.option("--resume", conversation.id.as_ref());
    call.argv.extend(program.args.clone());
    call.stdin = user_message(&brief.model_prompt());
    call.keep_stdin_open = true;
    let allows_all = program.permissions == Permissions::Full;
    Ok((
        call,
        Some(Box::new(Claude {
            conversation,
            allows_all,
            has_fallback: brief.has_fallback,
            ..Claude::default()
        })),
    ))
}

fn user_message(text: &str) -> Vec<u8> {
    line(&json!({"type": "user", "message": {"role": "user", "content": text}}))
}

impl Adapter for Claude {
    fn translate(&mut self, line: &str, events: &mut Vec<Event>) {
        let line = parse(line);
        // Its own subagents' calls and tokens count, but their words are not its answer.
        let is_own = line["parent_tool_use_id"].is_null();
        match (line["type"].text(), line["subtype"].text()) {
            ("system", "init") => self.conversation.identify(line["session_id"].text(), events),
            ("system", "api_retry") => self.retrying(&line, events),
            ("system", "background_tasks_changed") => {
                self.has_background_work |= line["tasks"].items().iter().any(|task| task["ambient"] != true)
            }
            // With its stdin closed, it waits for what is left as `claude -p` does, and exits.
            ("system", "session_state_changed") if line["state"] == "idle" && self.held.is_some() => {
                if self.has_background_work {
                    events.push(Event::CloseStdin);
                }
            }
            ("system", "task_progress") => events.push(Event::Thinking),
            ("system" | "tool_progress" | "control_response" | "rate_limit_event", _) => {}
            ("stream_event", _) if is_own => self.piece(&line["event"], events),
            ("stream_event", _) => events.push(Event::Thinking),
            ("assistant", _) if line["message"]["model"] == "<synthetic>" => {}
            ("assistant", _) => self.said(&line["message"], is_own, events),
            ("user", _) => self.results(&line, events),
            ("control_request", _) => events.push(self.answer_question(&line)),
            ("result", _) => self.result(&line, events),
            _ => events.push(Event::Other),
        }
    }

    fn message(&mut self, text: &str) -> Option<Vec<u8>> {
        self.was_told = true;
        Some(user_message(text))
    }

    fn may_hide_a_call(&self) -> bool {
        self.has_background_work
    }

    fn finish(&mut self, exit_code: Option<i32>, events: &mut Vec<Event>) {
        // Killed while it waited, it has not given its last word.
        events.extend(self.held.take().filter(|_| exit_code.is_some() || !self.has_background_work));
    }
}

impl Claude {
    fn retrying(&mut self, line: &Value, events: &mut Vec<Event>) {
        let status = line["error_status"].as_u64();
        let failure =
            failure(format!("{} (HTTP status {})", line["error"].text(), line["error_status"]), status);
        let is_hopeless = matches!(status, Some(401 | 403));
        let can_fall_back = self.has_fallback && matches!(failure, Event::Failure { retryable: true, .. });
        events.push(Event::Other);
        if line["attempt"].as_u64() >= Some(RETRIES_BEFORE_GIVING_UP) && (is_hopeless || can_fall_back) {
            events.extend([failure, Event::Interrupt]);
        }
    }

    fn piece(&mut self, event: &Value, events: &mut Vec<Event>) {
        match event["type"].text() {
            "message_start" => {
                self.streaming = Some(event["message"]["id"].prose());
                events.push(Event::Break);
                self.count(event["message"]["id"].text(), &event["message"]["usage"], events);
            }
            "message_delta" => {
                self.count(&self.streaming.clone().unwrap_or_default(), &event["usage"], events)
            }
            "content_block_delta" if event["delta"]["type"] == "text_delta" => {
                events.push(Event::Text(event["delta"]["text"].prose()))
            }
            _ => events.push(Event::Thinking),
        }
    }

    fn count(&mut self, message: &str, usage: &Value, events: &mut Vec<Event>) {
        let counted = self.counted.entry(message);
        let input_tokens =
            usage.sum(&["input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"]);
        let more = Usage { input_tokens, output_tokens: usage["output_tokens"].as_u64(), cost_usd: None }
            .minus(*counted);
        if more.tokens() > 0 {
            *counted = counted.plus(more);
            self.conversation.add(more, events);
        }
    }

    fn said(&mut self, message: &Value, is_own: bool, events: &mut Vec<Event>) {
        self.count(message["id"].text(), &message["usage"], events);
        for block in message["content"].items() {
            match block["type"].text() {
                "text" if is_own && self.streaming.as_deref() != Some(message["id"].text()) => {
                    events.push(Event::Text(block["text"].prose()))
                }
                "tool_use" | "server_tool_use" => {
                    self.has_fallback = false;
                    *self.calls.entry(block["id"].text()) = block["name"].prose();
                    events.push(tool_call(block["id"].text(), block["name"].text(), block["input"].clone()));
                }
                _ => events.push(Event::Thinking),
            }
        }
    }

    fn results(&mut self, line: &Value, events: &mut Vec<Event>) {
        for block in line["message"]["content"].items().iter().filter(|block| block["type"] == "tool_result")
        {
            let (id, output) = (block["tool_use_id"].text(), block["content"].prose());
            let was_rejected =
                |meta: &Value| meta["id"] == id && meta["permission_decision"]["decision"] == "reject";
            let is_denied = line["tool_result_meta"].items().iter().any(was_rejected)
                || block["is_error"] == true && output.contains("No such tool available");
            let name = is_denied.then(|| self.calls.entry(id).clone());
            events.extend(name.map(Event::Denied).into_iter().chain([tool_result(id, output)]));
        }
    }

    fn answer_question(&self, line: &Value) -> Event {
        let (id, request) = (&line["request_id"], &line["request"]);
        let decision = match self.allows_all && request["tool_name"] != "AskUserQuestion" {
            true => json!({"behavior": "allow", "updatedInput": request["input"]}),
            false => json!({"behavior": "deny", "message": "Nobody is there to ask. Go on without it."}),
        };
        let response = match request["subtype"].text() {
            "can_use_tool" => json!({"subtype": "success", "request_id": id, "response": decision}),
            _ => json!({"subtype": "error", "request_id": id, "error": "not supported"}),
        };
        Event::Write(super::json::line(&json!({"type": "control_response", "response": response})))
    }

    fn result(&mut self, line: &Value, events: &mut Vec<Event>) {
        self.conversation.identify(line["session_id"].text(), events);
        events.extend(
            line["permission_denials"]
                .items()
                .iter()
                .map(|denial| Event::Denied(denial["tool_name"].prose())),
        );
        // Unlike `usage`, these cover its subagents too, and all earlier runs.
        let models = line["modelUsage"].as_object().into_iter().flat_map(|models| models.values());
        let total = models.fold(
            Usage { cost_usd: line["total_cost_usd"].as_f64().map(Into::into), ..Usage::default() },
            |sum, model| {
                let input_tokens =
                    model.sum(&["inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens"]);
                sum.plus(Usage {
                    input_tokens,
                    output_tokens: model["outputTokens"].as_u64(),
                    cost_usd: None,
                })
            },
        );
        self.conversation.reach(total, events);

        // `subtype` says "success" after an API error too.
        let end = match (line["is_error"] == true || line["subtype"] != "success", line["result"].text()) {
            (false, answer) if answer.trim().is_empty() => {
                Event::Failure { message: "it ended with no answer".into(), retryable: false }
            }
            (false, answer) => Event::Answer(answer.into()),
            (true, "") => failure(
                format!("{} {}", line["subtype"].text(), line["errors"].prose()),
                line["api_error_status"].as_u64(),
            ),
            (true, message) => failure(message, line["api_error_status"].as_u64()),
        };
        match (self.was_told, line["queued_turn_count"].as_u64()) {
            _ if self.has_background_work => self.held = Some(end),
            (false, _) => events.push(end),
            (true, Some(1..)) => self.held = Some(end),
            (true, _) => {
                self.held = Some(end);
                events.push(Event::CloseStdin);
            }
        }
    }
}
