//! Why a call was refused. How a task ended is a [`crate::Reason`], not an error.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub code: Code,
    /// One line for a person: the cause and the way out.
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    UnknownTask,
    UnknownSession,
    UnknownRole,
    Expired,
    QueueFull,
    DepthExceeded,
    TooManyTasks,
    NotPermitted,
    Busy,
    Unsupported,
    InvalidConfig,
    InvalidInput,
    TooLarge,
    VersionMismatch,
    Storage,
    /// No supervisor could be started or reached.
    Unavailable,
}

impl Code {
    pub fn because(self, message: impl Display) -> Error {
        Error { code: self, message: message.to_string() }
    }
}
