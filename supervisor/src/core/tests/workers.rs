//! Workers as the core sees them: they obey orders, report, and can die, freeze or lose their link.

use std::collections::VecDeque;
use std::time::Duration;

use subvisor_protocol::job::{Ending, Job, Order, Report, Source, WorkerId};
use subvisor_protocol::limits::Key;
use subvisor_protocol::os::{ProcessId, Tag};
use subvisor_protocol::{EventKind, Reason, Step, TaskId, TaskResult};

use super::world::World;
use crate::core::{Grave, Input, Remains};

pub enum Phase {
    Idle,
    Holding(Box<Job>),
    /// With the time at which the ladder will have emptied its tree.
    Running(Box<Job>, Box<Report>, Option<Duration>),
    Ended(Box<Job>, Box<Ending>),
}

pub struct Worker {
    pub phase: Phase,
    pub alive: bool,
    pub frozen: bool,
    pub linked: bool,
    /// It left an end file when it exited.
    filed: bool,
    pub orders: VecDeque<Order>,
    pub notices: VecDeque<Input>,
    reported_at: Duration,
}

impl Worker {
    pub fn job(&self) -> Option<&Job> {
        match &self.phase {
            Phase::Idle => None,
            Phase::Holding(job) | Phase::Running(job, ..) | Phase::Ended(job, _) => Some(job),
        }
    }

    /// A tree goes on when its worker is killed.
    pub fn has_tree(&self) -> bool {
        matches!(self.phase, Phase::Running(..))
    }

    pub fn can_act(&self) -> bool {
        self.alive && !self.frozen
    }

    pub fn unlink(&mut self) {
        self.linked = false;
        self.notices.clear();
    }

    fn send(&mut self, input: Input) {
        self.notices.extend(self.linked.then_some(input));
    }
}

impl World {
    pub fn hire(&mut self) {
        let process = self.new_process();
        let id = WorkerId { process, tag: Tag(process.pid as u64) };
        let (orders, notices) = (VecDeque::new(), [Input::Hired(Ok(id))].into());
        let worker = Worker {
            phase: Phase::Idle,
            alive: true,
            frozen: false,
            linked: true,
            filed: false,
            orders,
            notices,
            reported_at: self.time,
        };
        self.workers.insert(id, worker);
    }

    pub fn worker(&mut self, id: WorkerId) -> &mut Worker {
        self.workers.get_mut(&id).unwrap()
    }

    /// The worker in which the task's program runs.
    pub fn running(&self, task: TaskId) -> Option<WorkerId> {
        let runs_it = |worker: &Worker| {
            worker.alive && worker.has_tree() && worker.job().is_some_and(|job| job.id.run.task == task)
        };
        self.workers.iter().find(|(_, worker)| runs_it(worker)).map(|(id, _)| *id)
    }

    pub fn obey(&mut self, id: WorkerId) {
        let (time, wall) = (self.time, self.now.wall);
        let worker = self.worker(id);
        let Some(order) = worker.orders.pop_front() else { return };
        match (order, std::mem::replace(&mut worker.phase, Phase::Idle)) {
            (Order::Prepare(job), Phase::Idle) => worker.phase = Phase::Holding(job),
            (Order::Prepare(_), _) => panic!("a busy worker was given a job"),
            (Order::Go, Phase::Holding(job)) => {
                let program = Some(ProcessId { pid: -id.process.pid, started: 0 });
                let report = Report {
                    of: Some(job.id),
                    program,
                    started_at: Some(wall),
                    tally: job.tally.clone(),
                    ..Report::default()
                };
                worker.phase = Phase::Running(job.clone(), report.into(), None);
                self.check_start(id, &job);
                self.report(id, |_| {});
                if matches!(job.source, Source::Spooled(place) if !self.disk.spools.contains(&place.file)) {
                    // Only a stop that could not be stored takes the spool of a task that then starts.
                    assert!(self.facts.disk_was_full, "a task's spool was removed before it started");
                    self.end(id, Some(Reason::SpawnFailed));
                }
            }
            (Order::Stop { .. }, Phase::Holding(job)) => {
                let report = Report { of: Some(job.id), tally: job.tally.clone(), ..Report::default() };
                let ending =
                    Box::new(Ending { untouched: true, reusable: true, report, ..Ending::default() });
                worker.send(Input::Ended(id, ending.clone()));
                worker.phase = Phase::Ended(job, ending);
            }
            (Order::Stop { verdict, grace }, Phase::Running(job, mut report, at)) => {
                report.verdict.get_or_insert(verdict);
                worker.phase = Phase::Running(
                    job,
                    report,
                    Some(at.unwrap_or(Duration::MAX).min(time + grace.unwrap_or_default())),
                );
            }
            (Order::Release, Phase::Ended(..)) => {}
            (Order::Dismiss, phase) => {
                assert!(!matches!(phase, Phase::Running(..)), "a worker was dismissed while its program ran");
                self.worker_dies(id);
            }
            (_, phase) => worker.phase = phase,
        }
    }

