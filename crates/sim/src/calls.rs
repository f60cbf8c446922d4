//! What a rank can ask of its worker, and what it gets back.

use drainline::{Error, Selector};

/// A worker's number, which is also its address.
pub type Rank = u32;

/// Names an operation of any rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ticket(pub(crate) u32);

/// A message to send.
#[derive(Clone, Copy, Debug)]
pub struct Message {
    /// What receives match on. The rest of the tag is the message's number.
    pub class: u8,
    /// The length of the payload.
    pub len: usize,
    /// The send waits for a match.
    pub synchronous: bool,
    /// The payload is in a pool buffer.
    pub pooled: bool,
}

impl Message {
    /// An ordinary message of `len` bytes, in class 0.
    pub fn of(len: usize) -> Self {
        Self { class: 0, len, synchronous: false, pooled: false }
    }

    pub(crate) fn tag(self, number: u32) -> u64 {
        u64::from(number) << 8 | u64::from(self.class)
    }

    pub(crate) fn number_in(tag: u64) -> u32 {
        (tag >> 8) as u32
    }
}

/// Which messages a receive is for. The default is all of them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Filter {
    /// Only those from this rank.
    pub source: Option<Rank>,
    /// Only those of this class.
    pub class: Option<u8>,
}

impl Filter {
    /// Every message.
    pub const ANY: Self = Self { source: None, class: None };

    /// Every message from `rank`.
    pub fn from(rank: Rank) -> Self {
        Self { source: Some(rank), class: None }
    }

    pub(crate) fn admits(self, source: Rank, class: u8) -> bool {
        self.source.is_none_or(|only| only == source) && self.class.is_none_or(|only| only == class)
    }

    pub(crate) fn tags(self) -> Selector {
        self.class.map_or(Selector::ANY, |class| Selector::masked(class.into(), 0xff))
    }
}

/// Where a received payload goes.
#[derive(Clone, Copy, Debug)]
pub enum Room {
    /// Into a buffer of this capacity.
    Buffer(usize),
    /// Into a loan of at most this length, which is held until the rank [returns](crate::Cluster::return_loans) it.
    Loan(usize),
}

impl Room {
    /// A buffer that any message fits.
    pub const AMPLE: Self = Self::Buffer(usize::MAX);
}

/// What a one-sided access does, and to how many bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Writes a buffer.
    Put(usize),
    /// Writes a copy, with no completion.
    TryPut(usize),
    /// Reads into a buffer.
    Get(usize),
    /// Updates a word.
    Update,
}

impl Verb {
    pub(crate) fn bytes(self) -> usize {
        match self {
            Self::Put(len) | Self::TryPut(len) | Self::Get(len) => len,
            Self::Update => 0,
        }
    }
}

/// How an operation ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Outcome {
    /// Its place among the calls and completions of all ranks.
    pub order: u64,
    /// Why it did not succeed.
    pub error: Option<Box<Error>>,
    /// The send of the message that a receive matched.
    pub matched: Option<Ticket>,
    /// How many messages a close that succeeded says were delivered.
    pub delivered: u64,
}

impl Outcome {
    /// Success, or the error.
    pub fn result(&self) -> Result<(), Error> {
        self.error.as_deref().map_or(Ok(()), |error| Err(*error))
    }
}
