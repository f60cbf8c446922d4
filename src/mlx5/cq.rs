//! The ring of a completion queue: whose turn an entry is, and giving entries back.
//!
//! An entry is ours when its owner bit equals the parity of our pass over the ring. It is read
//! in place, so whoever owns the ring must keep the adapter from coming round to it meanwhile.

use std::mem::offset_of;
use std::rc::Rc;

use drainline_mlx5dv_sys as dv;

use super::doorbell::{Alarm, Record};
use super::{Completion, Cqe, barrier};
use crate::verbs::Cq;

const OP_OWN: usize = offset_of!(dv::mlx5_cqe64, op_own);
pub(super) const CQE: usize = size_of::<dv::mlx5_cqe64>();

/// The size of a completion queue's entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CqeSize {
    /// Messages of up to 32 bytes arrive within their completion.
    Bytes64 = 64,
    /// Messages of up to 64 bytes do.
    Bytes128 = 128,
}

pub(super) struct CqRing {
    /// The last 64 bytes of the next entry, of the first, and of the one past the end.
    next: *const u8,
    first: *const u8,
    end: *const u8,
    stride: usize,
    owner: u8,
    passes: u32,
}

impl CqRing {
    /// # Safety
    /// `entries` must stay valid for `count` initialised entries of `stride` bytes, 64 or 128, to
    /// which the adapter has not yet written.
    pub(super) unsafe fn new(entries: *mut u8, count: usize, stride: usize) -> Self {
        let first = entries.wrapping_add(stride - CQE);
        // With every entry marked as of an odd pass, polling need not test for the invalid opcode.
        for index in 0..count {
            let unused = dv::MLX5_CQE_INVALID << 4 | dv::MLX5_CQE_OWNER_MASK;
            // SAFETY: the byte is in entry `index`.
            unsafe { first.add(index * stride + OP_OWN).write_volatile(unused) };
        }
        let end = first.wrapping_add(count * stride);
        Self { next: first, first, end, stride, owner: 0, passes: 0 }
    }

    /// The next entry's opcode in the high four bits, and in the lowest a 0 if it is ours.
    #[inline(always)]
    fn peek(&self) -> u8 {
        // SAFETY: `next` is always in the ring.
        unsafe { self.next.add(OP_OWN).read_volatile() ^ self.owner }
    }

    #[inline(always)]
    pub(super) fn is_ready(&self) -> bool {
        self.peek() & dv::MLX5_CQE_OWNER_MASK == 0
    }

    /// Takes the next entry, and returns its last 64 bytes.
    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<*const [u8; CQE]> {
        self.is_ready().then(|| self.advance())
    }

    /// As [`take`](Self::take), but only if the entry has `opcode`, which costs no further test.
    #[inline(always)]
    pub(super) fn take_if(&mut self, opcode: u8) -> Option<*const [u8; CQE]> {
        (self.peek() & (0xf0 | dv::MLX5_CQE_OWNER_MASK) == opcode << 4).then(|| self.advance())
    }

    #[inline(always)]
    fn advance(&mut self) -> *const [u8; CQE] {
        barrier::after_owner();
        let entry = self.next;
        self.next = entry.wrapping_add(self.stride);
        if self.next == self.end {
            self.start_pass();
        }
        entry.cast()
    }

    #[cold]
    #[inline]
    fn start_pass(&mut self) {
        self.next = self.first;
        self.owner ^= dv::MLX5_CQE_OWNER_MASK;
        self.passes = self.passes.wrapping_add(1);
    }

    /// Sets `alarm`, and says whether the ring is still empty.
    pub(super) fn arm(&self, alarm: &Alarm, cq: &Cq) -> bool {
        let entries_to =
            |place: *const u8| ((place.addr() - self.first.addr()) / self.stride) as u32;
        let consumed =
            self.passes.wrapping_mul(entries_to(self.end)).wrapping_add(entries_to(self.next));
        alarm.set(cq.wakeups.get(), consumed);
        !self.is_ready()
    }

    /// How many bytes of an entry come before its last 64.
    #[inline(always)]
    pub(super) fn lead(&self) -> usize {
        self.stride - CQE
    }
}

/// Where the requests of any number of send queues complete.
///
/// A queue that fails completes every outstanding request, signalled or not, and a completion
/// queue that overflows is dead. So keep the requests outstanding on all of its rings within the
/// size that it was made with.
pub struct CompletionQueue {
    pub(super) ring: CqRing,
    pub(super) consumed: u32,
    pub(super) record: Record,
    pub(super) alarm: Alarm,
    pub(super) cq: Rc<Cq>,
}

impl CompletionQueue {
    /// The next completion, if there is one. It may be of a queue that has since been dropped.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        let entry = self.ring.take()?;
        self.read_and_give_back(entry, 1)
    }

    /// Takes a run of completions that succeeded and returns its last, or takes one that failed. Where the
    /// queue serves a single ring, the last stands for the rest.
    #[inline]
    pub fn poll_latest(&mut self) -> Option<Completion> {
        let Some(mut entry) = self.ring.take_if(dv::MLX5_CQE_REQ) else { return self.poll() };
        let mut count = 1;
        while let Some(later) = self.ring.take_if(dv::MLX5_CQE_REQ) {
            (entry, count) = (later, count + 1);
        }
        self.read_and_give_back(entry, count)
    }

    #[inline(always)]
    fn read_and_give_back(&mut self, last: *const [u8; CQE], count: u32) -> Option<Completion> {
        // SAFETY: the entry is in the ring, and ours until the record passes it.
        let cqe = Cqe::parse(unsafe { &*last });
        barrier::after_reading();
        self.consumed = self.consumed.wrapping_add(count);
        self.record.set(self.consumed & 0xff_ffff);
        match cqe {
            Cqe::Send(outcome) => Some(Completion(outcome)),
            _ => None,
        }
    }

    /// Asks that the next completion make [`Device::wakeups`](crate::verbs::Device::wakeups) readable, once.
    /// Returns false if one is waiting already, in which case do not sleep.
    pub fn arm(&mut self) -> bool {
        self.ring.arm(&self.alarm, &self.cq)
    }

    /// Whether a completion is waiting.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.ring.is_ready()
    }
}
