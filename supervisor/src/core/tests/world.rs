//! All that is around the core. Whatever is under way is a [`Step`], and steps can be taken in any order.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Duration;

use subvisor_protocol::job::WorkerId;
use subvisor_protocol::messages::{Control, Target};
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{Code, Error, Record, TaskId, TaskSpec};

use super::clients::{Client, Errand};
use super::disk::Disk;
use super::promises::Facts;
use super::workers::Worker;
use crate::config::Config;
use crate::core::*;

/// Far enough from 1970 that retention can reach back from it.
const BOOT: Timestamp = Timestamp(1_800_000_000_000);

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Store,
    StoreAnswers,
    Hire,
    Bury(usize),
    Git(usize),
    Exit(ProcessId),
    Obey(WorkerId),
    Notice(WorkerId),
    Reconnect(WorkerId),
    Wake(WorkerId),
    Client(usize),
}

pub struct World {
    pub core: Core,
    pub config: Config,
    pub disk: Disk,
    pub workers: BTreeMap<WorkerId, Worker>,
    pub clients: Vec<Client>,
    pub dead: BTreeSet<ProcessId>,
    pub facts: Facts,
    /// The machine's monotonic clock.
    pub time: Duration,
    pub now: Now,
    pub has_exited: bool,
    clock: Clock,
    for_store: VecDeque<Effect>,
    from_store: VecDeque<Input>,
    hires: usize,
    graves: Vec<Grave>,
    /// What errands of worktrees will answer.
    git: Vec<Input>,
    watched: BTreeSet<ProcessId>,
    last_pid: i32,
}

impl World {
    pub fn new(config: Config) -> Self {
        let (mut disk, now) = (Disk::default(), Now { tick: Tick::default(), wall: BOOT });
        let mut world = Self {
            core: Core::recover(
                subvisor_protocol::Home::new("/home".into(), "/config".into()),
                disk.load(false),
                config.settings.clone(),
                1,
                true,
                now,
            ),
            config,
            disk,
            workers: BTreeMap::new(),
            clients: Vec::new(),
            dead: BTreeSet::new(),
            facts: Facts::default(),
            time: Duration::ZERO,
            now,
            has_exited: false,
            clock: Clock::new(Duration::ZERO, Duration::ZERO),
            for_store: VecDeque::new(),
            from_store: VecDeque::new(),
            hires: 0,
            graves: Vec::new(),
            git: Vec::new(),
            watched: BTreeSet::new(),
            last_pid: 1,
        };
        world.feed(Input::Tick);
        world
    }

    pub fn new_process(&mut self) -> ProcessId {
        self.last_pid += 1;
        ProcessId { pid: self.last_pid, started: 0 }
    }

    pub fn feed(&mut self, input: Input) {
        self.core.handle(input, self.now);
        self.core.handle(Input::Tick, self.now);
        for effect in self.core.effects() {
            match effect {
                Effect::Answer(conn, answer) => {
                    self.check_answer(&answer);
                    let client = self
                        .clients
                        .iter_mut()
                        .find(|client| client.is_connected && client.caller.conn == conn);
                    let client =
                        client.filter(|client| client.is_waiting).expect("an answer needs a question");
                    (client.is_waiting, client.answer) = (false, Some(answer));
                }
                Effect::Hire => self.hires += 1,
                Effect::Order(id, order, _) => {
                    let worker = self.worker(id);
                    // Until its greeting is read, a new link carries no orders.
                    let is_up = worker.linked
                        && !worker.notices.iter().any(|notice| matches!(notice, Input::Rejoined(..)));
                    worker.orders.extend((is_up && worker.alive).then_some(order));
                }
                Effect::Watch(process) => _ = self.watched.insert(process),
                Effect::Bury(grave) => self.graves.push(grave),
                Effect::Commit(_) | Effect::Recall(..) | Effect::Prune(_) => self.for_store.push_back(effect),
                Effect::MakeWorktree(workspace) => {
                    let outcome =
                        (workspace.run.task.0 % 4 > 0).then_some(()).ok_or(Code::Storage.because("no room"));
                    self.git.push(Input::Furnished(workspace.run, outcome));
                }
                Effect::TidyWorktree(workspace) => self.git.push(Input::Tidied(workspace.run)),
                Effect::RemoveScratch(_) => {}
                Effect::Exit => self.has_exited = true,
            }
        }
        self.check_core();
    }

