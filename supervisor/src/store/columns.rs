//! How values stand in columns.

use rusqlite::types::{Assign, FromSql, FromSqlError, FromSqlResult, ToSql, ValueRef};
use serde::Serialize;
use serde::de::DeserializeOwned;
use subvisor_protocol::{Record, RunId, TaskId};

use crate::core::{Entry, Plan, Row};

/// Self-describing, unlike the wire format, so that a later version can read it.
pub struct Json<T>(pub T);

impl<T: Serialize> ToSql for Json<T> {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        serde_json::to_string(&self.0)
            .map_err(|e| rusqlite::Error::ToSqlConversionFailure(e.into()))?
            .to_sql(column)
    }
}

impl<T: DeserializeOwned> FromSql for Json<T> {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        serde_json::from_str(value.as_str()?).map(Self).map_err(FromSqlError::other)
    }
}

/// A run as one integer that sorts by task, then by run.
#[derive(Clone, Copy)]
pub struct Run(pub RunId);

const RUN_BITS: u32 = 24;
const LAST_RUN: u32 = (1 << RUN_BITS) - 1;

impl Run {
    /// The least and the greatest that a run of `task` can be.
    pub fn span(task: TaskId) -> (Self, Self) {
        (Self(RunId { task, run: 0 }), Self(RunId { task, run: LAST_RUN }))
    }
}

impl ToSql for Run {
    fn to_sql(&self, column: Assign) -> rusqlite::Result<()> {
        ((self.0.task.0 << RUN_BITS | u64::from(self.0.run.min(LAST_RUN))) as i64).to_sql(column)
    }
}

impl FromSql for Run {
    fn column_result(value: ValueRef) -> FromSqlResult<Self> {
        let number = value.as_i64()? as u64;
        Ok(Self(RunId { task: TaskId(number >> RUN_BITS), run: number as u32 & LAST_RUN }))
    }
}

pub const RECORD: &str = "record, delivered";
pub const ENTRY: &str = "record, delivered, log_bytes, plan, state";

/// Reads [`RECORD`].
pub fn record(row: &rusqlite::Row) -> rusqlite::Result<Record> {
    let Json(record) = row.get(0)?;
    Ok(Record { delivered: row.get(1)?, ..record })
}

/// Reads [`ENTRY`], and the result if that comes after it.
pub fn row(row: &rusqlite::Row) -> rusqlite::Result<Row> {
    let (Json(plan), Json(state)) = (row.get(3)?, row.get(4)?);
    let plan = Plan { log_bytes: row.get::<_, i64>(2)? as u64, ..plan };
    let result: Option<Json<_>> = if row.as_ref().column_count() > 5 { row.get(5)? } else { None };
    Ok(Row { entry: Entry { record: record(row)?, plan, state }, result: result.map(|Json(result)| result) })
}
