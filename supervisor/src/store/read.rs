//! Reading runs and events.

use subvisor_protocol::messages::Target;
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{Event, Record, Result, RunId, SessionName, Status, TaskId};

use super::Store;
use super::columns::{self, ENTRY, Json, RECORD, Run};
use crate::core::{Entry, MAX_REPLY_BYTES, Query, Row};

const EVENTS_IN_A_PAGE: i64 = 2000;
/// Enough to show that a prefix is ambiguous, and between what.
const MATCHES_SHOWN: i64 = 4;

const OF_SESSION: &str = "session = ?3 AND session <> 'default'";

/// A page of the tasks whose latest run has ended.
pub struct Listing {
    pub session: Option<SessionName>,
    pub statuses: Vec<Status>,
    pub ended_since: Option<Timestamp>,
    pub after: Option<TaskId>,
    pub limit: usize,
}

impl Store {
    pub fn recall(&mut self, query: &Query) -> Result<Vec<Row>> {
        self.attempt(|store| {
            let (mut rows, mut bytes) = (Vec::new(), 0);
            for &target in &query.targets {
                let row = store.find(target, query.with_results)?;
                bytes += row.as_ref().and_then(|row| row.result.as_ref()).map_or(0, |result| result.text.len());
                rows.extend(row);
                if bytes >= MAX_REPLY_BYTES {
                    break;
                }
            }
            if let Some(call) = query.call {
                rows.extend(store.select(&format!("SELECT {ENTRY} FROM runs WHERE call = ?"), [call.0], columns::row)?);
            }
            let by_key = format!(
                "SELECT {ENTRY} FROM runs WHERE session = ? AND key = ? AND latest AND status = 'completed' ORDER BY run DESC LIMIT 1"
            );
            for (session, key) in &query.keys {
                rows.extend(store.select(&by_key, (session.as_str(), key), columns::row)?);
            }
            Ok(rows)
        })
    }

    pub fn row(&mut self, target: Target) -> Result<Option<Row>> {
        self.attempt(|store| store.find(target, true))
    }

    pub(super) fn unfinished(&self) -> rusqlite::Result<Vec<Entry>> {
        let sql = format!("SELECT {ENTRY} FROM runs WHERE ended_at IS NULL");
        self.select(&sql, [], |row| columns::row(row).map(|row| row.entry))
    }

    fn find(&self, target: Target, with_result: bool) -> rusqlite::Result<Option<Row>> {
        let exactly = |run| (Run(RunId { task: target.task, run }), Run(RunId { task: target.task, run }));
        let result = if with_result { ", result" } else { "" };
        let sql =
            format!("SELECT {ENTRY}{result} FROM runs WHERE run BETWEEN ? AND ? ORDER BY run DESC LIMIT 1");
        Ok(self.select(&sql, target.run.map_or(Run::span(target.task), exactly), columns::row)?.pop())
    }

    pub fn count_keys(&mut self, session: &SessionName) -> Result<usize> {
        let sql = "SELECT count(*) FROM runs WHERE session = ? AND key IS NOT NULL";
        let count: Option<i64> = self.attempt(|store| store.scalar(sql, [session.as_str()]))?;
        Ok(count.unwrap_or_default() as usize)
    }

    /// A few of the ids that begin with `prefix`.
    pub fn beginning_with(&mut self, prefix: &str, session: Option<&SessionName>) -> Result<Vec<TaskId>> {
        let sql = "SELECT run FROM runs WHERE task >= ?1 AND task < ?1 || '~' AND latest AND session = coalesce(?2, session) LIMIT ?3";
        let params = (prefix, session.map(SessionName::as_str), MATCHES_SHOWN);
        self.attempt(|store| store.select(sql, params, |row| Ok(row.get::<_, Run>(0)?.0.task)))
    }

