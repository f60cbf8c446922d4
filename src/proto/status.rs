//! What a peer's sends are waiting for, and how much a worker is holding.

use std::fmt;

use super::{Amount, Cause, Engine, Error, LinkId, Peer, Transport, peers::Sending};

/// The state of one direction of traffic with a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// Messages can flow.
    Open,
    /// A close is under way.
    Closing,
    /// The sending side has closed. It may connect again.
    Closed,
    /// Nothing more can flow.
    Ended(Cause),
}

/// The first thing that stands between a peer's sends and their completion or delivery.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Awaiting {
    /// The peer has not answered the handshake.
    Connection,
    /// The peer holds as many unreceived messages as it will.
    Credit,
    /// The link is full.
    Room,
    /// The peer has not taken a large payload.
    Transfer,
    /// The link has not confirmed what was sent.
    Acknowledgement,
    /// Everything is delivered, but a synchronous send has not been matched or a pool buffer is still being read.
    Receive,
    /// The link has no room to tell the peer that its large or synchronous messages were received.
    Answer,
    /// An access to one of the peer's windows has not taken effect.
    Access,
}

impl fmt::Display for Awaiting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Connection => "the peer to answer the handshake",
            Self::Credit => "the peer to receive some of the messages that it holds",
            Self::Room => "room on the link",
            Self::Transfer => "the peer to take a large payload",
            Self::Acknowledgement => "the link to confirm what was sent",
            Self::Receive => "the peer to receive what was delivered",
            Self::Answer => "room to tell the peer that its messages were received",
            Self::Access => "an access to the peer's window to take effect",
        })
    }
}

/// A snapshot of the traffic with one peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerStatus {
    /// Our messages to the peer.
    pub sending: Direction,
    /// The peer's messages to us.
    pub receiving: Direction,
    /// What a flush or close of the peer is waiting for, or would be.
    pub awaiting: Option<Awaiting>,
    /// Sends that have not begun.
    pub queued: u64,
    /// Messages that have begun and are not yet known to be delivered.
    pub in_flight: u64,
    /// Messages from the peer that have not been received.
    pub unreceived: u64,
}

impl<T: Transport> Engine<T> {
    /// A snapshot of the traffic with `peer`.
    pub fn status(&mut self, peer: Peer) -> Result<PeerStatus, Error> {
        let awaiting = self.owes_answers(peer).then_some(Awaiting::Answer);
        let awaiting = awaiting.or(self.is_accessing(peer).then_some(Awaiting::Access));
        let record = self.state.peers.get(peer).ok_or(Error::StaleHandle)?;
        let (outbound, inbound) = (&record.outbound, &record.inbound);
        let sending = match (&outbound.fault, outbound.state) {
            (Some(cause), _) => Direction::Ended(**cause),
            (None, Sending::Open) => Direction::Open,
            (None, Sending::Closing) => Direction::Closing,
            (None, Sending::Closed) => Direction::Closed,
        };
        let receiving = match &inbound.end {
            None => Direction::Open,
            Some(cause) if inbound.down => Direction::Ended(**cause),
            Some(_) => Direction::Closed,
        };
        let unreceived = inbound.credit.held.messages;
        let mut status =
            PeerStatus { sending, receiving, awaiting, queued: 0, in_flight: 0, unreceived };
        let Some(route) =
            outbound.route.filter(|_| matches!(sending, Direction::Open | Direction::Closing))
        else {
            return Ok(status);
        };

        let idle = Default::default();
        let outbox = record.outbox.as_deref().unwrap_or(&idle);
        let ended = record.ended();
        // What an earlier close left unconfirmed is in that close's report, and nothing waits for it.
        let confirmed = self.transport.confirm(route.link, false).max(outbox.ledger.ended_before);
        let unconfirmed = ended.saturating_sub(confirmed);
        status.queued = (outbox.backlog.len() - outbox.queued_flushes) as u64;
        status.in_flight = outbox.owed.len() as u64 + unconfirmed;
        let obstacles = [
            (
                status.queued + status.in_flight > 0 && self.transport.is_connecting(route.link),
                Awaiting::Connection,
            ),
            (status.queued > 0 && !outbound.credit.allows_message(), Awaiting::Credit),
            (status.queued > 0, Awaiting::Room),
            (!outbox.owed.is_empty(), Awaiting::Transfer),
            (unconfirmed > 0, Awaiting::Acknowledgement),
            (outbox.active_ops > 0, Awaiting::Receive),
        ];
        status.awaiting = obstacles
            .into_iter()
            .find_map(|(holds, obstacle)| holds.then_some(obstacle))
            .or(awaiting);
        Ok(status)
    }

    /// Every peer that is known.
    pub fn peers(&self) -> Vec<Peer> {
        self.state.peers.handles()
    }

    /// The address of `peer`, and the link for our messages to it once there is one.
    pub fn locate(&mut self, peer: Peer) -> Result<(T::Address, Option<LinkId>), Error> {
        let record = self.state.peers.get(peer).ok_or(Error::StaleHandle)?;
        let link = record.outbound.route.map(|route| route.link);
        Ok((self.state.peers.addresses.with(peer.index, Clone::clone), link))
    }

    /// What is held of messages that have not been received.
    pub fn held(&self) -> Amount {
        self.state.budget.held
    }

    /// How many operations have not been collected.
    pub fn outstanding(&self) -> usize {
        self.state.ops.outstanding()
    }

    /// How many of those will have a completion.
    pub fn completions_due(&self) -> usize {
        self.outstanding() - self.state.ops.detached()
    }
}
