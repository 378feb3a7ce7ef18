//! A foreground `run` behaves like the command itself, and owns it.

use std::io::Write;
use std::process::Stdio;

use nix::sys::signal::Signal::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM};

use crate::harness::{Ran, Rig, eventually, procs};
use crate::support::{DEAF, GATE, next_line, numbers};

#[test]
fn both_streams_arrive_whole_however_little_is_stored() {
    let rig = Rig::new();
    let ran = rig.run_sh(&["--set", "maxOutputBytes=1KiB"], "seq 300000 >&2 & seq 400000; wait").ok();
    assert!(ran.stdout == numbers(400_000) && ran.stderr == numbers(300_000));
}

#[test]
fn output_arrives_while_the_command_runs() {
    let rig = Rig::new();
    let mut run = rig.spawn_sh(&[], &format!("echo first; {GATE}; printf last"));
    assert_eq!(next_line(&mut run), "first");
    rig.write("go", "");
    assert_eq!(Ran::of(run).ok().stdout, "last");
}

#[test]
fn a_stalled_reader_holds_up_neither_the_stop_nor_other_tasks() {
    let rig = Rig::new();
    let run = rig.spawn(&["run", "--", "yes"]);
    let id = rig.first_task();
    rig.has_written(&id, 65_536);

    rig.run_sh(&[], "true").ok();
    assert_fields!(rig.json(&["stop", &id]), {"reason": "stopped", "stoppedBy": "term"});
    assert_eq!(rig.programs(), [run.id() as i32]);
    let ran = Ran::of(run);
    assert_eq!(ran.code, 124);
    assert_fields!(rig.show(&id), {"outputBytes": ran.stdout.len()});
}

#[test]
fn a_stalled_reader_is_not_taken_for_a_freeze_and_loses_nothing() {
    let rig = Rig::new();
    let run = rig.spawn_sh(&["--set", "sessionGoneTimeoutMs=2s"], "seq 1000000");
    rig.has_written(&rig.first_task(), 65_536);
    assert_eq!(rig.call(&["wait", "--timeout", "2200ms", &rig.first_task()]).code, 75);
    assert!(Ran::of(run).ok().stdout == numbers(1_000_000));
}

#[test]
fn an_interrupted_run_stops_its_task_before_it_exits() {
    let rig = Rig::new();
    for signal in [SIGINT, SIGTERM] {
        let mut run = rig.spawn_sh(&[], "setsid sleep 300 & echo begun; wait");
        next_line(&mut run);
        rig.signal(run.id() as i32, signal);
        let ran = Ran::of(run);
        assert!(ran.code == 124 && ran.stderr.contains("cancelled (stopped)"), "{ran:?}");
        rig.assert_no_programs();
    }
}

#[test]
fn a_second_ctrl_c_allows_no_more_grace() {
    let rig = Rig::new();
    let run = rig.spawn_sh(&["--json", "--set", "graceMs=1h"], DEAF);
    rig.read_when_written("ready");
    rig.signal(run.id() as i32, SIGINT);
    eventually("it is stopping", || rig.list()[0]["status"] == "stopping");
    // Any sooner, and it would be taken for an echo of the first.
    std::thread::sleep(std::time::Duration::from_millis(100));
    rig.signal(run.id() as i32, SIGINT);
    assert_fields!(Ran::of(run).json(), {"reason": "stopped", "stoppedBy": "kill"});
}

#[test]
fn two_signals_at_once_are_one_request_and_leave_the_grace() {
    let rig = Rig::new();
    let script = "trap 'sleep 0.2; exit' TERM; echo > ready; while :; do :; done";
    let run = rig.spawn_sh(&["--json", "--set", "graceMs=1h"], script);
    rig.read_when_written("ready");
    rig.running(&rig.first_task());
    rig.signal(run.id() as i32, SIGSTOP);
    eventually("it is suspended", || procs::is_stopped(run.id() as i32));
    [SIGINT, SIGTERM, SIGCONT].into_iter().for_each(|signal| assert!(rig.signal(run.id() as i32, signal)));
    assert_fields!(Ran::of(run).json(), {"reason": "stopped", "stoppedBy": "term"});
}

#[test]
fn the_task_of_a_killed_run_is_cancelled() {
    for signal in [SIGKILL, SIGHUP] {
        let rig = Rig::new();
        let mut run = rig.spawn_sh(&[], "setsid sleep 300 & echo begun; wait");
        next_line(&mut run);
        rig.signal(run.id() as i32, signal);
        run.wait().unwrap();
        assert_fields!(rig.wait(&rig.first_task()), {"status": "cancelled", "reason": "owner_gone"});
        rig.assert_no_programs();
    }
}

#[test]
fn a_suspended_run_keeps_its_task() {
    let rig = Rig::new();
    let mut run = rig.spawn_sh(&[], &format!("echo begun; {GATE}; echo over"));
    next_line(&mut run);
    rig.signal(run.id() as i32, SIGSTOP);
    eventually("it is suspended", || procs::is_stopped(run.id() as i32));
    rig.write("go", "");
    eventually("it completes", || rig.list()[0]["status"] == "completed");
    rig.signal(run.id() as i32, SIGCONT);
    assert_eq!(Ran::of(run).ok().stdout, "over\n");
}

#[test]
fn closing_stdout_stops_the_task_whether_it_writes_or_not() {
    for script in ["yes", "echo y; sleep 300"] {
        let rig = Rig::new();
        let mut run = rig.spawn_sh(&[], script);
        next_line(&mut run);
        drop(run.stdout.take());
        assert_eq!(Ran::of(run).code, 124, "{script}");
        rig.assert_no_programs();
    }
}

