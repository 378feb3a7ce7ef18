//! The near side: an attempt whose tree is a launcher, and whose news comes over that one's stdio.

use std::fs::File;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use subvisor_protocol::greeting::PROTOCOL_VERSION;
use subvisor_protocol::job::{AttemptId, Ending, Job, Launch, Notice, Order, Report, Source, Verdict};
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::units::{Timestamp, show_duration};
use subvisor_protocol::{EventKind, Home, Reason, Step, World};

use super::channel::{Channel, read_some};
use super::launcher::Launcher;
use super::{Inbound, Outbound, Patience};
use crate::ladder::KILL_PATIENCE;
use crate::os::{Change, Children, Interests, tree};
use crate::outcome::Refusal;
use crate::output::{Output, Relay, Secrets};
use crate::reporter::{Reporter, Urgency};
use crate::run::{AGENT_TERM, Pipe, STDOUT};
use crate::worker::Ready;

/// For a stop to get there and its first effect back. It must stay within what the supervisor allows.
const ROUND_TRIP: Duration = Duration::from_millis(500);
/// For the launcher to exit by itself, and again after SIGTERM, on which `srun` withdraws its job.
const LEAVE: Duration = Duration::from_secs(1);
/// The same where nobody is in a hurry. A busy engine is slow to take its job back.
const ORDERLY_LEAVE: Duration = Duration::from_secs(10);
/// Reads of an empty tree's pipes. A writer outside the tree must not keep them going.
const LAST_READS: usize = 64;

enum Stage {
    /// In the engine's queue, or logging in. Nothing is sent before subvisor has answered.
    Queued(Vec<Order>),
    Linked,
    /// The link is given up, and the launcher is being seen off.
    Parted(Parting),
}

enum Parting {
    Ended(Box<Ending>),
    /// It was stopped in the queue.
    Withdrawn,
    /// It was stopped, and the far side has not said that its tree is empty.
    Unconfirmed,
    NeverAnswered,
    Closed,
    Failed(Verdict),
}

pub struct Bridge {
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
    pub fn start(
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

    pub fn id(&self) -> AttemptId {
        self.id
    }

    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn interests<'a>(&'a self, interests: &mut Interests<'a, Ready>) {
        interests.write(Ready::Pipe(Pipe::Stdin), self.link.output.blocked());
        interests.read(Ready::Pipe(Pipe::Output(STDOUT)), self.link.readable());
        interests.read(Ready::Pipe(Pipe::Output(STDOUT + 1)), self.launcher.stderr.as_ref().map(File::as_fd));
    }

    pub fn deadline(&self) -> Option<Instant> {
        let obey_by = self.obey_by.filter(|_| matches!(self.stage, Stage::Linked));
        [self.launcher.ladder.deadline(), self.gives_up_at(), obey_by].into_iter().flatten().min()
    }

    fn gives_up_at(&self) -> Option<Instant> {
        let patience = Patience::Bridge.under(&self.limits).filter(|_| matches!(self.stage, Stage::Linked));
        patience.map(|patience| self.link.heard_at + patience)
    }