    /// Changes what a running program has done, and reports it.
    pub fn report(&mut self, id: WorkerId, change: impl FnOnce(&mut Report)) {
        let time = self.time;
        let worker = self.worker(id);
        if let Phase::Running(_, report, _) = &mut worker.phase {
            change(report);
            let input = Input::Report(id, report.clone());
            worker.reported_at = time;
            worker.send(input);
        }
    }

    /// The program's tree is empty.
    pub fn end(&mut self, id: WorkerId, failure: Option<Reason>) {
        let wall = self.now.wall;
        let worker = self.workers.get_mut(&id).unwrap();
        worker.phase = match std::mem::replace(&mut worker.phase, Phase::Idle) {
            Phase::Running(job, report, stop) => {
                self.facts.succeeded.extend(failure.is_none().then_some(job.id.run));
                let ending = Box::new(Ending {
                    report: *report,
                    failure: failure.map(|reason| reason.because("It failed.")),
                    stopped_by: stop.map(|_| Step::Kill),
                    result: TaskResult { text: format!("{:?}", job.id), ..TaskResult::default() },
                    ended_at: Some(wall),
                    reusable: true,
                    ..Ending::default()
                });
                worker.send(Input::Ended(id, ending.clone()));
                Phase::Ended(job, ending)
            }
            other => other,
        };
    }

    /// When the worker will next act by itself.
    pub fn worker_deadline(&self, worker: &Worker) -> Option<Duration> {
        let Phase::Running(job, _, stop_at) = &worker.phase else { return None };
        let beat =
            job.limits.duration(Key::SessionGoneTimeout).map(|timeout| worker.reported_at + timeout / 4);
        beat.into_iter().chain(*stop_at).min().filter(|_| worker.can_act())
    }

    pub fn worker_wakes(&mut self, id: WorkerId) {
        match self.workers[&id].phase {
            Phase::Running(_, _, Some(at)) if at <= self.time => {
                let note = (self.now.wall, EventKind::StopStep { step: Step::Kill });
                self.report(id, |report| report.notes.push(note));
                self.end(id, Some(Reason::Crashed));
            }
            _ => self.report(id, |_| {}),
        }
    }

    /// What a worker does on finding its link broken.
    pub fn worker_reconnects(&mut self, id: WorkerId) {
        let worker = self.worker(id);
        match &worker.phase {
            Phase::Idle => self.worker_dies(id),
            Phase::Ended(..) => {
                worker.filed = true;
                self.worker_dies(id);
            }
            Phase::Holding(job) | Phase::Running(job, ..) => {
                let hello = Input::Rejoined(id, Some(job.id));
                worker.linked = true;
                worker.send(hello);
                self.report(id, |_| {});
            }
        }
    }

    pub fn worker_dies(&mut self, id: WorkerId) {
        let worker = self.worker(id);
        worker.alive = false;
        worker.orders.clear();
        worker.send(Input::Unlinked(id));
        self.dead.insert(id.process);
    }

    pub fn bury(&mut self, grave: Grave) {
        self.check_burial(&grave);
        self.worker_dies(grave.worker);
        let worker = self.worker(grave.worker);
        let remains = match &worker.phase {
            Phase::Ended(job, ending) if worker.filed && job.id == grave.attempt => {
                Remains::EndFile(*ending.clone())
            }
            _ => Remains::Salvage(Ending::default()),
        };
        if worker.has_tree() {
            worker.phase = Phase::Idle;
        }
        self.feed(Input::Buried(grave.worker, remains.into()));
    }
}
