//! Where a turn ends.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::{Ran, Rig};
use crate::host::{LABEL, Server, assert_has, event, id_in};

const HASTY: [&str; 2] = ["--host-timeout", "600ms"];

fn with(name: &str, field: &str, value: &str) -> Value {
    let mut event = event(name);
    event[field] = json!(value);
    event
}

#[test]
fn a_final_answer_waits_for_a_result_and_is_blocked_until_the_join() {
    for end in ["Stop", "AfterAgent"] {
        let rig = Rig::new();
        let mut server = Server::start(&rig, "test", &[]);
        let id = server.background("sleep 200ms; answer secret words");
        let reason = rig.hook(&[], event(end)).unwrap();
        assert!(
            reason.contains(&format!("Ended: {id}"))
                && reason.contains("task_join")
                && !reason.contains("secret"),
            "{reason}"
        );
        assert_has(&server.join(), "secret words");
        assert_eq!(rig.hook(&[], event(end)), None);
        assert_fields!(rig.json(&["session", "list"])[0], {"turn": 2});
    }
}

#[test]
fn a_parent_that_keeps_ignoring_the_join_loses_its_tasks() {
    let rig = Rig::with_config(r#"{"background_task": {"maxJoinRounds": 2}}"#);
    let mut server = Server::start(&rig, "test", &[]);
    let lasting = id_in(&server.call("task_create", json!({"command": "sleep 300"})));
    let id = server.background("hang");
    assert_has(&rig.hook(&HASTY, event("Stop")).unwrap(), &format!("Still running: {id}"));
    // A join that gives up was not ignoring it.
    server.call("task_join", json!({"timeoutMs": 0}));
    rig.wait(&server.background("answer unread"));
    let blocks: Vec<_> = (0..3).map(|_| rig.hook(&[], event("Stop")).is_some()).collect();
    assert_eq!(blocks, [true, true, false]);
    assert_fields!(rig.wait(&id), {"reason": "turn_ended"});
    assert_fields!(rig.show(&lasting), {"status": "running"});
    assert!(!server.join().contains(LABEL));
}

#[test]
fn a_new_request_or_an_interrupt_ends_the_turn() {
    let rig = Rig::new();
    let mut server = Server::start(&rig, "test", &[]);
    for ending in [
        with("UserPromptSubmit", "prompt_id", "one"),
        with("UserPromptSubmit", "turn_id", "two"),
        with("PreToolUse", "prompt_id", "unannounced"),
        with("BeforeAgent", "prompt", "next"),
        with("SessionStart", "source", "clear"),
        event("Interrupt"),
        event("StopFailure"),
    ] {
        let id = server.background("hang");
        assert_eq!(rig.hook(&[], ending), None);
        assert_fields!(rig.wait(&id), {"reason": "turn_ended"});
    }
    assert!(!server.join().contains(LABEL));
}

#[test]
fn what_happens_in_the_middle_of_a_turn_cancels_nothing() {
    let rig = Rig::new();
    let mut server = Server::start(&rig, "test", &[]);
    rig.hook(&[], with("UserPromptSubmit", "prompt_id", "one"));
    let id = server.background("hang");
    let reason = rig.hook(&HASTY, event("AfterAgent")).unwrap();
    for harmless in [
        with("UserPromptSubmit", "prompt_id", "one"),
        with("PreToolUse", "prompt_id", "one"),
        json!({"hook_event_name": "UserPromptSubmit", "prompt_id": "woken", "prompt": "<task-notification>"}),
        with("PreToolUse", "prompt_id", "woken"),
        with("UserPromptSubmit", "agent_id", "its own subagent"),
        with("BeforeAgent", "prompt", &reason),
        with("SessionStart", "source", "compact"),
        event("SubagentStop"),
    ] {
        assert_eq!(rig.hook(&[], harmless.clone()), None);
        assert_eq!(rig.show(&id)["status"], "running", "{harmless}");
    }
}

#[test]
fn a_hook_that_fails_never_blocks_its_host() {
    let rig = Rig::new();
    let not_a_folder = rig.write("file", "");
    let stop = event("Stop").to_string();
    for (options, input) in [
        (&[][..], "not json"),
        (&[], ""),
        (&["--no-such-flag"], &stop),
        (&["--home", not_a_folder.to_str().unwrap()], &stop),
    ] {
        let ran = rig.call_with_stdin(&[&["hook"], options].concat(), input).ok();
        assert!(ran.stdout.is_empty() && ran.stderr.starts_with("subvisor: "), "{ran:?}");
    }
}

#[test]
fn a_waiting_hook_rides_out_a_crash_of_the_supervisor() {
    let rig = Rig::new();
    let mut server = Server::start(&rig, "test", &[]);
    let id = server.background("receive; answer done");
    let mut hook = rig.command(&["hook"]).stdin(Stdio::piped()).spawn().unwrap();
    hook.stdin.take().unwrap().write_all(event("Stop").to_string().as_bytes()).unwrap();
    rig.signal(rig.supervisor(), nix::sys::signal::SIGKILL);
    server.call("task_send", json!({"taskId": id, "message": "go"}));
    assert_has(&Ran::of(hook).ok().stdout, &format!("Ended: {id}"));
    assert_has(&server.join(), "\ndone\n");
}

#[test]
fn a_join_that_outlives_its_turn_gives_nothing_of_it() {
    let rig = Rig::new();
    let mut server = Server::start(&rig, "test", &[]);
    rig.wait(&server.background("answer early"));
    server.background("hang");
    let join = server.begin("task_join", json!({}));
    let blocks_at_once = || rig.hook(&HASTY, event("Stop")).is_some_and(|reason| reason.contains("Ended"));
    crate::harness::eventually("the join holds the result", || !blocks_at_once());
    rig.hook(&[], event("BeforeAgent"));
    let reply = server.finish(join).unwrap();
    assert!(reply.contains("The turn ended") && !reply.contains("early"), "{reply}");
}
