//! All talk with the supervisor, in tasks of its own, so that a slow answer never holds up a key.

use std::time::Duration;

use subvisor_protocol::messages::{Load, OutputQuery};
use subvisor_protocol::text::character_remainder;
use subvisor_protocol::{Client, Code, Event, Result, RunId, Survey, TaskId, Update};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::dialog::Action;

/// Between two questions of one feed. What happens meanwhile comes as one answer.
const PAUSE: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(1);
/// A task that the selection only passes over is not read.
const SETTLING: Duration = Duration::from_millis(60);
const SAMPLING: Duration = Duration::from_secs(1);
/// Trees that are sampled for the order alone, in a second, on average.
const UNSEEN_TREES: u32 = 50;
/// The most that is read of a stream at once. A flood is skipped, not followed.
const TAIL_BYTES: u64 = 32 << 10;

pub enum News {
    Survey(Update),
    /// The survey has failed, and is tried again.
    Trouble(String),
    Loads(Vec<(TaskId, Load)>),
    Transcript(Subject, Piece),
    /// What came of an action, for the operator.
    Acted(Result<String>),
}

pub enum Piece {
    Events(Vec<Event>),
    Output { is_stderr: bool, follows_gap: bool, text: String },
    Unreadable(String),
}

/// What the pane follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subject {
    pub run: RunId,
    /// It reports what it does as events. Otherwise there is only its output.
    pub has_events: bool,
}

/// What the screen needs beyond the survey.
#[derive(Debug, Default, PartialEq)]
pub struct Interest {
    pub subject: Option<Subject>,
    pub trees: Trees,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trees {
    pub visible: Vec<TaskId>,
    /// Those that the order depends on.
    pub ranked: Vec<TaskId>,
}

type Sender = mpsc::Sender<Result<News>>;

pub struct Feeds {
    client: Client,
    sender: Sender,
    news: mpsc::Receiver<Result<News>>,
    trees: watch::Sender<Trees>,
    subject: Option<Subject>,
    readers: JoinSet<()>,
}

impl Feeds {
    pub fn start(client: &Client, survey: Survey) -> Self {
        // An open view must not undo a shutdown.
        let client = client.clone().starting_none();
        let ((sender, news), (trees, wanted)) = (mpsc::channel(16), watch::channel(Trees::default()));
        tokio::spawn(follow_survey(survey, sender.clone()));
        tokio::spawn(sample(client.clone(), wanted, sender.clone()));
        Self { client, sender, news, trees, subject: None, readers: JoinSet::new() }
    }

    /// An error is one that waiting cannot mend.
    pub async fn next(&mut self) -> Result<News> {
        self.news.recv().await.expect("it holds a sender itself")
    }

    pub fn attend(&mut self, Interest { subject, trees }: Interest) {
        self.trees.send_replace(trees);
        if std::mem::replace(&mut self.subject, subject) == subject {
            return;
        }
        // Dropping the old ones ends them.
        self.readers = JoinSet::new();
        let Some(subject) = subject else { return };
        let reader = || Reader { client: self.client.clone(), sender: self.sender.clone(), subject };
        if subject.has_events {
            self.readers.spawn(reader().events());
        } else {
            self.readers.spawn(reader().output(false));
            self.readers.spawn(reader().output(true));
        }
    }

    pub fn act(&self, action: Action) {
        let (client, sender) = (self.client.clone(), self.sender.clone());
        tokio::spawn(async move {
            let outcome = match action {
                Action::Stop { task, grace } => {
                    client.stop(Some(vec![task]), grace).await.map(|_| format!("{task} was told to stop"))
                }
                Action::Set { task, key, amount } => client
                    .set(task, [(key, amount)].into_iter().collect())
                    .await
                    .map(|()| format!("{key} of {task} is now {}", key.show(amount))),
            };
            let _ = sender.send(Ok(News::Acted(outcome))).await;
        });
    }
}

async fn follow_survey(mut survey: Survey, sender: Sender) {
    loop {
        let (news, pause) = match survey.next().await {
            Ok(update) => (Ok(News::Survey(update)), PAUSE),
            Err(error) if error.code == Code::VersionMismatch => (Err(error), RETRY),
            Err(error) => (Ok(News::Trouble(error.message)), RETRY),
        };
        let _ = sender.send(news).await;
        sleep(pause).await;
    }
}

async fn sample(client: Client, mut wanted: watch::Receiver<Trees>, sender: Sender) {
    let mut ranked_due = Instant::now();
    // Each frame renews the wish, so nothing is sampled while none is drawn.
    while wanted.changed().await.is_ok() {
        let Trees { visible: mut tasks, ranked } = wanted.borrow_and_update().clone();
        if !ranked.is_empty() && ranked_due <= Instant::now() {
            ranked_due = Instant::now() + SAMPLING * ranked.len() as u32 / UNSEEN_TREES;
            tasks.extend(ranked);
        }
        tasks.sort_unstable();
        tasks.dedup();
        // A failure is the survey's to report.
        if !tasks.is_empty()
            && let Ok(loads) = client.sample(tasks).await
        {
            let _ = sender.send(Ok(News::Loads(loads))).await;
            sleep(SAMPLING).await;
        }
    }
}

/// Follows one run until it has ended, over any number of supervisors.
struct Reader {
    client: Client,
    sender: Sender,
    subject: Subject,
}

impl Reader {
    async fn events(self) {
        sleep(SETTLING).await;
        let (mut after, mut is_behind) = (0, true);
        loop {
            let task = Some(self.subject.run.task);
            let Some(events) = self.ask(|| self.client.events(task, after, !is_behind)).await else { return };
            match events.last() {
                Some(last) => after = last.seq,
                None if is_behind => is_behind = false,
                None => return,
            }
            self.send(Piece::Events(events)).await;
            if !is_behind {
                sleep(PAUSE).await;
            }
        }
    }

    async fn output(self, is_stderr: bool) {
        sleep(SETTLING).await;
        let (mut offset, mut shown) = (0, 0);
        loop {
            let target = self.subject.run.into();
            let query =
                OutputQuery { target, stderr: is_stderr, offset, max_bytes: TAIL_BYTES, follow: false };
            let Some(page) = self.ask(|| self.client.output(query.clone())).await else { return };
            // Once only, or a flood that outruns the reader would never be shown.
            if offset == shown && page.total_bytes.saturating_sub(offset) > TAIL_BYTES {
                offset = page.total_bytes - TAIL_BYTES;
                continue;
            }
            let (bytes, follows_gap) = (&page.content.0, page.offset > shown);
            if !bytes.is_empty() {
                let text = String::from_utf8_lossy(&bytes[character_remainder(bytes)..]).into();
                self.send(Piece::Output { is_stderr, follows_gap, text }).await;
                shown = page.next_offset();
            } else if page.status.is_terminal() {
                return;
            }
            offset = shown;
            // Not `follow`, which a flood on the other stream would wake without pause.
            sleep(PAUSE * 2).await;
        }
    }

    /// `None`, with the reason in the pane, where no supervisor will ever answer.
    async fn ask<T, F: Future<Output = Result<T>>>(&self, question: impl Fn() -> F) -> Option<T> {
        loop {
            match question().await {
                Ok(answer) => return Some(answer),
                Err(error) if matches!(error.code, Code::Unavailable | Code::Busy) => sleep(RETRY).await,
                Err(error) => {
                    self.send(Piece::Unreadable(error.message)).await;
                    return None;
                }
            }
        }
    }

    async fn send(&self, piece: Piece) {
        let _ = self.sender.send(Ok(News::Transcript(self.subject, piece))).await;
    }
}
