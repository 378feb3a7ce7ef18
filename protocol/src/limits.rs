//! Every setting of `background_task`, defined once. Parsing, defaults, the JSON Schema and the
//! reference table all come from the table in this file.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text::{quote, suggest};
use crate::units::{self, MAX_DURATION, Usd};
use crate::{Code, Error, Result};

/// A figure in its key's unit, or `None` for "off".
pub type Amount = Option<u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Millis,
    Bytes,
    Count,
    /// Held as a [`Usd`].
    Dollars,
    /// 0 or 1.
    Flag,
}

/// Where a key can be set, and what it applies to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// In the file, a role or a task.
    Task,
    /// As `Task`, but a command gets it only from its own `--set`.
    Agent,
    /// In the file only.
    Supervisor,
}

pub struct Definition {
    pub name: &'static str,
    pub unit: Unit,
    pub reach: Reach,
    pub default: Amount,
    /// The least that a bare number may be. It catches seconds typed for milliseconds.
    pub min: u64,
    pub can_be_off: bool,
    pub meaning: &'static str,
}

const SECOND: u64 = 1000;
const MINUTE: u64 = 60 * SECOND;
const HOUR: u64 = 60 * MINUTE;
const MIB: u64 = 1 << 20;
/// A result has to fit into one frame with room to spare.
const MAX_RESULT_BYTES: u64 = 16 * MIB;

