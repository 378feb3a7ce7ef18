//! Sessions and turns as values, for people who write their own agent loop.

use std::sync::Arc;
use std::time::Duration;

use super::Client;
use crate::messages::TurnEnd;
use crate::units::Countdown;
use crate::{Result, RunId, SessionName, Task, TaskSpec};

/// A parent's own tasks. They are cancelled when this is dropped, or this process dies.
pub struct Session {
    client: Client,
    name: SessionName,
}

/// One request of a session. Dropping it cancels its unfinished tasks, and none of its results is
/// given to a later turn.
pub struct Turn<'a> {
    session: &'a mut Session,
    has_ended: bool,
}

impl Session {
    /// Opens the session that `client` acts as, or else a new one.
    pub async fn open(client: &Client) -> Result<Self> {
        let name = client.session.clone().unwrap_or_else(SessionName::single_use);
        let client = client.clone().in_session(Some(name));
        Ok(Self { name: client.open_session().await?, client })
    }

    pub fn name(&self) -> &SessionName {
        &self.name
    }

    pub fn turn(&mut self) -> Turn<'_> {
        Turn { session: self, has_ended: false }
    }
}

impl Turn<'_> {
    /// For everything else: `send`, `stop`, `output` and so on, within the session.
    pub fn client(&self) -> &Client {
        &self.session.client
    }

    /// Starts a task in the background.
    pub async fn start(&self, spec: TaskSpec) -> Result<RunId> {
        self.client().start(spec).await
    }

    /// The results that have come since the last call, with no waiting.
    pub async fn ready(&self) -> Result<Vec<Task>> {
        self.join(Some(Duration::ZERO)).await
    }

    /// Waits for all of the turn's tasks, and gives each result that was not given before. After
    /// `timeout` it gives those that have come.
    pub async fn join(&self, timeout: Option<Duration>) -> Result<Vec<Task>> {
        let countdown = Countdown::start(timeout);
        let mut delivery = self.client().join(countdown.left()).await?;
        while !delivery.pending.is_empty() && delivery.more(countdown.left()).await? {}
        delivery.drop_settled().await?;
        delivery.acknowledge().await
    }

    /// Cancels what is unfinished, and says what that was.
    pub async fn end(mut self) -> Result<TurnEnd> {
        let end = self.client().end_turn().await;
        self.has_ended = end.is_ok();
        end
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if !self.has_ended {
            block_on(self.client(), async |client| client.end_turn().await);
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        // Inside a task the session is the task's own, and lasts as long as that.
        if self.name.task().is_none() {
            block_on(&self.client, async |client| client.end_session(self.name.clone(), false).await);
        }
    }
}

/// Sees one call through from a destructor. A spawned task would not do: it could end the next turn
/// instead, or never run. The caller's runtime is blocked, so the call gets its own, and no kept
/// connection.
fn block_on(client: &Client, call: impl AsyncFnOnce(Client) -> Result<TurnEnd> + Send) {
    let client = Client { idle: Arc::default(), ..client.clone() };
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.map(|runtime| runtime.block_on(call(client)))
    };
    std::thread::scope(|scope| {
        let _ = std::thread::Builder::new().spawn_scoped(scope, run);
    });
}
