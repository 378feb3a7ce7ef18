//! Finding the host among a server's or a hook's ancestors. Its process is the one thing that both
//! can see: ids go stale, and environments are stripped.

use subvisor_protocol::os::{self, ProcessId};

const SHELLS: [&str; 7] = ["sh", "bash", "dash", "zsh", "ksh", "fish", "busybox"];

fn parents() -> impl Iterator<Item = ProcessId> {
    os::ancestors(os::own_pid()).skip(1)
}

fn is_shell(process: &ProcessId) -> bool {
    let program = os::executable(process.pid).unwrap_or_default();
    program.file_name().is_some_and(|name| SHELLS.iter().any(|shell| name == *shell))
}

/// The parent, unless that is a shell which only hands on the host's pipe.
pub fn host_of_server() -> Option<ProcessId> {
    parents().find(|parent| !(is_shell(parent) && os::shares_input(parent.pid)))
}

/// Any of these may be the host, nearest first. They end at the first program that is no mere
/// wrapper, so that a host which was started by another never ends that one's turn.
pub fn hosts_of_hook() -> Vec<ProcessId> {
    let mut hosts = Vec::new();
    for parent in parents() {
        hosts.push(parent);
        if !is_shell(&parent) && !os::shares_input(parent.pid) {
            break;
        }
    }
    hosts
}
