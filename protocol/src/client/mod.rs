//! The typed client. The command line is a thin user of it.

mod connect;
mod delivery;
mod hosting;
mod session;
mod survey;

mod watch;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use delivery::Delivery;
pub use session::{Session, Turn};
pub use survey::{Survey, Update};
pub use watch::Watch;

use crate::limits::Limits;
use crate::messages::*;
use crate::metrics::Metrics;
use crate::wire::Wire;
use crate::{Event, Home, Record, Result, RunId, SessionName, Task, TaskId, TaskSpec, World};
use connect::Line;

/// The reply's fields, if it is of the kind that the request calls for.
macro_rules! unpack {
    ($reply:expr, $pattern:pat => $value:expr) => {
        match $reply {
            $pattern => Ok($value),
            _ => Err($crate::Code::Unavailable.because("the supervisor gave a reply of the wrong kind")),
        }
    };
}
use unpack;

/// A cloneable handle on one home's supervisor. Calls may run concurrently. They start a
/// supervisor where there is none, and ride out its crashes and restarts.
#[derive(Clone)]
pub struct Client {
    home: Home,
    session: Option<SessionName>,
    binary: PathBuf,
    tool_call: Option<Duration>,
    may_start: bool,

    /// Connections with no call on them. A call that is dropped closes its own.
    idle: Arc<Mutex<Vec<Wire>>>,
}

impl Client {
    /// A client for the operator, who sees every task.
    pub fn new(home: Home) -> Self {
        Self {
            home,
            session: None,
            binary: "subvisor".into(),
            tool_call: None,
            may_start: true,
            idle: Arc::default(),
        }
    }

    /// Acts as this session, which sees only its own tasks.
    pub fn in_session(self, session: Option<SessionName>) -> Self {
        Self { session, ..self }
    }

    /// Starts supervisors from this file, not from `subvisor` on the `PATH`.
    pub fn with_binary(self, binary: impl Into<PathBuf>) -> Self {
        Self { binary: binary.into(), ..self }
    }

