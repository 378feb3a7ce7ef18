//! Each tool, and its arguments.

use std::io::Write;

use serde_json::{Value, json};

use crate::harness::{Rig, eventually, until};
use crate::host::{LABEL, Server, assert_has, id_in};

fn play(script: &str) -> Value {
    json!({"prompt": script, "subagent_type": "scripted"})
}

fn with(mut arguments: Value, name: &str, value: Value) -> Value {
    arguments[name] = value;
    arguments
}

#[test]
fn the_tools_say_what_they_do_and_offer_only_roles_that_can_run() {
    let rig = Rig::with_config(
        r#"{"agents": {"here": {"runner": "text", "command": ["cat"], "description": "Echoes"},
                       "absent": {"runner": "text", "command": ["no-such-program"]}}}"#,
    );
    let listed = Server::start(&rig, "test", &[]).request("tools/list", json!({}));
    let tools = listed["tools"].as_array().unwrap();
    let reading = tools.iter().filter(|tool| tool["annotations"]["readOnlyHint"] == true);
    assert_eq!(tools.len(), 8);
    assert_eq!(
        Vec::from_iter(reading.map(|tool| &tool["name"])),
        ["task_list", "task_output", "task_wait", "task_join"]
    );
    let description = tools[0]["description"].as_str().unwrap();
    assert_has(description, "- here: Echoes");
    assert!(!description.contains("absent") && !description.contains("scripted"), "{description}");
}

