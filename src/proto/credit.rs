//! Flow control: how much a sender may send unasked, and how much of it a receiver will hold.
//!
//! A receiver grants two running totals, of messages and of eager bytes. A sender without byte credit sends
//! only envelopes; one without message credit waits. While a worker is within its [`Budget`] every peer
//! gets a full window. Past it, a peer's window shrinks by what the worker is holding of that peer's, so
//! one whose messages are being received is never slowed by one whose messages are not. A worker thus
//! holds at most its budget, plus two windows for each peer.

use super::{Limits, SMALL};

/// What a payload costs of the budget, and how much byte credit it needs.
#[inline(always)]
pub(super) fn charge(length: usize) -> u64 {
    if length > SMALL { length as u64 } else { 0 }
}

/// A number of messages and of payload bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Amount {
    /// Messages, whether or not their payloads are included.
    pub messages: u64,
    /// Bytes of payloads. Those that are [`SMALL`] use up credit but need none, and are not part of the budget.
    pub bytes: u64,
}

impl Amount {
    fn window(limits: &Limits) -> Self {
        Self { messages: limits.window_messages, bytes: limits.window_bytes }
    }

    fn raise_to(&mut self, other: Self) {
        *self = Self {
            messages: self.messages.max(other.messages),
            bytes: self.bytes.max(other.bytes),
        };
    }
}

/// What a worker holds of messages that have not been received, and how much it means to.
pub(super) struct Budget {
    pub held: Amount,
    pub limit: Amount,
}

impl Budget {
    pub fn has_room_for(&self, bytes: u64) -> bool {
        self.held.bytes.saturating_add(bytes) <= self.limit.bytes
    }
}

/// The sender's side.
#[derive(Default)]
pub(super) struct SendCredit {
    /// Its `messages` is also the number of the next message.
    pub sent: Amount,
    granted: Amount,
}

impl SendCredit {
    pub fn new(limits: &Limits) -> Self {
        Self { sent: Amount::default(), granted: Amount::window(limits) }
    }

    pub fn grant(&mut self, totals: Amount) {
        self.granted.raise_to(totals);
    }

    /// The number of the first message that may not be sent yet.
    #[inline(always)]
    pub fn message_limit(&self) -> u64 {
        self.granted.messages
    }

    #[inline(always)]
    pub fn allows_message(&self) -> bool {
        self.sent.messages < self.granted.messages
    }

    #[inline(always)]
    pub fn allows_payload(&self, length: usize) -> bool {
        length <= SMALL || self.sent.bytes + length as u64 <= self.granted.bytes
    }

    /// Counts a message that took `eager_length` bytes along, and returns its number.
    #[inline(always)]
    pub fn spend(&mut self, eager_length: usize) -> u64 {
        self.sent.bytes += eager_length as u64;
        self.sent.messages += 1;
        self.sent.messages - 1
    }

    /// Takes back the count of a message that did not go after all.
    #[cold]
    #[inline(never)]
    pub fn refund(&mut self, eager_length: usize) {
        self.sent.bytes -= eager_length as u64;
        self.sent.messages -= 1;
    }
}

/// The receiver's side.
#[derive(Default)]
pub(super) struct ReceiveCredit {
    /// Its `messages` is also the number of the next message.
    pub received: Amount,
    review_at: Amount,
    pub granted: Amount,
    /// This peer's part of [`Budget::held`].
    pub held: Amount,
}

impl ReceiveCredit {
    /// The first message is reviewed, which sets the marks for the rest.
    pub fn new(limits: &Limits) -> Self {
        Self { granted: Amount::window(limits), ..Self::default() }
    }

    /// Whether a review will be due once a message that brings `eager_length` bytes has been counted.
    #[inline(always)]
    pub fn is_review_due_after(&self, eager_length: usize) -> bool {
        self.received.messages + 1 >= self.review_at.messages
            || (eager_length > SMALL
                && self.received.bytes + eager_length as u64 >= self.review_at.bytes)
    }

    /// How many [`SMALL`] messages can be counted before the one that is up for review.
    #[inline(always)]
    pub fn small_before_review(&self) -> u64 {
        self.review_at.messages.saturating_sub(self.received.messages + 1)
    }

    /// Counts a message that brought `eager_length` bytes.
    #[inline(always)]
    pub fn count(&mut self, eager_length: usize) {
        self.received.messages += 1;
        self.received.bytes += eager_length as u64;
    }

    pub fn is_out_of_messages(&self) -> bool {
        self.received.messages >= self.granted.messages
    }

    pub fn allows_payload(&self, length: usize) -> bool {
        charge(length) <= self.granted.bytes.saturating_sub(self.received.bytes)
    }

    pub fn review_next_message(&mut self) {
        self.review_at.messages = 0;
    }

    /// Raises the grant as far as `budget` allows. Returns whether it rose, and whether any was withheld.
    pub fn review(&mut self, limits: &Limits, budget: &Budget) -> (bool, bool) {
        let window = Amount::window(limits);
        let withheld = Amount {
            messages: if budget.held.messages >= budget.limit.messages {
                self.held.messages
            } else {
                0
            },
            bytes: if budget.held.bytes >= budget.limit.bytes { self.held.bytes } else { 0 },
        };
        let before = self.granted;
        self.granted.raise_to(Amount {
            messages: self.received.messages + window.messages.saturating_sub(withheld.messages),
            bytes: self.received.bytes.saturating_add(window.bytes.saturating_sub(withheld.bytes)),
        });
        self.review_at = Amount {
            messages: self.received.messages.midpoint(self.granted.messages),
            // A link can have half a window in flight, and a sender that runs out turns to offers, which are slow.
            bytes: self.received.bytes + self.granted.bytes.saturating_sub(self.received.bytes) / 4,
        };
        (self.granted != before, withheld != Amount::default())
    }
}

/// Both sides' credit with a peer of whose messages none is held, in little room.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C, packed(2))]
pub(super) struct PackedCredit {
    sent: Amount,
    received: Amount,
    may_send: Distance,
    may_receive: Distance,
    until_review: Distance,
}

/// How far one [`Amount`] lies past another.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(C, packed(2))]
struct Distance {
    messages: i16,
    bytes: i32,
}

impl Distance {
    fn between(from: Amount, to: Amount) -> Option<Self> {
        Some(Self {
            messages: to.messages.checked_signed_diff(from.messages)?.try_into().ok()?,
            bytes: to.bytes.checked_signed_diff(from.bytes)?.try_into().ok()?,
        })
    }

    fn past(self, from: Amount) -> Amount {
        Amount {
            messages: from.messages.wrapping_add_signed(self.messages.into()),
            bytes: from.bytes.wrapping_add_signed(self.bytes.into()),
        }
    }
}

impl PackedCredit {
    pub fn of(sending: &SendCredit, receiving: &ReceiveCredit) -> Option<Self> {
        let (sent, received) = (sending.sent, receiving.received);
        (receiving.held == Amount::default()).then_some(Self {
            sent,
            received,
            may_send: Distance::between(sent, sending.granted)?,
            may_receive: Distance::between(received, receiving.granted)?,
            until_review: Distance::between(received, receiving.review_at)?,
        })
    }

    pub fn unpack(self) -> (SendCredit, ReceiveCredit) {
        let Self { sent, received, may_send, may_receive, until_review } = self;
        let (granted, review_at) = (may_receive.past(received), until_review.past(received));
        (
            SendCredit { sent, granted: may_send.past(sent) },
            ReceiveCredit { received, review_at, granted, held: Amount::default() },
        )
    }
}
