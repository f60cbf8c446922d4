//! Sending: from the caller's call to the last frame, then flush and close.
//!
//! A message that fits one frame, has credit and has nothing ahead of it goes straight to the link and
//! leaves no trace. Any other passes through its peer's [`Outbox`]: it waits in the backlog, is given its
//! number when its first frame goes, and stays active until the peer needs nothing more of it.

mod answers;
mod close;
mod groups;
mod outbox;
mod pump;
mod settle;

pub use close::Scope;
pub(super) use groups::{GroupId, Groups};
pub(super) use outbox::Outbox;
use outbox::{Queued, QueuedSend};

use super::{
    Engine, Envelope, Error, Header, LinkId, OpId, OpKind, Payload, Peer, PeerIndex, Piece, SMALL,
    Transport, Urgency,
    ops::Phase,
    peers::{Outbound, PeerRecord, Route, Sending},
    wire::kind,
};

/// How much a peer's backlog and unmatched messages may hold before a detached send is refused.
const DETACHED_BYTES: u64 = 4 << 20;

/// When a send completes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SendMode {
    /// When its buffer is free.
    Standard,
    /// When its buffer is free and a receive has matched it.
    Synchronous,
}

impl SendMode {
    #[inline(always)]
    fn whole(self, tag: u64) -> Header {
        let kind = match self {
            Self::Standard => kind::WHOLE,
            Self::Synchronous => kind::WHOLE_SYNCHRONOUS,
        };
        Header { kind, word: tag }
    }
}

impl Outbound {
    /// Has `push` send a message of `len` bytes as one frame, if nothing stands in the way.
    #[inline(always)]
    fn express(&mut self, len: usize, push: impl FnOnce(LinkId) -> bool) -> bool {
        if self.credit.sent.messages >= self.express_below || !self.credit.allows_payload(len) {
            return false;
        }
        // Counted first, so that nothing need be kept across a call into a driver.
        self.credit.spend(len);
        push(self.express_link) || {
            self.credit.refund(len);
            false
        }
    }
}

impl<T: Transport> Engine<T> {
    /// Sends a message at once and with no operation, or does nothing and returns false.
    #[inline(always)]
    pub fn send_now(
        &mut self,
        peer: Peer,
        tag: u64,
        body: <T::Buffer as Payload>::Piece<'_>,
    ) -> bool {
        let Some(record) = self.state.peers.get_quickly(peer) else { return false };
        record.outbound.express(
            body.size(),
            #[inline(always)]
            |link| self.transport.push(link, SendMode::Standard.whole(tag), body, Urgency::Data),
        )
    }

    /// As [`send_now`](Self::send_now), for the usual case of a [`SMALL`] message alone.
    #[inline(always)]
    pub fn send_small(
        &mut self,
        peer: Peer,
        tag: u64,
        body: <T::Buffer as Payload>::Piece<'_>,
    ) -> bool {
        if body.size() > SMALL {
            return false;
        }
        let Some(record) = self.state.peers.get_quickly(peer) else { return false };
        record.outbound.express(
            body.size(),
            #[inline(always)]
            |link| self.transport.push_small(link, SendMode::Standard.whole(tag), body),
        )
    }

    /// Starts a send. Whatever goes wrong is reported in its completion.
    #[inline(always)]
    pub fn post_send(
        &mut self,
        peer: Peer,
        tag: u64,
        mut buffer: T::Buffer,
        mode: SendMode,
    ) -> OpId {
        let length = buffer.size();
        let sent = self.state.peers.get_quickly(peer).is_some_and(
            #[inline(always)]
            |PeerRecord { outbound, .. }| {
                let is_pulled = |route: Route| self.transport.prefers_pull(route.link, &buffer);
                (length <= SMALL || !outbound.route.is_some_and(is_pulled))
                    && outbound.express(
                        length,
                        #[inline(always)]
                        |link| {
                            self.transport.push(
                                link,
                                mode.whole(tag),
                                buffer.whole(),
                                Urgency::Data,
                            )
                        },
                    )
            },
        );
        let (id, op) = self.state.ops.begin(OpKind::Send, Phase::Waiting, Some(buffer));
        op.envelope.source = peer;
        match (sent, mode) {
            (true, SendMode::Standard) => self.state.ops.succeed(id.index),
            (true, SendMode::Synchronous) => self.await_match(id.index, peer, tag, length),
            (false, _) => self.queue_send(id.index, peer, tag, length, mode),
        }
        id
    }

    /// Keeps a synchronous send that has just gone as one frame until its message has matched.
    #[inline(never)]
    fn await_match(&mut self, op: u32, peer: Peer, tag: u64, len: usize) {
        let send = self.state.ops.at(op);
        (send.phase, send.envelope) = (Phase::Running, Envelope { source: peer, tag, len });
        let record = &mut self.state.peers[peer.index];
        let outbox = record.outbox.get_or_insert_default();
        outbox.weight += outbox::weight(len);
        outbox.await_match(record.outbound.credit.sent.messages - 1, op);
    }

