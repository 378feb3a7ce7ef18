//! A worker's connection to the supervisor. It never blocks, and finds the next supervisor by itself.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use subvisor_protocol::Home;
use subvisor_protocol::codec::{self, Decoder};
use subvisor_protocol::greeting::{Greeting, Intent};
use subvisor_protocol::job::{Notice, Order};
use subvisor_protocol::os::{lock, socket};

const FIRST_RETRY: Duration = Duration::from_millis(10);
const SLOWEST_RETRY: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Link {
    connection: Option<Connection>,
    /// Set from the moment a supervisor went away until one of this version has greeted.
    outage: Option<Outage>,
    is_deserted: bool,
}

struct Connection {
    stream: UnixStream,
    decoder: Decoder,
    fds: Vec<OwnedFd>,
    outbox: Vec<u8>,
    sent: usize,
}

struct Outage {
    since: Instant,
    retry_at: Instant,
}

impl Connection {
    fn new(stream: UnixStream, outbox: Vec<u8>) -> Option<Self> {
        stream.set_nonblocking(true).ok()?;
        Some(Self { stream, decoder: Decoder::default(), fds: Vec::new(), outbox, sent: 0 })
    }
}

impl Link {
    pub(crate) fn new(stream: UnixStream) -> Self {
        Self { connection: Connection::new(stream, Vec::new()), ..Self::default() }
    }

    pub(crate) fn fd(&self) -> Option<BorrowedFd<'_>> {
        self.connection.as_ref().map(|connection| connection.stream.as_fd())
    }

    pub(crate) fn is_up(&self) -> bool {
        self.connection.is_some()
    }

    /// The supervisor has not read all that it was sent.
    pub(crate) fn is_backed_up(&self) -> bool {
        self.connection.as_ref().is_some_and(|connection| !connection.outbox.is_empty())
    }

    /// How long there has been no supervisor. One that is merely stopped still counts as there.
    pub(crate) fn down_for(&self) -> Option<Duration> {
        self.outage.as_ref().filter(|_| !self.is_up()).map(|outage| outage.since.elapsed())
    }

    /// The last supervisor left by its own will, and so with no task unfinished.
    pub(crate) fn is_deserted(&self) -> bool {
        self.is_deserted
    }

    pub(crate) fn retry_at(&self) -> Option<Instant> {
        self.outage.as_ref().filter(|_| !self.is_up()).map(|outage| outage.retry_at)
    }

    /// Tries to connect, if it is time to. True on a new connection, which knows nothing yet.
    pub(crate) fn reconnect(&mut self, home: &Home) -> bool {
        let Some(late) = self.retry_at().and_then(|at| Instant::now().checked_duration_since(at)) else {
            return false;
        };
        // This process was stopped or its machine paused, in which time no supervisor could come back.
        if late > SLOWEST_RETRY
            && let Some(outage) = &mut self.outage
        {
            outage.since += late;
        }
        let stream = socket::connect(&home.socket());
        // A crash leaves the socket, and one that is replacing it holds the lock.
        self.is_deserted = stream.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
            && lock::holder(&home.supervisor_lock()).is_none();
        self.connection = stream
            .ok()
            .filter(|stream| socket::same_user_peer(stream).is_ok())
            .and_then(|stream| Connection::new(stream, Intent::Worker.greeting().into()));
        if !self.is_up() {
            self.lose();
        }
        self.is_up()
    }

    pub(crate) fn send(&mut self, notice: &Notice) {
        if let (Some(connection), Ok(frame)) = (&mut self.connection, codec::encode(notice)) {
            connection.outbox.extend(frame);
            self.flush();
        }
    }

    pub(crate) fn flush(&mut self) {
        let Some(Connection { stream, outbox, sent, .. }) = &mut self.connection else { return };
        match socket::send(stream.as_fd(), &outbox[*sent..], &[]) {
            Ok(bytes) => *sent += bytes,
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            // Orders may still be waiting to be read, and reading will find the end.
            Err(_) => *sent = outbox.len(),
        }
        if *sent == outbox.len() {
            *outbox = Vec::new();
            *sent = 0;
        }
    }

    /// Reads once, and gives the orders that are now whole.
    pub(crate) fn receive(&mut self) -> Vec<Order> {
        let mut orders = Vec::new();
        if self.read_into(&mut orders).is_none() {
            self.lose();
        }
        orders
    }

    fn read_into(&mut self, orders: &mut Vec<Order>) -> Option<()> {
        let Connection { stream, decoder, fds, .. } = self.connection.as_mut()?;
        if let Err(error) = socket::receive(stream.as_fd(), decoder, fds) {
            return (error.kind() == ErrorKind::WouldBlock).then_some(());
        }
        if self.outage.is_some() {
            let Some(greeting) = decoder.raw() else { return Some(()) };
            // A supervisor of another version is none to this worker, which ends by its end file.
            Greeting::parse(greeting).and_then(Greeting::check_version).ok()?;
            self.outage = None;
        }
        while let Some(order) = decoder.message().ok()? {
            orders.push(order);
        }
        Some(())
    }

    /// The descriptors that came with the latest job.
    pub(crate) fn take_fds(&mut self) -> Vec<OwnedFd> {
        self.connection.as_mut().map(|connection| std::mem::take(&mut connection.fds)).unwrap_or_default()
    }

    fn lose(&mut self) {
        self.connection = None;
        let now = Instant::now();
        let since = self.outage.as_ref().map_or(now, |outage| outage.since);
        self.outage =
            Some(Outage { since, retry_at: now + ((now - since) / 2).clamp(FIRST_RETRY, SLOWEST_RETRY) });
    }
}
