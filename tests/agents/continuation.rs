//! `continue`: the next run of the same conversation.

use serde_json::json;

use crate::harness::Rig;
use crate::support::{HANG, id, mirror_role, told};

#[test]
fn each_run_resumes_from_the_latest_checkpoint_and_is_collected_once() {
    let rig = Rig::new();
    let id = rig
        .start_script(&["--session", "s"], "checkpoint old; checkpoint new; tool a; usage 1 1 1; answer one");
    assert_fields!(rig.join("s")[0], {"run": 1, "result.text": "one"});
    rig.call(&["continue", "--session", "s", "--background", &id, "answer from {resume}"]).ok();

    let second = rig.join("s");
    assert_eq!(second.len(), 1);
    assert_fields!(second[0], {"id": id, "run": 2, "result.text": "from new", "toolCalls": 0, "usage.costUsd": null});
    assert_eq!(rig.call(&["continue", &id, "answer still {resume}"]).ok().stdout, "still new");
    assert_fields!(rig.json(&["show", &id, "--run", "1"]), {"run": 1, "result.text": "one", "toolCalls": 1});
    assert_eq!(rig.list().len(), 1);
}

#[test]
fn an_uncollected_run_is_still_delivered_after_a_continuation() {
    let rig = Rig::new();
    let id = rig.start_script(&["--session", "s"], "checkpoint c; answer one");
    rig.wait(&id);
    rig.call(&["continue", "--session", "s", "--background", &id, "answer two"]).ok();
    let runs: Vec<_> = rig.join("s").iter().map(|task| task["run"].clone()).collect();
    assert_eq!(runs, [1, 2]);
}

#[test]
fn a_run_that_was_stopped_can_be_continued_by_a_new_supervisor() {
    let rig = Rig::new();
    let id = rig.start_script(&[], "checkpoint halfway; say ready; hang");
    rig.has_said(&id, "ready");
    rig.call(&["shutdown"]).ok();
    assert_fields!(rig.json(&["continue", &id, "answer {resume}"]), {"reason": null, "result.text": "halfway"});
}

#[test]
fn what_cannot_be_continued_is_refused_and_never_started_afresh() {
    let rig = Rig::new();
    let running = rig.start(&[&["--session", "s"], &HANG[..]].concat());
    rig.call_json(&["continue", &running, "go on"]).refused("busy");
    rig.call_json(&["continue", "--session", "other", &running, "go on"]).refused("unknown_task");
    for task in [rig.play(&[], "answer no checkpoint"), rig.json(&["run", "--", "true"])] {
        rig.call_json(&["continue", id(&task), "go on"]).refused("unsupported");
    }
}

#[test]
fn of_two_continuations_at_once_one_is_refused() {
    let rig = Rig::new();
    let task = rig.play(&[], "checkpoint c");
    let calls = [(); 2].map(|()| rig.spawn(&["continue", "--background", id(&task), "hang"]));
    let mut codes = calls.map(|call| crate::harness::Ran::of(call).code);
    codes.sort();
    assert_eq!(codes, [0, 125]);
    assert_fields!(rig.show(id(&task)), {"run": 2});
}

#[test]
fn a_continuation_has_the_first_model_and_todays_permissions() {
    let config = |model, permissions| json!({"agents": {"mine": mirror_role(json!({"model": model, "permissions": permissions}))}});
    let rig = Rig::with(config("first", "full"));
    let task = rig.json(&["run", "--agent", "mine", "begin"]);
    rig.configure(&config("second", "read-only").to_string());
    let next = rig.json(&["continue", id(&task), "go on"]);
    assert_fields!(told(&next), {"model": "first", "permissions": "read-only", "resume": "mirrored", "prompt": "go on"});
}

#[test]
fn a_continuation_has_the_first_folder_and_limits_and_its_callers_environment() {
    let rig = Rig::new();
    let ran = rig.shell(
        "mkdir first; id=$(cd first; A=old subvisor run --background --max-tool-calls 3 --agent scripted 'checkpoint c')
         subvisor wait $id >&2
         A=new subvisor continue --json $id 'shell echo $A > seen\nrepeat 9 tool read {n}\nhang'",
    );
    assert_fields!(ran.json(), {"reason": "max_tool_calls", "toolCalls": 3});
    assert_eq!(rig.read_when_written("first/seen"), "new");
}
