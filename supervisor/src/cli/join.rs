//! `join`.

use std::time::Duration;

use serde::Serialize;
use subvisor_protocol::units::{Countdown, parse_duration};
use subvisor_protocol::{Task, TaskId, label};

use super::wait::give_up;
use super::{Context, Outcome, print};

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor run --background --session review -- cargo clippy
  subvisor join --session review --timeout 10m")]
pub struct Args {
    /// Give up after this long with exit code 75, and leave the tasks alone
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    timeout: Option<Duration>,
}

#[derive(Serialize)]
struct Json<'a, T> {
    results: Vec<T>,
    pending: &'a [TaskId],
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let countdown = Countdown::start(self.timeout);
        let pending = loop {
            let mut delivery = context.client.join(countdown.left()).await?;
            let mut gave_some = !delivery.results.is_empty();
            if context.json {
                // One object holds them all, so none is acknowledged before the last has come.
                while gave_some && !delivery.pending.is_empty() {
                    gave_some = delivery.more(countdown.left()).await?;
                }
                delivery.drop_settled().await?;
                print::json(&Json {
                    results: delivery.results.iter().map(Task::flat).collect(),
                    pending: &delivery.pending,
                })?;
            } else {
                delivery.results.iter().try_for_each(|task| print::line(label::for_model(task)))?;
            }
            let pending = std::mem::take(&mut delivery.pending);
            delivery.acknowledge().await?;
            if !gave_some || pending.is_empty() {
                break pending;
            }
        };
        Ok(if pending.is_empty() { 0 } else { give_up(self.timeout, pending) })
    }
}
