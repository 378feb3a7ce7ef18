//! The supervisor's figures, for monitoring.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::units::Timestamp;
use crate::{Reason, Record, Status, Usage};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Metrics {
    pub version: String,
    /// Counts begin then.
    pub started_at: Timestamp,
    pub sessions: u64,
    pub undelivered: u64,
    pub is_storage_failing: bool,
    pub longest_wait: Duration,
    pub longest_silence: Duration,
    /// A command, and an agent with no role, stand under their kind.
    pub roles: BTreeMap<String, RoleMetrics>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RoleMetrics {
    /// Unfinished runs as they are now, and ended ones as a count.
    pub runs: BTreeMap<(Status, Option<Reason>), u64>,
    /// Of the ended ones.
    pub running_time: Duration,
    pub tool_calls: u64,
    pub usage: Usage,
}

impl Metrics {
    pub fn count(&mut self, record: &Record, now: Timestamp) {
        let role = self.roles.entry(record.role_or_kind()).or_default();
        let reason = record.reason.filter(|_| record.status.is_terminal());
        *role.runs.entry((record.status, reason)).or_default() += 1;
        role.running_time +=
            record.ended_at.zip(record.started_at).map(|(end, start)| end.since(start)).unwrap_or_default();
        role.tool_calls += record.tool_calls.unwrap_or(0);
        role.usage = role.usage.plus(record.usage);
        if record.status == Status::Pending {
            self.longest_wait = self.longest_wait.max(now.since(record.queued_at));
        } else if record.tool_calls.is_some() {
            self.longest_silence = self.longest_silence.max(record.idle(now).unwrap_or_default());
        }
    }
}
