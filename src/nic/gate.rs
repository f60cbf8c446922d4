//! All that a frame on a connection needs to know of its link. The gates lie side by side, so that such a frame does not
//! touch the link itself.

use crate::{mlx5::QpNumber, proto::PeerIndex};

/// Lets a link's frames through to the protocol.
#[derive(Clone, Copy)]
pub(super) struct Gate {
    /// The number of the queue on which frames may pass, which has 24 bits, and perhaps [`BY_TOKEN`](Self::BY_TOKEN).
    queue: u32,
    pub peer: PeerIndex,
}

impl Gate {
    const SHUT: Self = Self { queue: u32::MAX, peer: PeerIndex(0) };
    /// The queue is shared, so a frame must also have the link's token.
    const BY_TOKEN: u32 = 1 << 24;

    #[inline(always)]
    pub fn is_open_to(self, queue: QpNumber) -> bool {
        self.queue == queue.get()
    }

    /// Whether it is open to the datagrams on `queue` that have the link's token. On any other queue the number that led
    /// here may not be a link's at all: DC counts its frames with it.
    #[inline(always)]
    pub fn is_open_by_token(self, queue: QpNumber) -> bool {
        self.queue ^ queue.get() == Self::BY_TOKEN
    }
}

/// By the link's number. It reaches only as far as the last connection, so DC links cost it nothing.
#[derive(Default)]
pub(super) struct Gates(Vec<Gate>);

impl Gates {
    #[inline(always)]
    pub fn get(&self, index: usize) -> Option<Gate> {
        self.0.get(index).copied()
    }

    /// Opens a connection's gate to the queue on which it receives.
    pub fn open(&mut self, index: usize, queue: QpNumber, is_shared: bool, peer: PeerIndex) {
        self.0.resize(self.0.len().max(index + 1), Gate::SHUT);
        self.0[index] =
            Gate { queue: queue.get() | if is_shared { Gate::BY_TOKEN } else { 0 }, peer };
    }

    pub fn shut(&mut self, index: usize) {
        if let Some(gate) = self.0.get_mut(index) {
            *gate = Gate::SHUT;
        }
    }
}
