//! Moving a link's replies between their small ring and its large overflow.
//!
//! A receiver may stop polling just after it has matched many messages, so its answers have to be able to leave at
//! once, however long the sender takes to read them. A [`SWITCH`] record sends the reader from either ring to the other.

use super::{
    outlet::RETURN,
    ring::{RingConsumer, RingProducer},
};

const SWITCH: u8 = RETURN + 1;

/// This end of whichever of the two rings is not in use.
pub(super) enum Spare {
    Reading(RingConsumer),
    Writing { ring: RingProducer, overflowing: bool },
}

impl Spare {
    /// Puts the overflow in the place of the `full` ring, unless that is the overflow.
    pub fn overflow(&mut self, full: &mut RingProducer) -> bool {
        let Self::Writing { ring, overflowing: overflowing @ false } = self else { return false };
        if !ring.make_room(0) {
            return false;
        }
        full.push_last(SWITCH, 0);
        std::mem::swap(full, ring);
        *overflowing = true;
        true
    }

    /// Goes back to the small ring, once the reader has caught up.
    pub fn end_overflow(&mut self, current: &mut RingProducer) {
        if let Self::Writing { ring, overflowing: overflowing @ true } = self
            && current.released() == current.position()
            && ring.make_room(0)
        {
            current.push_last(SWITCH, 0);
            std::mem::swap(current, ring);
            *overflowing = false;
        }
    }

    /// Follows the record that `current` is at, if it is a switch.
    pub fn follow(&mut self, current: &mut RingConsumer, kind: u8) -> bool {
        let (Self::Reading(ring), SWITCH) = (self, kind) else { return false };
        current.advance(0);
        current.release();
        std::mem::swap(current, ring);
        true
    }
}
