//! Secrets are masked in all that is stored or returned, and the environment is not kept.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use crate::harness::Rig;
use crate::support::{GATE, files};

const SECRET: &str = "hunter2-correct-horse";
const SET_SECRET: [&str; 2] = ["--env", "API_TOKEN=hunter2-correct-horse"];

fn holders(rig: &Rig, text: &str) -> Vec<PathBuf> {
    let holds = |content: &[u8]| memchr::memmem::find(content, text.as_bytes()).is_some();
    files(&rig.home).into_iter().filter(|(_, content)| holds(content)).map(|(path, _)| path).collect()
}

#[track_caller]
fn assert_secret_is_nowhere(rig: &Rig, id: &str) {
    for verb in [
        &["show", id][..],
        &["list"],
        &["output", id],
        &["output", "--stderr", id],
        &["events"],
        &["wait", id],
    ] {
        let ran = rig.call_json(verb);
        assert!(!ran.stdout.contains(SECRET) && !ran.stderr.contains(SECRET), "{verb:?}: {ran:?}");
    }
    assert_eq!(holders(rig, SECRET), [""; 0].map(PathBuf::from));
}

#[test]
fn a_secret_that_is_split_across_writes_is_masked() {
    let rig = Rig::new();
    let id = rig.start_sh(&SET_SECRET, &format!("printf '(hunter2-cor'; {GATE}; echo 'rect-horse)'"));
    rig.has_written(&id, 1);
    assert_fields!(rig.json(&["output", &id]), {"content": "("});
    rig.write("go", "");
    assert_fields!(rig.wait(&id), {"result.text": "(***)\n"});
    assert_secret_is_nowhere(&rig, &id);
}

#[test]
fn a_foreground_caller_sees_the_secret_and_nothing_stored_does() {
    let rig = Rig::new();
    let ran = rig.shell(&format!(
        "DB_PASSWORD={SECRET} subvisor run --key {SECRET} -- sh -c 'echo $0; echo $0 >&2; exit 1' {SECRET}"
    ));
    assert_eq!((ran.stdout.trim(), ran.stderr.trim()), (SECRET, SECRET));
    assert_secret_is_nowhere(&rig, &rig.first_task());
}

#[test]
fn a_secret_is_masked_in_the_message_of_a_failed_start() {
    for options in [&["--", SECRET][..], &["--cwd", SECRET, "--description", SECRET, "--", "true"]] {
        let rig = Rig::new();
        let id = rig.start(&[&SET_SECRET, options].concat());
        assert_fields!(rig.wait(&id), {"reason": "spawn_failed"});
        assert_secret_is_nowhere(&rig, &id);
    }
}

#[test]
fn a_secret_is_masked_in_every_event_of_an_agent() {
    let rig = Rig::new();
    for end in ["answer", "error"] {
        let steps = ["say", "print", "checkpoint", "repeat 12 tool", "tool login", end]
            .map(|step| format!("{step} {SECRET}"));
        let id = rig.start(&[&SET_SECRET[..], &["--agent", "scripted", &steps.join(";")]].concat());
        assert_fields!(rig.wait(&id), {"lastToolInput": "\"***\""});
        assert_secret_is_nowhere(&rig, &id);
    }
}

#[test]
fn short_values_paths_and_other_names_stay_readable() {
    let rig = Rig::new();
    let options =
        ["--env", "A_KEY=short", "--env", "SSH_KEY=/home/me/.ssh/id_rsa", "--env", "KEYS=twelve-or-more"];
    let task = rig.record_of(&options, "echo $A_KEY $SSH_KEY $KEYS");
    assert_fields!(task, {"result.text": "short /home/me/.ssh/id_rsa twelve-or-more\n"});
}

#[test]
fn the_environment_is_on_disk_only_in_private_and_while_its_task_lives() {
    let rig = Rig::with_config(r#"{"background_task": {"maxRunning": 1}}"#);
    let start = |script| rig.start_sh(&["--env", "PLAIN=an-ordinary-value"], script);
    let ids = [GATE, "true", "true"].map(start);
    for path in holders(&rig, "an-ordinary-value") {
        assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o600, "{path:?}");
    }
    rig.call(&["stop", &ids[1]]).ok();
    rig.write("go", "");
    rig.call(&["wait", &ids[0], &ids[2]]).ok();
    assert_eq!(holders(&rig, "an-ordinary-value"), [""; 0].map(PathBuf::from));
}

#[test]
fn the_supervisor_does_not_keep_its_starters_secrets() {
    let rig = Rig::new();
    rig.shell(&format!("API_TOKEN={SECRET} subvisor run -- true")).ok();
    let environment = std::fs::read_to_string(format!("/proc/{}/environ", rig.supervisor())).unwrap();
    assert!(!environment.contains(SECRET));
}
