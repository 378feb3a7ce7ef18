//! A task's worktree is made once it has a slot, and looked at before its run ends, so that no
//! `continue` can meet one that is being removed.

use subvisor_protocol::{Result, RunId, TaskId};

use super::{Core, Effect, State, Workspace};

/// A new core knows nothing of this, and asks again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Upkeep {
    #[default]
    Unknown,
    Making,
    Made,
    Tidying,
    Tidied,
}

impl Core {
    fn workspace(&self, id: TaskId) -> Option<Workspace> {
        let entry = &self.tasks.get(&id)?.entry;
        let (record, checkout) = (&entry.record, entry.plan.isolation.worktree.as_ref()?);
        Some(Workspace {
            run: record.run_id(),
            worktree: record.worktree.clone()?,
            subfolder: checkout.subfolder.clone(),
            spool: entry.plan.spool,
        })
    }

    /// Whether a task that has a slot can start. If not, it is granted again once it can.
    pub(super) fn furnish(&mut self, id: TaskId) -> bool {
        let Some((workspace, task)) = self.workspace(id).zip(self.tasks.get_mut(&id)) else { return true };
        if task.upkeep == Upkeep::Unknown {
            task.upkeep = Upkeep::Making;
            self.effects.push(Effect::MakeWorktree(workspace.into()));
        }
        task.upkeep == Upkeep::Made
    }

    pub(super) fn furnished(&mut self, run: RunId, outcome: Result<()>) {
        let task = self.tasks.get_mut(&run.task).filter(|task| task.entry.record.run == run.run);
        let Some(task) = task.filter(|task| matches!(task.entry.state, State::Pending { .. })) else {
            return;
        };
        task.upkeep = Upkeep::Made;
        match outcome {
            Ok(()) => self.staff.granted.push_back(run.task),
            Err(error) => self.fail_to_start(run.task, format!("Cannot make its worktree: {error}.")),
        }
    }

    /// Whether a closing run can end. If not, it is finished once it can.
    pub(super) fn tidy(&mut self, id: TaskId) -> bool {
        let Some((workspace, task)) = self.workspace(id).zip(self.tasks.get_mut(&id)) else { return true };
        if !matches!(task.upkeep, Upkeep::Tidying | Upkeep::Tidied) {
            task.upkeep = Upkeep::Tidying;
            self.effects.push(Effect::TidyWorktree(workspace.into()));
        }
        task.upkeep == Upkeep::Tidied
    }

    pub(super) fn tidied(&mut self, run: RunId) {
        if let Some(task) = self
            .tasks
            .get_mut(&run.task)
            .filter(|task| task.entry.record.run == run.run && task.upkeep == Upkeep::Tidying)
        {
            task.upkeep = Upkeep::Tidied;
            self.finish(run.task);
        }
    }
}
