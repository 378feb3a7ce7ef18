//! The built-in role `scripted`: an `events` agent that does what its instructions list, or else
//! its prompt, for demos and crash tests. `docs/crash-testing.md` has the steps.

use std::io::{self, BufRead, BufWriter, Stdout, Write};
use std::process::Command;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal, raise};
use serde_json::{Value, json};
use subvisor_protocol::text::{lines, quote, suggest_or_list};
use subvisor_protocol::units::{MAX_DURATION, parse_duration, parse_size};

const VERBS: &[&str] = &[
    "say",
    "tool",
    "shell",
    "usage",
    "checkpoint",
    "heartbeat",
    "sleep",
    "hang",
    "receive",
    "flood",
    "print",
    "deaf",
    "freeze",
    "crash",
    "exit",
    "answer",
    "error",
    "rate-limit",
    "repeat",
    "attempt",
];
/// How far `repeat` and `attempt` may stand inside each other.
const MAX_DEPTH: usize = 16;

enum Step {
    /// An event, with `{n}`, `{resume}` and `{message}` filled in.
    Emit {
        kind: &'static str,
        field: &'static str,
        text: String,
    },
    Tool {
        name: String,
        input: String,
        output: String,
    },
    Shell(String),
    Usage([f64; 3]),
    Sleep(Duration),
    Receive,
    Flood(u64),
    Print(String),
    Deaf,
    Raise(Signal),
    Exit(u8),
    Fail {
        message: String,
        retryable: bool,
    },
    Repeat(u64, Vec<Step>),
    OnAttempt(u64, Vec<Step>),
}

fn parse(script: &str) -> Result<Vec<Step>, String> {
    let steps =
        lines(script.trim_start_matches('\u{feff}')).map(str::trim).filter(|line| !line.starts_with('#'));
    let steps = steps
        .flat_map(|line| if line.starts_with("shell ") { vec![line] } else { line.split(';').collect() });
    let steps = steps.map(str::trim).filter(|step| !step.is_empty());
    steps
        .zip(1..)
        .map(|(text, n)| step(text, 0).map_err(|why| format!("step {n}, {}: {why}", quote(text))))
        .collect()
}

fn step(text: &str, depth: usize) -> Result<Step, String> {
    fn word(text: &str) -> (&str, &str) {
        text.split_once(char::is_whitespace).map_or((text, ""), |(word, rest)| (word, rest.trim()))
    }
    fn number<T: std::str::FromStr>(text: &str) -> Result<T, String> {
        text.parse().map_err(|_| format!("{} is not a number", quote(text)))
    }
    let group = |text: &str| match depth {
        _ if text.is_empty() => Err("give a number, and then a step".into()),
        MAX_DEPTH => Err(format!("steps nest at most {MAX_DEPTH} deep")),
        _ => text.split(" & ").map(|part| step(part.trim(), depth + 1)).collect(),
    };
    let (verb, rest) = word(text);
    let emit = |kind, field, text: String| Step::Emit { kind, field, text };
    Ok(match verb {
        "say" => emit("progress", "text", format!("{rest}\n")),
        "answer" => emit("result", "text", rest.into()),
        "checkpoint" => emit("checkpoint", "resume", rest.into()),
        "heartbeat" => emit("heartbeat", "text", String::new()),
        "tool" => {
            let (call, output) = rest.split_once("=>").unwrap_or((rest, "ok"));
            let (name, input) = word(call.trim());
            Step::Tool { name: name.into(), input: input.into(), output: output.trim().into() }
        }
        "shell" => Step::Shell(rest.into()),
        "usage" => {
            let figures = rest.split_whitespace().map(number).collect::<Result<Vec<f64>, _>>()?;
            if !figures.iter().all(|figure| (0.0..f64::INFINITY).contains(figure)) {
                return Err("give figures of 0 or more".into());
            }
            Step::Usage(figures.try_into().map_err(|_| "give input tokens, output tokens and dollars")?)
        }
        "sleep" => Step::Sleep(parse_duration(rest).map_err(|error| error.message)?),
        "hang" if parse_duration(rest).is_ok() => return Err("it never ends; use `sleep`".into()),
        "hang" => Step::Sleep(MAX_DURATION),
        "receive" => Step::Receive,
        "flood" => Step::Flood(parse_size(rest).map_err(|error| error.message)?),
        "print" => Step::Print(rest.into()),
        "deaf" => Step::Deaf,
        "freeze" => Step::Raise(Signal::SIGSTOP),
        "crash" => Step::Raise(Signal::SIGKILL),
        "exit" => Step::Exit(rest.parse().map_err(|_| "give a code from 0 to 255")?),
        "error" => Step::Fail { message: rest.into(), retryable: false },
        "rate-limit" => Step::Fail { message: "rate limit".into(), retryable: true },
        "repeat" => Step::Repeat(number(word(rest).0)?, group(word(rest).1)?),
        "attempt" => Step::OnAttempt(number(word(rest).0)?, group(word(rest).1)?),
        _ => return Err(format!("no such step; {}", suggest_or_list(verb, VERBS))),
    })
}

/// The code to exit with, once the script is over.
type Flow = Result<(), i32>;

struct Actor {
    out: BufWriter<Stdout>,
    inbox: Receiver<Value>,
    start: Value,
    unread: std::collections::VecDeque<String>,
    message: String,
    calls: u64,
    deaf: bool,
}

