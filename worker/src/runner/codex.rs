//! The `codex` runner: `codex exec --json`, with its rollout file for what that stream hides.

use std::io::Read;
use std::path::PathBuf;

use serde_json::{Value, json};
use subvisor_protocol::{Permissions, Usage};

use super::codex_rollout::Rollout;
use super::json::{Loose, parse};
use super::shared::{Conversation, Passage, failure, tool_call, tool_result};
use super::stand_in::{StandIn, open_plain_file};
use super::{Adapter, Brief, Cli, Definition, Event, Invocation, Started, Variables, folder_or};

pub(super) const DEFINITION: Definition = Definition {
    cli: Some(Cli { program: "codex", package: "@openai/codex", title: "Codex", login }),
    takes_messages: false,
    reports_tokens: true,
    reports_cost: false,
    keeps_own_budget: false,
    is_silent: false,
    start,
};

struct Codex {
    conversation: Conversation,
    passage: Passage,
    /// `None` once a call was counted from the stream, as the two give a call different ids.
    rollout: Option<Rollout>,
    /// Held until the rollout, which may lag, has shown the turn's last call.
    end: Option<Event>,
}

const FOLDER: &str = "CODEX_HOME";

/// A refresh makes a new file beside the old one, so it takes the whole folder. A key needs none.
fn login(named: &Variables) -> Option<PathBuf> {
    let folder = folder_or(named, FOLDER, ".codex")?;
    let file = open_plain_file(&folder.join("auth.json").canonicalize().ok()?).ok()?;
    let stored = std::io::read_to_string(file.take(1 << 20)).ok()?;
    (parse(&stored)["tokens"].is_object() && named("CODEX_API_KEY").is_none()).then_some(folder)
}

fn fit_sandbox(brief: &Brief, call: &mut Invocation) -> Result<(), String> {
    // Its own sandbox needs mounts, which Landlock forbids. Going without would give commands the
    // network, and under `read-only` the folder too.
    if brief.program.permissions != Permissions::Full {
        return Err("Codex's own sandbox cannot start inside subvisor's, and nothing else holds its permissions; use --permissions full, or leave out --sandbox".into());
    }
    let stand_in = StandIn {
        variable: FOLDER,
        original: brief.folder_or(FOLDER, ".codex"),
        opened: &["skills", "tmp"],
        private: &[
            ".tmp",
            "installation_id",
            "log",
            "models_cache.json",
            "session_index.jsonl",
            "shell_snapshots",
            "skills/.system",
            "thread-writer-locks",
            "*.sqlite",
            "*tmp/",
        ],
        conversation: Some("sessions"),
        ..StandIn::default()
    };
    let folder = stand_in.give(brief, call)?;
    // It will not keep its helpers, such as apply_patch, in a folder under TMPDIR.
    call.env.insert("TMPDIR".into(), folder.join("tmp").into());
    call.env.insert("CODEX_SQLITE_HOME".into(), folder.into());
    Ok(())
}

fn start(brief: &Brief) -> Started {
    let (program, conversation) = (brief.program, Conversation::resumed(brief));
    let mut call = brief.invocation();
    if brief.is_sandboxed {
        fit_sandbox(brief, &mut call)?;
    }
    call.add(["exec", "--json", "--skip-git-repo-check"]);
    call.add(match program.permissions {
        // A command that the user's rules allow would run outside the sandbox.
        Permissions::ReadOnly => &["--sandbox", "read-only", "--ignore-rules"][..],
        Permissions::Default => &[],
        Permissions::Edit => &["--sandbox", "workspace-write"],
        Permissions::Full => &["--sandbox", "danger-full-access"],
    });
    call.option("--model", program.model.as_ref());
    call.argv.extend(program.args.clone());
    call.option("resume", conversation.id.as_ref());
    call.add(["-"]);
    call.stdin = brief.instructed_prompt().into();
    let sessions = match brief.is_sandboxed {
        true => Some(brief.home.conversation(brief.id.run.task)),
        false => brief.folder_or(FOLDER, ".codex").map(|folder| folder.join("sessions")),
    };
    let rollout = sessions.and_then(|sessions| Rollout::new(sessions, conversation.id.as_deref()));
    Ok((call, Some(Box::new(Codex { conversation, passage: Passage::default(), rollout, end: None }))))
}

/// Input tokens include the cached ones. The figures are the thread's, earlier runs included.
pub(super) fn usage(figures: &Value) -> Usage {
    Usage {
        input_tokens: figures["input_tokens"].as_u64(),
        output_tokens: figures["output_tokens"].as_u64(),
        cost_usd: None,
    }
}

impl Adapter for Codex {
    fn translate(&mut self, line: &str, events: &mut Vec<Event>) {
        self.poll(events);
        let line = parse(line);
        match line["type"].text() {
            "thread.started" => self.conversation.identify(line["thread_id"].text(), events),
            "turn.started" => {}
            kind @ ("item.started" | "item.updated" | "item.completed") => {
                self.item(&line["item"], kind == "item.completed", events)
            }
            "turn.completed" => {
                self.conversation.reach(usage(&line["usage"]), events);
                self.end = Some(self.passage.answer("its turn ended with no answer"));
            }
            "turn.failed" => self.end = Some(failure(line["error"]["message"].text(), None)),
            // An `error` is only a note of a retry.
            _ => events.push(Event::Other),
        }
        self.release_end(events);
    }

    fn wants_polling(&self) -> bool {
        self.rollout.is_some()
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        if let Some(rollout) = &mut self.rollout {
            rollout.read(&mut self.conversation, events);
        }
        self.release_end(events);
    }

    fn finish(&mut self, _: Option<i32>, events: &mut Vec<Event>) {
        self.poll(events);
        events.extend(self.end.take());
    }
}

impl Codex {
    fn release_end(&mut self, events: &mut Vec<Event>) {
        events.extend(self.end.take_if(|_| self.rollout.as_ref().is_none_or(Rollout::has_no_more)));
    }

    fn item(&mut self, item: &Value, is_complete: bool, events: &mut Vec<Event>) {
        let (name, input, output) = match item["type"].text() {
            "agent_message" if is_complete => return self.passage.say_anew(item["text"].text(), events),
            "agent_message" | "reasoning" | "todo_list" => return events.push(Event::Thinking),
            "command_execution" => ("shell", json!({"command": item["command"]}), &item["aggregated_output"]),
            "mcp_tool_call" => (item["tool"].text(), item["arguments"].clone(), &item["result"]),
            // It names the files and not the edit, so two of them cannot be compared.
            "file_change" => ("apply_patch", Value::Null, &item["status"]),
            "web_search" => ("web_search", item["query"].clone(), &Value::Null),
            "collab_tool_call" => (item["tool"].text(), item["prompt"].clone(), &item["status"]),
            _ => return events.push(Event::Other),
        };
        if item["status"] == "declined" {
            events.push(Event::Denied(name.into()));
        }
        self.rollout.take_if(|rollout| !rollout.is_open());
        if self.rollout.is_none() {
            events.push(tool_call(item["id"].text(), name, input));
            if is_complete {
                events.push(tool_result(item["id"].text(), output.prose()));
            }
        }
    }
}
