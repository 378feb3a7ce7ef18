//! Sessions and their turns.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use subvisor_protocol::job::Verdict;
use subvisor_protocol::messages::{Reply, SessionInfo, TurnEnd};
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::text::quote;
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{CallId, Code, Error, Reason, Result, Scope, SessionName, TaskId};

use super::hosts::Hosted;
use super::ledger::Stage;
use super::{Caller, Core};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SessionState {
    pub turn: u64,
    pub opened_at: Timestamp,
    pub used_at: Timestamp,
    /// It ends when this process does.
    pub owner: Option<ProcessId>,
    /// Set for a session of MCP servers.
    pub hosted: Option<Hosted>,
    /// The host's name for the request that the turn answers.
    pub request: Option<String>,
    /// The calls to join that its parent has had since it last did.
    pub calls_to_join: u64,
    /// The call that ended the last turn, and what it cancelled, so that a resend ends no other.
    pub last_end: Option<(CallId, Vec<TaskId>)>,
    /// It has ended, and is only kept until its tasks have.
    pub closed: bool,
}

pub struct Session {
    pub state: SessionState,
    pub unfinished: BTreeSet<TaskId>,
}

pub(super) fn has_ended(name: &SessionName) -> Error {
    Code::UnknownSession
        .because(format!("no session {} is open; `subvisor session list` shows them", quote(name.as_str())))
}

impl Core {
    pub(super) fn is_open(&self, name: &SessionName) -> bool {
        self.sessions.get(name).is_some_and(|session| !session.state.closed)
    }

    pub(super) fn check_session_is_open(&self, name: &SessionName) -> Result<()> {
        match name.task() {
            Some(id) if self.tasks.get(&id).is_some_and(|task| task.entry.is_active()) => Ok(()),
            Some(id) => {
                Err(Code::NotPermitted.because(format!("{id} is ending, so nothing can start inside it")))
            }
            None if name.opens_on_use() || self.is_open(name) => Ok(()),
            None => Err(has_ended(name)),
        }
    }

    pub(super) fn open_session(&mut self, name: &SessionName) -> &mut Session {
        let now = self.now.wall;
        if !self.is_open(name) {
            self.journal.session(name.clone());
        }
        let state = SessionState { turn: 1, opened_at: now, ..SessionState::default() };
        let session =
            self.sessions.entry(name.clone()).or_insert(Session { state, unfinished: BTreeSet::new() });
        session.state.used_at = now;
        session.state.closed = false;
        session
    }

    pub(super) fn open_owned_session(&mut self, caller: &Caller) -> Result<Reply> {
        let name = caller.own_session();
        if caller.inside.is_none() && name.task().is_none() {
            let state = &mut self.open_session(&name).state;
            if let Some(other) = state.owner.filter(|&owner| Some(owner) != caller.process) {
                let name = quote(name.as_str());
                return Err(Code::Busy.because(format!(
                    "the session {name} belongs to pid {}; choose another name",
                    other.pid
                )));
            }
            state.owner = caller.process;
            if let Some(owner) = caller.process {
                self.watch_process(owner);
            }
            self.journal.session(name.clone());
        }
        Ok(Reply::Session(name))
    }

    pub(super) fn end_turn(&mut self, caller: &Caller) -> Result<Reply> {
        let needs_session = || {
            Code::InvalidInput.because("a turn belongs to a session; pass --session or set SUBVISOR_SESSION")
        };
        let name = caller.session.clone().ok_or_else(needs_session)?;
        self.check_session_is_open(&name)?;
        let state = &self.open_session(&name).state;
        let turn = state.turn;
        if let Some((_, cancelled)) = state.last_end.clone().filter(|(call, _)| *call == caller.call) {
            return Ok(Reply::TurnEnded(TurnEnd { turn: turn - 1, cancelled }));
        }
        let verdict = Reason::TurnEnded.because(format!("Turn {turn} of its session ended before it did."));
        let cancelled = self.cancel_tasks(&name, &verdict, Some(Scope::Turn));
        let state = &mut self.open_session(&name).state;
        state.turn = turn + 1;
        state.last_end = Some((caller.call, cancelled.clone()));
        state.calls_to_join = 0;
        self.journal.session(name);
        Ok(Reply::TurnEnded(TurnEnd { turn, cancelled }))
    }

