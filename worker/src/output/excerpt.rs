//! The two ends of a stream, from which a result is cut.

use std::borrow::Cow;
use std::io;

use subvisor_protocol::TaskResult;
use subvisor_protocol::text::{character_remainder, whole_characters};

use super::LogReader;

/// Kept in memory, so that a full disk costs no result.
pub struct Excerpt {
    max: usize,
    head: Vec<u8>,
    /// The latest bytes, at least `max` of them where the stream has that many.
    tail: Vec<u8>,
    total: u64,
}

impl Excerpt {
    pub(crate) fn new(max: usize) -> Self {
        Self { max, head: Vec::new(), tail: Vec::new(), total: 0 }
    }

    pub(crate) fn of_log(log: &LogReader, max: usize) -> io::Result<Self> {
        let (_, head, extent) = log.read(0, max as u64)?;
        let tail_start = if extent.dropped() > 0 { extent.tail_start } else { 0 };
        let (_, tail, _) = log.read(extent.total.saturating_sub(max as u64).max(tail_start), max as u64)?;
        Ok(Self { max, head, tail, total: extent.total })
    }

    /// For cutting a result further. The new mark also counts what the first cut left out.
    pub fn of_result(result: &TaskResult, max: usize) -> Self {
        let mut excerpt = Self::new(max);
        excerpt.push(result.text.as_bytes());
        if result.truncated {
            excerpt.total = excerpt.total.max(result.total_bytes);
        }
        excerpt
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.total == 0
    }

    pub(crate) fn clear(&mut self) {
        self.head.clear();
        self.tail.clear();
        self.total = 0;
    }

    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.total += bytes.len() as u64;
        self.head.extend(&bytes[..bytes.len().min(self.max - self.head.len())]);
        let latest = &bytes[bytes.len().saturating_sub(self.max)..];
        if self.tail.len() + latest.len() > 2 * self.max || latest.len() < bytes.len() {
            self.tail.drain(..self.tail.len().saturating_sub(self.max - latest.len()));
        }
        self.tail.extend(latest);
    }

    /// The latest bytes, as text.
    pub(crate) fn end(&self) -> Cow<'_, str> {
        let tail = &self.tail[self.tail.len().saturating_sub(self.max)..];
        lossy(&tail[character_remainder(tail)..])
    }

    /// This stream, followed by the end of `stderr`, in at most `max` bytes of UTF-8.
    pub fn result(&self, stderr: Option<&Self>) -> TaskResult {
        let Some(stderr) = stderr.filter(|stderr| !stderr.is_empty()) else { return self.cut(self.max, 2) };
        // The cause of a failure is at the end of stderr, which always gets a quarter of the room.
        let spare = self.max.saturating_sub(self.cut(self.max, 2).text.len() + 1);
        let errors = stderr.cut(spare.max(self.max / 4), usize::MAX);
        let mut result = self.cut((self.max - errors.text.len()).saturating_sub(1), 2);
        if !result.text.is_empty() && !result.text.ends_with('\n') {
            result.text.push('\n');
        }
        result.text.push_str(&errors.text);
        result.truncated |= errors.truncated;
        result.total_bytes += errors.total_bytes;
        result
    }

    /// At most `room` bytes, of which the head gets one part in `head_share`.
    fn cut(&self, room: usize, head_share: usize) -> TaskResult {
        let is_whole = self.head.len() as u64 == self.total;
        let head = lossy(if is_whole { &self.head } else { &self.head[..whole_characters(&self.head)] });
        if is_whole && head.len() <= room {
            return TaskResult { text: head.into(), truncated: false, total_bytes: self.total };
        }
        let tail = lossy(&self.tail[character_remainder(&self.tail)..]);
        let mark = |bytes: u64| format!("\n[… {bytes} bytes truncated …]\n");
        let text = match room.checked_sub(mark(self.total).len()) {
            Some(room) => {
                let head = &head[..head.floor_char_boundary(room / head_share)];
                let tail = &tail[tail.ceil_char_boundary(tail.len().saturating_sub(room - head.len()))..];
                [head, &mark(self.total.saturating_sub((head.len() + tail.len()) as u64)), tail].concat()
            }
            None => head[..head.floor_char_boundary(room)].into(),
        };
        TaskResult { text, truncated: true, total_bytes: self.total }
    }
}

fn lossy(bytes: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(bytes)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn excerpt(bytes: &[u8], max: usize, chunk: usize) -> Excerpt {
        let mut excerpt = Excerpt::new(max);
        bytes.chunks(chunk).for_each(|chunk| excerpt.push(chunk));
        excerpt
    }

    proptest! {
        #![proptest_config(crate::output::seeded())]

        #[test]
        fn a_result_never_exceeds_its_limit(
            out in prop::collection::vec(any::<u8>(), 0..900),
            err in prop::collection::vec(any::<u8>(), 0..900),
            max in 1usize..600,
        ) {
            let result = excerpt(&out, max, 50).result(Some(&excerpt(&err, max, 50)));
            prop_assert!(result.text.len() <= max);
            prop_assert_eq!(result.total_bytes as usize, out.len() + err.len());
        }

        #[test]
        fn text_is_cut_between_characters_and_the_mark_counts_the_rest(
            text in "[aé語🙂]{0,500}", max in 64usize..600, chunk in 1usize..1500,
        ) {
            let result = excerpt(text.as_bytes(), max, chunk).result(None);
            prop_assert_eq!(result.truncated, text.len() > max);
            match result.text.split('\n').collect::<Vec<_>>()[..] {
                [head, mark, tail] => {
                    prop_assert!(text.starts_with(head) && text.ends_with(tail) && !tail.is_empty());
                    prop_assert_eq!(mark, format!("[… {} bytes truncated …]", text.len() - head.len() - tail.len()));
                }
                _ => prop_assert_eq!(result.text, text),
            }
        }
    }

    #[test]
    fn cutting_twice_is_the_same_as_cutting_once() {
        let text: String = (0..5000).map(|line| format!("{line}\n")).collect();
        for (first, second) in [(16_000, 8000), (16_000, 15_990), (30_000, 8000)] {
            let stored = excerpt(text.as_bytes(), first, 512).result(None);
            let once = excerpt(text.as_bytes(), second, 512).result(None);
            assert_eq!(Excerpt::of_result(&stored, second).result(None).text, once.text);
        }
    }
}
