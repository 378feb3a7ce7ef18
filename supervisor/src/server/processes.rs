//! Figures of a task's processes, taken only when somebody asks.

use subvisor_protocol::messages::{Load, ProcessInfo, Reply};
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::{Result, TaskId};
use subvisor_worker::os::tree::{self, Member, TICKS_PER_SECOND};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

use super::reads::blocking;
use crate::core::Caller;
use crate::driver::Handle;

pub async fn sample(handle: &Handle, caller: Caller, tasks: Vec<TaskId>) -> Result<Reply> {
    let trees: Vec<_> = handle
        .inspect(move |core| {
            tasks.into_iter().filter_map(|id| Some((id, core.tree_of(&caller, id)?))).collect()
        })
        .await;
    blocking(move || {
        let found = below(trees.iter().map(|(_, (worker, _))| *worker));
        let loads = trees
            .iter()
            .zip(found)
            .filter_map(|((id, (_, reaped_ms)), processes)| Some((*id, load(&processes, *reaped_ms)?)));
        Ok(Reply::Sampled(loads.collect()))
    })
    .await
}

/// `None` for an empty tree.
pub fn load(processes: &[ProcessInfo], reaped_ms: u64) -> Option<Load> {
    (!processes.is_empty()).then(|| Load {
        processes: processes.len() as u32,
        memory_bytes: processes.iter().map(|process| process.memory_bytes).sum(),
        cpu_ms: reaped_ms + processes.iter().map(|process| process.cpu_ms).sum::<u64>(),
    })
}

/// The tree of each worker.
pub fn below(workers: impl IntoIterator<Item = ProcessId>) -> Vec<Vec<ProcessInfo>> {
    let trees: Vec<_> = workers.into_iter().map(tree::descendants).collect();
    let pid = |member: &Member| Pid::from_u32(member.stat.id.pid as u32);
    let pids: Vec<_> = trees.iter().flatten().map(pid).collect();
    let Ok(mut system) = System::new() else { return Vec::new() };
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&pids),
        true,
        ProcessRefreshKind::nothing().with_memory().without_tasks(),
    );
    let describe = |member: &Member| {
        let process = system.process(pid(member))?;
        Some(ProcessInfo {
            pid: member.stat.id.pid,
            depth: member.depth,
            name: process.name().to_string_lossy().into(),
            memory_bytes: process.memory(),
            // With the children that it has reaped, which sysinfo leaves out.
            cpu_ms: member.stat.cpu_ticks * 1000 / TICKS_PER_SECOND,
        })
    };
    trees.iter().map(|members| members.iter().filter_map(describe).collect()).collect()
}
