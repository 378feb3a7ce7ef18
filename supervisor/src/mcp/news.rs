//! The line at the end of each reply that names the tasks which have ended since the last.

use std::collections::{BTreeSet, HashMap};
use std::sync::Mutex;

use subvisor_protocol::messages::Standing;
use subvisor_protocol::{Client, Record, Result, RunId, Scope, SessionName};

use super::MOST_NAMED;

#[derive(Default)]
pub struct News(Mutex<HashMap<SessionName, Known>>);

#[derive(Default)]
struct Known {
    /// Unfinished when last seen, or ended and not named yet.
    followed: BTreeSet<RunId>,
    /// Named, and still waiting to be joined.
    named: BTreeSet<RunId>,
}

impl News {
    fn with<T: Default>(&self, session: &SessionName, change: impl FnOnce(&mut Known) -> T) -> T {
        self.0.lock().map(|mut all| change(all.entry(session.clone()).or_default())).unwrap_or_default()
    }

    /// `started` is a run that the reply speaks of as unfinished, and `told` those whose ends it gives.
    pub async fn since_last(
        &self,
        client: &Client,
        session: &SessionName,
        started: Option<RunId>,
        told: &[RunId],
    ) -> Result<String> {
        let Standing { turn, ready, awaited, lasting } = client.standing().await?;
        let unfinished: BTreeSet<_> = awaited.into_iter().chain(lasting).collect();
        let ended: Vec<_> = self.with(session, |Known { followed, named }| {
            let ready: BTreeSet<_> = ready.into_iter().collect();
            followed.extend(unfinished.iter().chain(ready.difference(named)).chain(&started));
            followed.retain(|run| !told.contains(run));
            let ended: Vec<_> =
                followed.extract_if(.., |run| !unfinished.contains(run)).take(MOST_NAMED).collect();
            named.retain(|run| ready.contains(run));
            named.extend(&ended);
            ended
        });
        let mut lines = Vec::new();
        for run in ended {
            let Ok(record) = client.show(run).await.map(|detail| detail.task.record) else { continue };
            if !record.status.is_terminal() {
                self.with(session, |known| known.followed.insert(run));
            } else if !record.delivered && (record.turn == turn || record.scope == Scope::Session) {
                lines.push(outcome(&record));
            }
        }
        Ok(match lines.is_empty() {
            true => String::new(),
            false => {
                format!("\n\nEnded since the last call: {}. task_wait gives a result.", lines.join(", "))
            }
        })
    }
}

/// "t-k3f9q2 failed (exit)", with none of the task's own text.
pub fn outcome(Record { id, status, reason, .. }: &Record) -> String {
    format!("{id} {status}{}", reason.map(|reason| format!(" ({reason})")).unwrap_or_default())
}
