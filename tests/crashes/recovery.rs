//! What the next supervisor makes of the tasks of one that was killed.

use serde_json::Value;

use crate::harness::{Ran, Rig, eventually, pid, procs};
use crate::support::{NURSERY, ONE_AT_A_TIME, WHOLE_OUTPUT, WORKER, gone, id_of};

#[test]
fn a_running_command_is_taken_over_with_its_process_and_output() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let (id, before) = rig.start_at(&gate, &[]);

    rig.crash();
    assert_fields!(rig.running(&id), {"status": "running", "pid": before["pid"], "startedAt": before["startedAt"]});
    gate.open();
    assert_fields!(rig.wait(&id), {"status": "completed", "result.text": WHOLE_OUTPUT, "outputBytes": WHOLE_OUTPUT.len()});
    assert_eq!((gate.starts(), rig.events_of(&id, "started"), rig.events_of(&id, "recovered")), (1, 1, 1));
    rig.assert_tidy();
}

#[test]
fn an_agents_counts_and_caps_go_on_across_a_crash() {
    let rig = Rig::new();
    let script = "say so far; usage 10 5 0.25; repeat 3 tool read {n}; receive; usage 1 1 0.25; repeat 2 tool write {n}; hang";
    let id = rig.start(&["--max-tool-calls", "5", "--agent", "scripted", script]);
    eventually("it has made its calls", || rig.show(&id)["toolCalls"] == 3);

    rig.crash();
    rig.call(&["send", &id, "go on"]).ok();
    assert_fields!(rig.wait(&id), {
        "reason": "max_tool_calls", "toolCalls": 5, "result.text": "so far\n",
        "usage": {"inputTokens": 11, "outputTokens": 6, "costUsd": 0.5},
    });
}

#[test]
fn a_timeout_is_not_restarted_by_crashes() {
    let rig = Rig::new();
    let id = rig.start(&["--timeout", "1s", "--", "sleep", "300"]);
    rig.running(&id);

    // No supervisor lives for as long as the timeout.
    while rig.call(&["wait", "--timeout", "300ms", &id]).code == 75 {
        assert!(rig.events_of(&id, "recovered") < 15, "each supervisor began the clock anew");
        rig.crash();
    }
    assert_fields!(rig.wait(&id), {"reason": "timeout"});
}

#[test]
fn queued_tasks_start_after_a_crash_in_their_order_and_their_callers_world() {
    let rig = Rig::with_config(ONE_AT_A_TIME);
    let gate = rig.gate("a");
    rig.start_at(&gate, &[]);
    for word in ["one", "two", "three"] {
        rig.shell(&format!("WORD={word} subvisor run --background -- sh -c 'echo $WORD >> order'")).ok();
    }

    rig.crash();
    assert_fields!(rig.json(&["status"]), {"tasks": {"pending": 3, "running": 1}});
    gate.open();
    assert_eq!(rig.joined(&[]).len(), 4);
    assert_eq!(rig.read_when_written("order"), "one\ntwo\nthree");
    rig.assert_tidy();
}

#[test]
fn a_task_that_ended_with_no_supervisor_has_its_result() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let id = rig.start(&["--", "sh", "-c", &format!("{}; exit 7", gate.script)]);
    let worker = pid(&rig.running(&id)["workerPid"]);

    rig.outage(&[]);
    gate.open();
    gone(&[worker]);
    assert_fields!(rig.wait(&id), {"reason": "exit", "exitCode": 7, "result.text": WHOLE_OUTPUT});
    rig.assert_tidy();
}

#[test]
fn an_unread_result_is_delivered_once_whatever_crashes_come_before_and_after() {
    let rig = Rig::new();
    let id = rig.start(&["--", "echo", "kept"]);
    eventually("it has ended", || rig.show(&id)["status"] == "completed");

    rig.crash();
    assert_eq!(rig.joined(&[]), [&*id]);
    rig.crash();
    assert_eq!(rig.joined(&[]), [""; 0]);
    assert_fields!(rig.show(&id), {"delivered": true, "result.text": "kept\n"});
}

