//! Replacing the values of secret variables with `***`, also where a write splits one.

use std::sync::Arc;

use memchr::memmem::Finder;
use subvisor_protocol::Bytes;

const SUFFIXES: [&str; 4] = ["KEY", "TOKEN", "SECRET", "PASSWORD"];
/// Shorter values, such as `true`, would mask ordinary words.
const MIN_CHARACTERS: usize = 12;
const MASK: &[u8] = b"***";

#[derive(Clone, Default)]
pub struct Secrets(Arc<[Finder<'static>]>);

impl Secrets {
    pub fn among<'a>(variables: impl IntoIterator<Item = (&'a Bytes, &'a Bytes)>) -> Self {
        let mut spellings = Vec::new();
        for (_, value) in variables.into_iter().filter(|(name, value)| Self::is_secret(name, value)) {
            // A program that prints JSON writes a secret's quotes and line breaks as escapes.
            let quoted = serde_json::Value::from(value.lossy()).to_string();
            spellings.extend([value.0.clone(), quoted[1..quoted.len() - 1].into()]);
        }
        spellings.sort();
        spellings.dedup();
        Self(spellings.iter().map(|spelling| Finder::new(spelling).into_owned()).collect())
    }

    pub fn is_secret(name: &Bytes, value: &Bytes) -> bool {
        let ends_in = |suffix: &&str| {
            name.0
                .len()
                .checked_sub(suffix.len())
                .is_some_and(|at| name.0[at..].eq_ignore_ascii_case(suffix.as_bytes()))
        };
        SUFFIXES.iter().any(ends_in)
            && value.lossy().chars().count() >= MIN_CHARACTERS
            && !is_path(&value.lossy())
    }

    pub fn mask(&self, text: &str) -> String {
        let mut masker = Masker::new(self.clone());
        let mut masked = Vec::new();
        masker.push(text.as_bytes(), |piece| masked.extend(piece));
        masked.extend(masker.finish());
        String::from_utf8_lossy(&masked).into()
    }

    /// Where the earliest tail of `bytes` begins that more bytes could turn into a secret.
    fn unsettled_from(&self, bytes: &[u8]) -> usize {
        let earliest = |secret: &[u8]| {
            let from = bytes.len().saturating_sub(secret.len() - 1);
            memchr::memchr_iter(secret[0], &bytes[from..])
                .map(|at| from + at)
                .find(|&at| secret.starts_with(&bytes[at..]))
        };
        self.0.iter().filter_map(|finder| earliest(finder.needle())).min().unwrap_or(bytes.len())
    }

    /// The start and end of each secret in `bytes`, overlapping ones too, by start.
    fn find(&self, bytes: &[u8]) -> Vec<(usize, usize)> {
        let mut found = Vec::new();
        for finder in self.0.iter() {
            let starts =
                std::iter::successors(finder.find(bytes), |at| Some(at + 1 + finder.find(&bytes[at + 1..])?));
            found.extend(starts.map(|start| (start, start + finder.needle().len())));
        }
        found.sort_unstable();
        found
    }
}

/// One key in 64 begins with a slash in base64, so the first folder has to read like a name too.
fn is_path(value: &str) -> bool {
    let is_name =
        |folder: &str| folder.len() >= 3 && !folder.contains(|c: char| c.is_ascii_uppercase() || c == '+');
    match value.strip_prefix('/') {
        Some(rest) => {
            rest.split_once('/').is_some_and(|(folder, _)| is_name(folder))
                || std::fs::exists(value).unwrap_or(false)
        }
        None => ["~/", "./", "../"].iter().any(|start| value.starts_with(start)),
    }
}

pub(crate) struct Masker {
    secrets: Secrets,
    /// The end of the stream, while it could be the beginning of a secret.
    held: Vec<u8>,
    /// How many held bytes are part of a secret whose mask is already out.
    covered: usize,
}

impl Masker {
    pub(crate) fn new(secrets: Secrets) -> Self {
        Self { secrets, held: Vec::new(), covered: 0 }
    }

    pub(crate) fn push(&mut self, bytes: &[u8], emit: impl FnOnce(&[u8])) {
        let mut joined = std::mem::take(&mut self.held);
        let bytes = if joined.is_empty() {
            bytes
        } else {
            joined.extend(bytes);
            &joined
        };
        let settled = self.secrets.unsettled_from(bytes);
        self.settle(bytes, settled, emit);
    }

    pub(crate) fn finish(&mut self) -> Vec<u8> {
        let (held, mut rest) = (std::mem::take(&mut self.held), Vec::new());
        self.settle(&held, held.len(), |masked| rest.extend(masked));
        rest
    }

    fn settle(&mut self, bytes: &[u8], settled: usize, emit: impl FnOnce(&[u8])) {
        let mut masked = Vec::new();
        let mut cursor = self.covered;
        for (start, end) in self.secrets.find(bytes).into_iter().take_while(|(start, _)| *start < settled) {
            if start >= cursor {
                masked.extend(&bytes[cursor..start]);
                masked.extend(MASK);
            }
            cursor = cursor.max(end);
        }
        let plain = &bytes[cursor.min(settled)..settled];
        if masked.is_empty() {
            emit(plain);
        } else {
            masked.extend(plain);
            emit(&masked);
        }
        self.held = bytes[settled..].into();
        self.covered = cursor.saturating_sub(settled);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn secrets(variables: &[(&str, &str)]) -> Secrets {
        let variables: Vec<(Bytes, Bytes)> =
            variables.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Secrets::among(variables.iter().map(|(name, value)| (name, value)))
    }

    #[test]
    fn short_values_paths_and_other_names_are_not_secrets() {
        let plain =
            [("A_KEY", "elevenchars"), ("SSH_KEY", "/home/me/.ssh/id_rsa"), ("KEYBOARD", "twelve chars")];
        let text = plain.map(|(_, value)| value).join(" ");
        assert_eq!(secrets(&plain).mask(&text), text);
    }

    #[test]
    fn a_base64_key_that_begins_with_a_slash_is_no_path() {
        assert_eq!(secrets(&[("AWS_KEY", "/wJalrXUt/nFEMIK7MD")]).mask("=/wJalrXUt/nFEMIK7MD."), "=***.");
    }

    #[test]
    fn a_secret_is_found_in_its_json_spelling() {
        assert_eq!(
            secrets(&[("db_password", "say \"open\"\nplease")]).mask(r#"["say \"open\"\nplease"]"#),
            r#"["***"]"#
        );
    }

    proptest! {
        #![proptest_config(crate::output::seeded())]

        #[test]
        fn no_way_of_splitting_changes_what_is_masked(
            first in "[ab]{12,14}", second in "[ab]{12,20}",
            picks in prop::collection::vec((0..4, "[abc]{0,5}"), 0..12), chunk in 1usize..30,
        ) {
            let secrets = secrets(&[("A_TOKEN", &first), ("B_TOKEN", &second)]);
            let piece = |(pick, filler): &(i32, String)| [&first[..], &second, &first[..7], filler][*pick as usize].to_owned();
            let text: String = picks.iter().map(piece).collect();
            let (mut masker, mut masked) = (Masker::new(secrets.clone()), Vec::new());
            text.as_bytes().chunks(chunk).for_each(|chunk| masker.push(chunk, |piece| masked.extend(piece)));
            masked.extend(masker.finish());
            let masked = String::from_utf8(masked).unwrap();
            prop_assert!(!masked.contains(&first) && !masked.contains(&second));
            prop_assert_eq!(masked.matches('c').count(), text.matches('c').count());
            prop_assert_eq!(masked, secrets.mask(&text));
        }
    }
}
