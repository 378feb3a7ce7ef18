//! Sessions of MCP servers. One lasts while it has a living host and a server, and is what that
//! host's hook is told to act on.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use subvisor_protocol::job::Verdict;
use subvisor_protocol::limits::Key;
use subvisor_protocol::messages::{Hosting, Reply};
use subvisor_protocol::os::ProcessId;
use subvisor_protocol::units::show_duration;
use subvisor_protocol::{Code, Kind, Permissions, Reason, Result, SessionName};

use super::recovery::rebooted;
use super::sessions::has_ended;
use super::time::Timer;
use super::{Caller, Core, Draft, Tick};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hosted {
    hosting: Hosting,
    /// More than one only where they were given the same name.
    hosts: BTreeSet<ProcessId>,
    servers: BTreeSet<ProcessId>,
    unserved_since: Option<Tick>,
}

impl Hosted {
    pub fn host(&self) -> Option<ProcessId> {
        self.hosts.first().copied()
    }
}

impl Core {
    fn hosted(&self) -> impl Iterator<Item = (&SessionName, &Hosted)> {
        self.sessions.iter().filter_map(|(name, session)| Some((name, session.state.hosted.as_ref()?)))
    }

    /// Applies `change` to each hosted session, and gives the names of those that it changed.
    fn change_hosted(&mut self, change: impl Fn(&mut Hosted) -> bool) -> Vec<SessionName> {
        let mut changed = Vec::new();
        for (name, session) in &mut self.sessions {
            if session.state.hosted.as_mut().is_some_and(&change) {
                self.journal.session(name.clone());
                changed.push(name.clone());
            }
        }
        changed
    }

    pub(super) fn serve_host(&mut self, caller: &Caller, host: ProcessId, hosting: Hosting) {
        let name = caller.own_session();
        if let Err(error) = name.task().map_or(Ok(()), |_| self.check_session_is_open(&name)) {
            return self.refuse(caller.conn, error);
        }
        let state = &mut self.open_session(&name).state;
        // A task's session lasts as long as the task, whatever serves it.
        let Some(server) = caller.process.filter(|_| name.task().is_none()) else {
            return self.reply(caller.conn, Reply::Done);
        };
        let hosted = state.hosted.get_or_insert(Hosted {
            hosting,
            hosts: [].into(),
            servers: [].into(),
            unserved_since: None,
        });
        if hosting == Hosting::Inherited && hosted.host().is_some() && !hosted.hosts.contains(&host) {
            return self.refuse(caller.conn, Code::Busy.because("the session is another host's"));
        }
        hosted.unserved_since = None;
        if !(hosted.hosts.insert(host) | hosted.servers.insert(server)) {
            return self.reply(caller.conn, Reply::Done);
        }
        self.watch_process(host);
        self.watch_process(server);
        self.journal.session(name);
        self.reply_once_stored(caller.conn, Reply::Done);
    }

    /// A process has exited, which may have been a host or a server.
    pub(super) fn leave_hosting(&mut self, process: ProcessId, verdict: &Verdict) {
        let now = self.now.tick;
        let changed = self.change_hosted(|hosted| {
            if hosted.servers.remove(&process) {
                hosted.unserved_since = hosted.servers.is_empty().then_some(now);
                return true;
            }
            hosted.hosts.remove(&process)
        });
        for name in &changed {
            if self.sessions.get(name).and_then(|session| session.state.hosted.as_ref()?.host()).is_none() {
                self.end_hosting(name, verdict);
            }
        }
        if !changed.is_empty() {
            self.end_unserved();
        }
    }

    pub(super) fn end_unserved(&mut self) {
        let limits = &self.settings.limits;
        let Some(patience) = limits.duration(Key::SessionGoneTimeout) else { return };
        let (gap, limit) = (show_duration(patience), limits.cite(Key::SessionGoneTimeout));
        let verdict = Reason::OwnerGone.because(format!("Its host had no MCP server for {gap}; {limit}."));
        let unserved = self
            .hosted()
            .filter_map(|(name, hosted)| Some((hosted.unserved_since? + patience, name.clone())));
        let (due, later): (Vec<_>, Vec<_>) = unserved.partition(|(until, _)| *until <= self.now.tick);
        self.timers.set(Timer::Unserved, later.into_iter().map(|(until, _)| until).min());
        for (_, name) in &due {
            self.end_hosting(name, &verdict);
        }
    }

    /// A session that `session run` owns ends with that program instead.
    fn end_hosting(&mut self, name: &SessionName, verdict: &Verdict) {
        match self.sessions.get_mut(name).filter(|session| session.state.owner.is_some()) {
            Some(session) => session.state.hosted = None,
            None => {
                self.close_session(name, verdict);
            }
        }
    }

    pub(super) fn recover_hosting(&mut self, after_reboot: bool) {
        for (name, hosted) in
            self.hosted().map(|(name, hosted)| (name.clone(), hosted.clone())).collect::<Vec<_>>()
        {
            if after_reboot {
                self.end_hosting(&name, &rebooted());
            } else {
                for process in hosted.hosts.into_iter().chain(hosted.servers) {
                    self.watch_process(process);
                }
            }
        }
        // A new server may have been waiting for this supervisor all the while.
        let now = self.now.tick;
        self.change_hosted(|hosted| {
            let Some(since) = &mut hosted.unserved_since else { return false };
            *since = now;
            true
        });
        self.end_unserved();
    }

    pub(super) fn find_session(
        &self,
        caller: &Caller,
        thread: Option<SessionName>,
        hosts: &[ProcessId],
    ) -> Option<SessionName> {
        let of_host = |host: &ProcessId| {
            let is_its = |hosted: &Hosted| hosted.hosting != Hosting::Thread && hosted.hosts.contains(host);
            self.hosted().find(|(_, hosted)| is_its(hosted)).map(|(name, _)| name.clone())
        };
        let found =
            thread.into_iter().chain(hosts.iter().filter_map(of_host)).filter(|_| caller.inside.is_none());
        // A host that was started by another inherits that one's session, and must leave it alone.
        let is_anothers =
            |name: &SessionName| !hosts.is_empty() && self.hosted().any(|(hosted, _)| hosted == name);
        found.chain(caller.session.clone().filter(|name| !is_anothers(name))).find(|name| self.is_open(name))
    }

    /// Refuses what a model may not start.
    pub(super) fn check_tool_call(&self, name: &SessionName, drafts: &[&Draft]) -> Result<()> {
        // The host may have died since its server said that it serves it.
        if name.task().is_none() && !self.is_open(name) {
            return Err(has_ended(name));
        }
        let agents = drafts.iter().filter(|draft| !draft.plan.candidates.is_empty()).count();
        if agents < drafts.len() && self.context(name).permissions == Some(Permissions::ReadOnly) {
            return Err(Code::NotPermitted.because("this task is read-only, so it cannot run a command"));
        }
        let unfinished = self.sessions.get(name).into_iter().flat_map(|session| &session.unfinished);
        let is_agent = |id: &&_| self.tasks.get(id).is_some_and(|task| task.entry.record.kind == Kind::Agent);
        let (active, limits) = (unfinished.filter(is_agent).count(), &self.settings.limits);
        if agents > 0 && (active + agents) as u64 > limits.cap(Key::MaxActiveAgents) {
            return Err(Code::TooManyTasks.because(format!(
                "{active} agents are unfinished, and {}; wait for one with task_join, or stop one",
                limits.cite(Key::MaxActiveAgents)
            )));
        }
        Ok(())
    }
}
