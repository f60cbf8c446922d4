//! Describes one request, and lays it out as the 16-byte segments of a send WQE.
//!
//! Everything here is inlined, so a request whose shape is known compiles to just its stores.

use drainline_mlx5dv_sys as dv;

use super::{LocalSlice, RemoteAddress, Route};
use crate::memory::Bytes;

pub(super) const SEGMENT: usize = 16;
const INLINE_PREFIX: usize = size_of::<dv::mlx5_wqe_inl_data_seg>();

/// The bytes of a send or a write: some copied into the request, then some read from memory.
#[derive(Clone, Copy, Debug)]
pub struct Payload<'a> {
    inline: [Bytes<'a>; 2],
    registered: LocalSlice,
}

impl<'a> Payload<'a> {
    /// No bytes.
    #[inline(always)]
    pub fn empty() -> Self {
        Self::inline(&[])
    }

    /// Bytes that posting copies, up to [`SendRing::MAX_INLINE`](super::SendRing::MAX_INLINE).
    #[inline(always)]
    pub fn inline(bytes: &'a [u8]) -> Self {
        Self::gather(&[], bytes, LocalSlice::EMPTY)
    }

    /// Bytes that the adapter reads where they lie, at any time until the request completes.
    #[inline(always)]
    pub fn registered(slice: LocalSlice) -> Self {
        Self::gather(&[], &[][..], slice)
    }

    /// `header` and `body`, both copied, and then `rest`, read in place. Any may be empty.
    #[inline(always)]
    pub fn gather(header: &'a [u8], body: impl Into<Bytes<'a>>, rest: LocalSlice) -> Self {
        Self { inline: [header.into(), body.into()], registered: rest }
    }

    #[inline(always)]
    fn inline_len(&self) -> usize {
        self.inline[0].len() + self.inline[1].len()
    }

    /// The size of the inline segments, padding included.
    #[inline(always)]
    fn inline_segments(&self) -> usize {
        match self.inline_len() {
            0 => 0,
            len => (len + (INLINE_PREFIX + SEGMENT - 1)) / SEGMENT,
        }
    }
}

/// What a request puts in its control segment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Control {
    pub opcode: u8,
    pub flags: u8,
    pub immediate: u32,
}

/// One request for a [`SendRing`](super::SendRing). A datagram queue can only send.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Work<'a> {
    pub(super) control: Control,
    remote: Option<RemoteAddress>,
    /// What an atomic adds or stores, and what it compares with.
    operands: Option<(u64, u64)>,
    payload: Payload<'a>,
}

impl<'a> Work<'a> {
    #[inline(always)]
    fn new(opcode: u8, remote: Option<RemoteAddress>, payload: Payload<'a>) -> Self {
        Self {
            control: Control { opcode, flags: 0, immediate: 0 },
            remote,
            operands: None,
            payload,
        }
    }

    #[inline(always)]
    fn with(mut self, immediate: u32) -> Self {
        self.control.immediate = immediate;
        self
    }

    /// Does nothing. Signalled, it completes all that went before.
    #[inline(always)]
    pub fn nop() -> Self {
        Self::new(dv::MLX5_OPCODE_NOP, None, Payload::empty())
    }

    /// Sends a message to the peer's [`Receiver`](super::Receiver).
    #[inline(always)]
    pub fn send(payload: Payload<'a>) -> Self {
        Self::new(dv::MLX5_OPCODE_SEND, None, payload)
    }

    /// Sends a message, and a word that arrives in its completion.
    #[inline(always)]
    pub fn send_with(payload: Payload<'a>, immediate: u32) -> Self {
        Self::new(dv::MLX5_OPCODE_SEND_IMM, None, payload).with(immediate)
    }

    /// Writes the peer's memory, without its program's knowledge.
    #[inline(always)]
    pub fn write(payload: Payload<'a>, to: RemoteAddress) -> Self {
        Self::new(dv::MLX5_OPCODE_RDMA_WRITE, Some(to), payload)
    }

    /// Writes the peer's memory, and then gives its receiver an empty message with `immediate`.
    #[inline(always)]
    pub fn write_with(payload: Payload<'a>, to: RemoteAddress, immediate: u32) -> Self {
        Self::new(dv::MLX5_OPCODE_RDMA_WRITE_IMM, Some(to), payload).with(immediate)
    }

