//! Callers do not notice that the supervisor was killed under them.

use std::io::{BufRead, BufReader, Read};

use serde_json::json;

use crate::harness::{Ran, Rig, eventually, pid, procs, until};
use crate::support::{KEEPER, ONE_AT_A_TIME, WHOLE_OUTPUT, id_of, results_of};

#[track_caller]
fn assert_passed_through(ran: Ran) {
    assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (0, WHOLE_OUTPUT, ""));
}

#[test]
fn a_foreground_run_gives_its_whole_output_and_delivers_it() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let run = rig.spawn(&[&["run"][..], &gate.command()].concat());
    gate.reached();

    rig.crash();
    gate.open();
    assert_passed_through(Ran::of(run));
    assert_eq!((gate.starts(), rig.joined(&[]).len()), (1, 0));
}

#[test]
fn a_foreground_run_starts_a_supervisor_where_no_keeper_is_left() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let run = rig.spawn(&[&["run"][..], &gate.command()].concat());
    gate.reached();

    rig.outage(&[]);
    gate.open();
    assert_passed_through(Ran::of(run));
}

#[test]
fn a_queued_foreground_run_keeps_its_three_streams() {
    let rig = Rig::with_config(ONE_AT_A_TIME);
    let gate = rig.gate("a");
    rig.start_at(&gate, &[]);
    rig.write("input", "in\n");
    let run = rig.spawn(&["run", "--stdin", "input", "--", "sh", "-c", "cat; echo err >&2"]);
    eventually("it is queued", || rig.list().len() == 2);
    rig.await_store();

    // The slot is free before its caller is back.
    rig.freeze(&[run.id() as i32]);
    rig.crash();
    gate.open();
    eventually("the first has ended", || rig.list()[0]["status"] == "completed");
    rig.thaw(&[run.id() as i32]);
    let ran = Ran::of(run);
    assert_eq!((ran.code, &*ran.stdout, &*ran.stderr), (0, "in\n", "err\n"));
}

#[test]
fn a_run_that_ends_during_an_outage_with_its_output_unread_is_completed() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    // It fills every pipe on the way to its caller, and then ends.
    let script = format!("{}; timeout 0.3 sh -c 'yes >&2 & yes'; true", gate.script);
    let run = rig.spawn(&["run", "--set", "sessionGoneTimeoutMs=10s", "--", "sh", "-c", &script]);
    gate.reached();
    let record = rig.running(&id_of(&rig.list()[0]));

    rig.freeze(&[run.id() as i32]);
    rig.outage(&[]);
    gate.open();
    let state = |field| procs::status(pid(&record[field]), "State");
    eventually("the worker has dealt with the end", || {
        state("pid").is_none() && state("workerPid").is_none_or(|state| state.starts_with('S'))
    });
    eventually("it has ended", || rig.show(&id_of(&record))["endedAt"].is_string());
    rig.thaw(&[run.id() as i32]);
    let ran = Ran::of(run).ok();
    assert_fields!(rig.show(&id_of(&record)), {"outputBytes": ran.stdout.len() + ran.stderr.len()});
    rig.assert_tidy();
}

#[test]
fn a_wait_gets_its_result_and_delivers_it() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let (id, _) = rig.start_at(&gate, &[]);
    let wait = rig.spawn_connected(&["wait", "--json", &id]);

    rig.crash();
    gate.open();
    assert_fields!(Ran::of(wait).ok().json(), {"result.text": WHOLE_OUTPUT});
    assert_eq!(rig.joined(&[]), [""; 0]);
}

#[test]
fn a_join_keeps_the_results_that_it_had_from_a_rival_and_repeats_none() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let early = rig.start(&["--", "true"]);
    eventually("it has ended", || rig.show(&early)["status"] == "completed");
    let (late, _) = rig.start_at(&gate, &[]);
    let join = rig.spawn_connected(&["join", "--json"]);
    rig.await_store();

    rig.freeze(&[join.id() as i32]);
    rig.crash();
    assert_fields!(rig.json(&["join", "--timeout", "0ms"]), {"results": []});
    rig.thaw(&[join.id() as i32]);
    gate.open();
    assert_eq!(results_of(Ran::of(join)), [early, late]);
    assert_eq!(rig.joined(&[]), [""; 0]);
}

#[test]
fn what_a_reader_had_when_it_died_with_the_supervisor_is_offered_again() {
    let rig = Rig::new();
    let early = rig.start(&["--", "true"]);
    eventually("it has ended", || rig.show(&early)["status"] == "completed");
    let gate = rig.gate("a");
    let (late, _) = rig.start_at(&gate, &[]);
    let join = rig.spawn_connected(&["join", "--json"]);
    rig.await_store();

    rig.outage(&[join.id() as i32]);
    assert_eq!(Ran::of(join).stdout, "");
    rig.list();
    gate.open();
    assert_eq!(rig.joined(&[]), [early, late]);
}

