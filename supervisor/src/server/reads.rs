//! Requests that only read. They ask the core for what is in memory and the store for the rest, in
//! that order, as a run only ever moves from the first to the second.

use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::{Detail, Filter, OutputQuery, Page, Reply, Target};
use subvisor_protocol::text::{quote, whole_characters};
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{Bytes, Code, Error, Home, Record, Result, Status, TaskId};
use subvisor_worker::output::{LogReader, Stream};

use super::processes;
use crate::core::{Ask, Caller, Entry, Glance};
use crate::driver::Handle;
use crate::store::Listing;

const RECORDS_IN_A_PAGE: usize = 2000;
/// A fork bomb must not make the reply one too.
const PROCESSES_SHOWN: usize = 2000;
const MAX_PAGE_BYTES: u64 = 1 << 20;
/// A page always holds a whole character, or paging could not get past it.
const MIN_PAGE_BYTES: u64 = 4;

/// Runs file work off the thread that stops tasks.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| Err(Code::Unavailable.because(error)))
}

/// The run, if the caller may see it.
pub async fn find(handle: &Handle, caller: &Caller, target: Target) -> Result<Glance> {
    let glance = match handle.inspect(move |core| core.glance(target)).await {
        Some(glance) => Some(glance),
        None => handle.store.read(move |store| store.row(target)).await?.map(|row| Glance {
            row,
            worker: None,
            program: None,
            deadline: None,
        }),
    };
    match (glance, target.run) {
        (Some(glance), _) if caller.sees(&glance.row.entry.record.session) => Ok(glance),
        (Some(_), _) => Err(Error::unknown_task(target.task)),
        (None, Some(run)) => {
            let latest = Box::pin(find(handle, caller, target.task.into())).await?.row.entry.record.run;
            Err(Code::InvalidInput
                .because(format!("{} has no run {run}; its latest is {latest}", target.task)))
        }
        (None, None) => Err(handle.inspect(move |core| core.not_found(target)).await),
    }
}

pub async fn resolve(handle: &Handle, caller: Caller, name: String) -> Result<Reply> {
    let typed = name.trim().to_lowercase();
    let prefix = format!("{}{}", TaskId::PREFIX, typed.strip_prefix(TaskId::PREFIX).unwrap_or(&typed));
    if typed.is_empty() {
        return Err(Error::unknown_task(name));
    }
    match &handle.store.read(move |store| store.beginning_with(&prefix, caller.session.as_ref())).await?[..] {
        [] => Err(Error::unknown_task(name)),
        [only] => Ok(Reply::Resolved(*only)),
        some => {
            let ids: Vec<_> = some.iter().map(TaskId::to_string).collect();
            Err(Code::InvalidInput.because(format!(
                "{} begins several ids ({}); type more of it",
                quote(&name),
                ids.join(", ")
            )))
        }
    }
}

/// A task that ended before this is history.
pub async fn recent_since(handle: &Handle) -> Option<Timestamp> {
    // A wrong file refuses new tasks, but must not hide the running ones.
    let config = handle.config().await.unwrap_or_default();
    config.settings.limits.duration(Key::TaskCleanupDelay).map(|delay| Timestamp::now() - delay)
}

pub async fn list(handle: &Handle, caller: Caller, filter: Filter, after: Option<TaskId>) -> Result<Reply> {
    let ended_since = if filter.history { None } else { recent_since(handle).await };
    let Filter { statuses, .. } = filter;
    let listing = Listing {
        session: caller.session.clone(),
        statuses: statuses.clone(),
        ended_since,
        after,
        limit: RECORDS_IN_A_PAGE,
    };
    let wanted = move |record: &&Record| statuses.is_empty() || statuses.contains(&record.status);
    let live: Vec<Record> = handle
        .inspect(move |core| {
            core.records(&caller, after).filter(wanted).take(RECORDS_IN_A_PAGE).cloned().collect()
        })
        .await;
    let wants_ended =
        listing.statuses.is_empty() || listing.statuses.iter().copied().any(Status::is_terminal);
    let mut records =
        if wants_ended { handle.store.read(move |store| store.list(&listing)).await? } else { Vec::new() };
    if !live.is_empty() {
        records.retain(|record| live.binary_search_by_key(&record.id, |live| live.id).is_err());
        records.extend(live);
        records.sort_by_key(|record| record.id);
        records.truncate(RECORDS_IN_A_PAGE);
    }
    let next = records.get(RECORDS_IN_A_PAGE - 1).map(|last| last.id);
    Ok(Reply::Listed { records, next })
}

