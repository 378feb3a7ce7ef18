//! The driver: the one task that owns the core, feeds it, and carries out its effects.

mod hiring;
mod inbox;
mod links;
mod undertaker;
mod workspaces;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use subvisor_protocol::job::WorkerId;
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{Code, Home, Result, os};
use subvisor_worker::crash_point;
use tokio::sync::{mpsc, oneshot, watch};

use crate::config::ConfigFile;
use crate::core::{Answer, Changes, Clock, ConnId, Core, Effect, Input, Now, Row};
use crate::store::{Store, StoreHandle};
use hiring::Nursery;
pub use inbox::Handle;
use inbox::Message;
pub use links::serve_worker;
use undertaker::Undertaker;
use workspaces::Workspaces;

/// Inputs that share one round of effects. More would make the first of them wait.
const ROUND: usize = 256;
/// A worker that is frozen, or still writes to a slow caller, does not hold up an exit for longer.
const SEEING_OFF: Duration = Duration::from_secs(1);

/// Why the driver has stopped.
pub enum Departure {
    Exit,
    /// To go on as this binary, once the one who asked has been told.
    Restart(std::path::PathBuf, Box<subvisor_protocol::wire::Wire>),
}

pub struct Driver {
    core: Core,
    clock: Clock,
    config: ConfigFile,
    handle: Handle,
    inbox: mpsc::UnboundedReceiver<Message>,
    answers: HashMap<ConnId, oneshot::Sender<Answer>>,
    links: HashMap<WorkerId, links::Orders>,
    nursery: Arc<Nursery>,
    undertaker: Undertaker,
    workspaces: Workspaces,
    latest_event: Arc<watch::Sender<u64>>,
    revision: watch::Sender<u64>,
}

impl Driver {
    pub fn start(home: &Home, leaves_when_idle: bool) -> Result<(Self, Handle)> {
        let failed = |error| Code::Unavailable.because(format!("cannot start the supervisor: {error}"));
        let (store, stored, left_out) = Store::open(home)?;
        tracing::info!(unfinished = stored.unfinished.len(), rebooted = stored.rebooted, "store opened");
        let mut config = ConfigFile::new(home.config());
        // Pruning by the defaults, where the file that raises them is merely mistyped, would lose history.
        let settings = config.refresh().unwrap_or_else(crate::core::Settings::keeping_all);
        let mut clock = Clock::new(os::monotonic(), left_out);
        let core =
            Core::recover(home.clone(), stored, settings, os::own_pid(), leaves_when_idle, now(&mut clock));

        let (post, inbox) = mpsc::unbounded_channel();
        let (latest_event, events) = watch::channel(0);
        let (revision, changes) = watch::channel(0);
        let handle = Handle {
            home: home.clone().into(),
            store: StoreHandle::spawn(store).map_err(failed)?,
            events,
            changes,
            post,
        };
        let driver = Self {
            core,
            clock,
            config,
            inbox,
            answers: HashMap::new(),
            links: HashMap::new(),
            nursery: Nursery::new(home).into(),
            undertaker: Undertaker::spawn(handle.clone()).map_err(failed)?,
            workspaces: Workspaces::new(handle.clone()),
            latest_event: latest_event.into(),
            revision,
            handle: handle.clone(),
        };
        Ok((driver, handle))
    }

