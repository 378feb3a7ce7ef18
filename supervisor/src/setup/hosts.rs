//! Where each host keeps its settings, and what goes into them.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Map, Value, json};
use subvisor_protocol::{Code, Result};

use super::file::File;
use super::part::Part;
use super::{Launcher, NAME, Target, variables};

/// How long a tool call may run, and the join at the end of a turn.
const LONG: Duration = Duration::from_secs(3600);
/// Enough to stop the tasks of the turn before.
const SHORT: Duration = Duration::from_secs(60);
/// The most that Codex allows after an interrupt.
const BRIEF: Duration = Duration::from_secs(3);

/// The end of a turn, a turn cut short, a new request, `/clear`, and which request a call is in.
type Events = &'static [(&'static str, Duration)];
const BEFORE_CALL: &str = "PreToolUse";
const CLAUDE_EVENTS: Events = &[
    ("Stop", LONG),
    ("StopFailure", SHORT),
    ("UserPromptSubmit", SHORT),
    ("SessionStart", SHORT),
    (BEFORE_CALL, SHORT),
];
const CODEX_EVENTS: Events =
    &[("Stop", LONG), ("Interrupt", BRIEF), ("UserPromptSubmit", SHORT), ("SessionStart", SHORT)];
const GEMINI_EVENTS: Events = &[("AfterAgent", LONG), ("BeforeAgent", SHORT), ("SessionStart", SHORT)];

/// The tools that neither start, steer nor stop anything.
const HARMLESS: [&str; 4] = ["task_list", "task_output", "task_wait", "task_join"];

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Host {
    Claude,
    Codex,
    Gemini,
    Opencode,
}

impl Host {
    pub fn title(self) -> &'static str {
        match self {
            Self::Claude => "Claude Code",
            Self::Codex => "Codex",
            Self::Gemini => "Gemini CLI",
            Self::Opencode => "opencode",
        }
    }

    pub(super) fn server_key(self) -> [&'static str; 2] {
        match self {
            Self::Claude | Self::Gemini => ["mcpServers", NAME],
            Self::Codex => ["mcp_servers", NAME],
            Self::Opencode => ["mcp", NAME],
        }
    }

    pub(super) fn server_file(self) -> Result<PathBuf> {
        Ok(match self {
            Self::Claude => folder("CLAUDE_CONFIG_DIR", "")?.join(".claude.json"),
            Self::Codex => folder("CODEX_HOME", ".codex")?.join("config.toml"),
            Self::Gemini => folder("GEMINI_CLI_HOME", "")?.join(".gemini/settings.json"),
            Self::Opencode => {
                // It reads them all, and the first wins.
                let folder = folder("XDG_CONFIG_HOME", ".config")?.join("opencode");
                let paths = ["opencode.jsonc", "opencode.json", "config.json"].map(|name| folder.join(name));
                let has_server = |path: &&PathBuf| {
                    File::read(path).is_ok_and(|file| file.get(&self.server_key()).is_some())
                };
                let found = paths.iter().find(has_server).or_else(|| paths.iter().find(|path| path.exists()));
                found.unwrap_or(&paths[1]).clone()
            }
        })
    }

    pub fn targets(self, launcher: &Launcher) -> Result<Vec<Target>> {
        let words = launcher.words("mcp", LONG);
        let (command, args, millis) = (&words[0], &words[1..], LONG.as_millis());
        let server = |fixed, defaults| Part::Server { key: self.server_key(), fixed, defaults };
        let hooks = |events: Events, unit: Duration| {
            events.iter().map(move |&(event, limit)| {
                let timeout = limit.as_millis() / unit.as_millis();
                let hook =
                    json!({"type": "command", "command": launcher.hook_line(limit), "timeout": timeout});
                let matcher = (event == BEFORE_CALL).then(|| format!("mcp__{NAME}__.*"));
                Part::Hook { event, matcher, hook }
            })
        };
        let harmless = |prefix: String| HARMLESS.map(|tool| format!("{prefix}{tool}"));
        let path = self.server_file()?;
        Ok(match self {
            Self::Claude => {
                let fixed = json!({"type": "stdio", "command": command, "args": args, "timeout": millis});
                let mut parts = Vec::from_iter(hooks(CLAUDE_EVENTS, Duration::from_secs(1)));
                parts.push(Part::Listed {
                    key: ["permissions", "allow"],
                    names: harmless(format!("mcp__{NAME}__")),
                });
                let settings = claude_settings()?;
                vec![Target { path, parts: vec![server(fixed, json!({}))] }, Target { path: settings, parts }]
            }
            Self::Codex => {
                let fixed = json!({"command": command, "args": args, "tool_timeout_sec": LONG.as_secs()});
                let tools = table(HARMLESS, |_| json!({"approval_mode": "approve"}));
                let defaults = json!({"supports_parallel_tool_calls": true, "tools": tools, "env_vars": variables::for_codex()});
                let parts = hooks(CODEX_EVENTS, Duration::from_secs(1)).collect();
                let hooks = Target { path: path.with_file_name("hooks.json"), parts };
                vec![Target { path, parts: vec![server(fixed, defaults)] }, hooks]
            }
            Self::Gemini => {
                let fixed = json!({"command": command, "args": args, "timeout": millis});
                let env = table(variables::for_gemini(), |name| json!(format!("${name}")));
                let mut parts = vec![server(fixed, json!({"env": env}))];
                parts.extend(hooks(GEMINI_EVENTS, Duration::from_millis(1)));
                // Not `tools.allowed`, which is deprecated and which `--allowed-tools` replaces. The low
                // priority lets the user's own rules win.
                let rule = json!({"mcpName": NAME, "toolName": HARMLESS, "decision": "allow", "priority": 1});
                let policy = Target {
                    path: path.with_file_name("policies").join(format!("{NAME}.toml")),
                    parts: vec![Part::Own { key: "rule", value: json!([rule]) }],
                };
                vec![Target { path, parts }, policy]
            }
            Self::Opencode => {
                let fixed = json!({"type": "local", "command": words, "timeout": millis});
                let allowed = Part::Allowed { key: "permission", names: harmless(format!("{NAME}_")) };
                vec![Target { path, parts: vec![server(fixed, json!({})), allowed] }]
            }
        })
    }
}

pub(super) fn claude_settings() -> Result<PathBuf> {
    Ok(folder("CLAUDE_CONFIG_DIR", ".claude")?.join("settings.json"))
}

fn table(names: impl IntoIterator<Item: Into<String>>, value: impl Fn(&str) -> Value) -> Map<String, Value> {
    names.into_iter().map(Into::into).map(|name: String| (name.clone(), value(&name))).collect()
}

/// The folder that `variable` names, else `usual` in the user's home folder.
fn folder(variable: &str, usual: &str) -> Result<PathBuf> {
    let named = std::env::var_os(variable).filter(|value| !value.is_empty()).map(PathBuf::from);
    named
        .or_else(|| Some(std::env::home_dir()?.join(usual)))
        .ok_or_else(|| Code::InvalidInput.because(format!("no home folder is known; set HOME or {variable}")))
}
