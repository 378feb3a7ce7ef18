//! `stop`.

use std::time::Duration;

use subvisor_protocol::units::parse_duration;

use super::{Context, Outcome, print};

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor stop --grace 1s t-k3f9q2")]
pub struct Args {
    /// The tasks, or the beginnings of their ids
    #[arg(value_name = "ID", required_unless_present = "all", conflicts_with = "all")]
    ids: Vec<String>,
    /// All unfinished tasks
    #[arg(long)]
    all: bool,
    /// How long they have to end by themselves [default: their graceMs]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    grace: Option<Duration>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let ids = if self.all { None } else { Some(context.resolve_all(&self.ids).await?) };
        let mut watch = context.client.stop(ids, self.grace).await?;
        while !watch.remaining().is_empty() {
            for task in watch.next(None, u32::MAX).await? {
                if context.json {
                    print::json(&task.flat())?
                } else {
                    print::line(print::summary(&task.record))?
                }
            }
        }
        Ok(0)
    }
}
