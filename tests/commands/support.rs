//! Ways of starting and watching commands that several topics share.

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::Child;

use serde_json::Value;
use subvisor_protocol::units::Timestamp;

use crate::harness::{Ran, Rig, until};

/// Writes the file `ready` once SIGTERM and SIGINT are ignored, by its children too.
pub const DEAF: &str = "trap '' TERM INT; echo > ready; while :; do sleep 1; done";
/// Shell that waits for the test to write the file `go`.
pub const GATE: &str = "until [ -e go ]; do sleep 0.02; done";

impl Rig {
    /// A shell script in the background. Gives the id.
    #[track_caller]
    pub fn start_sh(&self, options: &[&str], script: &str) -> String {
        self.start(&[options, &["--", "sh", "-c", script]].concat())
    }

    pub fn spawn_sh(&self, options: &[&str], script: &str) -> Child {
        self.spawn(&[&["run"], options, &["--", "sh", "-c", script]].concat())
    }

    pub fn run_sh(&self, options: &[&str], script: &str) -> Ran {
        Ran::of(self.spawn_sh(options, script))
    }

    /// The record of a shell script that was run to its end.
    #[track_caller]
    pub fn record_of(&self, options: &[&str], script: &str) -> Value {
        self.run_sh(&[&["--json"], options].concat(), script).json()
    }

    /// The id of the first task, once there is one.
    #[track_caller]
    pub fn first_task(&self) -> String {
        until("there is a task", || Some(self.list().first()?["id"].as_str()?.into()))
    }

    /// Waits until a task has written this much, and gives its record.
    #[track_caller]
    pub fn has_written(&self, id: &str, bytes: u64) -> Value {
        until("it has written", || {
            Some(self.show(id)).filter(|task| task["outputBytes"].as_u64() >= Some(bytes))
        })
    }
}

pub fn time(value: &Value) -> Timestamp {
    serde_json::from_value(value.clone()).unwrap()
}

/// The next line that a call prints. It is read a byte at a time, so the rest stays in the pipe.
pub fn next_line(child: &mut Child) -> String {
    BufReader::with_capacity(1, child.stdout.as_mut().unwrap()).lines().next().unwrap().unwrap()
}

/// Every plain file under a folder, with its content.
pub fn files(folder: &Path) -> Vec<(PathBuf, Vec<u8>)> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let contents = |path: PathBuf| match path.is_dir() {
        true => files(&path),
        false => std::fs::read(&path).into_iter().map(|content| (path.clone(), content)).collect(),
    };
    entries.flat_map(contents).collect()
}

/// What `seq 1 LAST` prints.
pub fn numbers(last: u32) -> String {
    (1..=last).map(|number| format!("{number}\n")).collect()
}
