//! The file that `batch` runs: a task a line.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::value::RawValue;
use subvisor_protocol::codec::MAX_FRAME_BYTES;
use subvisor_protocol::limits::{Key, parse_setting};
use subvisor_protocol::messages::BatchSize;
use subvisor_protocol::text::{clip, decode, harmless, lines, quote};
use subvisor_protocol::units::show_size;
use subvisor_protocol::{Bytes, Client, Code, Error, Permissions, Result, Runner, Scope, TaskSpec, Work};

use super::options::{self, Options, setting};

/// A value as it was written. Read as a number, the argument `3.10` would become `3.1`.
type Typed<'a> = &'a RawValue;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "an object, in { }")]
struct Line<'a> {
    #[serde(borrow)]
    command: Option<Typed<'a>>,
    agent: Option<String>,
    runner: Option<Runner>,
    prompt: Option<String>,
    stdin: Option<PathBuf>,
    key: Option<Typed<'a>>,
    description: Option<String>,
    cwd: Option<PathBuf>,
    env: Option<Typed<'a>>,
    model: Option<String>,
    permissions: Option<Permissions>,
    scope: Option<Scope>,
    worktree: Option<bool>,
    sandbox: Option<bool>,
    set: Option<Typed<'a>>,
    timeout: Option<Typed<'a>>,
    #[serde(alias = "max-tool-calls", alias = "max_tool_calls")]
    max_tool_calls: Option<Typed<'a>>,
    #[serde(alias = "max-cost", alias = "max_cost")]
    max_cost: Option<Typed<'a>>,
}

/// Up to this many tasks cost too little to be worth asking whether they could fit.
const FEW: usize = 2000;

/// The number of each line that holds a task, and the tasks.
pub async fn read(path: &Path, jobs: Option<u64>, client: &Client) -> Result<(Vec<u64>, Vec<TaskSpec>)> {
    let refusal = |code: Code, why: &str| code.because(format!("{}; nothing was started", harmless(why)));
    let file = options::read(path)?;
    let text = decode(&file).map_err(|why| refusal(Code::InvalidInput, &why))?;
    // A task takes twenty times the room of a short line, so they are counted before they are built.
    if task_lines(text).nth(FEW).is_some() {
        let keys = task_lines(text).map_while(|(_, line)| parse(line).ok()).map(|line| line.key);
        let keys = keys.map(|key| scalar("key", key?).ok());
        client.check_room(BatchSize::of(jobs, keys)).await?;
    }
    let mut inputs = Inputs { bytes: 0, is_stdin_taken: options::is_stdin(path) };
    let task = |(number, line)| match spec(line, &mut inputs) {
        Ok(spec) => Ok((number, spec)),
        Err(error) => Err(refusal(error.code, &format!("line {number}: {error}"))),
    };
    task_lines(text).map(task).collect()
}

fn task_lines(text: &str) -> impl Iterator<Item = (u64, &str)> {
    // Files that were joined have a mark each.
    let numbered = (1..).zip(lines(text).map(|line| line.trim_start_matches('\u{feff}').trim()));
    numbered.filter(|(_, line)| !(line.is_empty() || line.starts_with('#') || line.starts_with("//")))
}

fn invalid(why: impl std::fmt::Display) -> Error {
    Code::InvalidInput.because(why)
}

/// What the lines so far have read for their `stdin`.
struct Inputs {
    bytes: usize,
    is_stdin_taken: bool,
}

impl Inputs {
    fn read(&mut self, path: &Path) -> Result<Vec<u8>> {
        if options::is_stdin(path) && std::mem::replace(&mut self.is_stdin_taken, true) {
            return Err(invalid("`-` can be read only once; give `stdin` a file"));
        }
        let input = options::read(path)?;
        self.bytes += input.len();
        if self.bytes > MAX_FRAME_BYTES {
            return Err(Code::TooLarge.because(format!(
                "the `stdin` files are over {} together; split the batch, or have the tasks open them",
                show_size(MAX_FRAME_BYTES as u64)
            )));
        }
        Ok(input)
    }
}

