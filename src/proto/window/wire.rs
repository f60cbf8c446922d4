//! The frames of one-sided access. Parsing never panics, whatever the input.
//!
//! A request's word is its window, and its body is fixed fields and then the bytes of a put. A long put goes on in
//! *more* frames, which are requests too: each has only bytes, for the window of the last, and its word is their
//! offset. Requests are numbered from 0 by counting.
//!
//! An answer's word is such a number, and it covers every unanswered request up to that one. Its body is the verdict
//! on that last request, all the earlier ones having been allowed, and then the results of those allowed, in order.

use zerocopy::{
    FromBytes, FromZeros, Immutable, IntoBytes,
    little_endian::{U32, U64},
};

use super::{Atomic, Denial, Update};
use crate::proto::{Limits, Remote, Violation, wire::kind};

/// The kinds of these frames.
pub const KINDS: [u8; 3] = [kind::WINDOW_REQUEST, kind::WINDOW_MORE, kind::WINDOW_ANSWER];

/// The longest body, which every transport takes.
pub const LONGEST: usize = 8 << 10;
/// The most bytes of a put that go with its fields.
pub const CHUNK: usize = LONGEST - size_of::<Fields>();
/// No answer is longer, whatever its link takes.
pub const LONGEST_ANSWER: usize = 16 << 10;

/// The longest answer on a link with `limits`.
#[inline]
pub fn longest_answer(limits: &Limits) -> usize {
    limits.frame.clamp(LONGEST, LONGEST_ANSWER)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request {
    Put,
    Get(usize),
    Update(Update),
    Locate,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Fields {
    verb: U32,
    /// The length of a get, or the size of the word to update.
    size: U32,
    offset: U64,
    operand: U64,
    expected: U64,
}

const PUT: u32 = 0;
const GET: u32 = 1;
const LOCATE: u32 = 2;
const ADD: u32 = 3;
const AND: u32 = 4;
const OR: u32 = 5;
const XOR: u32 = 6;
const SWAP: u32 = 7;
const COMPARE_SWAP: u32 = 8;

impl Fields {
    fn set_atomic<T: Into<u64>>(&mut self, atomic: Atomic<T>) {
        let (verb, operand) = match atomic {
            Atomic::Add(operand) => (ADD, operand),
            Atomic::And(operand) => (AND, operand),
            Atomic::Or(operand) => (OR, operand),
            Atomic::Xor(operand) => (XOR, operand),
            Atomic::Swap(operand) => (SWAP, operand),
            Atomic::CompareSwap { expected, new } => {
                self.expected.set(expected.into());
                (COMPARE_SWAP, new)
            }
        };
        self.verb.set(verb);
        self.size.set(size_of::<T>() as u32);
        self.operand.set(operand.into());
    }

    fn atomic<T: TryFrom<u64>>(&self) -> Option<Atomic<T>> {
        let operand = self.operand.get().try_into().ok()?;
        Some(match self.verb.get() {
            ADD => Atomic::Add(operand),
            AND => Atomic::And(operand),
            OR => Atomic::Or(operand),
            XOR => Atomic::Xor(operand),
            SWAP => Atomic::Swap(operand),
            COMPARE_SWAP => {
                Atomic::CompareSwap { expected: self.expected.get().try_into().ok()?, new: operand }
            }
            _ => return None,
        })
    }
}

impl Request {
    /// The length of its result, if it is allowed.
    #[inline]
    pub fn result_len(self) -> usize {
        match self {
            Self::Put => 0,
            Self::Get(len) => len,
            Self::Update(_) => size_of::<u64>(),
            Self::Locate => size_of::<Located>(),
        }
    }

    /// The start of the body, which the bytes of a put follow.
    #[inline(always)]
    pub fn emit(self, offset: u64) -> Fields {
        let mut fields = Fields { offset: offset.into(), ..Fields::new_zeroed() };
        match self {
            Self::Put => fields.verb.set(PUT),
            Self::Get(len) => (fields.verb, fields.size) = (GET.into(), (len as u32).into()),
            Self::Update(Update::U32(atomic)) => fields.set_atomic(atomic),
            Self::Update(Update::U64(atomic)) => fields.set_atomic(atomic),
            Self::Locate => fields.verb.set(LOCATE),
        }
        fields
    }

    /// The request, and its offset.
    #[inline]
    pub fn parse(fields: &Fields) -> Result<(Self, u64), Violation> {
        let request = match (fields.verb.get(), fields.size.get() as usize) {
            (PUT, _) => Some(Self::Put),
            (GET, len) => (len < LONGEST_ANSWER).then_some(Self::Get(len)),
            (LOCATE, _) => Some(Self::Locate),
            (_, 4) => fields.atomic().map(Update::U32).map(Self::Update),
            (_, 8) => fields.atomic().map(Update::U64).map(Self::Update),
            _ => None,
        };
        Ok((request.ok_or(Violation::BadFrame)?, fields.offset.get()))
    }
}

/// The first byte of an answer.
#[inline]
pub fn emit_verdict(verdict: Result<(), Denial>) -> u8 {
    match verdict {
        Ok(()) => 0,
        Err(Denial::Revoked) => 1,
        Err(Denial::OutOfBounds) => 2,
        Err(Denial::Misaligned) => 3,
    }
}

#[inline]
pub fn parse_verdict(byte: u8) -> Result<Result<(), Denial>, Violation> {
    match byte {
        0 => Ok(Ok(())),
        1 => Ok(Err(Denial::Revoked)),
        2 => Ok(Err(Denial::OutOfBounds)),
        3 => Ok(Err(Denial::Misaligned)),
        _ => Err(Violation::BadFrame),
    }
}

/// The result of a locate.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Located {
    address: U64,
    key: U32,
    /// It is zero if the adapter does not have the window.
    is_there: u8,
}

impl From<Option<Remote>> for Located {
    fn from(remote: Option<Remote>) -> Self {
        remote.map_or(Self::new_zeroed(), |remote| Self {
            address: remote.address.into(),
            key: remote.key.into(),
            is_there: 1,
        })
    }
}

impl From<Located> for Option<Remote> {
    fn from(Located { address, key, is_there }: Located) -> Self {
        (is_there != 0).then(|| Remote { address: address.get(), key: key.get(), durable: false })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn whatever_parses_means_the_same_when_sent_again() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut verbs = std::collections::BTreeSet::new();
        for _ in 0..100_000 {
            let sparse = |at| if at % 4 == 0 { random.u8(..10) & random.u8(..) } else { 0 };
            let body: Vec<u8> = (0..size_of::<Fields>()).map(sparse).collect();
            let fields = Fields::read_from_bytes(&body).unwrap();
            let Ok((request, offset)) = Request::parse(&fields) else { continue };
            assert_eq!(Request::parse(&request.emit(offset)), Ok((request, offset)));
            verbs.insert(body[0]);
        }
        assert_eq!(verbs.len(), 9);
    }
}