    pub fn steps(&self) -> Vec<Step> {
        let mut steps = Vec::new();
        for (&id, worker) in &self.workers {
            let own = [
                (!worker.notices.is_empty(), Step::Notice(id)),
                (worker.can_act() && !worker.orders.is_empty(), Step::Obey(id)),
                (worker.can_act() && worker.orders.is_empty() && !worker.linked, Step::Reconnect(id)),
                (self.worker_deadline(worker).is_some_and(|at| at <= self.time), Step::Wake(id)),
            ];
            steps.extend(own.into_iter().filter(|(is_due, _)| *is_due).map(|(_, step)| step));
        }
        steps.extend((!self.for_store.is_empty()).then_some(Step::Store));
        steps.extend((!self.from_store.is_empty()).then_some(Step::StoreAnswers));
        steps.extend((self.hires > 0).then_some(Step::Hire));
        steps.extend((0..self.graves.len()).map(Step::Bury));
        steps.extend((0..self.git.len()).map(Step::Git));
        steps.extend(self.watched.intersection(&self.dead).copied().map(Step::Exit));
        let can_act = |(_, client): &(usize, &Client)| !client.is_done && !client.is_waiting;
        steps.extend(self.clients.iter().enumerate().filter(can_act).map(|(number, _)| Step::Client(number)));
        steps
    }

    pub fn take(&mut self, step: Step) {
        match step {
            Step::Store => self.store_works(),
            Step::StoreAnswers => self.from_store.pop_front().into_iter().for_each(|input| self.feed(input)),
            Step::Hire => {
                self.hires -= 1;
                self.hire();
            }
            Step::Bury(index) => {
                let grave = self.graves.remove(index);
                self.bury(grave);
            }
            Step::Git(index) => {
                let answer = self.git.remove(index);
                self.feed(answer);
            }
            Step::Exit(process) => {
                self.watched.remove(&process);
                self.feed(Input::Exited(process));
            }
            Step::Obey(id) => self.obey(id),
            Step::Notice(id) => {
                self.worker(id).notices.pop_front().into_iter().for_each(|input| self.feed(input))
            }
            Step::Reconnect(id) => self.worker_reconnects(id),
            Step::Wake(id) => self.worker_wakes(id),
            Step::Client(number) => self.client_acts(number),
        }
    }

    fn store_works(&mut self) {
        let input = match self.for_store.pop_front() {
            Some(Effect::Commit(changes)) => {
                self.check_commit(&changes);
                Input::Committed(
                    self.disk.commit(*changes).then_some(()).ok_or(Code::Storage.because("the disk is full")),
                )
            }
            Some(Effect::Recall(conn, query)) => Input::Recalled(conn, Ok(self.disk.recall(&query))),
            Some(Effect::Prune(order)) => Input::Pruned(self.disk.prune(&order)),
            _ => return,
        };
        self.from_store.push_back(input);
    }

    /// Takes steps until none is left. No time passes.
    pub fn settle(&mut self) {
        for _ in 0..100_000 {
            let Some(&step) = self.steps().first() else { return };
            self.take(step);
        }
        panic!("the world never comes to rest");
    }

    /// Lets time pass, waking each party when it asked to be woken.
    pub fn pass(&mut self, duration: Duration) {
        let end = self.time + duration;
        self.settle();
        while self.time < end && !self.has_exited {
            let own = self
                .clock
                .plan_sleep(self.core.deadline(), self.core.has_tasks())
                .map(|sleep| self.time + sleep);
            let workers = self.workers.values().filter_map(|worker| self.worker_deadline(worker));
            self.wake_at(workers.chain(own).fold(end, Duration::min));
            self.settle();
        }
    }

