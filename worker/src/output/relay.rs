//! A copy of a stream for a foreground caller. A slow caller slows its own program, never the worker.

use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use crate::os;

#[derive(Default)]
pub(crate) struct Relay {
    pipe: Option<File>,
    /// At most one read's worth while the program runs, as its pipe is not read meanwhile.
    backlog: Vec<u8>,
}

impl Relay {
    pub(crate) fn new(pipe: Option<OwnedFd>) -> Self {
        Self {
            pipe: pipe.filter(|pipe| os::set_nonblocking(pipe, true).is_ok()).map(File::from),
            backlog: Vec::new(),
        }
    }

    /// The pipe, while something waits for room in it.
    pub(crate) fn blocked(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().filter(|_| !self.backlog.is_empty()).map(File::as_fd)
    }

    pub(crate) fn enlarge(&self, bytes: usize) {
        if let Some(pipe) = &self.pipe {
            os::enlarge_pipe(pipe, bytes);
        }
    }

    pub(crate) fn write(&mut self, bytes: &[u8]) {
        let taken = if self.backlog.is_empty() { self.offer(bytes) } else { 0 };
        self.backlog.extend(&bytes[taken..]);
    }

    pub(crate) fn flush(&mut self) {
        let mut backlog = std::mem::take(&mut self.backlog);
        backlog.drain(..self.offer(&backlog));
        self.backlog = backlog;
    }

    /// Hands over the rest, for as long as the caller lives.
    pub(crate) fn finish(self) {
        if let Some(mut pipe) = self.pipe {
            let _ = os::set_nonblocking(&pipe, false).and_then(|()| pipe.write_all(&self.backlog));
        }
    }

    /// How many of `bytes` are dealt with.
    fn offer(&mut self, bytes: &[u8]) -> usize {
        match self.pipe.as_mut().map(|pipe| pipe.write(bytes)) {
            Some(Ok(written)) => written,
            Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => 0,
            Some(Err(_)) | None => {
                self.pipe = None;
                bytes.len()
            }
        }
    }
}
