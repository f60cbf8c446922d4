//! Reads a port's attributes, and decides whether it can carry traffic.

use std::ffi::{CStr, c_char};
use std::fmt;

use drainline_rdma_core_sys::{self as sys, Verbs};

use super::gid::{self, GidEntry};
use super::{DeviceOptions, Gid, GidKind, Handle, Mtu, PortAddress, check};

/// What a port is plugged into.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkLayer {
    /// An InfiniBand fabric.
    InfiniBand,
    /// Ethernet, carrying RoCE.
    Ethernet,
}

/// An active port, and the GID chosen for it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Port {
    /// The device's name, such as `mlx5_0`.
    pub device: String,
    /// The port's number, from 1.
    pub number: u8,
    /// The kind of network.
    pub link: LinkLayer,
    /// What others need in order to reach it.
    pub address: PortAddress,
    /// Where its GID is in the port's table.
    pub gid_index: u8,
    /// The protocol that its GID selects.
    pub gid_kind: GidKind,
    /// Where its partition key is in the port's table.
    pub pkey_index: u16,
    /// The most bytes that one work request can move.
    pub max_message: u32,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let PortAddress { lid, gid, mtu, .. } = self.address;
        write!(f, "{}:{}, ", self.device, self.number)?;
        match (self.link, self.gid_kind) {
            (LinkLayer::InfiniBand, _) => write!(f, "InfiniBand, LID {lid}")?,
            (_, GidKind::RoceV2) => write!(f, "RoCE v2, GID {} ({gid})", self.gid_index)?,
            _ => write!(f, "RoCE v1, GID {} ({gid})", self.gid_index)?,
        }
        write!(f, ", MTU {}", mtu.bytes())
    }
}

/// The text in a C array, up to its terminator.
pub(super) fn text(array: &[c_char]) -> String {
    let bytes: Vec<u8> = array.iter().map(|c| c.to_ne_bytes()[0]).collect();
    CStr::from_bytes_until_nul(&bytes).unwrap_or_default().to_string_lossy().into_owned()
}

/// Reads port `number`, or says why it cannot be used.
pub(super) fn query(
    verbs: &Verbs,
    context: &Handle<sys::ibv_context>,
    number: u8,
    options: &DeviceOptions,
) -> Result<Port, String> {
    let mut attr = sys::ibv_port_attr::default();
    // SAFETY: the context is open, and holds its device for as long.
    let (status, device) = unsafe {
        ((verbs.ibv_query_port)(context.as_ptr(), number, &mut attr), &*(*context.as_ptr()).device)
    };
    check("query the port", status).map_err(|error| error.to_string())?;
    if attr.state != sys::IBV_PORT_ACTIVE {
        return Err("the port is not active; check the link and any subnet manager".into());
    }
    let link = match attr.link_layer {
        sys::IBV_LINK_LAYER_ETHERNET => LinkLayer::Ethernet,
        _ => LinkLayer::InfiniBand,
    };

    let types = format!("{}/ports/{number}/gid_attrs/types", text(&device.ibdev_path));
    let entry = |index: u8| {
        let mut gid = sys::ibv_gid::default();
        // SAFETY: the context is open, and the library checks the index.
        let status =
            unsafe { (verbs.ibv_query_gid)(context.as_ptr(), number, index.into(), &mut gid) };
        let kind = match std::fs::read_to_string(format!("{types}/{index}")) {
            Ok(kind) if kind.trim() == "RoCE v2" => GidKind::RoceV2,
            _ => GidKind::InfiniBandOrRoceV1,
        };
        (status == 0).then_some(GidEntry { index, gid: Gid(gid.raw), kind })
    };
    let gid_index = options.gid_index;
    let candidates = match (gid_index, link) {
        (Some(index), _) => index..=index,
        (None, LinkLayer::InfiniBand) => 0..=0,
        (None, LinkLayer::Ethernet) => 0..=attr.gid_tbl_len.saturating_sub(1).min(255) as u8,
    };
    let chosen = gid::choose(candidates.filter_map(entry)).ok_or_else(|| match gid_index {
        Some(index) => format!("GID {index} is empty; name another index, or none"),
        None => "the port has no GID; give its network interface an IP address".into(),
    })?;

    // Two limited members of a partition cannot talk to each other.
    let is_full_member = |&index: &u16| {
        let mut key = 0;
        // SAFETY: the context is open, and the library checks the index.
        let status =
            unsafe { (verbs.ibv_query_pkey)(context.as_ptr(), number, index.into(), &mut key) };
        status == 0 && u16::from_be(key) > 0x8000
    };
    let pkey_index = options.pkey_index.or_else(|| (0..attr.pkey_tbl_len).find(is_full_member));

    let mtu = Mtu::from_code(attr.active_mtu).ok_or("the port reports an unknown MTU")?;
    let global = link == LinkLayer::Ethernet || attr.flags & sys::IBV_QPF_GRH_REQUIRED != 0;
    Ok(Port {
        device: text(&device.name),
        number,
        link,
        address: PortAddress { gid: chosen.gid, lid: attr.lid, mtu, global },
        gid_index: chosen.index,
        gid_kind: chosen.kind,
        pkey_index: pkey_index.unwrap_or_default(),
        max_message: attr.max_msg_sz,
    })
}
