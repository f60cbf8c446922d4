//! What a request says about its destination: nothing on a connection, a receiver on XRC, and an
//! address vector on queues that serve many peers.

use drainline_mlx5dv_sys::{MLX5_EXTENDED_UD_AV, mlx5_wqe_av};

use super::{PortAddress, QpNumber};

/// The segments that follow a request's control segment to name its destination.
pub trait Route: Copy + sealed::Segments {}

mod sealed {
    /// Implemented only by types whose bytes are a whole number of segments, ready for the ring.
    pub trait Segments {}
}

impl sealed::Segments for () {}
impl Route for () {}

impl sealed::Segments for AddressVector {}
impl Route for AddressVector {}

impl sealed::Segments for XrcRoute {}
impl Route for XrcRoute {}

/// A receiver in the domain at the far end of an [`Xrc`](super::Xrc). A read, write or atomic names one too, and
/// reaches the memory that was registered on that receiver's adapter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct XrcRoute {
    /// Big-endian.
    receiver: u32,
    reserved: [u32; 3],
}

impl XrcRoute {
    /// The route to the receiver with this [`number`](Self::number), if that has 24 bits.
    pub fn new(number: u32) -> Option<Self> {
        (number >> 24 == 0).then_some(Self { receiver: number.to_be(), reserved: [0; 3] })
    }

    /// The form to send to a peer.
    pub fn number(self) -> u32 {
        u32::from_be(self.receiver)
    }
}

/// Where a datagram queue receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UdAddress {
    /// Its port.
    pub port: PortAddress,
    /// Its queue pair.
    pub qp: QpNumber,
    /// The key without which datagrams are dropped. The top bit is clear.
    pub key: u32,
}

/// Where a DC target receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DcAddress {
    /// Its port.
    pub port: PortAddress,
    /// Its number.
    pub target: QpNumber,
    /// The key without which initiators are refused.
    pub key: u64,
}

/// A resolved destination, from [`Adapter::ud_route`](super::Adapter::ud_route) or
/// [`Adapter::dc_route`](super::Adapter::dc_route). It is 48 plain bytes, and holds no resource.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct AddressVector(mlx5_wqe_av);

impl AddressVector {
    pub(super) fn new(path: mlx5_wqe_av, queue: QpNumber, key: u64) -> Self {
        // The short form, without the flag, needs a capability that only DEVX can read.
        let dqp_dct = (MLX5_EXTENDED_UD_AV | queue.get()).to_be();
        Self(mlx5_wqe_av { key: key.to_be(), dqp_dct, ..path })
    }

    /// The route to a DC target on the same port, with no call to the kernel.
    pub fn to_target(self, peer: &DcAddress) -> Self {
        Self::new(self.0, peer.target, peer.key)
    }

    /// The route to a datagram queue on the same port, with no call to the kernel.
    pub fn to_datagrams(self, peer: &UdAddress) -> Self {
        Self::new(self.0, peer.qp, u64::from(peer.key) << 32)
    }
}
