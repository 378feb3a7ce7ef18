//! The far side: a worker for one job, whose link is its stdin and stdout.
//!
//! It keeps no log, and cannot be found again, so when the link fails it kills its tree.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::time::Instant;

use subvisor_protocol::greeting::Intent;
use subvisor_protocol::job::{Ending, Job, Notice, Order, Source, WorkerId};
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::os::random;
use subvisor_protocol::units::show_duration;
use subvisor_protocol::{Bytes, Home, Reason, World};

use super::channel::{Channel, LINE_END};
use super::{Inbound, Outbound, Patience, variables, warden};
use crate::attempt::Attempt;
use crate::os::{self, Children, Interests, Terminations};
use crate::outcome;
use crate::run::Run;
use crate::worker::{Ready, become_worker};

/// The most bytes of logs on their way. Engines buffer megabytes, which an ending would wait behind.
const WINDOW: u64 = 256 << 10;
const PIECE_BYTES: usize = 32 << 10;

enum Phase {
    Waiting,
    Running(Box<Run>),
    /// The ending follows the last of the logs.
    Ended(Box<Ending>),
    Told,
}

struct Outpost {
    id: WorkerId,
    home: Home,
    world: World,
    limits: Limits,
    link: Channel,
    warden: Channel,
    children: Children,
    terminations: Terminations,
    phase: Phase,
    logs: VecDeque<Inbound>,
    /// Of the bytes that were sent.
    confirmed: u64,
    beat_at: Instant,
    /// Nobody can be counted on to read any more.
    is_cut_off: bool,
}

pub fn serve() -> io::Result<()> {
    if io::stdin().is_terminal() {
        return Err(io::Error::other("this verb is for a launcher, which must not give it a terminal"));
    }
    os::tree::check_kernel().map_err(io::Error::other)?;
    // Where it starts does not matter, and that folder may be gone.
    std::env::set_current_dir("/")?;
    let mut world = World::current().map_err(io::Error::other)?;
    variables::drop_callers(&mut world.env);
    // It is made only if a runner needs a file.
    let scratch = std::env::temp_dir().join(format!("subvisor-{:016x}", random()));
    os::detach()?;
    os::set_name(c"subvisor-remote");
    let terminations = Terminations::catch()?;
    let warden = warden::post(&scratch)?;
    let (id, children) = become_worker()?;
    let mut link = Channel::new(Some(take(io::stdin())?), Some(take(io::stdout())?));
    link.output.push([&Intent::Worker.greeting()[..], &[LINE_END]].concat());
    let mut outpost = Outpost {
        id,
        home: Home::new(scratch.clone(), scratch.clone()),
        world,
        limits: Limits::default(),
        link,
        warden,
        children,
        terminations,
        phase: Phase::Waiting,
        logs: VecDeque::new(),
        confirmed: 0,
        beat_at: Instant::now(),
        is_cut_off: false,
    };
    while !outpost.is_done() {
        for ready in outpost.wait() {
            outpost.handle(ready);
        }
        outpost.advance();
    }
    let _ = crate::os::remove_tree(&scratch);
    // The warden kills this process when its pipe closes, so only the exit may close it.
    std::mem::forget(outpost);
    Ok(())
}

/// Moves a standard stream to where no program inherits it.
fn take(stream: impl AsFd) -> io::Result<File> {
    let own = stream.as_fd().try_clone_to_owned()?;
    os::set_nonblocking(&own, true)?;
    os::silence(stream.as_fd()).map(|()| own.into())
}

impl Outpost {
    fn is_done(&self) -> bool {
        match self.phase {
            Phase::Running(_) | Phase::Ended(_) => false,
            Phase::Waiting => self.is_cut_off,
            Phase::Told => self.is_cut_off || !self.link.is_backed_up(),
        }
    }

    fn in_flight(&self) -> u64 {
        self.link.sent.saturating_sub(self.confirmed)
    }

    /// Logs leave half of this room free.
    fn can_report(&self) -> bool {
        self.in_flight() < 2 * WINDOW
    }

    fn beat_due(&self) -> Option<Instant> {
        Patience::Beat.under(&self.limits).map(|interval| self.beat_at + interval)
    }

    fn gives_up_at(&self) -> Option<Instant> {
        let patience = Patience::Outpost.under(&self.limits).filter(|_| !self.is_cut_off);
        patience.map(|patience| self.link.heard_at + patience)
    }

    fn wait(&self) -> Vec<Ready> {
        let mut interests = Interests::new();
        // First, as the same signal may have killed the program, which is then no crash of its own.
        interests.read(Ready::Termination, Some(self.terminations.as_fd()));
        interests.read(Ready::Orders, self.link.readable());
        interests.write(Ready::LinkWritable, self.link.output.blocked());
        let mut deadlines = vec![self.beat_due(), self.gives_up_at()];
        if let Phase::Running(run) = &self.phase {
            run.interests(&mut interests);
            // The program waits for the link, as it would for a slow reader.
            interests.retain(|ready| self.logs.is_empty() || !ready.is_output());
            interests.read(Ready::Child, Some(self.children.as_fd()));
            deadlines.extend([run.deadline(), run.report_due().filter(|_| self.can_report())]);
        }
        interests.wait(deadlines.into_iter().flatten().min())
    }

