//! What the file may hold beside the keys of `limits`. Each field is defined once, with its meaning,
//! its schema and how it is read.

use std::collections::{BTreeMap, BTreeSet};

use jsonc_parser::{CollectOptions, ParseOptions};
use serde_json::{Value, json};
use strum::VariantNames;
use subvisor_protocol::job::Price;
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::text::{quote, suggest, suggest_or_list};
use subvisor_protocol::{Permissions, Runner};

use super::node::{Fault, Node, Parsed};
use super::{Config, Role, SandboxOptions, reference};
use crate::core::Settings;

/// Each task carries a copy of each of its fallbacks.
const MAX_FALLBACKS: usize = 32;

pub struct Field<T> {
    pub name: &'static str,
    pub meaning: &'static str,
    pub schema: fn() -> Value,
    read: fn(&mut T, &Node) -> Parsed,
}

fn string() -> Value {
    json!({"type": "string"})
}

fn flag() -> Value {
    json!({"type": "boolean"})
}

fn strings() -> Value {
    json!({"type": "array", "items": string()})
}

fn table_of(values: Value) -> Value {
    json!({"type": "object", "additionalProperties": values})
}

fn counts() -> Value {
    table_of(json!({"type": "integer", "minimum": 0}))
}

/// Stores what `$read` gives in `$place`.
macro_rules! into {
    ($place:ident, |$node:ident| $read:expr) => {
        |target, $node| {
            target.$place = $read;
            Ok(())
        }
    };
}

pub const TOP: &[Field<Config>] = &[
    Field {
        name: "$schema",
        meaning: "For editors. It is ignored.",
        schema: string,
        read: |_, node| node.text().map(drop),
    },
    Field {
        name: "background_task",
        meaning: "Limits for all tasks, and for the supervisor.",
        schema: || reference::limits_schema(|_| true, POOLS),
        read: |config, node| read_limits(node, &mut config.settings, POOLS, Ok),
    },
    Field {
        name: "defaultAgent",
        meaning: "The role of an agent task that names none.",
        schema: string,
        read: into!(default_agent, |node| Some(node.text()?)),
    },
    Field {
        name: "agents",
        meaning: "Roles by name. One with a built-in role's name changes that role.",
        schema: || table_of(reference::object_schema(ROLE)),
        read: |config, node| {
            node.members()?.iter().try_for_each(|(name, node)| read_role(config, name, node))
        },
    },
    Field {
        name: "prices",
        meaning: "By model: `input` and `output`, in dollars for a million tokens. Used where an agent gives no cost.",
        schema: || table_of(reference::object_schema(PRICE)),
        read: into!(prices, |node| node.table(read_price)?),
    },
];

pub const POOLS: &[Field<Settings>] = &[
    Field {
        name: "providerConcurrency",
        meaning: "By provider, the part of a model's name before `/`: running agents of all its models. 0 is unlimited.",
        schema: counts,
        read: into!(provider_concurrency, |node| read_providers(node)?),
    },
    Field {
        name: "modelConcurrency",
        meaning: "By model: running agents. It beats the provider's limit. 0 is unlimited.",
        schema: counts,
        read: into!(model_concurrency, |node| node.table(read_count)?),
    },
];

pub const ROLE: &[Field<Role>] = &[
    Field {
        name: "description",
        meaning: "What the role is for.",
        schema: string,
        read: into!(description, |node| Some(node.text()?)),
    },
    Field {
        name: "runner",
        meaning: "How the program is spoken to.",
        schema: || json!({"enum": Runner::VARIANTS}),
        read: into!(runner, |node| Some(node.choice()?)),
    },
    Field {
        name: "command",
        meaning: "The program, which an agent CLI's runner knows by itself. A relative path starts from the task's folder.",
        schema: strings,
        read: into!(command, |node| node.texts()?),
    },
    Field {
        name: "args",
        meaning: "Further arguments.",
        schema: strings,
        read: into!(args, |node| node.texts()?),
    },
    Field {
        name: "env",
        meaning: "Variables on top of the caller's.",
        schema: || table_of(json!({"type": ["string", "number", "boolean"]})),
        read: into!(env, |node| read_variables(node)?),
    },
    Field {
        name: "model",
        meaning: "Handed to the agent, and the name of its pool and its price.",
        schema: string,
        read: into!(model, |node| Some(node.text()?).filter(|model| !model.is_empty())),
    },
    Field {
        name: "instructions",
        meaning: "Handed to the agent with each prompt.",
        schema: string,
        read: into!(instructions, |node| Some(node.text()?)),
    },
    Field {
        name: "permissions",
        meaning: "What the agent may do: `read-only`, `default`, `edit` or `full`.",
        schema: || json!({"enum": Permissions::VARIANTS}),
        read: into!(permissions, |node| Some(node.choice()?)),
    },
    Field {
        name: "fallback",
        meaning: "Up to 32 roles to try in turn after a rate limit or an outage, if no tool was called yet.",
        schema: strings,
        read: into!(fallback, |node| read_fallbacks(node)?),
    },
    Field {
        name: "worktree",
        meaning: "Each task gets a git worktree of its own, as with `--worktree`.",
        schema: flag,
        read: into!(worktree, |node| node.flag()?),
    },
    Field {
        name: "sandbox",
        meaning: "`true` is `--sandbox`. An object is that too, and may have `write` (further paths) and `denyTcp`.",
        schema: || json!({"anyOf": [flag(), reference::object_schema(SANDBOX)]}),
        read: into!(sandbox, |node| read_sandbox(node)?),
    },
    Field {
        name: "launcher",
        meaning: "A command prefix that runs the role on another machine, such as `[\"ssh\", \"box\"]`.",
        schema: strings,
        read: into!(launcher, |node| node.texts()?),
    },
    Field {
        name: "passEnv",
        meaning: "Names of the caller's variables that a role with a `launcher` takes along.",
        schema: strings,
        read: into!(pass_env, |node| read_variable_names(node)?),
    },
    Field {
        name: "limits",
        meaning: "Any key of `background_task` that is not for the whole supervisor.",
        schema: || reference::limits_schema(|key| key.per_task().is_ok(), &[]),
        read: |role, node| {
            let mut settings = Settings::default();
            read_limits(node, &mut settings, &[], Key::per_task).map(|()| role.limits = settings.limits)
        },
    },
];

