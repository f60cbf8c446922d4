//! Messages that come in one frame: singly or in runs, and to the queue of completions or straight to the caller.

use std::hash::Hash;

use crate::proto::{
    Envelope, Flow, Landed, Payload, Peer, PeerIndex, Piece, SMALL, ShortFrames, engine::State,
    matching::Receive, ops::Whole, peers::PeerRecord, wire::kind,
};

/// The most short frames in a run that no receive was waiting for in turn.
const LONGEST_OTHER_RUN: u64 = 128;

impl PeerRecord {
    /// Offers the peer's next message to `land`, if its credit needs no review, and counts it if it is taken.
    #[inline(always)]
    fn take_quickly<'a, B: Payload, R>(
        &mut self,
        from: PeerIndex,
        tag: u64,
        payload: B::Piece<'a>,
        land: impl FnOnce(Whole<'_, 'a, B>) -> Option<R>,
    ) -> Option<R> {
        let (credit, len) = (&mut self.inbound.credit, payload.size());
        let messages = credit.received.messages;
        if credit.is_review_due_after(len) {
            return None;
        }
        let landed = land(Whole { from, source: &self.handle, tag, payload })?;
        // Written so, the two counts are not merged into slower vector code.
        credit.received.messages = messages + 1;
        credit.received.bytes += len as u64;
        Some(landed)
    }
}

impl<A: Eq + Hash, B: Payload> State<A, B> {
    #[inline(always)]
    pub(super) fn land_quickly(
        &mut self,
        index: PeerIndex,
        tag: u64,
        body: B::Piece<'_>,
    ) -> Option<Flow> {
        let (record, ops, posted) = (self.peers.unpacked(index)?, &mut self.ops, &mut self.posted);
        record.take_quickly(
            index,
            tag,
            body,
            #[inline(always)]
            |message| ops.land_oldest(posted, message),
        )?;
        Some(self.flow_after_receive())
    }

    #[inline(always)]
    pub(super) fn land_directly(
        &mut self,
        index: PeerIndex,
        tag: u64,
        body: B::Piece<'_>,
    ) -> Option<Landed<B>> {
        let Self { peers, ops, posted, chores, .. } = self;
        // It must not overtake a completion.
        if ops.has_done() {
            return None;
        }
        let record = peers.unpacked(index)?;
        // A flood of messages must not keep the chores from being done.
        if !chores.is_empty() {
            return None;
        }
        record.take_quickly(
            index,
            tag,
            body,
            #[inline(always)]
            |message| ops.land_and_take_oldest(posted, message),
        )
    }

    #[inline(never)]
    pub(super) fn whole_directly_otherwise(
        &mut self,
        index: PeerIndex,
        tag: u64,
        body: B::Piece<'_>,
    ) -> Result<Landed<B>, Flow> {
        let landed = if body.size() > SMALL { self.land_directly(index, tag, body) } else { None };
        landed.ok_or_else(|| self.on_whole(index, tag, body, false))
    }

    #[inline(always)]
    pub(super) fn flow_after_receive(&self) -> Flow {
        if self.posted.is_drained() { Flow::Pause } else { Flow::Continue }
    }

    /// As [`land_quickly`](Self::land_quickly) for each frame, with the peer and its credit seen to only once.
    #[inline(never)]
    pub(super) fn expected_run(
        &mut self,
        index: PeerIndex,
        frames: &mut impl ShortFrames<B>,
    ) -> u64 {
        let record = &mut self.peers[index];
        let (source, credit, mut bytes) = (record.handle, &mut record.inbound.credit, 0);
        let count = self.ops.land_run(
            &mut self.posted,
            credit.small_before_review() as usize,
            #[inline(always)]
            |op| {
                let Some((tag, body)) = frames.next_of(kind::WHOLE) else { return false };
                let len = body.size();
                let is_taken = op.pattern().matches(tag, index)
                    && op.land(Envelope { source, tag, len }, body);
                if is_taken {
                    bytes += len as u64;
                    frames.pass();
                }
                is_taken
            },
        ) as u64;
        credit.received.messages += count;
        credit.received.bytes += bytes;
        count
    }

    /// Messages that are unexpected, synchronous, or for a receive that is not the oldest.
    #[inline(never)]
    pub(super) fn other_run(
        &mut self,
        index: PeerIndex,
        frames: &mut impl ShortFrames<B>,
    ) -> (Flow, u64) {
        for count in 0..LONGEST_OTHER_RUN {
            let plain = frames.next_of(kind::WHOLE);
            let synchronous = plain.is_none();
            let Some((tag, body)) = plain.or_else(|| frames.next_of(kind::WHOLE_SYNCHRONOUS))
            else {
                return (Flow::Continue, count);
            };
            let flow = self.take_whole(index, tag, body, synchronous);
            if flow == Flow::Later {
                return (flow, count);
            }
            frames.pass();
            if flow == Flow::Pause {
                return (flow, count + 1);
            }
        }
        (Flow::Pause, LONGEST_OTHER_RUN)
    }

    #[inline(never)]
    pub(super) fn on_whole(
        &mut self,
        index: PeerIndex,
        tag: u64,
        body: B::Piece<'_>,
        synchronous: bool,
    ) -> Flow {
        self.take_whole(index, tag, body, synchronous)
    }

    #[inline(always)]
    fn take_whole(
        &mut self,
        index: PeerIndex,
        tag: u64,
        body: B::Piece<'_>,
        synchronous: bool,
    ) -> Flow {
        let Some(op) = self.posted.take(&mut self.ops.table, tag, index) else {
            return self.hold_whole(index, tag, body, synchronous);
        };
        let record = &self.peers[index];
        let (source, sequence) = (record.handle, record.inbound.credit.received.messages);
        if !self.ops.land(op, Envelope { source, tag, len: body.size() }, body) {
            self.land_with_care(op, source, tag, body);
        }
        if synchronous {
            self.say_matched(index, sequence);
        }
        self.count(index, body.size());
        self.flow_after_receive()
    }

    /// Completes a receive that is a loan, or too short.
    #[inline(never)]
    fn land_with_care(&mut self, op: u32, source: Peer, tag: u64, body: B::Piece<'_>) {
        self.ops.at(op).envelope = Envelope { source, tag, len: body.size() };
        let result = self.landing(op).map(|buffer| buffer.append(body));
        self.complete_receive(op, result);
    }
}
