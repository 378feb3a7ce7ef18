//! `send`.

use std::ffi::OsString;

use serde_json::json;

use super::{Context, Outcome, options, print};

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor send t-k3f9q2 'skip the tests folder'")]
pub struct Args {
    /// The task, or the beginning of its id
    id: String,
    /// - reads it from stdin
    text: OsString,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let id = context.client.resolve(&self.id).await?;
        context.client.send(id, options::text_or_stdin(self.text)?).await?;
        context.json.then(|| print::json(&json!({"id": id, "sent": true}))).transpose()?;
        Ok(0)
    }
}
