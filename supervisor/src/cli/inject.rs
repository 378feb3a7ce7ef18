//! `inject`.

use serde_json::json;
use subvisor_protocol::messages::Fault;

use super::options::choice;
use super::{Context, Outcome, print};

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor inject t-k3f9q2 kill-worker")]
pub struct Args {
    /// The task, or the beginning of its id
    id: String,
    #[arg(value_parser = choice::<Fault>())]
    fault: Fault,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let id = context.client.resolve(&self.id).await?;
        context.client.inject(id, self.fault).await?;
        context.json.then(|| print::json(&json!({"id": id, "fault": self.fault.to_string()}))).transpose()?;
        Ok(0)
    }
}
