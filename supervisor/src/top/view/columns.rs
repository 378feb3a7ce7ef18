//! The table's columns: what each shows, and which give way on a narrow screen.

use ratatui::style::{Style, Stylize};
use ratatui::text::{Line, Span};

use serde_json::Value;
use subvisor_protocol::limits::Key;
use subvisor_protocol::units::Usd;

use super::figures::{count, graph, money, size, time};
use super::{DIM, alert, safe, standing};
use crate::top::app::App;
use crate::top::board::Tracked;
use crate::top::concern::{against_cap, nearness};
use crate::top::rows::{Arrangement, Order};

const GRAPH_CELLS: u16 = 10;
const SECONDS_A_CELL: u64 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Column {
    Id,
    Session,
    Task,
    Role,
    Status,
    Age,
    Calls,
    Tokens,
    Cost,
    Rate,
    Cpu,
    Memory,
    Idle,
    Left,
    Activity,
    Doing,
}

use Column::*;

/// The first are the last to give way.
const BY_NEED: [Column; 16] = [
    Id, Task, Status, Rate, Idle, Cost, Left, Calls, Age, Doing, Cpu, Memory, Tokens, Activity, Session, Role,
];

impl Column {
    /// Its title, its least width, and the order that goes by it.
    pub fn definition(self) -> (&'static str, u16, Option<Order>) {
        match self {
            Id => ("ID", 8, None),
            Session => ("SESSION", 10, None),
            Task => ("TASK", 18, None),
            Role => ("ROLE", 8, None),
            Status => ("STATUS", 9, Some(Order::Attention)),
            Age => ("AGE", 5, Some(Order::Age)),
            Calls => ("CALLS", 7, Some(Order::Calls)),
            Tokens => ("TOKENS", 6, Some(Order::Tokens)),
            Cost => ("COST", 6, Some(Order::Cost)),
            Rate => ("$/MIN", 6, Some(Order::Rate)),
            Cpu => ("CPU", 4, Some(Order::Cpu)),
            Memory => ("MEM", 4, Some(Order::Memory)),
            Idle => ("IDLE", 5, Some(Order::Idle)),
            Left => ("LEFT", 5, Some(Order::Left)),
            Activity => ("ACTIVITY", GRAPH_CELLS, None),
            Doing => ("LAST TOOL", 12, None),
        }
    }

    pub fn is_figure(self) -> bool {
        matches!(self, Age | Calls | Tokens | Cost | Rate | Cpu | Memory | Idle | Left)
    }

    /// Those that fit, each with its width. The one that the rows are sorted by always does.
    pub fn fitting(width: u16, arrangement: &Arrangement) -> Vec<(Self, u16)> {
        let mut wanted = BY_NEED.to_vec();
        wanted.retain(|&column| column != Session || arrangement.is_flat);
        wanted[2..].sort_by_key(|column| column.definition().2 != Some(arrangement.order));
        let (mut spare, mut columns) = (width + 1, Vec::new());
        for column in wanted {
            let least = column.definition().1;
            let Some(left) = spare.checked_sub(least + 1) else { break };
            spare = left;
            columns.push((column, least));
        }
        columns.sort_by_key(|&(column, _)| column as u8);
        let for_tool = if columns.iter().any(|&(column, _)| column == Doing) { spare / 2 } else { 0 };
        for (column, width) in &mut columns {
            match column {
                Task => *width += spare - for_tool,
                Doing => *width += for_tool,
                _ => {}
            }
        }
        columns
    }

    /// `None` leaves the cell empty.
    pub fn cell(self, task: &Tracked, branches: &str, app: &App) -> Option<Line<'static>> {
        let (record, now, yardstick) = (task.record(), app.now, app.yardstick);
        let near = |key| alert(nearness(task, key));
        let span = match self {
            Id => Span::raw(record.id.to_string()),
            Session => Span::styled(safe(record.session.as_str()), DIM),
            Task => {
                return Some(Line::from_iter([branches.to_owned().dim(), safe(&record.description).into()]));
            }
            Role => Span::styled(safe(record.role.as_ref()?), DIM),
            Status => standing(task, app),
            Age => time(record.elapsed(now)).into(),
            Calls => {
                let calls = Span::styled(count(record.tool_calls?), near(Key::MaxToolCalls));
                let cap =
                    against_cap(task, Key::MaxToolCalls).map(|(_, cap)| format!("/{}", count(cap)).dim());
                let cap = cap.filter(|cap| calls.width() + cap.width() <= self.definition().1.into());
                return Some([calls].into_iter().chain(cap).collect());
            }
            Tokens => {
                Span::styled(count(Some(record.usage.tokens()).filter(|&sum| sum > 0)?), near(Key::MaxTokens))
            }
            Cost => Span::styled(money(record.usage.cost_usd?), near(Key::MaxCostUsd)),
            Rate => Span::styled(rate(task, app)?, alert(yardstick.spending(task))),
            Cpu => {
                let percent = task.load().and(task.cpu)?;
                Span::styled(format!("{}%", percent.min(999)), if percent == 0 { DIM } else { Style::new() })
            }
            Memory => size(task.load()?.memory_bytes).into(),
            Idle => Span::styled(time(task.idle(now)?), alert(yardstick.silence(task))),
            Left => Span::styled(time(task.left(now)?), alert(yardstick.deadline(task))),
            Activity => graph(&task.activity.spans(now, GRAPH_CELLS.into(), SECONDS_A_CELL), 6).green(),
            Doing => return doing(task),
        };
        Some(span.into())
    }
}

/// Tokens, marked `t`, where the cost is unknown.
pub fn rate(task: &Tracked, app: &App) -> Option<String> {
    match (task.cost_a_minute(app.now), task.tokens_a_minute(app.now)) {
        (Usd(0), 0) => None,
        (Usd(0), tokens) => Some(format!("{} t", count(tokens))),
        (cost, _) => Some(money(cost)),
    }
}

fn doing(task: &Tracked) -> Option<Line<'static>> {
    let record = task.record();
    if let Some(reason) = record.reason {
        return Some(format!("({reason})").dim().into());
    }
    let input = safe(&gist(record.last_tool_input.as_deref().unwrap_or_default()));
    Some(Line::from_iter([safe(record.last_tool.as_ref()?).into(), format!(" {input}").dim()]))
}

/// The telling part of a tool's input, as a narrow column would show little but the first key of its JSON.
fn gist(input: &str) -> String {
    const TELLING: [&str; 7] = ["command", "pattern", "file_path", "filePath", "path", "url", "query"];
    let json: Value = serde_json::from_str(input).unwrap_or_default();
    json.as_str().or_else(|| TELLING.iter().find_map(|&key| json[key].as_str())).unwrap_or(input).into()
}
