//! The core in a simulated world: workers, clients, a disk and a clock, none of them real.

mod clients;
mod clocks;
mod disk;
mod histories;
mod promises;
mod queueing;
mod workers;
mod world;

use std::time::Duration;

const SECOND: Duration = Duration::from_secs(1);
const MINUTE: Duration = Duration::from_secs(60);