fn parse(text: &str) -> Result<Line<'_>> {
    if !text.starts_with('{') {
        let way_out =
            if text.starts_with('[') { "; `jq -c '.[]'` turns an array into such lines" } else { "" };
        return Err(invalid(format!(
            r#"each line must be one JSON object, as in {{"command": ["ls", "-l"]}}{way_out}"#
        )));
    }
    serde_json::from_str(text).map_err(|error| {
        let why = error.to_string().replace(" at line 1 column ", " at column ");
        let way_out = if error.is_eof() { "; a task stands on one line, as `jq -c .` puts it" } else { "" };
        invalid(format!("{}{way_out}", clip(&why, 1000)))
    })
}

fn spec(text: &str, inputs: &mut Inputs) -> Result<TaskSpec> {
    let line = parse(text)?;
    let argv = |command: Typed| match serde_json::from_str::<Vec<Typed>>(command.get()) {
        Ok(words) if !words.is_empty() => {
            words.iter().map(|word| scalar("command", word).map(Bytes::from)).collect()
        }
        _ => Err(invalid(r#"`command` must be a list, as in ["ls", "-l"] or ["sh", "-c", "ls | wc"]"#)),
    };
    let work = match (line.command, line.agent, line.runner, line.prompt, line.stdin) {
        (Some(command), None, None, None, stdin) => {
            let stdin = stdin.map(|path| inputs.read(&path)).transpose()?;
            Work::Command { argv: argv(command)?, stdin: Bytes(stdin.unwrap_or_default()) }
        }
        (Some(command), None, Some(runner), prompt, None) => {
            Work::Program { runner, argv: argv(command)?, prompt: prompt.unwrap_or_default() }
        }
        (None, role, None, Some(prompt), None) => Work::Agent { role, prompt },
        _ => return Err(invalid("give `command`, or `agent` and `prompt`, or `runner` and `command`")),
    };
    let short = |key: Key, field: &str, value: Option<Typed>| {
        value.map(|value| setting(key)(&scalar(field, value)?)).transpose()
    };
    let options = Options {
        description: line.description,
        cwd: line.cwd,
        env: pairs("env", line.env)?.into_iter().map(|(name, value)| (name.into(), value.into())).collect(),
        model: line.model,
        permissions: line.permissions,
        scope: line.scope,
        worktree: line.worktree.unwrap_or_default(),
        sandbox: line.sandbox.unwrap_or_default(),
        set: pairs("set", line.set)?
            .iter()
            .map(|(key, value)| parse_setting(&format!("{key}={value}")))
            .collect::<Result<_>>()?,
        timeout: short(Key::Timeout, "timeout", line.timeout)?,
        max_tool_calls: short(Key::MaxToolCalls, "maxToolCalls", line.max_tool_calls)?,
        max_cost: short(Key::MaxCostUsd, "maxCost", line.max_cost)?,
    };
    Ok(options.spec(work, line.key.map(|key| scalar("key", key)).transpose()?))
}

/// A value as it would be typed after a flag.
fn scalar(field: &str, value: Typed) -> Result<String> {
    let text = value.get();
    let plain = match text.as_bytes() {
        [b'"', ..] => serde_json::from_str(text).ok(),
        [b'{' | b'[', ..] | b"null" => None,
        _ => Some(text.into()),
    };
    plain.ok_or_else(|| invalid(format!("{} in {} must be text or a number", quote(text), quote(field))))
}

/// An object, or a list of `KEY=VALUE` as the flag takes them.
fn pairs(field: &str, value: Option<Typed>) -> Result<Vec<(String, String)>> {
    let text = value.map_or("{}", RawValue::get);
    if let Ok(members) = serde_json::from_str::<BTreeMap<String, Typed>>(text) {
        return members
            .into_iter()
            .map(|(key, value)| scalar(&key, value).map(|value| (key, value)))
            .collect();
    }
    let split = |item: &String| item.split_once('=').map(|(key, value)| (key.into(), value.into()));
    (serde_json::from_str::<Vec<String>>(text).ok())
        .and_then(|items| items.iter().map(split).collect())
        .ok_or_else(|| invalid(format!(r#"`{field}` must be an object, as in {{"KEY": "VALUE"}}"#)))
}
