//! `events`.

use std::fmt::Write;

use subvisor_protocol::EventKind;
use subvisor_protocol::text::harmless;

use super::print::{self, DIM, styled};
use super::{Context, Outcome};

/// Print the ordered log of what happened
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
                let _ = match context.json {
                    true => writeln!(page, "{}", event.flat()),
                    false => writeln!(
                        page,
                        "{} {} {}",
                        styled(DIM, format!("{:>5} {}", event.seq, event.at)),
                        event.run.task,
                        harmless(&event.kind.to_string())
                    ),
                };
            }
            print::bytes(page)?;
        }
    }
}
