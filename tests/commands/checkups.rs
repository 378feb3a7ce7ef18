//! `doctor` and `metrics`.

use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use crate::harness::{Ran, Rig, eventually};

/// The findings of a level, each as its message and its remedy.
fn findings(ran: &Ran, level: &str) -> String {
    let all = ran.json()["findings"].as_array().unwrap().clone();
    let line = |finding: &Value| format!("{} -> {}\n", finding["message"], finding["remedy"]);
    all.iter().filter(|finding| finding["level"] == level).map(line).collect()
}

/// With no program on its `PATH` but those in the rig's folder, so that no real agent CLI is run.
fn doctor(rig: &Rig) -> Ran {
    rig.command(&["doctor", "--json"]).env("PATH", rig.path("")).output().unwrap().into()
}

#[test]
fn doctor_finds_nothing_wrong_with_a_fresh_machine_and_changes_nothing() {
    let rig = Rig::new();
    std::fs::set_permissions(
        rig.write("codex", "#!/bin/sh\necho codex-cli 9.9"),
        PermissionsExt::from_mode(0o755),
    )
    .unwrap();
    // A file that another test's fork still holds open for writing cannot be run.
    eventually("it can be run", || rig.program(rig.path("codex")).output().is_ok());
    let ran = doctor(&rig).ok();
    assert!(findings(&ran, "ok").contains("codex: codex-cli 9.9"), "{ran:?}");
    assert!(findings(&ran, "note").contains("npm install -g @google/gemini-cli"), "{ran:?}");
    assert!(!rig.home.exists());
}

#[test]
fn doctor_names_each_problem_with_its_remedy() {
    let rig = Rig::with_config(r#"{"background_task": {"maxToolCall": 5}}"#);
    assert!(findings(&doctor(&rig), "problem").contains("did you mean `maxToolCalls`"));
    rig.configure(r#"{"agents": {"mine": {"runner": "text", "command": ["absent"]}}}"#);
    rig.call(&["setup", "codex"]).ok();
    assert!(findings(&doctor(&rig), "warning").contains("/hooks"));
    std::fs::remove_file(rig.path(".codex/hooks.json")).unwrap();
    let ran = doctor(&rig);
    let problems = findings(&ran, "problem");
    assert!(
        problems.contains("no program absent")
            && problems.contains("lacks the hook for Stop")
            && problems.contains("subvisor setup codex"),
        "{problems}"
    );
    assert_eq!(ran.code, 1);
}

#[test]
fn doctor_sees_what_the_supervisor_inherited_and_that_it_is_stopped() {
    let rig = Rig::new();
    rig.shell("ulimit -n 300; nice -n 19 subvisor run -- true").ok();
    let warnings = findings(&doctor(&rig), "warning");
    assert!(
        warnings.contains("hard limit of 300 on open files") && warnings.contains("subvisor shutdown"),
        "{warnings}"
    );
    let supervisor = rig.supervisor();
    rig.signal(supervisor, nix::sys::signal::SIGSTOP);
    let problems = findings(&doctor(&rig), "problem");
    rig.signal(supervisor, nix::sys::signal::SIGCONT);
    assert!(problems.contains(&format!("kill -CONT {supervisor}")), "{problems}");
}

#[test]
fn metrics_count_ended_and_running_tasks_and_start_no_supervisor() {
    let rig = Rig::with_config(
        r#"{"agents": {"a\"b\\": {"runner": "events", "command": ["subvisor", "scripted"]}}}"#,
    );
    assert!(rig.call(&["metrics"]).ok().stdout.ends_with("\nsubvisor_up 0\n"));
    rig.call(&["run", "--", "false"]);
    rig.call(&["run", "--agent", "a\"b\\", "usage 10 5 0.25"]).ok();
    let live = rig.start(&["--agent", "a\"b\\", "usage 1 1 0.5; hang"]);
    eventually("it has spent", || rig.show(&live)["usage"]["costUsd"].is_number());
    let metrics = rig.call(&["metrics"]).ok().stdout;
    for line in [
        r#"subvisor_tasks{status="running"} 1"#,
        r#"subvisor_runs_ended_total{reason="exit",role="command",status="failed"} 1"#,
        r#"subvisor_cost_usd_total{role="a\"b\\"} 0.75"#,
    ] {
        assert!(metrics.lines().any(|own| own == line), "no {line} in {metrics}");
    }
}
