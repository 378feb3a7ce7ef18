//! Which session a server and a hook act on, and how long it lasts.

use nix::sys::signal::SIGKILL;
use serde_json::json;

use crate::harness::{Rig, eventually};
use crate::host::{LABEL, Server, assert_has, event, id_in};

#[test]
fn two_hosts_see_nothing_of_each_other_and_one_that_is_killed_leaves_nothing() {
    let rig = Rig::new();
    let (mut first, mut second) = (Server::under_own_host(&rig), Server::under_own_host(&rig));
    let agent = first.background("shell setsid sleep 300");
    let command = id_in(&first.call("task_create", json!({"command": "sleep 300"})));
    let other = second.background("hang");
    assert!(!second.call("task_list", json!({})).contains(&agent));
    assert_has(&second.refusal("task_stop", json!({"taskId": agent})), "unknown_task");
    assert_eq!(rig.hook(&[], event("Stop")), None, "this process is the host of neither");

    // After a crash, the next supervisor must know the host too.
    rig.signal(rig.supervisor(), SIGKILL);
    first.child.kill().unwrap();
    [&agent, &command].into_iter().for_each(|id| assert_fields!(rig.wait(id), {"reason": "owner_gone"}));
    assert_fields!(rig.show(&other), {"status": "running"});
    second.child.kill().unwrap();
    eventually("the servers have left with their hosts", || rig.programs().is_empty());
}

#[test]
fn a_session_outlasts_a_restart_of_its_server_but_not_its_absence() {
    let rig = Rig::with_config(r#"{"background_task": {"sessionGoneTimeoutMs": "2s"}}"#);
    let mut first = Server::start(&rig, "test", &[]);
    let (quick, slow) = (first.background("answer kept"), first.background("hang"));
    first.child.kill().unwrap();
    let mut wrapped = rig.program("sh");
    wrapped.args(["-c", "subvisor mcp; exit"]);
    let mut second = Server::of(wrapped, "test");
    rig.call(&["run", "--", "sleep", "2.5"]).ok();
    assert_fields!(rig.show(&slow), {"status": "running"});
    assert_has(&second.call("task_wait", json!({"taskId": quick})), "\nkept\n");

    drop(second);
    let ended = rig.wait(&slow);
    assert_fields!(ended, {"reason": "owner_gone"});
    assert_has(ended["message"].as_str().unwrap(), "no MCP server for 2s");
}

#[test]
fn each_thread_of_a_host_is_a_session_which_its_hook_finds_by_id() {
    let rig = Rig::new();
    let mut server = Server::start(&rig, "codex-mcp-client", &[]);
    server.meta =
        json!({"threadId": "sub", "sessionId": "one", "x-codex-turn-metadata": {"turn_id": "first"}});
    let id = server.background("receive");
    assert_fields!(rig.show(&id), {"session": "one"});
    server.meta = json!({"threadId": "two"});
    assert_eq!(server.call("task_list", json!({})), "No tasks.");

    let of = |thread, name, turn| json!({"hook_event_name": name, "session_id": thread, "turn_id": turn});
    for harmless in
        [of("two", "Stop", "x"), of("three", "UserPromptSubmit", "x"), of("one", "UserPromptSubmit", "first")]
    {
        assert_eq!(rig.hook(&[], harmless), None);
    }
    rig.call(&["send", &id, "go"]).ok();
    assert_has(&rig.hook(&[], of("one", "Stop", "first")).unwrap(), &id);
}

#[test]
fn a_hook_finds_the_session_of_a_server_whose_environment_differs() {
    let rig = Rig::new();
    let mut server = Server::start(&rig, "test", &[]);
    let id = server.background("answer hello");
    let script = format!("echo '{}' | SUBVISOR_SESSION=another subvisor hook", event("Stop"));
    assert_has(&rig.shell(&script).ok().stdout, &id);
}

#[test]
fn a_child_that_loads_the_tools_and_the_hook_is_nested() {
    let rig = Rig::new();
    let call = |id, tool, arguments| json!({"jsonrpc": "2.0", "id": id, "method": "tools/call", "params": {"name": tool, "arguments": arguments}});
    let client = json!({"name": "test", "version": "1"});
    let hello = json!({"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client});
    let lines = [
        json!({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}),
        call(
            2,
            "agent",
            json!({"prompt": "answer below", "subagent_type": "scripted", "run_in_background": true}),
        ),
        call(3, "task_create", json!({"command": "true"})),
    ];
    rig.write("calls", lines.map(|line| format!("{line}\n")).concat());
    let mut server = Server::start(&rig, "test", &[]);
    let sibling = server.background("hang");
    let script =
        format!("shell subvisor mcp <calls >replies; echo '{}' | subvisor hook >blocked", event("Stop"));
    let child =
        server.call("agent", json!({"prompt": script, "subagent_type": "scripted", "read_only": true}));

    let below = rig.list().pop().unwrap();
    assert_fields!(below, {"parent": id_in(&child), "session": format!("task:{}", id_in(&child))});
    let blocked = rig.read_when_written("blocked");
    assert!(blocked.contains(below["id"].as_str().unwrap()) && !blocked.contains(&sibling), "{blocked}");
    assert_has(&rig.read_when_written("replies"), "read-only, so it cannot run a command");
    assert!(!server.call("task_join", json!({"timeoutMs": 0})).contains(LABEL));
}

#[test]
fn a_host_that_inherits_anothers_session_leaves_it_alone() {
    let rig = Rig::new();
    let under_own_host = |verb| {
        let mut host = rig.program("timeout");
        host.args(["--foreground", "300", "subvisor", verb]).env("SUBVISOR_SESSION", "outer");
        host
    };
    let mut outer = Server::of(under_own_host("mcp"), "test");
    let id = outer.background("hang");
    let mut inner = Server::of(under_own_host("mcp"), "test");
    assert_eq!(inner.call("task_list", json!({})), "No tasks.");
    let request = std::fs::File::open(rig.write("event", event("UserPromptSubmit").to_string())).unwrap();
    assert!(under_own_host("hook").stdin(request).status().unwrap().success());
    assert_fields!(rig.show(&id), {"status": "running", "session": "outer"});
}
