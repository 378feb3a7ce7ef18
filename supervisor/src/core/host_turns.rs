//! Where a host's turn ends: at a final answer once it is owed nothing or its parent will not join,
//! or else at the next request.

use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::{Reply, Standing, TurnEnd};
use subvisor_protocol::{Result, Scope, SessionName};

use super::calls::Waiting;
use super::ledger::Stage;
use super::{Caller, ConnId, Core};

impl Core {
    pub(super) fn standing(&self, name: &SessionName) -> Standing {
        let Some(session) = self.sessions.get(name) else { return Standing::default() };
        let records = session.unfinished.iter().filter_map(|id| Some(&self.tasks.get(id)?.entry.record));
        Standing {
            turn: session.state.turn,
            ready: self.ledger.at(name, Stage::Offered).collect(),
            awaited: self.ledger.at(name, Stage::Unfinished).collect(),
            lasting: records
                .filter(|record| record.scope == Scope::Session)
                .map(|record| record.run_id())
                .collect(),
        }
    }

    /// The parent has asked for its results, so it has ignored nothing.
    pub(super) fn note_joining(&mut self, name: &SessionName) {
        if self
            .sessions
            .get_mut(name)
            .is_some_and(|session| std::mem::take(&mut session.state.calls_to_join) > 0)
        {
            self.journal.session(name.clone());
        }
    }

    /// Whether this is another request than the last.
    pub(super) fn note_request(&mut self, name: &SessionName, id: Option<String>) -> bool {
        let Some(noted) = self.sessions.get_mut(name).map(|session| &mut session.state.request) else {
            return false;
        };
        let is_new = id.is_none() || *noted != id;
        if is_new {
            *noted = id;
            self.journal.session(name.clone());
        }
        is_new
    }

    pub(super) fn begin_request(&mut self, caller: &Caller, id: Option<String>) -> Result<()> {
        if self.note_request(&caller.own_session(), id) {
            self.end_turn(caller)?;
        }
        self.reply_once_stored(caller.conn, Reply::Done);
        Ok(())
    }

    /// The turn is ending by other means. A hook that outlived an interrupt must not end the next.
    pub(super) fn dismiss_finishers(&mut self, name: &SessionName) {
        let turn = self.sessions.get(name).map_or(0, |session| session.state.turn);
        for id in self.joining(name) {
            if self.conns.get(&id).is_some_and(|conn| matches!(conn.waiting, Some(Waiting::Finish))) {
                self.reply(id, Reply::TurnEnded(TurnEnd { turn, cancelled: Vec::new() }));
            }
        }
    }

    pub(super) fn serve_finish(&mut self, id: ConnId) {
        let Some(conn) = self.conns.get(&id).filter(|conn| matches!(conn.waiting, Some(Waiting::Finish)))
        else {
            return;
        };
        let (caller, name, out_of_time) = (conn.caller.clone(), conn.caller.own_session(), conn.out_of_time);
        let has = |stage| self.ledger.at(&name, stage).next().is_some();
        // A claimed result is about to be acknowledged, or else offered again.
        let (is_ready, is_coming) = (has(Stage::Offered), has(Stage::Unfinished) || has(Stage::Claimed));
        let most = self.settings.limits.cap(Key::MaxJoinRounds);
        match self.sessions.get_mut(&name).map(|session| &mut session.state.calls_to_join) {
            Some(calls) if (is_ready || is_coming) && *calls < most => {
                if is_ready || out_of_time {
                    *calls += 1;
                    self.journal.session(name.clone());
                    self.reply_once_stored(id, Reply::Standing(self.standing(&name)));
                }
            }
            _ => {
                // It is no longer among those whom the turn's end dismisses.
                self.joins.remove(&(name, id));
                self.wait(id, Waiting::Elsewhere, None);
                let reply = self.end_turn(&caller).unwrap_or_else(Reply::Refused);
                self.reply_once_stored(id, reply);
            }
        }
    }
}