macro_rules! keys {
    ($($key:ident $name:literal: $unit:ident, $reach:ident, $default:expr, min $min:expr, off $off:literal, $meaning:literal;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
        pub enum Key {
            $(#[doc = $meaning] #[serde(rename = $name)] $key,)*
        }

        impl Key {
            pub const ALL: &[Self] = &[$(Self::$key),*];

            pub fn definition(self) -> &'static Definition {
                match self {
                    $(Self::$key => &Definition {
                        name: $name,
                        unit: Unit::$unit,
                        reach: Reach::$reach,
                        default: $default,
                        min: $min,
                        can_be_off: $off,
                        meaning: $meaning,
                    },)*
                }
            }
        }
    };
}

keys! {
    SessionGoneTimeout "sessionGoneTimeoutMs": Millis, Task, Some(MINUTE), min 10 * SECOND, off true,
        "Upper bound for noticing a frozen or silent worker or program, and how long a worker waits for a dead supervisor.";
    Grace "graceMs": Millis, Task, Some(5 * SECOND), min 0, off false,
        "How long a task has to end by itself once it is told to stop.";
    Timeout "timeoutMs": Millis, Agent, Some(HOUR), min SECOND, off true,
        "A run's whole time, from its first start.";
    SyncPollTimeout "syncPollTimeoutMs": Millis, Agent, Some(10 * MINUTE), min MINUTE, off true,
        "How long a foreground MCP `agent` call with no `timeout_ms` may last, queue included. On the command line it applies only when given with `--set`.";
    MessageStalenessTimeout "messageStalenessTimeoutMs": Millis, Agent, Some(10 * MINUTE), min MINUTE, off true,
        "From the start to the first progress.";
    StaleTimeout "staleTimeoutMs": Millis, Agent, Some(30 * MINUTE), min MINUTE, off true,
        "Since the last progress.";
    TaskTtl "taskTtlMs": Millis, Agent, Some(30 * MINUTE), min 5 * MINUTE, off true,
        "An unfinished task with no activity: running and silent, or pending while nothing ahead of it makes progress. Unless set, it is at least `staleTimeoutMs`.";
    TaskCleanupDelay "taskCleanupDelayMs": Millis, Supervisor, Some(10 * MINUTE), min MINUTE, off true,
        "How long an ended task stays in plain `list`. It stays readable by id.";
    Retention "retentionMs": Millis, Supervisor, Some(7 * 24 * HOUR), min MINUTE, off true,
        "How long an ended task is kept.";
    MaxStoreBytes "maxStoreBytes": Bytes, Supervisor, Some(2048 * MIB), min 256, off true,
        "Over this size the oldest logs go, then the oldest records, but never an undelivered result.";
    MaxToolCalls "maxToolCalls": Count, Task, Some(200), min 1, off true,
        "Stops a run at that many tool calls. One call id counts once.";
    BreakerEnabled "circuitBreaker.enabled": Flag, Task, Some(1), min 0, off false,
        "Whether loops are stopped. `maxToolCalls` holds either way.";
    BreakerThreshold "circuitBreaker.consecutiveThreshold": Count, Task, Some(20), min 2, off true,
        "Stops a run at that many equal calls in a row, or rounds of one cycle of 2 to 8 calls.";
    MaxCostUsd "maxCostUsd": Dollars, Task, None, min 1, off true,
        "What a task may cost together with its descendants.";
    MaxTokens "maxTokens": Count, Task, None, min 1, off true,
        "Input and output tokens of a task together with its descendants.";
    MaxMemoryBytes "maxMemoryBytes": Bytes, Task, None, min MIB, off true,
        "The memory of a task's whole tree. Pages that its processes share count once.";
    MaxRetries "maxRetries": Count, Task, Some(2), min 0, off false,
        "Further attempts after a rate limit or an outage.";
    RetryDelay "retryDelayMs": Millis, Task, Some(SECOND), min 100, off false,
        "The pause of a model's queue before the first retry. It doubles with each.";
    MaxResultBytes "maxResultBytes": Bytes, Task, Some(16_000), min 256, off false,
        "The size of a result, up to 16MiB. Head and tail are kept.";
    MaxOutputBytes "maxOutputBytes": Bytes, Task, Some(64 * MIB), min 256, off false,
        "The size of each stored stream. Head and tail are kept, and the rest is counted.";
    MaxRunning "maxRunning": Count, Supervisor, Some(64), min 1, off true,
        "Tasks that run at once.";
    MaxQueued "maxQueued": Count, Supervisor, Some(10_000), min 0, off true,
        "Tasks that wait. Past it a start fails at once with `queue_full`.";
    DefaultConcurrency "defaultConcurrency": Count, Supervisor, Some(5), min 0, off true,
        "Running agents per model, or per role where no model is named. 0 is unlimited.";
    MaxActiveAgents "maxActiveAgents": Count, Supervisor, Some(32), min 1, off true,
        "Unfinished agents that one MCP session may have.";
    MaxJoinRounds "maxJoinRounds": Count, Supervisor, Some(3), min 1, off true,
        "How often in a row a parent may ignore the hook's call to join, before its tasks are cancelled.";
    MaxDepth "maxDepth": Count, Task, Some(3), min 1, off true,
        "How deep tasks may nest. A top-level task is depth 1.";
    MaxDescendants "maxDescendants": Count, Task, Some(50), min 0, off true,
        "Tasks ever started under one task.";
}

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.definition().name)
    }
}

impl FromStr for Key {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        if name == Self::TOOL_CALLS_ALIAS {
            return Ok(Self::MaxToolCalls);
        }
        Self::ALL.iter().copied().find(|key| key.definition().name == name).ok_or_else(|| {
            let hint = suggest(name, Self::ALL.iter().map(|key| key.definition().name))
                .unwrap_or_else(|| "`subvisor config show` lists the keys".into());
            Code::InvalidInput.because(format!("unknown key {}; {hint}", quote(name)))
        })
    }
}

impl Key {
    /// oh-my-opencode's other name for [`Key::MaxToolCalls`], which wins over it there.
    pub const TOOL_CALLS_ALIAS: &str = "circuitBreaker.maxToolCalls";

    /// The clocks that progress resets.
    pub const SILENCE_CLOCKS: [Self; 3] = [Self::MessageStalenessTimeout, Self::StaleTimeout, Self::TaskTtl];

