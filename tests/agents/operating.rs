//! The operator's view: `list`, `show`, `events` and `set`.

use std::process::Stdio;

use nix::sys::signal::SIGKILL;
use serde_json::{Value, json};

use crate::harness::{Rig, eventually, until};
use crate::support::{GATE, HANG, assert_cancelled, id};

fn types(events: &[Value]) -> Vec<&str> {
    events.iter().map(|event| event["type"].as_str().unwrap()).collect()
}

#[test]
fn list_sorts_sums_and_draws_the_tree() {
    let rig = Rig::new();
    let cheap = rig.start_script(&[], "usage 10 0 0.25\nshell subvisor run --description below -- sleep 300");
    let dear = id(&rig.play(&[], "usage 5 0 1.5")).to_owned();
    let below = until("the nested task runs", || {
        rig.list().into_iter().find(|task| task["parent"] == cheap && task["pid"].is_number())
    });
    let order = |args: &[&str]| {
        Vec::from_iter(
            rig.json(&[&["list"], args].concat()).as_array().unwrap().iter().map(|task| id(task).to_owned()),
        )
    };
    assert_eq!(order(&["--sort", "cost"]), [&dear, &cheap, id(&below)]);
    assert_eq!(order(&["--tree", "--sort", "tokens"]), [&cheap, id(&below), &dear]);
    let table = rig.call(&["list", "--tree"]).ok().stdout;
    assert!(
        table.contains(&format!("└ {}", id(&below)))
            && table.contains("Total: 2 running, 1 completed · $1.75 · 15 tokens"),
        "{table}"
    );
}

#[test]
fn cpu_and_memory_are_those_of_the_whole_tree() {
    let rig = Rig::new();
    // An orphan that works and ends, and a grandchild that holds 30 MB.
    let script = r#"(timeout 0.3 sh -c 'while :; do :; done' &); sh -c 'x=$(head -c 30000000 /dev/zero | tr "\0" x); sleep 300; echo $x' & wait"#;
    let task = rig.start(&["--", "sh", "-c", script]);
    let shown = until("only the sleepers are left", || {
        let shown = rig.show(&task);
        (shown["processes"]
            .as_array()?
            .iter()
            .map(|process| &process["name"])
            .eq(["sh", "sh", "sleep"].iter()))
        .then_some(shown)
    });
    assert!(shown["memoryBytes"].as_u64().unwrap() > 30_000_000, "{shown:#}");
    assert!(rig.list()[0]["memoryBytes"].as_u64().unwrap() > 30_000_000);
    let living: u64 =
        shown["processes"].as_array().unwrap().iter().map(|process| process["cpuMs"].as_u64().unwrap()).sum();
    eventually("the orphan's time counts", || rig.show(&task)["cpuMs"].as_u64().unwrap() > living);
}

