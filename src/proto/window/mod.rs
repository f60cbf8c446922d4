//! One-sided accesses to a peer's windows, where they cannot be plain loads and stores.
//!
//! An access either goes as requests that the target's worker answers, or, once the target has said where its
//! adapter has the window, as an RDMA read or write. Accesses to one peer take effect in the order posted: each
//! way keeps order by itself, and an access that goes another way than those in flight waits for them.
//!
//! Atomic updates are always made by a processor of the target's host, since an adapter's are not atomic with
//! respect to those. `origin` is the side that accesses, `target` the side that answers, and `drain` ties accesses
//! into flush and close.

mod drain;
mod origin;
mod target;
#[expect(missing_docs, reason = "it is public only for the fuzzer")]
pub mod wire;

use std::{
    hash::Hash,
    sync::{Arc, OnceLock},
    time::Duration,
};

use thiserror::Error;
use zerocopy::{FromBytes, IntoBytes};

use super::{
    Engine, Flow, Header, Payload, Peer, PeerIndex, Piece, Remote, Transport, Violation,
    engine::State, wire::kind,
};
pub(super) use origin::is_access;
pub use origin::{Access, Aim};

/// The most requests to one peer that may be unanswered, which bounds the answers that it has to hold.
const MOST_UNANSWERED: u64 = 64;

/// Why an access to a window was refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Error)]
#[non_exhaustive]
pub enum Denial {
    /// The window has been dropped, or is not among those that the peer serves.
    #[error("the window's key has been revoked, or is for another worker")]
    Revoked,
    /// Part of the access lies outside the window.
    #[error("the access lies outside the window")]
    OutOfBounds,
    /// An atomic update is not at a multiple of its size in memory.
    #[error("the word to update is not aligned to its size")]
    Misaligned,
}

/// What an atomic update does to a word, with its operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atomic<T> {
    /// Adds, wrapping around.
    Add(T),
    /// Keeps only these bits.
    And(T),
    /// Sets these bits.
    Or(T),
    /// Flips these bits.
    Xor(T),
    /// Replaces the word.
    Swap(T),
    /// Replaces the word only if it has the expected value.
    CompareSwap {
        /// What it must be.
        expected: T,
        /// What it becomes.
        new: T,
    },
}

/// An atomic update of either size. An `Atomic<u32>` and an `Atomic<u64>` each convert to this.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    /// Of a 32-bit word.
    U32(Atomic<u32>),
    /// Of a 64-bit word.
    U64(Atomic<u64>),
}

impl From<Atomic<u32>> for Update {
    fn from(atomic: Atomic<u32>) -> Self {
        Self::U32(atomic)
    }
}

impl From<Atomic<u64>> for Update {
    fn from(atomic: Atomic<u64>) -> Self {
        Self::U64(atomic)
    }
}

/// A byte of some window.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Place {
    /// The window's secret name.
    pub window: u64,
    /// The distance from its start.
    pub offset: u64,
}

/// Where the target's adapter has a window, if anywhere. It is empty until the target has been asked.
pub type Location = Arc<OnceLock<Option<Remote>>>;

