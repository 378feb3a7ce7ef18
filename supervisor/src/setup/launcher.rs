//! The command lines by which a host starts subvisor.

use std::path::{Path, PathBuf};
use std::time::Duration;

use subvisor_protocol::{Code, Result};

const TIMEOUT_OPTION: &str = "--host-timeout";

pub struct Launcher {
    pub binary: String,
    home: Option<String>,
}

impl Launcher {
    /// With no `home`, the server and the hook find one as any other command does.
    pub fn new(home: Option<&Path>) -> Result<Self> {
        Ok(Self { binary: text(&installed()?)?, home: home.map(text).transpose()? })
    }

    /// The binary, then its arguments.
    pub(super) fn words(&self, verb: &str, limit: Duration) -> Vec<String> {
        let limit = format!("{}s", limit.as_secs());
        let home = self.home.iter().flat_map(|home| ["--home", home]);
        [&self.binary, verb].into_iter().chain(home).chain([TIMEOUT_OPTION, &limit]).map(Into::into).collect()
    }

    pub(super) fn hook_line(&self, limit: Duration) -> String {
        shlex::try_join(self.words("hook", limit).iter().map(String::as_str)).expect("no path holds a NUL")
    }
}

/// Whether a shell line runs the hook, wherever the binary was then and whatever it was called.
pub fn is_hook_line(line: &str) -> bool {
    match shlex::split(line).as_deref() {
        Some([program, verb, options @ ..]) if verb == "hook" => {
            Path::new(program).ends_with("subvisor") || options.iter().any(|word| word == TIMEOUT_OPTION)
        }
        _ => false,
    }
}

pub fn on_path(name: &Path) -> Option<PathBuf> {
    subvisor_worker::os::find_program(name, std::env::var_os("PATH").as_deref())
}

/// This binary, by the name that it was called by. Package managers install a link to a versioned
/// file, and only the link outlasts an upgrade.
fn installed() -> Result<PathBuf> {
    let real = std::env::current_exe()
        .map_err(|error| Code::Unavailable.because(format!("cannot find this binary: {error}")))?;
    let called = || {
        let name = PathBuf::from(std::env::args_os().next()?);
        let path = if name.components().count() > 1 { name } else { on_path(&name)? };
        std::path::absolute(path).ok().filter(|path| path.canonicalize().is_ok_and(|file| file == real))
    };
    Ok(called().unwrap_or(real))
}

fn text(path: &Path) -> Result<String> {
    path.to_str().map(Into::into).ok_or_else(|| {
        Code::InvalidInput
            .because(format!("a settings file cannot name {}, which is not UTF-8; rename it", path.display()))
    })
}
