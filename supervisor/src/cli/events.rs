//! `events`.

use std::fmt::Write;

use anstyle::AnsiColor;
use subvisor_protocol::text::harmless;
use subvisor_protocol::{Event, EventKind};

use super::print::{self, BOLD, DIM, styled};
use super::{Context, Outcome, table};

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor events --follow --after 120")]
pub struct Args {
    /// Only this task's
    id: Option<String>,
    /// Only events with a higher number
    #[arg(long, value_name = "SEQ", default_value_t = 0)]
    after: u64,
    /// Wait for more; for one task, until it ends
    #[arg(long, short)]
    follow: bool,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let task = context.resolve_all(self.id.as_slice()).await?.pop();
        let (mut after, mut follow) = (self.after, self.follow);
        loop {
            let events = context.client.events(task, after, follow).await?;
            let Some(last) = events.last() else { return Ok(0) };
            after = last.seq;
            follow &= task.is_none() || !matches!(last.kind, EventKind::Ended { .. });
            let mut page = String::new();
            for event in &events {
                let _ = match (context.json, task) {
                    (true, _) => writeln!(page, "{}", event.flat()),
                    (false, Some(_)) => page.write_str(&passage(event)),
                    (false, None) => {
                        let (when, what) = (format!("{:>5} {}", event.seq, event.at), event.kind.to_string());
                        writeln!(page, "{} {} {}", styled(DIM, when), event.run.task, harmless(&what))
                    }
                };
            }
            print::bytes(page)?;
        }
    }
}

/// An event in a transcript. Each line of an agent's text is marked, so that none can pass for an event.
fn passage(Event { at, kind, .. }: &Event) -> String {
    let (at, text) = (at.to_string(), kind.to_string());
    let time = styled(DIM, at.get("2027-01-02T".len().."2027-01-02T07:00:00".len()).unwrap_or_default());
    let one_line = || harmless(&text.split_whitespace().collect::<Vec<_>>().join(" ")).into_owned();
    match kind {
        EventKind::Text { .. } => {
            text.lines().map(|line| format!("{time} │ {}\n", harmless(&line.replace('\t', "    ")))).collect()
        }
        EventKind::ToolCall { .. } => {
            format!("{time} {}\n", styled(AnsiColor::Cyan.on_default(), one_line()))
        }
        EventKind::ToolResult { .. } => {
            format!("{time} {}\n", styled(DIM, table::fit(&one_line(), table::width().saturating_sub(9))))
        }
        EventKind::Stopping { message, .. } => {
            format!("{time} {}: {}\n", styled(BOLD, one_line()), harmless(message))
        }
        _ => format!("{time} {}\n", styled(BOLD, one_line())),
    }
}
