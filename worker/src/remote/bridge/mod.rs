//! The near side: an attempt whose tree is a launcher, and whose news comes over that one's stdio.

mod listening;
mod parting;

use std::fs::File;
use std::os::fd::AsFd;
use std::time::Instant;

use subvisor_protocol::job::{AttemptId, Ending, Job, Launch, Order, Report, Source, Verdict};
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::units::{Timestamp, show_duration};
use subvisor_protocol::{EventKind, Home, Reason, Step, World};

use super::channel::Channel;
use super::launcher::Launcher;
use super::{Outbound, Patience};
use crate::attempt::{Attempt, Pipe, STDOUT};
use crate::os::{Children, Interests, tree};
use crate::outcome::Refusal;
use crate::output::{Output, Relay, Secrets};
use crate::reporter::{Reporter, Urgency};
use crate::worker::Ready;
use parting::{LEAVE, Parting};

enum Stage {
    /// In the engine's queue, or logging in. Nothing is sent before subvisor has answered.
    Queued(Vec<Order>),
    Linked,
    /// The link is given up, and the launcher is being seen off.
    Parted(Parting),
}

pub(crate) struct Bridge {
    id: AttemptId,
    limits: Limits,
    worker: ProcessId,
    launcher: Launcher,
    link: Channel,
    stage: Stage,
    output: Output,
    reporter: Reporter,
    /// How many of the link's bytes the far side has a receipt for.
    confirmed: u64,
    /// When the program started, by the far clock.
    far_start: Option<Timestamp>,
    far_notes: usize,
    far_is_frozen: bool,
    /// By when the far side has to have obeyed a stop.
    obey_by: Option<Instant>,
}

impl Bridge {
    /// `job` is that of a program with a launcher.
    pub(crate) fn start(
        home: &Home,
        worker: ProcessId,
        job: Job,
        (world, mut launch): (World, Launch),
    ) -> Result<Self, Refusal> {
        // Its fallbacks' variables stay here, as does the caller's world.
        let mut program = launch.programs.swap_remove(job.program);
        let secrets = Secrets::among(launch.variables(&world, &program));
        let (launcher, link) =
            Launcher::start(&std::mem::take(&mut program.launcher), &world, worker, &secrets)?;
        let (id, limits) = (job.id, job.limits.clone());
        let state = Report { of: Some(id), tally: job.tally.clone(), ..Report::default() };
        let source = Source::Inline((World::default(), Launch { programs: vec![program], ..launch }).into());
        let far_job = Job { source, program: 0, ..job };
        Ok(Self {
            id,
            worker,
            launcher,
            link,
            // The limits go first, so that heartbeats keep their pace while a long prompt travels.
            stage: Stage::Queued(vec![Order::Limits(limits.clone()), Order::Prepare(far_job.into())]),
            output: Output::new(home, id.run, &limits, secrets, id.attempt > 1),
            reporter: Reporter::new(state, &limits),
            limits,
            confirmed: 0,
            far_start: None,
            far_notes: 0,
            far_is_frozen: false,
            obey_by: None,
        })
    }

    fn gives_up_at(&self) -> Option<Instant> {
        let patience = Patience::Bridge.under(&self.limits).filter(|_| matches!(self.stage, Stage::Linked));
        patience.map(|patience| self.link.heard_at + patience)
    }
}

impl Attempt for Bridge {
    fn id(&self) -> AttemptId {
        self.id
    }

    fn limits(&self) -> &Limits {
        &self.limits
    }