    /// Completes a flush on the spot, if it [has nothing to wait for](Self::is_flushed).
    #[inline]
    pub fn flush_at_once(&mut self, scope: Scope) -> Option<OpId> {
        self.is_flushed(scope).then(|| {
            let (id, _) = self.state.ops.begin(OpKind::Flush, Phase::Running, None);
            self.state.ops.succeed(id.index);
            id
        })
    }

    /// Whether a flush would succeed at once, since all that was sent is known to be delivered.
    #[inline(always)]
    pub fn is_flushed(&mut self, scope: Scope) -> bool {
        match scope {
            Scope::Peer(peer) => self.is_peer_flushed(peer, false),
            Scope::Worker => {
                self.state.peers.places().all(|index| match self.state.peers.handle(index) {
                    None => true,
                    // A peer is stowed only once its messages are delivered.
                    Some(peer) if self.state.peers.unpacked(index).is_none() => {
                        self.settle_accesses(peer)
                    }
                    Some(peer) => self.is_peer_flushed(peer, true),
                })
            }
        }
    }

    #[inline]
    fn is_peer_flushed(&mut self, peer: Peer, skips_closed: bool) -> bool {
        let are_accesses_settled = self.settle_accesses(peer);
        let Some(record) = self.state.peers.get(peer).filter(|_| are_accesses_settled) else {
            return false;
        };
        let PeerRecord { outbound, outbox, .. } = &*record;
        let is_settled = |outbox: &Outbox| {
            outbox.owed.is_empty() && outbox.drain.is_none() && outbox.ledger.first_cause.is_none()
        };
        match outbound.route {
            _ if outbound.state == Sending::Closed => skips_closed,
            _ if !outbox.as_deref().is_none_or(is_settled) => false,
            Some(route) => {
                outbound.express_below > 0
                    && self.transport.confirm(route.link, false) >= record.ended()
            }
            None => true,
        }
    }

    /// Whether a [detached send](Self::send_detached) to `peer` is in order now. Asking opens the link.
    pub fn admits_detached(&mut self, peer: Peer) -> Result<(), Error> {
        self.check_open(peer)?;
        match &self.state.peers[peer.index].outbox {
            Some(outbox) if !outbox.backlog.is_empty() || outbox.weight > DETACHED_BYTES => {
                Err(Error::Full(peer))
            }
            _ => Ok(()),
        }
    }

    /// Starts a send that has no completion: its buffer is dropped, and its fate shows in flush and close.
    pub fn send_detached(&mut self, peer: Peer, tag: u64, buffer: T::Buffer) {
        let length = buffer.size();
        let (id, _) = self.state.ops.begin(OpKind::Send, Phase::Detached, Some(buffer));
        self.queue_send(id.index, peer, tag, length, SendMode::Standard);
    }

    /// Makes sure that `peer` can be sent to, and has a link.
    pub(super) fn check_open(&mut self, peer: Peer) -> Result<(), Error> {
        let outbound = &self.state.peers.get(peer).ok_or(Error::StaleHandle)?.outbound;
        match (&outbound.fault, outbound.state) {
            (Some(cause), _) => Err(Error::ended(peer, **cause)),
            (None, Sending::Open) => self.open_link(peer.index),
            (None, Sending::Closing | Sending::Closed) => Err(Error::SendingClosed(peer)),
        }
    }

    #[inline(never)]
    fn queue_send(&mut self, op: u32, peer: Peer, tag: u64, length: usize, mode: SendMode) {
        // A caller that only sends has not read its grants. Do so before settling for an envelope or a wait.
        // A detached send has been admitted already, and nothing would report it if its peer failed here.
        if self.state.ops.at(op).phase != Phase::Detached
            && self.state.peers.get(peer).is_some_and(|record| record.may_have_unread_grant(length))
        {
            self.progress();
        }
        self.state.ops.at(op).envelope = Envelope { source: peer, tag, len: length };
        if let Err(error) = self.check_open(peer) {
            return self.state.ops.complete(op, Err(error));
        }
        let record = &mut self.state.peers[peer.index];
        let outbox = record.outbox.get_or_insert_default();
        let is_first = outbox.backlog.is_empty();
        outbox.weight += outbox::weight(length);
        let send = QueuedSend { op, synchronous: mode == SendMode::Synchronous, exposure: None };
        self.state.ops.at(op).detail = outbox.enqueue(Queued::Send(send));
        record.outbound.express_below = 0;
        if is_first {
            self.state.schedule(peer.index);
            self.do_chores();
            let record = &mut self.state.peers[peer.index];
            let waits = record.outbox.as_ref().is_some_and(|outbox| !outbox.backlog.is_empty());
            record.outbound.stalls = record.outbound.stalls.saturating_add(waits.into());
        }
    }

    /// Takes a cancelled send out of the backlog.
    pub(super) fn unqueue(&mut self, index: PeerIndex, place: u64) {
        if let Some(mut sender) = self.sender(index)
            && let Some(Queued::Send(send)) = sender.outbox.backlog.remove(place)
        {
            sender.discard(send);
        }
        self.state.schedule(index);
    }
}
