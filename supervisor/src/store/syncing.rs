//! Getting commits onto the disk behind the store's back, so that none of them waits for it.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rusqlite::Connection;

/// A commit is on the disk this long after it was made, plus the time that the sync takes.
const DELAY: Duration = Duration::from_millis(250);
/// The commit after a checkpoint begins the log anew, which costs it a sync. So they are rare.
const CHECKPOINT_PAGES: i64 = 2000;

pub struct Syncer {
    written: mpsc::SyncSender<()>,
    /// Dropped to end the thread's wait.
    open: mpsc::Sender<()>,
    thread: JoinHandle<()>,
}

impl Syncer {
    pub fn spawn(database: PathBuf) -> io::Result<Self> {
        let db = Connection::open(&database).map_err(io::Error::other)?;
        // This opens its files now, while there are descriptors to be had.
        pages_to_copy(&db).map_err(io::Error::other)?;
        // SQLite keeps the log beside a link's target, for as long as a connection is open. It locks
        // only the other two files, so closing this one gives up no lock.
        let mut log = fs::canonicalize(&database)?.into_os_string();
        log.push("-wal");
        let log = File::open(log)?;
        let (written, unsynced) = mpsc::sync_channel(1);
        let (open, closed) = mpsc::channel();
        let thread = thread::Builder::new().name("sync".into()).spawn(move || {
            while unsynced.recv().is_ok() {
                let is_closing = closed.recv_timeout(DELAY) != Err(RecvTimeoutError::Timeout);
                let _ = unsynced.try_recv();
                match log.sync_data() {
                    // Where this fails, the store's own checkpoint is still to come.
                    Ok(())
                        if !is_closing && pages_to_copy(&db).is_ok_and(|pages| pages >= CHECKPOINT_PAGES) =>
                    {
                        let _ = db.execute_batch("PRAGMA wal_checkpoint(PASSIVE)");
                    }
                    Ok(()) => {}
                    Err(error) => tracing::warn!(%error, "cannot sync the store"),
                }
            }
        })?;
        let syncer = Self { written, open, thread };
        // A supervisor that was killed may have left its last commits unsynced.
        syncer.note_write();
        Ok(syncer)
    }

    pub fn note_write(&self) {
        let _ = self.written.try_send(());
    }

    /// Syncs what is left. Closing the store's connection does not, while another program has one.
    pub fn close(self) {
        drop((self.written, self.open));
        let _ = self.thread.join();
    }
}

/// The log's length, unless all of it is in the database already.
fn pages_to_copy(db: &Connection) -> rusqlite::Result<i64> {
    let (logged, copied): (i64, i64) =
        db.query_row("PRAGMA wal_checkpoint(NOOP)", [], |row| Ok((row.get(1)?, row.get(2)?)))?;
    Ok(if copied < logged { logged } else { 0 })
}
