//! The supervisor's life: one a home, started on demand or by `serve`.

use std::os::unix::fs::PermissionsExt;

use nix::sys::signal::Signal::{SIGKILL, SIGTERM};

use crate::harness::{Ran, Rig, eventually, procs, until};

fn with_verb(rig: &Rig, verb: &str) -> Vec<i32> {
    rig.processes().into_iter().filter(|&pid| procs::hidden_verb(pid) == Some(verb)).collect()
}

#[test]
fn status_and_shutdown_start_nothing() {
    let rig = Rig::new();
    assert_fields!(rig.call_json(&["status"]).ok().json(), {"running": false, "pid": null});
    rig.call(&["shutdown"]).ok();
    assert!(rig.processes().is_empty() && !rig.home.exists());
}

#[test]
fn status_counts_the_tasks() {
    let rig = Rig::with_config(r#"{"background_task": {"maxRunning": 1}}"#);
    let ids = [(); 3].map(|()| rig.start(&["--", "sleep", "300"]));
    rig.running(&ids[0]);
    assert_fields!(rig.json(&["status"]), {
        "running": true, "version": env!("CARGO_PKG_VERSION"), "tasks": {"pending": 2, "running": 1},
    });
}

#[test]
fn the_very_first_call_leaves_none_of_its_pipes_with_the_supervisor() {
    let rig = Rig::new();
    let id = rig.shell("id=$(subvisor run --background -- sleep 300 2>&1 7>&1); echo $id").ok().stdout;
    assert_fields!(rig.running(id.trim()), {"status": "running"});
}

#[test]
fn twenty_first_calls_start_one_supervisor() {
    let rig = Rig::new();
    let calls = [(); 20].map(|()| rig.spawn(&["run", "--", "echo", "hello"]));
    assert_eq!(calls.map(|call| Ran::of(call).ok().stdout), ["hello\n"; 20]);
    assert_eq!(rig.list().len(), 20);
    assert_eq!(with_verb(&rig, "supervisor"), [rig.supervisor()]);
}

#[test]
fn the_home_is_private_and_by_default_under_the_state_folder() {
    let rig = Rig::new();
    let ran = rig.shell(
        "umask 0; unset SUBVISOR_HOME; mkdir -p .config/subvisor
         echo '{\"background_task\": {\"graceMs\": 77}}' > .config/subvisor/config.jsonc
         subvisor show --json $(subvisor run --background -- true); subvisor shutdown >&2",
    );
    assert_fields!(ran.ok().json(), {"limits.graceMs": 77});
    assert_eq!(rig.path(".local/state/subvisor").metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn shutdown_stops_the_tasks_and_their_records_outlast_it() {
    let rig = Rig::new();
    let id = rig.start_sh(&[], "setsid sleep 300 & echo begun; wait");
    rig.has_written(&id, 6);
    let supervisor = rig.supervisor();
    rig.call(&["shutdown"]).ok();
    assert!(!procs::is_alive(supervisor));
    rig.assert_no_programs();
    assert_fields!(rig.show(&id), {"status": "cancelled", "reason": "stopped", "result.text": "begun\n"});
}

#[test]
fn serve_is_the_only_supervisor_and_stops_its_tasks_at_sigterm() {
    let rig = Rig::new();
    let serve = rig.spawn(&["serve"]);
    eventually("it serves", || rig.json(&["status"])["pid"] == serve.id());
    rig.call_json(&["serve"]).refused("busy");
    let run = rig.spawn_sh(&["--json"], "echo > ready; sleep 300");
    rig.read_when_written("ready");
    assert_eq!(with_verb(&rig, "keeper"), [0; 0]);

    rig.signal(serve.id() as i32, SIGTERM);
    assert_fields!(Ran::of(run).json(), {"reason": "stopped"});
    Ran::of(serve).ok();
    eventually("nothing is left", || rig.processes().is_empty());
}

#[test]
fn a_child_that_serve_inherited_is_never_signalled() {
    let rig = Rig::new();
    let script = "sleep 300 >&- 2>&- & echo $! > stranger; exec subvisor serve";
    let serve = rig.program("sh").args(["-c", script]).spawn().unwrap();
    let stranger = rig.read_when_written("stranger").parse().unwrap();
    eventually("it serves", || rig.json(&["status"])["running"] == true);
    let id = rig.start_sh(&[], "setsid sleep 300 & wait");
    rig.signal(crate::harness::pid(&rig.running(&id)["workerPid"]), SIGKILL);
    assert_fields!(rig.wait(&id), {"reason": "session_gone"});
    rig.call(&["shutdown"]).ok();
    Ran::of(serve).ok();

    assert_eq!(rig.programs(), [stranger]);
    rig.signal(stranger, SIGKILL);
}

#[test]
fn a_thousand_mixed_runs_leak_no_slot_descriptor_or_zombie() {
    let rig = Rig::with_config(r#"{"background_task": {"maxRunning": 4}}"#);
    let commands = [r#"["true"]"#, r#"["sh", "-c", "kill -9 $$"]"#, r#"["no-such-program"]"#];
    let batch = |runs: usize| {
        let lines: String =
            commands.iter().cycle().take(runs).map(|argv| format!("{{\"command\": {argv}}}\n")).collect();
        rig.call_with_stdin(&["--json", "batch", "-"], lines).json_lines()
    };
    batch(30);
    let supervisor = rig.supervisor();
    let before = procs::open_descriptors(supervisor);

    let records = batch(1000);
    assert_eq!(records.len(), 1000);
    for record in records {
        let reason = [None, Some("crashed"), Some("spawn_failed")]
            [(record["line"].as_u64().unwrap() as usize - 1) % 3];
        assert_fields!(record, {"reason": reason});
    }
    assert_fields!(rig.json(&["status"]), {"pid": supervisor, "tasks": {"pending": 0, "running": 0}});
    // Each slot may have a warm worker, which takes two.
    eventually("descriptors are closed", || procs::open_descriptors(supervisor) <= before + 8);
    eventually("all are reaped", || rig.processes().into_iter().flat_map(children).all(procs::is_alive));
    [(); 4].map(|()| rig.start(&["--", "sleep", "300"])).iter().for_each(|id| {
        until("every slot is usable", || rig.show(id)["pid"].as_i64());
    });
}

fn children(parent: i32) -> Vec<i32> {
    let pids = std::fs::read_dir("/proc")
        .unwrap()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
    pids.filter(|&pid| procs::status(pid, "PPid") == Some(parent.to_string())).collect()
}
