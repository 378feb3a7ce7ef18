//! Asking before anything is done to a task. A dialog keeps the run that it was opened on.

use std::time::Duration;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use subvisor_protocol::limits::{Amount, Key, parse_setting};
use subvisor_protocol::units::parse_duration;
use subvisor_protocol::{Result, RunId, TaskId};

use super::board::Tracked;
use super::concern::{nearest_cap, nearness};

const MOST_TYPED_BYTES: usize = 200;
const LONGEST_SUGGESTION: Duration = Duration::from_secs(30 * 60);
const OFTEN_CHANGED: [Key; 5] =
    [Key::Timeout, Key::StaleTimeout, Key::MaxToolCalls, Key::MaxCostUsd, Key::MaxTokens];

#[derive(Debug, PartialEq, Eq)]
pub enum Action {
    Stop { task: TaskId, grace: Option<Duration> },
    Set { task: TaskId, key: Key, amount: Amount },
}

#[derive(Clone, Copy)]
pub enum Question {
    Stop,
    /// This clock, which is `limit` long.
    Extend {
        key: Key,
        limit: Duration,
    },
    Limit,
}

pub struct Dialog {
    pub run: RunId,
    pub question: Question,
    pub typed: String,
    /// `typed` is only offered, and typing replaces it.
    pub is_suggestion: bool,
    pub complaint: Option<String>,
}

pub enum Answer {
    Open,
    Dismissed,
    Given(Action),
}

impl Dialog {
    pub fn stop(task: &Tracked) -> Self {
        Self::new(task, Question::Stop, String::new())
    }

    /// `None` for a task with no deadline.
    pub fn extend(task: &Tracked) -> Option<Self> {
        let key = task.vitals.deadline?.key;
        let limit = task.vitals.limits.duration(key)?;
        let suggestion = key.show(Some(limit.min(LONGEST_SUGGESTION).as_millis() as u64));
        Some(Self { is_suggestion: true, ..Self::new(task, Question::Extend { key, limit }, suggestion) })
    }

    /// It begins with the name of a cap that is about to be reached.
    pub fn limit(task: &Tracked) -> Self {
        let pressing = nearest_cap(task).filter(|&key| nearness(task, key).is_some());
        Self::new(task, Question::Limit, pressing.map(|key| format!("{key}=")).unwrap_or_default())
    }

    fn new(task: &Tracked, question: Question, typed: String) -> Self {
        Self { run: task.record().run_id(), question, typed, is_suggestion: false, complaint: None }
    }

    pub fn press(&mut self, key: KeyEvent) -> Answer {
        let task = self.run.task;
        let setting = match (self.question, key.code) {
            (Question::Stop, _) if !(key.modifiers - KeyModifiers::SHIFT).is_empty() => {
                return Answer::Dismissed;
            }
            (Question::Stop, KeyCode::Char('y')) => return Answer::Given(Action::Stop { task, grace: None }),
            (Question::Stop, KeyCode::Char('K')) => {
                return Answer::Given(Action::Stop { task, grace: Some(Duration::ZERO) });
            }
            (Question::Stop, _) | (_, KeyCode::Esc) => return Answer::Dismissed,
            (Question::Extend { key, limit }, KeyCode::Enter) => extended(key, limit, &self.typed),
            (Question::Limit, KeyCode::Enter) => parse_setting(&self.typed),
            (Question::Limit, KeyCode::Tab) => {
                self.complete();
                return Answer::Open;
            }
            _ => {
                edit(self.field(), key);
                return Answer::Open;
            }
        };
        match setting {
            Ok((key, amount)) => Answer::Given(Action::Set { task, key, amount }),
            Err(error) => {
                self.complaint = Some(error.message);
                Answer::Open
            }
        }
    }

    /// The text, as it is about to be changed.
    pub fn field(&mut self) -> &mut String {
        self.complaint = None;
        if std::mem::take(&mut self.is_suggestion) {
            self.typed.clear();
        }
        &mut self.typed
    }

    /// The keys that what is typed may be, or become.
    pub fn candidates(&self) -> impl Iterator<Item = Key> {
        let name = self.typed.split('=').next().unwrap_or_default().trim().to_lowercase();
        let fits = move |key: &Key| key.per_task().is_ok() && key.to_string().to_lowercase().contains(&name);
        let mut keys: Vec<_> = Key::ALL.iter().copied().filter(fits).collect();
        keys.sort_by_key(|key| !OFTEN_CHANGED.contains(key));
        keys.into_iter()
    }

    fn complete(&mut self) {
        let first = self.candidates().next().filter(|_| !self.typed.contains('='));
        if let Some(key) = first {
            *self.field() = format!("{key}=");
        }
    }
}

fn extended(key: Key, limit: Duration, by: &str) -> Result<(Key, Amount)> {
    let longer = || parse_duration(by).map(|more| (limit + more).as_millis() as u64);
    Ok((key, if by.trim() == "off" { None } else { Some(longer()?) }))
}

/// Applies a key to a line that is being typed.
pub fn edit(line: &mut String, key: KeyEvent) {
    match (key.code, key.modifiers.contains(KeyModifiers::CONTROL)) {
        (KeyCode::Backspace, _) | (KeyCode::Char('h'), true) => {
            line.pop();
        }
        (KeyCode::Char('u' | 'w'), true) => line.clear(),
        (KeyCode::Char(c), false) => append(line, c.encode_utf8(&mut [0; 4])),
        _ => {}
    }
}

pub fn append(line: &mut String, text: &str) {
    line.extend(text.chars().filter(|c| !c.is_control()));
    line.truncate(line.floor_char_boundary(MOST_TYPED_BYTES));
}
