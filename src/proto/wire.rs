//! The frames of the tag protocol.
//!
//! Every frame has a kind, one 64-bit word and a body. The body of a payload frame is the user's
//! bytes; that of a [`Control`] frame is at most [`CONTROL_BODY`] bytes of little-endian fields, whose
//! trailing zeros are left out. Messages are numbered from 0 in each direction by counting the frames
//! that begin one, so the number travels only in the frames that refer back to it.
//!
//! Parsing never panics, whatever the input.

use zerocopy::{
    FromBytes, FromZeros, Immutable, IntoBytes,
    little_endian::{U32, U64},
};

use super::{LinkId, Piece, Remote, Transport, Urgency, Violation};

/// The longest body of a control frame.
pub const CONTROL_BODY: usize = size_of::<Fields>();

/// The part of a frame that is not its body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// What the frame is. Ours are below [`Header::KINDS`]; a transport may use the rest for itself.
    pub kind: u8,
    /// A tag, a message number or a count, depending on `kind`.
    pub word: u64,
}

impl Header {
    /// One more than the highest kind.
    pub const KINDS: u8 = 32;

    /// The kind of a frame that is a whole message, whose word is its tag.
    pub const WHOLE: u8 = kind::WHOLE;

    /// Whether the arrival of this frame completes the delivery of a message.
    #[inline(always)]
    pub const fn ends_message(self) -> bool {
        self.kind & 1 == 1
    }

    /// Whether this frame begins a one-sided access. Those come in streams, as messages do.
    #[inline(always)]
    pub const fn is_access(self) -> bool {
        self.kind == kind::WINDOW_REQUEST
    }

    /// Whether a send of the peer's may be waiting for this frame.
    #[inline(always)]
    pub const fn is_answer(self) -> bool {
        matches!(self.kind, kind::DONE | kind::MATCHED)
    }
}

/// The values of [`Header::kind`]. The odd ones end a message.
pub(super) mod kind {
    /// A complete message. The word is its tag.
    pub const WHOLE: u8 = 1;
    /// The next bytes of the message that the word numbers.
    pub const DATA: u8 = 2;
    /// The same, and no more will follow.
    pub const LAST_DATA: u8 = 3;
    pub const OFFER: u8 = 4;
    pub const DURABLE_OFFER: u8 = 5;
    pub const BEGIN: u8 = 6;
    pub const MOVED: u8 = 7;
    pub const SETTLE: u8 = 8;
    /// As `WHOLE`, and the sender wants to hear when it has matched.
    pub const WHOLE_SYNCHRONOUS: u8 = 9;
    pub const GOODBYE: u8 = 10;
    pub const GRANT: u8 = 12;
    pub const MATCHED: u8 = 14;
    pub const PIPE: u8 = 16;
    pub const DONE: u8 = 18;
    pub const REFUSED: u8 = 20;
    pub const FULL: u8 = 22;
    /// The two frames of one-sided access, whose bodies `window::wire` describes.
    pub const WINDOW_REQUEST: u8 = 24;
    pub const WINDOW_ANSWER: u8 = 26;
    pub const WINDOW_MORE: u8 = 28;
}

/// How the payload of an announced message travels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carriage {
    /// It follows at once, in data frames.
    Eager,
    /// It waits for [`Reply::Pipe`].
    OnRequest,
    /// It can be pulled, or asked for.
    At(Remote),
}

/// The first frame of a message that is not a single payload frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Announcement {
    /// The message's tag.
    pub tag: u64,
    /// The length of the whole payload.
    pub length: u64,
    /// Whether the sender wants [`Reply::Matched`].
    pub synchronous: bool,
    /// How the payload travels.
    pub carriage: Carriage,
}

