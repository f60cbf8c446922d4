//! The send ring of an RC, XRC, UD or DC queue: room, wrap, signalling and the doorbell sequence.
//!
//! Positions count 64-byte blocks in 64 bits, so they never wrap; only the adapter's 16-bit view
//! of them does. `completed <= rung <= head <= completed + capacity` always holds.

use std::any::Any;
use std::marker::PhantomData;
use std::rc::Rc;

use drainline_mlx5dv_sys::{self as dv, MLX5_SEND_WQE_BB as BLOCK};

use super::doorbell::{Doorbell, Record};
use super::work::{Control, SEGMENT};
use super::{Completion, QpNumber, Route, Work};

/// The longest request: what fits one BlueFlame buffer.
const MAX_BLOCKS: usize = 4;
const SEGMENTS_PER_BLOCK: usize = BLOCK / SEGMENT;

/// The point in a ring's life just after some request. Later requests have greater positions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position(u64);

impl Position {
    /// The count of blocks. Modulo the ring's capacity, it tells outstanding requests apart.
    #[inline(always)]
    pub fn blocks(self) -> u64 {
        self.0
    }
}

/// A copy of a request that did not complete, from [`SendRing::unfinished`].
#[derive(Clone)]
pub struct SavedRequest<R> {
    blocks: [Block; MAX_BLOCKS],
    route: PhantomData<R>,
}

/// Why a request was not posted. The ring is unchanged.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PostError {
    /// There is no room until completions are handed to [`SendRing::complete`].
    #[error("the send ring is full; ring its doorbell and poll for completions")]
    Full,
    /// The request would be longer than 256 bytes.
    #[error("too many inline bytes for one request; send them from registered memory")]
    TooLong,
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(super) struct Block(pub [u8; BLOCK]);

/// Where requests are written. `R` is what each says about its destination.
///
/// Only [signalled](Work::signalled) requests complete visibly, and only completions free room.
/// So the ring also signals by itself, once in every quarter of its capacity.
pub struct SendRing<R> {
    blocks: *mut Block,
    /// The capacity, less one.
    mask: u64,
    head: u64,
    /// A request that ends before this does not wrap, need not be signalled, and leaves an eighth of the
    /// ring free.
    clear_until: u64,
    rung: u64,
    signalled: u64,
    completed: u64,
    /// The newest request, in one piece, and its length in blocks.
    newest: (*const Block, u64),
    /// Where a request that crosses the end of the ring is built.
    spare: Box<[Block; MAX_BLOCKS]>,
    qp: QpNumber,
    record: Record,
    doorbell: Rc<Doorbell>,
    blueflame_blocks: u64,
    /// Owns the ring's memory, so that a ring swapped out of its queue stays valid.
    _memory: Rc<dyn Any>,
    route: PhantomData<R>,
}

impl<R: Route> SendRing<R> {
    /// The most bytes that a send can carry inline: 236 on RC, 220 on XRC, and otherwise 188. A write,
    /// and a registered slice after the inline bytes, each take 16 of them.
    pub const MAX_INLINE: usize = MAX_BLOCKS * BLOCK - SEGMENT - size_of::<R>() - 4;

    /// # Safety
    /// While `memory` lives, `blocks` must be valid for `capacity` initialised blocks, a power of
    /// two from 16 to 32,768.
    pub(super) unsafe fn new(
        blocks: *mut Block,
        capacity: usize,
        qp: QpNumber,
        record: Record,
        doorbell: Rc<Doorbell>,
        memory: Rc<dyn Any>,
    ) -> Self {
        Self {
            blocks,
            mask: capacity as u64 - 1,
            head: 0,
            clear_until: 0,
            rung: 0,
            signalled: 0,
            completed: 0,
            newest: (blocks, 0),
            spare: Box::new([Block([0; BLOCK]); MAX_BLOCKS]),
            qp,
            record,
            blueflame_blocks: doorbell.blueflame_blocks() as u64,
            doorbell,
            _memory: memory,
            route: PhantomData,
        }
    }

    /// Writes a request, which may wait for the next [`ring`](Self::ring).
    #[inline(always)]
    pub fn post(&mut self, to: &R, work: Work<'_>) -> Result<Position, PostError> {
        self.newest = match self.write_in_the_clear(to, work) {
            Some(newest) => newest,
            None => self.write_with_care(to, work)?,
        };
        Ok(Position(self.head))
    }

    /// Tells the adapter of every request posted since the last call.
    #[inline]
    pub fn ring(&mut self) {
        if self.rung != self.head {
            self.announce(self.newest);
        }
    }

    /// Posts a request and rings.
    #[inline(always)]
    pub fn submit(&mut self, to: &R, work: Work<'_>) -> Result<Position, PostError> {
        self.submit_at_once(to, work).map_or_else(|| self.submit_with_care(to, work), Ok)
    }

    /// The common case of [`submit`](Self::submit), which makes no call. It never takes the last eighth of
    /// the ring.
    #[inline(always)]
    pub(crate) fn submit_at_once(&mut self, to: &R, work: Work<'_>) -> Option<Position> {
        let newest = self.write_in_the_clear(to, work)?;
        let position = Position(self.head);
        self.announce(newest);
        Some(position)
    }

