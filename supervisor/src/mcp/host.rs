//! What each host puts up with, as measured on it.

use std::time::Duration;

/// The longest that `task_wait` and `task_join` wait.
pub const LONGEST_WAIT: Duration = Duration::from_secs(600);

pub struct Host {
    /// The beginning of its `clientInfo.name`, and the built-in role that runs it.
    pub name: &'static str,
    limit: Limit,
    pub room: Room,
}

/// How long it lets a tool call last.
enum Limit {
    /// Unless its settings say otherwise.
    ByDefault(Duration),
    /// It may stop listening then without giving the call up, so a later reply could be lost unseen.
    Always(Duration),
    /// As `ByDefault`, and progress starts it again.
    Renewed(Duration),
    Unknown,
}

/// How much of a reply it shows whole.
#[derive(Clone, Copy)]
pub struct Room {
    pub bytes: usize,
    /// What a line counts as, where the host also caps those.
    per_line: usize,
}

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

const fn bytes(bytes: usize) -> Room {
    Room { bytes, per_line: 0 }
}

const HOUR: Duration = seconds(3600);
const KNOWN: [Host; 4] = [
    // After 120 s it lets the model go on, and hands it the reply later as the user's words.
    Host { name: "claude", limit: Limit::Always(seconds(120)), room: bytes(40_000) },
    // Its code mode hands the model "Script running" after 30 s.
    Host { name: "codex", limit: Limit::Always(seconds(30)), room: bytes(10_000) },
    Host { name: "gemini", limit: Limit::ByDefault(seconds(600)), room: bytes(36_000) },
    // 2,000 lines at most.
    Host { name: "opencode", limit: Limit::Renewed(seconds(60)), room: Room { bytes: 48_000, per_line: 25 } },
];
const UNKNOWN: Host = Host { name: "", limit: Limit::Unknown, room: bytes(10_000) };

/// How long to wait so as to answer well within `limit`.
pub fn short_of(limit: Duration) -> Duration {
    limit - (limit / 6).min(seconds(30))
}

impl Host {
    pub fn named(client: &str) -> &'static Self {
        KNOWN.iter().find(|host| client.starts_with(host.name)).unwrap_or(&UNKNOWN)
    }

    /// How long a call may last. `told` is the limit in the host's settings, and `asked` what the model wants.
    pub fn patience(
        &self,
        told: Option<Duration>,
        hears_progress: bool,
        asked: Option<Duration>,
    ) -> Duration {
        let limit = match (&self.limit, told) {
            (Limit::Always(limit), told) => told.unwrap_or(*limit).min(*limit),
            (_, Some(told)) => told,
            (Limit::Renewed(_), None) if hears_progress => HOUR,
            (Limit::ByDefault(limit) | Limit::Renewed(limit), None) => *limit,
            (Limit::Unknown, None) => return asked.unwrap_or(short_of(seconds(30))),
        };
        short_of(limit).min(asked.unwrap_or(limit))
    }
}

impl Room {
    /// How much of the room `text` takes.
    pub fn size_of(self, text: &str) -> usize {
        text.len() + self.per_line * memchr::memchr_iter(b'\n', text.as_bytes()).count()
    }

    pub fn less(self, taken: usize) -> Self {
        Self { bytes: self.bytes.saturating_sub(taken), ..self }
    }

    /// What `render` makes of as many of `available` bytes as fit. Escaping makes text grow
    /// unevenly, so that is found by trying.
    pub fn fit(self, available: usize, render: impl Fn(usize) -> String) -> String {
        let mut kept = available.min(self.bytes);
        loop {
            let text = render(kept);
            match self.size_of(&text) {
                size if size <= self.bytes || kept == 0 => return text,
                size => kept = (kept * self.bytes / size).min(kept.saturating_sub(64)),
            }
        }
    }
}
