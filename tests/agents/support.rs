//! Ways of starting and watching agents that several topics share.

use serde_json::{Value, json};

use crate::harness::Rig;

/// A step that waits for the test to write the file `go`.
pub const GATE: &str = "shell until [ -e go ]; do sleep 0.02; done";
pub const HANG: [&str; 3] = ["--agent", "scripted", "hang"];
/// An `events` agent that leaves a checkpoint and answers with the line that started it.
const MIRROR: &str = r#"read -r start; echo '{"type":"checkpoint","resume":"mirrored"}'
    printf '{"type":"result","text":"%s"}\n' "$(printf %s "$start" | sed 's/["\\]/\\&/g')""#;

/// A role that plays scripts, with these further fields.
pub fn scripted_role(fields: Value) -> Value {
    role(json!(["subvisor", "scripted"]), fields)
}

/// A role whose answer [`told`] reads.
pub fn mirror_role(fields: Value) -> Value {
    role(json!(["sh", "-c", MIRROR]), fields)
}

fn role(command: Value, mut fields: Value) -> Value {
    (fields["runner"], fields["command"]) = (json!("events"), command);
    fields
}

/// What a [mirror](mirror_role) was told at its start.
#[track_caller]
pub fn told(task: &Value) -> Value {
    serde_json::from_str(text(task)).unwrap_or_else(|error| panic!("{error}: {task:#}"))
}

impl Rig {
    pub fn with(config: Value) -> Self {
        Self::with_config(&config.to_string())
    }

    pub fn with_limits(limits: Value) -> Self {
        Self::with(json!({"background_task": limits}))
    }

    /// The record of a script that was played to its end.
    #[track_caller]
    pub fn play(&self, options: &[&str], script: &str) -> Value {
        let args = [&["run", "--json", "--agent", "scripted"], options, &["-"]].concat();
        self.call_with_stdin(&args, script).json()
    }

    #[track_caller]
    pub fn start_script(&self, options: &[&str], script: &str) -> String {
        self.start(&[options, &["--agent", "scripted", script]].concat())
    }

    /// The record of a shell script that was run as an agent.
    #[track_caller]
    pub fn run_as(&self, runner: &str, options: &[&str], script: &str) -> Value {
        self.json(&[&["run", "--runner", runner], options, &["--", "sh", "-c", script]].concat())
    }

    /// Where the kernel has no sandbox, its refusal is all that there is to test.
    #[track_caller]
    pub fn refuses_sandbox(&self) -> bool {
        let is_missing = subvisor_worker::os::landlock::check_kernel().is_err();
        is_missing
            .then(|| self.call_json(&["run", "--sandbox", "--", "true"]).refused("unsupported"))
            .is_some()
    }

    /// Waits until an agent has said this.
    #[track_caller]
    pub fn has_said(&self, id: &str, words: &str) {
        crate::harness::eventually("it has spoken", || self.call(&["output", id]).stdout.contains(words));
    }

    /// A task's events of one type.
    pub fn events(&self, id: &str, kind: &str) -> Vec<Value> {
        let events = self.call_json(&["events", id]).ok().json_lines();
        events.into_iter().filter(|event| event["type"] == kind).collect()
    }

    /// The results that `join` gives this session.
    #[track_caller]
    pub fn join(&self, session: &str) -> Vec<Value> {
        let joined = self.call_json(&["join", "--session", session, "--timeout", "60s"]).ok().json();
        joined["results"].as_array().unwrap().clone()
    }

    /// Asserts which of these tasks run and which wait. It needs one free slot.
    #[track_caller]
    pub fn assert_queue(&self, running: &[&String], pending: &[&String]) {
        running.iter().for_each(|id| assert_fields!(self.running(id), {"status": "running"}));
        // A task that was wrongly let through would have started before this command has ended.
        self.call(&["run", "--", "true"]).ok();
        pending.iter().for_each(|id| assert_fields!(self.show(id), {"status": "pending", "pid": null}));
    }
}

pub fn id(task: &Value) -> &str {
    task["id"].as_str().unwrap_or_else(|| panic!("{task} is no task"))
}

/// The ids of these tasks, sorted.
pub fn ids(tasks: &[Value]) -> Vec<&str> {
    let mut ids: Vec<_> = tasks.iter().map(id).collect();
    ids.sort();
    ids
}

pub fn text(task: &Value) -> &str {
    task["result"]["text"].as_str().unwrap_or_else(|| panic!("{task:#} has no result"))
}

/// Asserts the reason for which a task was cancelled, and words of its message.
#[track_caller]
pub fn assert_cancelled(task: &Value, reason: &str, words: &str) {
    assert_fields!(task, {"status": "cancelled", "reason": reason});
    assert_says(task, words);
}

/// For a task or an event.
#[track_caller]
pub fn assert_says(subject: &Value, words: &str) {
    assert!(subject["message"].as_str().is_some_and(|message| message.contains(words)), "{subject:#}");
}
