//! `setup`, on the settings in a scratch HOME.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use jsonc_parser::cst::CstRootNode;
use serde_json::{Value, json};

use crate::harness::{BINARY, Ran, Rig};

const HOSTS: [&str; 4] = ["claude", "codex", "gemini", "opencode"];
const CLAUDE_SERVERS: &str = ".claude.json";
const CLAUDE: &str = ".claude/settings.json";
const CODEX: &str = ".codex/config.toml";
const CODEX_HOOKS: &str = ".codex/hooks.json";
const GEMINI: &str = ".gemini/settings.json";
const GEMINI_POLICY: &str = ".gemini/policies/subvisor.toml";
const OPENCODE: &str = ".config/opencode/opencode.json";

const OTHERS_JSON: &str = r#"// mine
{
    "mcpServers": {
        "other": { "command": "other" } // keep
    },
    /* hooks */
    "hooks": {
        "Stop": [
            { "hooks": [{ "type": "command", "command": "notify hook subvisor" }] }
        ]
    },
    "tools": { "allowed": ["read_file"] },
    "size": 1.50
}
"#;
const OTHERS_TOML: &str = "# mine
model = 'large'  # keep

[mcp_servers.other]
command = \"other\"

[model_providers.own]
env_key = \"OWN_KEY\"
# base_url = \"http://localhost\"
";

struct User(Rig);

impl User {
    fn new() -> Self {
        Self(Rig::new())
    }

    /// With something of the user's own in every file, in the form that `saved` gives it.
    fn with_settings(saved: impl Fn(&str) -> String) -> Self {
        let user = Self::new();
        for name in [CLAUDE_SERVERS, CLAUDE, CODEX_HOOKS, GEMINI, OPENCODE] {
            user.write(name, &saved(OTHERS_JSON));
        }
        user.write(CODEX, &saved(OTHERS_TOML));
        user
    }

    fn write(&self, name: &str, text: &str) -> PathBuf {
        fs::create_dir_all(self.0.path(name).parent().unwrap()).unwrap();
        self.0.write(name, text)
    }

    fn script(&self, name: &str, body: &str) {
        // Written by a child: a descriptor open here could leak into another test's fork, and make it busy.
        let write = r#"mkdir -p "${0%/*}"; rm -f "$0"; printf '#!/bin/sh\n%s\n' "$1" > "$0"; chmod +x "$0""#;
        assert!(
            self.0
                .program("sh")
                .args(["-c", write])
                .arg(self.0.path(name))
                .arg(body)
                .status()
                .unwrap()
                .success()
        );
    }

    fn link(&self, name: &str, target: impl AsRef<Path>) -> PathBuf {
        fs::create_dir_all(self.0.path(name).parent().unwrap()).unwrap();
        symlink(target, self.0.path(name)).unwrap();
        self.0.path(name)
    }

    fn text(&self, name: &str) -> String {
        fs::read_to_string(self.0.path(name)).unwrap()
    }

    fn value(&self, name: &str) -> Value {
        match name.ends_with(".toml") {
            true => toml_edit::de::from_str(&self.text(name)).unwrap(),
            false => {
                CstRootNode::parse(&self.text(name), &Default::default()).unwrap().to_serde_value().unwrap()
            }
        }
    }

    fn files(&self) -> BTreeMap<PathBuf, String> {
        let (mut files, mut folders) = (BTreeMap::new(), vec![self.0.path("")]);
        while let Some(folder) = folders.pop() {
            for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
                match path.is_dir() {
                    true => folders.push(path),
                    false => _ = files.insert(path.clone(), fs::read_to_string(path).unwrap()),
                }
            }
        }
        files
    }

    /// No real host is on its `PATH`.
    fn command(&self, binary: impl AsRef<OsStr>, args: &[&str]) -> Command {
        let mut command = self.0.program(binary);
        command.env("PATH", self.0.path("bin")).arg("setup").args(args);
        command
    }

    fn setup(&self, args: &[&str]) -> Ran {
        run(&mut self.command(BINARY, args))
    }

    fn setup_all(&self, args: &[&str]) {
        for host in HOSTS {
            self.setup(&[&[host], args].concat()).ok();
        }
    }
}

fn run(command: &mut Command) -> Ran {
    command.output().unwrap().into()
}

