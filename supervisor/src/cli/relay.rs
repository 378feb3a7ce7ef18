//! Copying a foreground command's output from the worker's pipes to this process's own streams.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};

use subvisor_protocol::os;
use tokio::io::Interest;

use super::print::Stream;

const BUFFER_BYTES: usize = 256 << 10;

/// Copies until the pipe ends. A failed write closes the pipe, so the worker stops copying to it.
pub async fn copy(pipe: OwnedFd, to: impl AsFd + Send + 'static) -> io::Result<()> {
    let pipe = os::register(pipe, Interest::READABLE)?;
    drop(pipe.readable().await?);
    let (mut pipe, mut first) = (File::from(pipe.into_inner()), [0; 4096]);
    // A stream that stays empty costs no thread.
    let length @ 1.. = pipe.read(&mut first)? else { return Ok(()) };
    tokio::task::spawn_blocking(move || {
        let mut to = Stream(to);
        to.write_all(&first[..length])?;
        io::copy(&mut BufReader::with_capacity(BUFFER_BYTES, pipe), &mut to).map(drop)
    })
    .await?
}