    pub(super) fn end_session(
        &mut self,
        caller: &Caller,
        name: &SessionName,
        owner_died: bool,
    ) -> Result<Reply> {
        if caller.inside.is_some() || name.task().is_some() {
            return Err(
                Code::NotPermitted.because("a task's session ends with the task; use `turn end` or `stop`")
            );
        }
        if !caller.sees(name) || !self.is_open(name) && !caller.resent {
            return Err(has_ended(name));
        }
        let verdict = if owner_died {
            Reason::OwnerGone.because("The program that owned its session was killed.")
        } else {
            Reason::TurnEnded.because("Its session ended before it did.")
        };
        Ok(Reply::TurnEnded(self.close_session(name, &verdict)))
    }

    pub(super) fn close_session(&mut self, name: &SessionName, verdict: &Verdict) -> TurnEnd {
        let cancelled = self.cancel_tasks(name, verdict, None);
        let Some(session) = self.sessions.get_mut(name) else { return TurnEnd::default() };
        let turn = session.state.turn;
        session.state = SessionState {
            turn: turn + 1,
            closed: true,
            owner: None,
            hosted: None,
            calls_to_join: 0,
            ..session.state.clone()
        };
        self.journal.session(name.clone());
        if session.unfinished.is_empty() {
            self.forget_session(name);
        }
        TurnEnd { turn, cancelled }
    }

    /// Cancels the session's tasks of this scope, or all, and writes off what its turn was owed.
    fn cancel_tasks(&mut self, name: &SessionName, verdict: &Verdict, scope: Option<Scope>) -> Vec<TaskId> {
        self.write_off(name);
        let ids = self.sessions.get(name).into_iter().flat_map(|session| &session.unfinished).copied();
        let in_scope = |id: &TaskId| {
            self.tasks.get(id).is_some_and(|task| scope.is_none_or(|scope| task.entry.record.scope == scope))
        };
        ids.filter(in_scope)
            .collect::<Vec<_>>()
            .into_iter()
            .filter(|&id| self.stop(id, verdict, None))
            .collect()
    }

    fn write_off(&mut self, name: &SessionName) {
        self.dismiss_finishers(name);
        for run in self.ledger.all_of(name) {
            self.ledger.remove(run);
            self.journal.debt(run);
        }
        self.serve_joins(name);
        self.prune_soon();
    }

    pub(super) fn leave_session(&mut self, name: &SessionName, id: TaskId) {
        let Some(session) = self.sessions.get_mut(name) else { return };
        session.unfinished.remove(&id);
        if session.state.closed && session.unfinished.is_empty() {
            self.forget_session(name);
        }
    }

    pub(super) fn forget_session(&mut self, name: &SessionName) {
        self.write_off(name);
        self.sessions.remove(name);
        self.journal.session(name.clone());
    }

    pub(super) fn list_sessions(&self, caller: &Caller) -> Vec<SessionInfo> {
        let open = self.sessions.iter().filter(|(name, session)| caller.sees(name) && !session.state.closed);
        open.map(|(name, Session { state, unfinished })| SessionInfo {
            name: name.clone(),
            turn: state.turn,
            owner_pid: state.owner.or(state.hosted.as_ref().and_then(Hosted::host)).map(|owner| owner.pid),
            opened_at: state.opened_at,
            unfinished: unfinished.len() as u64,
            undelivered: self
                .ledger
                .at(name, Stage::Offered)
                .chain(self.ledger.at(name, Stage::Claimed))
                .count() as u64,
        })
        .collect()
    }
}