#[test]
fn a_key_still_names_its_task_after_a_crash() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let (id, _) = rig.start_at(&gate, &["--key", "k"]);

    rig.crash();
    assert_eq!(rig.start_at(&gate, &["--key", "k"]).0, id);
    assert_eq!(rig.list().len(), 1);
}

#[test]
fn an_agent_is_continued_from_its_checkpoint_after_a_crash() {
    let rig = Rig::new();
    let id = id_of(&rig.json(&["run", "--agent", "scripted", "checkpoint page 7; answer first"]));

    rig.crash();
    assert_fields!(rig.json(&["continue", &id, "answer {resume}"]), {"run": 2, "result.text": "page 7"});
}

#[test]
fn a_turn_that_was_ended_stays_ended_after_a_crash() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let deaf = format!("trap '' TERM; {}", gate.script);
    let id = rig.start(&["--session", "s", "--set", "graceMs=1h", "--", "sh", "-c", &deaf]);
    gate.reached();
    assert_fields!(rig.json(&["turn", "end", "--session", "s"]), {"turn": 1, "cancelled": [id]});

    rig.crash();
    gate.open();
    assert_fields!(rig.wait(&id), {"reason": "turn_ended", "exitCode": 0});
    assert_eq!(rig.joined(&["--session", "s"]), [""; 0]);
    assert_fields!(rig.json(&["run", "--session", "s", "--", "true"]), {"turn": 2});
}

#[test]
fn a_nested_task_still_ends_with_its_parent_and_its_limits_still_bind() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let nest = "subvisor run --json --background -- sleep 300";
    let script = format!("{nest} > first; {}; {nest} > second", gate.script);
    let parent = rig.start(&["--set", "maxDescendants=1", "--", "sh", "-c", &script]);
    gate.reached();

    rig.crash();
    gate.open();
    assert_fields!(rig.wait(&parent), {"reason": "exit", "exitCode": 125});
    assert!(rig.read_when_written("second").contains("too_many_tasks"));
    assert_fields!(rig.list()[1], {"parent": parent, "reason": "turn_ended"});
    rig.assert_tidy();
}

#[test]
fn a_task_whose_owner_died_during_the_outage_is_stopped() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let owner = rig.spawn(&[&["run"][..], &gate.command()].concat());
    gate.reached();

    rig.outage(&[owner.id() as i32]);
    Ran::of(owner);
    assert_fields!(rig.wait(&id_of(&rig.list()[0])), {"reason": "owner_gone"});
    rig.assert_tidy();
}

#[test]
fn with_no_supervisor_for_the_timeout_a_worker_stops_its_tree() {
    let rig = Rig::new();
    let (id, _) = rig.start_tree(&["--set", "sessionGoneTimeoutMs=2s"]);

    rig.outage(&[]);
    eventually("nothing is left, though no call was made", || rig.processes().is_empty());
    let record = rig.wait(&id);
    assert_fields!(record, {"status": "failed", "reason": "supervisor_lost", "result.text": "partial\n"});
    assert!(record["message"].as_str().unwrap().contains("sessionGoneTimeoutMs"), "{record}");
    rig.assert_tidy();
}

#[test]
fn a_worker_killed_after_the_recovery_takes_its_detached_grandchild_with_it() {
    let rig = Rig::new();
    let (id, record) = rig.start_tree(&[]);
    rig.crash();
    rig.running(&id);

    rig.kill(&[pid(&record["workerPid"])]);
    assert_fields!(rig.wait(&id), {"reason": "session_gone", "result.text": "partial\n"});
    rig.assert_tidy();
}

#[test]
fn a_worker_killed_with_no_supervisor_is_cleared_up_after_at_once() {
    let rig = Rig::new();
    let (id, record) = rig.start_tree(&[]);

    rig.outage(&[pid(&record["workerPid"])]);
    eventually("nothing is left, though no call was made", || rig.processes().is_empty());
    assert_fields!(rig.wait(&id), {"reason": "session_gone"});
}

fn kill_all_of_subvisor(rig: &Rig) {
    rig.outage(&[rig.named(NURSERY), rig.named(WORKER)].concat());
}

