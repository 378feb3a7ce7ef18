//! Black-box tests of agents and sessions.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;
mod batch;
mod clocks;
mod config;
mod continuation;
mod delivery;
mod guards;
mod handovers;
mod launchers;
mod manual;
mod nesting;
mod operating;
mod queue;
mod recordings;
mod retention;
mod retries;
mod runners;
mod sandbox;
mod sessions;
mod support;
mod worktrees;
