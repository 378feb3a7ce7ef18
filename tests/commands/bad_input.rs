//! Bad input works, or gets one clear line.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::harness::{Ran, Rig};

#[track_caller]
fn assert_one_line(ran: &Ran, code: i32, naming: &str) {
    assert!(ran.code == code && ran.stdout.is_empty(), "{ran:?}");
    assert!(ran.stderr.lines().count() == 1 && ran.stderr.contains(naming), "{ran:?}");
}

#[test]
fn a_program_that_cannot_start_is_named_with_the_cause() {
    let rig = Rig::new();
    rig.shell(r"printf '#!/bin/sh\r\n' > dos; echo true > bare; chmod +x dos bare; touch plain").ok();
    for (program, code, cause) in [
        ("nowhere", 127, "no program `nowhere` on the PATH"),
        ("ls -l", 127, "sh -c"),
        ("CI=1", 127, "sh -c"),
        ("cd", 127, "sh -c"),
        ("", 127, "no program"),
        ("./dos", 126, "line endings"),
        ("./bare", 126, "#!"),
        ("./plain", 126, "execute permission"),
        ("/", 126, "Cannot run `/`"),
    ] {
        assert_one_line(&rig.call(&["run", "--", program]), code, cause);
    }
}

#[test]
fn a_missing_folder_or_file_is_named() {
    let rig = Rig::new();
    assert_one_line(&rig.call(&["run", "--cwd", "nowhere", "--", "true"]), 126, "nowhere");
    assert_one_line(&rig.call(&["run", "--stdin", "nowhere", "--", "true"]), 125, "nowhere");
    assert_one_line(&rig.call(&["run", "--stdin", ".", "--", "true"]), 125, "directory");
    assert_one_line(&rig.call(&["batch", "nowhere"]), 125, "nowhere");
    assert_one_line(
        &rig.shell("mkdir gone; cd gone; rmdir ../gone; subvisor run -- true"),
        125,
        "current folder",
    );
}

#[test]
fn an_unknown_id_is_refused_by_every_verb() {
    let rig = Rig::new();
    rig.call(&["run", "--", "true"]).ok();
    for id in ["t-zzzzzz", "nonsense", "", "../../etc", "t-é\n%"] {
        for verb in ["show", "output", "wait", "stop", "events"] {
            rig.call_json(&[verb, id]).refused("unknown_task");
        }
        rig.call_json(&["send", id, "hello"]).refused("unknown_task");
        rig.call_json(&["continue", id, "hello"]).refused("unknown_task");
        assert_one_line(&rig.call(&["show", id]), 125, "task");
    }
}

#[test]
fn wrong_usage_exits_with_2_and_starts_nothing() {
    let rig = Rig::new();
    for (line, naming) in [
        ("run --timeout soon -- true", "30s"),
        ("run --timeout 30 -- true", "30s"),
        ("run --timeout 0 -- true", "timeoutMs"),
        ("run --timeout -1 -- true", "timeoutMs"),
        ("run --timeout -1s -- true", "timeoutMs"),
        ("batch --jobs 0 -", "1 or more"),
        ("run --timeout 1.5 -- true", "timeoutMs"),
        ("run --timeout 99999999999999999999h -- true", "duration"),
        ("run --set gracems=1s -- true", "did you mean `graceMs`"),
        ("run --set graceMs -- true", "KEY=VALUE"),
        ("run --set maxRunning=1 -- true", "whole supervisor"),
        ("run --env A -- true", "NAME=VALUE"),
        ("run true", "after `--`"),
        ("run", "after `--`"),
        ("run --agent scripted two words", "one prompt"),
        ("wait --timeout -5s t-1", "duration"),
        ("stop --grace 5 t-1", "duration"),
        ("stop", "ID"),
        ("output t-1 --max-bytes lots", "size"),
        ("list --status done", "completed"),
        ("lsit", "did you mean `list`?"),
        ("rnu", "did you mean `run`?"),
        ("ps", "use `subvisor list`"),
        ("help logs", "use `subvisor output`"),
        ("kill t-1", "use `subvisor stop`"),
        ("cargo test", "`subvisor run -- PROGRAM`"),
        ("turn start", "use one of end"),
        ("run --name x -- true", "only its own options"),
        ("run ls -l", "after `--`"),
        ("run --backgroud -- true", "did you mean `--background`? (see `subvisor run --help`)"),
        ("--background run -- true", "'run --background'"),
        ("output t-1 --tail 5", "--max-bytes <N>, --follow"),
        ("status t-1", "`subvisor show ID`"),
        ("wait --all", "`subvisor join`"),
        ("setup", "needs <HOST>, as in `subvisor setup claude`"),
        ("setup remove claude", "--remove"),
        ("session end", "(see `subvisor session end --help`)"),
    ] {
        let args: Vec<_> = line.split(' ').collect();
        assert_one_line(&rig.call(&args), 2, naming);
        let ran = rig.call_json(&args);
        assert_eq!(ran.code, 2);
        assert_fields!(ran.json(), {"error.code": "invalid_input"});
    }
    assert!(rig.processes().is_empty());
}

#[test]
fn a_home_that_cannot_be_used_is_named() {
    let rig = Rig::new();
    rig.write("file", "");
    // Not even root can make a folder in /proc.
    for home in ["file", "file/below", "/proc/self/subvisor"] {
        assert_one_line(&rig.call(&["--home", home, "run", "--", "true"]), 125, home);
    }
}

#[test]
fn a_home_may_be_longer_than_a_socket_path_and_not_utf8() {
    let mut rig = Rig::new();
    rig.home = rig.path(&"long ".repeat(40)).join(OsStr::from_bytes(b"h\xffme"));
    assert_eq!(rig.call(&["run", "--", "subvisor", "run", "--", "echo", "hello"]).ok().stdout, "hello\n");
    assert_fields!(rig.json(&["status"]), {"running": true});
}

