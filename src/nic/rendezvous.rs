//! Registering the memory of large payloads, and exposing a send buffer for a peer to read.
//!
//! A pool's region is registered once. Other memory is registered for one transfer and never cached, so no
//! registration can be stale. Where there is no registration the payload comes in frames instead.

use std::{
    cell::RefCell,
    rc::{Rc, Weak},
};

use slab::Slab;

use super::link::Links;
use crate::{
    memory::{Memory, Origin},
    mlx5::{Access, Registration, RemoteAddress},
    proto::{Exposure, Remote},
    verbs::Device,
};

/// Below this, copying twice is cheaper than the two system calls of a registration.
const WORTH_REGISTERING: usize = 256 << 10;
/// Registered memory, and where a buffer lies in it.
pub(super) struct Pinned {
    pub registration: Rc<Registration>,
    pub offset: usize,
}

/// The registration of a pool's region. The region owns this, and we can empty it.
type Cached = RefCell<Option<Rc<Registration>>>;

struct Exposed {
    link: usize,
    pinned: Option<Pinned>,
    /// The original of a buffer that was given back as a copy. It drops after its registration.
    kept: Option<Memory>,
}

#[derive(Default)]
pub(super) struct Exposures {
    open: Slab<Exposed>,
    cached: Vec<Weak<Cached>>,
    /// Blocks whose region's key is known to a DC peer that may yet read them. They are never used again.
    quarantine: Vec<Memory>,
}

impl Exposures {
    /// Registers the first `length` bytes of `buffer`, if that is allowed, worthwhile and possible.
    pub fn pin(
        &mut self,
        device: &Device,
        buffer: &Memory,
        length: usize,
        access: Access,
    ) -> Option<Pinned> {
        match buffer.origin() {
            Origin::Borrowed | Origin::Lent { .. } => return None,
            Origin::Pooled { .. } | Origin::Heap | Origin::Raw => {}
        }
        self.pin_region(device, buffer, access).or_else(|| {
            (length >= WORTH_REGISTERING).then_some(())?;
            // SAFETY: whoever keeps the result keeps `buffer` too, or drops the result first, and a buffer
            // that is being pulled into is lent to nobody.
            let registration =
                unsafe { Registration::new(device, buffer.start().as_ptr(), length, access) };
            let registration = registration.inspect_err(|error| log::debug!("{error}")).ok()?;
            Some(Pinned { registration: Rc::new(registration), offset: 0 })
        })
    }

    fn pin_region(&mut self, device: &Device, buffer: &Memory, access: Access) -> Option<Pinned> {
        let Origin::Pooled { pool, .. } = buffer.origin() else { return None };
        // Unexpected messages of all peers lie in the private pool, so no peer gets a key to that.
        let mut granted = Access::LOCAL_WRITE;
        granted.set(Access::REMOTE_READ, pool.arena().is_some());
        let region = buffer.region(pool).filter(|_| granted.contains(access))?;
        let (start, length) = (region.backed().cast::<u8>(), region.backed().len());
        let cached = region.registration().get_or_init(|| Rc::new(Cached::default()));
        let cached = cached.clone().downcast::<Cached>().ok()?;
        if cached.borrow().is_none() {
            // SAFETY: the region drops its registration before its pages change, and only our own reads
            // write through it, each to a block that is lent to nobody.
            let new = unsafe { Registration::new(device, start.as_ptr(), length, granted) };
            cached.replace(Some(Rc::new(new.ok()?)));
            self.cached.retain(|other| other.strong_count() > 0);
            self.cached.push(Rc::downgrade(&cached));
        }
        let registration = cached.borrow().clone()?;
        let offset = buffer.start().addr().get() - start.addr().get();
        // The buffer may be from the pool of another worker.
        registration.is_on(device).then_some(Pinned { registration, offset })
    }

    /// Ends the pool registrations that no transfer is using, and says whether there were any.
    pub fn evict(&mut self) -> bool {
        let before = self.cached.len();
        self.cached.retain(|cached| {
            cached.upgrade().is_some_and(|cached| {
                cached
                    .borrow_mut()
                    .take_if(|registration| Rc::strong_count(registration) == 1)
                    .is_none()
            })
        });
        self.cached.len() < before
    }

    pub fn end(&mut self, exposure: Exposure) {
        self.open.try_remove(exposure.token as usize);
    }

    pub fn end_all(&mut self, link: usize, peer_may_read: bool) {
        self.open.retain(|_, exposed| {
            let key_lives_on =
                exposed.pinned.as_ref().is_some_and(|p| Rc::strong_count(&p.registration) > 1);
            if exposed.link == link && peer_may_read && key_lives_on {
                self.quarantine.extend(exposed.kept.take());
            }
            exposed.link != link
        });
    }
}

impl Links {
    pub fn expose(&mut self, index: usize, buffer: &Memory) -> Option<Exposure> {
        // Memory is not pinned for a link that cannot use it.
        Some(&self.table[index]).filter(|link| link.is_live() && link.datagrams().is_none())?;
        let pinned = self.exposures.pin(&self.device, buffer, buffer.len(), Access::REMOTE_READ)?;
        let RemoteAddress { address, key } = pinned.registration.remote(pinned.offset);
        let exposed = Exposed { link: index, pinned: Some(pinned), kept: None };
        let token = self.exposures.open.insert(exposed) as u32;
        Some(Exposure { remote: Remote { address, key, durable: false }, token })
    }

    /// A read with a dead key fails the whole link, so a buffer is swapped for a copy where it can be.
    pub fn retract(&mut self, index: usize, exposure: Exposure, buffer: &mut Memory) {
        let Some(exposed) = self.exposures.open.get_mut(exposure.token as usize) else { return };
        let link = &self.table[index];
        let key_is_shared = matches!(buffer.origin(), Origin::Pooled { .. });
        let swap = match buffer.origin() {
            Origin::Raw => false,
            _ => link.is_live() || (key_is_shared && link.peer_may_read),
        };
        if swap {
            exposed.kept = Some(std::mem::replace(buffer, buffer.duplicate(&self.store)));
        } else {
            exposed.pinned = None;
        }
    }
}
