//! Waking a worker from another thread.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Acquire, Relaxed, Release},
        },
    },
};

use rustix::event::{EventfdFlags, eventfd};

#[derive(Debug)]
struct Shared {
    is_woken: AtomicBool,
    event: OwnedFd,
}

/// Ends a worker's sleep. It can be cloned, sent to any thread, and used after the worker has gone.
#[derive(Clone, Debug)]
pub struct Waker(Arc<Shared>);

impl Waker {
    pub(crate) fn new() -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self(Arc::new(Shared { is_woken: AtomicBool::new(false), event })))
    }

    /// Makes the worker's current or next [`wait_any`](crate::Worker::wait_any) return, or its descriptor
    /// readable, and has any other wait check its condition again. It is safe in a signal handler.
    pub fn wake(&self) {
        self.0.is_woken.store(true, Release);
        self.stir();
    }

    /// Ends a sleep without making any wait return.
    pub(crate) fn stir(&self) {
        // It fails only when the counter is full, and so readable.
        let _ = rustix::io::write(&self.0.event, &1_u64.to_ne_bytes());
    }

    /// Whether [`wake`](Self::wake) has been called since this last said so.
    #[inline]
    pub(crate) fn take(&self) -> bool {
        self.0.is_woken.load(Relaxed) && self.0.is_woken.swap(false, Acquire)
    }

    pub(crate) fn source(&self) -> BorrowedFd<'_> {
        self.0.event.as_fd()
    }

    /// Makes [`source`](Self::source) no longer readable.
    pub(crate) fn drain(&self) {
        let _ = rustix::io::read(&self.0.event, &mut [0; 8]);
    }
}
