//! Time in which the supervisor or the whole machine stood still is held against no task.

use std::time::Duration;

use crate::harness::{Ran, Rig, eventually, pid, procs};
use crate::support::WHOLE_OUTPUT;

const LIMIT: &str = "3s";

/// Not to wait for anything: the pause is the fault, and is longer than [`LIMIT`].
fn stand_still(rig: &Rig, pids: &[i32]) {
    rig.freeze(pids);
    std::thread::sleep(Duration::from_millis(3300));
}

/// Starts an agent that is held to [`LIMIT`] by every clock, and that answers once it is told to.
fn start_on_short_clocks(rig: &Rig) -> String {
    let clocks = ["timeoutMs", "staleTimeoutMs", "taskTtlMs", "sessionGoneTimeoutMs"]
        .map(|key| format!("--set={key}={LIMIT}"));
    let work = ["--agent", "scripted", "heartbeat; say awake; receive"];
    let id = rig.start(&[&clocks.each_ref().map(String::as_str)[..], &work].concat());
    eventually("it has spoken", || rig.show(&id)["lastProgressAt"].is_string());
    id
}

#[track_caller]
fn assert_unharmed(rig: &Rig, id: &str) {
    rig.call(&["send", id, "finish"]);
    assert_fields!(rig.wait(id), {"status": "completed"});
}

#[test]
fn a_stopped_supervisor_kills_no_task_on_waking() {
    let rig = Rig::new();
    let (id, supervisor) = (start_on_short_clocks(&rig), [rig.supervisor()]);

    stand_still(&rig, &supervisor);
    rig.thaw(&supervisor);
    assert_unharmed(&rig, &id);
}

#[test]
fn a_machine_that_slept_kills_no_task_on_waking() {
    let rig = Rig::new();
    let (id, supervisor) = (start_on_short_clocks(&rig), rig.supervisor());
    let all = [vec![supervisor], rig.processes()].concat();

    stand_still(&rig, &all);
    // The worst order: the judge is awake while the others are still silent.
    rig.thaw(&[supervisor]);
    assert_fields!(rig.show(&id), {"status": "running"});
    rig.thaw(&all);
    assert_unharmed(&rig, &id);
}

#[test]
fn a_standstill_is_not_counted_by_the_next_supervisor_either() {
    let rig = Rig::new();
    let (id, supervisor) = (start_on_short_clocks(&rig), [rig.supervisor()]);

    stand_still(&rig, &supervisor);
    rig.thaw(&supervisor);
    rig.await_store();
    rig.crash();
    assert_unharmed(&rig, &id);
}

#[test]
fn a_worker_does_not_count_a_sleep_as_time_with_no_supervisor() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let (id, record) = rig.start_at(&gate, &["--set", &format!("sessionGoneTimeoutMs={LIMIT}")]);
    let worker = pid(&record["workerPid"]);
    rig.outage(&[]);
    procs::await_wakings(worker, 2);

    stand_still(&rig, &[worker]);
    rig.thaw(&[worker]);
    procs::await_wakings(worker, 2);
    rig.list();
    gate.open();
    assert_fields!(rig.wait(&id), {"status": "completed"});
}

#[test]
fn a_task_runs_and_ends_while_the_supervisor_is_stopped_and_a_call_waits() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let ((id, record), supervisor) = (rig.start_at(&gate, &[]), [rig.supervisor()]);

    rig.freeze(&supervisor);
    let wait = rig.spawn(&["wait", "--json", &id]);
    gate.open();
    crate::support::gone(&[pid(&record["pid"])]);
    rig.thaw(&supervisor);
    assert_fields!(Ran::of(wait).ok().json(), {"result.text": WHOLE_OUTPUT});
    assert_eq!([rig.supervisor()], supervisor);
}
