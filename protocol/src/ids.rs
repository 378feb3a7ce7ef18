//! Names of tasks, runs, calls and sessions.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Code, Error, os, text};

/// A task's serial number, which sorts by age. Its spelling (`t-k3f9q2`) is scrambled, so that
/// neighbours differ in their first letters and a short prefix is enough.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TaskId(pub u64);

/// Base 32 without the letters that read as digits.
const ALPHABET: &[u8; 32] = b"0123456789abcdefghjkmnpqrstvwxyz";
const DIGITS: usize = 6;
const SCRAMBLED: u64 = (1 << (5 * DIGITS)) - 1;
/// Odd, so that multiplying by it permutes the scrambled bits, and [`UNMIX`] undoes it.
const MIX: u64 = 0x278d_de6d;
const UNMIX: u64 = 0x0ec0_db65;

impl TaskId {
    pub const PREFIX: &str = "t-";

    /// The first id of a new home. It is random, so that an id of another home names nothing here.
    pub fn first() -> Self {
        Self(os::random() % (SCRAMBLED / 2) + 1)
    }

    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }
}

fn permute(number: u64, factor: u64) -> u64 {
    number & !SCRAMBLED | number.wrapping_mul(factor) & SCRAMBLED
}

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let code = permute(self.0, MIX);
        let digits = DIGITS.max((u64::BITS - code.leading_zeros()).div_ceil(5) as usize);
        let mut name = String::with_capacity(16) + Self::PREFIX;
        name.extend((0..digits).rev().map(|i| char::from(ALPHABET[(code >> (5 * i)) as usize % 32])));
        f.pad(&name)
    }
}

impl fmt::Debug for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for TaskId {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        let push =
            |code: u64, letter| Some(code << 5 | ALPHABET.iter().position(|&known| known == letter)? as u64);
        name.strip_prefix(Self::PREFIX)
            .filter(|digits| (DIGITS..=DIGITS + 1).contains(&digits.len()))
            .and_then(|digits| digits.bytes().try_fold(0, push))
            .map(|code| Self(permute(code, UNMIX)))
            .ok_or_else(|| Error::unknown_task(name))
    }
}

impl Error {
    pub fn unknown_task(name: impl fmt::Display) -> Self {
        let name = text::quote(&name.to_string());
        Code::UnknownTask.because(format!("no task {name}; `subvisor list --all` shows the ids"))
    }
}

impl Serialize for TaskId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for TaskId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            String::deserialize(deserializer)?.parse().map_err(de::Error::custom)
        } else {
            u64::deserialize(deserializer).map(Self)
        }
    }
}

/// One prompt and its answer. A command has only run 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RunId {
    pub task: TaskId,
    pub run: u32,
}

/// Names one call through all its resends, so that a reconnecting client starts nothing twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct CallId(pub i64);

impl CallId {
    /// Random below a coarse time, which keeps the store's index appending.
    pub(crate) fn fresh() -> Self {
        let seconds = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        Self((seconds << 44 | os::random() >> 20).cast_signed())
    }
}

/// The parent that owns tasks.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SessionName(Arc<str>);

impl SessionName {
    const MAX_BYTES: usize = 200;

    /// The session that the calls from inside `task` get.
    pub fn of_task(task: TaskId) -> Self {
        Self(format!("task:{task}").into())
    }

    /// The task whose session this is.
    pub fn task(&self) -> Option<TaskId> {
        self.0.strip_prefix("task:")?.parse().ok()
    }

    /// A name for a session that lives as long as one process.
    pub fn single_use() -> Self {
        Self(format!("run:{:010x}", os::random() >> 24).into())
    }

    /// The session of a host that names none.
    pub fn of_host(host: os::ProcessId) -> Self {
        Self(format!("host:{}-{}", host.pid, host.started).into())
    }

    /// Whether naming the session is enough to open it. One that is tied to a process must not
    /// come back, with no owner, through a straggler's call.
    pub fn opens_on_use(&self) -> bool {
        !["task:", "run:", "host:"].iter().any(|prefix| self.0.starts_with(prefix))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Where the operator's tasks go.
impl Default for SessionName {
    fn default() -> Self {
        Self("default".into())
    }
}

impl TryFrom<String> for SessionName {
    type Error = Error;

    fn try_from(name: String) -> Result<Self, Error> {
        if name.is_empty() || name.len() > Self::MAX_BYTES || name.chars().any(char::is_control) {
            return Err(Code::InvalidInput.because(format!(
                "{} cannot name a session; use 1 to {} bytes and no control characters",
                text::quote(&name),
                Self::MAX_BYTES
            )));
        }
        Ok(Self(name.into()))
    }
}

impl FromStr for SessionName {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        name.to_owned().try_into()
    }
}

impl fmt::Display for SessionName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_id_reads_back_from_its_spelling() {
        for serial in (0..1 << 34).step_by(1_000_003).chain(SCRAMBLED - 2..SCRAMBLED + 2) {
            assert_eq!(TaskId(serial).to_string().parse(), Ok(TaskId(serial)));
        }
    }

    #[test]
    fn ten_tasks_in_a_row_differ_in_their_first_letter() {
        let letters: std::collections::HashSet<_> =
            (5000..5010).map(|serial| TaskId(serial).to_string().remove(2)).collect();
        assert_eq!(letters.len(), 10);
    }
}
