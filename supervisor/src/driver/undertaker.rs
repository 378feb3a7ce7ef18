//! A thread that kills the trees of dead or frozen workers, and collects what they left.

use std::io;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use subvisor_protocol::job::Ending;
use subvisor_worker::remains::{self, KILL_PATIENCE, Sweep};

use super::Handle;
use crate::core::{Grave, Input, Remains};

pub struct Undertaker(mpsc::Sender<Grave>);

impl Undertaker {
    pub fn spawn(handle: Handle) -> io::Result<Self> {
        let (graves, orders) = mpsc::channel();
        std::thread::Builder::new().name("undertaker".into()).spawn(move || work(&handle, &orders))?;
        Ok(Self(graves))
    }

    pub fn bury(&self, grave: Grave) {
        tracing::info!(task = %grave.attempt.run.task, worker = grave.worker.process.pid, "the worker is gone");
        let _ = self.0.send(grave);
    }
}

fn work(handle: &Handle, orders: &mpsc::Receiver<Grave>) {
    let (mut sweep, mut open) = (Sweep::default(), Vec::<(Grave, Instant)>::new());
    loop {
        let first = match open.iter().map(|(_, since)| since.elapsed()).min() {
            // What SIGKILL has not ended at once is looked at less and less often.
            Some(age) => orders.recv_timeout((age / 4).max(Duration::from_micros(200))).ok(),
            None => match orders.recv() {
                Ok(grave) => Some(grave),
                Err(_) => return,
            },
        };
        for grave in first.into_iter().chain(orders.try_iter()) {
            if grave.sweep {
                sweep.add(grave.worker, grave.program);
            }
            open.push((grave, Instant::now()));
        }
        sweep.round();
        let is_done = |(grave, since): &mut (Grave, Instant)| {
            sweep.alive(grave.worker).is_empty() || since.elapsed() > KILL_PATIENCE
        };
        for (grave, _) in open.extract_if(.., is_done).collect::<Vec<_>>() {
            let survivors = sweep.alive(grave.worker);
            sweep.remove(grave.worker);
            let remains = match remains::end_file(&handle.home, grave.worker, grave.attempt) {
                Some(ending) => Remains::EndFile(ending),
                None => Remains::Salvage(Ending {
                    survivors,
                    ..remains::salvage(&handle.home, grave.attempt.run, &grave.limits)
                }),
            };
            handle.input(Input::Buried(grave.worker, remains.into()));
        }
    }
}
