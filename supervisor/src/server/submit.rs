//! Planning a submission, spooling it where it cannot start at once, and handing it to the core.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;

use subvisor_protocol::job::{Launch, Source, SpoolId, Spooled};
use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::{BatchSize, Reply, Submission};
use subvisor_protocol::{Bytes, Code, Home, Result, SessionName, Work, World, os};
use subvisor_worker::{crash_point, spool};

use super::reads::{blocking, find};
use crate::core::{Admission, Answer, Ask, Caller};
use crate::driver::Handle;
use crate::planning::{Planner, check_could_fit};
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
    let Submission { world, tasks, foreground, batch, tool_call } = submission;
    let config = handle.config().await?;
    let is_lone_command = matches!(&tasks[..], [only] if matches!(only.work, Work::Command { .. }));
    let continued = tasks
        .iter()
        .find_map(|spec| if let Work::Continue { task, .. } = spec.work { Some(task) } else { None });
    if (continued.is_some() && tasks.len() > 1) || !(streams.is_empty() || is_lone_command && foreground) {
        return Err(Code::InvalidInput
            .because("a continuation, or a foreground command with streams, must come alone"));
    }
    if batch.as_ref().is_some_and(|batch| batch.jobs == Some(0)) {
        return Err(Code::InvalidInput.because("a batch needs 1 job or more"));
    }
    let earlier = match continued {
        Some(task) => Some(find(handle, &caller, task.into()).await?.row.entry),
        None => None,
    };
    let (asker, earlier_session) =
        (caller.clone(), earlier.as_ref().map(|earlier| earlier.record.session.clone()));
    let (session, mut context) = handle
        .inspect(move |core| {
            let session = earlier_session
                .map_or_else(|| asker.own_session(), |earlier| core.session_to_continue(&asker, &earlier));
            (session.clone(), core.context(&session))
        })
        .await;
    context.caps.extend(batch.as_ref().and_then(|batch| batch.max_cost).map(|_| Key::MaxCostUsd));
    context.awaited_for = tool_call.filter(|_| foreground);
    if let Some(batch) = &batch {
        let size = BatchSize::of(batch.jobs, tasks.iter().map(|spec| spec.key.as_ref()));
        check_room(handle, session.clone(), size).await?;
    }

    let (home, own_batch) = (handle.home.clone(), batch.clone());
    let (own_home, asks_git) = (home.clone(), tasks.iter().any(|spec| spec.worktree));
    let plan = move || {
        // Once for each folder, so that all of a batch start from one commit.
        let found = RefCell::new(BTreeMap::<Bytes, Result<_>>::new());
        let find_checkout = |folder: &Bytes| {
            let ask =
                || tokio::runtime::Handle::current().block_on(Errand::Find(folder.clone()).run(Some(&world)));
            found.borrow_mut().entry(folder.clone()).or_insert_with(ask).clone()
        };
        let planner = Planner {
            config: &config,
            world: &world,
            context: &context,
            home: &own_home,
            find_checkout: &find_checkout,
        };
        let planned = planner.plan_all(tasks, own_batch.as_ref(), earlier.as_ref());
        planned.map(|planned| (world, planned))
    };
    // An agent may be tried again and a batch must wait, so only a lone command can skip the spool.
    let drafts: Vec<_> = if is_lone_command && !asks_git && frame_bytes <= MAX_INLINE_BYTES {
        let (world, mut planned) = plan()?;
        vec![planned.remove(0).into_draft(|launch| Source::Inline((world, launch).into()))]
    } else {
        blocking(move || {
            let (world, planned) = plan()?;
            let places = write_spool(&home, &world, planned.iter().map(|each| &each.launch))?;
            Ok(planned
                .into_iter()
                .zip(places)
                .map(|(each, place)| each.into_draft(|_| Source::Spooled(place)))
                .collect())
        })
        .await?
    };

    let warnings: BTreeSet<_> = drafts.iter().flat_map(|draft| draft.warnings.clone()).collect();
    let mut admission = Box::new(Admission {
        session,
        drafts,
        foreground,
        is_tool_call: tool_call.is_some(),
        batch,
        streams,
    });
    loop {
        admission = match handle.ask(caller.clone(), Ask::Admit(admission)).await {
            Answer::Reply(Reply::Accepted(accepted))
                if !warnings.is_empty() && accepted.iter().any(|each| each.fresh) =>
            {
                return Ok(Reply::Warned(accepted, warnings.into_iter().collect()));
            }
            Answer::Reply(reply) => return Ok(reply),
            Answer::SpoolFirst(mut admission) => {
                let home = handle.home.clone();
                blocking(move || {
                    for draft in &mut admission.drafts {
                        if let Source::Inline(parts) = &draft.source {
                            draft.source = Source::Spooled(write_spool(&home, &parts.0, [&parts.1])?[0]);
                        }
                    }
                    Ok(admission)
                })
                .await?
            }
        };
    }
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
