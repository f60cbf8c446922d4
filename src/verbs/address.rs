//! How one port names another, and the path between them.

use std::fmt;

use drainline_rdma_core_sys as sys;

use super::{Device, Error, Gid, Handle};

/// The 24-bit number of a queue pair or DC target, unique on its device.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct QpNumber(u32);

impl QpNumber {
    /// The number in the low 24 bits of `word`.
    #[inline]
    pub const fn new(word: u32) -> Self {
        Self(word & 0xff_ffff)
    }

    /// A number that the provider library has given, and which so has no other bits.
    #[inline(always)]
    pub(super) const fn given(number: u32) -> Self {
        Self(number)
    }

    /// The number as an integer.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }
}

impl fmt::Display for QpNumber {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#x}", self.0)
    }
}

/// The most payload in one packet: a power of two from 256 to 4,096 bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Mtu(u8);

impl Mtu {
    pub(super) fn from_code(code: u32) -> Option<Self> {
        (sys::IBV_MTU_256..=sys::IBV_MTU_4096).contains(&code).then_some(Self(code as u8))
    }

    pub(super) fn code(self) -> u32 {
        self.0.into()
    }

    /// The size in bytes.
    pub fn bytes(self) -> usize {
        128 << self.0
    }
}

/// What is needed to reach a port, on InfiniBand or RoCE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PortAddress {
    /// The port's GID.
    pub gid: Gid,
    /// Its local identifier on InfiniBand, and zero on RoCE.
    pub lid: u16,
    /// Its active MTU.
    pub mtu: Mtu,
    /// Whether its packets need a global route header even within a subnet.
    pub global: bool,
}

impl PortAddress {
    /// The length of the encoded form.
    pub const LEN: usize = 20;

    /// A form to send to another host.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..16].copy_from_slice(&self.gid.0);
        bytes[16..18].copy_from_slice(&self.lid.to_le_bytes());
        bytes[18] = self.mtu.0;
        bytes[19] = self.global.into();
        bytes
    }

    /// Reads what [`to_bytes`](Self::to_bytes) wrote, and refuses anything else.
    pub fn from_bytes(bytes: &[u8; Self::LEN]) -> Option<Self> {
        let [gid @ .., low, high, mtu, global @ (0 | 1)] = *bytes else { return None };
        Some(Self {
            gid: Gid(gid),
            lid: u16::from_le_bytes([low, high]),
            mtu: Mtu::from_code(mtu.into())?,
            global: global == 1,
        })
    }
}

/// The path from the port of `device` to `peer`.
pub(super) fn path(device: &Device, peer: &PortAddress) -> sys::ibv_ah_attr {
    let port = device.port();
    let mut path = sys::ibv_ah_attr {
        dlid: peer.lid,
        sl: device.options().service_level,
        port_num: port.number,
        ..Default::default()
    };
    if port.address.global || peer.global || port.address.gid.subnet() != peer.gid.subnet() {
        path.is_global = 1;
        path.grh = sys::ibv_global_route {
            dgid: sys::ibv_gid { raw: peer.gid.0 },
            flow_label: 0,
            sgid_index: port.gid_index,
            hop_limit: u8::MAX,
            traffic_class: device.options().traffic_class,
        };
    }
    path
}

/// A resolved path, for queues that name their peer in each request.
pub(crate) struct AddressHandle {
    pub(crate) handle: Handle<sys::ibv_ah>,
    _device: Device,
}

impl AddressHandle {
    /// On RoCE the kernel looks up the peer's MAC address, and blocks if that is not cached.
    pub(crate) fn new(device: &Device, peer: &PortAddress) -> Result<Self, Error> {
        let verbs = device.verbs();
        let mut path = path(device, peer);
        // SAFETY: the domain is live, and `_device` keeps it so.
        unsafe { Handle::new((verbs.ibv_create_ah)(device.pd(), &mut path), verbs.ibv_destroy_ah) }
            .map(|handle| Self { handle, _device: device.clone() })
            .map_err(|cause| Error::Refused { action: "find a path to the peer's port", cause })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_address_survives_encoding_and_a_damaged_one_is_refused() {
        let address = PortAddress { gid: Gid([7; 16]), lid: 0x1234, mtu: Mtu(3), global: true };
        assert_eq!(PortAddress::from_bytes(&address.to_bytes()), Some(address));
        for (at, value) in [(18, 0), (18, 6), (19, 2)] {
            let mut bytes = address.to_bytes();
            bytes[at] = value;
            assert_eq!(PortAddress::from_bytes(&bytes), None);
        }
    }
}