    pub fn transfer(&mut self, pipe: Pipe) {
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

    /// Reads all that a launcher which has exited has left.
    fn drain(&mut self) {
        for _ in 0..LAST_READS {
            let heard = self.listen();
            let copied = self.launcher.copy_stderr(&mut self.output.err);
            if !heard && !copied {
                break;
            }
        }
    }

    /// Reads once, and says whether there was anything.
    fn listen(&mut self) -> bool {
        let bytes = read_some(&mut self.link.input);
        match &mut self.stage {
            Stage::Queued(orders) => match self.launcher.skip_banner(&bytes) {
                Some((PROTOCOL_VERSION, rest)) => {
                    for order in orders.drain(..) { self.link.send(Outbound::Order(order)); }
                    self.stage = Stage::Linked;
self.link.heard_at = Instant::now();
                    self.link.feed(&rest);
                }
                Some((version, _)) => self.part(Parting::Failed(Reason::SpawnFailed.because(format!(
                    "The subvisor on the far side of {} speaks protocol version {version}, and this one version \
                     {PROTOCOL_VERSION}; install the same on both.",
                    self.launcher.name
                )))),
                None => {}
            },
            Stage::Linked => self.link.feed(&bytes),
            Stage::Parted(_) => {}
        }
        while matches!(self.stage, Stage::Linked)
            && let Some(message) = self.link.message().transpose()
        {
            match message {
                Ok(message) => self.take(message),
                Err(_) => self.part(Parting::Failed(Reason::SessionGone.because(format!(
                    "The link through {} was garbled; a launcher must pass bytes unchanged, with no terminal and no labels.",
                    self.launcher.name
                )))),
            }
        }
        !bytes.is_empty()
    }

    fn take(&mut self, message: Inbound) {
        match message {
            Inbound::Log(stream, bytes) => {
                if let Some(log) = self.output.captures().get_mut(stream) {
                    log.write(&bytes.0);
                }
                self.reporter.mark(Urgency::Routine);
            }
            Inbound::Notice(Notice::Report(report)) => self.absorb(*report),
            Inbound::Notice(Notice::Ended(mut ending)) => {
                self.absorb(std::mem::take(&mut ending.report));
                self.part(Parting::Ended(ending));
            }
            Inbound::Notice(Notice::Hello(..)) | Inbound::Beat => {}
        }
    }

    /// Makes a far report this worker's own. Far pids and times mean nothing here, so the launcher
    /// stands for the program.
    fn absorb(&mut self, mut far: Report) {
        let mut own = std::mem::take(&mut self.reporter.state);
        if let Some(far_start) = far.started_at {
            self.far_start = Some(far_start);
            own.program = self.launcher.process;
            own.started_at.get_or_insert_with(Timestamp::now);
            // With its logs diverted, the far side counts only the lines that it has skipped.
            self.output.skipped_bytes = far.tally.dropped_bytes;
        }
        let (far_start, start) = self.far_start.zip(own.started_at).unwrap_or_default();
        for (at, note) in far.notes.drain(..).skip(self.far_notes.saturating_sub(far.first_note)) {
            if note == (EventKind::StopStep { step: Step::Kill }) {
                self.obey_by = self.obey_by.map(|by| by + KILL_PATIENCE);
            }
            own.notes.push((start + at.since(far_start), note));
            self.far_notes += 1;
        }
        let has_progressed = far.progress > own.progress;
        self.far_is_frozen = far.frozen;
        let Report { of, program, started_at, notes, verdict, .. } = own;
        let verdict = verdict.or(far.verdict.take());
        self.reporter.state = Report { of, program, started_at, notes, verdict, ..far };
        if has_progressed {
            self.reporter.date_progress(far.progress_age);
        }
        self.reporter.mark(Urgency::Immediate);
    }

    pub fn reap(&mut self, children: &Children) {
        self.launcher.reap(children);
        self.reporter.mark(Urgency::Immediate);
    }

    pub fn obey(&mut self, order: Order) {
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

    fn expect_end(&mut self, grace: Option<Duration>) {
        if let Stage::Queued(_) = self.stage {
            return self.part(Parting::Withdrawn);
        }
        let wait = match grace {
            // No order gets through it.
            None if self.launcher.is_frozen => Duration::ZERO,
            _ => grace.unwrap_or_default() + AGENT_TERM + ROUND_TRIP,
        };
        let by = Instant::now() + wait;
        self.obey_by = Some(self.obey_by.map_or(by, |earlier| earlier.min(by)));
    }

    /// Stops the run for a reason of the worker's own, unless it is ending already.
    pub fn condemn(&mut self, verdict: Verdict) {
        if self.reporter.state.verdict.is_none() && !self.reporter.state.concluded {
            self.obey(Order::Stop { verdict, grace: Some(self.limits.grace()) });
        }
    }

    /// Closes the link, which has the far side kill its tree, and ends the launcher.
    fn part(&mut self, parting: Parting) {
        let brief = Patience::Beat.under(&self.limits).map_or(LEAVE, |beat| beat.min(LEAVE));
        let (wait, term_for) = match parting {
            Parting::Ended(_) => (ORDERLY_LEAVE, ORDERLY_LEAVE),
            Parting::NeverAnswered => (LEAVE, LEAVE),
            Parting::Closed => (brief, brief),
            Parting::Withdrawn => (Duration::ZERO, 2 * LEAVE),
            Parting::Unconfirmed | Parting::Failed(_) => (Duration::ZERO, brief),
        };
        self.launcher.ladder.climb(wait, term_for);
        self.link.output = Default::default();
        self.reporter.state.concluded = true;
        self.reporter.mark(Urgency::Immediate);
        self.stage = Stage::Parted(parting);
    }

    /// Does what is due.
    pub fn advance(&mut self) {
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

    pub fn is_over(&self) -> bool {
        !self.launcher.has_children || self.launcher.ladder.has_given_up()
    }

    pub fn report_due(&self) -> Option<Instant> {
        self.reporter.due()
    }

    pub fn report(&mut self) -> Report {
        self.output.account(&mut self.reporter);
        self.reporter.state.frozen = self.far_is_frozen || self.launcher.is_frozen;
        self.reporter.take()
    }

    pub fn whole_report(&mut self) -> Report {
        self.reporter.rewind();
        self.report()
    }

    pub fn finish(&mut self) -> (Ending, Vec<Relay>) {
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

    fn adopt(&mut self, mut ending: Ending) -> Ending {
        // The far side knows only the secrets that it was sent.
        ending.result.text = self.output.secrets.mask(&ending.result.text);
        if let Some(failure) = ending.failure.as_mut().filter(|failure| failure.reason == Reason::SpawnFailed)
        {
            failure.message = format!("On the far side of {}: {}", self.launcher.name, failure.message);
        }
        if !ending.survivors.is_empty() {
            self.reporter.warn(format!("The survivors {:?} are pids of the far machine.", ending.survivors));
        }
        ending
    }

    /// The ending of an attempt whose far side gave none.
    fn salvage(&mut self, parting: Parting) -> Ending {
        let (fate, words) = (self.launcher.fate(), self.launcher.last_words());
        let failure = match parting {
            Parting::Withdrawn | Parting::Ended(_) => return Ending::default(),
            Parting::NeverAnswered => Reason::SpawnFailed.because(format!(
                "{fate} before subvisor had answered on the far side; check that it works, and that this \
                 version of subvisor is on the PATH there."
            )),
            Parting::Closed => {
                Reason::SessionGone.because(format!("{fate}, and the far side had not finished."))
            }
            Parting::Unconfirmed => Reason::SessionGone.because("The far side did not answer a stop."),
            Parting::Failed(verdict) => verdict,
        };
        let never_began = failure.reason == Reason::SpawnFailed;
        if !never_began {
            let within = Patience::Warden.under(&self.limits).map(show_duration);
            let when = within.map_or("once it sees the link close".into(), |time| format!("within {time}"));
            self.reporter.warn(format!("The far side has not confirmed its end. It kills its tree {when}."));
        }
        let Output { out, err, answer, .. } = &self.output;
        let text = if answer.excerpt.is_empty() { &out.excerpt } else { &answer.excerpt };
        let is_missing = self.launcher.end == Some(Change::Exited(127));
        Ending {
            exit_code: never_began.then_some(if is_missing { 127 } else { 126 }),
            stopped_by: (!never_began).then_some(Step::Kill),
            result: text.result(Some(&err.excerpt)),
            failure: Some(failure.reason.because(failure.message + &words)),
            ..Ending::default()
        }
    }
}
