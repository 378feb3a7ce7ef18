//! `metrics`.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde::Serialize;
use subvisor_protocol::Status;
use subvisor_protocol::metrics::{Metrics, RoleMetrics};
use subvisor_protocol::text::harmless;

use super::{Context, Outcome, print};

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor metrics > subvisor.new && mv subvisor.new /var/lib/node_exporter/subvisor.prom")]
pub struct Args {}

type Labels = BTreeMap<&'static str, String>;

#[derive(Serialize)]
struct Family {
    name: String,
    help: &'static str,
    samples: Vec<Sample>,
}

#[derive(Serialize)]
struct Sample {
    labels: Labels,
    value: f64,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let metrics = context.client.metrics().await?;
        let up = single("up", "Whether a supervisor runs.", metrics.is_some().into());
        let families: Vec<_> = [up].into_iter().chain(metrics.iter().flat_map(families)).collect();
        match context.json {
            true => print::json(&families)?,
            false => print::bytes(families.iter().map(render).collect::<String>())?,
        }
        Ok(0)
    }
}

fn family(name: &str, help: &'static str, samples: impl IntoIterator<Item = (Labels, f64)>) -> Family {
    let samples = samples.into_iter().map(|(labels, value)| Sample { labels, value }).collect();
    Family { name: format!("subvisor_{name}"), help, samples }
}

fn single(name: &str, help: &'static str, value: f64) -> Family {
    family(name, help, [(Labels::new(), value)])
}

fn families(metrics: &Metrics) -> Vec<Family> {
    let roles = || metrics.roles.iter();
    let by_role = |name, help, figure: fn(&RoleMetrics) -> Option<f64>| {
        family(
            name,
            help,
            roles().filter_map(|(role, own)| Some(([("role", role.clone())].into(), figure(own)?))),
        )
    };
    let live = [Status::Pending, Status::Running, Status::Stopping].map(|status| {
        let count: u64 = roles().filter_map(|(_, own)| own.runs.get(&(status, None))).sum();
        ([("status", status.to_string())].into(), count as f64)
    });
    let ended = roles().flat_map(|(role, own)| {
        own.runs.iter().filter(|((status, _), _)| status.is_terminal()).map(|((status, reason), count)| {
            let reason = reason.map_or("none".into(), |reason| reason.to_string());
            (
                [("role", role.clone()), ("status", status.to_string()), ("reason", reason)].into(),
                *count as f64,
            )
        })
    });
    vec![
        family(
            "build_info",
            "The supervisor's version.",
            [([("version", metrics.version.clone())].into(), 1.0)],
        ),
        single(
            "start_time_seconds",
            "When the supervisor started, and its counters with it.",
            metrics.started_at.0 as f64 / 1000.0,
        ),
        family("tasks", "Unfinished tasks.", live),
        single("sessions", "Open sessions.", metrics.sessions as f64),
        single("undelivered_results", "Results that their turn has not read.", metrics.undelivered as f64),
        single(
            "longest_wait_seconds",
            "The age of the oldest pending task.",
            metrics.longest_wait.as_secs_f64(),
        ),
        single(
            "longest_silence_seconds",
            "The longest that a running agent has shown no progress.",
            metrics.longest_silence.as_secs_f64(),
        ),
        single(
            "storage_failing",
            "Whether the last write to the store failed.",
            metrics.is_storage_failing.into(),
        ),
        family("runs_ended_total", "Runs that have ended.", ended),
        by_role("run_seconds_total", "The running time of the runs that have ended.", |own| {
            Some(own.running_time.as_secs_f64())
        }),
        by_role("tool_calls_total", "Tool calls, of running tasks too.", |own| Some(own.tool_calls as f64)),
        by_role("input_tokens_total", "Input tokens, of running tasks too.", |own| {
            Some(own.usage.input_tokens? as f64)
        }),
        by_role("output_tokens_total", "Output tokens, of running tasks too.", |own| {
            Some(own.usage.output_tokens? as f64)
        }),
        by_role("cost_usd_total", "Dollars spent, by running tasks too.", |own| {
            own.usage.cost_usd.map(f64::from)
        }),
    ]
}

fn render(Family { name, help, samples }: &Family) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    let mut text = format!("# HELP {name} {help}\n# TYPE {name} {kind}\n");
    for Sample { labels, value } in samples {
        let quoted = |(key, value): (_, &String)| {
            format!("{key}=\"{}\"", harmless(value).replace('\\', r"\\").replace('"', "\\\""))
        };
        let labels = labels.iter().map(quoted).collect::<Vec<_>>().join(",");
        let _ = if labels.is_empty() {
            writeln!(text, "{name} {value}")
        } else {
            writeln!(text, "{name}{{{labels}}} {value}")
        };
    }
    text
}
