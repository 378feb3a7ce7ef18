//! Each verb's JSON and exit codes.

use serde_json::{Value, json};

use crate::harness::{Rig, pid};
use crate::support::{GATE, next_line, time};

const FIELDS: &str = "id session turn run attempt parent kind role model description key cwd worktree status \
    reason message stoppedBy pid workerPid exitCode signal leftovers survivors queuedAt startedAt lastProgressAt \
    deadlineAt endedAt toolCalls lastTool lastToolInput deniedTools memoryBytes cpuMs usage outputBytes \
    droppedBytes delivered";

fn ids(records: &[Value]) -> Vec<&str> {
    records.iter().map(|record| record["id"].as_str().unwrap()).collect()
}

#[test]
fn every_verb_that_prints_a_record_prints_all_its_fields() {
    let rig = Rig::new();
    let started = rig.json(&["run", "--background", "--", "true"]);
    let id = started["id"].as_str().unwrap();
    let others = [
        rig.wait(id),
        rig.show(id),
        rig.json(&["stop", id]),
        rig.list().remove(0),
        rig.record_of(&[], "true"),
    ];
    for record in others.iter().chain([&started]) {
        let missing: Vec<_> = FIELDS.split_whitespace().filter(|field| record.get(field).is_none()).collect();
        assert_eq!(missing, [""; 0], "{record}");
    }
    assert!(rig.list()[0].get("result").is_none());
}

#[test]
fn the_record_of_a_command_is_true_and_null_where_nothing_is_known() {
    let rig = Rig::new();
    let task = rig.record_of(&["--description", "greet"], "echo $$ > pid; echo hello; echo aside >&2");
    assert_fields!(task, {
        "session": "default", "turn": 1, "run": 1, "attempt": 1, "parent": null, "kind": "command", "role": null,
        "description": "greet", "status": "completed", "reason": null, "exitCode": 0, "signal": null,
        "leftovers": 0, "toolCalls": null, "outputBytes": 12, "droppedBytes": 0,
        "usage": {"inputTokens": null, "outputTokens": null, "costUsd": null},
        "result": {"text": "hello\n", "truncated": false, "totalBytes": 6},
    });
    assert_eq!(task["pid"].to_string(), rig.read_when_written("pid"));
    assert!(["queuedAt", "startedAt", "endedAt"].map(|field| time(&task[field])).is_sorted(), "{task}");
    assert_fields!(rig.list()[0], {"delivered": true});
}

#[test]
fn run_and_wait_exit_as_a_shell_would() {
    let rig = Rig::new();
    rig.write("plain", "no program");
    for (program, code, reason) in [
        (&["true"][..], 0, None),
        (&["sh", "-c", "exit 42"], 42, Some("exit")),
        (&["sh", "-c", "kill -USR1 $$"], 138, Some("crashed")),
        (&["no-such-program"], 127, Some("spawn_failed")),
        (&["./plain"], 126, Some("spawn_failed")),
    ] {
        assert_eq!(rig.call(&[&["run", "--"], program].concat()).code, code);
        let ran = rig.call_json(&[&["run", "--"], program].concat());
        assert_fields!(ran.json(), {"reason": reason});
        let waited = rig.call(&["wait", &rig.start(&[&["--"], program].concat())]);
        assert_eq!((ran.code, waited.code), (code, code));
    }
}

#[test]
fn the_result_of_a_failure_ends_with_its_standard_error() {
    let rig = Rig::new();
    let task = rig.record_of(&[], "seq 100000; seq 100000 >&2; echo the cause >&2; exit 1");
    let text = task["result"]["text"].as_str().unwrap();
    assert!(text.starts_with("1\n2\n") && text.ends_with("the cause\n") && text.len() <= 16_000, "{text}");
}

#[test]
fn wait_exits_as_the_first_task_that_did_not_complete() {
    let rig = Rig::new();
    let [fine, three, four] = [0, 3, 4].map(|code| rig.start_sh(&[], &format!("exit {code}")));
    let ran = rig.call_json(&["wait", &fine, &four, &three]);
    assert_eq!((ran.code, ran.json_lines().len()), (4, 3));
}

