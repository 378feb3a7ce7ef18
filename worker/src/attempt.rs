//! A job under way: on this machine, or through a launcher.

use std::os::fd::OwnedFd;
use std::time::Instant;

use subvisor_protocol::Home;
use subvisor_protocol::job::{AttemptId, Ending, Job, Order, Report, Source, Verdict};
use subvisor_protocol::limits::Limits;
use subvisor_protocol::os::ProcessId;

use crate::os::{Children, Interests};
use crate::outcome::Refusal;
use crate::output::Relay;
use crate::remote::Bridge;
use crate::run::Run;
use crate::spool;
use crate::worker::Ready;

pub(crate) const STDOUT: usize = 0;

pub(crate) enum Pipe {
    Stdin,
    /// stdout is 0, stderr is 1.
    Output(usize),
    Relay(usize),
}

/// What a worker's loop needs of a [`Run`] or a [`Bridge`].
pub(crate) trait Attempt {
    fn id(&self) -> AttemptId;
    fn limits(&self) -> &Limits;

    /// Adds the pipes that it waits for.
    fn interests<'a>(&'a self, interests: &mut Interests<'a, Ready>);
    /// When to [`advance`](Self::advance), if nothing happens before.
    fn deadline(&self) -> Option<Instant>;

    /// Reads or writes a pipe that is ready.
    fn transfer(&mut self, pipe: Pipe);
    fn reap(&mut self, children: &Children);
    fn obey(&mut self, order: Order);
    /// Stops it for a reason of the worker's own, unless it is ending already.
    fn condemn(&mut self, verdict: Verdict);
    /// Does what is due.
    fn advance(&mut self);

    fn report_due(&self) -> Option<Instant>;
    /// Its totals, and the notes since the last report.
    fn report(&mut self) -> Report;
    /// With every note, for a supervisor that may have missed some.
    fn whole_report(&mut self) -> Report;

    /// Its tree is empty, or cannot be killed.
    fn is_over(&self) -> bool;
    /// Also gives the output that a slow caller has yet to take.
    fn finish(&mut self) -> (Ending, Vec<Relay>);
}

pub(crate) fn start(
    home: &Home,
    worker: ProcessId,
    mut job: Job,
    streams: Vec<OwnedFd>,
) -> Result<Box<dyn Attempt>, Refusal> {
    let (world, launch) = match std::mem::replace(&mut job.source, Source::Inline(Box::default())) {
        Source::Inline(parts) => *parts,
        spooled => spool::parts(home, &spooled)?.into_owned(),
    };
    if launch.programs.get(job.program).is_some_and(|program| !program.launcher.is_empty()) {
        return Ok(Box::new(Bridge::start(home, worker, job, (world, launch))?));
    }
    job.source = Source::Inline((world, launch).into());
    Ok(Box::new(Run::start(home, worker, job, streams)?))
}
