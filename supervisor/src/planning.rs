//! From what a caller asked for, the configuration and the parent task, to exactly what will run.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use subvisor_protocol::job::{Launch, Program, Source};
use subvisor_protocol::limits::{Key, Limits, Reach};
use subvisor_protocol::messages::MAX_INPUT_BYTES;
use subvisor_protocol::text::{clip, quote};
use subvisor_protocol::units::show_size;
use subvisor_protocol::{Bytes, Code, Error, Permissions, Result, Runner, TaskSpec, Work, World};
use subvisor_worker::output::Secrets;
use subvisor_worker::runner;

use crate::config::{Config, Role};
use crate::core::{Candidate, Context, Draft, Entry, Origin, Plan};

const MAX_NAME_BYTES: usize = 1000;
/// A description that the caller did not give is only a reminder.
const SUMMARY_BYTES: usize = 200;
/// Text is masked before it is cut, and no secret is longer than this.
const MASKED_BYTES: usize = 256 << 10;

pub struct Planner<'a> {
    pub config: &'a Config,
    pub world: &'a World,
    pub context: &'a Context,
}

/// A draft that does not know yet where its launch will be kept.
pub struct Planned {
    pub launch: Launch,
    finish: Box<dyn FnOnce(Source) -> Draft + Send>,
}

impl Planned {
    pub fn into_draft(self, source: impl FnOnce(Launch) -> Source) -> Draft {
        (self.finish)(source(self.launch))
    }
}

/// One program that may do the task.
struct Cast {
    name: Option<String>,
    role: Role,
    argv: Vec<Bytes>,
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

fn invalid(message: impl std::fmt::Display) -> Error {
    Code::InvalidInput.because(message)
}

impl Planner<'_> {
    /// `earlier` is the latest run of a task that is being continued.
    pub fn plan(&self, mut spec: TaskSpec, earlier: Option<&Entry>) -> Result<Planned> {
        check(&spec)?;
        let work = std::mem::replace(&mut spec.work, Work::Agent { role: None, prompt: String::new() });
        let (casts, input) = self.cast(work, &mut spec, earlier)?;
        if input.0.len() > MAX_INPUT_BYTES {
            let max = show_size(MAX_INPUT_BYTES as u64);
            return Err(
                Code::TooLarge.because(format!("a prompt or stdin holds at most {max}; name a file instead"))
            );
        }
        let (first, mut warnings) = (&casts[0], Vec::new());
        let is_agent = first.role.runner.is_some();
        let limits = self.limits(&spec, first, earlier, &mut warnings);
        let permissions = self.permissions(&spec, first, earlier, &mut warnings);
        let programs: Vec<_> =
            casts.iter().enumerate().map(|(at, cast)| self.program(&spec, cast, at, permissions)).collect();
        programs.iter().try_for_each(|program| self.check_program(program, &limits))?;

        let cwd = self.folder(&mut spec, earlier);
        let launch = Launch { cwd, env: std::mem::take(&mut spec.env), input, programs };
        let variables = || launch.programs.iter().flat_map(|program| launch.variables(self.world, program));
        let secrets = Secrets::among(variables());
        let shown = |text: &str, max| clip(&secrets.mask(&clip(text, MASKED_BYTES)), max).into_owned();
        let description = match (&spec.description, earlier) {
            (Some(given), _) => shown(given, MAX_NAME_BYTES),
            (None, Some(earlier)) => earlier.record.description.clone(),
            (None, None) if is_agent && !launch.input.0.is_empty() => {
                let prompt = shown(&launch.input.lossy(), 4 * SUMMARY_BYTES);
                clip(&prompt.split_whitespace().collect::<Vec<_>>().join(" "), SUMMARY_BYTES).into()
            }
            (None, None) => clip(
                &command_line(first.argv.iter().map(|word| shown(&word.lossy(), SUMMARY_BYTES))),
                SUMMARY_BYTES,
            )
            .into(),
        };
        let candidate = |(cast, program): (&Cast, &Program)| {
            Some(Candidate { runner: program.runner?, role: cast.name.clone(), model: program.model.clone() })
        };
        let origin = is_agent.then(|| Origin {
            role: earlier.map_or(first.name.clone(), |earlier| earlier.plan.origin.as_ref()?.role.clone()),
            cwd: launch.cwd.clone(),
            argv: first
                .argv
                .iter()
                .filter(|_| first.name.is_none())
                .map(|word| veil(word, variables()))
                .collect(),
            permissions: spec
                .permissions
                .or(earlier.and_then(|earlier| earlier.plan.origin.as_ref()?.permissions)),
        });
        let plan = Plan {
            candidates: casts.iter().zip(&launch.programs).filter_map(candidate).collect(),
            permissions: if is_agent { Some(permissions) } else { spec.permissions.map(|_| permissions) },
            checkpoint: earlier.and_then(|earlier| earlier.plan.checkpoint.clone()),
            origin,
            limits,
            ..Plan::default()
        };
        let earlier = earlier.map(|earlier| &earlier.record);
        let key = spec
            .key
            .map(|key| shown(&key, MAX_NAME_BYTES))
            .or(earlier.and_then(|earlier| earlier.key.clone()));
        let scope = spec.scope.or(earlier.map(|earlier| earlier.scope)).unwrap_or_default();
        let (continues, cwd) = (earlier.map(|earlier| earlier.run_id()), shown(&launch.cwd.lossy(), 4096));
        let finish =
            Box::new(move |source| Draft { continues, description, key, cwd, scope, plan, source, warnings });
        Ok(Planned { launch, finish })
    }