    #[cold]
    fn submit_with_care(&mut self, to: &R, work: Work<'_>) -> Result<Position, PostError> {
        self.newest = self.write_with_care(to, work)?;
        self.ring();
        Ok(Position(self.head))
    }

    /// Frees the request that `completion` names and all before it, whether it failed or not, and
    /// returns its position. A completion that names no outstanding request of this ring gives `None`.
    #[inline]
    pub fn complete(&mut self, completion: &Completion) -> Option<Position> {
        let start = self.start_of(completion)?;
        Some(self.free_up_to(self.end_of(start)))
    }

    /// Frees only the requests before the one that `completion` names. After a fault, these are the
    /// ones that succeeded.
    pub fn complete_before(&mut self, completion: &Completion) -> Option<Position> {
        self.start_of(completion).map(|start| self.free_up_to(start))
    }

    /// Copies the requests that have not completed, oldest first, each with its position.
    pub fn unfinished(&self) -> impl Iterator<Item = (Position, SavedRequest<R>)> {
        let mut next = self.completed;
        std::iter::from_fn(move || {
            let start = Some(next).filter(|&start| start < self.head)?;
            next = self.end_of(start);
            // SAFETY: every slot is in the ring, whose bytes are all initialised.
            let blocks = std::array::from_fn(|n| unsafe { self.slot(start + n as u64).read() });
            Some((Position(next), SavedRequest { blocks, route: PhantomData }))
        })
    }

    /// Posts a saved request again, to the same destination, from any ring of the same adapter.
    pub fn post_again(&mut self, request: &SavedRequest<R>) -> Result<Position, PostError> {
        let saved = request.blocks.as_ptr();
        // SAFETY: a saved request begins with its control segment.
        let control = unsafe { saved.cast::<dv::mlx5_wqe_ctrl_seg>().read() };
        let segments = segments_of(&control);
        let opcode = u32::from_be(control.opmod_idx_opcode) as u8;
        let control =
            Control { opcode, flags: control.fm_ce_se, immediate: u32::from_be(control.imm) };
        // SAFETY: `write_anywhere` has checked that `segments` fit in a saved request, and found them room.
        self.newest = self.write_anywhere(control, segments, |wqe| unsafe {
            wqe.add(SEGMENT).copy_from(saved.cast::<u8>().add(SEGMENT), (segments - 1) * SEGMENT);
        })?;
        Ok(Position(self.head))
    }

    /// The position of the newest request.
    #[inline]
    pub fn posted(&self) -> Position {
        Position(self.head)
    }

    /// The position up to which all requests have completed.
    #[inline]
    pub fn completed(&self) -> Position {
        Position(self.completed)
    }

