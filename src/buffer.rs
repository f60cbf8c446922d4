//! The memory that callers give to operations, and the loans that they get from them.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    ptr::NonNull,
    slice,
};

use crate::memory::{Memory, Origin};

/// Bytes that an operation owns until its completion gives them back.
///
/// One is made from a `Vec<u8>` with no copy, by [`Worker::alloc`](crate::Worker::alloc), or from
/// [raw parts](Self::from_raw_parts). A send takes its contents. A receive replaces its contents and may use
/// all of its [capacity](Self::capacity), so a buffer that has come back can be posted again as it is.
#[repr(transparent)]
pub struct Buffer(pub(crate) Memory);

impl Buffer {
    /// A buffer over memory that it does not own, for foreign callers.
    ///
    /// # Safety
    /// Until the buffer is dropped, here or inside a worker, the `len` bytes at `start` must be initialised,
    /// and written by nothing else. Unless the buffer is only ever sent and read, they must also be writable,
    /// and read by nothing else.
    #[inline]
    pub unsafe fn from_raw_parts(start: NonNull<u8>, len: usize) -> Self {
        // SAFETY: the caller has promised the same.
        Self(unsafe { Memory::raw(start, len) })
    }

    /// Replaces this buffer with one [over foreign memory](Self::from_raw_parts), which is faster than making a
    /// new one if this was such a buffer too.
    ///
    /// # Safety
    /// As for [`from_raw_parts`](Self::from_raw_parts).
    #[inline(always)]
    pub unsafe fn set_raw_parts(&mut self, start: NonNull<u8>, len: usize) {
        // SAFETY: the caller has promised the same.
        unsafe { self.0.set_raw(start, len) }
    }

    /// The longest message that can be received into it.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.0.capacity()
    }

    /// Sets the length, so that a send takes that many bytes. Bytes that this uncovers are zero, or what
    /// the buffer held there before.
    ///
    /// # Panics
    /// If `len` is beyond the capacity.
    #[inline]
    pub fn set_len(&mut self, len: usize) {
        let (old, capacity) = (self.0.len(), self.capacity());
        assert!(
            len <= capacity,
            "a buffer with room for {capacity} bytes cannot have a length of {len}"
        );
        // SAFETY: the length is within the capacity, and only a `Vec` has uninitialised room.
        unsafe {
            if len > old && matches!(self.0.origin(), Origin::Heap) {
                self.0.start().add(old).write_bytes(0, len - old);
            }
            self.0.set_len(len);
        }
    }

    /// The contents as a `Vec`, with no copy if the buffer was made from one.
    pub fn into_vec(self) -> Vec<u8> {
        self.0.into_vec()
    }
}

impl Default for Buffer {
    #[inline]
    fn default() -> Self {
        Vec::new().into()
    }
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes.into())
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: a buffer is never a loan, so these initialised bytes are ours.
        unsafe { slice::from_raw_parts(self.0.start().as_ptr(), self.0.len()) }
    }
}

impl DerefMut for Buffer {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(self.0.start().as_ptr(), self.0.len()) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer")
            .field("len", &self.len())
            .field("capacity", &self.capacity())
            .finish()
    }
}

/// A received payload, read where it lies.
///
/// If it came over shared memory from a pool buffer of 8 KiB or more, this is the sender's own buffer, and
/// the send completes when the loan has been dropped and the worker polled. Otherwise it is memory of the
/// library's. It stays valid for as long as it is held, whatever becomes of either worker.
pub struct Loan(pub(crate) Memory);

impl Loan {
    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether this is the sender's own memory, so that the payload was never copied.
    pub fn is_in_place(&self) -> bool {
        matches!(self.0.origin(), Origin::Lent { .. })
    }

    /// Copies bytes from `offset` on into `out`, as many as there are and fit, and returns how many.
    #[inline]
    pub fn read_at(&self, offset: usize, out: &mut [u8]) -> usize {
        self.0.bytes().split_at(offset).1.copy_into(out)
    }

    /// A copy of the payload.
    pub fn to_vec(&self) -> Vec<u8> {
        self.0.bytes().to_vec()
    }

    /// The payload itself.
    ///
    /// # Safety
    /// The sender must be trusted not to write to it while the slice lives. One that uses only this
    /// library's safe API never does.
    #[inline]
    pub unsafe fn as_slice(&self) -> &[u8] {
        // SAFETY: the bytes stay mapped while `self` lives, and the caller vouches that they do not change.
        unsafe { slice::from_raw_parts(self.0.start().as_ptr(), self.len()) }
    }
}

impl fmt::Debug for Loan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loan")
            .field("len", &self.len())
            .field("is_in_place", &self.is_in_place())
            .finish()
    }
}
