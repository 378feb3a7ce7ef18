//! Starting a task's program in its caller's world.
//!
//! `posix_spawn` cannot set limits or a umask, and `fork` copies page tables, so this is a `vfork`
//! with its own few steps.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString, c_char};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use nix::errno::Errno;
use nix::libc;
use nix::sched::{CloneFlags, clone};
use nix::sys::signal::SigSet;
use nix::unistd::{AccessFlags, Pid, access};
use subvisor_protocol::Bytes;
use subvisor_protocol::os::Inheritance;

/// What `execvp` searches where no `PATH` is set.
const DEFAULT_PATH: &[u8] = b"/usr/local/bin:/usr/bin:/bin";
const STACK_BYTES: usize = 64 << 10;
/// The child's, until its exec. On the heap it would make that grow and shrink for each task.
static mut STACK: [u8; STACK_BYTES] = [0; STACK_BYTES];
/// From here to `SIGRTMIN`, signals are libc's own, and its `posix_spawn` leaves them ignored.
const FIRST_REAL_TIME: i32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Stage {
    Setup,
    Folder,
    Program,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct SpawnError {
    pub stage: Stage,
    pub cause: Errno,
}

/// The pid of the new process, which leads its own group, so that its `kill 0` spares the worker.
/// A stream that is `None` stays the worker's, which is `/dev/null`.
pub(crate) fn spawn(
    argv: &[Bytes],
    env: &BTreeMap<&Bytes, &Bytes>,
    cwd: &Bytes,
    inheritance: &Inheritance,
    sandbox: &[OwnedFd],
    streams: [Option<BorrowedFd>; 3],
) -> Result<i32, SpawnError> {
    let at = |stage| move |cause| SpawnError { stage, cause };
    let text = |bytes: Vec<u8>| CString::new(bytes).map_err(|_| at(Stage::Setup)(Errno::EINVAL));
    let texts = |all: Vec<Vec<u8>>| all.into_iter().map(text).collect::<Result<Vec<_>, _>>();
    let program = argv.first().map_or(&[][..], |program| &program.0);
    let search = env.get(&Bytes::from("PATH")).map_or(DEFAULT_PATH, |path| &path.0);
    let candidates = texts(candidates(program, search))?;
    let argv = texts(argv.iter().map(|word| word.0.clone()).collect())?;
    let env = texts(env.iter().map(|(name, value)| [&name.0[..], b"=", &value.0].concat()).collect())?;
    let cwd = text(cwd.0.clone())?;
    let (argv, env) = (pointers(&argv), pointers(&env));

    // Until the exec this shares the worker's memory, so it must not allocate or unwind.
    let become_program = || -> Result<std::convert::Infallible, SpawnError> {
        for (target, stream) in (0..).zip(streams) {
            if let Some(stream) = stream {
                // SAFETY: the child has its own descriptor table.
                Errno::result(unsafe { libc::dup2(stream.as_raw_fd(), target) }).map_err(at(Stage::Setup))?;
            }
        }
        nix::unistd::chdir(cwd.as_c_str()).map_err(at(Stage::Folder))?;
        sandbox.iter().try_for_each(super::landlock::enter).map_err(at(Stage::Setup))?;
        inheritance.apply();
        let _ = nix::unistd::setpgid(Pid::from_raw(0), Pid::from_raw(0));
        super::daemon::IGNORED
            .into_iter()
            .chain(FIRST_REAL_TIME..libc::SIGRTMIN())
            .for_each(super::restore_default);
        SigSet::empty().thread_set_mask().map_err(at(Stage::Setup))?;
        let mut cause = Errno::ENOENT;
        for candidate in &candidates {
            // SAFETY: both lists end in a null pointer, and their strings outlive the call.
            unsafe { libc::execve(candidate.as_ptr(), argv.as_ptr(), env.as_ptr()) };
            match Errno::last() {
                Errno::ENOENT | Errno::ENOTDIR => {}
                // A folder on the PATH that is closed to this user does not make a program exist.
                Errno::EACCES
                    if !program.contains(&b'/')
                        && access(candidate.as_c_str(), AccessFlags::F_OK).is_err() => {}
                Errno::EACCES => cause = Errno::EACCES,
                other => return Err(at(Stage::Program)(other)),
            }
        }
        Err(at(Stage::Program)(cause))
    };
    let mut failure = None;
    let child = Box::new(|| {
        failure = become_program().err();
        127
    });
    let flags = CloneFlags::CLONE_VM | CloneFlags::CLONE_VFORK;
    let _raised = super::oom::raise();
    // SAFETY: the worker has one thread and no signal handlers, and stands still until the child has
    // called exec or ended. So the child alone uses the stack, and only a fraction of it.
    let pid = unsafe {
        let stack = std::slice::from_raw_parts_mut((&raw mut STACK).cast(), STACK_BYTES);
        clone(child, stack, flags, Some(libc::SIGCHLD))
    }
    .map_err(at(Stage::Setup))?;
    match failure {
        None => Ok(pid.as_raw()),
        Some(failure) => {
            let _ = nix::sys::wait::waitpid(pid, None);
            Err(failure)
        }
    }
}

/// The file that a task with this `PATH` would run as `program`.
pub fn find_program(program: impl AsRef<OsStr>, path: Option<&OsStr>) -> Option<PathBuf> {
    let files = candidates(program.as_ref().as_bytes(), path.map_or(DEFAULT_PATH, OsStr::as_bytes));
    let can_run = |file: &PathBuf| file.is_file() && access(file, AccessFlags::X_OK).is_ok();
    files.into_iter().map(|file| OsString::from_vec(file).into()).find(can_run)
}

fn candidates(program: &[u8], search: &[u8]) -> Vec<Vec<u8>> {
    if program.is_empty() || program.contains(&b'/') {
        return vec![program.into()];
    }
    let folders =
        search.split(|&byte| byte == b':').map(|folder| if folder.is_empty() { b"." } else { folder });
    folders.map(|folder| [folder, b"/", program].concat()).collect()
}

fn pointers(texts: &[CString]) -> Vec<*const c_char> {
    texts.iter().map(|text| text.as_ptr()).chain([std::ptr::null()]).collect()
}
