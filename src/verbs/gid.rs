//! Global identifiers, and the choice of one from a port's table.

use std::fmt;
use std::net::Ipv6Addr;

/// A port's 128-bit network address. On RoCE v2 it is an IP address.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    pub(super) fn subnet(&self) -> &[u8] {
        &self.0[..8]
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).to_canonical().fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// The protocol that a GID selects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GidKind {
    /// InfiniBand, or RoCE v1 on Ethernet, which cannot cross a router.
    InfiniBandOrRoceV1,
    /// RoCE v2, over UDP.
    RoceV2,
}

/// A readable entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct GidEntry {
    pub index: u8,
    pub gid: Gid,
    pub kind: GidKind,
}

impl GidEntry {
    /// Lower is better: version 2, then routable, then IPv4, which hosts more often have in common.
    fn rank(&self) -> (bool, bool, bool, u8) {
        let ip = Ipv6Addr::from(self.gid.0);
        let v4 = ip.to_ipv4_mapped();
        let link_local = v4.map_or(ip.is_unicast_link_local(), |v4| v4.is_link_local());
        (self.kind != GidKind::RoceV2, link_local, v4.is_none(), self.index)
    }
}

/// The entry most likely to reach other hosts. An all-zero entry is a hole.
pub(super) fn choose(table: impl Iterator<Item = GidEntry>) -> Option<GidEntry> {
    table.filter(|entry| entry.gid != Gid::default()).min_by_key(GidEntry::rank)
}

#[cfg(test)]
mod tests {
    use super::GidKind::{InfiniBandOrRoceV1 as V1, RoceV2 as V2};
    use super::*;

    fn chosen(table: &[(u8, &str, GidKind)]) -> Option<u8> {
        let entries = table.iter().map(|&(index, ip, kind)| {
            let gid = Gid(ip.parse::<Ipv6Addr>().unwrap().octets());
            GidEntry { index, gid, kind }
        });
        choose(entries).map(|entry| entry.index)
    }

    #[test]
    fn the_usual_table_yields_ipv4_on_version_2() {
        let ip = "::ffff:192.0.2.7";
        let table = [(0, "fe80::1", V1), (1, "fe80::1", V2), (2, ip, V1), (3, ip, V2)];
        assert_eq!(chosen(&table), Some(3));
    }

    #[test]
    fn holes_are_skipped() {
        assert_eq!(chosen(&[(0, "::", V2), (1, "::", V2), (9, "fe80::1", V2)]), Some(9));
        assert_eq!(chosen(&[(0, "::", V2)]), None);
    }

    #[test]
    fn routable_ipv6_beats_link_local_of_either_family() {
        let table = [(1, "fe80::1", V2), (3, "::ffff:169.254.0.9", V2), (5, "2001:db8::1", V2)];
        assert_eq!(chosen(&table), Some(5));
    }

    #[test]
    fn ipv4_beats_ipv6_and_the_lower_index_breaks_a_tie() {
        let table =
            [(3, "2001:db8::1", V2), (7, "::ffff:192.0.2.8", V2), (5, "::ffff:192.0.2.7", V2)];
        assert_eq!(chosen(&table), Some(5));
    }

    #[test]
    fn version_1_is_the_last_resort() {
        assert_eq!(chosen(&[(0, "::ffff:192.0.2.7", V1), (1, "fe80::1", V2)]), Some(1));
        assert_eq!(chosen(&[(0, "fe80::1", V1), (2, "::ffff:192.0.2.7", V1)]), Some(2));
    }
}
