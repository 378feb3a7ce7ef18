//! The chosen task: its figures against its limits, and the end of its transcript.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, Borders};
use subvisor_protocol::limits::Key;
use subvisor_protocol::units::Usd;
use unicode_width::UnicodeWidthChar;

use super::figures::{count, money, size, time};
use super::table::put;
use super::{ACCENT, DIM, alert, safe, standing, status_style, take_top};
use crate::top::app::App;
use crate::top::board::Tracked;
use crate::top::concern::{against_cap, nearness};
use crate::top::rows::Row;
use crate::top::transcript::{Entry, Tone};

pub fn draw(frame: &mut Frame, mut area: Rect, app: &App) {
    let rule = take_top(&mut area, 1);
    frame.render_widget(Block::new().borders(Borders::TOP), rule);
    let place = Line::from(place(app)).right_aligned();
    let title_room = Rect { width: rule.width.saturating_sub(place.width() as u16), ..rule };
    frame.render_widget(place, rule);
    let Some(task) = app.selected() else { return };
    let record = task.record();
    let title = [
        "─".into(),
        format!(" {} ", record.id).fg(ACCENT).bold(),
        standing(task, app),
        format!(" {} ", safe(&record.description)).bold(),
    ];
    put(frame, title_room, Line::from_iter(title));

    area = Rect { x: area.x + 1, width: area.width.saturating_sub(1), ..area };
    let message = record.message.iter().flat_map(|message| wrap(&safe(message), area.width.into()));
    let message = message.take(2).map(|line| Line::styled(line, status_style(record.status)));
    let fact_lines = if app.is_zoomed { 4 } else { (160 / area.width.max(1)).clamp(1, 2).into() };
    let facts = pack(facts(task, app), area.width.into()).into_iter().take(fact_lines);
    for line in facts.chain(message).collect::<Vec<_>>() {
        put(frame, take_top(&mut area, 1), line);
    }

    let (entries, height) = (&app.transcript.lines, area.height.into());
    let drawn = |entry| entry_lines(entry, app, area.width.into());
    let end = entries.len().saturating_sub(app.transcript.scrolled);
    let before: Vec<_> =
        entries.range(..end).rev().flat_map(|entry| drawn(entry).into_iter().rev()).take(height).collect();
    // Scrolled to its beginning, it is filled with what follows.
    let lines = before.into_iter().rev().chain(entries.range(end..).flat_map(drawn));
    for (line, row) in lines.zip(area.rows()) {
        put(frame, row, line);
    }
}

/// Where the view is, and how the table is arranged.
fn place(app: &App) -> Vec<Span<'static>> {
    if app.is_zoomed {
        let newer = Some(app.transcript.scrolled).filter(|&lines| lines > 0);
        return newer.map(|lines| format!(" {lines} lines back ").yellow()).into_iter().collect();
    }
    let (arrangement, shown) = (&app.arrangement, app.rows.iter().filter_map(Row::task).count());
    let filter = Some(&arrangement.filter).filter(|filter| !filter.is_empty());
    let filter = filter.map(|filter| format!(" /{}", safe(filter)).yellow().bold());
    let below = app.rows.iter().skip(app.window.end).filter_map(Row::task).count();
    let order = format!(
        " {shown} by {}{}{} ",
        arrangement.order,
        if arrangement.is_reversed { ", reversed" } else { "" },
        if below > 0 { format!(", {below} below") } else { String::new() }
    );
    filter.into_iter().chain([order.dim()]).collect()
}

