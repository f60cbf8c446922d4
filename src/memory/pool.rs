//! Reusable blocks in power-of-two sizes.
//!
//! A worker has two pools. The shared one lies in a single sealed file, its *arena*, which peers on the
//! same host map for reading and which outlives the worker for as long as they hold it. The private one
//! holds unexpected data.
//!
//! A pool grows a [`Region`] at a time and never unmaps one, so addresses and arena offsets are stable.
//! Small blocks share a region and keep their pages. A large block has a region to itself, and gives its
//! pages back to the system when too many are idle.

use std::{
    any::Any,
    cell::{Cell, OnceCell, Ref, RefCell},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
    rc::Rc,
};

use rustix::{
    fs::{self, FallocateFlags},
    io::{Errno, Result},
    mm::{self, Advice},
};

use super::{Access, Mapping, Memory, sealed_file};
use crate::fork::Epoch;

/// A cache line, so that no two blocks share one.
const SMALLEST_BLOCK: usize = 64;
/// The size of a region of small blocks, and a multiple of every page size.
const REGION: usize = 256 << 10;
/// The bytes of free large blocks that keep their pages.
const IDLE_LIMIT: usize = 512 << 20;
/// The arena's first length. Length costs nothing, while each growth makes the peers map it anew.
const FIRST_ARENA_LENGTH: u64 = 64 << 20;
/// No machine has this much, so larger requests are refused before any arithmetic on them.
const LARGEST_BLOCK: usize = 1 << 46;

/// One mapping of a pool.
pub(crate) struct Region {
    mapping: Mapping,
    /// Where it lies in the arena.
    offset: u64,
    block: usize,
    /// How much of it, from the start, has pages set aside.
    backed: usize,
    registration: OnceCell<Rc<dyn Any>>,
}

impl Region {
    /// The part that has pages, which covers every block in use.
    pub(crate) fn backed(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.mapping.start(), self.backed)
    }

    /// A place for an adapter's registration of [`backed`](Self::backed). The pool empties it before the
    /// pages change, so a registration kept only here is never stale.
    pub(crate) fn registration(&self) -> &OnceCell<Rc<dyn Any>> {
        &self.registration
    }

    fn is_large(&self) -> bool {
        self.block >= REGION
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.registration.take();
    }
}

#[derive(Clone, Copy)]
struct Block {
    start: NonNull<u8>,
    region: u32,
}

/// A source of [`Memory`] that takes it back when dropped.
pub(crate) struct Pool {
    arena: Option<OwnedFd>,
    arena_length: Cell<u64>,
    regions: RefCell<Vec<Region>>,
    /// Free blocks by the logarithm of their size, the most recently used last.
    free: RefCell<[Vec<Block>; usize::BITS as usize]>,
    idle_large_bytes: Cell<usize>,
    /// A forked child must not take pages from under its parent.
    epoch: Epoch,
}

impl Pool {
    /// A pool that peers can be shown.
    pub(crate) fn shared() -> Result<Rc<Self>> {
        Ok(Self::new(Some(sealed_file("drainline-arena")?)))
    }

    /// A pool for this process alone.
    pub(crate) fn private() -> Rc<Self> {
        Self::new(None)
    }

    fn new(arena: Option<OwnedFd>) -> Rc<Self> {
        Rc::new(Self {
            arena,
            arena_length: Cell::new(0),
            regions: RefCell::default(),
            free: RefCell::new([const { Vec::new() }; usize::BITS as usize]),
            idle_large_bytes: Cell::new(0),
            epoch: Epoch::current(),
        })
    }

