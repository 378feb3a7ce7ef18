//! Tool calls by id, so that several events for one call count once.

use std::borrow::Cow;
use std::collections::{HashMap, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::Value;
use subvisor_protocol::limits::{Key, Limits};

use super::loops::{Finding, Loops};

/// An id is forgotten after this many later calls, which keeps memory flat.
const REMEMBERED: usize = 4096;
/// A shorter id could be part of any word.
const DISTINCT_ID_BYTES: usize = 6;
/// Waiting on subvisor again and again is how a parent is meant to wait.
const OWN_WAITS: [&str; 2] = ["task_wait", "task_join"];

struct Call {
    /// Its place among the calls that the loop breaker has seen, once its input is known.
    position: Option<u64>,
    is_open: bool,
}

pub(super) struct Calls {
    by_id: HashMap<u64, Call>,
    order: VecDeque<u64>,
    open: usize,
    /// Stands in for the id of calls that have none.
    anonymous: u64,
    loops: Loops,
}

impl Calls {
    pub(super) fn new(limits: &Limits) -> Self {
        Self {
            by_id: HashMap::new(),
            order: VecDeque::new(),
            open: 0,
            anonymous: 0,
            loops: Loops::new(threshold(limits)),
        }
    }

    pub(super) fn set_limits(&mut self, limits: &Limits) {
        self.loops.threshold = threshold(limits);
    }

    /// Whether the call has begun, and its input is still to come.
    pub(super) fn awaits_input(&self, id: Option<&str>) -> bool {
        id.is_some()
            && self.by_id.get(&self.key(id)).is_some_and(|call| call.is_open && call.position.is_none())
    }

    pub(super) fn any_open(&self) -> bool {
        self.open > 0
    }

    /// Whether the call is new, and what the loop breaker makes of it.
    pub(super) fn open(
        &mut self,
        id: Option<&str>,
        name: &str,
        input: Option<&Value>,
    ) -> (bool, Option<Finding>) {
        self.anonymous += u64::from(id.is_none());
        let key = self.key(id);
        let is_new = !self.by_id.contains_key(&key);
        if is_new {
            self.admit(key);
        }
        let unseen = self.by_id.get_mut(&key).filter(|call| call.position.is_none() && call.is_open);
        let (Some(call), Some(input)) = (unseen, input) else { return (is_new, None) };
        let signature = (!OWN_WAITS.iter().any(|wait| name.ends_with(wait))).then(|| signature(name, input));
        let (position, finding) = self.loops.call(signature, name);
        call.position = Some(position);
        (is_new, finding)
    }

    pub(super) fn close(&mut self, id: Option<&str>, output: &str) {
        let key = self.key(id);
        let Some(call) = self.by_id.get_mut(&key).filter(|call| call.is_open) else { return };
        call.is_open = false;
        self.open -= 1;
        match call.position {
            Some(position) => self.loops.result(position, gist(output, id)),
            // Its input never came, so it is like no other call.
            None => {
                self.loops.call(None, "");
            }
        }
    }

    fn key(&self, id: Option<&str>) -> u64 {
        digest(|hasher| id.ok_or(self.anonymous).hash(hasher))
    }

    fn admit(&mut self, key: u64) {
        if self.order.len() == REMEMBERED {
            let forgotten = self.order.pop_front().and_then(|oldest| self.by_id.remove(&oldest));
            self.open -= usize::from(forgotten.is_some_and(|call| call.is_open));
        }
        self.order.push_back(key);
        self.by_id.insert(key, Call { position: None, is_open: true });
        self.open += 1;
    }
}

fn threshold(limits: &Limits) -> Option<u64> {
    limits.get(Key::BreakerThreshold).filter(|_| limits.get(Key::BreakerEnabled) != Some(0))
}

fn digest(feed: impl FnOnce(&mut DefaultHasher)) -> u64 {
    let mut hasher = DefaultHasher::new();
    feed(&mut hasher);
    hasher.finish()
}

/// A map hashes the same whatever the order of its keys.
fn signature(name: &str, input: &Value) -> u64 {
    digest(|hasher| (name, input).hash(hasher))
}

/// The text less its digits and its call's id, so that a timing, a counter or an echo is nothing new.
fn gist(output: &str, id: Option<&str>) -> u64 {
    let rest = match id.filter(|id| id.len() >= DISTINCT_ID_BYTES) {
        Some(id) => Cow::from(output.replace(id, "")),
        None => output.into(),
    };
    let words: Vec<u8> = rest.bytes().filter(|byte| !byte.is_ascii_digit()).collect();
    digest(|hasher| hasher.write(&words))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The number of the call at which the breaker stops a run of these inputs and results.
    fn stopped_at(calls: impl IntoIterator<Item = (String, String)>) -> Option<usize> {
        let mut tracker = Calls::new(&Limits::default());
        let looped = calls.into_iter().enumerate().position(|(number, (input, output))| {
            let id = number.to_string();
            let (_, finding) = tracker.open(Some(&id), "read", serde_json::from_str(&input).ok().as_ref());
            tracker.close(Some(&id), &output);
            finding.is_some_and(|finding| finding.looping)
        });
        looped.map(|index| index + 1)
    }

    fn calls(count: usize, input: fn(usize) -> String, output: fn(usize) -> String) -> Vec<(String, String)> {
        (0..count).map(|n| (input(n), output(n))).collect()
    }

    fn same(_: usize) -> String {
        "0".into()
    }

    #[test]
    fn the_order_of_keys_does_not_hide_a_repeat() {
        let input = |n: usize| [r#"{"a":1,"b":{"c":2,"d":3}}"#, r#"{"b":{"d":3,"c":2},"a":1}"#][n % 2].into();
        assert_eq!(stopped_at(calls(40, input, same)), Some(20));
    }

    #[test]
    fn another_call_resets_the_count() {
        assert_eq!(stopped_at(calls(39, |n| u8::from(n == 19).to_string(), same)), None);
    }

    #[test]
    fn new_words_reset_the_count_and_new_digits_do_not() {
        assert_eq!(stopped_at(calls(200, same, |n| ["red", "green"][n % 2].into())), None);
        assert_eq!(stopped_at(calls(40, same, |n| format!("took {} ms", n * 7))), Some(20));
    }

    #[test]
    fn a_cycle_of_up_to_eight_calls_stops_at_its_twentieth_round() {
        assert_eq!(stopped_at(calls(400, |n| (n % 2).to_string(), |n| ["x", "y"][n % 2].into())), Some(40));
        assert_eq!(stopped_at(calls(400, |n| (n % 3 / 2).to_string(), same)), Some(60));
        assert_eq!(stopped_at(calls(400, |n| (n % 8).to_string(), same)), Some(160));
        assert_eq!(stopped_at(calls(400, |n| (n % 9).to_string(), same)), None);
    }

    #[test]
    fn unknown_input_and_waiting_on_subvisor_are_never_repeats() {
        assert_eq!(stopped_at(calls(100, |_| String::new(), same)), None);
        let mut tracker = Calls::new(&Limits::default());
        assert!(
            (0..100).all(|_| tracker.open(None, "mcp__subvisor__task_wait", Some(&Value::Null)).1.is_none())
        );
    }

    #[test]
    fn input_that_arrives_late_is_signed_and_the_call_counts_once() {
        let mut tracker = Calls::new(&Limits::default());
        let looping = (1..=20).map(|n| n.to_string()).map(|id| {
            assert!(tracker.open(Some(&id), "bash", None).0);
            let (is_new, finding) = tracker.open(Some(&id), "bash", Some(&Value::from("ls")));
            assert!(!is_new);
            finding.is_some_and(|finding| finding.looping)
        });
        assert_eq!(looping.filter(|&looping| looping).count(), 1);
    }
}
