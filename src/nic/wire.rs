//! What the transport adds on the wire: a worker's location, datagrams, and the wrapping of frames.
//!
//! A frame is one SEND. Its immediate holds the kind and a 24-bit number, and its bytes begin with
//! the header's word. On a connection the number is the receiver's index for the link. On DC it
//! counts frames, and the sender's token comes before the word. On `ud` the immediate holds only the index, and the
//! bytes are a packet of [`crate::proto::reliable`]. No parser here panics.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use crate::address::NicLocation;
use crate::mlx5::{DcAddress, PortAddress, QpNumber, RcAddress, UdAddress, XrcRoute};
use crate::proto::{Header, handshake::Tokens};
use crate::verbs::{Buffer, RemoteAddress};
use crate::{Address, TransportKind};

/// The first frame from the end of a connection that knows both ends to be ready. On DC it follows an introduction
/// that crossed the peer's, and its word is the recipient's token, which says whose frames the later ones answer.
pub(super) const READY: u8 = Header::KINDS;
/// The first frame in each direction of a DC link. Its body is the sender's address, and its word the
/// recipient's token if the sender knows that.
pub(super) const INTRODUCTION: u8 = Header::KINDS + 2;
/// The last frame on a DC link, from a worker that is closing. Its word is the recipient's token, if that is known.
pub(super) const FAREWELL: u8 = Header::KINDS + 4;

/// Keeps the bits of a frame's number.
pub(super) const NUMBER_MASK: u32 = 0xff_ffff;

#[inline(always)]
pub(super) fn immediate(kind: u8, number: u32) -> u32 {
    number << 8 | u32::from(kind)
}

#[inline(always)]
pub(super) fn kind_and_number(immediate: u32) -> (u8, u32) {
    (immediate as u8, immediate >> 8)
}

/// Whether a frame on a connection with this immediate ends a message.
#[inline(always)]
pub(super) fn ends_message(immediate: u32) -> bool {
    Header { kind: kind_and_number(immediate).0, word: 0 }.ends_message()
}

/// The size of a header's word, and of a token.
pub(super) const WORD: usize = 8;

/// What comes before the body on DC. On a connection only its second half does.
#[inline(always)]
pub(super) fn dc_prefix(token: u64, word: u64) -> [u8; 2 * WORD] {
    zerocopy::transmute!([token.to_le_bytes(), word.to_le_bytes()])
}

#[inline(always)]
pub(super) fn split_word(bytes: &[u8]) -> Option<(u64, &[u8])> {
    bytes.split_first_chunk().map(|(word, rest)| (u64::from_le_bytes(*word), rest))
}

/// The key of a worker's datagram queue. It only keeps out strays; packets carry the secret.
pub(super) fn mailbox_key(worker: &Address) -> u32 {
    worker.id() as u32 & 0x7fff_ffff
}

/// What a peer needs to know of a worker that offers DC.
#[derive(Clone, Copy, Default)]
pub(super) struct DcTerms {
    pub target: QpNumber,
    pub generation: u8,
    pub board_key: u32,
}

/// The adapter's part of a worker's address.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Location {
    /// Only one bit of its last byte is the port's. The generation of DC lies above that.
    port: [u8; PortAddress::LEN],
    mailbox: [u8; 3],
    target: [u8; 3],
    board_key: U32,
}

pub(super) fn location(mailbox: &UdAddress, dc: DcTerms) -> NicLocation {
    let packed = |number: QpNumber| {
        let [low @ .., _] = number.get().to_le_bytes();
        low
    };
    let mut port = mailbox.port.to_bytes();
    port[PortAddress::LEN - 1] |= dc.generation << 1;
    zerocopy::transmute!(Location {
        port,
        mailbox: packed(mailbox.qp),
        target: packed(dc.target),
        board_key: dc.board_key.into(),
    })
}

/// A worker's port if that is well formed, the number of its mailbox, and its terms for DC.
fn unpack(worker: &Address) -> (Option<PortAddress>, QpNumber, DcTerms) {
    let Location { mut port, mailbox, target, board_key } = zerocopy::transmute!(*worker.nic());
    let number =
        |[low, middle, high]: [u8; 3]| QpNumber::new(u32::from_le_bytes([low, middle, high, 0]));
    let [.., last] = &mut port;
    let dc = DcTerms { target: number(target), generation: *last >> 1, board_key: board_key.get() };
    *last &= 1;
    (PortAddress::from_bytes(&port), number(mailbox), dc)
}

