//! Accepting tasks: all of a call's or none, and none twice.

use std::collections::BTreeMap;

use subvisor_protocol::job::{Source, SpoolId, Spooled};
use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::{Accepted, Target, Until};
use subvisor_protocol::{Code, Result, RunId, Status, TaskId, Usage};

use super::budgets::Batch;
use super::queue::Lane;
use super::storing::Then;
use super::{Admission, Answer, BatchState, Caller, Core, Draft, Effect, Entry, Query, Row};

/// What a draft turns out to be.
#[derive(Clone, Copy)]
enum Identity {
    New,
    /// An earlier copy of this call started it.
    Resent(RunId),
    Keyed(RunId),
    /// It has the key of this earlier draft.
    SameAs(usize),
}

impl Draft {
    /// Where it is in the spool, unless it is inline.
    pub(super) fn place(&self) -> Option<Spooled> {
        if let Source::Spooled(place) = self.source { Some(place) } else { None }
    }
}

impl Admission {
    /// What must be read from the store before it can be decided.
    pub(super) fn query(&self, caller: &Caller) -> Option<Query> {
        let keys = self
            .drafts
            .iter()
            .filter(|draft| draft.continues.is_none())
            .filter_map(|draft| draft.key.clone());
        let query = Query {
            targets: self
                .drafts
                .iter()
                .filter_map(|draft| draft.continues)
                .map(|run| Target::from(run.task))
                .collect(),
            with_results: false,
            call: caller.resent.then_some(caller.call),
            keys: keys.map(|key| (self.session.clone(), key)).collect(),
        };
        (!query.targets.is_empty() || query.call.is_some() || !query.keys.is_empty()).then_some(query)
    }

    pub(super) fn spool(&self) -> Option<SpoolId> {
        self.drafts.iter().find_map(Draft::place).map(|place| place.file)
    }
}

impl Core {
    pub(super) fn admit(&mut self, caller: &Caller, mut admission: Box<Admission>, rows: &[Row]) {
        // Whoever was queued first gets any free slot first.
        self.dispatch();
        let identities = self.identify(caller, &admission, rows);
        let drafts = admission.drafts.iter().zip(&identities);
        let new: Vec<_> =
            drafts.filter(|(_, is)| matches!(is, Identity::New)).map(|(draft, _)| draft).collect();
        let spool = admission.spool();
        let must_wait = match self.check(caller, &admission, &new, rows) {
            Ok(must_wait) => must_wait,
            Err(error) => {
                self.journal.spent_spools(spool);
                return self.refuse(caller.conn, error);
            }
        };
        let has_new = !new.is_empty();
        self.staff.wants_spare |= has_new;
        let has_worker = self.staff.idle.len() > self.staff.granted.len();
        if has_new && spool.is_none() && (must_wait || !has_worker) {
            return self.effects.push(Effect::Answer(caller.conn, Answer::SpoolFirst(admission)));
        }
        if !has_new {
            self.journal.spent_spools(spool);
        } else if let Some(batch) = &admission.batch {
            let state = BatchState { jobs: batch.jobs, max_cost: batch.max_cost, spent: Usage::default() };
            self.batches.entry(caller.call).or_insert(Batch { state, unfinished: 0 });
            self.journal.batch(caller.call);
        }

        let (mut accepted, mut created) = (Vec::<Accepted>::new(), Vec::new());
        for (index, (draft, identity)) in
            std::mem::take(&mut admission.drafts).into_iter().zip(identities).enumerate()
        {
            accepted.push(match identity {
                Identity::Resent(run) => Accepted { run, fresh: true },
                Identity::Keyed(run) => Accepted { run, fresh: false },
                Identity::SameAs(earlier) => Accepted { fresh: false, ..accepted[earlier] },
                Identity::New => {
                    let run = self.create(caller, &mut admission, draft, index);
                    created.push(run);
                    Accepted { run, fresh: true }
                }
            });
        }
        if admission.foreground {
            let runs = accepted.iter().map(|each| each.run).collect();
            self.begin_watch(caller, runs, Until::Delivered, admission.streams);
        }
        self.journal.then(Then::Accept {
            conn: caller.conn,
            accepted,
            created,
            foreground: admission.foreground,
        });
    }

