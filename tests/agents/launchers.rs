//! Roles that run through a launcher. A shell script plays the engine.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal::{self, SIGKILL, SIGSTOP, SIGTERM};
use serde_json::{Value, json};

use crate::harness::{Rig, eventually, pid, procs, until};
use crate::support::{GATE, assert_cancelled, assert_says, id, scripted_role, text};

/// As `ssh` does, it joins the words for a shell, in a login's environment.
const LOGIN: &str = r#"exec env -i PATH="$PATH" TMPDIR="$PWD/far-tmp" FAR=far sh -c "$*""#;
/// A far side that is out of this side's reach: the test starts it, at the other end of two pipes.
const WIRE: &str = "exec 3<&0; cat <&3 >out & exec cat <in 3<&-";
/// Leaves an orphan in a session of its own, which ignores SIGTERM.
const ORPHAN: &str = "shell (trap '' TERM; setsid sh -c 'echo $$ >orphan; exec sleep 600' >/dev/null 2>&1 &)";
const GONE: Duration = Duration::from_secs(4);

fn engine(script: &str) -> Value {
    json!(["sh", "-c", script, "engine"])
}

fn rig_with(launcher: Value, mut fields: Value) -> Rig {
    fields["launcher"] = launcher;
    let role = if fields["runner"].is_null() { scripted_role(fields) } else { fields };
    let rig = Rig::with(json!({"agents": {"far": role}, "background_task": {"retryDelayMs": "10ms"}}));
    std::fs::create_dir(rig.path("far-tmp")).unwrap();
    rig
}

fn rig(script: &str) -> Rig {
    rig_with(engine(script), json!({}))
}

impl Rig {
    fn far(&self, options: &[&str], script: &str) -> Value {
        self.json(&[&["run", "--agent", "far"], options, &[script]].concat())
    }

    fn start_far(&self, options: &[&str], script: &str) -> String {
        self.start(&[options, &["--agent", "far", script]].concat())
    }

    fn named(&self, name: &str) -> i32 {
        let is_it = |pid: &i32| procs::status(*pid, "Name").as_deref() == Some(name);
        until(name, || self.processes().into_iter().find(is_it))
    }
}

/// A task with an orphan on the far side of [`WIRE`].
struct Wired {
    task: String,
    far_side: std::process::Child,
    launcher: i32,
    rig: Rig,
}

impl Wired {
    fn new() -> Self {
        let rig = rig(WIRE);
        rig.shell("mkfifo in out").ok();
        let far_side = rig.program("sh").args(["-c", "exec subvisor remote <out >in"]).spawn().unwrap();
        let gone = format!("sessionGoneTimeoutMs={}s", GONE.as_secs());
        let task = rig.start_far(&["--set", &gone], &format!("{ORPHAN}\nsay so far\nhang"));
        rig.has_said(&task, "so far");
        rig.read_when_written("orphan");
        Self { launcher: pid(&rig.running(&task)["pid"]), task, far_side, rig }
    }

    /// Asserts that both sides end in time, and gives the record.
    #[track_caller]
    fn ends_after(mut self, victim: i32, signal: Signal) -> Value {
        let began = Instant::now();
        assert!(self.rig.signal(victim, signal));
        let task = self.rig.wait(&self.task);
        eventually("the far tree is gone", || self.rig.programs().is_empty());
        assert!(began.elapsed() < GONE, "{:?}", began.elapsed());
        self.far_side.wait().unwrap();
        assert_fields!(task, {"status": "failed", "reason": "session_gone"});
        assert!(text(&task).contains("so far"), "{task:#}");
        task
    }
}

#[test]
fn a_far_agent_answers_past_a_banner_and_is_retried_and_continued() {
    let rig = rig(&format!("printf 'Welcome to SUBVISOR now w\\nno line end'; echo motd >&2; {LOGIN}"));
    let script =
        "tool Read a => b; checkpoint here; attempt 1 say first & rate-limit; usage 3 4 0.5; answer 42";
    let task = rig.far(&[], script);
    assert_fields!(task, {"status": "completed", "attempt": 2, "toolCalls": 2, "usage.costUsd": 0.5, "result.text": "42"});
    rig.assert_no_programs();
    assert_eq!(rig.call(&["output", id(&task)]).stdout.trim(), "42");
    assert_eq!(rig.call(&["output", "--stderr", id(&task)]).stdout, "motd\nmotd\n");
    assert_eq!(rig.events(id(&task), "tool_call").len(), 2);
    assert_eq!(text(&rig.json(&["continue", id(&task), "answer from {resume}"])), "from here");
}

