//! The limits and permissions that a task ends up with.

use crate::core::Entry;
use subvisor_protocol::limits::{Key, Limits, Reach};
use subvisor_protocol::{Permissions, TaskSpec};
use subvisor_worker::runner;

use super::Planner;
use super::casting::Cast;

impl Planner<'_> {
    /// Task over role over file over default, and then no looser than the parent's.
    pub(super) fn limits(
        &self,
        spec: &TaskSpec,
        cast: &Cast,
        earlier: Option<&Entry>,
        warnings: &mut Vec<String>,
    ) -> Limits {
        let applies = |key: Key| match cast.role.runner.map(runner::definition) {
            _ if key == Key::SyncPollTimeout => false,
            Some(runner) => {
                !(runner.is_silent && Key::SILENCE_CLOCKS.contains(&key)) || cast.role.limits.is_set(key)
            }
            None => key.definition().reach != Reach::Agent,
        };
        let per_task = || Key::ALL.iter().copied().filter(|key| key.per_task().is_ok());
        let configured = || {
            let of_file = self.config.settings.limits.iter().filter(|(key, _)| key.per_task().is_ok());
            of_file.chain(cast.role.limits.iter())
        };
        let mut limits: Limits = match earlier {
            Some(earlier) => earlier
                .plan
                .limits
                .iter()
                .chain([(Key::SyncPollTimeout, None)])
                .chain(spec.limits.iter())
                .collect(),
            None => configured()
                .chain(per_task().filter(|&key| !applies(key)).map(|key| (key, None)))
                .chain(spec.limits.iter())
                .collect(),
        };
        if let Some(patience) = self.context.awaited_for.filter(|_| !spec.limits.is_set(Key::Timeout)) {
            // A call that gives up sooner leaves a background task, which this clock is not for.
            let sync = configured().collect::<Limits>().get(Key::SyncPollTimeout);
            limits
                .set(Key::SyncPollTimeout, sync.filter(|&millis| u128::from(millis) <= patience.as_millis()));
        }

        // Spending is summed up the tree instead, and the pace of retries is no limit.
        let inherited = |key: &Key| {
            !matches!(key, Key::MaxCostUsd | Key::MaxTokens | Key::RetryDelay)
                && (applies(*key) || spec.limits.is_set(*key))
        };
        for (parent, key) in self
            .context
            .limits
            .iter()
            .flat_map(|parent| per_task().filter(&inherited).map(move |key| (parent, key)))
        {
            let is_looser = if key == Key::BreakerEnabled {
                limits.get(key) < parent.get(key)
            } else {
                limits.cap(key) > parent.cap(key)
            };
            if is_looser {
                limits.set(key, parent.get(key));
                warnings.extend(
                    spec.limits
                        .is_set(key)
                        .then(|| format!("A nested task can only tighten limits, so {}.", parent.cite(key))),
                );
            }
        }
        limits
    }

    pub(super) fn permissions(
        &self,
        spec: &TaskSpec,
        cast: &Cast,
        earlier: Option<&Entry>,
        warnings: &mut Vec<String>,
    ) -> Permissions {
        let of_role = cast.role.permissions.unwrap_or_default();
        // What was asked for in an earlier run can narrow a role's permissions, but not keep them wide.
        let kept = earlier.and_then(|earlier| earlier.plan.origin.as_ref()?.permissions);
        let asked = spec.permissions.unwrap_or(if cast.name.is_some() {
            kept.unwrap_or(of_role).min(of_role)
        } else {
            kept.unwrap_or(of_role)
        });
        let granted = self.context.permissions.map_or(asked, |most| asked.min(most));
        if granted != asked && cast.role.runner.is_some() {
            warnings.push(format!(
                "A nested task can only narrow permissions, so they are {granted}, not {asked}."
            ));
        }
        granted
    }
}