pub async fn show(handle: &Handle, caller: &Caller, target: Target) -> Result<Reply> {
    let Glance { mut row, worker, deadline, .. } = find(handle, caller, target).await?;
    let run = row.entry.record.run_id();
    // The record is worth having even where the store cannot be read.
    let timeline = handle.store.read(move |store| store.timeline(run)).await.unwrap_or_default();
    let mut processes = match worker {
        Some(worker) => blocking(move || Ok(processes::below([worker.process]).concat())).await?,
        None => Vec::new(),
    };
    let record = &mut row.entry.record;
    if let Some(load) = processes::load(&processes, record.cpu_ms.unwrap_or(0)) {
        record.set_load(load);
    }
    processes.truncate(PROCESSES_SHOWN);
    let limits = row.entry.plan.limits.clone();
    Ok(Reply::Detail(Detail { task: row.into(), limits, deadline, timeline, processes }.into()))
}

pub async fn output(handle: &Handle, caller: Caller, query: OutputQuery) -> Result<Reply> {
    loop {
        let entry = find(handle, &caller, query.target).await?.row.entry;
        let (seen, home, asked) = (entry.record.output_bytes, handle.home.clone(), query.clone());
        let page = blocking(move || read_page(&home, &entry, &asked)).await?;
        if !query.follow || !page.content.0.is_empty() || page.status.is_terminal() {
            return Ok(Reply::Page(page));
        }
        handle.ask(caller.clone(), Ask::Output(query.target.task, seen)).await;
    }
}

fn read_page(home: &Home, Entry { record, plan, .. }: &Entry, query: &OutputQuery) -> Result<Page> {
    let (run, status) = (record.run_id(), record.status);
    let unreadable = |error| Code::Storage.because(format!("cannot read the log of {}: {error}", run.task));
    let open = |stream: Stream| {
        LogReader::open(&stream.path(home, run), plan.limits.cap(Key::MaxOutputBytes)).map_err(unreadable)
    };
    let answer = if status.is_terminal() && !query.stderr { open(Stream::Answer)? } else { None };
    let mut page = Page {
        run,
        offset: 0,
        content: Bytes::default(),
        total_bytes: 0,
        dropped_bytes: 0,
        status,
        is_answer: answer.is_some(),
    };
    let log =
        if answer.is_some() { answer } else { open(if query.stderr { Stream::Err } else { Stream::Out })? };
    let Some(log) = log else {
        if status.is_terminal() && record.output_bytes > 0 && plan.log_bytes == 0 {
            let id = run.task;
            return Err(Code::Expired.because(format!(
                "the log of {id} is gone, for lack of room; `subvisor show {id}` has its result"
            )));
        }
        return Ok(page);
    };
    let max = query.max_bytes.clamp(MIN_PAGE_BYTES, MAX_PAGE_BYTES);
    let (offset, mut bytes, extent) = log.read(query.offset, max).map_err(unreadable)?;
    let end = offset + bytes.len() as u64;
    // The rest of a character is still to come, unless the stream or its head ends here for good.
    if !(end == extent.total && status.is_terminal() || end == extent.head_end && extent.dropped() > 0) {
        bytes.truncate(whole_characters(&bytes));
    }
    if bytes.len() as u64 > query.max_bytes {
        let first = bytes.utf8_chunks().next().and_then(|chunk| chunk.valid().chars().next());
        bytes.truncate(
            whole_characters(&bytes[..query.max_bytes as usize]).max(first.map_or(1, char::len_utf8)),
        );
    }
    (page.offset, page.content, page.total_bytes, page.dropped_bytes) =
        (offset, Bytes(bytes), extent.total, extent.dropped());
    Ok(page)
}

pub async fn events(
    handle: &Handle,
    caller: Caller,
    task: Option<TaskId>,
    mut after: u64,
    follow: bool,
) -> Result<Reply> {
    let mut latest = handle.events.clone();
    loop {
        let has_ended = match task {
            Some(task) => find(handle, &caller, task.into()).await?.row.entry.record.status.is_terminal(),
            None => false,
        };
        let session = caller.session.clone();
        let (events, looked_at) =
            handle.store.read(move |store| store.events(task, session.as_ref(), after)).await?;
        if !events.is_empty() || !follow || has_ended {
            return Ok(Reply::Events(events));
        }
        after = after.max(looked_at);
        if latest.wait_for(|&latest| latest > looked_at).await.is_err() {
            std::future::pending::<()>().await;
        }
    }
}
