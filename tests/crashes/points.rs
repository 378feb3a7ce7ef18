//! An abort at each step between accepting a task and acknowledging its result.

use serde_json::{Value, json};

use crate::harness::{Ran, Rig, eventually};
use crate::support::{ONE_AT_A_TIME, WHOLE_OUTPUT, WORKER, id_of};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Shape {
    Foreground,
    Background,
    Queued,
    Agent,
    Batch,
}
use Shape::*;

const ALL: &[Shape] = &[Foreground, Background, Queued, Agent, Batch];

/// Does `work` with the point armed, and asserts that it fired.
fn crashing_at<T>(rig: &Rig, point: &str, work: impl FnOnce() -> T) -> T {
    let armed = rig.write("crash-at", point);
    let value = work();
    eventually(&format!("{point} has fired"), || !armed.exists());
    value
}

/// Sees one task through a crash at `point`, and checks what must hold wherever that is. Gives its
/// record and how often its program started.
fn outcome(point: &str, shape: Shape) -> (Value, usize) {
    eprintln!("{shape:?} at {point}");
    let rig = Rig::with_config(ONE_AT_A_TIME);
    let (gate, ahead) = (rig.gate("a"), rig.gate("ahead"));
    gate.open();
    let script = format!("(setsid sleep 300 &); {}", gate.script);
    let command = ["--", "sh", "-c", &script];
    if shape == Queued {
        // Of another session, and with its own start stored by the time that the second is accepted.
        rig.start_at(&ahead, &["--session", "other"]);
        rig.start(&command);
    }

    let joined = || assert_eq!(rig.joined(&[]).len(), 1);
    let printed = crashing_at(&rig, point, || {
        match shape {
            Foreground => return Some(rig.call(&[&["run"][..], &command].concat())),
            Batch => drop(
                rig.call_with_stdin(&["batch", "--json", "-"], json!({"command": command[1..]}).to_string())
                    .json(),
            ),
            Background => (rig.start(&command), joined()).1,
            Agent => {
                (
                    rig.start(&[
                        "--agent",
                        "scripted",
                        &format!("shell {script}\nsay before; say after; answer done"),
                    ]),
                    joined(),
                )
                    .1
            }
            Queued => (ahead.open(), joined()).1,
        }
        None
    });

    let records = rig.list();
    assert_eq!(records.len(), 1 + usize::from(shape == Queued), "{records:#?}");
    let id = id_of(records.last().unwrap());
    let record = rig.show(&id);
    assert_fields!(record, {"delivered": true, "survivors": []});
    assert_eq!((rig.events_of(&id, "ended"), rig.joined(&[]).len()), (1, 0));
    if record["status"] == "completed" {
        assert_fields!(record, {"result.text": if shape == Agent { "done" } else { WHOLE_OUTPUT }});
    }
    if let Some(Ran { code, stdout, .. }) = printed {
        assert_eq!(code == 0, record["status"] == "completed", "{record:#}");
        assert!(code != 0 || stdout == WHOLE_OUTPUT, "{stdout:?}");
    }
    rig.assert_tidy();
    (record, gate.starts())
}

fn goes_unnoticed(point: &str, shapes: &[Shape]) {
    for &shape in shapes {
        let (record, starts) = outcome(point, shape);
        assert_fields!(record, {"status": "completed", "attempt": 1});
        assert_eq!(starts, 1);
    }
}

macro_rules! unnoticed {
    ($($name:ident: $point:literal, $shapes:expr;)+) => {
        mod a_supervisor_crash_goes_unnoticed {
            use super::*;
            $(#[test]
            fn $name() {
                goes_unnoticed($point, $shapes);
            })+
        }
    };
}

/// A queued task is past the points of its acceptance by the time that they are armed.
const FRESH: &[Shape] = &[Foreground, Background, Agent, Batch];

unnoticed! {
    after_accepting: "after-accepting", FRESH;
    after_spooling: "after-spooling", FRESH;
    before_storing_a_start: "before-storing-start", ALL;
    after_storing_a_start: "after-storing-start", ALL;
    before_confirming_a_start: "before-sending-acceptance", FRESH;
    after_confirming_a_start: "after-sending-acceptance", FRESH;
    after_sending_the_job: "after-sending-job", ALL;
    before_storing_the_worker: "before-storing-worker", ALL;
    after_storing_the_worker: "after-storing-worker", ALL;
    after_saying_go: "after-sending-go", ALL;
    before_storing_an_end: "before-storing-end", ALL;
    after_storing_an_end: "after-storing-end", ALL;
    after_releasing_the_worker: "after-sending-release", ALL;
    before_sending_a_result: "before-sending-result", ALL;
    after_sending_a_result: "after-sending-result", ALL;
    before_storing_a_delivery: "before-storing-delivery", ALL;
    after_storing_a_delivery: "after-storing-delivery", ALL;
}

/// The first task of a supervisor finds no warm worker, and so is spooled.
#[test]
fn a_command_that_was_never_spooled_starts_once_wherever_the_supervisor_crashes() {
    for point in ["after-sending-job", "before-storing-worker", "after-storing-worker", "after-sending-go"] {
        let rig = Rig::new();
        rig.call(&["run", "--", "true"]).ok();
        let gate = rig.gate("a");
        gate.open();

        let ran = crashing_at(&rig, point, || rig.call(&[&["run"][..], &gate.command()].concat()));
        assert_eq!((&*ran.ok().stdout, gate.starts(), rig.list().len()), (WHOLE_OUTPUT, 1, 2), "{point}");
        rig.assert_tidy();
    }
}