/// Where `worker` receives datagrams and, if it offers that, DC.
pub(super) fn locate(worker: &Address) -> Option<(UdAddress, DcAddress)> {
    let (Some(port), qp, dc) = unpack(worker) else { return None };
    Some((
        UdAddress { port, qp, key: mailbox_key(worker) },
        DcAddress { port, target: dc.target, key: worker.key() },
    ))
}

/// Where the notices of a worker that offers DC can be read.
pub(super) fn board(worker: &Address) -> RemoteAddress {
    RemoteAddress { address: Buffer::WELL_KNOWN, key: unpack(worker).2.board_key }
}

/// The best kind of connection that two workers both take. Each comes to the same answer, so no hello has to name
/// it. `rc_x` stands for `rc` too.
pub(super) fn connection(one: &Address, other: &Address) -> Option<TransportKind> {
    use TransportKind::{Rc, RcX, Ud, Xrc};
    let takes = |worker: &Address, kind| {
        worker.transports().contains(kind) || (kind == RcX && worker.transports().contains(Rc))
    };
    [RcX, Xrc, Ud].into_iter().find(|&kind| takes(one, kind) && takes(other, kind))
}

/// Whether two workers that offer DC can use it with each other. It has no handshake in which to agree on an MTU.
pub(super) fn can_share_dc(one: &Address, other: &Address) -> bool {
    let terms = |worker: &Address| {
        let (port, _, dc) = unpack(worker);
        (dc.generation, port.map(|port| port.mtu))
    };
    terms(one) == terms(other)
}

/// A datagram about one link.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    /// The sender.
    pub from: Address,
    /// The link's tokens, as the sender knows them.
    pub tokens: Tokens,
    /// The news.
    pub says: Says,
}

/// One end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// The queue that sends.
    pub queue: RcAddress,
    /// The queue that receives, which is another only on XRC.
    pub target: QpNumber,
    /// On XRC, the receiver to send to.
    pub receiver: XrcRoute,
}

impl From<RcAddress> for Endpoint {
    fn from(queue: RcAddress) -> Self {
        Self { queue, target: queue.qp, receiver: XrcRoute::default() }
    }
}

/// What a [`Packet`] is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Says {
    /// A step of the handshake.
    Hello {
        /// What to connect to.
        end: Endpoint,
        /// The number to put in each frame.
        index: u32,
    },
    /// The recipient's notices leave the sender unsure whether their DC link stands.
    Question,
    /// It does.
    Standing {
        /// How many notices the sender has posted.
        notices: u32,
    },
    /// The link is gone at the sender's end. If this is lost, a probe finds out.
    Goodbye {
        /// Whether that is because the worker closed.
        closed: bool,
    },
}

const HELLO: u8 = 1;
const FAILED: u8 = 2;
const CLOSED: u8 = 3;
const QUESTION: u8 = 4;
const STANDING: u8 = 5;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct PacketBytes {
    from: [u8; Address::LEN],
    /// The recipient's secret.
    key: U64,
    ours: U64,
    theirs: U64,
    qp: U32,
    first_packet: U32,
    /// A hello's index, or a count of notices.
    number: U32,
    read_depth: u8,
    kind: u8,
    target: U32,
    receiver: U32,
}

impl Packet {
    /// The length of every packet.
    pub const LEN: usize = size_of::<PacketBytes>();

    /// The bytes to send to the worker `to`.
    pub fn emit(&self, to: &Address) -> [u8; Self::LEN] {
        let mut bytes = PacketBytes {
            key: to.key().into(),
            ours: self.tokens.ours.into(),
            theirs: self.tokens.theirs.into(),
            kind: match self.says {
                Says::Hello { .. } => HELLO,
                Says::Question => QUESTION,
                Says::Standing { .. } => STANDING,
                Says::Goodbye { closed: true } => CLOSED,
                Says::Goodbye { closed: false } => FAILED,
            },
            ..PacketBytes::new_zeroed()
        };
        bytes.from.copy_from_slice(self.from.as_bytes());
        match self.says {
            Says::Hello { end: Endpoint { queue, target, receiver }, index } => {
                (bytes.target, bytes.receiver) = (target.get().into(), receiver.number().into());
                bytes.number = index.into();
                (bytes.qp, bytes.first_packet) = (queue.qp.get().into(), queue.first_packet.into());
                bytes.read_depth = queue.read_depth;
            }
            Says::Standing { notices } => bytes.number = notices.into(),
            _ => {}
        }
        zerocopy::transmute!(bytes)
    }

