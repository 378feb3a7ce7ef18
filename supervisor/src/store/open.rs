//! Opening the database: refusing one that is damaged or newer, migrating one that is older, and
//! loading what was unfinished.

use std::fs;
use std::time::Duration;

use rusqlite::config::DbConfig;
use rusqlite::{Connection, ffi};
use subvisor_protocol::{CallId, Code, Home, Result, SessionName, TaskId, os};

use super::columns::{Json, Run};
use super::{Store, explain, strays};
use crate::core::Stored;

/// Each takes the schema from its position in this list to the next version.
const MIGRATIONS: &[&str] = &[include_str!("schema.sql"), include_str!("schema_2.sql")];
/// Marks the file as subvisor's: "subv".
const APPLICATION_ID: i32 = 0x7375_6276;
/// A larger file would hold up a recovery. Its damage is found when it is met.
const CHECKED_UP_TO_BYTES: u64 = 64 << 20;

impl Store {
    pub const SCHEMA_VERSION: u32 = MIGRATIONS.len() as u32;

    /// Also gives the time that earlier supervisors of this boot stood still.
    pub fn open(home: &Home) -> Result<(Self, Stored, Duration)> {
        let explained = |error| explain(home, &error).0;
        let db = Connection::open(home.database()).map_err(explained)?;
        let version = inspect(&db, home).map_err(explained)?;
        if version > Self::SCHEMA_VERSION {
            return Err(Code::VersionMismatch.because(format!(
                "{} has schema version {version} and this subvisor knows {}; it was left as it is, so use the newer subvisor",
                home.database().display(),
                Self::SCHEMA_VERSION
            )));
        }
        let mut store = Self {
            db,
            home: home.clone(),
            next_id: TaskId(0),
            next_event: 1,
            log_bytes: 0,
            conversations: Default::default(),
            from_earlier_boot: None,
            recent: Default::default(),
            damage: None,
        };
        store.attempt(Self::configure)?;
        if version < Self::SCHEMA_VERSION {
            store.change(|store| store.migrate(version))?;
        }
        let (stored, left_out) = store.attempt(Self::load)?;
        store.attempt(|store| store.db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, false))?;
        strays::remove_spools(home, &stored.unfinished);
        strays::remove_scratches(home, &stored.unfinished);
        Ok((store, stored, left_out))
    }

    fn configure(&mut self) -> rusqlite::Result<()> {
        self.db.set_prepared_statement_cache_capacity(64);
        // Somebody looking in with the sqlite3 shell locks it only for a moment.
        self.db.busy_timeout(Duration::from_secs(1))?;
        // Its own checkpoint is for a load that leaves the one in the background no pause to finish in.
        self.db.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA cache_size = -4096;
             PRAGMA wal_autocheckpoint = 6000; PRAGMA journal_size_limit = 33554432;
             PRAGMA temp_store = MEMORY;",
        )
    }

    fn migrate(&mut self, from: u32) -> rusqlite::Result<()> {
        for migration in &MIGRATIONS[from as usize..] {
            self.db.execute_batch(migration)?;
        }
        if from == 0 {
            self.db.pragma_update(None, "application_id", APPLICATION_ID)?;
            self.set_meta("first_id", TaskId::first())?;
            self.set_meta("boot", os::boot_id().ok())?;
        }
        self.db.pragma_update(None, "user_version", Self::SCHEMA_VERSION)
    }

    fn load(&mut self) -> rusqlite::Result<(Stored, Duration)> {
        let first_id: TaskId =
            self.meta("first_id")?.ok_or_else(|| corrupt("its first id is missing".into()))?;
        let after_last = self.scalar("SELECT max(run) FROM runs", [])?.map(|Run(run)| run.task.next());
        self.next_id = after_last.max(self.meta("next_id")?).unwrap_or(first_id);
        let after_last = self.scalar::<i64>("SELECT max(seq) + 1 FROM events", [])?.map(|seq| seq as u64);
        self.next_event = after_last.max(self.meta("next_event")?).unwrap_or(1);
        let logs = "SELECT sum(log_bytes) FROM runs WHERE log_bytes > 0";
        self.log_bytes = self.scalar::<i64>(logs, [])?.unwrap_or(0) as u64;

        let stored = Stored {
            first_id,
            next_id: self.next_id,
            unfinished: self.unfinished()?,
            debts: self.select("SELECT * FROM debts", [], |row| {
                Ok((row.get::<_, Run>(0)?.0, row.get::<_, Json<_>>(1)?.0))
            })?,
            sessions: self.select("SELECT * FROM sessions", [], |row| {
                let name = SessionName::try_from(row.get::<_, String>(0)?)
                    .map_err(|error| corrupt(error.message))?;
                Ok((name, row.get::<_, Json<_>>(1)?.0))
            })?,
            batches: self.select("SELECT * FROM batches", [], |row| {
                Ok((CallId(row.get(0)?), row.get::<_, Json<_>>(1)?.0))
            })?,
            rebooted: self.meta("boot")? != Some(os::boot_id().ok()),
        };
        self.from_earlier_boot =
            stored.rebooted.then(|| stored.unfinished.iter().map(|entry| entry.record.run_id()).collect());
        let left_out = self.meta("left_out")?.filter(|_| !stored.rebooted).unwrap_or_default();
        Ok((stored, left_out))
    }
}

/// The schema version, found without writing a byte.
fn inspect(db: &Connection, home: &Home) -> rusqlite::Result<u32> {
    // Closing would otherwise fold the write-ahead log into a file that is being refused.
    db.set_db_config(DbConfig::SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, true)?;
    let version: u32 = db.pragma_query_value(None, "user_version", |row| row.get(0))?;
    let application: i32 = db.pragma_query_value(None, "application_id", |row| row.get(0))?;
    let tables: u32 = db.query_row("SELECT count(*) FROM sqlite_schema", [], |row| row.get(0))?;
    if tables > 0 && application != APPLICATION_ID {
        return Err(corrupt("it is another program's database".into()));
    }
    if fs::metadata(home.database()).is_ok_and(|file| file.len() <= CHECKED_UP_TO_BYTES) {
        let finding: String = db.query_row("PRAGMA quick_check(1)", [], |row| row.get(0))?;
        if finding != "ok" {
            return Err(corrupt(finding.replace('\n', " ")));
        }
    }
    Ok(version)
}

fn corrupt(finding: String) -> rusqlite::Error {
    rusqlite::Error::SqliteFailure(ffi::Error::new(ffi::SQLITE_CORRUPT), Some(finding))
}
