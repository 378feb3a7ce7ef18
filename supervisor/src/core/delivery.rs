//! Handing each result of a turn to one reader: `join`, claims, and acknowledgements.

use std::collections::BTreeSet;

use subvisor_protocol::messages::Reply;
use subvisor_protocol::{Record, RunId, Scope, SessionName};

use super::calls::{MAX_RESULTS_IN_REPLY, Waiting};
use super::ledger::{Reader, Stage};
use super::storing::Then;
use super::{Caller, ConnId, Core, Debt, Row};

/// Beside results, a reply names only this many pending tasks, or a long join would be quadratic.
const PENDING_SHOWN: usize = 64;

impl Caller {
    fn reader(&self) -> Reader {
        Reader { call: self.call, process: self.process }
    }
}

impl Core {
    pub(super) fn incur_debt(&mut self, record: &Record) {
        if record.scope == Scope::Turn {
            self.ledger.insert(
                record.run_id(),
                Debt { session: record.session.clone(), reader: None, is_due: false },
            );
            self.journal.debt(record.run_id());
        }
    }

    pub(super) fn cancel_debt(&mut self, run: RunId) {
        if let Some(debt) = self.ledger.remove(run) {
            self.journal.debt(run);
            self.serve_joins(&debt.session);
            self.prune_soon();
        }
    }

    /// Sets a result aside for the caller, if it is the caller's to take and nobody else has.
    pub(super) fn claim(&mut self, caller: &Caller, run: RunId) {
        let started_it = || {
            self.tasks
                .get(&run.task)
                .is_some_and(|task| task.entry.plan.call.is_some_and(|(call, _)| call == caller.call))
        };
        let free = self.ledger.get(run).filter(|debt| debt.reader.is_none());
        if let Some(debt) = free.filter(|debt| debt.session == caller.own_session() || started_it()).cloned()
        {
            self.ledger.insert(run, Debt { reader: Some(caller.reader()), ..debt });
            self.journal.debt(run);
            if let Some(process) = caller.process {
                self.watch_process(process);
            }
        }
    }

    /// Offers again what these readers did not acknowledge.
    pub(super) fn release_claims(&mut self, of: impl Fn(&Reader) -> bool) {
        self.offer_again(self.ledger.claimed_by(of));
    }

    pub(super) fn give_back(&mut self, caller: &Caller, mut runs: Vec<RunId>) {
        runs.retain(|run| self.ledger.get(*run).is_some_and(|debt| debt.reader == Some(caller.reader())));
        self.offer_again(runs);
        self.reply(caller.conn, Reply::Done);
    }

    pub(super) fn settled(&self, caller: &Caller, runs: Vec<RunId>) -> BTreeSet<RunId> {
        let is_owed = |run| self.ledger.get(run).is_some_and(|debt| caller.sees(&debt.session));
        runs.into_iter().filter(|&run| !is_owed(run)).collect()
    }

    fn offer_again(&mut self, runs: Vec<RunId>) {
        let mut sessions = BTreeSet::new();
        for run in runs {
            let Some(debt) = self.ledger.remove(run) else { continue };
            sessions.insert(debt.session.clone());
            self.ledger.insert(run, Debt { reader: None, ..debt });
            self.journal.debt(run);
        }
        for session in &sessions {
            self.serve_joins(session);
        }
    }

    /// The run's end is stored, so all may know of it.
    pub(super) fn announce(&mut self, run: RunId) {
        let task = self.tasks.get_mut(&run.task).filter(|task| task.entry.record.run == run.run);
        let Some(end) = task.and_then(|task| task.end.as_mut()) else { return };
        end.announced = true;
        let session = end.task.record.session.clone();
        if let Some(debt) = self.ledger.remove(run) {
            self.ledger.insert(run, Debt { is_due: true, ..debt });
        }
        self.revise(run.task);
        // Watchers first: one that waits for this very task has the better claim.
        self.tell_watchers(run.task);
        self.serve_joins(&session);
    }

    pub(super) fn acknowledge(&mut self, caller: &Caller, runs: Vec<RunId>) {
        let own = caller.own_session();
        self.note_joining(&own);
        for run in runs {
            let debt = self.ledger.get(run);
            if debt.is_some_and(|debt| !debt.is_due) {
                continue;
            }
            let has_claim = debt.is_some_and(|debt| debt.reader == Some(caller.reader()));
            if has_claim || debt.is_some_and(|debt| debt.session == own) {
                self.cancel_debt(run);
            }
            let record = self
                .tasks
                .get_mut(&run.task)
                .and_then(|task| task.end.as_mut())
                .map(|end| &mut end.task.record);
            if let Some(record) = record.filter(|record| record.run == run.run) {
                record.delivered |= has_claim || record.session == own;
            }
            self.journal.delivered(run, (!has_claim).then(|| own.clone()));
        }
        self.journal.then(Then::Reply(caller.conn, Reply::Done));
    }

    pub(super) fn begin_join(&mut self, caller: &Caller, is_first_on_connection: bool) {
        // What an earlier supervisor set aside for this call may never have arrived.
        if is_first_on_connection && let Some(conn) = self.conns.get_mut(&caller.conn) {
            conn.to_repeat = self.ledger.claimed_by(|reader| *reader == caller.reader());
        }
        self.note_joining(&caller.own_session());
        self.joins.insert((caller.own_session(), caller.conn));
    }

    pub(super) fn joining(&self, session: &SessionName) -> Vec<ConnId> {
        let range = (session.clone(), ConnId(0))..=(session.clone(), ConnId(u64::MAX));
        self.joins.range(range).map(|(_, conn)| *conn).collect()
    }

    pub(super) fn serve_joins(&mut self, session: &SessionName) {
        for conn in self.joining(session) {
            self.serve_join(conn, None);
            self.serve_finish(conn);
        }
    }

    /// Answers a join if there is anything to give, or nothing left to wait for.
    pub(super) fn serve_join(&mut self, id: ConnId, rows: Option<Vec<Row>>) {
        let Some(conn) = self.conns.get_mut(&id) else { return };
        if conn.recalling || !matches!(conn.waiting, Some(Waiting::Join)) {
            return;
        }
        conn.to_repeat.retain(|run| {
            self.ledger.get(*run).is_some_and(|debt| debt.reader == Some(conn.caller.reader()))
        });
        let (caller, session, out_of_time) =
            (conn.caller.clone(), conn.caller.own_session(), conn.out_of_time);
        let offered = conn.to_repeat.iter().copied().chain(self.ledger.at(&session, Stage::Offered));
        let wanted: Vec<_> = offered.take(MAX_RESULTS_IN_REPLY).collect();
        if wanted.is_empty() && !out_of_time && self.ledger.at(&session, Stage::Unfinished).next().is_some() {
            return;
        }
        let Some(results) = self.gather(id, &wanted, rows) else { return };
        for run in &wanted[..results.len()] {
            self.claim(&caller, *run);
        }
        let Some(conn) = self.conns.get_mut(&id) else { return };
        conn.to_repeat.drain(..results.len().min(conn.to_repeat.len()));
        let later =
            self.ledger.at(&session, Stage::Offered).chain(self.ledger.at(&session, Stage::Unfinished));
        let shown = if results.is_empty() { usize::MAX } else { PENDING_SHOWN };
        let pending = conn.to_repeat.iter().copied().chain(later).take(shown).map(|run| run.task).collect();
        if results.is_empty() {
            return self.reply(id, Reply::Joined { results, pending });
        }
        self.reply_once_stored(id, Reply::Joined { results, pending });
    }
}
