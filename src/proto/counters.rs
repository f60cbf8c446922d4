//! Running totals of a worker's traffic. They are read off the state that flow control keeps anyway, so they cost
//! a message nothing.

use std::ops::AddAssign;

use super::{Engine, Error, Peer, Transport, peers::PeerRecord};

/// The traffic with one peer, or with all.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// Messages that have begun to be sent.
    pub sent_messages: u64,
    /// The bytes of their payloads.
    pub sent_bytes: u64,
    /// Messages that have begun to arrive.
    pub received_messages: u64,
    /// The bytes of their payloads.
    pub received_bytes: u64,
    /// How often a send has had to wait for a connection, for room or for credit, when none was waiting before.
    pub stalls: u64,
    /// How often a handshake or a frame has been sent again, on links that are still known.
    pub retries: u64,
    /// Sends that are waiting now.
    pub backlog: u64,
    /// Messages that have come and have not been received.
    pub unexpected_messages: u64,
    /// The bytes of their payloads that count against the budget.
    pub unexpected_bytes: u64,
}

impl AddAssign for Counters {
    fn add_assign(&mut self, other: Self) {
        self.sent_messages += other.sent_messages;
        self.sent_bytes = self.sent_bytes.wrapping_add(other.sent_bytes);
        self.received_messages += other.received_messages;
        self.received_bytes = self.received_bytes.wrapping_add(other.received_bytes);
        self.stalls += other.stalls;
        self.retries += other.retries;
        self.backlog += other.backlog;
        self.unexpected_messages += other.unexpected_messages;
        self.unexpected_bytes += other.unexpected_bytes;
    }
}

/// The bytes of the payloads that were offered, and so used no credit.
#[derive(Clone, Copy, Default)]
pub(super) struct Offered {
    pub sent: u64,
    pub received: u64,
}

impl PeerRecord {
    /// All but the retries, which the transport knows.
    pub(super) fn counters(&self) -> Counters {
        let offered = self.offered;
        let (sent, received) = (self.outbound.credit.sent, &self.inbound.credit);
        Counters {
            sent_messages: sent.messages,
            sent_bytes: sent.bytes + offered.sent,
            received_messages: received.received.messages,
            received_bytes: received.received.bytes.wrapping_add(offered.received),
            stalls: self.outbound.stalls.into(),
            retries: 0,
            backlog: self
                .outbox
                .as_ref()
                .map_or(0, |outbox| (outbox.backlog.len() - outbox.queued_flushes) as u64),
            unexpected_messages: received.held.messages,
            unexpected_bytes: received.held.bytes,
        }
    }
}

impl<T: Transport> Engine<T> {
    fn counters_of(&self, record: &PeerRecord) -> Counters {
        let retries = record.outbound.route.map_or(0, |route| self.transport.retries(route.link));
        Counters { retries, ..record.counters() }
    }

    /// The traffic with `peer`.
    pub fn peer_counters(&mut self, peer: Peer) -> Result<Counters, Error> {
        let peers = &self.state.peers;
        let is_known = peers.handle(peer.index) == Some(peer);
        is_known
            .then(|| peers.peek(peer.index, |record| self.counters_of(record)))
            .ok_or(Error::StaleHandle)
    }

    /// The traffic with every peer that there has been.
    pub fn counters(&self) -> Counters {
        let peers = &self.state.peers;
        let mut total = peers.forgotten_traffic;
        for index in peers.places().filter(|&index| peers.contains(index)) {
            total += peers.peek(index, |record| self.counters_of(record));
        }
        total
    }
}
