//! What a caller asks to have run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::limits::Limits;
use crate::os::Inheritance;
use crate::{Bytes, Code, Result, TaskId};

/// How an agent's program is spoken to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Runner {
    Claude,
    Codex,
    Opencode,
    Gemini,
    /// Any agent that speaks the Agent Client Protocol.
    Acp,
    /// One JSON object a line, both ways.
    Events,
    /// The prompt on stdin, the answer on stdout.
    Text,
}

/// From the narrowest to the widest.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantNames,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Permissions {
    ReadOnly,
    #[default]
    Default,
    Edit,
    Full,
}

/// What a task is joined and cancelled with.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    Serialize,
    Deserialize,
    Display,
    EnumString,
    VariantNames,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Scope {
    #[default]
    Turn,
    Session,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Work {
    /// Any program, run with no shell. Its stdin holds `stdin` and is then closed.
    Command { argv: Vec<Bytes>, stdin: Bytes },
    /// A role of the configuration; with none, its `defaultAgent`.
    Agent { role: Option<String>, prompt: String },
    /// A program run as an agent, with no role.
    Program { runner: Runner, argv: Vec<Bytes>, prompt: String },
    /// The next run of an ended agent task.
    Continue { task: TaskId, prompt: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TaskSpec {
    pub work: Work,
    pub description: Option<String>,
    /// Relative to the caller's folder.
    pub cwd: Option<Bytes>,
    /// Set on top of the caller's environment.
    pub env: BTreeMap<Bytes, Bytes>,
    pub model: Option<String>,
    pub permissions: Option<Permissions>,
    pub scope: Option<Scope>,
    /// An unfinished or completed task of the session with this key is given back instead.
    pub key: Option<String>,
    pub limits: Limits,
    /// Run in a new git worktree, from HEAD. A role that asks for one gets it either way.
    pub worktree: bool,
    /// Write only in the task's folder. A role that asks for this gets it either way.
    pub sandbox: bool,
}

impl TaskSpec {
    pub fn command(argv: impl IntoIterator<Item = impl Into<Bytes>>) -> Self {
        Work::Command { argv: argv.into_iter().map(Into::into).collect(), stdin: Bytes::default() }.into()
    }

    pub fn agent(role: impl Into<String>, prompt: impl Into<String>) -> Self {
        Work::Agent { role: Some(role.into()), prompt: prompt.into() }.into()
    }
}

impl From<Work> for TaskSpec {
    fn from(work: Work) -> Self {
        Self {
            work,
            description: None,
            cwd: None,
            env: BTreeMap::new(),
            model: None,
            permissions: None,
            scope: None,
            key: None,
            limits: Limits::default(),
            worktree: false,
            sandbox: false,
        }
    }
}

/// What a task takes from its caller, and never from the supervisor.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct World {
    pub cwd: Bytes,
    pub env: Vec<(Bytes, Bytes)>,
    pub inheritance: Inheritance,
}

impl World {
    pub fn current() -> Result<Self> {
        let cwd = std::env::current_dir().map_err(|error| {
            Code::InvalidInput.because(format!("cannot use the current folder: {error}; change to another"))
        })?;
        let env = std::env::vars_os().map(|(name, value)| (name.into(), value.into())).collect();
        Ok(Self { cwd: cwd.into(), env, inheritance: Inheritance::current() })
    }
}
