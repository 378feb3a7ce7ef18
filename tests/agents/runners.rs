//! The `events` and `text` runners: what an agent is told, what its words mean, and how it is stopped.

use std::fs::File;

use serde_json::json;

use crate::harness::{Ran, Rig, until};
use crate::support::{assert_says, id, mirror_role, scripted_role, text, told};

const ANSWER: &str = r#"echo '{"type":"result","text":"fine"}'"#;

#[test]
fn an_agent_is_told_its_task_and_its_role() {
    let role =
        mirror_role(json!({"model": "acme/small", "instructions": "Be brief.", "permissions": "read-only"}));
    let rig = Rig::with(json!({"agents": {"mine": role}}));
    let task = rig.json(&["run", "--agent", "mine", "two\n\"lines\""]);
    assert_fields!(task, {"kind": "agent", "role": "mine", "model": "acme/small", "status": "completed"});
    assert_fields!(told(&task), {
        "type": "start", "taskId": task["id"], "prompt": "two\n\"lines\"", "instructions": "Be brief.",
        "model": "acme/small", "permissions": "read-only", "resume": null,
    });
    let task = rig.json(&["run", "--agent", "mine", "--model", "other", "--permissions", "edit", "go"]);
    assert_fields!(told(&task), {"model": "other", "permissions": "edit"});
}

