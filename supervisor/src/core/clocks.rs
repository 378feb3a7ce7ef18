//! Every clock of a task. They are worked out from its state, so none can be left running.

use std::time::Duration;

use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::Deadline;
use subvisor_protocol::units::show_duration;
use subvisor_protocol::{Reason, TaskId};
use subvisor_worker::remains::KILL_PATIENCE;
use subvisor_worker::runner;

use super::task::{Attempt, Contact};
use super::time::Timer;
use super::{Core, Entry, State, Tick};

/// What a worker gets beyond the grace, an agent's SIGTERM included, before it is taken for frozen.
const LADDER_SLACK: Duration = Duration::from_secs(3);

/// In order of precedence, where two run out together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Kind {
    WorkerSilent,
    LadderStuck,
    Frozen,
    NoPulse,
    Timeout,
    Sync,
    NoFirstProgress,
    Stale,
    IdleRunning,
    IdlePending,
}

impl Kind {
    fn key(self) -> Key {
        match self {
            Self::WorkerSilent | Self::LadderStuck | Self::Frozen | Self::NoPulse => Key::SessionGoneTimeout,
            Self::Timeout => Key::Timeout,
            Self::Sync => Key::SyncPollTimeout,
            Self::NoFirstProgress => Key::MessageStalenessTimeout,
            Self::Stale => Key::StaleTimeout,
            Self::IdleRunning | Self::IdlePending => Key::TaskTtl,
        }
    }

    /// The verdict on a freeze must fall between half of the timeout and all of it. A worker's last
    /// heartbeat may have been a quarter of it before the freeze.
    fn percent(self) -> u32 {
        match self {
            Self::WorkerSilent => 80,
            Self::Frozen => 70,
            Self::NoPulse => 85,
            _ => 100,
        }
    }

