//! `list`.

use subvisor_protocol::messages::Filter;
use subvisor_protocol::{Record, SessionName, Status};

use super::options::choice;
use super::table::{self, Column};
use super::{Context, Outcome, print};

/// List live and recent tasks
#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor list --all --status failed")]
pub struct Args {
    /// Add tasks that ended longer ago than taskCleanupDelayMs
    #[arg(long, short)]
    all: bool,
    /// Only tasks with one of these statuses
    #[arg(long, value_delimiter = ',', value_parser = choice::<Status>())]
    status: Vec<Status>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let records = context.client.list(Filter { history: self.all, statuses: self.status }).await?;
        match (context.json, records.is_empty()) {
            (true, _) => print::json(&records)?,
            (false, true) => print::note(if self.all {
                "no tasks"
            } else {
                "no live or recent tasks; --all adds older ones"
            }),
            (false, false) => print::bytes(render(&records, context.session.is_none()))?,
        }
        Ok(0)
    }
}

fn render(records: &[Record], shows_sessions: bool) -> String {
    fn or_blank(value: Option<impl ToString>) -> String {
        value.map(|value| value.to_string()).unwrap_or_default()
    }
    let each = || records.iter();
    let session = |record: &Record| {
        Some(&record.session)
            .filter(|&name| shows_sessions && *name != SessionName::default())
            .map(|name| table::fit(name.as_str(), 16))
    };
    table::render(vec![
        Column::new("ID", each().map(|record| record.id)),
        Column::styled(
            "STATUS",
            each().map(|record| (print::status_style(record.status), record.status.to_string())),
        ),
        Column::new("REASON", each().map(|record| or_blank(record.reason))).optional(),
        Column::new("TIME", each().map(print::elapsed)).right_aligned(),
        Column::new("COST", each().map(|record| or_blank(record.usage.cost_usd))).right_aligned().optional(),
        Column::new("CALLS", each().map(|record| or_blank(record.tool_calls))).right_aligned().optional(),
        Column::new("SESSION", each().map(|record| or_blank(session(record)))).optional(),
        Column::new("ROLE", each().map(|record| or_blank(record.role.as_ref()))).optional(),
        Column::new("DESCRIPTION", each().map(|record| &record.description)),
    ])
}