/// What a receiver tells a sender.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reply {
    /// New totals that the sender may reach. Being totals, grants can be repeated or overtaken.
    Grant {
        /// Messages, since the first.
        messages: u64,
        /// Eager bytes, since the first.
        bytes: u64,
    },
    /// Receives have taken a run of synchronous messages.
    Matched {
        /// The first of them.
        first: u64,
        /// How many follow it.
        more: u8,
    },
    /// Send the payload in data frames.
    Pipe {
        /// The message.
        sequence: u64,
        /// How much of it is wanted.
        length: u64,
    },
    /// The receiver has all that it wants of this message and will not read it again.
    Done(u64),
    /// There is no room for this message of a closing sender, and it will never be received.
    Refused(u64),
    /// A closing sender will get no more messages granted.
    Full,
}

/// A frame that carries no payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Control {
    /// A message begins.
    Announce(Announcement),
    /// The whole payload of a message is now in handover memory, and no more data frames will come.
    Moved {
        /// The message.
        sequence: u64,
        /// Its new place, which is durable.
        remote: Remote,
    },
    /// A flush is waiting: take unmatched payloads into the budget.
    Settle {
        /// The first message that this does not cover.
        below: u64,
        /// Whether to refuse what does not fit, rather than wait for room.
        closing: bool,
    },
    /// The sender has closed, and whatever is unfinished stays so.
    Goodbye {
        /// How many messages it began.
        begun: u64,
    },
    /// An answer to the sender.
    Reply(Reply),
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Fields {
    amount: U64,
    flags: U32,
    key: U32,
    address: U64,
}

const SYNCHRONOUS: u32 = 1;
const PULLABLE: u32 = 2;
const CLOSING: u32 = 4;

/// The body of a control frame.
pub struct ControlBody(Fields);

impl ControlBody {
    /// The bytes to send.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        let Fields { amount, flags, key, address } = &self.0;
        let length = match (amount.get(), flags.get() | key.get(), address.get()) {
            (0, 0, 0) => 0,
            (_, _, 0) => CONTROL_BODY - size_of::<U64>(),
            _ => CONTROL_BODY,
        };
        &self.0.as_bytes()[..length]
    }
}

impl Control {
    /// The frame that says this.
    #[inline]
    pub fn emit(self) -> (Header, ControlBody) {
        let (kind, word, amount, flags, remote) = match self {
            Self::Announce(Announcement { tag, length, synchronous, carriage }) => {
                let flags = if synchronous { SYNCHRONOUS } else { 0 };
                match carriage {
                    Carriage::Eager => (kind::BEGIN, tag, length, flags, None),
                    Carriage::OnRequest => (kind::OFFER, tag, length, flags, None),
                    Carriage::At(remote) if remote.durable => {
                        (kind::DURABLE_OFFER, tag, length, flags, Some(remote))
                    }
                    Carriage::At(remote) => {
                        (kind::OFFER, tag, length, flags | PULLABLE, Some(remote))
                    }
                }
            }
            Self::Moved { sequence, remote } => (kind::MOVED, sequence, 0, 0, Some(remote)),
            Self::Settle { below, closing } => {
                (kind::SETTLE, below, 0, if closing { CLOSING } else { 0 }, None)
            }
            Self::Goodbye { begun } => (kind::GOODBYE, begun, 0, 0, None),
            Self::Reply(Reply::Grant { messages, bytes }) => {
                (kind::GRANT, messages, bytes, 0, None)
            }
            Self::Reply(Reply::Matched { first, more }) => {
                (kind::MATCHED, first, more.into(), 0, None)
            }
            Self::Reply(Reply::Pipe { sequence, length }) => {
                (kind::PIPE, sequence, length, 0, None)
            }
            Self::Reply(Reply::Done(sequence)) => (kind::DONE, sequence, 0, 0, None),
            Self::Reply(Reply::Refused(sequence)) => (kind::REFUSED, sequence, 0, 0, None),
            Self::Reply(Reply::Full) => (kind::FULL, 0, 0, 0, None),
        };
        let (key, address) = remote.map_or((0, 0), |remote| (remote.key, remote.address));
        let fields = Fields {
            amount: amount.into(),
            flags: flags.into(),
            key: key.into(),
            address: address.into(),
        };
        (Header { kind, word }, ControlBody(fields))
    }

