//! The runners of real agent CLIs, on streams that `scripts/real-agents --record` saved.

use serde_json::{Value, json};

use crate::harness::Rig;
use crate::support::{assert_says, id};

const ANSWER: &str = "The final answer is 42.";
const CLIS: [&str; 4] = ["claude", "codex", "opencode", "gemini"];
const ALL: [&str; 7] = ["claude", "codex", "opencode", "gemini", "claude-acp", "codex-acp", "gemini-acp"];
/// Keeps its arguments and stdin, and prints what the real program printed.
const PLAYER: &str = r#"printf '%s\n' "$@" > argv; cat "$STREAM"; cat > stdin"#;

fn recording(agent: &str, name: &str) -> String {
    format!("{}/../tests/recordings/{agent}/{name}.jsonl", env!("CARGO_MANIFEST_DIR"))
}

fn recorded(agent: &str, name: &str) -> Vec<Value> {
    let lines = std::fs::read_to_string(recording(agent, name)).unwrap();
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn stream(agent: &str, name: &str) -> String {
    format!("STREAM={}", recording(agent, name))
}

/// A rig in which `agent` is the player, with these further fields in its role.
fn rig(agent: &str, mut role: Value) -> Rig {
    role["runner"] = json!(if agent.ends_with("-acp") { "acp" } else { agent });
    role["command"] = json!(["sh", "-c", PLAYER, agent]);
    // An ACP agent's replies answer the requests that it got when it was recorded.
    if agent == "gemini-acp" {
        role["model"] = json!("gemini-2.5-flash");
    }
    Rig::with(json!({"agents": {agent: role}, "background_task": {"graceMs": "200ms", "maxRetries": 0}}))
}

fn replay(rig: &Rig, agent: &str, case: &str, options: &[&str]) -> Value {
    let stream = stream(agent, &format!("{case}.1"));
    rig.json(&[&["run", "--agent", agent, "--env", &stream], options, &["Find the MANGO."]].concat())
}

fn play(rig: &Rig, agent: &str, lines: &[Value]) -> Value {
    let stream = rig.write("stream", lines.iter().map(|line| format!("{line}\n")).collect::<String>());
    rig.json(&["run", "--agent", agent, "--env", &format!("STREAM={}", stream.display()), "Go."])
}

fn read(rig: &Rig, name: &str) -> String {
    std::fs::read_to_string(rig.path(name)).unwrap()
}

#[test]
fn the_result_is_the_last_answer_and_calls_and_tokens_count_once() {
    for agent in ALL {
        let task = replay(&rig(agent, json!({})), agent, "two_tools", &["--permissions", "full"]);
        assert_fields!(task, {
            "role": agent, "status": "completed", "result.text": ANSWER, "toolCalls": 2, "deniedTools": [],
            "usage.inputTokens": 3000, "usage.outputTokens": 150,
        });
        let knows_its_cost = ["claude", "opencode", "claude-acp"].contains(&agent);
        assert_eq!(task["usage"]["costUsd"].is_number(), knows_its_cost, "{task}");
    }
}

#[test]
fn the_prompt_is_on_stdin_and_model_instructions_and_args_reach_the_program() {
    for agent in CLIS {
        let rig =
            rig(agent, json!({"model": "acme/large", "instructions": "Be brief.", "args": ["--own-flag"]}));
        replay(&rig, agent, "two_tools", &[]);
        let (argv, stdin) = (read(&rig, "argv"), read(&rig, "stdin"));
        assert!(stdin.contains("Find the MANGO.") && !argv.contains("MANGO"), "{agent}: {argv}{stdin}");
        assert!(argv.contains("--model\nacme/large\n") && argv.contains("--own-flag\n"), "{agent}: {argv}");
        assert!((argv + &stdin).contains("Be brief."), "{agent}");
    }
}

#[test]
fn default_permissions_add_no_flag_that_widens_the_users_settings() {
    for agent in CLIS {
        let rig = rig(agent, json!({}));
        replay(&rig, agent, "two_tools", &[]);
        let argv = read(&rig, "argv");
        assert!(
            ["--permission", "--sandbox", "--approval", "--auto", "--agent"]
                .iter()
                .all(|flag| !argv.contains(flag)),
            "{argv}"
        );
    }
}

#[test]
fn a_loop_is_seen_although_each_calls_description_differs() {
    for agent in ALL {
        let options = ["--permissions", "full", "--set", "circuitBreaker.consecutiveThreshold=5"];
        assert_fields!(replay(&rig(agent, json!({})), agent, "loop", &options), {"role": agent, "reason": "tool_loop"});
    }
}

#[test]
fn a_wrong_key_is_an_error_and_a_rate_limit_goes_to_the_fallback() {
    for agent in ALL {
        let rig = rig(agent, json!({"fallback": ["scripted"]}));
        let run = |case| {
            let stream = stream(agent, &format!("{case}.1"));
            rig.json(&["run", "--agent", agent, "--permissions", "full", "--env", &stream, "answer Instead."])
        };
        assert_fields!(run("wrong_key"), {"role": agent, "status": "failed", "reason": "agent_error", "attempt": 1});
        assert_fields!(run("fallback"), {"role": "scripted", "attempt": 2, "result.text": "Instead."});
    }
}

#[test]
fn denied_tools_are_named_in_the_record_and_for_a_model() {
    for agent in ["claude", "opencode", "gemini", "claude-acp", "gemini-acp"] {
        let rig = rig(agent, json!({"permissions": "read-only"}));
        let id = rig.start(&["--agent", agent, "--env", &stream(agent, "read_only.1"), "Write."]);
        assert!(rig.call(&["join"]).ok().stdout.contains("\nDenied tools: "), "{agent}");
        assert_eq!(rig.show(&id)["deniedTools"].as_array().unwrap().len(), 2, "{agent}");
    }
}

#[test]
fn calls_that_codex_hides_are_read_from_its_rollout_file() {
    let rig = rig("codex", json!({}));
    let first_line = std::fs::read_to_string(recording("codex", "denied_loop.1")).unwrap();
    let thread =
        serde_json::from_str::<Value>(first_line.lines().next().unwrap()).unwrap()["thread_id"].take();
    let day = rig.path(".codex/sessions/2027/01/02");
    std::fs::create_dir_all(&day).unwrap();
    let rollout = day.join(format!("rollout-2027-01-02T10-00-00-{}.jsonl", thread.as_str().unwrap()));
    std::fs::copy(recording("codex", "denied_loop.rollout"), rollout).unwrap();

    let task = replay(&rig, "codex", "denied_loop", &["--set", "circuitBreaker.consecutiveThreshold=5"]);
    assert_fields!(task, {"reason": "tool_loop", "toolCalls": 5, "deniedTools": ["exec_command"]});
}

#[test]
fn the_calls_and_tokens_of_codexs_own_subagents_count_and_waiting_for_one_is_no_loop() {
    let rig = rig("codex", json!({}));
    std::fs::create_dir_all(rig.path(".codex/sessions/2027/01/02")).unwrap();
    let save = |thread: &str, session: &str, tools: &[&str], requests: u64| {
        let header = json!({"id": thread, "session_id": session, "subagent_history_start_ordinal": 2});
        let calls = tools.iter().enumerate().map(|(n, tool)| {
            json!({"type": "function_call", "name": tool, "arguments": "{}", "call_id": format!("{thread}{n}")})
        });
        let total = json!({"input_tokens": 1000 * requests, "output_tokens": 50 * requests});
        let tokens = json!({"type": "token_count", "info": {"total_token_usage": total}});
        let entries = [header].into_iter().chain(calls).chain([
            tokens.clone(),
            tokens,
            json!({"type": "task_complete"}),
        ]);
        let line = |(n, entry)| format!("{}\n", json!({"timestamp": "9999", "ordinal": n, "payload": entry}));
        let lines: String = entries.enumerate().map(line).collect();
        rig.write(&format!(".codex/sessions/2027/01/02/rollout-{thread}.jsonl"), lines);
    };
    save("parent", "parent", &[&["spawn_agent"], &["wait_agent"; 30][..]].concat(), 3);
    save("child", "parent", &["inherited", "read", "edit"], 4);
    save("stranger", "stranger", &["read", "edit"], 9);
    let lines = [
        json!({"type": "thread.started", "thread_id": "parent"}),
        json!({"type": "item.completed", "item": {"type": "agent_message", "text": ANSWER}}),
        json!({"type": "turn.completed", "usage": {"input_tokens": 3000, "output_tokens": 150}}),
    ];
    assert_fields!(play(&rig, "codex", &lines), {
        "status": "completed", "toolCalls": 33, "usage.inputTokens": 7000, "usage.outputTokens": 350,
    });
}

#[test]
fn the_calls_and_cost_of_opencodes_own_subagents_count_once() {
    let rig = rig("opencode", json!({}));
    std::fs::create_dir_all(rig.path(".local/share/opencode")).unwrap();
    let database = rusqlite::Connection::open(rig.path(".local/share/opencode/opencode.db")).unwrap();
    let tables = "CREATE TABLE part (id, session_id, time_created, time_updated, data);
        CREATE TABLE session (id, parent_id);
        INSERT INTO session VALUES ('child', 'parent'), ('grandchild', 'child'), ('stranger', 'other');";
    database.execute_batch(tables).unwrap();
    let step = json!({"type": "step-finish", "reason": "stop", "tokens": {"input": 1000}, "cost": 0.25});
    let call = |tool, status| json!({"type": "tool", "tool": tool, "state": {"status": status, "input": {}}});
    let (earlier_run, this_run) = (0, i64::MAX);
    let parts = [
        ("child", earlier_run, &step),
        ("child", this_run, &step),
        ("child", this_run, &call("bash", "completed")),
        ("child", this_run, &call("bash", "running")),
        ("grandchild", this_run, &step),
        ("stranger", this_run, &step),
    ];
    for (id, (session, at, data)) in parts.into_iter().enumerate() {
        let row = (id.to_string(), session, at, data.to_string());
        database.execute("INSERT INTO part VALUES (?1, ?2, ?3, ?3, ?4)", row).unwrap();
    }
    let line = |kind, part| json!({"type": kind, "sessionID": "parent", "part": part});
    let delegation = line("tool_use", call("task", "completed"));
    let lines =
        [delegation.clone(), delegation, line("text", json!({"text": ANSWER})), line("step_finish", step)];
    assert_fields!(play(&rig, "opencode", &lines), {
        "result.text": ANSWER, "toolCalls": 2, "usage.inputTokens": 3000, "usage.costUsd": 0.75,
    });
}

#[test]
fn what_claude_says_while_its_background_work_runs_is_not_its_answer() {
    let rig = rig("claude", json!({}));
    let tasks = |tasks| json!({"type": "system", "subtype": "background_tasks_changed", "tasks": tasks});
    let result =
        |text| json!({"type": "result", "subtype": "success", "result": text, "queued_turn_count": 0});
    let idle = json!({"type": "system", "subtype": "session_state_changed", "state": "idle"});
    // The work may be done before the turn is, and still gets a turn of its own.
    let lines =
        [tasks(json!([{"task_id": "a"}])), tasks(json!([])), result("I will wait."), result(ANSWER), idle];
    assert_fields!(play(&rig, "claude", &lines), {"status": "completed", "result.text": ANSWER, "exitCode": 0});

    let killed = format!("echo '{}'; echo '{}'; kill -9 $$", lines[0], lines[2]);
    assert_fields!(rig.run_as("claude", &["--prompt", "Go."], &killed), {"reason": "crashed"});
    for runner in ["claude", "acp"] {
        let task =
            rig.run_as(runner, &["--prompt", "Go."], "echo off=$CLAUDE_CODE_DISABLE_BACKGROUND_TASKS >&2");
        assert_says(&task, "off=1");
    }
}

#[test]
fn a_token_cap_stops_an_acp_agent_before_its_turn_ends() {
    for agent in ["claude-acp", "codex-acp", "gemini-acp"] {
        let rig = rig(agent, json!({}));
        let lines = std::fs::read_to_string(recording(agent, "loop.1")).unwrap();
        let unfinished = rig.write("stream", &lines[..=lines.trim_end().rfind('\n').unwrap()]);
        let stream = format!("STREAM={}", unfinished.display());
        let task = rig.json(&[
            "run",
            "--agent",
            agent,
            "--env",
            &stream,
            "--set",
            "maxTokens=3000",
            "--permissions",
            "full",
            "Go.",
        ]);
        assert_fields!(task, {"role": agent, "reason": "budget"});
        // Six requests were made, of 1,000 each.
        assert!((3000..=6000).contains(&task["usage"]["inputTokens"].as_u64().unwrap()), "{task}");
    }
}

#[test]
fn an_acp_agent_that_is_being_stopped_is_allowed_nothing_more_and_is_continued_by_resuming() {
    let rig = Rig::new();
    let agent = r#"reply() { read -r line; echo "$line" >> heard; echo "{\"id\":\"$1\",\"result\":$2}"; }
        reply initialize '{"protocolVersion":1,"agentCapabilities":{"sessionCapabilities":{"resume":{}}}}'
        if [ -e asked ]; then reply session/resume {}; read -r line; echo "$line" >> heard; exit; fi
        reply session/new '{"sessionId":"s"}'
        read -r prompt; echo > asked; read -r cancel
        echo '{"id":1,"method":"session/request_permission","params":{"sessionId":"s","toolCall":{"toolCallId":"c"},
            "options":[{"optionId":"yes","name":"Yes","kind":"allow_once"}]}}' | tr -d '\n'; echo
        read -r verdict; echo "$verdict" > verdict"#;
    rig.configure(
        &json!({"agents": {"a": {"runner": "acp", "permissions": "full", "command": ["sh", "-c", agent]}}})
            .to_string(),
    );
    let task = rig.start(&["--agent", "a", "Go."]);
    rig.read_when_written("asked");
    let task = rig.json(&["stop", "--grace", "1m", &task]);
    assert!(read(&rig, "verdict").contains(r#""outcome":"cancelled""#));

    rig.json(&["continue", id(&task), "Go on."]);
    assert!(["session/resume", "Go on."].iter().all(|words| read(&rig, "heard").contains(words)));
}

#[test]
fn a_continuation_resumes_the_conversation_and_counts_only_its_own_usage() {
    for agent in ALL {
        let rig = rig(agent, json!({}));
        let first = replay(&rig, agent, "continuation", &["--permissions", "full"]);
        let (id, stream) = (first["id"].as_str().unwrap(), stream(agent, "continuation.2"));
        let second = rig.json(&["continue", "--permissions", "full", "--env", &stream, id, "And now?"]);
        assert_fields!(second, {
            "role": agent, "run": 2, "result.text": ANSWER, "toolCalls": 0, "usage.inputTokens": 1000, "usage.outputTokens": 50,
        });
        let told = read(&rig, "argv") + &read(&rig, "stdin");
        assert!(
            ["resume\n", "--session\n", "session/load"].iter().any(|way| told.contains(way)),
            "{agent}: {told}"
        );
        assert_eq!(
            second["usage"]["costUsd"].as_f64(),
            first["usage"]["costUsd"].as_f64().map(|_| 0.00321),
            "{agent}"
        );
    }
}

#[test]
fn a_cost_cap_needs_a_price_where_the_program_gives_no_cost() {
    let rig = rig("codex", json!({"model": "large"}));
    let capped =
        ["run", "--agent", "codex", "--max-cost", "0.01", "--env", &stream("codex", "two_tools.1"), "Go."];
    assert!(rig.call_json(&capped).refused("unsupported").contains("prices"));
    assert_eq!(rig.list(), [] as [Value; 0]);

    let role = json!({"model": "large", "command": ["sh", "-c", PLAYER]});
    rig.configure(
        &json!({"agents": {"codex": role}, "prices": {"large": {"input": 3, "output": 15}}}).to_string(),
    );
    assert_fields!(rig.json(&capped), {"reason": "budget", "usage.costUsd": 0.01125});
}

#[test]
fn a_success_with_no_answer_is_a_failure() {
    let streams = [
        (
            "gemini",
            r#"{"type":"error","severity":"warning","message":"Loop detected, stopping execution"}
{"type":"result","status":"success"}"#,
            "Loop detected",
        ),
        (
            "opencode",
            r#"{"type":"step_finish","sessionID":"s","part":{"reason":"tool-calls"}}"#,
            "before its answer",
        ),
        (
            "claude",
            r#"{"type":"result","subtype":"success","is_error":true,"result":"Prompt is too long"}"#,
            "too long",
        ),
        ("claude", r#"{"type":"result","subtype":"success","is_error":false,"result":""}"#, "no answer"),
    ];
    for (agent, lines, cause) in streams {
        let rig = rig(agent, json!({}));
        let stream = format!("STREAM={}", rig.write("stream", format!("{lines}\n")).display());
        let task = rig.json(&["run", "--agent", agent, "--env", &stream, "Go."]);
        assert_fields!(task, {"status": "failed", "reason": "agent_error", "exitCode": 0});
        assert!(task["message"].as_str().unwrap().contains(cause), "{task}");
    }
}

#[test]
fn an_unknown_event_is_logged_and_does_no_harm() {
    for agent in CLIS {
        let rig = rig(agent, json!({}));
        let lines = std::fs::read_to_string(recording(agent, "two_tools.1")).unwrap();
        let stream = format!(
            "STREAM={}",
            rig.write("stream", format!("{{\"type\":\"novelty\"}}\n[1]\n{lines}")).display()
        );
        let task = rig.json(&["run", "--agent", agent, "--env", &stream, "Go."]);
        assert_fields!(task, {"status": "completed", "result.text": ANSWER});
        assert!(rig.call(&["output", "--stderr", task["id"].as_str().unwrap()]).stdout.contains("novelty"));
    }
}

/// Each copy of `value` in which one part is of another type.
fn misshapen(value: &Value) -> Vec<Value> {
    let parts: Vec<String> = match value {
        Value::Object(fields) => fields.keys().map(|name| name.replace('/', "~1")).collect(),
        Value::Array(items) => (0..items.len()).map(|place| place.to_string()).collect(),
        _ => Vec::new(),
    };
    let mut copies = vec![json!([]), json!(-1)];
    for pointer in parts.iter().map(|part| format!("/{part}")) {
        for other in misshapen(value.pointer(&pointer).unwrap()) {
            let mut copy = value.clone();
            *copy.pointer_mut(&pointer).unwrap() = other;
            copies.push(copy);
        }
    }
    copies
}

#[test]
fn a_line_of_the_wrong_shape_does_not_crash_the_worker() {
    for agent in ALL {
        let mut lines = recorded(agent, "two_tools.1");
        let last = lines.pop().unwrap();
        // A reply that makes no sense would end an ACP agent's turn.
        let wrong = Vec::from_iter(lines.iter().filter(|line| line["result"].is_null()).flat_map(misshapen));
        let limits = json!({"maxToolCalls": 100_000, "circuitBreaker": {"enabled": false}});
        let task = play(&rig(agent, json!({"limits": limits})), agent, &[lines, wrong, vec![last]].concat());
        assert!(task["status"] == "completed" || task["reason"] == "agent_error", "{task}");
    }
}

#[test]
fn an_acp_calls_result_is_kept_whole_and_masked_whatever_its_id() {
    let rig = rig("claude-acp", json!({"env": {"MY_TOKEN": "dummy-abcdef1ghijklmnop"}}));
    let mut lines = recorded("claude-acp", "two_tools.1");
    let update = json!({"sessionUpdate": "tool_call_update", "toolCallId": "1", "status": "completed",
        "rawOutput": "11 failed; dummy-abcdef1ghijklmnop"});
    lines.insert(lines.len() - 1, json!({"method": "session/update", "params": {"update": update}}));
    let task = play(&rig, "claude-acp", &lines);
    let transcript = rig.call(&["events", id(&task)]).ok().stdout;
    assert!(transcript.contains("11 failed; ***"), "{transcript}");
}

#[test]
fn a_stream_that_cannot_be_read_fails_with_the_version_and_the_end_of_stderr() {
    let program =
        r#"if [ "$1" = --version ]; then echo 9.9.9; else echo Hello; echo 'unknown flag' >&2; exit 2; fi"#;
    let rig = Rig::with(json!({"agents": {"claude": {"command": ["./claude"]}}}));
    rig.write("script", format!("#!/bin/sh\n{program}"));
    rig.shell("install script claude").ok();
    let task = rig.json(&["run", "--agent", "claude", "Go."]);
    assert_fields!(task, {"status": "failed", "reason": "crashed", "exitCode": 2});
    let message = task["message"].as_str().unwrap();
    assert!(message.contains("9.9.9") && message.contains("unknown flag"), "{message}");
}

#[test]
fn a_wrapper_whose_stream_cannot_be_read_is_not_run_again() {
    let rig = Rig::new();
    let task = rig.run_as("claude", &["--prompt", "Go."], "echo once >> work; echo Hello; echo broken >&2");
    assert_says(&task, "its stderr ends: broken");
    assert_eq!(read(&rig, "work"), "once\n");
}

#[test]
fn a_missing_program_says_how_to_install_it() {
    let rig = Rig::new();
    for (agent, package) in CLIS.into_iter().zip([
        "@anthropic-ai/claude-code",
        "@openai/codex",
        "opencode-ai",
        "@google/gemini-cli",
    ]) {
        let ran = rig.call(&["run", "--agent", agent, "--env", "PATH=/nowhere", "Go."]);
        assert!(ran.code == 127 && ran.stderr.contains(&format!("npm install -g {package}")), "{ran:?}");
    }
}

#[test]
fn opencode_is_retried_also_on_a_resumed_conversation_and_counts_calls_that_share_an_id() {
    let rig = rig("opencode", json!({"limits": {"maxRetries": 2, "retryDelayMs": "1ms"}}));
    assert_fields!(replay(&rig, "opencode", "fallback", &[]), {"reason": "rate_limited", "attempt": 3});

    let lines = std::fs::read_to_string(recording("opencode", "two_tools.1")).unwrap();
    let same_id = lines.replace(r#""callID":"#, r#""callID":"call_0","was":"#);
    let stream = format!("STREAM={}", rig.write("stream", same_id).display());
    assert_fields!(rig.json(&["run", "--agent", "opencode", "--env", &stream, "Go."]), {"toolCalls": 2});
}

#[test]
fn interleaved_lines_of_claudes_subagents_count_each_message_once() {
    let rig = rig("claude", json!({}));
    let block = |id| json!({"type": "assistant", "parent_tool_use_id": "t", "message": {"id": id, "usage": {"input_tokens": 1000}}});
    let lines = ["a", "b", "a", "b"].map(|id| format!("{}\n", block(id))).concat();
    let result = json!({"type": "result", "subtype": "success", "result": "Done."});
    let stream = format!("STREAM={}", rig.write("stream", format!("{lines}{result}\n")).display());
    assert_fields!(rig.json(&["run", "--agent", "claude", "--env", &stream, "Go."]), {"usage.inputTokens": 2000});
}

#[test]
fn gemini_is_retried_afresh_where_its_first_request_left_nothing_to_resume() {
    let rig = rig("gemini", json!({"limits": {"maxRetries": 1, "retryDelayMs": "1ms"}}));
    assert_fields!(replay(&rig, "gemini", "fallback", &[]), {"reason": "rate_limited", "attempt": 2});
    assert!(!read(&rig, "argv").contains("--resume"));
}
