//! A death is known at once, and a freeze within `sessionGoneTimeoutMs`.

use std::time::Duration;

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use serde_json::Value;
use subvisor_protocol::units::Timestamp;

use crate::harness::{Rig, eventually, pid, procs};
use crate::support::{GATE, time};

/// A shell with a child in another session. With a grace of an hour, only a kill ends it in time.
fn start_tree(rig: &Rig, gone_after: &str) -> (String, Value) {
    let id = rig.start_sh(
        &["--set", &format!("sessionGoneTimeoutMs={gone_after}"), "--set", "graceMs=1h"],
        "trap '' TERM; setsid sleep 300 & echo partial; wait",
    );
    let task = rig.has_written(&id, 8);
    (id, task)
}

#[test]
fn a_killed_program_has_crashed() {
    let rig = Rig::new();
    let (id, task) = start_tree(&rig, "1h");
    rig.signal(pid(&task["pid"]), SIGKILL);
    assert_fields!(rig.wait(&id), {"status": "failed", "reason": "crashed", "signal": 9, "result.text": "partial\n"});
    rig.assert_no_programs();
}

#[test]
fn a_killed_worker_is_noticed_without_any_timeout() {
    let rig = Rig::new();
    let (id, task) = start_tree(&rig, "1h");
    rig.signal(pid(&task["workerPid"]), SIGKILL);
    assert_fields!(rig.wait(&id), {"status": "failed", "reason": "session_gone", "result.text": "partial\n"});
    rig.assert_no_programs();
}

fn a_freeze_is_judged(victim: &str) {
    let rig = Rig::new();
    let (id, task) = start_tree(&rig, "2s");
    let frozen_at = Timestamp::now();
    rig.signal(pid(&task[victim]), SIGSTOP);

    let ended = rig.wait(&id);
    assert_fields!(ended, {"status": "failed", "reason": "session_gone", "result.text": "partial\n"});
    assert!(ended["message"].as_str().unwrap().contains("sessionGoneTimeoutMs is 2s"), "{ended}");
    assert!(time(&ended["endedAt"]).since(frozen_at) >= Duration::from_secs(1), "{ended}");
    assert!(!procs::is_alive(pid(&task[victim])));
    rig.assert_no_programs();
}

#[test]
fn a_frozen_program_is_killed_no_earlier_than_half_the_timeout() {
    a_freeze_is_judged("pid");
}

#[test]
fn a_frozen_worker_is_killed_no_earlier_than_half_the_timeout() {
    a_freeze_is_judged("workerPid");
}

#[test]
fn a_freeze_that_thaws_in_time_does_no_harm() {
    let rig = Rig::new();
    let id = rig.start_sh(&[], GATE);
    let task = rig.running(&id);
    for victim in [pid(&task["pid"]), pid(&task["workerPid"])] {
        rig.signal(victim, SIGSTOP);
        eventually("it is frozen", || procs::is_stopped(victim));
        assert_fields!(rig.show(&id), {"status": "running"});
        rig.signal(victim, SIGCONT);
    }
    rig.write("go", "");
    assert_fields!(rig.wait(&id), {"status": "completed"});
}

#[test]
fn a_task_with_a_frozen_worker_can_still_be_stopped() {
    let rig = Rig::new();
    let (id, task) = start_tree(&rig, "1h");
    rig.signal(pid(&task["workerPid"]), SIGSTOP);
    assert_fields!(rig.json(&["stop", "--grace", "0", &id]), {"status": "cancelled", "reason": "stopped"});
    rig.assert_no_programs();
}

#[test]
fn a_quiet_command_is_spared_the_clocks_of_agents() {
    let rig = Rig::with_config(
        r#"{"background_task": {"timeoutMs": "50ms", "messageStalenessTimeoutMs": "50ms",
            "staleTimeoutMs": "50ms", "taskTtlMs": "50ms", "syncPollTimeoutMs": "50ms"}}"#,
    );
    assert_fields!(rig.record_of(&[], "sleep 0.4"), {"status": "completed", "deadlineAt": null});
}

#[test]
fn a_command_gets_the_timeout_that_it_asks_for() {
    let rig = Rig::new();
    let ran = rig.run_sh(&["--timeout", "200ms"], "sleep 300");
    assert_eq!(ran.code, 124);
    assert!(ran.stderr.contains("(timeout)") && ran.stderr.contains("timeoutMs is 200ms"), "{ran:?}");
    rig.assert_no_programs();
}
