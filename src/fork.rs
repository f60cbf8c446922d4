//! What a `fork` does to workers: the child gets none of them.
//!
//! A peer learns of our death when our socket closes, so a child must not keep one open. And a child that
//! used an inherited worker would write into its parent's rings. So a handler closes the sockets in the child
//! and ends the [`Epoch`], by which a worker knows to disown everything that it had.

use std::{
    cell::{Cell, UnsafeCell},
    collections::BTreeSet,
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd},
    sync::{Mutex, MutexGuard, Once, PoisonError},
};

static PROCESS: Mutex<Process> = Mutex::new(Process::NEW);

thread_local! {
    /// The lock, while this thread forks. Having no destructor, it can be used even by a thread that is ending.
    static HELD: Cell<ManuallyDrop<Option<MutexGuard<'static, Process>>>> =
        const { Cell::new(ManuallyDrop::new(None)) };
}

struct Process {
    epoch: Option<Epoch>,
    sockets: BTreeSet<RawFd>,
}

impl Process {
    const NEW: Self = Self { epoch: None, sockets: BTreeSet::new() };
}

/// The life of one process. A forked child's copy of its parent's has ended.
#[derive(Clone, Copy)]
pub(crate) struct Epoch(&'static HasEnded);

/// Each call on a worker reads it, and an atomic would take an instruction more.
#[derive(Default)]
struct HasEnded(UnsafeCell<u8>);

// SAFETY: only `in_child` writes it, when the process has no other thread.
unsafe impl Sync for HasEnded {}

impl Epoch {
    /// This process's. The first call installs the handlers.
    pub fn current() -> Self {
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            // SAFETY: the handlers neither unwind nor allocate.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
        *process().epoch.get_or_insert_with(|| Self(Box::leak(Box::default())))
    }

    #[inline(always)]
    pub fn has_ended(self) -> bool {
        // SAFETY: no other thread writes it.
        unsafe { self.0.0.get().read_volatile() != 0 }
    }
}

extern "C" fn before() {
    HELD.set(ManuallyDrop::new(Some(process())));
}

extern "C" fn in_parent() {
    drop(ManuallyDrop::into_inner(HELD.take()));
}

extern "C" fn in_child() {
    let Some(mut process) = ManuallyDrop::into_inner(HELD.take()) else { return };
    let inherited = ManuallyDrop::new(std::mem::replace(&mut *process, Process::NEW));
    // SAFETY: this is the only thread.
    inherited.epoch.iter().for_each(|epoch| unsafe { epoch.0.0.get().write_volatile(1) });
    // SAFETY: whatever owns these is of an epoch that has ended, and so is never used or dropped.
    inherited.sockets.iter().for_each(|&socket| unsafe { rustix::io::close(socket) });
}

fn process() -> MutexGuard<'static, Process> {
    PROCESS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A socket that is closed in a forked child. Only a worker may own one.
pub(crate) struct Socket(OwnedFd);

impl From<OwnedFd> for Socket {
    fn from(socket: OwnedFd) -> Self {
        process().sockets.insert(socket.as_raw_fd());
        Self(socket)
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        process().sockets.remove(&self.0.as_raw_fd());
    }
}
