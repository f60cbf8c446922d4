//! Ways to start cache lines on their way before they are needed. No hint can fault, whatever the address.

use std::{arch::asm, ptr};

/// The size of a cache line.
pub(crate) const LINE: usize = 64;

/// Asks for the line at `address`, to be read.
#[inline(always)]
pub(crate) fn for_reading(address: *const u8) {
    // SAFETY: a prefetch has no effect that the program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetcht0 [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
}

/// Asks for the line at `address`, to be written.
#[inline(always)]
pub(crate) fn for_writing(address: *const u8) {
    // SAFETY: a prefetch has no effect that the program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
}

/// A run of lines to ask for. Nothing is ever read through it, so it may outlive the memory.
#[derive(Clone, Copy, Default)]
pub(crate) struct Lines {
    start: usize,
    len: usize,
}

impl Lines {
    /// Those of the `len` bytes at `start`, where a line begins.
    #[inline(always)]
    pub(crate) fn new(start: *const u8, len: usize) -> Self {
        Self { start: start.addr(), len }
    }

    /// Calls one of the hints for each.
    #[inline(always)]
    pub(crate) fn each(self, hint: fn(*const u8)) {
        let mut at = 0;
        while at < self.len {
            hint(ptr::without_provenance(self.start + at));
            at += LINE;
        }
    }
}

/// Takes the lines of `len` bytes for this core, by zeroing them in a way that fetches nothing. Between cores
/// that share no cache, that is several times as quick as asking for each.
///
/// # Safety
/// The bytes at `start` must be writable.
#[inline]
pub(crate) unsafe fn claim(start: *mut u8, len: usize) {
    // SAFETY: the caller has promised it, and the direction flag is clear in Rust code.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "rep stosb",
            inout("rcx") len => _,
            inout("rdi") start => _,
            in("al") 0_u8,
            options(nostack, preserves_flags),
        );
        // The C library zeroes whole lines with the instruction that is made for it.
        #[cfg(target_arch = "aarch64")]
        start.write_bytes(0, len);
    }
}
