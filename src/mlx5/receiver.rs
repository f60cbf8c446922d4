//! Joins a shared receive queue, its buffers and its completion queue, so that a message can be
//! lent where it lies and its buffer posted again with no help from the caller.

use std::rc::Rc;

use drainline_mlx5dv_sys::MLX5_CQE_RESP_SEND_IMM;

use super::cq::{CQE, CqRing};
use super::cqe::Entry;
use super::doorbell::Alarm;
use super::srq::SrqRing;
use super::{Cqe, Fault, Placement, QpNumber, XrcRoute};
use crate::verbs::{Cq, Srq};

/// One use of a receive buffer.
#[derive(Clone, Copy, Debug)]
pub struct Arrival<'a> {
    /// The connection, datagram queue, or DC or XRC target at our end. It may since have been dropped.
    pub qp: QpNumber,
    /// The message, or why there is none. The receiver goes on working after a fault.
    pub message: Result<Message<'a>, Fault>,
}

/// A received message, lent until the next poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message<'a> {
    /// What was sent. On a datagram queue see [`datagram`](Self::datagram). Empty for a write.
    pub bytes: &'a [u8],
    /// The word that the sender attached, if any.
    pub immediate: Option<u32>,
}

impl<'a> Message<'a> {
    /// The room that the adapter keeps for a routing header before each datagram.
    pub const DATAGRAM_GAP: usize = 40;

    /// What was sent, if this arrived on a datagram queue.
    #[inline]
    pub fn datagram(&self) -> &'a [u8] {
        self.bytes.get(Self::DATAGRAM_GAP..).unwrap_or_default()
    }
}

/// The rings and buffers of a [`Receiver`], apart from what owns them.
pub(super) struct ReceiveRings {
    cq: CqRing,
    srq: SrqRing,
    buffers: *const u8,
    buffer_len: usize,
}

impl ReceiveRings {
    /// # Safety
    /// Entry `i` of `srq` must name the `buffer_len` bytes at `buffers + i * buffer_len`, which stay
    /// valid and which nothing else writes. Its completions, and no others, must come to `cq`,
    /// which must have no fewer entries, so that the adapter cannot come round to the one last taken.
    pub(super) unsafe fn new(
        cq: CqRing,
        srq: SrqRing,
        buffers: *const u8,
        buffer_len: usize,
    ) -> Self {
        Self { cq, srq, buffers, buffer_len }
    }

    #[inline(always)]
    pub(super) fn poll(&mut self) -> Option<Arrival<'_>> {
        let entry = self.cq.take()?;
        // SAFETY: the entry is ours until the next `take`.
        let Cqe::Receive(receipt) = Cqe::parse(unsafe { &*entry }) else { return None };
        let slot = self.srq.recycle(receipt.slot);
        let message = receipt.result.map(|placement| {
            // SAFETY: the entry was just taken, and the slot just recycled.
            let bytes = unsafe { self.lend(entry, slot, placement) };
            Message { bytes, immediate: receipt.immediate }
        });
        Some(Arrival { qp: receipt.qp, message })
    }

    #[inline(always)]
    pub(super) fn poll_send_with(&mut self) -> Option<(QpNumber, u32, &[u8])> {
        let place = self.cq.take_if(MLX5_CQE_RESP_SEND_IMM)?;
        // SAFETY: the entry is ours until the next `take`.
        let entry = Entry(unsafe { &*place });
        let slot = self.srq.recycle(entry.counter());
        // SAFETY: the entry was just taken, and the slot just recycled.
        Some((entry.qp(), entry.immediate(), unsafe { self.lend(place, slot, entry.placement()) }))
    }

    /// # Safety
    /// `entry` must be the completion last taken, and `slot` the entry last recycled.
    #[inline(always)]
    unsafe fn lend(&self, entry: *const [u8; CQE], slot: usize, placement: Placement) -> &[u8] {
        let entry = entry.cast::<u8>();
        let (start, len, room) = match placement {
            Placement::Completion(len) => (entry, len, CQE / 2),
            Placement::BeforeCompletion(len) => {
                (entry.wrapping_sub(self.cq.lead()), len, self.cq.lead())
            }
            Placement::Buffer(len) => {
                (self.buffers.wrapping_add(slot * self.buffer_len), len, self.buffer_len)
            }
            Placement::Written(_) => (entry, 0, 0),
        };
        // SAFETY: `room` bytes at `start` lie in that completion or in the buffer of the tail. The
        // adapter gets neither before the next poll, which this borrow prevents.
        unsafe { std::slice::from_raw_parts(start, room.min(len as usize)) }
    }
}

/// Receives for any number of queues, into buffers of its own that are always posted.
///
/// Messages of one connection arrive in order. When every buffer is full, reliable senders wait
/// and retry, and datagrams are lost.
pub struct Receiver {
    pub(super) rings: ReceiveRings,
    pub(super) alarm: Alarm,
    pub(super) srq: Rc<Srq>,
    pub(super) cq: Rc<Cq>,
    pub(super) xrc_route: Option<XrcRoute>,
}

impl Receiver {
    /// The next arrival, if there is one.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Arrival<'_>> {
        self.rings.poll()
    }

    /// The queue, the word and the bytes of the next arrival, if that is an intact
    /// [`Work::send_with`](super::Work::send_with). It is the quickest way to receive. Any other kind of arrival
    /// stays, for [`poll`](Self::poll) to take.
    #[inline(always)]
    pub fn poll_send_with(&mut self) -> Option<(QpNumber, u32, &[u8])> {
        self.rings.poll_send_with()
    }

    /// Asks that the next arrival make [`Device::wakeups`](crate::verbs::Device::wakeups) readable, once.
    /// Returns false if one is waiting already, in which case do not sleep.
    pub fn arm(&mut self) -> bool {
        self.rings.cq.arm(&self.alarm, &self.cq)
    }

    /// Whether an arrival is waiting.
    #[inline(always)]
    pub fn is_ready(&self) -> bool {
        self.rings.cq.is_ready()
    }

    /// What a peer's requests must say to reach it, if it was made [for XRC](super::Adapter::xrc_receiver).
    pub fn xrc_route(&self) -> Option<XrcRoute> {
        self.xrc_route
    }

    /// How many messages can arrive without a poll.
    pub fn capacity(&self) -> usize {
        self.rings.srq.capacity()
    }
}