#[test]
fn guards_messages_and_new_limits_reach_the_far_side() {
    let rig = rig(LOGIN);
    let looped = rig.far(&[], "repeat 50 tool Read a; hang");
    assert_cancelled(&looped, "tool_loop", "consecutiveThreshold");
    assert_fields!(looped, {"toolCalls": 20, "stoppedBy": "request"});

    let task = rig.start_far(&[], "tool A; tool B; receive; say got {message}; hang");
    rig.running(&task);
    rig.call(&["send", &task, "hello"]).ok();
    rig.has_said(&task, "got hello");
    rig.call(&["set", &task, "maxToolCalls=2"]).ok();
    assert_cancelled(&rig.wait(&task), "max_tool_calls", "is 2");

    assert_cancelled(&rig.far(&["--set", "staleTimeoutMs=300ms"], "say a; hang"), "stale", "staleTimeoutMs");
    assert_cancelled(&rig.far(&["--set", "maxMemoryBytes=1MiB"], "hang"), "memory", "maxMemoryBytes");
    let frozen = rig.far(&["--set", "sessionGoneTimeoutMs=2s"], "say a; freeze");
    assert_fields!(frozen, {"reason": "session_gone", "signal": 9});
    assert_says(&frozen, "frozen");
    rig.assert_no_programs();
}

#[test]
fn a_stop_climbs_the_ladder_on_the_far_side() {
    let mut wired = Wired::new();
    let task = wired.rig.json(&["stop", "--grace", "200ms", &wired.task]);
    assert_fields!(task, {"reason": "stopped", "stoppedBy": "kill", "leftovers": 1, "survivors": []});
    assert!(!procs::is_alive(wired.rig.read_when_written("orphan").parse().unwrap()));
    assert!(wired.far_side.wait().unwrap().success());
}

#[test]
fn a_stop_that_gets_no_answer_ends_the_launcher_and_says_so() {
    let mut wired = Wired::new();
    wired.rig.call(&["set", &wired.task, "sessionGoneTimeoutMs=10m"]).ok();
    wired.rig.call(&["inject", &wired.task, "freeze"]).ok();
    let task = wired.rig.json(&["stop", "--grace", "100ms", &wired.task]);
    assert_fields!(task, {"reason": "stopped", "stoppedBy": "kill"});
    assert_says(&wired.rig.events(&wired.task, "warning")[0], "has not confirmed its end");
    wired.far_side.wait().unwrap();
    eventually("the far tree is gone", || wired.rig.programs().is_empty());
}

#[test]
fn the_recorded_pid_is_the_launchers_and_its_death_ends_both_sides() {
    let wired = Wired::new();
    let launcher = wired.launcher;
    assert_eq!(procs::arguments(launcher), ["cat"]);
    assert_says(&wired.ends_after(launcher, SIGKILL), "The launcher `sh` was killed by signal 9");
}

#[test]
fn a_link_that_freezes_in_either_direction_ends_both_sides() {
    for outward in [false, true] {
        let wired = Wired::new();
        let is_outward = |pid: &i32| procs::status(*pid, "PPid") == Some(wired.launcher.to_string());
        let carrier = wired.rig.programs().into_iter().find(is_outward).filter(|_| outward);
        let carrier = carrier.unwrap_or(wired.launcher);
        assert_says(&wired.ends_after(carrier, SIGSTOP), "sessionGoneTimeoutMs is 4s");
    }
}

#[test]
fn the_far_tree_goes_whatever_the_engine_does_to_its_worker() {
    for (signal, words) in
        [(SIGTERM, "got SIGTERM"), (SIGKILL, "had not finished"), (SIGSTOP, "had not finished")]
    {
        let wired = Wired::new();
        let outpost = wired.far_side.id() as i32;
        assert_says(&wired.ends_after(outpost, signal), words);
    }
}