    fn finding(self) -> (Reason, &'static str) {
        match self {
            Self::WorkerSilent | Self::LadderStuck => {
                (Reason::SessionGone, "Its worker gave no heartbeat for")
            }
            Self::Frozen => (Reason::SessionGone, "The program was frozen by a signal for"),
            Self::NoPulse => (Reason::SessionGone, "The agent gave no heartbeat for"),
            Self::Timeout => (Reason::Timeout, "It ran for"),
            Self::Sync => (Reason::SyncTimeout, "Its caller waited for"),
            Self::NoFirstProgress => (Reason::NoFirstProgress, "It showed no first progress in"),
            Self::Stale => (Reason::Stale, "It showed no progress for"),
            Self::IdleRunning => (Reason::Ttl, "It showed no activity for"),
            Self::IdlePending => (Reason::Ttl, "Nothing ahead of it in the queue made progress for"),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Running {
    until: Tick,
    kind: Kind,
    since: Tick,
}

impl Core {
    fn clocks(&self, entry: &Entry) -> Vec<Running> {
        let (plan, mut clocks) = (&entry.plan, Vec::new());
        let mut run = |kind: Kind, since: Option<Tick>| {
            let limit = plan.limits.duration(kind.key()).map(|limit| limit / 100 * kind.percent());
            clocks.extend(since.zip(limit).map(|(since, limit)| Running {
                until: since + limit,
                kind,
                since,
            }));
        };
        let whole_time = |run: &mut dyn FnMut(Kind, Option<Tick>)| {
            run(Kind::Timeout, plan.started);
            run(Kind::Sync, Some(plan.queued));
        };
        match &entry.state {
            State::Closing { .. } | State::Ended => {}
            State::Pending { since, not_before, .. } => {
                whole_time(&mut run);
                run(
                    Kind::IdlePending,
                    self.queue.last_moved(&self.lane(entry)).max(Some(*since)).max(*not_before),
                );
            }
            State::Held(attempt) => match (attempt.contact, &attempt.stop) {
                (Contact::Lost { .. }, _) => {}
                (Contact::Uncleared, None) => whole_time(&mut run),
                // No other clock may judge a task that has perhaps ended in time, unheard.
                (Contact::Sought(since), None) => run(Kind::WorkerSilent, Some(since)),
                (Contact::Heard(heard), None) => {
                    run(Kind::WorkerSilent, Some(heard));
                    if !attempt.concluded {
                        whole_time(&mut run);
                        // It has the first role's limits, which are not meant for a runner that is silent by nature.
                        let is_silent_fallback = plan.candidate > 0
                            && entry
                                .candidate()
                                .is_some_and(|agent| runner::definition(agent.runner).is_silent);
                        let mut run = |kind: Kind, since: Option<Tick>| {
                            run(
                                kind,
                                since.filter(|_| {
                                    !is_silent_fallback || !Key::SILENCE_CLOCKS.contains(&kind.key())
                                }),
                            )
                        };
                        silence_clocks(
                            attempt,
                            plan.limits.get(Key::MessageStalenessTimeout).is_some(),
                            &mut run,
                        );
                    }
                }
                (contact, Some(stop)) => {
                    let heard =
                        if let Contact::Heard(at) | Contact::Sought(at) = contact { at } else { stop.at };
                    run(Kind::WorkerSilent, Some(heard));
                    let grace = stop.grace.unwrap_or_default();
                    let slack = LADDER_SLACK + if attempt.killing { KILL_PATIENCE } else { Duration::ZERO };
                    clocks.push(Running {
                        until: stop.at + grace + slack,
                        kind: Kind::LadderStuck,
                        since: heard,
                    });
                }
            },
        }
        clocks
    }

    /// The first of the clocks that an operator may want to extend.
    pub(super) fn deadline_of(&self, entry: &Entry) -> Option<Deadline> {
        let first = self
            .clocks(entry)
            .into_iter()
            .filter(|clock| clock.kind.key() != Key::SessionGoneTimeout)
            .min()?;
        Some(Deadline { at: self.now.wall + first.until.since(self.now.tick), key: first.kind.key() })
    }

    /// To be called after each change to a task.
    pub(super) fn rearm(&mut self, id: TaskId) {
        self.revise(id);
        let Some(clocks) = self.tasks.get(&id).map(|task| self.clocks(&task.entry)) else { return };
        self.timers.set(Timer::Task(id), clocks.iter().map(|clock| clock.until).min());
        let whole_time = clocks.iter().filter(|clock| matches!(clock.kind, Kind::Timeout | Kind::Sync));
        if let Some((until, task)) = whole_time.map(|clock| clock.until).min().zip(self.tasks.get_mut(&id)) {
            let (at, shown) =
                (self.now.wall + until.since(self.now.tick), &mut task.entry.record.deadline_at);
            // The two clocks round differently, which must not make the figure flicker.
            if shown.is_none_or(|shown| shown.0.abs_diff(at.0) > 50) {
                *shown = Some(at);
            }
        }
    }

    pub(super) fn check_clocks(&mut self, id: TaskId) {
        let Some(entry) = self.tasks.get(&id).map(|task| &task.entry) else { return };
        if let Some(clock) = self.clocks(entry).into_iter().min().filter(|clock| clock.until <= self.now.tick)
        {
            let ((reason, finding), limit) = (clock.kind.finding(), entry.plan.limits.cite(clock.kind.key()));
            let elapsed = show_duration(self.now.tick.since(clock.since));
            self.stop(id, &reason.because(format!("{finding} {elapsed}; {limit}.")), None);
            if matches!(clock.kind, Kind::WorkerSilent | Kind::LadderStuck) {
                self.bury(id, true);
            }
        }
        self.rearm(id);
    }
}

fn silence_clocks(attempt: &Attempt, awaits_first: bool, run: &mut dyn FnMut(Kind, Option<Tick>)) {
    if attempt.program.is_none() {
        return;
    }
    let progress = attempt.progress.map(|mark| mark.at);
    let active = progress.or(Some(attempt.began));
    run(Kind::Frozen, attempt.frozen_since);
    run(Kind::NoPulse, attempt.pulse.map(|mark| mark.at));
    run(Kind::NoFirstProgress, active.filter(|_| progress.is_none()));
    run(Kind::Stale, if awaits_first { progress } else { active });
    run(Kind::IdleRunning, active);
}