    /// The whole machine stands still, and the supervisor is the first to wake.
    pub fn stand_still(&mut self, duration: Duration) {
        self.clock.plan_sleep(self.core.deadline(), self.core.has_tasks());
        self.wake_at(self.time + duration);
    }

    fn wake_at(&mut self, time: Duration) {
        self.time = time;
        self.now = Now { tick: self.clock.read(time), wall: BOOT + time };
        self.feed(Input::Tick);
    }

    /// `kill -9` of the supervisor, and the start of the next one `downtime` later.
    pub fn crash(&mut self, downtime: Duration) {
        self.recover(downtime, false);
    }

    pub fn reboot(&mut self) {
        self.workers
            .keys()
            .copied()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|id| self.harm(id, Self::worker_dies));
        self.clients.iter_mut().for_each(|client| client.is_done = true);
        self.recover(Duration::from_secs(30), true);
    }

    fn recover(&mut self, downtime: Duration, rebooted: bool) {
        (self.for_store, self.from_store, self.hires, self.graves, self.git, self.watched) =
            Default::default();
        self.workers.values_mut().for_each(Worker::unlink);
        for client in &mut self.clients {
            client.caller.resent |= client.is_connected;
            (client.is_connected, client.is_waiting) = (false, false);
            // The server's own half of a submission dies with it.
            client.answer.take_if(|answer| matches!(answer, Answer::SpoolFirst(_)));
        }
        self.note_crash();
        self.time += downtime;
        self.clock = Clock::new(self.time, self.clock.left_out());
        self.now = Now { tick: self.clock.read(self.time), wall: BOOT + self.time };
        self.core = Core::recover(
            subvisor_protocol::Home::new("/home".into(), "/config".into()),
            self.disk.load(rebooted),
            self.config.settings.clone(),
            1,
            true,
            self.now,
        );
        self.feed(Input::Tick);
    }

    /// Does something to a worker for which its task may be declared gone.
    pub fn harm(&mut self, id: WorkerId, harm: impl FnOnce(&mut Self, WorkerId)) {
        self.facts.harmed.insert(id);
        harm(self, id);
    }

    /// A run as a caller would be shown it.
    pub fn entry(&self, target: Target) -> Option<Entry> {
        self.core
            .glance(target)
            .map(|glance| glance.row.entry)
            .or_else(|| Some(self.disk.find(target)?.entry.clone()))
    }

    pub fn record(&self, id: TaskId) -> Record {
        self.entry(id.into()).expect("the task is known").record
    }

    /// Runs an errand as far as it gets with no time passing.
    pub fn errand(&mut self, inside: Option<TaskId>, errand: Errand) -> &Client {
        let number = self.client(None, inside, errand);
        self.settle();
        &self.clients[number]
    }

    pub fn try_start(&mut self, inside: Option<TaskId>, spec: TaskSpec) -> Result<TaskId, Error> {
        let client =
            self.errand(inside, Errand::Submit { specs: vec![spec], foreground: false, batch: None });
        client.refusal.clone().map_or_else(|| Ok(client.accepted[0].task), Err)
    }

    pub fn start(&mut self, spec: TaskSpec) -> TaskId {
        self.try_start(None, spec).unwrap()
    }

    pub fn stop(&mut self, id: TaskId) -> usize {
        self.errand(None, Errand::Control(Control::Stop { targets: Some(vec![id]), grace: None }));
        self.clients.len() - 1
    }

    /// Has the task's program do something.
    pub fn act(&mut self, id: TaskId, change: impl FnOnce(&mut subvisor_protocol::job::Report)) {
        self.report(self.running(id).expect("the task is running"), change);
        self.settle();
    }

    pub fn progress(&mut self, id: TaskId) {
        self.act(id, |report| report.progress += 1);
    }

    pub fn exit(&mut self, id: TaskId, failure: Option<subvisor_protocol::Reason>) {
        self.end(self.running(id).expect("the task is running"), failure);
        self.settle();
    }
}
