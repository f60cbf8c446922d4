//! The opener's side of a link: bodies that go by way of the arena, and handover memory.
//!
//! Handover has two forms. A payload is copied into a pool block, which is *kept* until the receiver has
//! read it. A frame that finds the ring full is *spilled*: one last ring record points to a list of records in
//! the arena, and the receiver stays on that record, following the list, until a [`RETURN`] sends it back
//! to the ring.

use std::rc::Rc;

use hashbrown::HashMap;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    bulk::{Allowance, Bulk, CHUNK, Extent, Holders, IN_FLIGHT, Room},
    ring::RingProducer,
    segment::Segment,
};
use crate::{
    memory::{Bytes, Memory, Pool},
    proto::{Exposure, Header, Payload, Remote},
};

/// The longest body that goes in the ring itself, which makes two lines. Longer ones fare better on lines
/// that the receiver is not polling near.
pub(super) const INLINE: usize = 112;

/// Added to a frame's kind when the record's body is an [`Extent`] that says where the frame's body is.
pub(super) const IN_ARENA: u8 = Header::KINDS;
/// The kind of a record whose word is the arena offset of a [`Spilled`].
pub(super) const DETOUR: u8 = 2 * Header::KINDS;
/// The kind of the [`Spilled`] that ends a detour.
pub(super) const RETURN: u8 = DETOUR + 1;

/// One record of a detour.
#[derive(Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Spilled {
    pub kind: u64,
    pub word: u64,
    pub body: Extent,
    /// The arena offset of the next.
    pub next: u64,
}

pub(super) struct Outlet {
    pool: Rc<Pool>,
    pub bulk: Bulk,
    /// The place of the next spilled record, during a detour.
    detour: Option<Room>,
    spilled: u64,
    /// Blocks that the receiver may read and no send owns, by arena offset.
    kept: HashMap<u64, Memory>,
    kept_bytes: usize,
    handover_limit: usize,
}

impl Outlet {
    pub fn new(pool: Rc<Pool>, holders: Holders, handover_limit: usize) -> Self {
        let bulk = Bulk::new(Rc::clone(&pool), holders);
        Self {
            pool,
            bulk,
            detour: None,
            spilled: 0,
            kept: HashMap::new(),
            kept_bytes: 0,
            handover_limit,
        }
    }

    pub fn spilled(&self) -> u64 {
        self.spilled
    }

    /// Puts a frame in the ring, with its body in the arena if that is long.
    pub fn push(
        &mut self,
        ring: &mut RingProducer,
        segment: &Segment,
        header: Header,
        body: Bytes<'_>,
    ) -> bool {
        let inline = body.len() <= INLINE;
        if body.len() > CHUNK
            || !ring.make_room(if inline { body.len() } else { size_of::<Extent>() })
        {
            return false;
        }
        if self.detour.is_some() {
            self.end_detour(ring, segment);
        }
        if inline {
            return ring.push_quickly(header.kind, header.word, body);
        }
        self.bulk.make_room(body.len(), ring, Allowance::Share).is_some()
            && self.push_quickly(ring, header, body)
    }

    /// Pushes a frame by way of the arena, if room is already known of both there and in the ring.
    #[inline(always)]
    pub fn push_quickly(
        &mut self,
        ring: &mut RingProducer,
        header: Header,
        body: Bytes<'_>,
    ) -> bool {
        let room = ring.next_cell_end().and_then(|free_at| self.bulk.take(body.len(), free_at));
        room.is_some_and(|room| {
            // SAFETY: the room was taken just now.
            unsafe { room.fill(body) };
            ring.push_quickly(header.kind + IN_ARENA, header.word, room.extent.as_bytes().into())
        })
    }

    /// Spills a frame that [`push`](Self::push) has just refused, unless handover memory is used up.
    pub fn spill(
        &mut self,
        ring: &mut RingProducer,
        segment: &Segment,
        header: Header,
        body: Bytes<'_>,
    ) -> bool {
        body.len() <= CHUNK && self.try_spill(ring, segment, header, body).is_some()
    }

