//! Following a file of JSON lines that a CLI keeps of its own conversation.

use std::fs::{self, File};
use std::io::Read;
use std::path::PathBuf;

use serde_json::Value;

use super::json::parse;
use crate::agent::lines::{Line, Lines};

pub(super) struct Tail {
    file: File,
    lines: Lines,
}

impl Tail {
    pub(super) fn new(file: File) -> Self {
        Self { file, lines: Lines::default() }
    }

    /// Gives each line that was completed since the last call.
    pub(super) fn read(&mut self, mut each: impl FnMut(Value)) {
        let mut buffer = [0; 16 << 10];
        while let Ok(length @ 1..) = self.file.read(&mut buffer) {
            self.lines.push(&buffer[..length], |line| {
                if let Line::Whole(line) = line {
                    each(parse(&String::from_utf8_lossy(line)));
                }
            });
        }
    }
}

/// What a folder holds, where names begin with a date.
pub(super) fn latest_first(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    let mut paths: Vec<_> =
        fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    paths.into_iter().rev()
}

/// The first of `paths` whose name ends in `-ID.jsonl`.
pub(super) fn open_by_id(mut paths: impl Iterator<Item = PathBuf>, id: &str) -> Option<File> {
    let ending = format!("-{id}.jsonl");
    File::open(paths.find(|path| path.to_string_lossy().ends_with(&ending) && path.is_file())?).ok()
}
