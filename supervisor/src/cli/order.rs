//! The order of tasks in `list` and `top`.

use std::cmp::Ordering;
use std::collections::{HashMap, HashSet};

use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{Record, TaskId};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum SortKey {
    /// Oldest first
    #[default]
    #[value(alias = "id")]
    Age,
    /// Longest running first
    Time,
    Cost,
    Tokens,
    Calls,
    Cpu,
    Memory,
    /// Longest without progress first
    Idle,
    /// Pending, running, stopping, then ended
    Status,
}

impl SortKey {
    /// The largest figure comes first, and the older task where they are equal.
    pub fn compare(self, a: &Record, b: &Record, now: Timestamp) -> Ordering {
        self.figure(b, now).cmp(&self.figure(a, now)).then(a.id.cmp(&b.id))
    }

    pub fn figure(self, record: &Record, now: Timestamp) -> Option<u64> {
        let until = |since: Timestamp| record.ended_at.unwrap_or(now).since(since).as_millis() as u64;
        match self {
            Self::Age => None,
            Self::Time => record.started_at.map(until),
            Self::Cost => record.usage.cost_usd.map(|cost| cost.0),
            Self::Tokens => Some(record.usage.tokens()),
            Self::Calls => record.tool_calls,
            Self::Cpu => record.cpu_ms,
            Self::Memory => record.memory_bytes,
            Self::Idle => record.idle(now).map(|idle| idle.as_millis() as u64),
            Self::Status => Some(u64::MAX - record.status as u64),
        }
    }
}

/// Each task's place in `records` and the lines that join it to its parent. Siblings keep their
/// order, and top-level tasks of one session stay together, where the first of them stands.
pub fn forest(records: &[&Record]) -> Vec<(usize, String)> {
    let listed: HashSet<_> = records.iter().map(|record| record.id).collect();
    let (mut children, mut roots) = (HashMap::<TaskId, Vec<usize>>::new(), Vec::new());
    let mut first_of_session = HashMap::new();
    for (place, record) in records.iter().enumerate() {
        match record.parent.filter(|parent| listed.contains(parent)) {
            Some(parent) => children.entry(parent).or_default().push(place),
            None => roots.push((*first_of_session.entry(&record.session).or_insert(place), place)),
        }
    }
    roots.sort();
    let mut stack: Vec<_> =
        roots.into_iter().rev().map(|(_, place)| (place, String::new(), String::new())).collect();
    let mut rows = Vec::new();
    while let Some((place, lines, below)) = stack.pop() {
        rows.push((place, lines));
        for (from_last, &child) in children.remove(&records[place].id).iter().flatten().rev().enumerate() {
            let (branch, trunk) = if from_last == 0 { ("└ ", "  ") } else { ("├ ", "│ ") };
            stack.push((child, format!("{below}{branch}"), format!("{below}{trunk}")));
        }
    }
    rows
}