/// The windows that a worker serves. Every argument comes from a peer, and is checked.
pub trait Host<B: Payload> {
    /// Stores `bytes`, after all earlier stores.
    fn write(&self, place: Place, bytes: B::Piece<'_>) -> Result<(), Denial>;

    /// Fills `out`.
    fn read(&self, place: Place, out: &mut [u8]) -> Result<(), Denial>;

    /// Returns the word as it was.
    fn update(&self, place: Place, update: Update) -> Result<u64, Denial>;

    /// Opens a window to reads and writes by this worker's adapter, if that is possible.
    fn locate(&self, window: u64) -> Option<Remote>;
}

/// The one-sided traffic with one peer, in both directions.
struct Traffic<B> {
    peer: Peer,
    origin: origin::Origin<B>,
    target: target::Target,
}

/// All of a worker's one-sided traffic. It is empty, and never looked into, until there is some.
pub(super) struct Windows<B: Payload> {
    host: Option<Box<dyn Host<B>>>,
    by_peer: Vec<Option<Box<Traffic<B>>>>,
    /// Where a put's frame is put together.
    scratch: Vec<u8>,
    /// When there may next be a deadline to enforce or a peer to probe.
    pub next_look: Duration,
    next_probe: Duration,
}

impl<B: Payload> Default for Windows<B> {
    fn default() -> Self {
        let (host, by_peer, scratch, next_probe) = Default::default();
        Self { host, by_peer, scratch, next_look: Duration::MAX, next_probe }
    }
}

impl<B> Traffic<B> {
    /// The traffic with `peer`, which begins afresh if its place was that of a forgotten one.
    #[inline(always)]
    fn with(by_peer: &mut Vec<Option<Box<Self>>>, peer: Peer) -> &mut Self {
        if Self::find(by_peer, peer).is_none() {
            Self::begin(by_peer, peer);
        }
        by_peer[peer.index()].as_mut().expect("it has begun")
    }

    #[cold]
    fn begin(by_peer: &mut Vec<Option<Box<Self>>>, peer: Peer) {
        if by_peer.len() <= peer.index() {
            by_peer.resize_with(peer.index() + 1, || None);
        }
        by_peer[peer.index()] =
            Some(Box::new(Self { peer, origin: Default::default(), target: Default::default() }));
    }

    #[inline(always)]
    fn find(by_peer: &mut [Option<Box<Self>>], peer: Peer) -> Option<&mut Self> {
        by_peer.get_mut(peer.index())?.as_deref_mut().filter(|traffic| traffic.peer == peer)
    }
}

/// Copies a `T` off the front of `bytes`, so that what is checked cannot change afterwards.
#[inline(always)]
fn read_off<'a, T: FromBytes + IntoBytes>(bytes: &mut impl Piece<'a>) -> Result<T, Violation> {
    let mut value = T::new_zeroed();
    split_off(bytes, size_of::<T>())?.copy_to(value.as_mut_bytes());
    Ok(value)
}

#[inline(always)]
fn split_off<'a, P: Piece<'a>>(bytes: &mut P, len: usize) -> Result<P, Violation> {
    let (front, rest) =
        (len <= bytes.size()).then(|| bytes.split(len)).ok_or(Violation::BadFrame)?;
    *bytes = rest;
    Ok(front)
}

impl<A: Eq + Hash, B: Payload> State<A, B> {
    #[inline(never)]
    pub(super) fn on_window_frame(
        &mut self,
        index: PeerIndex,
        header: Header,
        body: B::Piece<'_>,
    ) -> Result<Flow, Violation> {
        let Windows { host, by_peer, .. } = &mut self.windows;
        let record = &self.peers[index];
        let traffic = Traffic::with(by_peer, record.handle);
        if header.kind == kind::WINDOW_ANSWER {
            traffic.origin.handle_answer(&mut self.ops, traffic.peer, header.word, body)?;
        } else {
            let route = record.reply_route().ok_or(Violation::OutOfTurn)?;
            let longest_answer = wire::longest_answer(route.limits);
            traffic.target.handle_request(host.as_deref(), header, body, longest_answer)?;
        }
        self.schedule(index);
        Ok(Flow::Continue)
    }
}

impl<T: Transport> Engine<T> {
    /// Answers peers' accesses from `host`, in place of any earlier one.
    pub fn serve(&mut self, host: Box<dyn Host<T::Buffer>>) {
        self.state.windows.host = Some(host);
    }

    /// Notes that windows of `peer` may be accessed without the engine, which its flushes then allow for.
    pub fn expect_accesses(&mut self, peer: Peer) {
        Traffic::with(&mut self.state.windows.by_peer, peer);
    }

    /// Sends a peer its answers and our accesses. Returns false if a link has to be tried again.
    #[inline(always)]
    pub(super) fn send_one_sided(&mut self, index: PeerIndex) -> bool {
        self.state.windows.by_peer.is_empty()
            || self.send_answers(index) & self.send_accesses(index)
    }
}
