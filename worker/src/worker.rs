//! A worker's life: idle, holding a job, running it, and waiting for its ending to be stored.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use subvisor_protocol::job::{AttemptId, Ending, Job, Notice, Order, Source, Verdict, WorkerId};
use subvisor_protocol::limits::Key;
use subvisor_protocol::os::{ProcessId, Tag, own_pid};
use subvisor_protocol::units::show_duration;
use subvisor_protocol::{Home, Reason};

use crate::attempt::{self, Attempt, Pipe};
use crate::link::Link;
use crate::os::{self, Children, Interests};
use crate::output::Relay;
use crate::{crash_point, outcome, remains, spool};

enum Phase {
    Idle,
    /// The job must not start before the store knows who has it.
    Holding(Box<Job>, Vec<OwnedFd>),
    Running(Box<dyn Attempt>),
    /// With the output that a slow caller has yet to take.
    Ended(AttemptId, Box<Ending>, Vec<Relay>),
    Leaving(Vec<Relay>),
}

pub(crate) enum Ready {
    Orders,
    LinkWritable,
    Child,
    Pipe(Pipe),
    /// The caller of a run that has ended has room for more of its output.
    Caller,
    /// An outpost is told to exit.
    Termination,
}

impl Ready {
    pub(crate) fn is_output(&self) -> bool {
        matches!(self, Self::Pipe(Pipe::Output(_)))
    }
}

struct Worker<'a> {
    id: WorkerId,
    home: &'a Home,
    link: Link,
    children: Children,
    /// No supervisor wants to hear how the run ends.
    dismissed: bool,
}

/// From here on, all that this process starts carries its tag and stays below it.
pub(crate) fn become_worker() -> io::Result<(WorkerId, Children)> {
    let process = ProcessId::of(own_pid()).ok_or(io::ErrorKind::NotFound)?;
    Ok((WorkerId { process, tag: Tag::adopt()? }, Children::adopt()?))
}

pub(crate) fn serve(home: &Home, link: UnixStream) -> io::Result<()> {
    os::leave_session();
    os::set_name(c"subvisor-worker");
    let (id, children) = become_worker()?;
    let mut worker = Worker { id, home, link: Link::new(link), children, dismissed: false };
    worker.link.send(&Notice::Hello(id, None));
    let mut phase = Phase::Idle;
    loop {
        for ready in worker.wait(&phase) {
            phase = worker.handle(ready, phase);
        }
        phase = worker.advance(phase);
        if let Phase::Leaving(relays) = phase {
            drop(worker);
            for relay in relays {
                relay.finish();
            }
            return Ok(());
        }
    }
}

