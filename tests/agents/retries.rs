//! After a rate limit: retries, the paused pool and fallback roles.

use serde_json::{Value, json};

use crate::harness::{Rig, eventually};
use crate::support::{assert_says, id, mirror_role, scripted_role, told};

const SOON: [&str; 2] = ["--set", "retryDelayMs=20ms"];

fn with_fallback(first: Value) -> Rig {
    Rig::with(json!({"agents": {"first": first, "second": mirror_role(json!({"model": "spare"}))}}))
}

#[test]
fn a_retry_keeps_the_id_resumes_the_conversation_and_adds_up_the_spending() {
    let rig = Rig::new();
    let task = rig
        .play(&SOON, "usage 1 1 0.25; attempt 1 tool a & checkpoint half & rate-limit; answer from {resume}");
    assert_fields!(task, {"run": 1, "attempt": 2, "result.text": "from half", "toolCalls": 1, "usage.costUsd": 0.5});
    assert_eq!((rig.list().len(), rig.events(id(&task), "ended").len()), (1, 1));
}

#[test]
fn retries_back_off_until_they_are_used_up() {
    let rig = Rig::new();
    let task = rig.play(&SOON, "rate-limit");
    assert_fields!(task, {"status": "failed", "reason": "rate_limited", "attempt": 3});
    assert_says(&task, "maxRetries is 2");
    let delays: Vec<_> =
        rig.events(id(&task), "retrying").iter().map(|event| event["delayMs"].clone()).collect();
    assert_eq!(delays, [20, 40]);
    assert_fields!(rig.play(&SOON, "error not retryable"), {"reason": "agent_error", "attempt": 1});
}

#[test]
fn a_run_that_has_called_a_tool_never_starts_afresh() {
    let rig = with_fallback(scripted_role(json!({"fallback": ["second"]})));
    let task = rig.json(&["run", "--agent", "first", "tool deploy; rate-limit"]);
    assert_fields!(task, {"reason": "rate_limited", "attempt": 1, "role": "first"});
}

#[test]
fn a_rate_limit_pauses_its_own_pool_and_no_other() {
    let rig = Rig::new();
    let limited = rig.start_script(&["--model", "a", "--set", "retryDelayMs=1h"], "say so far; rate-limit");
    eventually("it backs off", || !rig.events(&limited, "retrying").is_empty());
    let [same, other] = ["a", "b"].map(|model| rig.start_script(&["--model", model], "hang"));
    rig.assert_queue(&[&other], &[&limited, &same]);
    assert_fields!(rig.json(&["stop", &limited]), {"reason": "stopped", "result.text": "so far\n"});
}

#[test]
fn a_fallback_takes_over_and_a_late_event_of_the_first_attempt_is_ignored() {
    let script =
        r#"echo '{"type":"error","message":"429","retryable":true}'; echo '{"type":"result","text":"late"}'"#;
    let rig =
        with_fallback(json!({"runner": "events", "command": ["sh", "-c", script], "fallback": ["second"]}));
    let task = rig.json(&["run", "--set", "retryDelayMs=1h", "--agent", "first", "the job"]);
    assert_fields!(task, {"status": "completed", "attempt": 2, "role": "second", "model": "spare"});
    assert_fields!(told(&task), {"taskId": task["id"], "prompt": "the job", "resume": null});
    assert_eq!(rig.list().len(), 1);
}
