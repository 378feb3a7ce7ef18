//! A call's arguments, checked against its tool, with errors that a model can correct from.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use serde_json::{Map, Value};
use subvisor_protocol::text::{quote, suggest_or_list};
use subvisor_protocol::units::MAX_DURATION;
use subvisor_protocol::{Code, Result};

use super::tools::{Parameter, Shape, Tool};

/// Gemini CLI adds this to every tool's schema, for its own use.
const ADDED_BY_HOST: &str = "wait_for_previous";

pub struct Arguments(BTreeMap<&'static str, Value>);

/// The same for `taskId` and `task_id`.
fn plain(name: &str) -> String {
    name.replace('_', "").to_lowercase()
}

impl Arguments {
    pub fn check(tool: Tool, given: Map<String, Value>) -> Result<Self> {
        let wrong = |why: String| Code::InvalidInput.because(format!("{}: {why}", tool.name()));
        let (parameters, mut checked) = (tool.parameters(), BTreeMap::new());
        // Some models fill in every field, with nothing where they mean none.
        for (name, value) in
            given.into_iter().filter(|(name, value)| !value.is_null() && value != "" && name != ADDED_BY_HOST)
        {
            let Some(parameter) = parameters.iter().find(|known| plain(known.name) == plain(&name)) else {
                let known: Vec<_> = parameters.iter().map(|known| known.name).collect();
                return Err(wrong(format!(
                    "unknown argument {}; {}",
                    quote(&name),
                    suggest_or_list(&name, &known)
                )));
            };
            let value = conform(parameter, value).map_err(wrong)?;
            if checked.get(parameter.name).is_some_and(|first| *first != value) {
                return Err(wrong(format!("`{}` is given twice, with two values", parameter.name)));
            }
            checked.insert(parameter.name, value);
        }
        match parameters.iter().find(|known| known.is_required && !checked.contains_key(known.name)) {
            Some(missing) => Err(wrong(format!("`{}` is missing or empty", missing.name))),
            None => Ok(Self(checked)),
        }
    }

    pub fn text(&mut self, name: &str) -> Option<String> {
        if let Value::String(text) = self.0.remove(name)? { Some(text) } else { None }
    }

    /// An argument that the tool requires.
    pub fn given(&mut self, name: &str) -> String {
        self.text(name).unwrap_or_default()
    }

    pub fn choice<T: FromStr>(&mut self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.0.get(name).is_some_and(|value| value == true)
    }

    pub fn count(&self, name: &str) -> Option<u64> {
        self.0.get(name)?.as_u64()
    }

    pub fn millis(&self, name: &str) -> Option<Duration> {
        self.count(name).map(|millis| Duration::from_millis(millis).min(MAX_DURATION))
    }
}

fn conform(Parameter { name, shape, .. }: &Parameter, value: Value) -> Result<Value, String> {
    let wanted = match (*shape, &value) {
        (Shape::Text, Value::String(_)) | (Shape::Flag, Value::Bool(_)) => return Ok(value),
        (Shape::OneOf(names), Value::String(text)) if names.contains(&text.as_str()) => return Ok(value),
        (Shape::Count(least), _) => match value.as_f64() {
            Some(number) if number.fract() == 0.0 && number >= least as f64 => {
                return Ok((number as u64).into());
            }
            _ => format!("a whole number of {least} or more"),
        },
        (Shape::Text, _) => "a string".into(),
        (Shape::Flag, _) => "true or false".into(),
        (Shape::OneOf(names), _) => format!("one of {}", names.join(", ")),
    };
    Err(format!("`{name}` must be {wanted}, not {}", quote(&value.to_string())))
}