#[test]
fn a_full_stdout_is_reported_and_is_no_success() {
    let rig = Rig::new();
    let ran = rig.shell("subvisor run -- echo lost > /dev/full");
    assert!(ran.code == 125 && ran.stderr.contains("cannot write to stdout"), "{ran:?}");
}

#[test]
fn stdin_is_empty_unless_it_is_asked_for() {
    let rig = Rig::new();
    let mut run = rig.command(&["run", "--", "cat"]).stdin(Stdio::piped()).spawn().unwrap();
    let _still_open = run.stdin.take();
    assert_eq!(Ran::of(run).ok().stdout, "");
}

#[test]
fn stdin_is_passed_on_as_it_comes() {
    let rig = Rig::new();
    let mut run = rig.command(&["run", "--stdin", "-", "--", "cat"]).stdin(Stdio::piped()).spawn().unwrap();
    run.stdin.as_ref().unwrap().write_all(b"ping\n").unwrap();
    assert_eq!(next_line(&mut run), "ping");
    assert_eq!(Ran::of(run).ok().stdout, "");
}

#[test]
fn a_large_stdin_arrives_whole_and_need_not_be_read() {
    let rig = Rig::new();
    let input = numbers(200_000);
    rig.write("input", &input);
    for (source, program, printed) in [("input", "cat", &*input), ("-", "cat", &input), ("-", "true", "")] {
        let run = |mode: &[&str]| {
            rig.call_with_stdin(&[&["run", "--stdin", source], mode, &["--", program]].concat(), &*input).ok()
        };
        assert!(run(&[]).stdout == printed);
        assert_fields!(run(&["--json"]).json(), {"outputBytes": printed.len()});
        let id = run(&["--background"]).stdout;
        assert_fields!(rig.wait(id.trim()), {"status": "completed"});
        assert!(rig.call(&["output", id.trim()]).stdout == printed);
    }
}

#[test]
fn a_run_that_had_to_queue_still_gets_its_streams() {
    let rig = Rig::with_config(r#"{"background_task": {"maxRunning": 1}}"#);
    let blocker = rig.start(&["--", "sleep", "300"]);
    rig.write("input", "in\n");
    let run = rig.spawn_sh(&["--stdin", "input"], "cat; echo err >&2");
    eventually("it is queued", || rig.list().len() == 2);
    rig.call(&["stop", &blocker]).ok();
    let ran = Ran::of(run).ok();
    assert_eq!((&*ran.stdout, &*ran.stderr), ("in\n", "err\n"));
}

#[test]
fn ctrl_c_takes_a_run_out_of_the_queue() {
    let rig = Rig::with_config(r#"{"background_task": {"maxRunning": 1}}"#);
    rig.start(&["--", "sleep", "300"]);
    let run = rig.spawn_sh(&[], "true");
    eventually("it is queued", || rig.list().len() == 2);
    rig.signal(run.id() as i32, SIGINT);
    assert_ne!(Ran::of(run).code, 0);
    assert_fields!(rig.wait(rig.list()[1]["id"].as_str().unwrap()), {"status": "cancelled", "startedAt": null});
}

#[test]
fn one_sigterm_ends_a_call_and_its_tasks_although_its_reader_has_stalled() {
    let rig = Rig::new();
    let flood = r#"{"command": ["seq", "300000"], "set": {"maxResultBytes": "2MB"}}"#;
    rig.write("jobs", format!("{flood}\n{}", r#"{"command": ["sleep", "300"]}"#));
    let calls =
        [&["run", "--", "yes"][..], &["batch", "jobs"], &["run", "--runner", "text", "--", "seq", "300000"]];
    let stalled = calls.map(|args| {
        let mut call = rig.spawn(args);
        next_line(&mut call);
        call
    });
    eventually("the pipe of `yes` is full", || rig.list()[0]["outputBytes"].as_u64() > Some(100_000));
    stalled.iter().for_each(|call| assert!(rig.signal(call.id() as i32, SIGTERM)));
    for mut call in stalled {
        eventually("it exits", || call.try_wait().unwrap().is_some());
    }
    rig.assert_no_programs();
}

#[test]
fn streams_that_lead_to_one_place_keep_their_order_and_are_stored_apart() {
    let rig = Rig::new();
    // The pipe is full from the start, so all four lines are on their way together.
    let script = "head -c 65536 /dev/zero; subvisor run --stdin - -- sh -c 'while read to; do echo $to >&$to; done' 2>&1";
    let run = rig.program("sh").args(["-c", script]).stdin(Stdio::piped()).spawn().unwrap();
    let id = rig.first_task();
    for (count, stream) in (1..).zip([1, 2, 1, 2]) {
        writeln!(run.stdin.as_ref().unwrap(), "{stream}").unwrap();
        rig.has_written(&id, 2 * count);
    }
    assert_eq!(Ran::of(run).ok().stdout.trim_start_matches('\0'), "1\n2\n1\n2\n");
    assert_eq!(rig.call(&["output", "--stderr", &id]).stdout, "2\n2\n");
}

#[test]
fn a_quiet_command_whose_reader_has_left_is_stopped_with_that_as_the_cause() {
    let ran = Rig::new().shell("subvisor run -- sh -c 'echo a; exec sleep 300' | head -1");
    assert!(ran.stderr.contains("Nobody was reading"), "{}", ran.stderr);
}

#[test]
fn a_reader_that_has_had_enough_gets_no_complaint() {
    let ran = Rig::new().shell("subvisor run -- yes | head -1");
    assert_eq!((&*ran.stdout, &*ran.stderr), ("y\n", ""));
}
