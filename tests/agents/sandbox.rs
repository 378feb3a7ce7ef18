//! `--sandbox` and `maxMemoryBytes`.

use std::net::TcpListener;
use std::os::unix::net::UnixListener;

use serde_json::{Value, json};

use crate::harness::{Rig, eventually, pid};
use crate::support::{assert_cancelled, id, text};

fn rig() -> Rig {
    let rig = Rig::new();
    rig.shell("mkdir work work/inner outside extra; echo kept >outside/file").ok();
    rig
}

/// A script that prints those of these commands which succeed.
fn trying(commands: &[&str]) -> String {
    commands
        .iter()
        .enumerate()
        .map(|(n, command)| format!("if ({command}) >/dev/null 2>&1; then echo {n}; fi\n"))
        .collect()
}

#[track_caller]
fn sandboxed(rig: &Rig, script: &str) -> Value {
    rig.json(&["run", "--sandbox", "--cwd", "work", "--", "sh", "-c", script])
}

#[test]
fn it_writes_only_its_folder_and_its_own_tmpdir() {
    let rig = rig();
    if rig.refuses_sandbox() {
        return;
    }
    let allowed = [
        "echo x >file; mv file inner/; rm inner/file",
        "mktemp",
        "cat ../outside/file",
        "echo $TMPDIR >tmpdir",
    ];
    assert_eq!(text(&sandboxed(&rig, &trying(&allowed))), "0\n1\n2\n3\n");
    let denied = [
        "echo x >>../outside/file",
        "touch ../outside/new",
        "rm ../outside/file",
        "mv ../outside/file .",
        "ln ../outside/file link",
        "ln -s ../outside/file soft && echo x >soft",
        "mktemp -p /tmp",
        "echo {} >$SUBVISOR_HOME/config.jsonc",
    ];
    assert_eq!(text(&sandboxed(&rig, &trying(&denied))), "");
    let scratch = rig.read_when_written("work/tmpdir");
    eventually("its TMPDIR is gone", || !std::path::Path::new(&scratch).exists());
}

#[test]
fn it_is_kept_from_other_tasks_logs_and_processes() {
    let rig = rig();
    if rig.refuses_sandbox() {
        return;
    }
    let other = rig.running(&rig.start(&["--", "sh", "-c", "echo private; sleep 300"]));
    rig.has_said(id(&other), "private");
    let denied = [
        "cat $SUBVISOR_HOME/logs/*.out",
        "cat $SUBVISOR_HOME/tasks.db",
        &format!("subvisor output {}", id(&other)),
        &format!("kill -0 {}", other["pid"]),
        &format!("kill -0 {}", rig.supervisor()),
        "kill -0 $PPID",
    ];
    assert_eq!(text(&rig.json(&["run", "--", "sh", "-c", &trying(&denied)])), "0\n1\n3\n4\n5\n");
    assert_eq!(text(&sandboxed(&rig, &trying(&denied))), "");
    assert_eq!(text(&sandboxed(&rig, &trying(&["sleep 300 & kill $!", "subvisor status"]))), "0\n1\n");
}

#[test]
fn nested_tasks_and_later_runs_stay_inside() {
    let rig = rig();
    if rig.refuses_sandbox() {
        return;
    }
    rig.configure(&json!({"agents": {"wide": {"runner": "text", "command": ["sh"], "sandbox": {"write": ["~/outside"]}},
                                     "far": {"runner": "text", "command": ["sh"], "launcher": ["env"]}}}).to_string());
    let escapes = [
        "subvisor run -- touch ../outside/1",
        "env -i $(command -v subvisor) run --cwd ../outside -- /usr/bin/touch 2",
        "subvisor run --sandbox --cwd ../outside -- touch 3",
        "subvisor run --agent wide 'touch ~/outside/4 && echo done'",
        "subvisor run --agent far 'touch ~/outside/5 && echo done'",
        "subvisor run -- subvisor run -- touch ../outside/6",
        "subvisor run --sandbox --cwd inner -- touch ../tightened",
        "subvisor run -- touch allowed",
    ];
    assert_eq!(text(&sandboxed(&rig, &trying(&escapes))), "7\n");
    assert!(text(&sandboxed(&rig, "subvisor run --json --worktree -- true")).contains("not_permitted"));

    let first = rig.json(&["run", "--sandbox", "--cwd", "work", "--agent", "scripted", "checkpoint c"]);
    assert_fields!(rig.json(&["continue", id(&first), "shell touch ../outside/7"]), {"sandbox": true, "toolCalls": 1});
    assert_eq!(rig.shell("ls outside").stdout, "file\n");
}

