//! `subvisor top`. [`app::App`] holds what is shown and does no I/O, `view` draws it, `feeds` talk
//! to the supervisor, and the loop in this file joins them to the terminal.

mod app;
mod board;
mod concern;
mod dialog;
mod feeds;
mod rows;
mod series;
mod terminal;
#[cfg(test)]
mod tests;
mod transcript;
mod view;

use std::time::Duration;

use subvisor_protocol::units::Timestamp;
use subvisor_protocol::{Client, Result};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};

use app::{App, Effect};
use feeds::{Feeds, News};
pub use rows::{Arrangement, Order};
use terminal::{Input, Screen};

/// Ages and rates move, and rows are put in order, this often.
const TICK: Duration = Duration::from_secs(1);
/// The least time between two frames that no key asked for.
const FRAME: Duration = Duration::from_millis(250);

/// Runs until the operator quits, or gives the signal that ended it.
pub async fn run(client: &Client, arrangement: Arrangement, has_colour: bool) -> Result<Option<i32>> {
    let mut app = App::new(arrangement, Timestamp::now());
    // Before the screen is taken, so that Ctrl-C works as ever while a supervisor is sought.
    let mut survey = client.survey();
    app.hear(News::Survey(survey.next().await?));
    let mut feeds = Feeds::start(client, survey);
    let mut screen = Screen::open()?;
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let (mut drawn, mut due) = (Instant::now(), Some(Instant::now()));
    loop {
        tokio::select! {
            biased;
            input = screen.input() => {
                app.now = Timestamp::now();
                let effect = match input? {
                    Input::Key(key) => app.press(key),
                    Input::Paste(text) => {
                        app.paste(&text);
                        None
                    }
                    Input::Redraw => None,
                    Input::Signal(signal) => return Ok(Some(signal)),
                };
                match effect {
                    Some(Effect::Quit) => return Ok(None),
                    Some(Effect::Suspend) => screen.suspend()?,
                    Some(Effect::Repaint) => screen.retake()?,
                    Some(Effect::Act(action)) => feeds.act(action),
                    None => {}
                }
                due = Some(Instant::now());
            }
            () = sleep_until(due.unwrap_or(drawn)), if due.is_some() => {
                screen.draw(|frame| view::draw(frame, &mut app, has_colour))?;
                feeds.attend(app.interest());
                drawn = Instant::now();
                due = None;
            }
            _ = ticks.tick() => {
                app.tick(Timestamp::now());
                due = due.or(Some(drawn + FRAME));
            }
            news = feeds.next() => {
                app.now = Timestamp::now();
                app.hear(news?);
                due = due.or(Some(drawn + FRAME));
            }
        }
    }
}
