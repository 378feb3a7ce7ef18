//! Who runs next: slots, pools and keys.

use serde_json::json;

use crate::harness::{Ran, Rig};
use crate::support::{GATE, HANG, id};

fn start_model(rig: &Rig, model: &str) -> String {
    rig.start_script(&["--model", model], "hang")
}

#[test]
fn each_model_has_a_pool_of_its_own() {
    let rig = Rig::with_limits(json!({"defaultConcurrency": 1}));
    let [a, second_a, b] = ["acme/a", "acme/a", "acme/b"].map(|model| start_model(&rig, model));
    let [role, second_of_role] = [(); 2].map(|()| rig.start(&HANG));
    let [command, second_command] = [(); 2].map(|()| rig.start(&["--", "sleep", "300"]));
    rig.assert_queue(&[&a, &b, &role, &command, &second_command], &[&second_a, &second_of_role]);
}

#[test]
fn a_providers_models_share_its_limit_unless_they_have_their_own() {
    let rig =
        Rig::with_limits(json!({"providerConcurrency": {"acme": 1}, "modelConcurrency": {"acme/free": 0}}));
    let [a, b, free, second_free, other] =
        ["acme/a", "acme/b", "acme/free", "acme/free", "other/a"].map(|model| start_model(&rig, model));
    rig.assert_queue(&[&a, &free, &second_free, &other], &[&b]);
    rig.call(&["stop", &a]).ok();
    rig.assert_queue(&[&b], &[]);
}

#[test]
fn the_queue_is_first_in_first_out_and_a_stopped_task_never_runs() {
    let rig = Rig::with_limits(json!({"maxRunning": 1}));
    rig.start_script(&[], GATE);
    let queued = [1, 2, 3, 4].map(|n| match n % 2 {
        0 => rig.start(&["--", "sh", "-c", &format!("echo {n} >> order")]),
        _ => rig.start_script(&[], &format!("shell echo {n} >> order")),
    });
    assert_fields!(rig.json(&["stop", &queued[0]]), {"reason": "stopped", "startedAt": null, "pid": null});
    rig.write("go", "");
    rig.wait(&queued[3]);
    assert_eq!(rig.read_when_written("order"), "2\n3\n4");
}

#[test]
fn stopping_a_task_that_is_just_starting_leaves_nothing_and_frees_its_slot() {
    let rig = Rig::with_limits(json!({"maxRunning": 1}));
    let queued = [(); 20].map(|()| rig.start(&["--", "sleep", "300"]));
    let last = rig.start(&["--", "true"]);
    for id in &queued {
        assert_fields!(rig.json(&["stop", id]), {"status": "cancelled", "reason": "stopped"});
    }
    assert_fields!(rig.wait(&last), {"status": "completed"});
    rig.assert_no_programs();
}

#[test]
fn past_the_queue_a_start_is_refused_and_leaves_no_trace() {
    for room in [0, 2] {
        let rig = Rig::with_limits(json!({"maxRunning": 1, "maxQueued": room}));
        let accepted: Vec<_> = (0..=room).map(|_| rig.start_script(&["--session", "s"], GATE)).collect();
        let refusal = rig.call_json(&["run", "--session", "s", "--", "true"]).refused("queue_full");
        assert!(refusal.contains("maxQueued"), "{refusal}");
        rig.write("go", "");
        assert_eq!((rig.join("s").len(), rig.list().len()), (accepted.len(), accepted.len()));
        assert_eq!(std::fs::read_dir(rig.home.join("spool")).unwrap().count(), 0);
    }
}

#[test]
fn a_key_gives_the_unfinished_or_completed_task_of_its_session() {
    let rig = Rig::new();
    let script = format!("{GATE}; echo >> runs\nanswer once");
    let calls =
        [(); 5].map(|()| rig.spawn(&["run", "--background", "--key", "k", "--agent", "scripted", &script]));
    let ids = calls.map(|call| Ran::of(call).ok().stdout);
    assert!(ids.iter().all(|id| *id == ids[0]), "{ids:?}");
    rig.write("go", "");
    assert_fields!(rig.play(&["--key", "k"], "crash"), {"id": ids[0].trim(), "result.text": "once"});
    rig.call(&["shutdown"]).ok();
    assert_fields!(rig.play(&["--key", "k"], "crash"), {"id": ids[0].trim(), "status": "completed"});
    assert_eq!(std::fs::read(rig.path("runs")).unwrap(), b"\n");
    assert_fields!(rig.play(&["--key", "k", "--session", "other"], "answer own"), {"result.text": "own"});
}

#[test]
fn the_key_of_a_failed_task_starts_a_new_one() {
    let rig = Rig::new();
    let (failed, retried) = (rig.play(&["--key", "k"], "crash"), rig.play(&["--key", "k"], "answer fine"));
    assert!(id(&failed) != id(&retried) && retried["status"] == "completed");
}

#[test]
fn a_foreground_command_that_a_key_names_prints_its_stored_output() {
    let rig = Rig::new();
    let [first, second] = [(); 2]
        .map(|()| rig.call(&["run", "--key", "k", "--", "sh", "-c", "seq 20000; echo aside >&2"]).ok());
    assert!(first.stdout == second.stdout && second.stderr == "aside\n" && rig.list().len() == 1);
}
