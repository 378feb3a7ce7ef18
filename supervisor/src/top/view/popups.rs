//! The dialogs and the help, over the rest.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line, Span};
use ratatui::widgets::{Block, BorderType, Clear, Padding};
use subvisor_protocol::units::show_duration;

use super::figures::time;
use super::pane::wrap;
use super::table::put;
use super::{ACCENT, cursor, keys, safe};
use crate::top::app::{App, Mode};
use crate::top::board::Tracked;
use crate::top::dialog::{Dialog, Question};

const WIDTH: u16 = 72;
/// The border and the padding.
const FRAMING: u16 = 4;
const LIMITS_SHOWN: usize = 5;

const KEYS: [(&str, &str); 11] = [
    ("↑ ↓ j k", "choose a task; also PgUp PgDn g G"),
    ("n Tab", "go to the next flagged task"),
    ("Enter", "give the transcript the whole screen, and scroll it"),
    ("s", "stop the task, after a confirmation"),
    ("e", "extend its nearest deadline"),
    ("l", "change any of its limits"),
    ("/", "filter by words; !word leaves out; Esc clears"),
    ("< > ← →", "sort by another column"),
    ("r", "reverse the order"),
    ("t", "a tree by session and parent, or one list"),
    ("q Ctrl-C", "quit; the tasks go on"),
];
const FLAGS: [(&str, &str); 4] = [
    ("spending", "three times as fast as is usual here"),
    ("silent", "no progress for two minutes, or for most of its clock"),
    ("expiring", "three quarters of the way to a deadline"),
    ("near cap", "three quarters of its calls, cost, tokens or memory"),
];

pub fn draw(frame: &mut Frame, app: &App) {
    let width = WIDTH.min(frame.area().width).saturating_sub(FRAMING);
    match &app.mode {
        Mode::Browsing | Mode::Filtering => {}
        Mode::Help => {
            let entry = |(name, meaning): (&str, &'static str), colour: Color| {
                Line::from_iter([format!("{name:<10}").fg(colour).bold(), meaning.into()])
            };
            let (keys, flags) =
                (KEYS.map(|key| entry(key, ACCENT)), FLAGS.map(|flag| entry(flag, Color::Yellow)));
            popup(frame, "Keys and flags", ACCENT, [&keys[..], &[Line::default()], &flags].concat());
        }
        Mode::Asking(dialog) => {
            let (verb, colour) = match dialog.question {
                Question::Stop => ("Stop", Color::Red),
                Question::Extend { .. } => ("Extend the deadline of", ACCENT),
                Question::Limit => ("Change a limit of", ACCENT),
            };
            let task = app.board.tasks.get(&dialog.run.task);
            let lines = match task.filter(|task| task.is_live() && task.record().run_id() == dialog.run) {
                Some(task) => question(dialog, task, app, width),
                None => vec!["It has ended meanwhile.".into(), keys(&[("Esc", "close")], width)],
            };
            popup(frame, &format!("{verb} {}", dialog.run.task), colour, lines);
        }
    }
}

fn question(dialog: &Dialog, task: &Tracked, app: &App, width: u16) -> Vec<Line<'static>> {
    let (id, limits) = (dialog.run.task, &task.vitals.limits);
    let mut lines = vec![safe(&task.record().description).bold().into()];
    let field = |name: &'static str| {
        let style = if dialog.is_suggestion { Style::new().underlined() } else { Style::new() };
        Line::from_iter([name.fg(ACCENT), Span::styled(safe(&dialog.typed), style.bold()), cursor()])
    };
    let hints: &[_] = match dialog.question {
        Question::Stop => {
            let is_nested =
                |other: &&Tracked| app.board.ancestors(other).any(|above| above.record().id == id);
            let nested = app.board.tasks.values().filter(|other| other.is_live()).filter(is_nested).count();
            if task.has_processes() {
                lines.push(
                    format!(
                        "It gets {} to end by itself, and is then killed.",
                        show_duration(limits.grace())
                    )
                    .into(),
                );
            }
            lines.extend(
                (nested > 0).then(|| format!("Nested tasks that stop with it: {nested}").yellow().into()),
            );
            &[("y", "stop"), ("K", "kill at once"), ("Esc", "leave it")]
        }
        Question::Extend { key, limit } => {
            let left = task.left(app.now).map(|left| format!(", and {} is left", time(left)));
            lines.push(format!("{key} is {}{}.", show_duration(limit), left.unwrap_or_default()).into());
            lines.extend([Line::default(), field("Add: ")]);
            &[("Enter", "extend"), ("off", "lifts it"), ("Esc", "leave it")]
        }
        Question::Limit => {
            let mut known =
                dialog.candidates().map(|key| format!("{key}={}", key.show(limits.get(key))).dim().into());
            // Always as many lines, so that the field stays where it is.
            lines.extend((0..LIMITS_SHOWN).map(|_| known.next().unwrap_or_default()));
            lines.push(field("KEY=VALUE: "));
            &[("Enter", "set"), ("Tab", "complete"), ("Esc", "leave it")]
        }
    };
    let complaint = wrap(&safe(dialog.complaint.as_deref().unwrap_or_default()), width.into());
    lines.extend(complaint.into_iter().map(|line| line.red().into()));
    lines.push(keys(hints, width).centered());
    lines
}

fn popup(frame: &mut Frame, title: &str, colour: Color, lines: Vec<Line>) {
    let screen = frame.area();
    let (width, height) = (WIDTH.min(screen.width), (lines.len() as u16 + 2).min(screen.height));
    let area = Rect::new((screen.width - width) / 2, (screen.height - height) / 3, width, height);
    let block = Block::bordered().border_type(BorderType::Rounded).border_style(colour);
    let block = block.title(format!(" {title} ").bold()).padding(Padding::horizontal(1));
    let inner = block.inner(area);
    // A cell further, as a wide character there would cover the border.
    frame.render_widget(
        Clear,
        Rect { x: area.x.saturating_sub(1), width: width + 2, ..area }.intersection(screen),
    );
    frame.render_widget(block, area);
    for (line, row) in lines.into_iter().zip(inner.rows()) {
        put(frame, row, line);
    }
}
