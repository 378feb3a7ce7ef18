//! The true reason for each way in which a program can end, or fail to begin.

use std::path::Path;

use nix::errno::Errno;
use nix::sys::signal::Signal;
use subvisor_protocol::job::{Ending, Report, Tally, Verdict};
use subvisor_protocol::text::quote;
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{Bytes, Reason};

use crate::os::{Change, SpawnError, Stage};

/// A program that could not start, with the exit code that a shell would give.
pub(crate) struct Refusal {
    pub exit_code: i32,
    pub message: String,
}

impl Refusal {
    pub(crate) fn cannot_start(why: impl std::fmt::Display) -> Self {
        Self { exit_code: 126, message: format!("Cannot start the program: {why}.") }
    }

    pub(crate) fn of_spawn(error: SpawnError, program: &Bytes, cwd: &Bytes) -> Self {
        let (name, cause) = (quote(&program.lossy()), error.cause.desc());
        let is_path = program.0.contains(&b'/');
        let exists = is_path && Path::new(cwd.as_os_str()).join(program.as_os_str()).exists();
        let needs_shell = program.0.iter().any(|byte| b" =".contains(byte))
            || matches!(&program.0[..], b"cd" | b"export" | b"source" | b"exit");
        let (exit_code, message) = match (error.stage, error.cause) {
            (Stage::Setup, _) => return Self::cannot_start(cause),
            (Stage::Folder, _) => (126, format!("Cannot enter the folder {}: {cause}.", quote(&cwd.lossy()))),
            (Stage::Program, Errno::ENOENT) if exists => (
                126,
                format!("Cannot run {name}: its interpreter is missing; check its #! line and line endings."),
            ),
            (Stage::Program, Errno::ENOENT) if needs_shell => (
                127,
                format!(
                    "There is no program {name}; no shell is used, so for a command line run `sh -c '…'`."
                ),
            ),
            (Stage::Program, Errno::ENOENT) if is_path => (127, format!("There is no program {name}.")),
            (Stage::Program, Errno::ENOENT) => (127, format!("There is no program {name} on the PATH.")),
            (Stage::Program, Errno::ENOEXEC) => (
                126,
                format!("Cannot run {name}: it is not a program for this machine; a script needs a #! line."),
            ),
            (Stage::Program, Errno::EACCES) => (
                126,
                format!("Cannot run {name}: permission denied; it must be a file with execute permission."),
            ),
            (Stage::Program, _) => (126, format!("Cannot run {name}: {cause}.")),
        };
        Self { exit_code, message }
    }
}

/// The ending of a job whose program never ran: it was refused, or nobody said go.
pub(crate) fn unstarted(tally: Tally, refusal: Option<Refusal>) -> Ending {
    Ending {
        report: Report { tally, ..Report::default() },
        untouched: refusal.is_none(),
        exit_code: refusal.as_ref().map(|refusal| refusal.exit_code),
        failure: refusal.map(|refusal| Reason::SpawnFailed.because(refusal.message)),
        ended_at: Some(Timestamp::now()),
        reusable: true,
        ..Ending::default()
    }
}

pub(crate) fn of_command(end: Option<Change>) -> Option<Verdict> {
    let reason = match end {
        Some(Change::Exited(0)) => return None,
        Some(Change::Exited(_)) => Reason::Exit,
        _ => Reason::Crashed,
    };
    Some(reason.because(format!("The program {}.", describe(end))))
}

/// For an agent that neither answered nor reported an error.
pub(crate) fn of_speechless_agent(end: Option<Change>) -> Verdict {
    Reason::Crashed.because(format!("The agent {} and gave no answer.", describe(end)))
}

/// An agent whose stdout is its answer can report an error only by its exit code.
pub(crate) fn of_plain_agent(end: Option<Change>, answered: bool) -> Option<Verdict> {
    match end {
        Some(Change::Exited(0)) if answered => None,
        Some(Change::Exited(1..)) => {
            Some(Reason::AgentError.because(format!("The agent {}.", describe(end))))
        }
        _ => Some(of_speechless_agent(end)),
    }
}

pub(crate) fn describe(end: Option<Change>) -> String {
    match end {
        Some(Change::Exited(code)) => format!("exited with code {code}"),
        Some(Change::Killed(number)) => match Signal::try_from(number) {
            Ok(signal) => format!("was killed by signal {number} ({signal})"),
            Err(_) => format!("was killed by signal {number}"),
        },
        _ => "could not be killed".into(),
    }
}
