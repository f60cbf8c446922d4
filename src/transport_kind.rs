//! The names of the transports, and sets of them.

use std::{fmt, str::FromStr};

use thiserror::Error;

/// A way of reaching a peer. The names in text are those that UCX uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TransportKind {
    /// `self`: a worker's messages to itself.
    Loopback,
    /// `sm`: shared memory, between workers of one user on one host.
    SharedMemory,
    /// `rc_x`: a reliable connection for each peer, on the raw rings of an mlx5 adapter.
    RcX,
    /// `dc_x`: a few dynamically connected queues for all peers, on the raw rings of an mlx5 adapter.
    DcX,
    /// `rc`: a reliable connection for each peer, on any RDMA adapter. It talks to `rc_x`.
    Rc,
    /// `ud`: one datagram queue for all peers, on any RDMA adapter, made reliable in software. Nothing is delivered
    /// until the peer polls, and a peer that has stopped looks the same as one that is dead.
    Ud,
    /// `xrc`: an extended reliable connection for each peer, on the raw rings of an mlx5 adapter.
    Xrc,
}

impl TransportKind {
    /// Every transport, the most preferred first.
    pub const ALL: &[Self] =
        &[Self::Loopback, Self::SharedMemory, Self::RcX, Self::DcX, Self::Rc, Self::Xrc, Self::Ud];

    /// The name in text.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Loopback => "self",
            Self::SharedMemory => "sm",
            Self::RcX => "rc_x",
            Self::DcX => "dc_x",
            Self::Rc => "rc",
            Self::Ud => "ud",
            Self::Xrc => "xrc",
        }
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A name that is no transport's.
#[derive(Clone, Debug, PartialEq, Eq, Error)]
#[error("there is no transport called {0:?}; the transports are {all}", all = TransportSet::all())]
pub struct UnknownTransport(String);

impl FromStr for TransportKind {
    type Err = UnknownTransport;

    /// Reads a name in either letter case, with `-` for `_` and `shm` for `sm` if so typed.
    fn from_str(text: &str) -> Result<Self, UnknownTransport> {
        let name = text.trim().to_ascii_lowercase().replace('-', "_");
        let name = if name == "shm" { "sm" } else { &name };
        Self::ALL
            .iter()
            .copied()
            .find(|kind| kind.name() == name)
            .ok_or_else(|| UnknownTransport(text.to_owned()))
    }
}

/// A set of transports.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct TransportSet(u8);

impl TransportSet {
    /// Every transport.
    pub fn all() -> Self {
        TransportKind::ALL.iter().copied().collect()
    }

    /// This set and `kind`.
    #[must_use]
    pub const fn with(self, kind: TransportKind) -> Self {
        Self(self.0 | 1 << kind as u8)
    }

    /// Whether `kind` is in the set.
    pub const fn contains(self, kind: TransportKind) -> bool {
        self.0 & 1 << kind as u8 != 0
    }

    /// The members, the most preferred first.
    pub fn iter(self) -> impl Iterator<Item = TransportKind> {
        TransportKind::ALL.iter().copied().filter(move |&kind| self.contains(kind))
    }

    pub(crate) const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    pub(crate) const fn bits(self) -> u8 {
        self.0
    }
}

impl FromIterator<TransportKind> for TransportSet {
    fn from_iter<I: IntoIterator<Item = TransportKind>>(kinds: I) -> Self {
        kinds.into_iter().fold(Self::default(), Self::with)
    }
}

impl fmt::Display for TransportSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.iter().map(TransportKind::name).collect::<Vec<_>>().join(", "))
    }
}

impl fmt::Debug for TransportSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_read_as_people_type_them() {
        assert_eq!(" RC-X\r\n".parse(), Ok(TransportKind::RcX));
        assert_eq!("shm".parse(), Ok(TransportKind::SharedMemory));
        let refusal = "tcp".parse::<TransportKind>().unwrap_err().to_string();
        assert!(refusal.contains("\"tcp\"") && refusal.contains("self, sm, rc_x"), "{refusal}");
    }
}
