//! Edits to TOML that keep its comments and layout.

use serde::Serialize;
use serde_json::Value;
use toml_edit::ser::ValueSerializer;
use toml_edit::{Document, DocumentMut, Item, Table, TableLike};

use super::file::{Edited, Key};

/// The items on a line of a long list.
const ROW: usize = 4;

pub fn parse(text: &str) -> Edited<Value> {
    toml_edit::de::from_str(text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
        format!("line {}: {}", before.split(|&byte| byte == b'\n').count(), error.message())
    })
}

pub fn set(text: &str, key: &Key, value: &Value) -> Edited {
    let mut document = tree(text)?;
    let (name, outer) = key.split_last().expect("a key has a step");
    let mut new = value.serialize(ValueSerializer::new()).map_err(|error| error.to_string())?;
    lay_out(&mut new);
    // A new section goes below the last line, so that no comment is parted from the section above it.
    let has_sections =
        document.get(key[0]).is_none_or(|item| item.as_table().is_some_and(|is| !is.is_dotted()));
    if let (2, true, Some(members)) = (key.len(), has_sections, new.as_inline_table()) {
        let mut section = Table::new();
        section.extend(members.iter().map(|(name, value)| (name, value.clone())));
        let gap = if text.is_empty() {
            ""
        } else if text.ends_with('\n') {
            "\n"
        } else {
            "\n\n"
        };
        return Ok(ending_like(text, format!("{text}{gap}[{}]\n{section}", key.join("."))));
    }
    let item = table(&mut document, outer)?.entry(name).or_insert(Item::None);
    if let Some(old) = item.as_value() {
        *new.decor_mut() = old.decor().clone();
    }
    *item = Item::Value(new);
    Ok(ending_like(text, document.to_string()))
}

pub fn remove(text: &str, key: &Key) -> Edited {
    let mut document = tree(text)?;
    let (name, outer) = key.split_last().expect("a key has a step");
    let outer = table(&mut document, outer)?;
    match outer.get_mut(name).and_then(Item::as_table_mut).filter(|is| !is.is_dotted() && !is.is_implicit()) {
        Some(section) => section.clear(),
        None => _ = outer.remove(name),
    }
    // The heading is cut from the text: the library would take the comments above it too.
    let mut rest = document.to_string();
    let parsed = Document::parse(rest.clone()).map_err(|error| error.to_string())?;
    if let Some(heading) =
        key.iter().try_fold(parsed.as_item(), |item, step| item.get(step)).and_then(Item::span)
    {
        let end = rest[heading.end..].find('\n').map_or(rest.len(), |at| heading.end + at + 1);
        rest.replace_range(heading.start - usize::from(rest[..heading.start].ends_with("\n\n"))..end, "");
    }
    Ok(ending_like(text, rest))
}

fn tree(text: &str) -> Edited<DocumentMut> {
    text.parse().map_err(|error: toml_edit::TomlError| error.message().into())
}

fn table<'a>(document: &'a mut DocumentMut, key: &Key) -> Edited<&'a mut dyn TableLike> {
    let item = key.iter().try_fold(document.as_item_mut(), |item, step| item.get_mut(step));
    item.and_then(Item::as_table_like_mut).ok_or_else(|| format!("{} must be a table", key.join(".")))
}

/// Dotted keys for tables, and rows for long lists.
fn lay_out(value: &mut toml_edit::Value) {
    if let Some(table) = value.as_inline_table_mut() {
        table.set_dotted(true);
        table.iter_mut().for_each(|(_, value)| lay_out(value));
    } else if let Some(list) = value.as_array_mut().filter(|list| list.len() > 2 * ROW) {
        list.iter_mut().step_by(ROW).for_each(|item| item.decor_mut().set_prefix("\n  "));
        list.set_trailing_comma(true);
        list.set_trailing("\n");
    }
}

fn ending_like(old: &str, mut new: String) -> String {
    if !old.is_empty() && !old.ends_with('\n') && new.ends_with('\n') {
        new.pop();
    }
    new
}
