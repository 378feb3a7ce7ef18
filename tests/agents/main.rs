//! Black-box tests of agents.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;
