//! The roles that a model is offered.

use subvisor_protocol::text::{clip, harmless, quote};
use subvisor_protocol::{Code, Error, Home, Result};

use super::host::Host;
use crate::config::{Config, SCRIPTED};

pub struct Roles {
    config: Config,
    host: &'static Host,
}

impl Roles {
    pub fn load(home: &Home, host: &'static Host) -> Result<Self> {
        Ok(Self { config: Config::load(home.config())?, host })
    }

    /// `defaultAgent`, or else the host's own kind.
    fn default(&self) -> Option<&str> {
        let own = || {
            self.config.roles.get(self.host.name).filter(|role| role.is_installed()).map(|_| self.host.name)
        };
        self.config.default_agent.as_deref().or_else(own)
    }

    pub fn list(&self) -> String {
        let offered =
            self.config.roles.iter().filter(|(name, role)| *name != SCRIPTED && role.is_installed());
        let lines: Vec<_> = offered
            .map(|(name, role)| {
                let default = if self.default() == Some(name) { " (default)" } else { "" };
                let description =
                    role.description.as_ref().map(|text| format!(": {}", harmless(&clip(text, 200))));
                format!("\n- {}{default}{}", harmless(name), description.unwrap_or_default())
            })
            .collect();
        match lines.is_empty() {
            true => "No role can run here: the user must install an agent CLI, or add a role to subvisor's config.".into(),
            false => format!("Roles for subagent_type:{}", lines.concat()),
        }
    }

    pub fn choose(&self, asked: Option<String>) -> Result<String> {
        let refusal = |why: String| -> Error { Code::UnknownRole.because(format!("{why} {}", self.list())) };
        match asked.or(self.default().map(str::to_owned)) {
            Some(name) if self.config.roles.contains_key(&name) => Ok(name),
            Some(name) => Err(refusal(format!("There is no role {}.", quote(&name)))),
            None => Err(refusal("`subagent_type` is missing.".into())),
        }
    }
}
