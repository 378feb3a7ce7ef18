//! One attempt, from the start of its program until its tree is empty.

mod ending;
mod pipes;
mod stopping;

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use subvisor_protocol::Home;
use subvisor_protocol::job::{AttemptId, Ending, Job, Order, Report, Verdict};
use subvisor_protocol::limits::Limits;
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::units::Timestamp;

use crate::agent::{Agent, Surroundings};
use crate::attempt::{Attempt, Pipe};
use crate::ladder::Ladder;
use crate::memory::MemoryGuard;
use crate::os::{Change, Children, Interests, tree};
use crate::outcome::Refusal;
use crate::output::{Output, Relay};
use crate::reporter::{Reporter, Urgency};
use crate::start::{Started, VersionCheck, start};
use crate::worker::Ready;

/// An agent has had its grace by the time it gets SIGTERM.
pub(crate) const AGENT_TERM: Duration = Duration::from_secs(2);
const LEFTOVER_TERM: Duration = Duration::from_secs(1);

/// How a stop began. Clearing up after a program that ended by itself is none.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Halt {
    Asked,
    Signalled,
}

pub(crate) struct Run {
    id: AttemptId,
    limits: Limits,
    worker: ProcessId,
    pid: i32,
    /// How the program ended, and how many processes outlived it.
    end: Option<(Change, u32)>,
    has_children: bool,
    /// Of this worker's children, when it last counted.
    cpu_counted: Duration,
    pipes: [File; 2],
    /// Kept open, or each pipe's end would wake the worker just before the program's exit does.
    _writers: [OwnedFd; 2],
    relays: [Relay; 2],
    buffer: Vec<u8>,
    agent: Option<Agent>,
    version_check: Option<VersionCheck>,
    around: Surroundings,
    memory: Option<MemoryGuard>,
    ladder: Ladder,
    halt: Option<Halt>,
}

impl Run {
    /// `streams` are a foreground caller's stdout, stderr and stdin, as far as it gave them.
    pub(crate) fn start(
        home: &Home,
        worker: ProcessId,
        job: Job,
        streams: Vec<OwnedFd>,
    ) -> Result<Self, Refusal> {
        let mut streams = streams.into_iter();
        let relays = [streams.next(), streams.next()].map(Relay::new);
        let cpu_counted = Children::cpu_time();
        let started_at = Some(Timestamp::now());
        let Started { pid, pipes, writers, feed, secrets, agent, version_check } =
            start(home, &job, streams.next())?;
        let state = Report {
            of: Some(job.id),
            program: ProcessId::of(pid),
            started_at,
            tally: job.tally,
            ..Report::default()
        };
        let mut around = Surroundings {
            output: Output::new(home, job.id.run, &job.limits, secrets, job.id.attempt > 1),
            reporter: Reporter::new(state, &job.limits),
            feed,
        };
        if job.is_attended {
            around.reporter.defer_start();
        }
        Ok(Self {
            id: job.id,
            memory: MemoryGuard::new(&job.limits),
            limits: job.limits,
            worker,
            pid,
            end: None,
            has_children: true,
            cpu_counted,
            pipes,
            _writers: writers,
            relays,
            buffer: Vec::new(),
            agent,
            version_check,
            around,
            ladder: Ladder::new(worker),
            halt: None,
        })
    }

    pub(crate) fn output(&mut self) -> &mut Output {
        &mut self.around.output
    }

    fn set_limits(&mut self, limits: Limits) {
        self.around.reporter.set_limits(&limits);
        if let Some(agent) = &mut self.agent {
            agent.set_limits(&limits, &mut self.around);
        }
        self.memory = MemoryGuard::new(&limits);
        self.limits = limits;
    }
}

