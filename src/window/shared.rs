//! A window in an anonymous file, which processes of the same user on this host can map.
//!
//! The file's first page holds the window's secret until it is revoked, and the window follows. A peer opens the
//! file through `/proc`, so the owner need not be polling. The process number is only a hint: what is found there
//! counts only if it is a sealed file with that secret in it.

use std::{
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    ptr::NonNull,
    sync::atomic::{AtomicU64, Ordering},
};

use rustix::{
    fs::{self, Mode, OFlags},
    io::{Errno, Result},
    param::page_size,
};

use super::Span;
use crate::memory::{Access, Mapping, sealed_file, sealed_length};

const LABEL: &str = "drainline-window";

/// Where to look for a window's file.
#[derive(Clone, Copy)]
pub struct Handle {
    pub process: u32,
    pub descriptor: u32,
}

pub struct Shared {
    head: Mapping,
    body: Mapping,
    len: usize,
    /// Only the owner keeps the file, beside the number of its process.
    file: Option<(OwnedFd, u32)>,
}

// SAFETY: the mappings are reached only through an atomic and a `Span`.
unsafe impl Sync for Shared {}

impl Shared {
    pub fn create(secret: u64, start: Option<NonNull<u8>>, len: usize) -> Result<Self> {
        let file = sealed_file(LABEL)?;
        fs::ftruncate(&file, len.max(1).checked_add(page_size()).ok_or(Errno::NOMEM)? as u64)?;
        let mut shared = Self::map(file.as_fd(), start, len)?;
        shared.mark().store(secret, Ordering::Release);
        shared.file = Some((file, std::process::id()));
        Ok(shared)
    }

    /// Maps a peer's window, if `handle` leads to it.
    pub fn attach(handle: Handle, secret: u64, len: usize) -> Option<Self> {
        let path = format!("/proc/{}/fd/{}", handle.process, handle.descriptor);
        // This names the file without opening it, and opening some kinds has effects.
        let named = fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let path = format!("/proc/thread-self/fd/{}", named.as_raw_fd());
        let name = std::fs::read_link(&path).ok()?;
        (name.to_str()? == format!("/memfd:{LABEL} (deleted)")).then_some(())?;
        let file = fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).ok()?;
        (sealed_length(file.as_fd()).ok()?.checked_sub(page_size())? >= len).then_some(())?;
        Self::map(file.as_fd(), None, len).ok().filter(|shared| shared.holds(secret))
    }

    fn map(file: BorrowedFd<'_>, start: Option<NonNull<u8>>, len: usize) -> Result<Self> {
        // The body goes first, lest the head take its address.
        let body =
            Mapping::shared_at(start, file, page_size() as u64, len.max(1), Access::ReadWrite)?;
        let head = Mapping::shared(file, 0, page_size(), Access::ReadWrite)?;
        Ok(Self { head, body, len, file: None })
    }

    #[inline]
    fn mark(&self) -> &AtomicU64 {
        // SAFETY: the page is mapped and aligned, and an atomic may be shared with anyone.
        unsafe { self.head.start().cast().as_ref() }
    }

    /// Whether this is still the window with that secret.
    #[inline]
    pub fn holds(&self, secret: u64) -> bool {
        self.mark().load(Ordering::Acquire) == secret
    }

    pub fn handle(&self) -> Option<Handle> {
        let (file, process) = self.file.as_ref()?;
        Some(Handle { process: *process, descriptor: file.as_raw_fd() as u32 })
    }

    /// The window, for use while `self` lives.
    #[inline]
    pub fn span(&self) -> Span {
        // SAFETY: the bytes are mapped for writing, the file cannot shrink, and holders keep `self` beside the span.
        unsafe { Span::new(self.body.start(), self.len) }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // A forked child leaves its parent's window open.
        if self.handle().is_some_and(|handle| handle.process == std::process::id()) {
            self.mark().store(0, Ordering::Release);
        }
    }
}
