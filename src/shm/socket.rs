//! What is said on the Unix sockets over which links begin, and whose hanging up says that a peer is gone.
//!
//! A worker listens on an abstract name made from its public id. An opener connects and sends one *hello*:
//! the key from the worker's address, its own address, and the descriptors of the link's segment and of its
//! arena. The kernel holds all that until the worker accepts, even if the opener has exited by then. Both
//! sides make sure that the other is the same user. After that only single bytes travel, to wake or to refuse.

use std::{
    io::{IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    io::{Errno, Result},
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
        SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix,
    },
};

use super::failed_to;
use crate::{Address, fork::Socket, proto::Cause, unix};

const KEY: usize = size_of::<u64>();
const WAKE: u8 = u8::MAX;

pub(super) fn name_of(worker: &Address) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("drainline-{:016x}", worker.id()).as_bytes())
}

/// A hello that has not been sent yet.
pub(super) struct Call {
    pub callee: Address,
    pub segment: OwnedFd,
    /// It is connected already if the callee's name is out of reach.
    pub socket: Option<Socket>,
    /// A socket on which a callee that cannot reach our name can make its own call.
    pub callback: Option<Socket>,
}

impl Call {
    /// Tries to send the hello, and returns the socket once it has gone. It has to wait while the callee's
    /// backlog is full, or this user has too many descriptors in flight.
    pub fn dial(
        &mut self,
        caller: &Address,
        arena: BorrowedFd<'_>,
    ) -> std::result::Result<Option<Socket>, Cause> {
        match self.try_dial(caller, arena) {
            Ok(()) => Ok(self.socket.take()),
            Err(Errno::AGAIN | Errno::TOOMANYREFS | Errno::INTR) => Ok(None),
            Err(Errno::CONNREFUSED | Errno::PIPE | Errno::CONNRESET | Errno::ACCESS) => {
                Err(Cause::Absent)
            }
            Err(errno) => Err(failed_to("connect to its socket")(errno)),
        }
    }

    fn try_dial(&mut self, caller: &Address, arena: BorrowedFd<'_>) -> Result<()> {
        let socket = match &self.socket {
            Some(socket) => socket,
            None => self.socket.insert(unix::connect(&name_of(&self.callee)?)?),
        };
        let files: Vec<_> = [self.segment.as_fd(), arena]
            .into_iter()
            .chain(self.callback.as_ref().map(AsFd::as_fd))
            .collect();
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        ancillary.push(SendAncillaryMessage::ScmRights(&files));
        let key = self.callee.key().to_le_bytes();
        let hello = [IoSlice::new(&key), IoSlice::new(caller.as_bytes())];
        net::sendmsg(socket, &hello, &mut ancillary, SendFlags::NOSIGNAL).map(drop)
    }
}

/// A hello that has been read and checked.
pub(super) struct Hello {
    pub caller: Address,
    pub segment: OwnedFd,
    pub arena: OwnedFd,
    pub callback: Option<Socket>,
}

/// Why a hello was turned down.
#[derive(Clone, Copy, Debug)]
pub(super) enum Refusal {
    NotForUs = 1,
    CannotAttach = 2,
    AlreadyLinked = 3,
}

/// What an accepted socket holds.
pub(super) enum Greeting {
    Hello(Hello),
    NotYet,
    /// A hello, which stays to be read when this process has descriptors to spare.
    NoDescriptors,
}

pub(super) fn read_hello(
    socket: &Socket,
    callee: &Address,
) -> std::result::Result<Greeting, Refusal> {
    let mut bytes = [0; KEY + Address::LEN + 1];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::PEEK | RecvFlags::CMSG_CLOEXEC;
    let received =
        match net::recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut ancillary, flags) {
            Err(Errno::AGAIN | Errno::INTR) => return Ok(Greeting::NotYet),
            other => other.map_err(|_| Refusal::NotForUs)?,
        };
    let files: Vec<OwnedFd> = match ancillary.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(files)) => files.collect(),
        _ => Vec::new(),
    };
    if received.flags.contains(ReturnFlags::CTRUNC) && files.len() < 3 {
        return Ok(Greeting::NoDescriptors);
    }
    let _ = net::recv(socket, &mut [0; 1], RecvFlags::empty());

    let (key, caller) = bytes[..received.bytes].split_first_chunk().ok_or(Refusal::NotForUs)?;
    let mut files = files.into_iter();
    match (Address::from_bytes(caller), files.next().zip(files.next())) {
        (Ok(caller), Some((segment, arena))) if u64::from_le_bytes(*key) == callee.key() => {
            Ok(Greeting::Hello(Hello {
                caller,
                segment,
                arena,
                callback: files.next().map(Socket::from),
            }))
        }
        _ => Err(Refusal::NotForUs),
    }
}

pub(super) fn refuse(socket: &Socket, refusal: Refusal) {
    say(socket, refusal as u8);
}

pub(super) fn wake(socket: &Socket) {
    say(socket, WAKE);
}

/// A socket that is full has woken its reader already, and one that is closed has no reader.
fn say(socket: &Socket, byte: u8) {
    let _ = net::send(socket, &[byte], SendFlags::NOSIGNAL | SendFlags::DONTWAIT);
}

/// Takes one byte, if there is one, and returns the cause if it refuses our hello.
pub(super) fn hear(socket: &Socket) -> Option<Cause> {
    let mut byte = [WAKE];
    net::recv(socket, &mut byte, RecvFlags::DONTWAIT).ok()?;
    Some(Cause::Unreachable(match byte[0] {
        WAKE => return None,
        code if code == Refusal::CannotAttach as u8 => "it could not map the shared segment",
        code if code == Refusal::AlreadyLinked as u8 => {
            "it still has an earlier link from this worker"
        }
        _ => "it refused the key in its address; was the address damaged?",
    }))
}
