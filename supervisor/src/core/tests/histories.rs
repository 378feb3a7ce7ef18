//! Random histories. `HISTORIES` sets how many, and `SEED` the first; each seed is one history.

use std::time::Duration;

use fastrand::Rng;
use subvisor_protocol::job::WorkerId;
use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::{Batch, Control, Until};
use subvisor_protocol::units::Usd;
use subvisor_protocol::{Reason, Scope, SessionName, TaskId, TaskSpec, Usage, Work};

use super::clients::Errand;
use super::workers::Phase;
use super::world::World;
use super::{MINUTE, SECOND};
use crate::config::{Config, Role};
use crate::core::Input;

const MOVES: usize = 150;
/// Only the last is ever ended as a whole, after which its turns count from 1 again.
const SESSIONS: [&str; 4] = ["default", "a", "b", "ended"];

#[test]
fn the_promises_hold_in_random_histories() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse::<u64>().unwrap());
    let (first, count) = (number("SEED", 0), number("HISTORIES", 2000));
    let mut runs = 0;
    for seed in first..first + count {
        match std::panic::catch_unwind(|| play(seed)) {
            Ok(stored) => runs += stored,
            Err(_) => panic!("replay this history with SEED={seed} HISTORIES=1"),
        }
    }
    println!("{count} histories from seed {first}, with {runs} runs, kept the promises");
    assert!(count < 100 || runs as u64 > count, "the histories hardly start anything");
}

/// Gives the number of runs that it stored.
fn play(seed: u64) -> usize {
    let mut rng = Rng::with_seed(seed);
    let mut history = History { world: World::new(config(&mut rng)), fills_disk: rng.u8(..5) == 0, rng };
    for _ in 0..MOVES {
        history.make_a_move();
    }
    history.come_to_rest();
    history.world.check_rest();
    history.world.disk.rows.len()
}

fn config(rng: &mut Rng) -> Config {
    let mut config = Config::default();
    let limits = [
        (Key::MaxRunning, rng.u64(1..5)),
        (Key::MaxQueued, rng.u64(0..12)),
        (Key::DefaultConcurrency, rng.u64(0..3)),
        (Key::SessionGoneTimeout, 8000),
        (Key::Grace, 2000),
        (Key::Timeout, 20_000),
        (Key::StaleTimeout, 12_000),
    ];
    config.settings.limits = limits.into_iter().map(|(key, amount)| (key, Some(amount))).collect();
    let first = Role {
        model: Some("acme/large".into()),
        fallback: vec!["scripted".into()],
        ..config.roles["scripted"].clone()
    };
    config.roles.insert("first".into(), first);
    config
}

struct History {
    world: World,
    rng: Rng,
    fills_disk: bool,
}

impl History {
    fn make_a_move(&mut self) {
        match self.rng.u8(..100) {
            0..12 => self.new_client(),
            12..24 => self.program_acts(),
            24..30 => self.fault(),
            30..32 => self.world.pass(Duration::from_millis(self.rng.u64(..6000))),
            _ => {
                for _ in 0..self.rng.u8(1..4) {
                    self.rng.choice(self.world.steps()).into_iter().for_each(|step| self.world.take(step));
                }
            }
        }
    }

    fn known_task(&mut self) -> Option<TaskId> {
        self.rng.choice(self.world.disk.rows.keys()).map(|run| run.task)
    }

    fn worker(&mut self, must_run: bool) -> Option<WorkerId> {
        let workers = self.world.workers.iter().filter(|(_, worker)| {
            if must_run { worker.can_act() && worker.has_tree() } else { worker.alive }
        });
        self.rng.choice(workers.map(|(id, _)| *id).collect::<Vec<_>>())
    }

    fn spec(&mut self) -> TaskSpec {
        let rng = &mut self.rng;
        let mut spec = rng
            .choice([
                TaskSpec::command(["job"]),
                TaskSpec::agent("scripted", "go"),
                TaskSpec::agent("first", "go"),
            ])
            .unwrap();
        spec.key = (rng.u8(..5) == 0).then(|| rng.u8(..3).to_string());
        spec.worktree = rng.u8(..6) == 0;
        spec.scope = (rng.u8(..8) == 0).then_some(Scope::Session);
        spec.limits =
            (rng.u8(..4) == 0).then_some((Key::MaxCostUsd, Some(Usd::from(0.3).0))).into_iter().collect();
        spec
    }