#[test]
fn each_host_gets_the_server_with_an_hour_in_its_own_unit() {
    let user = User::new();
    user.setup_all(&[]);
    let args = json!(["mcp", "--host-timeout", "3600s"]);
    for name in [CLAUDE_SERVERS, GEMINI] {
        assert_fields!(user.value(name)["mcpServers"]["subvisor"], {"command": BINARY, "args": args, "timeout": 3_600_000});
    }
    assert_fields!(user.value(CODEX)["mcp_servers"]["subvisor"], {"command": BINARY, "args": args, "tool_timeout_sec": 3600});
    let command = json!([BINARY, "mcp", "--host-timeout", "3600s"]);
    assert_fields!(user.value(OPENCODE)["mcp"]["subvisor"], {"type": "local", "command": command, "timeout": 3_600_000});
}

#[test]
fn each_hook_is_told_the_limit_that_its_host_is_given() {
    let user = User::new();
    user.setup_all(&[]);
    for (name, end, request, second) in [
        (CLAUDE, "Stop", "UserPromptSubmit", 1),
        (CODEX_HOOKS, "Stop", "UserPromptSubmit", 1),
        (GEMINI, "AfterAgent", "BeforeAgent", 1000),
    ] {
        for (event, seconds) in [(end, 3600), (request, 60), ("SessionStart", 60)] {
            let hook = &user.value(name)["hooks"][event][0]["hooks"][0];
            assert_eq!(hook["timeout"], seconds * second, "{name} {event}");
            assert!(hook["command"].as_str().unwrap().ends_with(&format!(" hook --host-timeout {seconds}s")));
        }
    }
}

#[test]
fn only_tools_that_start_nothing_are_approved() {
    let user = User::new();
    user.setup_all(&[]);
    let tools = |prefix: &str| ["list", "output", "wait", "join"].map(|verb| format!("{prefix}task_{verb}"));
    let table = |prefix, value: Value| Value::from_iter(tools(prefix).map(|name| (name, value.clone())));
    assert_eq!(user.value(CLAUDE)["permissions"], json!({"allow": tools("mcp__subvisor__")}));
    let rule = json!({"mcpName": "subvisor", "toolName": tools(""), "decision": "allow", "priority": 1});
    assert_eq!(user.value(GEMINI_POLICY), json!({"rule": [rule]}));
    assert_fields!(user.value(GEMINI), {"mcpServers.subvisor.trust": null});
    assert_eq!(user.value(OPENCODE)["permission"], table("subvisor_", json!("allow")));
    assert_fields!(user.value(CODEX)["mcp_servers"]["subvisor"], {
        "tools": table("", json!({"approval_mode": "approve"})),
        "default_tools_approval_mode": null,
    });
}

#[test]
fn codex_hooks_are_left_for_the_user_to_approve() {
    let user = User::new();
    assert!(user.setup(&["codex"]).ok().stdout.contains("/hooks"));
    assert_eq!(user.value(CODEX)["hooks"], Value::Null);
}

