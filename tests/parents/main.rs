//! Black-box tests of the MCP server and the hook.

#[macro_use]
#[path = "../harness/mod.rs"]
mod harness;
mod delivery;
mod hook;
mod host;
mod sessions;
mod tools;
