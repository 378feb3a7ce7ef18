//! A program's stdin, written without ever waiting for the program to read.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, BorrowedFd};

#[derive(Default)]
pub(crate) struct Feed {
    pipe: Option<File>,
    queue: VecDeque<Vec<u8>>,
    written: usize,
    closing: bool,
}

impl Feed {
    pub(crate) fn new(pipe: Option<File>) -> Self {
        Self { pipe, ..Self::default() }
    }

    pub(crate) fn is_open(&self) -> bool {
        self.pipe.is_some() && !self.closing
    }

    pub(crate) fn push(&mut self, bytes: Vec<u8>) {
        if self.is_open() {
            self.queue.push_back(bytes);
            self.flush();
        }
    }

    /// Closes the pipe once all that is queued is written.
    pub(crate) fn close(&mut self) {
        self.closing = true;
        self.flush();
    }

    pub(crate) fn waiting_bytes(&self) -> usize {
        self.queue.iter().map(Vec::len).sum()
    }

    pub(crate) fn waiting(&self) -> usize {
        self.queue.len()
    }

    /// The pipe, while something waits for room in it.
    pub(crate) fn blocked(&self) -> Option<BorrowedFd<'_>> {
        self.pipe.as_ref().filter(|_| !self.queue.is_empty()).map(File::as_fd)
    }

    pub(crate) fn flush(&mut self) {
        while let (Some(pipe), Some(front)) = (&mut self.pipe, self.queue.front()) {
            match pipe.write(&front[self.written..]) {
                Ok(bytes) if self.written + bytes < front.len() => self.written += bytes,
                Ok(_) => {
                    self.queue.pop_front();
                    self.written = 0;
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // A program need not read its input.
                Err(_) => *self = Self::default(),
            }
        }
        if self.closing {
            self.pipe = None;
        }
    }
}
