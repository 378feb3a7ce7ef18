//! From what a caller asked for, the configuration and the parent task, to exactly what will run.

mod batching;
mod bounds;
mod casting;
mod isolating;
mod veiling;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use subvisor_protocol::isolation::Checkout;
use subvisor_protocol::job::{Launch, Program, Source};
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::messages::MAX_INPUT_BYTES;
use subvisor_protocol::text::{clip, quote};
use subvisor_protocol::units::show_size;
use subvisor_protocol::{Bytes, Code, Error, Home, Permissions, Result, TaskSpec, Work, World};
use subvisor_worker::output::Secrets;
use subvisor_worker::runner;

use crate::config::Config;
use crate::core::{Candidate, Context, Draft, Entry, Origin, Plan};
pub use batching::check_could_fit;
use casting::Cast;
use veiling::{veil, veil_key};

const MAX_NAME_BYTES: usize = 1000;
/// A description that the caller did not give is only a reminder.
const SUMMARY_BYTES: usize = 200;
/// Text is masked before it is cut, and no secret is longer than this.
const MASKED_BYTES: usize = 256 << 10;

pub struct Planner<'a> {
    pub config: &'a Config,
    pub world: &'a World,
    pub context: &'a Context,
    pub home: &'a Home,
    /// Where a folder stands in its repository, and whether there are uncommitted changes.
    pub find_checkout: &'a dyn Fn(&Bytes) -> Result<(Checkout, bool)>,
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
        let mut launch = Launch {
            cwd,
            env: std::mem::take(&mut spec.env),
            input,
            programs,
            isolation: Default::default(),
        };
        launch.isolation = self.isolation(&spec, &casts, &launch, earlier, &mut warnings)?;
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
            Some(Candidate {
                runner: program.runner?,
                role: cast.name.clone(),
                model: program.model.clone(),
                is_priced: program.price.is_some(),
            })
        };
        let origin = is_agent.then(|| Origin {
            role: earlier.map_or(first.name.clone(), |earlier| earlier.plan.origin.as_ref()?.role.clone()),
            cwd: folder_to_keep(&launch, earlier),
            argv: if first.name.is_none() { veil(&first.argv, variables()) } else { Vec::new() },
            permissions: spec
                .permissions
                .or(earlier.and_then(|earlier| earlier.plan.origin.as_ref()?.permissions)),
        });
        let plan = Plan {
            candidates: casts.iter().zip(&launch.programs).filter_map(candidate).collect(),
            permissions: if is_agent { Some(permissions) } else { spec.permissions.map(|_| permissions) },
            checkpoint: earlier.and_then(|earlier| earlier.plan.checkpoint.clone()),
            origin,
            isolation: launch.isolation.clone(),
            limits,
            ..Plan::default()
        };
        let earlier = earlier.map(|earlier| &earlier.record);
        let key =
            spec.key.map(|key| veil_key(&key, &secrets)).or(earlier.and_then(|earlier| earlier.key.clone()));
        let scope = spec.scope.or(earlier.map(|earlier| earlier.scope)).unwrap_or_default();
        let (continues, cwd) = (earlier.map(|earlier| earlier.run_id()), shown(&launch.cwd.lossy(), 4096));
        let finish =
            Box::new(move |source| Draft { continues, description, key, cwd, scope, plan, source, warnings });
        Ok(Planned { launch, finish })
    }

    fn program(&self, spec: &TaskSpec, cast: &Cast, place: usize, permissions: Permissions) -> Program {
        let role = &cast.role;
        let model = spec.model.clone().filter(|_| place == 0).or(role.model.clone());
        let passed = self
            .world
            .env
            .iter()
            .filter(|(name, _)| role.pass_env.iter().any(|each| each.as_bytes() == name.0));
        Program {
            runner: role.runner,
            argv: cast.argv.clone(),
            args: role.args.iter().map(Bytes::from).collect(),
            env: passed
                .cloned()
                .chain(role.env.iter().map(|(name, value)| (name.into(), value.into())))
                .collect(),
            price: model.as_ref().and_then(|model| self.config.prices.get(model)).copied(),
            model,
            launcher: role.launcher.iter().map(Bytes::from).collect(),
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

/// A mistyped `--cwd` fails its own run, and must not cost the later ones their folder.
fn folder_to_keep(launch: &Launch, earlier: Option<&Entry>) -> Bytes {
    let is_here = launch.programs.iter().all(|program| program.launcher.is_empty());
    match earlier.and_then(|earlier| earlier.plan.origin.as_ref()) {
        Some(origin) if is_here && !Path::new(launch.cwd.as_os_str()).is_dir() => origin.cwd.clone(),
        _ => launch.cwd.clone(),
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
