//! A host's settings file, in either format: read, changed by key, and replaced in one step.

use std::fmt::Display;
use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};
use subvisor_protocol::text::decode;
use subvisor_protocol::{Code, Error, Result};
use subvisor_worker::runner::mend_json;
use tempfile::NamedTempFile;

use super::{json, toml};

const BOM: &str = "\u{feff}";
/// A host that cuts text in an emoji writes half a surrogate pair, which the parser refuses. While such a
/// file is edited, the start of each surrogate is swapped for another escape and a noncharacter.
const SURROGATE: &str = "\\ud";
const SURROGATE_STAND_IN: &str = "\\n\u{fdd0}";

/// The way to a value: names of members, and positions in lists.
pub type Key<'a> = [&'a str];

/// A text or a value, or what is wrong with the file.
pub type Edited<T = String> = Result<T, String>;

#[derive(Clone)]
pub struct File {
    path: PathBuf,
    /// With no byte order mark, and with `\n` for `\r\n`.
    text: String,
    value: Value,
    has_bom: bool,
    has_crlf: bool,
    has_half_pair: bool,
}

impl File {
    pub fn empty(path: &Path) -> Self {
        let value = Value::Object(Map::new());
        Self {
            path: path.into(),
            text: String::new(),
            value,
            has_bom: false,
            has_crlf: false,
            has_half_pair: false,
        }
    }

    /// One that is missing is empty.
    pub fn read(path: &Path) -> Result<Self> {
        let mut file = Self::empty(path);
        // A link to a device would be followed, and the device replaced.
        if fs::metadata(path).is_ok_and(|file| !file.is_file()) {
            return Err(file.fault("it is not a plain file"));
        }
        let whole = match fs::read(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(file),
            read => read.map_err(|error| file.fault(error))?,
        };
        let text = decode(&whole).map_err(|why| file.fault(why))?;
        file.has_bom = text.len() < whole.len();
        file.has_crlf = text.contains('\n') && text.matches('\n').count() == text.matches("\r\n").count();
        file.has_half_pair = !file.is_toml() && mend_json(text) != text;
        let text = if file.has_crlf { text.replace("\r\n", "\n") } else { text.into() };
        file.take(Ok(if file.has_half_pair { text.replace(SURROGATE, SURROGATE_STAND_IN) } else { text }))?;
        Ok(file)
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn get(&self, key: &Key) -> Option<&Value> {
        key.iter().try_fold(&self.value, |value, step| match value {
            Value::Array(items) => items.get(step.parse::<usize>().ok()?),
            _ => value.get(step),
        })
    }

    /// One that is missing is empty.
    pub fn table(&self, key: &Key) -> Result<Map<String, Value>> {
        let table = self.get(key).map_or(Some(Map::new()), |value| value.as_object().cloned());
        table.ok_or_else(|| self.fault(format_args!("{} must hold keys and values", key.join("."))))
    }

    /// One that is missing is empty.
    pub fn list(&self, key: &Key) -> Result<Vec<Value>> {
        let list = self.get(key).map_or(Some(Vec::new()), |value| value.as_array().cloned());
        list.ok_or_else(|| self.fault(format_args!("{} must be a list", key.join("."))))
    }

    /// Rewrites only what differs, and keeps the members that `new` does not name.
    pub fn set(&mut self, key: &Key, new: &Value) -> Result<()> {
        match (self.get(key), new) {
            (Some(old), _) if old == new => Ok(()),
            (Some(Value::Object(_)), Value::Object(members)) => {
                members.iter().try_for_each(|(name, value)| self.set(&[key, &[name]].concat(), value))
            }
            _ if self.is_toml() => self.take(toml::set(&self.text, key, new)),
            _ => self.take(json::set(&self.text, key, new)),
        }
    }

    pub fn push(&mut self, key: &Key, item: &Value) -> Result<()> {
        match self.get(key) {
            None => self.set(key, &Value::Array(vec![item.clone()])),
            Some(_) => self.set(&[key, &[&self.list(key)?.len().to_string()]].concat(), item),
        }
    }

    /// With the tables and lists that this leaves empty.
    pub fn remove(&mut self, key: &Key) -> Result<()> {
        match self.get(key) {
            None => Ok(()),
            Some(_) if self.is_toml() => self.take(toml::remove(&self.text, key)),
            Some(_) => self.take(json::remove(&self.text, key)),
        }
    }

    /// Writes the new content beside the file, or beside what it is a link to.
    pub fn stage(&self) -> Result<Staged> {
        let stage = || {
            let path = behind_links(&self.path);
            let old = fs::metadata(&path).ok();
            if old.as_ref().is_some_and(|old| old.permissions().readonly()) {
                return Err(io::Error::other("it is read-only"));
            }
            if ["", "{}"].contains(&self.text.trim()) && path == self.path {
                return Ok(Staged { path, new: None });
            }
            let folder = path.parent().unwrap_or(&path);
            fs::create_dir_all(folder)?;
            let mut new = NamedTempFile::new_in(folder)?;
            let text = if self.has_crlf { &self.text.replace('\n', "\r\n") } else { &self.text };
            let text = if self.has_half_pair { &text.replace(SURROGATE_STAND_IN, SURROGATE) } else { text };
            write!(new, "{}{text}", if self.has_bom { BOM } else { "" })?;
            if let Some(old) = old {
                // Only root can give a file away, and only root is likely to edit another user's.
                let _ = fchown(&new, Some(old.uid()), Some(old.gid()));
                new.as_file().set_permissions(old.permissions())?;
            }
            new.as_file().sync_all()?;
            Ok(Staged { path, new: Some(new) })
        };
        stage().map_err(|error| unwritable(&self.path, error))
    }

    fn is_toml(&self) -> bool {
        self.path.extension().is_some_and(|extension| extension == "toml")
    }

    /// Each edit is parsed again, so none can leave a file that its host cannot read.
    fn take(&mut self, text: Edited) -> Result<()> {
        let parse = if self.is_toml() { toml::parse } else { json::parse };
        (self.value, self.text) =
            text.and_then(|text| Ok((parse(&text)?, text))).map_err(|why| self.fault(why))?;
        Ok(())
    }

    fn fault(&self, why: impl Display) -> Error {
        Code::InvalidConfig.because(format!(
            "{}: {why}; nothing was changed: mend the file and try again",
            self.path.display()
        ))
    }
}

pub struct Staged {
    path: PathBuf,
    /// `None` where nothing is left in the file.
    new: Option<NamedTempFile>,
}

impl Staged {
    pub fn commit(self) -> Result<()> {
        match self.new {
            Some(new) => new.persist(&self.path).map(drop).map_err(io::Error::from),
            None => fs::remove_file(&self.path),
        }
        .map_err(|error| unwritable(&self.path, error))
    }
}

/// Unlike `canonicalize`, this follows a link to a file that does not exist yet. Reading the file has
/// shown that the links form no loop.
fn behind_links(path: &Path) -> PathBuf {
    match fs::read_link(path) {
        Ok(target) => behind_links(&path.with_file_name("").join(target)),
        Err(_) => path.into(),
    }
}

fn unwritable(path: &Path, error: io::Error) -> Error {
    Code::Storage.because(format!(
        "cannot write {}: {error}; make it writable, or edit by hand what --print shows",
        path.display()
    ))
}
