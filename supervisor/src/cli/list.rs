//! `list`.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use subvisor_protocol::messages::Filter;
use subvisor_protocol::units::{Timestamp, show_duration, show_size};
use subvisor_protocol::{Record, Result, SessionName, Status, Usage};

use super::options::choice;
use super::order::{SortKey, forest};
use super::table::{self, Column};
use super::{Context, Outcome, print};

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor list --tree --sort cost")]
pub struct Args {
    /// Add tasks that ended longer ago than taskCleanupDelayMs
    #[arg(long, short)]
    all: bool,
    /// Only tasks with one of these statuses
    #[arg(long, value_delimiter = ',', value_parser = choice::<Status>())]
    status: Vec<Status>,
    /// Group by session, and put nested tasks under their parents
    #[arg(long)]
    tree: bool,
    /// Put the largest first
    #[arg(long, value_name = "KEY", value_enum, default_value_t)]
    sort: SortKey,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let filter = if self.status.is_empty() { "" } else { " of that status" };
        let mut records = context.client.list(Filter { history: self.all, statuses: self.status }).await?;
        add_loads(context, &mut records).await?;
        // The process is about to end, and freeing them one by one would be a tenth of its time.
        let (mut records, now) = (Vec::from_iter(&*records.leak()), Timestamp::now());
        records.sort_by(|a, b| self.sort.compare(a, b, now));
        let mut lines = Vec::new();
        if self.tree {
            (records, lines) =
                forest(&records).into_iter().map(|(place, lines)| (records[place], lines)).unzip();
        }
        match (context.json, records.is_empty()) {
            (true, _) => print::json(&records)?,
            (false, true) => print::note(if self.all {
                format!("no tasks{filter}")
            } else {
                format!("no live or recent tasks{filter}; --all adds older ones")
            }),
            (false, false) => print::bytes(
                render(&records, &lines, self.sort, context.session.is_none()) + &totals(&records),
            )?,
        }
        Ok(0)
    }
}

/// `records` are in order of id.
async fn add_loads(context: &Context, records: &mut [Record]) -> Result<()> {
    let has_tree = |record: &&Record| matches!(record.status, Status::Running | Status::Stopping);
    let running: Vec<_> = records.iter().filter(has_tree).map(|record| record.id).collect();
    if !running.is_empty() {
        for (id, load) in context.client.sample(running).await? {
            let _ = records
                .binary_search_by_key(&id, |record| record.id)
                .map(|place| records[place].set_load(load));
        }
    }
    Ok(())
}

fn or_blank(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// `lines` join each task to its parent, in a tree.
fn render(records: &[&Record], lines: &[String], sort: SortKey, shows_sessions: bool) -> String {
    let (each, now) = (|| records.iter().copied(), Timestamp::now());
    let id = |(place, record): (usize, &Record)| {
        let (joint, id) = (lines.get(place).map_or("", String::as_str), record.id);
        fmt::from_fn(move |f| write!(f, "{joint}{id}"))
    };
    let default = SessionName::default();
    let session = |record: &Record| {
        // In a tree, a nested task's place says whose it is.
        let is_plain = record.session == default || record.parent.is_some() && !lines.is_empty();
        (shows_sessions && !is_plain).then(|| table::fit(record.session.as_str(), 16))
    };
    // What the list is sorted by is always shown, and a figure that is rarely asked for only then.
    let figure = |title, key, is_usual: bool, value: &dyn Fn(&Record) -> Option<String>| {
        let column = || Column::new(title, each().map(|record| or_blank(value(record)))).right_aligned();
        if key == sort { Some(column()) } else { is_usual.then(|| column().optional()) }
    };
    let columns = [
        Some(Column::new("ID", each().enumerate().map(id))),
        Some(
            Column::new("STATUS", each().map(|record| record.status))
                .styled(each().map(|record| print::status_style(record.status))),
        ),
        Some(Column::new("REASON", each().map(|record| or_blank(record.reason))).optional()),
        Some(Column::new("TIME", each().map(print::elapsed)).right_aligned()),
        figure("COST", SortKey::Cost, true, &|record| record.usage.cost_usd.map(|cost| cost.to_string())),
        figure("CALLS", SortKey::Calls, true, &|record| record.tool_calls.map(|calls| calls.to_string())),
        figure("TOKENS", SortKey::Tokens, false, &|record| {
            record.usage.input_tokens.map(|_| record.usage.tokens().to_string())
        }),
        figure("CPU", SortKey::Cpu, false, &|record| {
            record.cpu_ms.map(Duration::from_millis).map(show_duration)
        }),
        Some(Column::new("SESSION", each().map(|record| or_blank(session(record)))).optional()),
        Some(Column::new("ROLE", each().map(|record| or_blank(record.role.as_ref()))).optional()),
        figure("IDLE", SortKey::Idle, true, &|record| record.idle(now).map(show_duration)),
        figure("MEMORY", SortKey::Memory, true, &|record| record.memory_bytes.map(show_size)),
        Some(Column::new("DESCRIPTION", each().map(|record| &record.description))),
    ];
    table::render(columns.into_iter().flatten().collect())
}

/// "Total: 2 running, 3 completed · $1.20 · 48000 tokens · 310MiB"
fn totals(records: &[&Record]) -> String {
    let mut counts = BTreeMap::<_, u64>::new();
    records.iter().for_each(|record| *counts.entry(record.status).or_default() += 1);
    let counts: Vec<_> = counts.iter().map(|(status, count)| format!("{count} {status}")).collect();
    let usage = records.iter().map(|record| record.usage).fold(Usage::default(), Usage::plus);
    let memory = records.iter().filter_map(|record| record.memory_bytes).reduce(u64::saturating_add);
    let tokens = (usage.tokens() > 0).then(|| format!("{} tokens", usage.tokens()));
    let sums = [usage.cost_usd.map(|cost| cost.to_string()), tokens, memory.map(show_size)];
    let parts: Vec<_> = [Some(counts.join(", "))].into_iter().chain(sums).flatten().collect();
    format!(
        "{}\n",
        print::styled(print::DIM, table::fit(&format!("Total: {}", parts.join(" · ")), table::width()))
    )
}
