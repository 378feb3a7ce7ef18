//! From the program's exit to the run's [`Ending`].

use std::time::Duration;

use subvisor_protocol::job::Ending;
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{Status, Step};

use super::pipes::BUSY_READ_BYTES;
use super::{Halt, LEFTOVER_TERM, Run};
use crate::agent::Agent;
use crate::attempt::Attempt;
use crate::ladder::Ladder;
use crate::os::{Change, Children, tree};
use crate::outcome;
use crate::reporter::Urgency;

const VERSION_PATIENCE: Duration = Duration::from_secs(10);
const MANY_NOTES: usize = 100;

impl Run {
    /// The program is reaped. What it has left behind is cleared up.
    pub(super) fn program_ended(&mut self, end: Change, leftovers: usize) {
        self.end = Some((end, leftovers as u32));
        if !self.has_children {
            return;
        }
        // After SIGTERM to all, the rest keep the grace that they were given.
        if self.ladder.signalled().is_none() {
            self.ladder.climb(Duration::ZERO, self.limits.grace().min(LEFTOVER_TERM));
        }
        // What outlives a crashed agent, such as the CLI under its launcher, must not answer for it.
        if self.halt.is_none() && end != Change::Exited(0) && self.agent.is_some() {
            self.drain();
            if let Some(agent) = &mut self.agent {
                agent.cut_off(end);
            }
        }
    }

    /// Adds what has been reaped, which no look at the tree would find.
    pub(super) fn count_cpu(&mut self) {
        let millis = Children::cpu_time().saturating_sub(self.cpu_counted).as_millis() as u64;
        self.cpu_counted += Duration::from_millis(millis);
        *self.around.reporter.state.tally.cpu_ms.get_or_insert(0) += millis;
        self.around.reporter.mark(Urgency::Routine);
    }

    /// Reads all that the empty tree has left. An agent's stream that made no sense is followed by
    /// one more process, which gives the program's version.
    pub(super) fn wind_up(&mut self) {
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

    fn exit_code(&self) -> Option<i32> {
        if let Some((Change::Exited(code), _)) = self.end { Some(code) } else { None }
    }

    /// `version` is the program's, if it was asked.
    pub(super) fn ending(&mut self, version: Option<String>) -> Ending {
        let report = self.whole_report();
        let (end, output) = (self.end.map(|(end, _)| end), &self.around.output);
        let failure = match &self.agent {
            Some(agent) => agent.failure(end, version, &self.around),
            None => outcome::of_command(end),
        };
        let verdict = report.verdict.as_ref().or(failure.as_ref());
        let failed = verdict.is_some_and(|verdict| verdict.reason.status() == Status::Failed);
        let answered = self.agent.as_ref().is_some_and(Agent::has_answered);
        let text = if answered { &output.answer.excerpt } else { &output.out.excerpt };
        let stopped_by = match self.halt {
            Some(Halt::Asked) => self.ladder.signalled().or(Some(Step::Request)),
            Some(Halt::Signalled) => self.ladder.signalled(),
            None => None,
        };
        let survivors = if self.has_children { tree::descendants(self.worker) } else { Vec::new() };
        let owes_output = self.relays.iter().any(|relay| relay.blocked().is_some());
        // A heap that has grown is given back by leaving.
        let has_grown = self.buffer.len() >= BUSY_READ_BYTES || report.notes.len() >= MANY_NOTES;
        Ending {
            exit_code: self.exit_code(),
            signal: if let Some(Change::Killed(signal)) = end { Some(signal) } else { None },
            stopped_by,
            leftovers: self.end.map(|(_, leftovers)| leftovers),
            survivors: survivors.iter().map(|member| member.stat.id.pid).collect(),
            result: text.result(failed.then_some(&output.err.excerpt)),
            log_bytes: output.stored_bytes(),
            ended_at: Some(Timestamp::now()),
            untouched: false,
            reusable: !self.has_children && !owes_output && !has_grown,
            report,
            failure,
        }
    }
}
