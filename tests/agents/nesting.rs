//! Calls from inside a task.

use serde_json::{Value, json};

use crate::harness::{Rig, eventually};
use crate::support::{assert_cancelled, id, mirror_role, text, told};

/// What a command prints that runs this script as a task.
fn inside(rig: &Rig, options: &[&str], script: &str) -> Value {
    let task = rig.json(&[&["run"], options, &["--", "sh", "-c", script]].concat());
    serde_json::from_str(text(&task)).unwrap_or_else(|error| panic!("{error}: {task:#}"))
}

#[test]
fn a_nested_call_is_known_whatever_its_environment_and_session_say() {
    let rig = Rig::new();
    let child = inside(
        &rig,
        &[],
        "(setsid env -i $(command -v subvisor) run --json --session other -- /bin/true > child &)
         until [ -s child ]; do sleep 0.02; done; cat child",
    );
    assert_fields!(child, {"parent": rig.list()[0]["id"], "status": "completed"});
    assert_ne!(child["session"], "other");
}

#[test]
fn a_task_sees_nothing_outside_and_cannot_shut_down_or_restart() {
    let rig = Rig::new();
    let other = rig.start_script(&[], "hang");
    assert_eq!(inside(&rig, &[], "subvisor list --all --json --session default"), json!([]));
    for (call, code) in [
        (&*format!("stop {other}"), "unknown_task"),
        ("shutdown", "not_permitted"),
        ("restart", "not_permitted"),
        ("session end default", "not_permitted"),
    ] {
        assert_fields!(inside(&rig, &[], &format!("subvisor --json {call}; true")), {"error.code": code});
    }
    assert_fields!(rig.running(&other), {"status": "running"});
}

#[test]
fn a_task_joins_its_own_children_and_its_session_does_not() {
    let rig = Rig::new();
    let script = "subvisor run --background -- echo joined >&2; subvisor join --json; subvisor run --background -- true >&2";
    assert_fields!(inside(&rig, &["--session", "s"], script)["results"][0], {"result.text": "joined\n"});
    assert!(rig.join("s").is_empty());
}

#[test]
fn an_agent_that_starts_copies_of_itself_is_held_and_ends_with_its_root() {
    for (depth, descendants, tasks, refusals, code) in
        [(3, 50, 13, 27, "depth_exceeded"), (9, 2, 3, 7, "too_many_tasks")]
    {
        let rig = Rig::with_limits(
            json!({"defaultConcurrency": 0, "maxDepth": depth, "maxDescendants": descendants}),
        );
        // The countdown bounds it even if no guard does.
        rig.write("copy", "[ $1 -gt 0 ] && for _ in 1 2 3; do
            subvisor run --json --background --runner text -- sh copy $(($1 - 1)) >> replies; done; exec sleep 300");
        let root = rig.start(&["--runner", "text", "--", "sh", "copy", "3"]);
        let replies = || std::fs::read_to_string(rig.path("replies")).unwrap_or_default();
        eventually("every copy has tried", || replies().lines().count() >= tasks - 1 + refusals);
        assert_eq!((rig.list().len(), replies().matches(code).count()), (tasks, refusals));

        rig.call(&["stop", &root]).ok();
        rig.assert_no_programs();
        rig.list()[1..].iter().for_each(|task| assert_cancelled(task, "turn_ended", "parent"));
    }
}

#[test]
fn a_parent_that_ends_takes_its_children_with_it() {
    let rig = Rig::new();
    let child = inside(
        &rig,
        &[],
        "subvisor wait --json --until running $(subvisor run -b --scope session -- sleep 300)",
    );
    rig.assert_no_programs();
    assert_cancelled(&rig.show(id(&child)), "turn_ended", "parent");
    assert_fields!(rig.list()[0], {"status": "completed"});
}

#[test]
fn a_full_pool_cannot_deadlock_nesting() {
    let rig = Rig::with_limits(json!({"maxRunning": 1, "maxQueued": 0, "defaultConcurrency": 1}));
    let nest = ["subvisor", "run", "--runner", "text", "--"];
    let id = rig.start(&[&nest[2..], &nest, &nest, &["echo", "deepest"]].concat());
    assert_fields!(rig.wait(&id), {"result.text": "deepest\n"});
}

#[test]
fn what_children_spend_counts_toward_the_top_level_budget() {
    let rig = Rig::new();
    let spend = "shell subvisor run --agent scripted 'usage 1 1 0.4'";
    let task = rig.play(&["--max-cost", "1"], &format!("usage 1 1 0.3\n{spend}\n{spend}\nhang"));
    assert_cancelled(&task, "budget", "maxCostUsd is $1.00");
    assert_fields!(task, {"usage.costUsd": 0.3});
    rig.assert_no_programs();
}

#[test]
fn a_nested_task_can_only_tighten_limits() {
    let rig = Rig::new();
    for (asked, granted) in [("off", 5), ("2", 2)] {
        let call = format!(
            "subvisor run --json --max-tool-calls {asked} --agent scripted 'repeat 9 tool read {{n}}; hang'; true"
        );
        assert_fields!(inside(&rig, &["--max-tool-calls", "5"], &call), {"reason": "max_tool_calls", "toolCalls": granted});
    }
}

#[test]
fn a_nested_task_can_only_narrow_permissions_also_through_a_command() {
    let rig = Rig::with(json!({"agents": {"mirror": mirror_role(json!({"permissions": "full"}))}}));
    for between in ["", "subvisor run --"] {
        let call = format!("{between} subvisor run --json --permissions full --agent mirror hello");
        let child = inside(&rig, &["--runner", "text", "--permissions", "read-only"], &call);
        assert_fields!(told(&child), {"permissions": "read-only"});
    }
}

#[test]
fn a_silence_clock_of_the_parent_does_not_reach_a_quiet_command() {
    let rig = Rig::new();
    let task = rig.play(&[], "shell subvisor run -- true");
    assert_fields!(task, {"status": "completed"});
    assert_fields!(rig.show(id(&rig.list()[1])), {"limits.staleTimeoutMs": "off", "limits.timeoutMs": "off"});
}

#[test]
fn an_inherited_home_variable_cannot_lead_a_nested_call_astray() {
    let rig = Rig::new();
    for outer in ["SUBVISOR_HOME=home subvisor", "SUBVISOR_HOME=$PWD/other subvisor --home home"] {
        let ran = rig.shell(&format!("mkdir -p sub; {outer} run --cwd sub -- subvisor status --json"));
        assert_fields!(ran.ok().json(), {"pid": rig.supervisor()});
    }
}
