//! Raw access to the rings of an mlx5 adapter (ConnectX-4 and later), with no tag layer.
//!
//! libmlx5 creates the queues. From then on this module writes work requests, rings doorbells and
//! parses completions itself: posting and polling make no library call, allocation or lock.
//!
//! - An [`Adapter`] makes everything else, and ties it to one thread.
//! - A [`SendQueue`] takes [`Work`]. It is a reliable connection ([`Rc`] or [`Xrc`]), a datagram
//!   queue ([`Ud`]) or a DC initiator ([`Dci`]), and reports to a [`CompletionQueue`].
//! - A [`Receiver`] owns the buffers that messages land in, from any number of connections,
//!   datagram queues and [`DcTarget`]s, or else from the connections of one [`XrcDomain`].
//! - A [`Buffer`] is registered memory. Only registering memory of your own is `unsafe`.
//!
//! ```no_run
//! use drainline::mlx5::{Access, Adapter, CqeSize, Payload, Retries, Work};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let adapter = Adapter::open(&Default::default())?;
//! let completions = adapter.completion_queue(256, CqeSize::Bytes64)?;
//! let mut receiver = adapter.receiver(64, 4096, CqeSize::Bytes128)?;
//! let mut queue = adapter.rc(256, &completions, &receiver)?;
//! queue.connect(&queue.address(), Access::empty(), Retries::default())?; // to itself
//!
//! queue.submit(&(), Work::send(Payload::inline(b"hello")))?;
//! loop {
//!     if let Some(arrival) = receiver.poll() {
//!         assert_eq!(arrival.message?.bytes, b"hello");
//!         break;
//!     }
//! }
//! # Ok(()) }
//! ```

mod adapter;
mod barrier;
mod cq;
mod cqe;
mod doorbell;
mod queue;
mod receiver;
mod route;
mod send_ring;
mod srq;
#[cfg(test)]
mod tests;
mod work;

pub use adapter::Adapter;
pub use cq::{CompletionQueue, CqeSize};
pub use cqe::{Completion, Cqe, Fault, Outcome, Placement, Receipt};
pub use queue::{DcTarget, Dci, Rc, SendQueue, Ud, Xrc, kind};
pub use receiver::{Arrival, Message, Receiver};
pub use route::{AddressVector, DcAddress, Route, UdAddress, XrcRoute};
pub use send_ring::{Position, PostError, SavedRequest, SendRing};
pub use work::{Payload, Work};

pub use crate::verbs::{
    Access, Buffer, DeviceOptions, Error, LocalSlice, PortAddress, QpNumber, RcAddress,
    Registration, RemoteAddress, Retries, XrcAddress, XrcDomain,
};
