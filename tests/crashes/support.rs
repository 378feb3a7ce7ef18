//! Ways to do harm to a rig, and a program that waits for the test.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Child;

use nix::sys::signal::Signal::{SIGCONT, SIGKILL, SIGSTOP};
use serde_json::Value;

use crate::harness::{Ran, Rig, eventually, procs};

pub const KEEPER: &str = "subvisor-keeper";
pub const NURSERY: &str = "subvisor-nurse";
pub const WORKER: &str = "subvisor-worker";
pub const ONE_AT_A_TIME: &str = r#"{"background_task": {"maxRunning": 1}}"#;
/// What a [`Gate`]'s script prints in all.
pub const WHOLE_OUTPUT: &str = "before\nafter\n";

/// A shell line that records its start, prints `before`, waits to be let through and prints `after`.
pub struct Gate {
    pub script: String,
    lock: File,
    starts: PathBuf,
}

impl Gate {
    pub fn command(&self) -> [&str; 4] {
        ["--", "sh", "-c", &self.script]
    }

    pub fn starts(&self) -> usize {
        fs::read_to_string(&self.starts).unwrap_or_default().lines().count()
    }

    #[track_caller]
    pub fn reached(&self) {
        eventually("the program has started", || self.starts() > 0);
    }

    pub fn open(&self) {
        self.lock.unlock().unwrap();
    }
}

impl Rig {
    pub fn gate(&self, name: &str) -> Gate {
        let lock = File::create(self.path(&format!("{name}.gate"))).unwrap();
        lock.lock().unwrap();
        let script = format!("echo before; echo >> {name}.starts; flock -s {name}.gate true; echo after");
        Gate { script, lock, starts: self.path(&format!("{name}.starts")) }
    }

    /// Starts the gate's script in the background, and gives its id and record once it runs.
    pub fn start_at(&self, gate: &Gate, options: &[&str]) -> (String, Value) {
        let id = self.start(&[options, &gate.command()].concat());
        gate.reached();
        let record = self.running(&id);
        (id, record)
    }

    /// Starts a task with a grandchild that has neither its parent, its session nor its environment.
    pub fn start_tree(&self, options: &[&str]) -> (String, Value) {
        let script =
            "(setsid env -i sh -c 'echo > detached; exec sleep 300' &); echo partial; exec sleep 300";
        let id = self.start(&[options, &["--", "sh", "-c", script]].concat());
        self.read_when_written("detached");
        eventually("its output is logged", || self.call(&["output", &id]).stdout == "partial\n");
        let record = self.running(&id);
        (id, record)
    }

    pub fn named(&self, name: &str) -> Vec<i32> {
        self.processes()
            .into_iter()
            .filter(|&pid| procs::status(pid, "Name").as_deref() == Some(name))
            .collect()
    }

    /// Returns once they are dead. They are stopped first, so that none sees another die.
    pub fn kill(&self, pids: &[i32]) {
        self.freeze(pids);
        pids.iter().for_each(|&pid| _ = self.signal(pid, SIGKILL));
        gone(pids);
    }

    pub fn freeze(&self, pids: &[i32]) {
        for &pid in pids {
            self.signal(pid, SIGSTOP);
            eventually("it is stopped", || procs::is_stopped(pid) || !procs::is_alive(pid));
        }
    }

    pub fn thaw(&self, pids: &[i32]) {
        pids.iter().for_each(|&pid| _ = self.signal(pid, SIGCONT));
    }

    /// Kills the supervisor, which its keeper then replaces.
    pub fn crash(&self) {
        self.kill(&[self.supervisor()]);
    }

    /// Kills the supervisor, its keeper and these, so that there is none until a call starts one.
    pub fn outage(&self, with: &[i32]) {
        let supervisor = self.supervisor();
        self.kill(&[&self.named(KEEPER)[..], &[supervisor], with].concat());
    }

    /// Spawns a call and returns once the supervisor has accepted its connection.
    pub fn spawn_connected(&self, args: &[&str]) -> Child {
        let socket = self.home.join("supervisor.sock");
        let accepted = || {
            let table = fs::read_to_string("/proc/net/unix").unwrap();
            let ours = table.lines().filter(|line| line.ends_with(socket.to_str().unwrap()));
            ours.map(|line| line.split_whitespace().nth(6).unwrap().to_owned()).collect::<Vec<_>>()
        };
        let before = accepted();
        let child = self.spawn(args);
        eventually("it is connected", || {
            accepted().iter().any(|inode| inode != "0" && !before.contains(inode))
        });
        // The supervisor reads in order, so by this answer it has met the other call.
        self.supervisor();
        child
    }

    /// The ids of the results that a join gives.
    #[track_caller]
    pub fn joined(&self, options: &[&str]) -> Vec<String> {
        results_of(self.call_json(&[&["join", "--timeout", "60s"], options].concat()))
    }

    pub fn events_of(&self, id: &str, kind: &str) -> usize {
        self.call_json(&["events", id]).ok().json_lines().iter().filter(|event| event["type"] == kind).count()
    }

    /// Returns once all that the supervisor knows is stored: this call is answered after a commit.
    pub fn await_store(&self) {
        self.call(&["turn", "end", "--session", "unused"]).ok();
    }

    pub fn database(&self) -> rusqlite::Connection {
        rusqlite::Connection::open(self.home.join("tasks.db")).unwrap()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(self.home.join("supervisor.log")).unwrap_or_default()
    }

    /// No task, program, spool file or end file is left.
    #[track_caller]
    pub fn assert_tidy(&self) {
        assert_fields!(self.json(&["status"]), {"tasks": {"pending": 0, "running": 0}});
        self.assert_no_programs();
        for folder in ["spool", "ended"] {
            eventually(&format!("{folder}/ is empty"), || self.files_in(folder) == 0);
        }
    }

    pub fn files_in(&self, folder: &str) -> usize {
        fs::read_dir(self.home.join(folder)).unwrap().count()
    }
}

#[track_caller]
pub fn gone(pids: &[i32]) {
    eventually(&format!("{pids:?} are gone"), || !pids.iter().any(|&pid| procs::is_alive(pid)));
}

#[track_caller]
pub fn results_of(join: Ran) -> Vec<String> {
    join.ok().json()["results"].as_array().unwrap().iter().map(id_of).collect()
}

pub fn id_of(record: &Value) -> String {
    record["id"].as_str().unwrap().into()
}