#[test]
fn a_batch_runs_and_prints_each_line_once_within_its_jobs() {
    let rig = Rig::new();
    let gates = ["a", "b", "c", "d"].map(|name| rig.gate(name));
    rig.write(
        "jobs",
        gates.each_ref().map(|gate| format!("{}\n", json!({"command": ["sh", "-c", gate.script]}))).concat(),
    );
    let batch = rig.spawn(&["batch", "--json", "--jobs", "1", "jobs"]);

    for (done, gate) in gates.iter().enumerate() {
        gate.reached();
        rig.crash();
        eventually("one runs", || {
            rig.json(&["status"])["tasks"] == json!({"running": 1, "pending": 3 - done})
        });
        gate.open();
    }
    let lines: Vec<_> =
        Ran::of(batch).ok().json_lines().iter().map(|record| record["line"].clone()).collect();
    assert_eq!(lines, [1, 2, 3, 4]);
    assert_eq!(gates.map(|gate| gate.starts()), [1; 4]);
    rig.assert_tidy();
}

#[test]
fn following_output_neither_skips_nor_repeats() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let (id, _) = rig.start_at(&gate, &[]);
    let mut follow = rig.spawn(&["output", "--follow", &id]);
    let (mut stdout, mut text) = (BufReader::new(follow.stdout.take().unwrap()), String::new());
    stdout.read_line(&mut text).unwrap();

    rig.crash();
    gate.open();
    stdout.read_to_string(&mut text).unwrap();
    assert_passed_through(Ran { stdout: text, ..Ran::of(follow) });
}

#[test]
fn a_stop_returns_once_the_tree_is_gone() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let id = rig.start(&["--", "sh", "-c", &format!("trap '' TERM; {}", gate.script)]);
    gate.reached();
    let stop = rig.spawn(&["stop", "--json", "--grace", "1h", &id]);
    eventually("it is stopping", || rig.show(&id)["status"] == "stopping");

    rig.crash();
    gate.open();
    assert_fields!(Ran::of(stop).ok().json(), {"reason": "stopped", "result.text": WHOLE_OUTPUT});
    rig.assert_tidy();
}

#[test]
fn a_message_that_was_on_its_way_arrives_once() {
    let rig = Rig::new();
    let id = rig.start(&["--agent", "scripted", "receive; say {message}; receive; say {message}; crash"]);
    let worker = pid(&rig.running(&id)["workerPid"]);
    rig.freeze(&[worker]);
    let send = rig.spawn_connected(&["send", &id, "one"]);

    rig.crash();
    rig.thaw(&[worker]);
    Ran::of(send).ok();
    rig.call(&["send", &id, "two"]).ok();
    assert_fields!(rig.wait(&id), {"result.text": "one\ntwo\n"});
}

#[test]
fn a_session_still_ends_with_its_parent() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let script = format!("subvisor run --background -- sleep 300 > id; {}", gate.script);
    let parent = rig.spawn(&["session", "run", "--", "sh", "-c", &script]);
    gate.reached();

    rig.crash();
    let id = rig.read_when_written("id");
    assert_fields!(rig.running(&id), {"status": "running"});
    gate.open();
    assert_passed_through(Ran::of(parent));
    assert_fields!(rig.wait(&id), {"reason": "turn_ended"});
}

#[test]
fn a_call_from_inside_a_task_waits_for_a_supervisor_and_starts_none() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let id =
        rig.start(&["--", "sh", "-c", &format!("{} > /dev/null; subvisor run -- echo nested", gate.script)]);
    rig.running(&id);

    rig.outage(&[]);
    gate.open();
    // It sleeps between its looks at the socket, and would start a supervisor at the first.
    let is_call = |pid: &i32| procs::arguments(*pid).get(1).is_some_and(|verb| verb == "run");
    procs::await_wakings(until("the call is made", || rig.programs().into_iter().find(is_call)), 10);
    assert!(rig.named(KEEPER).is_empty());
    assert_fields!(rig.wait(&id), {"status": "completed", "result.text": "before\nnested\n"});
    assert_fields!(rig.list()[1], {"parent": id});
}

#[test]
fn following_all_events_undoes_no_shutdown_and_goes_on_under_the_next_supervisor() {
    let rig = Rig::new();
    rig.call(&["run", "--", "true"]).ok();
    let mut follow = rig.spawn(&["events", "--json", "--follow"]);
    let mut lines = BufReader::new(follow.stdout.take().unwrap()).lines().map(Result::unwrap);
    let mut next_end = || lines.find(|line| line.contains(r#""ended""#)).unwrap();
    next_end();

    rig.call(&["shutdown"]).ok();
    procs::await_wakings(follow.id() as i32, 5);
    assert_fields!(rig.json(&["status"]), {"running": false});
    let id = rig.start(&["--", "true"]);
    assert!(next_end().contains(&id));
    rig.kill(&[follow.id() as i32]);
    follow.wait().unwrap();
}
