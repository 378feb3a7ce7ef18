//! Copying a foreground command's output from the worker's pipes to this process's own streams.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use subvisor_protocol::os;
use tokio::io::Interest;

use super::print::Stream;

const BUFFER_BYTES: usize = 256 << 10;

pub struct Pipe {
    pub reader: OwnedFd,
    pub writer: OwnedFd,
}

/// For stdout and stderr. Where both lead to one place, as on a terminal or after `2>&1`, all goes
/// through the first pipe, since two copiers would reorder it.
pub fn pipes() -> io::Result<(Pipe, Pipe)> {
    let pipe = || io::pipe().map(|(reader, writer)| Pipe { reader: reader.into(), writer: writer.into() });
    let place = |stream: BorrowedFd| nix::sys::stat::fstat(stream).map(|file| (file.st_dev, file.st_ino));
    let (out, mut err) = (pipe()?, pipe()?);
    if place(io::stdout().as_fd()) == place(io::stderr().as_fd()) {
        err.writer = out.writer.try_clone()?;
    }
    Ok((out, err))
}

/// Copies until the pipe ends. A failed write closes the pipe, so the worker stops copying to it.
pub async fn copy(pipe: OwnedFd, to: impl AsFd + Send + 'static) -> io::Result<()> {
    let pipe = os::register(pipe, Interest::READABLE)?;
    drop(pipe.readable().await?);
    // On the heap: an array would be part of this future, and be copied with it into each that awaits it.
    let (mut pipe, mut first) = (File::from(pipe.into_inner()), vec![0; 4096]);
    // A stream that stays empty costs no thread.
    let length @ 1.. = pipe.read(&mut first)? else { return Ok(()) };
    tokio::task::spawn_blocking(move || {
        let mut to = Stream(to);
        to.write_all(&first[..length])?;
        io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, pipe), &mut to).map(drop)
    })
    .await?
}
