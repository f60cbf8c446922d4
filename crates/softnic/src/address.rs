//! The addresses of each host's one port, and which host a path leads to.

use std::net::{Ipv4Addr, Ipv6Addr};

use crate::Link;

pub const GID_TABLE_LENGTH: u8 = 8;
/// No packet is ever sent to these addresses, but UCX wants the machine to have a route to them.
const NETWORK: [u8; 3] = [127, 0, 2];
const FIRST_LID: u16 = 0x101;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Host(pub u8);

#[derive(Debug, Clone, Copy)]
pub struct Gid {
    pub address: Ipv6Addr,
    pub roce_v2: bool,
}

impl Host {
    pub fn lid(self) -> u16 {
        FIRST_LID + u16::from(self.0)
    }

    pub fn mac(self) -> [u8; 6] {
        [0x02, 0x50, 0xf7, 0x00, 0x01, self.0]
    }

    /// The EUI-64 of the MAC.
    pub fn guid(self) -> [u8; 8] {
        let [a, b, c, d, e, f] = self.mac();
        [a ^ 2, b, c, 0xff, 0xfe, d, e, f]
    }

    /// On RoCE, each address appears as v1 and then as v2, and a removed one has left a hole.
    pub fn gid(self, link: Link, index: u8) -> Option<Gid> {
        let [a, b, c] = NETWORK;
        let address = match (link, index) {
            (_, 0) | (Link::Roce, 1) => {
                Ipv6Addr::from_bits(0xfe80 << 112 | u128::from(u64::from_be_bytes(self.guid())))
            }
            (Link::Roce, 4 | 5) => Ipv4Addr::new(a, b, c, self.0.wrapping_add(1)).to_ipv6_mapped(),
            _ => return None,
        };
        Some(Gid { address, roce_v2: index % 2 == 1 })
    }

    pub fn owning(link: Link, address: Ipv6Addr) -> Option<Self> {
        let host =
            Self(address.octets()[15].wrapping_sub(address.to_ipv4_mapped().is_some().into()));
        (0..GID_TABLE_LENGTH)
            .any(|i| host.gid(link, i).is_some_and(|g| g.address == address))
            .then_some(host)
    }
}

/// The active MTU, as its code in the verbs interface.
pub fn mtu_code(link: Link) -> u8 {
    match link {
        Link::InfiniBand => 5,
        Link::Roce => 3,
    }
}

pub fn mtu_bytes(code: u8) -> u64 {
    128 << code
}

/// The part of a path that goes into a GRH or an IP header.
#[derive(Debug, Clone, Copy)]
pub struct Global {
    pub destination: Ipv6Addr,
    pub source_index: u8,
    pub flow_label: u32,
    pub traffic_class: u8,
    pub hop_limit: u8,
}

/// Where a QP's attributes or a WQE's address vector send a message.
#[derive(Debug, Clone, Copy, Default)]
pub struct Path {
    pub lid: u16,
    pub service_level: u8,
    pub global: Option<Global>,
}

impl Path {
    /// The GID that `from` sends with, if any, or why this path cannot be used.
    pub fn source(&self, link: Link, from: Host) -> Result<Option<Gid>, String> {
        match (self.global, link) {
            (None, Link::InfiniBand) => Ok(None),
            (None, Link::Roce) => Err("a RoCE path needs a GID".into()),
            (Some(Global { source_index, .. }), _) => match from.gid(link, source_index) {
                None => Err(format!("GID table entry {source_index} is empty")),
                gid => Ok(gid),
            },
        }
    }

    /// The host that receives what `from` sends along this path, if it arrives anywhere.
    pub fn destination(&self, link: Link, from: Host) -> Option<Host> {
        let source = self.source(link, from).ok()?;
        let by_gid = self.global.zip(source).map(|(global, source)| {
            let [to, from] =
                [global.destination, source.address].map(|a| a.to_ipv4_mapped().is_some());
            Host::owning(link, global.destination).filter(|_| to == from)
        });
        if link == Link::Roce {
            return by_gid?;
        }
        let host = Host(u8::try_from(self.lid.checked_sub(FIRST_LID)?).ok()?);
        by_gid.is_none_or(|owner| owner == Some(host)).then_some(host)
    }
}

/// The 40 bytes that precede a datagram of `length` bytes in its receive buffer.
pub fn datagram_header(source: Gid, global: Global, length: usize) -> [u8; 40] {
    const UDP: u8 = 17;
    const INFINIBAND: u8 = 0x1b;
    // The transport and datagram headers and the CRC, and on v2 the UDP header.
    let carried = (length.next_multiple_of(4) + if source.roce_v2 { 32 } else { 24 }) as u16;
    let mut header = [0; 40];
    match (source.address.to_ipv4_mapped(), global.destination.to_ipv4_mapped()) {
        (Some(from), Some(to)) if source.roce_v2 => {
            let ip = &mut header[20..];
            let [high, low] = (carried + 20).to_be_bytes();
            let fields =
                [0x45, global.traffic_class, high, low, 0, 0, 0x40, 0, global.hop_limit, UDP, 0, 0];
            ip.copy_from_slice(&[&fields[..], &from.octets(), &to.octets()].concat());
            let sum: u32 =
                ip.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
            let folded = (sum & 0xffff) + (sum >> 16);
            ip[10..12].copy_from_slice(&(!((folded + (folded >> 16)) as u16)).to_be_bytes());
        }
        _ => {
            let first =
                6 << 28 | u32::from(global.traffic_class) << 20 | global.flow_label & 0xfffff;
            let next = [if source.roce_v2 { UDP } else { INFINIBAND }, global.hop_limit];
            let addresses = [source.address.octets(), global.destination.octets()].concat();
            header.copy_from_slice(
                &[&first.to_be_bytes()[..], &carried.to_be_bytes(), &next, &addresses].concat(),
            );
        }
    }
    header
}
