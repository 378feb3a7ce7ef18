//! Nothing that a task started outlives it.

use std::time::Duration;

use nix::libc::{SYS_kill, SYS_pidfd_open, SYS_pidfd_send_signal};
use nix::sys::signal::Signal::{SIGKILL, SIGSTOP};

use crate::harness::{Ran, Rig, eventually, pid, procs};
use crate::support::{DEAF, time};

#[test]
fn stop_kills_a_grandchild_in_its_own_session() {
    let rig = Rig::new();
    let id = rig.start_sh(&[], "(setsid sh -c 'echo $$ > pid; exec sleep 300' &); sleep 300");
    let grandchild = rig.read_when_written("pid").parse().unwrap();
    assert!(rig.programs().contains(&grandchild));

    assert_fields!(rig.json(&["stop", &id]), {"status": "cancelled", "reason": "stopped", "survivors": []});
    rig.assert_no_programs();
}

#[test]
fn stop_kills_a_deaf_daemon_with_no_environment_and_no_streams() {
    let rig = Rig::new();
    rig.write("daemon", DEAF);
    let id = rig.start_sh(&[], "(env -i setsid sh daemon <&- >&- 2>&- &); sleep 300");
    rig.read_when_written("ready");

    assert_fields!(rig.json(&["stop", "--grace", "50ms", &id]), {"stoppedBy": "kill", "survivors": []});
    rig.assert_no_programs();
}

#[test]
fn stop_catches_a_tree_that_keeps_moving_to_new_pids() {
    let rig = Rig::new();
    rig.write("hop", "trap '' TERM; echo > ready; [ $1 -gt 0 ] && setsid sh hop $(($1 - 1)) &");
    let id = rig.start_sh(&[], "sh hop 20000; sleep 300");
    rig.read_when_written("ready");

    assert_fields!(rig.json(&["stop", "--grace", "20ms", &id]), {"status": "cancelled", "survivors": []});
    std::fs::remove_file(rig.path("ready")).unwrap();
    rig.assert_no_programs();
    rig.run_sh(&[], "true").ok();
    assert!(!rig.path("ready").exists());
}

#[test]
fn what_a_command_leaves_behind_is_swept_and_counted() {
    let rig = Rig::new();
    let task = rig.record_of(&["--set", "graceMs=1h"], "sleep 300 & echo done");
    assert_fields!(task, {"status": "completed", "result.text": "done\n", "leftovers": 1, "stoppedBy": null});
    rig.assert_no_programs();
}

#[test]
fn a_deaf_leftover_does_not_get_the_whole_grace() {
    let rig = Rig::new();
    let id = rig.start_sh(&["--set", "graceMs=1h"], "trap '' TERM; setsid sleep 300 & exit 3");
    assert_fields!(rig.wait(&id), {"reason": "exit", "exitCode": 3, "leftovers": 1});
    rig.assert_no_programs();
}

#[test]
fn the_ladder_is_left_as_soon_as_the_tree_is_empty() {
    let rig = Rig::new();
    let id = rig.start(&["--set", "graceMs=1h", "--", "sleep", "300"]);
    rig.running(&id);
    assert_fields!(rig.json(&["stop", &id]), {"stoppedBy": "term", "signal": 15, "exitCode": null});
}

