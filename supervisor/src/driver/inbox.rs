//! How everything else reaches the driver.

use std::sync::Arc;

use subvisor_protocol::job::WorkerId;
use subvisor_protocol::{Home, Result};
use tokio::sync::{mpsc, oneshot, watch};

use super::Departure;
use super::links::Orders;
use crate::config::Config;
use crate::core::{Answer, Ask, Caller, Core, Input};
use crate::store::{Store, StoreHandle};

pub(super) enum Message {
    Input(Input),
    Ask(Caller, Ask, oneshot::Sender<Answer>),
    Inspect(Box<dyn FnOnce(&Core) + Send>),
    Config(oneshot::Sender<Result<Arc<Config>>>),
    Linked(WorkerId, Orders),
    Unlinked(WorkerId),
    Disconnect(WorkerId),
    Depart(Departure),
}

/// The inbox has no bound of its own: a client asks one thing at a time, and a worker paces itself.
#[derive(Clone)]
pub struct Handle {
    pub home: Arc<Home>,
    pub store: StoreHandle,
    /// The number of the latest stored event.
    pub events: watch::Receiver<u64>,
    /// The core's revision.
    pub changes: watch::Receiver<u64>,
    pub(super) post: mpsc::UnboundedSender<Message>,
}

impl Handle {
    pub fn input(&self, input: Input) {
        self.send(Message::Input(input));
    }

    pub async fn ask(&self, caller: Caller, ask: Ask) -> Answer {
        self.request(|answer| Message::Ask(caller, ask, answer)).await
    }

    pub async fn inspect<T: Send + 'static>(&self, look: impl FnOnce(&Core) -> T + Send + 'static) -> T {
        self.request(|answer: oneshot::Sender<T>| {
            Message::Inspect(Box::new(|core| {
                let _ = answer.send(look(core));
            }))
        })
        .await
    }

    /// The configuration as the file has it now.
    pub async fn config(&self) -> Result<Arc<Config>> {
        self.request(Message::Config).await
    }

    /// Breaks a worker's link.
    pub fn disconnect(&self, worker: WorkerId) {
        self.send(Message::Disconnect(worker));
    }

    pub fn depart(&self, departure: Departure) {
        self.send(Message::Depart(departure));
    }

    /// Posted from the store's thread, so the core hears of its jobs in the order in which they ran.
    pub(super) fn on_store(&self, job: impl FnOnce(&mut Store) -> Input + Send + 'static) {
        let post = self.post.clone();
        self.store.post(move |store| {
            let _ = post.send(Message::Input(job(store)));
        });
    }

    pub(super) fn send(&self, message: Message) {
        let _ = self.post.send(message);
    }

    /// Never resolves once the driver has left. The client then sees its connection close, and asks
    /// the next supervisor.
    async fn request<T>(&self, message: impl FnOnce(oneshot::Sender<T>) -> Message) -> T {
        let (answer, answered) = oneshot::channel();
        self.send(message(answer));
        match answered.await {
            Ok(value) => value,
            Err(_) => std::future::pending().await,
        }
    }
}