    /// Reads a bare number, a figure with its unit, or `off`.
    pub fn parse(self, text: &str) -> Result<Amount> {
        let Definition { unit, min, can_be_off, .. } = *self.definition();
        let wrong = |why: String| Code::InvalidInput.because(format!("{self}: {why}"));
        let text = text.trim();
        let text = text.strip_prefix('$').filter(|_| unit == Unit::Dollars).unwrap_or(text);
        let bare = text.parse::<f64>().ok().filter(|number| number.is_finite() && *number >= 0.0);
        let amount = match (unit, text, bare) {
            (Unit::Flag, "true" | "on", _) => 1,
            (Unit::Flag, "false" | "off", _) => 0,
            (Unit::Flag, ..) => return Err(wrong(format!("{} is not true or false", quote(text)))),
            (_, "off", _) if can_be_off => return Ok(None),
            (_, "off", _) => return Err(wrong("it cannot be off; give a figure".into())),
            (Unit::Dollars, _, Some(dollars)) if Usd::from(dollars).0 >= min => Usd::from(dollars).0,
            (Unit::Dollars, ..) => {
                return Err(wrong(format!("{} is not a number of dollars above 0", quote(text))));
            }
            // Much of the world writes a hundred thousand as 100.000.
            (_, _, Some(_)) if text.ends_with(".000") => {
                return Err(wrong(format!(
                    "{} can be read in two ways; write it with no point",
                    quote(text)
                )));
            }
            (_, _, Some(number)) if number.fract() == 0.0 && number as u64 >= min => number as u64,
            (Unit::Millis, _, Some(number)) => {
                return Err(wrong(format!(
                    "a bare number is whole milliseconds and must reach {min}; \
                     add a unit, as in {number}s or {number}ms, to have it taken as meant"
                )));
            }
            (Unit::Count, ..) | (Unit::Bytes, _, Some(_)) => {
                return Err(wrong(format!("{} is not a whole number of {min} or more", quote(text))));
            }
            (Unit::Millis, _, None) => {
                units::parse_duration(text).map_err(|e| wrong(e.message))?.as_millis() as u64
            }
            (Unit::Bytes, _, None) => units::parse_size(text).map_err(|e| wrong(e.message))?,
        };
        self.check(Some(amount)).map(|()| Some(amount))
    }

    /// Refuses what no spelling may give, for amounts that arrive already parsed.
    pub fn check(self, amount: Amount) -> Result<()> {
        let Definition { unit, min, can_be_off, .. } = *self.definition();
        let (least, most) = match (self, unit) {
            (Self::MaxResultBytes, _) => (1, MAX_RESULT_BYTES),
            (Self::SessionGoneTimeout, _) => (1, MAX_DURATION.as_millis() as u64),
            (_, Unit::Millis) => (0, MAX_DURATION.as_millis() as u64),
            (_, Unit::Bytes) => (1, 1 << 60),
            _ => (min, 1 << 60),
        };
        if amount.map_or(can_be_off, |amount| (least..=most).contains(&amount)) {
            return Ok(());
        }
        let (least, most) = (self.show(Some(least)), self.show(Some(most)));
        Err(Code::InvalidInput.because(format!("{self}: it must be between {least} and {most}")))
    }

    /// Refuses a key that a role or a task cannot have.
    pub fn per_task(self) -> Result<Self> {
        match self.definition().reach {
            Reach::Supervisor => Err(Code::InvalidInput.because(format!(
                "{self} is for the whole supervisor; set it under `background_task` in config.jsonc"
            ))),
            Reach::Task | Reach::Agent => Ok(self),
        }
    }

    pub fn show(self, amount: Amount) -> String {
        let Some(amount) = amount else { return "off".into() };
        match self.definition().unit {
            Unit::Millis => units::show_duration(Duration::from_millis(amount)),
            Unit::Bytes if amount % 1024 == 0 => units::show_size(amount),
            Unit::Bytes | Unit::Count => amount.to_string(),
            Unit::Dollars => Usd(amount).to_string(),
            Unit::Flag => (amount != 0).to_string(),
        }
    }

    /// The amount as it would stand in a configuration file.
    pub fn json(self, amount: Amount) -> serde_json::Value {
        match (amount, self.definition().unit) {
            (None, _) => "off".into(),
            (Some(amount), Unit::Dollars) => f64::from(Usd(amount)).into(),
            (Some(amount), Unit::Flag) => (amount != 0).into(),
            (Some(amount), _) => amount.into(),
        }
    }
}

