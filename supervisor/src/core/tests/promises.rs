//! The five promises, checked against what really happened in the simulated world.

use std::collections::{BTreeMap, BTreeSet};

use subvisor_protocol::job::{AttemptId, Job, WorkerId};
use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::{Control, Reply};
use subvisor_protocol::{CallId, Record, RunId, Scope, SessionName, Status, Task};

use super::clients::Errand;
use super::workers::Phase;
use super::world::World;
use crate::core::{Answer, Ask, Changes, Grave, Row, State};

#[derive(Default)]
pub struct Facts {
    /// Programs that did their job.
    pub succeeded: BTreeSet<RunId>,
    /// Workers that were killed or frozen, or whose link was broken.
    pub harmed: BTreeSet<WorkerId>,
    /// From then on, an end may be announced that a crash takes back.
    pub disk_was_full: bool,
    started: BTreeSet<AttemptId>,
    accepted: BTreeSet<RunId>,
    run_of_call: BTreeMap<(CallId, usize), RunId>,
    /// Stops that this supervisor has accepted.
    stopped: BTreeSet<RunId>,
    /// The client that a join last gave each result to.
    readers: BTreeMap<RunId, usize>,
    acknowledged: BTreeSet<RunId>,
    /// The latest turn of each session whose end was confirmed, and that as it stood when each join began.
    ended_turns: BTreeMap<SessionName, u64>,
    ended_before_join: BTreeMap<usize, u64>,
}

impl World {
    fn is_terminal_on_disk(&self, run: RunId) -> bool {
        self.disk.rows.get(&run).is_some_and(|row| row.entry.record.status.is_terminal())
    }

    pub fn note_crash(&mut self) {
        self.facts.stopped.clear();
    }

    pub fn note_question(&mut self, number: usize, ask: &Ask) {
        let caller = &self.clients[number].caller;
        match ask {
            Ask::Control(Control::Stop { targets: Some(ids), .. }, _) => {
                let tasks =
                    ids.iter().filter_map(|id| self.core.tasks.get(id)).filter(|task| task.end.is_none());
                let records =
                    tasks.map(|task| &task.entry.record).filter(|record| caller.sees(&record.session));
                self.facts.stopped.extend(records.map(Record::run_id));
            }
            Ask::Control(Control::Join { .. }, _) => {
                let ended = self.facts.ended_turns.get(&caller.own_session()).copied().unwrap_or(0);
                self.facts.ended_before_join.entry(number).or_insert(ended);
            }
            _ => {}
        }
    }

    /// No repeat: an attempt starts once, and only when the store knows who has it.
    pub fn check_start(&mut self, worker: WorkerId, job: &Job) {
        assert!(self.facts.started.insert(job.id), "{:?} started twice", job.id);
        let holder =
            self.disk.rows.get(&job.id.run).and_then(|row| row.entry.attempt()).map(|held| held.worker);
        assert_eq!(holder, Some(worker), "{:?} started before the store knew its worker", job.id);
    }

    /// No bystander: a healthy worker is never killed.
    pub fn check_burial(&self, grave: &Grave) {
        let is_healthy = self.workers[&grave.worker].alive && !self.facts.harmed.contains(&grave.worker);
        assert!(!is_healthy, "the healthy worker of {:?} was killed", grave.attempt);
    }

    pub fn check_commit(&mut self, changes: &Changes) {
        self.facts.disk_was_full |= self.disk.is_full;
        for Row { entry, result } in &changes.rows {
            let (record, run) = (&entry.record, entry.record.run_id());
            let before = self.disk.rows.get(&run).map(|row| &row.entry.record);
            assert!(!self.is_terminal_on_disk(run), "{run:?} was changed after its end was stored");
            assert_eq!(record.status.is_terminal(), result.is_some());
            if record.status.is_terminal() {
                self.check_end(record);
                let was_stopping = before.filter(|before| before.status == Status::Stopping);
                assert!(
                    was_stopping.is_none_or(|before| before.reason == record.reason),
                    "{run:?} forgot its stop"
                );
            }
            if !self.disk.is_full {
                let first = *self.facts.run_of_call.entry(entry.plan.call.unwrap()).or_insert(run);
                assert_eq!(first, run, "one call started its task twice");
            }
        }
    }

    /// No survivor, and a true reason.
    fn check_end(&self, record: &Record) {
        let run = record.run_id();
        let holders =
            self.workers.values().filter(|worker| worker.job().is_some_and(|job| job.id.run == run));
        assert!(!holders.into_iter().any(|worker| worker.has_tree()), "{run:?} ended while its tree lived");
        let is_current = self.core.tasks.get(&record.id).is_some_and(|task| task.entry.record.run == run.run);
        let child = self
            .core
            .tasks
            .values()
            .find(|task| task.entry.record.parent == Some(record.id) && task.end.is_none());
        assert!(!is_current || child.is_none(), "{run:?} ended before a task nested in it");
        if record.status == Status::Completed {
            assert!(self.facts.succeeded.contains(&run), "{run:?} completed, but its program did not");
            assert!(!self.facts.stopped.contains(&run), "{run:?} completed after a stop was accepted");
        }
    }

