//! The rings on plain memory, with the test as the adapter.
//!
//! Offsets and codes are written out here as numbers, apart from the driver's own layouts.

mod receive;
mod send;

use super::doorbell::Record;

/// Zeroed memory, aligned as a doorbell register is, that a ring and a test both point into.
struct Memory(*mut [Page]);

#[derive(Clone, Copy)]
#[repr(C, align(512))]
struct Page([u8; 512]);

impl Memory {
    fn new(len: usize) -> Self {
        Self(Box::into_raw(vec![Page([0; 512]); len.div_ceil(512)].into_boxed_slice()))
    }

    fn start(&self) -> *mut u8 {
        self.0.cast()
    }

    fn read(&self, at: usize, len: usize) -> Vec<u8> {
        assert!(at + len <= self.0.len() * 512);
        // SAFETY: the range was just checked.
        unsafe { std::slice::from_raw_parts(self.start().add(at), len) }.to_vec()
    }

    fn write(&self, at: usize, bytes: &[u8]) {
        assert!(at + bytes.len() <= self.0.len() * 512);
        // SAFETY: the range was just checked.
        unsafe { self.start().add(at).copy_from(bytes.as_ptr(), bytes.len()) };
    }

    /// The first word as a record. Each test keeps the memory as long as the ring.
    fn record(&self) -> Record {
        // SAFETY: as just said.
        unsafe { Record::new(self.start().cast()) }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        // SAFETY: the pointer is from `Box::into_raw`.
        drop(unsafe { Box::from_raw(self.0) });
    }
}

fn big_endian(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0, |sum, &byte| sum << 8 | u64::from(byte))
}

fn pattern(len: usize, seed: usize) -> Vec<u8> {
    (0..len).map(|i| (i * 7 + seed) as u8 | 1).collect()
}
