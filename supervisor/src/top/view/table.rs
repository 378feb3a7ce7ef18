//! The table of tasks.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::{Color, Modifier, Style, Stylize};
use ratatui::text::{Line, Span};
use subvisor_protocol::units::Usd;

use super::columns::Column;
use super::figures::money;
use super::{ACCENT, DIM, alert, safe, take_top};
use crate::top::app::App;
use crate::top::rows::{Heading, Row};

/// For the mark of a flagged task.
const MARGIN: u16 = 2;

pub fn draw(frame: &mut Frame, mut area: Rect, app: &App) {
    let columns = Column::fitting(area.width.saturating_sub(MARGIN), &app.arrangement);
    let titles = take_top(&mut area, 1);
    frame.buffer_mut().set_style(titles, Style::new().reversed());
    cells(frame, titles, &columns, |column| {
        let (title, _, order) = column.definition();
        Some(if order == Some(app.arrangement.order) { title.fg(ACCENT).bold() } else { title.into() }.into())
    });
    if app.rows.is_empty() {
        let why = match app.board.tasks.is_empty() {
            true => "No live or recent tasks. They appear here as they start.",
            false => "No task passes the filter. Esc clears it.",
        };
        take_top(&mut area, 1);
        frame.render_widget(Line::from(why).dim().centered(), area);
    }
    let selected = app.selected().map(|task| task.record().id);
    for (row, line) in app.rows.iter().skip(app.window.start).zip(area.rows()) {
        let (task, branches) = match row {
            Row::Task { id, branches, .. } => (app.board.tasks.get(id), branches),
            Row::Session(heading) => {
                session(frame, line, &columns, heading);
                continue;
            }
        };
        let Some(task) = task else { continue };
        let level = app.yardstick.concern(task).map(|(level, _)| level);
        frame.render_widget(Span::styled(if level.is_some() { "!" } else { "" }, alert(level)), line);
        cells(frame, line, &columns, |column| column.cell(task, branches, app));
        if row.task() == selected {
            // Reversed, so that it shows with no colour too.
            let colour = alert(level).fg.unwrap_or(ACCENT);
            let bar = Style::new().fg(colour).bg(Color::Reset).reversed().remove_modifier(Modifier::DIM);
            frame.buffer_mut().set_style(line, bar);
        } else if !task.is_live() || !row.passes_filter() || app.outage.is_some() {
            frame.buffer_mut().set_style(line, DIM);
        }
    }
}

fn session(frame: &mut Frame, line: Rect, columns: &[(Column, u16)], heading: &Heading) {
    let sum = |usd: Usd| (usd.0 > 0).then(|| money(usd).blue().bold().into());
    cells(frame, line, columns, |column| match column {
        Column::Status => Some(format!("{} live", heading.live).blue().into()),
        Column::Cost => sum(heading.cost),
        Column::Rate => sum(heading.cost_a_minute),
        _ => None,
    });
    let before_figures = columns.iter().take_while(|(column, _)| *column != Column::Status);
    let width = before_figures.map(|(_, width)| width + 1).sum::<u16>().min(line.width);
    put(frame, Rect { width, ..line }, format!("▾ {}", safe(heading.name.as_str())).blue().bold().into());
}

fn cells(
    frame: &mut Frame,
    line: Rect,
    columns: &[(Column, u16)],
    cell: impl Fn(Column) -> Option<Line<'static>>,
) {
    let mut x = line.x + MARGIN;
    for &(column, width) in columns {
        if let Some(text) = cell(column) {
            let area = Rect { x, width, ..line }.intersection(line);
            put(frame, area, if column.is_figure() { text.right_aligned() } else { text });
        }
        x += width + 1;
    }
}

/// Draws a line, with an ellipsis where it is cut.
pub fn put(frame: &mut Frame, area: Rect, line: Line) {
    if line.width() <= area.width.into() || area.is_empty() {
        return frame.render_widget(line, area);
    }
    frame.render_widget(line, Rect { width: area.width - 1, ..area });
    frame.render_widget("…".dim(), Rect { x: area.right() - 1, width: 1, ..area });
}
