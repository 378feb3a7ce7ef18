//! Giving the link up, seeing the launcher off, and the ending that follows from how that came about.

use std::time::{Duration, Instant};

use subvisor_protocol::job::{Ending, Verdict};
use subvisor_protocol::units::show_duration;
use subvisor_protocol::{Reason, Step};

use super::{Bridge, Stage};
use crate::os::Change;
use crate::output::Output;
use crate::remote::Patience;
use crate::reporter::Urgency;
use crate::run::AGENT_TERM;

/// For a stop to get there and its first effect back. It must stay within what the supervisor allows.
const ROUND_TRIP: Duration = Duration::from_millis(500);
/// For the launcher to exit by itself, and again after SIGTERM, on which `srun` withdraws its job.
pub(super) const LEAVE: Duration = Duration::from_secs(1);
/// The same where nobody is in a hurry. A busy engine is slow to take its job back.
const ORDERLY_LEAVE: Duration = Duration::from_secs(10);

pub(super) enum Parting {
    Ended(Box<Ending>),
    /// It was stopped in the queue.
    Withdrawn,
    /// It was stopped, and the far side has not said that its tree is empty.
    Unconfirmed,
    NeverAnswered,
    Closed,
    Failed(Verdict),
}

impl Bridge {
    pub(super) fn expect_end(&mut self, grace: Option<Duration>) {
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

    /// Closes the link, which has the far side kill its tree, and ends the launcher.
    pub(super) fn part(&mut self, parting: Parting) {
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

    pub(super) fn adopt(&mut self, mut ending: Ending) -> Ending {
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
    pub(super) fn salvage(&mut self, parting: Parting) -> Ending {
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
