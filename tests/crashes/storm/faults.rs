//! The storm's faults, spread evenly over its tasks.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fastrand::Rng;
use nix::sys::signal::Signal::{SIGKILL, SIGSTOP};

use super::Storm;
use super::jobs::job_of;
use crate::harness::procs;
use crate::support::{KEEPER, NURSERY, WORKER};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Victim {
    Program,
    Worker,
    Client,
    Supervisor,
    Nursery,
    Keeper,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill(Victim),
    /// For a moment, well inside every timeout.
    Freeze(Victim),
    /// The supervisor with its keeper, nurseries and workers, so that only tags lead to the trees.
    Blackout,
}

#[derive(Default)]
pub struct Harm {
    pub counts: BTreeMap<Fault, u64>,
    killed: HashMap<i32, Instant>,
}

impl Harm {
    pub fn faults(&self) -> u64 {
        self.counts.values().sum()
    }

    pub fn supervisor_kills(&self) -> u64 {
        [Fault::Kill(Victim::Supervisor), Fault::Blackout]
            .iter()
            .filter_map(|fault| self.counts.get(fault))
            .sum()
    }

    /// Pids come round again in a long storm, so a kill long before `around` explains nothing.
    pub fn killed(&self, pid: i32, around: Instant) -> bool {
        self.killed.get(&pid).is_some_and(|&at| at + Duration::from_secs(10) > around)
    }
}

/// Returns, with nothing left frozen, once the storm has reached its size.
pub fn rage(storm: &Storm, mut dice: Rng) {
    use Victim::*;
    let (size, mut frozen) = (&storm.size, Vec::<(i32, Instant)>::new());
    while !storm.is_over.load(Relaxed) || !frozen.is_empty() {
        std::thread::sleep(Duration::from_millis(dice.u64(1..30)));
        let due: Vec<_> =
            frozen.extract_if(.., |(_, until)| *until < Instant::now()).map(|(pid, _)| pid).collect();
        storm.rig.thaw(&due);

        let (tasks, mut harm) = (storm.tasks.load(Relaxed), storm.harm.lock().unwrap());
        let (faults, kills) = (harm.faults(), harm.supervisor_kills());
        if tasks >= size.tasks && faults >= size.faults && kills >= size.supervisor_kills {
            storm.is_over.store(true, Relaxed);
        }
        if storm.is_over.load(Relaxed) || faults * size.tasks > tasks * size.faults {
            continue;
        }
        let victim = dice.choice([
            Program, Program, Program, Worker, Worker, Worker, Client, Client, Client, Nursery, Keeper,
        ]);
        let fault =
            match (kills * size.faults < faults * size.supervisor_kills, dice.u8(..12), victim.unwrap()) {
                (true, 0..3, _) => Fault::Blackout,
                (true, ..) => Fault::Kill(Supervisor),
                (false, 0, _) => Fault::Freeze(Supervisor),
                (false, 1..5, victim) => Fault::Freeze(victim),
                (false, _, victim) => Fault::Kill(victim),
            };
        let (signal, pids) = match fault {
            Fault::Kill(victim) => (SIGKILL, Vec::from_iter(dice.choice(all(storm, victim)))),
            Fault::Freeze(victim) => (SIGSTOP, Vec::from_iter(dice.choice(all(storm, victim)))),
            Fault::Blackout if all(storm, Supervisor).is_empty() => continue,
            Fault::Blackout => {
                (SIGKILL, [Keeper, Supervisor, Nursery, Worker].map(|victim| all(storm, victim)).concat())
            }
        };
        let hit: Vec<_> = pids.into_iter().filter(|&pid| storm.rig.signal(pid, signal)).collect();
        *harm.counts.entry(fault).or_default() += u64::from(!hit.is_empty());
        for pid in hit {
            match signal {
                SIGKILL => drop(harm.killed.insert(pid, Instant::now())),
                _ => frozen.push((pid, Instant::now() + Duration::from_millis(dice.u64(5..300)))),
            }
        }
    }
}

fn all(storm: &Storm, victim: Victim) -> Vec<i32> {
    let such =
        |wanted: fn(i32) -> bool| storm.rig.processes().into_iter().filter(|&pid| wanted(pid)).collect();
    match victim {
        Victim::Program => such(|pid| job_of(pid).is_some()),
        Victim::Supervisor => such(|pid| procs::hidden_verb(pid) == Some("supervisor")),
        Victim::Client => storm.clients.lock().unwrap().clone(),
        Victim::Worker => storm.rig.named(WORKER),
        Victim::Nursery => storm.rig.named(NURSERY),
        Victim::Keeper => storm.rig.named(KEEPER),
    }
}
