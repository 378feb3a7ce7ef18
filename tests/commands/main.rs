//! Black-box tests of commands.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;
mod bad_input;
mod checkups;
mod foreground;
mod library;
mod liveness;
mod output;
mod presentation;
mod secrets;
mod setup;
mod socket;
mod supervisor;
mod support;
mod top;
mod trees;
mod verbs;
mod world;
