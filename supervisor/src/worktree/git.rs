//! Running git so that it runs nothing of a task's making.

use std::ffi::{OsStr, OsString};
use std::io;
use std::process::{Command, Stdio};

use subvisor_protocol::isolation::GIT_VARIABLES;
use subvisor_protocol::text::{clip, harmless};
use subvisor_protocol::{Bytes, Code, Error, Result};

const QUIET: [&str; 3] = ["core.hooksPath=/dev/null", "core.fsmonitor=false", "core.untrackedCache=false"];

#[derive(Clone)]
pub struct Git {
    env: Vec<(OsString, OsString)>,
    settings: Vec<&'static str>,
}

impl Git {
    /// With no `env`, it gets this process's.
    pub fn new(env: Option<Vec<(Bytes, Bytes)>>) -> Self {
        let given = env.map(|env| {
            env.iter().map(|(name, value)| (name.as_os_str().into(), value.as_os_str().into())).collect()
        });
        let mut env: Vec<(OsString, OsString)> = given.unwrap_or_else(|| std::env::vars_os().collect());
        env.retain(|(name, _)| !GIT_VARIABLES.iter().any(|own| name == own) && name != "GIT_DIFF_OPTS");
        // Looking at the caller's checkout must not write its index.
        Self { env, settings: QUIET.into() }.with("GIT_OPTIONAL_LOCKS", "0").with("GIT_TERMINAL_PROMPT", "0")
    }

    pub fn with(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.env.push((name.into(), value.as_ref().into()));
        self
    }

    pub fn setting(mut self, settings: &[&'static str]) -> Self {
        self.settings.extend(settings);
        self
    }

    /// Its output.
    pub fn run(&self, folder: impl AsRef<OsStr>, args: &[&str]) -> Result<Vec<u8>> {
        self.run_with(folder, args, Stdio::null(), Stdio::piped())
    }

    pub fn run_with(
        &self,
        folder: impl AsRef<OsStr>,
        args: &[&str],
        stdin: Stdio,
        stdout: Stdio,
    ) -> Result<Vec<u8>> {
        let mut command = Command::new("git");
        command
            .env_clear()
            .envs(self.env.iter().cloned())
            .arg("-C")
            .arg(folder)
            .args(self.settings.iter().flat_map(|setting| ["-c", setting]))
            .args(args);
        let output = command
            .stdin(stdin)
            .stdout(stdout)
            .output()
            .map_err(|error| Code::Unsupported.because(format!("cannot run git: {error}; install it")))?;
        let complaint =
            String::from_utf8_lossy(&output.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
        match output.status.success() {
            true => Ok(output.stdout),
            false => Err(Code::InvalidInput.because(format!(
                "git {} says: {}",
                args[0],
                harmless(&clip(&complaint, 500))
            ))),
        }
    }

    /// Its output, as text with no line break at the end.
    pub fn ask(&self, folder: impl AsRef<OsStr>, args: &[&str]) -> Result<String> {
        let text = String::from_utf8(self.run(folder, args)?);
        let text =
            text.map_err(|_| Code::InvalidInput.because("the repository's path is not UTF-8; rename it"))?;
        Ok(text.strip_suffix('\n').unwrap_or(&text).into())
    }
}

pub fn unusable(error: io::Error) -> Error {
    Code::Storage.because(format!("cannot work on the worktree's files: {error}"))
}
