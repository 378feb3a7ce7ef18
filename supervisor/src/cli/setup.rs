//! `setup`.

use std::path::PathBuf;

use serde_json::json;

use super::{Context, Outcome, print};
use crate::setup::{self, Action, Host, Launcher, Target};

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor setup claude")]
pub struct Args {
    /// The agent CLI that is to be a parent
    host: Host,
    /// Show what would be registered, and change nothing
    #[arg(long, conflicts_with = "remove")]
    print: bool,
    /// Take it out again
    #[arg(long)]
    remove: bool,
    #[arg(from_global)]
    home: Option<PathBuf>,
}

impl Args {
    pub fn run(self, context: &Context) -> Outcome {
        let launcher = Launcher::new(self.home.as_ref().map(|_| context.client.home().root()))?;
        let targets = self.host.targets(&launcher)?;
        if self.print {
            self.show(context, &targets)
        } else {
            self.apply(context, &targets, &launcher.binary)
        }
    }

    fn show(&self, context: &Context, targets: &[Target]) -> Outcome {
        let mut files = Vec::new();
        for target in targets {
            let (path, content) = (target.path.to_string_lossy(), target.alone()?);
            if !context.json {
                print::line(format_args!("{}\n{}\n", print::styled(print::BOLD, &path), content.trim_end()))?;
            }
            files.push(json!({"path": path, "content": content}));
        }
        let notes = self.host.notes();
        if context.json {
            print::json(&json!({"host": self.host, "files": files, "notes": notes}))?;
        } else {
            print_notes(&notes)?;
        }
        Ok(0)
    }

    fn apply(&self, context: &Context, targets: &[Target], binary: &str) -> Outcome {
        let (host, title) = (self.host, self.host.title());
        let before = setup::registered(host)?;
        let changed = setup::apply(host, targets, if self.remove { Action::Remove } else { Action::Add })?;
        let changed: Vec<_> = changed.iter().map(|path| path.to_string_lossy()).collect();
        let notes = if self.remove { Vec::new() } else { host.notes() };
        if context.json {
            let binary = (!self.remove).then_some(binary);
            print::json(
                &json!({"host": host, "binary": binary, "previous": before, "changed": changed, "notes": notes}),
            )?;
            return Ok(0);
        }
        print::line(match (self.remove, changed.is_empty(), before.filter(|old| old != binary)) {
            (true, true, _) => format!("{title} was not set up."),
            (true, false, _) => format!("subvisor is removed from {title}."),
            (false, true, _) => format!("{title} is already set up with {binary}."),
            (false, false, Some(old)) => {
                format!("{title} is set up with {binary}, in place of {}.", old.display())
            }
            (false, false, None) => format!("{title} is set up with {binary}."),
        })?;
        changed.iter().try_for_each(|path| print::line(format_args!("  changed {path}")))?;
        print_notes(&notes)?;
        Ok(0)
    }
}

fn print_notes(notes: &[String]) -> std::io::Result<()> {
    notes.iter().try_for_each(|note| print::line(format_args!("- {note}")))
}
