//! `set`.

use subvisor_protocol::limits::parse_setting;

use super::options::Setting;
use super::{Context, Outcome, print};

#[derive(clap::Args)]
#[command(after_help = "A limit is a total, not an addition. One that the task is already past stops it.

Example:
  subvisor set t-k3f9q2 timeoutMs=3h maxToolCalls=500")]
pub struct Args {
    /// The task, or the beginning of its id
    id: String,
    /// `subvisor show` lists the keys
    #[arg(required = true, value_name = "KEY=VALUE", value_parser = parse_setting)]
    settings: Vec<Setting>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let id = context.client.resolve(&self.id).await?;
        context.client.set(id, self.settings.iter().copied().collect()).await?;
        let detail = context.client.show(id).await?;
        if context.json {
            return Ok(print::json(&detail.task.flat()).map(|()| 0)?);
        }
        let changes: Vec<_> = self.settings.iter().map(|(key, _)| detail.limits.cite(*key)).collect();
        print::line(format_args!("{}; {}", changes.join(", "), print::summary(&detail.task.record)))?;
        Ok(0)
    }
}
