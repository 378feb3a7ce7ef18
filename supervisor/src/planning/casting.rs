//! Which programs may do a task: the one that was asked for, and its fallbacks.

use crate::config::{Config, Role};
use crate::core::Entry;
use subvisor_protocol::{Bytes, Code, Error, Result, Runner, TaskSpec, Work};

use super::veiling::unveil;
use super::{Planner, invalid};

/// One program that may do the task.
pub(super) struct Cast {
    pub name: Option<String>,
    pub role: Role,
    pub argv: Vec<Bytes>,
}

impl Cast {
    fn of_role(config: &Config, name: &str) -> Result<Self> {
        let role = config.role(name)?.clone();
        Ok(Self { name: Some(name.into()), argv: role.command.iter().map(Bytes::from).collect(), role })
    }

    /// A fallback does the first role's job, so it has that role's instructions and no wider permissions.
    fn standing_in_for(mut self, first: &Role) -> Self {
        let role = &mut self.role;
        role.instructions = role.instructions.take().or(first.instructions.clone());
        role.permissions = role.permissions.into_iter().chain([first.permissions.unwrap_or_default()]).min();
        self
    }

    fn of_program(runner: Option<Runner>, argv: Vec<Bytes>) -> Self {
        Self { name: None, role: Role { runner, ..Role::default() }, argv }
    }
}

impl Planner<'_> {
    /// The program and its fallbacks, and their input.
    pub(super) fn cast(
        &self,
        work: Work,
        spec: &mut TaskSpec,
        earlier: Option<&Entry>,
    ) -> Result<(Vec<Cast>, Bytes)> {
        let asked = |prompt: String| match prompt.trim().is_empty() {
            true => Err(invalid("the prompt is empty; say what the agent is to do")),
            false => Ok(prompt.into()),
        };
        match (work, earlier) {
            (Work::Command { .. }, _) if spec.model.is_some() => {
                Err(invalid("a command has no model; use --agent or --runner"))
            }
            (Work::Command { argv, stdin }, _) => Ok((vec![Cast::of_program(None, argv)], stdin)),
            (Work::Program { runner, argv, prompt }, _) => {
                Ok((vec![Cast::of_program(Some(runner), argv)], prompt.into()))
            }
            (Work::Agent { role, prompt }, _) => {
                let no_role = || {
                    Code::UnknownRole
                        .because("no role is named; name one, or set `defaultAgent` in config.jsonc")
                };
                let first = Cast::of_role(
                    self.config,
                    role.as_ref().or(self.config.default_agent.as_ref()).ok_or_else(no_role)?,
                )?;
                let asked_for =
                    Role { permissions: spec.permissions.or(first.role.permissions), ..first.role.clone() };
                let stand_in =
                    |name: &String| Ok(Cast::of_role(self.config, name)?.standing_in_for(&asked_for));
                let fallbacks: Result<Vec<_>> = first.role.fallback.iter().map(stand_in).collect();
                Ok(([first].into_iter().chain(fallbacks?).collect(), asked(prompt)?))
            }
            (Work::Continue { prompt, .. }, Some(earlier)) => {
                Ok((vec![self.recast(earlier, spec)?], asked(prompt)?))
            }
            (Work::Continue { task, .. }, None) => Err(Error::unknown_task(task)),
        }
    }

    /// The program that had the conversation, as it is configured today, with the model that it had.
    fn recast(&self, earlier: &Entry, spec: &TaskSpec) -> Result<Cast> {
        let id = earlier.record.id;
        let cannot = |why: &str| {
            Code::Unsupported.because(format!("{id} cannot be continued: {why}; start a new task"))
        };
        let (agent, origin) =
            earlier.candidate().zip(earlier.plan.origin.as_ref()).ok_or_else(|| cannot("it is a command"))?;
        if earlier.record.status.is_terminal() && earlier.plan.checkpoint.is_none() {
            return Err(cannot("its agent left no checkpoint to resume from"));
        }
        let variables = self.world.env.iter().map(|(name, value)| (name, value)).chain(&spec.env).collect();
        let mut cast = match &agent.role {
            Some(name) => Cast::of_role(self.config, name)?,
            None => Cast::of_program(
                Some(agent.runner),
                origin.argv.iter().map(|word| unveil(word, &variables)).collect::<Result<_>>()?,
            ),
        };
        if cast.role.runner != Some(agent.runner) {
            return Err(cannot("its role has another runner now"));
        }
        if let Some(first) = origin.role.as_ref().filter(|&first| Some(first) != agent.role.as_ref()) {
            cast = cast.standing_in_for(self.config.role(first)?);
        }
        cast.role.model = agent.model.clone();
        Ok(cast)
    }
}
