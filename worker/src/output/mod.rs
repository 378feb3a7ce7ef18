//! A task's output on its way: masked, stored within a bound, and copied to a waiting caller.

mod excerpt;
mod log;
mod mask;
mod relay;

use std::path::PathBuf;

pub use excerpt::Excerpt;
pub use log::{Extent, LogReader};
pub(crate) use mask::Masker;
pub use mask::Secrets;
pub(crate) use relay::Relay;
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::{Home, RunId};

use log::LogWriter;

use crate::reporter::Reporter;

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

/// Where a stream's bytes go: to its file, or on the far side of a launcher to whoever takes them.
struct Sink {
    file: LogWriter,
    diverted: Option<Vec<u8>>,
}

impl Sink {
    fn write(&mut self, bytes: &[u8]) {
        match &mut self.diverted {
            Some(waiting) => waiting.extend(bytes),
            None => self.file.write(bytes),
        }
    }
}

/// One stored stream.
pub(crate) struct Capture {
    masker: Masker,
    log: Sink,
    pub excerpt: Excerpt,
    /// What the transcript has not taken yet.
    pub latest: Excerpt,
}

impl Capture {
    pub(crate) fn write(&mut self, bytes: &[u8]) {
        self.masker.push(bytes, |masked| {
            self.log.write(masked);
            self.excerpt.push(masked);
            self.latest.push(masked);
        });
    }

    pub(crate) fn take_diverted(&mut self) -> Vec<u8> {
        self.log.diverted.as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Starts the excerpt anew, so that a run which is cut short gives its last text.
    pub(crate) fn begin_passage(&mut self, separator: &[u8]) {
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
    pub(crate) fn new(home: &Home, run: RunId, limits: &Limits, secrets: Secrets, resume: bool) -> Self {
        let [out, err, answer] = Stream::ALL.map(|stream| Capture {
            masker: Masker::new(secrets.clone()),
            log: Sink {
                file: LogWriter::new(stream.path(home, run), limits.cap(Key::MaxOutputBytes), resume),
                diverted: None,
            },
            excerpt: Excerpt::new(limits.cap(Key::MaxResultBytes) as usize),
            latest: Excerpt::new(TRANSCRIBED_BYTES),
        });
        Self { out, err, answer, secrets, skipped_bytes: 0 }
    }

    /// Logs a line of an agent's stdout that is no event. It is no part of a result.
    pub(crate) fn set_aside(&mut self, line: &str) {
        self.err.log.write(format!("{}\n", self.secrets.mask(line)).as_bytes());
    }

    /// In the order of [`Stream::ALL`].
    pub(crate) fn captures(&mut self) -> [&mut Capture; 3] {
        [&mut self.out, &mut self.err, &mut self.answer]
    }

    /// From now on no file is written.
    pub(crate) fn divert(&mut self) {
        for capture in self.captures() {
            capture.log.diverted = Some(Vec::new());
        }
    }

    pub(crate) fn close(&mut self) {
        for capture in self.captures() {
            capture.close();
        }
    }

    fn logs(&self) -> impl Iterator<Item = &LogWriter> {
        [&self.out, &self.err, &self.answer].into_iter().map(|capture| &capture.log.file)
    }

    pub(crate) fn stored_bytes(&self) -> u64 {
        self.logs().map(LogWriter::kept).sum()
    }

    /// Brings a report's counts up to date, and warns of a log that has stopped short.
    pub(crate) fn account(&mut self, reporter: &mut Reporter) {
        if let Some(error) = self.captures().into_iter().find_map(|capture| capture.log.file.failure.take()) {
            reporter.warn(format!("A log cannot be written, so further output is only counted: {error}."));
        }
        let tally = &mut reporter.state.tally;
        tally.output_bytes = self.skipped_bytes + self.logs().map(LogWriter::total).sum::<u64>();
        tally.dropped_bytes = tally.output_bytes - self.stored_bytes();
    }
}

#[cfg(test)]
pub(crate) fn seeded() -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
