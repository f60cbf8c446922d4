//! A worker's side of a set of windows: making its peers' accesses, and opening windows to its adapter.

use hashbrown::{HashMap, hash_map::Entry};

use super::{Span, Windows};
use crate::{
    Denial, Update,
    memory::{Bytes, Memory},
    proto::{
        Remote,
        window::{Host, Place},
    },
    verbs::{Access, Device, Pinning, Registration},
};

/// What a set knows of a worker that serves it.
#[derive(Default)]
pub(super) struct Server {
    /// How many [`Served`] stand for it. There are two while a set replaces itself, which must not end the
    /// registrations that peers are using.
    holders: usize,
    /// By the window's secret.
    registrations: HashMap<u64, (Remote, Pinning)>,
}

impl Server {
    pub fn deregister(&mut self, window: u64) {
        self.registrations.remove(&window);
    }
}

/// A set of windows, as one worker serves it.
pub(crate) struct Served {
    windows: Windows,
    worker: u64,
    device: Option<Device>,
}

impl Served {
    pub fn new(windows: &Windows, worker: u64, device: Option<Device>) -> Self {
        windows.write().servers.entry(worker).or_default().holders += 1;
        Self { windows: windows.clone(), worker, device }
    }

    fn with<T>(
        &self,
        place: Place,
        access: impl FnOnce(Span, u64) -> Result<T, Denial>,
    ) -> Result<T, Denial> {
        let set = self.windows.read();
        access(*set.spans.get(&place.window).ok_or(Denial::Revoked)?, place.offset)
    }
}

impl Host<Memory> for Served {
    fn write(&self, place: Place, bytes: Bytes<'_>) -> Result<(), Denial> {
        self.with(place, |span, offset| span.write(offset, bytes))
    }

    fn read(&self, place: Place, out: &mut [u8]) -> Result<(), Denial> {
        self.with(place, |span, offset| span.read(offset, out))
    }

    fn update(&self, place: Place, update: Update) -> Result<u64, Denial> {
        self.with(place, |span, offset| span.update(offset, update))
    }

    fn locate(&self, window: u64) -> Option<Remote> {
        let (device, mut set) = (self.device.as_ref()?, self.windows.write());
        let span = *set.spans.get(&window)?;
        let registrations = &mut set.servers.get_mut(&self.worker)?.registrations;
        if let Some(&(remote, _)) = registrations.get(&window) {
            return Some(remote);
        }
        let access = Access::REMOTE_READ | Access::REMOTE_WRITE;
        // SAFETY: the registration goes when the window does, or in `drop` below while we still hold the device.
        let (start, pinning) = unsafe {
            let registration = Registration::new(device, span.start().as_ptr(), span.len(), access)
                .inspect_err(|error| {
                    log::warn!("{error}; the worker will serve this window itself")
                })
                .ok()?;
            (registration.remote(0), registration.into_pinning())
        };
        let remote = Remote { address: start.address, key: start.key, durable: false };
        registrations.insert(window, (remote, pinning));
        Some(remote)
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        if let Entry::Occupied(mut server) = self.windows.write().servers.entry(self.worker) {
            server.get_mut().holders -= 1;
            if server.get().holders == 0 {
                server.remove();
            }
        }
    }
}
