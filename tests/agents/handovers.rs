//! What must carry over to a retry, a fallback, a continuation or a nested task, and what must not.

use serde_json::{Value, json};

use crate::harness::Rig;
use crate::support::{GATE, mirror_role, scripted_role, told};

const QUICK: [&str; 2] = ["--set", "retryDelayMs=1ms"];

fn id(task: &Value) -> &str {
    task["id"].as_str().unwrap()
}

#[test]
fn a_continued_fallback_keeps_the_first_roles_permissions_and_instructions() {
    let first = scripted_role(
        json!({"permissions": "read-only", "instructions": "rate-limit", "fallback": ["wide"]}),
    );
    let rig =
        Rig::with(json!({"agents": {"first": first, "wide": mirror_role(json!({"permissions": "full"}))}}));
    let mut task = rig.json(&["run", "--agent", "first", "Review."]);
    for run in 1..=3 {
        assert_fields!(told(&task), {"run": run, "permissions": "read-only", "instructions": "rate-limit"});
        task = rig.json(&["continue", id(&task), "Again."]);
    }
}

#[test]
fn a_retry_never_goes_back_to_an_earlier_runs_checkpoint_after_a_tool() {
    let rig = Rig::new();
    let first = rig.play(&QUICK, "checkpoint one");
    let second = rig.json(&["continue", id(&first), "shell echo did >> marks\nrate-limit"]);
    assert_fields!(second, {"reason": "rate_limited", "attempt": 1});
    assert_eq!(rig.read_when_written("marks"), "did");
}

#[test]
fn the_text_of_an_earlier_attempt_outlasts_a_crash_of_the_next() {
    let task = Rig::new().play(&QUICK, "attempt 1 say Half done. & rate-limit; crash");
    assert_fields!(task, {"reason": "crashed", "attempt": 2, "result.text": "Half done.\n"});
}

#[test]
fn a_fallback_that_is_not_installed_is_passed_over() {
    let with = |fallback: Value| scripted_role(json!({"fallback": fallback}));
    let missing = json!({"runner": "events", "command": ["no-such-agent"]});
    let roles = json!({"missing": missing, "next": with(json!(["missing", "scripted"])), "none": with(json!(["missing"]))});
    let rig = Rig::with(json!({"agents": roles, "background_task": {"retryDelayMs": "1ms"}}));
    for (role, ends_as) in [("next", "scripted"), ("none", "none")] {
        let task = rig.json(&["run", "--agent", role, "attempt 1 rate-limit"]);
        assert_fields!(task, {"status": "completed", "attempt": 3, "role": ends_as});
    }
}

#[test]
fn a_batchs_cap_does_not_cancel_a_task_that_has_answered() {
    let rig = Rig::new();
    let answers = r#"print {"type":"result","text":"Paid for."}; usage 1 1 2; hang"#;
    let lines = [answers, "hang"]
        .map(|prompt| json!({"agent": "scripted", "prompt": prompt, "set": {"graceMs": "300ms"}}));
    let ran = rig
        .call_with_stdin(&["--json", "batch", "--max-cost", "1", "-"], format!("{}\n{}", lines[0], lines[1]));
    let mut tasks = ran.json_lines();
    tasks.sort_by_key(|task| task["line"].as_u64());
    assert_fields!(tasks[0], {"status": "completed", "result.text": "Paid for."});
    assert_fields!(tasks[1], {"reason": "budget"});
}

#[test]
fn a_batch_lines_own_variables_leave_the_disk_when_its_task_ends() {
    let rig = Rig::new();
    let lines = [
        json!({"command": ["true"], "env": {"OWN": "private-value"}}),
        json!({"agent": "scripted", "prompt": GATE}),
    ];
    rig.write("batch", format!("{}\n{}", lines[0], lines[1]));
    let batch = rig.spawn(&["batch", "batch"]);
    crate::harness::eventually("the first has ended", || {
        rig.list().iter().any(|task| task["status"] == "completed")
    });
    let spool = std::fs::read_dir(rig.home.join("spool")).unwrap().next().unwrap().unwrap().path();
    assert!(!std::fs::read_to_string(spool).unwrap().contains("private-value"));
    rig.write("go", "");
    crate::harness::Ran::of(batch).ok();
}

#[test]
fn a_message_to_an_agent_that_has_closed_its_stdin_is_refused() {
    let rig = Rig::new();
    let script = "read -r start; exec 0<&-; echo > closed; sleep 300";
    let id = rig.start(&["--set", "graceMs=0", "--runner", "events", "--", "sh", "-c", script]);
    rig.read_when_written("closed");
    for _ in 0..2 {
        rig.call_json(&["send", &id, "Hello."]).refused("invalid_input");
    }
}

#[test]
fn continuing_an_old_task_does_not_take_its_key_from_one_that_runs() {
    let rig = Rig::new();
    let old = rig.play(&["--key", "k"], "checkpoint one; error No.");
    let running = rig.start_script(&["--key", "k"], "hang");
    rig.json(&["continue", id(&old), "error Still no."]);
    assert_eq!(rig.start_script(&["--key", "k"], "hang"), running);
}

#[test]
fn a_command_in_between_does_not_loosen_a_limit() {
    let rig = Rig::new();
    let script = "shell subvisor run -- subvisor run --timeout 5h --agent scripted 'say deep'";
    rig.play(&["--timeout", "10m"], script);
    assert_fields!(rig.show(id(&rig.list()[2])), {"limits.timeoutMs": 600_000});
}

#[test]
fn a_parents_server_does_not_take_the_slot_that_its_next_child_is_sure_of() {
    let rig = Rig::with_limits(json!({"maxRunning": 1}));
    let script = "subvisor run -b --scope session -- sleep 300 >/dev/null; subvisor run -- echo tested";
    assert_fields!(rig.json(&["run", "--timeout", "60s", "--", "sh", "-c", script]), {"result.text": "tested\n"});
}

#[test]
fn what_outlives_a_killed_agent_cannot_answer_for_it() {
    let rig = Rig::new();
    rig.write("inner", r#"trap 'echo "{\"type\":\"result\",\"text\":\"Late.\"}"; exit' TERM; echo > ready; sleep 300 & wait"#);
    let id = rig.start(&["--runner", "events", "--", "sh", "-c", "sh inner & wait"]);
    rig.read_when_written("ready");
    rig.call(&["inject", &id, "kill"]).ok();
    assert_fields!(rig.wait(&id), {"status": "failed", "reason": "crashed", "signal": 9});
}