    pub fn list(&mut self, listing: &Listing) -> Result<Vec<Record>> {
        self.attempt(|store| {
            let since = listing.ended_since.map_or(0, |since| since.0 as i64);
            // Recent tasks are the last rows, so the scan can skip the history before them.
            let first_recent = "SELECT min(run) FROM runs INDEXED BY runs_by_end WHERE ended_at >= ?";
            let from = match (listing.after, listing.ended_since) {
                (Some(after), _) => Some(Run::span(after).1),
                (None, Some(_)) => store.scalar(first_recent, [since])?,
                (None, None) => Some(Run::span(TaskId(0)).0),
            };
            let (index, of_session) = match is_indexed(listing.session.as_ref()) {
                true => ("INDEXED BY runs_by_session", OF_SESSION),
                false => ("NOT INDEXED", "session = coalesce(?3, session)"),
            };
            let sql = format!(
                "SELECT run, delivered FROM runs {index} WHERE run >= ?1 AND ended_at >= ?2 AND latest
                 AND {of_session} AND (?4 = '[]' OR instr(?4, status)) ORDER BY run LIMIT ?5"
            );
            let one = format!("SELECT {RECORD} FROM runs WHERE run = ?");
            let session = listing.session.as_ref().map(SessionName::as_str);
            store.select(&sql, (from, since, session, Json(&listing.statuses), listing.limit as i64), |row| {
                let (Run(run), delivered) = row.try_into()?;
                let record = match store.recent.get(&run) {
                    Some(record) => record.clone(),
                    None => store.db.prepare_cached(&one)?.query_row([Run(run)], columns::record)?,
                };
                Ok(Record { delivered, ..record })
            })
        })
    }

    /// A page of the events after `after`, and the number of the last one that was looked at.
    pub fn events(
        &mut self,
        task: Option<TaskId>,
        session: Option<&SessionName>,
        after: u64,
    ) -> Result<(Vec<Event>, u64)> {
        let after = after.min(i64::MAX as u64) as i64;
        let events = self.attempt(|store| match task.map(Run::span) {
            Some((first, last)) => {
                let sql = "SELECT * FROM events INDEXED BY events_by_run WHERE run BETWEEN ? AND ? AND seq > ? ORDER BY seq LIMIT ?";
                store.select(sql, (first, last, after, EVENTS_IN_A_PAGE), event)
            }
            // From the beginning, it is quicker to go by the session's runs than through everybody's events.
            None if is_indexed(session) && after == 0 => {
                let sql = format!("SELECT * FROM events INDEXED BY events_by_run WHERE run IN (SELECT run FROM runs INDEXED BY runs_by_session WHERE {OF_SESSION}) AND seq > ?1 ORDER BY seq LIMIT ?2");
                store.select(&sql, (after, EVENTS_IN_A_PAGE, session.map(SessionName::as_str)), event)
            }
            None => {
                let sql = "SELECT * FROM events WHERE seq > ?1
                           AND (?2 IS NULL OR ?2 = (SELECT session FROM runs WHERE run = events.run)) ORDER BY seq LIMIT ?3";
                store.select(sql, (after, session.map(SessionName::as_str), EVENTS_IN_A_PAGE), event)
            }
        })?;
        Ok((events, self.next_event - 1))
    }

    pub fn timeline(&mut self, run: RunId) -> Result<Vec<Event>> {
        let sql = "SELECT * FROM events WHERE run = ? AND NOT is_transcript ORDER BY seq LIMIT ?";
        self.attempt(|store| store.select(sql, (Run(run), EVENTS_IN_A_PAGE), event))
    }

    /// The latest of the tasks that ended after an event, or else a time, and the number of the last event.
    pub fn lately_ended(
        &mut self,
        after_event: Option<u64>,
        since: Option<Timestamp>,
        session: Option<&SessionName>,
        most: usize,
    ) -> Result<(Vec<Entry>, u64)> {
        let (condition, from) = match after_event {
            Some(seq) => (
                "NOT INDEXED WHERE run IN (SELECT run FROM events NOT INDEXED WHERE seq > ?1 AND NOT is_transcript) AND ended_at > 0",
                seq,
            ),
            None => ("INDEXED BY runs_by_end WHERE ended_at >= ?1", since.unwrap_or_default().0),
        };
        let sql = format!(
            "SELECT {ENTRY} FROM runs {condition} AND latest AND session = coalesce(?2, session) ORDER BY ended_at DESC LIMIT ?3"
        );
        let params = (from.min(i64::MAX as u64) as i64, session.map(SessionName::as_str), most as i64);
        let entries =
            self.attempt(|store| store.select(&sql, params, |row| columns::row(row).map(|row| row.entry)))?;
        Ok((entries, self.next_event - 1))
    }
}

/// The operator's tasks are spared that index.
fn is_indexed(session: Option<&SessionName>) -> bool {
    session.is_some_and(|name| *name != SessionName::default())
}

fn event(row: &rusqlite::Row) -> rusqlite::Result<Event> {
    let (seq, at, Run(run), Json(kind)): (i64, i64, _, _) = row.try_into()?;
    Ok(Event { seq: seq as u64, at: Timestamp(at as u64), run, kind })
}
