//! The loop breaker: one call again and again, or a short cycle of calls, with nothing new coming back.

use std::collections::VecDeque;

use subvisor_protocol::text::{clip, harmless};

const LONGEST_CYCLE: usize = 8;
/// Enough to find the calls that the results of a burst of parallel ones belong to.
const HISTORY: usize = 64;

pub(super) struct Finding {
    /// False for the warning, halfway there.
    pub looping: bool,
    /// "called Bash 20 times in a row…". It names tools, never their input.
    pub what: String,
}

struct Seen {
    /// `None` equals nothing.
    signature: Option<u64>,
    name: String,
    result: Option<u64>,
}

pub(super) struct Loops {
    pub threshold: Option<u64>,
    /// The latest first.
    history: VecDeque<Seen>,
    count: u64,
    /// For each cycle length from 1: how many calls in a row equalled the call that far back.
    matches: [u64; LONGEST_CYCLE],
}

impl Loops {
    pub(super) fn new(threshold: Option<u64>) -> Self {
        Self { threshold, history: VecDeque::new(), count: 0, matches: [0; LONGEST_CYCLE] }
    }

    /// Gives the call's position, for its result.
    pub(super) fn call(&mut self, signature: Option<u64>, name: &str) -> (u64, Option<Finding>) {
        for (back, matches) in self.matches.iter_mut().enumerate() {
            let repeats =
                signature.is_some() && self.history.get(back).is_some_and(|seen| seen.signature == signature);
            *matches = if repeats { *matches + 1 } else { 0 };
        }
        self.history.truncate(HISTORY - 1);
        self.history.push_front(Seen { signature, name: clip(name, 1000).into(), result: None });
        self.count += 1;
        (self.count, self.finding())
    }

    /// A result that differs from the same call's last one starts the count again from that call.
    pub(super) fn result(&mut self, position: u64, gist: u64) {
        let later_calls = self.count - position;
        let mut from_there = self.history.iter_mut().skip(later_calls as usize);
        let Some(call) = from_there.next() else { return };
        call.result = Some(gist);
        let before = from_there.filter(|seen| seen.signature == call.signature).find_map(|seen| seen.result);
        if before.is_some_and(|before| before != gist) {
            self.matches = self.matches.map(|matches| matches.min(later_calls));
        }
    }

    fn finding(&self) -> Option<Finding> {
        let threshold = self.threshold?;
        // The cycle with the most rounds: A A A A is also a cycle of two, with half as many.
        let cycles = (1u64..).zip(self.matches).map(|(length, matches)| (length, matches + length));
        let (length, calls) = cycles.min_by_key(|(length, calls)| std::cmp::Reverse(calls / length))?;
        let rounds = calls / length;
        let looping = rounds >= threshold;
        if !looping && (rounds < 2 || calls != length * (threshold / 2)) {
            return None;
        }
        let names: Vec<_> =
            self.history.iter().take(length as usize).rev().map(|seen| harmless(&seen.name)).collect();
        let what = match &names[..] {
            [name] => format!("called {name} {rounds} times in a row with the same input and nothing new"),
            _ => format!("repeated the cycle {} {rounds} times with nothing new", names.join(" → ")),
        };
        Some(Finding { looping, what })
    }
}