#[test]
fn an_agent_runs_in_the_foreground_unless_asked_and_can_be_continued() {
    let rig = Rig::with_config(r#"{"defaultAgent": "scripted"}"#);
    let mut server = Server::start(&rig, "test", &[]);
    let first =
        server.call("agent", json!({"prompt": "checkpoint one; answer first", "description": "a job"}));
    assert!(first.starts_with(LABEL) && first.contains("Task: a job\n\nfirst\n"), "{first}");
    let second = server.call("agent", json!({"prompt": "answer after {resume}", "task_id": id_in(&first)}));
    assert!(second.contains("run=\"2\"") && second.contains("after one"), "{second}");
    assert!(!server.join().contains(LABEL));
}

#[test]
fn wrong_arguments_get_an_error_that_names_them_and_start_nothing() {
    let rig = Rig::new();
    let mut server = Server::start(&rig, "test", &[]);
    for (arguments, words) in [
        (json!({}), "`prompt` is missing"),
        (json!({"prompt": "hi"}), "`subagent_type` is missing"),
        (with(play("hang"), "subagent_type", json!("nobody")), "no role `nobody`"),
        (with(play("hang"), "timeout_ms", json!(0)), "`timeout_ms` must be a whole number of 1"),
        (with(play("hang"), "timeout_ms", json!(-1)), "`timeout_ms`"),
        (with(play("hang"), "timeout_ms", json!(1.5)), "`timeout_ms`"),
        (with(play("hang"), "timeout_ms", json!(1e300)), "timeoutMs"),
        (with(play("hang"), "run_in_background", json!("yes")), "true or false"),
        (with(play("hang"), "run_in_backgroud", json!(true)), "did you mean `run_in_background`"),
        (with(play("hang"), "scope", json!("ever")), "one of turn, session"),
        (with(play("hang"), "task_id", json!("<b>")), "no task `&lt;b>`; task_list"),
    ] {
        assert_has(&server.refusal("agent", arguments), words);
    }
    assert_eq!(rig.list(), [json!(null); 0]);
    let filled = json!({"prompt": "answer ok", "subagentType": "scripted", "task_id": "", "cwd": null});
    assert_has(&server.call("agent", filled), "status=\"completed\"");
}

#[test]
fn a_command_is_read_in_pages_listed_and_stopped() {
    let rig = Rig::new();
    let mut server = Server::start(&rig, "test", &[]);
    let id = id_in(
        &server.call("task_create", json!({"command": "echo 'héllo <b>' | cat; echo oops >&2; sleep 300"})),
    );
    assert_fields!(rig.show(&id), {"scope": "session", "kind": "command"});
    eventually("it has printed", || {
        server.call("task_output", json!({"task_id": id, "stderr": true})).contains("oops")
    });
    assert_has(
        &server.call("task_output", json!({"taskId": id, "maxBytes": 4})),
        "hél\n</background_subagent_result>\nBytes 0 to 4 of 11",
    );
    assert_has(&server.call("task_output", json!({"taskId": id, "offset": 4})), "lo &lt;b>");
    assert_has(&server.call("task_list", json!({"kind": "command"})), &format!("{id} running"));
    assert_eq!(server.call("task_list", json!({"kind": "agent"})), "No tasks.");
    assert!(!server.join().contains(&id));
    assert_has(&server.call("task_stop", json!({"taskId": id, "graceMs": 0})), "reason=\"stopped\"");
    drop(server);
    rig.assert_no_programs();
}

#[test]
fn paging_on_from_an_agents_text_gives_all_of_its_answer() {
    let rig = Rig::new();
    let mut server = Server::start(&rig, "test", &[]);
    let prompt = "say Working.; receive; answer Do not merge this.";
    let id = id_in(
        &server
            .call("agent", json!({"subagent_type": "scripted", "prompt": prompt, "run_in_background": true})),
    );
    eventually("it has spoken", || server.call("task_output", json!({"taskId": id})).contains("Working."));
    assert!(rig.json(&["output", &id]).get("isAnswer").is_none());
    rig.call(&["send", &id, "go"]).ok();
    rig.wait(&id);
    assert_fields!(rig.json(&["output", &id]), {"isAnswer": true});
    let mut page = || server.call("task_output", json!({"taskId": id, "offset": 7}));
    assert_has(&page(), "Do not merge this.");
    assert_has(&page(), "Bytes 7 to 18 of 18");
}

#[test]
fn calls_run_at_the_same_time_and_a_long_one_sends_progress() {
    let rig = Rig::new();
    let mut server = Server::start(&rig, "test", &[]);
    let id = server.background("receive; answer got {message}");
    server.meta = json!({"progressToken": "p"});
    let waiting = server.begin("task_wait", json!({"taskId": id}));
    let progress = server.message(|message| message["method"] == "notifications/progress");
    assert_fields!(progress, {"params.progressToken": "p"});
    server.meta = json!({});
    server.call("task_send", json!({"taskId": id, "message": "this"}));
    assert_has(&server.finish(waiting).unwrap(), "got this");
}

#[test]
fn cancelling_a_wait_stops_nothing_and_cancelling_a_foreground_call_does() {
    let rig = Rig::new();
    let mut server = Server::start(&rig, "test", &[]);
    let kept = server.background("receive; answer kept");
    let waits = [server.begin("task_wait", json!({"taskId": kept})), server.begin("task_join", json!({}))];
    let foreground = server.begin("agent", play("hang"));
    let stopped = until("it has started", || rig.list().get(1).cloned());
    waits.into_iter().chain([foreground]).for_each(|call| server.cancel(call));
    assert_fields!(rig.wait(stopped["id"].as_str().unwrap()), {"reason": "stopped"});
    server.call("task_send", json!({"taskId": kept, "message": "go"}));
    assert_has(&server.join(), "\nkept\n");
}

#[test]
fn a_foreground_call_near_the_hosts_limit_goes_on_in_the_background_with_no_sync_clock() {
    let rig = Rig::with_config(r#"{"background_task": {"syncPollTimeoutMs": "400ms"}}"#);
    let mut hasty = Server::start(&rig, "test", &["--host-timeout", "100ms", "--session", "hasty"]);
    let reply = hasty.call("agent", play("sleep 800ms; answer late"));
    assert_has(&reply, "goes on in the background");
    assert_fields!(rig.wait(&id_in(&reply)), {"status": "completed"});
    assert_has(&hasty.join(), "\nlate\n");

    let mut patient = Server::start(&rig, "test", &[]);
    assert_has(&patient.call("agent", play("hang")), "reason=\"sync_timeout\"");
    assert_has(&patient.call("agent", with(play("hang"), "timeout_ms", json!(600))), "reason=\"timeout\"");
}

#[test]
fn a_session_has_at_most_max_active_agents() {
    let rig = Rig::with_config(r#"{"background_task": {"maxActiveAgents": 2}}"#);
    let mut server = Server::start(&rig, "test", &[]);
    let ids = [server.background("hang"), server.background("hang")];
    assert_has(
        &server.refusal("agent", play("hang")),
        "too_many_tasks: 2 agents are unfinished, and maxActiveAgents is 2",
    );
    server.call("task_create", json!({"command": "true"}));
    server.call("task_stop", json!({"taskId": ids[0]}));
    server.background("hang");
}

#[test]
fn the_newest_revision_is_spoken_with_no_handshake() {
    let rig = Rig::new();
    let meta = json!({
        "io.modelcontextprotocol/protocolVersion": "2026-07-28",
        "io.modelcontextprotocol/clientCapabilities": {},
        "io.modelcontextprotocol/clientInfo": {"name": "claude-code", "version": "2"},
    });
    let discover = json!({"jsonrpc": "2.0", "id": 1, "method": "server/discover", "params": {"_meta": meta}});
    let call = json!({"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "task_list", "_meta": meta}});
    let replies = rig.call_with_stdin(&["mcp"], format!("{discover}\n{call}\n")).ok().json_lines();
    assert_has(&replies[0].to_string(), "2026-07-28");
    assert_eq!(replies[1]["result"]["content"][0]["text"], "No tasks.");
}

#[test]
fn half_an_emoji_costs_neither_the_reply_nor_the_join() {
    let rig = Rig::new();
    let mut server = Server::start(&rig, "test", &["--session", "s"]);
    let params =
        r#"{"name": "agent", "arguments": {"prompt": "answer cut \ud83d", "subagent_type": "scripted"}}"#;
    let call = format!(r#"{{"jsonrpc": "2.0", "id": 99, "method": "tools/call", "params": {params}}}"#);
    writeln!(server.child.stdin.as_mut().unwrap(), "{call}").unwrap();
    assert_has(&server.finish(99).unwrap(), "\ncut \u{fffd}\n");

    server.background("answer unread");
    let event = r#"{"hook_event_name": "AfterAgent", "prompt": "cut \ud83d"}"#;
    assert_fields!(rig.call_with_stdin(&["hook", "--session", "s"], event).json(), {"decision": "block"});
}

#[test]
fn a_line_that_is_no_request_gets_an_error_with_its_id_and_the_server_goes_on() {
    let rig = Rig::new();
    let mut server = Server::start(&rig, "test", &[]);
    let too_long =
        format!(r#"{{"id": 94, "method": "ping", "params": {{"a": "{}"}}}}"#, "x".repeat(64 << 20));
    for (line, code, id) in [
        ("hello", -32700, json!(null)),
        (r#"{"jsonrpc": "2.0", "method": "ping", "params": {"a": 1e999}, "id": 91}"#, -32700, json!(91)),
        (r#"{"jsonrpc": "2.0", "id": "cut", "method": "pi"#, -32700, json!("cut")),
        (r#"{"jsonrpc": "2.0", "id": 93}"#, -32600, json!(93)),
        (&too_long, -32600, json!(94)),
        ("[]", -32600, json!(null)),
    ] {
        // Neither a blank line nor a notification is ever answered.
        let unanswered = r#"{"jsonrpc": "2.0", "method": "notifications/progress", "params": {"a": 1e999}}"#;
        writeln!(server.child.stdin.as_mut().unwrap(), "\n{unanswered}\n{line}").unwrap();
        let reply = server.message(|_| true);
        assert_eq!((&reply["error"]["code"], &reply["id"]), (&json!(code), &id), "{reply}");
    }
    assert_eq!(server.call("task_list", json!({})), "No tasks.");
}
