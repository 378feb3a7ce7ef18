//! Reading and writing JSON lines as real programs do.

use std::borrow::Cow;

use serde_json::Value;

/// Replaces each half of a surrogate pair that stands alone, as Python and JavaScript write when
/// they cut text. Refusing the line would lose a whole answer over one character.
pub fn mend(line: &str) -> Cow<'_, str> {
    let unit = |at: usize| u16::from_str_radix(line.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let (mut mended, mut next) = (Cow::from(line), 0);
    for at in memchr::memchr_iter(b'\\', line.as_bytes()) {
        if at < next {
            continue;
        }
        next = at + 2;
        match (unit(at), unit(at + 6)) {
            (Some(0xd800..0xdc00), Some(0xdc00..0xe000)) => next = at + 12,
            (Some(0xd800..0xe000), _) => mended.to_mut().replace_range(at..at + 6, "\\ufffd"),
            _ => {}
        }
    }
    mended
}

/// A line's object, or null, in which every field is missing.
pub(super) fn parse(line: &str) -> Value {
    serde_json::from_str(&mend(line)).unwrap_or_default()
}

pub(super) fn line(value: &Value) -> Vec<u8> {
    format!("{value}\n").into_bytes()
}

/// Lenient access, as these streams change from version to version.
pub(super) trait Loose {
    /// The string, or nothing.
    fn text(&self) -> &str;
    /// The elements, or none.
    fn items(&self) -> &[Value];
    /// A string, the text of a list of content blocks, or any other value as JSON.
    fn prose(&self) -> String;
    /// The sum of these fields, if any is there.
    fn sum(&self, fields: &[&str]) -> Option<u64>;
}

impl Loose for Value {
    fn text(&self) -> &str {
        self.as_str().unwrap_or_default()
    }

    fn items(&self) -> &[Value] {
        self.as_array().map_or(&[], Vec::as_slice)
    }

    fn prose(&self) -> String {
        match self {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            Value::Array(blocks) => {
                blocks.iter().map(|block| block.get("text").unwrap_or(block).prose()).collect()
            }
            other => other.to_string(),
        }
    }

    fn sum(&self, fields: &[&str]) -> Option<u64> {
        fields.iter().filter_map(|field| self[field].as_u64()).reduce(u64::saturating_add)
    }
}
