//! Figures of a task's processes, taken only when somebody asks.

use subvisor_protocol::messages::ProcessInfo;
use subvisor_protocol::os::ProcessId;
use subvisor_worker::os::tree::{self, TICKS_PER_SECOND};
use sysinfo::{Pid, ProcessRefreshKind, ProcessesToUpdate, System};

/// A fork bomb must not make the reply one too.
const MOST: usize = 2000;

pub fn below(worker: ProcessId) -> Vec<ProcessInfo> {
    let mut members = tree::descendants(worker);
    members.truncate(MOST);
    let pid = |member: &tree::Member| Pid::from_u32(member.stat.id.pid as u32);
    let pids: Vec<_> = members.iter().map(pid).collect();
    let Ok(mut system) = System::new() else { return Vec::new() };
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&pids),
        true,
        ProcessRefreshKind::nothing().with_memory().without_tasks(),
    );
    let describe = |member: &tree::Member| {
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
    members.iter().filter_map(describe).collect()
}
