//! `set`: changing the limits of a live task.

use subvisor_protocol::job::Order;
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::{Code, EventKind, Result, TaskId};
use subvisor_worker::runner;

use super::task::Contact;
use super::{Caller, Core, Entry, State};

impl Caller {
    pub(super) fn check_is_operator(&self) -> Result<()> {
        let refusal =
            "only the operator can change a task's limits; call it with no session, from outside any task";
        self.session.is_none().then_some(()).ok_or_else(|| Code::NotPermitted.because(refusal))
    }
}

impl Core {
    pub(super) fn set_limits(&mut self, id: TaskId, changes: &Limits) -> Result<()> {
        let entry = self.tasks.get_mut(&id).map(|task| &mut task.entry);
        let ended = || {
            Code::InvalidInput.because(format!(
                "{id} has ended or is being stopped; for an agent, `continue` takes new limits"
            ))
        };
        let entry = entry
            .filter(|entry| entry.is_active() || matches!(entry.state, State::Pending { .. }))
            .ok_or_else(ended)?;
        for (key, amount) in changes.iter() {
            key.per_task()?.check(amount)?;
            entry.can_take(key, amount)?;
        }

        let (now, run) = (self.now, entry.record.run_id());
        for (key, amount) in changes.iter() {
            entry.plan.limits.set(key, amount);
            self.journal.event(now.wall, run, EventKind::LimitSet { key, value: key.show(amount) });
        }
        entry.plan.is_adjusted = true;
        entry.record.deadline_at = None;
        let (limits, overspent) = (entry.plan.limits.clone(), entry.overspent());
        if let Some(attempt) = entry.attempt_mut() {
            // Heartbeats so far came at the old pace.
            if changes.is_set(Key::SessionGoneTimeout) {
                if let Contact::Heard(at) | Contact::Sought(at) = &mut attempt.contact {
                    *at = now.tick;
                }
                if let Some(pulse) = &mut attempt.pulse {
                    pulse.at = now.tick;
                }
            }
            let worker = attempt.worker;
            self.order(worker, Order::Limits(limits));
        }
        if let Some(verdict) = overspent {
            self.stop(id, &verdict, None);
        }
        self.journal.task(id);
        self.rearm(id);
        Ok(())
    }
}

impl Entry {
    /// Refuses a limit that would not hold.
    fn can_take(&self, key: Key, amount: Option<u64>) -> Result<()> {
        let (id, has_started) =
            (self.record.id, self.attempt().is_some() || self.record.started_at.is_some());
        let unsupported =
            |why: String| Err(Code::Unsupported.because(format!("{key} of {id} cannot be {why}")));
        if has_started && matches!(key, Key::MaxOutputBytes | Key::MaxResultBytes) {
            return unsupported("changed once it has started".into());
        }
        let Some(agent) = self.candidate() else { return Ok(()) };
        let runner = runner::definition(agent.runner);
        let keeps_own = runner.keeps_own_budget && self.attempt().is_some();
        let has_cost = runner.reports_cost && !keeps_own || runner.reports_tokens && agent.is_priced;
        let own_cap = self.attempt().and_then(|attempt| attempt.cost_cap).filter(|_| keeps_own);
        match (key, amount) {
            (Key::MaxCostUsd, _) if own_cap.is_some_and(|cap| amount.is_none_or(|amount| amount > cap)) => {
                unsupported(format!(
                    "raised, as {} was given its cap at the start; once it stops, `continue` it with --max-cost",
                    agent.runner
                ))
            }
            (Key::MaxCostUsd, Some(_)) if !has_cost => unsupported(format!(
                "measured with the {} runner and no entry in `prices`; try maxTokens or timeoutMs",
                agent.runner
            )),
            (Key::MaxTokens, Some(_)) if !runner.reports_tokens => {
                unsupported(format!("measured with the {} runner; try timeoutMs", agent.runner))
            }
            _ => Ok(()),
        }
    }
}
