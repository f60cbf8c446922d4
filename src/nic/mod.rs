//! The transports of an adapter: `rc_x`, `dc_x` and `xrc` on the rings of [`crate::mlx5`], `rc`, which is `rc_x`
//! driven through the provider library of any adapter, and `ud` on either.
//!
//! A link is either a *connection*, made by a handshake and with a lane of its own, or a DC link that borrows one
//! of a few initiators. A connection's lane is an RC queue, an XRC pair or a share of one datagram queue.
//! Nothing else differs: all use the same staging, rendezvous and way of ending.
//!
//! A frame goes out through `send` and `lane`, and comes in through `receive`. Links are made in
//! `connect` and `dc`, and end in `ending`. What counts as delivered on DC is settled in `proof`.
//!
//! This module is public for the project's own tools and is not covered by semantic versioning.

mod connect;
mod datagram_queue;
mod dc;
mod driver;
mod ending;
mod gate;
mod inboxes;
mod lane;
mod link;
mod mailbox;
mod open;
mod proof;
mod provider_lane;
mod receive;
mod rendezvous;
mod routes;
mod send;
mod staging;
mod table;
mod transfers;
mod transport;
mod ud;
mod wire;

pub(crate) use transport::Nic;
pub use wire::{Endpoint, Packet, Says};

use std::time::Duration;

use crate::{
    mlx5::{DeviceOptions, Retries},
    proto::Limits,
    verbs::REPOSTED_SHARE,
};

/// The longest body of a frame.
const FRAME: usize = 8 << 10;

/// The fewest receive buffers with which a peer's whole window finds room.
const WINDOW_BUFFERS: usize = 511;

const LIMITS: Limits = Limits {
    frame: FRAME,
    eager: 64 << 10,
    window_messages: 192,
    window_bytes: 1 << 20,
    hands_over: false,
};

// Each message takes a frame, and at worst two more for each frame's worth of its bytes.
const _: () = assert!(
    LIMITS.window_messages + 2 * LIMITS.window_bytes / FRAME as u64
        <= (WINDOW_BUFFERS - WINDOW_BUFFERS / REPOSTED_SHARE) as u64
);

/// A worker's settings for its adapter.
#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub device: DeviceOptions,
    pub retries: Retries,
    /// Chosen from the locked-memory limit if not given.
    pub receive_buffers: Option<usize>,
    pub initiators: usize,
    /// With this many connections, further peers are reached by DC.
    pub dc_threshold: usize,
    pub ud_timeout: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        let (device, retries) = Default::default();
        Self {
            device,
            retries,
            receive_buffers: None,
            initiators: 8,
            dc_threshold: 64,
            ud_timeout: Duration::from_secs(60),
        }
    }
}
