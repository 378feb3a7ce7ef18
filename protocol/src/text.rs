//! Reading text as people save it, and making a task's text short and harmless.

use std::borrow::Cow;

/// The most names that a message offers.
const MOST_LISTED: usize = 30;

/// The text without its byte order mark, or why it is none. Guessing an encoding would change words unseen.
pub fn decode(bytes: &[u8]) -> Result<&str, String> {
    match str::from_utf8(bytes) {
        // UTF-16 with no mark can pass for UTF-8.
        Ok(_) if bytes.iter().take(2).any(|&byte| byte == 0) => Err(0),
        Ok(text) => Ok(text.trim_start_matches('\u{feff}')),
        Err(error) => Err(error.valid_up_to()),
    }
    .map_err(|at| {
        let line = bytes[..at].split(|&byte| byte == b'\n').count();
        format!("line {line} is not UTF-8; save it as that, or convert it with iconv")
    })
}

/// As [`str::lines`], but a lone CR ends one too, so that a comment cannot swallow what follows it.
pub fn lines(text: &str) -> impl Iterator<Item = &str> {
    text.lines().flat_map(|line| line.trim_end_matches('\r').split('\r'))
}

/// At most `max` bytes of `text`, ending in an ellipsis where it was cut.
pub fn clip(text: &str, max: usize) -> Cow<'_, str> {
    if text.len() <= max {
        return text.into();
    }
    format!("{}…", &text[..text.floor_char_boundary(max.saturating_sub('…'.len_utf8()))]).into()
}

/// One line that cannot move a terminal's cursor or reorder what follows it.
pub fn harmless(text: &str) -> Cow<'_, str> {
    let acts = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(acts) {
        return text.into();
    }
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if acts(c) { safe.extend(c.escape_default()) } else { safe.push(c) }
    }
    safe.into()
}

/// Somebody's input, fit to stand inside a one-line message.
pub fn quote(text: &str) -> String {
    format!("`{}`", harmless(&clip(text, 300)))
}

/// "did you mean …?" where one of `known` is near `typed`.
pub fn suggest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let typed = clip(typed, 100).to_lowercase();
    known
        .into_iter()
        .map(|name| (strsim::jaro_winkler(&typed, &name.to_lowercase()), name))
        // In a short name, one slip takes most of the likeness.
        .filter(|(likeness, name)| {
            *likeness > 0.8 || name.len() > 2 && strsim::osa_distance(&typed, name) == 1
        })
        .max_by(|a, b| a.0.total_cmp(&b.0))
        .map(|(_, name)| format!("did you mean `{name}`?"))
}

/// [`suggest`], or else the list.
pub fn suggest_or_list(typed: &str, known: &[&str]) -> String {
    suggest(typed, known.iter().copied()).unwrap_or_else(|| match known.split_at_checked(MOST_LISTED) {
        Some((first, rest @ [_, ..])) => format!("use one of {} and {} more", first.join(", "), rest.len()),
        _ => format!("use one of {}", known.join(", ")),
    })
}

/// The length of `bytes` without a character that is cut off at their end.
pub fn whole_characters(bytes: &[u8]) -> usize {
    let cut_off = |start: &usize| {
        str::from_utf8(&bytes[*start..]).is_err_and(|e| e.valid_up_to() == 0 && e.error_len().is_none())
    };
    (bytes.len().saturating_sub(3)..bytes.len()).find(cut_off).unwrap_or(bytes.len())
}

/// How many of the first bytes belong to a character that began before them.
pub fn character_remainder(bytes: &[u8]) -> usize {
    bytes.iter().take(3).take_while(|&&byte| byte & 0xc0 == 0x80).count()
}
