//! The tasks as last heard of, and what only watching them can tell: rates and activity.

use std::collections::BTreeMap;
use std::time::Duration;

use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::messages::{Load, Vitals};
use subvisor_protocol::units::{Timestamp, Usd};
use subvisor_protocol::{Record, Status, TaskId};

use super::series::Series;

const RATE_WINDOW: Duration = Duration::from_secs(60);
const MOST_ENDED: usize = 2000;

pub struct Tracked {
    pub vitals: Vitals,
    /// Percent of a core, between the last two samples.
    pub cpu: Option<u64>,
    /// Tool calls and other signs of progress.
    pub activity: Series,
    sampled: Option<(Timestamp, Load)>,
    cost: Meter,
    tokens: Meter,
    first_seen: Timestamp,
    /// Its last progress before that.
    active_until: Timestamp,
}

struct Meter {
    /// What it stood at when the task was first seen.
    before: u64,
    since: Series,
}

impl Tracked {
    fn new(vitals: Vitals, now: Timestamp) -> Self {
        let meter = |before| Meter { before, since: Series::default() };
        let record = &vitals.record;
        Self {
            cpu: None,
            activity: Series::default(),
            sampled: None,
            cost: meter(cost(record)),
            tokens: meter(record.usage.tokens()),
            first_seen: now,
            active_until: record.last_progress_at.unwrap_or(now),
            vitals,
        }
    }

    pub fn record(&self) -> &Record {
        &self.vitals.record
    }

    pub fn is_live(&self) -> bool {
        !self.record().status.is_terminal()
    }

    pub fn has_processes(&self) -> bool {
        matches!(self.record().status, Status::Running | Status::Stopping)
    }

    pub fn load(&self) -> Option<Load> {
        self.sampled.filter(|_| self.has_processes()).map(|(_, load)| load)
    }

    /// The time since its last progress, or its start.
    pub fn idle(&self, now: Timestamp) -> Option<Duration> {
        self.record().idle(now).filter(|_| self.has_processes())
    }

    pub fn left(&self, now: Timestamp) -> Option<Duration> {
        self.vitals.deadline.map(|deadline| deadline.at.since(now))
    }

    pub fn cost_a_minute(&self, now: Timestamp) -> Usd {
        Usd(self.rate(&self.cost, now))
    }

    pub fn tokens_a_minute(&self, now: Timestamp) -> u64 {
        self.rate(&self.tokens, now)
    }

    /// Over the last minute. What was spent before the task was first seen is spread evenly from its
    /// start to its last progress, so that the first frame already tells who is spending.
    fn rate(&self, meter: &Meter, now: Timestamp) -> u64 {
        let Some(started) = self.record().started_at.filter(|_| self.is_live()) else { return 0 };
        let (from, until) = (now - RATE_WINDOW, self.active_until.min(self.first_seen));
        let share = match from <= started {
            true => 1.0,
            false => until.since(from).div_duration_f64(until.since(started).max(Duration::from_millis(1))),
        };
        meter.since.sum_since(from).saturating_add((meter.before as f64 * share) as u64)
    }
}

fn cost(record: &Record) -> u64 {
    record.usage.cost_usd.map_or(0, |cost| cost.0)
}

#[derive(Default)]
pub struct Board {
    pub tasks: BTreeMap<TaskId, Tracked>,
    /// Of all tasks together.
    pub spending: Series,
    pub tokens: Series,
}

impl Board {
    /// Takes these in place of all tasks, keeping what it has seen of those that stay.
    pub fn replace(&mut self, tasks: Vec<Vitals>, now: Timestamp) {
        let mut earlier = std::mem::take(&mut self.tasks);
        for vitals in tasks {
            self.tasks.extend(earlier.remove_entry(&vitals.record.id));
            self.update(vitals, now);
        }
    }

    pub fn update(&mut self, vitals: Vitals, now: Timestamp) {
        let record = &vitals.record;
        let Some(task) = self.tasks.get_mut(&record.id).filter(|task| task.record().run == record.run) else {
            self.tasks.insert(record.id, Tracked::new(vitals, now));
            return;
        };
        let earlier = &task.vitals.record;
        let spent = record.usage.minus(earlier.usage);
        let calls = record.tool_calls.unwrap_or(0).saturating_sub(earlier.tool_calls.unwrap_or(0));
        let activity = calls.max((record.last_progress_at > earlier.last_progress_at).into());
        for series in [&mut task.cost.since, &mut self.spending] {
            series.add(now, spent.cost_usd.map_or(0, |cost| cost.0));
        }
        for series in [&mut task.tokens.since, &mut self.tokens] {
            series.add(now, spent.tokens());
        }
        task.activity.add(now, activity);
        task.vitals = vitals;
    }

    pub fn sample(&mut self, id: TaskId, load: Load, now: Timestamp) {
        let Some(task) = self.tasks.get_mut(&id) else { return };
        let (since, before) = match task.sampled.replace((now, load)) {
            Some((at, earlier)) => (at, earlier.cpu_ms),
            None => (task.record().started_at.unwrap_or(now), 0),
        };
        task.cpu =
            (load.cpu_ms.saturating_sub(before) * 100).checked_div(now.since(since).as_millis() as u64);
    }

    /// Forgets tasks that ended long ago, and the oldest of too many, but not the one that is being read.
    pub fn prune(&mut self, now: Timestamp, spared: Option<TaskId>) {
        let mut ends: Vec<_> = self.tasks.values().filter_map(|task| task.record().ended_at).collect();
        let mut too_old = now - Limits::default().duration(Key::TaskCleanupDelay).unwrap_or_default();
        if let Some(surplus) = ends.len().checked_sub(MOST_ENDED + 1) {
            too_old = too_old.max(*ends.select_nth_unstable(surplus).1);
        }
        self.tasks
            .retain(|&id, task| Some(id) == spared || task.record().ended_at.is_none_or(|at| at > too_old));
    }

    /// The task's parent, its parent, and so on up.
    pub fn ancestors(&self, task: &Tracked) -> impl Iterator<Item = &Tracked> {
        let parent = |task: &Tracked| self.tasks.get(&task.record().parent?);
        std::iter::successors(parent(task), move |task| parent(task))
    }
}
