//! Making a task of a draft that was admitted, and putting it into the core's indexes.

use subvisor_protocol::job::{Source, Spooled};
use subvisor_protocol::{EventKind, Kind, Record, RunId, SessionName, Status, TaskResult, Usage};

use super::task::Live;
use super::{Admission, Caller, Core, Draft, Entry, State};

impl Core {
    /// `index` is the draft's place in its call.
    pub(super) fn create(
        &mut self,
        caller: &Caller,
        admission: &mut Admission,
        mut draft: Draft,
        index: usize,
    ) -> RunId {
        let run = match draft.continues {
            Some(earlier) => RunId { run: earlier.run + 1, ..earlier },
            None => RunId { task: self.next_id, run: 1 },
        };
        self.next_id = self.next_id.max(run.task.next());
        draft.plan.spool = draft.place();
        let plan = &mut draft.plan;
        plan.call = Some((caller.call, index));
        plan.in_batch = admission.batch.is_some();
        plan.owner = caller.process.filter(|_| admission.foreground && !admission.is_tool_call);
        plan.needs_streams = !admission.streams.is_empty();
        plan.queued = self.now.tick;

        self.journal.event(self.now.wall, run, EventKind::Queued {});
        for message in draft.warnings.drain(..) {
            self.journal.event(self.now.wall, run, EventKind::Warning { message });
        }
        let (entry, source) = self.pending_entry(run, admission.session.clone(), draft);
        self.count_descendant(&entry.record);
        self.incur_debt(&entry.record);
        self.enrol(Live { streams: std::mem::take(&mut admission.streams), ..Live::new(entry) });
        self.journal.task(run.task);
        match source {
            Source::Spooled(_) => self.enqueue(run.task),
            // It was admitted unspooled only because a slot and a worker are free.
            inline => {
                self.occupy(run.task);
                self.assign(run.task, inline);
            }
        }
        run
    }

    /// Opens the session, whose turn the run belongs to.
    fn pending_entry(&mut self, run: RunId, session: SessionName, draft: Draft) -> (Entry, Source) {
        let Draft { description, key, cwd, scope, plan, source, .. } = draft;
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
        let state = State::Pending { since: self.now.tick, not_before: None, earlier: TaskResult::default() };
        (Entry { record, plan, state }, source)
    }

    fn count_descendant(&mut self, record: &Record) {
        let Some(parent) = record.parent else { return };
        for ancestor in self.chain(parent) {
            if let Some(task) = self.tasks.get_mut(&ancestor) {
                task.entry.plan.descendants += 1;
            }
            self.journal.task(ancestor);
        }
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
