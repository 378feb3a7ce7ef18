//! `doctor`.

use anstyle::AnsiColor;
use serde_json::json;
use subvisor_protocol::text::harmless;

use super::print::{self, BOLD, DIM, styled};
use super::{Context, Outcome};
use crate::doctor::{self, Level};

#[derive(clap::Args)]
#[command(after_help = "It changes nothing and starts no supervisor. It exits with 1 if it finds a problem.

Example:
  subvisor doctor")]
pub struct Args {}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let findings = doctor::examine(&context.client).await;
        let is_well = findings.iter().all(|finding| finding.level != Level::Problem);
        if context.json {
            print::json(&json!({"ok": is_well, "findings": findings}))?;
            return Ok((!is_well).into());
        }
        for group in findings.chunk_by(|a, b| a.topic == b.topic) {
            print::line(styled(BOLD, group[0].topic))?;
            for finding in group {
                let style = match finding.level {
                    Level::Ok => AnsiColor::Green.on_default(),
                    Level::Note => DIM,
                    Level::Warning => AnsiColor::Yellow.on_default(),
                    Level::Problem => AnsiColor::Red.on_default(),
                };
                print::line(format_args!(
                    "  {} {}",
                    styled(style, format!("{:<7}", finding.level)),
                    harmless(&finding.message)
                ))?;
                finding
                    .remedy
                    .iter()
                    .try_for_each(|remedy| print::line(format_args!("          → {}", harmless(remedy))))?;
            }
        }
        Ok((!is_well).into())
    }
}
