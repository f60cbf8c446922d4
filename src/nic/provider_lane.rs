//! The lane of a connection that the provider library drives.

use std::collections::VecDeque;

use drainline_rdma_core_sys::IBV_QPT_RC;

use super::{
    driver::Failure,
    lane::{AnyLane, Frame, Hold, MOST_HELD, Rdma, Tally, Toward},
    staging::Staging,
    wire,
};
use crate::{
    memory::Bytes,
    proto::{Header, SMALL, Urgency},
    verbs::{
        Data, Error, LocalSlice, Operation, Prepared, ProviderQueue, ProviderReceiver,
        RemoteAddress, Turn,
    },
};

/// [`ProviderLane::unending`] has a bit for each request.
const DEPTH: usize = u128::BITS as usize;

/// One completion frees up to this many slots.
const SLOTS_PER_SIGNAL: usize = MOST_HELD / 4;

pub(super) struct ProviderLane {
    pub queue: ProviderQueue,
    /// The requests for short frames: whole messages, and those of any other kind.
    whole: Prepared<true>,
    other: Prepared<true>,
    their_index: u32,
    /// By the position just after their request.
    held: VecDeque<(u64, Hold)>,
    /// A request has failed, and nothing succeeds after the first.
    failed: bool,
    /// The outstanding requests that do not end a message, with the oldest of all as the lowest bit.
    unending: u128,
}

impl ProviderLane {
    pub fn new(receiver: &ProviderReceiver) -> Result<Self, Error> {
        let queue = ProviderQueue::new(IBV_QPT_RC, DEPTH, receiver)?;
        let [whole, other] = [Operation::Send { immediate: 0 }; 2].map(Prepared::new);
        let held = VecDeque::with_capacity(MOST_HELD);
        Ok(Self { queue, whole, other, their_index: 0, held, failed: false, unending: 0 })
    }

    /// Sets the number by which the peer knows the link.
    pub fn address_to(&mut self, their_index: u32) {
        self.their_index = their_index;
        self.whole.set_immediate(wire::immediate(Header::WHOLE, their_index));
    }

    /// Posts a short frame, if nothing at all is in the way. If the provider refuses it, it is lost with the link.
    #[inline(always)]
    pub fn send_at_once(&mut self, header: Header, body: Bytes<'_>, tally: &mut Tally) -> bool {
        self.queue.clear_turn().is_some_and(
            #[inline(always)]
            |turn| self.send_short(turn, header, body, tally),
        )
    }

    /// The same when it is time to signal. The completion of the last signal makes the room.
    #[inline(always)]
    pub fn send_signalled(&mut self, header: Header, body: Bytes<'_>, tally: &mut Tally) -> bool {
        if !self.held.is_empty() || self.failed {
            return false;
        }
        let before = self.queue.completed();
        self.queue.take_success();
        self.count_arrived(self.queue.completed() - before, tally);
        self.queue.signalled_turn().is_some_and(
            #[inline(always)]
            |turn| self.send_short(turn, header, body, tally),
        )
    }

    #[inline(always)]
    fn send_short(
        &mut self,
        turn: Turn,
        header: Header,
        body: Bytes<'_>,
        tally: &mut Tally,
    ) -> bool {
        const { assert!(wire::WORD + SMALL <= ProviderQueue::LONGEST_PREPARED) };
        if body.len() > SMALL {
            return false;
        } else if header.ends_message() {
            tally.pushed += 1;
        } else {
            self.unending |= 1 << self.queue.outstanding();
        }
        let request = match header.kind {
            Header::WHOLE => &mut self.whole,
            kind => self.other.set_immediate(wire::immediate(kind, self.their_index)),
        };
        self.queue.post_prepared(turn, &mut request.with(header.word.to_le_bytes()), body);
        true
    }

    /// Accounts for the oldest `count` requests having succeeded.
    #[inline(always)]
    fn count_arrived(&mut self, count: u64, tally: &mut Tally) {
        tally.arrived += count;
        if self.unending != 0 {
            tally.arrived -=
                u64::from((self.unending & !u128::MAX.unbounded_shl(count as u32)).count_ones());
            self.unending = self.unending.unbounded_shr(count as u32);
        }
    }

    /// Control frames leave one place for asking. Nothing may follow a frame that was refused.
    fn has_room(&self, urgency: Urgency) -> bool {
        !self.queue.has_refused
            && match urgency {
                Urgency::Data => self.queue.has_room_for_data(),
                _ => self.queue.outstanding() < self.queue.depth - 1,
            }
    }

