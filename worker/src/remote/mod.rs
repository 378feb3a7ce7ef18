//! A role that runs through a launcher, such as `ssh` or `srun`.
//!
//! ```text
//! supervisor ── worker (bridge) ── launcher ══ `subvisor remote` (outpost) ── the program
//!                                                     └─ warden
//! ```
//!
//! The `Bridge` stands where a `Run` would, with the launcher as its tree. The
//! [`outpost`] has the real `Run`.

mod bridge;
mod channel;
mod launcher;
pub mod outpost;
mod variables;
mod warden;

use std::time::Duration;

use serde::{Deserialize, Serialize};
use subvisor_protocol::job::{Notice, Order};
use subvisor_protocol::limits::{Key, Limits};

pub(crate) use bridge::Bridge;

/// From the bridge.
#[derive(Serialize, Deserialize)]
enum Outbound {
    Order(Order),
    /// This many bytes have arrived in all. It is the bridge's only heartbeat, so a link that has
    /// died in one direction falls silent in both.
    Receipt(u64),
}

/// From the outpost.
#[derive(Serialize, Deserialize)]
enum Inbound {
    Notice(Notice),
    /// The next bytes of a log, by its place in [`Stream::ALL`](crate::output::Stream::ALL).
    Log(usize, subvisor_protocol::Bytes),
    Beat,
}

/// Eighths of `sessionGoneTimeoutMs`. The far tree is dead before this side calls the task ended.
#[derive(Clone, Copy)]
enum Patience {
    Beat = 1,
    Outpost = 4,
    Warden = 5,
    Bridge = 6,
}

impl Patience {
    fn under(self, limits: &Limits) -> Option<Duration> {
        limits.duration(Key::SessionGoneTimeout).map(|timeout| timeout / 8 * self as u32)
    }
}