#[test]
fn a_role_can_list_paths_and_deny_tcp() {
    let rig = rig();
    if rig.refuses_sandbox() {
        return;
    }
    let role = |sandbox| json!({"runner": "text", "command": ["bash"], "sandbox": sandbox});
    let roles = json!({"plain": role(json!(true)), "own": role(json!({"write": ["~/extra"], "denyTcp": true})), "wrong": role(json!({"write": ["/no/such"]}))});
    rig.configure(&json!({"agents": roles}).to_string());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let script = trying(&[
        "touch ~/extra/new",
        &format!("exec 3<>/dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port()),
    ]);
    let run = |role| rig.call_json(&["run", "--cwd", "work", "--agent", role, &script]);
    assert_eq!([text(&run("plain").json()), text(&run("own").json())], ["1\n", "0\n"]);
    assert!(run("wrong").refused("invalid_input").contains("/no/such"));
}

#[test]
fn it_reaches_no_other_supervisor_where_the_kernel_can_prevent_that() {
    let rig = rig();
    if rig.refuses_sandbox() {
        return;
    }
    let other = UnixListener::bind(rig.path("outside/supervisor.sock")).unwrap();
    other.set_nonblocking(true).unwrap();
    sandboxed(&rig, "timeout 1 subvisor --home ../outside list");
    assert_eq!(other.accept().is_err(), subvisor_worker::os::landlock::guards_sockets());
}

#[test]
fn a_folder_that_holds_the_home_is_refused() {
    let rig = rig();
    if rig.refuses_sandbox() {
        return;
    }
    assert!(
        rig.call_json(&["run", "--sandbox", "--", "true"])
            .refused("invalid_input")
            .contains("subvisor's home")
    );
}

/// Holds 20 MB, and takes up to 60 while it reads them.
const HOLDER: &str = r#"x=$(head -c 20000000 /dev/zero | tr '\0' x)"#;

#[test]
fn a_tree_over_its_memory_ends_with_the_figure_while_its_sibling_goes_on() {
    let rig = Rig::new();
    let start = |script: &str| rig.start(&["--set", "maxMemoryBytes=100MB", "--", "sh", "-c", script]);
    // Eight forks share the same pages.
    let sibling =
        start(&format!("{HOLDER}; for i in $(seq 8); do (sleep 300; echo) & done; echo >shared; wait"));
    rig.read_when_written("shared");
    let greedy =
        rig.wait(&start(&format!("for i in $(seq 8); do ({HOLDER}; setsid sleep 300; echo) & done; wait")));
    assert_cancelled(&greedy, "memory", "maxMemoryBytes is 100000000");
    assert!(greedy["memoryBytes"].as_u64().unwrap() > 100_000_000, "{greedy:#}");
    assert_fields!(rig.show(&sibling), {"status": "running"});
    rig.call(&["set", &sibling, "maxMemoryBytes=10MB"]).ok();
    assert_fields!(rig.wait(&sibling), {"reason": "memory"});
    rig.assert_no_programs();
}

#[test]
fn the_kernel_is_to_kill_a_task_before_its_worker_or_the_supervisor() {
    let rig = Rig::new();
    let task = rig.running(&rig.start(&["--", "sleep", "300"]));
    let score = |pid| {
        std::fs::read_to_string(format!("/proc/{pid}/oom_score_adj")).unwrap().trim().parse::<i32>().unwrap()
    };
    let own = score(std::process::id() as i32);
    assert_eq!([pid(&task["workerPid"]), rig.supervisor()].map(score), [own, own]);
    assert_eq!(score(pid(&task["pid"])), (own.max(0) + 500).min(1000));
}
