//! One user's supervisor folder, and the name of everything in it.

use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use crate::job::{SpoolId, WorkerId};
use crate::text::quote;
use crate::{Code, Error, Result, RunId, os};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Home {
    root: PathBuf,
    config: PathBuf,
}

impl Home {
    pub const VARIABLE: &str = "SUBVISOR_HOME";
    /// The hidden verb of the worker on the far side of a launcher.
    pub const OUTPOST_VERB: &str = "remote";
    const CONFIG: &str = "config.jsonc";
    /// SQLite opens no path over 512 bytes, and adds a file's name and a journal's ending to this one.
    const MAX_PATH_BYTES: usize = 490;

    /// `given`, else `SUBVISOR_HOME`, else the home of the task that this process runs in, else
    /// `subvisor` under the XDG state folder.
    pub fn locate(given: Option<PathBuf>) -> Result<Self> {
        if let Some(root) = given.or_else(|| variable(Self::VARIABLE)) {
            // No shell expands `--home=~/x`, or a variable in a host's settings file.
            let expanded =
                root.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest)));
            let root = expanded.unwrap_or(root);
            let root = std::path::absolute(&root).map_err(|error| unusable(&root, error))?;
            return Ok(Self::new(root.clone(), root.join(Self::CONFIG)));
        }
        // A supervisor started from there would die with the task, and escape its limits until then.
        if Self::holders().next().is_some_and(|holder| holder.is_none()) {
            return Err(Code::Unsupported.because(
                "a task that runs through a launcher cannot reach its supervisor; start tasks from its parent, \
                 or pass --home for a separate supervisor on this machine",
            ));
        }
        if let Some(home) = Self::enclosing().next() {
            return Ok(home);
        }
        let xdg = |name, fallback| {
            let folder = variable(name).filter(|path| path.is_absolute());
            let usual = || std::path::absolute(std::env::home_dir()?.join(fallback)).ok();
            folder.or_else(usual).map(|path| path.join("subvisor"))
        };
        match (xdg("XDG_STATE_HOME", ".local/state"), xdg("XDG_CONFIG_HOME", ".config")) {
            (Some(root), Some(config)) => Ok(Self::new(root, config.join(Self::CONFIG))),
            _ => Err(Code::InvalidInput.because("no home folder is known; pass --home or set SUBVISOR_HOME")),
        }
    }

    pub fn new(root: PathBuf, config: PathBuf) -> Self {
        Self { root, config }
    }

    /// How a hidden subcommand is told its home.
    pub fn arguments(&self) -> [&Path; 2] {
        [&self.root, &self.config]
    }

    /// All of the environment that a hidden subcommand gets. It outlives its starter, whose secrets
    /// it must not keep.
    pub fn passed_variables() -> impl Iterator<Item = (&'static str, std::ffi::OsString)> {
        let names =
            ["PATH", "SUBVISOR_LOG"].into_iter().chain(cfg!(debug_assertions).then_some("SUBVISOR_CRASH_AT"));
        names.filter_map(|name| Some((name, std::env::var_os(name)?)))
    }

    /// The homes of the tasks that this process runs in, innermost first.
    fn enclosing() -> impl Iterator<Item = Self> {
        Self::holders().flatten()
    }

    /// The same, with `None` for a worker on the far side of a launcher.
    fn holders() -> impl Iterator<Item = Option<Self>> {
        let ancestors = os::Tag::inherited().into_iter().flat_map(|_| os::ancestors(os::own_pid()));
        ancestors.filter_map(|process| match os::arguments(process.pid).as_slice() {
            [name, verb, root, config] if name == "subvisor" && verb == "worker" => {
                Some(Some(Self::new(root.into(), config.into())))
            }
            [name, verb] if Path::new(name).ends_with("subvisor") && verb == Self::OUTPOST_VERB => Some(None),
            _ => None,
        })
    }

    /// Whether this process runs in one of this home's tasks.
    pub(crate) fn encloses_caller(&self) -> bool {
        let identity = |home: &Self| fs::metadata(&home.root).ok().map(|folder| (folder.dev(), folder.ino()));
        Self::enclosing().any(|home| identity(&home) == identity(self))
    }

    /// Refuses a folder that is another user's. One that is missing is fine.
    pub fn check(&self) -> Result<()> {
        match fs::metadata(&self.root) {
            Ok(folder) if !folder.is_dir() => Err(unusable(&self.root, "it is not a folder")),
            Ok(folder) if folder.uid() != os::own_uid() => Err(Code::NotPermitted.because(format!(
                "the home {} belongs to another user (uid {}); pass --home with a folder of your own",
                show(&self.root),
                folder.uid()
            ))),
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(unusable(&self.root, error)),
            _ => Ok(()),
        }
    }

    /// Creates what is missing, and closes the folder to everyone else.
    pub fn create(&self) -> Result<()> {
        self.check()?;
        if self.root.canonicalize().as_ref().unwrap_or(&self.root).as_os_str().len() > Self::MAX_PATH_BYTES {
            return Err(unusable(&self.root, format!("its path is over {} bytes", Self::MAX_PATH_BYTES)));
        }
        let create = || {
            for folder in [self.logs(), self.spools(), self.endings(), self.handouts()] {
                DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            }
            match fs::metadata(&self.root)?.mode() {
                mode if mode & 0o077 == 0 => Ok(()),
                mode => fs::set_permissions(&self.root, fs::Permissions::from_mode(mode & 0o700)),
            }
        };
        // A shared folder such as /tmp must not be closed to its other users.
        if fs::metadata(&self.root).is_ok_and(|folder| folder.mode() & 0o1000 != 0) {
            return Err(unusable(&self.root, "it is shared between users"));
        }
        create().map_err(|error| unusable(&self.root, error))
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn config(&self) -> &Path {
        &self.config
    }

    pub fn socket(&self) -> PathBuf {
        self.root.join("supervisor.sock")
    }

    pub fn supervisor_lock(&self) -> PathBuf {
        self.root.join("supervisor.lock")
    }

    pub fn keeper_lock(&self) -> PathBuf {
        self.root.join("keeper.lock")
    }

    /// A link to the binary that `restart` moved to, for the keeper to start after a crash.
    pub fn binary_link(&self) -> PathBuf {
        self.root.join("binary")
    }

    pub fn supervisor_log(&self) -> PathBuf {
        self.root.join("supervisor.log")
    }

    pub fn database(&self) -> PathBuf {
        self.root.join("tasks.db")
    }

    pub(crate) fn logs(&self) -> PathBuf {
        self.root.join("logs")
    }

    pub fn log(&self, id: RunId, stream: &str) -> PathBuf {
        self.logs().join(format!("{}.{}.{stream}", id.task, id.run))
    }

    pub fn spools(&self) -> PathBuf {
        self.root.join("spool")
    }

    pub fn spool(&self, id: SpoolId) -> PathBuf {
        self.spools().join(format!("{:016x}", id.0))
    }

    pub fn worktrees(&self) -> PathBuf {
        self.root.join("worktrees")
    }

    pub fn scratches(&self) -> PathBuf {
        self.root.join("tmp")
    }

    /// A sandboxed run's `TMPDIR`.
    pub fn scratch(&self, id: RunId) -> PathBuf {
        self.scratches().join(format!("{}.{}", id.task, id.run))
    }

    /// Where a sandboxed task's agent CLI keeps what it needs to be continued.
    pub fn conversation(&self, task: crate::TaskId) -> PathBuf {
        self.conversations().join(task.to_string())
    }

    pub fn conversations(&self) -> PathBuf {
        self.root.join("conversations")
    }

    /// Files that runners hand to their programs.
    pub fn handouts(&self) -> PathBuf {
        self.root.join("handouts")
    }

    pub fn endings(&self) -> PathBuf {
        self.root.join("ended")
    }

    pub fn ending(&self, worker: WorkerId) -> PathBuf {
        self.endings().join(format!("{:016x}", worker.tag.0))
    }
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn show(path: &Path) -> String {
    quote(&path.to_string_lossy())
}

fn unusable(root: &Path, why: impl std::fmt::Display) -> Error {
    Code::Storage.because(format!("cannot use the home {}: {why}; pass another with --home", show(root)))
}