#[test]
fn hooks_that_are_switched_off_are_pointed_out() {
    for (host, name, text) in [
        ("claude", CLAUDE, r#"{"disableAllHooks": true}"#),
        ("codex", CODEX, "features.hooks = false"),
        ("gemini", GEMINI, r#"{"hooksConfig": {"enabled": false}}"#),
    ] {
        let user = User::new();
        assert!(!user.setup(&[host]).ok().stdout.contains("hooks off"));
        user.write(name, text);
        assert!(user.setup(&[host]).ok().stdout.contains("hooks off"));
    }
}

#[test]
fn a_repeat_changes_nothing_and_removal_restores_every_byte() {
    let forms: [fn(&str) -> String; 6] = [
        |text| text.into(),
        |text| format!("\u{feff}{}", text.replace('\n', "\r\n")),
        |text| text.trim_end().into(),
        |text| format!("{text}\n\n"),
        |text| text.replace("    ", "\t"),
        |text| text.replace("read_file", r"cut \ud83d, whole \ud83d\ude42, C:\\udo"),
    ];
    for form in forms {
        let user = User::with_settings(form);
        let before = user.files();
        user.setup_all(&[]);
        let after = user.files();
        for (path, text) in after.iter().filter(|(path, _)| !path.ends_with(GEMINI_POLICY)) {
            assert!(text != &before[path] && text.contains(" mine") && text.contains(" keep"), "{text}");
            let bare_ends = |text: &str| text.replace("\r\n", "").contains('\n');
            assert_eq!(bare_ends(text), bare_ends(&before[path]), "{text:?}");
        }
        for host in HOSTS {
            assert!(user.setup(&[host]).ok().stdout.contains(&format!("already set up with {BINARY}")));
        }
        assert_eq!(user.files(), after);
        user.setup_all(&["--remove"]);
        assert_eq!(user.files(), before);
    }
}

#[test]
fn removal_deletes_the_files_that_held_nothing_else() {
    let user = User::new();
    user.setup_all(&[]);
    assert_eq!(user.files().len(), 7);
    user.setup_all(&["--remove"]);
    assert_eq!(user.files(), BTreeMap::new());
    assert_eq!(user.setup(&["codex", "--remove"]).ok().stdout, "Codex was not set up.\n");
}

#[test]
fn codex_servers_may_be_written_in_any_form_of_table() {
    for text in [
        "mcp_servers = { other = { command = 'other' } }\n",
        "mcp_servers.other.command = 'other'\n[tui]\n",
        "[mcp_servers]\nother.command = 'other'\n",
        "[mcp_servers.other]\ncommand = 'other'\n[mcp_servers.subvisor]\ncommand = 'old'\n[mcp_servers.subvisor.tools.agent]\napproval_mode = 'prompt'\n",
        "[mcp_servers]\nother.command = 'other'\nsubvisor = { command = 'old' }\n",
    ] {
        let user = User::new();
        user.write(CODEX, text);
        user.setup(&["codex"]).ok();
        assert_fields!(user.value(CODEX)["mcp_servers"], {
            "other.command": "other",
            "subvisor.command": BINARY,
            "subvisor.tools.task_join.approval_mode": "approve",
        });
        user.setup(&["codex", "--remove"]).ok();
        assert_eq!(user.value(CODEX)["mcp_servers"], json!({"other": {"command": "other"}}));
    }
}

#[test]
fn print_shows_what_would_be_written_and_writes_nothing() {
    for host in HOSTS {
        let user = User::new();
        let (page, shown) =
            (user.setup(&[host, "--print"]).ok().stdout, user.setup(&[host, "--print", "--json"]).json());
        assert_eq!(user.files(), BTreeMap::new());
        user.setup(&[host]).ok();
        let files = user.files();
        assert!(files.values().all(|text| page.contains(text.trim_end())), "{page}");
        let listed = shown["files"].as_array().unwrap().iter();
        let pair =
            |file: &Value| (file["path"].as_str().unwrap().into(), file["content"].as_str().unwrap().into());
        assert_eq!(listed.map(pair).collect::<BTreeMap<_, _>>(), files);
    }
}

#[test]
fn a_moved_binary_takes_the_old_ones_place() {
    let (user, fresh) = (User::with_settings(str::to_owned), User::with_settings(str::to_owned));
    let old = user.link("old/renamed", BINARY);
    for host in HOSTS {
        run(&mut user.command(&old, &[host])).ok();
        assert_fields!(user.setup(&[host, "--json"]).json(), {"host": host, "binary": BINARY, "previous": old});
    }
    fresh.setup_all(&[]);
    for name in [CLAUDE_SERVERS, CLAUDE, CODEX, CODEX_HOOKS, GEMINI, OPENCODE] {
        assert_eq!(user.text(name), fresh.text(name));
    }
}

#[test]
fn a_hook_among_others_keeps_its_position_and_loses_its_double() {
    let user = User::new();
    let hook = |command: &str| json!({"type": "command", "command": command});
    let groups =
        json!([{"hooks": [hook("subvisor hook"), hook("other")]}, {"hooks": [hook("/old/subvisor hook")]}]);
    user.write(CODEX_HOOKS, &json!({"hooks": {"Stop": groups}}).to_string());
    user.setup(&["codex"]).ok();
    assert_fields!(user.value(CODEX_HOOKS)["hooks"]["Stop"][0]["hooks"][0], {"timeout": 3600});
    assert_eq!(user.value(CODEX_HOOKS)["hooks"]["Stop"].as_array().unwrap().len(), 1);
    user.setup(&["codex", "--remove"]).ok();
    assert_eq!(user.value(CODEX_HOOKS), json!({"hooks": {"Stop": [{"hooks": [hook("other")]}]}}));
}

#[test]
fn what_the_user_added_to_the_servers_entry_survives_a_repeat() {
    let user = User::new();
    let own = "env_vars = ['MINE']\ntools.task_list.approval_mode = 'prompt' # ask me\n";
    user.write(CODEX, &format!("[mcp_servers.subvisor]\ncommand = 'old' # why\n{own}"));
    user.setup(&["codex"]).ok();
    let server = &user.value(CODEX)["mcp_servers"]["subvisor"];
    assert_fields!(server, {"command": BINARY, "tools.task_list.approval_mode": "prompt"});
    assert_eq!(server["env_vars"].as_array().unwrap()[..2], ["MINE", "SUBVISOR_HOME"]);
    assert!(user.text(CODEX).contains("# why") && user.text(CODEX).contains("# ask me"));
}

#[test]
fn the_hook_line_runs_the_link_that_was_called_whatever_its_path_holds() {
    let (user, name) = (User::new(), "it's a \"b\\in\" $(x) é/subvisor");
    run(&mut user.command(user.link(name, BINARY), &["claude", "--home", "my 'home'"])).ok();
    user.script(name, r#"printf '%s\n' "$@""#);
    let ran = user.0.shell(user.value(CLAUDE)["hooks"]["Stop"][0]["hooks"][0]["command"].as_str().unwrap());
    let home = user.0.path("my 'home'");
    assert_eq!(ran.ok().stdout, format!("hook\n--home\n{}\n--host-timeout\n3600s\n", home.display()));
    assert_eq!(user.value(CLAUDE_SERVERS)["mcpServers"]["subvisor"]["args"][2], json!(home));
    user.setup(&["claude", "--remove"]).ok();
    assert!(!user.0.path(CLAUDE).exists());
}

#[test]
fn a_binary_found_on_the_path_is_registered_by_that_name() {
    let user = User::new();
    let link = user.link("bin/subvisor", BINARY);
    assert_fields!(run(&mut user.command("subvisor", &["gemini", "--json"])).json(), {"binary": link});
}

#[test]
fn variables_are_passed_by_name_and_never_by_value() {
    let user = User::with_settings(str::to_owned);
    let secrets = [("ANTHROPIC_API_KEY", "hunter2"), ("OWN_KEY", "hunter2"), ("OPENAI_API_KEY", "")];
    for host in HOSTS {
        assert!(!run(user.command(BINARY, &[host]).envs(secrets)).ok().stdout.contains("hunter2"));
    }
    assert!(user.files().values().all(|text| !text.contains("hunter2")));
    let passed = user.value(CODEX)["mcp_servers"]["subvisor"]["env_vars"].clone();
    for name in
        ["SUBVISOR_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "GEMINI_API_KEY", "OWN_KEY", "https_proxy"]
    {
        assert!(passed.as_array().unwrap().contains(&json!(name)), "{name}");
    }
    let set = json!({"ANTHROPIC_API_KEY": "$ANTHROPIC_API_KEY", "OWN_KEY": "$OWN_KEY"});
    assert_eq!(user.value(GEMINI)["mcpServers"]["subvisor"]["env"], set);
}

#[test]
fn each_hosts_variable_moves_its_files() {
    for (host, variable, names) in [
        ("claude", "CLAUDE_CONFIG_DIR", &[".claude.json", "settings.json"][..]),
        ("codex", "CODEX_HOME", &["config.toml", "hooks.json"]),
        ("gemini", "GEMINI_CLI_HOME", &[GEMINI_POLICY, GEMINI]),
        ("opencode", "XDG_CONFIG_HOME", &["opencode/opencode.json"]),
    ] {
        let user = User::new();
        let folder = user.0.path("elsewhere");
        run(user.command(BINARY, &[host]).env(variable, &folder)).ok();
        assert_eq!(
            Vec::from_iter(user.files().into_keys()),
            Vec::from_iter(names.iter().map(|name| folder.join(name)))
        );
    }
}

#[test]
fn opencode_is_set_up_in_the_file_that_wins_unless_another_has_the_entry() {
    let user = User::new();
    let (plain, commented) = (user.write(OPENCODE, "{}"), user.write(&format!("{OPENCODE}c"), "// mine\n{}"));
    assert_fields!(user.setup(&["opencode", "--json"]).json(), {"changed": [commented]});
    fs::rename(&commented, &plain).unwrap();
    fs::write(&commented, "{}").unwrap();
    assert_fields!(user.setup(&["opencode", "--json"]).json(), {"changed": []});
    assert_fields!(user.setup(&["opencode", "--remove", "--json"]).json(), {"changed": [plain]});
}

#[test]
fn a_linked_file_is_written_through_its_link_and_keeps_its_mode() {
    let user = User::new();
    let real = user.write("dotfiles/codex", OTHERS_TOML);
    fs::set_permissions(&real, Permissions::from_mode(0o640)).unwrap();
    let links = [user.link(CODEX, "../dotfiles/codex"), user.link(CODEX_HOOKS, "../dotfiles/missing")];
    for args in [&["codex"][..], &["codex", "--remove"]] {
        assert_fields!(user.setup(&[args, &["--json"]].concat()).json(), {"changed": links});
        assert!(links.iter().all(|link| link.is_symlink() && link.exists()));
        assert_eq!(real.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    }
}

#[test]
fn one_bad_file_leaves_all_of_them_unchanged() {
    for (host, name, text, cause) in [
        ("claude", CLAUDE, "{\n\"a\": 1\n\"b\": 2}", "line 2"),
        ("claude", CLAUDE, r#"{"permissions": {"allow": "all"}}"#, "permissions.allow must be a list"),
        ("codex", CODEX, "a = 1\n\nb = \n", "line 3"),
        ("codex", CODEX, "mcp_servers = 1\n", "mcp_servers must be a table"),
        ("codex", CODEX_HOOKS, r#"{"hooks": []}"#, "hooks must be an object"),
        ("gemini", GEMINI, r#"{"hooks": {}, "hooks": {}}"#, "hooks is set twice"),
        ("opencode", OPENCODE, "[]", "must be an object"),
    ] {
        let user = User::with_settings(str::to_owned);
        user.write(name, text);
        let before = user.files();
        let message = user.setup(&[host, "--json"]).refused("invalid_config");
        assert!(message.contains(name) && message.contains(cause), "{message}");
        assert_eq!(user.files(), before);
    }
}

#[test]
fn what_is_not_a_plain_file_of_text_is_refused() {
    for (make, cause) in [("mkfifo", "not a plain file"), (r"printf '\377\376{\0}\0' >", "not UTF-8")] {
        let user = User::new();
        user.0.shell(&format!("mkdir .gemini; {make} {GEMINI}")).ok();
        let message = user.setup(&["gemini", "--json"]).refused("invalid_config");
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn a_read_only_file_is_refused_before_any_is_written() {
    let user = User::with_settings(str::to_owned);
    fs::set_permissions(user.0.path(CODEX_HOOKS), Permissions::from_mode(0o444)).unwrap();
    let before = user.files();
    assert!(user.setup(&["codex", "--json"]).refused("storage").contains("read-only"));
    assert_eq!(user.files(), before);
}

#[test]
fn claudes_list_of_servers_is_changed_by_its_own_command() {
    let user = User::new();
    user.script("bin/claude", r#"echo "$@" >> calls"#);
    let old = r#"{"mcpServers": {"subvisor": {"command": "/old", "env": {"A": "b"}}}}"#;
    user.write(CLAUDE_SERVERS, old);
    user.setup(&["claude"]).ok();
    let calls = user.text("calls");
    let added = calls.strip_prefix("mcp remove --scope user subvisor\nmcp add-json --scope user subvisor ");
    assert_fields!(serde_json::from_str::<Value>(added.unwrap()).unwrap(), {"command": BINARY, "env.A": "b"});
    assert_eq!(user.text(CLAUDE_SERVERS), old);
}

#[test]
fn when_claudes_command_fails_the_old_server_is_put_back_and_no_hook_is_written() {
    let user = User::new();
    user.script(
        "bin/claude",
        r#"case "$6" in *timeout*) echo forbidden >&2; exit 1;; esac; echo "$2 $6" >> calls"#,
    );
    user.write(CLAUDE_SERVERS, r#"{"mcpServers": {"subvisor": {"command": "/old"}}}"#);
    assert!(user.setup(&["claude", "--json"]).refused("unavailable").contains("forbidden"));
    assert_eq!(user.text("calls"), "remove \nadd-json {\"command\":\"/old\"}\n");
    assert_eq!(fs::read_dir(user.0.path(".claude")).unwrap().count(), 0);
}

#[test]
fn a_host_that_is_not_installed_is_set_up_with_the_way_to_install_it() {
    let user = User::new();
    assert!(user.setup(&["codex"]).ok().stdout.contains("npm install -g @openai/codex"));
    user.script("bin/codex", "");
    let said = user.setup(&["codex"]).ok().stdout;
    assert!(said.contains("Restart Codex") && !said.contains("npm"), "{said}");
}