    #[inline(always)]
    fn post(&mut self, operation: Operation, data: Data, signalled: bool) -> bool {
        let ends_message =
            matches!(operation, Operation::Send { immediate } if wire::ends_message(immediate));
        let bit = u128::from(!ends_message) << self.queue.outstanding();
        let posted = self.queue.post(operation, data, signalled);
        if posted {
            self.unending |= bit;
        }
        posted
    }

    /// Gives `hold` back if the request was not posted.
    #[inline(always)]
    fn post_holding(
        &mut self,
        operation: Operation,
        bytes: LocalSlice,
        hold: Hold,
    ) -> Result<(), Hold> {
        let signalled =
            !matches!(hold, Hold::Slot(_)) || self.queue.unsignalled() + 1 >= SLOTS_PER_SIGNAL;
        if !self.post(operation, Data::Registered(bytes), signalled) {
            return Err(hold);
        }
        self.held.push_back((self.queue.posted(), hold));
        Ok(())
    }

    /// Verbs have no request that does nothing. An empty write comes closest: only the peer's adapter sees it.
    fn post_nothing(&mut self) {
        self.post(
            Operation::Write(RemoteAddress::default()),
            Data::Registered(LocalSlice::EMPTY),
            true,
        );
    }
}

impl AnyLane for ProviderLane {
    fn is_idle(&self) -> bool {
        self.queue.outstanding() == 0 && !self.queue.has_refused
    }

    fn has_completions(&mut self) -> bool {
        self.queue.has_refused || (self.queue.outstanding() > 0 && self.queue.is_ready())
    }

    fn send(&mut self, frame: Frame<'_>, urgency: Urgency, staging: &mut Staging) -> bool {
        let send = Operation::Send { immediate: frame.immediate };
        if !self.has_room(urgency) {
            return false;
        } else if frame.prefix.len() + frame.body.len() <= self.queue.max_inline {
            return self.post(send, Data::Inline(frame.prefix, frame.body), false);
        }
        let staged =
            staging.stage(frame.prefix, frame.body, self.held.len(), || self.queue.is_ready());
        let Some((slot, bytes)) = staged else {
            // Only a completion frees the slots that this lane holds.
            if !self.held.is_empty() && !self.queue.awaits_completion() {
                self.post_nothing();
            }
            return false;
        };
        let posted = self.post_holding(send, bytes, Hold::Slot(slot));
        posted.map_err(|hold| staging.release(hold)).is_ok()
    }

    fn transfer(&mut self, Rdma { toward, ours, theirs, last }: Rdma, _: &Tally) -> bool {
        let operation = match toward {
            Toward::Us => Operation::Read(theirs),
            Toward::Peer => Operation::Write(theirs),
        };
        self.has_room(Urgency::Data)
            && self.held.len() < MOST_HELD / 2
            && self.post_holding(operation, ours, Hold::Transfer { last }).is_ok()
    }

    fn ask(&mut self, probe: bool, _: &Tally) {
        let is_needed =
            if self.queue.outstanding() == 0 { probe } else { self.queue.unsignalled() > 0 };
        if is_needed {
            self.post_nothing();
        }
    }

    fn reap(&mut self, tally: &mut Tally, done: &mut dyn FnMut(Hold)) -> Result<(), Failure> {
        loop {
            let before = self.queue.completed();
            let Some(result) = self.queue.poll() else { break };
            if self.failed {
                continue;
            }
            // A completion stands for all before it, even one that tells of a failure.
            let succeeded = self.queue.completed() - u64::from(result.is_err());
            self.count_arrived(succeeded.saturating_sub(before), tally);
            while let Some((_, hold)) =
                self.held.pop_front_if(|(position, _)| *position <= succeeded)
            {
                done(hold);
            }
            self.failed = result.is_err();
            result?;
        }
        if self.queue.has_refused {
            Err(Failure::Other("that it cannot take a request"))
        } else {
            Ok(())
        }
    }

    fn arm(&mut self) -> bool {
        !self.queue.has_refused && self.queue.arm()
    }

    fn stop(&mut self) {
        // Requests that succeeded unsignalled have no completion of their own.
        self.ask(false, &Tally::default());
        _ = self.queue.qp.fail();
    }

    fn is_drained(&mut self) -> bool {
        while self.failed && self.queue.poll().is_some() {}
        self.queue.outstanding() == 0 && self.queue.qp.receives_are_done_or_overdue()
    }

    fn abandon(&mut self, release: &mut dyn FnMut(Hold)) {
        self.held.drain(..).for_each(|(_, hold)| release(hold));
    }
}
