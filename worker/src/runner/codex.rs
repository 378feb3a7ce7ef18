//! The `codex` runner: `codex exec --json`, with its rollout file for what that stream hides.

use serde_json::{Value, json};
use subvisor_protocol::{Permissions, Usage};

use super::codex_rollout::Rollout;
use super::json::{Loose, parse};
use super::shared::{Conversation, Passage, failure, tool_call, tool_result};
use super::{Adapter, Brief, Cli, Definition, Event, Started};

pub const DEFINITION: Definition = Definition {
    cli: Some(Cli { program: "codex", package: "@openai/codex", title: "Codex", state }),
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

fn state(named: &super::Variables) -> Vec<std::path::PathBuf> {
    named("CODEX_HOME").or(named("HOME").map(|home| home.join(".codex"))).into_iter().collect()
}

fn start(brief: &Brief) -> Started {
    let (program, conversation) = (brief.program, Conversation::resumed(brief));
    let mut call = brief.invocation();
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
    let rollout = Rollout::new(brief, conversation.id.as_deref());
    Ok((call, Some(Box::new(Codex { conversation, passage: Passage::default(), rollout, end: None }))))
}

/// Input tokens include the cached ones. The figures are the thread's, earlier runs included.
pub fn usage(figures: &Value) -> Usage {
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
        events.extend((item["status"] == "declined").then(|| Event::Denied(name.into())));
        self.rollout.take_if(|rollout| !rollout.is_open());
        if self.rollout.is_none() {
            events.push(tool_call(item["id"].text(), name, input));
            events.extend(is_complete.then(|| tool_result(item["id"].text(), output.prose())));
        }
    }
}
