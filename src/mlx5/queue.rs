//! The kinds of queue, each with its way into service, and the way out that they share.

use std::ops::{Deref, DerefMut};

use super::{
    Access, Adapter, AddressVector, DcAddress, Error, RcAddress, Retries, Route, SendRing,
    UdAddress, XrcAddress, XrcRoute,
};
use crate::verbs::Qp;

/// A reliable connection to one peer.
pub type Rc = SendQueue<(), kind::Connection>;
/// A reliable connection to one XRC domain, on which each request names a receiver there.
pub type Xrc = SendQueue<XrcRoute, kind::Extended>;
/// Unreliable datagrams of up to one MTU, to and from any peer.
pub type Ud = SendQueue<AddressVector, kind::Datagram>;
/// A DC initiator: reliable requests to any [`DcTarget`]. A fault with one stops it for all.
pub type Dci = SendQueue<AddressVector, kind::Initiator>;

/// What tells one kind of [`SendQueue`] from another.
pub mod kind {
    /// Marks an [`Rc`](super::Rc).
    pub struct Connection(pub(in crate::mlx5) super::RcAddress);
    /// Marks an [`Xrc`](super::Xrc).
    pub struct Extended(
        pub(in crate::mlx5) super::RcAddress,
        pub(in crate::mlx5) crate::verbs::QpNumber,
    );
    /// Marks a [`Ud`](super::Ud).
    pub struct Datagram(pub(in crate::mlx5) super::UdAddress);
    /// Marks a [`Dci`](super::Dci).
    pub struct Initiator(pub(in crate::mlx5) super::Retries);
}

/// A queue pair, used through its [`SendRing`]. See [`Rc`], [`Xrc`], [`Ud`] and [`Dci`].
///
/// Dropping one is sound at any time, and the adapter then touches no memory for it. But its
/// outstanding requests never complete, and a message that was arriving may take its receive
/// buffer with it. To lose neither, call [`stop`](Self::stop), and poll until
/// [`is_drained`](Self::is_drained).
pub struct SendQueue<R, K> {
    pub(super) ring: SendRing<R>,
    pub(super) kind: K,
    pub(super) qp: std::rc::Rc<DomainQp>,
    /// On XRC a second queue pair receives.
    pub(super) target: Option<Box<Qp>>,
}

/// A queue pair in an adapter's thread domain, which must outlive it.
pub(super) struct DomainQp {
    pub(super) verbs: Qp,
    pub(super) _adapter: Adapter,
}

impl<R: Route, K> SendQueue<R, K> {
    /// Stops sending and receiving. Each outstanding request completes, as flushed if need be.
    pub fn stop(&mut self) -> Result<(), Error> {
        self.qp.verbs.fail()?;
        self.target.iter().try_for_each(|target| target.fail())?;
        // Requests that succeeded unsignalled have no completion of their own. If the ring is too
        // full for the no-op that stands for them, `is_drained` posts it.
        _ = self.ring.request_completion();
        Ok(())
    }

    /// Whether a stopped queue has completed every request, and every receive that it began.
    /// Those receives may still be waiting in the [`Receiver`](super::Receiver).
    pub fn is_drained(&mut self) -> bool {
        self.ring.request_completion().is_ok()
            && self.ring.outstanding() == 0
            && self.qp.verbs.receives_are_done()
            && self.target.as_ref().is_none_or(|target| target.receives_are_done_or_overdue())
    }
}

impl<R, K> Deref for SendQueue<R, K> {
    type Target = SendRing<R>;

    #[inline(always)]
    fn deref(&self) -> &SendRing<R> {
        &self.ring
    }
}

impl<R, K> DerefMut for SendQueue<R, K> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut SendRing<R> {
        &mut self.ring
    }
}

impl Rc {
    /// What the peer needs for its [`connect`](Self::connect).
    pub fn address(&self) -> RcAddress {
        self.kind.0
    }

    /// Connects to `peer`, which may then do what `access` allows to memory whose keys it knows.
    /// Post nothing before this. What is sent before the peer connects too uses up retries.
    pub fn connect(
        &mut self,
        peer: &RcAddress,
        access: Access,
        retries: Retries,
    ) -> Result<(), Error> {
        self.qp.verbs.start_rc(&self.kind.0, peer, access, retries)
    }
}

impl Xrc {
    /// What the peer needs for its [`connect`](Self::connect).
    pub fn address(&self) -> XrcAddress {
        XrcAddress { initiator: self.kind.0, target: self.kind.1 }
    }

    /// Connects both directions to `peer`, as [`Rc::connect`] does.
    pub fn connect(
        &mut self,
        peer: &XrcAddress,
        access: Access,
        retries: Retries,
    ) -> Result<(), Error> {
        let target = self.target.as_ref().expect("an XRC connection is made with its target");
        self.qp.verbs.start_xrc(target, (&self.kind.0, peer), access, retries)
    }
}

impl Ud {
    /// What a peer needs in order to send to this queue.
    pub fn address(&self) -> UdAddress {
        self.kind.0
    }
}

impl Dci {
    /// Puts a failed or stopped initiator back into service. What is outstanding is forgotten.
    /// Its old completions could be taken for those of new requests, so either drain it first, or
    /// empty the completion queue before posting again.
    pub fn reset(&mut self) -> Result<(), Error> {
        self.qp.verbs.reset()?;
        self.ring.restart();
        self.qp.verbs.start_initiator(self.kind.0)
    }
}

/// Receives from any [`Dci`] that knows its address, with no connection.
pub struct DcTarget {
    pub(super) address: DcAddress,
    pub(super) _qp: Qp,
}

impl DcTarget {
    /// What a peer needs in order to reach this target.
    pub fn address(&self) -> DcAddress {
        self.address
    }
}
