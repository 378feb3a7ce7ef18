//! What keeps a task apart: a git worktree of its own, and the fences of its sandbox.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::{Bytes, Home, RunId, TaskId, Worktree};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Isolation {
    pub worktree: Option<Checkout>,
    /// Those of the sandboxed tasks above it.
    pub inherited: Vec<Fence>,
    pub own: Option<Fence>,
}

/// Where in which repository a caller stood.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Checkout {
    /// The git folder that all its worktrees share.
    pub repository: String,
    pub commit: String,
    pub subfolder: String,
}

/// One set of rules. A sandbox allows only what all of its fences do.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Fence {
    /// With no symbolic link in them.
    pub writable: Vec<Bytes>,
    pub deny_tcp: bool,
}

/// They would point a worktree's git back at its caller's checkout, as they do inside a git hook.
pub const GIT_VARIABLES: [&str; 6] =
    ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY", "GIT_PREFIX"];

impl Isolation {
    pub fn is_sandboxed(&self) -> bool {
        self.own.is_some() || !self.inherited.is_empty()
    }

    /// Its fences, outermost first, each with the places that are the run's alone.
    pub fn fences(&self, home: &Home, run: RunId) -> Vec<Fence> {
        let worktree = self.worktree.as_ref().map(|checkout| checkout.worktree(home, run.task));
        let places = [home.scratch(run), home.conversation(run.task)]
            .into_iter()
            .chain(worktree.iter().flat_map(Worktree::written_by_commit));
        let places: Vec<_> = places.filter_map(|place| place.canonicalize().ok()).map(Bytes::from).collect();
        let with_places =
            |fence: &Fence| Fence { writable: [&fence.writable[..], &places].concat(), ..*fence };
        self.inherited.iter().chain(&self.own).map(with_places).collect()
    }
}

impl Checkout {
    pub fn worktree(&self, home: &Home, task: TaskId) -> Worktree {
        Worktree {
            path: home.worktrees().join(task.to_string()).to_string_lossy().into(),
            // In a folder of its own, so that a sandbox can allow this branch and no other.
            branch: format!("subvisor/{task}/work"),
            base: self.commit.clone(),
            repository: self.repository.clone(),
        }
    }

    /// The folder that the task runs in.
    pub fn folder(&self, home: &Home, task: TaskId) -> PathBuf {
        Path::new(&self.worktree(home, task).path).join(&self.subfolder).components().collect()
    }
}

impl Worktree {
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Where git keeps its index and its HEAD.
    pub fn git_folder(&self) -> PathBuf {
        Path::new(&self.repository).join("worktrees").join(self.name())
    }

    /// Those of its branch and of that branch's log.
    pub fn branch_folders(&self) -> [PathBuf; 2] {
        ["refs/heads", "logs/refs/heads"]
            .map(|refs| Path::new(&self.repository).join(refs).join(&self.branch).with_file_name(""))
    }

    fn written_by_commit(&self) -> impl Iterator<Item = PathBuf> + use<> {
        let shared = ["objects", "lfs"].map(|name| Path::new(&self.repository).join(name));
        [self.path.clone().into(), self.git_folder()].into_iter().chain(shared).chain(self.branch_folders())
    }
}
