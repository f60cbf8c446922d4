//! Registered slots for frames that are too long to go inline, and for the boards that DC links read.
//!
//! A lane gets a slot only while more are free than it holds, and the store grows when that is not so. So a
//! peer that has stopped pins a bounded amount, and leaves some for the others even if the store cannot grow.

use super::{
    FRAME,
    lane::{Hold, MOST_HELD},
};
use crate::memory::Bytes;
use crate::verbs::{Access, Buffer, Device, Error, LocalSlice};

/// A frame with its prefix, in whole cache lines.
const SLOT: usize = FRAME + 64;
const SLOTS_PER_CHUNK: usize = 64;

/// The right to one slot. It goes back through [`Staging::release`].
pub(super) struct Slot(usize);

pub(super) struct Staging {
    device: Device,
    chunks: Vec<Buffer>,
    free: Vec<Slot>,
    /// Growing has failed since the last sweep, and is not worth a system call for each frame.
    pub exhausted: bool,
}

impl Staging {
    pub fn new(device: &Device) -> Result<Self, Error> {
        let mut staging =
            Self { device: device.clone(), chunks: vec![], free: vec![], exhausted: false };
        staging.grow()?;
        Ok(staging)
    }

    /// Copies a frame into a slot that is [reserved](Self::reserve) for it.
    #[inline(always)]
    pub fn stage(
        &mut self,
        prefix: &[u8],
        body: Bytes<'_>,
        held: usize,
        has_completions: impl FnOnce() -> bool,
    ) -> Option<(Slot, LocalSlice)> {
        let (slot, slice) = self.reserve(prefix.len() + body.len(), held, has_completions)?;
        let (chunk, at) = self.place(&slot);
        chunk.write(at, prefix);
        chunk.write(at + prefix.len(), body);
        Some((slot, slice))
    }

    /// A free slot and its first `len` bytes, for a lane that has `held` already. If that lane has a completion
    /// waiting the store does not grow, since reading that may free a slot.
    #[inline(always)]
    pub fn reserve(
        &mut self,
        len: usize,
        held: usize,
        has_completions: impl FnOnce() -> bool,
    ) -> Option<(Slot, LocalSlice)> {
        if held >= MOST_HELD || (self.free.len() <= held && has_completions()) {
            return None;
        }
        if self.free.len() <= held {
            self.exhausted = self.exhausted || self.grow().is_err();
        }
        let slot = (self.free.len() > held).then(|| self.free.pop())??;
        let (chunk, at) = self.place(&slot);
        let slice = chunk.slice(at..at + len);
        Some((slot, slice))
    }

    /// Copies out what a read has put in `slot`, and takes the slot back.
    pub fn take_landed(&mut self, slot: Slot, bytes: &mut [u8]) {
        let (chunk, at) = self.place(&slot);
        chunk.read(at, bytes);
        self.free.push(slot);
    }

    /// Takes back the slot that a request held, if it held one.
    #[inline(always)]
    pub fn release(&mut self, hold: Hold) {
        if let Hold::Slot(slot) | Hold::Board { slot, .. } = hold {
            self.free.push(slot);
        }
    }

    #[inline(always)]
    fn place(&mut self, slot: &Slot) -> (&mut Buffer, usize) {
        (&mut self.chunks[slot.0 / SLOTS_PER_CHUNK], slot.0 % SLOTS_PER_CHUNK * SLOT)
    }

    #[cold]
    fn grow(&mut self) -> Result<(), Error> {
        let first = self.chunks.len() * SLOTS_PER_CHUNK;
        self.chunks.push(Buffer::new(&self.device, SLOTS_PER_CHUNK * SLOT, Access::LOCAL_WRITE)?);
        self.free.reserve(first + SLOTS_PER_CHUNK);
        self.free.extend((first..first + SLOTS_PER_CHUNK).rev().map(Slot));
        Ok(())
    }
}
