//! Where a program runs: its folder, its sandbox, and the variables that go with them.

use std::collections::BTreeMap;
use std::fs;
use std::os::fd::OwnedFd;

use subvisor_protocol::isolation::GIT_VARIABLES;
use subvisor_protocol::job::Launch;
use subvisor_protocol::{Bytes, Home, RunId};

use crate::os::landlock;
use crate::outcome::Refusal;
use crate::runner;

pub(crate) struct Place {
    pub cwd: Bytes,
    pub sandbox: Vec<OwnedFd>,
    /// `None` removes a variable.
    variables: Vec<(Bytes, Option<Bytes>)>,
}

impl Place {
    pub(crate) fn prepare(
        home: &Home,
        run: RunId,
        Launch { cwd, isolation, programs, .. }: &Launch,
    ) -> Result<Self, Refusal> {
        let mut place = Self { cwd: cwd.clone(), sandbox: Vec::new(), variables: Vec::new() };
        if let Some(checkout) = &isolation.worktree {
            place.cwd = checkout.folder(home, run.task).into();
            place.variables.push(("PWD".into(), Some(place.cwd.clone())));
            place.variables.extend(GIT_VARIABLES.map(|name| (name.into(), None)));
        }
        if isolation.is_sandboxed() {
            let scratch = home.scratch(run);
            fs::create_dir_all(&scratch).map_err(Refusal::cannot_start)?;
            let is_cli = |runner| runner::definition(runner).cli.is_some();
            if programs.iter().filter_map(|program| program.runner).any(is_cli) {
                fs::create_dir_all(home.conversation(run.task)).map_err(Refusal::cannot_start)?;
            }
            place.variables.push(("TMPDIR".into(), Some(scratch.into())));
            place.sandbox =
                landlock::prepare(home, &isolation.fences(home, run)).map_err(Refusal::cannot_start)?;
        }
        Ok(place)
    }

    pub(crate) fn adjust<'a>(&'a self, env: &mut BTreeMap<&'a Bytes, &'a Bytes>) {
        for (name, value) in &self.variables {
            match value {
                Some(value) => env.insert(name, value),
                None => env.remove(name),
            };
        }
    }
}
