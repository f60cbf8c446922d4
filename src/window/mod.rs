//! Windows: memory that peers read, write and update with no matching call on this side.
//!
//! A [`Windows`] set belongs to no worker, so several on any threads can serve it. Every access that one of them makes
//! holds the set's lock, and every registration with an adapter lives in the set. So once a window has left it,
//! no worker and no adapter touches that memory again.

mod remote;
mod served;
mod shared;
mod span;

use std::{
    fmt,
    ptr::NonNull,
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use hashbrown::HashMap;
use rustix::rand::{GetRandomFlags, getrandom};

pub use remote::{RemoteWindow, WindowKey};
pub(crate) use served::Served;
use served::Server;
use shared::Shared;
pub(crate) use span::Span;

use crate::{Denial, SetupError, Update};

#[derive(Default)]
struct Set {
    /// By the window's secret.
    spans: HashMap<u64, Span>,
    /// By the worker's name.
    servers: HashMap<u64, Server>,
}

/// A set of windows, which the workers that [serve](crate::Worker::serve) it open to their peers.
///
/// Clones share the set, and it can be used from any thread.
///
/// ```
/// use std::time::Duration;
/// use drainline::{Atomic, Windows, Worker};
///
/// # fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let (mut origin, mut target, windows) = (Worker::new()?, Worker::new()?, Windows::new());
/// target.serve(&windows);
/// let window = windows.allocate(4096)?;
///
/// let peer = origin.connect(&target.address())?;
/// let remote = origin.open_window(peer, &window.key())?;
/// origin.try_put(&remote, 8, b"hello")?;
/// let counted = origin.post_update(&remote, 0, Atomic::Add(1u64));
/// origin.flush(peer, Duration::from_secs(5))?;
/// assert_eq!(origin.test(counted).map(|updated| updated.result()), Some(Ok(0)));
///
/// let mut bytes = [0; 5];
/// window.read_at(8, &mut bytes)?;
/// assert_eq!(&bytes, b"hello");
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Default)]
pub struct Windows(Arc<RwLock<Set>>);

impl Windows {
    /// An empty set.
    pub fn new() -> Self {
        Self::default()
    }

    /// A window of `len` new zeroed bytes, aligned to a page. Peers on this host map it, and then need nothing of a
    /// worker. It holds one file descriptor.
    pub fn allocate(&self, len: usize) -> Result<Window, SetupError> {
        self.add_shared(None, len)
    }

    /// As [`allocate`](Self::allocate), at an address that is aligned to a page and has nothing mapped at it.
    pub fn allocate_at(&self, start: NonNull<u8>, len: usize) -> Result<Window, SetupError> {
        self.add_shared(Some(start), len)
    }

    /// A window over the caller's own memory. Peers on this host cannot map it, so their accesses take effect
    /// when a worker that serves it is polled.
    ///
    /// # Safety
    /// The `len` bytes at `start` must be initialised, readable and writable until the window is dropped. No
    /// reference to any of them may be live while a peer could be accessing it.
    pub unsafe fn expose(&self, start: NonNull<u8>, len: usize) -> Result<Window, SetupError> {
        // SAFETY: the caller has promised that, and dropping the window ends every use of the span.
        Ok(self.add(new_secret()?, unsafe { Span::new(start, len) }, None))
    }

    fn add_shared(&self, start: Option<NonNull<u8>>, len: usize) -> Result<Window, SetupError> {
        let secret = new_secret()?;
        let shared = Shared::create(secret, start, len)
            .map_err(|errno| SetupError::Allocation { bytes: len, source: errno.into() })?;
        Ok(self.add(secret, shared.span(), Some(shared)))
    }

    fn add(&self, secret: u64, span: Span, shared: Option<Shared>) -> Window {
        self.write().spans.insert(secret, span);
        Window { set: self.clone(), secret, span, shared }
    }

    fn read(&self) -> RwLockReadGuard<'_, Set> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Set> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

fn new_secret() -> Result<u64, SetupError> {
    let mut bytes = [0; 8];
    getrandom(&mut bytes, GetRandomFlags::empty())
        .map_err(SetupError::system("get random numbers"))?;
    // Zero marks a shared window that has been revoked.
    Ok(u64::from_le_bytes(bytes).max(1))
}

impl fmt::Debug for Windows {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Windows").field("len", &self.read().spans.len()).finish()
    }
}

/// Memory that is open to every peer that holds its [key](Self::key). Dropping it revokes the key.
///
/// Peers may change it at any moment, so it is read and written by copy.
pub struct Window {
    set: Windows,
    secret: u64,
    span: Span,
    shared: Option<Shared>,
}

impl Window {
    /// What a peer needs in order to [open](crate::Worker::open_window) it.
    pub fn key(&self) -> WindowKey {
        WindowKey::new(self.secret, self.len(), self.shared.as_ref().and_then(Shared::handle))
    }

    /// The length in bytes.
    pub fn len(&self) -> usize {
        self.span.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The address of the first byte.
    pub fn as_ptr(&self) -> *mut u8 {
        self.span.start().as_ptr()
    }

    /// Fills `out` with the bytes from `offset` on.
    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<(), Denial> {
        self.span.read(offset, out)
    }

    /// Stores `bytes` from `offset` on.
    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<(), Denial> {
        self.span.write(offset, bytes.into())
    }

    /// Updates the word at `offset`, atomically with respect to every peer's updates, and returns it as it was.
    pub fn update(&self, offset: u64, update: impl Into<Update>) -> Result<u64, Denial> {
        self.span.update(offset, update.into())
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        // Under the lock, so that no worker closes its adapter with a registration still on it.
        let mut set = self.set.write();
        set.spans.remove(&self.secret);
        set.servers.values_mut().for_each(|server| server.deregister(self.secret));
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window").field("len", &self.len()).finish_non_exhaustive()
    }
}