    /// The program and its fallbacks, and their input.
    fn cast(&self, work: Work, spec: &mut TaskSpec, earlier: Option<&Entry>) -> Result<(Vec<Cast>, Bytes)> {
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

    /// Task over role over file over default, and then no looser than the parent's.
    fn limits(
        &self,
        spec: &TaskSpec,
        cast: &Cast,
        earlier: Option<&Entry>,
        warnings: &mut Vec<String>,
    ) -> Limits {
        let applies = |key: Key| match cast.role.runner.map(runner::definition) {
            _ if key == Key::SyncPollTimeout => false,
            Some(runner) => {
                !(runner.is_silent && Key::SILENCE_CLOCKS.contains(&key)) || cast.role.limits.is_set(key)
            }
            None => key.definition().reach != Reach::Agent,
        };
        let per_task = || Key::ALL.iter().copied().filter(|key| key.per_task().is_ok());
        let mut limits: Limits = match earlier {
            Some(earlier) => earlier
                .plan
                .limits
                .iter()
                .chain([(Key::SyncPollTimeout, None)])
                .chain(spec.limits.iter())
                .collect(),
            None => {
                let configured = self
                    .config
                    .settings
                    .limits
                    .iter()
                    .filter(|(key, _)| key.per_task().is_ok())
                    .chain(cast.role.limits.iter());
                configured
                    .chain(per_task().filter(|&key| !applies(key)).map(|key| (key, None)))
                    .chain(spec.limits.iter())
                    .collect()
            }
        };

        // Spending is summed up the tree instead, and the pace of retries is no limit.
        let inherited = |key: &Key| {
            !matches!(key, Key::MaxCostUsd | Key::MaxTokens | Key::RetryDelay)
                && (applies(*key) || spec.limits.is_set(*key))
        };
        for (parent, key) in self
            .context
            .limits
            .iter()
            .flat_map(|parent| per_task().filter(&inherited).map(move |key| (parent, key)))
        {
            let is_looser = if key == Key::BreakerEnabled {
                limits.get(key) < parent.get(key)
            } else {
                limits.cap(key) > parent.cap(key)
            };
            if is_looser {
                limits.set(key, parent.get(key));
                warnings.extend(
                    spec.limits
                        .is_set(key)
                        .then(|| format!("A nested task can only tighten limits, so {}.", parent.cite(key))),
                );
            }
        }
        limits
    }

    fn permissions(
        &self,
        spec: &TaskSpec,
        cast: &Cast,
        earlier: Option<&Entry>,
        warnings: &mut Vec<String>,
    ) -> Permissions {
        let of_role = cast.role.permissions.unwrap_or_default();
        // What was asked for in an earlier run can narrow a role's permissions, but not keep them wide.
        let kept = earlier.and_then(|earlier| earlier.plan.origin.as_ref()?.permissions);
        let asked = spec.permissions.unwrap_or(if cast.name.is_some() {
            kept.unwrap_or(of_role).min(of_role)
        } else {
            kept.unwrap_or(of_role)
        });
        let granted = self.context.permissions.map_or(asked, |most| asked.min(most));
        if granted != asked && cast.role.runner.is_some() {
            warnings.push(format!(
                "A nested task can only narrow permissions, so they are {granted}, not {asked}."
            ));
        }
        granted
    }

    fn program(&self, spec: &TaskSpec, cast: &Cast, place: usize, permissions: Permissions) -> Program {
        let role = &cast.role;
        let model = spec.model.clone().filter(|_| place == 0).or(role.model.clone());
        Program {
            runner: role.runner,
            argv: cast.argv.clone(),
            args: role.args.iter().map(Bytes::from).collect(),
            env: role.env.iter().map(|(name, value)| (name.into(), value.into())).collect(),
            price: model.as_ref().and_then(|model| self.config.prices.get(model)).copied(),
            model,
            instructions: role.instructions.clone(),
            permissions: role
                .permissions
                .filter(|_| place > 0)
                .map_or(permissions, |own| own.min(permissions)),
        }
    }

    fn check_program(&self, program: &Program, limits: &Limits) -> Result<()> {
        if program.argv.is_empty() || program.argv.iter().chain(&program.args).any(|word| word.0.contains(&0))
        {
            return Err(invalid("a command needs a program, and no NUL byte in its arguments"));
        }
        check_variables(&program.env)?;
        let Some((name, runner)) = program.runner.map(|name| (name, runner::definition(name))) else {
            return Ok(());
        };
        let has_cost = runner.reports_cost || runner.reports_tokens && program.price.is_some();
        let caps = [(Key::MaxTokens, runner.reports_tokens), (Key::MaxCostUsd, has_cost)];
        let blind = |(key, is_measured): &(Key, bool)| {
            !is_measured && (limits.get(*key).is_some() || self.context.caps.contains(key))
        };
        let Some((key, _)) = caps.into_iter().find(blind) else { return Ok(()) };
        let way_out = if runner.reports_tokens { "add its model to `prices`, or " } else { "" };
        Err(Code::Unsupported.because(format!(
            "a cap like {key} cannot be measured with the {name} runner; {way_out}run it with no such cap (--set {key}=off)"
        )))
    }

    fn folder(&self, spec: &mut TaskSpec, earlier: Option<&Entry>) -> Bytes {
        let given =
            spec.cwd.as_ref().or(earlier.and_then(|earlier| Some(&earlier.plan.origin.as_ref()?.cwd)));
        let Some(given) = given else { return self.world.cwd.clone() };
        let cwd = Bytes::from(
            Path::new(self.world.cwd.as_os_str()).join(given.as_os_str()).components().collect::<PathBuf>(),
        );
        // Some programs trust it over the real folder.
        if self.world.env.iter().any(|(name, _)| name.0 == b"PWD") {
            spec.env.entry("PWD".into()).or_insert(cwd.clone());
        }
        cwd
    }
}

fn check(spec: &TaskSpec) -> Result<()> {
    spec.limits.iter().try_for_each(|(key, amount)| key.per_task()?.check(amount))?;
    for (what, name) in [("key", &spec.key), ("model", &spec.model)] {
        if name.as_ref().is_some_and(|name| name.is_empty() || name.len() > MAX_NAME_BYTES) {
            return Err(invalid(format!("a {what} has 1 to {MAX_NAME_BYTES} bytes")));
        }
    }
    if spec.cwd.as_ref().is_some_and(|cwd| cwd.0.is_empty() || cwd.0.len() > 4096 || cwd.0.contains(&0)) {
        return Err(invalid("a folder's path has 1 to 4096 bytes, and no NUL"));
    }
    check_variables(&spec.env)
}

fn check_variables(env: &BTreeMap<Bytes, Bytes>) -> Result<()> {
    match env.iter().find(|(name, value)| {
        name.0.is_empty() || name.0.contains(&b'=') || name.0.contains(&0) || value.0.contains(&0)
    }) {
        Some((name, _)) => Err(invalid(format!(
            "the variable {} needs a name with no `=`, and no NUL byte",
            quote(&name.lossy())
        ))),
        None => Ok(()),
    }
}

fn command_line(words: impl Iterator<Item = String>) -> String {
    let quoted = |word: String| {
        if word.is_empty() || word.contains(char::is_whitespace) { format!("'{word}'") } else { word }
    };
    words.take(SUMMARY_BYTES).map(quoted).collect::<Vec<_>>().join(" ")
}

/// An argument fit for the database: each secret is replaced by its variable's name between NULs,
/// which no real argument holds.
fn veil<'a>(word: &Bytes, variables: impl Iterator<Item = (&'a Bytes, &'a Bytes)>) -> Bytes {
    let secrets = variables.filter(|(name, value)| Secrets::is_secret(name, value));
    secrets.fold(word.clone(), |mut word, (name, value)| {
        for at in memchr::memmem::rfind_iter(&word.0, &value.0).collect::<Vec<_>>() {
            word.0.splice(at..at + value.0.len(), [&[0], &name.0[..], &[0]].concat());
        }
        word
    })
}

fn unveil(word: &Bytes, variables: &BTreeMap<&Bytes, &Bytes>) -> Result<Bytes> {
    let mut plain = Vec::new();
    for (place, part) in word.0.split(|&byte| byte == 0).map(|part| Bytes(part.into())).enumerate() {
        let unset = || {
            invalid(format!(
                "the program's arguments held the value of {}; set it to continue",
                quote(&part.lossy())
            ))
        };
        plain.extend(if place % 2 == 0 { &part.0 } else { &variables.get(&part).ok_or_else(unset)?.0 });
    }
    Ok(Bytes(plain))
}