/// Plays the script that arrives on stdin, and gives the exit code.
pub fn play() -> i32 {
    crate::os::set_name(c"scripted");
    let (post, inbox) = mpsc::channel();
    // Blocked for the reading thread from its birth, so that `deaf` can block them for the process.
    let signals = [Signal::SIGINT, Signal::SIGTERM].into_iter().collect::<SigSet>();
    let _ = signals.thread_block();
    std::thread::spawn(move || {
        let lines = io::stdin().lock().lines().map_while(Result::ok);
        lines.filter_map(|line| serde_json::from_str(&line).ok()).try_for_each(|line: Value| post.send(line))
    });
    let _ = signals.thread_unblock();
    let Ok(start) = inbox.recv() else { return 1 };
    let script = parse(start["instructions"].as_str().or(start["prompt"].as_str()).unwrap_or_default());
    let out = BufWriter::new(io::stdout());
    let mut actor =
        Actor { out, inbox, start, unread: [].into(), message: String::new(), calls: 0, deaf: false };
    let mut steps = script.unwrap_or_else(|message| vec![Step::Fail { message, retryable: false }]);
    steps.push(Step::Emit { kind: "result", field: "text", text: "done".into() });
    let code = actor.perform(&steps, 1, &signals).err().unwrap_or(0);
    let _ = actor.out.flush();
    code
}

impl Actor {
    fn perform(&mut self, steps: &[Step], round: u64, signals: &SigSet) -> Flow {
        for step in steps {
            while let Ok(line) = self.inbox.try_recv() {
                self.hear(&line)?;
            }
            let fill = |text: &str| match text.contains('{') {
                true => (text.replace("{n}", &round.to_string()))
                    .replace("{resume}", self.start["resume"].as_str().unwrap_or_default())
                    .replace("{message}", &self.message),
                false => text.into(),
            };
            match step {
                Step::Emit { kind, field, text } => {
                    self.emit(&json!({"type": kind, *field: fill(text)}))?;
                    if *kind == "result" {
                        return Err(0);
                    }
                }
                Step::Tool { name, input, output } => {
                    let (name, input, output) = (fill(name), fill(input), fill(output));
                    let input = serde_json::from_str(&input).unwrap_or(Value::String(input));
                    self.call(&name, input, |_| Ok(output))?;
                }
                Step::Shell(line) => {
                    let line = fill(line);
                    self.call("shell", json!({"command": line}), |actor| actor.shell(&line))?;
                }
                Step::Usage([input, output, cost]) => {
                    self.emit(&json!({"type": "usage", "inputTokens": input, "outputTokens": output, "costUsd": cost}))?;
                }
                Step::Sleep(duration) => self.wait(*duration, |_| false)?,
                Step::Receive => {
                    self.wait(MAX_DURATION, |actor| !actor.unread.is_empty())?;
                    self.message = self.unread.pop_front().unwrap_or_default();
                }
                Step::Flood(bytes) => {
                    let line =
                        Step::Emit { kind: "progress", field: "text", text: format!("{:.<999}\n", "flood") };
                    self.perform(&[Step::Repeat(bytes.div_ceil(1000), vec![line])], round, signals)?;
                }
                Step::Print(line) => self.emit(&fill(line))?,
                Step::Deaf => self.deaf = signals.thread_block().is_ok(),
                Step::Raise(signal) => self.out.flush().and_then(|()| Ok(raise(*signal)?)).map_err(|_| 1)?,
                Step::Exit(code) => return Err((*code).into()),
                Step::Fail { message, retryable } => {
                    self.emit(&json!({"type": "error", "message": fill(message), "retryable": retryable}))?;
                    return Err(1);
                }
                Step::Repeat(times, steps) => {
                    (1..=*times).try_for_each(|round| self.perform(steps, round, signals))?
                }
                Step::OnAttempt(attempt, steps) if self.start["attempt"] == *attempt => {
                    self.perform(steps, round, signals)?
                }
                Step::OnAttempt(..) => {}
            }
        }
        Ok(())
    }

    fn emit(&mut self, line: &impl std::fmt::Display) -> Flow {
        writeln!(self.out, "{line}").map_err(|_| 1)
    }

    fn call(
        &mut self,
        name: &str,
        input: Value,
        work: impl FnOnce(&mut Self) -> Result<String, i32>,
    ) -> Flow {
        self.calls += 1;
        let id = self.calls.to_string();
        self.emit(&json!({"type": "tool_call", "id": id, "name": name, "input": input}))?;
        let output = work(self)?;
        self.emit(&json!({"type": "tool_result", "id": id, "output": output}))
    }

    /// The command's output goes to the log; its exit status is the call's result.
    fn shell(&mut self, line: &str) -> Result<String, i32> {
        self.out.flush().map_err(|_| 1)?;
        let mut command = Command::new("sh");
        let mut child = command
            .args(["-c", line])
            .stdin(std::process::Stdio::null())
            .stdout(io::stderr())
            .spawn()
            .map_err(|_| 1)?;
        loop {
            match child.try_wait().map_err(|_| 1)? {
                Some(status) => return Ok(status.to_string()),
                None => self.wait(Duration::from_millis(2), |_| false)?,
            }
        }
    }

    fn wait(&mut self, duration: Duration, until: fn(&Self) -> bool) -> Flow {
        self.out.flush().map_err(|_| 1)?;
        let deadline = Instant::now() + duration;
        let left = || deadline.saturating_duration_since(Instant::now());
        while !until(self) && !left().is_zero() {
            match self.inbox.recv_timeout(left()) {
                Ok(line) => self.hear(&line)?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => std::thread::sleep(left()),
            }
        }
        Ok(())
    }

    fn hear(&mut self, line: &Value) -> Flow {
        match line["type"].as_str() {
            Some("cancel") if !self.deaf => return Err(0),
            Some("message") => self.unread.extend(line["text"].as_str().map(Into::into)),
            _ => {}
        }
        Ok(())
    }
}
