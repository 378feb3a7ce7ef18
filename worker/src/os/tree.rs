//! Finding the processes of a tree: by descent while its worker lives, and by tag once it is dead.

use std::collections::HashSet;
use std::fs;

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, SysconfVar, sysconf};
use subvisor_protocol::os::{ProcessId, Stat, Tag, own_pid};

#[derive(Clone, Copy, Debug)]
pub struct Member {
    pub stat: Stat,
    /// 0 for a child of the root.
    pub depth: u32,
}

fn numbered(folder: &str) -> impl Iterator<Item = i32> + use<> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}

fn children(parent: &Stat) -> Vec<i32> {
    let pid = parent.id.pid;
    // Each thread has a list of its own.
    let threads: Vec<_> =
        if parent.threads > 1 { numbered(&format!("/proc/{pid}/task")).collect() } else { vec![pid] };
    threads.into_iter().flat_map(|thread| children_of_thread(pid, thread)).collect()
}

fn children_of_thread(pid: i32, thread: i32) -> Vec<i32> {
    let list = fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).unwrap_or_default();
    list.split_ascii_whitespace().filter_map(|child| child.parse().ok()).collect()
}

/// Whether the kernel lists children (`CONFIG_PROC_CHILDREN`), without which no tree can be walked.
pub fn is_walkable() -> bool {
    fs::exists(format!("/proc/{0}/task/{0}/children", own_pid())).unwrap_or(false)
}

/// Whether pidfds work, without which no SIGTERM is sent and no owner's death is seen.
pub fn has_pidfds() -> bool {
    ProcessId::of(own_pid()).is_some_and(|own| own.open().is_ok_and(|handle| handle.is_some()))
}

/// Refuses a kernel on which a task could not be stopped.
pub fn check_kernel() -> Result<(), &'static str> {
    match (is_walkable(), has_pidfds()) {
        (false, _) => Err("subvisor needs /proc, and a kernel built with CONFIG_PROC_CHILDREN"),
        (_, false) => Err("subvisor needs Linux 5.3 or later, with no seccomp filter on pidfd_open"),
        _ => Ok(()),
    }
}

/// The living descendants of `root`, parents first. A tree can fork while it is walked, so this is
/// never proof that there are no others.
pub fn descendants(root: ProcessId) -> Vec<Member> {
    let mut found = Vec::new();
    let mut seen = HashSet::new();
    let mut stack: Vec<_> =
        Stat::of(root.pid).filter(|stat| stat.id == root).map(|stat| (stat, 0)).into_iter().collect();
    while let Some((parent, depth)) = stack.pop() {
        if depth > 0 && !parent.is_dead {
            found.push(Member { stat: parent, depth: depth - 1 });
        }
        let listed: Vec<_> = children(&parent).into_iter().rev().filter_map(Stat::of).collect();
        // If the parent's pid has gone to a stranger meanwhile, so has the list.
        if listed.is_empty() || ProcessId::of(parent.id.pid) != Some(parent.id) {
            continue;
        }
        let ours = |child: &Stat| [parent.id.pid, root.pid].contains(&child.parent) && seen.insert(child.id);
        stack.extend(listed.into_iter().filter(ours).map(|child| (child, depth + 1)));
    }
    found
}

/// SIGKILL to this process's own children. They are not reaped yet, so their pids cannot be anyone
/// else's, and no check slows the race against a process that forks and exits in a loop.
pub(crate) fn kill_children(spare: impl Fn(i32) -> bool) {
    for child in children_of_thread(own_pid(), own_pid()).into_iter().filter(|&child| !spare(child)) {
        let _ = kill(Pid::from_raw(child), Signal::SIGKILL);
    }
}

/// Others' short-lived processes must not keep a search going for ever.
const MAX_LISTINGS: u32 = 100;

/// Every living process whose tag is `wanted`.
pub(crate) fn tagged(wanted: impl Fn(Tag) -> bool) -> Vec<(Tag, ProcessId)> {
    let identify = |pid| {
        let tag = Tag::of(pid).filter(|&tag| wanted(tag))?;
        let stat = Stat::of(pid).filter(|stat| !stat.is_dead)?;
        // Read again, in case the pid changed hands before its start time was read.
        (Tag::of(pid) == Some(tag)).then_some((tag, stat.id))
    };
    // One that forks and exits between the listing and the look at it leaves a child that was not
    // listed. So it is listed again until all that is new was alive, and thus seen for what it is.
    let (mut found, mut seen) = (Vec::new(), HashSet::new());
    for listing in 0..MAX_LISTINGS {
        let new: Vec<_> = numbered("/proc").filter(|&pid| seen.insert(pid)).collect();
        found.extend(new.iter().copied().filter_map(identify));
        if listing > 0 && new.into_iter().all(|pid| Stat::of(pid).is_some_and(|stat| !stat.is_dead)) {
            break;
        }
    }
    found
}

/// Bytes that a process, and the children that it has reaped, have read and written.
pub(crate) fn io_bytes(pid: i32) -> u64 {
    let counters = fs::read_to_string(format!("/proc/{pid}/io")).unwrap_or_default();
    counters.lines().take(2).filter_map(|line| line.split_once(": ")?.1.parse::<u64>().ok()).sum()
}

pub(crate) fn resident_bytes(member: &Member) -> u64 {
    member.stat.resident_pages * sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096) as u64
}

/// With each shared page divided among the processes that map it, where the process lets that be seen.
pub(crate) fn proportional_bytes(member: &Member) -> u64 {
    let kibibytes = |rollup: String| {
        rollup
            .lines()
            .find_map(|line| line.strip_prefix("Pss:")?.trim_end_matches("kB").trim().parse::<u64>().ok())
    };
    match fs::read_to_string(format!("/proc/{}/smaps_rollup", member.stat.id.pid)) {
        Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => resident_bytes(member),
        rollup => rollup.ok().and_then(kibibytes).unwrap_or(0) << 10,
    }
}

/// The unit of [`Stat::cpu_ticks`] and [`ProcessId::started`], which Linux fixes for user space.
pub const TICKS_PER_SECOND: u64 = 100;

/// The start time that a process born now would have.
pub(crate) fn ticks_now() -> u64 {
    let since_boot =
        nix::time::ClockId::CLOCK_BOOTTIME.now().map(std::time::Duration::from).unwrap_or_default();
    since_boot.as_millis() as u64 * TICKS_PER_SECOND / 1000
}
