//! What comes over the link: the far side's greeting, and then its logs and reports.

use std::time::Instant;

use subvisor_protocol::greeting::PROTOCOL_VERSION;
use subvisor_protocol::job::{Notice, Report, Verdict};
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{EventKind, Reason, Step};

use super::{Bridge, Parting, Stage};
use crate::ladder::KILL_PATIENCE;
use crate::remote::channel::read_some;
use crate::remote::{Inbound, Outbound};
use crate::reporter::Urgency;

/// Reads of an empty tree's pipes. A writer outside the tree must not keep them going.
const LAST_READS: usize = 64;

impl Bridge {
    /// Reads once, and says whether there was anything.
    pub(super) fn listen(&mut self) -> bool {
        let bytes = read_some(&mut self.link.input);
        match &mut self.stage {
            Stage::Queued(orders) => match self.launcher.skip_banner(&bytes) {
                Some((PROTOCOL_VERSION, rest)) => {
                    for order in orders.drain(..) {
                        self.link.send(Outbound::Order(order));
                    }
                    self.stage = Stage::Linked;
                    self.link.heard_at = Instant::now();
                    self.link.feed(&rest);
                }
                Some((version, _)) => self.part(Parting::Failed(other_version(&self.launcher.name, version))),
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
                Err(_) => self.part(Parting::Failed(garbled(&self.launcher.name))),
            }
        }
        !bytes.is_empty()
    }

    /// Reads all that a launcher which has exited has left.
    pub(super) fn drain(&mut self) {
        for _ in 0..LAST_READS {
            let heard = self.listen();
            let copied = self.launcher.copy_stderr(&mut self.output.err);
            if !heard && !copied {
                break;
            }
        }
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
}

fn other_version(launcher: &str, version: u32) -> Verdict {
    Reason::SpawnFailed.because(format!(
        "The subvisor on the far side of {launcher} speaks protocol version {version}, and this one version \
         {PROTOCOL_VERSION}; install the same on both."
    ))
}

fn garbled(launcher: &str) -> Verdict {
    Reason::SessionGone.because(format!(
        "The link through {launcher} was garbled; a launcher must pass bytes unchanged, with no terminal \
         and no labels."
    ))
}
