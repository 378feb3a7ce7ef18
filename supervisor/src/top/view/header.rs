//! Totals, and the two tasks that an operator looks for first, wherever their rows are.

use ratatui::Frame;
use ratatui::layout::Rect;
use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};
use subvisor_protocol::units::Usd;
use subvisor_protocol::{Status, Usage};

use super::columns::rate;
use super::figures::{count, graph, money, time};
use super::table::put;
use super::{ACCENT, alert, safe, status_style, take_top};
use crate::top::app::App;
use crate::top::board::Tracked;
use crate::top::concern::unexpected_silence;
use crate::top::series::Series;

const SECONDS_A_CELL: u64 = 3;
/// Each bar sums this many cells, as usage comes in lumps.
const SMOOTHING: usize = 5;

pub fn draw(frame: &mut Frame, mut area: Rect, app: &App) {
    let (now, tasks) = (app.now, || app.board.tasks.values());
    title(frame, take_top(&mut area, 1), app);

    let usage = tasks().fold(Usage::default(), |sum, task| sum.plus(task.record().usage));
    let sum = |figure: &dyn Fn(&Tracked) -> u64| tasks().map(figure).fold(0, u64::saturating_add);
    let spender = tasks().max_by_key(|task| (task.cost_a_minute(now), task.tokens_a_minute(now)));
    let spender = spender.and_then(|task| {
        Some((task, Span::styled(format!("{}/min", rate(task, app)?), alert(app.yardstick.spending(task)))))
    });
    let spending =
        [money(usage.cost_usd.unwrap_or_default()), money(Usd(sum(&|task| task.cost_a_minute(now).0)))];
    let spent = (&app.board.spending, Style::new().magenta());
    gauge(frame, take_top(&mut area, 1), app, ["cost", "spends most"], spending, spent, spender);

    let quietest =
        tasks().filter_map(|task| Some((task, unexpected_silence(task, now)?))).max_by_key(|(_, idle)| *idle);
    let quietest =
        quietest.map(|(task, idle)| (task, Span::styled(time(idle), alert(app.yardstick.silence(task)))));
    let tokens = [count(usage.tokens()), count(sum(&|task| task.tokens_a_minute(now)))];
    gauge(
        frame,
        area,
        app,
        ["tokens", "idle longest"],
        tokens,
        (&app.board.tokens, Style::new().green()),
        quietest,
    );
}

fn title(frame: &mut Frame, area: Rect, app: &App) {
    if let Some((since, why)) = &app.outage {
        let text = format!(" Out of date for {}: {}", time(app.now.since(*since)), safe(why));
        frame.buffer_mut().set_style(area, Style::new().red().bold().reversed());
        return put(frame, area, text.into());
    }
    let tasks = || app.board.tasks.values();
    let mut line = Line::from(" subvisor".fg(ACCENT).bold());
    let levels: Vec<_> = tasks().filter_map(|task| Some(app.yardstick.concern(task)?.0)).collect();
    let by_status = [
        Status::Running,
        Status::Stopping,
        Status::Pending,
        Status::Failed,
        Status::Cancelled,
        Status::Completed,
    ]
    .map(|status| {
        (
            tasks().filter(|task| task.record().status == status).count(),
            status.to_string(),
            status_style(status),
        )
    });
    let flagged = (levels.len(), "flagged".into(), alert(levels.into_iter().max()));
    for (number, name, style) in [flagged].into_iter().chain(by_status).filter(|(number, ..)| *number > 0) {
        line.extend([
            Span::styled(format!("  {number}"), style.bold()),
            Span::styled(format!(" {name}"), style),
        ]);
    }
    put(frame, area, line);
}

/// A total, its rate and graph, and the task that stands out.
fn gauge(
    frame: &mut Frame,
    area: Rect,
    app: &App,
    [name, distinction]: [&str; 2],
    [total, rate]: [String; 2],
    (series, colour): (&Series, Style),
    foremost: Option<(&Tracked, Span)>,
) {
    let cells = usize::from(area.width.saturating_sub(66) / 2).clamp(8, 60);
    let spans = series.spans(app.now, cells + SMOOTHING - 1, SECONDS_A_CELL);
    let sum = |spans: &[u64]| spans.iter().copied().fold(0, u64::saturating_add);
    let bars: Vec<_> = spans.windows(SMOOTHING).map(sum).collect();
    let mut line = Line::from_iter([
        format!(" {name:<6}").dim(),
        format!("{total:>7} {rate:>6}").bold(),
        "/min ▕".dim(),
        Span::styled(graph(&bars, 0), colour),
        "▏ ".dim(),
    ]);
    if let Some((task, figure)) = foremost {
        let record = task.record();
        line.extend([format!("{distinction:<13}").dim(), figure, format!(" {}", record.id).into()]);
        line.push_span(format!(" {}", safe(&record.description)).dim());
    }
    put(frame, area, line);
}
