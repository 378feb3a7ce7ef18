//! The programs of the roles, and the hosts' set-up.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use clap::ValueEnum;
use subvisor_protocol::text::clip;
use subvisor_worker::runner;

use super::Level::{Note, Problem, Warning};
use super::{Finding, ok};
use crate::config::{Config, Role, SCRIPTED};
use crate::setup::{self, Host};

const VERSION_PATIENCE: Duration = Duration::from_secs(15);

pub async fn roles(config: &Config) -> Vec<Finding> {
    let built_in = Config::default().roles;
    let each = config.roles.iter().filter(|(name, _)| *name != SCRIPTED).map(|(name, role)| {
        let is_optional = built_in.get(name) == Some(role) && config.default_agent.as_ref() != Some(name);
        tokio::spawn(examine_role(name.clone(), role.clone(), is_optional))
    });
    let mut findings = Vec::new();
    // All are started first, as a CLI can take seconds to give its version.
    for finding in each.collect::<Vec<_>>() {
        findings.extend(finding.await);
    }
    findings
}

async fn examine_role(name: String, role: Role, is_optional: bool) -> Finding {
    let program = role.local_program().cloned().unwrap_or_default();
    let cli = role.runner.and_then(|runner| runner::definition(runner).cli.as_ref());
    let cli = cli.filter(|cli| cli.is_all_of(&role.command) && role.launcher.is_empty());
    match (role.is_installed(), cli) {
        (false, _) => {
            let remedy = cli.map_or("install it, or correct the role's `command`".into(), |cli| {
                format!("npm install -g {}", cli.package)
            });
            (if is_optional { Note } else { Problem })
                .finding(format!("{name}: there is no program {program}"), remedy)
        }
        (true, None) => ok(format!("{name}: {program}")),
        (true, Some(_)) => match version(&program, &role).await {
            Some(version) => ok(format!("{name}: {version}")),
            None => Warning.finding(
                format!("{name}: `{program} --version` fails"),
                "run it to see why, or install it again",
            ),
        },
    }
}

async fn version(program: &str, role: &Role) -> Option<String> {
    let mut command = tokio::process::Command::new(program);
    command.arg("--version").envs(&role.env).stdin(Stdio::null()).kill_on_drop(true);
    let output = tokio::time::timeout(VERSION_PATIENCE, command.output()).await.ok()?.ok()?;
    let text = String::from_utf8_lossy(&output.stdout);
    text.lines().next().filter(|_| output.status.success()).map(|line| clip(line, 100).into())
}

pub fn hosts() -> Vec<Finding> {
    Host::value_variants().iter().flat_map(|&host| examine_host(host)).collect()
}

fn examine_host(host: Host) -> Vec<Finding> {
    let (title, name) =
        (host.title(), host.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default());
    let again = format!("subvisor setup {name}");
    let is_this = |binary: &Path| binary.canonicalize().ok() == std::env::current_exe().ok();
    let finding = match setup::registered(host).and_then(|binary| Ok((binary, setup::missing_hooks(host)?))) {
        Err(error) => {
            Problem.finding(format!("{title}: {error}"), format!("mend that file, then run `{again}`"))
        }
        Ok((None, _)) => return vec![Note.finding(format!("{title} is not set up"), again)],
        Ok((Some(binary), _)) if binary.is_absolute() && !binary.exists() => {
            Problem.finding(format!("{title} starts {}, which is gone", binary.display()), again)
        }
        Ok((_, missing)) if !missing.is_empty() => {
            Problem.finding(format!("{title} lacks the hook for {}", missing.join(", ")), again)
        }
        Ok((Some(binary), _)) if !is_this(&binary) => {
            Warning.finding(format!("{title} starts {}, not this binary", binary.display()), again)
        }
        Ok(_) => ok(format!("{title} is set up")),
    };
    let idle_hooks = host
        .why_hooks_are_skipped()
        .map(|remedy| Warning.finding(format!("{title} skips the hook, so there is no join"), remedy));
    [finding].into_iter().chain(idle_hooks).collect()
}
