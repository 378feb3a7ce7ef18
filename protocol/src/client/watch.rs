//! Following a set of runs to their ends, across supervisor crashes.

use std::collections::BTreeSet;
use std::time::Duration;

use super::connect::Line;
use super::unpack;
use crate::messages::{Accepted, Control, Reply, Request, Until};
use crate::units::Countdown;
use crate::{Code, Result, RunId, Task};

/// Runs that a caller waits for. Dropping it leaves them alone, and a result that was given but not
/// [acknowledged](Self::acknowledge) is offered again.
pub struct Watch {
    line: Line,
    until: Until,
    accepted: Vec<Accepted>,
    warnings: Vec<String>,
    remaining: BTreeSet<RunId>,
    unacknowledged: Vec<RunId>,
}

impl Watch {
    pub(super) async fn open(mut line: Line, request: Request, until: Until) -> Result<Self> {
        let in_background = matches!(&request, Request::Submit(submission) if !submission.foreground);
        let (accepted, warnings) = match line.call(request).await? {
            Reply::Accepted(accepted) => (accepted, Vec::new()),
            Reply::Warned(accepted, warnings) => (accepted, warnings),
            reply => {
                let runs = unpack!(reply, Reply::Watching(runs) => runs)?;
                (runs.into_iter().map(|run| Accepted { run, fresh: false }).collect(), Vec::new())
            }
        };
        if in_background {
            line.put_back();
        }
        let remaining = accepted.iter().map(|each| each.run).collect();
        Ok(Self { line, until, accepted, warnings, remaining, unacknowledged: Vec::new() })
    }

    /// The runs, in the order in which they were named.
    pub fn accepted(&self) -> &[Accepted] {
        &self.accepted
    }

    /// What was not done as asked, or as the caller may expect.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }

    /// The runs that [`Self::next`] has not given yet.
    pub fn remaining(&self) -> &BTreeSet<RunId> {
        &self.remaining
    }

    /// Up to `most` runs that have got there. Empty when the time is up, or none remain. It can be
    /// cancelled and called again.
    pub async fn next(&mut self, timeout: Option<Duration>, most: u32) -> Result<Vec<Task>> {
        let countdown = Countdown::start(timeout);
        while !self.remaining.is_empty() {
            self.reconnect().await?;
            let timeout = countdown.left();
            let Some(reply) = self.line.try_call(Request::Control(Control::Next { timeout, most })).await?
            else {
                continue;
            };
            let tasks = unpack!(reply, Reply::Tasks(tasks) => tasks)?;
            for run in tasks.iter().map(|task| task.record.run_id()) {
                self.remaining.remove(&run);
                if self.until == Until::Delivered {
                    self.unacknowledged.push(run);
                }
            }
            self.put_back_if_done();
            return Ok(tasks);
        }
        Ok(Vec::new())
    }

    /// Says that the results given so far are written out, so that `join` will not repeat them.
    pub async fn acknowledge(&mut self) -> Result<()> {
        while !self.unacknowledged.is_empty() {
            self.reconnect().await?;
            let request = Request::Control(Control::Acknowledge(self.unacknowledged.clone()));
            if self.line.try_call(request).await?.is_some() {
                self.unacknowledged.clear();
            }
        }
        self.put_back_if_done();
        Ok(())
    }

    /// Waits for all the runs, and acknowledges them.
    pub async fn all(mut self) -> Result<Vec<Task>> {
        let mut tasks = Vec::new();
        while !self.remaining.is_empty() {
            tasks.extend(self.next(None, u32::MAX).await?);
        }
        self.acknowledge().await.map(|()| tasks)
    }

    pub(super) async fn one(self) -> Result<Task> {
        self.all().await?.pop().ok_or_else(|| Code::Unavailable.because("the supervisor named no task"))
    }

    /// A watch lives on its connection, so a new connection has to be told of it.
    async fn reconnect(&mut self) -> Result<()> {
        if !self.line.is_connected() {
            let targets = self.remaining.iter().map(|&run| run.into()).collect();
            self.line.call(Request::Control(Control::Watch { targets, until: self.until })).await?;
        }
        Ok(())
    }

    fn put_back_if_done(&mut self) {
        if self.remaining.is_empty() {
            // Their reader sees the end of the output only once these copies are closed too.
            self.line.streams.clear();
            if self.unacknowledged.is_empty() {
                self.line.put_back();
            }
        }
    }
}
