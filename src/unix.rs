//! Unix sockets between processes of one user. None of these calls blocks.

use rustix::{
    event::{PollFd, PollFlags, Timespec},
    io::{Errno, Result},
    net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType},
};

use crate::fork::Socket;

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

fn new_socket() -> Result<Socket> {
    net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None).map(Socket::from)
}

fn is_same_user(socket: &Socket) -> bool {
    net::sockopt::socket_peercred(socket).is_ok_and(|peer| peer.uid == rustix::process::geteuid())
}

pub(crate) fn listen(name: &SocketAddrUnix) -> Result<Socket> {
    let socket = new_socket()?;
    net::bind(&socket, name)?;
    // The kernel cuts this down to its own limit.
    net::listen(&socket, i32::MAX)?;
    Ok(socket)
}

/// Connects to a listener of this user. Another can take the name of a worker that has exited.
pub(crate) fn connect(name: &SocketAddrUnix) -> Result<Socket> {
    let socket = new_socket()?;
    net::connect(&socket, name)?;
    Some(socket).filter(is_same_user).ok_or(Errno::ACCESS)
}

/// The next waiting connection, of any kind. It fails if there may be one that cannot be taken now, which stays waiting.
pub(crate) fn accept_any(listener: &Socket) -> Result<Option<Socket>> {
    match net::accept_with(listener, FLAGS) {
        Err(Errno::AGAIN) => Ok(None),
        // A descriptor is needed even to learn that nobody waits.
        Err(_) if !is_ready(listener, PollFlags::IN) => Ok(None),
        accepted => accepted.map(|socket| Some(socket.into())),
    }
}

/// As [`accept_any`], from this user only.
pub(crate) fn accept(listener: &Socket) -> Result<Option<Socket>> {
    std::iter::from_fn(|| accept_any(listener).transpose())
        .find(|accepted| accepted.as_ref().map_or(true, is_same_user))
        .transpose()
}

/// Two connected sockets.
pub(crate) fn pair() -> Result<(Socket, Socket)> {
    let (near, far) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
    Ok((near.into(), far.into()))
}

pub(crate) fn has_hung_up(socket: &Socket) -> bool {
    is_ready(socket, PollFlags::RDHUP)
}

fn is_ready(socket: &Socket, flags: PollFlags) -> bool {
    let mut watched = [PollFd::new(socket, flags)];
    rustix::event::poll(&mut watched, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}
