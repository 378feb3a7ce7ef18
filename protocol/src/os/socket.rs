//! The local socket: long paths, the peer's identity, and descriptors that travel with bytes.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;

use interprocess::ConnectWaitMode;
use interprocess::local_socket::{ConnectOptions, GenericFilePath, ListenerOptions, Name, ToFsName};
use interprocess::os::unix::uds_local_socket::{Listener, Stream};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, accept4, getsockopt, recvmsg, sendmsg, sockopt,
};

use crate::codec::Decoder;

const MAX_PATH_BYTES: usize = 107;
/// A caller's stdout, stderr and stdin.
const MAX_FDS: usize = 3;

/// Listens at `path`, in place of whatever a dead supervisor left there. The caller holds the lock.
pub fn listen(path: &Path) -> io::Result<UnixListener> {
    with_name(path, |name| {
        let options = ListenerOptions::new().name(name).reclaim_name(false).try_overwrite(true);
        options.create_sync_as::<Listener>().map(Into::into)
    })
}

pub fn accept(listener: &OwnedFd) -> io::Result<UnixStream> {
    Ok(accept4(listener, SockFlag::SOCK_CLOEXEC)?.into())
}

/// Never blocks: a full backlog is an error.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    with_name(path, |name| {
        let options = ConnectOptions::new().name(name).wait_mode(ConnectWaitMode::Deferred);
        options
            .nonblocking_stream(true)
            .connect_sync_as::<Stream>()
            .map(|stream| OwnedFd::from(stream).into())
    })
}

/// A path that is too long for a socket address is reached through a descriptor of its folder.
fn with_name<T>(path: &Path, act: impl FnOnce(Name) -> io::Result<T>) -> io::Result<T> {
    match (path.parent(), path.file_name()) {
        (Some(folder), Some(file)) if path.as_os_str().len() > MAX_PATH_BYTES => {
            let folder = File::open(folder)?;
            act(Path::new("/proc/self/fd")
                .join(folder.as_raw_fd().to_string())
                .join(file)
                .to_fs_name::<GenericFilePath>()?)
        }
        _ => act(path.to_fs_name::<GenericFilePath>()?),
    }
}

/// The pid at the other end, if it runs as this user.
pub fn same_user_peer(socket: &impl AsFd) -> io::Result<i32> {
    let peer = getsockopt(socket, sockopt::PeerCredentials)?;
    if peer.uid() != super::own_uid() {
        return Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            format!("the peer runs as uid {}", peer.uid()),
        ));
    }
    Ok(peer.pid())
}

pub fn send(socket: BorrowedFd, bytes: &[u8], fds: &[OwnedFd]) -> io::Result<usize> {
    let fds: Vec<RawFd> = fds.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&fds)];
    let control = if fds.is_empty() { &[][..] } else { &rights };
    Ok(sendmsg::<()>(socket.as_raw_fd(), &[IoSlice::new(bytes)], control, MsgFlags::MSG_NOSIGNAL, None)?)
}

/// Reads once. The end of the stream is an error, and only the latest descriptors are kept.
pub fn receive(socket: BorrowedFd, decoder: &mut Decoder, fds: &mut Vec<OwnedFd>) -> io::Result<()> {
    // Small reads keep a worker's stack small; a frame that is already large gets large ones.
    let (mut small, mut large) = ([0; 8 << 10], Vec::new());
    let buffer = if decoder.buffered() < small.len() {
        &mut small[..]
    } else {
        large.resize(decoder.buffered().min(256 << 10), 0);
        &mut large[..]
    };
    // Room for the most that the kernel passes, so that none is left open unseen.
    let mut control = nix::cmsg_space!([RawFd; 253]);
    let mut parts = [IoSliceMut::new(buffer)];
    let message =
        recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut control), MsgFlags::MSG_CMSG_CLOEXEC)?;
    for part in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(received) = part {
            // SAFETY: the kernel has just made these descriptors for this process.
            *fds = received.into_iter().map(|fd| unsafe { OwnedFd::from_raw_fd(fd) }).collect();
            fds.truncate(MAX_FDS);
        }
    }
    match message.bytes {
        0 => return Err(io::ErrorKind::UnexpectedEof.into()),
        length => decoder.feed(&buffer[..length]),
    }
    Ok(())
}
