//! The ring of a shared receive queue, which is a linked list that the adapter follows.
//!
//! Each entry keeps its buffer for good. All are posted but the tail, whose link is not yet known.
//! An entry that completes, in whatever order, becomes the new tail, and that posts the old one.
//! So the entry that completed last is never the adapter's, and its buffer can be read in place.

use drainline_mlx5dv_sys as dv;

use super::LocalSlice;
use super::doorbell::Record;
use super::work::data_segment;

/// A receive WQE with one buffer.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Entry {
    link: dv::mlx5_wqe_srq_next_seg,
    data: dv::mlx5_wqe_data_seg,
}

pub(super) struct SrqRing {
    entries: *mut Entry,
    mask: usize,
    tail: *mut Entry,
    posted: u16,
    record: Record,
}

impl SrqRing {
    /// Posts all entries but the last, with `buffer(index)` as each one's buffer.
    ///
    /// # Safety
    /// `entries` must stay valid for `count` entries, a power of two from 2 to 32,768.
    pub(super) unsafe fn new(
        entries: *mut Entry,
        count: usize,
        record: Record,
        buffer: impl Fn(usize) -> LocalSlice,
    ) -> Self {
        let mask = (count - 1) as u16;
        for index in 0..count {
            let mut entry = Entry { data: data_segment(buffer(index)), ..Default::default() };
            entry.link.next_wqe_index = ((index as u16 + 1) & mask).to_be();
            // SAFETY: as the caller promised.
            unsafe { entries.add(index).write(entry) };
        }
        record.publish(mask);
        Self {
            entries,
            mask: mask.into(),
            tail: entries.wrapping_add(count - 1),
            posted: mask,
            record,
        }
    }

    /// Takes back the entry that a completion names, and returns its index, now in bounds.
    #[inline(always)]
    pub(super) fn recycle(&mut self, slot: u16) -> usize {
        let slot = usize::from(slot) & self.mask;
        // SAFETY: the tail is in the ring, and not posted.
        unsafe { (*self.tail).link.next_wqe_index = (slot as u16).to_be() };
        self.tail = self.entries.wrapping_add(slot);
        self.posted = self.posted.wrapping_add(1);
        self.record.publish(self.posted);
        slot
    }

    pub(super) fn capacity(&self) -> usize {
        self.mask
    }
}