    fn new_client(&mut self) {
        let mut session: Option<SessionName> =
            self.rng.choice(SESSIONS).filter(|_| self.rng.u8(..6) > 0).map(|name| name.parse().unwrap());
        let parent = self.worker(true).filter(|_| self.rng.u8(..4) == 0);
        let mut inside = parent.and_then(|id| self.world.workers[&id].job()).map(|job| job.id.run.task);
        let (foreground, ended) = (self.rng.bool(), "ended".parse::<SessionName>().unwrap());
        let errand = match (self.rng.u8(..20), self.known_task()) {
            (0..2, _) => {
                let batch = Batch {
                    jobs: self.rng.bool().then_some(2),
                    max_cost: self.rng.bool().then_some(Usd::from(0.3)),
                    lines: Vec::new(),
                };
                Errand::Submit {
                    specs: (0..self.rng.u8(2..5)).map(|_| self.spec()).collect(),
                    foreground: true,
                    batch: Some(batch),
                }
            }
            (2, Some(task)) => {
                (session, inside) = (None, None);
                Errand::Submit {
                    specs: vec![Work::Continue { task, prompt: "more".into() }.into()],
                    foreground,
                    batch: None,
                }
            }
            (3..5, task) => {
                let targets = task.filter(|_| self.rng.u8(..6) > 0).map(|task| vec![task]);
                Errand::Control(Control::Stop { targets, grace: self.rng.bool().then_some(Duration::ZERO) })
            }
            (5, Some(task)) => {
                let until = self.rng.choice([Until::Running, Until::Delivered]).unwrap();
                Errand::Control(Control::Watch { targets: vec![task.into()], until })
            }
            (6..9, _) => Errand::Control(Control::Join { timeout: self.rng.bool().then_some(SECOND) }),
            (9, _) if session.as_ref() != Some(&ended) => Errand::Control(Control::EndTurn),
            (9 | 10, _) => {
                session = Some(ended.clone());
                Errand::Control(if self.rng.bool() {
                    Control::OpenSession
                } else {
                    Control::EndSession { name: ended, owner_died: false }
                })
            }
            _ => Errand::Submit { specs: vec![self.spec()], foreground, batch: None },
        };
        self.world.client(session, inside, errand);
    }

    fn program_acts(&mut self) {
        let Some(id) = self.worker(true) else { return };
        let dime = Usage { cost_usd: Some(Usd::from(0.1)), ..Usage::default() };
        let is_agent = self.world.workers[&id]
            .job()
            .and_then(|job| self.world.entry(job.id.run.into()))
            .is_some_and(|entry| entry.candidate().is_some());
        match self.rng.u8(..12) {
            0..3 => self.world.end(id, None),
            3 => self.world.end(id, Some(Reason::Crashed)),
            4 | 5 if is_agent => self.world.end(id, Some(Reason::RateLimited)),
            6 | 7 if is_agent => {
                self.world.report(id, |report| report.tally.usage = report.tally.usage.plus(dime))
            }
            8 if is_agent => self.world.report(id, |report| report.tally.checkpoint = Some("here".into())),
            9 if is_agent => self.world.report(id, |report| report.tally.tool_calls += 1),
            10 => self.world.report(id, |report| report.frozen ^= true),
            _ => self.world.report(id, |report| report.progress += 1),
        }
    }

    fn fault(&mut self) {
        let (kind, worker) = (self.rng.u8(..14), self.worker(false));
        let world = &mut self.world;
        match (kind, worker) {
            (0..4, _) => world.crash(Duration::from_millis(self.rng.u64(..3000))),
            (4, Some(id)) => world.harm(id, World::worker_dies),
            (5 | 6, Some(id)) => world.harm(id, |world, id| world.worker(id).frozen ^= true),
            // A link that is dropped before its worker's greeting was read is a failed hire.
            (7, Some(id))
                if !world.worker(id).notices.iter().any(|notice| matches!(notice, Input::Hired(_))) =>
            {
                world.worker(id).unlink();
                world.feed(Input::Unlinked(id));
            }
            // Whatever it has just said, it says again.
            (8, Some(id)) => match &world.workers[&id].phase {
                Phase::Ended(_, ending) if world.workers[&id].linked => {
                    let again = Input::Ended(id, ending.clone());
                    world.worker(id).notices.push_back(again);
                }
                _ => world.report(id, |_| {}),
            },
            (9 | 10, _) => self
                .rng
                .choice(0..world.clients.len())
                .into_iter()
                .for_each(|number| world.client_exits(number)),
            (11, _) => world.stand_still(MINUTE * self.rng.u32(1..600)),
            _ => world.disk.is_full = self.fills_disk && !world.disk.is_full,
        }
        // It has left after an idle night, and the next call starts another.
        if std::mem::take(&mut world.has_exited) {
            world.crash(Duration::ZERO);
        }
    }

    /// Ends the faults, lets every program finish, and collects all results.
    fn come_to_rest(&mut self) {
        self.world.disk.is_full = false;
        self.world.workers.values_mut().for_each(|worker| worker.frozen = false);
        for _ in 0..200 {
            self.world.settle();
            match self.worker(true) {
                Some(id) => self.world.end(id, None),
                None if self.world.core.has_tasks()
                    || self.world.clients.iter().any(|client| !client.is_done) =>
                {
                    self.world.pass(SECOND)
                }
                None => break,
            }
        }
        for session in SESSIONS {
            self.world.client(session.parse().ok(), None, Errand::Control(Control::Join { timeout: None }));
        }
        self.world.pass(2 * SECOND);
        for number in 0..self.world.clients.len() {
            if self.world.clients[number].is_done {
                self.world.client_exits(number);
            }
        }
        self.world.pass(2 * SECOND);
    }
}
