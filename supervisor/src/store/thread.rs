//! The store's own thread, so that a slow disk holds up no signal, and the one that syncs behind it.

use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use subvisor_protocol::Result;
use tokio::sync::oneshot;

use super::Store;

/// A commit is on the disk this long after it was made, plus the time that the sync takes.
const SYNC_DELAY: Duration = Duration::from_millis(250);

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
        let (written, unsynced) = mpsc::sync_channel(1);
        // A supervisor that was killed may have left its last commits unsynced.
        let _ = written.try_send(());
        let journal = store.home.database().with_extension("db-wal");
        thread::Builder::new().name("sync".into()).spawn(move || sync(&journal, &unsynced))?;
        thread::Builder::new().name("store".into()).spawn(move || {
            for job in queue {
                let before = store.db.total_changes();
                match job {
                    Job::Run(job) => job(&mut store),
                    Job::Close(done) => {
                        drop(store);
                        return drop(done);
                    }
                }
                if store.db.total_changes() != before {
                    let _ = written.try_send(());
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
        self.post(move |store| drop(done.send(job(store))));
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

/// Syncs the write-ahead log itself. A checkpoint would too, but it would hold up commits.
fn sync(journal: &Path, unsynced: &mpsc::Receiver<()>) {
    while unsynced.recv().is_ok() {
        thread::sleep(SYNC_DELAY);
        let _ = unsynced.try_recv();
        match File::open(journal).and_then(|file| file.sync_data()) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => {
                tracing::warn!(%error, "cannot sync the store")
            }
            _ => {}
        }
    }
}