/// The keys that were set; the others have their defaults.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits(BTreeMap<Key, Amount>);

impl Limits {
    pub fn get(&self, key: Key) -> Amount {
        let default = key.definition().default;
        match (self.0.get(&key), key) {
            (Some(amount), _) => *amount,
            (None, Key::TaskTtl) => self.get(Key::StaleTimeout).and_then(|stale| default.max(Some(stale))),
            (None, _) => default,
        }
    }

    /// The amount as a ceiling, where "off" is none at all.
    pub fn cap(&self, key: Key) -> u64 {
        self.get(key).unwrap_or(u64::MAX)
    }

    pub fn duration(&self, key: Key) -> Option<Duration> {
        self.get(key).map(Duration::from_millis)
    }

    pub fn grace(&self) -> Duration {
        self.duration(Key::Grace).unwrap_or_default()
    }

    pub fn is_set(&self, key: Key) -> bool {
        self.0.contains_key(&key)
    }

    pub fn set(&mut self, key: Key, amount: Amount) {
        self.0.insert(key, amount);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Key, Amount)> {
        self.0.iter().map(|(key, amount)| (*key, *amount))
    }

    /// "maxToolCalls is 200", for a message about the limit.
    pub fn cite(&self, key: Key) -> String {
        format!("{key} is {}", key.show(self.get(key)))
    }
}

/// Later settings win.
impl FromIterator<(Key, Amount)> for Limits {
    fn from_iter<I: IntoIterator<Item = (Key, Amount)>>(settings: I) -> Self {
        let mut limits = Self::default();
        limits.0.extend(settings);
        limits
    }
}

/// Reads one task's `KEY=VALUE`.
pub fn parse_setting(text: &str) -> Result<(Key, Amount)> {
    let (key, value) = text.split_once('=').ok_or_else(|| {
        Code::InvalidInput.because(format!("{} is not KEY=VALUE, as in graceMs=2s", quote(text)))
    })?;
    let key = key.trim().parse::<Key>()?.per_task()?;
    Ok((key, key.parse(value)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_number_must_reach_the_minimum_and_a_unit_need_not() {
        assert!(Key::Timeout.parse("30").unwrap_err().message.contains("30s"));
        assert_eq!(Key::Timeout.parse("30ms"), Ok(Some(30)));
        assert_eq!(Key::Timeout.parse("1.5s"), Ok(Some(1500)));
        assert_eq!(Key::Timeout.parse("60000"), Ok(Some(60_000)));
        assert_eq!(Key::Timeout.parse("off"), Ok(None));
    }

    #[test]
    fn nonsense_is_refused_for_every_key() {
        for key in Key::ALL {
            for text in ["", "-1", "-1s", "soon", "NaN", "inf", "1e400", "1e30", "٣", "1,5"] {
                assert!(key.parse(text).is_err(), "{key} took {text:?}");
            }
        }
    }

    #[test]
    fn a_point_that_may_group_thousands_is_not_guessed_at() {
        assert!(Key::MaxTokens.parse("100.000").unwrap_err().message.contains("no point"));
        assert!(units::parse_size("100.000").is_err());
        assert_eq!(Key::MaxTokens.parse("100.0"), Ok(Some(100)));
    }

    #[test]
    fn every_default_reads_back_from_how_it_is_shown() {
        for key in Key::ALL {
            let default = key.definition().default;
            assert_eq!(key.parse(&key.show(default)), Ok(default), "{key}");
        }
    }

    #[test]
    fn raising_the_stale_clock_alone_raises_the_ttl() {
        let mut limits = Limits::from_iter([(Key::StaleTimeout, Some(2 * HOUR))]);
        assert_eq!(limits.get(Key::TaskTtl), Some(2 * HOUR));
        limits.set(Key::TaskTtl, Some(HOUR));
        assert_eq!(limits.get(Key::TaskTtl), Some(HOUR));
    }
}
