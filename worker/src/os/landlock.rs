//! A sandbox's fences as Landlock rules.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, AccessNet, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr,
    RulesetCreated, RulesetCreatedAttr, RulesetError, Scope,
};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2};
use subvisor_protocol::Home;
use subvisor_protocol::isolation::Fence;

/// Programs expect to write these. Terminals are among them for those that start one.
const DEVICES: [&str; 6] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/tty", "/dev/ptmx", "/dev/pts"];
/// The sockets that look up the names of hosts and users.
const NAME_SERVICES: [&str; 4] =
    ["/run/nscd", "/run/systemd/resolve", "/run/systemd/userdb", "/var/lib/sss/pipes"];

/// Refuses a kernel that cannot keep a sandbox's promises.
pub fn check_kernel() -> Result<(), String> {
    ruleset(false, false)
        .map(drop)
        .map_err(|_| "the sandbox needs Linux 6.12 or later, with Landlock switched on".into())
}

/// Whether a sandbox also keeps its task from other services' sockets.
pub fn guards_sockets() -> bool {
    Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::ResolveUnix)
        .is_ok()
}

fn ruleset(hides_home: bool, deny_tcp: bool) -> Result<RulesetCreated, RulesetError> {
    let reading = if hides_home { AccessFs::ReadFile.into() } else { BitFlags::EMPTY };
    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(AccessFs::from_write(ABI::V3) | reading)?
        .scope(Scope::from_all(ABI::V6))?;
    if deny_tcp {
        ruleset = ruleset.handle_access(AccessNet::from_all(ABI::V4))?;
    }
    // From here on that also drops from a rule on a file what only a folder can be given.
    ruleset.set_compatibility(CompatLevel::BestEffort).handle_access(AccessFs::ResolveUnix)?.create()
}

/// A ruleset for each fence, for `enter`.
pub fn prepare(home: &Home, fences: &[Fence]) -> Result<Vec<OwnedFd>, String> {
    let build = |(place, fence)| match build(home, fence, place == 0) {
        Ok(ruleset) => Option::from(ruleset).ok_or_else(|| "the kernel has no Landlock".to_owned()),
        Err(error) => Err(format!("its sandbox cannot be set up: {error}")),
    };
    fences.iter().enumerate().map(build).collect()
}

fn build(home: &Home, fence: &Fence, hides_home: bool) -> Result<RulesetCreated, Box<dyn std::error::Error>> {
    let (root, mut ruleset) = (home.root().canonicalize()?, ruleset(hides_home, fence.deny_tcp)?);
    // A link may have been planted since the path was resolved. Such a path, or a missing one, gets no rule.
    let how =
        OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_SYMLINKS);
    let mut allow = |path: &Path, access: BitFlags<AccessFs>| match openat2(AT_FDCWD, path, how) {
        Ok(place) => (&mut ruleset).add_rule(PathBeneath::new(place, access)).map(drop),
        Err(_) => Ok(()),
    };
    // With a device file of its own, root could write the disk.
    let mut writing =
        AccessFs::from_write(ABI::V3) & !(AccessFs::MakeChar | AccessFs::MakeBlock) | AccessFs::ResolveUnix;
    if hides_home {
        writing |= AccessFs::ReadFile;
        // Landlock can only allow, so this is everything beside the way down to the home.
        for (folder, on_the_way) in root.ancestors().skip(1).zip(root.ancestors()) {
            let beside = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
            beside
                .filter(|path| path != on_the_way)
                .try_for_each(|path| allow(&path, AccessFs::ReadFile.into()))?;
        }
        let home = Home::new(root.clone(), root.join(home.config().file_name().unwrap_or_default()));
        for public in [
            home.worktrees(),
            home.handouts(),
            home.supervisor_lock(),
            home.keeper_lock(),
            home.config().into(),
        ] {
            allow(&public, AccessFs::ReadFile.into())?;
        }
    }
    fence.writable.iter().try_for_each(|path| allow(path.as_os_str().as_ref(), writing))?;
    DEVICES.iter().try_for_each(|device| allow(device.as_ref(), AccessFs::WriteFile | AccessFs::Truncate))?;
    NAME_SERVICES
        .iter()
        .map(Path::new)
        .chain([&*root])
        .try_for_each(|folder| allow(folder, AccessFs::ResolveUnix.into()))?;
    Ok(ruleset)
}

/// Confines this process for good. It allocates nothing, so it can run between `vfork` and `exec`.
pub(super) fn enter(ruleset: &OwnedFd) -> Result<(), Errno> {
    nix::sys::prctl::set_no_new_privs()?;
    // SAFETY: the call takes no pointer.
    Errno::result(unsafe {
        nix::libc::syscall(nix::libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0)
    })
    .map(drop)
}
