//! Running the errands of worktrees, a few at a time, and clearing sandboxes' scratch folders away.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use subvisor_protocol::{Result, RunId};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

use super::Handle;
use crate::core::{Input, Workspace};
use crate::worktree::{Errand, draft_of};

/// Of each kind, so that slow checkouts hold up no task's end.
const AT_ONCE: usize = 4;

pub struct Workspaces {
    handle: Handle,
    making: HashMap<RunId, JoinHandle<()>>,
    turns: Arc<[Semaphore; 2]>,
}

impl Workspaces {
    pub fn new(handle: Handle) -> Self {
        Self { handle, making: HashMap::new(), turns: [AT_ONCE; 2].map(Semaphore::new).into() }
    }

    pub fn make(&mut self, workspace: Workspace) {
        let (handle, turns, run) = (self.handle.clone(), self.turns.clone(), workspace.run);
        let making = tokio::spawn(async move {
            let errand = Errand::Make(workspace.worktree.clone(), workspace.subfolder.clone());
            handle.input(Input::Furnished(run, run_errand(&handle, &turns[0], &workspace, errand).await));
        });
        self.making.insert(run, making);
    }

    pub fn tidy(&mut self, workspace: Workspace) {
        let (handle, turns, making) =
            (self.handle.clone(), self.turns.clone(), self.making.remove(&workspace.run));
        tokio::spawn(async move {
            if let Some(making) = making {
                making.abort();
                let _ = making.await;
            }
            let worktree = &workspace.worktree;
            let draft = draft_of(worktree);
            let was_begun = [Path::new(&worktree.path), &draft, &draft.with_extension("lock")]
                .iter()
                .any(|path| path.exists());
            if was_begun
                && let Err(error) =
                    run_errand(&handle, &turns[1], &workspace, Errand::Tidy(worktree.clone())).await
            {
                tracing::warn!(task = %workspace.run.task, "its worktree is kept: {error}");
            }
            handle.input(Input::Tidied(workspace.run));
        });
    }

    pub fn remove_scratch(&self, run: RunId) {
        let folder = self.handle.home.scratch(run);
        tokio::task::spawn_blocking(move || subvisor_worker::os::remove_tree(&folder));
    }
}

async fn run_errand(handle: &Handle, turns: &Semaphore, workspace: &Workspace, errand: Errand) -> Result<()> {
    let _turn = turns.acquire().await;
    let (home, spool) = (handle.home.clone(), workspace.spool);
    let read = tokio::task::spawn_blocking(move || subvisor_worker::spool::read(&home, spool?).ok());
    errand.run(read.await.ok().flatten().map(|(world, _)| world).as_ref()).await
}
