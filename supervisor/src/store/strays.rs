//! Spool files, end files and scratch folders that no unfinished run needs, as crashes leave them.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use subvisor_protocol::{Home, TaskId};

use super::Store;
use crate::core::Entry;

/// Only at start-up: later, a spool file may be of a task that is about to be stored.
pub fn remove_spools(home: &Home, unfinished: &[Entry]) {
    let wanted = unfinished.iter().filter_map(|entry| entry.plan.spool).map(|place| home.spool(place.file));
    remove_all_but(our_files(&home.spools()), wanted.collect());
}

pub fn remove_scratches(home: &Home, unfinished: &[Entry]) {
    let wanted: HashSet<_> = unfinished.iter().map(|entry| home.scratch(entry.record.run_id())).collect();
    let is_ours = |folder: &PathBuf| {
        folder.file_stem().and_then(|name| name.to_str()?.parse::<TaskId>().ok()).is_some()
    };
    let folders = fs::read_dir(home.scratches()).into_iter().flatten().flatten().map(|folder| folder.path());
    for stray in folders.filter(|folder| is_ours(folder) && !wanted.contains(folder)) {
        let _ = subvisor_worker::os::remove_tree(&stray);
    }
}

impl Store {
    /// A worker that never heard that its ending was stored may write one at any time after.
    pub(super) fn remove_stray_end_files(&mut self) -> rusqlite::Result<()> {
        let files = our_files(&self.home.endings());
        if !files.is_empty() {
            let unfinished = self.unfinished()?;
            let wanted =
                unfinished.iter().filter_map(Entry::attempt).map(|held| self.home.ending(held.worker));
            remove_all_but(files, wanted.collect());
        }
        Ok(())
    }
}

fn our_files(folder: &Path) -> Vec<PathBuf> {
    let is_ours = |file: &PathBuf| {
        file.file_stem()
            .is_some_and(|name| name.len() == 16 && name.as_encoded_bytes().iter().all(u8::is_ascii_hexdigit))
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(|file| file.path()).filter(is_ours).collect()
}

fn remove_all_but(files: Vec<PathBuf>, wanted: HashSet<PathBuf>) {
    // A worker may be writing its end file, under another extension, at this very moment.
    for stray in files.iter().filter(|file| !wanted.contains(&file.with_extension(""))) {
        let _ = fs::remove_file(stray);
    }
}
