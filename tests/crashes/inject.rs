//! Each fault of `inject` does real harm, which is noticed as it would be in earnest.

use serde_json::json;

use crate::harness::{Rig, eventually, pid, procs};
use crate::support::WHOLE_OUTPUT;

fn end_after(fault: &str, options: &[&str]) -> serde_json::Value {
    let rig = Rig::new();
    let (id, _) = rig.start_tree(options);
    rig.call(&["inject", &id, fault]).ok();
    let record = rig.wait(&id);
    assert_fields!(record, {"status": "failed", "result.text": "partial\n"});
    rig.assert_tidy();
    record
}

#[test]
fn kill_crashes_the_program() {
    assert_fields!(end_after("kill", &[]), {"reason": "crashed", "signal": 9});
}

#[test]
fn kill_worker_loses_the_session() {
    assert_fields!(end_after("kill-worker", &[]), {"reason": "session_gone"});
}

#[test]
fn freeze_is_noticed_by_the_timeout() {
    let record = end_after("freeze", &["--set", "sessionGoneTimeoutMs=2s"]);
    assert_fields!(record, {"reason": "session_gone", "stoppedBy": "kill"});
}

#[test]
fn freeze_worker_is_noticed_by_the_timeout() {
    let record = end_after("freeze-worker", &["--set", "sessionGoneTimeoutMs=2s"]);
    assert_fields!(record, {"reason": "session_gone", "stoppedBy": "kill"});
}

#[test]
fn thaw_undoes_both_freezes() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let (id, record) = rig.start_at(&gate, &[]);
    for (fault, field) in [("freeze", "pid"), ("freeze-worker", "workerPid")] {
        rig.call(&["inject", &id, fault]).ok();
        eventually("it is stopped", || procs::is_stopped(pid(&record[field])));
    }

    rig.call(&["inject", &id, "thaw"]).ok();
    gate.open();
    assert_fields!(rig.wait(&id), {"status": "completed", "result.text": WHOLE_OUTPUT});
}

#[test]
fn disconnect_breaks_the_link_and_the_worker_comes_back() {
    let rig = Rig::new();
    let id = rig.start(&["--agent", "scripted", "receive; answer {message}"]);
    let worker = pid(&rig.running(&id)["workerPid"]);
    let sockets = || {
        let targets = std::fs::read_dir(format!("/proc/{worker}/fd"))
            .unwrap()
            .flatten()
            .flat_map(|fd| fd.path().read_link());
        targets.filter(|target| target.to_string_lossy().starts_with("socket:")).collect::<Vec<_>>()
    };
    let before = sockets();

    rig.call(&["inject", &id, "disconnect"]).ok();
    eventually("it has another link", || sockets().iter().any(|socket| !before.contains(socket)));
    rig.call(&["send", &id, "heard"]).ok();
    assert_fields!(rig.wait(&id), {"status": "completed", "result.text": "heard"});
}

#[test]
fn a_task_that_is_not_running_takes_no_fault() {
    let rig = Rig::new();
    let record = rig.json(&["run", "--", "true"]);
    // Its worker is warm, and may hold another task by now.
    let next = rig.start_tree(&[]).0;

    rig.call_json(&["inject", record["id"].as_str().unwrap(), "kill-worker"]).refused("invalid_input");
    assert_eq!(rig.json(&["stop", &next])["reason"], json!("stopped"));
}
