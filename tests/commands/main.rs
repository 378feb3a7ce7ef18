//! Black-box tests of commands.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;
mod trees;
