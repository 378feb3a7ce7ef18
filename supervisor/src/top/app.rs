//! What is on the screen, and what keys and news do to it.

use std::ops::Range;
use std::time::Duration;

use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{RunId, TaskId, Update};

use super::board::{Board, Tracked};
use super::concern::Yardstick;
use super::dialog::{self, Action, Answer, Dialog};
use super::feeds::{Interest, News, Subject, Trees};
use super::rows::{Arrangement, Row};
use super::transcript::Transcript;

const NOTICE_TIME: Duration = Duration::from_secs(8);

#[derive(Debug, PartialEq, Eq)]
pub enum Effect {
    Quit,
    Suspend,
    Repaint,
    Act(Action),
}

/// What has the keyboard.
pub enum Mode {
    Browsing,
    Filtering,
    Asking(Dialog),
    Help,
}

pub struct Notice {
    pub text: String,
    pub is_failure: bool,
    until: Timestamp,
}

pub struct App {
    pub now: Timestamp,
    pub board: Board,
    pub yardstick: Yardstick,
    pub arrangement: Arrangement,
    pub rows: Vec<Row>,
    /// The rows that the last frame had room for.
    pub window: Range<usize>,
    pub transcript: Transcript,
    pub mode: Mode,
    /// The pane has the table's room, and the arrow keys.
    pub is_zoomed: bool,
    pub notice: Option<Notice>,
    /// Since when, and why, the board is out of date.
    pub outage: Option<(Timestamp, String)>,
    pub subject: Option<Subject>,
    /// Until a key is pressed, the view stays at the top rather than follow the selection down.
    is_attended: bool,
}

impl App {
    pub fn new(arrangement: Arrangement, now: Timestamp) -> Self {
        let board = Board::default();
        Self {
            now,
            yardstick: Yardstick::new(&board, now),
            board,
            arrangement,
            rows: Vec::new(),
            window: 0..0,
            transcript: Transcript::default(),
            mode: Mode::Browsing,
            is_zoomed: false,
            notice: None,
            outage: None,
            subject: None,
            is_attended: false,
        }
    }

    pub fn selected(&self) -> Option<&Tracked> {
        self.board.tasks.get(&self.selected_id()?)
    }

    fn selected_id(&self) -> Option<TaskId> {
        self.subject.map(|subject| subject.run.task)
    }

    fn selected_row(&self) -> Option<usize> {
        self.rows.iter().position(|row| row.task().is_some() && row.task() == self.selected_id())
    }

    pub fn tick(&mut self, now: Timestamp) {
        self.now = now;
        self.notice.take_if(|notice| notice.until <= now);
        self.board.prune(now, self.selected_id().filter(|_| self.is_attended));
        self.arrange();
    }

    pub fn hear(&mut self, news: News) {
        match news {
            News::Survey(Update::Whole(tasks)) => {
                if self.outage.take().is_some() {
                    self.tell("the supervisor is back", false);
                }
                self.board.replace(tasks, self.now);
                self.arrange();
            }
            // Rows move only with the tick, so that they can be read.
            News::Survey(Update::Changed(tasks)) => {
                for vitals in tasks {
                    self.board.update(vitals, self.now);
                }
                self.select(self.selected_id());
            }
            News::Survey(Update::Disconnected) => {
                self.lose_touch("the supervisor has gone; waiting for the next".into())
            }
            News::Trouble(why) => self.lose_touch(why),
            News::Loads(loads) => {
                for (id, load) in loads {
                    self.board.sample(id, load, self.now);
                }
            }
            News::Transcript(subject, piece) if Some(subject) == self.subject => self.transcript.take(piece),
            News::Transcript(..) => {}
            News::Acted(Ok(done)) => self.tell(done, false),
            News::Acted(Err(error)) => self.tell(error.message, true),
        }
    }

    pub fn interest(&self) -> Interest {
        let has_tree = |id: &TaskId| self.board.tasks.get(id).is_some_and(Tracked::has_processes);
        let shown =
            self.rows.iter().take(self.window.end).skip(self.window.start).filter(|_| !self.is_zoomed);
        let ranked = self.rows.iter().filter(|_| self.arrangement.order.needs_samples());
        let trees = Trees {
            visible: shown.filter_map(Row::task).chain(self.selected_id()).filter(has_tree).collect(),
            ranked: ranked.filter_map(Row::task).filter(has_tree).collect(),
        };
        Interest { subject: self.subject, trees }
    }

