//! An `events` agent that counts the lines of the files that its prompt names.
//!
//!     cargo build --example agent
//!     subvisor run --runner events --prompt 'README.md Cargo.toml' -- target/debug/examples/agent

use std::io::stdin;

use serde_json::{Value, json};

fn next_line() -> Option<Value> {
    serde_json::from_str(&stdin().lines().next()?.ok()?).ok()
}

fn main() {
    let start = next_line().expect("subvisor sends a start line");
    std::thread::spawn(|| {
        if std::iter::from_fn(next_line).any(|line| line["type"] == "cancel") {
            std::process::exit(0);
        }
    });
    // After `subvisor continue`, this is the last run's checkpoint.
    let mut total = start["resume"].as_str().and_then(|total| total.parse().ok()).unwrap_or(0);
    for (id, path) in start["prompt"].as_str().unwrap_or_default().split_whitespace().enumerate() {
        println!("{}", json!({"type": "tool_call", "id": id, "name": "read", "input": {"path": path}}));
        let lines = match std::fs::read_to_string(path) {
            Ok(text) => text.lines().count(),
            Err(error) => {
                return println!("{}", json!({"type": "error", "message": format!("{path}: {error}")}));
            }
        };
        println!("{}", json!({"type": "tool_result", "id": id, "output": format!("{lines} lines")}));
        total += lines;
        println!("{}", json!({"type": "checkpoint", "resume": total.to_string()}));
    }
    println!("{}", json!({"type": "result", "text": format!("{total} lines so far")}));
}
