//! The home's disk, and what the kernel offers.

use nix::sys::statfs::{NFS_SUPER_MAGIC, statfs};
use nix::unistd::{AccessFlags, access};
use subvisor_protocol::Home;
use subvisor_protocol::os::Tag;
use subvisor_protocol::units::show_size;
use subvisor_worker::os::{landlock, tree};

use super::Level::{Note, Problem, Warning};
use super::{Finding, ok};

/// Two streams at their default cap, and the store.
const LITTLE_ROOM: u64 = 256 << 20;
const ANOTHER_HOME: &str = "set SUBVISOR_HOME to a folder of your own on a local disk";

pub fn home(home: &Home) -> Vec<Finding> {
    if let Err(error) = home.check() {
        return vec![Problem.finding(error, ANOTHER_HOME)];
    }
    // A home that is not there yet will be made inside this.
    let (root, folder) = (
        home.root().display(),
        home.root().ancestors().find(|folder| folder.exists()).unwrap_or(home.root()),
    );
    let disk =
        match access(folder, AccessFlags::W_OK).and_then(|()| statfs(folder)) {
            Ok(disk) => disk,
            Err(error) => {
                return vec![Problem.finding(
                    format!("{} cannot be written: {}", folder.display(), error.desc()),
                    ANOTHER_HOME,
                )];
            }
        };
    let free = disk.blocks_available().saturating_mul(disk.block_size() as u64);
    let room = format!("{root} has {} free", show_size(free));
    let mut findings = vec![match free < LITTLE_ROOM {
        true => Warning.finding(room, "make room, or lower maxStoreBytes; on a full disk no task starts"),
        false => ok(room),
    }];
    if disk.filesystem_type() == NFS_SUPER_MAGIC {
        findings.push(Warning.finding(
            "it is on NFS, where another machine can meet its locks but not its socket",
            ANOTHER_HOME,
        ));
    }
    findings
}

pub fn kernel() -> Vec<Finding> {
    let feature = |is_there, what: &str, level: super::Level, remedy: &str| match is_there {
        true => ok(what),
        false => level.finding(format!("missing: {what}"), remedy),
    };
    vec![
        feature(
            tree::has_pidfds(),
            "pidfds, to signal no process but the one that is meant",
            Problem,
            "use Linux 5.3 or later, with no seccomp filter on pidfd_open",
        ),
        feature(
            tree::is_walkable(),
            "lists of children in /proc, to find a whole tree",
            Problem,
            "mount /proc, and use a kernel with CONFIG_PROC_CHILDREN",
        ),
        feature(
            Tag::has_room(),
            "room for a tag, to find a tree whose worker was killed",
            Warning,
            "lift the hard limit on file locks (`ulimit -Hx`)",
        ),
        feature(
            landlock::check_kernel().is_ok(),
            "Landlock, for --sandbox",
            Note,
            "use Linux 6.12 or later, with `landlock` in its `lsm=` list",
        ),
        feature(
            landlock::guards_sockets(),
            "Landlock's rules for Unix sockets, to keep a sandbox from other services",
            Note,
            "use Linux 7.1 or later, which has Landlock ABI 9",
        ),
    ]
}
