//! What subvisor's processes say to each other, and a typed async [`Client`] that says it.
//!
//! ```no_run
//! use subvisor_protocol::{Client, Home, TaskSpec};
//!
//! # async fn demo() -> Result<(), subvisor_protocol::Error> {
//! let client = Client::new(Home::locate(None)?);
//! let task = client.run(TaskSpec::command(["cargo", "test"])).await?;
//! println!("{}: {}", task.record.status, task.result.unwrap_or_default().text);
//! # Ok(())
//! # }
//! ```

#![warn(unreachable_pub)]

mod bytes;
mod client;
pub mod codec;
mod error;
mod event;
pub mod greeting;
mod home;
mod ids;
pub mod isolation;
pub mod job;
pub mod label;
pub mod limits;
pub mod messages;
pub mod metrics;
pub mod os;
mod record;
mod spec;
mod submission;
pub mod text;
pub mod units;
mod views;
pub mod wire;

pub use bytes::Bytes;
pub use client::{Client, Delivery, Session, Survey, Turn, Update, Watch};
pub use error::{Code, Error, Result};
pub use event::{Event, EventKind};
pub use home::Home;
pub use ids::{CallId, RunId, SessionName, TaskId};
pub use record::{Kind, Reason, Record, Status, Step, Task, TaskResult, Usage, Worktree};
pub use spec::{Permissions, Runner, Scope, TaskSpec, Work, World};
