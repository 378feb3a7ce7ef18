//! A value in the file, which knows its line and its path and so can say what is wrong with it.

use std::collections::BTreeSet;
use std::fmt;
use std::rc::Rc;
use std::str::FromStr;

use jsonc_parser::ast::Value;
use jsonc_parser::common::Ranged;
use jsonc_parser::errors::ParseError;
use subvisor_protocol::text::{clip, harmless, quote, suggest_or_list};

#[derive(Debug)]
pub struct Fault {
    pub line: usize,
    pub message: String,
}

impl Fault {
    /// It quotes the place, as a curly quote or a stray byte is hard to spot.
    pub fn of_syntax(text: &str, error: &ParseError) -> Self {
        let rest = text.get(error.range().start..).and_then(|rest| rest.lines().next());
        let place = rest.map(|rest| format!(", near {}", quote(&clip(rest, 30)))).unwrap_or_default();
        let message = format!("{} at column {}{place}", error.kind(), error.column_display());
        Self { line: error.line_display(), message }
    }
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
    /// Shared, as a copy for each member would cost the square of the file's size.
    outer_path: Rc<str>,
    name: &'a str,
}

impl<'a> Node<'a> {
    pub fn root(value: &'a Value<'a>, breaks: &'a [usize]) -> Self {
        Self { value, breaks, start: value.start(), outer_path: "".into(), name: "" }
    }

    /// The names that lead to it, joined by dots.
    pub fn path(&self) -> String {
        let name = clip(self.name, 1000);
        if self.outer_path.is_empty() { name.into() } else { format!("{}.{name}", self.outer_path) }
    }

    pub fn line(&self) -> usize {
        self.breaks.partition_point(|&at| at < self.start) + 1
    }

    /// A fault whose message already names the key.
    pub fn fault(&self, message: impl fmt::Display) -> Fault {
        Fault { line: self.line(), message: message.to_string() }
    }

    pub fn must_be(&self, what: impl fmt::Display) -> Fault {
        let path = self.path();
        self.fault(format!("{} must be {what}", if path.is_empty() { "the file" } else { &path }))
    }

    pub fn set_twice(&self) -> Fault {
        self.fault(format!("{} is set twice; remove one", self.path()))
    }

    /// An object's members. A `null` one is as good as absent.
    pub fn members(&self) -> Parsed<Vec<(&'a str, Self)>> {
        let Value::Object(object) = self.value else { return Err(self.must_be("an object, in { }")) };
        let (mut members, mut seen) = (Vec::new(), BTreeSet::new());
        let path = Rc::<str>::from(self.path());
        for member in &object.properties {
            let name = member.name.as_str();
            let node =
                Self { value: &member.value, start: member.start(), outer_path: path.clone(), name, ..*self };
            if !seen.insert(name) {
                return Err(node.set_twice());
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
                self.path(),
                quote(&text),
                suggest_or_list(&text, T::VARIANTS)
            ))
        })
    }
}
