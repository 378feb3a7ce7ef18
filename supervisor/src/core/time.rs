//! The core's time, which does not pass while the supervisor or the machine stands still.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Add, Sub};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use subvisor_protocol::TaskId;
use subvisor_protocol::units::{MAX_DURATION, Timestamp};

use super::ConnId;

/// Microseconds on a clock that goes on from one supervisor to the next within a boot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Tick(u64);

impl Tick {
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0))
    }
}

impl Add<Duration> for Tick {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0 + duration.min(MAX_DURATION).as_micros() as u64)
    }
}

impl Sub<Duration> for Tick {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.min(MAX_DURATION).as_micros() as u64))
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub tick: Tick,
    pub wall: Timestamp,
}

/// Turns monotonic time into ticks. Waking much later than planned means that this process was
/// stopped or its machine paused, and then the whole gap is left out.
pub struct Clock {
    left_out: Duration,
    last: Duration,
    /// When the next reading is due at the latest.
    expected: Option<Duration>,
}

impl Clock {
    /// Later than this is a standstill, not a busy machine's usual delay.
    const TOLERANCE: Duration = Duration::from_millis(100);
    /// With tasks about, a standstill is measured to within this.
    const LONGEST_SLEEP: Duration = Duration::from_secs(1);

    pub fn new(monotonic: Duration, left_out: Duration) -> Self {
        Self { left_out, last: monotonic, expected: None }
    }

    pub fn left_out(&self) -> Duration {
        self.left_out
    }

    pub fn read(&mut self, monotonic: Duration) -> Tick {
        if self.expected.take().is_some_and(|expected| monotonic > expected + Self::TOLERANCE) {
            self.left_out += monotonic - self.last;
        }
        self.last = monotonic;
        self.tick()
    }

    /// How long to sleep for `deadline`.
    pub fn plan_sleep(&mut self, deadline: Option<Tick>, has_tasks: bool) -> Option<Duration> {
        let sleep = deadline.map(|deadline| deadline.since(self.tick()));
        let sleep =
            if has_tasks { Some(sleep.unwrap_or(Duration::MAX).min(Self::LONGEST_SLEEP)) } else { sleep };
        self.expected = sleep.filter(|_| has_tasks).map(|sleep| self.last + sleep);
        sleep
    }

    fn tick(&self) -> Tick {
        Tick::default() + self.last.saturating_sub(self.left_out)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timer {
    /// The nearest of a task's clocks.
    Task(TaskId),
    /// A wait gives up.
    Call(ConnId),
    /// A session has been without its MCP server for too long.
    Unserved,
    Unpause,
    Commit,
    Prune,
    Leave,
}

#[derive(Default)]
pub struct Timers {
    by_time: BTreeSet<(Tick, Timer)>,
    by_timer: BTreeMap<Timer, Tick>,
}

impl Timers {
    pub fn set(&mut self, timer: Timer, at: Option<Tick>) {
        if let Some(old) = self.by_timer.remove(&timer) {
            self.by_time.remove(&(old, timer));
        }
        if let Some(at) = at {
            self.by_timer.insert(timer, at);
            self.by_time.insert((at, timer));
        }
    }

    /// Sets it, unless it is already set to fire sooner.
    pub fn no_later_than(&mut self, timer: Timer, at: Tick) {
        if self.by_timer.get(&timer).is_none_or(|set| at < *set) {
            self.set(timer, Some(at));
        }
    }

    pub fn earliest(&self) -> Option<Tick> {
        self.by_time.first().map(|(at, _)| *at)
    }

    pub fn pop_due(&mut self, now: Tick) -> Option<Timer> {
        let (_, timer) = *self.by_time.first().filter(|(at, _)| *at <= now)?;
        self.set(timer, None);
        Some(timer)
    }
}
