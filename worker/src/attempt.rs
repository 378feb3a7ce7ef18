//! A job under way: on this machine, or through a launcher.

use std::os::fd::OwnedFd;

use subvisor_protocol::Home;
use subvisor_protocol::job::{Job, Source};
use subvisor_protocol::os::ProcessId;

use crate::outcome::Refusal;
use crate::remote::Bridge;
use crate::run::Run;
use crate::spool;

pub enum Attempt {
    Here(Box<Run>),
    Far(Box<Bridge>),
}

/// Calls a method that both kinds have.
macro_rules! either {
    ($attempt:expr, $($call:tt)+) => {
        match $attempt {
            $crate::attempt::Attempt::Here(run) => run.$($call)+,
            $crate::attempt::Attempt::Far(bridge) => bridge.$($call)+,
        }
    };
}
pub(crate) use either;

impl Attempt {
    pub fn start(
        home: &Home,
        worker: ProcessId,
        mut job: Job,
        streams: Vec<OwnedFd>,
    ) -> Result<Self, Refusal> {
        let parts = match std::mem::replace(&mut job.source, Source::Inline(Box::default())) {
            Source::Inline(parts) => *parts,
            spooled => spool::parts(home, &spooled)?.into_owned(),
        };
        if parts.1.programs.get(job.program).is_some_and(|program| !program.launcher.is_empty()) {
            return Bridge::start(home, worker, job, parts).map(|bridge| Self::Far(bridge.into()));
        }
        job.source = Source::Inline(parts.into());
        Run::start(home, worker, job, streams).map(|run| Self::Here(run.into()))
    }
}
