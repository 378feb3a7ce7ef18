//! Black-box tests of what survives a crash, a freeze or a failing disk.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;

mod clients;
mod inject;
mod keeper;
#[cfg(debug_assertions)]
mod points;
mod recovery;
mod standstill;
mod storage;
mod storm;
mod support;
