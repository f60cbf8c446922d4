//! The shape of a simulated cluster, and the faults that its network has.

use std::time::Duration;

use drainline::proto::{Amount, Limits, handshake::HELLOS, retry::Backoff};

use crate::Rank;

/// The transport between hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "command", derive(clap::ValueEnum))]
pub enum Nic {
    /// A connection for each pair, made by a handshake over datagrams.
    Rc,
    /// No connections: a few initiators serve every peer.
    Dc,
    /// One datagram queue, made reliable in software. Links are made as connections are.
    Ud,
}

/// How often each fault happens, in times out of a thousand.
#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// A datagram is lost.
    pub lost: u32,
    /// A datagram arrives up to seconds late.
    pub late: u32,
    /// A datagram arrives twice.
    pub repeated: u32,
    /// A frame is told that its receiver is not ready, though it has room.
    pub not_ready: u32,
    /// A request completes in error, before or after taking effect, and breaks its link. On shared memory,
    /// opening a link fails.
    pub errors: u32,
    /// A transport declines a frame, an exposure, a pull or a loan that it could have taken.
    pub refusals: u32,
}

/// Everything that is fixed for a run. Runs with the same settings and calls are identical.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Decides every fault and delay.
    pub seed: u64,
    /// How many workers there are.
    pub ranks: Rank,
    /// Ranks share a host, and so memory, in blocks of this many.
    pub ranks_per_host: Rank,
    /// The transport between hosts.
    pub nic: Nic,
    /// Whether payloads are bytes, or only a length and an identity.
    pub real_bytes: bool,
    /// What each worker will hold of unexpected messages.
    pub budget: Amount,
    /// The sizes on shared memory.
    pub sm_limits: &'static Limits,
    /// The sizes between hosts.
    pub nic_limits: &'static Limits,
    /// How many frames a FIFO holds.
    pub ring: usize,
    /// How many bytes a link may leave in handover memory.
    pub handover_limit: usize,
    /// How many data requests a send queue holds. Control frames have two places more.
    pub send_queue: usize,
    /// How many frames an adapter holds for a worker that is not polling.
    pub receive_queue: usize,
    /// How many DC initiators a worker has.
    pub initiators: usize,
    /// How many datagrams an adapter holds. More are dropped.
    pub inbox: usize,
    /// How long a worker takes over each datagram.
    pub datagram_cost: Duration,
    /// How long a peer has to answer a handshake.
    pub connect_timeout: Duration,
    /// The gaps between a caller's hellos.
    pub backoff: Backoff,
    /// What goes wrong.
    pub faults: Faults,
    /// The transport tells nobody of a handshake that failed, as the one in the founding bug did.
    pub swallows_connect_failures: bool,
}

/// Limits with frames of `frame` bytes, of which four make the longest eager message.
pub(crate) const fn limits(frame: usize, messages: u64, bytes: u64, hands_over: bool) -> Limits {
    Limits { frame, eager: 4 * frame, window_messages: messages, window_bytes: bytes, hands_over }
}

impl Settings {
    /// Sizes like those of the real transports, on hosts of 28 ranks, with modelled payloads and no faults.
    pub fn realistic(ranks: Rank, nic: Nic, seed: u64) -> Self {
        Self {
            seed,
            ranks,
            ranks_per_host: 28,
            nic,
            real_bytes: false,
            budget: Amount { messages: 1 << 20, bytes: 256 << 20 },
            sm_limits: &const { limits(64 << 10, 4096, 2 << 20, true) },
            nic_limits: &const { Limits { eager: 64 << 10, ..limits(8 << 10, 192, 1 << 20, false) } },
            ring: 64,
            handover_limit: 1 << 30,
            send_queue: 224,
            receive_queue: 511,
            initiators: 8,
            inbox: 511,
            datagram_cost: Duration::from_micros(200),
            connect_timeout: Duration::from_secs(60),
            backoff: HELLOS,
            faults: Faults::default(),
            swallows_connect_failures: false,
        }
    }

    /// Sizes that a few messages exhaust, with real bytes and no faults. Frames hold 100 bytes, eager messages
    /// 400, and a window is four messages or 800 bytes. With no `nic`, all ranks are on one host.
    pub fn cramped(ranks: Rank, nic: Option<Nic>, seed: u64) -> Self {
        Self {
            ranks_per_host: if nic.is_some() { 1 } else { ranks },
            real_bytes: true,
            budget: Amount { messages: 16, bytes: 4000 },
            sm_limits: &const { limits(100, 4, 800, true) },
            nic_limits: &const { limits(100, 4, 800, false) },
            ring: 4,
            send_queue: 4,
            receive_queue: 32,
            initiators: 1,
            inbox: 8,
            ..Self::realistic(ranks, nic.unwrap_or(Nic::Rc), seed)
        }
    }

    /// The most that a worker may hold: its budget, and two windows for each peer.
    pub fn most_held(&self) -> Amount {
        let (sm, nic, windows) = (self.sm_limits, self.nic_limits, 2 * u64::from(self.ranks - 1));
        Amount {
            messages: self.budget.messages + windows * sm.window_messages.max(nic.window_messages),
            bytes: self.budget.bytes + windows * sm.window_bytes.max(nic.window_bytes),
        }
    }

    /// Whether two ranks reach each other through shared memory.
    pub fn share_host(&self, one: Rank, other: Rank) -> bool {
        one / self.ranks_per_host == other / self.ranks_per_host
    }
}
