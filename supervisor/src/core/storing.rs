//! Store, then announce. Changes gather here while one commit is under way, and what must not
//! happen before they are safe waits with them.

use std::collections::BTreeSet;
use std::time::Duration;

use subvisor_protocol::job::{Ending, SpoolId, Spooled, WorkerId};
use subvisor_protocol::messages::{Accepted, Reply};
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{CallId, Error, EventKind, Reason, Result, RunId, SessionName, TaskId};

use super::time::Timer;
use super::{Changes, ConnId, Core, Effect, Entry};

/// How long a change that nobody waits for may wait for company.
const LAZY_DELAY: Duration = Duration::from_millis(250);
const RETRY_DELAY: Duration = Duration::from_secs(1);

/// What follows a commit. Where that fails, a start is refused or waits, and all else goes on.
pub enum Then {
    Go(WorkerId),
    Release(WorkerId),
    Announce(RunId),
    Accept { conn: ConnId, accepted: Vec<Accepted>, created: Vec<RunId>, foreground: bool },
    Reply(ConnId, Reply),
}

#[derive(Default)]
struct Unstored {
    tasks: BTreeSet<TaskId>,
    sessions: BTreeSet<SessionName>,
    batches: BTreeSet<CallId>,
    debts: BTreeSet<RunId>,
    events: Vec<(Timestamp, RunId, EventKind)>,
    delivered: BTreeSet<(RunId, Option<SessionName>)>,
    buried: Vec<WorkerId>,
    then: Vec<Then>,
}

#[derive(Default)]
pub struct Journal {
    next: Unstored,
    under_way: Option<Unstored>,
    spent_spools: Vec<SpoolId>,
    pub spent_lines: Vec<Spooled>,
    urgent: bool,
    lazy: bool,
    failing: bool,
}

impl Journal {
    pub fn task(&mut self, id: TaskId) {
        self.task_later(id);
        self.hurry();
    }

    pub fn task_later(&mut self, id: TaskId) {
        self.next.tasks.insert(id);
        self.lazy = true;
    }

    pub fn session(&mut self, name: SessionName) {
        self.next.sessions.insert(name);
        self.hurry();
    }

    pub fn batch(&mut self, call: CallId) {
        self.next.batches.insert(call);
    }

    pub fn debt(&mut self, run: RunId) {
        self.next.debts.insert(run);
        self.lazy = true;
    }

    pub fn event(&mut self, at: Timestamp, run: RunId, kind: EventKind) {
        self.next.events.push((at, run, kind));
    }

    pub fn buried(&mut self, worker: WorkerId) {
        self.next.buried.push(worker);
    }

    pub fn delivered(&mut self, run: RunId, only_of: Option<SessionName>) {
        self.next.delivered.insert((run, only_of));
    }

    pub fn spent_spools(&mut self, file: Option<SpoolId>) {
        self.spent_spools.extend(file);
        self.urgent |= file.is_some();
    }

    pub fn then(&mut self, then: Then) {
        self.next.then.push(then);
        self.hurry();
    }

    pub fn hurry(&mut self) {
        self.urgent = true;
    }

    pub fn is_failing(&self) -> bool {
        self.failing
    }

    /// Nothing is left that could be stored now.
    pub fn is_settled(&self) -> bool {
        self.under_way.is_none() && !self.urgent && (self.failing || !self.lazy)
    }

    fn has_unstored(&self, id: TaskId) -> bool {
        self.next.tasks.contains(&id)
    }
}

impl Core {
    pub(super) fn commit(&mut self) {
        let journal = &mut self.journal;
        if journal.under_way.is_some() {
            return;
        }
        if !journal.urgent {
            if journal.lazy {
                self.timers.no_later_than(
                    Timer::Commit,
                    self.now.tick + if journal.failing { RETRY_DELAY } else { LAZY_DELAY },
                );
            }
            return;
        }
        journal.urgent = false;
        journal.lazy = false;
        self.timers.set(Timer::Commit, None);
        let next = std::mem::take(&mut journal.next);
        let changes = Changes {
            rows: next.tasks.iter().filter_map(|id| self.tasks.get(id)).map(|task| task.row()).collect(),
            events: next.events.clone(),
            debts: next.debts.iter().map(|run| (*run, self.ledger.get(*run).cloned())).collect(),
            delivered: next.delivered.iter().cloned().collect(),
            sessions: next
                .sessions
                .iter()
                .map(|name| (name.clone(), self.sessions.get(name).map(|s| s.state.clone())))
                .collect(),
            batches: next
                .batches
                .iter()
                .map(|call| (*call, self.batches.get(call).map(|b| b.state.clone())))
                .collect(),
            spent_spools: std::mem::take(&mut journal.spent_spools),
            spent_lines: std::mem::take(&mut journal.spent_lines),
            buried: next.buried.clone(),
        };
        journal.under_way = Some(next);
        self.effects.push(Effect::Commit(changes.into()));
    }

