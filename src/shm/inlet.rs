//! The acceptor's side of a link: its read-only view of the opener's arena, and following a detour there.
//!
//! Every offset comes from the peer, and is checked against the mapping.

use std::{
    os::fd::{AsFd, OwnedFd},
    rc::Rc,
};

use zerocopy::IntoBytes;

use super::{
    bulk::{CHUNK, Extent},
    failed_to,
    outlet::Spilled,
    segment::Segment,
};
use crate::{
    memory::{Access, Bytes, Mapping, sealed_length},
    proto::{Cause, Violation},
};

const OUT_OF_BOUNDS: Cause = Cause::Protocol(Violation::OutOfBounds);
pub(super) struct Inlet {
    arena: OwnedFd,
    /// All of the arena as it was when last looked at. Loans keep earlier views alive.
    view: Option<Rc<Mapping>>,
    /// The offset of the next spilled record, once the first of a detour has been taken.
    detour: Option<u64>,
    spilled: u64,
    unreleased: u64,
}

impl Inlet {
    pub fn new(arena: OwnedFd) -> Self {
        Self { arena, view: None, detour: None, spilled: 0, unreleased: 0 }
    }

    /// A view that covers the `length` bytes at `offset`.
    #[inline]
    pub fn view(&mut self, offset: u64, length: usize) -> Result<&Rc<Mapping>, Cause> {
        if self.view.as_ref().is_none_or(|view| view.bytes(offset, length).is_none()) {
            self.map_again(offset, length)?;
        }
        self.view.as_ref().ok_or(OUT_OF_BOUNDS)
    }

    #[cold]
    fn map_again(&mut self, offset: u64, length: usize) -> Result<(), Cause> {
        let arena_length = sealed_length(self.arena.as_fd()).map_err(|_| OUT_OF_BOUNDS)?;
        if offset.saturating_add(length as u64) > arena_length as u64 {
            return Err(OUT_OF_BOUNDS);
        }
        let mapping = Mapping::shared(self.arena.as_fd(), 0, arena_length, Access::Read);
        self.view = Some(Rc::new(mapping.map_err(failed_to("map its shared memory"))?));
        Ok(())
    }

    #[inline]
    pub fn bytes(&mut self, offset: u64, length: usize) -> Result<Bytes<'_>, Cause> {
        self.view(offset, length)?.bytes(offset, length).ok_or(OUT_OF_BOUNDS)
    }

    /// The body of a frame.
    #[inline]
    pub fn body(&mut self, extent: Extent) -> Result<Bytes<'_>, Cause> {
        if extent.length > CHUNK as u64 {
            return Err(Cause::Protocol(Violation::BadFrame));
        }
        self.bytes(extent.offset, extent.length as usize)
    }

    /// Moves past the body of a frame.
    #[inline]
    pub fn pass(&mut self, extent: Extent) {
        self.unreleased += extent.length;
    }

    /// Whether `least` bytes have been passed since this last held.
    #[inline]
    pub fn is_release_due(&mut self, least: u64) -> bool {
        let is_due = self.unreleased >= least;
        if is_due {
            self.unreleased = 0;
        }
        is_due
    }

    /// A copy of the next record of the detour that starts at `first`, once there is one.
    pub fn next_spilled(
        &mut self,
        segment: &Segment,
        first: u64,
    ) -> Result<Option<Spilled>, Cause> {
        if segment.words().spilled.get() <= self.spilled {
            return Ok(None);
        }
        let mut record = Spilled::default();
        self.bytes(self.detour.unwrap_or(first), size_of::<Spilled>())?
            .copy_into(record.as_mut_bytes());
        Ok(Some(record))
    }

    /// Moves past a spilled record, to `next` or out of the detour.
    pub fn pass_spilled(&mut self, next: Option<u64>) {
        self.spilled += 1;
        self.detour = next;
    }
}