    /// Fills `into` from the peer's memory.
    #[inline(always)]
    pub fn read(from: RemoteAddress, into: LocalSlice) -> Self {
        Self::new(dv::MLX5_OPCODE_RDMA_READ, Some(from), Payload::registered(into))
    }

    /// Adds to an aligned `u64` of the peer's. Its old value lands in the 8 bytes of `old`.
    #[inline(always)]
    pub fn fetch_add(at: RemoteAddress, add: u64, old: LocalSlice) -> Self {
        let work = Self::new(dv::MLX5_OPCODE_ATOMIC_FA, Some(at), Payload::registered(old));
        Self { operands: Some((add, 0)), ..work }
    }

    /// Stores `new` in an aligned `u64` of the peer's if that equals `expected`. Its old value
    /// lands in the 8 bytes of `old`.
    #[inline(always)]
    pub fn compare_swap(at: RemoteAddress, expected: u64, new: u64, old: LocalSlice) -> Self {
        let work = Self::new(dv::MLX5_OPCODE_ATOMIC_CS, Some(at), Payload::registered(old));
        Self { operands: Some((new, expected)), ..work }
    }

    /// Asks for a completion, which also stands for every earlier request on the ring.
    #[inline(always)]
    pub fn signalled(mut self) -> Self {
        self.control.flags |= dv::MLX5_WQE_CTRL_CQ_UPDATE;
        self
    }

    /// Holds this request back until earlier reads and atomics have completed.
    #[inline(always)]
    pub fn fenced(mut self) -> Self {
        self.control.flags |= dv::MLX5_WQE_CTRL_FENCE;
        self
    }

    /// The size of the whole WQE, with its control segment.
    #[inline(always)]
    pub(super) fn segments<R: Route>(&self) -> usize {
        1 + size_of::<R>() / SEGMENT
            + usize::from(self.remote.is_some())
            + usize::from(self.operands.is_some())
            + self.payload.inline_segments()
            + usize::from(self.payload.registered.len != 0)
    }

    /// Writes all that follows the control segment.
    ///
    /// # Safety
    /// `wqe` must be aligned to a segment, and valid for writes of [`segments`](Self::segments).
    #[inline(always)]
    pub(super) unsafe fn emit<R: Route>(&self, route: &R, wqe: *mut u8) {
        // SAFETY: each step writes exactly what `segments` counted for it.
        unsafe {
            let mut at = put(wqe.add(SEGMENT), *route);
            if let Some(RemoteAddress { address, key }) = self.remote {
                let (raddr, rkey) = (address.to_be(), key.to_be());
                at = put(at, dv::mlx5_wqe_raddr_seg { raddr, rkey, reserved: 0 });
            }
            if let Some((swap_add, compare)) = self.operands {
                let (swap_add, compare) = (swap_add.to_be(), compare.to_be());
                at = put(at, dv::mlx5_wqe_atomic_seg { swap_add, compare });
            }
            let Payload { inline: [header, body], registered } = self.payload;
            if let len @ 1.. = self.payload.inline_len() {
                let bytes = put(at, (dv::MLX5_INLINE_SEG | len as u32).to_be());
                header.write_to(bytes);
                body.write_to(bytes.add(header.len()));
                at = at.add(self.payload.inline_segments() * SEGMENT);
            }
            // To the adapter a length of zero means 2 GiB, so an empty slice gets no segment.
            if registered.len != 0 {
                put(at, data_segment(registered));
            }
        }
    }
}

#[inline(always)]
pub(super) fn data_segment(slice: LocalSlice) -> dv::mlx5_wqe_data_seg {
    let LocalSlice { address, len, key } = slice;
    dv::mlx5_wqe_data_seg { byte_count: len.to_be(), lkey: key.to_be(), addr: address.to_be() }
}

/// Writes `value`, and returns the address after it.
///
/// # Safety
/// `at` must be valid for an aligned write of a `T`.
#[inline(always)]
unsafe fn put<T>(at: *mut u8, value: T) -> *mut u8 {
    // SAFETY: as the caller promised.
    unsafe {
        at.cast::<T>().write(value);
        at.add(size_of::<T>())
    }
}
