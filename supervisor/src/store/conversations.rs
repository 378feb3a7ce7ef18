//! The room that sandboxed agents' conversations take. Each is measured again when a run of it ends.

use std::collections::HashMap;
use std::fs;

use subvisor_protocol::{Home, TaskId};
use subvisor_worker::os::{remove_tree, tree_bytes};

#[derive(Default)]
pub struct Conversations(HashMap<TaskId, u64>);

impl Conversations {
    /// Measures those that are not known.
    pub fn survey(&mut self, home: &Home) {
        let folders = fs::read_dir(home.conversations()).into_iter().flatten().flatten();
        let tasks = folders.filter_map(|folder| folder.file_name().to_str()?.parse().ok());
        let bytes = |task| self.0.get(&task).copied().unwrap_or_else(|| tree_bytes(&home.conversation(task)));
        self.0 = tasks.map(|task| (task, bytes(task))).collect();
    }

    pub fn forget(&mut self, task: TaskId) {
        self.0.remove(&task);
    }

    pub fn bytes_of(&self, task: TaskId) -> u64 {
        self.0.get(&task).copied().unwrap_or(0)
    }

    pub fn bytes(&self) -> u64 {
        self.0.values().sum()
    }

    pub fn remove(&mut self, home: &Home, task: TaskId) {
        self.forget(task);
        let _ = remove_tree(&home.conversation(task));
    }
}