    /// Where no supervisor runs, calls fail as `unavailable` and start none.
    pub fn starting_none(self) -> Self {
        Self { may_start: false, ..self }
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    /// Starts a task in the background, in this process's folder and environment.
    pub async fn start(&self, spec: TaskSpec) -> Result<RunId> {
        Ok(self.start_with_warnings(spec).await?.0)
    }

    /// As [`Self::start`], with [`Watch::warnings`].
    pub async fn start_with_warnings(&self, spec: TaskSpec) -> Result<(RunId, Vec<String>)> {
        let watch = self.submit(vec![spec], false, None, Vec::new()).await?;
        Ok((watch.accepted()[0].run, watch.warnings().into()))
    }

    /// Runs a task to its end and takes delivery of its result. It stops if this process dies.
    pub async fn run(&self, spec: TaskSpec) -> Result<Task> {
        self.attend(spec, Vec::new()).await?.one().await
    }

    /// Starts a task that this process owns. A command copies its output to the first two of
    /// `streams`, which must be pipes, and reads from the third.
    pub async fn attend(&self, spec: TaskSpec, streams: Vec<OwnedFd>) -> Result<Watch> {
        self.submit(vec![spec], true, None, streams).await
    }

    /// Starts all of these tasks, owned by this process, or none of them.
    pub async fn batch(&self, specs: Vec<TaskSpec>, batch: Batch) -> Result<Watch> {
        self.submit(specs, true, Some(batch), Vec::new()).await
    }

    /// Refuses a batch that could never fit, before its tasks are built and sent.
    pub async fn check_room(&self, size: BatchSize) -> Result<()> {
        self.call(Request::CheckRoom(size)).await.map(drop)
    }

    async fn submit(
        &self,
        tasks: Vec<TaskSpec>,
        foreground: bool,
        batch: Option<Batch>,
        streams: Vec<OwnedFd>,
    ) -> Result<Watch> {
        let mut world = World::current()?;
        // One that is relative, or names another home, would take a nested call out of its task's limits.
        if let Some((_, home)) = world.env.iter_mut().find(|(name, _)| name.as_os_str() == Home::VARIABLE)
            && home.as_os_str() != self.home.root()
        {
            *home = self.home.root().to_owned().into();
        }
        let submission = Submission { world, tasks, foreground, batch, tool_call: self.tool_call };
        Watch::open(Line::new(self, streams), Request::Submit(submission.into()), Until::Delivered).await
    }

    /// Follows tasks without owning them.
    pub async fn watch(&self, targets: Vec<Target>, until: Until) -> Result<Watch> {
        Watch::open(self.line(), Request::Control(Control::Watch { targets, until }), until).await
    }

    /// Waits for one task to end, and takes delivery of its result.
    pub async fn wait(&self, target: impl Into<Target>) -> Result<Task> {
        self.watch(vec![target.into()], Until::Delivered).await?.one().await
    }

    /// Stops these tasks, or with `None` all that this client sees. The watch tells when they are gone.
    pub async fn stop(&self, targets: Option<Vec<TaskId>>, grace: Option<Duration>) -> Result<Watch> {
        Watch::open(self.line(), Request::Control(Control::Stop { targets, grace }), Until::Ended).await
    }

    /// Waits until the turn has results that nobody was given, and gives some of them. With none,
    /// the time is up or nothing is left to wait for; [`Delivery::pending`] says which.
    pub async fn join(&self, timeout: Option<Duration>) -> Result<Delivery> {
        Delivery::join(self.line(), timeout).await
    }

    /// Cancels the turn's unfinished tasks, and returns once that is stored.
    pub async fn end_turn(&self) -> Result<TurnEnd> {
        unpack!(self.control(Control::EndTurn).await?, Reply::TurnEnded(end) => end)
    }

    /// Ties this client's session to the life of this process. Inside a task it gives that task's
    /// session instead.
    pub async fn open_session(&self) -> Result<SessionName> {
        unpack!(self.control(Control::OpenSession).await?, Reply::Session(name) => name)
    }

    /// Cancels all of a session's tasks and forgets it.
    pub async fn end_session(&self, name: SessionName, owner_died: bool) -> Result<TurnEnd> {
        unpack!(self.control(Control::EndSession { name, owner_died }).await?, Reply::TurnEnded(end) => end)
    }

    pub async fn sessions(&self) -> Result<Vec<SessionInfo>> {
        unpack!(self.control(Control::Sessions).await?, Reply::Sessions(sessions) => sessions)
    }

    /// Gives a running agent a message.
    pub async fn send(&self, task: TaskId, text: String) -> Result<()> {
        self.control(Control::Send { task, text }).await.map(drop)
    }

    /// Changes these limits of a live task. Only the operator may.
    pub async fn set(&self, task: TaskId, limits: Limits) -> Result<()> {
        self.control(Control::Set { task, limits }).await.map(drop)
    }

    /// Follows all tasks that this client sees.
    pub fn survey(&self) -> Survey {
        Survey::new(self.line())
    }

    /// What the process trees of those of these tasks that have one use now.
    pub async fn sample(&self, tasks: Vec<TaskId>) -> Result<Vec<(TaskId, Load)>> {
        let reply = self.line().call_if_running(Request::Sample(tasks)).await?;
        reply.map_or(Ok(Vec::new()), |reply| unpack!(reply, Reply::Sampled(loads) => loads))
    }

    /// The id that `name` is, or is the only beginning of.
    pub async fn resolve(&self, name: &str) -> Result<TaskId> {
        match name.parse() {
            Ok(id) => Ok(id),
            Err(_) => unpack!(self.call(Request::Resolve(name.into())).await?, Reply::Resolved(id) => id),
        }
    }

    /// The latest run of each task, oldest task first.
    pub async fn list(&self, filter: Filter) -> Result<Vec<Record>> {
        let page = async |after| {
            let reply = self.call(Request::List { filter: filter.clone(), after }).await?;
            unpack!(reply, Reply::Listed { records, next } => (records, next))
        };
        let (mut all, mut next) = page(None).await?;
        while next.is_some() {
            let more;
            (more, next) = page(next).await?;
            all.extend(more);
        }
        Ok(all)
    }

    pub async fn show(&self, target: impl Into<Target>) -> Result<Detail> {
        unpack!(self.call(Request::Show(target.into())).await?, Reply::Detail(detail) => *detail)
    }

    /// One page of a stream, which may be shorter than was asked for.
    pub async fn output(&self, query: OutputQuery) -> Result<Page> {
        unpack!(self.call(Request::Output(query)).await?, Reply::Page(page) => page)
    }

    /// Some of the events after `after`. With `follow` it waits for one, while one can still come.
    pub async fn events(&self, task: Option<TaskId>, after: u64, follow: bool) -> Result<Vec<Event>> {
        let (request, mut line) = (Request::Events { task, after, follow }, self.line());
        let reply = if follow && task.is_none() {
            line.call_as_onlooker(request).await?
        } else {
            line.call(request).await?
        };
        line.put_back();
        unpack!(reply, Reply::Events(events) => events)
    }

    /// Does harm to a running task, for a crash test.
    pub async fn inject(&self, task: TaskId, fault: Fault) -> Result<()> {
        self.call(Request::Inject { task, fault }).await.map(drop)
    }

    /// `None` where no supervisor runs. It starts none.
    pub async fn status(&self) -> Result<Option<SupervisorStatus>> {
        let reply = self.line().call_if_running(Request::Control(Control::Status)).await?;
        reply.map(|reply| unpack!(reply, Reply::Status(status) => status)).transpose()
    }

    /// As [`Self::status`], for the figures of all sessions.
    pub async fn metrics(&self) -> Result<Option<Metrics>> {
        let reply = self.line().call_if_running(Request::Control(Control::Metrics)).await?;
        reply.map(|reply| unpack!(reply, Reply::Metrics(metrics) => metrics)).transpose()
    }

    /// Moves the supervisor to the binary at `path`, keeping its tasks.
    pub async fn restart(&self, path: PathBuf) -> Result<SupervisorStatus> {
        self.call(Request::Restart(path.into())).await?;
        unpack!(self.control(Control::Status).await?, Reply::Status(status) => status)
    }

    /// Stops every task, and returns when the supervisor has exited. False where none ran.
    pub async fn shutdown(&self) -> Result<bool> {
        self.line().shutdown().await
    }

    async fn control(&self, control: Control) -> Result<Reply> {
        self.call(Request::Control(control)).await
    }

    async fn call(&self, request: Request) -> Result<Reply> {
        let mut line = self.line();
        let reply = line.call(request).await?;
        line.put_back();
        Ok(reply)
    }

    fn line(&self) -> Line {
        Line::new(self, Vec::new())
    }
}
