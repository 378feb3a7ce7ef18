//! Tables that fit the terminal. The last column gives way, and then the optional ones.

use std::borrow::Cow;
use std::fmt::{Display, Write};

use anstyle::Style;
use subvisor_protocol::text::harmless;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::print::{BOLD, styled, takes_colour};

const GAP: &str = "  ";
const LAST_COLUMN_AT_LEAST: usize = 20;
const OTHER_COLUMNS_AT_MOST: usize = BLANKS.len();
const BLANKS: &str = "                                        ";

pub struct Column {
    title: &'static str,
    /// All cells in one string, as a list can have very many.
    text: String,
    ends: Vec<usize>,
    /// Empty where no cell has one.
    styles: Vec<Style>,
    width: usize,
    right_aligned: bool,
    optional: bool,
    whole: bool,
}

impl Column {
    pub fn new(title: &'static str, cells: impl Iterator<Item = impl Display>) -> Self {
        let (mut text, mut width) = (String::new(), title.len());
        let add = |cell| {
            let start = text.len();
            let _ = write!(text, "{cell}");
            if !is_plain(&text[start..]) {
                let raw = text.split_off(start);
                text.push_str(&harmless(&raw));
            }
            width = width.max(width_of(&text[start..]));
            text.len()
        };
        let ends = cells.map(add).collect();
        let width = width.min(OTHER_COLUMNS_AT_MOST);
        Self {
            title,
            text,
            ends,
            styles: Vec::new(),
            width,
            right_aligned: false,
            optional: false,
            whole: false,
        }
    }

    pub fn styled(self, styles: impl Iterator<Item = Style>) -> Self {
        Self { styles: styles.filter(|_| takes_colour()).collect(), ..self }
    }

    fn cell(&self, row: usize) -> (Style, &str) {
        let start = row.checked_sub(1).map_or(0, |above| self.ends[above]);
        (self.styles.get(row).copied().unwrap_or_default(), &self.text[start..self.ends[row]])
    }

    pub fn right_aligned(self) -> Self {
        Self { right_aligned: true, ..self }
    }

    /// Left out where it is empty, or there is no room.
    pub fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// Never cut, for text that would mislead in part. Its lines may be too long instead.
    pub fn whole(self) -> Self {
        Self { whole: true, ..self }
    }
}

fn is_plain(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

fn width_of(text: &str) -> usize {
    if is_plain(text) { text.len() } else { text.width() }
}

/// The terminal's width, else `COLUMNS`, else 80.
pub fn width() -> usize {
    let of_terminal =
        terminal_size::terminal_size_of(std::io::stdout()).map(|(width, _)| usize::from(width.0));
    of_terminal.or_else(|| std::env::var("COLUMNS").ok()?.parse().ok()).unwrap_or(80)
}

/// At most `width` cells of `text`.
pub fn fit(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.into();
    }
    let mut used = 0;
    let fits = |c: &char| {
        used += c.width().unwrap_or(0);
        used < width
    };
    text.chars().take_while(fits).chain(['…']).collect()
}

pub fn render(mut columns: Vec<Column>) -> String {
    columns.retain(|column| !column.optional || !column.text.is_empty());
    let total = width();
    let before_last = |columns: &[Column]| {
        columns.iter().rev().skip(1).map(|column| column.width + GAP.len()).sum::<usize>()
    };
    while before_last(&columns) + LAST_COLUMN_AT_LEAST > total
        && let Some(spare) = columns.iter().rposition(|column| column.optional)
    {
        columns.remove(spare);
    }
    let mut widths: Vec<_> = columns.iter().map(|column| column.width).collect();
    let room = total.saturating_sub(before_last(&columns)).max(LAST_COLUMN_AT_LEAST / 2);
    widths.last_mut().into_iter().for_each(|last| *last = room);

    let mut table = String::new();
    for row in 0..=columns.first().map_or(0, |column| column.ends.len()) {
        let start = table.len();
        for (place, (column, &width)) in columns.iter().zip(&widths).enumerate() {
            let (style, text) = row.checked_sub(1).map_or((BOLD, column.title), |row| column.cell(row));
            let text: Cow<str> =
                if column.whole || width_of(text) <= width { text.into() } else { fit(text, width).into() };
            let padding = if place + 1 == columns.len() {
                ""
            } else {
                &BLANKS[..width.saturating_sub(width_of(&text))]
            };
            let (before, after) = if column.right_aligned { (padding, "") } else { ("", padding) };
            let text = if takes_colour() { styled(style, text).into() } else { text };
            table.extend([before, &text, after, GAP]);
        }
        table.truncate(start + table[start..].trim_end().len());
        table.push('\n');
    }
    table
}
