//! Writing to the caller's streams: never a panic, and colour only on a terminal.

use std::fmt::Display;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::sync::LazyLock;

use anstyle::{AnsiColor, Style};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;
use subvisor_protocol::text::harmless;
use subvisor_protocol::units::{Timestamp, show_duration};
use subvisor_protocol::{Kind, Record, Status, Task};

pub const DIM: Style = Style::new().dimmed();
pub const BOLD: Style = Style::new().bold();

/// An unbuffered stream that waits for room, also where the caller has made it non-blocking.
pub struct Stream<F>(pub F);

impl<F: AsFd> Write for Stream<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match nix::unistd::write(&self.0, bytes) {
                Err(Errno::EAGAIN) => {
                    poll(&mut [PollFd::new(self.0.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE)?
                }
                written => return Ok(written?),
            };
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn bytes(bytes: impl AsRef<[u8]>) -> io::Result<()> {
    Stream(io::stdout()).write_all(bytes.as_ref())
}

pub fn line(line: impl Display) -> io::Result<()> {
    bytes(format!("{line}\n"))
}

pub fn json(value: &impl Serialize) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, Stream(io::stdout()));
    serde_json::to_writer(&mut out, value)?;
    out.write_all(b"\n").and_then(|()| out.flush())
}

/// A line of subvisor's own, on stderr.
pub fn note(message: impl Display) {
    let _ = Stream(io::stderr()).write_all(format!("subvisor: {message}\n").as_bytes());
}

pub fn takes_colour() -> bool {
    static COLOUR: LazyLock<bool> =
        LazyLock::new(|| anstream::AutoStream::choice(&io::stdout()) != anstream::ColorChoice::Never);
    *COLOUR
}

/// `text` in `style`, if stdout takes colour.
pub fn styled(style: Style, text: impl Display) -> String {
    if takes_colour() { format!("{style}{text}{style:#}") } else { text.to_string() }
}

pub fn status_style(status: Status) -> Style {
    match status {
        Status::Pending => DIM,
        Status::Running => AnsiColor::Cyan.on_default(),
        Status::Stopping | Status::Cancelled => AnsiColor::Yellow.on_default(),
        Status::Completed => AnsiColor::Green.on_default(),
        Status::Failed => AnsiColor::Red.on_default(),
    }
}

pub fn elapsed(record: &Record) -> String {
    show_duration(record.elapsed(Timestamp::now()))
}

/// "t-k3f9q2 failed (exit): The program exited with code 3."
pub fn summary(record: &Record) -> String {
    let Record { id, status, survivors, .. } = record;
    let mut summary = match record.reason.zip(record.message.as_ref()) {
        Some((reason, message)) => format!("{id} {status} ({reason}): {}", harmless(message)),
        None if status.is_terminal() => format!("{id} {status} in {}", elapsed(record)),
        None => format!("{id} {status}"),
    };
    if !survivors.is_empty() {
        summary += &format!(" These processes could not be killed: {survivors:?}.");
    }
    summary
}

/// A task's own bytes. What a model wrote must not act on a terminal; a command's colours are meant to.
pub fn output(kind: Kind, content: &[u8]) -> io::Result<()> {
    if kind == Kind::Command || !io::stdout().is_terminal() {
        return bytes(content);
    }
    let text = String::from_utf8_lossy(content).replace("\r\n", "\n");
    let line = |line: &str| line.split('\t').map(harmless).collect::<Vec<_>>().join("\t");
    bytes(text.split('\n').map(line).collect::<Vec<_>>().join("\n"))
}

/// A task's result, ending its line where it is for a person or more may follow.
pub fn result(task: &Task, more_follows: bool) -> io::Result<()> {
    let text = result_text(task).as_bytes();
    output(task.record.kind, text)?;
    end_line(text, more_follows)
}

pub fn end_line(written: &[u8], more_follows: bool) -> io::Result<()> {
    let is_open = written.last().is_some_and(|&last| last != b'\n');
    if is_open && (more_follows || io::stdout().is_terminal()) { bytes("\n") } else { Ok(()) }
}

pub fn result_text(task: &Task) -> &str {
    task.result.as_ref().map_or("", |result| &result.text)
}
