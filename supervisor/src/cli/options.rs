//! The options of a task, as flags of `run` and `continue` and as fields of a batch line.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use clap::builder::{OsStringValueParser, PossibleValuesParser, TypedValueParser};
use strum::VariantNames;
use subvisor_protocol::limits::{Amount, Key, parse_setting};
use subvisor_protocol::messages::MAX_INPUT_BYTES;
use subvisor_protocol::text::{decode, quote};
use subvisor_protocol::units::show_size;
use subvisor_protocol::{Bytes, Code, Permissions, Result, Scope, TaskSpec, Work};

pub type Setting = (Key, Amount);

#[derive(clap::Args, Default)]
pub struct Options {
    /// What to call the task in lists and results
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub description: Option<String>,
    /// Run in this folder
    #[arg(long, value_name = "DIR")]
    pub cwd: Option<PathBuf>,
    /// Set a variable, on top of this environment
    #[arg(long, value_name = "K=V", value_parser = OsStringValueParser::new().try_map(parse_variable))]
    pub env: Vec<(Bytes, Bytes)>,
    /// The agent's model
    #[arg(long)]
    pub model: Option<String>,
    /// What the agent may do
    #[arg(long, value_parser = choice::<Permissions>())]
    pub permissions: Option<Permissions>,
    /// With `session`, the task is neither joined nor cancelled with its turn
    #[arg(long, value_parser = choice::<Scope>())]
    pub scope: Option<Scope>,
    /// Run in a new git worktree, on a branch from HEAD
    #[arg(long)]
    pub worktree: bool,
    /// Let it write only in its folder, its own TMPDIR and its agent's state
    #[arg(long)]
    pub sandbox: bool,
    /// Set a limit, such as graceMs=2s; `subvisor config show` lists them
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_setting)]
    pub set: Vec<Setting>,
    /// Short for --set timeoutMs=DURATION
    #[arg(long, value_name = "DURATION", value_parser = setting(Key::Timeout), allow_hyphen_values = true)]
    pub timeout: Option<Setting>,
    /// Short for --set maxToolCalls=N
    #[arg(long, value_name = "N", value_parser = setting(Key::MaxToolCalls), allow_negative_numbers = true)]
    pub max_tool_calls: Option<Setting>,
    /// Short for --set maxCostUsd=USD
    #[arg(long, value_name = "USD", value_parser = setting(Key::MaxCostUsd), allow_negative_numbers = true)]
    pub max_cost: Option<Setting>,
}

impl Options {
    pub fn spec(self, work: Work, key: Option<String>) -> TaskSpec {
        TaskSpec {
            work,
            key,
            description: self.description,
            cwd: self.cwd.map(Into::into),
            env: self.env.into_iter().collect(),
            model: self.model,
            permissions: self.permissions,
            scope: self.scope,
            worktree: self.worktree,
            sandbox: self.sandbox,
            limits: self
                .set
                .into_iter()
                .chain(self.timeout)
                .chain(self.max_tool_calls)
                .chain(self.max_cost)
                .collect(),
        }
    }
}

pub fn choice<T>() -> impl TypedValueParser<Value = T>
where
    T: VariantNames + FromStr<Err = strum::ParseError> + Clone + Send + Sync + 'static,
{
    PossibleValuesParser::new(T::VARIANTS).try_map(|name| name.parse())
}

pub fn setting(key: Key) -> impl Fn(&str) -> Result<Setting> + Clone {
    move |text| Ok((key, key.parse(text)?))
}

fn parse_variable(text: OsString) -> Result<(Bytes, Bytes)> {
    let Bytes(mut name) = text.into();
    let at = name.iter().position(|&byte| byte == b'=').filter(|&at| at > 0);
    let value = name.split_off(at.ok_or_else(|| Code::InvalidInput.because("write it as NAME=VALUE"))?);
    Ok((Bytes(name), Bytes(value[1..].into())))
}

/// A file, or with `-` this process's stdin.
pub fn open(path: &Path) -> Result<File> {
    let file = match is_stdin(path) {
        true => std::os::fd::AsFd::as_fd(&io::stdin()).try_clone_to_owned().map(File::from),
        false => File::open(path),
    };
    let is_folder = |file: &File| file.metadata().is_ok_and(|file| file.is_dir());
    file.and_then(|file| if is_folder(&file) { Err(io::ErrorKind::IsADirectory.into()) } else { Ok(file) })
        .map_err(unreadable(path))
}

fn unreadable(path: &Path) -> impl Fn(io::Error) -> subvisor_protocol::Error {
    move |error| Code::InvalidInput.because(format!("cannot read {}: {error}", name(path)))
}

pub fn is_stdin(path: &Path) -> bool {
    path.as_os_str() == "-"
}

fn name(path: &Path) -> String {
    if is_stdin(path) { "stdin".into() } else { quote(&path.to_string_lossy()) }
}

/// All of a file, up to the limit of one input.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(path)?.take(MAX_INPUT_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable(path))?;
    if bytes.len() > MAX_INPUT_BYTES {
        let (name, max) = (name(path), show_size(MAX_INPUT_BYTES as u64));
        return Err(Code::TooLarge
            .because(format!("{name} is over {max}; split it, or have the task open it itself")));
    }
    Ok(bytes)
}

/// The text itself, or with `-` what stdin holds.
pub fn text_or_stdin(text: OsString) -> Result<String> {
    let bytes = if text == "-" { read(text.as_ref())? } else { Bytes::from(text).0 };
    Ok(decode(&bytes).map_err(|why| Code::InvalidInput.because(format!("the text's {why}")))?.into())
}
