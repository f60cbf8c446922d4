//! The small copyable values by which callers name peers, operations and messages.
//!
//! Each carries a generation, so one that has outlived its object is recognised and never reaches
//! another. Dropping or forgetting one has no effect.

use std::fmt;

/// A peer's place in its worker's table, as transports know it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerIndex(pub u32);

/// Another worker, or this one, as known to one worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(C, align(8))]
pub struct Peer {
    pub(super) index: PeerIndex,
    pub(super) generation: u32,
}

impl Peer {
    /// No table is long enough to have it.
    pub(crate) const NOBODY: Self = Self { index: PeerIndex(u32::MAX), generation: 0 };

    /// As `==`, in one comparison.
    #[inline(always)]
    pub(super) fn is(self, other: Self) -> bool {
        let word = |peer: Self| u64::from(peer.generation) << 32 | u64::from(peer.index.0);
        word(self) == word(other)
    }

    /// A small number that no other peer of this worker has at the same time, for use as a table index.
    pub fn index(self) -> usize {
        self.index.0 as usize
    }
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "peer {}", self.index.0)
    }
}

/// Names an operation of any kind, from its posting until its completion is collected.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[repr(C, align(8))]
pub struct OpId {
    pub(super) index: u32,
    pub(super) generation: u32,
}

impl OpId {
    /// A small number that no other uncollected operation of this worker has, for use as a table index.
    pub fn index(self) -> usize {
        self.index as usize
    }
}

/// Which messages a receive or a probe is for. A plain `u64` converts to "this tag, from any peer".
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    pub(crate) source: Option<Peer>,
}

impl Selector {
    /// Every message.
    pub const ANY: Self = Self::masked(0, 0);

    /// Messages with exactly this tag.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }

    /// Messages whose tag equals `tag` in the bits that are set in `mask`.
    #[inline]
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self { tag: tag & mask, mask, source: None }
    }

    /// Narrows the choice to messages from `peer`. Such a receive also ends, with an error, once that
    /// peer has closed or failed and has no message left for it.
    #[inline]
    #[must_use]
    pub const fn from_peer(self, peer: Peer) -> Self {
        Self { source: Some(peer), ..self }
    }

    /// Whether the message is among those chosen.
    pub fn matches(self, message: &Envelope) -> bool {
        message.tag & self.mask == self.tag && self.source.is_none_or(|peer| peer == message.source)
    }
}

impl From<u64> for Selector {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// All that is known of a message apart from its payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// Who sent it.
    pub source: Peer,
    /// Its whole tag.
    pub tag: u64,
    /// The length of its payload, as sent.
    pub len: usize,
}

/// A message that was set aside, so that only a receive given this handle gets it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a claimed message keeps its memory until it is received"]
pub struct Claim {
    pub(super) index: u32,
    pub(super) arrival: u64,
    pub(super) envelope: Envelope,
}

impl Claim {
    /// What the message is.
    pub fn envelope(&self) -> Envelope {
        self.envelope
    }
}
