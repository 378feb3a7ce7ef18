//! `top`.

use std::io::{self, IsTerminal};

use subvisor_protocol::Code;

use super::{BY_SIGNAL, Context, Outcome, print};
use crate::top::{self, Order};

#[derive(clap::Args)]
#[command(after_help = "Press ? inside for the keys.

Example:
  subvisor top --sort rate --flat")]
pub struct Args {
    /// What comes first
    #[arg(long, value_name = "KEY", value_enum, default_value_t)]
    sort: Order,
    /// One list, not a tree by session and parent
    #[arg(long)]
    flat: bool,
    /// Only tasks that have all of these words
    #[arg(long, value_name = "WORDS", default_value = "", hide_default_value = true)]
    filter: String,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let is_dumb = std::env::var_os("TERM").is_some_and(|name| name == "dumb");
        let refuse = |why: &str| Err(Code::Unsupported.because(why).into());
        if context.json {
            return refuse(
                "top has no JSON; use `subvisor list --json` or `subvisor events --follow --json`",
            );
        }
        if is_dumb || !io::stdin().is_terminal() || !io::stdout().is_terminal() {
            return refuse(
                "top needs a terminal that it can draw on; `subvisor list --tree` prints the tasks",
            );
        }
        let arrangement = top::Arrangement {
            order: self.sort,
            is_flat: self.flat,
            filter: self.filter,
            is_reversed: false,
        };
        let signal = top::run(&context.client, arrangement, print::takes_colour()).await?;
        Ok(signal.map_or(0, |signal| BY_SIGNAL + signal))
    }
}
