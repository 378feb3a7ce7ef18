//! `claude mcp`. Every running Claude Code rewrites the file that lists its servers, so that file is
//! changed by the command that knows how to take turns with them.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use subvisor_protocol::text::clip;
use subvisor_protocol::{Code, Result};

use super::{NAME, launcher};

pub struct Cli(PathBuf);

impl Cli {
    pub fn find() -> Option<Self> {
        launcher::on_path("claude".as_ref()).map(Self)
    }

    pub fn replace(&self, old: Option<Value>, new: Option<Value>) -> Result<()> {
        let add = |server: &Value| self.mcp("add-json", Some(server));
        // It refuses to add a name that it has.
        if old.is_some() {
            self.mcp("remove", None)?;
        }
        new.iter().try_for_each(add).inspect_err(|_| _ = old.iter().try_for_each(add))
    }

    fn mcp(&self, verb: &str, server: Option<&Value>) -> Result<()> {
        let mut command = Command::new(&self.0);
        command.args(["mcp", verb, "--scope", "user", NAME]).args(server.map(Value::to_string));
        let why = match command.output() {
            Ok(output) if output.status.success() => return Ok(()),
            Ok(output) => {
                let said = [output.stderr, output.stdout].concat();
                format!("{}: {}", output.status, clip(String::from_utf8_lossy(&said).trim(), 500))
            }
            Err(error) => error.to_string(),
        };
        Err(Code::Unavailable.because(format!(
            "`{} mcp {verb}` failed ({why}); mend that, or edit by hand what --print shows",
            self.0.display()
        )))
    }
}
