//! `batch`.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressStyle};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use subvisor_protocol::limits::{Key, parse_setting};
use subvisor_protocol::messages::Batch;
use subvisor_protocol::text::{harmless, quote};
use subvisor_protocol::units::Usd;
use subvisor_protocol::{
    Bytes, Code, Permissions, RunId, Runner, Scope, Status, Task, TaskSpec, Usage, Work,
};
use tokio::sync::Notify;

use super::attend::{self, Attendant};
use super::options::{self, Options, Setting, setting};
use super::{Context, Failure, Outcome, exit_code, print};

/// With this many still to come, results are fetched and acknowledged a few at a time, which saves
/// each a commit of its own.
const MANY: usize = 64;
const GATHERING: std::time::Duration = std::time::Duration::from_millis(20);

#[derive(clap::Args)]
#[command(
    after_help = r#"A line has "command", or "agent" and "prompt", and any option of `run`. With keys, running
the file again repeats only what failed.

Example:
  echo '{"command": ["cargo", "test"], "key": "test", "timeout": "10m"}' > jobs.jsonl
  subvisor batch --jobs 4 jobs.jsonl"#
)]
pub struct Args {
    /// - reads stdin
    file: PathBuf,
    /// How many run at once
    #[arg(long, short, value_name = "N", value_parser = clap::value_parser!(u64).range(1..), allow_negative_numbers = true)]
    jobs: Option<u64>,
    /// Stop all of them when they have cost this much together
    #[arg(long, value_name = "USD", value_parser = setting(Key::MaxCostUsd), allow_negative_numbers = true)]
    max_cost: Option<Setting>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase", expecting = "an object, in { }")]
struct Line {
    command: Option<Value>,
    agent: Option<String>,
    runner: Option<Runner>,
    prompt: Option<String>,
    stdin: Option<PathBuf>,
    key: Option<Value>,
    description: Option<String>,
    cwd: Option<PathBuf>,
    env: Option<Value>,
    model: Option<String>,
    permissions: Option<Permissions>,
    scope: Option<Scope>,
    worktree: Option<bool>,
    sandbox: Option<bool>,
    set: Option<Value>,
    timeout: Option<Value>,
    #[serde(alias = "max-tool-calls", alias = "max_tool_calls")]
    max_tool_calls: Option<Value>,
    #[serde(alias = "max-cost", alias = "max_cost")]
    max_cost: Option<Value>,
}

#[derive(Serialize)]
struct Numbered<T> {
    line: u64,
    #[serde(flatten)]
    task: T,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let (lines, specs) = parse(&options::read(&self.file)?)?;
        let batch = Batch {
            jobs: self.jobs,
            max_cost: self.max_cost.and_then(|(_, amount)| amount).map(Usd),
            lines: lines.clone(),
        };
        let mut attendant = Attendant::new()?;
        let mut watch = attendant.or_exit(context.client.batch(specs, batch)).await?;
        watch.warnings().iter().for_each(print::note);
        let mut report = Report::new(lines.len(), context.json);
        watch
            .accepted()
            .iter()
            .zip(&lines)
            .for_each(|(each, line)| report.lines_of.entry(each.run).or_default().push(*line));

        let (owned, unwritable) = (attend::owned(&watch), Notify::new());
        let follow = async {
            while !watch.remaining().is_empty() {
                let tasks = watch.next(None, u32::MAX).await?;
                // On another thread, so that a stalled reader cannot keep Ctrl-C from the tasks.
                let write = move || tasks.iter().try_for_each(|task| report.add(task)).map(|()| report);
                report = tokio::task::spawn_blocking(write).await.map_err(std::io::Error::from)??;
                watch.acknowledge().await?;
                if watch.remaining().len() > MANY {
                    tokio::time::sleep(GATHERING).await;
                }
            }
            Ok::<_, Failure>(report)
        };
        let report = attendant.during(&context.client, owned, &unwritable, follow).await?;
        attendant.leave();
        report.bar.finish_and_clear();
        if !context.json {
            print::note(report.totals());
        }
        Ok(report.first_failure.map_or(0, |(_, code)| code))
    }
}

struct Report {
    json: bool,
    /// Lines with the same key share a task.
    lines_of: HashMap<RunId, Vec<u64>>,
    bar: ProgressBar,
    counts: BTreeMap<Status, usize>,
    spent: Usage,
    /// The earliest line that did not complete, and its exit code.
    first_failure: Option<(u64, i32)>,
}

impl Report {
    fn new(lines: usize, json: bool) -> Self {
        let style = ProgressStyle::with_template("{bar:24} {pos}/{len} {elapsed} {wide_msg}")
            .expect("the template is valid");
        let bar = ProgressBar::new(lines as u64).with_style(style);
        if !bar.is_hidden() {
            bar.enable_steady_tick(std::time::Duration::from_millis(250));
        }
        Self {
            json,
            lines_of: HashMap::new(),
            bar,
            counts: BTreeMap::new(),
            spent: Usage::default(),
            first_failure: None,
        }
    }

