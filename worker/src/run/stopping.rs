//! Stopping a run: an agent is asked first, and then the ladder is climbed.

use std::time::Duration;

use subvisor_protocol::job::Verdict;
use subvisor_protocol::limits::Key;
use subvisor_protocol::units::show_size;
use subvisor_protocol::{EventKind, Reason, Step};

use super::{AGENT_TERM, Halt, Run};
use crate::attempt::Attempt;
use crate::runner::Cancel;

impl Run {
    pub(super) fn stop(&mut self, verdict: Verdict, grace: Option<Duration>) {
        self.around.reporter.state.verdict.get_or_insert(verdict);
        match grace {
            Some(grace) => self.climb(grace),
            None => self.kill(),
        }
    }

    pub(super) fn climb(&mut self, grace: Duration) {
        if self.halt.is_none() {
            self.halt = Some(self.ask_agent(grace));
        }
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

    pub(crate) fn kill(&mut self) {
        self.halt.get_or_insert(Halt::Signalled);
        let before = self.ladder.signalled();
        self.ladder.kill();
        self.note_step(before);
    }

    pub(super) fn guard_memory(&mut self) {
        let Some(excess) = self.memory.as_mut().and_then(|guard| guard.check(self.worker)) else { return };
        let (used, limit) = (show_size(excess.bytes), self.limits.cite(Key::MaxMemoryBytes));
        self.condemn(Reason::Memory.because(format!("Its processes used {used}; {limit}.")));
        self.around.reporter.state.tally.memory_bytes.get_or_insert(excess.bytes);
        if excess.is_dire {
            self.kill();
        }
    }

    pub(super) fn note_step(&mut self, before: Option<Step>) {
        if let Some(step) = self.ladder.signalled().filter(|&step| Some(step) != before) {
            self.around.reporter.note(EventKind::StopStep { step });
        }
    }
}
