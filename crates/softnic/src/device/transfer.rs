//! Moves payload between a WQE's buffers and the adapter. Keys are checked again for every piece,
//! so a region that goes away in the middle of a message is noticed.

use std::ops::Range;

use super::requester::{Sender, Stop};
use super::{Device, LOCAL_WRITE};
use crate::cqe::Syndrome;
use crate::memory::Memory;
use crate::rule::Breach;
use crate::wqe::{Data, Pointer, Wqe};

/// The payload that one queue may move before the others get a turn.
pub const CHUNK: usize = 256 << 10;

/// Why payload could not be put into a list of buffers.
pub enum Refusal {
    Key(Breach),
    Unreachable,
}

/// Where bytes `offset..offset + count` of a message fall among pieces of the given lengths: for
/// each piece, the offset into it and the part of the `count` bytes.
fn overlaps(
    lengths: impl Iterator<Item = u64>,
    offset: u64,
    count: usize,
) -> impl Iterator<Item = (usize, u64, Range<usize>)> {
    let mut start = 0;
    lengths.enumerate().filter_map(move |(piece, length)| {
        let (low, high) = (start.max(offset), (start + length).min(offset + count as u64));
        let into = low - start;
        start += length;
        (low < high).then(|| (piece, into, (low - offset) as usize..(high - offset) as usize))
    })
}

impl Device {
    pub(super) fn refuse(
        &mut self,
        sender: Sender,
        wqe: &Wqe,
        (rule, why): Breach,
        syndrome: Syndrome,
    ) -> Stop {
        self.log.violate(sender.owner.memory, rule, format!("{why}: {wqe}"));
        Stop::Fail(syndrome)
    }

    pub(super) fn check_local(&mut self, sender: Sender, wqe: &Wqe) -> Result<(), Stop> {
        let right = if wqe.opcode.fetches() { LOCAL_WRITE } else { 0 };
        let check = |pointer| self.regions.translate(pointer, sender.domain, right).map(drop);
        let checked = wqe.pointers().into_iter().try_for_each(check);
        checked.map_err(|breach| self.refuse(sender, wqe, breach, Syndrome::LocalProtection))
    }

    /// Fills the start of the bounce buffer with `count` bytes of a WQE's payload.
    pub(super) fn gather(
        &mut self,
        sender: Sender,
        wqe: &Wqe,
        offset: u64,
        count: usize,
    ) -> Result<(), Stop> {
        for (piece, into, part) in overlaps(wqe.data.iter().map(Data::length), offset, count) {
            let out = &mut self.bounce[part];
            match &wqe.data[piece] {
                Data::Inline(bytes) => out.copy_from_slice(&bytes[into as usize..][..out.len()]),
                Data::Pointer(pointer) => {
                    let start = self.regions.translate(*pointer, sender.domain, 0).ok();
                    let read =
                        start.and_then(|at| self.log.dma(sender.owner.memory.read(at + into, out)));
                    read.ok_or(Stop::Fail(Syndrome::LocalProtection))?;
                }
            }
        }
        Ok(())
    }

    /// Puts the first `count` bytes of the bounce buffer at `offset` into a list of buffers.
    pub(super) fn scatter(
        &mut self,
        (memory, domain): (Memory, u32),
        buffers: &[Pointer],
        offset: u64,
        count: usize,
    ) -> Result<(), Refusal> {
        for (piece, into, part) in
            overlaps(buffers.iter().map(|buffer| buffer.length), offset, count)
        {
            let address = buffers[piece].address.wrapping_add(into);
            let touched = Pointer { address, length: part.len() as u64, ..buffers[piece] };
            let at = self.regions.translate(touched, domain, LOCAL_WRITE).map_err(Refusal::Key)?;
            self.log.dma(memory.write(at, &self.bounce[part])).ok_or(Refusal::Unreachable)?;
        }
        Ok(())
    }
}