    pub async fn run(mut self) -> Departure {
        let mut messages = Vec::new();
        let departure = 'life: loop {
            if self.carry_out_effects().await {
                break Departure::Exit;
            }
            publish(&self.revision, self.core.revision());
            match self.clock.plan_sleep(self.core.deadline(), self.core.has_tasks()) {
                None => {
                    self.inbox.recv_many(&mut messages, ROUND).await;
                }
                Some(Duration::ZERO) => {
                    messages.extend(std::iter::from_fn(|| self.inbox.try_recv().ok()).take(ROUND))
                }
                Some(sleep) => {
                    let _ = tokio::time::timeout(sleep, self.inbox.recv_many(&mut messages, ROUND)).await;
                }
            }
            let now = self.now();
            let is_quiet = messages.is_empty();
            for message in messages.drain(..) {
                if let Some(departure) = self.receive(message, now) {
                    break 'life departure;
                }
            }
            if is_quiet {
                self.refresh_config(now);
            }
            // Last, so that nobody is judged silent whose heartbeat was waiting in the inbox.
            self.core.handle(Input::Tick, now);
        };
        self.handle.store.close().await;
        if let Departure::Exit = departure {
            let _ = tokio::time::timeout(SEEING_OFF, self.see_off_workers()).await;
        }
        departure
    }

    /// So that a shutdown leaves no process. Workers from before a crash are not the nursery's.
    async fn see_off_workers(&mut self) {
        let nursery = self.nursery.close();
        let workers: Vec<_> = self.links.drain().map(|(worker, _)| worker.process).collect();
        for process in workers.into_iter().chain(nursery) {
            process.exited().await;
        }
    }

    fn now(&mut self) -> Now {
        let before = self.clock.left_out();
        let now = now(&mut self.clock);
        let left_out = self.clock.left_out();
        if left_out != before {
            tracing::info!(gap = ?(left_out - before), "stood still; no clock counts that time");
            self.handle.store.post(move |store| {
                let _ = store.remember_standstill(left_out);
            });
        }
        now
    }

    fn refresh_config(&mut self, now: Now) {
        if let Some(settings) = self.config.refresh() {
            self.core.handle(Input::Configured(settings), now);
        }
    }

    fn receive(&mut self, message: Message, now: Now) -> Option<Departure> {
        match message {
            Message::Input(input) => {
                if let Input::HungUp(conn) = &input {
                    self.answers.remove(conn);
                }
                self.core.handle(input, now);
            }
            Message::Ask(caller, ask, answer) => {
                self.answers.insert(caller.conn, answer);
                self.core.handle(Input::Ask(caller, ask), now);
            }
            Message::Inspect(look) => look(&self.core),
            Message::Config(answer) => {
                self.refresh_config(now);
                let _ = answer.send(self.config.current.clone());
            }
            Message::Linked(worker, orders) => {
                self.links.insert(worker, orders);
            }
            // The worker may be back on a new link already.
            Message::Unlinked(worker)
                if self.links.get(&worker).is_some_and(|orders| !orders.is_closed()) => {}
            Message::Unlinked(worker) | Message::Disconnect(worker) => {
                self.links.remove(&worker);
                self.core.handle(Input::Unlinked(worker), now);
            }
            Message::Depart(departure) => return Some(departure),
        }
        None
    }

    /// True when it is time to exit.
    async fn carry_out_effects(&mut self) -> bool {
        let mut gave_orders = false;
        let mut effects = self.core.effects();
        // Nobody waits for these, so they must not delay what somebody does wait for.
        effects.sort_by_key(|effect| matches!(effect, Effect::Watch(_)));
        for effect in effects {
            let handle = &self.handle;
            match effect {
                Effect::Answer(conn, answer) => {
                    if let Some(waiting) = self.answers.remove(&conn) {
                        let _ = waiting.send(answer);
                    }
                }
                Effect::Hire => {
                    tokio::spawn(self.nursery.clone().hire(handle.clone()));
                }
                Effect::Order(worker, order, fds) => {
                    gave_orders = true;
                    if let Some(orders) = self.links.get(&worker) {
                        let _ = orders.send((order, fds));
                    }
                }
                Effect::Watch(process) => {
                    let handle = handle.clone();
                    tokio::spawn(async move {
                        process.exited().await;
                        handle.input(Input::Exited(process));
                    });
                }
                Effect::Bury(grave) => self.undertaker.bury(grave),
                Effect::MakeWorktree(workspace) => self.workspaces.make(*workspace),
                Effect::TidyWorktree(workspace) => self.workspaces.tidy(*workspace),
                Effect::RemoveScratch(run) => self.workspaces.remove_scratch(run),
                Effect::Commit(changes) => {
                    // Lets the links write first: the store must not name a worker that was never sent its job.
                    if std::mem::take(&mut gave_orders) {
                        tokio::task::yield_now().await;
                    }
                    self.commit(changes);
                }
                Effect::Recall(conn, query) => {
                    handle.on_store(move |store| Input::Recalled(conn, store.recall(&query)))
                }
                Effect::Prune(order) => handle.on_store(move |store| {
                    Input::Pruned(
                        store
                            .prune(&order)
                            .inspect_err(|error| tracing::warn!("cannot prune: {error}"))
                            .unwrap_or_default(),
                    )
                }),
                Effect::Exit => return true,
            }
        }
        false
    }

    fn commit(&self, changes: Box<Changes>) {
        let latest_event = self.latest_event.clone();
        self.handle.on_store(move |store| {
            let has = |wanted: fn(&Row) -> bool| changes.rows.iter().any(wanted);
            crash_point!("before-storing-start" if has(|row| row.result.is_none()));
            crash_point!("before-storing-worker" if has(|row| row.entry.attempt().is_some()));
            crash_point!("before-storing-end" if has(|row| row.result.is_some()));
            crash_point!("before-storing-delivery" if !changes.delivered.is_empty());
            crash_point!("before-storing-session" if !changes.sessions.is_empty());
            let outcome = store.commit(&changes);
            crash_point!("after-storing-start" if has(|row| row.result.is_none()));
            crash_point!("after-storing-worker" if has(|row| row.entry.attempt().is_some()));
            crash_point!("after-storing-end" if has(|row| row.result.is_some()));
            crash_point!("after-storing-delivery" if !changes.delivered.is_empty());
            crash_point!("after-storing-session" if !changes.sessions.is_empty());
            match &outcome {
                Ok(latest) => publish(&latest_event, *latest),
                Err(error) => tracing::error!("{error}"),
            }
            for (_, run, kind) in &changes.events {
                tracing::debug!(task = %run.task, run = run.run, "{kind}");
            }
            Input::Committed(outcome.map(drop))
        });
    }
}

fn publish(channel: &watch::Sender<u64>, number: u64) {
    channel.send_if_modified(|known| std::mem::replace(known, number) != number);
}

fn now(clock: &mut Clock) -> Now {
    Now { tick: clock.read(os::monotonic()), wall: Timestamp::now() }
}