#[test]
fn the_death_of_the_near_worker_ends_the_far_side_and_keeps_the_output() {
    let wired = Wired::new();
    let worker = pid(&wired.rig.show(&wired.task)["workerPid"]);
    assert_says(&wired.ends_after(worker, SIGKILL), "Its worker");
}

#[test]
fn a_far_task_rides_out_a_crash_of_the_supervisor() {
    let rig = rig(LOGIN);
    let task = rig.start_far(&[], &format!("say before\n{GATE}\nanswer after"));
    rig.has_said(&task, "before");
    assert!(rig.signal(rig.supervisor(), SIGKILL));
    rig.write("go", "");
    assert_fields!(rig.wait(&task), {"status": "completed", "attempt": 1, "result.text": "after"});
    assert_eq!(rig.events(&task, "tool_call").len(), 1);
}

#[test]
fn time_in_the_engines_queue_is_pending_and_can_be_stopped() {
    let queue = "trap 'echo >withdrawn; exit' TERM; echo queued >&2; until [ -e go ]; do sleep 0.02; done";
    let rig = rig(&format!("{queue}; {LOGIN}"));
    let clocks = ["sessionGoneTimeoutMs", "messageStalenessTimeoutMs", "taskTtlMs", "timeoutMs"];
    let clocks = clocks.map(|key| format!("--set={key}=2s"));
    let [kept, stopped] =
        [(); 2].map(|()| rig.start_far(&clocks.each_ref().map(String::as_str), "answer late"));
    assert_eq!(rig.call(&["wait", "--timeout", "3s", &kept]).code, 75);
    assert_fields!(rig.show(&kept), {"status": "pending", "pid": null, "startedAt": null});

    eventually("it is queued", || rig.call(&["output", "--stderr", &stopped]).stdout == "queued\n");
    assert_fields!(rig.json(&["stop", &stopped]), {"reason": "stopped", "startedAt": null});
    assert!(rig.path("withdrawn").exists());
    rig.write("go", "");
    assert_fields!(rig.wait(&kept), {"status": "completed", "result.text": "late"});
}

#[test]
fn a_far_side_that_cannot_start_says_why() {
    let other_version = r"printf 'SUBVISOR\347\003\0\0w\n'; exec cat >sent";
    let cases = [
        (json!(["no-such-engine"]), 127, "launcher did not start. There is no program `no-such-engine`"),
        (engine("echo no route >&2; exit 255"), 126, "exited with code 255"),
        (engine("echo account closed; exit 1"), 126, "Its stdout ends: account closed"),
        (engine("seq 100000 >&2; echo no route >&2"), 126, r"100000\nno route"),
        (json!(["env", "PATH=/nowhere"]), 127, "on the PATH there. Its stderr ends: env:"),
        (engine(other_version), 126, "speaks protocol version 999"),
    ];
    for (launcher, code, words) in cases {
        let rig = rig_with(launcher, json!({}));
        let task = rig.far(&[], "answer no");
        assert_fields!(task, {"reason": "spawn_failed", "exitCode": code, "startedAt": null});
        assert_says(&task, words);
        assert_eq!(std::fs::read(rig.path("sent")).unwrap_or_default(), b"");
        rig.assert_no_programs();
    }
    let task = rig(LOGIN).far(&["--cwd", "/nowhere"], "answer no");
    assert_fields!(task, {"reason": "spawn_failed", "exitCode": 126});
    assert_says(&task, "On the far side of `sh`: Cannot enter the folder `/nowhere`");
}