    /// No loss: nothing is announced before it is stored.
    pub fn check_answer(&mut self, answer: &Answer) {
        match answer {
            Answer::Reply(Reply::Accepted(accepted)) => {
                for run in accepted.iter().map(|each| each.run) {
                    assert!(self.disk.rows.contains_key(&run), "{run:?} was accepted before it was stored");
                    self.facts.accepted.insert(run);
                }
            }
            Answer::Reply(Reply::Tasks(tasks) | Reply::Joined { results: tasks, .. }) => {
                for Task { record, result } in tasks.iter().filter(|task| task.record.status.is_terminal()) {
                    let stored = self
                        .disk
                        .rows
                        .get(&record.run_id())
                        .map(|row| (row.entry.record.reason, &row.result));
                    assert!(
                        self.facts.disk_was_full || stored == Some((record.reason, result)),
                        "{record:?} was announced, not stored"
                    );
                }
            }
            _ => {}
        }
    }

    /// No repeat: one reader for each result, in the result's own turn.
    pub fn check_reception(&mut self, number: usize, reply: &Reply) {
        let client = &self.clients[number];
        match (reply, &client.errand) {
            _ if self.facts.disk_was_full => {}
            (Reply::Joined { results, .. }, _) => {
                for record in results.iter().map(|task| &task.record) {
                    let run = record.run_id();
                    assert_eq!((&record.session, record.scope), (&client.caller.own_session(), Scope::Turn));
                    assert!(
                        record.turn > self.facts.ended_before_join[&number],
                        "{run:?} reached a later turn"
                    );
                    assert!(!self.facts.acknowledged.contains(&run), "{run:?} was delivered again");
                    let other =
                        self.facts.readers.insert(run, number).map(|other| self.clients[other].process());
                    assert!(
                        other.is_none_or(|other| self.dead.contains(&other)),
                        "two living readers got {run:?}"
                    );
                }
            }
            (Reply::Done, Errand::Control(Control::Join { .. })) => {
                self.facts.acknowledged.extend(&client.unacknowledged)
            }
            (Reply::TurnEnded(end), Errand::Control(Control::EndTurn)) if client.caller.inside.is_none() => {
                let ended = self.facts.ended_turns.entry(client.caller.own_session()).or_default();
                *ended = end.turn.max(*ended);
                for row in end.cancelled.iter().filter_map(|&id| self.disk.find(id.into())) {
                    let record = &row.entry.record;
                    assert!(
                        record.turn > end.turn
                            || record.status >= Status::Stopping
                            || matches!(row.entry.state, State::Closing { .. }),
                        "{record:?}"
                    );
                }
            }
            _ => {}
        }
    }

    /// Bounded: every slot belongs to a task, and only a nested task may exceed the limit.
    pub fn check_core(&self) {
        let core = &self.core;
        let with_slot = || core.tasks.values().filter(|task| task.slot.is_some());
        assert_eq!(core.queue.slots.count(|_| true), with_slot().count() as u64, "a slot has leaked");
        assert!(with_slot().all(|task| task.end.is_none()), "an ended task holds a slot");
        let top_level =
            with_slot().filter(|task| task.entry.record.parent.is_none() && task.entry.attempt().is_some());
        assert!(top_level.count() as u64 <= core.settings.limits.cap(Key::MaxRunning), "too many tasks run");
    }

    /// No silence, once all faults have ceased and every program has exited.
    pub fn check_rest(&self) {
        for run in &self.facts.accepted {
            assert!(
                self.is_terminal_on_disk(*run),
                "{run:?} was accepted and never ended: {:?}",
                self.entry((*run).into())
            );
        }
        for client in &self.clients {
            assert!(client.is_done, "a client waits for ever: {:?}", client.errand);
        }
        let (core, disk) = (&self.core, &self.disk);
        let in_memory = [
            core.tasks.len(),
            core.keys.len(),
            core.batches.len(),
            core.spools.len(),
            core.conns.len(),
            core.joins.len(),
        ];
        assert_eq!(in_memory, [0; 6], "tasks, keys, batches, spools, connections and joins that are left");
        assert_eq!(
            [core.queue.len() as usize, disk.spools.len(), disk.batches.len(), disk.debts.len()],
            [0; 4],
            "queued tasks, spools, batches and debts that are left"
        );
        assert!(disk.sessions.keys().all(|name| name.task().is_none()), "a task's session has outlived it");
        let living = || self.workers.values().filter(|worker| worker.alive);
        assert!(
            living().all(|worker| matches!(worker.phase, Phase::Idle)) && living().count() <= 4,
            "workers are left"
        );
        for record in
            disk.rows.values().map(|row| &row.entry.record).filter(|record| record.scope == Scope::Turn)
        {
            let session =
                disk.sessions.get(&record.session).filter(|session| session.opened_at <= record.queued_at);
            let is_owed = session.is_some_and(|session| session.turn == record.turn)
                && record.session.opens_on_use()
                && record.session.as_str() != "ended";
            assert!(!is_owed || record.delivered || self.facts.disk_was_full, "{record:?} was never offered");
        }
    }
}
