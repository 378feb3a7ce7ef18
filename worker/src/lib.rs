//! The process that holds one task: its tree, its pipes and its logs.
//!
//! A worker is one thread around `poll`, forked from the small [`nursery`]. It is a subreaper, so
//! every descendant stays below it, and "no children" proves that the tree is empty.

#![warn(unreachable_pub)]

mod agent;
mod attempt;
mod feed;
mod ladder;
mod link;
mod memory;
pub mod nursery;
pub mod os;
mod outcome;
pub mod output;
mod place;
pub mod remains;
pub mod remote;
mod reporter;
mod run;
pub mod runner;
pub mod scripted;
pub mod spool;
mod start;
mod worker;

/// Aborts this process if `SUBVISOR_CRASH_AT` names a file that holds `name`, and removes the file,
/// so that it happens once. Only builds with debug assertions have it.
#[macro_export]
macro_rules! crash_point {
    ($name:literal $(if $condition:expr)?) => {
        if cfg!(debug_assertions)
            $(&& $condition)?
            && let Some(file) = std::env::var_os("SUBVISOR_CRASH_AT")
            && std::fs::read(&file).is_ok_and(|wanted| wanted == $name.as_bytes())
            && std::fs::remove_file(&file).is_ok()
        {
            std::process::abort();
        }
    };
}
