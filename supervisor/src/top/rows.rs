//! Which tasks the table shows, and in what order.

use std::cmp::Reverse;
use std::collections::HashSet;

use clap::ValueEnum;
use subvisor_protocol::units::{Timestamp, Usd};
use subvisor_protocol::{SessionName, TaskId};

use super::board::{Board, Tracked};
use super::concern::{Concern, Yardstick};
use crate::cli::order::{SortKey, forest};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, strum::Display)]
#[strum(serialize_all = "snake_case")]
pub enum Order {
    /// Flagged tasks, then those that spend fastest
    #[default]
    Attention,
    /// Oldest first
    Age,
    Calls,
    Tokens,
    Cost,
    /// Cost in the last minute, then tokens
    Rate,
    Cpu,
    Memory,
    /// Longest without progress first
    Idle,
    /// Nearest deadline first
    Left,
}

impl Order {
    /// The one that is `steps` further along the table's columns.
    pub fn step(self, steps: isize) -> Self {
        let all = Self::value_variants();
        all[(self as isize + steps).rem_euclid(all.len() as isize) as usize]
    }

    pub fn needs_samples(self) -> bool {
        matches!(self, Self::Cpu | Self::Memory)
    }

    /// The largest comes first.
    fn figures(self, task: &Tracked, now: Timestamp) -> [Option<u64>; 2] {
        let listed = |key: SortKey| key.figure(task.record(), now);
        let figure = match self {
            Self::Attention if !task.is_live() => task.record().ended_at.map(|at| at.0),
            Self::Attention | Self::Rate => {
                return [Some(task.cost_a_minute(now).0), Some(task.tokens_a_minute(now))];
            }
            Self::Age => listed(SortKey::Time),
            Self::Calls => listed(SortKey::Calls),
            Self::Tokens => listed(SortKey::Tokens),
            Self::Cost => listed(SortKey::Cost),
            Self::Idle => listed(SortKey::Idle),
            Self::Cpu => task.load().and(task.cpu),
            Self::Memory => task.load().map(|load| load.memory_bytes),
            Self::Left => task.vitals.deadline.map(|deadline| u64::MAX - deadline.at.0),
        };
        [figure, None]
    }
}

#[derive(Clone, Debug, Default)]
pub struct Arrangement {
    pub order: Order,
    pub is_reversed: bool,
    pub is_flat: bool,
    pub filter: String,
}

pub enum Row {
    Session(Heading),
    Task {
        id: TaskId,
        branches: String,
        /// False for one that is shown only as the ancestor of a task that passes.
        passes_filter: bool,
    },
}

pub struct Heading {
    pub name: SessionName,
    pub live: usize,
    pub cost: Usd,
    pub cost_a_minute: Usd,
}

impl Row {
    pub fn passes_filter(&self) -> bool {
        matches!(self, Self::Task { passes_filter: true, .. })
    }

    pub fn task(&self) -> Option<TaskId> {
        if let Self::Task { id, .. } = self { Some(*id) } else { None }
    }
}

impl Arrangement {
    pub fn rows(&self, board: &Board, yardstick: Yardstick, now: Timestamp) -> Vec<Row> {
        let filter = self.filter.to_lowercase();
        let judged = board.tasks.values().map(|task| (task, yardstick.concern(task)));
        let mut tasks: Vec<_> = judged.filter(|&(task, concern)| matches(task, concern, &filter)).collect();
        let by_attention = self.order == Order::Attention;
        tasks.sort_by_cached_key(|&(task, concern)| {
            let standing = by_attention.then_some((task.is_live(), concern, task.has_processes()));
            Reverse((standing, self.order.figures(task, now)))
        });
        if self.is_reversed {
            tasks.reverse();
        }
        // In any order, what can still be acted on comes first.
        tasks.sort_by_key(|(task, _)| !task.is_live());
        let tasks = tasks.into_iter().map(|(task, _)| task);
        match self.is_flat {
            true => tasks
                .map(|task| Row::Task { id: task.record().id, branches: String::new(), passes_filter: true })
                .collect(),
            false => tree(board, tasks, now),
        }
    }
}

fn matches(task: &Tracked, concern: Option<Concern>, filter: &str) -> bool {
    if filter.is_empty() {
        return true;
    }
    let record = task.record();
    let mut text = format!("{} {} {} {}", record.id, record.session, record.status, record.description);
    let (reason, flag) =
        (record.reason.map(|reason| reason.to_string()), concern.map(|(_, cause)| cause.into()));
    let names = [&record.role, &record.model, &record.last_tool, &reason].map(Option::as_deref);
    text.extend(names.into_iter().chain([flag]).flatten().flat_map(|name| [" ", name]));
    let text = text.to_lowercase();
    filter.split_whitespace().all(|word| match word.strip_prefix('!') {
        Some(unwanted) => unwanted.is_empty() || !text.contains(unwanted),
        None => text.contains(word),
    })
}

/// A session or a parent stands where the first of its tasks would.
fn tree<'a>(board: &'a Board, sorted: impl Iterator<Item = &'a Tracked>, now: Timestamp) -> Vec<Row> {
    let (mut seen, mut passing) = (HashSet::new(), HashSet::new());
    let sorted = sorted.inspect(|task| _ = passing.insert(task.record().id));
    let with_ancestors = sorted.flat_map(|task| [task].into_iter().chain(board.ancestors(task)));
    let tasks: Vec<_> = with_ancestors.filter(|task| seen.insert(task.record().id)).collect();
    let records: Vec<_> = tasks.iter().map(|task| task.record()).collect();
    let mut groups: Vec<(Heading, Vec<Row>)> = Vec::new();
    for (place, branches) in forest(&records) {
        let record = records[place];
        if branches.is_empty() && groups.last().is_none_or(|(heading, _)| heading.name != record.session) {
            let heading =
                Heading { name: record.session.clone(), live: 0, cost: Usd(0), cost_a_minute: Usd(0) };
            groups.push((heading, Vec::new()));
        }
        let Some((heading, rows)) = groups.last_mut() else { continue };
        heading.live += usize::from(tasks[place].is_live());
        heading.cost.0 = heading.cost.0.saturating_add(record.usage.cost_usd.unwrap_or_default().0);
        heading.cost_a_minute.0 = heading.cost_a_minute.0.saturating_add(tasks[place].cost_a_minute(now).0);
        rows.push(Row::Task { id: record.id, branches, passes_filter: passing.contains(&record.id) });
    }
    groups.into_iter().flat_map(|(heading, rows)| [Row::Session(heading)].into_iter().chain(rows)).collect()
}
