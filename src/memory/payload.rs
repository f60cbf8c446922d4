//! One representation for every kind of message memory, so that copying never asks which kind it has.
//!
//! A [`Memory`] is one pointer, to its [`Parts`]. It changes hands several times for each message, and a
//! wider value would be copied through the stack each time, which costs more than all the rest of a receive.
//! Each thread keeps the `Parts` that it has finished with, so making one does not allocate in steady state.
//!
//! Invariants: `len <= capacity`; the first `len` bytes are initialised; and the memory is writable, and
//! ours alone to write, unless it is [`Origin::Lent`], whose `capacity` is its `len` for good.

use std::{
    cell::{Ref, RefCell},
    mem::ManuallyDrop,
    ops::Range,
    ptr::NonNull,
    rc::Rc,
};

use super::{Bytes, Lender, Pool, Region};
use crate::proto::Payload;

/// The most unused [`Parts`] that a thread keeps.
const MOST_SPARE: usize = 1 << 16;

thread_local! {
    #[expect(clippy::vec_box, reason = "the boxes are what is kept")]
    static SPARE: RefCell<Vec<Box<Parts>>> = const { RefCell::new(Vec::new()) };
}

/// Whose memory it is.
pub(crate) enum Origin {
    /// The caller's, promised to stay valid for as long as this value exists.
    Raw,
    /// A slice that a blocking call has borrowed. The call can end at its deadline, so no peer or device is
    /// ever given the right to read it.
    Borrowed,
    /// The allocation of a `Vec<u8>`.
    Heap,
    /// A block of a pool.
    Pooled { pool: Rc<Pool>, region: u32 },
    /// A peer's, mapped for reading.
    Lent { lender: Rc<Lender>, loan: u32 },
}

struct Parts {
    start: NonNull<u8>,
    len: usize,
    capacity: usize,
    origin: Origin,
}

impl Parts {
    /// Gives the memory back to where it came from, and keeps the box.
    #[inline(never)]
    fn retire(mut self: Box<Self>) {
        match std::mem::replace(&mut self.origin, Origin::Raw) {
            Origin::Raw | Origin::Borrowed => {}
            Origin::Heap => {
                // SAFETY: these are the parts of a `Vec<u8>`, and this is their last use.
                drop(unsafe { Vec::from_raw_parts(self.start.as_ptr(), 0, self.capacity) });
            }
            Origin::Pooled { pool, region } => pool.free(self.start, region),
            Origin::Lent { lender, loan } => lender.take_back(loan),
        }
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < MOST_SPARE {
                spare.push(self);
            }
        });
    }
}

/// A contiguous payload, or room for one.
pub(crate) struct Memory(ManuallyDrop<Box<Parts>>);

impl Memory {
    #[inline(always)]
    fn new(start: NonNull<u8>, len: usize, capacity: usize, origin: Origin) -> Self {
        let mut parts = spare_parts();
        // A spare box holds nothing that needs dropping.
        let _ = ManuallyDrop::new(std::mem::replace(
            &mut *parts,
            Parts { start, len, capacity, origin },
        ));
        Self(ManuallyDrop::new(parts))
    }

    /// # Safety
    /// Until the value is dropped, `len` bytes from `start` must be readable and written by nobody else.
    /// They must be writable too, unless it is only ever sent.
    #[inline(always)]
    pub(crate) unsafe fn raw(start: NonNull<u8>, len: usize) -> Self {
        Self::new(start, len, len, Origin::Raw)
    }

    /// # Safety
    /// As for [`raw`](Self::raw).
    #[inline(always)]
    pub(crate) unsafe fn set_raw(&mut self, start: NonNull<u8>, len: usize) {
        if matches!(self.origin(), Origin::Raw) {
            (self.0.start, self.0.len, self.0.capacity) = (start, len, len);
        } else {
            *self = Self::new(start, len, len, Origin::Raw);
        }
    }

    /// # Safety
    /// As for [`raw`](Self::raw).
    #[inline(always)]
    pub(crate) unsafe fn borrowed(bytes: NonNull<[u8]>) -> Self {
        Self::new(bytes.cast(), bytes.len(), bytes.len(), Origin::Borrowed)
    }

    /// # Safety
    /// `start` must be a block of `pool` in `region` that nothing else uses, with room for `capacity`.
    #[inline]
    pub(super) unsafe fn pooled(
        start: NonNull<u8>,
        capacity: usize,
        pool: Rc<Pool>,
        region: u32,
    ) -> Self {
        Self::new(start, 0, capacity, Origin::Pooled { pool, region })
    }

    /// # Safety
    /// `bytes` must stay mapped until `lender` takes back `loan`.
    pub(super) unsafe fn lent(bytes: Bytes<'_>, lender: Rc<Lender>, loan: u32) -> Self {
        let start = NonNull::new(bytes.as_ptr().cast_mut()).unwrap_or(NonNull::dangling());
        Self::new(start, bytes.len(), bytes.len(), Origin::Lent { lender, loan })
    }