#[test]
fn a_transcript_has_what_was_said_and_done_masked_and_harmless() {
    let rig = Rig::new();
    let script = "say a \x1b[2J sk-0123456789abcdef; tool Read {\"p\":\"sk-0123456789abcdef\"} => sk-0123456789abcdef; answer end";
    let task = rig.play(&["--env", "API_KEY=sk-0123456789abcdef"], script);
    let events = rig.call_json(&["events", id(&task)]).ok().json_lines();
    assert_eq!(types(&events), ["queued", "started", "text", "tool_call", "tool_result", "text", "ended"]);
    assert_fields!(events[3], {"name": "Read", "input": r#"{"p":"***"}"#});
    for args in [&["events", id(&task)][..], &["events"], &["show", id(&task)]] {
        let page = rig.call(args).ok().stdout;
        assert!(page.contains("***") && !page.contains("sk-01") && !page.contains('\x1b'), "{page}");
    }
    assert_eq!(types(rig.show(id(&task))["timeline"].as_array().unwrap()), ["queued", "started", "ended"]);
}

#[test]
fn the_text_of_a_running_agent_reaches_its_transcript() {
    let rig = Rig::new();
    let task = rig.start_script(&[], "say thinking aloud; hang");
    eventually("it is there", || rig.call(&["events", &task]).stdout.contains("│ thinking aloud"));
}

#[test]
fn a_flood_of_calls_is_counted_and_not_stored() {
    let rig = Rig::new();
    let task = rig.play(&["--max-tool-calls", "off"], "repeat 20000 tool Read {n}");
    let events = rig.call_json(&["events", id(&task)]).ok().json_lines();
    let kept =
        types(&events).iter().filter(|kind| kind.starts_with("tool_") || **kind == "text").count() as u64;
    let skipped: u64 = events.iter().filter_map(|event| event["count"].as_u64()).sum();
    assert!(kept <= 10_001, "{kept}");
    assert_eq!(kept + skipped, 40_001);
}

#[test]
fn the_timeline_of_a_guard_has_the_cause_and_then_each_step() {
    let rig = Rig::new();
    let task = rig.play(&["--max-tool-calls", "1", "--set", "graceMs=100ms"], "deaf; tool Read; hang");
    let timeline = rig.show(id(&task))["timeline"].take();
    let steps = timeline.as_array().unwrap().iter().map(|event| event.get("step").unwrap_or(&event["type"]));
    assert_eq!(Vec::from_iter(steps), ["queued", "started", "stopping", "request", "term", "kill", "ended"]);
}

#[test]
fn followed_events_have_no_gap_across_a_crash_and_a_stalled_reader_holds_up_nothing() {
    let rig = Rig::new();
    let log = std::fs::File::create(rig.path("followed")).unwrap();
    let mut readers = [Stdio::from(log), Stdio::piped()]
        .map(|out| rig.command(&["events", "--follow", "--json"]).stdout(out).spawn().unwrap());
    let wide = format!("repeat 100 tool Read {{n}}{}", "x".repeat(400));
    let task = rig.start_script(&["--max-tool-calls", "off"], &format!("{wide}\n{GATE}\n{wide}"));
    eventually("it waits", || rig.show(&task)["lastTool"] == "shell");
    rig.signal(rig.supervisor(), SIGKILL);
    rig.call(&["list"]).ok();
    rig.write("go", "");
    assert_fields!(rig.wait(&task), {"status": "completed"});
    let followed = until("the end is logged", || {
        std::fs::read_to_string(rig.path("followed"))
            .ok()
            .filter(|log| log.contains("\"ended\"") && log.ends_with('\n'))
    });
    let events: Vec<Value> = followed.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(events.iter().zip(1..).all(|(event, seq)| event["seq"] == seq));
    assert_eq!(types(&events).iter().filter(|kind| **kind == "tool_call").count(), 201);
    readers.iter_mut().for_each(|reader| drop((reader.kill(), reader.wait())));
}

#[test]
fn set_spares_a_task_from_its_clock_and_its_guards_also_across_a_crash() {
    let rig = Rig::new();
    let script = format!("{GATE}\nrepeat 30 tool Read same & usage 1 1 0.1");
    let task = rig.start_script(&["--timeout", "10m", "--max-tool-calls", "5", "--max-cost", "1"], &script);
    let before = rig.running(&task);
    let after = rig.json(&[
        "set",
        &task,
        "timeoutMs=2h",
        "maxToolCalls=50",
        "maxCostUsd=off",
        "circuitBreaker.enabled=false",
    ]);
    assert!(after["deadlineAt"].as_str() > before["deadlineAt"].as_str(), "{after:#}");
    rig.signal(rig.supervisor(), SIGKILL);
    assert_fields!(rig.json(&["set", &task, "timeoutMs=off"]), {"deadlineAt": null});
    rig.write("go", "");
    assert_fields!(rig.wait(&task), {"status": "completed", "toolCalls": 31});
    assert_eq!(rig.events(&task, "limit_set").len(), 5);
}

#[test]
fn a_limit_that_a_task_is_past_stops_it() {
    let rig = Rig::new();
    for (setting, reason) in [
        ("timeoutMs=1ms", "timeout"),
        ("staleTimeoutMs=1ms", "stale"),
        ("maxToolCalls=2", "max_tool_calls"),
        ("maxCostUsd=0.5", "budget"),
    ] {
        let task = rig.start_script(&[], "tool A; tool B; usage 1 1 0.5; hang");
        eventually("it has spent", || rig.show(&task)["usage"]["costUsd"] == json!(0.5));
        rig.call(&["set", &task, setting]).ok();
        assert_cancelled(&rig.wait(&task), reason, setting.split('=').next().unwrap());
    }
}

#[test]
fn a_shorter_heartbeat_is_not_held_against_the_time_before_it() {
    let rig = Rig::new();
    let task = rig.start(&["--", "sleep", "300"]);
    rig.call(&["run", "--", "sleep", "1"]).ok();
    rig.call(&["set", &task, "sessionGoneTimeoutMs=1s"]).ok();
    rig.call(&["run", "--", "sleep", "1.2"]).ok();
    assert_fields!(rig.show(&task), {"status": "running"});
    rig.call(&["inject", &task, "freeze-worker"]).ok();
    assert_fields!(rig.wait(&task), {"reason": "session_gone"});
}

#[test]
fn set_refuses_what_would_not_hold_and_anyone_but_the_operator() {
    let rig = Rig::new();
    let task = rig.start(&[&["--session", "own"], &HANG[..]].concat());
    let silent = rig.start(&["--runner", "text", "--", "sleep", "300"]);
    let claude = rig.start(&["--max-cost", "1", "--runner", "claude", "--", "sh", "-c", "sleep 300"]);
    [&task, &silent, &claude].into_iter().for_each(|id| drop(rig.running(id)));
    rig.call_json(&["set", "--session", "own", &task, "timeoutMs=2h"]).refused("not_permitted");
    assert!(
        rig.call(&["run", "--", "subvisor", "set", "--json", &task, "timeoutMs=2h"])
            .stdout
            .contains("not_permitted")
    );
    rig.call_json(&["set", &task, "timeoutMs=2h", "maxOutputBytes=1MiB"]).refused("unsupported");
    assert_fields!(rig.show(&task), {"limits.timeoutMs": 3_600_000});
    rig.call_json(&["set", &silent, "maxCostUsd=1"]).refused("unsupported");
    assert!(
        rig.call_json(&["set", &claude, "maxCostUsd=2"])
            .refused("unsupported")
            .contains("given its cap at the start")
    );
    assert_eq!(rig.call(&["set", &task, "maxRunning=2"]).code, 2);
    rig.call(&["stop", "--grace", "0", "--all"]).ok();
    rig.call_json(&["set", &task, "timeoutMs=2h"]).refused("invalid_input");
}
