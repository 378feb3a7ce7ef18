//! The storm's load: each scene is one parent, in a session of its own, that sees its tasks through.

use std::sync::atomic::Ordering::Relaxed;

use fastrand::Rng;
use serde_json::Value;

use super::Storm;
use super::jobs::{Job, job_of};
use crate::harness::{Ran, procs};

pub struct Scene<'a> {
    storm: &'a Storm,
    session: String,
    dice: Rng,
    jobs: Vec<Job>,
}

/// What became of a call.
struct Call {
    ran: Ran,
    was_killed: bool,
}

impl<'a> Scene<'a> {
    pub fn play(storm: &'a Storm, session: String, dice: Rng) -> Vec<Job> {
        let mut scene = Self { storm, session, dice, jobs: Vec::new() };
        match scene.dice.u8(..8) {
            0 | 1 => scene.fan_out(),
            2 | 3 => scene.foreground(),
            4 | 5 => scene.batch(),
            6 => scene.stop(),
            _ => scene.end_turn(),
        }
        storm.tasks.fetch_add(scene.jobs.iter().filter(|job| job.is_accepted).count() as u64, Relaxed);
        scene.jobs
    }

    fn fan_out(&mut self) {
        self.start_some(false);
        let rivals = std::thread::scope(|scope| {
            [(); 2].map(|()| scope.spawn(|| self.call(JOIN, true))).map(|rival| rival.join().unwrap())
        });
        rivals.iter().for_each(|call| self.take_results(call));
        self.collect();
    }

    fn foreground(&mut self) {
        self.add_jobs(4, false);
        for index in 0..self.jobs.len() {
            let (passes_through, arguments) = (self.dice.bool(), self.jobs[index].arguments());
            let verb = if passes_through { &["run"][..] } else { &["run", "--json"] };
            let call = self.call(&with(verb, &arguments), true);
            let job = &mut self.jobs[index];
            job.owned_by(&call);
            if !passes_through {
                self.take_results(&call);
            } else if !call.was_killed {
                job.deliveries += 1;
                assert!(call.ran.code != 0 || call.ran.stdout.trim() == job.name, "{job:?} {:?}", call.ran);
            }
        }
        self.collect();
    }

    fn batch(&mut self) {
        self.add_jobs(24, false);
        let file = format!("{}.jsonl", self.session);
        self.storm.rig.write(&file, self.jobs.iter().map(Job::batch_line).collect::<String>());
        let at_once = self.dice.u8(1..8).to_string();
        let call = self.call(&["batch", "--json", "--jobs", &at_once, &file], true);
        self.jobs.iter_mut().for_each(|job| job.owned_by(&call));
        self.take_results(&call);
        self.collect();
    }

    fn stop(&mut self) {
        self.start_some(true);
        self.jobs.iter_mut().for_each(|job| job.cancelled_as = Some("stopped"));
        for record in self.insist(&["stop", "--all", "--json"]).json_lines() {
            self.hear_of(&record);
        }
        self.collect();
    }

    fn end_turn(&mut self) {
        self.start_some(true);
        self.jobs.iter_mut().for_each(|job| job.cancelled_as = Some("turn_ended"));
        self.insist(&["turn", "end"]);
        assert_fields!(self.insist(JOIN).json(), {"results": [], "pending": []});
    }

    fn add_jobs(&mut self, most: u32, may_hang: bool) {
        for n in 0..self.dice.u32(1..=most) {
            self.jobs.push(Job::new(format!("{}-{n}", self.session), may_hang, &mut self.dice));
        }
    }

    fn start_some(&mut self, may_hang: bool) {
        self.add_jobs(6, may_hang);
        for index in 0..self.jobs.len() {
            // The start of a killed caller may arrive after the stop that was meant for it.
            let call = self.call(&with(&["run", "--background"], &self.jobs[index].arguments()), !may_hang);
            self.jobs[index].is_accepted = !call.ran.stdout.is_empty();
        }
    }

    /// Joins until every accepted job's result has been written out. What a killed reader had
    /// claimed comes back only once its death is noticed.
    fn collect(&mut self) {
        crate::harness::eventually(&format!("every result of {} is delivered", self.session), || {
            let call = self.call(JOIN, true);
            self.take_results(&call);
            !call.was_killed
                && self
                    .jobs
                    .iter()
                    .all(|job| !job.is_accepted || job.deliveries + job.doubtful_deliveries > 0)
        });
    }

    /// Counts the results that a call has printed, as lines or as a join's list.
    fn take_results(&mut self, call: &Call) {
        let printed =
            serde_json::Deserializer::from_str(&call.ran.stdout).into_iter::<Value>().map_while(Result::ok);
        for record in printed.flat_map(|value| value["results"].as_array().cloned().unwrap_or(vec![value])) {
            let job = self.hear_of(&record);
            *(if call.was_killed { &mut job.doubtful_deliveries } else { &mut job.deliveries }) += 1;
            let text = record["result"]["text"].as_str().unwrap();
            assert!(record["status"] != "completed" || text.trim() == job.name, "{record:#}");
        }
    }

    /// Takes in a record that a caller was given as ended.
    fn hear_of(&mut self, record: &Value) -> &mut Job {
        let job = self.jobs.iter_mut().find(|job| record["description"] == job.name);
        let job = job.unwrap_or_else(|| panic!("{} was given {record:#}", self.session));
        let is_its = |pid: &i32| job_of(*pid).as_ref() == Some(&job.name);
        let survivors: Vec<_> =
            self.storm.rig.processes().into_iter().filter(is_its).map(procs::describe).collect();
        assert!(survivors.is_empty(), "{survivors:?} survived {record:#}");
        job.is_accepted = true;
        job.told.get_or_insert_with(|| record.clone());
        job
    }

    /// Calls until one is not killed.
    fn insist(&self, args: &[&str]) -> Ran {
        std::iter::repeat_with(|| self.call(args, true)).find(|call| !call.was_killed).unwrap().ran.ok()
    }

    fn call(&self, args: &[&str], may_be_hit: bool) -> Call {
        let child = self.storm.rig.spawn(&[&["--session", &self.session], args].concat());
        let pid = child.id() as i32;
        self.storm.clients.lock().unwrap().extend(may_be_hit.then_some(pid));
        let ran = Ran::of(child);
        self.storm.clients.lock().unwrap().retain(|&client| client != pid);
        assert!(![2, 75, 125].contains(&ran.code), "{args:?} of {} gave {ran:?}", self.session);
        Call { was_killed: ran.code == -1, ran }
    }
}

impl Job {
    fn owned_by(&mut self, call: &Call) {
        (self.is_accepted, self.cancelled_as) = (!call.was_killed, call.was_killed.then_some("owner_gone"));
    }
}

const JOIN: &[&str] = &["join", "--json", "--timeout", "50s"];

fn with<'a>(verb: &[&'a str], arguments: &'a [String]) -> Vec<&'a str> {
    verb.iter().copied().chain(arguments.iter().map(String::as_str)).collect()
}