    /// Reads a packet, if it is well formed and its sender holds the address `to`.
    pub fn parse(bytes: &[u8], to: &Address) -> Option<Self> {
        let bytes = PacketBytes::read_from_bytes(bytes).ok().filter(|b| b.key == to.key())?;
        let from = Address::from_bytes(&bytes.from).ok()?;
        let queue = RcAddress {
            port: locate(&from)?.0.port,
            qp: QpNumber::new(bytes.qp.get()),
            first_packet: bytes.first_packet.get(),
            read_depth: bytes.read_depth,
        };
        let says = match bytes.kind {
            HELLO if bytes.ours != 0 && bytes.number.get() <= NUMBER_MASK => {
                let (target, receiver) =
                    (QpNumber::new(bytes.target.get()), XrcRoute::new(bytes.receiver.get())?);
                Says::Hello { end: Endpoint { queue, target, receiver }, index: bytes.number.get() }
            }
            QUESTION => Says::Question,
            STANDING => Says::Standing { notices: bytes.number.get() },
            FAILED | CLOSED => Says::Goodbye { closed: bytes.kind == CLOSED },
            _ => return None,
        };
        let tokens = Tokens { ours: bytes.ours.get(), theirs: bytes.theirs.get() };
        Some(Self { from, tokens, says })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello() -> Packet {
        let mut port = [3; PortAddress::LEN];
        port[19] = 0;
        let port = PortAddress::from_bytes(&port).unwrap();
        let mut from = Address::generate().unwrap();
        from.set_nic(location(
            &UdAddress { port, qp: QpNumber::new(5), key: 0 },
            DcTerms::default(),
        ));
        let queue = RcAddress { port, qp: QpNumber::new(6), first_packet: 7, read_depth: 16 };
        Packet {
            from,
            tokens: Tokens { ours: 1, theirs: 2 },
            says: Says::Hello {
                end: Endpoint {
                    queue,
                    target: QpNumber::new(8),
                    receiver: XrcRoute::new(10).unwrap(),
                },
                index: 9,
            },
        }
    }

    #[test]
    fn dc_needs_the_same_generation_and_mtu_at_both_ends() {
        let worker = |generation, mtu| {
            let mut port = [0; PortAddress::LEN];
            port[18] = mtu;
            let mailbox = UdAddress {
                port: PortAddress::from_bytes(&port).unwrap(),
                qp: QpNumber::new(5),
                key: 0,
            };
            let mut address = Address::generate().unwrap();
            address.set_nic(location(
                &mailbox,
                DcTerms { target: QpNumber::new(6), generation, board_key: 7 },
            ));
            address
        };
        let shared = [(2, 5), (1, 5), (2, 3)]
            .map(|(version, mtu)| can_share_dc(&worker(2, 5), &worker(version, mtu)));
        assert_eq!(shared, [true, false, false]);
    }

    #[test]
    fn a_packet_is_read_only_by_the_worker_whose_secret_it_carries() {
        let [to, other] = [(); 2].map(|()| Address::generate().unwrap());
        let [failed, closed] = [false, true].map(|closed| Says::Goodbye { closed });
        for says in [hello().says, failed, closed, Says::Question, Says::Standing { notices: 3 }] {
            let packet = Packet { says, ..hello() };
            assert_eq!(Packet::parse(&packet.emit(&to), &to), Some(packet));
            assert_eq!(Packet::parse(&packet.emit(&to), &other), None);
        }
    }

    #[test]
    fn a_damaged_packet_is_refused_or_reads_as_what_it_now_says() {
        let to = Address::generate().unwrap();
        let bytes = hello().emit(&to);
        for at in 0..bytes.len() {
            assert_eq!(Packet::parse(&bytes[..at], &to), None);
            for value in [0, 2, 0xff] {
                let mut damaged = bytes;
                damaged[at] = value;
                if let Some(packet) = Packet::parse(&damaged, &to) {
                    assert_eq!(Packet::parse(&packet.emit(&to), &to), Some(packet));
                }
            }
        }
    }
}
