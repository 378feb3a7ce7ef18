//! The `opencode` runner: `opencode run --format json`.

use std::path::PathBuf;

use serde_json::{Value, json};
use subvisor_protocol::{Permissions, Usage};

use super::json::{Loose, parse};
use super::opencode_subagents::Subagents;
use super::shared::{Conversation, Passage, failure, tool_call, tool_result};
use super::stand_in::StandIn;
use super::{Adapter, Brief, Cli, Definition, Event, Invocation, Started, Variables, folder_or};

pub(super) const DEFINITION: Definition = Definition {
    cli: Some(Cli { program: "opencode", package: "opencode-ai", title: "opencode", login }),
    takes_messages: false,
    reports_tokens: true,
    reports_cost: true,
    keeps_own_budget: false,
    is_silent: false,
    start,
};

const SETTINGS: &str = "OPENCODE_CONFIG_CONTENT";
const DATABASE: &str = "OPENCODE_DB";
const AGENT: &str = "subvisor";
const REFUSALS: [&str; 3] = ["rejected permission", "prevents you from using", "unavailable tool"];

#[derive(Default)]
struct Opencode {
    conversation: Conversation,
    passage: Passage,
    /// How it stands if the stream ends here. It has no event of its own for the end.
    end: Option<End>,
    subagents: Option<Subagents>,
}

enum End {
    Step(String),
    Error(Event),
}

const DATA: (&str, &str) = ("XDG_DATA_HOME", ".local/share");

fn login(named: &Variables) -> Option<PathBuf> {
    Some(folder_or(named, DATA.0, DATA.1)?.join("opencode/auth.json"))
}

fn fit_sandbox(brief: &Brief, call: &mut Invocation) -> Result<(), String> {
    let data =
        ["opencode/log", "opencode/repos", "opencode/snapshot", "opencode/storage", "opencode/tool-output"];
    for ((variable, usual), opened, private) in [
        (DATA, &["opencode"][..], &data[..]),
        (("XDG_STATE_HOME", ".local/state"), &["opencode"], &["opencode/locks"]),
        (("XDG_CACHE_HOME", ".cache"), &["opencode", "opencode/bin", "opencode/packages"], &[]),
        (("XDG_CONFIG_HOME", ".config"), &["opencode"], &[]),
    ] {
        let original = brief.folder_or(variable, usual);
        StandIn { variable, original, opened, private, ..StandIn::default() }.give(brief, call)?;
    }
    let database = brief.home.conversation(brief.id.run.task).join("opencode.db");
    call.env.insert(DATABASE.into(), database.into());
    Ok(())
}

fn start(brief: &Brief) -> Started {
    let (program, conversation) = (brief.program, Conversation::resumed(brief));
    let mut call = brief.invocation();
    if brief.is_sandboxed {
        fit_sandbox(brief, &mut call)?;
    }
    call.add(["run", "--format", "json"]);
    // An agent's rules come after all of the user's, and the last rule that matches wins.
    let rules = match program.permissions {
        Permissions::ReadOnly => {
            Some(json!({"*": "deny", "read": "allow", "grep": "allow", "glob": "allow", "list": "allow"}))
        }
        Permissions::Edit => Some(json!({"edit": "allow"})),
        Permissions::Default | Permissions::Full => None,
    };
    call.add((program.permissions == Permissions::Full).then_some("--auto"));
    let mut settings = brief.variable(SETTINGS).map_or(json!({}), |given| parse(&given.lossy()));
    let is_table = |value: &Value| value.is_object() || value.is_null();
    if settings.is_object() && is_table(&settings["experimental"]) && is_table(&settings["agent"]) {
        // It would otherwise end at the first denial, with no answer.
        settings["experimental"]["continue_loop_on_deny"] = true.into();
        if let Some(rules) = rules {
            settings["agent"][AGENT] = json!({"mode": "primary", "permission": rules});
            call.add(["--agent", AGENT]);
        }
        call.env.insert(SETTINGS.into(), settings.to_string().into());
    } else if rules.is_some() {
        return Err(format!("{SETTINGS} must be plain JSON, so that the permissions can be added to it"));
    }
    call.option("--model", program.model.as_ref());
    call.option("--session", conversation.id.as_ref());
    // With none, it spends a request, which it does not report, on making one up.
    call.option("--title", conversation.id.is_none().then(|| format!("subvisor {}", brief.id.run.task)));
    call.argv.extend(program.args.clone());
    call.stdin = brief.instructed_prompt().into();
    let name = brief.variable(DATABASE).map_or("opencode.db".as_ref(), |name| name.as_os_str());
    // A sandboxed task writes its database, which is too much for a worker outside to parse.
    let data = brief.folder_or(DATA.0, DATA.1).filter(|_| !brief.is_sandboxed);
    let subagents = data.map(|data| Subagents::new(data.join("opencode").join(name)));
    Ok((call, Some(Box::new(Opencode { conversation, subagents, ..Opencode::default() }))))
}

