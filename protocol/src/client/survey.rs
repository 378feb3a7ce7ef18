//! Following every task at once, as a live view does.

use super::connect::Line;
use super::unpack;
use crate::Result;
use crate::messages::{Reply, Request, Revision, Vitals};

pub struct Survey {
    line: Line,
    after: Option<Revision>,
    has_begun: bool,
}

pub enum Update {
    /// The live and recent tasks, in place of all that came before.
    Whole(Vec<Vitals>),
    /// Tasks that are new, or have changed.
    Changed(Vec<Vitals>),
    /// The supervisor has gone. The next update comes from its successor.
    Disconnected,
}

impl Survey {
    pub(super) fn new(line: Line) -> Self {
        Self { line, after: None, has_begun: false }
    }

    /// Waits for a change. Changes are merged until they are asked for, so a slow reader costs
    /// nothing. Only the first call starts a supervisor.
    pub async fn next(&mut self) -> Result<Update> {
        let after = self.after.take();
        let request = Request::Survey { after };
        let reply = match after {
            Some(_) => self.line.try_call(request).await?,
            None if std::mem::replace(&mut self.has_begun, true) => {
                Some(self.line.call_when_running(request).await?)
            }
            None => Some(self.line.call(request).await?),
        };
        let Some(reply) = reply else { return Ok(Update::Disconnected) };
        let (tasks, revision) = unpack!(reply, Reply::Surveyed(tasks, revision) => (tasks, revision))?;
        self.after = Some(revision);
        Ok(if after.is_some() { Update::Changed(tasks) } else { Update::Whole(tasks) })
    }
}
