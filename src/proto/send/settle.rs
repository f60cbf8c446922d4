//! Settling one peer's sends for a flush or close: handing them over, asking the peer to take them, and the one path
//! by which they are given up.

use super::{outbox::Queued, pump::Sender};
use crate::proto::{
    Cause, CloseReport, Error, Receipt, Transport, Urgency, peers::Sending, wire::Control,
};

impl<T: Transport> Sender<'_, T> {
    /// How many frames that end a message have ever been pushed.
    pub fn ended(&self) -> u64 {
        self.outbound.credit.sent.messages - self.outbox.unended
    }

    /// Whether the link has confirmed the first `ended` such frames, or all are accounted for by an earlier close.
    pub fn has_confirmed(&mut self, ended: u64, last_word: bool) -> bool {
        ended == self.outbox.ledger.ended_before
            || self.transport.confirm(self.route.link, last_word) >= ended
    }

    /// Stops waiting for the peer to take things in its own time. Returns false if the link has to be tried again.
    pub fn press(&mut self) -> bool {
        let closing = self.outbound.state == Sending::Closing;
        // Once the peer may refuse a message, handing that message over would count it twice.
        if self.route.limits.hands_over
            && self.outbox.asked_below != u64::MAX
            && self.hand_over(closing)
        {
            return true;
        }
        let credit = &self.outbound.credit;
        if closing && !credit.allows_message() && self.outbox.full_at == credit.message_limit() {
            self.drop_backlog(Cause::NoRoom);
        }
        let below = match self.outbox.flushes.back() {
            _ if closing => u64::MAX,
            Some(flush) if self.outbox.queued_flushes == 0 => flush.below,
            _ => self.outbound.credit.sent.messages,
        };
        let needs_peer = self.outbox.owed.first().is_some_and(|(sequence, ())| sequence < below)
            || (closing && !self.outbox.backlog.is_empty());
        if needs_peer && below > self.outbox.asked_below {
            // A goodbye that has yet to go would cancel the request.
            if self.outbound.goodbye_due
                || !(Control::Settle { below, closing }).push(
                    self.transport,
                    self.route.link,
                    Urgency::Control,
                )
            {
                return false;
            }
            self.outbox.asked_below = below;
        }
        true
    }

    /// Puts all that a flush or close waits for into memory that outlives this process, and says whether it fitted.
    fn hand_over(&mut self, closing: bool) -> bool {
        let covers_backlog = |sender: &Self| closing || sender.outbox.queued_flushes > 0;
        let below = self
            .outbox
            .flushes
            .back()
            .filter(|_| !covers_backlog(self))
            .map_or(u64::MAX, |flush| flush.below);
        while let Some((sequence, ())) =
            self.outbox.owed.first().filter(|&(sequence, ())| sequence < below)
        {
            if !self.move_payload(sequence) {
                return false;
            }
        }
        while let Some((place, &entry)) =
            self.outbox.backlog.first().filter(|_| covers_backlog(self))
        {
            if self.begin(place, entry, Urgency::Parting).is_err() {
                return false;
            }
        }
        true
    }

    fn move_payload(&mut self, sequence: u64) -> bool {
        let op = self
            .outbox
            .active
            .get(sequence)
            .and_then(|message| message.op)
            .expect("an owed message has its send");
        let buffer = self.ops.at(op).buffer.as_mut().expect("a send keeps its buffer");
        let Some(copy) = self.transport.hand_over(self.route.link, buffer) else { return false };
        if !(Control::Moved { sequence, remote: copy.remote }).push(
            self.transport,
            self.route.link,
            Urgency::Parting,
        ) {
            self.unexpose(Some(copy));
            return false;
        }
        self.withdraw(sequence);
        if let Some(message) = self.outbox.active.get_mut(sequence) {
            message.exposure = Some(copy);
        }
        self.note_ended(sequence);
        true
    }

    /// Completes the flushes that can be. Returns false if the next waits only for the link to confirm.
    pub fn complete_flushes(&mut self) -> bool {
        let (ended, first_owed) =
            (self.ended(), self.outbox.owed.first().map_or(u64::MAX, |(sequence, ())| sequence));
        while let Some(flush) =
            self.outbox.flushes.front_mut().filter(|flush| flush.below <= first_owed)
        {
            let ended = *flush.ended.get_or_insert(ended);
            if !self.has_confirmed(ended, false) {
                return false;
            }
            self.end_flush();
        }
        true
    }

    fn end_flush(&mut self) {
        if let Some(flush) = self.outbox.flushes.pop_front() {
            let shortfall = self.outbox.ledger.first_cause.map(|cause| (self.peer, cause));
            self.groups.end_part(flush.group, self.ops, CloseReport::default(), shortfall);
        }
    }

    pub fn note_shortfall(&mut self, cause: Cause) {
        self.outbox.ledger.first_cause.get_or_insert(cause);
    }

    /// Fails every send that has not begun.
    fn drop_backlog(&mut self, cause: Cause) {
        while let Some((place, &entry)) = self.outbox.backlog.first() {
            let Queued::Send(send) = entry else {
                let _ = self.begin(place, entry, Urgency::Data);
                continue;
            };
            self.outbox.backlog.remove(place);
            self.discard(send);
            self.outbox.ledger.unsent += 1;
            self.note_shortfall(cause);
            self.ops.complete(send.op, Err(Error::ended(self.peer, cause)));
        }
    }

    /// Completes every send and flush, in that order, and enters each message that is not known to be
    /// delivered in the ledger. Without a `receipt`, everything that was pushed has been confirmed.
    pub fn give_up(&mut self, cause: Cause, receipt: Option<Receipt>) {
        let failure = Err(Error::ended(self.peer, cause));
        let ended = self.ended();
        let unconfirmed = receipt.map_or(0, |receipt| {
            ended - receipt.arrived.clamp(self.outbox.ledger.ended_before, ended)
        });
        let ledger = &mut self.outbox.ledger;
        *(if receipt.is_some_and(|receipt| receipt.rest_unknown) {
            &mut ledger.unknown
        } else {
            &mut ledger.lost
        }) += unconfirmed;
        if unconfirmed > 0 || !self.outbox.owed.is_empty() {
            self.note_shortfall(cause);
        }

        let mut next = self.outbox.active.key_from(0);
        while let Some((sequence, message)) =
            next.and_then(|key| Some((key, self.outbox.active.get(key)?)))
        {
            let result = if self.outbox.owed.remove(sequence).is_some() {
                // The peer may have pulled an exposed payload, with its word of that still on the way.
                let ledger = &mut self.outbox.ledger;
                *(if message.exposure.is_some() {
                    &mut ledger.unknown
                } else {
                    &mut ledger.lost
                }) += 1;
                failure
            } else if unconfirmed > 0 || (message.awaits_match && self.outbound.fault.is_some()) {
                failure
            } else if message.awaits_match {
                Err(Error::Unmatched(self.peer))
            } else {
                Ok(())
            };
            self.conclude_early(sequence, result);
            next = self.outbox.active.key_from(sequence + 1);
        }
        self.drop_backlog(cause);
        while !self.outbox.flushes.is_empty() {
            self.end_flush();
        }
        self.outbox.piping.clear();
        (self.outbox.drain, self.outbox.asked_below) = (None, 0);
    }
}