impl Adapter for Opencode {
    fn translate(&mut self, line: &str, events: &mut Vec<Event>) {
        let line = parse(line);
        let part = &line["part"];
        self.conversation.identify(line["sessionID"].text(), events);
        match line["type"].text() {
            "step_start" => {
                self.passage.clear();
                self.end = None;
                events.extend([Event::Break, Event::Thinking]);
            }
            "reasoning" => events.push(Event::Thinking),
            "text" => self.passage.say(part["text"].text(), events),
            "tool_use" => {
                if part["tool"] == "task" {
                    self.poll(events);
                }
                tool(part, events)
            }
            "step_finish" => {
                self.conversation.add(usage(part), events);
                self.end.get_or_insert(End::Step(part["reason"].prose()));
            }
            "error" => {
                let (error, data) = (&line["error"], &line["error"]["data"]);
                let message = data["message"].as_str().unwrap_or(error["name"].text());
                self.end = Some(End::Error(failure(
                    message,
                    data["statusCode"].as_u64().or((data["isRetryable"] == true).then_some(503)),
                )));
            }
            _ => events.push(Event::Other),
        }
    }

    fn wants_polling(&self) -> bool {
        self.subagents.is_some() && self.may_hide_a_call()
    }

    fn poll(&mut self, events: &mut Vec<Event>) {
        if self.may_hide_a_call()
            && let Some((subagents, session)) = self.subagents.as_mut().zip(self.conversation.id.as_ref())
        {
            let _ = subagents.read(session, |part| match part["type"].text() {
                "tool" => tool(&part, events),
                _ => events.push(Event::Usage(usage(&part))),
            });
        }
    }

    fn may_hide_a_call(&self) -> bool {
        self.end.is_none() && self.conversation.id.is_some()
    }

    fn finish(&mut self, exit_code: Option<i32>, events: &mut Vec<Event>) {
        self.poll(events);
        match self.end.take() {
            Some(End::Error(failure)) => events.push(failure),
            Some(End::Step(reason)) if reason == "stop" => {
                events.push(self.passage.answer("it stopped with no answer"))
            }
            Some(End::Step(reason)) if exit_code == Some(0) => {
                events.push(Event::Failure {
                    message: format!("it ended before its answer ({reason})"),
                    retryable: false,
                });
            }
            Some(End::Step(_)) | None => {}
        }
    }
}

fn usage(step: &Value) -> Usage {
    let tokens = &step["tokens"];
    let cached = tokens["cache"].sum(&["read", "write"]).unwrap_or(0);
    Usage {
        input_tokens: tokens["input"].as_u64().map(|fresh| fresh.saturating_add(cached)),
        output_tokens: tokens.sum(&["output", "reasoning"]),
        // It says 0 for a model whose price it does not know.
        cost_usd: step["cost"].as_f64().filter(|&cost| cost > 0.0).map(Into::into),
    }
}

/// A call is reported only once it is over.
fn tool(part: &Value, events: &mut Vec<Event>) {
    // `callID` is the provider's, and some providers use one again.
    let (id, state) = (part["id"].text(), &part["state"]);
    // A call of a tool that it was not given becomes one of `invalid`.
    let (name, error) = match part["tool"].text() {
        "invalid" => (state["input"]["tool"].text(), state["input"]["error"].text()),
        name => (name, state["error"].text()),
    };
    events.push(tool_call(id, name, state["input"].clone()));
    if REFUSALS.iter().any(|refusal| error.contains(refusal)) {
        events.push(Event::Denied(name.into()));
    }
    events.push(tool_result(id, state["output"].prose() + error));
}