    /// The size of the ring in 64-byte blocks. A request takes from one to four.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.mask as usize + 1
    }

    /// How many blocks hold requests that have not completed.
    #[inline]
    pub fn outstanding(&self) -> usize {
        (self.head - self.completed) as usize
    }

    /// The number that this ring's completions carry.
    #[inline]
    pub fn number(&self) -> QpNumber {
        self.qp
    }

    /// Makes sure that all that is posted will complete, by ringing, and by adding a signalled
    /// no-op if the newest request is not signalled.
    ///
    /// # Errors
    /// If the no-op has no room. A completion is then on its way: call this again after it.
    pub fn request_completion(&mut self) -> Result<(), PostError> {
        let mut outcome = Ok(());
        if self.signalled.max(self.completed) < self.head {
            // SAFETY: a request is outstanding, and its route fills the rest of its first block at most.
            let route = unsafe { self.slot(self.completed).byte_add(SEGMENT).cast::<R>().read() };
            outcome = self.post(&route, Work::nop().signalled().fenced()).map(drop);
        }
        self.ring();
        outcome
    }

    /// Starts again at block 0, as the adapter does after a reset. Positions still only grow.
    pub(super) fn restart(&mut self) {
        let start = self.head.next_multiple_of(1 << 16);
        (self.head, self.rung, self.signalled, self.completed) = (start, start, start, start);
        self.clear_until = start;
    }

    #[inline(always)]
    fn slot(&self, position: u64) -> *mut Block {
        self.blocks.wrapping_add((position & self.mask) as usize)
    }

    #[inline]
    fn start_of(&self, completion: &Completion) -> Option<u64> {
        let ahead = completion.counter.wrapping_sub(self.completed as u16);
        let start = self.completed + u64::from(ahead);
        // SAFETY: the slot is in the ring, whose bytes are all initialised.
        let index = unsafe { self.slot(start).cast::<u32>().read() };
        let begins_here = u32::from_be(index) >> 8 == u32::from(completion.counter);
        (completion.qp == self.qp && start < self.head && begins_here).then_some(start)
    }

    /// A completion names only a request's first block, but its length is still in the ring.
    #[inline]
    fn end_of(&self, start: u64) -> u64 {
        // SAFETY: the slot is in the ring, whose bytes are all initialised.
        let control = unsafe { self.slot(start).cast::<dv::mlx5_wqe_ctrl_seg>().read() };
        self.head.min(start + blocks_for(segments_of(&control)))
    }

    #[inline]
    fn free_up_to(&mut self, position: u64) -> Position {
        self.completed = position;
        self.rung = self.rung.max(position);
        Position(position)
    }

    /// Writes a request that needs no check but one. Returns where it lies, and its length in blocks.
    #[inline(always)]
    fn write_in_the_clear(&mut self, to: &R, work: Work) -> Option<(*const Block, u64)> {
        let segments = work.segments::<R>();
        let (blocks, wqe) = (blocks_for(segments), self.slot(self.head));
        if blocks > MAX_BLOCKS as u64 || self.head + blocks >= self.clear_until {
            return None;
        }
        // SAFETY: the blocks before `clear_until` are free and in one piece.
        unsafe {
            self.begin(wqe, work.control, segments);
            work.emit(to, wqe.cast());
        }
        Some((wqe, blocks))
    }

    #[cold]
    fn write_with_care(&mut self, to: &R, work: Work) -> Result<(*const Block, u64), PostError> {
        // SAFETY: `write_anywhere` passes room for that many segments.
        self.write_anywhere(work.control, work.segments::<R>(), |wqe| unsafe { work.emit(to, wqe) })
    }

    /// Writes a control segment, and has `emit` write the other `segments` after it. Checks for room, signals
    /// if that is due, and goes around the end of the ring. Returns the request in one piece.
    fn write_anywhere(
        &mut self,
        mut control: Control,
        segments: usize,
        emit: impl FnOnce(*mut u8),
    ) -> Result<(*const Block, u64), PostError> {
        let (blocks, capacity) = (blocks_for(segments), self.mask + 1);
        let (start, end) = (self.head, self.head + blocks);
        if blocks > MAX_BLOCKS as u64 {
            return Err(PostError::TooLong);
        } else if end > self.completed + capacity {
            return Err(PostError::Full);
        } else if end >= self.signalled + capacity / 4 {
            control.flags |= dv::MLX5_WQE_CTRL_CQ_UPDATE;
        }
        let wraps = (start & self.mask) + blocks > capacity;
        let wqe = if wraps { self.spare.as_mut_ptr() } else { self.slot(start) };
        // SAFETY: `wqe` starts `blocks` free blocks in one piece, in the ring or in the spare.
        unsafe { self.begin(wqe, control, segments) };
        emit(wqe.cast());
        for index in (0..blocks).filter(|_| wraps) {
            // SAFETY: the spare holds the request, and its slots are free.
            unsafe { self.slot(start + index).write(wqe.add(index as usize).read()) };
        }
        self.clear_until = (self.completed + capacity - capacity / 8)
            .min((end | self.mask) + 1)
            .min(self.signalled + capacity / 4);
        Ok((wqe, blocks))
    }

    /// Writes the control segment of the next request, and counts the request.
    ///
    /// # Safety
    /// `wqe` must be valid for writes.
    #[inline(always)]
    unsafe fn begin(&mut self, wqe: *mut Block, control: Control, segments: usize) {
        let segment = dv::mlx5_wqe_ctrl_seg {
            opmod_idx_opcode: (u32::from(self.head as u16) << 8 | u32::from(control.opcode))
                .to_be(),
            qpn_ds: (self.qp.get() << 8 | segments as u32).to_be(),
            fm_ce_se: control.flags,
            imm: control.immediate.to_be(),
            signature: 0,
            dci_stream_channel_id: [0; 2],
        };
        self.head += blocks_for(segments);
        if control.flags & dv::MLX5_WQE_CTRL_CQ_UPDATE != 0 {
            self.signalled = self.head;
        }
        // SAFETY: as the caller promised.
        unsafe { wqe.cast::<dv::mlx5_wqe_ctrl_seg>().write(segment) };
    }

    /// The doorbell sequence: requests, barrier, record, barrier, register.
    #[inline(always)]
    fn announce(&mut self, (wqe, blocks): (*const Block, u64)) {
        // BlueFlame carries one request, so it is of no use to a batch.
        let whole = self.rung + blocks == self.head && blocks <= self.blueflame_blocks;
        self.rung = self.head;
        self.record.publish(self.head as u16);
        // SAFETY: `wqe` is the newest request, in one piece and `blocks` long.
        unsafe {
            if whole {
                self.doorbell.blueflame(wqe.cast(), blocks as usize);
            } else {
                self.doorbell.ring(wqe.cast());
            }
        }
    }
}

#[inline(always)]
fn segments_of(control: &dv::mlx5_wqe_ctrl_seg) -> usize {
    (u32::from_be(control.qpn_ds) as usize & 0x3f).max(1)
}

#[inline(always)]
fn blocks_for(segments: usize) -> u64 {
    (segments + (SEGMENTS_PER_BLOCK - 1)) as u64 / SEGMENTS_PER_BLOCK as u64
}