    fn handle(&mut self, ready: Ready) {
        match (ready, &mut self.phase) {
            (Ready::Termination, _) => {
                if let Some(signal) = self.terminations.take() {
                    self.cut_off(format!(
                        "Its worker on the far side got {signal}, as when the engine cancels a job or its time is up."
                    ));
                }
            }
            (Ready::Orders, _) => self.listen(),
            (Ready::LinkWritable, _) => self.link.output.flush(),
            (Ready::Child, Phase::Running(run)) => run.reap(&self.children),
            (Ready::Pipe(pipe), Phase::Running(run)) => run.transfer(pipe),
            (Ready::Child | Ready::Pipe(_) | Ready::Caller, _) => {}
        }
    }

    fn listen(&mut self) {
        self.link.fill();
        while let Some(message) = self.link.message().transpose() {
            match message {
                Ok(Outbound::Order(order)) => self.obey(order),
                Ok(Outbound::Receipt(bytes)) => self.confirmed = bytes,
                Err(_) => {
                    self.link.input = None;
                    break;
                }
            }
        }
        if self.link.input.is_none() {
            self.cut_off("The link to the far side broke.".into());
        }
    }

    fn obey(&mut self, order: Order) {
        if let Order::Limits(limits) = &order {
            self.limits = limits.clone();
            self.beat();
        }
        match (order, &mut self.phase) {
            (Order::Prepare(job), Phase::Waiting) if !self.is_cut_off => self.start(*job),
            (order, Phase::Running(run)) => run.obey(order),
            _ => {}
        }
    }

    fn start(&mut self, mut job: Job) {
        if let Source::Inline(parts) = &mut job.source {
            let (world, launch) = &mut **parts;
            *world = std::mem::take(&mut self.world);
            world.env.push(("PWD".into(), launch.cwd.clone()));
        }
        let tally = job.tally.clone();
        self.phase = match Run::start(&self.home, self.id.process, job, Vec::new()) {
            Ok(mut run) => {
                run.output().divert();
                Phase::Running(run.into())
            }
            Err(refusal) => Phase::Ended(outcome::unstarted(tally, Some(refusal)).into()),
        };
    }

    fn cut_off(&mut self, why: String) {
        self.is_cut_off = true;
        if let Phase::Running(run) = &mut self.phase {
            run.condemn(Reason::SessionGone.because(why));
            run.kill();
        }
    }

    fn beat(&mut self) {
        self.beat_at = Instant::now();
        if !self.link.is_backed_up() {
            self.link.send(Inbound::Beat);
        }
        self.warden.output.flush();
        if !self.warden.is_backed_up() {
            let pledge: warden::Pledge = (self.id, Patience::Warden.under(&self.limits));
            self.warden.send(pledge);
        }
    }

    fn advance(&mut self) {
        let now = Instant::now();
        if self.gives_up_at().is_some_and(|at| at <= now) {
            let (silence, limit) =
                (show_duration(now - self.link.heard_at), self.limits.cite(Key::SessionGoneTimeout));
            self.cut_off(format!("The far side heard nothing over the link for {silence}; {limit}."));
        }
        if self.beat_due().is_some_and(|due| due <= now) {
            self.beat();
        }
        let can_report = self.can_report();
        self.phase = match std::mem::replace(&mut self.phase, Phase::Told) {
            Phase::Running(mut run) => {
                run.advance();
                if run.is_over() {
                    let (ending, _) = run.finish();
                    self.gather_logs(&mut run);
                    Phase::Ended(ending.into())
                } else {
                    self.gather_logs(&mut run);
                    if can_report && run.report_due().is_some_and(|due| due <= Instant::now()) {
                        self.link.send(Inbound::Notice(Notice::Report(run.report().into())));
                    }
                    Phase::Running(run)
                }
            }
            phase => phase,
        };
        while (self.in_flight() < WINDOW || self.is_cut_off)
            && let Some(piece) = self.logs.pop_front()
        {
            self.link.send(piece);
        }
        self.phase = match std::mem::replace(&mut self.phase, Phase::Told) {
            Phase::Ended(ending) if self.logs.is_empty() => {
                self.link.send(Inbound::Notice(Notice::Ended(ending)));
                Phase::Told
            }
            phase => phase,
        };
    }

    fn gather_logs(&mut self, run: &mut Run) {
        for (stream, capture) in run.output().captures().into_iter().enumerate() {
            let bytes = capture.take_diverted();
            self.logs
                .extend(bytes.chunks(PIECE_BYTES).map(|piece| Inbound::Log(stream, Bytes(piece.into()))));
        }
    }
}
