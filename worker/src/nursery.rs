//! The small process that forks workers. They share its pages, so each costs little time or memory.
//!
//! Its stdin is a socket. Each descriptor that arrives there becomes the link of a new worker.

use std::collections::HashSet;
use std::io;
use std::os::fd::AsFd;

use subvisor_protocol::Home;
use subvisor_protocol::codec::Decoder;
use subvisor_protocol::os::socket;

use crate::os::{self, Change, Children, Fork, Interests, tree};
use crate::worker;

enum Ready {
    Request,
    Child,
}

/// Returns in the nursery once its supervisor and all its workers are gone, and in each worker
/// when that is done.
pub fn serve(home: &Home) -> io::Result<()> {
    os::detach()?;
    os::set_name(c"subvisor-nurse");
    let mut requests = Some(io::stdin().as_fd().try_clone_to_owned()?);
    os::silence(io::stdin())?;
    let children = Children::adopt()?;
    let mut workers = HashSet::new();
    while requests.is_some() || !workers.is_empty() {
        let mut interests = Interests::new();
        interests.read(Ready::Child, Some(children.as_fd()));
        interests.read(Ready::Request, requests.as_ref().map(AsFd::as_fd));
        for ready in interests.wait(None) {
            match (ready, &requests) {
                (Ready::Child, _) => {
                    let mut orphans_possible = false;
                    children.reap(|pid, change| match change {
                        Change::Stopped | Change::Continued => {}
                        end => orphans_possible |= !workers.remove(&pid) || end != Change::Exited(0),
                    });
                    // Any other child is what a dead worker left. Killing it here works with no
                    // supervisor, and on a process that has shed its tag.
                    if orphans_possible {
                        tree::kill_children(|pid| workers.contains(&pid));
                    }
                }
                (Ready::Request, Some(from)) => {
                    let mut links = Vec::new();
                    if socket::receive(from.as_fd(), &mut Decoder::default(), &mut links).is_err() {
                        requests = None;
                    }
                    let Some(link) = links.pop() else { continue };
                    match os::fork() {
                        Ok(Fork::Child) => {
                            drop((requests, children));
                            return worker::serve(home, link.into());
                        }
                        Ok(Fork::Parent { child }) => {
                            workers.insert(child);
                        }
                        // The supervisor sees the link close.
                        Err(_) => {}
                    }
                }
                (Ready::Request, None) => {}
            }
        }
    }
    // Each kill hands the next generation to this process.
    let give_up = std::time::Instant::now() + crate::ladder::KILL_PATIENCE;
    while children.reap(|_, _| {}) && std::time::Instant::now() < give_up {
        tree::kill_children(|_| false);
        let mut interests = Interests::new();
        interests.read(Ready::Child, Some(children.as_fd()));
        interests.wait(Some(give_up));
    }
    Ok(())
}
