//! Committing the core's changes.

use std::fs;
use std::time::Duration;

use rusqlite::params;
use subvisor_protocol::{Result, SessionName, os};

use super::Store;
use super::columns::{Json, Run};
use crate::core::{Changes, Entry, Row};

const RECENT: usize = 2000;

impl Store {
    /// Gives the number of the latest event.
    pub fn commit(&mut self, changes: &Changes) -> Result<u64> {
        let outcome = self.change(|store| store.apply(changes));
        // After the commit, or a crash in between would leave a queued task with no spool.
        for line in &changes.spent_lines {
            let _ = subvisor_worker::spool::blank(&self.home, *line);
        }
        for spool in &changes.spent_spools {
            let _ = fs::remove_file(self.home.spool(*spool));
        }
        outcome?;
        for record in
            changes.rows.iter().map(|row| &row.entry.record).filter(|record| record.status.is_terminal())
        {
            self.conversations.forget(record.id);
            self.recent.insert(record.run_id(), record.clone());
            if self.recent.len() > RECENT {
                self.recent.pop_first();
            }
        }
        for worker in &changes.buried {
            let _ = fs::remove_file(self.home.ending(*worker));
        }
        Ok(self.next_event - 1)
    }

    pub fn remember_standstill(&mut self, left_out: Duration) -> Result<()> {
        self.change(|store| store.set_meta("left_out", left_out))
    }

    fn apply(&mut self, changes: &Changes) -> rusqlite::Result<()> {
        for row in &changes.rows {
            self.put(row)?;
        }
        for (at, run, kind) in &changes.events {
            self.execute(
                "INSERT INTO events VALUES (?, ?, ?, ?, ?)",
                (self.next_event as i64, at.0 as i64, Run(*run), Json(kind), kind.is_transcript()),
            )?;
            self.next_event += 1;
        }
        for (run, only_of) in &changes.delivered {
            let sql = "UPDATE runs SET delivered = 1 WHERE run = ?1 AND ended_at NOT NULL AND session = coalesce(?2, session)";
            self.execute(sql, (Run(*run), only_of.as_ref().map(SessionName::as_str)))?;
        }
        for (run, debt) in &changes.debts {
            self.put_or_remove(("debts", "run"), Run(*run), debt.as_ref())?;
        }
        for (name, state) in &changes.sessions {
            self.put_or_remove(("sessions", "name"), name.as_str(), state.as_ref())?;
        }
        for (call, state) in &changes.batches {
            self.put_or_remove(("batches", "call"), call.0, state.as_ref())?;
        }
        if self.from_earlier_boot.take_if(|left| left.is_empty()).is_some() {
            self.set_meta("boot", os::boot_id().ok())?;
            self.set_meta("left_out", Duration::ZERO)?;
        }
        Ok(())
    }

    fn put(&mut self, Row { entry: Entry { record, plan, state }, result }: &Row) -> rusqlite::Result<()> {
        let run = record.run_id();
        // Logs count toward the store's size from the end of their run, when they may be removed.
        let log_bytes = if record.status.is_terminal() { plan.log_bytes } else { 0 };
        self.execute(
            "INSERT INTO runs (run, task, session, status, ended_at, call, key, log_bytes, record, plan, state, result)
             VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)
             ON CONFLICT DO UPDATE SET status = ?4, ended_at = ?5, log_bytes = ?8, record = ?9, plan = ?10, state = ?11, result = ?12",
            params![
                Run(run),
                record.id.to_string(),
                record.session.as_str(),
                record.status.to_string(),
                record.ended_at.map(|at| at.0 as i64),
                plan.call.map(|(call, _)| call.0),
                record.key,
                log_bytes as i64,
                Json(record),
                Json(plan),
                Json(state),
                result.as_ref().map(Json),
            ],
        )?;
        if record.run > 1 {
            self.execute("UPDATE runs SET latest = 0 WHERE run = ? - 1 AND latest", [Run(run)])?;
        }
        if let Some(left) = self.from_earlier_boot.as_mut().filter(|_| record.status.is_terminal()) {
            left.remove(&run);
        }
        self.log_bytes += log_bytes;
        self.next_id = self.next_id.max(record.id.next());
        Ok(())
    }

    fn put_or_remove(
        &self,
        (table, column): (&str, &str),
        key: impl rusqlite::ToSql,
        value: Option<impl serde::Serialize>,
    ) -> rusqlite::Result<usize> {
        match value {
            Some(value) => {
                self.execute(&format!("INSERT OR REPLACE INTO {table} VALUES (?, ?)"), (key, Json(value)))
            }
            None => self.execute(&format!("DELETE FROM {table} WHERE {column} = ?"), [key]),
        }
    }
}
