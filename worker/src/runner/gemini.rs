//! The `gemini` runner: Gemini CLI with `--output-format stream-json`.

use std::path::PathBuf;

use super::tail::{Tail, latest_first, open_by_id};
use serde_json::Value;
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{Permissions, Usage};

use super::json::{Loose, parse};
use super::shared::{Conversation, Passage, Recent, failure, tool_call, tool_result};
use super::stand_in::StandIn;
use super::{Adapter, Brief, Cli, Definition, Event, Started};

pub(super) const DEFINITION: Definition = Definition {
    cli: Some(Cli { program: "gemini", package: "@google/gemini-cli", title: "Gemini CLI", login }),
    takes_messages: false,
    reports_tokens: true,
    reports_cost: false,
    keeps_own_budget: false,
    is_silent: false,
    start,
};

const FOLDER: &str = "GEMINI_CLI_HOME";
const PROJECTS: &str = ".gemini/tmp";

/// Its `plan` mode is no use here: with nobody to ask, the model may leave it, and may then do anything.
const READ_ONLY: &str = r#"
[[rule]]
toolName = "*"
decision = "deny"
priority = 900

[[rule]]
toolName = ["read_file", "read_many_files", "list_directory", "glob", "grep_search", "google_web_search"]
decision = "allow"
priority = 901
"#;
const NO_PLAN_MODE: &str = r#"
[[rule]]
toolName = ["enter_plan_mode", "exit_plan_mode"]
decision = "deny"
priority = 900
"#;

#[derive(Default)]
struct Gemini {
    conversation: Conversation,
    passage: Passage,
    /// The name of each recent call.
    calls: Recent<String>,
    /// Its latest complaint. After one such as "Loop detected" it still reports success.
    complaint: Option<String>,
    chat: Chat,
}

/// Its record of the conversation. The stream gives tokens only at the end, too late for a budget.
#[derive(Default)]
struct Chat {
    /// It has a folder here for each project.
    projects: Option<PathBuf>,
    tail: Option<Tail>,
    /// When this run began, and then when the latest counted message did. A message is written
    /// again as it grows.
    counted_until: String,
    counted: Usage,
}

/// The total has its thinking too, which is billed as output.
fn usage(input: &Value, output: &Value, total: &Value) -> Usage {
    let rest = total.as_u64().zip(input.as_u64()).map(|(total, input)| total.saturating_sub(input));
    Usage { input_tokens: input.as_u64(), output_tokens: rest.max(output.as_u64()), cost_usd: None }
}

/// A refresh leaves the stored login good, so it need not be saved.
fn login(_: &super::Variables) -> Option<PathBuf> {
    None
}

fn start(brief: &Brief) -> Started {
    let (program, conversation) = (brief.program, Conversation::resumed_if_begun(brief));
    let mut call = brief.invocation();
    // It refuses to run unattended in a folder that nobody has marked as trusted.
    call.add(["--output-format", "stream-json", "--skip-trust"]);
    let (mode, policy) = match program.permissions {
        Permissions::ReadOnly => (Some("default"), Some(brief.file("gemini-read-only.toml", READ_ONLY)?)),
        Permissions::Default => (None, None),
        Permissions::Edit => (Some("auto_edit"), Some(brief.file("gemini-edit.toml", NO_PLAN_MODE)?)),
        Permissions::Full => (Some("yolo"), None),
    };
    call.option("--approval-mode", mode);
    call.option("--admin-policy", policy);
    call.option("--model", program.model.as_ref());
    call.option("--resume", conversation.id.as_ref());
    call.argv.extend(program.args.clone());
    call.stdin = brief.instructed_prompt().into();
    let stand_in = StandIn {
        variable: FOLDER,
        original: brief.folder_or(FOLDER, ""),
        opened: &[".gemini"],
        private: &[".gemini/history", "*.gemini/projects.json"],
        conversation: Some(PROJECTS),
        ..StandIn::default()
    };
    let folder = if brief.is_sandboxed { Some(stand_in.give(brief, &mut call)?) } else { stand_in.original };
    let projects = folder.map(|folder| folder.join(PROJECTS));
    let chat = Chat { projects, counted_until: Timestamp::now().to_string(), ..Chat::default() };
    Ok((call, Some(Box::new(Gemini { conversation, chat, ..Gemini::default() }))))
}

impl Adapter for Gemini {
    fn translate(&mut self, line: &str, events: &mut Vec<Event>) {
        let line = parse(line);
        let id = line["tool_id"].text();
        match line["type"].text() {
            "init" => self.conversation.identify(line["session_id"].text(), events),
            "message" if line["role"] == "assistant" => {
                self.complaint = None;
                self.passage.say(line["content"].text(), events);
            }
            // The prompt, echoed.
            "message" => {}
            "tool_use" => {
                self.passage.clear();
                *self.calls.entry(id) = line["tool_name"].prose();
                events.push(tool_call(id, line["tool_name"].text(), line["parameters"].clone()));
            }
            "tool_result" => {
                let is_denied =
                    matches!(line["error"]["type"].text(), "tool_not_registered" | "policy_violation");
                let name = is_denied.then(|| self.calls.entry(id).clone());
                events.extend(
                    name.map(Event::Denied).into_iter().chain([tool_result(id, line["output"].prose())]),
                );
            }
            "error" => {
                self.complaint = Some(line["message"].prose());
                events.push(Event::Other);
            }
            "result" => self.result(&line, events),
            _ => events.push(Event::Other),
        }
    }

    fn wants_polling(&self) -> bool {
        self.chat.projects.is_some()
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        let Chat { projects, tail, counted_until, counted } = &mut self.chat;
        if let (Some(projects), None, Some(id)) = (projects, &tail, &self.conversation.id) {
            let chats =
                latest_first(projects.clone()).flat_map(|project| latest_first(project.join("chats")));
            *tail = open_by_id(chats, id.get(..8).unwrap_or(id)).map(Tail::new);
        }
        let count = |message: Value| {
            let (tokens, at) = (&message["tokens"], message["timestamp"].prose());
            if tokens.is_object() && at > *counted_until {
                let more = usage(&tokens["input"], &tokens["output"], &tokens["total"]);
                *counted_until = at;
                *counted = counted.plus(more);
                self.conversation.add(more, events);
            }
        };
        if let Some(tail) = tail {
            tail.read(count);
        }
    }

    fn finish(&mut self, _: Option<i32>, events: &mut Vec<Event>) {
        self.poll(events);
    }
}

impl Gemini {
    fn result(&mut self, line: &Value, events: &mut Vec<Event>) {
        let stats = &line["stats"];
        let total = usage(&stats["input_tokens"], &stats["output_tokens"], &stats["total_tokens"]);
        self.conversation.add(total.minus(std::mem::take(&mut self.chat).counted), events);
        let was_cut_short =
            |complaint: &&str| complaint.contains("stopping") || complaint.contains("exceeded");
        events.push(match (line["status"].text(), self.complaint.as_deref()) {
            ("success", complaint) if complaint.filter(was_cut_short).is_none() => {
                self.passage.answer(complaint.unwrap_or("it ended with no answer"))
            }
            (_, complaint) => {
                failure(line["error"]["message"].as_str().or(complaint).unwrap_or("no cause was given"), None)
            }
        });
    }
}