const SANDBOX: &[Field<SandboxOptions>] = &[
    Field {
        name: "write",
        meaning: "Further files and folders that it may write. A leading `~` is expanded, and a relative path starts from the task's folder.",
        schema: strings,
        read: into!(write, |node| node.texts()?),
    },
    Field {
        name: "denyTcp",
        meaning: "It can neither connect nor listen over TCP.",
        schema: flag,
        read: into!(deny_tcp, |node| node.flag()?),
    },
];

fn read_sandbox(node: &Node) -> Parsed<Option<SandboxOptions>> {
    let mut options = SandboxOptions::default();
    match node.members() {
        Ok(_) => read_fields(node, &mut options, SANDBOX).map(|()| Some(options)),
        Err(_) => node
            .flag()
            .map(|is_on| is_on.then_some(options))
            .map_err(|_| node.must_be("true, false or an object")),
    }
}

fn dollars() -> Value {
    json!({"type": "number", "minimum": 0})
}

const PRICE: &[Field<Price>] = &[
    Field {
        name: "input",
        meaning: "Dollars for a million input tokens.",
        schema: dollars,
        read: into!(input, |node| read_dollars(node)?),
    },
    Field {
        name: "output",
        meaning: "Dollars for a million output tokens.",
        schema: dollars,
        read: into!(output, |node| read_dollars(node)?),
    },
];

pub fn parse(text: &str) -> Parsed<Config> {
    let options = ParseOptions { allow_missing_commas: false, ..ParseOptions::default() };
    let parsed = jsonc_parser::parse_to_ast(text, &CollectOptions::default(), &options)
        .map_err(|error| Fault::of_syntax(text, &error))?;
    let mut config = Config::default();
    let Some(value) = &parsed.value else { return Ok(config) };
    let breaks: Vec<_> = text.match_indices('\n').map(|(at, _)| at).collect();
    let root = Node::root(value, &breaks);
    read_fields(&root, &mut config, TOP)?;
    note_lines(&root, &mut config.lines);

    let default = config.default_agent.iter().map(|role| ("defaultAgent".to_owned(), role));
    let fallbacks = config
        .roles
        .iter()
        .flat_map(|(name, role)| role.fallback.iter().map(move |to| (format!("agents.{name}.fallback"), to)));
    for (path, role) in default.chain(fallbacks) {
        config
            .role(role)
            .map_err(|error| Fault { line: config.lines[&path], message: format!("{path}: {error}") })?;
    }
    Ok(config)
}

fn note_lines(node: &Node, lines: &mut BTreeMap<String, usize>) {
    lines.insert(node.path(), node.line());
    node.members().unwrap_or_default().iter().for_each(|(_, member)| note_lines(member, lines));
}

fn read_fields<T>(object: &Node, target: &mut T, fields: &[Field<T>]) -> Parsed {
    for (name, node) in object.members()? {
        let Some(field) = fields.iter().find(|field| field.name == name) else {
            let hint = match (name.parse::<Key>(), object.path().is_empty()) {
                (Ok(key), false) if key.per_task().is_ok() => "put it under `limits`".into(),
                (Ok(_), _) => "put it under `background_task`".into(),
                (Err(_), _) => {
                    suggest_or_list(name, &fields.iter().map(|field| field.name).collect::<Vec<_>>())
                }
            };
            return Err(node.fault(format!("unknown key {}; {hint}", quote(&node.path()))));
        };
        (field.read)(target, &node)?;
    }
    Ok(())
}

