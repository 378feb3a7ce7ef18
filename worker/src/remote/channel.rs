//! Frames over a pair of pipes, never waiting for either.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Instant;

use serde::Serialize;
use serde::de::DeserializeOwned;
use subvisor_protocol::Result;
use subvisor_protocol::codec::{self, Decoder};

use crate::feed::Feed;

const READ_BYTES: usize = 64 << 10;
/// Ends all that is sent, as an engine may hold back an unfinished line.
pub(super) const LINE_END: u8 = b'\n';

/// What a pipe has now. At its end it is closed.
pub(super) fn read_some(pipe: &mut Option<File>) -> Vec<u8> {
    let mut bytes = vec![0; READ_BYTES];
    match pipe.as_mut().map(|pipe| pipe.read(&mut bytes)) {
        Some(Ok(length @ 1..)) => bytes.truncate(length),
        Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => bytes.clear(),
        _ => {
            *pipe = None;
            bytes = Vec::new();
        }
    }
    bytes
}

pub(super) struct Channel {
    pub input: Option<File>,
    pub output: Feed,
    decoder: Decoder,
    pub heard_at: Instant,
    /// Bytes of frames.
    pub sent: u64,
    pub received: u64,
}

impl Channel {
    pub(super) fn new(input: Option<File>, output: Option<File>) -> Self {
        let (output, decoder) = (Feed::new(output), Decoder::default());
        Self { input, output, decoder, heard_at: Instant::now(), sent: 0, received: 0 }
    }

    pub(super) fn readable(&self) -> Option<BorrowedFd<'_>> {
        self.input.as_ref().map(File::as_fd)
    }

    pub(super) fn is_backed_up(&self) -> bool {
        self.output.blocked().is_some()
    }

    pub(super) fn send(&mut self, message: impl Serialize) {
        if let Ok(frame) = codec::encode(&(message, LINE_END)) {
            self.sent += frame.len() as u64;
            self.output.push(frame);
        }
    }

    pub(super) fn fill(&mut self) {
        let bytes = read_some(&mut self.input);
        self.feed(&bytes);
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) {
        if !bytes.is_empty() {
            self.decoder.feed(bytes);
            self.heard_at = Instant::now();
            self.received += bytes.len() as u64;
        }
    }

    /// After an error the stream is beyond repair.
    pub(super) fn message<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        Ok(self.decoder.message::<(T, u8)>()?.map(|(message, _)| message))
    }
}
