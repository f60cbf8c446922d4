//! Sharing out the budget: renewing credit, and taking in the unmatched payloads of a sender that is
//! flushing or closing.

use std::hash::Hash;

use super::incoming::Stage;
use crate::proto::{
    Cause, Payload, PeerIndex, Violation, credit::charge, engine::State, wire::Reply,
};

/// A sender's standing request to settle.
#[derive(Clone, Copy)]
pub(super) struct Settle {
    below: u64,
    pub closing: bool,
}

impl<A: Eq + Hash, B: Payload> State<A, B> {
    /// Whether a peer's next message, which no receive wants, can be held now.
    #[inline]
    pub(super) fn may_hold(
        &mut self,
        index: PeerIndex,
        eager_length: usize,
    ) -> Result<bool, Violation> {
        let record = &self.peers[index];
        let credit = &record.inbound.credit;
        let beyond_limit =
            credit.is_out_of_messages() && self.budget.held.messages >= self.budget.limit.messages;
        // A sender that hands over needs no message credit, since the link itself can hold what it sends.
        let hands_over = record.reply_route().is_some_and(|route| route.limits.hands_over);
        if !credit.allows_payload(eager_length) || (beyond_limit && !hands_over) {
            return Err(Violation::Overdrawn);
        }
        Ok(!beyond_limit || credit.held.messages == 0 || self.find_room(index))
    }

    /// A request to settle would wait behind the message that is being left on the link, so a sender that finds
    /// no room is told unasked.
    #[cold]
    fn find_room(&mut self, index: PeerIndex) -> bool {
        self.review(index);
        let is_full = self.peers[index].inbound.credit.is_out_of_messages();
        if is_full {
            self.say_full(index);
        }
        !is_full
    }

    /// What this says holds until more messages are granted.
    fn say_full(&mut self, index: PeerIndex) {
        if !std::mem::replace(&mut self.peers[index].inbox.get_or_insert_default().said_full, true)
        {
            self.reply(index, Reply::Full);
        }
    }

    /// Counts a message that has begun.
    #[inline]
    pub(super) fn count(&mut self, index: PeerIndex, eager_length: usize) {
        let credit = &mut self.peers[index].inbound.credit;
        let is_review_due = credit.is_review_due_after(eager_length);
        credit.count(eager_length);
        if is_review_due {
            self.review_on_arrival(index);
        }
    }

    #[inline(never)]
    pub(super) fn review_on_arrival(&mut self, index: PeerIndex) {
        // A goodbye has the next message reviewed, since that would mean that the peer has connected again.
        let inbound = &mut self.peers[index].inbound;
        if !inbound.down {
            inbound.end = None;
        }
        self.review(index);
    }

    pub(in crate::proto) fn review_starved(&mut self) {
        for _ in 0..self.starved.len() {
            if let Some(index) =
                self.starved.pop_front().filter(|&index| self.peers.contains(index))
            {
                self.peers[index].inbound.starved = false;
                self.review(index);
            }
        }
    }

    /// Gives a peer what room there is for it, and keeps it in mind if that is not all that it needs.
    fn review(&mut self, index: PeerIndex) {
        let settled = self.settle(index);
        let record = &mut self.peers[index];
        let Some(route) = record.reply_route().filter(|_| !record.inbound.down) else { return };
        let inbound = &mut record.inbound;
        let granted_before = inbound.credit.granted.messages;
        let (raised, withheld) = inbound.credit.review(route.limits, &self.budget);
        if inbound.end.is_some() {
            inbound.credit.review_next_message();
        }
        if (withheld || !settled) && !std::mem::replace(&mut inbound.starved, true) {
            self.starved.push_back(index);
        }
        inbound.grant_due |= raised;
        if let Some(inbox) = &mut record.inbox {
            // A grant overtakes replies, and would then seem to be the one that was final.
            if inbound.credit.granted.messages > granted_before
                && std::mem::take(&mut inbox.said_full)
            {
                inbox.replies.retain(|reply| *reply != Reply::Full);
            }
            if inbound.credit.is_out_of_messages()
                && inbox.settle.is_some_and(|settle| settle.closing)
            {
                self.say_full(index);
            }
        }
        if raised {
            self.schedule(index);
        }
    }

    pub(super) fn on_settle(&mut self, index: PeerIndex, below: u64, closing: bool) {
        self.peers[index].inbox.get_or_insert_default().settle = Some(Settle { below, closing });
        self.review(index);
    }

    /// Lists an offer that found no receive, if it would be lost with its sender.
    pub(super) fn note_unmatched_offer(&mut self, id: u32) {
        let message = &self.incoming[id as usize];
        let record = &mut self.peers[message.envelope.source.index];
        if let Some(inbox) = record.inbox.as_mut().filter(|_| message.stage.needs_sender()) {
            inbox.unsettled.push(message.sequence, id);
            if inbox.settle.is_some_and(|settle| message.sequence < settle.below) {
                record.inbound.credit.review_next_message();
            }
        }
    }

    /// Takes in or refuses the offers that a peer has asked to have settled. Returns false if one waits for room.
    fn settle(&mut self, index: PeerIndex) -> bool {
        while let Some(inbox) = &self.peers[index].inbox
            && let Some((settle, (sequence, &id))) = inbox.settle.zip(inbox.unsettled.first())
            && sequence < settle.below
            && let message = &self.incoming[id as usize]
            && let Stage::Offered(remote) = message.stage
        {
            if self.budget.has_room_for(charge(message.envelope.len)) {
                if self.stash(id).is_some() {
                    self.want(id, remote);
                }
            } else if settle.closing {
                self.void(id, Cause::NoRoom);
            } else {
                return false;
            }
        }
        true
    }
}
