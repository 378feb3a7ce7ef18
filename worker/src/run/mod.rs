//! One attempt, from the start of its program until its tree is empty.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use subvisor_protocol::job::{AttemptId, Ending, Job, MAX_UNREAD_MESSAGES, Order, Report, Verdict};
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::units::{Timestamp, show_size};
use subvisor_protocol::{CallId, EventKind, Home, Reason, Status, Step};

use crate::agent::{Agent, Surroundings};
use crate::ladder::Ladder;
use crate::memory::MemoryGuard;
use crate::os::{self, Change, Children, Interests, tree};
use crate::outcome::{self, Refusal};
use crate::output::{Output, Relay};
use crate::reporter::{Reporter, Urgency};
use crate::runner::Cancel;
use crate::start::{Started, VersionCheck, start};
use crate::worker::Ready;

/// An agent has had its grace by the time it gets SIGTERM.
pub const AGENT_TERM: Duration = Duration::from_secs(2);
const LEFTOVER_TERM: Duration = Duration::from_secs(1);
const VERSION_PATIENCE: Duration = Duration::from_secs(10);
const FIRST_READ_BYTES: usize = 4 << 10;
const BUSY_READ_BYTES: usize = 256 << 10;
/// More than a pipe holds. A writer outside the tree must not keep the last reading going.
const LAST_READ_BYTES: usize = 4 << 20;
const MANY_NOTES: usize = 100;
pub const STDOUT: usize = 0;

pub enum Pipe {
    Stdin,
    /// stdout is 0, stderr is 1.
    Output(usize),
    Relay(usize),
}

/// How a stop began. Clearing up after a program that ended by itself is none.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Halt {
    Asked,
    Signalled,
}

