//! From a job to a running program with its pipes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};

use subvisor_protocol::job::{Job, Launch, Program};
use subvisor_protocol::limits::Key;
use subvisor_protocol::os::Inheritance;
use subvisor_protocol::units::Usd;
use subvisor_protocol::{Bytes, Home, World};

use crate::agent::Agent;
use crate::feed::Feed;
use crate::outcome::Refusal;
use crate::output::Secrets;
use crate::place::Place;
use crate::runner::{self, Brief, Invocation};
use crate::{os, spool};

pub(crate) struct Started {
    pub pid: i32,
    /// stdout and stderr.
    pub pipes: [File; 2],
    /// The program's ends of those.
    pub writers: [OwnedFd; 2],
    pub feed: Feed,
    pub secrets: Secrets,
    pub agent: Option<Agent>,
    pub version_check: Option<VersionCheck>,
}

/// `stdin` is a foreground caller's own.
pub(crate) fn start(home: &Home, job: &Job, stdin: Option<OwnedFd>) -> Result<Started, Refusal> {
    let parts = spool::parts(home, &job.source)?;
    let (world, launch) = &*parts;
    let program = launch.programs.get(job.program).ok_or_else(|| Refusal::cannot_start("none was named"))?;
    let secrets = Secrets::among(launch.variables(world, program));
    let mut env = BTreeMap::new();
    env.extend(launch.variables(world, program));
    let place = Place::prepare(home, job.id.run, launch)?;
    place.adjust(&mut env);
    let (invocation, agent) = brief(home, job, launch, program, &place, &env)?;
    env.extend(&invocation.env);

    let (stdin, feed) = match stdin {
        None if !invocation.stdin.is_empty() || invocation.keep_stdin_open => {
            let (theirs, ours) = os::pipe().map_err(Refusal::cannot_start)?;
            (Some(theirs), Some(own_end(ours)?))
        }
        callers => (callers, None),
    };
    let ((out, stdout), (err, stderr)) = (capture()?, capture()?);
    let streams = [stdin.as_ref().map(AsFd::as_fd), Some(stdout.as_fd()), Some(stderr.as_fd())];
    let cli = program.runner.and_then(|runner| runner::definition(runner).cli.as_ref());
    let pid = os::spawn(&invocation.argv, &env, &place.cwd, &world.inheritance, &place.sandbox, streams)
        .map_err(|error| {
            let shown = |bytes: &Bytes| secrets.mask(&bytes.lossy()).into();
            let mut refusal = Refusal::of_spawn(error, &shown(&invocation.argv[0]), &shown(&place.cwd));
            if let Some(cli) = cli.filter(|_| refusal.exit_code == 127) {
                refusal.message += &format!(" Install {} with `npm install -g {}`.", cli.title, cli.package);
            }
            refusal
        })?;

    let version_check = cli
        .filter(|cli| cli.is_all_of(&Vec::from_iter(program.argv.iter().map(Bytes::as_os_str))))
        .and_then(|_| VersionCheck::new(world, &place, program, &env).ok());
    let mut feed = Feed::new(feed);
    feed.push(invocation.stdin);
    if !invocation.keep_stdin_open {
        feed.close();
    }
    Ok(Started { pid, pipes: [out, err], writers: [stdout, stderr], feed, secrets, agent, version_check })
}

fn brief(
    home: &Home,
    job: &Job,
    launch: &Launch,
    program: &Program,
    place: &Place,
    env: &BTreeMap<&Bytes, &Bytes>,
) -> Result<(Invocation, Option<Agent>), Refusal> {
    let Some(runner) = program.runner else {
        return Ok((Invocation::plain(program.argv.clone(), launch.input.0.clone()), None));
    };
    let Job { id, limits, tally, .. } = job;
    let spent = tally.usage.cost_usd.unwrap_or_default();
    let brief = Brief {
        id: *id,
        program,
        prompt: &launch.input.lossy(),
        resume: tally.checkpoint.as_deref(),
        budget: limits.get(Key::MaxCostUsd).map(|cap| Usd(cap.saturating_sub(spent.0))),
        has_fallback: job.has_fallback && tally.tool_calls == 0,
        has_called_tools: tally.tool_calls > 0,
        cwd: place.cwd.as_os_str().as_ref(),
        is_sandboxed: !place.sandbox.is_empty(),
        env,
        home,
    };
    let (invocation, adapter) = (runner::definition(runner).start)(&brief).map_err(Refusal::cannot_start)?;
    Ok((invocation, Some(Agent::new(adapter, program.price, limits, tally.usage))))
}

/// A pipe for a program's output: this process's end, and the program's.
pub(crate) fn capture() -> Result<(File, OwnedFd), Refusal> {
    let (ours, theirs) = os::pipe().map_err(Refusal::cannot_start)?;
    Ok((own_end(ours)?, theirs))
}

pub(crate) fn own_end(pipe: OwnedFd) -> Result<File, Refusal> {
    os::set_nonblocking(&pipe, true).map(|()| pipe.into()).map_err(Refusal::cannot_start)
}

/// Asks an agent CLI for its version, once its stream has proved unreadable.
pub(crate) struct VersionCheck {
    argv: Vec<Bytes>,
    env: Vec<(Bytes, Bytes)>,
    cwd: Bytes,
    sandbox: Vec<OwnedFd>,
    inheritance: Inheritance,
    answer: Option<File>,
}

impl VersionCheck {
    fn new(
        world: &World,
        place: &Place,
        program: &Program,
        env: &BTreeMap<&Bytes, &Bytes>,
    ) -> std::io::Result<Self> {
        Ok(Self {
            argv: program.argv.iter().cloned().chain(["--version".into()]).collect(),
            env: env.iter().map(|(&name, &value)| (name.clone(), value.clone())).collect(),
            cwd: place.cwd.clone(),
            sandbox: place.sandbox.iter().map(OwnedFd::try_clone).collect::<Result<_, _>>()?,
            inheritance: world.inheritance.clone(),
            answer: None,
        })
    }

    /// False if it was asked before, or cannot start.
    pub(crate) fn ask(&mut self) -> bool {
        let Some((answer, stdout)) = self.answer.is_none().then(capture).and_then(Result::ok) else {
            return false;
        };
        self.answer = Some(answer);
        let env = self.env.iter().map(|(name, value)| (name, value)).collect();
        os::spawn(
            &self.argv,
            &env,
            &self.cwd,
            &self.inheritance,
            &self.sandbox,
            [None, Some(stdout.as_fd()), None],
        )
        .is_ok()
    }

    /// The first line that it printed, if it was asked.
    pub(crate) fn answer(self) -> Option<String> {
        let mut bytes = [0; 1024];
        let length = self.answer?.read(&mut bytes).unwrap_or(0);
        Some(String::from_utf8_lossy(&bytes[..length]).lines().next().unwrap_or("unknown").into())
    }
}
