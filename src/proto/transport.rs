//! What the protocol asks of a transport, and what it hands a transport in return.
//!
//! A transport moves *frames* over *links*. A frame is a [`Header`] and a body. A link joins two
//! workers and carries frames both ways, reliably and in order, until it goes down. The side that
//! opened a link sends its messages there; the other side sends its replies back along it, and its
//! own messages too if its transport answers [`Transport::open`] with that same link.

use std::{hash::Hash, ops::Range, time::Duration};

use super::{Addresses, Cause, Header, Landed, PeerIndex};

/// A run of bytes on its way into or out of a transport.
pub trait Piece<'a>: Copy {
    /// A piece made of real bytes, as the body of a control frame is.
    fn of(bytes: &'a [u8]) -> Self;

    /// The length in bytes.
    fn size(self) -> usize;

    /// The first `mid` bytes, which it has, and the rest.
    fn split(self, mid: usize) -> (Self, Self);

    /// Copies the piece into `out`, which has the same length.
    fn copy_to(self, out: &mut [u8]);
}

/// The contents of a message. The protocol never looks inside one, so it need not be contiguous,
/// or even exist.
pub trait Payload: Sized {
    /// How this kind of payload crosses a transport.
    type Piece<'a>: Piece<'a>;

    /// Where the protocol gets room for data that no receive has asked for yet.
    type Store;

    /// An empty payload with room for `capacity` bytes, unless memory has run out.
    fn allocate(store: &Self::Store, capacity: usize) -> Option<Self>;

    /// How many bytes it holds.
    fn size(&self) -> usize;

    /// Forgets its contents and keeps its room.
    fn clear(&mut self);

    /// The bytes in `range`, which lies within [`size`](Self::size).
    fn piece(&mut self, range: Range<usize>) -> Self::Piece<'_>;

    /// All of its bytes.
    #[inline(always)]
    fn whole(&mut self) -> Self::Piece<'_> {
        self.piece(0..self.size())
    }

    /// Appends as much of `piece` as there is room for.
    fn append(&mut self, piece: Self::Piece<'_>);

    /// Replaces its contents with `piece`, for which there is room.
    #[inline(always)]
    fn replace(&mut self, piece: Self::Piece<'_>) {
        self.clear();
        self.append(piece);
    }

    /// How many bytes it can hold.
    fn capacity(&self) -> usize;
}

/// A transport's name for one of its links. It may be reused after [`Transport::release`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LinkId(pub u32);

/// The fixed sizes of one kind of link. Both ends must use the same.
#[derive(Debug, PartialEq, Eq)]
pub struct Limits {
    /// The longest body of a frame: at least [`SMALL`](super::SMALL).
    pub frame: usize,
    /// The longest payload that is sent without waiting for a match: at least `frame`.
    pub eager: usize,
    /// How many messages may be sent before the receiver grants more.
    pub window_messages: u64,
    /// How many eager bytes may be sent before the receiver grants more.
    pub window_bytes: u64,
    /// Whether [`Transport::hand_over`] can succeed, and [`Flow::Later`] is obeyed.
    pub hands_over: bool,
}

/// How hard a transport should try to take a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Ordinary traffic, which leaves some room for the other two.
    Data,
    /// A short frame that must not wait behind data.
    Control,
    /// The sender is leaving: use handover memory if there is no other room, and otherwise treat
    /// the frame as `Control`.
    Parting,
}

/// Where a receiver can pull a payload from. Only the transport knows what the numbers mean, and it
/// checks them before use, since they come from a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Remote {
    /// The place of the first byte.
    pub address: u64,
    /// The right to read there.
    pub key: u32,
    /// Whether the bytes stay readable after the sender has exited.
    pub durable: bool,
}

/// The sender's side of a [`Remote`].
#[derive(Clone, Copy, Debug)]
pub struct Exposure {
    /// What the receiver is told.
    pub remote: Remote,
    /// The transport's own note, which never travels.
    pub token: u32,
}

/// The protocol's name for a pull, handed back in [`Sink::pulled`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PullId(pub u32);

/// The immediate result of [`Transport::pull`].
#[derive(Debug)]
pub enum Pull<B> {
    /// It has ended already.
    Ended(B, Result<(), Cause>),
    /// The transport keeps the buffer until it calls [`Sink::pulled`].
    Started,
    /// This buffer cannot be pulled into, so the payload has to come in frames.
    Unable(B),
}

