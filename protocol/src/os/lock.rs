//! Record locks. Unlike `flock`, one can be asked about without being taken, and a child does not
//! inherit it, while `exec` keeps it.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;

const WHOLE_FILE: libc::flock =
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: libc::SEEK_SET as _, l_start: 0, l_len: 0, l_pid: 0 };

/// The file that holds the lock while it is open, or `None` where another process has it.
pub fn take(path: &Path) -> io::Result<Option<File>> {
    let file = File::options().append(true).create(true).mode(0o600).open(path)?;
    match fcntl(&file, FcntlArg::F_SETLK(&WHOLE_FILE)) {
        Ok(_) => Ok(Some(file)),
        Err(Errno::EAGAIN | Errno::EACCES) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// The pid that holds the lock. The holder must not ask: closing the file would release it.
pub fn holder(path: &Path) -> Option<i32> {
    let mut lock = WHOLE_FILE;
    fcntl(File::open(path).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
    (lock.l_type != libc::F_UNLCK as libc::c_short).then_some(lock.l_pid)
}
