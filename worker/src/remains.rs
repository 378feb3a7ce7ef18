//! What a worker leaves behind: an end file if it ended unheard, a tree and logs if it was killed.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, Write};

use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use subvisor_protocol::job::{AttemptId, Ending, WorkerId};
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::os::{ProcessId, Stat, Tag};
use subvisor_protocol::{Home, RunId};

use crate::crash_point;
pub use crate::ladder::KILL_PATIENCE;
use crate::os::tree;
use crate::output::{Excerpt, LogReader, Stream};

#[derive(Serialize, Deserialize)]
struct EndFile<E> {
    id: AttemptId,
    ending: E,
}

/// Writes the end file. False where that failed and may work later.
pub(crate) fn leave(home: &Home, worker: WorkerId, id: AttemptId, ending: &Ending) -> bool {
    let path = home.ending(worker);
    let draft = path.with_extension("new");
    let write = || -> io::Result<()> {
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(&EndFile { id, ending })?)?;
        file.sync_data()?;
        crash_point!("worker-before-filing");
        fs::rename(&draft, &path)?;
        crash_point!("worker-after-filing");
        // Not every file system can sync a folder, and the file is there either way.
        let _ = File::open(home.endings()).and_then(|folder| folder.sync_all());
        Ok(())
    };
    // With its home deleted, nobody is left to tell.
    write().err().is_none_or(|error| error.kind() == io::ErrorKind::NotFound)
}

pub fn end_file(home: &Home, worker: WorkerId, id: AttemptId) -> Option<Ending> {
    let file: EndFile<Ending> = serde_json::from_slice(&fs::read(home.ending(worker)).ok()?).ok()?;
    (file.id == id).then_some(file.ending)
}

/// The output and its counts, as far as the logs have them.
pub fn salvage(home: &Home, run: RunId, limits: &Limits) -> Ending {
    let mut ending = Ending::default();
    let max = limits.cap(Key::MaxResultBytes) as usize;
    let [out, err, answer] = Stream::ALL.map(|stream| {
        let log = LogReader::open(&stream.path(home, run), limits.cap(Key::MaxOutputBytes)).ok().flatten()?;
        let extent = log.extent().ok()?;
        ending.report.tally.output_bytes += extent.total;
        ending.report.tally.dropped_bytes += extent.dropped();
        ending.log_bytes += extent.total - extent.dropped();
        Excerpt::of_log(&log, max).ok()
    });
    let empty = || Excerpt::new(max);
    ending.result = answer.or(out).unwrap_or_else(empty).result(err.as_ref());
    ending
}

/// The trees of dead workers, killed together so that a round reads `/proc` once.
#[derive(Default)]
pub struct Sweep {
    /// Processes known to be of each tree, whatever has become of their tag or parent since.
    trees: HashMap<Tag, HashSet<ProcessId>>,
}

impl Sweep {
    /// Adds the tree of `worker`, with the worker itself.
    pub fn add(&mut self, worker: WorkerId, program: Option<ProcessId>) {
        self.trees.entry(worker.tag).or_default().extend(program.into_iter().chain([worker.process]));
    }

    /// Sends SIGKILL to all that is alive now.
    pub fn round(&mut self) {
        for members in self.trees.values_mut() {
            members.retain(|id| Stat::of(id.pid).is_some_and(|stat| stat.id == *id && !stat.is_dead));
        }
        // After the dead are dropped: one that is found here and exits may have forked, so it has to
        // count as alive until the next round has looked.
        for (tag, process) in tree::tagged(|tag| self.trees.contains_key(&tag)) {
            self.trees.entry(tag).or_default().insert(process);
        }
        for members in self.trees.values_mut() {
            // Before any kill, while the way down to an untagged process still stands.
            let mut below = HashSet::new();
            for &member in members.iter() {
                if !below.contains(&member) {
                    below.extend(tree::descendants(member).iter().map(|found| found.stat.id));
                }
            }
            members.extend(below);
            for member in members.iter() {
                member.signal(&[Signal::SIGKILL]);
            }
        }
    }

    /// What the last round found alive.
    pub fn alive(&self, worker: WorkerId) -> Vec<i32> {
        self.trees.get(&worker.tag).into_iter().flatten().map(|process| process.pid).collect()
    }

    pub fn remove(&mut self, worker: WorkerId) {
        self.trees.remove(&worker.tag);
    }
}
