//! `show`.

use std::fmt::Write;
use std::time::Duration;

use serde::Serialize;
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::messages::{Deadline, Detail, ProcessInfo, Target};
use subvisor_protocol::text::harmless;
use subvisor_protocol::units::{Timestamp, show_duration, show_size};
use subvisor_protocol::{Event, Kind, Record};

use super::print::{self, BOLD, DIM, styled};
use super::{Context, Outcome, table};

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor show t-k3f")]
pub struct Args {
    /// The task, or the beginning of its id
    id: String,
    /// An earlier run of a task that was continued
    #[arg(long, value_name = "N")]
    run: Option<u32>,
}

#[derive(Serialize)]
struct Json<'a, T> {
    #[serde(flatten)]
    task: T,
    limits: serde_json::Map<String, serde_json::Value>,
    timeline: Vec<serde_json::Value>,
    processes: &'a [ProcessInfo],
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let detail = context
            .client
            .show(Target { task: context.client.resolve(&self.id).await?, run: self.run })
            .await?;
        if !context.json {
            return print::bytes(render(&detail)).map(|()| 0).map_err(Into::into);
        }
        let per_task = Key::ALL.iter().filter(|key| key.per_task().is_ok());
        print::json(&Json {
            task: detail.task.flat(),
            limits: per_task.map(|&key| (key.to_string(), key.json(detail.limits.get(key)))).collect(),
            timeline: detail.timeline.iter().map(Event::flat).collect(),
            processes: &detail.processes,
        })?;
        Ok(0)
    }
}

fn render(Detail { task, timeline, processes, limits, deadline }: &Detail) -> String {
    let record = &task.record;
    let reason = record.reason.map(|reason| format!(" ({reason})")).unwrap_or_default();
    let mut page = format!(
        "{} {}\n",
        styled(BOLD, record.id),
        styled(print::status_style(record.status), format!("{}{reason}", record.status))
    );
    for (name, value) in facts(record, *deadline) {
        let _ = value
            .map(|value| writeln!(page, "  {} {}", styled(DIM, format!("{name:<11}")), harmless(&value)));
    }
    let mut section = |title: &str, lines: Vec<String>| {
        if !lines.is_empty() {
            let _ = writeln!(page, "\n{}", styled(BOLD, title));
            page.extend(lines.iter().map(|line| format!("  {}\n", harmless(line))));
        }
    };
    let event = |event: &Event| {
        format!("{:>7}  {}", format!("+{}", show_duration(event.at.since(record.queued_at))), event.kind)
    };
    section("Limits", limits_in_force(record, limits));
    section("Timeline", timeline.iter().map(event).collect());
    let process = |process: &ProcessInfo| {
        let (memory, indent) = (show_size(process.memory_bytes), "  ".repeat(process.depth.min(20) as usize));
        let cpu = show_duration(Duration::from_millis(process.cpu_ms));
        table::fit(
            &format!("{:>7}  {memory:>9}  {cpu:>7} CPU  {indent}{}", process.pid, process.name),
            table::width().saturating_sub(2),
        )
    };
    section("Processes", processes.iter().map(process).collect());
    section("Result", print::result_text(task).lines().map(|line| line.replace('\t', "    ")).collect());
    page
}

/// Those that are on and mean something for its kind, as `set` takes them, in lines that fit.
fn limits_in_force(record: &Record, limits: &Limits) -> Vec<String> {
    let only_for_agents =
        [Key::MaxToolCalls, Key::BreakerEnabled, Key::BreakerThreshold, Key::MaxRetries, Key::RetryDelay];
    let applies =
        |key: &Key| key.per_task().is_ok() && (record.kind == Kind::Agent || !only_for_agents.contains(key));
    let (mut lines, width) = (Vec::<String>::new(), table::width().saturating_sub(2));
    for key in Key::ALL.iter().copied().filter(applies).filter(|key| limits.get(*key).is_some()) {
        let setting = format!("{key}={}", key.show(limits.get(key)));
        match lines.last_mut().filter(|line| line.len() + 2 + setting.len() <= width) {
            Some(line) => line.extend(["  ", &setting]),
            None => lines.push(setting),
        }
    }
    lines
}

/// The parts that are known, if any is.
fn list(parts: impl IntoIterator<Item = Option<String>>) -> Option<String> {
    Some(parts.into_iter().flatten().collect::<Vec<_>>().join(", ")).filter(|list| !list.is_empty())
}

fn facts(record: &Record, deadline: Option<Deadline>) -> Vec<(&'static str, Option<String>)> {
    fn named(name: &str, value: Option<impl std::fmt::Display>) -> Option<String> {
        value.map(|value| format!("{name} {value}"))
    }
    let (now, is_live) = (Timestamp::now(), !record.status.is_terminal());
    let ago = |at: Timestamp| format!("{} ago", show_duration(now.since(at)));
    let above = |figure: u64, least: u64| Some(figure).filter(|&figure| figure > least);
    let usage = record.usage;
    vec![
        ("description", Some(record.description.clone())),
        ("message", record.message.clone()),
        (
            "agent",
            list([
                record.role.clone(),
                named("model", record.model.as_ref()),
                named("run", above(record.run.into(), 1)),
                named("attempt", above(record.attempt.into(), 1)),
            ]),
        ),
        (
            "session",
            list([
                Some(record.session.to_string()),
                named("turn", Some(record.turn)),
                named("key", record.key.as_ref()),
            ]),
        ),
        ("parent", record.parent.map(|parent| parent.to_string())),
        ("folder", list([Some(record.cwd.clone()), record.sandbox.then(|| "sandboxed".into())])),
        (
            "worktree",
            record.worktree.as_ref().map(|worktree| format!("{}, from {}", worktree.branch, worktree.base)),
        ),
        (
            "time",
            list([
                Some(print::elapsed(record)),
                named("queued", Some(record.queued_at)),
                named("progress", record.last_progress_at.filter(|_| is_live).map(ago)),
            ]),
        ),
        (
            "deadline",
            deadline.map(|Deadline { at, key }| format!("in {}, by {key}", show_duration(at.since(now)))),
        ),
        (
            "process",
            list([
                named("pid", record.pid),
                named("worker", record.worker_pid.filter(|_| is_live)),
                named("exit code", record.exit_code),
                named("signal", record.signal),
                named("stopped by", record.stopped_by),
                named("leftovers", record.leftovers.filter(|&count| count > 0)),
            ]),
        ),
        ("survivors", list(record.survivors.iter().map(|pid| Some(pid.to_string())))),
        (
            "resources",
            list([
                named("CPU", record.cpu_ms.map(Duration::from_millis).map(show_duration)),
                named("memory", record.memory_bytes.map(show_size)),
            ]),
        ),
        (
            "tool calls",
            list([
                record.tool_calls.map(|calls| calls.to_string()),
                named("last", record.last_tool.as_ref()),
                record.last_tool_input.clone(),
            ]),
        ),
        ("denied", list(record.denied_tools.iter().cloned().map(Some))),
        (
            "usage",
            list([
                named("tokens in", usage.input_tokens),
                named("out", usage.output_tokens),
                usage.cost_usd.map(|cost| cost.to_string()),
            ]),
        ),
        (
            "output",
            list([
                Some(show_size(record.output_bytes)),
                named("dropped", above(record.dropped_bytes, 0).map(show_size)),
            ]),
        ),
    ]
}
