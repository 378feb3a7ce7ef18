//! Keeping a task's key, and its arguments for `continue`, without the secrets in them.

use std::collections::BTreeMap;
use subvisor_protocol::text::quote;
use subvisor_protocol::{Bytes, Result};
use subvisor_worker::output::Secrets;

use super::invalid;

/// Masking alone would make two keys one, and give a caller the other's task. So a digest follows:
/// FNV-1a, which unlike the standard library's stays the same from build to build.
pub(super) fn veil_key(key: &str, secrets: &Secrets) -> String {
    let masked = secrets.mask(key);
    if masked == key {
        return key.into();
    }
    let mix = |digest: u64, byte| (digest ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{masked}#{:016x}", key.bytes().fold(0xcbf2_9ce4_8422_2325, mix))
}

/// Arguments fit for the database: each secret is replaced by its variable's name between NULs,
/// which no real argument holds.
pub(super) fn veil<'a>(
    words: &[Bytes],
    variables: impl Iterator<Item = (&'a Bytes, &'a Bytes)>,
) -> Vec<Bytes> {
    let mut words = words.to_vec();
    for (name, value) in variables.filter(|(name, value)| Secrets::is_secret(name, value)) {
        let finder = memchr::memmem::Finder::new(&value.0);
        for Bytes(word) in &mut words {
            let (mut veiled, mut from) = (Vec::new(), 0);
            for at in finder.find_iter(word) {
                veiled.extend([&word[from..at], &[0], &name.0, &[0]].concat());
                from = at + value.0.len();
            }
            word.splice(..from, veiled);
        }
    }
    words
}

pub(super) fn unveil(word: &Bytes, variables: &BTreeMap<&Bytes, &Bytes>) -> Result<Bytes> {
    let mut plain = Vec::new();
    for (place, part) in word.0.split(|&byte| byte == 0).map(|part| Bytes(part.into())).enumerate() {
        let unset = || {
            invalid(format!(
                "the program's arguments held the value of {}; set it to continue",
                quote(&part.lossy())
            ))
        };
        plain.extend(if place % 2 == 0 { &part.0 } else { &variables.get(&part).ok_or_else(unset)?.0 });
    }
    Ok(Bytes(plain))
}
