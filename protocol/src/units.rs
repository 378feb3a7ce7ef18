//! Times, sizes and money, as people type and read them.

use std::fmt;
use std::ops::{Add, Sub};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use bytesize::ByteSize;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::text::quote;
use crate::{Code, Result};

/// Longer than any task lives, and short enough that no sum of times overflows.
pub const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

/// Reads `500ms`, `30s`, `10m`, `1h 30m` or `0`.
pub fn parse_duration(text: &str) -> Result<Duration> {
    match humantime::parse_duration(text.trim()) {
        // A capital M is a month there, which nobody who types `10M` means.
        Ok(duration) if duration <= MAX_DURATION && !text.contains('M') => Ok(duration),
        _ => Err(Code::InvalidInput
            .because(format!("{} is not a duration; write it like 500ms, 30s, 10m or 2h", quote(text)))),
    }
}

/// Reads `4096`, `64KiB` or `2GB`.
pub fn parse_size(text: &str) -> Result<u64> {
    let is_part_of_a_byte = text.contains('.') && !text.contains(char::is_alphabetic);
    text.trim().parse().ok().filter(|_| !is_part_of_a_byte).map(|size: ByteSize| size.0).ok_or_else(|| {
        Code::InvalidInput.because(format!("{} is not a size; write it like 4096, 64KiB or 2GB", quote(text)))
    })
}

/// The two largest units: `250ms`, `1.5s`, `12m30s`, `3h`.
pub fn show_duration(duration: Duration) -> String {
    let pair = |large: u64, unit: &str, small: u64, small_unit: &str| match small {
        0 => format!("{large}{unit}"),
        _ => format!("{large}{unit}{small}{small_unit}"),
    };
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        1..10 => format!("{}s", (duration.as_millis() / 100) as f64 / 10.0),
        s @ 10..60 => format!("{s}s"),
        s @ 60..3600 => pair(s / 60, "m", s % 60, "s"),
        s @ 3600..86400 => pair(s / 3600, "h", s / 60 % 60, "m"),
        s => pair(s / 86400, "d", s / 3600 % 24, "h"),
    }
}

pub fn show_size(bytes: u64) -> String {
    ByteSize(bytes).to_string().replace(".0 ", " ").replace(' ', "")
}

/// A timeout that several waits share.
pub struct Countdown {
    began: Instant,
    timeout: Option<Duration>,
}

impl Countdown {
    pub fn start(timeout: Option<Duration>) -> Self {
        Self { began: Instant::now(), timeout }
    }

    /// `None` where there is no timeout.
    pub fn left(&self) -> Option<Duration> {
        self.timeout.map(|timeout| timeout.saturating_sub(self.began.elapsed()))
    }
}

/// Wall-clock milliseconds since 1970. No deadline is kept in them, as that clock can be set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(pub u64);

impl Timestamp {
    pub fn now() -> Self {
        SystemTime::now().into()
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        Self::default() + time.duration_since(UNIX_EPOCH).unwrap_or_default()
    }
}

impl Add<Duration> for Timestamp {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0 + duration.as_millis() as u64)
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Self;

    fn sub(self, duration: Duration) -> Self {
        Self(self.0.saturating_sub(duration.as_millis() as u64))
    }
}

impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(self.0)).fmt(f)
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            serializer.collect_str(self)
        } else {
            self.0.serialize(serializer)
        }
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            let text = String::deserialize(deserializer)?;
            humantime::parse_rfc3339(&text).map(Self::from).map_err(de::Error::custom)
        } else {
            u64::deserialize(deserializer).map(Self)
        }
    }
}

/// Billionths of a dollar. Ten floating-point dimes would fall short of a one-dollar cap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "f64", into = "f64")]
pub struct Usd(pub u64);

impl From<f64> for Usd {
    fn from(dollars: f64) -> Self {
        Self((dollars * 1e9).round() as u64)
    }
}

impl From<Usd> for f64 {
    fn from(usd: Usd) -> Self {
        usd.0 as f64 / 1e9
    }
}

impl fmt::Display for Usd {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let dollars = f64::from(*self);
        let decimals = if self.0 == 0 || dollars >= 0.1 { 2 } else { 4 };
        write!(f, "${dollars:.decimals$}")
    }
}
