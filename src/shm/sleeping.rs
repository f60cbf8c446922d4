//! Letting the worker sleep: each peer is asked to send a byte when it has news, which makes one descriptor readable.

use std::{
    os::fd::{AsFd, BorrowedFd},
    time::Duration,
};

use super::{SharedMemory, ring::Nap};
use crate::waker::Waker;

/// The length of a link's first nap, during which its peer may not yet know to wake us.
const FIRST_NAP: Duration = Duration::from_millis(1);

impl SharedMemory {
    /// What becomes readable when a sleeping worker has work.
    pub fn wake_source(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }

    /// A number that changes whenever a frame is read or a long one pushed, or a link begins or ends.
    pub fn activity(&self) -> u64 {
        self.activity
    }

    /// Has the next tick take in whatever made [`wake_source`](Self::wake_source) readable.
    pub fn look_at_next_tick(&mut self) {
        self.rounds.look_due = true;
    }

    /// Asks every peer to wake us, and returns the time by which to wake regardless. A poll must follow, and the worker
    /// may sleep if that leaves [`activity`](Self::activity) as it was.
    pub fn begin_nap(&mut self, now: Duration, waker: Option<&Waker>) -> Option<Duration> {
        self.rounds.has_napped = true;
        self.lender.wake_on_return(waker.cloned());
        let polled = self.links.iter_mut().filter(|(_, link)| link.is_open());
        let is_first = polled.fold(false, |is_first, (_, link)| link.begin_nap() | is_first);
        Nap::settle();
        self.roster.warm_all_ready();
        self.redials
            .iter()
            .map(|redial| redial.next)
            .chain(is_first.then_some(now + FIRST_NAP))
            .min()
    }

    /// Spares the busy peers a system call. An idle one makes at most one in vain.
    pub fn end_nap(&mut self) {
        self.lender.wake_on_return(None);
        self.roster.hot_links().for_each(|id| self.links[id as usize].end_nap());
    }
}
