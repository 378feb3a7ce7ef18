//! How long ended tasks are listed and kept, and how much of them.

use serde_json::json;

use crate::harness::{Rig, eventually};
use crate::support::{GATE, id, ids};

#[test]
fn an_unread_result_leaves_the_list_but_outlasts_clean_up_and_a_restart() {
    let rig = Rig::with_limits(json!({"taskCleanupDelayMs": "50ms"}));
    let id = rig.start_script(&["--session", "s"], "answer kept");
    eventually("it leaves the list", || rig.json(&["list"]) == json!([]));
    rig.call(&["shutdown"]).ok();
    assert_eq!(ids(&rig.list()), [&id]);
    assert_fields!(rig.show(&id), {"result.text": "kept", "delivered": false});
    assert_eq!(ids(&rig.join("s")), [&id]);
}

#[test]
fn stop_reports_a_task_that_is_pruned_at_once() {
    let rig = Rig::with_limits(json!({"taskCleanupDelayMs": "0ms", "retentionMs": "0ms"}));
    let id = rig.start_script(&[], "hang");
    assert_fields!(rig.json(&["stop", &id]), {"id": id, "reason": "stopped"});
}

#[test]
fn an_old_task_goes_with_its_logs_and_is_then_known_as_expired() {
    let rig = Rig::with_limits(json!({"retentionMs": "50ms"}));
    let task = rig.play(&[], "say text; answer old");
    eventually("it is removed", || rig.list().is_empty());
    rig.call_json(&["show", id(&task)]).refused("expired");
    assert_eq!(std::fs::read_dir(rig.home.join("logs")).unwrap().count(), 0);
}

#[test]
fn a_sandboxed_conversation_goes_with_its_task() {
    let rig = Rig::with_limits(json!({"retentionMs": "50ms"}));
    let id = rig.start_script(&[], "hang");
    let conversation = rig.home.join("conversations").join(&id);
    std::fs::create_dir_all(conversation.join("chats")).unwrap();
    rig.call(&["stop", &id]).ok();
    eventually("it is removed", || !conversation.exists());
}

#[test]
fn a_task_that_is_continued_outlasts_its_first_runs_clean_up_and_retention() {
    let rig = Rig::new();
    let (first, witness) = (rig.play(&[], "checkpoint c; answer one"), rig.play(&[], "answer later"));
    rig.call(&["continue", "--background", id(&first), GATE]).ok();
    rig.configure(r#"{"background_task": {"taskCleanupDelayMs": "1ms", "retentionMs": "1ms"}}"#);
    rig.call(&["run", "--", "true"]).ok();
    eventually("a younger task is removed", || rig.call(&["show", id(&witness)]).code == 125);
    assert_fields!(rig.json(&["list"])[0], {"id": first["id"], "run": 2});
    assert_fields!(rig.json(&["show", id(&first), "--run", "1"]), {"result.text": "one"});
}

#[test]
fn over_the_size_cap_the_oldest_logs_go_first() {
    let rig = Rig::with_limits(json!({"maxStoreBytes": "5MB"}));
    let [old, middle, new] = [(); 3].map(|()| rig.json(&["run", "--", "head", "-c", "2000000", "/dev/zero"]));
    eventually("the oldest log goes", || rig.call(&["output", id(&old)]).code == 125);
    rig.call_json(&["output", id(&old)]).refused("expired");
    assert_fields!(rig.show(id(&old)), {"status": "completed"});
    for task in [middle, new] {
        assert_eq!(rig.call(&["output", id(&task)]).ok().stdout.len(), 2_000_000);
    }
}

#[test]
fn no_size_cap_takes_an_undelivered_result() {
    let rig = Rig::with_limits(json!({"maxStoreBytes": 256}));
    let owed = rig.start_script(&["--session", "s"], "answer kept");
    rig.wait(&owed);
    rig.start_script(&["--scope", "session"], "answer owed to no turn");
    eventually("the younger task goes", || rig.list().len() == 1);
    assert_fields!(rig.join("s")[0], {"id": owed, "result.text": "kept"});
}

#[test]
fn conversations_count_toward_the_size_cap_and_the_oldest_goes_first() {
    let rig = Rig::with_limits(json!({"maxStoreBytes": "5MB"}));
    let [(old, first), kept @ ..] = [(); 3].map(|()| {
        let id = rig.start_script(&[], "receive; answer done");
        let conversation = rig.home.join("conversations").join(&id);
        std::fs::create_dir_all(conversation.join("chats")).unwrap();
        std::fs::write(conversation.join("chats/all"), vec![1; 2_000_000]).unwrap();
        rig.running(&id);
        rig.call(&["send", &id, "go"]).ok();
        rig.wait(&id);
        (id, conversation)
    });
    eventually("the oldest goes", || !first.exists());
    assert_fields!(rig.show(&old), {"result.text": "done"});
    for (id, conversation) in kept {
        assert!(conversation.exists() && rig.call(&["output", &id]).ok().stdout.contains("done"));
    }
}
