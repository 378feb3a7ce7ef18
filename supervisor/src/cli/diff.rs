//! `diff`.

use std::io::{self, IsTerminal, Read, Seek};

use serde_json::json;
use subvisor_protocol::Code;
use subvisor_protocol::text::harmless;

use super::{Context, Outcome, print};
use crate::worktree;

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor diff t-k3f9q2 | git apply")]
pub struct Args {
    /// The task, or the beginning of its id
    id: String,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let id = context.client.resolve(&self.id).await?;
        let has_none =
            || Code::InvalidInput.because(format!("{id} has no worktree; start a task with --worktree"));
        let worktree = context.client.show(id).await?.task.record.worktree.ok_or_else(has_none)?;
        // Through a file, so that a failure prints no half of a patch.
        let mut file = tempfile::tempfile()
            .map_err(|error| Code::Storage.because(format!("cannot make a temporary file: {error}")))?;
        worktree::patch(&worktree, file.try_clone()?)?.into_iter().for_each(print::note);
        file.rewind()?;
        if !context.json && !io::stdout().is_terminal() {
            return Ok(io::copy(&mut file, &mut print::Stream(io::stdout())).map(|_| 0)?);
        }
        let mut patch = Vec::new();
        file.read_to_end(&mut patch)?;
        let patch = String::from_utf8_lossy(&patch);
        match context.json {
            true => print::json(&json!({"id": id, "worktree": worktree, "patch": patch}))?,
            false => patch.lines().try_for_each(|line| print::line(harmless(&line.replace('\t', "    "))))?,
        }
        Ok(0)
    }
}
