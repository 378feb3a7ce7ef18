//! The guards against loops, endless work and overspending.

use serde_json::{Value, json};

use crate::harness::Rig;
use crate::support::{assert_cancelled, assert_says, id, scripted_role};

#[test]
fn varied_work_is_left_alone() {
    let rig = Rig::new();
    let new_words: String = (1..=40).map(|n| format!("tool poll job => {}\n", "more ".repeat(n))).collect();
    for (script, calls) in [
        (r#"repeat 100 tool read {"path": "file{n}"}"#, 100),
        ("repeat 19 tool read a; tool read b; repeat 19 tool read a", 39),
        (&new_words, 40),
        (r#"repeat 40 print {"type": "tool_call", "id": "{n}", "name": "unknown_input"}"#, 40),
        ("repeat 40 tool mcp__subvisor__task_wait t-1", 40),
    ] {
        assert_fields!(rig.play(&[], script), {"status": "completed", "toolCalls": calls});
    }
}

#[test]
fn twenty_equal_calls_are_a_loop_whatever_the_order_of_their_keys() {
    let script = r#"repeat 15 tool Grep {"a": "private", "b": 2} & tool Grep {"b": 2, "a": "private"}"#;
    let task = Rig::new().play(&[], script);
    assert_cancelled(&task, "tool_loop", "Grep 20 times");
    assert_says(&task, "circuitBreaker.consecutiveThreshold is 20");
    assert!(task["toolCalls"] == 20 && !task["message"].to_string().contains("private"), "{task}");
}

#[test]
fn results_that_differ_only_in_a_timing_are_nothing_new() {
    let task = Rig::new().play(&[], "repeat 40 tool test all => failed in {n} ms");
    assert_cancelled(&task, "tool_loop", "test 20 times");
}

#[test]
fn a_cycle_is_a_loop_and_is_named() {
    let task = Rig::new().play(&[], "repeat 40 tool Edit x => saved & tool Test y => failed");
    assert_cancelled(&task, "tool_loop", "Edit → Test 20 times");
}

#[test]
fn halfway_to_a_loop_a_warning_is_logged_and_the_agent_is_told() {
    let rig = Rig::new();
    let task = rig.play(
        &["--set", "circuitBreaker.consecutiveThreshold=6"],
        "repeat 3 tool read a; receive; answer {message}",
    );
    assert!(crate::support::text(&task).contains("read 3 times"), "{task}");
    let warnings = rig.events(id(&task), "warning");
    assert_eq!(warnings.len(), 1);
    assert_says(&warnings[0], "read 3 times");
}

#[test]
fn several_events_for_one_call_id_are_one_call() {
    let script = r#"repeat 30 print {"type": "tool_call", "id": "same", "name": "read", "input": 1}"#;
    assert_fields!(Rig::new().play(&["--max-tool-calls", "2"], script), {"status": "completed", "toolCalls": 1});
}

#[test]
fn the_call_limit_holds_with_the_breaker_on_or_off_and_keeps_the_partial_answer() {
    let rig = Rig::new();
    for (breaker, input) in [("true", "{n}"), ("false", "same")] {
        let options = ["--set", &format!("circuitBreaker.enabled={breaker}")];
        let task = rig.play(&options, &format!("say half an answer; repeat 809 tool read {input}; hang"));
        assert_cancelled(&task, "max_tool_calls", "maxToolCalls is 200");
        assert_fields!(task, {"toolCalls": 200, "result.text": "half an answer\n"});
    }
}

#[test]
fn a_budget_stops_a_run_at_the_event_that_reaches_it() {
    let rig = Rig::new();
    for (cap, words) in [("maxCostUsd=1", "maxCostUsd is $1.00"), ("maxTokens=1000", "maxTokens is 1000")] {
        assert_fields!(rig.play(&["--set", cap], "repeat 9 usage 60 40 0.1"), {"status": "completed"});
        let task = rig.play(&["--set", cap], "repeat 10 usage 60 40 0.1; tool one more; hang");
        assert_cancelled(&task, "budget", words);
        assert_fields!(task, {"usage.costUsd": 1.0, "toolCalls": 0});
    }
}

#[test]
fn cost_is_the_agents_own_figure_and_else_comes_from_the_prices() {
    let rig = Rig::with(json!({
        "prices": {"acme/big": {"input": 2, "output": 10}},
        "agents": {"priced": scripted_role(json!({"model": "acme/big", "limits": {"maxCostUsd": 2}}))},
    }));
    let run = |script: &str| -> Value { rig.json(&["run", "--agent", "priced", script]) };
    let task = run(r#"print {"type": "usage", "inputTokens": 500000, "outputTokens": 100000}; hang"#);
    assert_fields!(task, {"reason": "budget", "usage.costUsd": 2.0});
    assert_fields!(run("usage 500000 100000 0.5"), {"status": "completed", "usage.costUsd": 0.5});
}

#[test]
fn a_cap_that_cannot_be_measured_is_refused() {
    let rig = Rig::new();
    for cap in ["maxCostUsd", "maxTokens"] {
        let ran = rig.call_json(&["run", "--set", &format!("{cap}=1"), "--runner", "text", "--", "cat"]);
        assert!(ran.refused("unsupported").contains(cap));
    }
    assert!(rig.list().is_empty());
}
