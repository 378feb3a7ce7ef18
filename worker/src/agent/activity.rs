//! Whether a silent tool call is at work, as a compiler is, or stuck.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::os::ProcessId;

use crate::os::tree::{self, TICKS_PER_SECOND};

const SLOWEST_SAMPLE: Duration = Duration::from_secs(5);
const FASTEST_SAMPLE: Duration = Duration::from_millis(20);
/// An idle runtime's timers use CPU too, so a process from before the call must use one part in this.
const BUSY_SHARE: u64 = 10;

/// CPU ticks and bytes of I/O.
type Counters = (u64, u64);

struct Sampling {
    /// Processes that started after this tick are the call's own.
    since: u64,
    at: Instant,
    last: Option<HashMap<ProcessId, Counters>>,
}

pub(super) struct Activity {
    /// `None` where no clock cares.
    interval: Option<Duration>,
    sampling: Option<Sampling>,
}

impl Activity {
    pub(super) fn new(limits: &Limits) -> Self {
        let shortest = Key::SILENCE_CLOCKS.into_iter().filter_map(|key| limits.duration(key)).min();
        Self {
            interval: shortest.map(|clock| (clock / 5).clamp(FASTEST_SAMPLE, SLOWEST_SAMPLE)),
            sampling: None,
        }
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        Some(self.sampling.as_ref()?.at + self.interval?)
    }

    /// Takes a sample if one is due, and says whether work was done since the last.
    pub(super) fn is_working(
        &mut self,
        call_is_open: bool,
        worker: ProcessId,
        program: Option<ProcessId>,
    ) -> bool {
        if !call_is_open {
            self.sampling = None;
            return false;
        }
        let is_due = self.deadline().is_some_and(|deadline| deadline <= Instant::now());
        let sampling = self.sampling.get_or_insert_with(|| Sampling {
            // An agent may start the tool before it reports the call.
            since: tree::ticks_now().saturating_sub(TICKS_PER_SECOND / 10),
            at: Instant::now(),
            last: None,
        });
        if !is_due {
            return false;
        }
        let elapsed_ticks = sampling.at.elapsed().as_millis() as u64 * TICKS_PER_SECOND / 1000;
        let busy_ticks = (elapsed_ticks / BUSY_SHARE).max(2);
        let members = tree::descendants(worker).into_iter().map(|member| member.stat);
        let now: HashMap<_, _> =
            members.map(|stat| (stat.id, (stat.cpu_ticks, tree::io_bytes(stat.id.pid)))).collect();
        let worked = |last: &HashMap<ProcessId, Counters>| {
            now.iter().any(|(id, counters)| {
                let before = last.get(id).copied().unwrap_or_default();
                let is_the_calls = id.started >= sampling.since && Some(*id) != program;
                counters.0.saturating_sub(before.0) >= busy_ticks || is_the_calls && *counters != before
            })
        };
        let is_working = sampling.last.as_ref().is_some_and(worked);
        sampling.at = Instant::now();
        sampling.last = Some(now);
        is_working
    }
}
