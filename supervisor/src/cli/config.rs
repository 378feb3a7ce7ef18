//! `config`.

use serde_json::{Map, Value, json};
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::text::clip;

use super::table::{self, Column};
use super::{Context, Outcome, print};
use crate::config::{Config, reference};

#[derive(clap::Args)]
#[command(after_help = "Example:
  subvisor config show")]
pub struct Args {
    #[command(subcommand)]
    verb: Verb,
}

#[derive(clap::Subcommand)]
enum Verb {
    /// Say what is wrong with the file, if anything
    #[command(after_help = "Example:
  subvisor config check draft.jsonc")]
    Check {
        /// Another file than the one in use; - reads stdin
        file: Option<std::path::PathBuf>,
    },
    /// Print each value in force, and where it came from
    #[command(after_help = "Example:
  subvisor config show --agent reviewer")]
    Show {
        /// The limits as this role has them
        #[arg(long, value_name = "ROLE")]
        agent: Option<String>,
    },
    /// Print the JSON Schema of the file
    #[command(after_help = "Example:
  subvisor config schema > config.schema.json")]
    Schema,
}

/// A value in force.
struct Shown {
    path: String,
    text: String,
    value: Value,
    /// `None` for a default.
    line: Option<usize>,
}

impl Args {
    pub fn run(self, context: &Context) -> Outcome {
        let path = context.client.home().config();
        match self.verb {
            Verb::Schema => print::line(format_args!("{:#}", reference::schema()))?,
            Verb::Check { file } => {
                let (path, config) = match &file {
                    Some(file) => (file.as_path(), Config::read(file, super::options::open(file)?)?),
                    None => (path, Config::load(path)?),
                };
                let roles: Vec<_> = config.roles.into_keys().collect();
                match (context.json, file.is_some() || path.exists()) {
                    (true, exists) => print::json(
                        &json!({"ok": true, "path": path.to_string_lossy(), "exists": exists, "roles": roles}),
                    )?,
                    (false, true) => {
                        print::line(format_args!("{} is fine; roles: {}", path.display(), roles.join(", ")))?
                    }
                    (false, false) => {
                        print::line(format_args!("there is no {}, so the defaults apply", path.display()))?
                    }
                }
            }
            Verb::Show { agent } => {
                let values = values(&Config::load(path)?, agent.as_deref())?;
                if context.json {
                    let source = |line: Option<usize>| if line.is_some() { "file" } else { "default" };
                    let entry = |shown: Shown| {
                        (
                            shown.path,
                            json!({"value": shown.value, "source": source(shown.line), "line": shown.line}),
                        )
                    };
                    print::json(
                        &json!({"path": path.to_string_lossy(), "values": values.into_iter().map(entry).collect::<Map<_, _>>()}),
                    )?;
                } else {
                    print::line(format_args!(
                        "{}{}\n",
                        path.display(),
                        if path.exists() { "" } else { " (missing)" }
                    ))?;
                    print::bytes(table::render(vec![
                        Column::new(
                            "KEY",
                            values.iter().map(|shown| shown.path.trim_start_matches("background_task.")),
                        )
                        .whole(),
                        Column::new(
                            "FROM",
                            values.iter().map(|shown| {
                                shown.line.map_or("default".into(), |line| format!("file line {line}"))
                            }),
                        ),
                        Column::new("VALUE", values.iter().map(|shown| &shown.text)).whole(),
                    ]))?;
                }
            }
        }
        Ok(0)
    }
}

fn values(config: &Config, agent: Option<&str>) -> subvisor_protocol::Result<Vec<Shown>> {
    let role_limits =
        agent.map(|name| config.role(name)).transpose()?.map(|role| role.limits.clone()).unwrap_or_default();
    let limits: Limits = config.settings.limits.iter().chain(role_limits.iter()).collect();
    let line = |path: &str| config.lines.get(path).copied();
    let limit = |block: &str, key: Key, limits: &Limits| {
        let alias = line(&format!("{block}.{}", Key::TOOL_CALLS_ALIAS)).filter(|_| key == Key::MaxToolCalls);
        let path = format!("{block}.{key}");
        Shown {
            text: key.show(limits.get(key)),
            value: key.json(limits.get(key)),
            line: alias.or(line(&path)),
            path,
        }
    };
    let in_force = |&key: &Key| {
        let of_role = agent.filter(|_| role_limits.is_set(key)).map(|name| format!("agents.{name}.limits"));
        limit(of_role.as_deref().unwrap_or("background_task"), key, &limits)
    };
    let mut values: Vec<_> = Key::ALL.iter().map(in_force).collect();
    let plain = |path: String, value: Value| Shown {
        text: value.as_str().map_or_else(|| value.to_string(), |text| clip(text, 200).into()),
        line: line(&path),
        value,
        path,
    };

    let tables = [
        ("background_task.providerConcurrency", json!(config.settings.provider_concurrency)),
        ("background_task.modelConcurrency", json!(config.settings.model_concurrency)),
        ("defaultAgent", json!(config.default_agent)),
        ("prices", json!(config.prices)),
    ];
    let is_set = |value: &Value| ![json!(null), json!([]), json!({})].contains(value);
    values.extend(
        tables.into_iter().filter(|(_, value)| is_set(value)).map(|(path, value)| plain(path.into(), value)),
    );
    for (name, role) in config.roles.iter().filter(|(name, _)| agent.is_none_or(|wanted| wanted == *name)) {
        let fields = [
            ("description", json!(role.description)),
            ("runner", json!(role.runner)),
            ("command", json!(role.command)),
            ("args", json!(role.args)),
            // Names only, as the values may be secrets.
            ("env", json!(role.env.keys().collect::<Vec<_>>())),
            ("model", json!(role.model)),
            ("instructions", json!(role.instructions)),
            ("permissions", json!(role.permissions)),
            ("fallback", json!(role.fallback)),
            ("worktree", json!(role.worktree.then_some(true))),
            ("sandbox", json!(role.sandbox)),
            ("launcher", json!(role.launcher)),
            ("passEnv", json!(role.pass_env)),
        ];
        values.extend(
            fields
                .into_iter()
                .filter(|(_, value)| is_set(value))
                .map(|(field, value)| plain(format!("agents.{name}.{field}"), value)),
        );
        let own = role.limits.iter().filter(|_| agent.is_none());
        values.extend(own.map(|(key, _)| limit(&format!("agents.{name}.limits"), key, &role.limits)));
    }
    Ok(values)
}
