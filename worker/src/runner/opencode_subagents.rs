//! opencode's own subagents. Its stream leaves out their calls and their cost, which its database has.

use std::collections::HashSet;
use std::path::PathBuf;
use std::time::Duration;

use rusqlite::{Connection, OpenFlags};
use serde_json::Value;
use subvisor_protocol::units::Timestamp;

use super::json::parse;

/// A part is stamped before it is committed, so each look reaches this far behind the last.
const OVERLAP: Duration = Duration::from_secs(10);
const FINISHED_PARTS: &str = "
    WITH RECURSIVE below(id) AS (
        SELECT id FROM session WHERE parent_id = ?1
        UNION SELECT session.id FROM session JOIN below ON parent_id = below.id)
    SELECT id, data FROM part
    WHERE session_id IN below AND time_created >= ?2 AND time_updated >= ?3
        AND (data ->> 'type' = 'step-finish' OR data ->> '$.state.status' IN ('completed', 'error'))
    ORDER BY id";

pub(super) struct Subagents {
    database: PathBuf,
    /// What they did before this belongs to an earlier run.
    began: Timestamp,
    looked: Timestamp,
    given: HashSet<String>,
}

impl Subagents {
    pub(super) fn new(database: PathBuf) -> Self {
        let now = Timestamp::now();
        Self { database, began: now, looked: now, given: HashSet::new() }
    }

    /// Gives each step and call that has ended since the last look. What is locked now is read next time.
    pub(super) fn read(&mut self, session: &str, mut each: impl FnMut(Value)) -> rusqlite::Result<()> {
        let now = Timestamp::now();
        let database = Connection::open_with_flags(&self.database, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        database.busy_timeout(Duration::ZERO)?;
        let mut query = database.prepare(FINISHED_PARTS)?;
        let mut rows = query.query((session, self.began.0 as i64, (self.looked - OVERLAP).0 as i64))?;
        while let Some(row) = rows.next()? {
            let id: String = row.get(0)?;
            if self.given.insert(id.clone())
                && let mut part @ Value::Object(_) = parse(row.get_ref(1)?.as_str()?)
            {
                part["id"] = id.into();
                each(part);
            }
        }
        self.looked = now;
        Ok(())
    }
}
