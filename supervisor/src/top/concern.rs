//! Which running tasks an operator should look at, and why.

use std::time::Duration;

use subvisor_protocol::limits::Key;
use subvisor_protocol::units::{Timestamp, Usd};
use subvisor_protocol::{Kind, Status};

use super::board::{Board, Tracked};

/// Silence that is worth a look, and silence that is alarming, whatever the limits are.
const SILENCE: [Duration; 2] = [Duration::from_secs(120), Duration::from_secs(600)];
/// The same for the part of a limit that is used.
const NEARNESS: [f64; 2] = [0.75, 0.9];
/// And for spending, as a multiple of the usual rate.
const OUTSPENDING: [f64; 2] = [3.0, 6.0];
/// The usual cost in a minute is taken to be in this range, so that cents raise no alarm, and
/// dollars do even where all tasks spend them.
const USUAL_DOLLARS: [f64; 2] = [0.25, 0.5];
const USUAL_TOKENS: [f64; 2] = [250e3, 500e3];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Warning,
    Alarm,
}

fn level<T: PartialOrd>(figure: T, [warning, alarm]: [T; 2]) -> Option<Level> {
    (figure >= warning).then_some(if figure >= alarm { Level::Alarm } else { Level::Warning })
}

/// The last is the most pressing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Cause {
    #[strum(serialize = "near cap")]
    NearCap,
    Expiring,
    Silent,
    Spending,
}

pub type Concern = (Level, Cause);

/// What tasks are held against at one moment.
#[derive(Clone, Copy)]
pub struct Yardstick {
    now: Timestamp,
    usual_dollars: f64,
    usual_tokens: f64,
}

impl Yardstick {
    pub fn new(board: &Board, now: Timestamp) -> Self {
        let usual = |rate: &dyn Fn(&Tracked) -> f64, [least, most]: [f64; 2]| {
            let mut rates: Vec<_> = board.tasks.values().map(rate).filter(|&rate| rate > 0.0).collect();
            rates.sort_unstable_by(f64::total_cmp);
            // One that spends alone has nobody to be compared with.
            rates.len().checked_sub(2).map_or(most, |place| rates[place.div_ceil(2)].clamp(least, most))
        };
        Self {
            now,
            usual_dollars: usual(&|task| task.cost_a_minute(now).into(), USUAL_DOLLARS),
            usual_tokens: usual(&|task| task.tokens_a_minute(now) as f64, USUAL_TOKENS),
        }
    }

    pub fn concern(self, task: &Tracked) -> Option<Concern> {
        let causes = [
            (self.spending(task), Cause::Spending),
            (self.silence(task), Cause::Silent),
            (self.deadline(task), Cause::Expiring),
            (nearest_cap(task).and_then(|key| nearness(task, key)), Cause::NearCap),
        ];
        let concerns = causes.into_iter().filter_map(|(level, cause)| Some((level?, cause)));
        concerns.max().filter(|_| task.record().status == Status::Running)
    }

    /// By tokens where the cost is unknown.
    pub fn spending(self, task: &Tracked) -> Option<Level> {
        let multiple = match task.record().usage.cost_usd {
            Some(_) => f64::from(task.cost_a_minute(self.now)) / self.usual_dollars,
            None => task.tokens_a_minute(self.now) as f64 / self.usual_tokens,
        };
        level(multiple, OUTSPENDING)
    }

    pub fn silence(self, task: &Tracked) -> Option<Level> {
        let silence = unexpected_silence(task, self.now)?;
        let by_clock =
            task.vitals.deadline.is_some_and(|deadline| Key::SILENCE_CLOCKS.contains(&deadline.key));
        level(silence, SILENCE).max(self.deadline(task).filter(|_| by_clock))
    }

    pub fn deadline(self, task: &Tracked) -> Option<Level> {
        let limit = task.vitals.limits.duration(task.vitals.deadline?.key)?;
        level(1.0 - task.left(self.now)?.div_duration_f64(limit), NEARNESS)
    }
}

/// A quiet build is not stuck, unless it was given a clock that says so.
pub fn unexpected_silence(task: &Tracked, now: Timestamp) -> Option<Duration> {
    let reports = task.record().kind == Kind::Agent && task.record().tool_calls.is_some();
    let has_clock = Key::SILENCE_CLOCKS.iter().any(|&key| task.vitals.limits.get(key).is_some());
    task.idle(now).filter(|_| reports || has_clock)
}

/// What the task has used of a cap, and the cap. A budget covers its descendants too.
pub fn against_cap(task: &Tracked, key: Key) -> Option<(u64, u64)> {
    let spent = task.record().usage.plus(task.vitals.spent_below);
    let used = match key {
        Key::MaxToolCalls => task.record().tool_calls?,
        Key::MaxCostUsd => spent.cost_usd.unwrap_or(Usd(0)).0,
        Key::MaxTokens => spent.tokens(),
        Key::MaxMemoryBytes => task.load()?.memory_bytes,
        _ => return None,
    };
    Some((used, task.vitals.limits.get(key)?))
}

fn part_used(task: &Tracked, key: Key) -> Option<f64> {
    against_cap(task, key).filter(|_| task.is_live()).map(|(used, cap)| used as f64 / cap as f64)
}

pub fn nearness(task: &Tracked, key: Key) -> Option<Level> {
    level(part_used(task, key)?, NEARNESS)
}

pub fn nearest_cap(task: &Tracked) -> Option<Key> {
    let caps = [Key::MaxToolCalls, Key::MaxCostUsd, Key::MaxTokens, Key::MaxMemoryBytes];
    let parts = caps.into_iter().filter_map(|key| Some((key, part_used(task, key)?)));
    parts.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(key, _)| key)
}
