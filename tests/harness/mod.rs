//! A supervisor of its own for each test, driven through the real binary and checked from outside.

// Each suite uses its own part.
#![allow(dead_code)]

pub mod procs;

use std::ffi::OsStr;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

use procs::Mark;

pub const BINARY: &str = env!("CARGO_BIN_EXE_subvisor");
/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Polls until `condition` gives a value.
#[track_caller]
pub fn until<T>(what: &str, mut condition: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep((began.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    until(what, || condition().then_some(()));
}

/// Asserts the fields that `$expected` names, and shows the whole record if one differs.
#[macro_export]
macro_rules! assert_fields {
    ($record:expr, $($expected:tt)+) => {{
        let (record, expected) = (&$record, serde_json::json!($($expected)+));
        for (name, value) in expected.as_object().unwrap() {
            let actual = name.split('.').fold(&*record as &serde_json::Value, |inner, part| &inner[part]);
            assert_eq!(actual, value, "`{name}` of {record:#}");
        }
    }};
}

pub fn pid(value: &Value) -> i32 {
    value.as_i64().unwrap_or_else(|| panic!("{value} is no pid")) as i32
}

/// What a call printed.
#[derive(Debug)]
pub struct Ran {
    /// -1 for a death by signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
    pub raw_stdout: Vec<u8>,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Self {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let ran = Self {
            code: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
            raw_stdout: output.stdout,
        };
        assert!(!ran.stderr.contains("panicked at"), "{}", ran.stderr);
        ran
    }
}

impl Ran {
    /// Waits for a call that was [spawned](Rig::spawn).
    pub fn of(child: Child) -> Self {
        child.wait_with_output().unwrap().into()
    }

    #[track_caller]
    pub fn ok(self) -> Self {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout)
            .unwrap_or_else(|error| panic!("{error}: {}{}", self.stdout, self.stderr))
    }

    #[track_caller]
    pub fn json_lines(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Asserts that a `--json` call was refused with this code, and gives the message.
    #[track_caller]
    pub fn refused(&self, code: &str) -> String {
        let reply = self.json();
        assert_eq!((self.code, reply["error"]["code"].as_str()), (125, Some(code)), "{reply}");
        reply["error"]["message"].as_str().unwrap().into()
    }
}

/// A scratch folder with a home in it. Dropping it shuts the supervisor down, and asserts that no
/// process which was started through it is alive.
pub struct Rig {
    pub home: PathBuf,
    folder: TempDir,
    mark: Mark,
}

impl Rig {
    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self { home: folder.path().join("home"), folder, mark: Mark::new() }
    }

    pub fn with_config(config: &str) -> Self {
        let rig = Self::new();
        rig.configure(config);
        rig
    }

    pub fn configure(&self, config: &str) {
        std::fs::create_dir_all(&self.home).unwrap();
        std::fs::rename(self.write("config.new", config), self.home.join("config.jsonc")).unwrap();
    }

    /// A path in the folder that calls run in.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> PathBuf {
        std::fs::write(self.path(name), content).unwrap();
        self.path(name)
    }

    /// Waits until a task has written a whole line to this file, and gives its content, trimmed.
    #[track_caller]
    pub fn read_when_written(&self, name: &str) -> String {
        let read = || std::fs::read_to_string(self.path(name)).ok().filter(|text| text.ends_with('\n'));
        until(&format!("{name} is written"), read).trim().into()
    }

    /// Any program, in the rig's folder and a bare environment with `subvisor` on its `PATH`.
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let path =
            format!("{}:{}", Path::new(BINARY).parent().unwrap().display(), std::env::var("PATH").unwrap());
        command
            .env_clear()
            .env("PATH", path)
            .env("HOME", self.folder.path())
            .env("SUBVISOR_HOME", &self.home);
        command.env("SUBVISOR_CRASH_AT", self.path("crash-at")).current_dir(self.folder.path());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        self.mark.put_on(&mut command);
        procs::heed_signals(&mut command);
        command
    }

    pub fn command(&self, args: &[&str]) -> Command {
        let mut command = self.program(BINARY);
        command.args(args);
        command
    }

    pub fn spawn(&self, args: &[&str]) -> Child {
        self.command(args).spawn().unwrap()
    }

    pub fn call(&self, args: &[&str]) -> Ran {
        Ran::of(self.spawn(args))
    }

    pub fn call_with_stdin(&self, args: &[&str], input: impl Into<Vec<u8>>) -> Ran {
        let mut child = self.command(args).stdin(Stdio::piped()).spawn().unwrap();
        let (mut stdin, input) = (child.stdin.take().unwrap(), input.into());
        std::thread::spawn(move || stdin.write_all(&input));
        Ran::of(child)
    }

    pub fn shell(&self, script: &str) -> Ran {
        self.program("sh").args(["-c", script]).output().unwrap().into()
    }

    /// The call with `--json`.
    pub fn call_json(&self, args: &[&str]) -> Ran {
        self.call(&[&["--json"], args].concat())
    }

    /// What the call prints with `--json`, whatever its exit code.
    #[track_caller]
    pub fn json(&self, args: &[&str]) -> Value {
        self.call_json(args).json()
    }

    /// `run --background` with these arguments. Gives the id.
    #[track_caller]
    pub fn start(&self, args: &[&str]) -> String {
        self.call(&[&["run", "--background"], args].concat()).ok().stdout.trim().into()
    }

    #[track_caller]
    pub fn show(&self, id: &str) -> Value {
        self.call_json(&["show", id]).ok().json()
    }

    /// The record, once the task has started.
    #[track_caller]
    pub fn running(&self, id: &str) -> Value {
        self.json(&["wait", "--until", "running", "--timeout", "60s", id])
    }

    /// The record, once the task has ended. It takes delivery.
    #[track_caller]
    pub fn wait(&self, id: &str) -> Value {
        self.json(&["wait", "--timeout", "60s", id])
    }

    #[track_caller]
    pub fn list(&self) -> Vec<Value> {
        self.call_json(&["list", "--all"]).ok().json().as_array().unwrap().clone()
    }

    #[track_caller]
    pub fn supervisor(&self) -> i32 {
        pid(&self.json(&["status"])["pid"])
    }

    /// All living processes that were started through this rig, subvisor's own too.
    pub fn processes(&self) -> Vec<i32> {
        self.mark.bearers()
    }

    /// Those of them that are not subvisor's keeper, supervisor, nursery or workers.
    pub fn programs(&self) -> Vec<i32> {
        self.processes()
            .into_iter()
            .filter(|&pid| procs::hidden_verb(pid).is_none() && procs::is_alive(pid))
            .collect()
    }

    /// At this instant, with no waiting: a task that has ended has no process left.
    #[track_caller]
    pub fn assert_no_programs(&self) {
        assert_eq!(self.programs().into_iter().map(procs::describe).collect::<Vec<_>>(), [""; 0]);
    }

    /// Signals a process of this rig, and no other. False if it is gone.
    pub fn signal(&self, pid: i32, signal: nix::sys::signal::Signal) -> bool {
        self.mark.signal(pid, signal)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        let mut shutdown =
            self.command(&["shutdown"]).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let give_up = Instant::now() + PATIENCE / if std::thread::panicking() { 20 } else { 3 };
        while (shutdown.try_wait().unwrap().is_none() || !self.processes().is_empty())
            && Instant::now() < give_up
        {
            std::thread::sleep(Duration::from_millis(2));
        }
        let survivors: Vec<_> = self.processes().into_iter().map(procs::describe).collect();
        // Several times, as a keeper may start one more supervisor before it is hit.
        for _ in 0..if survivors.is_empty() { 0 } else { 5 } {
            self.processes().into_iter().for_each(|pid| _ = self.signal(pid, nix::sys::signal::SIGKILL));
            std::thread::sleep(Duration::from_millis(20));
        }
        let _ = shutdown.wait();
        let log = std::fs::read_to_string(self.home.join("supervisor.log")).unwrap_or_default();
        if std::thread::panicking() {
            return eprintln!("supervisor.log:\n{log}");
        }
        assert_eq!(survivors, [""; 0], "these outlived the shutdown\n{log}");
        assert!(!log.contains("panicked"), "{log}");
    }
}