#[test]
fn arguments_variables_and_folders_need_not_be_utf8() {
    let rig = Rig::new();
    let ran = rig.shell(
        r#"odd=$(printf 'a\377'); mkdir "$odd"
           A=$odd subvisor run --cwd "$odd" --env "B=$odd" -- sh -c 'printf %s "$0$A$B$(basename "$PWD")"' "$odd""#,
    );
    assert_eq!(ran.ok().raw_stdout, b"a\xff".repeat(4));
    assert!(rig.list()[0]["description"].as_str().unwrap().ends_with("a\u{fffd}"));
    assert_one_line(&rig.shell(r#"subvisor show "$(printf '\377')""#), 2, "UTF-8");
}

#[test]
fn closed_streams_cause_no_panic_and_no_hang() {
    let rig = Rig::new();
    rig.shell("subvisor run -- sh -c 'echo out; echo err >&2' <&- >&- 2>&-").ok();
    let id = rig.first_task();
    assert_fields!(rig.show(&id), {"result.text": "out\n"});
    for verb in [&["list"][..], &["show", &id], &["output", &id], &["wait", &id], &["events"], &["status"]] {
        let (_, unread) = std::io::pipe().unwrap();
        let ran = Ran::from(rig.command(verb).stdout(unread).output().unwrap());
        // Another test's child may hold the reading end between its fork and its exec.
        assert!(matches!((ran.code, ran.stderr.is_empty()), (141, true) | (0, _)), "{verb:?}: {ran:?}");
    }
}

#[test]
fn an_endless_input_is_refused() {
    let rig = Rig::new();
    rig.call_json(&["run", "--background", "--stdin", "/dev/zero", "--", "true"]).refused("too_large");
    rig.call_json(&["batch", "/dev/zero"]).refused("too_large");
}

#[test]
fn a_tilde_that_no_shell_expanded_is_the_users_folder() {
    let rig = Rig::new();
    assert_fields!(rig.json(&["--home=~/home", "status"]), {"home": rig.home});
}

#[test]
fn a_closed_folder_on_the_path_does_not_make_a_missing_program_exist() {
    let rig = Rig::new();
    rig.shell("mkdir -m 0 closed").ok();
    for verb in ["run", "session run"] {
        assert_one_line(
            &rig.shell(&format!("PATH=$PATH:$PWD/closed subvisor {verb} -- nowhere")),
            127,
            "nowhere",
        );
    }
    rig.shell("rmdir closed").ok();
}

#[test]
fn a_prompt_in_another_encoding_is_refused_and_not_garbled() {
    let rig = Rig::new();
    for (saved, line) in [(&b"one\ncaf\xe9"[..], 2), (b"\xff\xfeh\0i\0", 1), (b"h\0i\0", 1)] {
        let ran = rig.call_with_stdin(&["run", "--runner", "text", "--prompt", "-", "--", "cat"], saved);
        assert_one_line(&ran, 125, &format!("line {line} is not UTF-8"));
    }
}

#[test]
fn a_huge_wrong_value_does_not_bury_the_cause() {
    let ran = Rig::new().call(&["run", "--timeout", &"many words ".repeat(10_000), "--", "true"]);
    assert_one_line(&ran, 2, "is not a duration");
    assert!(ran.stderr.len() < 1000, "{ran:?}");
}

#[test]
fn a_home_may_be_as_long_as_the_store_allows() {
    let mut rig = Rig::new();
    let folder = rig.path("").canonicalize().unwrap().join("a".repeat(250));
    rig.home = folder.join("b".repeat(490 - folder.as_os_str().len() - 1));
    rig.call(&["run", "--", "true"]).ok();
    let longer = format!("{}b", rig.home.display());
    assert_one_line(&rig.call(&["--home", &longer, "run", "--", "true"]), 125, "over 490 bytes");
}

#[test]
fn a_relative_user_folder_gives_an_absolute_home() {
    let rig = Rig::new();
    let status = rig.shell("unset SUBVISOR_HOME; HOME=me subvisor status --json").ok().json();
    assert!(status["home"].as_str().unwrap().starts_with('/'), "{status}");
}

#[test]
fn keys_that_look_like_secrets_stay_apart() {
    let rig = Rig::new();
    let run = |key: &str, word: &str| {
        rig.shell(&format!("CACHE_KEY={key} subvisor run --key {key} -- echo {word}")).ok().stdout
    };
    let said = [run("linux-build-1", "a"), run("linux-build-2", "b"), run("linux-build-1", "c")];
    assert_eq!(said.concat(), "a\nb\na\n");
}

#[test]
fn a_mistyped_folder_costs_only_its_own_run() {
    let rig = Rig::new();
    let id = rig.start(&["--agent", "scripted", "checkpoint a; answer one"]);
    rig.wait(&id);
    assert_one_line(&rig.call(&["continue", "--cwd", "nowhere", &id, "answer two"]), 126, "nowhere");
    assert_eq!(rig.call(&["continue", &id, "answer three"]).ok().stdout, "three");
}

#[test]
fn a_wrong_script_fails_with_its_step() {
    let rig = Rig::new();
    for (step, cause) in [
        ("exit 256", "0 to 255"),
        ("usage NaN 1 1", "0 or more"),
        ("hang 5s", "`sleep`"),
        ("repeat 3", "then a step"),
        (&"repeat 1 ".repeat(100_000), "16 deep"),
    ] {
        let ran = rig.call_with_stdin(&["run", "--agent", "scripted", "-"], format!("# first\r{step}"));
        assert_one_line(&ran, 1, cause);
    }
}
