//! What is left to the user.

use subvisor_protocol::Runner;
use subvisor_worker::runner;

use super::file::File;
use super::{Host, NAME, hosts, launcher, variables};

impl Host {
    pub fn notes(self) -> Vec<String> {
        let restart = || format!("Restart {} if it is running.", self.title());
        let mut notes = vec![self.how_to_install().unwrap_or_else(restart)];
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
        notes.extend(self.hooks_switched_off());
        notes
    }

    /// Nothing where it is installed.
    fn how_to_install(self) -> Option<String> {
        let runner = match self {
            Self::Claude => Runner::Claude,
            Self::Codex => Runner::Codex,
            Self::Gemini => Runner::Gemini,
            Self::Opencode => Runner::Opencode,
        };
        let cli = runner::definition(runner).cli.as_ref()?;
        launcher::on_path(cli.program.as_ref()).is_none().then(|| {
            format!(
                "There is no `{}` on the PATH. Install it with `npm install -g {}`.",
                cli.program, cli.package
            )
        })
    }

    /// What the user must do before the host runs its hooks, as far as its settings show.
    pub fn why_hooks_are_skipped(self) -> Option<String> {
        let has_approvals =
            || Some(File::read(&self.server_file().ok()?).ok()?.get(&["hooks", "state"]).is_some());
        let unapproved = self == Self::Codex && has_approvals() == Some(false);
        self.hooks_switched_off()
            .or(unapproved.then(|| "Start `codex`, type /hooks and approve them.".into()))
    }

    fn hooks_switched_off(self) -> Option<String> {
        let (path, key, off): (_, &[&str], _) = match self {
            Self::Claude => (hosts::claude_settings().ok()?, &["disableAllHooks"], true),
            Self::Codex => (self.server_file().ok()?, &["features", "hooks"], false),
            Self::Gemini => (self.server_file().ok()?, &["hooksConfig", "enabled"], false),
            Self::Opencode => return None,
        };
        (*File::read(&path).ok()?.get(key)? == off).then(|| {
            format!(
                "Remove {} from {}: it switches all hooks off, and so the join.",
                key.join("."),
                path.display()
            )
        })
    }
}
