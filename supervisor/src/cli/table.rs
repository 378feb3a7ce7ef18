//! Tables that fit the terminal. The last column gives way, and then the optional ones.

use anstyle::Style;
use subvisor_protocol::text::harmless;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use super::print::{BOLD, styled};

const GAP: &str = "  ";
const LAST_COLUMN_AT_LEAST: usize = 20;
const OTHER_COLUMNS_AT_MOST: usize = 40;

pub struct Column {
    title: &'static str,
    cells: Vec<(Style, String)>,
    right_aligned: bool,
    optional: bool,
    whole: bool,
}

impl Column {
    pub fn new(title: &'static str, cells: impl Iterator<Item = impl ToString>) -> Self {
        Self::styled(title, cells.map(|cell| (Style::new(), cell.to_string())))
    }

    pub fn styled(title: &'static str, cells: impl Iterator<Item = (Style, String)>) -> Self {
        let cells = cells.map(|(style, text)| (style, harmless(&text).into_owned())).collect();
        Self { title, cells, right_aligned: false, optional: false, whole: false }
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

    fn width(&self) -> usize {
        self.cells
            .iter()
            .map(|(_, text)| text.width())
            .fold(self.title.len(), usize::max)
            .min(OTHER_COLUMNS_AT_MOST)
    }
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
    columns.retain(|column| !column.optional || column.cells.iter().any(|(_, text)| !text.is_empty()));
    let total = width();
    let before_last = |columns: &[Column]| {
        columns.iter().rev().skip(1).map(|column| column.width() + GAP.len()).sum::<usize>()
    };
    while before_last(&columns) + LAST_COLUMN_AT_LEAST > total
        && let Some(spare) = columns.iter().rposition(|column| column.optional)
    {
        columns.remove(spare);
    }
    let mut widths: Vec<_> = columns.iter().map(Column::width).collect();
    let room = total.saturating_sub(before_last(&columns)).max(LAST_COLUMN_AT_LEAST / 2);
    widths.last_mut().into_iter().for_each(|last| *last = room);

    let mut table = String::new();
    for row in 0..=columns.first().map_or(0, |column| column.cells.len()) {
        let start = table.len();
        for (place, (column, &width)) in columns.iter().zip(&widths).enumerate() {
            let (style, text) = row
                .checked_sub(1)
                .map_or((BOLD, column.title), |row| (column.cells[row].0, &column.cells[row].1));
            let text = if column.whole { text.into() } else { fit(text, width) };
            let padding =
                " ".repeat(if place + 1 == columns.len() { 0 } else { width.saturating_sub(text.width()) });
            let (before, after) = if column.right_aligned { (&*padding, "") } else { ("", &*padding) };
            table.extend([before, &styled(style, text), after, GAP]);
        }
        table.truncate(start + table[start..].trim_end().len());
        table.push('\n');
    }
    table
}