    /// The file behind a shared pool.
    pub(crate) fn arena(&self) -> Option<BorrowedFd<'_>> {
        self.arena.as_ref().map(AsFd::as_fd)
    }

    /// Empty memory with room for `capacity` bytes, all of them initialised.
    #[inline]
    pub(crate) fn allocate(self: &Rc<Self>, capacity: usize) -> Result<Memory> {
        if capacity > LARGEST_BLOCK {
            return Err(Errno::NOMEM);
        }
        let class = size_class(capacity);
        let reused = self.free.borrow_mut()[class].pop();
        let block = match reused {
            Some(block) => block,
            None => self.grow(class)?,
        };
        if 1 << class >= REGION {
            self.wake_large(block, capacity)
                .inspect_err(|_| self.free.borrow_mut()[class].push(block))?;
        }
        // SAFETY: the block is free, has pages for `capacity` bytes, and stays mapped while the pool lives.
        Ok(unsafe { Memory::pooled(block.start, capacity, Rc::clone(self), block.region) })
    }

    /// Whether a block of this size can be had without growing.
    #[inline]
    pub(crate) fn has_free(&self, capacity: usize) -> bool {
        !self.free.borrow()[size_class(capacity)].is_empty()
    }

    /// The region that a block of this pool lies in.
    #[inline]
    pub(super) fn region(&self, region: u32) -> Ref<'_, Region> {
        Ref::map(self.regions.borrow(), |regions| &regions[region as usize])
    }

    /// The arena offset of a block of this pool.
    #[inline]
    pub(super) fn offset(&self, start: NonNull<u8>, region: u32) -> u64 {
        let region = self.region(region);
        region.offset + (start.addr().get() - region.mapping.start().addr().get()) as u64
    }

    /// Takes back a block that [`allocate`](Self::allocate) gave out.
    #[inline]
    pub(super) fn free(&self, start: NonNull<u8>, index: u32) {
        let region = &mut self.regions.borrow_mut()[index as usize];
        if region.is_large() {
            self.idle_large(region);
        }
        self.free.borrow_mut()[size_class(region.block)].push(Block { start, region: index });
    }

    /// Adds a region for blocks of `class`, and returns its first.
    #[cold]
    fn grow(&self, class: usize) -> Result<Block> {
        let block = 1 << class;
        let length = REGION.max(block);
        let mut regions = self.regions.borrow_mut();
        let index = u32::try_from(regions.len()).map_err(|_| Errno::NOMEM)?;
        let offset = regions.last().map_or(0, |last| last.offset + last.mapping.len() as u64);
        let mapping = match self.arena() {
            // Peers map the whole arena, and it cannot shrink again.
            Some(_) if block / 2 > physical_memory() => return Err(Errno::NOMEM),
            Some(arena) => {
                let needed = (offset + length as u64).next_power_of_two().max(FIRST_ARENA_LENGTH);
                if needed > self.arena_length.get() {
                    fs::ftruncate(arena, needed)?;
                    self.arena_length.set(needed);
                }
                Mapping::shared(arena, offset, length, Access::ReadWrite)?
            }
            None => Mapping::private(length)?,
        };
        let start = mapping.start();
        let mut region =
            Region { mapping, offset, block, backed: 0, registration: OnceCell::new() };
        if !region.is_large() {
            self.back(&mut region, length)?;
        }
        regions.push(region);
        let block_at = |number: usize| {
            // SAFETY: every block numbered below lies within the region's mapping.
            Block { start: unsafe { start.add(number * block) }, region: index }
        };
        self.free.borrow_mut()[class].extend((1..length / block).rev().map(block_at));
        Ok(block_at(0))
    }

    /// Sets pages aside for the first `length` bytes, so that a lack of them is an error now and not a
    /// SIGBUS at first touch.
    fn back(&self, region: &mut Region, length: usize) -> Result<()> {
        if let Some(arena) = self.arena() {
            if length > physical_memory() {
                return Err(Errno::NOMEM);
            }
            rustix::io::retry_on_intr(|| {
                fs::fallocate(arena, FallocateFlags::empty(), region.offset, length as u64)
            })?;
        }
        region.registration.take();
        region.backed = length;
        Ok(())
    }

    fn wake_large(&self, block: Block, capacity: usize) -> Result<()> {
        let region = &mut self.regions.borrow_mut()[block.region as usize];
        let idle = region.backed;
        if capacity > region.backed {
            self.back(region, capacity.next_multiple_of(REGION))?;
        }
        self.idle_large_bytes.update(|bytes| bytes - idle);
        Ok(())
    }

    fn idle_large(&self, region: &mut Region) {
        if self.idle_large_bytes.get() + region.backed > IDLE_LIMIT && !self.epoch.has_ended() {
            region.registration.take();
            let advice =
                if self.arena.is_some() { Advice::LinuxRemove } else { Advice::LinuxDontNeed };
            // SAFETY: the region's only block is free, so nothing depends on its contents.
            if unsafe { mm::madvise(region.mapping.start().as_ptr().cast(), region.backed, advice) }
                .is_ok()
            {
                region.backed = 0;
            }
        }
        self.idle_large_bytes.update(|bytes| bytes + region.backed);
    }
}

#[inline]
fn size_class(capacity: usize) -> usize {
    capacity.max(SMALLEST_BLOCK).next_power_of_two().trailing_zeros() as usize
}

/// An arena has no size limit of its own, so asking it for more than this would only wake the OOM killer.
fn physical_memory() -> usize {
    let system = rustix::system::sysinfo();
    (system.totalram + system.totalswap) as usize * system.mem_unit as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn live_blocks_never_overlap_and_freed_ones_are_reused() {
        let pool = Pool::shared().unwrap();
        let sizes = [0, 1, 64, 65, 5000, REGION - 1, REGION, REGION + 1, 3 << 20];
        let places = || {
            let blocks: Vec<_> =
                sizes.iter().cycle().take(40).map(|&size| pool.allocate(size).unwrap()).collect();
            let mut places: Vec<_> = blocks
                .iter()
                .map(|block| (block.arena_offset(&pool).unwrap(), block.capacity() as u64))
                .collect();
            places.sort_unstable();
            assert!(places.windows(2).all(|pair| pair[0].0 + pair[0].1.max(1) <= pair[1].0));
            places.into_iter().map(|(offset, _)| offset).collect::<Vec<_>>()
        };
        assert_eq!(places(), places());
    }

    #[test]
    fn an_impossible_size_is_refused_and_the_pool_goes_on() {
        let pool = Pool::shared().unwrap();
        for size in [usize::MAX, LARGEST_BLOCK, physical_memory() + 1] {
            assert_eq!(pool.allocate(size).err(), Some(Errno::NOMEM));
        }
        assert_eq!(pool.allocate(100).unwrap().capacity(), 100);
    }

    #[test]
    fn a_registration_is_dropped_before_its_pages_change() {
        let pool = Pool::private();
        let registration: Rc<dyn Any> = Rc::new(());
        let register = |memory: &Memory| {
            memory.region(&pool).unwrap().registration().set(registration.clone()).unwrap()
        };

        register(&pool.allocate(3 * REGION).unwrap());
        assert_eq!(Rc::strong_count(&registration), 2, "an idle block stays registered");
        drop(pool.allocate(4 * REGION).unwrap());
        assert_eq!(Rc::strong_count(&registration), 1, "the block got more pages");
        register(&pool.allocate(IDLE_LIMIT + 1).unwrap());
        assert_eq!(Rc::strong_count(&registration), 1, "the block lost its pages");
    }
}
