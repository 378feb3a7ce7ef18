//! The JSON Schema and the manual's tables, made from the definitions of the keys and fields.

use serde_json::{Map, Value, json};
use subvisor_protocol::limits::{Definition, Key, Unit};

use super::fields::{Field, TOP};
use crate::core::Settings;

pub fn schema() -> Value {
    let mut schema = object_schema(TOP);
    schema["$schema"] = "https://json-schema.org/draft/2020-12/schema".into();
    schema["title"] = "subvisor configuration".into();
    schema
}

fn closed(properties: Map<String, Value>) -> Value {
    json!({"type": "object", "additionalProperties": false, "properties": properties})
}

fn properties<T>(fields: &[Field<T>]) -> Map<String, Value> {
    let property = |field: &Field<T>| {
        let mut schema = (field.schema)();
        schema["description"] = field.meaning.into();
        (field.name.into(), schema)
    };
    fields.iter().map(property).collect()
}

pub(super) fn object_schema<T>(fields: &[Field<T>]) -> Value {
    closed(properties(fields))
}

pub(super) fn limits_schema(wanted: fn(Key) -> bool, tables: &[Field<Settings>]) -> Value {
    let (mut outer, mut breaker) = (properties(tables), Map::new());
    let keys = Key::ALL.iter().filter(|&&key| wanted(key)).map(|&key| (key.definition().name, key));
    for (name, key) in keys.chain([(Key::TOOL_CALLS_ALIAS, Key::MaxToolCalls)]) {
        match name.split_once('.') {
            Some((_, inner)) => breaker.insert(inner.into(), key_schema(key)),
            None => outer.insert(name.into(), key_schema(key)),
        };
    }
    outer.insert("circuitBreaker".into(), closed(breaker));
    closed(outer)
}

fn key_schema(key: Key) -> Value {
    let Definition { unit, default, min, can_be_off, meaning, .. } = *key.definition();
    let mut forms = vec![match unit {
        Unit::Flag => json!({"type": "boolean"}),
        Unit::Dollars => json!({"type": "number", "exclusiveMinimum": 0}),
        Unit::Millis | Unit::Bytes | Unit::Count => json!({"type": "integer", "minimum": min}),
    }];
    forms.extend(
        matches!(unit, Unit::Millis | Unit::Bytes)
            .then(|| json!({"type": "string", "pattern": "^[0-9].*[a-zA-Z]$"})),
    );
    forms.extend(can_be_off.then(|| json!({"const": "off"})));
    json!({"description": meaning, "default": key.json(default), "anyOf": forms})
}

#[cfg(test)]
mod tests {
    use std::fmt::Write;
    use std::path::Path;

    use subvisor_protocol::limits::Reach;

    use super::super::fields::{POOLS, ROLE};
    use super::*;

    /// Fails where the committed file differs, or with `UPDATE_DOCS=1` rewrites it.
    fn assert_committed(name: &str, expected: impl FnOnce(&str) -> String) {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../docs").join(name);
        let committed = std::fs::read_to_string(&path).unwrap_or_default();
        let expected = expected(&committed);
        if std::env::var_os("UPDATE_DOCS").is_some() {
            return std::fs::write(path, expected).unwrap();
        }
        assert!(committed == expected, "docs/{name} is out of date; run this test with UPDATE_DOCS=1");
    }

    fn fields_table<T>(fields: &[Field<T>]) -> String {
        let rows: String =
            fields.iter().map(|field| format!("| `{}` | {} |\n", field.name, field.meaning)).collect();
        format!("| Key | Meaning |\n|---|---|\n{rows}")
    }

    fn keys_table() -> String {
        let mut table = String::from("| Key | Default | Least bare number | Meaning |\n|---|---|---|---|\n");
        for key in Key::ALL {
            let Definition { unit, reach, default, min, meaning, .. } = *key.definition();
            let mark = [(Reach::Agent, " †"), (Reach::Supervisor, " ‡")]
                .iter()
                .find(|(of, _)| *of == reach)
                .map_or("", |(_, mark)| mark);
            let min =
                if matches!(unit, Unit::Flag | Unit::Dollars) { String::new() } else { min.to_string() };
            writeln!(table, "| `{key}`{mark} | {} | {min} | {meaning} |", key.show(default)).unwrap();
        }
        POOLS
            .iter()
            .for_each(|pool| writeln!(table, "| `{}` ‡ | | | {} |", pool.name, pool.meaning).unwrap());
        table
    }

    #[test]
    fn the_committed_schema_is_up_to_date() {
        assert_committed("config.schema.json", |_| format!("{:#}\n", schema()));
    }

    #[test]
    fn the_manuals_tables_are_up_to_date() {
        assert_committed("configuration.md", |page| {
            let tables = [("top", fields_table(TOP)), ("keys", keys_table()), ("role", fields_table(ROLE))];
            tables.into_iter().fold(page.to_owned(), |page, (name, table)| {
                let mark = format!("<!-- generated: {name} -->\n");
                let (before, rest) = page.split_once(&mark).expect("the page has the mark");
                format!("{before}{mark}{table}{}", &rest[rest.find("<!-- end -->").unwrap()..])
            })
        });
    }
}