    fn interests<'a>(&'a self, interests: &mut Interests<'a, Ready>) {
        interests.write(Ready::Pipe(Pipe::Stdin), self.link.output.blocked());
        interests.read(Ready::Pipe(Pipe::Output(STDOUT)), self.link.readable());
        interests.read(Ready::Pipe(Pipe::Output(STDOUT + 1)), self.launcher.stderr.as_ref().map(File::as_fd));
    }

    fn deadline(&self) -> Option<Instant> {
        let obey_by = self.obey_by.filter(|_| matches!(self.stage, Stage::Linked));
        [self.launcher.ladder.deadline(), self.gives_up_at(), obey_by].into_iter().flatten().min()
    }

    fn transfer(&mut self, pipe: Pipe) {
        match pipe {
            Pipe::Stdin => self.link.output.flush(),
            Pipe::Output(STDOUT) => {
                self.listen();
            }
            Pipe::Output(_) | Pipe::Relay(_) => {
                self.launcher.copy_stderr(&mut self.output.err);
                self.reporter.mark(Urgency::Routine);
            }
        }
    }

    fn reap(&mut self, children: &Children) {
        self.launcher.reap(children);
        self.reporter.mark(Urgency::Immediate);
    }

    fn obey(&mut self, order: Order) {
        match &order {
            Order::Stop { verdict, grace } => {
                self.reporter.state.verdict.get_or_insert_with(|| verdict.clone());
                self.expect_end(*grace);
            }
            Order::Dismiss => self.expect_end(None),
            Order::Limits(limits) => {
                self.reporter.set_limits(limits);
                // The silence so far was measured by the old heartbeat.
                if Patience::Beat.under(limits) != Patience::Beat.under(&self.limits) {
                    self.link.heard_at = Instant::now();
                }
                self.limits = limits.clone();
            }
            Order::Message(..) => {}
            Order::Prepare(_) | Order::Go | Order::Release => return,
        }
        match &mut self.stage {
            Stage::Queued(orders) => orders.push(order),
            Stage::Linked => self.link.send(Outbound::Order(order)),
            Stage::Parted(_) => {}
        }
    }

    fn condemn(&mut self, verdict: Verdict) {
        if self.reporter.state.verdict.is_none() && !self.reporter.state.concluded {
            self.obey(Order::Stop { verdict, grace: Some(self.limits.grace()) });
        }
    }

    fn advance(&mut self) {
        let has_left = self.launcher.end.is_some() || !self.launcher.has_children;
        if has_left {
            self.drain();
        }
        let (now, is_closed) = (Instant::now(), has_left || self.link.input.is_none());
        match self.stage {
            Stage::Queued(_) if is_closed => self.part(Parting::NeverAnswered),
            Stage::Linked if is_closed => self.part(Parting::Closed),
            Stage::Linked if self.gives_up_at().is_some_and(|at| at <= now) => {
                let (silence, limit) =
                    (show_duration(now - self.link.heard_at), self.limits.cite(Key::SessionGoneTimeout));
                let message = format!("Nothing came through {} for {silence}; {limit}.", self.launcher.name);
                self.part(Parting::Failed(Reason::SessionGone.because(message)));
            }
            Stage::Linked if self.obey_by.is_some_and(|by| by <= now) => {
                self.reporter.note(EventKind::StopStep { step: Step::Kill });
                self.part(Parting::Unconfirmed);
            }
            Stage::Linked if self.confirmed < self.link.received && !self.link.is_backed_up() => {
                self.confirmed = self.link.received;
                self.link.send(Outbound::Receipt(self.confirmed));
            }
            Stage::Parted(_) if has_left || self.reporter.state.verdict.is_some() => {
                self.launcher.ladder.climb(LEAVE, 2 * LEAVE)
            }
            Stage::Queued(_) | Stage::Linked | Stage::Parted(_) => {}
        }
        self.launcher.ladder.advance();
    }

    fn report_due(&self) -> Option<Instant> {
        self.reporter.due()
    }

    fn report(&mut self) -> Report {
        self.output.account(&mut self.reporter);
        self.reporter.state.frozen = self.far_is_frozen || self.launcher.is_frozen;
        self.reporter.take()
    }

    fn whole_report(&mut self) -> Report {
        self.reporter.rewind();
        self.report()
    }

    fn is_over(&self) -> bool {
        !self.launcher.has_children || self.launcher.ladder.has_given_up()
    }

    fn finish(&mut self) -> (Ending, Vec<Relay>) {
        self.output.close();
        let mut ending = match std::mem::replace(&mut self.stage, Stage::Linked) {
            Stage::Parted(Parting::Ended(ending)) => self.adopt(*ending),
            Stage::Parted(parting) => self.salvage(parting),
            Stage::Queued(_) | Stage::Linked => self.salvage(Parting::Closed),
        };
        if self.launcher.has_children {
            ending.survivors.extend(tree::descendants(self.worker).iter().map(|member| member.stat.id.pid));
        }
        let (report, log_bytes) = (self.whole_report(), self.output.stored_bytes());
        // Not used again, as its heap has held the link's buffers.
        (
            Ending { report, log_bytes, ended_at: Some(Timestamp::now()), reusable: false, ..ending },
            Vec::new(),
        )
    }
}
