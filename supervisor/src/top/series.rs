//! How much happened in each of the last seconds.

use std::collections::VecDeque;

use subvisor_protocol::units::Timestamp;

const SECONDS_KEPT: u64 = 300;

/// Seconds in which nothing happened take no room.
#[derive(Default)]
pub struct Series(VecDeque<(u64, u64)>);

fn second(at: Timestamp) -> u64 {
    at.0 / 1000
}

impl Series {
    pub fn add(&mut self, now: Timestamp, amount: u64) {
        match self.0.back_mut() {
            _ if amount == 0 => return,
            // Also where the clock was set back.
            Some((last, sum)) if *last >= second(now) => *sum = sum.saturating_add(amount),
            _ => self.0.push_back((second(now), amount)),
        }
        while self.0.pop_front_if(|(at, _)| *at + SECONDS_KEPT < second(now)).is_some() {}
    }

    pub fn sum_since(&self, since: Timestamp) -> u64 {
        let recent = self.0.iter().rev().take_while(|(at, _)| *at >= second(since));
        recent.fold(0, |sum, (_, amount)| sum.saturating_add(*amount))
    }

    /// The sums of the last `count` spans, oldest first. Spans are fixed in time, so that a graph
    /// scrolls and does not change its shape.
    pub fn spans(&self, now: Timestamp, count: usize, seconds: u64) -> Vec<u64> {
        let mut sums = vec![0_u64; count];
        for (at, amount) in &self.0 {
            let age = (second(now) / seconds).saturating_sub(at / seconds);
            if let Some(sum) = sums.iter_mut().nth_back(age as usize) {
                *sum = sum.saturating_add(*amount);
            }
        }
        sums
    }
}
