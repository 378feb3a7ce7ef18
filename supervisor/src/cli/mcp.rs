//! `mcp`.

use std::time::Duration;

use subvisor_protocol::units::parse_duration;

use super::{Context, Outcome};

#[derive(clap::Args)]
#[command(after_help = "`subvisor setup` has a host start this.

Example:
  subvisor mcp --host-timeout 10m")]
pub struct Args {
    /// How long the host lets a tool call last [default: what that host is known to allow]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true)]
    host_timeout: Option<Duration>,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        crate::mcp::serve(
            context.client.clone(),
            context.named_session(),
            context.session.clone(),
            self.host_timeout,
        )
        .await?;
        Ok(0)
    }
}
