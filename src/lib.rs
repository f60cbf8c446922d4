//! Tagged messages between processes, over shared memory and raw mlx5 rings, with a close that always ends and
//! accounts for every message.
//!
//! Each process makes a [`Worker`], and passes its [`Address`] to the others by any means.
//!
//! ```
//! use std::time::Duration;
//! use drainline::Worker;
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let (mut sender, mut receiver) = (Worker::new()?, Worker::new()?);
//! let timeout = Duration::from_secs(5);
//!
//! let peer = sender.connect(&receiver.address())?;
//! sender.send(peer, 7, b"hello", timeout)?;
//! assert_eq!(sender.close(peer, timeout)?.delivered, 1);
//! drop(sender);
//!
//! let mut bytes = [0; 64];
//! let envelope = receiver.recv(7, &mut bytes, timeout)?;
//! assert_eq!(&bytes[..envelope.len], b"hello");
//! # Ok(())
//! # }
//! ```
//!
//! A message passes three milestones. Its send *completes* when the buffer is the caller's again. It is *delivered*
//! when it would still be receivable if the sender exited, which is what [flush](Worker::post_flush) and
//! [close](Worker::post_close) wait for. It is *matched* when a receive takes it, which is what a
//! [synchronous send](Worker::post_send_sync) waits for.

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;

mod address;
mod buffer;
mod clock;
mod completion;
mod config;
mod directory;
mod fabric;
mod fork;
mod loopback;
mod memory;
pub mod mlx5;
#[doc(hidden)]
pub mod nic;
#[doc(hidden)]
pub mod proto;
mod setup_error;
pub mod shm;
#[cfg(feature = "tokio")]
pub mod tokio;
mod transport_kind;
#[doc(hidden)]
pub mod units;
mod unix;
pub mod verbs;
mod waker;
mod window;
mod worker;

pub use address::{Address, AddressError};
pub use buffer::{Buffer, Loan};
pub use completion::{
    Closed, Completion, Flushed, Loaned, Op, Outcome, Received, Sent, Transferred, Updated,
};
pub use config::Builder;
pub use directory::Place;
pub use fabric::Choice;
pub use proto::window::{Atomic, Denial, Update};
pub use proto::{
    Awaiting, Cause, Claim, CloseReport, Counters, Direction, Envelope, Error, OpId, Peer,
    PeerStatus, Selector, Violation,
};
pub use setup_error::SetupError;
pub use transport_kind::{TransportKind, TransportSet, UnknownTransport};
pub use waker::Waker;
pub use window::{RemoteWindow, Window, WindowKey, Windows};
pub use worker::{Wanted, Worker};