#[test]
fn giving_up_a_wait_leaves_the_task_alone() {
    let rig = Rig::new();
    let id = rig.start_sh(&[], GATE);
    assert_fields!(rig.running(&id), {"status": "running", "endedAt": null, "exitCode": null});
    for timeout in ["0", "50ms"] {
        assert_eq!(rig.call(&["wait", "--timeout", timeout, &id]).code, 75);
    }
    rig.write("go", "");
    assert_fields!(rig.wait(&id), {"status": "completed"});
    rig.call(&["wait", "--timeout", "0", &id]).ok();
}

#[test]
fn wait_any_returns_the_one_that_ended() {
    let rig = Rig::new();
    let (slow, quick) = (rig.start(&["--", "sleep", "300"]), rig.start(&["--", "true"]));
    assert_eq!(ids(&rig.call_json(&["wait", "--any", &slow, &quick]).ok().json_lines()), [&quick]);
}

#[test]
fn stop_all_reports_each_unfinished_task_and_stopping_again_changes_nothing() {
    let rig = Rig::new();
    let done = rig.record_of(&[], "true");
    let started = [(); 3].map(|()| rig.start(&["--", "sleep", "300"]));
    let stopped = rig.call_json(&["stop", "--all"]).ok().json_lines();
    assert!(stopped.len() == 3 && started.iter().all(|id| ids(&stopped).contains(&&**id)), "{stopped:?}");
    rig.assert_no_programs();

    assert_eq!(rig.call(&["wait", &started[0]]).code, 124);
    assert_fields!(rig.call_json(&["stop", done["id"].as_str().unwrap()]).ok().json(), {"status": "completed"});
    assert_eq!(rig.call_json(&["stop", "--all"]).ok().stdout, "");
}

#[test]
fn list_is_in_order_of_arrival_and_filters_by_status() {
    let rig = Rig::new();
    assert_eq!(rig.json(&["list"]), json!([]));
    let started = ["true", "false", "sleep 300"].map(|script| rig.start_sh(&[], script));
    rig.call(&["wait", &started[0], &started[1]]);
    rig.running(&started[2]);
    assert_eq!(ids(rig.json(&["list"]).as_array().unwrap()), started);
    for (status, id) in ["completed", "failed", "running"].into_iter().zip(&started) {
        assert_eq!(ids(rig.json(&["list", "--status", status]).as_array().unwrap()), [id]);
    }
}

#[test]
fn an_id_may_be_shortened_while_it_stays_unique() {
    let rig = Rig::new();
    let id = rig.start(&["--", "true"]);
    assert_fields!(rig.show(&id[..3]), {"id": id});
    rig.start(&["--", "true"]);
    let ran = rig.call_json(&["stop", "t-"]);
    assert!(ran.code == 125 && ran.stdout.contains(&id), "{ran:?}");
}

#[test]
fn show_gives_the_timeline_and_the_process_tree() {
    let rig = Rig::new();
    let id = rig.start_sh(&[], "sleep 300 & echo $! > pid; wait");
    let child = rig.read_when_written("pid");
    let program = pid(&rig.running(&id)["pid"]);
    let page = rig.call(&["show", &id]).ok().stdout;
    let (timeline, tree) = page.split_once("Processes").unwrap();
    assert!(timeline.contains(&format!("started as pid {program}")) && tree.contains(&child), "{page}");
}

#[test]
fn events_are_ordered_and_can_be_resumed_and_followed() {
    let rig = Rig::new();
    let id = rig.start_sh(&[], GATE);
    let mut follower = rig.spawn(&["--json", "events", "--follow", &id]);
    assert!(next_line(&mut follower).contains("queued") && next_line(&mut follower).contains("started"));
    rig.write("go", "");
    assert_fields!(crate::harness::Ran::of(follower).ok().json(), {"type": "ended", "taskId": id, "status": "completed"});

    let events = rig.call_json(&["events"]).ok().json_lines();
    assert!(events.len() == 3 && events.is_sorted_by(|a, b| a["seq"].as_u64() < b["seq"].as_u64()));
    assert_eq!(
        rig.call_json(&["events", "--after", &events[0]["seq"].to_string()]).json_lines(),
        events[1..]
    );
}
