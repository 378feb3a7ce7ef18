//! The storm's tasks: what each does, and which ends are true of it.

use std::time::Instant;

use fastrand::Rng;
use serde_json::{Value, json};

use super::faults::Harm;
use crate::harness::Rig;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Succeeds,
    Fails,
    Crashes,
    Hangs,
}

#[derive(Debug)]
pub struct Job {
    /// Also its description, its output and `$JOB` in all its processes.
    pub name: String,
    pub fate: Fate,
    pub is_agent: bool,
    script: String,
    pub began: Instant,
    /// A call said so. Where that was killed first, there may or may not be a task.
    pub is_accepted: bool,
    /// The reason for a stop that its scene has caused.
    pub cancelled_as: Option<&'static str>,
    /// How it had ended when a caller was told.
    pub told: Option<Value>,
    pub deliveries: u32,
    /// Written out by a reader that was killed, perhaps before it could acknowledge.
    pub doubtful_deliveries: u32,
}

impl Job {
    pub fn new(name: String, may_hang: bool, dice: &mut Rng) -> Self {
        let fate = match dice.u8(..10) {
            0 => Fate::Fails,
            1 => Fate::Crashes,
            2..7 if may_hang => Fate::Hangs,
            _ => Fate::Succeeds,
        };
        let (is_agent, nap) = (dice.u8(..4) == 0, [0, 0, 10, 40, 120][dice.usize(..5)]);
        let daemon = ["", "", "(setsid sleep 1d &);", "(trap '' TERM; setsid sleep 1d &);"][dice.usize(..4)];
        let opening = format!("{daemon} echo started >> marks/$JOB");
        let script = if is_agent {
            let end = match fate {
                Fate::Succeeds => &format!("answer {name}"),
                Fate::Fails => "error no luck",
                Fate::Crashes => "crash",
                Fate::Hangs => ["hang", "deaf; hang"][dice.usize(..2)],
            };
            format!("shell {opening}\nrepeat 3 tool read {{n}}; sleep {nap}ms; {end}")
        } else {
            let end = match fate {
                Fate::Succeeds => "echo $JOB; echo finished >> marks/$JOB",
                Fate::Fails => "exit 3",
                Fate::Crashes => "kill -KILL $$",
                // The first would pass for a success if its stop were forgotten.
                Fate::Hangs => {
                    ["trap 'exit 0' TERM; while :; do sleep 1d & wait; done", "trap '' TERM; exec sleep 1d"]
                        [dice.usize(..2)]
                }
            };
            format!("{opening}; sleep 0.{nap:03}; {end}")
        };
        Self {
            name,
            fate,
            is_agent,
            script,
            began: Instant::now(),
            is_accepted: false,
            cancelled_as: None,
            told: None,
            deliveries: 0,
            doubtful_deliveries: 0,
        }
    }

    /// What follows `run`.
    pub fn arguments(&self) -> Vec<String> {
        let work = if self.is_agent { &["--agent", "scripted"][..] } else { &["--", "sh", "-c"] };
        let variable = format!("JOB={}", self.name);
        let all = [&["--description", &self.name, "--env", &variable], work, &[&self.script]].concat();
        all.into_iter().map(Into::into).collect()
    }

    pub fn batch_line(&self) -> String {
        let mut line = match self.is_agent {
            true => json!({"agent": "scripted", "prompt": self.script}),
            false => json!({"command": ["sh", "-c", self.script]}),
        };
        (line["description"], line["env"]) = (json!(self.name), json!({"JOB": self.name}));
        format!("{line}\n")
    }

    pub fn check(&self, rig: &Rig, record: Option<&Value>, harm: &Harm) {
        let marks = std::fs::read_to_string(rig.path("marks").join(&self.name)).unwrap_or_default();
        let starts = marks.matches("started").count();
        let Some(record) = record else {
            return assert!(!self.is_accepted && starts == 0, "a run was lost: {self:#?}");
        };
        let story = || format!("{self:#?}\nwhich wrote {marks:?}: {record:#}");
        assert!(starts <= 1, "it ran twice: {}", story());
        assert!(self.deliveries <= 1, "its result was delivered twice: {}", story());
        if let Some(told) = &self.told {
            let is_same =
                ["id", "status", "reason", "endedAt"].iter().all(|field| told[field] == record[field]);
            assert!(is_same, "it ended twice: {}", story());
        }
        let was_killed =
            |field: &str| record[field].as_i64().is_some_and(|pid| harm.killed(pid as i32, self.began));
        let is_true = match record["reason"].as_str() {
            None => self.fate == Fate::Succeeds && (self.is_agent || marks.contains("finished")),
            Some("exit") => self.fate == Fate::Fails && record["exitCode"] == 3,
            Some("agent_error") => self.fate == Fate::Fails && self.is_agent,
            Some("crashed") => record["signal"] == 9 && (self.fate == Fate::Crashes || was_killed("pid")),
            Some("session_gone") => was_killed("workerPid"),
            reason => reason == self.cancelled_as,
        };
        assert!(is_true, "its reason is untrue: {}", story());
        assert_eq!(record["survivors"], json!([]), "{}", story());
    }
}

/// The job that a process belongs to.
pub fn job_of(pid: i32) -> Option<String> {
    let environment = std::fs::read(format!("/proc/{pid}/environ")).ok()?;
    String::from_utf8_lossy(&environment)
        .split('\0')
        .find_map(|pair| pair.strip_prefix("JOB=").map(Into::into))
}
