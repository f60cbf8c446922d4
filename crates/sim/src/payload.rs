//! Payloads that are either real bytes or only a length and an identity.
//!
//! Each byte of a message is a function of the message's number and the byte's offset. A modelled payload
//! records which run of which message it holds, so a wrong, missing or repeated piece shows either way.

use std::{
    cell::{Cell, RefCell},
    ops::Range,
    rc::Rc,
};

use drainline::proto::{Payload, Piece, SMALL};

/// Consecutive bytes of one message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Run {
    /// `None` once pieces that do not belong together were joined.
    message: Option<u32>,
    start: usize,
    len: usize,
}

impl Run {
    pub(crate) fn of(message: u32, start: usize, len: usize) -> Self {
        Self { message: Some(message), start, len }
    }

    /// What stands for the run in a packet.
    pub(crate) fn describe(self) -> Vec<u8> {
        [self.message.unwrap_or(u32::MAX), self.start as u32, self.len as u32]
            .map(u32::to_le_bytes)
            .concat()
    }

    pub(crate) fn described_by(bytes: &[u8]) -> Self {
        let [message, start, len] = [0, 1, 2].map(|at| u32::from_le_bytes(bytes.as_chunks().0[at]));
        Self {
            message: (message != u32::MAX).then_some(message),
            start: start as usize,
            len: len as usize,
        }
    }

    fn bytes(self) -> impl Iterator<Item = u8> {
        let salt = u64::from(self.message.unwrap_or(u32::MAX)) << 32;
        (self.start..self.start + self.len)
            .map(move |at| ((salt | at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8)
    }
}

/// Part of a payload, borrowed.
#[derive(Clone, Copy, Debug)]
pub enum Slice<'a> {
    /// These bytes.
    Real(&'a [u8]),
    /// The bytes that this run stands for.
    Model(Run),
}

impl Slice<'_> {
    fn part(self, range: Range<usize>) -> Self {
        assert!(range.end <= self.size(), "{range:?} is outside a payload of {}", self.size());
        match self {
            Self::Real(bytes) => Self::Real(&bytes[range]),
            Self::Model(run) => {
                Self::Model(Run { start: run.start + range.start, len: range.len(), ..run })
            }
        }
    }
}

impl<'a> Piece<'a> for Slice<'a> {
    fn of(bytes: &'a [u8]) -> Self {
        Self::Real(bytes)
    }

    fn size(self) -> usize {
        match self {
            Self::Real(bytes) => bytes.len(),
            Self::Model(run) => run.len,
        }
    }

    fn split(self, mid: usize) -> (Self, Self) {
        (self.part(0..mid), self.part(mid..self.size()))
    }

    fn copy_to(self, out: &mut [u8]) {
        match self {
            Self::Real(bytes) => out.copy_from_slice(bytes),
            Self::Model(run) => out.iter_mut().zip(run.bytes()).for_each(|(to, byte)| *to = byte),
        }
    }
}

/// A [`Slice`] that owns its bytes.
#[derive(Clone, Debug)]
pub(crate) enum Body {
    Real(Vec<u8>),
    Model(Run),
}

impl Body {
    pub const EMPTY: Self = Self::Real(Vec::new());

    /// The first `len` bytes of message number `message`.
    pub fn of_message(message: u32, len: usize, real: bool) -> Self {
        let run = Run::of(message, 0, len);
        if real { Self::Real(run.bytes().collect()) } else { Self::Model(run) }
    }

