//! All that goes into the core, and all that comes out.

use std::os::fd::OwnedFd;

use subvisor_protocol::job::{AttemptId, Ending, Order, Report, Source, SpoolId, Spooled, WorkerId};
use subvisor_protocol::limits::Limits;
use subvisor_protocol::messages::{Batch, Control, Reply, Target};
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{CallId, EventKind, Result, RunId, Scope, SessionName, Task, TaskId, Worktree};

use super::{BatchState, Debt, Entry, Plan, SessionState, Settings};

/// One reply holds results up to this size, and always at least one.
pub const MAX_REPLY_BYTES: usize = 8 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ConnId(pub u64);

pub enum Input {
    /// Gets one [`Effect::Answer`], unless the connection hangs up first.
    Ask(Caller, Ask),
    HungUp(ConnId),
    /// These and [`Input::Committed`] must arrive in the order in which the store did them. A task
    /// that is not in memory by then is therefore among the rows.
    Recalled(ConnId, Result<Vec<Row>>),
    /// A new worker, or why there is none.
    Hired(Result<WorkerId, String>),
    Rejoined(WorkerId, Option<AttemptId>),
    Unlinked(WorkerId),
    Report(WorkerId, Box<Report>),
    Ended(WorkerId, Box<Ending>),
    Exited(ProcessId),
    Buried(WorkerId, Box<Remains>),
    Furnished(RunId, Result<()>),
    Tidied(RunId),
    Committed(Result<()>),
    Pruned(Pruned),
    Configured(Settings),
    Shutdown,
    Tick,
}

#[derive(Debug)]
pub enum Effect {
    Answer(ConnId, Answer),
    /// Start a worker.
    Hire,
    /// Lost where the worker has no link.
    Order(WorkerId, Order, Vec<OwnedFd>),
    Watch(ProcessId),
    /// Kill a worker and its tree, and collect what it left.
    Bury(Grave),
    MakeWorktree(Box<Workspace>),
    /// Give up making it, and remove it if nothing in it has changed.
    TidyWorktree(Box<Workspace>),
    RemoveScratch(RunId),
    /// All or nothing. There is one at a time.
    Commit(Box<Changes>),
    Recall(ConnId, Query),
    Prune(Prune),
    Exit,
}

#[derive(Clone, Debug)]
pub struct Caller {
    pub conn: ConnId,
    pub call: CallId,
    pub resent: bool,
    /// `None` for one in an outer pid namespace.
    pub process: Option<ProcessId>,
    /// `None` for the operator.
    pub session: Option<SessionName>,
    /// The task that it runs in.
    pub inside: Option<TaskId>,
}

impl Caller {
    /// Where its new tasks go.
    pub fn own_session(&self) -> SessionName {
        self.session.clone().unwrap_or_default()
    }

    pub fn sees(&self, session: &SessionName) -> bool {
        self.session.as_ref().is_none_or(|own| own == session)
    }
}

#[derive(Debug)]
pub enum Ask {
    Admit(Box<Admission>),
    /// With the streams of a foreground caller that is back after a crash.
    Control(Control, Vec<OwnedFd>),
    /// Answered when the task's output is no longer this many bytes, or it has ended.
    Output(TaskId, u64),
}

#[derive(Debug)]
pub enum Answer {
    Reply(Reply),
    /// The task cannot start at once, so it must be spooled and asked for again.
    SpoolFirst(Box<Admission>),
}

#[derive(Debug)]
pub struct Admission {
    pub session: SessionName,
    pub drafts: Vec<Draft>,
    pub foreground: bool,
    pub is_tool_call: bool,
    pub batch: Option<Batch>,
    pub streams: Vec<OwnedFd>,
}

/// A task that is checked and resolved, and only needs room.
#[derive(Debug)]
pub struct Draft {
    /// The run that this one follows.
    pub continues: Option<RunId>,
    pub description: String,
    pub key: Option<String>,
    pub cwd: String,
    pub scope: Scope,
    pub plan: Plan,
    pub source: Source,
    pub warnings: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct Query {
    pub targets: Vec<Target>,
    /// Only for as many targets as fit into [`MAX_REPLY_BYTES`], and one more.
    pub with_results: bool,
    /// The runs that this call started.
    pub call: Option<CallId>,
    /// For each, the newest task with that key whose latest run completed.
    pub keys: Vec<(SessionName, String)>,
}

/// One run as the store has it.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub entry: Entry,
    pub result: Option<subvisor_protocol::TaskResult>,
}

impl From<Row> for Task {
    fn from(row: Row) -> Self {
        Self { record: row.entry.record, result: row.result }
    }
}

/// `None` in a pair removes what its key names.
#[derive(Debug, Default)]
pub struct Changes {
    pub rows: Vec<Row>,
    pub events: Vec<(Timestamp, RunId, EventKind)>,
    pub debts: Vec<(RunId, Option<Debt>)>,
    /// Where a session is given, only a run of that session is marked.
    pub delivered: Vec<(RunId, Option<SessionName>)>,
    pub sessions: Vec<(SessionName, Option<SessionState>)>,
    pub batches: Vec<(CallId, Option<BatchState>)>,
    /// To be deleted even if the commit fails, as they hold secrets.
    pub spent_spools: Vec<SpoolId>,
    /// Lines to be blanked likewise, in spools that are still in use.
    pub spent_lines: Vec<Spooled>,
    /// Workers whose end files may go once the commit holds.
    pub buried: Vec<WorkerId>,
}

/// What a new core starts from.
#[derive(Clone, Debug)]
pub struct Stored {
    pub first_id: TaskId,
    pub next_id: TaskId,
    pub unfinished: Vec<Entry>,
    pub debts: Vec<(RunId, Debt)>,
    pub sessions: Vec<(SessionName, SessionState)>,
    pub batches: Vec<(CallId, BatchState)>,
    /// The machine has restarted, so no stored process or tick means anything any more.
    pub rebooted: bool,
}

#[derive(Clone, Debug)]
pub struct Workspace {
    pub run: RunId,
    pub worktree: Worktree,
    pub subfolder: String,
    /// It holds the caller's environment, which git needs.
    pub spool: Option<Spooled>,
}

#[derive(Clone, Debug)]
pub struct Grave {
    pub worker: WorkerId,
    pub program: Option<ProcessId>,
    pub attempt: AttemptId,
    pub limits: Limits,
    /// False after a restart of the machine, when nothing may be signalled.
    pub sweep: bool,
}

#[derive(Clone, Debug)]
pub enum Remains {
    /// The worker saw the attempt to its end.
    EndFile(Ending),
    /// Only the output and the survivors are known.
    Salvage(Ending),
}

#[derive(Clone, Debug)]
pub struct Prune {
    pub ended_before: Option<Timestamp>,
    pub max_bytes: u64,
    /// Tasks that somebody is about to read.
    pub keep: Vec<TaskId>,
}

#[derive(Clone, Debug, Default)]
pub struct Pruned {
    pub removed: Vec<RunId>,
    /// When the oldest task that is left ended.
    pub oldest: Option<Timestamp>,
    /// It stopped early, so as not to hold up commits.
    pub unfinished: bool,
}
