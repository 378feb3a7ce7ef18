//! Tasks, results and events in SQLite. A commit survives `kill -9` at once, and a power cut after
//! the next sync.

mod columns;
mod conversations;
mod open;
mod prune;
mod read;
mod strays;
mod syncing;
mod thread;
mod write;

use std::collections::{BTreeMap, BTreeSet};

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OptionalExtension};
use serde::Serialize;
use serde::de::DeserializeOwned;
use subvisor_protocol::{Code, Error, Home, Record, Result, RunId, TaskId};

use columns::Json;
use conversations::Conversations;
pub use read::Listing;
pub use thread::StoreHandle;

pub struct Store {
    db: Connection,
    home: Home,
    /// Ids and event numbers are never used twice, also once their rows are pruned.
    next_id: TaskId,
    next_event: u64,
    log_bytes: u64,
    conversations: Conversations,
    /// Unfinished runs of an earlier boot. This boot is recorded once they have all ended, so a
    /// crash before that cannot make their pids look current.
    from_earlier_boot: Option<BTreeSet<RunId>>,
    /// The latest ended runs, which never change but for their delivery. Parsing them would be most of a `list`.
    recent: BTreeMap<RunId, Record>,
    /// Nothing more is written to a database that was found damaged.
    damage: Option<Error>,
}

impl Store {
    /// Runs `work`, and turns its error into one for a person.
    fn attempt<T>(&mut self, work: impl FnOnce(&mut Self) -> rusqlite::Result<T>) -> Result<T> {
        work(self).map_err(|error| {
            let (explained, is_damage) = explain(&self.home, &error);
            if is_damage {
                self.damage = Some(explained.clone());
                let _ = self.db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true);
            }
            explained
        })
    }

    /// As [`Self::attempt`], in a transaction.
    fn change<T>(&mut self, work: impl FnOnce(&mut Self) -> rusqlite::Result<T>) -> Result<T> {
        self.damage.clone().map_or(Ok(()), Err)?;
        let before = (self.next_event, self.log_bytes, self.from_earlier_boot.clone());
        let outcome = self.attempt(|store| {
            store.execute("BEGIN IMMEDIATE", [])?;
            let value = work(store)?;
            store.execute("COMMIT", []).map(|_| value)
        });
        if outcome.is_err() {
            (self.next_event, self.log_bytes, self.from_earlier_boot) = before;
            let _ = self.db.execute_batch("ROLLBACK");
        }
        outcome
    }

    fn execute(&self, sql: &str, params: impl rusqlite::Params) -> rusqlite::Result<usize> {
        self.db.prepare_cached(sql)?.execute(params)
    }

    fn select<T>(
        &self,
        sql: &str,
        params: impl rusqlite::Params,
        read: impl FnMut(&rusqlite::Row) -> rusqlite::Result<T>,
    ) -> rusqlite::Result<Vec<T>> {
        self.db.prepare_cached(sql)?.query_map(params, read)?.collect()
    }

    fn scalar<T: rusqlite::types::FromSql>(
        &self,
        sql: &str,
        params: impl rusqlite::Params,
    ) -> rusqlite::Result<Option<T>> {
        Ok(self.db.prepare_cached(sql)?.query_row(params, |row| row.get(0)).optional()?.flatten())
    }

    fn meta<T: DeserializeOwned>(&self, name: &str) -> rusqlite::Result<Option<T>> {
        Ok(self.scalar("SELECT value FROM meta WHERE name = ?", [name])?.map(|Json(value)| value))
    }

    fn set_meta(&self, name: &str, value: impl Serialize) -> rusqlite::Result<()> {
        self.execute("INSERT OR REPLACE INTO meta VALUES (?, ?)", (name, Json(value))).map(drop)
    }
}

/// The error, and whether it means that the file is damaged.
fn explain(home: &Home, error: &rusqlite::Error) -> (Error, bool) {
    let is_damage =
        matches!(error.sqlite_error_code(), Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase))
            || matches!(
                error,
                rusqlite::Error::FromSqlConversionFailure(..) | rusqlite::Error::InvalidColumnType(..)
            );
    let way_out = match error.sqlite_error_code() {
        _ if is_damage => {
            "it is damaged and was left as it is; move it away, with any -wal file beside it, to start with an empty one"
        }
        Some(ErrorCode::DatabaseBusy | ErrorCode::DatabaseLocked) => "close the program that has it locked",
        _ => "check that its disk has room and can be written",
    };
    (
        Code::Storage.because(format!("cannot use {}: {error}; {way_out}", home.database().display())),
        is_damage,
    )
}
