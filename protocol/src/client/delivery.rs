//! Results that a join has set aside for one reader.

use std::collections::HashSet;
use std::time::Duration;

use super::connect::Line;
use super::unpack;
use crate::messages::{Control, Reply, Request};
use crate::units::Countdown;
use crate::{Result, RunId, Task, TaskId};

/// No other reader gets these results. Dropped without [`Self::acknowledge`], they are offered again.
#[must_use = "results are offered again unless they are acknowledged"]
pub struct Delivery {
    pub results: Vec<Task>,
    /// The turn's tasks that are unfinished, or whose results are still to come. After a wait that
    /// gave results, it is only the first of them.
    pub pending: Vec<TaskId>,
    given: HashSet<RunId>,
    /// How many of the results were there before the latest wait.
    held_while_waiting: usize,
    line: Line,
}

impl Delivery {
    pub(super) async fn join(line: Line, timeout: Option<Duration>) -> Result<Self> {
        let mut delivery = Self {
            results: Vec::new(),
            pending: Vec::new(),
            given: HashSet::new(),
            held_while_waiting: 0,
            line,
        };
        delivery.more(timeout).await.map(|_| delivery)
    }

    /// Waits for further results and adds them. False where none came: the time is up, or nothing
    /// is left to wait for.
    pub async fn more(&mut self, timeout: Option<Duration>) -> Result<bool> {
        let countdown = Countdown::start(timeout);
        self.held_while_waiting = self.results.len();
        loop {
            let timeout = countdown.left();
            let Some(reply) = self.line.try_call(Request::Control(Control::Join { timeout })).await? else {
                continue;
            };
            let results;
            (results, self.pending) =
                unpack!(reply, Reply::Joined { results, pending } => (results, pending))?;
            let (offered, before) = (results.len(), self.results.len());
            // A new supervisor cannot know which of the results that were set aside did arrive.
            self.results.extend(results.into_iter().filter(|task| self.given.insert(task.record.run_id())));
            if offered == 0 || self.results.len() > before {
                return Ok(offered > 0);
            }
        }
    }

    /// Keeps the first `count` results. The others are offered again, and count as pending.
    pub async fn keep(&mut self, count: usize) -> Result<()> {
        let runs: Vec<_> =
            self.results.drain(count.min(self.results.len())..).map(|task| task.record.run_id()).collect();
        if !runs.is_empty() {
            self.given.retain(|run| !runs.contains(run));
            self.pending.splice(..0, runs.iter().map(|run| run.task));
            self.line.call(Request::Control(Control::GiveBack(runs))).await?;
        }
        Ok(())
    }

    /// Leaves out the results that a wait by id has delivered, or whose turn has ended, while this went
    /// on waiting. For a reader that has gathered them with [`Self::more`], just before it writes them out.
    pub async fn drop_settled(&mut self) -> Result<()> {
        let held = self.results.iter().take(self.held_while_waiting);
        let held: Vec<_> = held.map(|task| task.record.run_id()).collect();
        if !held.is_empty() {
            let reply = self.line.call(Request::Control(Control::Settled(held))).await?;
            let settled = unpack!(reply, Reply::Settled(runs) => runs)?;
            self.results.retain(|task| !settled.contains(&task.record.run_id()));
        }
        Ok(())
    }

    /// Says that the results are written out, and gives them back.
    pub async fn acknowledge(mut self) -> Result<Vec<Task>> {
        if !self.results.is_empty() {
            let runs = self.results.iter().map(|task| task.record.run_id()).collect();
            self.line.call(Request::Control(Control::Acknowledge(runs))).await?;
        }
        self.line.put_back();
        Ok(self.results)
    }
}
