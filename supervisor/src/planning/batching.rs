//! Planning all of a call's tasks, in bounded memory.

use subvisor_protocol::job::{Launch, Program};
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::messages::{Batch, BatchSize};
use subvisor_protocol::units::show_size;
use subvisor_protocol::{Code, Result, TaskSpec};

use super::{Planned, Planner};
use crate::core::Entry;

/// Each task has its own copy of its role, so a short file can ask for very much.
const MAX_ROLE_BYTES: usize = 512 << 20;

impl Planner<'_> {
    pub fn plan_all(
        &self,
        tasks: Vec<TaskSpec>,
        batch: Option<&Batch>,
        earlier: Option<&Entry>,
    ) -> Result<Vec<Planned>> {
        let mut copied = 0;
        let mut plan = |spec| {
            let planned = self.plan(spec, earlier)?;
            copied += role_bytes(&planned.launch);
            if copied > MAX_ROLE_BYTES {
                return Err(Code::TooLarge.because(format!(
                    "the tasks' copies of their roles are over {} together; split the batch, or shorten `instructions`",
                    show_size(MAX_ROLE_BYTES as u64)
                )));
            }
            Ok(planned)
        };
        let numbered = |(index, spec)| {
            plan(spec).map_err(|error| match batch.and_then(|batch| batch.lines.get::<usize>(index)) {
                Some(line) => error.code.because(format!("line {line}: {error}")),
                None => error,
            })
        };
        tasks.into_iter().enumerate().map(numbered).collect()
    }
}

/// Refuses, before the work of planning it, a batch that even an idle supervisor has no room for.
/// `count_keys` gives how many of the session's runs have a key, and so might answer for a line.
pub async fn check_could_fit(
    limits: &Limits,
    size: BatchSize,
    count_keys: impl Future<Output = Result<usize>>,
) -> Result<()> {
    let running = limits.cap(Key::MaxRunning).max(size.jobs.unwrap_or_default());
    // A parent's children, one of each scope, may run beyond `maxRunning`.
    let fits = |count: u64| count.saturating_sub(running).saturating_sub(2) <= limits.cap(Key::MaxQueued);
    if fits(size.tasks)
        || fits(size.keyless.saturating_add(size.distinct_keys.saturating_sub(count_keys.await? as u64)))
    {
        return Ok(());
    }
    Err(Code::QueueFull.because(format!(
        "the batch has {} tasks, and {}; split it, or raise that",
        size.tasks,
        limits.cite(Key::MaxQueued)
    )))
}

fn role_bytes(launch: &Launch) -> usize {
    let of_program = |program: &Program| {
        let variables = program.env.iter().flat_map(|(name, value)| [name, value]);
        let words = program.argv.iter().chain(&program.args).chain(&program.launcher).chain(variables);
        let texts = program.instructions.iter().chain(&program.model).map(String::len);
        words.map(|word| size_of_val(word) + word.0.len()).chain(texts).sum::<usize>()
    };
    launch.programs.iter().filter(|program| program.runner.is_some()).map(of_program).sum()
}
