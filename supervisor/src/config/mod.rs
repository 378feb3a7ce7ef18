//! `config.jsonc`: settings, roles and prices.

mod fields;
mod node;
pub mod reference;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use strum::VariantNames;
use subvisor_protocol::job::{OWN_BINARY, Price};
use subvisor_protocol::limits::Limits;
use subvisor_protocol::text::{decode, quote, suggest_or_list};
use subvisor_protocol::units::show_size;
use subvisor_protocol::{Code, Error, Permissions, Result, Runner};
use subvisor_worker::os::find_program;
use subvisor_worker::runner;

use crate::core::Settings;
pub use node::Fault;

const MAX_BYTES: u64 = 4 << 20;
/// The built-in role that is for demos and tests, not for models.
pub const SCRIPTED: &str = "scripted";

#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    pub settings: Settings,
    pub default_agent: Option<String>,
    pub roles: BTreeMap<String, Role>,
    pub prices: BTreeMap<String, Price>,
    /// The line of each value that the file sets, by its dotted path.
    pub lines: BTreeMap<String, usize>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Role {
    pub description: Option<String>,
    /// Set in every role of a [`Config`].
    pub runner: Option<Runner>,
    pub command: Vec<String>,
    pub args: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub model: Option<String>,
    pub instructions: Option<String>,
    pub permissions: Option<Permissions>,
    pub fallback: Vec<String>,
    pub worktree: bool,
    pub sandbox: Option<SandboxOptions>,
    pub launcher: Vec<String>,
    pub pass_env: Vec<String>,
    pub limits: Limits,
}

#[derive(Clone, Debug, Default, PartialEq, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SandboxOptions {
    pub write: Vec<String>,
    pub deny_tcp: bool,
}

impl Role {
    /// Whether its program is there for a task that this process starts.
    pub fn is_installed(&self) -> bool {
        let own = self.env.get("PATH").filter(|_| self.launcher.is_empty());
        let path = own.map(Into::into).or_else(|| std::env::var_os("PATH"));
        self.local_program().is_some_and(|program| find_program(program, path.as_deref()).is_some())
    }

    /// What is started on this machine.
    pub fn local_program(&self) -> Option<&String> {
        self.launcher.first().or(self.command.first())
    }
}

impl Default for Config {
    fn default() -> Self {
        let scripted = Role {
            description: Some("Does the steps that its prompt lists, for demos and crash tests".into()),
            runner: Some(Runner::Events),
            command: vec![OWN_BINARY.into(), "scripted".into()],
            ..Role::default()
        };
        let of_cli = |name: &&str| {
            let runner = name.parse().ok()?;
            let cli = runner::definition(runner).cli.as_ref()?;
            let (description, command) = (Some(cli.title.into()), vec![cli.program.into()]);
            Some((name.to_string(), Role { description, runner: Some(runner), command, ..Role::default() }))
        };
        Self {
            settings: Settings::default(),
            default_agent: None,
            roles: Runner::VARIANTS.iter().filter_map(of_cli).chain([(SCRIPTED.into(), scripted)]).collect(),
            prices: BTreeMap::new(),
            lines: BTreeMap::new(),
        }
    }
}

impl Config {
    /// A file that is missing sets nothing, unless somebody plainly meant there to be one.
    pub fn load(path: &Path) -> Result<Self> {
        match path.metadata() {
            // Opening it would hold up the whole supervisor.
            Ok(file) if file.file_type().is_fifo() => Err(wrong(path, "is a pipe; put a file in its place")),
            Err(error) if error.kind() == ErrorKind::NotFound => Self::check_is_absent(path),
            _ => Self::read(path, File::open(path).map_err(unreadable(path))?),
        }
    }

    fn check_is_absent(path: &Path) -> Result<Self> {
        if path.is_symlink() {
            return Err(wrong(path, "is a link to a file that is missing; mend or remove the link"));
        }
        let other = misnamed(path);
        // Another program's file of that name does not read as one of ours.
        if other.is_file() && Self::load(&other).is_ok_and(|config| config.lines.len() > 1) {
            return Err(wrong(&other, format_args!("is not read; rename it to {}", path.display())));
        }
        Ok(Self::default())
    }

    /// `path` names it in errors.
    pub fn read(path: &Path, file: File) -> Result<Self> {
        let mut bytes = Vec::new();
        if file.take(MAX_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable(path))? as u64 > MAX_BYTES {
            return Err(wrong(path, format_args!("is over {}; shorten it", show_size(MAX_BYTES))));
        }
        fields::parse(decode(&bytes).map_err(|why| wrong(path, why))?).map_err(|fault| wrong(path, fault))
    }

    pub fn role(&self, name: &str) -> Result<&Role> {
        self.roles.get(name).ok_or_else(|| {
            let known: Vec<_> = self.roles.keys().map(String::as_str).collect();
            Code::UnknownRole.because(format!("no role {}; {}", quote(name), suggest_or_list(name, &known)))
        })
    }
}

fn wrong(path: &Path, what: impl Display) -> Error {
    Code::InvalidConfig.because(format!("{} {what}", path.display()))
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| wrong(path, format_args!("cannot be read: {error}"))
}

/// The name that the file is most often given by mistake.
fn misnamed(path: &Path) -> PathBuf {
    path.with_extension("json")
}

/// The file, read again whenever it has changed.
pub struct ConfigFile {
    path: PathBuf,
    stamp: Option<Stamp>,
    pub current: Result<Arc<Config>>,
}

#[derive(PartialEq)]
struct Stamp(Option<(u64, u64, i64, i64)>);

impl ConfigFile {
    pub fn new(path: &Path) -> Self {
        Self { path: path.into(), stamp: None, current: Ok(Arc::default()) }
    }

    /// The settings, if they may have changed. While the file is wrong the last good ones hold.
    pub fn refresh(&mut self) -> Option<Settings> {
        let file = (self.path.metadata())
            .or_else(|_| self.path.symlink_metadata())
            .or_else(|_| misnamed(&self.path).metadata())
            .ok();
        let stamp =
            Stamp(file.as_ref().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())));
        if self.stamp.as_ref() == Some(&stamp) {
            return None;
        }
        // File times are coarse, so a second edit in the same instant would look like none.
        let is_settled =
            file.and_then(|file| file.modified().ok()?.elapsed().ok()).is_none_or(|age| age.as_millis() > 50);
        self.stamp = is_settled.then_some(stamp);
        let loaded = Config::load(&self.path).map(Arc::new);
        if let Some(error) = loaded.as_ref().err().filter(|_| loaded != self.current) {
            tracing::warn!("new tasks are refused: {error}");
        }
        self.current = loaded;
        self.current.as_ref().ok().map(|config| config.settings.clone())
    }
}