#[test]
fn calls_and_usage_are_counted_into_the_record() {
    let task = Rig::new()
        .play(&[], r#"usage 10 2 0.25; tool a 1; tool Read {"path": "x"}; usage 5 1 0.5; answer hi"#);
    assert_fields!(task, {
        "toolCalls": 2, "lastTool": "Read", "lastToolInput": r#"{"path":"x"}"#, "result.text": "hi",
        "usage": {"inputTokens": 15, "outputTokens": 3, "costUsd": 0.75},
    });
}

#[test]
fn what_an_agent_says_decides_its_end_and_not_its_exit_code() {
    let rig = Rig::new();
    let error = r#"echo '{"type":"error","message":"no such model"}'"#;
    assert_fields!(rig.run_as("events", &[], &format!("{ANSWER}; exit 1")), {"status": "completed", "exitCode": 1});
    assert_fields!(rig.run_as("events", &[], "exit 0"), {"status": "failed", "reason": "crashed"});
    let task = rig.run_as("events", &[], &format!("{error}; {ANSWER}; exit 0"));
    assert_fields!(task, {"status": "failed", "reason": "agent_error", "exitCode": 0});
    assert_says(&task, "no such model");
}

#[test]
fn a_failed_agent_gives_its_last_text_and_never_exit_code_0() {
    let rig = Rig::new();
    for (end, code) in [("crash", 137), ("exit 0", 1), ("exit 5", 1), ("error broken", 1)] {
        let ran = rig.call(&["run", "--agent", "scripted", &format!("say early; tool a; say late; {end}")]);
        assert!(ran.code == code && ran.stdout == "late\n" && ran.stderr.contains("failed"), "{ran:?}");
    }
}

#[test]
fn an_agent_that_lingers_after_its_answer_is_ended_and_has_completed() {
    let rig = Rig::new();
    let task =
        rig.run_as("events", &["--set", "graceMs=100ms"], &format!("trap '' TERM; {ANSWER}; sleep 300"));
    assert_fields!(task, {"status": "completed", "result.text": "fine"});
    rig.assert_no_programs();
}

#[test]
fn the_result_is_the_answer_alone() {
    let task = Rig::new().play(&[], "flood 5MB; answer short");
    assert_fields!(task, {"result": {"text": "short", "truncated": false, "totalBytes": 5}});
}

#[test]
fn a_long_answer_is_cut_on_a_character_and_paging_gives_it_back_exactly() {
    let rig = Rig::new();
    let (answer, mut paged) = ("aé€😀".repeat(100_000), String::new());
    let task = rig.play(&[], &format!("say noise; answer {answer}"));
    assert_fields!(task, {"result.truncated": true, "result.totalBytes": 1_000_000});
    assert!(text(&task).len() <= 16_000 && !text(&task).contains('\u{fffd}'));
    assert!(text(&task).starts_with("aé€😀") && text(&task).ends_with("aé€😀"));
    while paged.len() < answer.len() {
        let page =
            rig.json(&["output", id(&task), "--offset", &paged.len().to_string(), "--max-bytes", "99999"]);
        paged += page["content"].as_str().unwrap();
        assert_fields!(page, {"nextOffset": paged.len()});
    }
    assert!(paged == answer);
    let foreground = rig.call_with_stdin(&["run", "--agent", "scripted", "-"], format!("answer {answer}"));
    assert!(foreground.ok().stdout == answer);
}

#[test]
fn a_large_prompt_arrives_whole_and_need_not_be_read() {
    let rig = Rig::new();
    let run = |runner, script| {
        let args = ["run", "--json", "--runner", runner, "--prompt", "-", "--", "sh", "-c", script];
        rig.call_with_stdin(&args, "x".repeat(1_000_000)).ok().json()
    };
    assert_fields!(run("text", "wc -c; cat /proc/$$/cmdline /proc/$$/environ | grep -c 'x\\{9\\}'; true"), {"result.text": "1000000\n0\n"});
    assert_fields!(run("text", "echo fine"), {"result.text": "fine\n"});
    assert_fields!(run("events", ANSWER), {"result.text": "fine"});
}

#[test]
fn other_lines_go_to_the_log_and_a_wrong_event_is_named_with_its_line() {
    let rig = Rig::new();
    let task = rig.play(
        &[],
        r#"print starting up; print {"type":"mood"}; print {"type":"result","text":7}; answer fine"#,
    );
    assert_fields!(task, {"status": "completed", "result.text": "fine"});
    let log = rig.call(&["output", "--stderr", id(&task)]).stdout;
    assert!(log.contains("starting up") && log.contains("mood"), "{log}");
    assert_says(
        &rig.events(id(&task), "warning")[0],
        "Line 3 of stdout was ignored: `text` must be a string",
    );
}

#[test]
fn events_may_end_in_crlf_or_in_nothing() {
    let script =
        r#"printf '\357\273\277{"type":"tool_call","id":1,"name":"a"}\r\n{"type":"result","text":"fine"}'"#;
    assert_fields!(Rig::new().run_as("events", &[], script), {"toolCalls": 1, "result.text": "fine"});
}

#[test]
fn a_line_over_16_mib_is_dropped_and_counted() {
    let task = Rig::new().run_as("events", &[], &format!("head -c 20000000 /dev/zero; echo; {ANSWER}"));
    assert_fields!(task, {"result.text": "fine", "droppedBytes": 20_000_000});
}

#[test]
fn an_agent_whose_answer_was_too_long_ends_with_that_cause() {
    let rig = Rig::new();
    for before in ["", r#"echo '{"type":"heartbeat"}';"#] {
        let task = rig.run_as("events", &[], &format!("{before} head -c 17000000 /dev/zero"));
        assert_fields!(task, {"reason": "crashed"});
        assert!(task["message"].as_str().unwrap().contains("a line may have 16MiB"), "{task}");
    }
}

#[test]
fn a_text_agent_answers_on_stdout_and_fails_by_its_exit_code() {
    let rig = Rig::new();
    let task = rig.run_as("text", &["--prompt", "quiet"], "tr a-z A-Z; echo aside >&2");
    assert_fields!(task, {"kind": "agent", "status": "completed", "result.text": "QUIET", "toolCalls": null});
    assert_fields!(rig.run_as("text", &[], "echo half; exit 3"), {"status": "failed", "reason": "agent_error"});
    assert_fields!(rig.run_as("text", &[], "true"), {"status": "failed", "reason": "crashed"});
}

#[test]
fn an_events_agent_is_first_asked_with_a_cancel_line() {
    let rig = Rig::new();
    let script = r#"read start; echo > ready; read -r line; echo "$line" > heard"#;
    let id = rig.start(&["--runner", "events", "--set", "graceMs=1h", "--", "sh", "-c", script]);
    rig.read_when_written("ready");
    assert_fields!(rig.json(&["stop", &id]), {"status": "cancelled", "stoppedBy": "request", "exitCode": 0});
    let heard: serde_json::Value = serde_json::from_str(&rig.read_when_written("heard")).unwrap();
    assert!(heard["type"] == "cancel" && heard["graceMs"].as_u64() > Some(3_000_000), "{heard}");
}

#[test]
fn a_text_agent_is_first_asked_with_sigint() {
    let rig = Rig::new();
    let script = "trap 'echo so far; exit' INT; echo > ready; while :; do sleep 0.02; done";
    let id = rig.start(&["--runner", "text", "--set", "graceMs=1h", "--", "sh", "-c", script]);
    rig.read_when_written("ready");
    assert_fields!(rig.json(&["stop", &id]), {"status": "cancelled", "stoppedBy": "request", "result.text": "so far\n"});
}

#[test]
fn a_deaf_agent_is_taken_up_the_whole_ladder() {
    let rig = Rig::new();
    let id = rig.start_script(&["--set", "graceMs=100ms"], "deaf; say ready; hang");
    rig.has_said(&id, "ready");
    assert_fields!(rig.json(&["stop", &id]), {"stoppedBy": "kill", "result.text": "ready\n"});
    let steps: Vec<_> = rig.events(&id, "stop_step").iter().map(|event| event["step"].clone()).collect();
    assert_eq!(steps, ["request", "term", "kill"]);
    rig.assert_no_programs();
}

#[test]
fn the_tools_of_an_agent_that_obeys_a_cancel_do_not_get_the_whole_grace() {
    let rig = Rig::new();
    let id = rig.start_script(&["--set", "graceMs=1h"], "shell trap '' TERM; echo > ready; setsid sleep 300");
    rig.read_when_written("ready");
    assert_fields!(rig.json(&["stop", &id]), {"status": "cancelled"});
    rig.assert_no_programs();
}

#[test]
fn messages_reach_a_running_agent_in_order() {
    let rig = Rig::new();
    let id = rig.start_script(&[], "receive; say {message}; receive; answer {message}");
    rig.running(&id);
    rig.call(&["send", &id, "first"]).ok();
    rig.has_said(&id, "first");
    rig.call_with_stdin(&["send", &id, "-"], "second\n\"line\"").ok();
    assert_fields!(rig.wait(&id), {"result.text": "second\n\"line\""});
    assert_eq!(rig.call(&["send", &id, "too late"]).code, 125);
}

#[test]
fn a_message_is_refused_where_the_runner_takes_none() {
    let rig = Rig::new();
    for kind in [&[][..], &["--runner", "text"]] {
        let id = rig.start(&[kind, &["--", "sleep", "300"]].concat());
        rig.running(&id);
        rig.call_json(&["send", &id, "hello"]).refused("unsupported");
    }
}

#[test]
fn a_wrong_role_or_script_is_named() {
    let rig = Rig::new();
    assert!(
        rig.call_json(&["run", "--agent", "scriptd", "x"]).refused("unknown_role").contains("`scripted`")
    );
    rig.call_json(&["run", "--agent", "scripted", " "]).refused("invalid_input");
    assert_says(&rig.play(&[], "say a; slep 1s"), "step 2");
}

#[test]
fn a_scripted_role_plays_its_instructions_whatever_the_prompt() {
    let rig = Rig::with(
        json!({"agents": {"reviewer": scripted_role(json!({"instructions": "answer no faults"}))}}),
    );
    assert_eq!(rig.call(&["run", "--agent", "reviewer", "Review the parser."]).ok().stdout, "no faults");
}

#[test]
fn a_text_agent_gets_its_role_before_the_prompt_and_in_its_environment() {
    let command = ["sh", "-c", "echo $SUBVISOR_MODEL $SUBVISOR_PERMISSIONS; cat"];
    let role = json!({"runner": "text", "command": command, "instructions": "Be brief.", "model": "m"});
    let ran = Rig::with(json!({"agents": {"mine": role}})).call(&["run", "--agent", "mine", "Why?"]);
    assert_eq!(ran.ok().stdout, "m default\nBe brief.\n\nWhy?");
}

#[test]
fn following_an_agent_gives_its_text_and_then_its_answer() {
    let rig = Rig::new();
    let id = rig.start_script(&[], "say thinking; receive; answer the answer");
    let mut follower = rig.spawn(&["output", "--follow", &id]);
    std::io::Read::read_exact(follower.stdout.as_mut().unwrap(), &mut [0; "thinking\n".len()]).unwrap();
    rig.call(&["send", &id, "go on"]).ok();
    assert_eq!(Ran::of(follower).ok().stdout, "the answer");
}

#[test]
fn an_agent_that_reads_nothing_cannot_pile_up_messages_or_block_its_stop() {
    let rig = Rig::new();
    let id = rig.start(&["--runner", "events", "--", "sleep", "300"]);
    rig.running(&id);
    let send = |bytes| rig.call_with_stdin(&["send", "--json", &id, "-"], "x".repeat(bytes));
    send(2 << 20).refused("too_large");
    (0..40).map(|_| send(100_000)).find(|ran| ran.code != 0).unwrap().refused("busy");
    assert_fields!(rig.json(&["stop", "--grace", "50ms", &id]), {"status": "cancelled"});
}

#[test]
fn following_from_the_end_of_an_agents_text_gives_all_of_its_answer() {
    let rig = Rig::new();
    let id = rig.start(&["--agent", "scripted", "say Working.; receive; answer Do not merge this."]);
    let end =
        until("it has spoken", || rig.json(&["output", &id])["nextOffset"].as_u64().filter(|&end| end > 8));
    let mut follow = rig.command(&["output", "--json", "--follow", "--offset", &end.to_string(), &id]);
    let follower = follow.stdout(File::create(rig.path("pages")).unwrap()).spawn().unwrap();
    assert!(rig.read_when_written("pages").contains("running"));
    rig.call(&["send", &id, "go"]).ok();
    Ran::of(follower).ok();
    assert!(rig.read_when_written("pages").contains("Do not merge this."));
}
