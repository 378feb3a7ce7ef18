//! `wait`.

use std::collections::HashMap;
use std::time::Duration;

use subvisor_protocol::TaskId;
use subvisor_protocol::messages::Until;
use subvisor_protocol::units::{Countdown, parse_duration, show_duration};

use super::{Context, GAVE_UP, Outcome, exit_code, print};

#[derive(clap::Args)]
#[command(after_help = "Exits as the first task that did not complete, or with 75 after --timeout.

Example:
  subvisor wait --timeout 5m t-k3f9q2 t-8m2x0c")]
pub struct Args {
    /// The tasks, or the beginnings of their ids
    #[arg(required = true, value_name = "ID")]
    ids: Vec<String>,
    /// Return as soon as one has got there
    #[arg(long)]
    any: bool,
    /// What to wait for
    #[arg(long, value_parser = ["running", "ended"], default_value = "ended")]
    until: String,
    /// Give up after this long, and leave the tasks alone
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    timeout: Option<Duration>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let countdown = Countdown::start(self.timeout);
        let until = if self.until == "running" { Until::Running } else { Until::Delivered };
        let targets = context.resolve_all(&self.ids).await?.into_iter().map(Into::into).collect();
        let mut watch = context.client.watch(targets, until).await?;
        let (mut codes, most) = (HashMap::new(), if self.any { 1 } else { u32::MAX });
        while !watch.remaining().is_empty() && (codes.is_empty() || !self.any) {
            let tasks = watch.next(countdown.left(), most).await?;
            if tasks.is_empty() {
                return Ok(give_up(self.timeout, watch.remaining().iter().map(|run| run.task)));
            }
            for task in tasks {
                codes.insert(task.record.run_id(), exit_code(&task.record));
                if context.json {
                    print::json(&task.flat())?;
                    continue;
                }
                if until == Until::Delivered {
                    print::result(&task, self.ids.len() > 1)?;
                }
                print::note(print::summary(&task.record));
            }
            watch.acknowledge().await?;
        }
        Ok(watch
            .accepted()
            .iter()
            .filter_map(|each| codes.get(&each.run).copied())
            .find(|&code| code != 0)
            .unwrap_or(0))
    }
}

/// Names the tasks that a wait has left, and gives the exit code.
pub fn give_up(timeout: Option<Duration>, left: impl IntoIterator<Item = TaskId>) -> i32 {
    let ids: Vec<_> = left.into_iter().map(|id| id.to_string()).collect();
    print::note(format_args!(
        "gave up after {} on {}",
        show_duration(timeout.unwrap_or_default()),
        ids.join(", ")
    ));
    GAVE_UP
}