/// What became of the frames pushed on a link that has gone down, counting those for which
/// [`Header::ends_message`] holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Receipt {
    /// How many certainly arrived.
    pub arrived: u64,
    /// Whether the rest may have arrived too. If not, they certainly did not.
    pub rest_unknown: bool,
}

/// What a transport does after handing over a frame. It is a whole word, so that a result in which it is the error
/// is not put together from bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u64)]
pub enum Flow {
    /// The frame was taken; go on.
    Continue,
    /// The frame was taken; hand over no more from this link until the next poll. After the last posted
    /// receive, that lets the caller post another, which saves a copy.
    Pause,
    /// The frame was not taken: offer it again later. Only links that hand over are told this.
    Later,
}

/// The frames that are next on a link, for as long as they are short and lie side by side.
pub trait ShortFrames<B: Payload> {
    /// The word and the body of the next frame, if it is of `kind`. The body is no longer than
    /// [`SMALL`](super::SMALL).
    fn next_of(&self, kind: u8) -> Option<(u64, B::Piece<'_>)>;

    /// Moves past that frame.
    fn pass(&mut self);
}

/// The protocol, as a transport sees it while being polled.
pub trait Sink<A, B: Payload> {
    /// The worker at `address` opened `link`. Returns the name to give with the link's events, or
    /// `None` while an earlier link from that worker is still up, in which case the transport drops
    /// the new one.
    fn accepted(&mut self, link: LinkId, address: &A, limits: &'static Limits)
    -> Option<PeerIndex>;

    /// Takes a frame of kind [`Header::WHOLE`] if it is the usual case, which calls nothing but the copy. A
    /// frame that is not taken goes to [`frame`](Self::frame).
    fn whole_quickly(&mut self, peer: PeerIndex, tag: u64, body: B::Piece<'_>) -> Option<Flow>;

    /// Takes a frame of kind [`Header::WHOLE`] for [`Transport::poll_directly`], which must return the receive if this does.
    fn whole_directly(
        &mut self,
        peer: PeerIndex,
        tag: u64,
        body: B::Piece<'_>,
    ) -> Result<Landed<B>, Flow>;

    /// Takes a bounded run of whole messages at less cost than one by one, and says how many. If the flow is
    /// [`Continue`](Flow::Continue), the next frame goes to [`frame`](Self::frame).
    fn short_frames(&mut self, peer: PeerIndex, frames: &mut impl ShortFrames<B>) -> (Flow, u64);

    /// A frame arrived.
    fn frame(&mut self, peer: PeerIndex, header: Header, body: B::Piece<'_>) -> Flow;

    /// A pull that was [started](Pull::Started) has ended, and no device can write `buffer` any more.
    /// A transport that cannot prove that leaks the buffer and passes an empty one.
    fn pulled(&mut self, pull: PullId, buffer: B, result: Result<(), Cause>);

    /// The loan of message `sequence` was dropped.
    fn returned(&mut self, peer: PeerIndex, sequence: u64);

    /// `link` is down. This comes once, after every frame that arrived on it and every pull.
    fn down(&mut self, peer: PeerIndex, link: LinkId, cause: Cause, receipt: Receipt);
}

/// A way of reaching other workers.
///
/// Every method may be called on a link that is down, until it is released.
pub trait Transport {
    /// What names a worker.
    type Address: Clone + Eq + Hash;

    /// What holds a message.
    type Buffer: Payload;

    /// Starts a link for messages to `address`, or returns the one that `peer` opened if that serves
    /// both ways. It does not block. It fails only for a reason on this side: a link that the peer does
    /// not take up goes down in a later poll or tick, at the latest at the transport's connect deadline.
    fn open(&mut self, address: &Self::Address, peer: PeerIndex) -> Result<LinkId, Cause>;

    /// The sizes that hold on `link`.
    fn limits(&self, link: LinkId) -> &'static Limits;

    /// The best length for the next payload frame on `link`, at most [`Limits::frame`]. A longer
    /// [`Urgency::Data`] frame may be refused.
    fn piece(&self, link: LinkId) -> usize {
        self.limits(link).frame
    }

    /// Whether `link` is still being set up.
    fn is_connecting(&self, link: LinkId) -> bool;

    /// Copies a frame into the link, or returns false if it is not up yet, has no room now, or the
    /// body is longer than [`Limits::frame`].
    #[must_use]
    fn push(
        &mut self,
        link: LinkId,
        header: Header,
        body: <Self::Buffer as Payload>::Piece<'_>,
        urgency: Urgency,
    ) -> bool;

    /// As [`push`](Self::push) for data that is [`SMALL`](super::SMALL), and it may decline all but the usual case.
    #[must_use]
    fn push_small(
        &mut self,
        link: LinkId,
        header: Header,
        body: <Self::Buffer as Payload>::Piece<'_>,
    ) -> bool {
        self.push(link, header, body, Urgency::Data)
    }

    /// Hands over what has arrived: a bounded amount, and with no system call on the busy path.
    fn poll(&mut self, sink: &mut impl Sink<Self::Address, Self::Buffer>);

    /// As [`poll`](Self::poll), and it may end with a receive that goes [straight to the caller](Sink::whole_directly).
    fn poll_directly(
        &mut self,
        sink: &mut impl Sink<Self::Address, Self::Buffer>,
    ) -> Option<Landed<Self::Buffer>> {
        self.poll(sink);
        None
    }

    /// Does timed work. It is called at most every few microseconds while the worker is polled, with
    /// the time since the worker began.
    fn tick(&mut self, now: Duration, sink: &mut impl Sink<Self::Address, Self::Buffer>);

    /// How many frames that [end a message](Header::ends_message) would be receivable if this process
    /// exited now. If that is not all those pushed, the transport sets about finding out, and is asked
    /// again. With `last_word` the answer goes into a close report, and is worth a system call.
    fn confirm(&mut self, link: LinkId, last_word: bool) -> u64;

    /// How often a handshake or a frame has had to be sent again on `link`.
    fn retries(&self, _link: LinkId) -> u64 {
        0
    }

    /// Whether an [answer](Header::is_answer) that was pushed may yet have to be sent again, which would take a
    /// poll. A close waits while this holds.
    fn is_answering(&mut self, _link: LinkId) -> bool {
        false
    }

    /// Finds out whether an awaited peer still lives, on a link where death is silent. It is called
    /// about once a second.
    fn probe(&mut self, link: LinkId);

    /// Whether `buffer` is better pulled than sent eagerly, though it is within [`Limits::eager`].
    fn prefers_pull(&self, link: LinkId, buffer: &Self::Buffer) -> bool;

    /// Lets the peer read `buffer` where it lies, if that is possible.
    fn expose(&mut self, link: LinkId, buffer: &Self::Buffer) -> Option<Exposure>;

    /// Copies `buffer` into handover memory, if the link has any left. The result is durable.
    fn hand_over(&mut self, link: LinkId, buffer: &mut Self::Buffer) -> Option<Exposure>;

    /// Makes an exposed `buffer` safe to give back although the peer may still try to read it: the
    /// peer then gets the original bytes or an error. The transport may swap in a copy and keep the
    /// original. A durable exposure stays valid. [`unexpose`](Self::unexpose) or
    /// [`release`](Self::release) still follows.
    fn retract(&mut self, link: LinkId, exposure: Exposure, buffer: &mut Self::Buffer);

    /// Ends an exposure that the peer has finished with, or was never told of.
    fn unexpose(&mut self, link: LinkId, exposure: Exposure);

    /// Fills the empty `buffer`, which has the room, with the first `length` bytes at `remote`.
    /// `length` is not zero. The transport queues the work if it must.
    fn pull(
        &mut self,
        link: LinkId,
        remote: Remote,
        length: usize,
        buffer: Self::Buffer,
        id: PullId,
    ) -> Pull<Self::Buffer>;

    /// Writes `buffer`, which is not empty, at `remote`, if the link can do that without the peer's worker. It
    /// ends as a pull does, and in order with the link's pulls.
    fn write(
        &mut self,
        _: LinkId,
        _: Remote,
        buffer: Self::Buffer,
        _: PullId,
    ) -> Pull<Self::Buffer> {
        Pull::Unable(buffer)
    }

    /// A view of the `length` bytes at `remote` that copies nothing, if that is possible. Dropping it
    /// leads to [`Sink::returned`] with `sequence`.
    fn lend(
        &mut self,
        link: LinkId,
        remote: Remote,
        length: usize,
        sequence: u64,
    ) -> Option<Self::Buffer>;

    /// Says that `link` has been idle for a second or more, so that it can be kept in less memory until its next use.
    /// Returns false to be told again later.
    fn stow(&mut self, _link: LinkId, _: &Addresses<Self::Address>) -> bool {
        true
    }

    /// Takes a link down. No more of its frames are handed over, and a later poll or tick reports `cause`.
    fn sever(&mut self, link: LinkId, cause: Cause);

    /// Forgets a link that is down, with whatever exposures it still has.
    fn release(&mut self, link: LinkId);
}
