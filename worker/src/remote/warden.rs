//! The second process on the far side, which clears up after an outpost that was killed or frozen.
//!
//! It is an orphan in a session of its own, since an engine that kills a job by descent or by group
//! would take it along. It keeps stdout open, so the launcher sees no end before the tree is gone.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use subvisor_protocol::job::WorkerId;
use subvisor_protocol::os::own_pid;

use super::channel::Channel;
use crate::os::{self, Fork, Interests};
use crate::remains::{KILL_PATIENCE, Sweep};

const SWEEP_INTERVAL: Duration = Duration::from_millis(2);

/// Who the outpost is, and within what time it will say so again.
pub(super) type Pledge = (WorkerId, Option<Duration>);

/// Gives the channel for pledges. It must come before this process adopts orphans or a tag.
pub(super) fn post(scratch: &Path) -> io::Result<Channel> {
    // A container's first process would get the orphan back, and its death ends all the others anyway.
    if own_pid() == 1 {
        return Ok(Channel::new(None, None));
    }
    let (theirs, ours) = os::pipe()?;
    if let Fork::Parent { child } = os::fork()? {
        os::set_nonblocking(&ours, true)?;
        return match nix::sys::wait::waitpid(nix::unistd::Pid::from_raw(child), None)? {
            nix::sys::wait::WaitStatus::Exited(_, 0) => Ok(Channel::new(None, Some(ours.into()))),
            _ => Err(io::Error::other("cannot start a second process")),
        };
    }
    drop(ours);
    os::leave_session();
    os::set_name(c"subvisor-warden");
    let forked = os::silence(io::stdin()).and_then(|()| os::fork());
    if let Ok(Fork::Child) = forked {
        if let Some(worker) = watch(Channel::new(Some(theirs.into()), None)) {
            sweep(worker);
        }
        let _ = crate::os::remove_tree(scratch);
    }
    std::process::exit(forked.is_err().into())
}

/// Returns once the outpost has exited or broken its pledge.
fn watch(mut pledges: Channel) -> Option<WorkerId> {
    let mut latest: Option<Pledge> = None;
    while pledges.input.is_some() {
        let deadline = latest.and_then(|(_, within)| Some(pledges.heard_at + within?));
        let mut interests = Interests::new();
        interests.read((), pledges.readable());
        if !interests.wait(deadline).is_empty() {
            pledges.fill();
        } else if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            break;
        }
        while let Ok(Some(pledge)) = pledges.message() {
            latest = Some(pledge);
        }
    }
    latest.map(|(outpost, _)| outpost)
}

fn sweep(outpost: WorkerId) {
    let (mut sweep, began) = (Sweep::default(), Instant::now());
    sweep.add(outpost, None);
    sweep.round();
    while !sweep.alive(outpost).is_empty() && began.elapsed() < KILL_PATIENCE {
        std::thread::sleep(SWEEP_INTERVAL.max(began.elapsed() / 4));
        sweep.round();
    }
}
