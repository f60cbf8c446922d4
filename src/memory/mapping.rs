//! Anonymous sealed files, and mappings that unmap themselves.
//!
//! Touching a mapped page beyond the end of its file raises SIGBUS. So every shared file is sealed against
//! shrinking, and one that comes from a peer is mapped only as far as [`sealed_length`] vouches for.

use std::{
    os::fd::{BorrowedFd, OwnedFd},
    ptr::{self, NonNull},
};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    io::{Errno, Result},
    mm::{self, MapFlags, ProtFlags},
};

use super::Bytes;

/// An empty file with no name that can grow and never shrink. `label` shows in `/proc/PID/maps`.
pub(crate) fn sealed_file(label: &str) -> Result<OwnedFd> {
    let file = fs::memfd_create(label, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL)?;
    Ok(file)
}

/// The length of a peer's file, provided that no part of it can be taken away. That rules out huge-page
/// files too, where a hole that cannot be filled again is as fatal as a missing end.
pub(crate) fn sealed_length(file: BorrowedFd<'_>) -> Result<usize> {
    let in_memory = fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC as fs::FsWord;
    if !in_memory || !fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK) {
        return Err(Errno::INVAL);
    }
    usize::try_from(fs::fstat(file)?.st_size).map_err(|_| Errno::INVAL)
}

/// What may be done through a mapping.
#[derive(Clone, Copy)]
pub(crate) enum Access {
    Read,
    ReadWrite,
}

/// A range of mapped pages.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: a mapping belongs to the process, and this type hands out only raw views of it.
unsafe impl Send for Mapping {}

impl Mapping {
    /// Maps `len` bytes of `file` from `offset`, shared with whoever else maps them.
    pub(crate) fn shared(
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        Self::shared_at(None, file, offset, len, access)
    }

    /// As [`shared`](Self::shared), at `start` if that is given and nothing is mapped there.
    pub(crate) fn shared_at(
        start: Option<NonNull<u8>>,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
        access: Access,
    ) -> Result<Self> {
        let protection = match access {
            Access::Read => ProtFlags::READ,
            Access::ReadWrite => ProtFlags::READ | ProtFlags::WRITE,
        };
        let (wanted, flags) = match start {
            Some(start) => (start.as_ptr().cast(), MapFlags::SHARED | MapFlags::FIXED_NOREPLACE),
            None => (ptr::null_mut(), MapFlags::SHARED),
        };
        // SAFETY: with these flags nothing in use is replaced.
        let mapping =
            Self::new(unsafe { mm::mmap(wanted, len, protection, flags, file, offset) }?, len)?;
        // A kernel before 4.17 takes the address as a hint.
        start.is_none_or(|start| start == mapping.start).then_some(mapping).ok_or(Errno::EXIST)
    }

    /// Maps `len` zeroed bytes for this process alone.
    pub(crate) fn private(len: usize) -> Result<Self> {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing in use is replaced.
        Self::new(
            unsafe { mm::mmap_anonymous(ptr::null_mut(), len, protection, MapFlags::PRIVATE) }?,
            len,
        )
    }

    fn new(start: *mut libc::c_void, len: usize) -> Result<Self> {
        Ok(Self { start: NonNull::new(start.cast()).ok_or(Errno::NOMEM)?, len })
    }

    #[inline]
    pub(crate) fn start(&self) -> NonNull<u8> {
        self.start
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// The `len` bytes at `offset`, if they lie within the mapping.
    #[inline]
    pub(crate) fn bytes(&self, offset: u64, len: usize) -> Option<Bytes<'_>> {
        let offset = usize::try_from(offset).ok()?;
        // SAFETY: the range was just checked, and the view borrows the mapping.
        (offset.checked_add(len)? <= self.len)
            .then(|| unsafe { Bytes::from_raw(self.start.as_ptr().add(offset), len) })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and every view of it borrows or owns `self`.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
