//! The control path of an RDMA device, through libibverbs: ports, memory and queue states.
//!
//! Nothing here is particular to one vendor, and only `provider` is on the path of a message. Every object
//! keeps alive those that it was made from, so they may be dropped in any order. They share their
//! [`Device`] without locks, and so stay on one thread.

mod address;
mod device;
mod error;
mod gid;
mod handle;
mod memory;
mod port;
mod provider;
mod queue;
mod xrc;

pub(crate) use address::AddressHandle;
pub use address::{Mtu, PortAddress, QpNumber};
pub use device::{Device, DeviceOptions, ports};
pub use error::Error;
pub use gid::{Gid, GidKind};
pub(crate) use handle::{Handle, check};
pub(crate) use memory::Pinning;
pub use memory::{Access, Buffer, LocalSlice, Registration, RemoteAddress};
pub use port::{LinkLayer, Port};
pub(crate) use provider::{
    Data, Operation, Polled, Prepared, ProviderQueue, ProviderReceiver, REPOSTED_SHARE, Status,
    Turn,
};
pub(crate) use queue::{Cq, Qp, QpParts, Srq};
pub use queue::{RcAddress, Retries};
pub use xrc::{XrcAddress, XrcDomain};
