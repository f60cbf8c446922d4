//! Receiving: posting and probing here, what frames do in `arrival` and `whole`, and the later life of a message in
//! `incoming`.
//!
//! A single-frame message that finds its receive is copied once and leaves no trace. Any other has an
//! [`Incoming`] record from its first frame until a receive has completed with it.

mod arrival;
mod incoming;
mod room;
mod spares;
mod whole;

pub(super) use arrival::Carried;
pub(super) use incoming::{Inbox, Incoming};
pub(super) use spares::Spares;

use super::{
    Claim, Engine, Envelope, Error, OpId, Payload, Peer, Selector, Transport, Urgency,
    wire::{Control, Reply},
};

/// Where a received payload goes.
pub enum Landing<B> {
    /// Into this buffer, whose contents are dropped.
    Buffer(B),
    /// Nowhere if it can be lent where it lies, and otherwise into memory of the library's.
    Loan {
        /// The most bytes to take.
        limit: usize,
    },
}

impl<B: Payload> Landing<B> {
    #[inline(always)]
    fn emptied(mut self) -> Self {
        if let Self::Buffer(buffer) = &mut self {
            buffer.clear();
        }
        self
    }
}

impl<T: Transport> Engine<T> {
    /// Starts a receive. Whatever goes wrong is reported in its completion.
    #[inline(always)]
    pub fn post_receive(&mut self, selector: Selector, landing: Landing<T::Buffer>) -> OpId {
        let mut landing = landing.emptied();
        let source_is_live = |peer| {
            self.state.peers.get_quickly(peer).is_some_and(|record| {
                record.inbound.end.is_none() && record.reply_route().is_some()
            })
        };
        if self.state.unexpected.is_empty() && selector.source.is_none_or(source_is_live) {
            match self.state.ops.post_quickly(selector.into(), landing, &mut self.state.posted) {
                Ok(id) => return id,
                Err(kept) => landing = kept,
            }
        }
        match selector.source {
            Some(peer) => self.match_or_post_directed(selector.tag, selector.mask, peer, landing),
            None => self.match_or_post_any(selector.tag, selector.mask, landing),
        }
    }

    /// Starts the receive of a claimed message.
    #[inline]
    pub fn post_claimed(&mut self, claim: Claim, landing: Landing<T::Buffer>) -> OpId {
        let id = self.state.ops.begin_receive(landing.emptied());
        if self.holds(claim) {
            self.state.pair(claim.index, id.index);
            self.do_chores();
        } else {
            self.state.ops.complete(id.index, Err(Error::StaleHandle));
        }
        id
    }

    #[inline(always)]
    fn holds(&self, claim: Claim) -> bool {
        let message = self.state.incoming.get(claim.index as usize);
        message.is_some_and(|message| message.arrival == claim.arrival && message.receive.is_none())
    }

