//! The store's own thread, so that a slow disk holds up no signal.

use std::io;
use std::sync::mpsc;
use std::thread;

use subvisor_protocol::Result;
use tokio::sync::oneshot;

use super::Store;
use super::syncing::Syncer;

enum Job {
    Run(Box<dyn FnOnce(&mut Store) + Send>),
    Close(oneshot::Sender<()>),
}

/// Jobs run in the order in which they were given.
#[derive(Clone)]
pub struct StoreHandle(mpsc::Sender<Job>);

impl StoreHandle {
    pub fn spawn(mut store: Store) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        let syncer = Syncer::spawn(store.home.database())?;
        thread::Builder::new().name("store".into()).spawn(move || {
            for job in queue {
                let before = store.db.total_changes();
                match job {
                    Job::Run(job) => job(&mut store),
                    Job::Close(done) => {
                        syncer.close();
                        drop(store);
                        return drop(done);
                    }
                }
                if store.db.total_changes() != before {
                    syncer.note_write();
                }
            }
        })?;
        Ok(Self(jobs))
    }

    pub fn post(&self, job: impl FnOnce(&mut Store) + Send + 'static) {
        let _ = self.0.send(Job::Run(Box::new(job)));
    }

    pub async fn read<T: Send + 'static>(
        &self,
        job: impl FnOnce(&mut Store) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (done, value) = oneshot::channel();
        self.post(move |store| {
            let _ = done.send(job(store));
        });
        match value.await {
            Ok(value) => value,
            // The store is closed. The client will ask the next supervisor.
            Err(_) => std::future::pending().await,
        }
    }

    /// Finishes the jobs that were given, and leaves the database whole on the disk.
    pub async fn close(&self) {
        let (done, closed) = oneshot::channel();
        let _ = self.0.send(Job::Close(done));
        let _ = closed.await;
    }
}
