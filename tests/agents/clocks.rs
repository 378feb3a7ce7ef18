//! Each clock's end on the real binary, scaled down.

use serde_json::json;

use crate::harness::Rig;
use crate::support::{assert_cancelled, assert_says, id};

#[test]
fn an_agent_that_runs_too_long_times_out_however_busy_it_is() {
    let task = Rig::new().play(&["--timeout", "200ms"], "repeat 100000 say busy & sleep 10ms");
    assert_cancelled(&task, "timeout", "timeoutMs is 200ms");
    assert!(task["deadlineAt"].is_string(), "{task}");
}

#[test]
fn a_foreground_call_has_a_sync_timeout_only_when_it_sets_one() {
    let rig = Rig::with_limits(json!({"syncPollTimeoutMs": "10ms"}));
    assert_fields!(rig.play(&[], "sleep 200ms"), {"status": "completed"});
    assert_cancelled(
        &rig.play(&["--set", "syncPollTimeoutMs=100ms"], "hang"),
        "sync_timeout",
        "syncPollTimeoutMs is 100ms",
    );
}

#[test]
fn heartbeats_and_stray_lines_are_no_first_progress() {
    let rig = Rig::with_limits(json!({"messageStalenessTimeoutMs": "200ms"}));
    for script in ["hang", "repeat 100000 heartbeat & print noise & sleep 10ms"] {
        assert_cancelled(&rig.play(&[], script), "no_first_progress", "messageStalenessTimeoutMs is 200ms");
    }
}

#[test]
fn an_agent_that_falls_silent_is_stale_and_keeps_its_text() {
    let task = Rig::new().play(&["--set", "staleTimeoutMs=200ms"], "say so far; hang");
    assert_cancelled(&task, "stale", "staleTimeoutMs is 200ms");
    assert_fields!(task, {"result.text": "so far\n"});
}

#[test]
fn an_idle_tool_call_is_no_progress() {
    let task = Rig::new().play(&["--set", "staleTimeoutMs=300ms"], "shell sleep 300");
    assert_cancelled(&task, "stale", "staleTimeoutMs");
}

#[test]
fn a_silent_agent_outlives_its_ttl() {
    let task = Rig::new().play(&["--set", "taskTtlMs=200ms"], "say so far; hang");
    assert_cancelled(&task, "ttl", "taskTtlMs is 200ms");
}

#[test]
fn a_task_that_waits_behind_a_stuck_one_outlives_its_ttl() {
    let rig = Rig::with_limits(json!({"defaultConcurrency": 1}));
    rig.start_script(&[], "hang");
    let task = rig.play(&["--set", "taskTtlMs=200ms"], "answer never");
    assert_cancelled(&task, "ttl", "taskTtlMs is 200ms");
    assert_fields!(task, {"startedAt": null});
}

#[test]
fn text_a_working_tool_and_a_moving_queue_each_outlast_the_silence_clocks() {
    let rig = Rig::with_limits(json!({"staleTimeoutMs": "3s", "taskTtlMs": "3s", "defaultConcurrency": 1}));
    let streams = rig.start_script(&["--model", "a"], "repeat 80 say more & sleep 50ms");
    let waits = rig.start_script(&["--model", "a"], "answer at last");
    let compiles = rig
        .start_script(&["--model", "b"], "shell timeout 4 sh -c 'while sleep 0.05; do seq 9999 > out; done'");
    for id in [streams, waits, compiles] {
        assert_fields!(rig.wait(&id), {"status": "completed"});
    }
}

#[test]
fn an_agent_whose_heartbeat_stops_is_gone() {
    let rig = Rig::new();
    let task =
        rig.play(&["--set", "sessionGoneTimeoutMs=1s", "--set", "graceMs=1h"], "heartbeat; deaf; hang");
    assert_fields!(task, {"status": "failed", "reason": "session_gone", "stoppedBy": "kill"});
    assert_says(&task, "sessionGoneTimeoutMs is 1s");
    rig.assert_no_programs();
}

#[test]
fn a_text_agent_gets_the_silence_clocks_only_when_it_asks() {
    let rig = Rig::with_limits(
        json!({"messageStalenessTimeoutMs": "20ms", "staleTimeoutMs": "20ms", "taskTtlMs": "20ms"}),
    );
    assert_fields!(rig.run_as("text", &[], "sleep 0.2; echo fine"), {"status": "completed"});
    assert_cancelled(
        &rig.run_as("text", &["--set", "staleTimeoutMs=100ms"], "exec sleep 300"),
        "stale",
        "100ms",
    );
}

#[test]
fn a_clock_can_be_turned_off() {
    let rig = Rig::with_limits(json!({"timeoutMs": "10ms"}));
    let task = rig.play(&["--timeout", "off"], "sleep 200ms");
    assert_fields!(rig.show(id(&task)), {"status": "completed", "deadlineAt": null});
}

#[test]
fn a_working_tool_that_opencode_shows_only_at_its_end_is_progress_and_an_idle_one_is_not() {
    let rig = Rig::with_limits(json!({"staleTimeoutMs": "2s"}));
    let start = |tool: &str| {
        let script = format!(
            r#"echo '{{"type":"step_start","sessionID":"s"}}'; {tool}
            echo '{{"type":"text","part":{{"text":"Built."}}}}'; echo '{{"type":"step_finish","part":{{"reason":"stop"}}}}'"#
        );
        rig.start(&["--runner", "opencode", "--prompt", "Build.", "--", "sh", "-c", &script])
    };
    let (busy, idle) =
        (start("timeout 3 sh -c 'while sleep 0.05; do seq 9999 > out; done'"), start("exec sleep 300"));
    assert_fields!(rig.wait(&busy), {"status": "completed", "result.text": "Built."});
    assert_cancelled(&rig.wait(&idle), "stale", "staleTimeoutMs");
}

#[test]
fn a_run_that_is_over_at_its_first_report_has_its_deadline_too() {
    let rig = Rig::new();
    for script in ["answer at once", "repeat 30 tool Read a"] {
        assert!(rig.play(&[], script)["deadlineAt"].is_string(), "{script}");
    }
}
