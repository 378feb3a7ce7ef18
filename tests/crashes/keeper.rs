//! Replacing the supervisor: by its keeper after a crash, and by `restart` on purpose.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::harness::{BINARY, Ran, Rig, eventually, procs, until};
use crate::support::{KEEPER, NURSERY, ONE_AT_A_TIME, WHOLE_OUTPUT, gone};

/// Found with no call, which could start one itself.
fn next_supervisor(rig: &Rig) -> Option<i32> {
    rig.processes().into_iter().find(|&pid| procs::hidden_verb(pid) == Some("supervisor"))
}

#[test]
fn a_crashed_supervisor_is_replaced_with_no_call_and_goes_on_with_the_queue() {
    let rig = Rig::with_config(ONE_AT_A_TIME);
    let [first, second] = ["a", "b"].map(|name| rig.gate(name));
    rig.start_at(&first, &[]);
    rig.start(&second.command());

    rig.crash();
    first.open();
    second.reached();
    assert!(rig.log().contains("the supervisor crashed"), "{}", rig.log());
}

#[test]
fn the_keeper_slows_down_and_gives_up_on_a_crash_loop_and_the_next_call_recovers() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let (id, _) = rig.start_at(&gate, &["--set", "sessionGoneTimeoutMs=1h"]);
    let (keeper, began, mut crashes) = (rig.named(KEEPER)[0], Instant::now(), 0);

    let next = || next_supervisor(&rig).map(Some).or((!procs::is_alive(keeper)).then_some(None));
    while let Some(supervisor) = until("the keeper has acted", next) {
        rig.kill(&[supervisor]);
        crashes += 1;
        assert!(crashes < 100, "the keeper has no budget");
    }
    assert!(crashes > 20 && began.elapsed() > Duration::from_secs(4), "{crashes} in {:?}", began.elapsed());
    assert!(rig.log().contains("the next call starts it again"), "{}", rig.log());
    rig.list();
    gate.open();
    assert_fields!(rig.wait(&id), {"status": "completed", "result.text": WHOLE_OUTPUT});
}

#[test]
fn serve_has_no_keeper_and_the_next_serve_takes_over() {
    let rig = Rig::new();
    let serve = || {
        let serve = rig.spawn(&["serve"]);
        eventually("it listens", || rig.json(&["status"])["pid"] == serve.id());
        serve
    };
    let (first, gate) = (serve(), rig.gate("a"));
    let (id, _) = rig.start_at(&gate, &[]);

    rig.crash();
    Ran::of(first);
    assert_fields!(rig.json(&["status"]), {"running": false});
    let second = serve();
    gate.open();
    assert_fields!(rig.wait(&id), {"status": "completed"});
    rig.call(&["shutdown"]).ok();
    Ran::of(second).ok();
}

#[test]
fn a_killed_nursery_harms_no_task_and_is_replaced() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let mut ids = vec![rig.start_at(&gate, &[]).0];

    rig.kill(&rig.named(NURSERY));
    ids.extend([(); 3].map(|()| rig.start(&gate.command())));
    eventually("all run", || gate.starts() == 4);
    gate.open();
    ids.iter().for_each(|id| assert_fields!(rig.wait(id), {"status": "completed"}));
}

/// By another process, as a file that this one had open for writing could be busy in a fork of it.
fn install(rig: &Rig) -> PathBuf {
    rig.shell(&format!("cp '{BINARY}' installed")).ok();
    rig.path("installed").canonicalize().unwrap()
}

fn binary_of(pid: i32) -> PathBuf {
    fs::read_link(format!("/proc/{pid}/exe")).unwrap()
}

#[test]
fn restart_moves_to_another_binary_with_tasks_queue_and_callers_kept() {
    let rig = Rig::with_config(ONE_AT_A_TIME);
    let gate = rig.gate("a");
    let run = [&["run"][..], &gate.command()].concat();
    let running = rig.spawn(&run);
    gate.reached();
    let queued = rig.spawn_connected(&run);
    let (installed, supervisor) = (install(&rig), rig.supervisor());

    Ran::from(rig.program(&installed).arg("restart").output().unwrap()).ok();
    assert_eq!((rig.supervisor(), binary_of(supervisor)), (supervisor, installed.clone()));
    gate.open();
    for caller in [running, queued] {
        assert_eq!(Ran::of(caller).ok().stdout, WHOLE_OUTPUT);
    }
    assert_eq!(gate.starts(), 2);

    rig.crash();
    assert_eq!(binary_of(rig.supervisor()), installed, "a crash must not undo the upgrade");
}

#[test]
fn restart_refuses_a_binary_that_could_not_take_over() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let (id, _) = rig.start_at(&gate, &[]);
    let client =
        subvisor_protocol::Client::new(subvisor_protocol::Home::locate(Some(rig.home.clone())).unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();

    for (says, code) in [("subvisor protocol 999 schema 999", "version_mismatch"), ("hello", "invalid_input")]
    {
        rig.shell(&format!("printf '#!/bin/sh\\necho {says}\\n' > other; chmod +x other")).ok();
        let refusal = runtime.block_on(client.restart(rig.path("other"))).unwrap_err();
        assert_eq!(serde_json::json!(refusal.code), code);
    }
    gate.open();
    assert_fields!(rig.wait(&id), {"status": "completed"});
    assert_eq!(rig.events_of(&id, "recovered"), 0);
}

#[test]
fn a_shutdown_after_a_crash_leaves_no_process() {
    let rig = Rig::new();
    rig.start_tree(&[]);
    let of_the_first = rig.processes();

    rig.crash();
    rig.call(&["shutdown"]).ok();
    rig.assert_no_programs();
    gone(&of_the_first);
}

#[test]
fn a_shutdown_lets_the_workers_from_before_a_crash_know_that_their_endings_are_stored() {
    // In memory, where closing the store takes less time than telling them all.
    let memory = tempfile::tempdir_in("/dev/shm").unwrap();
    let mut rig = Rig::new();
    rig.home = memory.path().join("home");
    let ids: Vec<_> = (0..64).map(|_| rig.start(&["--", "sleep", "300"])).collect();
    ids.iter().for_each(|id| drop(rig.running(id)));

    rig.crash();
    ids.iter().for_each(|id| eventually("it is back", || rig.events_of(id, "recovered") == 1));
    rig.call(&["shutdown"]).ok();
    eventually("they have left", || rig.processes().is_empty());
    assert_eq!(rig.files_in("ended"), 0);
}

#[test]
fn a_stopped_keeper_holds_up_neither_the_next_supervisor_nor_a_shutdown() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let (id, _) = rig.start_at(&gate, &[]);
    let keeper = rig.named(KEEPER);

    rig.freeze(&keeper);
    rig.crash();
    gate.open();
    assert_fields!(rig.wait(&id), {"status": "completed", "result.text": WHOLE_OUTPUT});
    rig.freeze(&keeper);
    let shutdown = rig.spawn(&["shutdown"]);
    gone(&keeper);
    Ran::of(shutdown).ok();
}

#[test]
fn the_supervisor_of_a_home_that_was_replaced_leaves_the_new_socket_alone() {
    let rig = Rig::new();
    rig.call(&["run", "--", "true"]).ok();
    let old = rig.supervisor();
    fs::rename(&rig.home, rig.path("old-home")).unwrap();
    rig.call(&["run", "--", "true"]).ok();
    let new = rig.supervisor();

    rig.signal(old, nix::sys::signal::SIGTERM);
    gone(&[old]);
    assert_eq!(rig.supervisor(), new);
}