#[test]
fn with_all_of_subvisor_killed_the_next_start_sweeps_the_tree() {
    let rig = Rig::new();
    let (id, _) = rig.start_tree(&[]);

    kill_all_of_subvisor(&rig);
    assert_eq!(rig.programs().len(), 2);
    assert_fields!(rig.wait(&id), {"reason": "session_gone", "result.text": "partial\n", "survivors": []});
    rig.assert_tidy();
}

#[test]
fn the_sweep_catches_a_process_that_keeps_forking_and_exiting() {
    let rig = Rig::new();
    // One process at a time, for a bounded number of hops. It is found by the lock that it holds,
    // as a look at /proc can miss it.
    rig.write(
        "hop",
        "hop() { case $1 in 0) ;; *00) exec sh hop $(($1 - 1)) ;; *) hop $(($1 - 1)) & ;; esac; }; hop $1",
    );
    let id =
        rig.start(&["--", "sh", "-c", "exec 9> held; flock 9; sh hop 19999; echo > ready; exec sleep 300"]);
    rig.read_when_written("ready");

    kill_all_of_subvisor(&rig);
    assert_fields!(rig.wait(&id), {"reason": "session_gone", "survivors": []});
    std::fs::File::open(rig.path("held")).unwrap().try_lock().expect("it has survived");
}

/// Edits the store's copy of the only task's state. No supervisor may be running.
fn edit_state(rig: &Rig, edit: impl FnOnce(&str) -> String) {
    let state: String = rig.database().query_row("SELECT state FROM runs", [], |row| row.get(0)).unwrap();
    let edited = edit(&state);
    assert_ne!(edited, state);
    rig.database().execute("UPDATE runs SET state = ?", [edited]).unwrap();
}

#[test]
fn a_process_that_merely_has_a_stored_pid_is_left_alone() {
    let rig = Rig::new();
    let (id, record) = rig.start_tree(&[]);
    rig.await_store();
    kill_all_of_subvisor(&rig);
    let mut bystanders = ["workerPid", "pid"].map(|field| {
        let bystander = rig.program("sleep").arg("300").spawn().unwrap();
        let entry = |pid: Value| format!(r#""pid":{pid},"#);
        edit_state(&rig, |state| state.replace(&entry(record[field].clone()), &entry(bystander.id().into())));
        bystander
    });

    assert_fields!(rig.wait(&id), {"reason": "session_gone", "survivors": []});
    assert_eq!(rig.programs().len(), 2, "the tree is swept, and the bystanders are not");
    for bystander in &mut bystanders {
        assert_eq!(bystander.try_wait().unwrap(), None);
        rig.kill(&[bystander.id() as i32]);
        bystander.wait().unwrap();
    }
}

#[test]
fn after_a_reboot_tasks_end_as_supervisor_lost_and_no_stored_process_is_signalled() {
    let rig = Rig::with_config(ONE_AT_A_TIME);
    let (running, _) = rig.start_tree(&[]);
    let gate = rig.gate("a");
    let queued = rig.start(&gate.command());
    kill_all_of_subvisor(&rig);
    // These now stand for processes of the new boot that match in pid, start time and tag.
    let strangers = rig.programs();
    rig.database().execute(r#"UPDATE meta SET value = '"an earlier boot"' WHERE name = 'boot'"#, []).unwrap();

    assert_fields!(rig.wait(&running), {"reason": "supervisor_lost", "result.text": "partial\n"});
    assert_fields!(rig.wait(&queued), {"reason": "supervisor_lost", "startedAt": null});
    assert!(strangers.len() == 2 && strangers.iter().all(|&pid| procs::is_alive(pid)));
    rig.kill(&strangers);
    rig.assert_tidy();

    // The next crash is no reboot.
    let (id, _) = rig.start_at(&gate, &[]);
    rig.crash();
    gate.open();
    assert_fields!(rig.wait(&id), {"status": "completed"});
}

#[test]
fn an_end_file_that_nobody_needs_is_removed() {
    let rig = Rig::new();
    rig.list();
    // As left by a worker that was slow to find its supervisor dead, after its ending was stored.
    rig.write("home/ended/0123456789abcdef", "{}");

    rig.call(&["run", "--", "true"]).ok();
    rig.assert_tidy();
}