    /// Pushes the frame that says this, and returns whether the link took it.
    #[inline]
    pub(super) fn push<T: Transport>(
        self,
        transport: &mut T,
        link: LinkId,
        urgency: Urgency,
    ) -> bool {
        let (header, body) = self.emit();
        transport.push(link, header, Piece::of(body.bytes()), urgency)
    }

    /// Reads a frame whose body is `length` bytes long. `copy` is called at most once, to fill a slice
    /// of that length, so nothing that was checked is read again from where a peer could change it.
    #[inline]
    pub fn parse(
        header: Header,
        length: usize,
        copy: impl FnOnce(&mut [u8]),
    ) -> Result<Self, Violation> {
        let mut fields = Fields::new_zeroed();
        copy(fields.as_mut_bytes().get_mut(..length).ok_or(Violation::BadFrame)?);
        let (word, amount, flags) = (header.word, fields.amount.get(), fields.flags.get());
        let remote =
            |durable| Remote { address: fields.address.get(), key: fields.key.get(), durable };
        let announce = |carriage| {
            Self::Announce(Announcement {
                tag: word,
                length: amount,
                synchronous: flags & SYNCHRONOUS != 0,
                carriage,
            })
        };
        Ok(match header.kind {
            kind::BEGIN => announce(Carriage::Eager),
            kind::OFFER if flags & PULLABLE == 0 => announce(Carriage::OnRequest),
            kind::OFFER => announce(Carriage::At(remote(false))),
            kind::DURABLE_OFFER => announce(Carriage::At(remote(true))),
            kind::MOVED => Self::Moved { sequence: word, remote: remote(true) },
            kind::SETTLE => Self::Settle { below: word, closing: flags & CLOSING != 0 },
            kind::GOODBYE => Self::Goodbye { begun: word },
            kind::GRANT => Self::Reply(Reply::Grant { messages: word, bytes: amount }),
            kind::MATCHED => Self::Reply(Reply::Matched { first: word, more: amount as u8 }),
            kind::PIPE => Self::Reply(Reply::Pipe { sequence: word, length: amount }),
            kind::DONE => Self::Reply(Reply::Done(word)),
            kind::REFUSED => Self::Reply(Reply::Refused(word)),
            kind::FULL => Self::Reply(Reply::Full),
            _ => return Err(Violation::BadFrame),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(header: Header, body: &[u8]) -> Result<Control, Violation> {
        Control::parse(header, body.len(), |out| out.copy_from_slice(body))
    }

    #[test]
    fn whatever_parses_means_the_same_when_sent_again() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut kinds = std::collections::BTreeSet::new();
        for _ in 0..50_000 {
            let header = Header { kind: random.u8(..40), word: random.u64(..) };
            let body: Vec<u8> = (0..random.usize(..30))
                .map(|_| random.u8(..) & random.u8(..2).wrapping_neg())
                .collect();
            let Ok(control) = parse(header, &body) else { continue };
            let (emitted, emitted_body) = control.emit();
            assert_eq!(emitted.kind, header.kind);
            assert_eq!(parse(emitted, emitted_body.bytes()), Ok(control));
            kinds.insert(header.kind);
        }
        assert_eq!(kinds.len(), 12);
    }

    #[test]
    fn a_control_body_past_the_limit_is_refused() {
        let header = Header { kind: kind::DONE, word: 0 };
        assert_eq!(parse(header, &[0; CONTROL_BODY + 1]), Err(Violation::BadFrame));
    }

    #[test]
    fn an_announcement_has_a_fixed_encoding() {
        let carriage = Carriage::At(Remote { address: 0x0102, key: 0x0304, durable: false });
        let (header, body) =
            Control::Announce(Announcement { tag: 9, length: 5, synchronous: true, carriage })
                .emit();
        assert_eq!(header, Header { kind: 4, word: 9 });
        assert_eq!(hex::encode(body.bytes()), "050000000000000003000000040300000201000000000000");
    }
}