impl Attempt for Run {
    fn id(&self) -> AttemptId {
        self.id
    }

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn interests<'a>(&'a self, interests: &mut Interests<'a, Ready>) {
        interests.write(Ready::Pipe(Pipe::Stdin), self.around.feed.blocked());
        for (index, (pipe, relay)) in self.pipes.iter().zip(&self.relays).enumerate() {
            match relay.blocked() {
                Some(fd) => interests.write(Ready::Pipe(Pipe::Relay(index)), Some(fd)),
                None => interests.read(Ready::Pipe(Pipe::Output(index)), Some(pipe.as_fd())),
            }
        }
    }

    fn deadline(&self) -> Option<Instant> {
        let agent = self.agent.as_ref().and_then(Agent::deadline);
        let memory = self.memory.as_ref().map(MemoryGuard::deadline);
        [self.ladder.deadline(), agent, memory].into_iter().flatten().min()
    }

    fn transfer(&mut self, pipe: Pipe) {
        match pipe {
            Pipe::Stdin => {
                self.around.feed.flush();
                self.around.reporter.mark(Urgency::Routine);
            }
            Pipe::Output(index) => {
                self.read(index);
            }
            Pipe::Relay(index) => self.relays[index].flush(),
        }
    }

    fn reap(&mut self, children: &Children) {
        let (mut end, mut deaths) = (None, false);
        let reporter = &mut self.around.reporter;
        self.has_children = children.reap(|pid, change| {
            let is_death = change.is_death();
            deaths |= is_death;
            // Once the program is reaped, its pid may come back as another orphan's.
            if pid == self.pid && self.end.is_none() && end.is_none() {
                end = is_death.then_some(change);
                reporter.state.frozen = change == Change::Stopped;
                reporter.state.concluded |= is_death;
                reporter.mark(Urgency::Immediate);
            }
        });
        let living = (end.is_some() && self.has_children).then(|| tree::descendants(self.worker));
        if let Some(end) = end {
            self.program_ended(end, living.as_ref().map_or(0, Vec::len));
        }
        if deaths && self.has_children {
            self.count_cpu();
            self.ladder.after_death(living);
        }
    }

    fn obey(&mut self, order: Order) {
        match order {
            Order::Stop { verdict, grace } => self.stop(verdict, grace),
            Order::Dismiss => self.kill(),
            Order::Message(call, text) => self.tell(call, &text),
            Order::Limits(limits) => self.set_limits(limits),
            Order::Prepare(_) | Order::Go | Order::Release => {}
        }
    }

    fn condemn(&mut self, verdict: Verdict) {
        if self.halt.is_none() && !self.around.reporter.state.concluded {
            self.around.condemn(verdict);
        }
    }

    fn advance(&mut self) {
        if !self.has_children {
            return self.wind_up();
        }
        if let Some(agent) = &mut self.agent {
            agent.advance(self.worker, &mut self.around);
            if agent.has_concluded() {
                self.ladder.climb(self.limits.grace(), self.limits.grace().min(LEFTOVER_TERM));
            }
        }
        self.guard_memory();
        if self.halt.is_none() && self.around.reporter.state.verdict.is_some() {
            self.climb(self.limits.grace());
        }
        let before = self.ladder.signalled();
        self.ladder.advance();
        self.note_step(before);
    }

    fn report_due(&self) -> Option<Instant> {
        self.around.reporter.due()
    }

    fn report(&mut self) -> Report {
        let Surroundings { output, reporter, feed } = &mut self.around;
        output.account(reporter);
        reporter.state.messages_waiting = feed.waiting();
        reporter.state.takes_no_messages = !feed.is_open();
        reporter.take()
    }

    fn whole_report(&mut self) -> Report {
        self.around.reporter.rewind();
        self.report()
    }

    fn is_over(&self) -> bool {
        !self.has_children || self.ladder.has_given_up()
    }

    fn finish(&mut self) -> (Ending, Vec<Relay>) {
        if self.ladder.has_given_up() {
            self.version_check = None;
            self.wind_up();
        }
        let version = self.version_check.take().and_then(VersionCheck::answer);
        self.around.output.close();
        if let Some(agent) = &mut self.agent {
            agent.close_transcript(&mut self.around);
        }
        self.count_cpu();
        let ending = self.ending(version);
        let relays = std::mem::take(&mut self.relays).into_iter();
        (ending, relays.filter(|relay| relay.blocked().is_some()).collect())
    }
}
