//! Edits to JSON that keep its comments and layout.

use jsonc_parser::ParseOptions;
use jsonc_parser::cst::{CstInputValue, CstNode, CstRootNode};
use serde_json::{Value, json};

use super::file::{Edited, Key};
use crate::config::Fault;

/// No host takes more than comments and trailing commas.
const OPTIONS: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_trailing_commas: true,
    allow_loose_object_property_names: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

pub fn parse(text: &str) -> Edited<Value> {
    let value = tree(text)?.to_serde_value().unwrap_or_else(|| json!({}));
    if value.is_object() { Ok(value) } else { Err("the file must be an object, in { }".into()) }
}

/// A position past the end of a list adds to it.
pub fn set(text: &str, key: &Key, value: &Value) -> Edited {
    let root = tree(text)?;
    let mut node: CstNode = root.object_value_or_set().into();
    for (depth, step) in key.iter().enumerate() {
        let rest = &key[depth + 1..];
        if let Some(inner) = child(&node, step)?.filter(|_| !rest.is_empty()) {
            node = inner;
            continue;
        }
        let new = input(&rest.iter().rev().fold(value.clone(), |inner, name| json!({*name: inner})));
        match (node.as_object(), node.as_array()) {
            (Some(object), _) => match object.get(step) {
                Some(member) => member.set_value(new),
                None => _ = object.append(step, new),
            },
            (_, Some(list)) if step.parse() == Ok(list.elements().len()) => _ = list.append(new),
            _ => return Err(format!("{} must be an object, in {{ }}", key[..depth].join("."))),
        }
        break;
    }
    Ok(root.to_string())
}

pub fn remove(text: &str, key: &Key) -> Edited {
    let root = tree(text)?;
    let mut way: Vec<CstNode> = vec![root.object_value_or_set().into()];
    for step in key {
        way.extend(child(&way[way.len() - 1], step)?);
    }
    for (pair, step) in way.windows(2).zip(key).rev() {
        let (outer, inner) = (&pair[0], &pair[1]);
        match outer.as_object().and_then(|object| object.get(step)) {
            Some(member) => member.remove(),
            None => inner.clone().remove(),
        }
        // One that holds a comment is the user's.
        if !outer.children_exclude_trivia_and_tokens().is_empty()
            || outer.children().iter().any(CstNode::is_comment)
        {
            break;
        }
    }
    Ok(root.to_string())
}

fn tree(text: &str) -> Edited<CstRootNode> {
    CstRootNode::parse(text, &OPTIONS).map_err(|error| Fault::of_syntax(text, &error).to_string())
}

fn child(node: &CstNode, step: &str) -> Edited<Option<CstNode>> {
    let Some(object) = node.as_object() else {
        return Ok(node
            .as_array()
            .zip(step.parse().ok())
            .and_then(|(list, at)| list.elements().into_iter().nth(at)));
    };
    let mut named =
        object.properties().into_iter().filter(|member| member.decoded_name().as_deref() == Some(step));
    match (named.next(), named.next()) {
        // The host would read the one that was not edited.
        (_, Some(_)) => Err(format!("{step} is set twice")),
        (member, None) => Ok(member.and_then(|member| member.value())),
    }
}

fn input(value: &Value) -> CstInputValue {
    match value {
        Value::Null => CstInputValue::Null,
        Value::Bool(flag) => CstInputValue::Bool(*flag),
        Value::Number(number) => CstInputValue::Number(number.to_string()),
        Value::String(text) => text.into(),
        Value::Array(items) => CstInputValue::Array(items.iter().map(input).collect()),
        Value::Object(members) => {
            CstInputValue::Object(members.iter().map(|(name, value)| (name.clone(), input(value))).collect())
        }
    }
}
