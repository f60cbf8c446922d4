//! The floor: how long one cache line takes to reach the other processor, with no library in the way.

use std::{
    fs::File,
    sync::atomic::{AtomicU64, Ordering},
    time::Instant,
};

use anyhow::Result;
use memmap2::MmapRaw;

/// The two lines are far enough apart that no prefetcher pairs them.
const SPACING: usize = 4096 + 1024;
pub const FILE_LEN: u64 = 2 * SPACING as u64;

const BATCHES: usize = 15;
const ROUND_TRIPS: u32 = 100;

/// One rank's end of the ping-pong.
pub struct Floor {
    memory: MmapRaw,
    trips: u64,
}

impl Floor {
    pub fn new(file: &File) -> Result<Self> {
        Ok(Self {
            memory: memmap2::MmapOptions::new().len(FILE_LEN as usize).map_raw(file)?,
            trips: 0,
        })
    }

    /// The nanoseconds of a one-way trip, from the median batch. Ranks 0 and 1 call it together.
    pub fn measure(&mut self, leads: bool) -> f64 {
        let line = |index: bool| {
            // SAFETY: the word is aligned and within the mapping, and both processes use it only atomically.
            unsafe {
                AtomicU64::from_ptr(
                    self.memory.as_mut_ptr().add(SPACING * usize::from(index)).cast(),
                )
            }
        };
        let (ours, theirs) = (line(leads), line(!leads));
        let mut batches = [(); BATCHES].map(|()| {
            let start = Instant::now();
            for trip in self.trips + 1..=self.trips + u64::from(ROUND_TRIPS) {
                if leads {
                    ours.store(trip, Ordering::Release);
                }
                while theirs.load(Ordering::Acquire) < trip {}
                if !leads {
                    ours.store(trip, Ordering::Release);
                }
            }
            self.trips += u64::from(ROUND_TRIPS);
            start.elapsed()
        });
        batches.sort();
        batches[BATCHES / 2].as_nanos() as f64 / f64::from(2 * ROUND_TRIPS)
    }
}