    fn add(&mut self, task: &Task) -> std::io::Result<()> {
        let record = &task.record;
        self.spent = self.spent.plus(record.usage);
        for &line in &self.lines_of[&record.run_id()] {
            *self.counts.entry(record.status).or_default() += 1;
            if record.status != Status::Completed {
                self.first_failure = self.first_failure.into_iter().chain([(line, exit_code(record))]).min();
            }
            self.bar.suspend(|| {
                if self.json {
                    return print::json(&Numbered { line, task: task.flat() });
                }
                if record.status != Status::Completed {
                    print::note(format_args!("line {line}: {}", print::summary(record)));
                }
                print::text(print::result_text(task), true)
            })?;
            self.bar.inc(1);
        }
        if !self.bar.is_hidden() {
            self.bar.set_message(self.totals());
        }
        Ok(())
    }

    fn totals(&self) -> String {
        let counts = self.counts.iter().map(|(status, count)| format!("{count} {status}"));
        let parts: Vec<_> = counts.chain(self.spent.cost_usd.map(|cost| cost.to_string())).collect();
        if parts.is_empty() { "the batch has no tasks".into() } else { parts.join(", ") }
    }
}

/// The number of each line that holds a task, and the tasks.
fn parse(file: &[u8]) -> Result<(Vec<u64>, Vec<TaskSpec>), subvisor_protocol::Error> {
    let mut tasks = (Vec::new(), Vec::new());
    for (number, line) in (1..).zip(file.split(|&byte| byte == b'\n')) {
        let wrong = |why: &str| {
            Code::InvalidInput.because(format!("line {number}: {}; nothing was started", harmless(why)))
        };
        let line = str::from_utf8(line).map_err(|_| wrong("it is not UTF-8; save the file as that"))?;
        let line = line.trim_start_matches('\u{feff}').trim();
        if !(line.is_empty() || line.starts_with('#') || line.starts_with("//")) {
            tasks.extend([(number, spec(line).map_err(|why| wrong(&why))?)]);
        }
    }
    Ok(tasks)
}

fn spec(text: &str) -> Result<TaskSpec, String> {
    if !text.starts_with('{') {
        let way_out =
            if text.starts_with('[') { "; `jq -c '.[]'` turns an array into such lines" } else { "" };
        return Err(format!(
            r#"each line must be one JSON object, as in {{"command": ["ls", "-l"]}}{way_out}"#
        ));
    }
    let line: Line = serde_json::from_str(text)
        .map_err(|error| error.to_string().replace(" at line 1 column ", " at column "))?;
    let argv = |command: Value| match command {
        Value::Array(words) if !words.is_empty() => {
            words.iter().map(|word| scalar(word).map(Bytes::from)).collect()
        }
        _ => Err(r#"`command` must be a list, as in ["ls", "-l"] or ["sh", "-c", "ls | wc"]"#.to_owned()),
    };
    let work = match (line.command, line.agent, line.runner, line.prompt, line.stdin) {
        (Some(command), None, None, None, stdin) => {
            let stdin = stdin.as_deref().map(options::read).transpose().map_err(|error| error.message)?;
            Work::Command { argv: argv(command)?, stdin: Bytes(stdin.unwrap_or_default()) }
        }
        (Some(command), None, Some(runner), prompt, None) => {
            Work::Program { runner, argv: argv(command)?, prompt: prompt.unwrap_or_default() }
        }
        (None, role, None, Some(prompt), None) => Work::Agent { role, prompt },
        _ => return Err("give `command`, or `agent` and `prompt`, or `runner` and `command`".into()),
    };
    let short = |key: Key, value: Option<Value>| {
        value.map(|value| setting(key)(&scalar(&value)?).map_err(|error| error.message)).transpose()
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
            .map(|(key, value)| parse_setting(&format!("{key}={value}")).map_err(|error| error.message))
            .collect::<Result<_, _>>()?,
        timeout: short(Key::Timeout, line.timeout)?,
        max_tool_calls: short(Key::MaxToolCalls, line.max_tool_calls)?,
        max_cost: short(Key::MaxCostUsd, line.max_cost)?,
    };
    Ok(options.spec(work, line.key.as_ref().map(scalar).transpose()?))
}

/// A value as it would be typed after a flag.
fn scalar(value: &Value) -> Result<String, String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(_) | Value::Bool(_) => Ok(value.to_string()),
        _ => Err(format!("{} must be a string or a number", quote(&value.to_string()))),
    }
}

/// An object, or a list of `KEY=VALUE` as the flag takes them.
fn pairs(field: &str, value: Option<Value>) -> Result<Vec<(String, String)>, String> {
    let wrong = || format!(r#"`{field}` must be an object, as in {{"KEY": "VALUE"}}"#);
    let split = |item: &Value| item.as_str()?.split_once('=').map(|(key, value)| (key.into(), value.into()));
    match value {
        None => Ok(Vec::new()),
        Some(Value::Object(members)) => {
            members.into_iter().map(|(key, value)| Ok((key, scalar(&value)?))).collect()
        }
        Some(Value::Array(items)) => items.iter().map(|item| split(item).ok_or_else(wrong)).collect(),
        Some(_) => Err(wrong()),
    }
}
