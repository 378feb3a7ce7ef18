//! Drawing. Only the rows in sight are worked out.

mod columns;
mod figures;
mod header;
mod pane;
mod popups;
mod table;

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use subvisor_protocol::Status;
use subvisor_protocol::text::{clip, harmless};

use super::app::{App, Mode};
use super::board::Tracked;
use super::concern::Level;

/// Readable on a light background and on a dark one, as are the other named colours.
const ACCENT: Color = Color::Cyan;
const DIM: Style = Style::new().dim();
/// Below this height the header is one line, and there is no pane.
const ROOMY: u16 = 16;

pub fn draw(frame: &mut Frame, app: &mut App, has_colour: bool) {
    let mut rest = frame.area();
    let is_roomy = rest.height >= ROOMY;
    let header = take_top(&mut rest, if is_roomy { 3 } else { 1 });
    let body = rest.height.saturating_sub(1);
    let pane = if app.is_zoomed { body } else { u16::from(is_roomy) * (body * 2 / 5).min(16) };
    let (table, pane) = (take_top(&mut rest, body - pane), take_top(&mut rest, pane));
    if !app.is_zoomed {
        app.fit_window(table.height.saturating_sub(1).into());
        table::draw(frame, table, app);
    }
    header::draw(frame, header, app);
    pane::draw(frame, pane, app);
    footer(frame, rest, app);
    popups::draw(frame, app);
    if !has_colour {
        for cell in &mut frame.buffer_mut().content {
            cell.fg = Color::Reset;
            cell.bg = Color::Reset;
        }
    }
}

fn take_top(area: &mut Rect, height: u16) -> Rect {
    let top = Rect { height: height.min(area.height), ..*area };
    area.y = top.bottom();
    area.height -= top.height;
    top
}

fn footer(frame: &mut Frame, area: Rect, app: &App) {
    let browsing = [
        ("?", "help"),
        ("s", "stop"),
        ("e", "extend"),
        ("l", "limit"),
        ("n", "next flag"),
        ("/", "filter"),
        ("<>", "sort"),
        ("q", "quit"),
        ("Enter", "zoom"),
        ("t", "tree"),
        ("r", "reverse"),
    ];
    let zoomed = [("Esc", "back"), ("↑↓", "scroll"), ("G", "follow")];
    let line = match (&app.mode, &app.notice) {
        (Mode::Filtering, _) => {
            let mut line =
                Line::from_iter([" /".fg(ACCENT).bold(), safe(&app.arrangement.filter).into(), cursor()]);
            line.push_span("  ");
            line.extend(keys(&[("Enter", "keep"), ("Esc", "clear"), ("!word", "without")], area.width));
            line
        }
        (_, Some(notice)) => {
            let colour = if notice.is_failure { Color::Red } else { Color::Green };
            let lines = pane::wrap(&safe(&notice.text), area.width.saturating_sub(1).into());
            // A refusal ends in the way out, so it takes the room that it needs.
            let rows = (0..area.bottom()).rev().map(|y| Rect { y, ..area });
            for (text, row) in lines.iter().rev().zip(rows) {
                frame.render_widget(ratatui::widgets::Clear, row);
                frame.render_widget(format!(" {text}").fg(colour).bold(), row);
            }
            return;
        }
        _ if app.is_zoomed => keys(&[&zoomed, &browsing[1..5], &browsing[7..8]].concat(), area.width),
        _ => keys(&browsing, area.width),
    };
    frame.render_widget(line, area);
}

/// As many whole hints as fit.
fn keys(hints: &[(&'static str, &'static str)], width: u16) -> Line<'static> {
    let mut line = Line::default();
    for &(key, does) in hints {
        let hint = [format!(" {key}").fg(ACCENT).bold(), format!(" {does} ").into()];
        if line.width() + hint.iter().map(Span::width).sum::<usize>() > usize::from(width) + 1 {
            break;
        }
        line.extend(hint);
    }
    line
}

fn cursor() -> Span<'static> {
    " ".reversed()
}

/// The one way by which a task's text reaches the screen.
fn safe(text: &str) -> String {
    harmless(&clip(text, 1000)).into()
}

fn alert(level: Option<Level>) -> Style {
    match level {
        None => Style::new(),
        Some(Level::Warning) => Style::new().yellow().bold(),
        Some(Level::Alarm) => Style::new().red().bold(),
    }
}

fn status_style(status: Status) -> Style {
    match status {
        Status::Pending => DIM,
        Status::Running => Style::new().cyan(),
        Status::Stopping | Status::Cancelled => Style::new().yellow(),
        Status::Completed => Style::new().green(),
        Status::Failed => Style::new().red(),
    }
}

/// Its flag, or else its status.
fn standing(task: &Tracked, app: &App) -> Span<'static> {
    match (app.yardstick.concern(task), task.record().status) {
        (Some((level, cause)), _) => Span::styled(<&str>::from(cause), alert(Some(level))),
        (None, status) => Span::styled(status.to_string(), status_style(status)),
    }
}
