//! Accepting tasks: all of a call's or none, and none twice.

use std::collections::BTreeMap;

use subvisor_protocol::job::{Source, SpoolId, Spooled};
use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::{Accepted, Target, Until};
use subvisor_protocol::{Code, EventKind, Kind, Record, Result, RunId, Status, TaskId, TaskResult, Usage};

use super::budgets::Batch;
use super::queue::Lane;
use super::storing::Then;
use super::task::Live;
use super::{Admission, Answer, BatchState, Caller, Core, Draft, Effect, Entry, Query, Row, State};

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
        self.drafts
            .iter()
            .find_map(|draft| if let Source::Spooled(place) = draft.source { Some(place.file) } else { None })
    }
}

impl Core {
    pub(super) fn admit(&mut self, caller: &Caller, mut admission: Box<Admission>, rows: &[Row]) {
        // Whoever was queued first gets any free slot first.
        self.dispatch();
        let identities = self.identify(caller, &admission, rows);
        let new = || {
            admission
                .drafts
                .iter()
                .zip(&identities)
                .filter(|(_, is)| matches!(is, Identity::New))
                .map(|(draft, _)| draft)
        };
        let spool = admission.spool();
        let must_wait = match self.check(caller, &admission, &new().collect::<Vec<_>>(), rows) {
            Ok(must_wait) => must_wait,
            Err(error) => {
                self.journal.spent_spools(spool);
                return self.refuse(caller.conn, error);
            }
        };
        let count = new().count();
        self.staff.wants_spare |= count > 0;
        let has_worker = self.staff.idle.len() > self.staff.granted.len();
        if count > 0 && spool.is_none() && (must_wait || !has_worker) {
            return self.effects.push(Effect::Answer(caller.conn, Answer::SpoolFirst(admission)));
        }
        self.journal.spent_spools(spool.filter(|_| count == 0));
        if let Some(batch) = admission.batch.as_ref().filter(|_| count > 0) {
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

    fn create(&mut self, caller: &Caller, admission: &mut Admission, draft: Draft, index: usize) -> RunId {
        let Draft { continues, description, key, cwd, scope, mut plan, source, warnings } = draft;
        let run = match continues {
            Some(earlier) => RunId { run: earlier.run + 1, ..earlier },
            None => RunId { task: self.next_id, run: 1 },
        };
        self.next_id = self.next_id.max(run.task.next());
        let session = admission.session.clone();
        plan.call = Some((caller.call, index));
        plan.in_batch = admission.batch.is_some();
        plan.owner = caller.process.filter(|_| admission.foreground && !admission.is_tool_call);
        plan.needs_streams = !admission.streams.is_empty();
        plan.queued = self.now.tick;
        plan.spool = if let Source::Spooled(place) = source { Some(place) } else { None };
        let (agent, checkout) = (plan.candidates.first(), plan.isolation.worktree.as_ref());
        let record = Record {
            id: run.task,
            turn: self.open_session(&session).state.turn,
            parent: session.task(),
            session,
            scope,
            run: run.run,
            attempt: 1,
            kind: if agent.is_some() { Kind::Agent } else { Kind::Command },
            role: agent.and_then(|agent| agent.role.clone()),
            model: agent.and_then(|agent| agent.model.clone()),
            description,
            key,
            cwd: checkout
                .map_or(cwd, |checkout| checkout.folder(&self.home, run.task).to_string_lossy().into()),
            worktree: checkout.map(|checkout| checkout.worktree(&self.home, run.task)),
            sandbox: plan.isolation.is_sandboxed(),
            status: Status::Pending,
            reason: None,
            message: None,
            stopped_by: None,
            pid: None,
            worker_pid: None,
            exit_code: None,
            signal: None,
            leftovers: None,
            survivors: Vec::new(),
            queued_at: self.now.wall,
            started_at: None,
            last_progress_at: None,
            deadline_at: None,
            ended_at: None,
            tool_calls: None,
            last_tool: None,
            last_tool_input: None,
            denied_tools: Vec::new(),
            memory_bytes: None,
            cpu_ms: None,
            usage: Usage::default(),
            output_bytes: 0,
            dropped_bytes: 0,
            delivered: false,
        };
        self.journal.event(self.now.wall, run, EventKind::Queued {});
        for message in warnings {
            self.journal.event(self.now.wall, run, EventKind::Warning { message });
        }
        for ancestor in record.parent.map(|parent| self.chain(parent)).unwrap_or_default() {
            if let Some(task) = self.tasks.get_mut(&ancestor) {
                task.entry.plan.descendants += 1;
            }
            self.journal.task(ancestor);
        }
        self.incur_debt(&record);
        let state = State::Pending { since: self.now.tick, not_before: None, earlier: TaskResult::default() };
        self.enrol(Live {
            streams: std::mem::take(&mut admission.streams),
            ..Live::new(Entry { record, plan, state })
        });
        self.journal.task(run.task);
        match source {
            Source::Spooled(_) => self.enqueue(run.task),
            inline => {
                self.occupy(run.task);
                self.assign(run.task, inline);
            }
        }
        run
    }

    /// Puts a new or recovered task into every index.
    pub(super) fn enrol(&mut self, task: Live) {
        let Entry { record, plan, .. } = &task.entry;
        if let Some(session) = self.sessions.get_mut(&record.session) {
            session.unfinished.insert(record.id);
        }
        if let Some(key) = record.key.clone().map(|key| (record.session.clone(), key)) {
            // An old task that is continued does not take its key from a newer one that runs.
            let is_taken = self
                .keys
                .get(&key)
                .and_then(|holder| self.tasks.get(holder))
                .is_some_and(|holder| holder.end.is_none());
            if !is_taken {
                self.keys.insert(key, record.id);
            }
        }
        if let Some(place) = plan.spool {
            *self.spools.entry(place.file).or_default() += 1;
        }
        if let Some(batch) = task.entry.batch().and_then(|call| self.batches.get_mut(&call)) {
            batch.unfinished += 1;
        }
        if let Some(owner) = plan.owner {
            self.owned.insert((owner, record.id));
            self.watch_process(owner);
        }
        let id = record.id;
        self.tasks.insert(id, task);
        self.revise(id);
    }

    pub(super) fn release_spool(&mut self, place @ Spooled { file, .. }: Spooled) {
        match self.spools.get_mut(&file) {
            Some(users @ 2..) => {
                *users -= 1;
                if place.private_bytes.is_some() {
                    self.journal.spent_lines.push(place);
                }
            }
            _ => self.journal.spent_spools(self.spools.remove(&file).map(|_| file)),
        }
    }
}