pub struct Run {
    id: AttemptId,
    limits: Limits,
    worker: ProcessId,
    pid: i32,
    /// How the program ended, and how many processes outlived it.
    end: Option<(Change, u32)>,
    has_children: bool,
    /// Of this worker's children, when it last counted.
    cpu_counted: Duration,
    pipes: [Option<File>; 2],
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
    pub fn start(home: &Home, worker: ProcessId, job: Job, streams: Vec<OwnedFd>) -> Result<Self, Refusal> {
        let mut streams = streams.into_iter();
        let relays = [streams.next(), streams.next()].map(Relay::new);
        let cpu_counted = Children::cpu_time();
        let started_at = Some(Timestamp::now());
        let Started { pid, pipes, feed, secrets, agent, version_check } = start(home, &job, streams.next())?;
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
            pipes: pipes.map(Some),
            relays,
            buffer: Vec::new(),
            agent,
            version_check,
            around,
            ladder: Ladder::new(worker),
            halt: None,
        })
    }

    pub fn id(&self) -> AttemptId {
        self.id
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn output(&mut self) -> &mut Output {
        &mut self.around.output
    }

    pub fn obey(&mut self, order: Order) {
        match order {
            Order::Stop { verdict, grace } => self.stop(verdict, grace),
            Order::Dismiss => self.kill(),
            Order::Message(call, text) => self.tell(call, &text),
            Order::Limits(limits) => self.set_limits(limits),
            Order::Prepare(_) | Order::Go | Order::Release => {}
        }
    }

    fn set_limits(&mut self, limits: Limits) {
        self.around.reporter.set_limits(&limits);
        if let Some(agent) = &mut self.agent {
            agent.set_limits(&limits, &mut self.around);
        }
        self.memory = MemoryGuard::new(&limits);
        self.limits = limits;
    }

    pub fn interests<'a>(&'a self, interests: &mut Interests<'a, Ready>) {
        interests.write(Ready::Pipe(Pipe::Stdin), self.around.feed.blocked());
        for (index, (pipe, relay)) in self.pipes.iter().zip(&self.relays).enumerate() {
            match relay.blocked() {
                Some(fd) => interests.write(Ready::Pipe(Pipe::Relay(index)), Some(fd)),
                None => interests.read(Ready::Pipe(Pipe::Output(index)), pipe.as_ref().map(File::as_fd)),
            }
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        let agent = self.agent.as_ref().and_then(Agent::deadline);
        let memory = self.memory.as_ref().map(MemoryGuard::deadline);
        [self.ladder.deadline(), agent, memory].into_iter().flatten().min()
    }

    pub fn transfer(&mut self, pipe: Pipe) {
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

    /// Reads once, and gives how many bytes that was.
    fn read(&mut self, index: usize) -> usize {
        let Some(pipe) = &mut self.pipes[index] else { return 0 };
        self.buffer.resize(self.buffer.len().max(FIRST_READ_BYTES), 0);
        let length = match pipe.read(&mut self.buffer) {
            Ok(length @ 1..) => length,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return 0,
            Ok(0) | Err(_) => {
                self.pipes[index] = None;
                return 0;
            }
        };
        let bytes = &self.buffer[..length];
        self.relays[index].write(bytes);
        let Surroundings { output, reporter, .. } = &mut self.around;
        match self.agent.as_mut().filter(|agent| agent.speaks_in_lines()) {
            Some(agent) if index == STDOUT => agent.read(bytes, &mut self.around),
            // Chatter on stderr, such as notes of API retries, is no progress of an agent's.
            Some(_) => {
                output.err.write(bytes);
                reporter.mark(Urgency::Routine);
            }
            None => {
                [&mut output.out, &mut output.err][index].write(bytes);
                reporter.progress();
            }
        }
        if length == self.buffer.len() && length < BUSY_READ_BYTES {
            self.buffer.resize(4 * length, 0);
            if self.buffer.len() == BUSY_READ_BYTES {
                if let Some(pipe) = &self.pipes[index] {
                    os::enlarge_pipe(pipe, BUSY_READ_BYTES);
                }
                self.relays[index].enlarge(BUSY_READ_BYTES);
            }
        }
        length
    }

    pub fn reap(&mut self, children: &Children) {
        let (mut end, mut deaths) = (None, false);
        let reporter = &mut self.around.reporter;
        self.has_children = children.reap(|pid, change| {
            let is_death = !matches!(change, Change::Stopped | Change::Continued);
            deaths |= is_death;
            // Once the program is reaped, its pid may come back as another orphan's.
            if pid == self.pid && self.end.is_none() && end.is_none() {
                end = is_death.then_some(change);
                reporter.state.frozen = change == Change::Stopped;
                reporter.state.concluded |= is_death;
                reporter.mark(Urgency::Immediate);
            }
        });
        if let Some(end) = end {
            let leftovers = if self.has_children { tree::descendants(self.worker).len() } else { 0 };
            self.end = Some((end, leftovers as u32));
            // After SIGTERM to all, the rest keep the grace that they were given.
            if self.has_children && self.ladder.signalled().is_none() {
                self.ladder.climb(Duration::ZERO, self.limits.grace().min(LEFTOVER_TERM));
            }
            // What outlives a crashed agent, such as the CLI under its launcher, must not answer for it.
            if self.has_children && self.halt.is_none() && end != Change::Exited(0) && self.agent.is_some() {
                self.drain();
                if let Some(agent) = &mut self.agent {
                    agent.cut_off(end);
                }
            }
        }
        if deaths && self.has_children {
            self.count_cpu();
            self.ladder.after_death();
        }
    }

    /// Adds what has been reaped, which no look at the tree would find.
    fn count_cpu(&mut self) {
        let millis = Children::cpu_time().saturating_sub(self.cpu_counted).as_millis() as u64;
        self.cpu_counted += Duration::from_millis(millis);
        *self.around.reporter.state.tally.cpu_ms.get_or_insert(0) += millis;
        self.around.reporter.mark(Urgency::Routine);
    }

    /// Passes a message on, once however often it is sent.
    fn tell(&mut self, call: CallId, text: &str) {
        if let Some(agent) = &mut self.agent
            && !self.around.reporter.state.messages_received.contains(&call)
        {
            agent.tell(text, &mut self.around);
            let received = &mut self.around.reporter.state.messages_received;
            if self.around.feed.is_open() {
                received.insert(0, call);
            }
            received.truncate(2 * MAX_UNREAD_MESSAGES);
        }
        self.around.reporter.mark(Urgency::Immediate);
    }

    fn stop(&mut self, verdict: Verdict, grace: Option<Duration>) {
        self.around.reporter.state.verdict.get_or_insert(verdict);
        match grace {
            Some(grace) => self.climb(grace),
            None => self.kill(),
        }
    }

    fn climb(&mut self, grace: Duration) {
        self.halt = self.halt.or_else(|| Some(self.ask_agent(grace)));
        match self.halt {
            Some(Halt::Asked) => self.ladder.climb(grace, grace.min(AGENT_TERM)),
            _ => self.ladder.climb(Duration::ZERO, grace),
        }
    }

    /// The ladder's first step, for an agent that still listens.
    fn ask_agent(&mut self, grace: Duration) -> Halt {
        let around = &mut self.around;
        let Some(agent) = self.agent.as_mut().filter(|_| !around.reporter.state.concluded) else {
            return Halt::Signalled;
        };
        match agent.cancel(grace, around) {
            Cancel::Write(line) => around.feed.push(line),
            Cancel::Interrupt => around.interrupt(),
        }
        around.reporter.note(EventKind::StopStep { step: Step::Request });
        Halt::Asked
    }

    pub fn kill(&mut self) {
        self.halt.get_or_insert(Halt::Signalled);
        let before = self.ladder.signalled();
        self.ladder.kill();
        self.note_step(before);
    }

    /// Stops the run for a reason of the worker's own, unless it is ending already.
    pub fn condemn(&mut self, verdict: Verdict) {
        if self.halt.is_none() && !self.around.reporter.state.concluded {
            self.around.condemn(verdict);
        }
    }

    /// Does what is due.
    pub fn advance(&mut self) {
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

    fn guard_memory(&mut self) {
        let Some(excess) = self.memory.as_mut().and_then(|guard| guard.check(self.worker)) else { return };
        let (used, limit) = (show_size(excess.bytes), self.limits.cite(Key::MaxMemoryBytes));
        self.condemn(Reason::Memory.because(format!("Its processes used {used}; {limit}.")));
        self.around.reporter.state.tally.memory_bytes.get_or_insert(excess.bytes);
        if excess.is_dire {
            self.kill();
        }
    }

    /// Reads all that the empty tree has left. An agent's stream that made no sense is followed by
    /// one more process, which gives the program's version.
    fn wind_up(&mut self) {
        self.drain();
        let exit_code = self.exit_code();
        let Some(agent) = &mut self.agent else { return };
        agent.finish(exit_code, &mut self.around);
        let is_unreadable = exit_code.is_some() && self.halt.is_none() && !agent.was_understood();
        if self.version_check.as_mut().is_some_and(|check| is_unreadable && check.ask()) {
            self.has_children = true;
            self.ladder = Ladder::new(self.worker);
            self.ladder.climb(VERSION_PATIENCE, Duration::ZERO);
        }
    }

    fn drain(&mut self) {
        for index in 0..self.pipes.len() {
            let mut read = 0;
            while let length @ 1.. = self.read(index)
                && read < LAST_READ_BYTES
            {
                read += length;
            }
        }
    }

    fn exit_code(&self) -> Option<i32> {
        if let Some((Change::Exited(code), _)) = self.end { Some(code) } else { None }
    }

    fn note_step(&mut self, before: Option<Step>) {
        if let Some(step) = self.ladder.signalled().filter(|&step| Some(step) != before) {
            self.around.reporter.note(EventKind::StopStep { step });
        }
    }

    pub fn is_over(&self) -> bool {
        !self.has_children || self.ladder.has_given_up()
    }

    pub fn report_due(&self) -> Option<Instant> {
        self.around.reporter.due()
    }

    pub fn report(&mut self) -> Report {
        let Surroundings { output, reporter, feed } = &mut self.around;
        output.account(reporter);
        reporter.state.messages_waiting = feed.waiting();
        reporter.state.takes_no_messages = !feed.is_open();
        reporter.take()
    }

    pub fn whole_report(&mut self) -> Report {
        self.around.reporter.rewind();
        self.report()
    }

    pub fn finish(&mut self) -> (Ending, Vec<Relay>) {
        let stopped_in_time = self.halt.is_some();
        if self.ladder.has_given_up() {
            self.version_check = None;
            self.wind_up();
        }
        let exit_code = self.exit_code();
        let version = self.version_check.take().and_then(VersionCheck::answer);
        self.around.output.close();
        if let Some(agent) = &mut self.agent {
            agent.close_transcript(&mut self.around);
        }
        self.count_cpu();

        let report = self.whole_report();
        let (end, output) = (self.end.map(|(end, _)| end), &self.around.output);
        let failure = match &self.agent {
            Some(agent) => agent.failure(end, version, &self.around),
            None => outcome::of_command(end),
        };
        let failed = report
            .verdict
            .as_ref()
            .or(failure.as_ref())
            .is_some_and(|verdict| verdict.reason.status() == Status::Failed);
        let answered = self.agent.as_ref().is_some_and(Agent::has_answered);
        let text = if answered { &output.answer.excerpt } else { &output.out.excerpt };
        let asked = (self.halt == Some(Halt::Asked)).then_some(Step::Request);
        let survivors = if self.has_children { tree::descendants(self.worker) } else { Vec::new() };
        let relays: Vec<_> =
            std::mem::take(&mut self.relays).into_iter().filter(|relay| relay.blocked().is_some()).collect();
        let ending = Ending {
            exit_code,
            signal: if let Some(Change::Killed(signal)) = end { Some(signal) } else { None },
            stopped_by: self.ladder.signalled().or(asked).filter(|_| stopped_in_time),
            leftovers: self.end.map(|(_, leftovers)| leftovers),
            survivors: survivors.iter().map(|member| member.stat.id.pid).collect(),
            result: text.result(failed.then_some(&output.err.excerpt)),
            log_bytes: output.stored_bytes(),
            ended_at: Some(Timestamp::now()),
            untouched: false,
            // A heap that has grown is given back by leaving.
            reusable: !self.has_children
                && relays.is_empty()
                && self.buffer.len() < BUSY_READ_BYTES
                && report.notes.len() < MANY_NOTES,
            report,
            failure,
        };
        (ending, relays)
    }
}