impl Worker<'_> {
    fn wait(&self, phase: &Phase) -> Vec<Ready> {
        let mut interests = Interests::new();
        interests.read(Ready::Orders, self.link.fd());
        interests.write(Ready::LinkWritable, self.link.fd().filter(|_| self.link.is_backed_up()));
        let mut deadline = self.link.retry_at();
        if let Phase::Running(attempt) = phase {
            attempt.interests(&mut interests);
            interests.read(Ready::Child, Some(self.children.as_fd()));
            let report_at = attempt.report_due().filter(|_| self.can_report());
            deadline = [deadline, attempt.deadline(), report_at].into_iter().flatten().min();
        }
        if let Phase::Ended(.., relays) = phase {
            for relay in relays {
                interests.write(Ready::Caller, relay.blocked());
            }
        }
        interests.wait(deadline)
    }

    fn can_report(&self) -> bool {
        self.link.is_up() && !self.link.is_backed_up()
    }

    fn handle(&mut self, ready: Ready, mut phase: Phase) -> Phase {
        match (ready, &mut phase) {
            (Ready::Orders, _) => {
                for order in self.link.receive() {
                    phase = self.obey(order, phase);
                }
            }
            (Ready::LinkWritable, _) => self.link.flush(),
            (Ready::Child, Phase::Running(attempt)) => attempt.reap(&self.children),
            (Ready::Pipe(pipe), Phase::Running(attempt)) => attempt.transfer(pipe),
            (Ready::Caller, Phase::Ended(.., relays)) => relays.retain_mut(|relay| {
                relay.flush();
                relay.blocked().is_some()
            }),
            (Ready::Child | Ready::Pipe(_) | Ready::Caller | Ready::Termination, _) => {}
        }
        phase
    }

    fn obey(&mut self, order: Order, phase: Phase) -> Phase {
        match (order, phase) {
            (Order::Prepare(mut job), Phase::Idle) => {
                // While the store commits. A failure is met again, and reported, at the start.
                if let Source::Spooled(place) = job.source
                    && let Ok(parts) = spool::read(self.home, place)
                {
                    job.source = Source::Inline(parts.into());
                }
                Phase::Holding(job, self.link.take_fds())
            }
            (Order::Go, Phase::Holding(job, streams)) => {
                crash_point!("worker-before-spawn");
                let (id, tally) = (job.id, job.tally.clone());
                let started = attempt::start(self.home, self.id.process, *job, streams);
                crash_point!("worker-after-spawn");
                match started {
                    Ok(attempt) => Phase::Running(attempt),
                    Err(refusal) => self.end(id, outcome::unstarted(tally, Some(refusal)), Vec::new()),
                }
            }
            (Order::Limits(limits), Phase::Holding(job, streams)) => {
                Phase::Holding(Box::new(Job { limits, ..*job }), streams)
            }
            (Order::Stop { .. }, Phase::Holding(job, _)) => {
                self.end(job.id, outcome::unstarted(job.tally, None), Vec::new())
            }
            (order, Phase::Running(mut attempt)) => {
                self.dismissed |= matches!(order, Order::Dismiss);
                attempt.obey(order);
                Phase::Running(attempt)
            }
            (Order::Release, Phase::Ended(..)) => Phase::Idle,
            (Order::Dismiss, Phase::Ended(.., relays) | Phase::Leaving(relays)) => Phase::Leaving(relays),
            (Order::Dismiss, Phase::Idle | Phase::Holding(..)) => Phase::Leaving(Vec::new()),
            // A repeat, or an order that crossed the ending on its way.
            (_, phase) => phase,
        }
    }

    /// Does what time and the state of the link call for.
    fn advance(&mut self, mut phase: Phase) -> Phase {
        if matches!(phase, Phase::Holding(..) | Phase::Running(_) | Phase::Ended(..))
            && self.link.reconnect(self.home)
        {
            self.rejoin(&mut phase);
        }
        let down_for = self.link.down_for();
        let abandoned = |patience: Option<Duration>| patience.filter(|&patience| down_for >= Some(patience));
        match phase {
            Phase::Idle if !self.link.is_up() => Phase::Leaving(Vec::new()),
            Phase::Holding(job, _)
                if self.link.is_deserted()
                    || abandoned(job.limits.duration(Key::SessionGoneTimeout)).is_some() =>
            {
                self.end(job.id, outcome::unstarted(job.tally, None), Vec::new())
            }
            Phase::Running(mut attempt) => {
                if let Some(patience) = abandoned(attempt.limits().duration(Key::SessionGoneTimeout)) {
                    attempt.condemn(supervisor_lost(patience));
                }
                attempt.advance();
                if attempt.is_over() {
                    let id = attempt.id();
                    let (ending, relays) = attempt.finish();
                    drop(attempt);
                    let ended = self.end(id, ending, relays);
                    return self.advance(ended);
                }
                if self.can_report() && attempt.report_due().is_some_and(|due| due <= Instant::now()) {
                    self.link.send(&Notice::Report(attempt.report().into()));
                }
                Phase::Running(attempt)
            }
            // Where the end file cannot be written, this process is the ending's only copy, so it stays.
            // It stays in touch for a slow caller too: alive and silent, it would be taken for frozen.
            Phase::Ended(id, ending, relays)
                if self.dismissed
                    || !self.link.is_up()
                        && relays.is_empty()
                        && remains::leave(self.home, self.id, id, &ending) =>
            {
                Phase::Leaving(relays)
            }
            phase => phase,
        }
    }

    fn end(&mut self, id: AttemptId, ending: Ending, relays: Vec<Relay>) -> Phase {
        crash_point!("worker-before-ending");
        let mut ending = Box::new(ending);
        ending.report.of = Some(id);
        self.link.send(&Notice::Ended(ending.clone()));
        crash_point!("worker-after-ending");
        Phase::Ended(id, ending, relays)
    }

    fn rejoin(&mut self, phase: &mut Phase) {
        let (id, state) = match phase {
            Phase::Holding(job, _) => (job.id, None),
            Phase::Running(attempt) => (attempt.id(), Some(Notice::Report(attempt.whole_report().into()))),
            Phase::Ended(id, ending, _) => (*id, Some(Notice::Ended(ending.clone()))),
            Phase::Idle | Phase::Leaving(_) => return,
        };
        for notice in [Notice::Hello(self.id, Some(id))].iter().chain(&state) {
            self.link.send(notice);
        }
    }
}

fn supervisor_lost(patience: Duration) -> Verdict {
    Reason::SupervisorLost.because(format!(
        "The supervisor died and none came back; {} is {}.",
        Key::SessionGoneTimeout,
        show_duration(patience)
    ))
}
