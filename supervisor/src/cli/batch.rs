//! `batch`.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::Batch;
use subvisor_protocol::units::Usd;
use subvisor_protocol::{RunId, Status, Task, Usage};
use tokio::sync::Notify;

use super::attend::{self, Attendant};
use super::options::{Setting, setting};
use super::{Context, Failure, Outcome, batch_file, exit_code, print};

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
    #[arg(long, short, value_name = "N", value_parser = parse_jobs, allow_negative_numbers = true)]
    jobs: Option<u64>,
    /// Stop all of them when they have cost this much together
    #[arg(long, value_name = "USD", value_parser = setting(Key::MaxCostUsd), allow_negative_numbers = true)]
    max_cost: Option<Setting>,
}

fn parse_jobs(text: &str) -> Result<u64, &'static str> {
    text.parse().ok().filter(|&jobs| jobs > 0).ok_or("give a whole number, 1 or more")
}

#[derive(Serialize)]
struct Numbered<T> {
    line: u64,
    #[serde(flatten)]
    task: T,
}

impl Args {
    pub async fn run(self, context: &Context) -> Outcome {
        let (lines, specs) = batch_file::read(&self.file, self.jobs, &context.client).await?;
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

        let reused = watch.accepted().iter().filter(|each| !each.fresh).count();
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
            let reused = (reused > 0).then(|| format!("; {reused} had a known key, and did not run again"));
            print::note(report.totals() + &reused.unwrap_or_default());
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
                print::result(task, true)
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
