//! The segment of one link: a ring for the opener's frames, a small one for the replies, and a few words.
//!
//! The opener makes it on first use and passes it over a socket. It has no name, so nothing is left behind
//! however either side ends.

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
};

use rustix::{
    fs::{FallocateFlags, fallocate, ftruncate},
    io::{Errno, Result},
};

use super::cells::Cells;
use super::ring::{Nap, Ring, Signal};
use crate::memory::{Access, Mapping, sealed_file, sealed_length};

pub(super) const FORWARD_RING: usize = 16 << 10;
const REPLY_RING: usize = 2 << 10;
const REPLY_RING_AT: usize = 2 << 10;
const FORWARD_RING_AT: usize = REPLY_RING_AT + REPLY_RING;
/// Replies go here while their own ring is full, so that they can leave though the opener is not polling. It gets
/// pages only if it is used.
const OVERFLOW_RING: usize = 1 << 20;
const OVERFLOW_RING_AT: usize = FORWARD_RING_AT + FORWARD_RING;
const LENGTH: usize = OVERFLOW_RING_AT + OVERFLOW_RING;
const _: () = assert!(size_of::<Words>() <= REPLY_RING_AT);

/// A sealed, zeroed segment with pages set aside for its first `reserved` bytes, and its file.
pub(super) fn create(label: &str, length: usize, reserved: usize) -> Result<(Mapping, OwnedFd)> {
    let file = sealed_file(label)?;
    ftruncate(&file, length as u64)?;
    rustix::io::retry_on_intr(|| fallocate(&file, FallocateFlags::empty(), 0, reserved as u64))?;
    Ok((Mapping::shared(file.as_fd(), 0, length, Access::ReadWrite)?, file))
}

/// Maps the whole of a segment that another process made.
pub(super) fn attach(file: BorrowedFd<'_>) -> Result<Mapping> {
    Mapping::shared(file, 0, sealed_length(file)?, Access::ReadWrite)
}

/// Which end of a link.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum End {
    Opener,
    Acceptor,
}

/// What an end says before it hangs up. An end that says nothing has died.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Farewell {
    /// Its worker is gone.
    Closed = 1,
    /// Its worker is gone, and its process still holds loans.
    ClosedWithLoans = 2,
    /// It has dropped the link, and may still read what it was offered.
    Severed = 3,
}

#[repr(C)]
pub(super) struct Words {
    forward_released: Signal,
    reply_released: Signal,
    overflow_released: Signal,
    /// How many frames that end a message the acceptor has taken. It is exact before the acceptor's caller
    /// can see them, so it settles what a dead peer had received.
    pub taken: Signal,
    /// How many records the opener has ever spilled.
    pub spilled: Signal,
    farewells: [Signal; 2],
    naps: [Nap; 2],
}

pub(super) struct Segment {
    mapping: Mapping,
    end: End,
    /// It is looked at after every frame.
    their_nap: NonNull<Nap>,
}

impl Segment {
    fn new(mapping: Mapping, end: End) -> Self {
        let mut segment = Self { mapping, end, their_nap: NonNull::dangling() };
        segment.their_nap = NonNull::from(&segment.words().naps[1 - end as usize]);
        segment
    }

    pub fn create() -> Result<(Self, OwnedFd)> {
        let (mapping, file) = create("drainline-link", LENGTH, OVERFLOW_RING_AT)?;
        Ok((Self::new(mapping, End::Opener), file))
    }

    pub fn attach(file: BorrowedFd<'_>) -> Result<Self> {
        let mapping = attach(file)?;
        if mapping.len() != LENGTH {
            return Err(Errno::INVAL);
        }
        Ok(Self::new(mapping, End::Acceptor))
    }

    #[inline(always)]
    pub fn words(&self) -> &Words {
        // SAFETY: the mapping is page-aligned and longer than this, and any bits are valid atomics.
        unsafe { self.mapping.start().cast().as_ref() }
    }

    /// The opener's ring, the reply ring and its overflow.
    ///
    /// # Safety
    /// They must not be used after the segment is dropped.
    pub unsafe fn rings(&self) -> [Ring; 3] {
        let words = self.words();
        let places = [
            (FORWARD_RING_AT, FORWARD_RING, &words.forward_released),
            (REPLY_RING_AT, REPLY_RING, &words.reply_released),
            (OVERFLOW_RING_AT, OVERFLOW_RING, &words.overflow_released),
        ];
        places.map(|(at, capacity, released)| {
            // SAFETY: the mapping has `LENGTH` bytes, and the caller keeps it.
            unsafe { Ring::new(Cells::new(self.mapping.start().add(at), capacity), released) }
        })
    }

    pub fn our_nap(&self) -> &Nap {
        &self.words().naps[self.end as usize]
    }

    #[inline(always)]
    pub fn their_nap(&self) -> &Nap {
        // SAFETY: it lies in the mapping.
        unsafe { self.their_nap.as_ref() }
    }

    pub fn say(&self, farewell: Farewell) {
        self.words().farewells[self.end as usize].set(farewell as u64);
    }

    /// What the other end has said.
    pub fn heard(&self) -> Option<Farewell> {
        match self.words().farewells[1 - self.end as usize].get() {
            0 => None,
            1 => Some(Farewell::Closed),
            2 => Some(Farewell::ClosedWithLoans),
            _ => Some(Farewell::Severed),
        }
    }
}
