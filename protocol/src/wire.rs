//! Frames, and the descriptors that travel with them, over an async socket.

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, recv};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::Error;
use crate::codec::{self, Decoder};
use crate::greeting::Greeting;
use crate::os::{register, socket};

/// Why a connection is of no more use.
#[derive(Debug, thiserror::Error)]
pub enum Broken {
    #[error("the connection was closed")]
    Closed,
    #[error(transparent)]
    Protocol(#[from] Error),
}

impl From<io::Error> for Broken {
    fn from(_: io::Error) -> Self {
        Self::Closed
    }
}

/// One end of a connection. Receiving is cancel-safe; sending is not.
pub struct Wire {
    /// Registered for reading alone, or each frame that the other end reads would wake this one.
    pub stream: AsyncFd<OwnedFd>,
    pub decoder: Decoder,
    /// Descriptors that arrived and were not yet taken.
    pub fds: Vec<OwnedFd>,
}

impl Wire {
    pub fn new(stream: std::os::unix::net::UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Ok(Self {
            stream: register(stream.into(), Interest::READABLE)?,
            decoder: Decoder::default(),
            fds: Vec::new(),
        })
    }

    pub async fn send(&self, message: &impl Serialize, fds: &[OwnedFd]) -> Result<(), Broken> {
        Ok(self.send_bytes(&codec::encode(message)?, fds).await?)
    }

    pub async fn send_bytes(&self, mut bytes: &[u8], mut fds: &[OwnedFd]) -> io::Result<()> {
        while !bytes.is_empty() {
            let write = || socket::send(self.stream.as_fd(), bytes, fds);
            let sent = match write() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    let copy = register(self.stream.get_ref().try_clone()?, Interest::WRITABLE)?;
                    copy.async_io(Interest::WRITABLE, |_| write()).await
                }
                sent => sent,
            };
            bytes = &bytes[sent?..];
            fds = &[];
        }
        Ok(())
    }

    /// Whether the other end is there, and has said nothing that was not asked for.
    pub(crate) fn is_quiet(&self) -> bool {
        recv(self.stream.as_raw_fd(), &mut [0], MsgFlags::MSG_PEEK) == Err(Errno::EAGAIN)
    }

    pub async fn greeting(&mut self) -> Result<Greeting, Broken> {
        loop {
            match self.decoder.raw() {
                Some(bytes) => return Ok(Greeting::parse(bytes)?),
                None => self.fill().await?,
            }
        }
    }

    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Broken> {
        loop {
            match self.decoder.message()? {
                Some(message) => return Ok(message),
                None => self.fill().await?,
            }
        }
    }

    /// Waits for more bytes and hands them to the decoder.
    pub async fn fill(&mut self) -> io::Result<()> {
        let read = |_: &OwnedFd| socket::receive(self.stream.as_fd(), &mut self.decoder, &mut self.fds);
        self.stream.async_io(Interest::READABLE, read).await
    }
}
