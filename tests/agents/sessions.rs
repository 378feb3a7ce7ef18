//! Sessions see only their own tasks, and a turn's tasks do not outlast it.

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};
use serde_json::json;

use crate::harness::{Ran, Rig, eventually};
use crate::support::{id, ids};

#[test]
fn a_session_sees_only_its_own_tasks_and_the_operator_sees_all() {
    let rig = Rig::new();
    let (mine, theirs) =
        (rig.start_script(&["--session", "a"], "hang"), rig.start_script(&["--session", "b"], "hang"));
    for verb in ["show", "output", "wait", "stop", "events"] {
        rig.call_json(&["--session", "a", verb, &theirs]).refused("unknown_task");
    }
    rig.call_json(&["--session", "a", "send", &theirs, "hello"]).refused("unknown_task");
    rig.call_json(&["--session", "a", "inject", &theirs, "kill"]).refused("unknown_task");
    assert_fields!(rig.json(&["--session", "a", "show", "t-"]), {"id": mine});
    for verb in ["list", "events", "session list", "stop --all"] {
        let seen = rig.shell(&format!("SUBVISOR_SESSION=a subvisor --json {verb}")).ok().stdout;
        assert!(!seen.contains(&theirs) && !seen.contains("\"b\""), "{verb}: {seen}");
    }
    assert_eq!(rig.call(&["--session", "a", "session", "end", "b"]).code, 125);
    assert_fields!(rig.running(&theirs), {"status": "running"});
    assert_eq!(rig.list().len(), 2);
}

#[test]
fn turn_end_cancels_what_is_unfinished_and_nothing_of_it_reaches_the_next_turn() {
    let rig = Rig::new();
    let unread = rig.start_script(&["--session", "s"], "answer unread");
    rig.wait(&unread);
    let answers_late = r#"read start; echo > ready; read cancel; until [ -e go ]; do sleep 0.02; done
        echo '{"type":"result","text":"late"}'"#;
    let late = rig.start(&[
        "--session",
        "s",
        "--set",
        "graceMs=1h",
        "--runner",
        "events",
        "--",
        "sh",
        "-c",
        answers_late,
    ]);
    rig.read_when_written("ready");

    assert_eq!(rig.json(&["turn", "end", "--session", "s"]), json!({"turn": 1, "cancelled": [late]}));
    assert_fields!(rig.show(&late), {"status": "stopping", "reason": "turn_ended"});
    assert!(rig.join("s").is_empty());
    rig.write("go", "");
    assert_fields!(rig.wait(&late), {"status": "cancelled", "reason": "turn_ended", "turn": 1});

    let next = rig.start_script(&["--session", "s"], "answer next");
    let joined = rig.join("s");
    assert_eq!(ids(&joined), [next]);
    assert_fields!(joined[0], {"turn": 2});
    assert_fields!(rig.json(&["show", "--session", "s", &unread]), {"result.text": "unread"});
}

#[test]
fn turn_end_needs_a_session() {
    let ran = Rig::new().call(&["turn", "end"]);
    assert!(ran.code == 2 && ran.stderr.contains("--session"), "{ran:?}");
}

#[test]
fn a_task_of_session_scope_outlasts_turns_but_not_its_session() {
    let rig = Rig::new();
    let server = rig.start(&["--session", "s", "--scope", "session", "--", "sleep", "300"]);
    assert!(rig.join("s").is_empty());
    assert_fields!(rig.json(&["turn", "end", "--session", "s"]), {"cancelled": []});
    assert_fields!(rig.running(&server), {"status": "running"});
    assert_fields!(rig.json(&["session", "list"])[0], {"name": "s", "turn": 2, "unfinished": 1});

    assert_fields!(rig.json(&["session", "end", "s"]), {"cancelled": [server]});
    assert_fields!(rig.wait(&server), {"reason": "turn_ended"});
    assert_eq!(rig.json(&["session", "list"]), json!([]));
}

#[test]
fn session_run_gives_a_parent_its_own_session_and_leaves_nothing_behind() {
    let rig = Rig::new();
    rig.start_script(&[], "answer the operator's");
    let parent = "subvisor run --background --agent scripted 'answer mine' >&2; subvisor join --json
        subvisor run --background --scope session -- sleep 300 >&2; exit 7";
    let ran = rig.call(&["session", "run", "--", "sh", "-c", parent]);
    assert_eq!((ran.code, ran.json()["results"].as_array().unwrap().len()), (7, 1));
    assert_fields!(ran.json()["results"][0], {"result.text": "mine"});
    assert_fields!(rig.list()[2], {"status": "cancelled", "reason": "turn_ended"});
    assert_eq!(rig.call(&["session", "run", "--", "nowhere"]).code, 127);
}

#[test]
fn the_tasks_of_a_killed_parent_are_cancelled() {
    for (kills_wrapper, signal) in [(false, SIGKILL), (true, SIGKILL), (true, SIGTERM)] {
        let rig = Rig::new();
        let parent = "subvisor run --background -- sleep 300; echo $$ > pid; exec sleep 300";
        let wrapper = rig.spawn(&["session", "run", "--", "sh", "-c", parent]);
        let parent = rig.read_when_written("pid").parse().unwrap();
        rig.signal(if kills_wrapper { wrapper.id() as i32 } else { parent }, signal);
        Ran::of(wrapper);
        assert_fields!(rig.wait(id(&rig.list()[0])), {"status": "cancelled", "reason": "owner_gone"});
        eventually("nothing is left", || rig.programs().is_empty());
    }
}
