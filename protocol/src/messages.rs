//! What a client and the supervisor say to each other: one [`Call`], then one [`Reply`].

use std::collections::BTreeSet;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::{Display, EnumString, VariantNames};

use crate::limits::Limits;
use crate::metrics::Metrics;
use crate::os::ProcessId;
use crate::{Bytes, CallId, Error, Event, Record, RunId, SessionName, Status, Task, TaskId};

pub use crate::submission::{Batch, BatchSize, Submission};
pub use crate::views::{
    Deadline, Detail, Load, Page, ProcessInfo, Revision, SessionInfo, SupervisorStatus, Vitals,
};

/// The most that a prompt, or a background command's stdin, may hold.
pub const MAX_INPUT_BYTES: usize = 32 << 20;
/// The most that one message to an agent may hold.
pub const MAX_MESSAGE_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Call {
    pub id: CallId,
    /// Set when a connection broke before the reply, so that the first copy may have been acted on.
    pub resent: bool,
    /// With none, the caller is the operator. A call from inside a task gets that task's session.
    pub session: Option<SessionName>,
    pub request: Request,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Request {
    /// Starts all of the tasks or none. In the foreground it also watches them.
    Submit(Box<Submission>),
    /// A request that the core decides on.
    Control(Control),
    /// The id that a prefix stands for.
    Resolve(String),
    List {
        filter: Filter,
        after: Option<TaskId>,
    },
    Show(Target),
    Output(OutputQuery),
    Events {
        task: Option<TaskId>,
        after: u64,
        follow: bool,
    },
    /// Waits until tasks have changed since `after`. With none, it gives the live and recent ones.
    Survey {
        after: Option<Revision>,
    },
    /// What the process trees of these tasks use now.
    Sample(Vec<TaskId>),
    Inject {
        task: TaskId,
        fault: Fault,
    },
    /// Go on as the program at this path, keeping all tasks.
    Restart(Bytes),
    /// Refused if a batch of this size could never fit.
    CheckRoom(BatchSize),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Control {
    /// Makes [`Control::Next`] on this connection report these runs.
    Watch {
        targets: Vec<Target>,
        until: Until,
    },
    /// Stops these tasks, or all of the caller's, and watches them.
    Stop {
        targets: Option<Vec<TaskId>>,
        grace: Option<Duration>,
    },
    /// Waits for watched runs. The reply is empty after the timeout.
    Next {
        timeout: Option<Duration>,
        most: u32,
    },
    /// Waits for results that the turn is owed. The reply is empty once none can come.
    Join {
        timeout: Option<Duration>,
    },
    /// The caller has written these results out.
    Acknowledge(Vec<RunId>),
    /// The caller has no room for these results, so they are offered again.
    GiveBack(Vec<RunId>),
    Send {
        task: TaskId,
        text: String,
    },
    /// Changes a live task's limits.
    Set {
        task: TaskId,
        limits: Limits,
    },
    EndTurn,
    /// Ends the turn if it is owed nothing, or its parent has ignored `maxJoinRounds` calls to join.
    /// Otherwise it waits until there is a result to collect, and counts as one such call.
    FinishTurn {
        timeout: Duration,
    },
    Standing,
    /// Opens the caller's session for as long as `host` lives and the session has a server, which
    /// the caller is.
    Serve {
        host: ProcessId,
        hosting: Hosting,
    },
    /// The host's name for the request that the turn answers.
    NoteRequest(String),
    /// The user has said something. Unless that belongs to the request which was noted, it ends the turn.
    BeginRequest(Option<String>),
    /// The first of these that is open: `thread`, the session of one of `hosts`, the caller's own.
    FindSession {
        thread: Option<SessionName>,
        hosts: Vec<ProcessId>,
    },
    /// Opens the caller's session, tied to the life of the calling process.
    OpenSession,
    EndSession {
        name: SessionName,
        owner_died: bool,
    },
    Sessions,
    Status,
    Metrics,
    /// Those of these results that their turn is no longer owed.
    Settled(Vec<RunId>),
}

/// How much of a host a session stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hosting {
    Whole,
    /// As `Whole`, unless another host has it, which then gets `busy`.
    Inherited,
    /// One of its conversations, which the host names in each call and hook event.
    Thread,
}

/// A run of a task; its latest where none is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    pub task: TaskId,
    pub run: Option<u32>,
}

impl From<TaskId> for Target {
    fn from(task: TaskId) -> Self {
        Self { task, run: None }
    }
}

impl From<RunId> for Target {
    fn from(id: RunId) -> Self {
        Self { task: id.task, run: Some(id.run) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Until {
    /// It has started, or ended.
    Running,
    /// It has ended. The result stays undelivered.
    Ended,
    /// It has ended, and the caller takes delivery if the task is of its session.
    Delivered,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Filter {
    /// Also tasks that ended more than `taskCleanupDelayMs` ago.
    pub history: bool,
    /// Any, where empty.
    pub statuses: Vec<Status>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutputQuery {
    pub target: Target,
    pub stderr: bool,
    pub offset: u64,
    pub max_bytes: u64,
    /// Wait until there is something past `offset`, or the run has ended.
    pub follow: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, Display, EnumString, VariantNames)]
#[strum(serialize_all = "kebab-case")]
pub enum Fault {
    Kill,
    KillWorker,
    Freeze,
    FreezeWorker,
    Thaw,
    Disconnect,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reply {
    Refused(Error),
    Done,
    /// One for each task of the submission, in order.
    Accepted(Vec<Accepted>),
    /// As `Accepted`, with what the caller should be told.
    Warned(Vec<Accepted>, Vec<String>),
    Watching(Vec<RunId>),
    Tasks(Vec<Task>),
    /// `pending` is what the turn still waits for; beside results, only the first of it.
    Joined {
        results: Vec<Task>,
        pending: Vec<TaskId>,
    },
    TurnEnded(TurnEnd),
    Standing(Standing),
    Session(SessionName),
    Sessions(Vec<SessionInfo>),
    Status(SupervisorStatus),
    Metrics(Metrics),
    Resolved(TaskId),
    /// In order of id. With `next`, ask again for what comes after it.
    Listed {
        records: Vec<Record>,
        next: Option<TaskId>,
    },
    Detail(Box<Detail>),
    Page(Page),
    Events(Vec<Event>),
    Surveyed(Vec<Vitals>, Revision),
    Sampled(Vec<(TaskId, Load)>),
    Settled(BTreeSet<RunId>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Accepted {
    pub run: RunId,
    /// False where a key named a task that already existed.
    pub fresh: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TurnEnd {
    /// The turn that ended.
    pub turn: u64,
    pub cancelled: Vec<TaskId>,
}

/// What a session still has coming.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Standing {
    pub turn: u64,
    /// Results of the turn that no reader has.
    pub ready: Vec<RunId>,
    /// The turn's unfinished runs.
    pub awaited: Vec<RunId>,
    /// Unfinished runs of scope `session`.
    pub lasting: Vec<RunId>,
}

/// What came of an attempt to finish a turn.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finish {
    Ended(TurnEnd),
    MustJoin(Standing),
}
