//! Planning a submission, spooling it where it cannot start at once, and handing it to the core.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use subvisor_protocol::job::{Launch, Source, SpoolId, Spooled};
use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::{Batch, BatchSize, Reply, Submission};
use subvisor_protocol::{Bytes, Code, Home, Result, SessionName, TaskId, TaskSpec, Work, World, os};
use subvisor_worker::{crash_point, spool};

use super::reads::{blocking, find};
use crate::config::Config;
use crate::core::{Admission, Answer, Ask, Caller, Context, Draft, Entry};
use crate::driver::Handle;
use crate::planning::{Planned, Planner, check_could_fit};
use crate::worktree::Errand;

/// A job up to this size is in its worker's socket after one write. A larger one might be half sent
/// when a crash comes, with the store already naming that worker, so it goes through the spool.
const MAX_INLINE_BYTES: usize = 64 << 10;

pub async fn check_room(handle: &Handle, session: SessionName, size: BatchSize) -> Result<()> {
    let config = handle.config().await?;
    let count_keys = handle.store.read(move |store| store.count_keys(&session));
    check_could_fit(&config.settings.limits, size, count_keys).await
}

pub async fn submit(
    handle: &Handle,
    caller: Caller,
    submission: Submission,
    frame_bytes: usize,
    streams: Vec<OwnedFd>,
) -> Result<Reply> {
    crash_point!("after-accepting");
    let config = handle.config().await?;
    check_shape(&submission, !streams.is_empty())?;
    let Submission { world, tasks, foreground, batch, tool_call } = submission;
    let earlier = match continued(&tasks) {
        Some(task) => Some(find(handle, &caller, task.into()).await?.row.entry),
        None => None,
    };
    let (session, mut context) = find_session(handle, caller.clone(), earlier.as_ref()).await;
    context.awaited_for = tool_call.filter(|_| foreground);
    if let Some(batch) = &batch {
        if batch.max_cost.is_some() {
            context.caps.push(Key::MaxCostUsd);
        }
        let size = BatchSize::of(batch.jobs, tasks.iter().map(|spec| spec.key.as_ref()));
        check_room(handle, session.clone(), size).await?;
    }

    // An agent may be tried again and a batch must wait, so only a lone command can skip the spool.
    let may_be_inline = is_lone_command(&tasks) && !tasks[0].worktree && frame_bytes <= MAX_INLINE_BYTES;
    let drafting =
        Drafting { config, home: handle.home.clone(), world, context, batch: batch.clone(), earlier };
    let drafts = if may_be_inline {
        drafting.inline(tasks)?
    } else {
        blocking(move || drafting.spooled(tasks)).await?
    };

    let is_tool_call = tool_call.is_some();
    admit(handle, caller, Box::new(Admission { session, drafts, foreground, is_tool_call, batch, streams }))
        .await
}

fn check_shape(submission: &Submission, has_streams: bool) -> Result<()> {
    let Submission { tasks, foreground, batch, .. } = submission;
    let may_have_streams = *foreground && is_lone_command(tasks);
    if (continued(tasks).is_some() && tasks.len() > 1) || (has_streams && !may_have_streams) {
        return Err(Code::InvalidInput
            .because("a continuation, or a foreground command with streams, must come alone"));
    }
    if batch.as_ref().is_some_and(|batch| batch.jobs == Some(0)) {
        return Err(Code::InvalidInput.because("a batch needs 1 job or more"));
    }
    Ok(())
}

fn is_lone_command(tasks: &[TaskSpec]) -> bool {
    matches!(tasks, [only] if matches!(only.work, Work::Command { .. }))
}

fn continued(tasks: &[TaskSpec]) -> Option<TaskId> {
    tasks.iter().find_map(|spec| if let Work::Continue { task, .. } = spec.work { Some(task) } else { None })
}