    #[inline(always)]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.0.start
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.0.len
    }

    #[inline(always)]
    pub(crate) fn capacity(&self) -> usize {
        self.0.capacity
    }

    #[inline(always)]
    pub(crate) fn origin(&self) -> &Origin {
        &self.0.origin
    }

    #[inline(always)]
    pub(crate) fn bytes(&self) -> Bytes<'_> {
        // SAFETY: the first `len` bytes are readable for as long as `self` lives.
        unsafe { Bytes::from_raw(self.start().as_ptr(), self.len()) }
    }

    /// # Safety
    /// `len` must be within the capacity, and that many bytes must be initialised.
    #[inline(always)]
    pub(crate) unsafe fn set_len(&mut self, len: usize) {
        debug_assert!(len <= self.capacity());
        self.0.len = len;
    }

    #[inline]
    fn region_index(&self, of: &Rc<Pool>) -> Option<u32> {
        match self.origin() {
            Origin::Pooled { pool, region } if Rc::ptr_eq(pool, of) => Some(*region),
            _ => None,
        }
    }

    /// The region that holds this memory, if it is a block of `pool`.
    #[inline]
    pub(crate) fn region<'a>(&self, pool: &'a Rc<Pool>) -> Option<Ref<'a, Region>> {
        self.region_index(pool).map(|region| pool.region(region))
    }

    /// Where this memory lies in the arena of `pool`, if it is a block of that pool.
    #[inline]
    pub(crate) fn arena_offset(&self, pool: &Rc<Pool>) -> Option<u64> {
        self.region_index(pool).map(|region| pool.offset(self.start(), region))
    }

    /// Memory with the same contents and room: from `pool`, or from the heap if that cannot grow.
    pub(crate) fn duplicate(&self, pool: &Rc<Pool>) -> Self {
        let mut copy = pool
            .allocate(self.capacity())
            .unwrap_or_else(|_| Vec::with_capacity(self.capacity()).into());
        copy.append(self.bytes());
        copy
    }

    /// The contents as a `Vec`, without a copy if they came from one.
    pub(crate) fn into_vec(mut self) -> Vec<u8> {
        if !matches!(self.origin(), Origin::Heap) {
            return self.bytes().to_vec();
        }
        self.0.origin = Origin::Raw;
        // SAFETY: these are the parts of a `Vec<u8>`, which `self` now will not free.
        unsafe { Vec::from_raw_parts(self.start().as_ptr(), self.len(), self.capacity()) }
    }

    /// Lets go of a pool block that a peer may still read, so that the pool never reuses it.
    pub(crate) fn abandon(mut self) {
        if matches!(self.origin(), Origin::Pooled { .. }) {
            self.0.origin = Origin::Raw;
        }
    }
}

#[inline(never)]
fn spare_parts() -> Box<Parts> {
    let spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
    spare.unwrap_or_else(|| {
        Box::new(Parts { start: NonNull::dangling(), len: 0, capacity: 0, origin: Origin::Raw })
    })
}

impl From<Vec<u8>> for Memory {
    #[inline]
    fn from(vec: Vec<u8>) -> Self {
        let (start, len, capacity) = vec.into_raw_parts();
        Self::new(NonNull::new(start).unwrap_or(NonNull::dangling()), len, capacity, Origin::Heap)
    }
}

impl Drop for Memory {
    #[inline(always)]
    fn drop(&mut self) {
        // SAFETY: this is the last use of the field.
        unsafe { ManuallyDrop::take(&mut self.0) }.retire();
    }
}

impl Payload for Memory {
    type Piece<'a> = Bytes<'a>;
    type Store = Rc<Pool>;

    #[inline]
    fn allocate(store: &Rc<Pool>, capacity: usize) -> Option<Self> {
        store.allocate(capacity).ok()
    }

    #[inline(always)]
    fn size(&self) -> usize {
        self.len()
    }

    #[inline(always)]
    fn clear(&mut self) {
        debug_assert!(
            !matches!(self.origin(), Origin::Lent { .. }),
            "a loan is never received into"
        );
        self.0.len = 0;
    }

    #[inline(always)]
    fn piece(&mut self, range: Range<usize>) -> Bytes<'_> {
        self.bytes().split_at(range.end).0.split_at(range.start).1
    }

    #[inline(always)]
    fn append(&mut self, piece: Bytes<'_>) {
        let Parts { start, len, capacity, .. } = **self.0;
        let (fitting, _) = piece.split_at(capacity - len);
        self.0.len = len + fitting.len();
        // SAFETY: the room after `len` is ours to write, and no view of it can exist beside `&mut self`.
        unsafe { fitting.write_to(start.as_ptr().add(len)) };
    }

    #[inline(always)]
    fn replace(&mut self, piece: Bytes<'_>) {
        assert!(piece.len() <= self.capacity());
        self.0.len = piece.len();
        // SAFETY: as in `append`.
        unsafe { piece.write_to(self.start().as_ptr()) };
    }

    #[inline(always)]
    fn capacity(&self) -> usize {
        self.0.capacity
    }
}
