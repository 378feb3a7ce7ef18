//! The launcher's process: starting it, following it, and reading what it says besides frames.

use std::fs::File;
use std::os::fd::AsFd;

use subvisor_protocol::greeting::{GREETING_BYTES, Greeting, Intent};
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::text::{harmless, quote};
use subvisor_protocol::{Bytes, Home, World};

use super::channel::{Channel, LINE_END, read_some};
use super::variables;
use crate::ladder::Ladder;
use crate::os::{self, Change, Children};
use crate::outcome::{Refusal, describe};
use crate::output::{Capture, Excerpt, Masker, Secrets};
use crate::start::{capture, own_end};

const LAST_WORDS_BYTES: usize = 600;
const OPENING_BYTES: usize = GREETING_BYTES + 1;

pub(super) struct Launcher {
    /// Fit for a message.
    pub name: String,
    pub process: Option<ProcessId>,
    pub end: Option<Change>,
    pub is_frozen: bool,
    pub has_children: bool,
    pub ladder: Ladder,
    pub stderr: Option<File>,
    errors: Words,
    /// What came on stdout before the greeting. A refused login says why there.
    banner: Words,
    /// The end of that, while it could be the beginning of the greeting.
    opening: Vec<u8>,
}

/// The end of a stream, for a message.
struct Words {
    /// Its own, as the program's stderr may come between two halves of a secret.
    masker: Masker,
    excerpt: Excerpt,
}

impl Words {
    fn new(secrets: &Secrets) -> Self {
        Self { masker: Masker::new(secrets.clone()), excerpt: Excerpt::new(LAST_WORDS_BYTES) }
    }

    fn push(&mut self, bytes: &[u8], copy: impl FnOnce(&[u8])) {
        self.masker.push(bytes, |masked| {
            self.excerpt.push(masked);
            copy(masked);
        });
    }

    fn sentence(&self, stream: &str) -> String {
        match self.excerpt.end().trim() {
            "" => String::new(),
            words => format!(" Its {stream} ends: {}", harmless(words)),
        }
    }
}

impl Launcher {
    /// It runs in the caller's folder, as the task's may exist only on the far side.
    pub(super) fn start(
        prefix: &[Bytes],
        world: &World,
        worker: ProcessId,
        secrets: &Secrets,
    ) -> Result<(Self, Channel), Refusal> {
        // Two plain words mean the same to a shell and in an argv.
        let argv = [prefix, &["subvisor".into(), Home::OUTPOST_VERB.into()]].concat();
        let further = variables::for_launcher(&world.env);
        let env = world.env.iter().chain(&further).map(|(name, value)| (name, value)).collect();
        let (stdin, orders) = os::pipe().map_err(Refusal::cannot_start)?;
        let (orders, (notices, stdout), (errors, stderr)) = (own_end(orders)?, capture()?, capture()?);
        let shown = |bytes: &Bytes| Bytes::from(secrets.mask(&bytes.lossy()));
        let streams = [&stdin, &stdout, &stderr].map(|stream| Some(stream.as_fd()));
        let pid = os::spawn(&argv, &env, &world.cwd, &world.inheritance, &[], streams).map_err(|error| {
            let refusal = Refusal::of_spawn(error, &shown(&argv[0]), &shown(&world.cwd));
            Refusal { message: format!("The role's launcher did not start. {}", refusal.message), ..refusal }
        })?;
        let launcher = Self {
            name: quote(&shown(&argv[0]).lossy()),
            process: ProcessId::of(pid),
            end: None,
            is_frozen: false,
            has_children: true,
            ladder: Ladder::new(worker),
            stderr: Some(errors),
            errors: Words::new(secrets),
            banner: Words::new(secrets),
            opening: Vec::new(),
        };
        Ok((launcher, Channel::new(Some(notices), Some(orders))))
    }

    pub(super) fn reap(&mut self, children: &Children) {
        self.has_children = children.reap(|pid, change| {
            if self.end.is_none() && self.process.is_some_and(|process| process.pid == pid) {
                self.is_frozen = change == Change::Stopped;
                self.end = change.is_death().then_some(change);
            }
        });
        self.ladder.after_death(None);
    }

    /// Reads once, and says whether there was anything.
    pub(super) fn copy_stderr(&mut self, log: &mut Capture) -> bool {
        let bytes = read_some(&mut self.stderr);
        self.errors.push(&bytes, |masked| log.write(masked));
        !bytes.is_empty()
    }

    /// Gives the far side's protocol version and what followed, once the greeting has come.
    pub(super) fn skip_banner(&mut self, bytes: &[u8]) -> Option<(u32, Vec<u8>)> {
        self.opening.extend(bytes);
        let found = self.opening.array_windows::<OPENING_BYTES>().enumerate().find_map(|(at, opening)| {
            let [greeting @ .., LINE_END] = *opening else { return None };
            let Greeting { version, intent } = Greeting::parse(greeting).ok()?;
            // No text has the zero bytes of a small number.
            (intent == Intent::Worker && version <= u16::MAX.into()).then_some((at, version))
        });
        let Some((at, version)) = found else {
            self.banner.push(bytes, |_| {});
            self.opening.drain(..self.opening.len().saturating_sub(OPENING_BYTES));
            return None;
        };
        self.banner.excerpt.clear();
        Some((version, self.opening.split_off(at + OPENING_BYTES)))
    }

    /// "The launcher `ssh` exited with code 255"
    pub(super) fn fate(&self) -> String {
        format!("The launcher {} {}", self.name, describe(self.end))
    }

    /// Sentences to append, if it has said anything.
    pub(super) fn last_words(&self) -> String {
        self.banner.sentence("stdout") + &self.errors.sentence("stderr")
    }
}