#[test]
fn a_job_too_large_for_one_write_starts_once_wherever_the_supervisor_crashes() {
    for point in ["before-storing-worker", "after-storing-worker"] {
        let rig = Rig::new();
        rig.call(&["run", "--", "true"]).ok();
        rig.write("input", vec![b'x'; 8 << 20]);

        let id = crashing_at(&rig, point, || rig.start(&["--stdin", "input", "--", "wc", "-c"]));
        assert_fields!(rig.wait(&id), {"status": "completed", "result.text": format!("{}\n", 8 << 20)});
        rig.assert_tidy();
    }
}

#[test]
fn a_worker_whose_job_was_never_stored_leaves_after_a_shutdown_that_it_missed() {
    let rig = Rig::with_config(r#"{"background_task": {"sessionGoneTimeoutMs": "1h"}}"#);
    rig.call(&["run", "--", "true"]).ok();
    eventually("there is a spare too", || rig.named(WORKER).len() == 2);
    let workers = rig.named(WORKER);
    rig.freeze(&workers);

    let id = crashing_at(&rig, "before-storing-worker", || rig.start(&["--", "true"]));
    assert_fields!(rig.wait(&id), {"status": "completed"});
    rig.call(&["shutdown"]).ok();
    rig.thaw(&workers);
    eventually("they have left", || rig.processes().is_empty());
}

fn loses_the_session(point: &str, starts: std::ops::RangeInclusive<usize>) {
    for &shape in FRESH {
        let (record, started) = outcome(point, shape);
        assert_fields!(record, {"status": "failed", "reason": "session_gone"});
        assert!(starts.contains(&started), "it started {started} times");
    }
}

#[test]
fn a_worker_crash_before_the_spawn_fails_the_run() {
    loses_the_session("worker-before-spawn", 0..=0);
}

#[test]
fn a_worker_crash_after_the_spawn_leaves_no_program_though_its_pid_was_never_told() {
    loses_the_session("worker-after-spawn", 0..=1);
}

#[test]
fn a_worker_crash_before_it_tells_of_the_end_is_no_success() {
    loses_the_session("worker-before-ending", 1..=1);
}

#[test]
fn a_worker_crash_after_it_told_of_the_end_goes_unnoticed() {
    goes_unnoticed("worker-after-ending", FRESH);
}

#[test]
fn a_worker_crash_around_its_end_file_gives_the_whole_ending_or_none() {
    for (point, reason) in
        [("worker-before-filing", json!("session_gone")), ("worker-after-filing", json!(null))]
    {
        let rig = Rig::new();
        let gate = rig.gate("a");
        let (id, _) = rig.start_at(&gate, &[]);
        rig.outage(&[]);

        crashing_at(&rig, point, || gate.open());
        assert_fields!(rig.wait(&id), {"reason": reason, "result.text": WHOLE_OUTPUT});
        rig.assert_tidy();
    }
}

#[test]
fn a_stop_that_was_sent_but_never_stored_is_no_success() {
    let rig = Rig::new();
    let id = rig.start(&["--", "sh", "-c", "trap 'exit 0' TERM; echo > ready; sleep 300 & wait"]);
    rig.read_when_written("ready");
    rig.running(&id);
    // With the store locked the stop cannot be stored, and with its caller dead it is not repeated.
    let intruder = rig.database();
    intruder.execute_batch("BEGIN IMMEDIATE").unwrap();
    rig.kill(&rig.named(crate::support::KEEPER));

    let stop = crashing_at(&rig, "after-sending-stop", || rig.spawn(&["stop", &id]));
    rig.kill(&[stop.id() as i32]);
    Ran::of(stop);
    drop(intruder);
    assert_fields!(rig.wait(&id), {"status": "cancelled", "reason": "stopped"});
    rig.assert_tidy();
}

#[test]
fn a_turn_end_that_is_repeated_after_a_crash_ends_one_turn() {
    for point in ["before-storing-session", "after-storing-session"] {
        let rig = Rig::new();
        let (id, _) = rig.start_tree(&["--session", "s"]);

        let end = crashing_at(&rig, point, || rig.json(&["turn", "end", "--session", "s"]));
        assert_fields!(end, {"turn": 1});
        assert_fields!(rig.wait(&id), {"reason": "turn_ended"});
        assert_fields!(rig.json(&["run", "--session", "s", "--", "true"]), {"turn": 2});
    }
}

#[test]
fn a_continuation_that_is_repeated_after_a_crash_is_one_run() {
    for point in ["before-storing-start", "after-storing-start", "before-sending-acceptance"] {
        let rig = Rig::new();
        let id = id_of(&rig.json(&["run", "--agent", "scripted", "checkpoint c"]));

        let record = crashing_at(&rig, point, || rig.json(&["continue", &id, "shell echo once >> runs"]));
        assert_fields!(record, {"status": "completed", "run": 2});
        assert_fields!(rig.show(&id), {"run": 2});
        assert_eq!(rig.read_when_written("runs"), "once");
    }
}
