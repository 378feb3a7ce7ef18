//! `batch`.

use nix::sys::signal::Signal::{SIGINT, SIGKILL};
use serde_json::{Value, json};

use crate::harness::{Ran, Rig, eventually};
use crate::support::{GATE, assert_cancelled, id};

fn write_jobs(rig: &Rig, lines: impl IntoIterator<Item = Value>) {
    rig.write("jobs", lines.into_iter().map(|line| format!("{line}\n")).collect::<String>());
}

fn by_line(ran: &Ran) -> Vec<Value> {
    let mut records = ran.json_lines();
    records.sort_by_key(|record| record["line"].as_u64());
    records
}

fn script(steps: &str) -> Value {
    json!({"agent": "scripted", "prompt": steps})
}

#[test]
fn each_line_gets_its_record_and_the_first_failing_line_decides_the_exit_code() {
    let rig = Rig::new();
    write_jobs(
        &rig,
        [
            json!({"command": ["sh", "-c", "echo $A; pwd"], "env": {"A": "set"}, "cwd": "/", "description": "look"}),
            json!({"command": ["sh", "-c", "sleep 0.1; exit 3"]}),
            json!({"agent": "scripted", "prompt": "hang", "timeout": "50ms", "model": "m"}),
            json!({"runner": "text", "command": ["cat"], "prompt": "echoed"}),
        ],
    );
    let ran = rig.call_json(&["batch", "jobs"]);
    let records = by_line(&ran);
    assert_eq!((ran.code, records.len()), (3, 4));
    assert_fields!(records[0], {"line": 1, "description": "look", "result.text": "set\n/\n"});
    assert_fields!(records[2], {"line": 3, "reason": "timeout", "model": "m"});
    assert_fields!(records[3], {"line": 4, "result.text": "echoed"});
    assert_fields!(rig.json(&["join"]), {"results": []});
}

#[test]
fn a_file_may_have_a_bom_crlf_blank_lines_and_comments() {
    let rig = Rig::new();
    rig.write("jobs", "\u{feff}{\"command\": [\"true\"]}\r\n\r\n# later\r\n {\"command\": [\"true\"]} ");
    let lines: Vec<_> =
        by_line(&rig.call_json(&["batch", "jobs"]).ok()).iter().map(|task| task["line"].clone()).collect();
    assert_eq!(lines, [1, 4]);
    assert_eq!(rig.call_with_stdin(&["batch", "-"], "# old\r{\"command\": [\"echo\"]}\r").ok().stdout, "\n");
    assert_eq!(rig.call_with_stdin(&["batch", "--json", "-"], "\n").ok().stdout, "");
}

