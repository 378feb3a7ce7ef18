//! Tasks to look at, and an operator to press keys.

use std::time::Duration;

use ratatui::Terminal;
use ratatui::backend::TestBackend;
use ratatui::crossterm::event::KeyCode;
use serde_json::json;
use subvisor_protocol::limits::{Key, Limits};
use subvisor_protocol::messages::{Deadline, Load, Vitals};
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{Event, EventKind, Kind, Reason, Record, Status, TaskId, Update, Usage};

use crate::top::app::{App, Effect};
use crate::top::feeds::{News, Piece};
use crate::top::{Arrangement, view};

pub const NOW: Timestamp = Timestamp(1_800_000_000_000);
pub const CALM: u64 = 2;
pub const SILENT: u64 = 5;
pub const SPENDER: u64 = 8;

pub fn ago(seconds: u64) -> Timestamp {
    NOW - Duration::from_secs(seconds)
}

/// An agent that has run for a quarter of an hour, and is working.
pub fn agent(id: u64, session: &str, description: &str, dollars: f64) -> Vitals {
    let record = json!({
        "id": TaskId(id), "session": session, "turn": 1, "scope": "turn", "run": 1, "attempt": 1,
        "kind": "agent", "role": "claude", "description": description, "cwd": "/src/app",
        "status": "running", "pid": 4102, "survivors": [], "deniedTools": [], "delivered": false,
        "queuedAt": ago(900), "startedAt": ago(900), "lastProgressAt": ago(2),
        "toolCalls": 30 + id, "lastTool": "Read", "lastToolInput": "src/parser.rs",
        "usage": {"inputTokens": (dollars * 2e5) as u64, "outputTokens": 900, "costUsd": dollars},
        "outputBytes": 0, "droppedBytes": 0,
    });
    Vitals {
        record: serde_json::from_value(record).unwrap(),
        spent_below: Usage::default(),
        limits: Limits::default(),
        deadline: Some(Deadline { at: NOW + Duration::from_secs(1798), key: Key::StaleTimeout }),
    }
}

pub fn with(mut vitals: Vitals, change: impl FnOnce(&mut Record)) -> Vitals {
    change(&mut vitals.record);
    vitals
}

pub fn ended(vitals: Vitals, reason: Option<Reason>) -> Vitals {
    with(Vitals { deadline: None, ..vitals }, |record| {
        (record.status, record.reason) = (reason.map_or(Status::Completed, Reason::status), reason);
        record.ended_at = Some(ago(30));
    })
}

pub fn command(id: u64, session: &str, description: &str) -> Vitals {
    let limits = Key::SILENCE_CLOCKS.into_iter().map(|key| (key, None)).collect();
    with(Vitals { deadline: None, limits, ..agent(id, session, description, 0.0) }, |record| {
        (record.kind, record.usage, record.last_progress_at) =
            (Kind::Command, Usage::default(), Some(ago(800)));
        (record.role, record.tool_calls, record.last_tool) = (None, None, None);
    })
}

pub fn night() -> Vec<Vitals> {
    let nested = |vitals| with(vitals, |record| record.parent = Some(TaskId(1)));
    let mut silent = agent(SILENT, "review", "audit the auth middleware", 0.31);
    (silent.record.last_progress_at, silent.record.last_tool) = (Some(ago(700)), Some("Bash".into()));
    silent.record.last_tool_input = Some(r#"{"background":false,"command":"npm audit"}"#.into());
    silent.deadline = Some(Deadline { at: NOW + Duration::from_secs(1100), key: Key::StaleTimeout });
    let mut spender = agent(SPENDER, "nightly", "fix the flaky checkout test", 41.0);
    spender.limits.set(Key::MaxCostUsd, Key::MaxCostUsd.parse("100").unwrap());
    vec![
        agent(1, "billing", "migrate billing", 0.9),
        nested(agent(CALM, "task:1", "port the invoice models", 1.2)),
        nested(command(3, "task:1", "pytest billing/")),
        with(agent(4, "review", "find unused exports", 0.6), |record| record.tool_calls = Some(161)),
        silent,
        ended(command(6, "review", "lint the workspace"), Some(Reason::Exit)),
        with(Vitals { deadline: None, ..command(7, "nightly", "bump the base image") }, |record| {
            (record.status, record.started_at, record.pid) = (Status::Pending, None, None);
        }),
        spender,
    ]
}

pub struct Scene {
    pub app: App,
    size: (u16, u16),
}

impl Scene {
    pub fn new(width: u16, height: u16, tasks: Vec<Vitals>) -> Self {
        let mut app = App::new(Arrangement::default(), NOW);
        let load = |id: TaskId| Load { processes: 3, memory_bytes: id.0 * (37 << 20), cpu_ms: id.0 * 20_000 };
        let loads = tasks.iter().map(|task| (task.record.id, load(task.record.id))).collect();
        app.hear(News::Survey(Update::Whole(tasks)));
        app.hear(News::Loads(loads));
        let mut scene = Self { app, size: (width, height) };
        scene.draw(true);
        scene
    }

    pub fn draw(&mut self, has_colour: bool) -> TestBackend {
        let mut terminal = Terminal::new(TestBackend::new(self.size.0, self.size.1)).unwrap();
        terminal.draw(|frame| view::draw(frame, &mut self.app, has_colour)).unwrap();
        terminal.backend().clone()
    }

    pub fn screen(&mut self) -> String {
        self.draw(true).to_string()
    }

    /// What the last key does. A line break is Enter.
    pub fn keys(&mut self, keys: &str) -> Option<Effect> {
        let code = |key| match key {
            '\n' => KeyCode::Enter,
            '\t' => KeyCode::Tab,
            '\x1b' => KeyCode::Esc,
            _ => KeyCode::Char(key),
        };
        keys.chars().fold(None, |_, key| self.app.press(code(key).into()))
    }

    /// The change comes a second later, and the rows are put in order.
    pub fn change(&mut self, tasks: Vec<Vitals>) {
        self.app.now = self.app.now + Duration::from_secs(1);
        self.app.hear(News::Survey(Update::Changed(tasks)));
        self.app.tick(self.app.now);
    }

    pub fn hear(&mut self, piece: Piece) {
        self.app.hear(News::Transcript(self.app.subject.unwrap(), piece));
    }

    pub fn hear_events(&mut self, kinds: impl IntoIterator<Item = EventKind>) {
        let run = self.app.subject.unwrap().run;
        let events = kinds.into_iter().zip(1..).map(|(kind, seq)| Event { seq, at: ago(4), run, kind });
        self.hear(Piece::Events(events.collect()));
    }

    pub fn selected(&self) -> u64 {
        self.app.selected().unwrap().record().id.0
    }

    pub fn order(&self) -> Vec<u64> {
        self.app.rows.iter().filter_map(|row| Some(row.task()?.0)).collect()
    }
}
