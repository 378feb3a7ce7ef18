//! Taking the terminal, and giving it back on every way out.

use std::io::{self, BufWriter, Stdout};
use std::mem::ManuallyDrop;
use std::task::Poll;

use nix::sys::signal::{self, Signal};
use ratatui::backend::CrosstermBackend;
use ratatui::crossterm::event::{self, DisableBracketedPaste, EnableBracketedPaste, Event, KeyEvent};
use ratatui::crossterm::terminal::{
    Clear, ClearType, DisableLineWrap, EnableLineWrap, EnterAlternateScreen, LeaveAlternateScreen,
    disable_raw_mode, enable_raw_mode,
};
use ratatui::crossterm::{cursor, execute};
use ratatui::{Frame, Terminal};
use subvisor_protocol::{Code, Error, Result};
use tokio::signal::unix;
use tokio::sync::mpsc;

use crate::cli::print::Stream;

const CAUGHT: [Signal; 6] =
    [signal::SIGTERM, signal::SIGHUP, signal::SIGINT, signal::SIGQUIT, signal::SIGCONT, signal::SIGTSTP];
/// As Rust exits after a panic that unwinds.
const PANICKED: i32 = 101;

pub enum Input {
    Key(KeyEvent),
    /// Apart from keys, or pasted text could spell a stop and its confirmation.
    Paste(String),
    Redraw,
    /// One that ends the program.
    Signal(i32),
}

pub struct Screen {
    /// Its own drop prints to a terminal that may be gone, and then panics.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stream<Stdout>>>>>,
    events: mpsc::Receiver<io::Result<Event>>,
    signals: Vec<(Signal, unix::Signal)>,
}

impl Screen {
    pub fn open() -> Result<Self> {
        let catch = |signal| Ok((signal, unix::signal((signal as i32).into())?));
        let signals = CAUGHT.into_iter().map(catch).collect::<io::Result<_>>().map_err(unusable)?;
        // A hook, as the release build aborts without dropping anything.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            give_back();
            report(panic);
            std::process::exit(PANICKED);
        }));
        let backend = CrosstermBackend::new(BufWriter::with_capacity(1 << 16, Stream(io::stdout())));
        let (sender, events) = mpsc::channel(64);
        let terminal = ManuallyDrop::new(Terminal::new(backend).map_err(unusable)?);
        let mut screen = Self { terminal, events, signals };
        screen.retake()?;
        std::thread::spawn(move || while sender.blocking_send(event::read()).is_ok() {});
        Ok(screen)
    }

    /// Sets the terminal up, whatever was done to it meanwhile, and has the next frame drawn whole.
    pub fn retake(&mut self) -> Result<()> {
        // Off first, as crossterm does nothing where it believes the mode to be raw.
        disable_raw_mode().and_then(|()| enable_raw_mode()).map_err(unusable)?;
        // With no wrapping, a character that is wider here than its tables say cannot scroll the screen.
        let mut out = Stream(io::stdout());
        execute!(out, EnterAlternateScreen, DisableLineWrap, EnableBracketedPaste, Clear(ClearType::All))
            .map_err(unusable)?;
        // Forgets the last frame. `Terminal::clear` would wait for the terminal to report its cursor.
        self.terminal.swap_buffers();
        Ok(())
    }

    /// Returns when the shell brings it back, or at once where there is no shell to do so.
    pub fn suspend(&mut self) -> Result<()> {
        give_back();
        subvisor_worker::os::suspend();
        self.retake()
    }

    pub fn draw(&mut self, render: impl FnOnce(&mut Frame)) -> Result<()> {
        self.terminal.draw(render).map(drop).map_err(unusable)
    }

    pub async fn input(&mut self) -> Result<Input> {
        let signalled = std::future::poll_fn(|context| {
            let mut signals = self.signals.iter_mut();
            let caught =
                signals.find_map(|(signal, stream)| stream.poll_recv(context).is_ready().then_some(*signal));
            caught.map_or(Poll::Pending, Poll::Ready)
        });
        tokio::select! {
            biased;
            signal = signalled => match signal {
                signal::SIGCONT => self.retake().map(|()| Input::Redraw),
                signal::SIGTSTP => self.suspend().map(|()| Input::Redraw),
                _ => Ok(Input::Signal(signal as i32)),
            },
            Some(event) = self.events.recv() => Ok(match event.map_err(unusable)? {
                Event::Key(key) => Input::Key(key),
                Event::Paste(text) => Input::Paste(text),
                _ => Input::Redraw,
            }),
        }
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        give_back();
    }
}

fn give_back() {
    let mut out = Stream(io::stdout());
    let _ = execute!(out, DisableBracketedPaste, EnableLineWrap, LeaveAlternateScreen, cursor::Show);
    let _ = disable_raw_mode();
}

fn unusable(error: io::Error) -> Error {
    Code::Unavailable.because(format!("cannot use the terminal: {error}; `subvisor list` needs none"))
}