/// The session that the tasks will belong to, and the bounds that hold there.
async fn find_session(handle: &Handle, caller: Caller, earlier: Option<&Entry>) -> (SessionName, Context) {
    let earlier = earlier.map(|earlier| earlier.record.session.clone());
    handle
        .inspect(move |core| {
            let session = match earlier {
                Some(earlier) => core.session_to_continue(&caller, &earlier),
                None => caller.own_session(),
            };
            let context = core.context(&session);
            (session, context)
        })
        .await
}

/// All that planning needs, owned, so that it can move to a thread that may block.
struct Drafting {
    config: Arc<Config>,
    home: Arc<Home>,
    world: World,
    context: Context,
    batch: Option<Batch>,
    /// The latest run of a task that is being continued.
    earlier: Option<Entry>,
}

impl Drafting {
    /// For a lone command that asks git nothing. It does not block.
    fn inline(self, tasks: Vec<TaskSpec>) -> Result<Vec<Draft>> {
        let only = self.plan(tasks)?.remove(0);
        Ok(vec![only.into_draft(|launch| Source::Inline((self.world, launch).into()))])
    }

    fn spooled(self, tasks: Vec<TaskSpec>) -> Result<Vec<Draft>> {
        let planned = self.plan(tasks)?;
        let places = write_spool(&self.home, &self.world, planned.iter().map(|each| &each.launch))?;
        let placed = planned.into_iter().zip(places);
        Ok(placed.map(|(each, place)| each.into_draft(|_| Source::Spooled(place))).collect())
    }

    fn plan(&self, tasks: Vec<TaskSpec>) -> Result<Vec<Planned>> {
        let Self { config, home, world, context, batch, earlier } = self;
        // Once for each folder, so that all of a batch start from one commit.
        let found = RefCell::new(BTreeMap::<Bytes, Result<_>>::new());
        let find_checkout = |folder: &Bytes| {
            let ask =
                || tokio::runtime::Handle::current().block_on(Errand::Find(folder.clone()).run(Some(world)));
            found.borrow_mut().entry(folder.clone()).or_insert_with(ask).clone()
        };
        let planner = Planner { config, world, context, home, find_checkout: &find_checkout };
        planner.plan_all(tasks, batch.as_ref(), earlier.as_ref())
    }
}

/// Asks the core, and once more with the drafts spooled if they cannot start at once.
async fn admit(handle: &Handle, caller: Caller, mut admission: Box<Admission>) -> Result<Reply> {
    let warnings: BTreeSet<_> = admission.drafts.iter().flat_map(|draft| draft.warnings.clone()).collect();
    loop {
        admission = match handle.ask(caller.clone(), Ask::Admit(admission)).await {
            Answer::Reply(Reply::Accepted(accepted))
                if !warnings.is_empty() && accepted.iter().any(|each| each.fresh) =>
            {
                return Ok(Reply::Warned(accepted, warnings.into_iter().collect()));
            }
            Answer::Reply(reply) => return Ok(reply),
            Answer::SpoolFirst(admission) => {
                let home = handle.home.clone();
                blocking(move || move_to_spool(&home, admission)).await?
            }
        };
    }
}

fn move_to_spool(home: &Home, mut admission: Box<Admission>) -> Result<Box<Admission>> {
    for draft in &mut admission.drafts {
        if let Source::Inline(parts) = &draft.source {
            let (world, launch) = &**parts;
            draft.source = Source::Spooled(write_spool(home, world, [launch])?[0]);
        }
    }
    Ok(admission)
}

fn write_spool<'a>(
    home: &Home,
    world: &World,
    launches: impl IntoIterator<Item = &'a Launch>,
) -> Result<Vec<Spooled>> {
    let id = SpoolId(os::random());
    let places = spool::write(home, id, world, launches);
    crash_point!("after-spooling");
    if !places.as_ref().is_ok_and(|places| !places.is_empty()) {
        let _ = std::fs::remove_file(home.spool(id));
    }
    places.map_err(|error| {
        let folder = home.spools();
        Code::Storage.because(format!(
            "cannot write in {}: {error}; check that its disk has room and can be written",
            folder.display()
        ))
    })
}