    pub(super) fn committed(&mut self, outcome: Result<()>) {
        let Some(mut done) = self.journal.under_way.take() else { return };
        let mut then = std::mem::take(&mut done.then);
        // Nobody waits for a release.
        then.sort_by_key(|then| matches!(then, Then::Release(_)));
        self.journal.failing = outcome.is_err();
        let tasks = done.tasks.clone();
        if outcome.is_err() {
            self.take_back(done);
        }
        for then in then {
            match (then, &outcome) {
                (Then::Go(worker), Ok(())) => self.clear_to_go(worker),
                (Then::Release(worker), Ok(())) => self.release(worker),
                (waiting @ (Then::Go(_) | Then::Release(_)), Err(_)) => self.journal.next.then.push(waiting),
                (Then::Announce(run), _) => self.announce(run),
                (Then::Reply(conn, reply), _) => self.reply(conn, reply),
                (Then::Accept { conn, accepted, foreground, .. }, Ok(())) => {
                    self.accept(conn, accepted, foreground)
                }
                (Then::Accept { conn, created, .. }, Err(error)) => self.refuse_start(conn, created, error),
            }
        }
        for id in tasks.into_iter().filter(|&id| !self.journal.has_unstored(id)).collect::<Vec<_>>() {
            if self.tasks.get(&id).is_some_and(|task| task.end.as_ref().is_some_and(|end| end.announced)) {
                self.evict(id);
                self.prune_soon();
            }
        }
    }

    /// Keeps what could not be stored for the next try.
    fn take_back(&mut self, mut failed: Unstored) {
        let next = &mut self.journal.next;
        next.tasks.append(&mut failed.tasks);
        next.sessions.append(&mut failed.sessions);
        next.batches.append(&mut failed.batches);
        next.debts.append(&mut failed.debts);
        next.delivered.append(&mut failed.delivered);
        next.buried.append(&mut failed.buried);
        next.events.splice(..0, failed.events);
        self.journal.lazy = true;
    }

    fn refuse_start(&mut self, conn: ConnId, created: Vec<RunId>, error: &Error) {
        self.refuse(conn, error.clone());
        let all: BTreeSet<_> = created.into_iter().collect();
        for run in &all {
            self.revoke(*run, error);
        }
        let next = &mut self.journal.next;
        next.events.retain(|(_, run, _)| !all.contains(run));
        next.then.retain(|then| !matches!(then, Then::Announce(run) if all.contains(run)));
        // Another call may have found one of them by its key meanwhile, and falls with it.
        let found_one = |then: &mut Then| match then {
            Then::Accept { accepted, .. } => accepted.iter().any(|each| all.contains(&each.run)),
            _ => false,
        };
        for then in next.then.extract_if(.., found_one).collect::<Vec<_>>() {
            if let Then::Accept { conn, created, .. } = then {
                self.refuse_start(conn, created, error);
            }
        }
    }

    /// Undoes a start that could not be stored. It never ran, and leaves no record.
    fn revoke(&mut self, run: RunId, error: &Error) {
        let id = run.task;
        if let Some(worker) =
            self.tasks.get(&id).and_then(|task| task.entry.attempt()).map(|held| held.worker)
        {
            self.relieve(worker, false);
            self.release(worker);
            let is_its = |then: &Then| matches!(then, Then::Go(own) | Then::Release(own) if *own == worker);
            self.journal.next.then.retain(|then| !is_its(then));
        }
        self.cancel_debt(run);
        // It ends at once, so its worktree is tidied behind its back.
        self.tidy(id);
        self.tidied(run);
        if self.tasks.get(&id).is_some_and(|task| task.end.is_none()) {
            self.close(id, Some(Reason::SpawnFailed.because(error.message.clone())), Ending::default());
        }
        for conn in self.tasks.get_mut(&id).map(|task| std::mem::take(&mut task.watchers)).unwrap_or_default()
        {
            self.refuse(conn, error.clone());
        }
        self.evict(id);
        self.journal.next.tasks.remove(&id);
        self.journal.next.debts.remove(&run);
    }

    fn evict(&mut self, id: TaskId) {
        let Some(Entry { record, plan, .. }) = self.tasks.remove(&id).map(|task| task.entry) else { return };
        if let Some(owner) = plan.owner {
            self.owned.remove(&(owner, id));
        }
        if let Some(key) =
            record.key.map(|key| (record.session, key)).filter(|key| self.keys.get(key) == Some(&id))
        {
            self.keys.remove(&key);
        }
    }
}
