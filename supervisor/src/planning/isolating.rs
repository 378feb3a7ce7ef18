//! The worktree and the sandbox that a task ends up with.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use subvisor_protocol::isolation::{Checkout, Fence, Isolation};
use subvisor_protocol::job::Launch;
use subvisor_protocol::text::quote;
use subvisor_protocol::{Bytes, Code, Result, TaskSpec};
use subvisor_worker::os::landlock;
use subvisor_worker::runner;

use super::casting::Cast;
use super::{Planner, invalid};
use crate::core::Entry;

impl Planner<'_> {
    /// What any of its roles asks for holds for all, and nothing that it had or inherits is given up.
    pub(super) fn isolation(
        &self,
        spec: &TaskSpec,
        casts: &[Cast],
        launch: &Launch,
        earlier: Option<&Entry>,
        warnings: &mut Vec<String>,
    ) -> Result<Isolation> {
        let before = earlier.map(|earlier| earlier.plan.isolation.clone()).unwrap_or_default();
        let mut isolation = Isolation { own: None, ..before.clone() };
        let of_parent =
            self.context.parent.iter().flat_map(|(run, isolation)| isolation.fences(self.home, *run));
        isolation.inherited.extend(of_parent.filter(|fence| !before.inherited.contains(fence)));

        let wants_sandbox =
            spec.sandbox || before.own.is_some() || casts.iter().any(|cast| cast.role.sandbox.is_some());
        let wants_worktree =
            spec.worktree || earlier.is_none() && casts.iter().any(|cast| cast.role.worktree);
        let is_isolated = wants_sandbox || wants_worktree || isolation != Isolation::default();
        if is_isolated && launch.programs.iter().any(|program| !program.launcher.is_empty()) {
            return Err(Code::Unsupported.because("a role with a launcher runs on another machine, out of reach of a worktree or a sandbox; use another role"));
        }
        match (earlier, &before.worktree) {
            (Some(_), Some(_)) if spec.cwd.is_some() => {
                return Err(invalid("a task with a worktree is continued there; leave out --cwd"));
            }
            (Some(_), None) if wants_worktree => {
                return Err(invalid("a task cannot move into a worktree; start a new task in one"));
            }
            (None, _) if wants_worktree => {
                isolation.worktree = Some(self.checkout(&isolation, &launch.cwd, warnings)?)
            }
            _ => {}
        }
        let has_table = |checkout: &Checkout| Path::new(&checkout.repository).join("reftable").exists();
        if wants_sandbox && isolation.worktree.as_ref().is_some_and(has_table) {
            warnings.push("The repository keeps all its branches in one table, so a sandboxed task can edit but not commit.".into());
        }
        if wants_sandbox {
            landlock::check_kernel().map_err(|why| Code::Unsupported.because(why))?;
            isolation.own = Some(self.fence(casts, launch, &isolation)?);
        }
        Ok(isolation)
    }

    fn checkout(&self, isolation: &Isolation, cwd: &Bytes, warnings: &mut Vec<String>) -> Result<Checkout> {
        if isolation.is_sandboxed() {
            return Err(Code::NotPermitted.because(
                "making a worktree writes to its repository, so a sandboxed task cannot ask for one",
            ));
        }
        let (checkout, is_dirty) = (self.find_checkout)(cwd)?;
        let commit = &checkout.commit[..checkout.commit.len().min(12)];
        warnings.extend(
            is_dirty.then(|| {
                format!("The worktree starts from HEAD ({commit}), without your uncommitted changes.")
            }),
        );
        Ok(checkout)
    }

    fn fence(&self, casts: &[Cast], launch: &Launch, isolation: &Isolation) -> Result<Fence> {
        let cwd = Path::new(launch.cwd.as_os_str());
        let mut paths = Vec::from_iter(isolation.worktree.is_none().then(|| cwd.to_owned()));
        for (cast, program) in casts.iter().zip(&launch.programs) {
            let named = |name: &str| {
                let value = launch
                    .variables(self.world, program)
                    .filter(|(own, _)| own.0 == name.as_bytes())
                    .last()?
                    .1;
                (!value.0.is_empty()).then(|| cwd.join(value.as_os_str()))
            };
            let cli = program.runner.and_then(|runner| runner::definition(runner).cli.as_ref());
            paths.extend(cli.and_then(|cli| (cli.login)(&named)).filter(|path| path.exists()));
            let listed = cast.role.sandbox.iter().flat_map(|options| &options.write).map(Path::new);
            paths.extend(listed.map(|path| {
                path.strip_prefix("~")
                    .ok()
                    .and_then(|rest| Some(named("HOME")?.join(rest)))
                    .unwrap_or(cwd.join(path))
            }));
        }
        // One inside another needs no rule, and may be a link that an earlier task has planted.
        let listed: HashSet<_> = paths.iter().map(PathBuf::as_path).collect();
        let is_inside_another = |path: &Path| {
            let steps_down = path.ancestors().take_while(|step| !step.ends_with(".."));
            steps_down.filter_map(Path::parent).any(|outer| listed.contains(outer))
        };
        let outermost = paths.iter().filter(|path| !is_inside_another(path));
        Ok(Fence {
            writable: outermost.map(|path| self.writable(path)).collect::<Result<_>>()?,
            deny_tcp: casts
                .iter()
                .filter_map(|cast| cast.role.sandbox.as_ref())
                .any(|options| options.deny_tcp),
        })
    }

    fn writable(&self, path: &Path) -> Result<Bytes> {
        let shown = quote(&path.to_string_lossy());
        let real = path.canonicalize().map_err(|error| {
            invalid(format!("the sandbox cannot allow {shown}: {error}; create it first"))
        })?;
        // Of a path that is not there yet, what it would be made in.
        let resolved =
            |own: &Path| own.ancestors().find_map(|part| part.canonicalize().ok()).unwrap_or_default();
        let (root, config) = (resolved(self.home.root()), resolved(self.home.config()));
        let is_a_tasks = [self.home.worktrees(), self.home.scratches()]
            .iter()
            .filter_map(|folder| folder.canonicalize().ok())
            .any(|folder| real.starts_with(&folder) && real != folder);
        if root.starts_with(&real) || config.starts_with(&real) || real.starts_with(&root) && !is_a_tasks {
            return Err(invalid(format!(
                "the sandbox cannot allow {shown}, as that would let the task change subvisor's home or configuration; use a folder inside it"
            )));
        }
        Ok(real.into())
    }
}
