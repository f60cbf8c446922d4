//! The reading end of a ring.

use std::{
    ptr::NonNull,
    sync::atomic::Ordering::{Acquire, Relaxed},
};

use super::{
    AtomicU64, CELL, FIRST_POSITION, HEAD, Ring, SHORT_BODY, SHORT_LEAD, SKIP, WELL_BEHIND, end_of,
    is_stamp_for,
};
use crate::memory::{
    Bytes,
    prefetch::{self, LINE, Lines},
};

/// A record that is still in the ring.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub kind: u8,
    pub word: u64,
    pub body: Bytes<'a>,
}

/// The producer wrote a record that does not fit in the ring.
#[derive(Debug, PartialEq, Eq)]
pub struct Corrupt;

/// The one word that says whether a ring has a record, apart from the ring so that many can be polled quickly.
#[derive(Clone, Copy)]
pub struct Lookout {
    stamp: NonNull<AtomicU64>,
    position: u32,
}

impl Lookout {
    /// One that is ready whenever `zero` is zero, and touches no ring.
    pub fn always(zero: &'static AtomicU64) -> Self {
        Self { stamp: zero.into(), position: 0 }
    }

    /// # Safety
    /// The ring must still be mapped.
    #[inline(always)]
    pub unsafe fn is_ready(self) -> bool {
        // SAFETY: the caller has promised it.
        is_stamp_for(unsafe { self.stamp.as_ref() }.load(Relaxed), self.position.into())
    }
}

pub struct RingConsumer {
    ring: Ring,
    position: u64,
    released: u64,
}

impl RingConsumer {
    /// The consumer of a ring that is empty, having carried `carried` bytes.
    pub fn new(ring: Ring, carried: u64) -> Self {
        Self { ring, position: FIRST_POSITION + carried, released: FIRST_POSITION + carried }
    }

    /// Where the next record will be.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// The position up to which the room has been given back.
    pub fn released(&self) -> u64 {
        self.released
    }

    /// Pairs with the store in `RingProducer::publish`.
    #[inline(always)]
    fn load_stamp(&self) -> u64 {
        self.ring.cells.head(self.position).stamp.load(Acquire)
    }

    /// The length and kind of the next record, once it is published.
    #[inline(always)]
    fn stamp(&self) -> Option<u32> {
        let stamp = self.load_stamp();
        is_stamp_for(stamp, self.position).then_some(stamp as u32)
    }

    /// Whether no record has been published at the position.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.stamp().is_none()
    }

    /// Whether a stream of one-cell records has got well ahead. It is only a hint: any bytes can lie there.
    #[inline(always)]
    pub fn is_well_behind(&self) -> bool {
        let ahead = self.position + WELL_BEHIND;
        is_stamp_for(self.ring.cells.head(ahead).stamp.load(Relaxed), ahead)
    }

    /// Fetches what [`is_well_behind`](Self::is_well_behind) will read.
    #[inline(always)]
    pub fn prepare_to_look_ahead(&self) {
        prefetch::for_reading(self.ring.cells.address(self.position + WELL_BEHIND));
    }

    /// What to watch for the next record. It holds until the consumer moves.
    #[inline(always)]
    pub fn lookout(&self) -> Lookout {
        Lookout {
            stamp: NonNull::from(&self.ring.cells.head(self.position).stamp),
            position: self.position as u32,
        }
    }

    /// The lines after its first that the next record takes, if it begins a line and has a body of `length` bytes.
    #[inline(always)]
    pub fn later_lines(&self, length: usize) -> Lines {
        let second = self.ring.cells.address(self.position).wrapping_add(LINE);
        Lines::new(second, (HEAD + length).saturating_sub(LINE))
    }

    /// The next record, if it is of `kind` and takes one cell. One comparison settles all that.
    #[inline(always)]
    pub fn peek_short(&self, kind: u8) -> Option<Record<'_>> {
        let length = (self.load_stamp() ^ (self.position << 32 | u64::from(kind))).rotate_right(8);
        // SAFETY: such a body lies within the cell.
        (length <= SHORT_BODY as u64).then(|| unsafe { self.record(kind, length as usize) })
    }

    /// The next record, which stays until [`advance`](Self::advance).
    #[inline(always)]
    pub fn peek(&mut self) -> Result<Option<Record<'_>>, Corrupt> {
        let Some(mut stamp) = self.stamp() else { return Ok(None) };
        if stamp as u8 == SKIP {
            self.position += self.ring.until_end(self.position);
            let Some(first) = self.stamp() else { return Ok(None) };
            stamp = first;
        }
        let length = (stamp >> 8) as usize;
        if (HEAD + length) as u64 > self.ring.until_end(self.position) {
            return Err(Corrupt);
        }
        // SAFETY: the body was just checked to lie within the ring.
        Ok(Some(unsafe { self.record(stamp as u8, length) }))
    }

    /// # Safety
    /// A body of `length` bytes at the position must lie within the ring.
    #[inline(always)]
    unsafe fn record(&self, kind: u8, length: usize) -> Record<'_> {
        let cells = &self.ring.cells;
        // SAFETY: the caller has promised it.
        let body = unsafe { Bytes::from_raw(cells.address(self.position).add(HEAD), length) };
        Record { kind, word: cells.head(self.position).word(), body }
    }

    /// Moves past the record that was peeked at, whose body had `length` bytes.
    #[inline(always)]
    pub fn advance(&mut self, length: usize) {
        self.position = end_of(self.position, length);
        // Longer records are left to the processor: asking early takes lines from a producer that is about to write them.
        if length <= SHORT_BODY {
            prefetch::for_reading(self.ring.cells.address(self.position + SHORT_LEAD));
        }
    }

    /// Gives back the room of the records passed, once that is a quarter of the ring. Doing so more often
    /// would have the two sides fight over a line.
    #[inline(always)]
    pub fn release_lazily(&mut self) {
        let (passed, quarter) =
            (self.position - self.released, self.ring.cells.capacity() as u64 / 4);
        if passed >= quarter {
            self.release();
        } else if passed + 2 * CELL as u64 >= quarter {
            // A store that missed would hold up the caller's next message.
            prefetch::for_writing(self.ring.released.as_ptr().cast());
        }
    }

    /// Gives back the room of the records passed.
    #[inline]
    pub fn release(&mut self) {
        if self.released != self.position {
            self.released = self.position;
            self.ring.released().set(self.position - FIRST_POSITION);
        }
    }
}
