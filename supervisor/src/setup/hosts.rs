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

/// The end of a turn, a turn cut short, a new request, and `/clear`.
type Events = &'static [(&'static str, Duration)];
const CLAUDE_EVENTS: Events =
    &[("Stop", LONG), ("StopFailure", SHORT), ("UserPromptSubmit", SHORT), ("SessionStart", SHORT)];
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
                Part::Hook { event, hook }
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
                let settings = folder("CLAUDE_CONFIG_DIR", ".claude")?.join("settings.json");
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
                parts.push(Part::Listed {
                    key: ["tools", "allowed"],
                    names: harmless(format!("mcp_{NAME}_")),
                });
                vec![Target { path, parts }]
            }
            Self::Opencode => {
                let fixed = json!({"type": "local", "command": words, "timeout": millis});
                let allowed = Part::Allowed { key: "permission", names: harmless(format!("{NAME}_")) };
                vec![Target { path, parts: vec![server(fixed, json!({})), allowed] }]
            }
        })
    }

    /// What is left to the user.
    pub fn notes(self) -> Vec<String> {
        let mut notes = vec![format!("Restart {} if it is running.", self.title())];
        match self {
            Self::Claude => notes.push(format!(
                "It asks before it starts a task. `claude -p` cannot ask: pass `--allowedTools mcp__{NAME}`."
            )),
            Self::Codex => notes.extend([
                "Approve the hooks: start `codex` and type /hooks. Until then Codex skips them silently, \
                 and can answer before its tasks have ended."
                    .into(),
                format!(
                    "It asks before it starts a task. `codex exec` cannot ask: pass \
                     `-c mcp_servers.{NAME}.default_tools_approval_mode=approve`."
                ),
                format!(
                    "Tasks get only a few basic variables and those named in mcp_servers.{NAME}.env_vars. \
                     Add any other that yours need."
                ),
            ]),
            Self::Gemini => notes.extend([
                "It starts the server only in a folder that you have trusted.".into(),
                format!(
                    "It asks before it starts a task. `gemini -p` cannot ask: pass \
                     `--allowed-tools mcp_{NAME}_agent`."
                ),
                format!(
                    "Tasks get only the secrets named in mcpServers.{NAME}.env, where setup lists the agents' \
                     keys that are set now ({}). Run it again when you export another.",
                    Some(variables::for_gemini().join(", ")).filter(|names| !names.is_empty()).as_deref().unwrap_or("none")
                ),
            ]),
            Self::Opencode => notes.extend([
                "It has no hook, so nothing makes its model collect results before it answers, \
                 and tasks last until it exits."
                    .into(),
                format!(
                    "By default it starts a task without asking. To be asked, set {NAME}_agent and \
                     {NAME}_task_create to \"ask\" under \"permission\"."
                ),
            ]),
        }
        notes
    }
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