#[test]
fn a_bad_line_is_named_and_nothing_starts() {
    let rig = Rig::new();
    for (line, code, cause) in [
        (r#"{"command": ["true"]"#, "invalid_input", "column 20; a task stands on one line"),
        (r#"{"command": ["true"], "env": {"A": null}}"#, "invalid_input", "`null` in `A`"),
        (r#"{"command": "ls -l"}"#, "invalid_input", "must be a list"),
        (r#"{"comand": ["true"]}"#, "invalid_input", "`comand`"),
        (r#"{"agent": "scripted"}"#, "invalid_input", "`prompt`"),
        (r#"{"command": ["true"], "timeout": 30}"#, "invalid_input", "30s"),
        (r#"{"command": ["true"], "set": {"gracems": 1}}"#, "invalid_input", "graceMs"),
        (r#"{"command": ["a\u0000"]}"#, "invalid_input", "NUL"),
        (r#"{"agent": "nobody", "prompt": "x"}"#, "unknown_role", "nobody"),
        (r#"{"runner": "text", "command": ["cat"], "maxCost": 1}"#, "unsupported", "maxCostUsd"),
    ] {
        rig.write("jobs", format!("{{\"command\": [\"true\"]}}\n\n{line}\n"));
        let message = rig.call_json(&["batch", "jobs"]).refused(code);
        assert!(message.contains("line 3") && message.contains(cause), "{message}");
    }
    assert!(rig.list().is_empty());
}

#[test]
fn jobs_is_how_many_run_at_once_of_either_kind() {
    let rig = Rig::with_limits(json!({"defaultConcurrency": 1}));
    write_jobs(&rig, [script(GATE), script(GATE), json!({"command": ["true"]}), script("answer x")]);
    let batch = rig.spawn(&["batch", "--jobs", "2", "jobs"]);
    eventually("it is accepted", || rig.list().len() == 4);
    let ids: Vec<_> = rig.list().iter().map(|task| id(task).to_owned()).collect();
    rig.assert_queue(&[&ids[0], &ids[1]], &[&ids[2], &ids[3]]);
    rig.write("go", "");
    Ran::of(batch).ok();
}

#[test]
fn a_rerun_repeats_only_what_failed() {
    let rig = Rig::new();
    let line =
        |key, test| json!({"key": key, "command": ["sh", "-c", format!("echo {key} >> runs; {test}")]});
    write_jobs(&rig, [line("a", "true"), line("b", "test -e fixed"), line("a", "true")]);
    assert_eq!(rig.call(&["batch", "--jobs", "1", "jobs"]).code, 1);
    rig.write("fixed", "");
    assert_eq!(rig.call_json(&["batch", "jobs"]).ok().json_lines().len(), 3);
    assert_eq!(rig.read_when_written("runs"), "a\nb\nb");
}

#[test]
fn the_total_budget_stops_what_runs_and_what_waits() {
    let rig = Rig::new();
    write_jobs(&rig, ["usage 1 1 0.6", "usage 1 1 0.6; hang", "answer never"].map(script));
    let ran = rig.call_json(&["batch", "--jobs", "1", "--max-cost", "1", "jobs"]);
    let records = by_line(&ran);
    assert_eq!(ran.code, 124);
    assert_fields!(records[0], {"status": "completed"});
    records[1..].iter().for_each(|task| assert_cancelled(task, "budget", "--max-cost is $1.00"));
    assert_fields!(records[2], {"startedAt": null});
}

#[test]
fn a_total_budget_that_cannot_be_measured_is_refused() {
    let rig = Rig::new();
    write_jobs(&rig, [json!({"runner": "text", "command": ["cat"]})]);
    rig.call_json(&["batch", "--max-cost", "1", "jobs"]).refused("unsupported");
}

#[test]
fn a_batch_that_does_not_fit_the_queue_starts_nothing() {
    let rig = Rig::with_limits(json!({"maxQueued": 1}));
    write_jobs(&rig, ["hang"; 3].map(script));
    rig.call_json(&["batch", "--jobs", "1", "jobs"]).refused("queue_full");
    assert!(rig.list().is_empty());
}

#[test]
fn an_interrupted_or_killed_batch_takes_all_its_tasks_with_it() {
    for (signal, reason) in [(SIGINT, "stopped"), (SIGKILL, "owner_gone")] {
        let rig = Rig::new();
        write_jobs(&rig, ["crash", "hang", "hang", "hang"].map(script));
        let mut batch = rig.spawn(&["batch", "--json", "--jobs", "1", "jobs"]);
        std::io::Read::read_exact(batch.stdout.as_mut().unwrap(), &mut [0]).unwrap();
        rig.signal(batch.id() as i32, signal);
        Ran::of(batch);
        let tasks: Vec<_> = rig.list().iter().map(|task| rig.wait(id(task))).collect();
        tasks[1..].iter().for_each(|task| assert_fields!(task, {"reason": reason}));
        assert_fields!(tasks[3], {"startedAt": null});
        rig.assert_no_programs();
    }
}

#[test]
fn numbers_are_passed_on_as_they_were_written() {
    let rig = Rig::new();
    let line = |version| format!(r#"{{"command": ["echo", {version}, 1e3], "key": {version}}}"#);
    rig.write("jobs", ["3.1", "3.10"].map(line).join("\n"));
    assert_eq!(rig.call(&["batch", "--jobs", "1", "jobs"]).ok().stdout, "3.1 1e3\n3.10 1e3\n");
}

#[test]
fn stdin_is_not_given_out_twice() {
    let rig = Rig::new();
    let line = json!({"command": ["cat"], "stdin": "-"});
    write_jobs(&rig, [line.clone(), line.clone()]);
    for (file, number) in [("jobs", 2), ("-", 1)] {
        let message =
            rig.call_with_stdin(&["batch", "--json", file], line.to_string()).refused("invalid_input");
        assert!(message.starts_with(&format!("line {number}: `-` can be read only once")), "{message}");
    }
}

#[test]
fn a_short_file_that_asks_for_too_much_is_refused_at_the_line_where_it_does() {
    let rig = Rig::with(json!({"agents": {"scripted": {"instructions": "#".repeat(3 << 20)}}}));
    std::fs::File::create(rig.path("large")).unwrap().set_len(30 << 20).unwrap();
    for (line, count, code, cause) in [
        (json!({"command": ["true"], "stdin": "large"}), 100, "too_large", "line 3: the `stdin` files"),
        (script("x"), 1000, "too_large", "line 171: the tasks' copies"),
        (script("x"), 20_000, "queue_full", "20000 tasks, and maxQueued is 10000"),
    ] {
        write_jobs(&rig, vec![line; count]);
        let message = rig.call_json(&["batch", "jobs"]).refused(code);
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_batch_larger_than_the_queue_is_taken_only_if_its_keys_are_known() {
    let rig = Rig::with_limits(json!({"maxQueued": 1, "maxRunning": 1}));
    let run = |count: u32| {
        write_jobs(&rig, (0..count).map(|key| json!({"command": ["true"], "key": key})));
        rig.call_json(&["batch", "jobs"])
    };
    assert!(run(6).refused("queue_full").contains("the batch has 6 tasks"));
    for count in [2, 4, 6] {
        assert_eq!(run(count).ok().json_lines().len(), count as usize);
    }
}

#[test]
fn planning_takes_no_longer_than_in_proportion_to_the_arguments() {
    let rig = Rig::new();
    let mut env: serde_json::Map<_, _> = (0..20_000).map(|n| (format!("A{n}"), json!(""))).collect();
    env.insert("A_KEY".into(), json!("secret-value"));
    let mut command = vec![String::from("true"); 20_000];
    command.push("secret-value".repeat(200_000));
    write_jobs(&rig, [json!({"runner": "text", "command": command, "env": env})]);
    assert_fields!(rig.shell("timeout -k 1 20 subvisor batch --json jobs").json(), {"reason": "spawn_failed"});
}

#[test]
fn a_batch_far_beyond_the_queue_is_refused_before_its_tasks_are_built() {
    let rig = Rig::new();
    rig.write("jobs", "{\"prompt\":\"\"}\n".repeat(300_000));
    let supervisor = rig.json(&["restart"])["pid"].as_i64().unwrap() as i32;
    // Building them would take over 100 MB on either side.
    let message = rig.shell("ulimit -d 50000; subvisor batch --json jobs").refused("queue_full");
    assert!(message.contains("300000 tasks"), "{message}");
    let peak = crate::harness::procs::status(supervisor, "VmHWM").unwrap();
    assert!(peak.trim_end_matches("kB").trim().parse::<u64>().unwrap() < 50_000, "{peak}");
}

#[test]
fn a_rerun_says_how_many_lines_did_not_run_again() {
    let rig = Rig::new();
    write_jobs(&rig, ["true", "false"].map(|program| json!({"command": [program], "key": program})));
    for ending in ["1 failed\n", "1 failed; 1 had a known key, and did not run again\n"] {
        let ran = rig.call(&["batch", "jobs"]);
        assert!(ran.stderr.ends_with(ending), "{ran:?}");
    }
}
