//! Random kills and freezes under mixed load, with the five promises checked from outside.
//!
//! `STORM_SEED`, `STORM_TASKS`, `STORM_FAULTS` and `STORM_SUPERVISOR_KILLS` set its seed and least
//! size. A seed replays the same scenes and dice; the timing is the machine's.

mod faults;
mod jobs;
mod scenes;

use std::collections::{BTreeMap, HashMap};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use fastrand::Rng;
use serde_json::Value;

use crate::harness::{Rig, eventually, procs};
use crate::support::WORKER;
use faults::Harm;
use jobs::Job;
use scenes::Scene;

/// Scenes that are played at the same time.
const LANES: u64 = 4;
/// Fewer than the lanes ask for, so that there is a queue.
const SLOTS: usize = 12;

struct Size {
    tasks: u64,
    faults: u64,
    supervisor_kills: u64,
}

struct Storm {
    rig: Rig,
    size: Size,
    /// Tasks that are known to have been accepted.
    tasks: AtomicU64,
    /// No further scene begins.
    is_over: AtomicBool,
    /// Calls whose scenes can deal with their death.
    clients: Mutex<Vec<i32>>,
    harm: Mutex<Harm>,
}

/// Ends the storm and names its seed where the thread that holds it fails.
struct Witness<'a>(&'a Storm, u64);

impl Drop for Witness<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.0.is_over.store(true, Relaxed);
            eprintln!("replay with STORM_SEED={}", self.1);
        }
    }
}

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name)
        .map_or(default, |value| value.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

#[test]
fn the_promises_hold_through_a_storm_of_kills_and_freezes() {
    let (seed, began) = (setting("STORM_SEED", 1), Instant::now());
    let storm = &Storm {
        rig: Rig::with_config(&format!(
            r#"{{"background_task": {{"maxRunning": {SLOTS}, "graceMs": "100ms"}}}}"#
        )),
        size: Size {
            tasks: setting("STORM_TASKS", 250),
            faults: setting("STORM_FAULTS", 100),
            supervisor_kills: setting("STORM_SUPERVISOR_KILLS", 10),
        },
        tasks: 0.into(),
        is_over: false.into(),
        clients: Mutex::default(),
        harm: Mutex::default(),
    };
    let (_witness, rig) = (Witness(storm, seed), &storm.rig);
    std::fs::create_dir(rig.path("marks")).unwrap();
    rig.list();
    let descriptors_at_rest = procs::open_descriptors(rig.supervisor());
    // Another home's processes look just like the storm's own.
    let neighbour = Rig::new();
    neighbour.start(&["--", "sh", "-c", "(setsid sh -c 'echo > ready; exec sleep 1d' &); exec sleep 1d"]);
    neighbour.read_when_written("ready");
    let bystanders = [neighbour.programs(), vec![neighbour.supervisor()]].concat();

    let jobs: Vec<Job> = std::thread::scope(|scope| {
        let mut dice = Rng::with_seed(seed);
        let lanes: Vec<_> = (0..LANES)
            .map(|lane| {
                let mut dice = dice.fork();
                scope.spawn(move || {
                    let _witness = Witness(storm, seed);
                    let names = (lane..).step_by(LANES as usize).take_while(|_| !storm.is_over.load(Relaxed));
                    names.flat_map(|n| Scene::play(storm, format!("s{n}"), dice.fork())).collect::<Vec<_>>()
                })
            })
            .collect();
        faults::rage(storm, dice);
        lanes.into_iter().flat_map(|lane| lane.join().unwrap()).collect()
    });

    eventually("every run has ended", || rig.list().iter().all(|record| record["endedAt"].is_string()));
    let ends = check_records(storm, &jobs);
    rig.assert_no_programs();
    check_nothing_leaked(rig, descriptors_at_rest);
    for pid in bystanders {
        assert!(procs::is_alive(pid) && !procs::is_stopped(pid), "the bystander {pid} was hit");
    }
    let harm = storm.harm.lock().unwrap();
    println!("seed {seed}, {:.0?}", began.elapsed());
    println!("tasks {}: {ends:?}", ends.values().sum::<u64>());
    println!("faults {}: {:?}", harm.faults(), harm.counts);
    println!("supervisor kills {}", harm.supervisor_kills());
    println!("survivors, lost or doubled runs and results, untrue reasons, leaks, bystanders hit: 0");
}

/// Gives how many runs ended in each way.
fn check_records(storm: &Storm, jobs: &[Job]) -> BTreeMap<String, u64> {
    let mut records = HashMap::<String, Value>::new();
    for record in storm.rig.list() {
        if let Some(twin) = records.insert(record["description"].as_str().unwrap().into(), record) {
            panic!("two tasks were made of one start: {twin:#}");
        }
    }
    let (harm, mut ends) = (storm.harm.lock().unwrap(), BTreeMap::new());
    for job in jobs {
        let record = records.remove(&job.name);
        job.check(&storm.rig, record.as_ref(), &harm);
        if let Some(record) = record {
            *ends.entry(record["reason"].as_str().unwrap_or("completed").into()).or_default() += 1;
        }
    }
    assert!(records.is_empty(), "nobody started {records:?}");
    ends
}

fn check_nothing_leaked(rig: &Rig, descriptors_at_rest: usize) {
    const WARM_WORKERS: usize = 4;
    eventually("only warm workers are left", || rig.named(WORKER).len() <= WARM_WORKERS);
    // A link and a pidfd for each worker, and one socket for the nursery, which outlasts a killed one
    // until the next hire.
    let expected = || descriptors_at_rest + 2 * rig.named(WORKER).len() + 1;
    let supervisor = rig.supervisor();
    eventually("no descriptor is left over", || procs::open_descriptors(supervisor) <= expected());

    let gate = rig.gate("slots");
    (0..SLOTS).for_each(|_| drop(rig.start(&gate.command())));
    eventually("every slot can be used", || gate.starts() == SLOTS);
    gate.open();
    assert_eq!(rig.joined(&[]).len(), SLOTS);
    rig.assert_tidy();
}
