//! Registering the MCP server and the hook in a host's own settings.

mod claude;
mod file;
mod hosts;
mod json;
mod launcher;
mod notes;
mod part;
mod toml;
mod variables;

use std::path::{Path, PathBuf};

use serde_json::Value;
use subvisor_protocol::Result;

use file::File;
pub use hosts::Host;
pub use launcher::Launcher;
use part::Part;

/// The server's name in every host.
const NAME: &str = "subvisor";

/// What is to be in one settings file.
pub struct Target {
    pub path: PathBuf,
    parts: Vec<Part>,
}

impl Target {
    /// What the file would hold if it held nothing else.
    pub fn alone(&self) -> Result<String> {
        let mut file = File::empty(&self.path);
        self.parts.iter().try_for_each(|part| part.add(&mut file))?;
        Ok(file.text().into())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Action {
    Add,
    Remove,
}

/// The binary that this host starts as its server, if it is set up.
pub fn registered(host: Host) -> Result<Option<PathBuf>> {
    let file = File::read(&host.server_file()?)?;
    let command = file.get(&host.server_key()).map(|server| &server["command"]);
    // opencode's command is a list that includes the arguments.
    Ok(command.and_then(|command| command.get(0).unwrap_or(command).as_str()).map(PathBuf::from))
}

/// The events for which the host has no hook of subvisor's.
pub fn missing_hooks(host: Host) -> Result<Vec<&'static str>> {
    let mut missing = Vec::new();
    for target in host.targets(&Launcher::new(None)?)? {
        let file = File::read(&target.path)?;
        for part in &target.parts {
            if let Part::Hook { event, .. } = part {
                missing.extend(part::own_hooks(&file, event)?.is_empty().then_some(*event));
            }
        }
    }
    Ok(missing)
}

/// Gives the files that changed. All that can be refused is refused before the first one does.
pub fn apply(host: Host, targets: &[Target], action: Action) -> Result<Vec<&Path>> {
    let (mut changed, mut staged, mut delegated) = (Vec::new(), Vec::new(), None);
    for target in targets {
        let before = File::read(&target.path)?;
        let mut after = before.clone();
        for part in &target.parts {
            match action {
                Action::Add => part.add(&mut after)?,
                Action::Remove => part.remove(&mut after)?,
            }
        }
        if after.get(&[]) == before.get(&[]) {
            continue;
        }
        changed.push(target.path.as_path());
        let is_claudes = host == Host::Claude && target.path == host.server_file()?;
        match is_claudes.then(claude::Cli::find).flatten() {
            Some(cli) => delegated = Some((cli, before, after)),
            None => staged.push(after.stage()?),
        }
    }
    if let Some((cli, before, after)) = delegated {
        let server = |file: &File| -> Option<Value> { file.get(&host.server_key()).cloned() };
        cli.replace(server(&before), server(&after))?;
    }
    staged.into_iter().try_for_each(file::Staged::commit)?;
    Ok(changed)
}