    pub fn slice(&self) -> Slice<'_> {
        match self {
            Self::Real(bytes) => Slice::Real(bytes),
            Self::Model(run) => Slice::Model(*run),
        }
    }

    pub fn len(&self) -> usize {
        self.slice().size()
    }

    pub fn prefix(&self, len: usize) -> Slice<'_> {
        self.slice().part(0..len)
    }

    /// Whether it is the first `len` bytes of message number `message`.
    pub fn is_start_of(&self, message: u32, len: usize) -> bool {
        let expected = Run::of(message, 0, len);
        match self {
            Self::Real(bytes) => bytes.iter().copied().eq(expected.bytes()),
            Self::Model(run) => *run == expected,
        }
    }

    fn append(&mut self, piece: Slice<'_>) {
        let len = self.len();
        match (&mut *self, piece) {
            _ if piece.size() == 0 => {}
            _ if len == 0 => *self = piece.into(),
            (Self::Real(bytes), Slice::Real(more)) => bytes.extend_from_slice(more),
            (Self::Model(run), Slice::Model(more))
                if (more.message, more.start) == (run.message, run.start + len) =>
            {
                run.len += more.len;
            }
            _ => *self = Self::Model(Run { message: None, start: 0, len: len + piece.size() }),
        }
    }
}

impl From<Slice<'_>> for Body {
    fn from(slice: Slice<'_>) -> Self {
        match slice {
            Slice::Real(bytes) => Self::Real(bytes.to_vec()),
            Slice::Model(run) => Self::Model(run),
        }
    }
}

/// What a loan is a view of.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lease {
    pub end: u32,
    pub sequence: u64,
    pub exposure: u64,
}

/// One rank's memory, which counts the buffers that exist.
#[derive(Default)]
pub struct Store {
    live: Cell<usize>,
    largest: Cell<usize>,
    /// While this is set, the protocol gets no room for more than a short message.
    pub exhausted: Cell<bool>,
    /// The loans that were dropped, for the transport to pass on.
    pub(crate) returns: RefCell<Vec<Lease>>,
}

impl Store {
    /// How many buffers have been made and not dropped.
    pub fn live(&self) -> usize {
        self.live.get()
    }

    /// The most room that the protocol has asked for at once.
    pub fn largest(&self) -> usize {
        self.largest.get()
    }
}

/// A buffer.
pub struct Load {
    pub(crate) body: Body,
    capacity: usize,
    /// The operation that the caller gave it to.
    pub(crate) owner: Option<u32>,
    /// It stands for a pool buffer, which is shared and stays registered.
    pub(crate) pooled: bool,
    pub(crate) lease: Option<Lease>,
    store: Rc<Store>,
}

impl Load {
    /// An empty buffer with room for `capacity` bytes.
    pub fn new(store: &Rc<Store>, capacity: usize) -> Self {
        store.live.set(store.live() + 1);
        let store = Rc::clone(store);
        Self { body: Body::EMPTY, capacity, owner: None, pooled: false, lease: None, store }
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.store.live.set(self.store.live() - 1);
        self.store.returns.borrow_mut().extend(self.lease);
    }
}

impl Payload for Load {
    type Piece<'a> = Slice<'a>;
    type Store = Rc<Store>;

    fn allocate(store: &Rc<Store>, capacity: usize) -> Option<Self> {
        store.largest.set(store.largest().max(capacity));
        (capacity <= SMALL || !store.exhausted.get()).then(|| Self::new(store, capacity))
    }

    fn size(&self) -> usize {
        self.body.len()
    }

    fn clear(&mut self) {
        self.body = Body::EMPTY;
    }

    fn piece(&mut self, range: Range<usize>) -> Slice<'_> {
        self.body.slice().part(range)
    }

    fn append(&mut self, piece: Slice<'_>) {
        let fitting = piece.size().min(self.capacity - self.size());
        self.body.append(piece.part(0..fitting));
    }

    fn capacity(&self) -> usize {
        self.capacity
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_right_pieces_in_the_right_order_make_a_message() {
        for real in [false, true] {
            let messages = [1, 2].map(|message| Body::of_message(message, 30, real));
            let joined = |pieces: [(usize, usize); 3]| {
                let mut body = Body::EMPTY;
                for (message, start) in pieces {
                    body.append(messages[message].slice().part(start..start + 10));
                }
                body.is_start_of(1, 30)
            };
            assert!(joined([(0, 0), (0, 10), (0, 20)]));
            assert!(!joined([(0, 0), (1, 10), (0, 20)]));
            assert!(!joined([(0, 0), (0, 20), (0, 10)]));
            assert!(!joined([(0, 0), (0, 10), (0, 10)]));
        }
    }
}
