//! The memory of a ring. The model checker runs the ring's code over a stand-in for this module.

pub(super) use std::sync::atomic::{AtomicU64, fence};
use std::{ptr::NonNull, sync::atomic::Ordering::Relaxed};

use super::ring::{CAPACITIES, CELL};
use crate::memory::prefetch::LINE;

/// The first bytes of a cell where a record begins.
#[repr(C)]
pub(super) struct Head {
    pub stamp: AtomicU64,
    word: AtomicU64,
}

impl Head {
    #[inline(always)]
    pub fn word(&self) -> u64 {
        self.word.load(Relaxed)
    }

    #[inline(always)]
    pub fn set_word(&self, word: u64) {
        self.word.store(word, Relaxed);
    }
}

#[derive(Clone, Copy)]
pub(super) struct Cells {
    start: NonNull<u8>,
    /// Turns a position into the offset of its cell.
    mask: u64,
}

// SAFETY: the pointer leads to shared memory, which every thread may reach on the same terms.
unsafe impl Send for Cells {}

impl Cells {
    /// # Safety
    /// `start` must be aligned to a line and lead to `capacity` bytes, a power of two in [`CAPACITIES`], which
    /// stay mapped for writing while this or a copy of it is used.
    pub unsafe fn new(start: NonNull<u8>, capacity: usize) -> Self {
        debug_assert!(
            capacity.is_power_of_two()
                && CAPACITIES.contains(&capacity)
                && start.addr().get().is_multiple_of(LINE)
        );
        Self { start, mask: (capacity - CELL) as u64 }
    }

    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.mask as usize + CELL
    }

    #[inline(always)]
    pub fn offset(&self, position: u64) -> usize {
        (position & self.mask) as usize
    }

    #[inline(always)]
    pub fn address(&self, position: u64) -> *mut u8 {
        // SAFETY: a masked offset is within the ring.
        unsafe { self.start.as_ptr().add(self.offset(position)) }
    }

    #[inline(always)]
    pub fn head(&self, position: u64) -> &Head {
        // SAFETY: a cell is aligned and mapped, and any bits are valid atomics.
        unsafe { &*self.address(position).cast() }
    }
}
