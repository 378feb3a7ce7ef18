//! The `subvisor` binary: the command line, and the hidden verbs that its other processes run as.

mod cli;
mod config;
mod core;
mod doctor;
mod driver;
mod keeper;
mod life;
mod logging;
mod mcp;
mod planning;
mod server;
mod setup;
mod store;
mod top;
mod worktree;

use std::ffi::OsString;
use std::io::Write;
use std::time::Duration;

use subvisor_protocol::{Code, Home, Result};

fn main() {
    let args: Vec<OsString> = std::env::args_os().collect();
    // Not by returning: a thread may still be blocked on a stream that nobody reads.
    std::process::exit(hidden_verb(&args).unwrap_or_else(|| cli::main(args)));
}

/// The exit code, if these are the arguments of a hidden verb. They skip the argument parser and
/// the runtime, which a worker has no memory to spare for.
fn hidden_verb(args: &[OsString]) -> Option<i32> {
    let home = |root: &OsString, config: &OsString| Home::new(root.into(), config.into());
    let outcome = match (args.get(1)?.to_str()?, &args[2..]) {
        ("worker", [root, config]) => {
            subvisor_worker::nursery::serve(&home(root, config)).map_err(|e| Code::Unavailable.because(e))
        }
        (Home::OUTPOST_VERB, []) => {
            subvisor_worker::remote::outpost::serve().map_err(|e| Code::Unavailable.because(e))
        }
        ("keeper", [root, config]) => keeper::keep(&home(root, config)),
        ("supervisor", [root, config, mode, lock @ ..]) => {
            let (mode, lock) =
                (mode.to_str()?.parse().ok()?, lock.first().and_then(|fd| fd.to_str()?.parse().ok()));
            supervise(&home(root, config), mode, lock)
        }
        ("worktree", []) => worktree::do_errand().map_err(|e| Code::Unavailable.because(e)),
        ("scripted", []) => return Some(subvisor_worker::scripted::play()),
        ("compatibility", []) => {
            writeln!(std::io::stdout(), "{}", life::compatibility()).map_err(|e| Code::Unavailable.because(e))
        }
        _ => return None,
    };
    Some(outcome.map_or_else(
        |error| {
            // For the client that is starting a supervisor.
            let _ = serde_json::to_writer(std::io::stderr(), &error);
            cli::REFUSED
        },
        |()| 0,
    ))
}

/// Not inlined, as its stack frame is large and every other call would pay for it.
#[inline(never)]
fn supervise(home: &Home, mode: life::Mode, lock: Option<i32>) -> Result<()> {
    block_on(life::serve(home, mode, lock)).flatten()
}

fn block_on<T>(work: impl Future<Output = T>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_io_events_per_tick(256)
        .max_blocking_threads(8)
        .thread_keep_alive(Duration::from_millis(500))
        .build();
    let runtime = runtime.map_err(|error| Code::Unavailable.because(format!("cannot start: {error}")))?;
    let value = runtime.block_on(work);
    // Taking it down would only make the exit slower.
    std::mem::forget(runtime);
    Ok(value)
}
