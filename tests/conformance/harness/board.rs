//! The page through which the ranks of a case take turns and learn each other's addresses.

use std::{
    os::fd::{AsFd, OwnedFd},
    sync::atomic::{AtomicBool, AtomicI32, AtomicU8, AtomicU64},
};

use drainline::Address;
use rustix::{
    fs::{MemfdFlags, ftruncate, memfd_create},
    mm::{MapFlags, ProtFlags, mmap, munmap},
};

const MOST_RANKS: usize = 64;

pub struct Seat {
    pub address: [AtomicU8; Address::LEN],
    pub process: AtomicI32,
    /// The end of its process is part of the script, and ends a turn.
    pub leaving: AtomicBool,
    /// The stopping of its process ends a turn.
    pub stopping: AtomicBool,
}

pub struct Page {
    /// How many turns have ended.
    pub turns: AtomicU64,
    pub shared: AtomicU64,
    pub seats: [Seat; MOST_RANKS],
}

pub struct Board(*mut Page);

impl Board {
    pub fn create() -> (Self, OwnedFd) {
        let file = memfd_create("board", MemfdFlags::CLOEXEC).unwrap();
        ftruncate(&file, size_of::<Page>() as u64).unwrap();
        (Self::attach(&file), file)
    }

    pub fn attach(file: impl AsFd) -> Self {
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address.
        Self(
            unsafe {
                mmap(std::ptr::null_mut(), size_of::<Page>(), protection, MapFlags::SHARED, file, 0)
            }
            .unwrap()
            .cast(),
        )
    }
}

impl std::ops::Deref for Board {
    type Target = Page;

    fn deref(&self) -> &Page {
        // SAFETY: the mapping lasts as long as `self`, began as zeros, and holds only atomics.
        unsafe { &*self.0 }
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrows `self`.
        unsafe { munmap(self.0.cast(), size_of::<Page>()) }.unwrap();
    }
}
