//! Stored output is bounded, and can be paged through and followed.

use serde_json::json;

use crate::harness::{Ran, Rig, pid, procs};
use crate::support::{GATE, files, next_line, numbers};

const MIB: u64 = 1 << 20;

#[test]
fn a_flood_grows_neither_disk_nor_memory_and_can_be_stopped() {
    for flood in ["yes", "cat /dev/zero", "cat /dev/urandom >&2"] {
        let rig = Rig::new();
        let id = rig.start_sh(&["--set", "maxOutputBytes=1MiB"], flood);
        let task = rig.has_written(&id, 4 * MIB);
        let memory = || procs::resident_kib(rig.supervisor()) + procs::resident_kib(pid(&task["workerPid"]));
        let before = memory();
        rig.has_written(&id, task["outputBytes"].as_u64().unwrap() + 200 * MIB);
        assert!(memory() < before + 16 * 1024, "{flood}");

        let task = rig.json(&["stop", &id]);
        let kept = task["outputBytes"].as_u64().unwrap() - task["droppedBytes"].as_u64().unwrap();
        let on_disk: usize = files(&rig.home.join("logs")).iter().map(|(_, content)| content.len()).sum();
        assert!(kept <= MIB && on_disk as u64 <= MIB + 4096, "{flood}: {kept}, {on_disk}");
        assert!(task["result"]["text"].as_str().unwrap().len() <= 16_000, "{flood}");
    }
}

#[test]
fn head_and_tail_are_kept_and_the_rest_is_counted() {
    let rig = Rig::new();
    let whole = numbers(100_000);
    let task = rig.record_of(&["--set", "maxOutputBytes=4KiB", "--set", "maxResultBytes=500"], "seq 100000");
    assert_fields!(task, {"outputBytes": whole.len(), "result.totalBytes": whole.len(), "result.truncated": true});
    let text = task["result"]["text"].as_str().unwrap();
    assert!(text.len() <= 500 && text.starts_with("1\n") && text.ends_with("100000\n") && text.contains('…'));

    let stored = rig.call(&["output", task["id"].as_str().unwrap()]).ok().stdout;
    let (head, tail) =
        stored.split_once(&format!("\n[… {} bytes dropped …]\n", task["droppedBytes"])).unwrap();
    assert!(whole.starts_with(head) && whole.ends_with(tail) && head.len().min(tail.len()) > 500);
    assert_fields!(task, {"droppedBytes": whole.len() - head.len() - tail.len()});
}

#[test]
fn paging_steps_over_what_was_dropped() {
    let rig = Rig::new();
    let (whole, id) = (numbers(100_000), rig.start_sh(&["--set", "maxOutputBytes=4KiB"], "seq 100000"));
    let dropped = rig.wait(&id)["droppedBytes"].as_u64().unwrap() as usize;
    let (mut offset, mut read) = (0, 0);
    while offset < whole.len() {
        let page = rig.json(&["output", &id, "--offset", &offset.to_string(), "--max-bytes", "700"]);
        let (content, next) =
            (page["content"].as_str().unwrap(), page["nextOffset"].as_u64().unwrap() as usize);
        assert!(next > offset && content.len() <= 700 && whole[..next].ends_with(content), "{page}");
        (offset, read) = (next, read + content.len());
    }
    assert_eq!(read + dropped, whole.len());
}

#[test]
fn output_gives_either_stream_from_any_offset() {
    let rig = Rig::new();
    let id = rig.start_sh(&[], "printf aé€; printf oops >&2");
    rig.wait(&id);
    let page = |options: &[&str]| rig.call_json(&[&["output", &id], options].concat()).ok().json();
    assert_eq!(
        page(&[]),
        json!({"content": "aé€", "nextOffset": 6, "totalBytes": 6, "droppedBytes": 0, "status": "completed"})
    );
    assert_fields!(page(&["--stderr"]), {"content": "oops", "totalBytes": 4});
    assert_fields!(page(&["--offset", "1", "--max-bytes", "4"]), {"content": "é", "nextOffset": 3});
    assert_fields!(page(&["--stderr", "--max-bytes", "2"]), {"content": "oo", "nextOffset": 2});
    assert_fields!(page(&["--offset", "3", "--max-bytes", "1"]), {"content": "€", "nextOffset": 6});
    assert_fields!(page(&["--max-bytes", "0"]), {"content": "", "nextOffset": 0, "totalBytes": 6});
    assert_fields!(page(&["--offset", "99"]), {"content": "", "totalBytes": 6});
}

#[test]
fn json_gives_a_log_that_is_larger_than_the_callers_memory() {
    let rig = Rig::new();
    let id = rig.start_sh(&[], r#"yes 'a "€uro"' | head -n 2000000"#);
    rig.wait(&id);
    let whole = rig.shell(&format!("ulimit -d 16000; subvisor output --json {id}")).ok().json();
    assert!(whole["content"] == "a \"€uro\"\n".repeat(2_000_000));
}

#[test]
fn follow_prints_what_comes_until_the_task_ends() {
    let rig = Rig::new();
    let id = rig.start_sh(&[], &format!("echo first; {GATE}; seq 200000"));
    let mut follower = rig.spawn(&["output", "--follow", &id]);
    assert_eq!(next_line(&mut follower), "first");
    assert_fields!(rig.json(&["output", &id]), {"content": "first\n", "status": "running"});
    rig.write("go", "");
    assert!(Ran::of(follower).ok().stdout == numbers(200_000));
}

#[test]
fn following_a_quiet_task_ends_when_the_reader_leaves() {
    let rig = Rig::new();
    let id = rig.start_sh(&[], "echo ready; exec sleep 300");
    assert_eq!(rig.shell(&format!("subvisor output --follow {id} | head -1")).ok().stdout, "ready\n");
    rig.shell(&format!("subvisor events --follow {id} | head -1")).ok();
    assert_fields!(rig.show(&id), {"status": "running"});
}

#[test]
fn follow_ends_with_a_task_that_never_started() {
    let rig = Rig::with_config(r#"{"background_task": {"maxRunning": 1}}"#);
    let ids = [(); 2].map(|()| rig.start(&["--", "sleep", "300"]));
    let follower = rig.spawn(&["output", "--follow", &ids[1]]);
    rig.call(&["stop", &ids[1]]).ok();
    assert_eq!(Ran::of(follower).ok().stdout, "");
}

#[test]
fn output_that_is_not_utf8_is_stored_exactly_and_made_valid_in_json() {
    let rig = Rig::new();
    assert_eq!(rig.run_sh(&[], r"printf 'a\377\0\303'").ok().raw_stdout, b"a\xff\0\xc3");
    let id = rig.first_task();
    assert_eq!(rig.call(&["output", &id]).raw_stdout, b"a\xff\0\xc3");
    assert_fields!(rig.show(&id), {"result.text": "a\u{fffd}\0\u{fffd}"});
    assert_fields!(rig.json(&["output", &id]), {"content": "a\u{fffd}\0\u{fffd}", "nextOffset": 4});
}

#[test]
fn a_result_stays_within_its_bound_when_invalid_bytes_swell() {
    let rig = Rig::new();
    let task = rig.record_of(&["--set", "maxResultBytes=300"], r"head -c 200 /dev/zero | tr '\0' '\377'");
    assert!(task["result"]["text"].as_str().unwrap().len() <= 300, "{task}");
}
