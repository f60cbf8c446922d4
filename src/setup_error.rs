//! What can go wrong in making or connecting a worker.

use std::io;

use thiserror::Error;

use crate::{TransportKind, TransportSet, verbs};

/// Why a worker could not be made, or given a peer or a buffer.
#[derive(Debug, Error)]
#[non_exhaustive]
pub enum SetupError {
    /// A transport that was asked for by name does not work here.
    #[error("transport {transport} is unavailable: {reason}")]
    Unavailable {
        /// The transport.
        transport: TransportKind,
        /// Why, and how to get it.
        reason: String,
    },

    /// No transport joins this worker to the peer.
    #[error(
        "no transport reaches the peer, which is {}: this worker has {ours} and the peer has {theirs}; \
         `drainline info` says why a transport is missing",
        if *same_host { "on this host" } else { "another user, or on another host or in another network namespace" }
    )]
    NoTransport {
        /// This worker's transports.
        ours: TransportSet,
        /// The peer's.
        theirs: TransportSet,
        /// Whether shared memory could reach it.
        same_host: bool,
    },

    /// A `DRAINLINE_` variable is misspelt, or has a value that cannot be used.
    #[error("{variable}: {complaint}")]
    Environment {
        /// The variable's name.
        variable: String,
        /// What is wrong, and what was probably meant.
        complaint: String,
    },

    /// The builder was given a value that no adapter could use.
    #[error(transparent)]
    Setting(verbs::Error),

    /// The worker could not listen.
    #[error("cannot listen at {place}: {source}")]
    Listen {
        /// Where.
        place: String,
        /// Why.
        source: io::Error,
    },

    /// The address of a listening worker could not be had.
    #[error("cannot dial {place}: {source}")]
    Dial {
        /// Where.
        place: String,
        /// Why.
        source: io::Error,
    },

    /// A pool buffer could not be made.
    #[error("cannot allocate {bytes} bytes of shared memory: {source}")]
    Allocation {
        /// The size asked for.
        bytes: usize,
        /// What the system said.
        source: io::Error,
    },

    /// The operating system refused something.
    #[error("cannot {action}: {source}")]
    System {
        /// What was being done.
        action: &'static str,
        /// What the system said.
        source: io::Error,
    },
}

impl SetupError {
    pub(crate) fn system(action: &'static str) -> impl Fn(rustix::io::Errno) -> Self {
        move |errno| Self::System { action, source: errno.into() }
    }
}
