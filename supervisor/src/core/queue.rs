//! Who runs next. Tasks that are under the same limits share a lane, so a choice costs time by the
//! number of lanes, however long they are.

use std::collections::{BTreeMap, BTreeSet};

use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::{CallId, Scope, TaskId};

use super::time::Timer;
use super::{Core, Entry, Plan, State, Tick};

/// The supervisor's own part of the configuration.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    pub limits: Limits,
    pub model_concurrency: BTreeMap<String, u64>,
    pub provider_concurrency: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Pool {
    Model(String),
    Role(String),
}

/// Agents that count against one concurrency limit.
#[derive(PartialEq)]
enum Share<'a> {
    Pool(&'a Pool),
    Provider(&'a str),
}

impl Settings {
    /// The defaults, but with nothing pruned.
    pub fn keeping_all() -> Self {
        Self {
            limits: Limits::from_iter([(Key::Retention, None), (Key::MaxStoreBytes, None)]),
            ..Self::default()
        }
    }

    /// The model's limit beats its provider's. `None` leaves it to the default.
    fn share<'a>(&self, pool: &'a Pool) -> (Share<'a>, Option<u64>) {
        let Pool::Model(model) = pool else { return (Share::Pool(pool), None) };
        let provider = model.split_once('/').map_or(model.as_str(), |(provider, _)| provider);
        match (self.model_concurrency.get(model), self.provider_concurrency.get(provider)) {
            (None, Some(limit)) => (Share::Provider(provider), Some(*limit)),
            (limit, _) => (Share::Pool(pool), limit.copied()),
        }
    }

    fn compete(&self, a: &Lane, b: &Lane) -> bool {
        a.pool.as_ref().zip(b.pool.as_ref()).is_some_and(|(a, b)| self.share(a).0 == self.share(b).0)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Lane {
    pub pool: Option<Pool>,
    /// A batch with a number of jobs of its own.
    pub batch: Option<(CallId, u64)>,
    /// With the scope, so that a server which a parent keeps running does not take its one sure slot.
    pub parent: Option<(TaskId, Scope)>,
}

impl Plan {
    pub fn has_fallback(&self) -> bool {
        self.candidate + 1 < self.candidates.len()
    }

    pub fn pool(&self) -> Option<Pool> {
        self.pool_of(self.candidate)
    }

    pub fn pool_of(&self, candidate: usize) -> Option<Pool> {
        let agent = self.candidates.get(candidate)?;
        let role = || Pool::Role(agent.role.clone().unwrap_or_else(|| agent.runner.to_string()));
        Some(agent.model.clone().map_or_else(role, Pool::Model))
    }
}

/// The slots that are taken, by lane.
#[derive(Clone, Default)]
pub struct Slots(BTreeMap<Lane, u64>);

impl Slots {
    pub fn take(&mut self, lane: Lane) {
        *self.0.entry(lane).or_default() += 1;
    }

    pub fn free(&mut self, lane: &Lane) {
        match self.0.get_mut(lane) {
            Some(count @ 2..) => *count -= 1,
            _ => {
                self.0.remove(lane);
            }
        }
    }

    pub fn count(&self, of: impl Fn(&Lane) -> bool) -> u64 {
        self.0.iter().filter(|(lane, _)| of(lane)).map(|(_, count)| count).sum()
    }

    fn are_all_taken(&self, settings: &Settings) -> bool {
        self.count(|_| true) >= settings.limits.cap(Key::MaxRunning)
    }

    fn have_room(&self, lane: &Lane, settings: &Settings) -> bool {
        // Parents that fill every slot and wait for their children would otherwise wait for ever.
        if lane.parent.is_some() && self.count(|other| other.parent == lane.parent) == 0 {
            return true;
        }
        let jobs = lane.batch.map(|(_, jobs)| jobs);
        let default = settings.limits.get(Key::DefaultConcurrency).filter(|_| jobs.is_none());
        let pool_limit = lane.pool.as_ref().and_then(|pool| settings.share(pool).1.or(default));
        !self.are_all_taken(settings)
            && jobs.is_none_or(|jobs| self.count(|other| other.batch == lane.batch) < jobs)
            && pool_limit
                .is_none_or(|limit| limit == 0 || self.count(|other| settings.compete(lane, other)) < limit)
    }
}

#[derive(Default)]
struct Waiting {
    /// By when they were first queued, so that a retry keeps its place.
    tasks: BTreeSet<(Tick, TaskId)>,
    /// When something ahead of them last made progress.
    moved: Tick,
}

#[derive(Default)]
pub struct Queue {
    pub slots: Slots,
    lanes: BTreeMap<Lane, Waiting>,
    paused: BTreeMap<Pool, Tick>,
    /// Something changed that may let a task start.
    pub stirred: bool,
}

impl Queue {
    pub fn len(&self) -> u64 {
        self.lanes.values().map(|lane| lane.tasks.len() as u64).sum()
    }

    pub fn would_start(&self, lane: &Lane, slots: &Slots, settings: &Settings) -> bool {
        lane.pool.as_ref().is_none_or(|pool| !self.paused.contains_key(pool))
            && slots.have_room(lane, settings)
    }

    pub fn last_moved(&self, lane: &Lane) -> Option<Tick> {
        self.lanes.get(lane).map(|lane| lane.moved)
    }

    fn remove(&mut self, lane: &Lane, place: (Tick, TaskId)) {
        if self
            .lanes
            .get_mut(lane)
            .is_some_and(|waiting| waiting.tasks.remove(&place) && waiting.tasks.is_empty())
        {
            self.lanes.remove(lane);
        }
    }
}

impl Core {
    pub(super) fn lane(&self, entry: &Entry) -> Lane {
        let batch = entry.batch().and_then(|call| Some((call, self.batches.get(&call)?.state.jobs?)));
        Lane {
            pool: entry.plan.pool(),
            batch,
            parent: entry.record.parent.map(|parent| (parent, entry.record.scope)),
        }
    }

    /// Lets a pending task compete for a slot.
    pub(super) fn enqueue(&mut self, id: TaskId) {
        let Some(task) = self.tasks.get(&id) else { return };
        let lacks_streams = task.entry.plan.needs_streams && task.streams.is_empty();
        if matches!(task.entry.state, State::Pending { .. }) && task.slot.is_none() && !lacks_streams {
            let (lane, place) = (self.lane(&task.entry), (task.entry.plan.queued, id));
            self.queue.lanes.entry(lane).or_default().tasks.insert(place);
            self.queue.stirred = true;
        }
        self.rearm(id);
    }

    /// Takes a task out of its lane or its slot.
    pub(super) fn vacate(&mut self, id: TaskId) {
        let Some(task) = self.tasks.get(&id) else { return };
        self.queue.remove(&self.lane(&task.entry), (task.entry.plan.queued, id));
        self.made_progress(id);
        if let Some(lane) = self.tasks.get_mut(&id).and_then(|task| task.slot.take()) {
            self.queue.slots.free(&lane);
            self.queue.stirred = true;
        }
    }

    pub(super) fn occupy(&mut self, id: TaskId) {
        let Some(lane) = self.tasks.get(&id).map(|task| self.lane(&task.entry)) else { return };
        self.queue.slots.take(lane.clone());
        if let Some(task) = self.tasks.get_mut(&id) {
            task.slot = Some(lane);
        }
    }

    /// The one place where a start is granted. A task that was stopped has left its lane.
    pub(super) fn dispatch(&mut self) {
        while self.queue.stirred {
            let Queue { lanes, slots, .. } = &self.queue;
            let open = lanes.iter().filter(|(lane, _)| self.queue.would_start(lane, slots, &self.settings));
            match open.filter_map(|(lane, waiting)| Some((*waiting.tasks.first()?, lane.clone()))).min() {
                Some((place @ (_, id), lane)) => {
                    self.queue.remove(&lane, place);
                    self.occupy(id);
                    self.made_progress(id);
                    self.staff.granted.push_back(id);
                }
                None => self.queue.stirred = false,
            }
        }
    }

    /// Tells the lanes that wait behind a running task that it has moved.
    pub(super) fn made_progress(&mut self, id: TaskId) {
        let Some(ahead) = self.tasks.get(&id).and_then(|task| task.slot.as_ref()) else { return };
        let behind_all = !self.queue.lanes.is_empty() && self.queue.slots.are_all_taken(&self.settings);
        for (lane, waiting) in &mut self.queue.lanes {
            let related = lane.batch.is_some() && lane.batch == ahead.batch
                || lane.parent.is_some() && lane.parent == ahead.parent;
            if behind_all || related || self.settings.compete(lane, ahead) {
                waiting.moved = self.now.tick;
            }
        }
    }

    /// Starts nothing of this pool before `until`, as its provider has asked for rest.
    pub(super) fn pause(&mut self, pool: Option<Pool>, until: Tick) {
        if let Some(pool) = pool {
            self.queue.paused.entry(pool).and_modify(|end| *end = until.max(*end)).or_insert(until);
            self.timers.no_later_than(Timer::Unpause, until);
        }
    }

    pub(super) fn unpause(&mut self) {
        self.queue.paused.retain(|_, until| *until > self.now.tick);
        self.timers.set(Timer::Unpause, self.queue.paused.values().min().copied());
        self.queue.stirred = true;
    }
}
