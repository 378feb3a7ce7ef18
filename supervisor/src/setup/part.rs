//! The things that setup puts into a file, and how each is told from what is the user's.

use serde_json::{Value, json};
use subvisor_protocol::Result;

use super::file::File;
use super::launcher::is_hook_line;

pub enum Part {
    /// What the user has added to the entry stays, and so does their choice for one of `defaults`.
    Server { key: [&'static str; 2], fixed: Value, defaults: Value },
    Hook {
        event: &'static str,
        /// The tools that it is run for.
        matcher: Option<String>,
        hook: Value,
    },
    /// A value in a file that only setup writes.
    Own { key: &'static str, value: Value },
    /// Tools in a list of those that are allowed.
    Listed { key: [&'static str; 2], names: [String; 4] },
    /// Tools in a table of verdicts.
    Allowed { key: &'static str, names: [String; 4] },
}

impl Part {
    pub fn add(&self, file: &mut File) -> Result<()> {
        match self {
            Self::Server { key, fixed, defaults } => {
                let mut server = file.table(key)?;
                server.extend(fixed.as_object().cloned().unwrap_or_default());
                let mut server = Value::Object(server);
                fill(&mut server, defaults);
                file.set(key, &server)
            }
            Self::Hook { event, matcher, hook } => {
                let places = own_hooks(file, event)?;
                let Some(([group, place], doubles)) = places.split_first() else {
                    let group = match matcher {
                        Some(matcher) => json!({"matcher": matcher, "hooks": [hook]}),
                        None => json!({"hooks": [hook]}),
                    };
                    return file.push(&["hooks", event], &group);
                };
                remove_hooks(file, event, doubles)?;
                // In place, because Codex remembers each hook's approval by its position.
                file.set(&["hooks", event, group, "hooks", place], hook)
            }
            Self::Own { key, value } => file.set(&[key], value),
            Self::Listed { key, names } => {
                let listed = file.list(key)?;
                let missing = names.iter().map(|name| json!(name)).filter(|name| !listed.contains(name));
                missing.into_iter().try_for_each(|name| file.push(key, &name))
            }
            // One verdict for all tools, which has no room for exceptions.
            Self::Allowed { key, .. } if file.get(&[key]).is_some_and(Value::is_string) => Ok(()),
            Self::Allowed { key, names } => {
                let verdicts = file.table(&[key])?;
                let mut missing = names.iter().filter(|name| !verdicts.contains_key(*name));
                missing.try_for_each(|name| file.set(&[key, name], &json!("allow")))
            }
        }
    }

    pub fn remove(&self, file: &mut File) -> Result<()> {
        match self {
            Self::Server { key, .. } => file.remove(key),
            Self::Own { key, .. } => file.remove(&[key]),
            Self::Hook { event, .. } => remove_hooks(file, event, &own_hooks(file, event)?),
            Self::Listed { key, names } => {
                let listed = file.list(key)?.into_iter().enumerate().rev();
                let mut own = listed.filter(|(_, listed)| names.iter().any(|name| listed == name));
                own.try_for_each(|(place, _)| file.remove(&[key[0], key[1], &place.to_string()]))
            }
            Self::Allowed { key, names } => names.iter().try_for_each(|name| match file.get(&[key, name]) {
                Some(verdict) if verdict == "allow" => file.remove(&[key, name]),
                _ => Ok(()),
            }),
        }
    }
}

/// Adds the members and the items that `value` lacks.
fn fill(value: &mut Value, defaults: &Value) {
    match (value, defaults) {
        (Value::Object(members), Value::Object(defaults)) => {
            for (name, default) in defaults {
                fill(members.entry(name).or_insert_with(|| default.clone()), default);
            }
        }
        (Value::Array(items), Value::Array(defaults)) => {
            let missing: Vec<_> = defaults.iter().filter(|item| !items.contains(item)).cloned().collect();
            items.extend(missing);
        }
        _ => {}
    }
}

/// Each as the number of its group, and its number in that group.
pub fn own_hooks(file: &File, event: &str) -> Result<Vec<[String; 2]>> {
    let mut places = Vec::new();
    for (number, group) in file.list(&["hooks", event])?.iter().enumerate() {
        let hooks = group["hooks"].as_array().into_iter().flatten().enumerate();
        let own = hooks.filter(|(_, hook)| hook["command"].as_str().is_some_and(is_hook_line));
        places.extend(own.map(|(place, _)| [number.to_string(), place.to_string()]));
    }
    Ok(places)
}

fn remove_hooks(file: &mut File, event: &str, places: &[[String; 2]]) -> Result<()> {
    places.iter().rev().try_for_each(|[group, place]| {
        let key = ["hooks", event, group, "hooks", place];
        let is_alone = file.list(&key[..4])?.len() == 1;
        file.remove(if is_alone { &key[..3] } else { &key })
    })
}