    fn identify(&self, caller: &Caller, admission: &Admission, rows: &[Row]) -> Vec<Identity> {
        let in_memory = self.tasks.values().filter(|_| caller.resent).map(|task| &task.entry);
        let by_this_call = |entry: &Entry| {
            entry
                .plan
                .call
                .filter(|(call, _)| *call == caller.call)
                .map(|(_, index)| (index, entry.record.run_id()))
        };
        let resent: BTreeMap<_, _> =
            rows.iter().map(|row| &row.entry).chain(in_memory).filter_map(by_this_call).collect();
        let completed =
            rows.iter().map(|row| &row.entry.record).filter(|record| record.status == Status::Completed);
        let completed: BTreeMap<_, _> =
            completed.filter_map(|record| Some((record.key.as_ref()?, record.run_id()))).collect();
        let mut first_with_key = BTreeMap::new();

        let mut identify = |index: usize, draft: &Draft| {
            if let Some(run) = resent.get(&index) {
                return Identity::Resent(*run);
            }
            let Some(key) = draft.key.as_ref().filter(|_| draft.continues.is_none()) else {
                return Identity::New;
            };
            let live =
                self.keys.get(&(admission.session.clone(), key.clone())).and_then(|id| self.tasks.get(id));
            let live = live.filter(|task| {
                task.end.as_ref().is_none_or(|end| end.task.record.status == Status::Completed)
            });
            match live.map(|task| task.entry.record.run_id()).or(completed.get(key).copied()) {
                Some(run) => Identity::Keyed(run),
                None => match *first_with_key.entry(key.clone()).or_insert(index) {
                    first if first == index => Identity::New,
                    first => Identity::SameAs(first),
                },
            }
        };
        admission.drafts.iter().enumerate().map(|(index, draft)| identify(index, draft)).collect()
    }

    /// Refuses drafts that may not start, and says whether any will have to wait.
    fn check(&self, caller: &Caller, admission: &Admission, drafts: &[&Draft], rows: &[Row]) -> Result<bool> {
        if drafts.is_empty() {
            return Ok(false);
        }
        if self.lifecycle.closing {
            return Err(Code::Busy.because("the supervisor is shutting down; try again in a moment"));
        }
        self.check_session_is_open(&admission.session)?;
        if admission.is_tool_call {
            self.check_tool_call(&admission.session, drafts)?;
        }
        let parent = admission.session.task();
        self.check_nesting(parent, drafts.len() as u64)?;
        for earlier in drafts.iter().filter_map(|draft| draft.continues) {
            let is_latest =
                |row: &Row| row.entry.record.run_id() == earlier && row.entry.record.status.is_terminal();
            if self.tasks.contains_key(&earlier.task) || !rows.iter().any(is_latest) {
                return Err(Code::Busy
                    .because(format!("{} is still running; wait for it, or use `send`", earlier.task)));
            }
        }

        let batch = admission.batch.as_ref().and_then(|batch| Some((caller.call, batch.jobs?)));
        let (mut slots, mut waiting) = (self.queue.slots.clone(), 0);
        for draft in drafts {
            let lane =
                Lane { pool: draft.plan.pool(), batch, parent: parent.map(|parent| (parent, draft.scope)) };
            if self.queue.would_start(&lane, &slots, &self.settings) {
                slots.take(lane);
            } else {
                waiting += 1;
            }
        }
        let (queued, limits) = (self.queue.len(), &self.settings.limits);
        if waiting > 0 && queued + waiting > limits.cap(Key::MaxQueued) {
            return Err(Code::QueueFull.because(format!(
                "{waiting} more would have to wait behind {queued}, and {}; try again later, or raise it",
                limits.cite(Key::MaxQueued)
            )));
        }
        Ok(waiting > 0)
    }

    fn check_nesting(&self, parent: Option<TaskId>, more: u64) -> Result<()> {
        let depth = self.lineage(parent).count() as u64 + 1;
        for Entry { record, plan, .. } in self.lineage(parent) {
            if depth > plan.limits.cap(Key::MaxDepth) {
                let limit = plan.limits.cite(Key::MaxDepth);
                return Err(Code::DepthExceeded.because(format!(
                    "a task started here would be at depth {depth}, and {limit}; do the work in this task"
                )));
            }
            if plan.descendants + more > plan.limits.cap(Key::MaxDescendants) {
                let (id, count, limit) = (record.id, plan.descendants, plan.limits.cite(Key::MaxDescendants));
                return Err(Code::TooManyTasks.because(format!(
                    "{count} tasks were started under {id}, and {limit}; do the work in this task"
                )));
            }
        }
        Ok(())
    }
}
