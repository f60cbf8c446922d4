//! A single-producer, single-consumer ring of records in memory that two processes share.
//!
//! The ring is made of 32-byte cells. A record never crosses its end, and is a *stamp*, one word of the
//! user's, then the body. The stamp holds the record's position, length and kind, and is written last, so
//! the consumer polls the very line that brings it the data. Two short records share a line; a longer one
//! runs to the end of its last line.
//!
//! Positions count bytes from 1, so none is a multiple of the cell size and a zeroed cell is never a valid
//! stamp. A stamp left from the last lap has the wrong position. Body bytes left from the last lap could
//! spell the right one, so before it publishes a record the producer makes sure that the next cell does not.
//!
//! Neither side trusts the other. Whatever is written into the shared memory, and whenever, each stays
//! within the ring.

mod consumer;
mod nap;
mod producer;

use std::{
    ptr::NonNull,
    sync::atomic::Ordering::{Acquire, Release},
};

pub(super) use consumer::{Lookout, RingConsumer};
pub(super) use nap::{Nap, News};
pub(super) use producer::RingProducer;

use super::cells::{AtomicU64, Cells};
use crate::memory::prefetch::LINE;

pub(super) const CELL: usize = 32;
/// The stamp and the user's word.
const HEAD: usize = 16;
/// The longest body of a record of one cell.
const SHORT_BODY: usize = CELL - HEAD;
const FIRST_POSITION: u64 = 1;
/// The kind of the record that fills the end of the ring when the next does not fit there.
const SKIP: u8 = u8::MAX;

/// How far ahead each side prefetches after a record of one cell. Between cores that share no cache this nearly
/// doubles the rate of a stream.
const SHORT_LEAD: u64 = 512;

/// A consumer this far behind reads a batch of short records, and prefetches past it, without taking a line that the
/// producer is about to write.
const WELL_BEHIND: u64 = 4096;

/// The smallest and largest capacity. A stamp has 24 bits for the length of a record.
pub(super) const CAPACITIES: std::ops::RangeInclusive<usize> = 512..=64 << 20;

/// Where a record ends that starts at `position` and has a body of `length` bytes.
#[inline(always)]
const fn end_of(position: u64, length: usize) -> u64 {
    if length <= SHORT_BODY {
        return position + CELL as u64;
    }
    (position - FIRST_POSITION + (HEAD + length) as u64).next_multiple_of(LINE as u64)
        + FIRST_POSITION
}

#[inline(always)]
const fn is_stamp_for(stamp: u64, position: u64) -> bool {
    (stamp >> 32) as u32 == position as u32
}

/// A number that one side sets and the other reads, along with all that the first did before. It has 128 bytes to
/// itself, since processors fetch lines in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct Signal(AtomicU64);

impl Signal {
    #[inline(always)]
    pub fn set(&self, value: u64) {
        self.0.store(value, Release);
    }

    #[inline(always)]
    pub fn get(&self) -> u64 {
        self.0.load(Acquire)
    }
}

/// Where a ring is.
#[derive(Clone, Copy)]
pub(super) struct Ring {
    cells: Cells,
    /// How many bytes the consumer has finished with.
    released: NonNull<Signal>,
}

// SAFETY: the pointer leads to shared memory, which every thread may reach on the same terms.
unsafe impl Send for Ring {}

impl Ring {
    /// # Safety
    /// `released` must stay valid while the ring or its ends are used.
    pub unsafe fn new(cells: Cells, released: &Signal) -> Self {
        Self { cells, released: released.into() }
    }

    #[inline(always)]
    fn released(&self) -> &Signal {
        // SAFETY: `new` was promised that it stays valid.
        unsafe { self.released.as_ref() }
    }

    /// How many bytes there are from `position` to the end of the ring.
    #[inline(always)]
    fn until_end(&self, position: u64) -> u64 {
        (self.cells.capacity() - self.cells.offset(position)) as u64
    }
}
