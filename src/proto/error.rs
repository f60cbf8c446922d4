//! How operations and links end when they do not succeed.

use std::{fmt, io, ops::AddAssign};

use thiserror::Error;

use super::{Envelope, OpId, Peer, window::Denial};

/// Why an operation did not succeed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum Error {
    /// The operation was cancelled before it had any effect.
    #[error("the operation was cancelled")]
    Cancelled,

    /// A blocking call reached its deadline before it had any effect.
    #[error("the deadline passed first")]
    TimedOut,

    /// A blocking call reached its deadline with its message under way. Nothing is lost: the work goes
    /// on in a buffer of the library's, as the operation given here.
    #[error("the deadline passed with the message under way; it goes on as a posted operation")]
    Unfinished(OpId),

    /// Earlier sends to this peer are still waiting, so the message was not taken.
    #[error("no room to send to {0} now; poll the worker and try again")]
    Full(Peer),

    /// The message was longer than the buffer, which holds its beginning.
    #[error("a message of {} bytes from {} does not fit a buffer of {capacity}", envelope.len, envelope.source)]
    Truncated {
        /// The message.
        envelope: Envelope,
        /// How much of it was kept.
        capacity: usize,
    },

    /// The receive matched a message whose payload will never arrive.
    #[error("a message of {} bytes from {} was cut short: {cause}", envelope.len, envelope.source)]
    Incomplete {
        /// The message.
        envelope: Envelope,
        /// What stopped it.
        cause: Cause,
    },

    /// A synchronous send was delivered, but the peer was closed before a receive had matched it.
    #[error("the message was delivered to {0}, but not matched before the close")]
    Unmatched(Peer),

    /// This worker has closed the peer.
    #[error("sending to {0} has been closed; connect again to send more")]
    SendingClosed(Peer),

    /// The peer has closed, and every message that it sent for this receive has been taken.
    #[error("{0} has closed")]
    PeerClosed(Peer),

    /// The peer cannot be reached, or would not take the message.
    #[error("{peer} failed: {cause}")]
    PeerFailed {
        /// The peer.
        peer: Peer,
        /// The first thing that went wrong.
        cause: Cause,
    },

    /// An access to a window was refused. The peer is otherwise unaffected.
    #[error("an access to a window of {peer} was denied: {denial}")]
    Denied {
        /// Whose window it is.
        peer: Peer,
        /// Why.
        denial: Denial,
    },

    /// A close ended without every message being known as delivered.
    #[error("close ended with {report}: {peer}: {cause}")]
    Undelivered {
        /// What became of each message.
        report: CloseReport,
        /// The first peer that fell short.
        peer: Peer,
        /// Why it did.
        cause: Cause,
    },

    /// The handle is of another worker, has been used up, or names a peer that ended long ago.
    #[error("the handle no longer names anything in this worker")]
    StaleHandle,

    /// The library could not get memory of its own for a copy of the message.
    #[error("cannot allocate {0} bytes for a copy of the message")]
    OutOfMemory(usize),
}

impl Error {
    /// The error for an operation on `peer` that `cause` has ended.
    pub(super) fn ended(peer: Peer, cause: Cause) -> Self {
        match cause {
            Cause::Closed => Self::PeerClosed(peer),
            Cause::Denied(denial) => Self::Denied { peer, denial },
            cause => Self::PeerFailed { peer, cause },
        }
    }
}

/// Why messages stopped flowing to or from a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum Cause {
    /// The peer closed in good order.
    #[error("it has closed")]
    Closed,

    /// The peer vanished.
    #[error("it exited or was killed without closing")]
    Died,

    /// Nothing is at the peer's address.
    #[error("no worker is at its address; it has exited, or is in another network namespace")]
    Absent,

    /// The peer did not answer the handshake.
    #[error("it did not answer before the connect deadline")]
    ConnectTimedOut,

    /// The deadline of a close passed.
    #[error("the close deadline passed")]
    CloseTimedOut,

    /// This worker aborted the peer.
    #[error("it was aborted")]
    Aborted,

    /// The sender was closing, and the receiver had no room.
    #[error("the receiver had no room for the unmatched messages of a closing sender")]
    NoRoom,

    /// The peer refused an access to a window.
    #[error("{0}")]
    Denied(Denial),

    /// The two workers cannot be joined, for the reason given.
    #[error("{0}")]
    Unreachable(&'static str),

    /// The peer broke the protocol.
    #[error("it sent {0}")]
    Protocol(Violation),

    /// The network adapter reported the error given.
    #[error("the adapter reported {0}")]
    Device(&'static str),

    /// The operating system refused something.
    #[error("cannot {action}: {}", io::Error::from_raw_os_error(*errno))]
    System {
        /// What was being done.
        action: &'static str,
        /// The error number.
        errno: i32,
    },
}

/// A way in which a peer broke the protocol.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum Violation {
    /// A frame could not be read.
    #[error("a malformed frame")]
    BadFrame,

    /// A frame did not fit the state of the message that it named.
    #[error("a frame that does not fit its message")]
    OutOfTurn,

    /// More was sent than had been granted.
    #[error("more than it was granted")]
    Overdrawn,

    /// A payload was said to lie outside the memory that the peer shares.
    #[error("a place outside its shared memory")]
    OutOfBounds,
}

/// What became of the messages accepted for a peer since it was last connected. Cancelled sends are not
/// counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CloseReport {
    /// The peer has received these, or can, even if this process exits now.
    pub delivered: u64,
    /// The peer will never receive these.
    pub undelivered: u64,
    /// These left, and no proof of their arrival came back.
    pub unknown: u64,
}

impl CloseReport {
    /// Whether every message is known to have been delivered.
    pub fn is_clean(&self) -> bool {
        self.undelivered == 0 && self.unknown == 0
    }
}

impl AddAssign for CloseReport {
    fn add_assign(&mut self, other: Self) {
        self.delivered += other.delivered;
        self.undelivered += other.undelivered;
        self.unknown += other.unknown;
    }
}

impl fmt::Display for CloseReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} delivered, {} undelivered, {} unknown",
            self.delivered, self.undelivered, self.unknown
        )
    }
}
