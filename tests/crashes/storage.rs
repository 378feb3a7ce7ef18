//! A store that cannot be written, is damaged, or is of a newer version.

use std::fs;
use std::io::{BufRead, BufReader};

use crate::harness::{Ran, Rig, eventually};
use crate::support::{ONE_AT_A_TIME, WHOLE_OUTPUT};

/// Stands in for a full disk, which takes root: no write of the supervisor's to a file succeeds.
fn limit_file_size(rig: &Rig, limit: &str) {
    rig.shell(&format!("prlimit --pid {} --fsize={limit}:", rig.supervisor())).ok();
}

fn stored_reason(rig: &Rig, id: &str) -> Option<String> {
    let sql = "SELECT coalesce(record ->> 'reason', status) FROM runs WHERE task = ? AND ended_at NOT NULL";
    rig.database().query_row(sql, [id], |row| row.get(0)).ok()
}

#[test]
fn on_a_full_disk_starts_are_refused_and_leave_no_trace() {
    let rig = Rig::new();
    rig.call(&["run", "--", "true"]).ok();
    let gate = rig.gate("a");
    gate.open();

    limit_file_size(&rig, "0");
    let agent = format!("shell {}", gate.script);
    for work in [&gate.command()[..], &["--agent", "scripted", &agent]] {
        for verb in [&["run"][..], &["run", "--background"]] {
            let message = rig.call_json(&[verb, work].concat()).refused("storage");
            assert!(message.contains("room"), "{message}");
        }
    }
    limit_file_size(&rig, "unlimited");
    rig.call(&["run", "--", "true"]).ok();
    assert_eq!((gate.starts(), rig.list().len()), (0, 2));
    rig.assert_tidy();
}

#[test]
fn on_a_full_disk_tasks_still_stop_and_end_and_are_stored_once_there_is_room() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let (stopped, ending) = (rig.start_tree(&[]).0, rig.start_at(&gate, &[]).0);

    limit_file_size(&rig, "0");
    assert_fields!(rig.json(&["stop", &stopped]), {"reason": "stopped"});
    gate.open();
    assert_fields!(rig.wait(&ending), {"status": "completed", "result.text": WHOLE_OUTPUT});
    rig.assert_no_programs();
    assert_eq!(stored_reason(&rig, &ending), None);

    limit_file_size(&rig, "unlimited");
    eventually("both are stored, with no call", || {
        [&stopped, &ending].iter().all(|id| stored_reason(&rig, id).is_some())
    });
    rig.crash();
    assert_fields!(rig.show(&stopped), {"reason": "stopped", "result.text": "partial\n"});
    assert_eq!(rig.joined(&[]), [stopped]);
}

#[test]
fn an_end_that_could_not_be_stored_survives_a_crash_as_it_was_told() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let (stopped, ending) = (rig.start_tree(&[]).0, rig.start_at(&gate, &[]).0);

    limit_file_size(&rig, "0");
    rig.call(&["stop", &stopped]).ok();
    gate.open();
    eventually("it has ended", || rig.show(&ending)["status"] == "completed");
    rig.crash();
    assert_fields!(rig.wait(&ending), {"status": "completed", "result.text": WHOLE_OUTPUT});
    assert_fields!(rig.wait(&stopped), {"reason": "stopped"});
    rig.assert_tidy();
}

#[test]
fn a_queued_task_waits_until_its_start_can_be_stored() {
    let rig = Rig::with_config(ONE_AT_A_TIME);
    let [first, second] = ["a", "b"].map(|name| rig.gate(name));
    let (running, queued) = (rig.start_at(&first, &[]).0, rig.start(&second.command()));
    second.open();

    limit_file_size(&rig, "0");
    first.open();
    rig.wait(&running);
    eventually("it has a worker", || rig.show(&queued)["workerPid"].is_number());
    assert_eq!(rig.call(&["wait", "--timeout", "300ms", &queued]).code, 75);
    assert_eq!(second.starts(), 0);
    limit_file_size(&rig, "unlimited");
    assert_fields!(rig.wait(&queued), {"status": "completed"});
}

#[test]
fn a_stop_signals_while_another_program_has_the_store_locked() {
    let rig = Rig::new();
    let (id, _) = rig.start_tree(&[]);
    let intruder = rig.database();
    intruder.execute_batch("BEGIN IMMEDIATE").unwrap();

    assert_fields!(rig.json(&["stop", &id]), {"reason": "stopped"});
    rig.assert_no_programs();
    let message = rig.call_json(&["run", "--", "true"]).refused("storage");
    assert!(message.contains("locked"), "{message}");
    drop(intruder);
    rig.call(&["run", "--", "true"]).ok();
}

