//! `config.jsonc` and the `config` verb.

use serde_json::{Value, json};

use crate::harness::Rig;
use crate::support::{GATE, HANG, id, scripted_role};

#[test]
fn a_task_beats_its_role_which_beats_the_file_which_beats_the_default() {
    let rig = Rig::with(json!({
        "background_task": {"maxToolCalls": 1, "maxRetries": 1, "maxDepth": 1},
        "agents": {"mine": scripted_role(json!({"limits": {"maxToolCalls": 7, "maxRetries": 7}}))},
    }));
    let task = rig.json(&["run", "--agent", "mine", "--max-tool-calls", "9", "answer x"]);
    assert_fields!(rig.show(id(&task))["limits"], {"maxToolCalls": 9, "maxRetries": 7, "maxDepth": 1, "maxDescendants": 50});
}

#[test]
fn a_role_gives_its_program_arguments_and_variables() {
    let role = json!({"runner": "text", "command": ["sh", "-c", "echo $0 $A $B"], "args": ["more"], "env": {"A": "role", "B": "role"}});
    let rig = Rig::with(json!({"defaultAgent": "mine", "agents": {"mine": role}}));
    let ran = rig.call_with_stdin(&["batch", "-"], r#"{"prompt": "x", "env": {"B": "task"}}"#);
    assert_eq!(ran.ok().stdout, "more role task\n");
}

#[test]
fn an_edit_applies_to_the_next_task_and_not_to_a_running_one() {
    let rig = Rig::with_limits(json!({"maxToolCalls": 9}));
    let script = format!("{GATE}\nrepeat 5 tool read {{n}}");
    let (before, supervisor) = (rig.start_script(&[], &script), rig.supervisor());
    // In place and at the same length, which is the hardest edit to notice.
    std::fs::write(
        rig.home.join("config.jsonc"),
        json!({"background_task": {"maxToolCalls": 3}}).to_string(),
    )
    .unwrap();
    let after = rig.start_script(&[], &script);
    rig.write("go", "");
    assert_fields!(rig.wait(&before), {"status": "completed"});
    assert_fields!(rig.wait(&after), {"reason": "max_tool_calls"});
    assert_eq!(rig.supervisor(), supervisor);
}

#[test]
fn a_wrong_file_refuses_new_tasks_while_running_ones_go_on() {
    let rig = Rig::new();
    let running = rig.start_script(&[], GATE);
    rig.configure("{\n  \"background_task\": {\n    \"maxToolCals\": 5\n  }\n}");
    let message = rig.call_json(&["run", "--", "true"]).refused("invalid_config");
    assert!(
        ["line 3", "maxToolCals", "did you mean `maxToolCalls`"].iter().all(|part| message.contains(part)),
        "{message}"
    );
    rig.write("go", "");
    assert_fields!(rig.wait(&running), {"status": "completed"});
    rig.configure("{}");
    rig.start(&HANG);
}

#[test]
fn check_gives_the_line_and_the_cause_and_starts_no_supervisor() {
    let rig = Rig::new();
    rig.call(&["config", "check"]).ok();
    for (body, cause) in [
        (r#""background_task": {"staleTimeoutMs": 30}"#, "30s"),
        (r#""background_task": {"graceMs": "soon"}"#, "not a duration"),
        (r#""background_task": {"modelConcurrency": {"m": -1}}"#, "whole number"),
        (r#""background_task": {} "agents": {}"#, "comma"),
        (r#""maxToolCalls": 5"#, "under `background_task`"),
        (r#""prices": {}, "prices": {}"#, "twice"),
        (r#""defaultAgent": "nobody""#, "no role `nobody`"),
        (r#""agents": {"a": {"runner": "event", "command": ["x"]}}"#, "did you mean `events`"),
        (r#""agents": {"a": {"runner": "text", "command": "x y"}}"#, "list of strings"),
        (r#""agents": {"scripted": {"limits": {"maxRunning": 1}}}"#, "whole supervisor"),
        (r#""agents": {"scripted": {"maxRunning": 1}}"#, "under `background_task`"),
        (r#""agents": {"scripted": {"passEnv": ["A=1"]}}"#, "under `env`"),
        (r#""agents": {"scripted": {"env": {"": "1"}}}"#, "no variable's name"),
        (r#""background_task": {"providerConcurrency": {"acme/large": 1}}"#, "`modelConcurrency`"),
        (
            r#""background_task": {"circuitBreaker.enabled": true, "circuitBreaker": {"enabled": false}}"#,
            "twice",
        ),
        (r#"“agents”: {}"#, "near `“agents”"),
    ] {
        rig.configure(&format!("{{\n{body}\n}}"));
        let message = rig.call_json(&["config", "check"]).refused("invalid_config");
        assert!(message.contains("config.jsonc line 2") && message.contains(cause), "{message}");
    }
    assert!(rig.processes().is_empty());
}

#[test]
fn show_says_where_each_value_came_from_in_a_file_with_a_bom_crlf_and_comments() {
    let rig = Rig::with_config(
        "\u{feff}// mine\r\n{ /* limits */\r\n\"background_task\": {\"graceMs\": \"2s\",},\r\n}\r\n",
    );
    let values = &rig.json(&["config", "show"])["values"];
    assert_eq!(values["background_task.graceMs"], json!({"value": 2000, "source": "file", "line": 3}));
    assert_fields!(values["background_task.maxToolCalls"], {"value": 200, "source": "default"});
    let table = rig.call(&["config", "show"]).ok().stdout;
    assert!(
        table.lines().any(|line| line.split_whitespace().eq(["graceMs", "file", "line", "3", "2s"])),
        "{table}"
    );
}

#[test]
fn an_oh_my_opencode_block_works_as_it_is() {
    let rig = Rig::with_limits(json!({
        "defaultConcurrency": 5, "providerConcurrency": {"anthropic": 3}, "modelConcurrency": {"anthropic/opus": 2},
        "maxDepth": 3, "maxDescendants": 50, "staleTimeoutMs": 180000, "messageStalenessTimeoutMs": 1800000,
        "taskTtlMs": 1800000, "sessionGoneTimeoutMs": 60000, "taskCleanupDelayMs": 600000, "syncPollTimeoutMs": 600000,
        "maxToolCalls": 200, "circuitBreaker": {"enabled": true, "maxToolCalls": 10, "consecutiveThreshold": 20},
    }));
    assert_fields!(rig.play(&[], "repeat 20 tool read {n}"), {"reason": "max_tool_calls", "toolCalls": 10});
}

#[test]
fn the_schema_has_every_key_that_show_lists_with_its_default() {
    let rig = Rig::new();
    let (schema, shown) = (rig.json(&["config", "schema"]), rig.json(&["config", "show"]));
    let limits =
        shown["values"].as_object().unwrap().iter().filter(|(path, _)| path.starts_with("background_task."));
    let in_schema = |path: &str| path.split('.').fold(&schema, |schema, name| &schema["properties"][name]);
    assert!(
        limits
            .inspect(|(path, shown)| assert_eq!(in_schema(path)["default"], shown["value"], "{path}"))
            .count()
            > 20
    );
}

#[test]
fn a_project_folders_file_is_never_read() {
    let rig = Rig::new();
    rig.write("config.jsonc", "wrong");
    rig.call(&["run", "--", "true"]).ok();
}

#[test]
fn figures_are_read_as_people_and_programs_write_them_and_are_never_shown_cut() {
    let rig = Rig::with_config(
        r#"{"background_task": {"maxCostUsd": "$2.50", "modelConcurrency": {"acme/big": 2.0}},
            "prices": {"acme/a-model-with-a-long-name": {"input": 1.25, "output": 75.5}}}"#,
    );
    let table = rig.call(&["config", "show"]).ok().stdout;
    assert!(
        ["$2.50", r#""acme/big":2"#, "1.25", "75.5"].iter().all(|figure| table.contains(figure)),
        "{table}"
    );
}

#[test]
fn check_reads_stdin() {
    let rig = Rig::new();
    let check = |text: &[u8]| rig.call_with_stdin(&["config", "check", "--json", "-"], text);
    assert_fields!(check(b"{}").ok().json(), {"exists": true});
    assert!(check(b"{\"wrong\": 1}").refused("invalid_config").contains("`wrong`"));
    assert!(check(b"{\n// caf\xe9\n}").refused("invalid_config").contains("line 2 is not UTF-8"));
}

#[test]
fn settings_that_cannot_be_read_are_never_taken_for_none() {
    let rig = Rig::new();
    rig.call(&["run", "--", "true"]).ok();
    for (make, cause) in [
        ("ln -s moved config.jsonc", "link"),
        ("mkfifo config.jsonc", "pipe"),
        (r#"echo '{"background_task": {"maxCostUsd": 1}}' > config.json"#, "rename it"),
    ] {
        rig.shell(&format!("cd home; {make}")).ok();
        assert!(rig.call_json(&["run", "--", "true"]).refused("invalid_config").contains(cause), "{make}");
        rig.shell("rm home/config.json*; subvisor run -- true").ok();
    }
    rig.shell(r#"echo '{"port": 80}' > home/config.json; subvisor run -- true"#).ok();
}

#[test]
fn a_blank_model_is_none() {
    let rig = Rig::with(json!({"agents": {"scripted": {"model": ""}}}));
    assert_fields!(rig.play(&[], "answer x"), {"model": null});
}

#[test]
fn a_small_file_cannot_ask_for_much_memory_or_a_long_message() {
    let rig = Rig::new();
    let many = |value: Value| Value::from_iter((0..5000).map(|n| (n.to_string(), value.clone())));
    for (config, cause) in [
        (json!({"prices": {"m".repeat(1 << 20): many(json!(1))}}), "unknown key"),
        (json!({"agents": {"claude": {"fallback": vec!["claude"; 5000]}}}), "at most 32"),
        (json!({"defaultAgent": "nobody", "agents": many(json!({"runner": "claude"}))}), "4975 more"),
    ] {
        rig.configure(&config.to_string());
        let message = rig.shell("ulimit -v 1000000; subvisor config check --json").refused("invalid_config");
        assert!(message.contains(cause) && message.len() < 1000, "{message}");
    }
}