    fn try_spill(
        &mut self,
        ring: &mut RingProducer,
        segment: &Segment,
        header: Header,
        body: Bytes<'_>,
    ) -> Option<()> {
        // A little more than ordinary traffic may use is always allowed, so that a goodbye fits.
        let most_held = (IN_FLIGHT + 3 * CHUNK)
            .saturating_add(self.handover_limit.saturating_sub(self.kept_bytes));
        // Whatever the receiver claims to have released, a detour keeps its chunks until it ends.
        let free_at = u64::MAX;
        let mut reserve = |ring: &RingProducer, length| {
            self.bulk.make_room(length, ring, Allowance::Bytes(most_held))?;
            self.bulk.take(length, free_at)
        };
        if self.detour.is_none() {
            let first = reserve(ring, size_of::<Spilled>())?;
            ring.push_last(DETOUR, first.extent.offset);
            self.detour = Some(first);
        }
        let (body_room, next) = (reserve(ring, body.len())?, reserve(ring, size_of::<Spilled>())?);
        // SAFETY: the chunks of a detour are not reclaimed while it lasts.
        unsafe { body_room.fill(body) };
        let record = Spilled {
            kind: header.kind.into(),
            word: header.word,
            body: body_room.extent,
            next: next.extent.offset,
        };
        let place = self.detour.replace(next)?;
        self.append(segment, &place, &record);
        Some(())
    }

    fn append(&mut self, segment: &Segment, place: &Room, record: &Spilled) {
        // SAFETY: the chunks of a detour are not reclaimed while it lasts.
        unsafe { place.fill(record.as_bytes().into()) };
        self.spilled += 1;
        segment.words().spilled.set(self.spilled);
    }

    /// Takes back what the receiver has finished with, and ends a detour that it has reached.
    pub fn tidy(&mut self, ring: &mut RingProducer, segment: &Segment) {
        if self.detour.is_some() && ring.make_room(0) {
            self.end_detour(ring, segment);
        }
        self.bulk.reclaim(ring);
    }

    /// The ring must have room again, so that the spare cell is there for the next detour.
    #[cold]
    fn end_detour(&mut self, ring: &RingProducer, segment: &Segment) {
        if let Some(last) = self.detour.take() {
            self.append(segment, &last, &Spilled { kind: RETURN.into(), ..Spilled::default() });
            self.bulk.free_by(ring.position());
        }
    }

    /// The exposure of a buffer from this worker's pool.
    #[inline]
    pub fn expose(&self, buffer: &Memory) -> Option<Exposure> {
        let address = buffer.arena_offset(&self.pool)?;
        Some(Exposure { remote: Remote { address, key: 0, durable: true }, token: 0 })
    }

    pub fn hand_over(&mut self, buffer: &Memory) -> Option<Exposure> {
        let spill = self.bulk.held_bytes().saturating_sub(IN_FLIGHT);
        if self.kept_bytes + spill + buffer.len() > self.handover_limit {
            return None;
        }
        let mut copy = self.pool.allocate(buffer.len()).ok()?;
        copy.append(buffer.bytes());
        let exposure = self.expose(&copy)?;
        self.keep(exposure, copy);
        Some(exposure)
    }

    /// Keeps an exposed buffer for the receiver, and leaves a copy in its place.
    pub fn swap_for_copy(&mut self, exposure: Exposure, buffer: &mut Memory) {
        let copy = buffer.duplicate(&self.pool);
        self.keep(exposure, std::mem::replace(buffer, copy));
    }

    fn keep(&mut self, exposure: Exposure, block: Memory) {
        self.kept_bytes += block.len();
        self.kept.insert(exposure.remote.address, block);
    }

    #[inline]
    pub fn unexpose(&mut self, exposure: Exposure) {
        if !self.kept.is_empty()
            && let Some(block) = self.kept.remove(&exposure.remote.address)
        {
            self.kept_bytes -= block.len();
        }
    }

    /// Gives up for good all that the receiver may still read. Only one that `reads_frames` can reach their bodies.
    pub fn abandon(&mut self, reads_frames: bool) {
        if reads_frames {
            self.bulk.abandon();
        }
        self.kept.drain().for_each(|(_, block)| block.abandon());
    }
}