/// Those that a narrow table has no column for come first.
fn facts(task: &Tracked, app: &App) -> Vec<[Span<'static>; 2]> {
    let record = task.record();
    let fact = |name: &str, value: Option<String>, style| {
        Some([format!("{name} ").dim(), Span::styled(value?, style)])
    };
    let plain = |name, value| fact(name, value, Style::new());
    let capped = |name, key, own: Option<u64>, show: fn(u64) -> String| {
        let value = match against_cap(task, key) {
            Some((used, cap)) if used > own.unwrap_or(0) => {
                Some(format!("{} of {} with nested", show(used), show(cap)))
            }
            Some((used, cap)) => Some(format!("{} of {}", show(used), show(cap))),
            None => own.map(show),
        };
        fact(name, value, alert(nearness(task, key)))
    };
    let deadline = task
        .vitals
        .deadline
        .map(|deadline| format!("in {} by {}", time(deadline.at.since(app.now)), deadline.key));
    let tokens = Some(record.usage.tokens()).filter(|&tokens| tokens > 0);
    let facts = [
        fact("deadline", deadline, alert(app.yardstick.deadline(task))),
        capped("cost", Key::MaxCostUsd, record.usage.cost_usd.map(|cost| cost.0), |cost| money(Usd(cost))),
        capped("tokens", Key::MaxTokens, tokens, count),
        capped("calls", Key::MaxToolCalls, record.tool_calls, count),
        plain("CPU", task.load().and(task.cpu).map(|percent| format!("{percent}%"))),
        plain("memory", task.load().map(|load| size(load.memory_bytes))),
        plain("tool", record.last_tool.as_deref().map(safe)),
        plain("role", record.role.as_deref().map(safe)),
        plain("model", record.model.as_deref().map(safe)),
        plain("session", Some(safe(record.session.as_str()))),
        plain("processes", task.load().map(|load| load.processes.to_string())),
        plain("run", (record.run > 1).then(|| record.run.to_string())),
        plain("attempt", (record.attempt > 1).then(|| record.attempt.to_string())),
        plain("in", app.is_zoomed.then(|| safe(&record.cwd))),
    ];
    facts.into_iter().flatten().collect()
}

/// Lines of whole facts.
fn pack(facts: Vec<[Span<'static>; 2]>, width: usize) -> Vec<Line<'static>> {
    let mut lines: Vec<Line> = Vec::new();
    for fact in facts {
        match lines.last_mut() {
            Some(line) if line.width() + 2 + fact[0].width() + fact[1].width() <= width => {
                line.extend(["  ".into()].into_iter().chain(fact));
            }
            _ => lines.push(Line::from_iter(fact)),
        }
    }
    lines
}

fn entry_lines(entry: &Entry, app: &App, width: usize) -> Vec<Line<'static>> {
    let style = match entry.tone {
        Tone::Text => Style::new(),
        Tone::Call => Style::new().fg(ACCENT),
        Tone::Result => DIM,
        Tone::Stderr => Style::new().magenta(),
        Tone::Note => Style::new().blue(),
        Tone::Warning => Style::new().yellow(),
    };
    let gutter = if app.subject.is_some_and(|subject| subject.has_events) { 6 } else { 0 };
    let mut ago = entry.at.map(|at| format!("{:>5}", time(app.now.since(at))));
    let is_cut = !app.is_zoomed && matches!(entry.tone, Tone::Call | Tone::Result);
    let texts = if is_cut { vec![entry.text()] } else { wrap(&entry.text(), width.saturating_sub(gutter)) };
    let line = |text| {
        Line::from_iter([
            format!("{:gutter$}", ago.take().unwrap_or_default()).dim(),
            Span::styled(text, style),
        ])
    };
    texts.into_iter().map(line).collect()
}

/// Breaks harmless text, after a space where there is one.
pub fn wrap(mut text: &str, width: usize) -> Vec<String> {
    let mut lines = Vec::new();
    loop {
        let mut used = 0;
        let overflow = text.char_indices().find(|&(at, c)| {
            used += c.width().unwrap_or(0);
            used > width && at > 0
        });
        let end = overflow.map_or(text.len(), |(at, _)| text[..at].rfind(' ').map_or(at, |space| space + 1));
        lines.push(text[..end].into());
        text = &text[end..];
        if text.is_empty() {
            return lines;
        }
    }
}