    /// Receives the oldest message for `selector` with no operation, if it came in one short frame and `land` takes
    /// its payload. Otherwise nothing has happened.
    #[inline(always)]
    pub fn receive_now(
        &mut self,
        selector: Selector,
        land: impl FnOnce(<T::Buffer as Payload>::Piece<'_>) -> bool,
    ) -> Option<Envelope> {
        let is_known = selector.source.is_none_or(|peer| self.state.peers.get(peer).is_some());
        let id = is_known.then(|| self.state.unexpected.find(selector.into()))??;
        let envelope = self.state.take_reusable(
            id,
            #[inline(always)]
            |_, _, payload| land(payload),
        )?;
        self.state.unexpected.remove(id);
        self.do_chores();
        Some(envelope)
    }

    /// As [`receive_now`](Self::receive_now), for a claimed message.
    #[inline(always)]
    pub fn receive_claimed_now(
        &mut self,
        claim: Claim,
        land: impl FnOnce(<T::Buffer as Payload>::Piece<'_>) -> bool,
    ) -> Option<Envelope> {
        self.holds(claim).then_some(())?;
        let envelope = self.state.take_reusable(
            claim.index,
            #[inline(always)]
            |_, _, payload| land(payload),
        )?;
        self.do_chores();
        Some(envelope)
    }

    /// Whether any message waits for a receive, claimed ones apart.
    #[inline(always)]
    pub fn has_unexpected(&self) -> bool {
        !self.state.unexpected.is_empty()
    }

    /// The message that a receive for `selector` would get now, or the error that it would.
    #[inline(always)]
    pub fn probe(&mut self, selector: Selector) -> Result<Option<Envelope>, Error> {
        Ok(self.find(selector)?.map(|id| self.state.incoming[id as usize].envelope))
    }

    /// As [`probe`](Self::probe), and sets the message aside.
    #[inline(always)]
    pub fn claim(&mut self, selector: Selector) -> Result<Option<Claim>, Error> {
        Ok(self.find(selector)?.map(|index| {
            self.state.unexpected.remove(index);
            let message = &self.state.incoming[index as usize];
            Claim { index, arrival: message.arrival, envelope: message.envelope }
        }))
    }

    /// The selector comes in parts, so that the fast path need not lay it out in memory.
    #[inline(never)]
    fn match_or_post_any(&mut self, tag: u64, mask: u64, landing: Landing<T::Buffer>) -> OpId {
        self.match_or_post(Selector { tag, mask, source: None }, landing)
    }

    #[inline(never)]
    fn match_or_post_directed(
        &mut self,
        tag: u64,
        mask: u64,
        peer: Peer,
        landing: Landing<T::Buffer>,
    ) -> OpId {
        self.match_or_post(Selector { tag, mask, source: Some(peer) }, landing)
    }

    #[inline(always)]
    fn match_or_post(&mut self, selector: Selector, landing: Landing<T::Buffer>) -> OpId {
        let name @ OpId { index: op, .. } = self.state.ops.begin_receive(landing);
        match self.find(selector) {
            Ok(Some(id)) => {
                self.state.unexpected.remove(id);
                self.state.pair(id, op);
                self.do_chores();
            }
            Ok(None) => self.state.ops.post(op, selector.into(), &mut self.state.posted),
            Err(error) => self.state.ops.complete(op, Err(error)),
        }
        name
    }

    /// The oldest unexpected message for `selector`. What has arrived comes before the end of its peer.
    #[inline(always)]
    fn find(&mut self, selector: Selector) -> Result<Option<u32>, Error> {
        if selector.source.is_some_and(|peer| self.state.peers.get(peer).is_none()) {
            return Err(Error::StaleHandle);
        }
        let found = self.state.unexpected.find(selector.into());
        if let (None, Some(peer)) = (found, selector.source) {
            self.watch(peer)?;
        }
        Ok(found)
    }

    /// Makes sure that the end of `peer` will be noticed, which takes a link, unless it has been already.
    fn watch(&mut self, peer: Peer) -> Result<(), Error> {
        let record = &self.state.peers[peer.index];
        if let Some(cause) = &record.inbound.end {
            return Err(Error::ended(peer, **cause));
        }
        if record.reply_route().is_none() {
            self.open_link(peer.index)?;
            self.state.schedule(peer.index);
        }
        Ok(())
    }

    /// Sends a peer its grant and replies. Returns false if the link has to be tried again.
    pub(super) fn send_replies(&mut self, index: super::PeerIndex) -> bool {
        let record = &mut self.state.peers[index];
        let Some(route) = record.reply_route().filter(|_| !record.inbound.down) else {
            return true;
        };
        let mut push =
            |reply| Control::Reply(reply).push(&mut self.transport, route.link, Urgency::Control);
        if record.inbound.grant_due {
            let granted = record.inbound.credit.granted;
            if !push(Reply::Grant { messages: granted.messages, bytes: granted.bytes }) {
                return false;
            }
            record.inbound.grant_due = false;
        }
        let Some(inbox) = &mut record.inbox else { return true };
        while inbox.replies.pop_front_if(|reply| push(*reply)).is_some() {}
        inbox.replies.is_empty()
    }
}
