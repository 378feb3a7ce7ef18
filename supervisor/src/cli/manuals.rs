//! `completions` and `man`, both made from the argument parser.

use std::io;

use clap::CommandFactory;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use super::{Cli, Outcome, print};

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor completions bash > ~/.local/share/bash-completion/completions/subvisor")]
pub struct Completions {
    shell: clap_complete::Shell,
}

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor man > ~/.local/share/man/man1/subvisor.1")]
pub struct Manual {}

const EXIT_STATUS: &str = "run, continue, batch and wait exit with 0 for a completed task, a command's own code, \
    128+N for a death by signal N, 127 for a missing program, 126 for one that cannot start, 124 for a cancelled \
    task, 75 when they give up waiting, and 1 for any other failure. All commands exit with 2 for wrong usage, \
    and with 125 when subvisor refuses or fails.";
const FILES: &str = "~/.config/subvisor/config.jsonc holds limits and roles, and ~/.local/state/subvisor the \
    socket, the store and the logs. With --home or SUBVISOR_HOME, all are in that folder.";

impl Completions {
    pub fn run(self) -> Outcome {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut Cli::command(), "subvisor", &mut script);
        Ok(print::bytes(script).map(|()| 0)?)
    }
}

impl Manual {
    pub fn run(self) -> Outcome {
        Ok(page().and_then(print::bytes).map(|()| 0)?)
    }
}

/// One page for all verbs, so that one file is all there is to install.
fn page() -> io::Result<Vec<u8>> {
    let mut command = Cli::command().disable_help_subcommand(true);
    command.build();
    let (man, mut page, mut rest) = (Man::new(command.clone()), Vec::new(), Roff::new());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_options_section(&mut page)?;
    rest.control("SH", ["COMMANDS"]);
    describe_verbs(&command, "subvisor", &mut rest);
    for (title, text) in [("EXIT STATUS", EXIT_STATUS), ("FILES", FILES)] {
        rest.control("SH", [title]).text([roman(text)]);
    }
    rest.to_writer(&mut page).map(|()| page)
}

fn describe_verbs(command: &clap::Command, path: &str, page: &mut Roff) {
    for verb in command.get_subcommands() {
        let path = format!("{path} {}", verb.get_name());
        if verb.has_subcommands() {
            describe_verbs(verb, &path, page);
            continue;
        }
        let help = verb
            .clone()
            .mut_args(|arg| {
                let is_everywhere = arg.is_global_set() || arg.get_id() == "help" || arg.is_hide_set();
                arg.hide(is_everywhere)
            })
            .term_width(72)
            .render_help()
            .to_string();
        page.control("SS", [path.as_str()])
            .control("nf", [])
            .text([roman(help.trim_end())])
            .control("fi", []);
    }
}
