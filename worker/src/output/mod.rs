//! A task's output on its way: masked, stored within a bound, and copied to a waiting caller.

mod excerpt;
mod log;
mod mask;
mod relay;

use std::path::PathBuf;

pub use excerpt::Excerpt;
pub use log::{Extent, LogReader};
pub use mask::Secrets;
pub(crate) use relay::Relay;
use subvisor_protocol::job::Tally;
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::{Home, RunId};

use log::LogWriter;
use mask::Masker;

/// The most text in one event.
const TRANSCRIBED_BYTES: usize = 2000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stream {
    /// A command's stdout, or an agent's text so far.
    Out,
    /// stderr, with the lines of an agent's stdout that are not events.
    Err,
    /// An agent's final answer.
    Answer,
}

impl Stream {
    pub const ALL: [Self; 3] = [Self::Out, Self::Err, Self::Answer];

    pub fn path(self, home: &Home, run: RunId) -> PathBuf {
        home.log(run, ["out", "err", "answer"][self as usize])
    }
}

/// One stored stream.
pub(crate) struct Capture {
    masker: Masker,
    log: LogWriter,
    pub excerpt: Excerpt,
    /// What the transcript has not taken yet.
    pub latest: Excerpt,
}

impl Capture {
    pub fn write(&mut self, bytes: &[u8]) {
        self.masker.push(bytes, |masked| {
            self.log.write(masked);
            self.excerpt.push(masked);
            self.latest.push(masked);
        });
    }

    /// Starts the excerpt anew, so that a run which is cut short gives its last text.
    pub fn begin_passage(&mut self, separator: &[u8]) {
        self.write(separator);
        self.excerpt.clear();
    }

    /// Lets go of what was held back because it might have become a secret.
    fn close(&mut self) {
        let rest = self.masker.finish();
        self.log.write(&rest);
        self.excerpt.push(&rest);
        self.latest.push(&rest);
    }
}

/// All that is stored of one attempt.
pub(crate) struct Output {
    pub out: Capture,
    pub err: Capture,
    pub answer: Capture,
    pub secrets: Secrets,
    /// Lines that were too long to read.
    pub skipped_bytes: u64,
}

impl Output {
    /// With `resume`, it goes on where an earlier attempt's logs end.
    pub fn new(home: &Home, run: RunId, limits: &Limits, secrets: Secrets, resume: bool) -> Self {
        let [out, err, answer] = Stream::ALL.map(|stream| Capture {
            masker: Masker::new(secrets.clone()),
            log: LogWriter::new(stream.path(home, run), limits.cap(Key::MaxOutputBytes), resume),
            excerpt: Excerpt::new(limits.cap(Key::MaxResultBytes) as usize),
            latest: Excerpt::new(TRANSCRIBED_BYTES),
        });
        Self { out, err, answer, secrets, skipped_bytes: 0 }
    }

    /// Logs a line of an agent's stdout that is no event. It is no part of a result.
    pub fn set_aside(&mut self, line: &str) {
        self.err.log.write(format!("{}\n", self.secrets.mask(line)).as_bytes());
    }

    pub fn close(&mut self) {
        [&mut self.out, &mut self.err, &mut self.answer].into_iter().for_each(Capture::close);
    }

    fn logs(&self) -> impl Iterator<Item = &LogWriter> {
        [&self.out.log, &self.err.log, &self.answer.log].into_iter()
    }

    pub fn stored_bytes(&self) -> u64 {
        self.logs().map(LogWriter::kept).sum()
    }

    pub fn count_into(&self, tally: &mut Tally) {
        tally.output_bytes = self.skipped_bytes + self.logs().map(LogWriter::total).sum::<u64>();
        tally.dropped_bytes = tally.output_bytes - self.stored_bytes();
    }

    /// Why a log stopped short, if one did.
    pub fn take_failure(&mut self) -> Option<std::io::Error> {
        [&mut self.out, &mut self.err, &mut self.answer]
            .into_iter()
            .find_map(|capture| capture.log.failure.take())
    }
}

#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
