//! The feed of a live view: only what has changed, and only when it is asked for.

use std::collections::BTreeMap;

use subvisor_protocol::Result;
use subvisor_protocol::messages::{Reply, Revision, Vitals};

use super::reads::recent_since;
use crate::core::{Caller, Entry};
use crate::driver::Handle;

/// Of live tasks, and of ended ones. The rest of the first come with the next reply.
const MOST: usize = 2000;

pub async fn survey(handle: &Handle, caller: Caller, after: Option<Revision>) -> Result<Reply> {
    let (mut changes, mut events) = (handle.changes.clone(), handle.events.clone());
    let ended_since = if after.is_none() { recent_since(handle).await } else { None };
    let mut reached = after.unwrap_or_default();
    loop {
        changes.mark_unchanged();
        events.mark_unchanged();
        // Memory first, as a run only ever moves from there to the store.
        let (asker, session) = (caller.clone(), caller.session.clone());
        let (live, change) = handle.inspect(move |core| core.changes(&asker, reached.change, MOST)).await;
        let since_event = after.map(|_| reached.event);
        let (ended, event) = handle
            .store
            .read(move |store| store.lately_ended(since_event, ended_since, session.as_ref(), MOST))
            .await?;
        reached = Revision { change, event };
        let ended = ended.into_iter().map(|Entry { record, plan, .. }| Vitals {
            record,
            spent_below: plan.spent_below,
            limits: plan.limits,
            deadline: None,
        });
        let mut latest = BTreeMap::<_, Vitals>::new();
        for task in live.into_iter().chain(ended) {
            if latest.get(&task.record.id).is_none_or(|known| known.record.run <= task.record.run) {
                latest.insert(task.record.id, task);
            }
        }
        if after.is_none() || !latest.is_empty() {
            return Ok(Reply::Surveyed(latest.into_values().collect(), reached));
        }
        tokio::select! {
            Ok(()) = changes.changed() => {}
            Ok(()) = events.changed() => {}
            else => std::future::pending().await,
        }
    }
}