#[test]
fn a_garbled_link_is_named() {
    let task = rig(r#""$@" | { head -c 14; echo a label; cat; }"#).far(&[], "hang");
    assert_fields!(task, {"reason": "session_gone"});
    assert_says(&task, "garbled");
}

#[test]
fn only_named_variables_reach_the_far_program_and_secrets_stay_masked() {
    let role = json!({"runner": "text", "command": ["sh", "-c", "env | tee seen"], "env": {"ROLE": "role"}, "passEnv": ["API_KEY", "UNSET"]});
    let preface = r#"echo "$* $OTHER_TOKEN" | tee launcher >&2"#;
    // The second copies its whole environment, as `srun --export=ALL` does.
    for engine_script in [LOGIN, r#"FAR=far exec "$@""#] {
        let rig = rig_with(engine(&format!("{preface}; {engine_script}")), role.clone());
        let mut call = rig.command(&["run", "--json", "--agent", "far", "--env", "TASK=task", "go"]);
        call.env("API_KEY", "named-secret-value").env("OTHER_TOKEN", "unnamed-secret-value");
        let task = crate::harness::Ran::from(call.output().unwrap()).ok().json();

        let seen = rig.read_when_written("seen");
        let mut names: Vec<_> = seen.lines().map(|line| line.split('=').next().unwrap()).collect();
        names.retain(|name| !["HOME", "TMPDIR", "SHLVL", "_"].contains(name));
        names.sort();
        assert_eq!(names, ["API_KEY", "FAR", "PATH", "PWD", "ROLE", "SUBVISOR_PERMISSIONS", "TASK"]);
        assert!(seen.contains("API_KEY=named-secret-value") && text(&task).contains("API_KEY=***"));
        assert!(rig.call(&["output", id(&task)]).stdout.contains("API_KEY=***"));
        assert_eq!(rig.read_when_written("launcher"), "subvisor remote unnamed-secret-value");
        assert_eq!(rig.call(&["output", "--stderr", id(&task)]).stdout, "subvisor remote ***\n");
    }
}

#[test]
fn a_large_prompt_and_a_flood_cross_whole_and_are_stored_within_the_cap() {
    let rig = rig_with(engine(LOGIN), json!({"runner": "text", "command": ["cat"]}));
    let prompt: String = (0..500_000).map(|number| format!("{number}\n")).collect();
    let run =
        |option| rig.call_with_stdin(&["run", "--json", "--agent", "far", option, "-"], &*prompt).json();
    let whole = run("--set=maxOutputBytes=64MiB");
    assert_fields!(whole, {"status": "completed", "outputBytes": prompt.len(), "droppedBytes": 0});
    assert!(rig.call(&["output", id(&whole)]).stdout == prompt);
    assert_fields!(run("--set=maxOutputBytes=1024"), {"outputBytes": prompt.len(), "droppedBytes": prompt.len() - 1024});
}

#[test]
fn a_flood_waits_for_a_slow_link_and_holds_up_neither_heartbeats_nor_a_stop() {
    let slow = r#""$@" | while dd bs=16k count=1 2>count && ! grep -q '^0+0' count; do sleep 0.01; done"#;
    let rig = rig_with(engine(slow), json!({"runner": "text", "command": ["yes"]}));
    let task = rig.start_far(&["--set", "sessionGoneTimeoutMs=2s"], "go");
    assert_eq!(rig.call(&["wait", "--timeout", "3s", &task]).code, 75);
    assert!(procs::resident_kib(rig.named("subvisor-remote")) < 32 << 10);
    let stopped = rig.json(&["stop", &task]);
    assert_fields!(stopped, {"reason": "stopped", "stoppedBy": "request", "signal": 2});
    rig.assert_no_programs();
}

#[test]
fn a_runners_file_does_not_stay_on_the_far_side() {
    let gemini = json!(["sh", "-c", r#"ls "$TMPDIR"/*/handouts >listed; exec sleep 600"#]);
    let rig =
        rig_with(engine(LOGIN), json!({"runner": "gemini", "command": gemini, "permissions": "read-only"}));
    let task = rig.start_far(&[], "go");
    assert_eq!(rig.read_when_written("listed"), "gemini-read-only.toml");
    assert!(rig.signal(rig.named("subvisor-remote"), SIGKILL));
    assert_fields!(rig.wait(&task), {"reason": "session_gone"});
    assert_eq!(std::fs::read_dir(rig.path("far-tmp")).unwrap().count(), 0);
    rig.assert_no_programs();
}

#[test]
fn a_far_task_that_calls_subvisor_is_refused() {
    let rig = rig(LOGIN);
    let task = rig.far(&[], "shell subvisor run --json -- true >reply; true");
    assert_fields!(task, {"status": "completed"});
    assert!(rig.read_when_written("reply").contains(r#""code":"unsupported""#));
    assert_eq!(rig.list().len(), 1);
}
