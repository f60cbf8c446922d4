//! A window as its peers know it.

use std::{fmt, ptr::NonNull, sync::Arc};

use zerocopy::{
    FromBytes, Immutable, IntoBytes,
    little_endian::{U32, U64},
};

use super::{
    Span,
    shared::{Handle, Shared},
    span::check_bounds,
};
use crate::{
    Denial, Error, Peer, TransportKind,
    proto::window::{Aim, Location, Place},
};

#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fields {
    secret: U64,
    len: U64,
    /// It is zero if the window cannot be mapped.
    process: U32,
    descriptor: U32,
}

/// The right to access one [`Window`](super::Window). Pass it by any means, and treat it as a secret.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct WindowKey(Fields);

impl WindowKey {
    /// The length of the byte form.
    pub const LEN: usize = size_of::<Fields>();

    pub(super) fn new(secret: u64, len: usize, handle: Option<Handle>) -> Self {
        let Handle { process, descriptor } = handle.unwrap_or(Handle { process: 0, descriptor: 0 });
        Self(Fields {
            secret: secret.into(),
            len: (len as u64).into(),
            process: process.into(),
            descriptor: descriptor.into(),
        })
    }

    /// Reads the byte form. Bytes that were never a key make one that every access is denied with.
    pub fn from_bytes(bytes: [u8; Self::LEN]) -> Self {
        Self(zerocopy::transmute!(bytes))
    }

    /// The byte form.
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        zerocopy::transmute!(self.0)
    }
}

impl fmt::Debug for WindowKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WindowKey").field("len", &self.0.len.get()).finish_non_exhaustive()
    }
}

/// A peer's window, [opened](crate::Worker::open_window) by one worker. It may be dropped with accesses unfinished.
pub struct RemoteWindow {
    peer: Peer,
    secret: u64,
    len: u64,
    mapped: Option<Shared>,
    location: Location,
}

impl RemoteWindow {
    pub(crate) fn new(peer: Peer, key: &WindowKey, transport: Option<TransportKind>) -> Self {
        let is_on_this_host =
            matches!(transport, Some(TransportKind::Loopback | TransportKind::SharedMemory));
        let lacks_rdma = is_on_this_host || transport == Some(TransportKind::Ud);
        let Fields { secret, len, process, descriptor } = key.0;
        let (secret, len) = (secret.get(), len.get());
        let handle = Handle { process: process.get(), descriptor: descriptor.get() };
        let mapped = (is_on_this_host && handle.process != 0 && secret != 0)
            .then(|| Shared::attach(handle, secret, len.try_into().ok()?))
            .flatten();
        let location = if lacks_rdma { Arc::new(None.into()) } else { Location::default() };
        Self { peer, secret, len, mapped, location }
    }

    /// Whose window it is.
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The length in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the window is mapped in this process, if it is. The address is valid until this is dropped.
    pub fn mapping(&self) -> Option<NonNull<u8>> {
        self.mapped.as_ref().map(|mapped| mapped.span().start())
    }

    /// Runs `access` on the window's memory, if that is mapped.
    #[inline(always)]
    pub(crate) fn directly<T>(
        &self,
        access: impl FnOnce(Span) -> Result<T, Denial>,
    ) -> Option<Result<T, Error>> {
        let mapped = self.mapped.as_ref()?;
        let result =
            if mapped.holds(self.secret) { access(mapped.span()) } else { Err(Denial::Revoked) };
        Some(result.map_err(|denial| self.denied(denial)))
    }

    /// Where an access of `len` bytes goes, if it is in bounds. An adapter would fail the whole link for one that is not.
    pub(crate) fn aim(&self, offset: u64, len: usize) -> Result<Aim<'_>, Error> {
        check_bounds(self.len, offset, len).map_err(|denial| self.denied(denial))?;
        let place = Place { window: self.secret, offset };
        Ok(Aim { peer: self.peer, place, location: &self.location })
    }

    fn denied(&self, denial: Denial) -> Error {
        Error::Denied { peer: self.peer, denial }
    }
}

impl fmt::Debug for RemoteWindow {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteWindow")
            .field("peer", &self.peer)
            .field("len", &self.len)
            .field("is_mapped", &self.mapped.is_some())
            .finish()
    }
}
