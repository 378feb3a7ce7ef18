//! Keeping the store within its age and size.

use std::fs;

use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{Result, RunId};
use subvisor_worker::output::Stream;

use super::Store;
use super::columns::{Json, Run};
use crate::core::{Prune, Pruned};

/// One round does this much at most, as commits wait behind it.
const ROUND: i64 = 200;
const NOT_KEPT: &str = "task NOT IN (SELECT value FROM json_each(?1))";
/// A turn is owed this run, or an earlier one of its task. The shifts clear a [`Run`]'s number.
const OWED: &str = "EXISTS (SELECT 1 FROM debts WHERE debts.run BETWEEN runs.run >> 24 << 24 AND runs.run)";

impl Store {
    pub fn prune(&mut self, order: &Prune) -> Result<Pruned> {
        self.attempt(Self::remove_stray_end_files)?;
        self.conversations.survey(&self.home);
        let keep = Json(&order.keep);
        let oldest_tasks = |condition: &str| {
            format!(
                "SELECT run FROM runs INDEXED BY runs_by_end WHERE {condition} AND latest AND {NOT_KEPT} ORDER BY ended_at LIMIT {ROUND}"
            )
        };
        let run = |row: &rusqlite::Row| Ok(row.get::<_, Run>(0)?.0);

        let before = order.ended_before.map(|before| before.0 as i64);
        let expired =
            self.attempt(|store| store.select(&oldest_tasks("ended_at < ?2"), (&keep, before), run))?;
        let mut pruned = Pruned {
            unfinished: !expired.is_empty(),
            removed: self.remove_tasks(&expired, None)?,
            oldest: None,
        };

        // Logs go before records, and what has been delivered before what is owed.
        for condition in [format!("NOT {OWED}"), OWED.into()] {
            if !pruned.unfinished && self.attempt(Self::size)? > order.max_bytes {
                let sql = format!(
                    "SELECT run, log_bytes, latest FROM runs INDEXED BY runs_with_logs
                     WHERE log_bytes > 0 AND {condition} AND {NOT_KEPT} ORDER BY ended_at LIMIT {ROUND}"
                );
                let logs = self.attempt(|store| {
                    store.select(&sql, [&keep], |row| {
                        Ok((run(row)?, row.get::<_, i64>(1)? as u64, row.get(2)?))
                    })
                })?;
                pruned.unfinished = !logs.is_empty();
                self.remove_logs(&logs, order.max_bytes)?;
            }
        }
        if !pruned.unfinished && self.attempt(Self::size)? > order.max_bytes {
            let spare = self.attempt(|store| {
                store.select(&oldest_tasks(&format!("ended_at > 0 AND NOT {OWED}")), [&keep], run)
            })?;
            pruned.unfinished = !spare.is_empty();
            pruned.removed = self.remove_tasks(&spare, Some(order.max_bytes))?;
        }
        let oldest = "SELECT ended_at FROM runs WHERE ended_at > 0 AND latest ORDER BY ended_at LIMIT 1";
        pruned.oldest = self.attempt(|store| store.scalar::<i64>(oldest, []))?.map(|at| Timestamp(at as u64));
        Ok(pruned)
    }

    fn size(&mut self) -> rusqlite::Result<u64> {
        let sql = "SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
        Ok(self.scalar::<i64>(sql, [])?.unwrap_or(0) as u64 + self.log_bytes + self.conversations.bytes())
    }

    /// With the logs of a task's latest run goes its conversation.
    fn remove_logs(&mut self, logs: &[(RunId, u64, bool)], max_bytes: u64) -> Result<()> {
        let mut excess = self.attempt(Self::size)?.saturating_sub(max_bytes);
        let needed = |&&(run, bytes, is_latest): &&(RunId, u64, bool)| {
            let is_needed = excess > 0;
            excess =
                excess.saturating_sub(bytes + u64::from(is_latest) * self.conversations.bytes_of(run.task));
            is_needed
        };
        let logs: Vec<_> = logs.iter().take_while(needed).collect();
        // The files go first, which on a full disk makes the room to record that.
        for &&(run, _, is_latest) in &logs {
            self.remove_files(run);
            if is_latest {
                self.conversations.remove(&self.home, run.task);
            }
        }
        self.change(|store| {
            for (run, bytes, _) in logs {
                store.execute("UPDATE runs SET log_bytes = 0 WHERE run = ?", [Run(*run)])?;
                store.log_bytes = store.log_bytes.saturating_sub(*bytes);
            }
            Ok(())
        })
    }

    /// Removes all runs of the tasks whose latest runs these are, until the store is down to `enough`.
    fn remove_tasks(&mut self, latest: &[RunId], enough: Option<u64>) -> Result<Vec<RunId>> {
        if latest.is_empty() {
            return Ok(Vec::new());
        }
        self.change(|store| {
            store.set_meta("next_id", store.next_id)?;
            store.set_meta("next_event", store.next_event)?;
            let mut removed = Vec::new();
            for (task, span) in latest.iter().map(|run| (run.task, Run::span(run.task))) {
                if enough.is_some() && Some(store.size()?) <= enough {
                    break;
                }
                let sql = "DELETE FROM runs WHERE run BETWEEN ? AND ? RETURNING run, log_bytes";
                for (Run(run), bytes) in store.select(sql, span, |row| <(Run, i64)>::try_from(row))? {
                    store.remove_files(run);
                    store.log_bytes = store.log_bytes.saturating_sub(bytes as u64);
                    removed.push(run);
                }
                store.conversations.remove(&store.home, task);
                store.execute("DELETE FROM events WHERE run BETWEEN ? AND ?", span)?;
                store.execute("DELETE FROM debts WHERE run BETWEEN ? AND ?", span)?;
            }
            Ok(removed)
        })
    }

    fn remove_files(&self, run: RunId) {
        for stream in Stream::ALL {
            let _ = fs::remove_file(stream.path(&self.home, run));
        }
    }
}