fn read_limits(
    object: &Node,
    settings: &mut Settings,
    tables: &[Field<Settings>],
    allow: fn(Key) -> subvisor_protocol::Result<Key>,
) -> Parsed {
    let mut members = Vec::new();
    for (name, node) in object.members()? {
        match name {
            "circuitBreaker" => members
                .extend(node.members()?.into_iter().map(|(inner, node)| (format!("{name}.{inner}"), node))),
            _ => members.push((name.to_owned(), node)),
        }
    }
    members.sort_by_key(|(name, _)| name == Key::TOOL_CALLS_ALIAS);
    let (mut limits, mut seen) = (Limits::default(), BTreeSet::new());
    for (name, node) in members {
        // Once with a dot, and once inside `circuitBreaker`.
        if !seen.insert(name.clone()) {
            return Err(node.set_twice());
        }
        if let Some(table) = tables.iter().find(|table| table.name == name) {
            (table.read)(settings, &node)?;
            continue;
        }
        let key = name.parse::<Key>().map_err(|_| {
            let known =
                Key::ALL.iter().map(|key| key.definition().name).chain(tables.iter().map(|table| table.name));
            let hint = suggest(&name, known.chain(["circuitBreaker"]))
                .unwrap_or_else(|| "`subvisor config schema` lists the keys".into());
            node.fault(format!("unknown key {}; {hint}", quote(&node.path())))
        })?;
        let text = node.scalar()?;
        limits.set(key, allow(key).and_then(|key| key.parse(&text)).map_err(|error| node.fault(error))?);
    }
    settings.limits = limits;
    Ok(())
}

fn read_role(config: &mut Config, name: &str, node: &Node) -> Parsed {
    if name.is_empty() || name.len() > 100 || name.contains(char::is_control) {
        return Err(node.fault("a role's name has 1 to 100 bytes and no control characters"));
    }
    let role = config.roles.entry(name.into()).or_default();
    let built_in = (role.runner, std::mem::take(&mut role.command));
    read_fields(node, role, ROLE)?;
    if role.command.is_empty() {
        let of_runner =
            role.runner.and_then(|runner| subvisor_worker::runner::definition(runner).cli.as_ref());
        role.command = if role.runner == built_in.0 {
            built_in.1
        } else {
            of_runner.iter().map(|cli| cli.program.into()).collect()
        };
    }
    match (role.runner, role.command.is_empty()) {
        (None, _) => Err(node.fault(format!(
            "{} needs a `runner`: one of {}",
            node.path(),
            Runner::VARIANTS.join(", ")
        ))),
        (Some(_), true) => {
            Err(node.fault(format!(r#"{} needs a `command`, as in ["python3", "agent.py"]"#, node.path())))
        }
        (Some(_), false) => Ok(()),
    }
}

fn read_fallbacks(node: &Node) -> Parsed<Vec<String>> {
    let too_many = || node.must_be(format_args!("a list of at most {MAX_FALLBACKS} roles"));
    Some(node.texts()?).filter(|roles| roles.len() <= MAX_FALLBACKS).ok_or_else(too_many)
}

fn check_variable_name(node: &Node, name: &str) -> Parsed {
    match name.is_empty() || name.contains(['=', '\0']) {
        true => Err(node.fault(format!(
            "{}: {} is no variable's name; a value goes under `env`, as \"NAME\": \"VALUE\"",
            node.path(),
            quote(name.split_inclusive('=').next().unwrap_or_default())
        ))),
        false => Ok(()),
    }
}

fn read_variables(table: &Node) -> Parsed<BTreeMap<String, String>> {
    table.members()?.iter().try_for_each(|(name, _)| check_variable_name(table, name))?;
    table.table(Node::scalar)
}

fn read_variable_names(node: &Node) -> Parsed<Vec<String>> {
    let names = node.texts()?;
    names.iter().try_for_each(|name| check_variable_name(node, name)).map(|()| names)
}

fn read_providers(table: &Node) -> Parsed<BTreeMap<String, u64>> {
    // Its limit would never apply.
    if let Some((name, node)) = table.members()?.iter().find(|(name, _)| name.contains('/')) {
        return Err(node.fault(format!("{} is a model; put it under `modelConcurrency`", quote(name))));
    }
    table.table(read_count)
}

fn read_price(node: &Node) -> Parsed<Price> {
    let mut price = Price { input: f64::NAN, output: f64::NAN };
    read_fields(node, &mut price, PRICE)?;
    if price.input.is_nan() || price.output.is_nan() {
        return Err(node.must_be("given both `input` and `output`"));
    }
    Ok(price)
}

fn read_dollars(node: &Node) -> Parsed<f64> {
    node.scalar()?
        .parse()
        .ok()
        .filter(|price: &f64| price.is_finite() && *price >= 0.0)
        .ok_or_else(|| node.must_be("a number of dollars"))
}

fn read_count(node: &Node) -> Parsed<u64> {
    let count = Key::DefaultConcurrency.parse(&node.scalar()?);
    count.map(Option::unwrap_or_default).map_err(|_| node.must_be("a whole number; 0 is unlimited"))
}
