//! The writing end of a ring.

use std::{
    ops::Range,
    sync::atomic::Ordering::{Relaxed, Release},
};

use super::{
    CELL, Cells, FIRST_POSITION, HEAD, Ring, SHORT_BODY, SHORT_LEAD, SKIP, end_of, is_stamp_for,
};
use crate::memory::{
    Bytes,
    prefetch::{self, LINE},
};

/// Ordinary records leave a cell for one [last record](RingProducer::push_last), and one to check after it.
const SPARE: u64 = 2 * CELL as u64;
/// How far ahead to prefetch after a record of more than one cell.
const LONG_LEAD: u64 = 1024;
/// The longest body that is quicker to copy a word at a time.
const COPIED_BY_WORDS: usize = 512;

pub struct RingProducer {
    ring: Ring,
    position: u64,
    /// A record that ends by here has room and does not cross the end of the ring.
    limit: u64,
    /// The consumer is known to be done with the cells before here.
    free_until: u64,
    /// Cells before here may not have begun a record in the last lap.
    dirty_until: u64,
}

impl RingProducer {
    /// The producer of a ring that is empty, having carried `carried` bytes.
    pub fn new(ring: Ring, carried: u64) -> Self {
        Self { ring, position: FIRST_POSITION + carried, limit: 0, free_until: 0, dirty_until: 0 }
    }

    /// A quarter of the ring may wait to be released and another be skipped, so a record of about a quarter
    /// always fits in the end.
    pub fn longest_body(&self) -> usize {
        self.ring.cells.capacity() / 4 - HEAD
    }

    /// Where the next record goes.
    #[inline(always)]
    pub fn position(&self) -> u64 {
        self.position
    }

    /// Where a record of one cell would end, if the room for it is already known of.
    #[inline(always)]
    pub fn next_cell_end(&self) -> Option<u64> {
        Some(self.position + CELL as u64).filter(|&end| end <= self.limit)
    }

    /// Starts taking the lines for a next body of `length` bytes from the consumer, who is polling them. That takes
    /// longer than to receive a message and reply, so the two can overlap.
    #[inline(always)]
    pub fn prepare_next(&self, length: usize) {
        let mut position = self.position;
        while position < end_of(self.position, length) {
            prefetch::for_writing(self.ring.cells.address(position));
            position += LINE as u64;
        }
    }

    /// The position up to which the consumer has finished with the ring, and with whatever its records refer to.
    #[inline]
    pub fn released(&self) -> u64 {
        self.ring.released().get().saturating_add(FIRST_POSITION).min(self.position)
    }

    /// Publishes a record if the room for it is already known of. `kind` is not `u8::MAX`.
    #[inline(always)]
    pub fn push_quickly(&mut self, kind: u8, word: u64, body: Bytes<'_>) -> bool {
        self.push_quickly_within(usize::MAX, kind, word, body)
    }

    /// The same, unless the body is over `longest`, which is more than one cell holds.
    #[inline(always)]
    pub fn push_quickly_within(
        &mut self,
        longest: usize,
        kind: u8,
        word: u64,
        body: Bytes<'_>,
    ) -> bool {
        if body.len() > SHORT_BODY {
            return body.len() <= longest && self.push_long(kind, word, body);
        }
        let (cells, Some(end)) = (self.ring.cells, self.next_cell_end()) else { return false };
        let position = std::mem::replace(&mut self.position, end);
        // SAFETY: the body lies within the cell.
        unsafe { body.write_to(cells.address(position).add(HEAD)) };
        self.stamp(cells, position..end, kind, word, body.len());
        if end + SHORT_LEAD < self.free_until {
            prefetch::for_writing(cells.address(end + SHORT_LEAD));
        } else {
            // The look for more room, which comes soon, then finds its line here.
            prefetch::for_reading(self.ring.released.as_ptr().cast());
        }
        true
    }

    #[inline(never)]
    fn push_long(&mut self, kind: u8, word: u64, body: Bytes<'_>) -> bool {
        let (cells, start, end) =
            (self.ring.cells, self.position, end_of(self.position, body.len()));
        if end > self.limit {
            return false;
        }
        let place = cells.address(start).wrapping_add(HEAD);
        // SAFETY: the record ends by the limit, so it lies within the ring.
        unsafe {
            if body.len() <= COPIED_BY_WORDS {
                // The consumer is polling the first line, and would take it back between two writes to it. Copying
                // backwards writes it last, together with the stamp.
                body.write_words_backwards(place);
            } else {
                body.write_to(place);
            }
        }
        self.publish_long(kind, word, body.len(), end);
        if end + LONG_LEAD < self.free_until {
            let mut ahead = end.max(start + LONG_LEAD);
            while ahead < end + LONG_LEAD {
                prefetch::for_writing(cells.address(ahead));
                ahead += LINE as u64;
            }
        }
        true
    }

    /// Publishes a record, unless the ring is full or the body too long.
    #[inline]
    pub fn push(&mut self, kind: u8, word: u64, body: Bytes<'_>) -> bool {
        self.make_room(body.len()) && self.push_quickly(kind, word, body)
    }

    /// Whether a body of `length` bytes can be pushed now.
    #[inline]
    pub fn make_room(&mut self, length: usize) -> bool {
        length <= self.longest_body()
            && (end_of(self.position, length) <= self.limit || self.look_for_room(length))
    }

    #[inline(never)]
    fn look_for_room(&mut self, length: usize) -> bool {
        let next_lap = self.position + self.ring.until_end(self.position);
        let start = if end_of(self.position, length) > next_lap { next_lap } else { self.position };
        if end_of(start, length) > self.free_until {
            self.free_until = self.released() + self.ring.cells.capacity() as u64 - SPARE;
            if end_of(start, length) > self.free_until {
                return false;
            }
        }
        if start != self.position {
            self.publish_long(SKIP, 0, 0, start);
        }
        self.limit = self.free_until.min(start + self.ring.until_end(start));
        true
    }

    /// Publishes a record with no body, even in a full ring, and then [holds](Self::hold). There is one spare
    /// cell, so between two of these comes a successful [`make_room`](Self::make_room).
    pub fn push_last(&mut self, kind: u8, word: u64) {
        self.publish(kind, word, 0, self.position + CELL as u64);
        self.hold();
    }

    /// Makes [`push_quickly`](Self::push_quickly) fail until room has been made again.
    pub fn hold(&mut self) {
        self.limit = 0;
    }

    #[inline(always)]
    fn publish_long(&mut self, kind: u8, word: u64, length: usize, end: u64) {
        self.dirty_until = end + self.ring.cells.capacity() as u64;
        self.publish(kind, word, length, end);
    }

    #[inline(always)]
    fn publish(&mut self, kind: u8, word: u64, length: usize, end: u64) {
        let position = std::mem::replace(&mut self.position, end);
        self.stamp(self.ring.cells, position..end, kind, word, length);
    }

    /// The cells are passed in, since after a copy the compiler would have to load them again.
    #[inline(always)]
    fn stamp(&self, cells: Cells, record: Range<u64>, kind: u8, word: u64, length: usize) {
        let Range { start: position, end } = record;
        let next = &cells.head(end).stamp;
        if end < self.dirty_until && is_stamp_for(next.load(Relaxed), end) {
            next.store(0, Relaxed);
        }
        let head = cells.head(position);
        head.set_word(word);
        // Pairs with the loads in `RingConsumer`: the body and the zeroing come before it.
        head.stamp.store(position << 32 | (length as u64) << 8 | u64::from(kind), Release);
    }
}
