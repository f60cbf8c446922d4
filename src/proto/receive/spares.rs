//! The short way through the unexpected queue, for a short message that came whole.
//!
//! When such a message has been received its record stays in the table, stash and all, for the next of about
//! that size. Holding a message then costs two copies and little else.

use std::hash::Hash;

use super::incoming::Stage;
use crate::proto::{
    Engine, Envelope, Flow, Payload, PeerIndex, Piece, SMALL, Transport, credit::charge,
    engine::State, ops::Ops,
};

/// Stashes come in powers of two from [`SMALL`], in this many sizes.
const SIZES: usize = 8;
/// The most bytes of spare stashes of each size.
const BYTES_PER_SIZE: usize = 256 << 10;
/// A poll stops reading a link each time that this many more bytes are held, so that a caller who is receiving them
/// finds them still in the cache.
const BYTES_PER_POLL: u64 = 32 << 10;

/// The places of the spare records, by the size of their stashes.
#[derive(Default)]
pub struct Spares([Vec<u32>; SIZES]);

#[inline(always)]
fn size_for(length: usize) -> usize {
    if length <= SMALL { 0 } else { ((length - 1) / SMALL).ilog2() as usize + 1 }
}

impl<T: Transport> Engine<T> {
    /// How many buffers are being kept for unexpected messages to come, which a check for leaks has to allow for.
    pub fn spare_stashes(&self) -> usize {
        self.state.spares.0.iter().map(Vec::len).sum()
    }
}

impl<A: Eq + Hash, B: Payload> State<A, B> {
    /// Holds a peer's next message, which is all in `body` and which no receive wants.
    #[inline(always)]
    pub(super) fn hold_whole(
        &mut self,
        index: PeerIndex,
        tag: u64,
        body: B::Piece<'_>,
        synchronous: bool,
    ) -> Flow {
        // A message that is not up for review is within its credit.
        if !self.peers[index].inbound.credit.is_review_due_after(body.size())
            && let Some(flow) = self.hold_in_spare(index, tag, body, synchronous)
        {
            self.peers[index].inbound.credit.count(body.size());
            return flow;
        }
        self.hold_with_care(index, tag, body, synchronous)
    }

    #[inline(never)]
    fn hold_with_care(
        &mut self,
        index: PeerIndex,
        tag: u64,
        body: B::Piece<'_>,
        synchronous: bool,
    ) -> Flow {
        let (len, size) = (body.size(), size_for(body.size()));
        match self.may_hold(index, len) {
            Ok(true) => {}
            Ok(false) => return Flow::Later,
            Err(violation) => return self.sever_for(index, violation),
        }
        let flow = self.hold_in_spare(index, tag, body, synchronous).unwrap_or_else(|| {
            let id = self.begin_incoming(index, tag, len, synchronous, Stage::Complete);
            let room = if size < SIZES { SMALL << size } else { len };
            if let Some(stash) = self.stash_with_room(id, room) {
                stash.append(body);
                self.incoming[id as usize].reusable = size < SIZES;
            }
            self.unexpected.push(id, tag, index);
            self.flow_after_holding(len)
        });
        self.count(index, len);
        flow
    }

    #[inline(always)]
    fn hold_in_spare(
        &mut self,
        index: PeerIndex,
        tag: u64,
        body: B::Piece<'_>,
        synchronous: bool,
    ) -> Option<Flow> {
        let len = body.size();
        let id = self.spares.0.get_mut(size_for(len))?.pop()?;
        let (record, message) = (&mut self.peers[index], &mut self.incoming[id as usize]);
        let credit = &mut record.inbound.credit;
        credit.held.messages += 1;
        self.budget.held.messages += 1;
        if charge(len) > 0 {
            credit.held.bytes += charge(len);
            self.budget.held.bytes += charge(len);
        }
        self.ever_incoming += 1;
        message.envelope = Envelope { source: record.handle, tag, len };
        (message.sequence, message.arrival) = (credit.received.messages, self.ever_incoming);
        message.synchronous = synchronous;
        if let Some(stash) = &mut message.stash {
            stash.replace(body);
        }
        self.unexpected.push(id, tag, index);
        Some(self.flow_after_holding(len))
    }

    #[inline(always)]
    fn flow_after_holding(&self, len: usize) -> Flow {
        if len > SMALL && self.budget.held.bytes % BYTES_PER_POLL < charge(len) {
            Flow::Pause
        } else {
            Flow::Continue
        }
    }

    /// Completes a receive with a message and keeps the record, or does nothing and returns false.
    #[inline(always)]
    pub(super) fn receive_reusable(&mut self, id: u32, op: u32) -> bool {
        self.take_reusable(
            id,
            #[inline(always)]
            |ops, envelope, payload| ops.land(op, envelope, payload),
        )
        .is_some()
    }

    #[inline(never)]
    fn forget_record(&mut self, id: u32) {
        self.incoming.remove(id as usize);
    }

    /// Offers a message to `land`, and keeps its record for the next if that takes it. The caller sees to the queue.
    #[inline(always)]
    pub(super) fn take_reusable(
        &mut self,
        id: u32,
        land: impl FnOnce(&mut Ops<B>, Envelope, B::Piece<'_>) -> bool,
    ) -> Option<Envelope> {
        let message = self.incoming.get_mut(id as usize).filter(|message| message.reusable)?;
        let Envelope { source, tag, len } = message.envelope;
        let (stash, spares) = (message.stash.as_mut()?, self.spares.0.get_mut(size_for(len))?);
        let envelope = Envelope { source, tag, len };
        let has_room = spares.len() * stash.capacity() < BYTES_PER_SIZE;
        if !land(&mut self.ops, envelope, stash.whole()) {
            return None;
        }
        // This makes a claim on it stale.
        message.arrival = 0;
        let matched = message.synchronous.then_some(message.sequence);
        if has_room {
            spares.push(id);
        } else {
            self.forget_record(id);
        }
        if charge(len) > 0 {
            self.budget.held.bytes -= charge(len);
            self.peers[source.index].inbound.credit.held.bytes -= charge(len);
        }
        self.stop_holding(source.index);
        if let Some(sequence) = matched {
            self.say_matched(source.index, sequence);
        }
        Some(envelope)
    }
}
