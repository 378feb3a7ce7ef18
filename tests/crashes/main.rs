//! Black-box tests of crashes.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;
