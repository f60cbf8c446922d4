//! The queues and the account of one peer's outgoing messages.

use std::{collections::VecDeque, time::Duration};

use super::groups::GroupId;
use crate::proto::{
    Cause, CloseReport, Exposure,
    peers::{PeerRecord, Sending},
    seq_map::SeqMap,
};

/// What a message costs to copy, in bytes: its length, and an allowance for handling it.
pub(super) fn weight(length: usize) -> u64 {
    length as u64 + 256
}

/// A send that has no number yet.
#[derive(Clone, Copy)]
pub struct QueuedSend {
    pub op: u32,
    pub synchronous: bool,
    /// Kept from an attempt that found no room on the link, since exposing can be dear.
    pub exposure: Option<Exposure>,
}

#[derive(Clone, Copy)]
pub enum Queued {
    Send(QueuedSend),
    /// A flush learns which messages it covers when it reaches the front.
    Flush(GroupId),
}

/// A message that has begun and that the peer may still ask about.
pub struct Outgoing {
    /// The send, until it completes.
    pub op: Option<u32>,
    pub awaits_match: bool,
    pub exposure: Option<Exposure>,
    /// The exposure is of the send's own buffer, which cannot go back to the caller as it is.
    pub buffer_is_exposed: bool,
    /// How many bytes have gone in data frames, and how many are to. It is `None` until they are wanted.
    pub pipe: Option<(usize, usize)>,
}

/// A flush that has left the backlog.
pub struct Flush {
    pub group: GroupId,
    /// The first message that it does not cover.
    pub below: u64,
    /// Once no message that it covers is owed: how many ending frames the link must confirm.
    pub ended: Option<u64>,
}

/// The messages since the last connect that were not delivered, or not known to be.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Ledger {
    /// How many messages had begun at the last connect, and how many of those a frame had ended.
    pub begun_before: u64,
    pub ended_before: u64,
    /// Dropped from the backlog.
    pub unsent: u64,
    /// Begun, and certainly not delivered.
    pub lost: u64,
    pub unknown: u64,
    pub first_cause: Option<Cause>,
}

impl Ledger {
    /// The report, given how many messages have ever begun and that none is still under way.
    pub fn report(&self, begun: u64) -> CloseReport {
        CloseReport {
            delivered: (begun - self.begun_before).saturating_sub(self.lost + self.unknown),
            undelivered: self.unsent + self.lost,
            unknown: self.unknown,
        }
    }
}

/// The timers of a flush or close that is under way.
#[derive(Clone, Copy)]
pub struct Drain {
    /// When to stop waiting for the peer to take things in its own time. It is `None` once that has passed.
    pub patience: Option<Duration>,
    /// When a close gives up.
    pub deadline: Option<Duration>,
}

#[derive(Default)]
pub struct Outbox {
    /// Keyed by place, in the order of the calls.
    pub backlog: SeqMap<Queued>,
    next_place: u64,
    /// Keyed by message number, as `owed` is.
    pub active: SeqMap<Outgoing>,
    /// The active messages that need more from us before they are delivered.
    pub owed: SeqMap<()>,
    /// The messages that have data frames to send, in turn.
    pub piping: VecDeque<u64>,
    /// How many active messages have a send that has not completed.
    pub active_ops: usize,
    /// The [`weight`] of all sends that have not completed.
    pub weight: u64,
    /// How many messages have ever begun without a frame ending them.
    pub unended: u64,
    pub queued_flushes: usize,
    pub flushes: VecDeque<Flush>,
    pub closes: Vec<GroupId>,
    pub drain: Option<Drain>,
    /// The highest bound that the peer has been asked to settle below. A close asks for `u64::MAX`.
    pub asked_below: u64,
    /// The grant of messages of which the peer said that it has room for no more. It is zero until then.
    pub full_at: u64,
    pub ledger: Ledger,
}

impl Outbox {
    /// Adds to the backlog, and returns the place.
    pub fn enqueue(&mut self, entry: Queued) -> u64 {
        self.next_place += 1;
        self.backlog.push(self.next_place, entry);
        self.next_place
    }

    /// Keeps a synchronous send that has gone as one frame until its message has matched.
    #[inline(always)]
    pub fn await_match(&mut self, sequence: u64, op: u32) {
        self.active_ops += 1;
        let message = Outgoing {
            op: Some(op),
            awaits_match: true,
            exposure: None,
            buffer_is_exposed: false,
            pipe: None,
        };
        self.active.push(sequence, message);
    }

    /// Whether an operation depends on the peer.
    pub fn is_waiting(&self) -> bool {
        self.weight > 0 || self.drain.is_some()
    }

    /// Its count of [`unended`](Self::unended) messages, if a new one with that count would serve as well.
    pub fn unended_if_idle(&self) -> Option<u64> {
        let is_idle = self.backlog.is_empty()
            && self.active.is_empty()
            && !self.is_waiting()
            && self.ledger == Ledger::default();
        (is_idle && self.full_at == 0).then_some(self.unended)
    }

    /// Whether a flush or close has run out of patience.
    pub fn is_pressing(&self) -> bool {
        self.drain.is_some_and(|drain| drain.patience.is_none())
    }
}

impl PeerRecord {
    /// Whether a send of `length` bytes would be first in line and short of credit.
    pub(super) fn may_have_unread_grant(&self, length: usize) -> bool {
        let credit = &self.outbound.credit;
        self.outbound.express_below != 0
            && self.outbound.route.is_some_and(|route| {
                !credit.allows_message()
                    || (length <= route.limits.eager && !credit.allows_payload(length))
            })
    }

    /// Opens a closed peer for sending again, with a new account.
    pub(in crate::proto) fn reopen(&mut self) {
        if self.outbound.state != Sending::Closed {
            return;
        }
        self.outbound.state = Sending::Open;
        let begun = self.outbound.credit.sent.messages;
        // With nothing ever sent, a goodbye that has not left has nothing to say.
        self.outbound.goodbye_due &= begun > 0;
        if begun > 0 || self.outbox.is_some() {
            let outbox = self.outbox.get_or_insert_default();
            outbox.ledger = Ledger {
                begun_before: begun,
                ended_before: begun - outbox.unended,
                ..Ledger::default()
            };
        }
        self.refresh_express();
    }

    /// Frees the queues of a peer that is closed or gone, and keeps its account.
    pub(in crate::proto) fn shed_queues(&mut self) {
        let Some(outbox) = self.outbox.as_mut().filter(|outbox| outbox.active.is_empty()) else {
            return;
        };
        let Outbox { ledger, unended, full_at, .. } = **outbox;
        **outbox = Outbox { ledger, unended, full_at, ..Outbox::default() };
        if unended == 0
            && full_at == 0
            && outbox.ledger.begun_before == 0
            && outbox.ledger.first_cause.is_none()
        {
            self.outbox = None;
        }
    }
}
