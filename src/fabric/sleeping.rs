//! Putting all of a worker's transports to sleep together.

use std::{os::fd::BorrowedFd, time::Duration};

use super::Fabric;
use crate::{nic::Nic, shm::SharedMemory, waker::Waker};

impl Fabric {
    /// What becomes readable when a sleeping worker has work.
    pub fn wake_sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.shared_memory
            .iter()
            .map(SharedMemory::wake_source)
            .chain(self.nic.iter().map(Nic::wake_fd))
    }

    /// A number that changes while a transfer is getting anywhere.
    pub fn activity(&self) -> u64 {
        self.shared_memory.as_ref().map_or(0, SharedMemory::activity)
    }

    /// Has the next tick take in whatever made a source readable.
    pub fn clear_wakes(&mut self) {
        self.shared_memory.iter_mut().for_each(SharedMemory::look_at_next_tick);
        self.nic.iter_mut().for_each(Nic::woke);
    }

    /// Asks to be woken, and returns the time by which to wake regardless. A poll must follow.
    pub fn begin_nap(&mut self, now: Duration, waker: Option<&Waker>) -> Duration {
        let nic = self.nic.as_ref().and_then(Nic::next_timer);
        let shared_memory =
            self.shared_memory.as_mut().and_then(|transport| transport.begin_nap(now, waker));
        shared_memory.into_iter().chain(nic).min().unwrap_or(Duration::MAX)
    }

    /// Whether that poll has left work that no source will announce.
    pub fn is_restless(&mut self) -> bool {
        !self.loopback.is_idle() || self.nic.as_mut().is_some_and(|nic| !nic.arm())
    }

    pub fn end_nap(&mut self) {
        self.shared_memory.iter_mut().for_each(SharedMemory::end_nap);
    }
}
