//! A value in the file, which knows its line and its path and so can say what is wrong with it.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use jsonc_parser::ast::Value;
use jsonc_parser::common::Ranged;
use subvisor_protocol::text::{harmless, quote, suggest_or_list};

#[derive(Debug)]
pub struct Fault {
    pub line: usize,
    pub message: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "line {}: {}", self.line, harmless(&self.message))
    }
}

pub type Parsed<T = ()> = Result<T, Fault>;

#[derive(Clone)]
pub struct Node<'a> {
    value: &'a Value<'a>,
    /// The offset of each line break in the file.
    breaks: &'a [usize],
    start: usize,
    pub path: String,
}

impl<'a> Node<'a> {
    pub fn root(value: &'a Value<'a>, breaks: &'a [usize]) -> Self {
        Self { value, breaks, start: value.start(), path: String::new() }
    }

    pub fn line(&self) -> usize {
        self.breaks.partition_point(|&at| at < self.start) + 1
    }

    /// A fault whose message already names the key.
    pub fn fault(&self, message: impl fmt::Display) -> Fault {
        Fault { line: self.line(), message: message.to_string() }
    }

    pub fn must_be(&self, what: impl fmt::Display) -> Fault {
        self.fault(format!("{} must be {what}", if self.path.is_empty() { "the file" } else { &self.path }))
    }

    /// An object's members. A `null` one is as good as absent.
    pub fn members(&self) -> Parsed<Vec<(&'a str, Self)>> {
        let Value::Object(object) = self.value else { return Err(self.must_be("an object, in { }")) };
        let (mut members, mut seen) = (Vec::new(), BTreeSet::new());
        for member in &object.properties {
            let name = member.name.as_str();
            let path = if self.path.is_empty() { name.into() } else { format!("{}.{name}", self.path) };
            let node = Self { value: &member.value, start: member.start(), path, ..*self };
            if !seen.insert(name) {
                return Err(node.fault(format!("{} is set twice; remove one", node.path)));
            }
            members.extend((!matches!(member.value, Value::NullKeyword(_))).then_some((name, node)));
        }
        Ok(members)
    }

    /// The members' values by name.
    pub fn table<T, Table: FromIterator<(String, T)>>(
        &self,
        read: impl Fn(&Self) -> Parsed<T>,
    ) -> Parsed<Table> {
        self.members()?.into_iter().map(|(name, node)| Ok((name.into(), read(&node)?))).collect()
    }

    pub fn text(&self) -> Parsed<String> {
        match self.value {
            Value::StringLit(text) => Ok(text.value.to_string()),
            _ => Err(self.must_be("a string, in quotes")),
        }
    }

    pub fn flag(&self) -> Parsed<bool> {
        if let Value::BooleanLit(flag) = self.value {
            Ok(flag.value)
        } else {
            Err(self.must_be("true or false"))
        }
    }

    pub fn texts(&self) -> Parsed<Vec<String>> {
        let wrong = || self.must_be(r#"a list of strings, as in ["a", "b"]"#);
        let Value::Array(list) = self.value else { return Err(wrong()) };
        list.elements.iter().map(|value| Self { value, ..self.clone() }.text().map_err(|_| wrong())).collect()
    }

    /// A string, number or boolean, as it would be typed on a command line.
    pub fn scalar(&self) -> Parsed<String> {
        match self.value {
            Value::NumberLit(number) => Ok(number.value.into()),
            Value::BooleanLit(flag) => Ok(flag.value.to_string()),
            _ => self.text().map_err(|_| self.must_be("a number or a string")),
        }
    }

    pub fn choice<T: FromStr + strum::VariantNames>(&self) -> Parsed<T> {
        let text = self.text()?;
        text.parse().map_err(|_| {
            self.fault(format!(
                "{} cannot be {}; {}",
                self.path,
                quote(&text),
                suggest_or_list(&text, T::VARIANTS)
            ))
        })
    }
}