#[test]
fn a_command_that_ignores_sigterm_is_killed_after_the_grace_and_frees_its_slot() {
    let rig = Rig::with_config(r#"{"background_task": {"maxRunning": 1}}"#);
    let id = rig.start_sh(&["--set", "graceMs=300ms"], DEAF);
    let next = rig.start(&["--", "true"]);
    rig.read_when_written("ready");
    assert_fields!(rig.show(&next), {"status": "pending"});

    assert_fields!(rig.json(&["stop", &id]), {"reason": "stopped", "stoppedBy": "kill", "signal": 9});
    let events = rig.call_json(&["events", &id]).json_lines();
    let at =
        |field: &str, value: &str| time(&events.iter().find(|event| event[field] == value).unwrap()["at"]);
    assert!(at("step", "kill").since(at("type", "stopping")) >= Duration::from_millis(295), "{events:?}");
    assert_fields!(rig.wait(&next), {"status": "completed"});
    rig.assert_no_programs();
}

#[test]
fn a_stop_wins_over_a_clean_exit_and_keeps_the_last_words() {
    let rig = Rig::new();
    let script =
        "trap 'sleep 0.1 && echo cleaned; exit 0' TERM; echo begun; echo > ready; while :; do :; done";
    let id = rig.start_sh(&["--set", "graceMs=1h"], script);
    rig.read_when_written("ready");
    assert_fields!(rig.json(&["stop", &id]), {"status": "cancelled", "exitCode": 0, "result.text": "begun\ncleaned\n"});
}

#[test]
fn a_suspended_command_is_woken_to_handle_sigterm() {
    let rig = Rig::new();
    let id = rig.start_sh(&["--set", "graceMs=1h"], "trap 'exit 7' TERM; echo > ready; while :; do :; done");
    let program = pid(&rig.running(&id)["pid"]);
    rig.read_when_written("ready");
    rig.signal(program, SIGSTOP);
    eventually("it is suspended", || procs::is_stopped(program));
    assert_fields!(rig.json(&["stop", &id]), {"stoppedBy": "term", "exitCode": 7});
}

#[test]
fn output_is_drained_while_a_command_stops() {
    let rig = Rig::new();
    let script = "trap 'head -c 5000000 /dev/zero; exit' TERM; echo > ready; while :; do :; done";
    let id = rig.start_sh(&["--set", "graceMs=1h"], script);
    rig.read_when_written("ready");
    assert_fields!(rig.json(&["stop", &id]), {"stoppedBy": "term", "outputBytes": 5_000_000});
}

#[test]
fn a_second_stop_can_shorten_the_grace() {
    let rig = Rig::new();
    let id = rig.start_sh(&["--set", "graceMs=1h"], DEAF);
    rig.read_when_written("ready");
    let patient = rig.spawn(&["stop", &id]);
    eventually("it is stopping", || rig.show(&id)["status"] == "stopping");

    assert_fields!(rig.json(&["stop", "--grace", "0", &id]), {"stoppedBy": "kill"});
    assert!(crate::harness::Ran::of(patient).ok().stdout.contains("cancelled"));
}

#[test]
fn a_task_that_signals_its_process_group_harms_nobody_else() {
    let rig = Rig::new();
    let other = rig.start(&["--", "sleep", "300"]);
    let supervisor = rig.supervisor();
    // It signals the group that it leads, so a task that was given none cannot hit the test.
    assert_fields!(rig.record_of(&[], "kill -KILL -$$"), {"reason": "crashed", "signal": 9});
    assert_fields!(rig.running(&other), {"status": "running"});
    assert_eq!(rig.supervisor(), supervisor);
}

/// A call whose supervisor, if it starts one, cannot make these system calls.
fn call_without(rig: &Rig, calls: &[nix::libc::c_long], args: &[&str]) -> Ran {
    let mut command = rig.command(&[&["--json"], args].concat());
    procs::forbid(calls, &mut command);
    command.output().unwrap().into()
}

#[test]
fn what_cannot_be_killed_is_named_and_the_run_ends() {
    let rig = Rig::new();
    let run = ["run", "--set", "graceMs=1ms", "--", "sh", "-c", "sleep 300 & echo $!"];
    let task = call_without(&rig, &[SYS_kill, SYS_pidfd_send_signal], &run).json();
    let survivor: i32 = task["result"]["text"].as_str().unwrap().trim().parse().unwrap();
    assert!(rig.signal(survivor, SIGKILL));
    assert_fields!(task, {"status": "completed", "leftovers": 1, "survivors": [survivor]});
}

#[test]
fn nothing_starts_where_there_are_no_pidfds_to_stop_it_with() {
    let rig = Rig::new();
    let refusal = call_without(&rig, &[SYS_pidfd_open], &["run", "--", "true"]).refused("unsupported");
    assert!(refusal.contains("Linux 5.3"), "{refusal}");
}