#[test]
fn an_end_is_told_only_after_an_attempt_to_store_it() {
    let rig = Rig::new();
    let gate = rig.gate("a");
    let (id, _) = rig.start_at(&gate, &[]);
    let mut wait = rig.spawn_connected(&["wait", "--json", &id]);
    rig.await_store();
    let intruder = rig.database();
    intruder.execute_batch("BEGIN IMMEDIATE").unwrap();

    gate.open();
    // The result is printed before it is acknowledged, which waits for the store in any case.
    BufReader::new(wait.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    assert!(rig.log().contains("locked"), "{}", rig.log());
    drop(intruder);
    Ran::of(wait).ok();
}

#[test]
fn a_shutdown_on_a_full_disk_stops_the_tasks() {
    let rig = Rig::new();
    let (id, _) = rig.start_tree(&[]);

    limit_file_size(&rig, "0");
    rig.call(&["shutdown"]).ok();
    rig.assert_no_programs();
    assert_fields!(rig.wait(&id), {"reason": "stopped"});
}

/// Spoils a database with history in it, and checks that it is refused and not touched.
fn refusal_after(spoil: impl FnOnce(&Rig), code: &str) -> String {
    let rig = Rig::new();
    rig.call(&["run", "--", "true"]).ok();
    rig.call(&["shutdown"]).ok();
    spoil(&rig);
    let database = rig.home.join("tasks.db");
    let before = fs::read(&database).unwrap();

    let message = rig.call_json(&["run", "--", "touch", "ran"]).refused(code);
    assert_eq!(rig.call(&["serve"]).code, 125);
    assert!(message.contains("tasks.db") && message.contains("left as it is"), "{message}");
    assert!(fs::read(&database).unwrap() == before && !rig.path("ran").exists());

    fs::rename(&database, rig.path("moved-away")).unwrap();
    rig.call(&["run", "--", "true"]).ok();
    message
}

fn edit_database(edit: impl FnOnce(&mut Vec<u8>)) -> impl FnOnce(&Rig) {
    |rig| {
        let mut bytes = fs::read(rig.home.join("tasks.db")).unwrap();
        edit(&mut bytes);
        rig.write("home/tasks.db", bytes);
    }
}

#[test]
fn a_damaged_database_is_reported_and_left_as_it_is() {
    let damages: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes[..100].fill(b'x'),
        |bytes| bytes[8192..].fill(0xff),
        |bytes| bytes.truncate(bytes.len() / 2),
    ];
    for damage in damages {
        let message = refusal_after(edit_database(damage), "storage");
        assert!(message.contains("damaged"), "{message}");
    }
}

#[test]
fn a_shutdown_writes_nothing_to_a_database_that_was_found_damaged_in_use() {
    let rig = Rig::new();
    let id = rig.start(&["--", "true"]);
    rig.wait(&id);
    rig.await_store();
    rig.database().execute("UPDATE runs SET record = 'x', result = 'x'", []).unwrap();
    let message = rig.call_json(&["show", &id]).refused("storage");
    assert!(message.contains("left as it is") && message.contains("-wal"), "{message}");

    let database = rig.home.join("tasks.db");
    let before = fs::read(&database).unwrap();
    rig.call(&["shutdown"]).ok();
    assert!(fs::read(&database).unwrap() == before);
}

#[test]
fn a_newer_database_is_reported_and_left_as_it_is() {
    let message = refusal_after(
        |rig| rig.database().pragma_update(None, "user_version", 99).unwrap(),
        "version_mismatch",
    );
    assert!(message.contains("99"), "{message}");
}

#[test]
fn another_programs_database_is_reported_and_left_as_it_is() {
    refusal_after(|rig| rig.database().pragma_update(None, "application_id", 7).unwrap(), "storage");
}

#[test]
fn a_store_of_schema_version_1_opens_whole() {
    let rig = Rig::new();
    let id = rig.start(&["--", "echo", "kept"]);
    rig.wait(&id);
    let before = rig.show(&id);
    rig.call(&["shutdown"]).ok();
    rig.database()
        .execute_batch("ALTER TABLE events DROP COLUMN is_transcript; DROP INDEX runs_by_session; PRAGMA user_version = 1")
        .unwrap();
    assert_eq!(rig.show(&id), before);
    rig.call(&["run", "--agent", "scripted", "say more"]).ok();
}

fn assert_long_log_is_copied(rig: &Rig, database: &str) {
    let size =
        |suffix| fs::metadata(rig.home.join(format!("{database}{suffix}"))).map_or(0, |file| file.len());
    rig.write("batch", "{\"command\": [\"true\"]}\n".repeat(20));
    while size("-wal") < 2100 * 4096 && size("") < 100_000 {
        rig.call(&["batch", "--jobs", "1", "batch"]).ok();
    }
    eventually("the database has the tasks", || size("") >= 100_000);
    assert!(size("-wal") < 4000 * 4096);
}

#[test]
fn a_long_write_ahead_log_is_copied_into_the_database_with_no_further_commit() {
    assert_long_log_is_copied(&Rig::new(), "tasks.db");
}

#[test]
fn the_log_of_a_database_behind_a_link_is_looked_after_too() {
    let rig = Rig::new();
    rig.call(&["run", "--", "true"]).ok();
    rig.call(&["shutdown"]).ok();
    fs::rename(rig.home.join("tasks.db"), rig.home.join("moved")).unwrap();
    std::os::unix::fs::symlink("moved", rig.home.join("tasks.db")).unwrap();
    assert_long_log_is_copied(&rig, "moved");
}