    /// Moves the window as little as keeps the selection, and the heading right above it, in sight.
    pub fn fit_window(&mut self, height: usize) {
        if !self.is_attended && self.selected_row().is_some_and(|row| row >= height) {
            self.select_row(0);
        }
        let row = self.selected_row().unwrap_or(0);
        let above = row - usize::from(row > 0 && self.rows[row - 1].task().is_none());
        let start = self.window.start.min(above).min(self.rows.len().saturating_sub(height));
        let start = start.max((row + 1).saturating_sub(height));
        self.window = start..start + height;
    }

    pub fn paste(&mut self, text: &str) {
        match &mut self.mode {
            Mode::Filtering => self.search(|filter| dialog::append(filter, text)),
            Mode::Asking(dialog) => dialog::append(dialog.field(), text),
            Mode::Browsing | Mode::Help => {}
        }
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<Effect> {
        self.is_attended = true;
        self.notice = None;
        let is_control = key.modifiers.contains(KeyModifiers::CONTROL);
        match (&mut self.mode, key.code) {
            (_, KeyCode::Char('c')) if is_control => return Some(Effect::Quit),
            (_, KeyCode::Char('z')) if is_control => return Some(Effect::Suspend),
            (_, KeyCode::Char('l')) if is_control => return Some(Effect::Repaint),
            (Mode::Browsing, _) if is_control => {}
            (Mode::Browsing, KeyCode::Char('q')) => return Some(Effect::Quit),
            (Mode::Browsing, code) => self.browse(code),
            (Mode::Help, _) | (Mode::Filtering, KeyCode::Enter) => self.mode = Mode::Browsing,
            (Mode::Filtering, KeyCode::Up | KeyCode::Down) => self.browse(key.code),
            (Mode::Filtering, KeyCode::Esc) => {
                self.mode = Mode::Browsing;
                self.rearrange(|it| it.filter.clear());
            }
            (Mode::Filtering, _) => self.search(|filter| dialog::edit(filter, key)),
            (Mode::Asking(dialog), _) => match (dialog.run, dialog.press(key)) {
                (_, Answer::Open) => {}
                (_, Answer::Dismissed) => self.mode = Mode::Browsing,
                (run, Answer::Given(action)) => {
                    self.mode = Mode::Browsing;
                    return self.can_act_on(run).then_some(Effect::Act(action));
                }
            },
        }
        None
    }

    fn browse(&mut self, code: KeyCode) {
        let page = self.window.len().max(1) as isize;
        match code {
            KeyCode::Up | KeyCode::Char('k') => self.go(-1),
            KeyCode::Down | KeyCode::Char('j') => self.go(1),
            KeyCode::PageUp => self.go(-page),
            KeyCode::PageDown | KeyCode::Char(' ') => self.go(page),
            KeyCode::Home | KeyCode::Char('g') => self.go(-isize::MAX),
            KeyCode::End | KeyCode::Char('G') => self.go(isize::MAX),
            KeyCode::Tab | KeyCode::Char('n') => self.next_flagged(),
            KeyCode::Enter => self.zoom(!self.is_zoomed),
            KeyCode::Esc if self.is_zoomed => self.zoom(false),
            KeyCode::Esc => self.rearrange(|it| it.filter.clear()),
            KeyCode::Char('/') => {
                self.zoom(false);
                self.mode = Mode::Filtering;
            }
            KeyCode::Right | KeyCode::Char('>') => self.rearrange(|it| it.order = it.order.step(1)),
            KeyCode::Left | KeyCode::Char('<') => self.rearrange(|it| it.order = it.order.step(-1)),
            KeyCode::Char('r') => self.rearrange(|it| it.is_reversed ^= true),
            KeyCode::Char('t') => self.rearrange(|it| it.is_flat ^= true),
            KeyCode::Char('s') => self.ask(|task| Some(Dialog::stop(task))),
            KeyCode::Char('e') => self.ask(Dialog::extend),
            KeyCode::Char('l') => self.ask(|task| Some(Dialog::limit(task))),
            KeyCode::Char('?' | 'h') | KeyCode::F(1) => self.mode = Mode::Help,
            _ => {}
        }
    }

    fn zoom(&mut self, is_zoomed: bool) {
        self.is_zoomed = is_zoomed && self.subject.is_some();
        self.transcript.scrolled = 0;
    }

    fn go(&mut self, lines: isize) {
        if self.is_zoomed {
            return self.transcript.scroll_back(-lines);
        }
        let row = self.selected_row().unwrap_or(0).saturating_add_signed(lines);
        let is_heading = self.rows.get(row).is_some_and(|row| row.task().is_none());
        self.select_row(row.saturating_sub((is_heading && lines < 0).into()));
    }

    fn next_flagged(&mut self) {
        let (before, after) = self.rows.split_at(self.selected_row().map_or(0, |row| row + 1));
        let is_flagged =
            |id: &TaskId| self.board.tasks.get(id).and_then(|task| self.yardstick.concern(task)).is_some();
        match after.iter().chain(before).filter_map(Row::task).find(is_flagged) {
            Some(id) => self.select(Some(id)),
            None => self.tell("no task in the table is flagged", false),
        }
    }

    fn ask(&mut self, dialog: impl FnOnce(&Tracked) -> Option<Dialog>) {
        let Some((run, dialog)) = self.selected().map(|task| (task.record().run_id(), dialog(task))) else {
            return;
        };
        match dialog {
            _ if !self.can_act_on(run) => {}
            Some(dialog) => self.mode = Mode::Asking(dialog),
            None => self.tell(format!("{} has no deadline; l sets a limit", run.task), true),
        }
    }

    /// If not, it says why. A task that was continued meanwhile is not the one that was meant.
    fn can_act_on(&mut self, run: RunId) -> bool {
        let task = self.board.tasks.get(&run.task);
        if self.outage.is_some() {
            self.tell("nothing was done, as no supervisor answers", true);
        } else if !task.is_some_and(|task| task.is_live() && task.record().run == run.run) {
            self.tell(format!("nothing was done, as that run of {} has ended", run.task), true);
        } else {
            return true;
        }
        false
    }

    fn rearrange(&mut self, change: impl FnOnce(&mut Arrangement)) {
        change(&mut self.arrangement);
        self.window = 0..self.window.len();
        self.arrange();
    }

    /// It selects the first task that passes, never a parent that is shown only for the tree's sake.
    fn search(&mut self, edit: impl FnOnce(&mut String)) {
        self.rearrange(|it| edit(&mut it.filter));
        self.select(self.rows.iter().find(|row| row.passes_filter()).and_then(Row::task));
    }

    fn arrange(&mut self) {
        let earlier_row = self.selected_row();
        self.yardstick = Yardstick::new(&self.board, self.now);
        self.rows = self.arrangement.rows(&self.board, self.yardstick, self.now);
        // One that is being read or asked about stays, even where it no longer passes the filter.
        let is_held = (self.is_zoomed || matches!(self.mode, Mode::Asking(_))) && self.selected().is_some();
        match self.selected_row() {
            None if !is_held => {
                self.select_row(earlier_row.filter(|_| !matches!(self.mode, Mode::Filtering)).unwrap_or(0))
            }
            _ => self.select(self.selected_id()),
        }
    }

    /// The first task from this row on, else the last.
    fn select_row(&mut self, row: usize) {
        let from_there = self.rows.iter().skip(row).find_map(Row::task);
        self.select(from_there.or_else(|| self.rows.last()?.task()));
    }

    fn select(&mut self, id: Option<TaskId>) {
        let record = id.and_then(|id| self.board.tasks.get(&id)).map(Tracked::record);
        let subject = record.map(|record| Subject {
            run: record.run_id(),
            has_events: record.tool_calls.is_some() || record.pid.is_none(),
        });
        if std::mem::replace(&mut self.subject, subject) != subject {
            self.transcript = Transcript::default();
            self.is_zoomed &= subject.is_some();
        }
    }

    fn lose_touch(&mut self, why: String) {
        self.outage = Some((self.outage.take().map_or(self.now, |(since, _)| since), why));
    }

    fn tell(&mut self, text: impl Into<String>, is_failure: bool) {
        self.notice = Some(Notice { text: text.into(), is_failure, until: self.now + NOTICE_TIME });
    }
}
