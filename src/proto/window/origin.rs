//! The side that accesses: a queue for each peer, whose entries begin in order and end in order.

use std::{collections::VecDeque, hash::Hash, sync::Arc};

use zerocopy::{IntoBytes, little_endian::U64};

use super::{
    Denial, Location, MOST_UNANSWERED, Place, Traffic, Update, Windows,
    drain::Account,
    read_off, split_off,
    wire::{self, CHUNK, Fields, Located, Request},
};
use crate::proto::{
    Cause, Engine, Error, Header, LinkId, OpId, OpKind, Payload, Peer, PeerIndex, Piece, Pull,
    PullId, Remote, Transport, Urgency, Violation,
    engine::State,
    ops::{Ops, Phase},
    peers::Sending,
    wire::kind::{WINDOW_MORE, WINDOW_REQUEST},
};

/// Marks the [`PullId`] of an access, the rest of which is its peer.
const ACCESS: u32 = 1 << 31;

pub fn is_access(pull: PullId) -> bool {
    pull.0 & ACCESS != 0
}

/// What an access does.
pub enum Access<B> {
    /// Writes the contents of the buffer.
    Put(B),
    /// Replaces the contents of the buffer with as many bytes.
    Get(B),
    /// Updates a word.
    Update(Update),
}

/// Where an access goes.
#[derive(Clone, Copy)]
pub struct Aim<'a> {
    /// Whose window it is.
    pub peer: Peer,
    /// Where the access starts.
    pub place: Place,
    /// What is known of the window.
    pub location: &'a Location,
}

enum Kind {
    Put,
    Get,
    Update(Update),
    Locate(Location),
}

/// How an access travels.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Way {
    #[default]
    Served,
    Written,
    Read,
}

pub(super) struct Entry<B> {
    /// It is `None` for a put with no completion, and for a locate.
    op: Option<u32>,
    kind: Kind,
    place: Place,
    /// The transport has it during an RDMA, unless that uses a copy.
    buffer: Option<B>,
    len: usize,
    /// How much has been asked for so far.
    pub asked: usize,
    remote: Option<Remote>,
    /// The old word of an update, or the first thing that went wrong.
    result: Result<u64, Cause>,
    /// Its place among all the accesses to its peer.
    pub number: u64,
    /// Whether a flush or close has yet to account for it.
    pub counts: bool,
}

/// A request that has not been answered.
pub(super) struct Asked {
    result_len: usize,
    ends_entry: bool,
    /// It is false once its entry has been given up.
    pub is_awaited: bool,
}

pub(super) struct Origin<B> {
    pub queue: VecDeque<Entry<B>>,
    /// How many at the front are wholly under way, all by `way`.
    pub begun: usize,
    pub way: Way,
    pub asked: VecDeque<Asked>,
    answered: u64,
    pub account: Account,
}

impl<B> Default for Origin<B> {
    fn default() -> Self {
        let (queue, begun, way, asked, answered, account) = Default::default();
        Self { queue, begun, way, asked, answered, account }
    }
}

impl<B> Entry<B> {
    /// Completes its operation, if it has one.
    #[inline(always)]
    pub fn end(self, ops: &mut Ops<B>, peer: Peer, cause: Option<Cause>) {
        let result = cause.map_or(self.result, Err);
        if let Some(index) = self.op {
            let op = ops.at(index);
            (op.buffer, op.detail) = (self.buffer, result.unwrap_or(0));
            match result {
                Ok(_) => ops.succeed(index),
                Err(cause) => ops.complete(index, Err(Error::ended(peer, cause))),
            }
        }
    }
}

impl<B: Payload> Entry<B> {
    /// Takes in what its oldest unanswered request has come to.
    #[inline(always)]
    fn take_result(&mut self, result: Result<B::Piece<'_>, Denial>) -> Result<(), Violation> {
        match (&self.kind, result) {
            (_, Err(denial)) => self.result = self.result.and(Err(Cause::Denied(denial))),
            (Kind::Put, Ok(_)) => {}
            (Kind::Get, Ok(bytes)) => {
                self.buffer.iter_mut().for_each(|buffer| buffer.append(bytes))
            }
            (Kind::Update(_), Ok(mut bytes)) => {
                self.result = Ok(read_off::<U64>(&mut bytes)?.get())
            }
            (Kind::Locate(location), Ok(mut bytes)) => {
                _ = location.set(read_off::<Located>(&mut bytes)?.into());
            }
        }
        Ok(())
    }
}

impl<B: Payload> Origin<B> {
    #[inline(always)]
    fn enqueue(&mut self, op: Option<u32>, kind: Kind, aim: Aim<'_>, buffer: Option<B>) {
        let len = buffer.as_ref().map_or(0, B::size);
        let remote = aim.location.get().copied().flatten().filter(|_| len > 0);
        let counts = !matches!(kind, Kind::Locate(_));
        let (place, result, number) = (aim.place, Ok(0), self.account.note_post());
        self.queue.push_back(Entry {
            op,
            kind,
            place,
            buffer,
            len,
            asked: 0,
            remote,
            result,
            number,
            counts,
        });
    }

    #[inline(always)]
    fn end_first(&mut self, ops: &mut Ops<B>, peer: Peer) {
        let Some(entry) = self.queue.pop_front() else { return };
        self.begun -= 1;
        let failure = entry.result.err().filter(|_| entry.counts);
        self.account.note_end(entry.number, failure, entry.op.is_some());
        entry.end(ops, peer, None);
    }

    pub fn handle_answer(
        &mut self,
        ops: &mut Ops<B>,
        peer: Peer,
        number: u64,
        mut body: B::Piece<'_>,
    ) -> Result<(), Violation> {
        let verdict = wire::parse_verdict(read_off(&mut body)?)?;
        if number.wrapping_sub(self.answered) >= self.asked.len() as u64 {
            return Err(Violation::OutOfTurn);
        }
        while self.answered <= number {
            let Asked { result_len, ends_entry, is_awaited } = self.asked[0];
            let result = match verdict {
                Err(denial) if self.answered == number => Err(denial),
                _ => Ok(split_off(&mut body, result_len)?),
            };
            self.asked.pop_front();
            self.answered += 1;
            if is_awaited {
                self.queue[0].take_result(result)?;
                if ends_entry {
                    self.end_first(ops, peer);
                }
            }
        }
        if body.size() == 0 { Ok(()) } else { Err(Violation::BadFrame) }
    }

    /// Begins what can be begun. Returns false if the link has to be tried again.
    fn pump<T: Transport<Buffer = B>>(&mut self, mut line: Line<'_, T>) -> bool {
        while let Some(entry) = self.queue.get_mut(self.begun) {
            let way = match (&entry.kind, entry.remote) {
                (Kind::Put, Some(_)) => Way::Written,
                (Kind::Get, Some(_)) => Way::Read,
                _ => Way::Served,
            };
            // Requests that were given up may still take effect, until they are answered.
            if way != self.way && (self.begun > 0 || !self.asked.is_empty()) {
                break;
            }
            self.way = way;
            if let Some(remote) = entry.remote {
                if line.begin_rdma(entry, remote) {
                    self.begun += 1;
                } else {
                    entry.remote = None;
                }
                continue;
            }
            if self.asked.len() as u64 >= MOST_UNANSWERED {
                break;
            }
            let Some(asked) = line.ask(entry) else { return false };
            self.begun += usize::from(asked.ends_entry);
            self.asked.push_back(asked);
        }
        true
    }
}

/// What beginning an access needs.
struct Line<'a, T: Transport> {
    transport: &'a mut T,
    link: LinkId,
    peer: PeerIndex,
    store: &'a <T::Buffer as Payload>::Store,
    scratch: &'a mut Vec<u8>,
}

impl<T: Transport> Line<'_, T> {
    /// Sends the next request of `entry`, if the link has room.
    fn ask(&mut self, entry: &mut Entry<T::Buffer>) -> Option<Asked> {
        let (start, left) = (entry.asked, entry.len - entry.asked);
        let (offset, link) = (entry.place.offset + start as u64, self.link);
        let mut header = Header { kind: WINDOW_REQUEST, word: entry.place.window };
        let fields;
        let (len, result_len, body) = match (&entry.kind, &mut entry.buffer) {
            (&Kind::Update(update), _) => {
                fields = Request::Update(update).emit(offset);
                (0, size_of::<u64>(), Piece::of(fields.as_bytes()))
            }
            (Kind::Put, Some(buffer)) if start > 0 => {
                let len = left.min(self.transport.piece(link).max(CHUNK));
                header = Header { kind: WINDOW_MORE, word: offset };
                (len, 0, buffer.piece(start..start + len))
            }
            (Kind::Put, Some(buffer)) => {
                let len = left.min(CHUNK);
                self.scratch.resize(wire::LONGEST, 0);
                let (front, rest) = self.scratch.split_at_mut(size_of::<Fields>());
                front.copy_from_slice(Request::Put.emit(offset).as_bytes());
                buffer.piece(0..len).copy_to(&mut rest[..len]);
                (len, 0, Piece::of(&self.scratch[..size_of::<Fields>() + len]))
            }
            (_, Some(buffer)) => {
                if start == 0 {
                    buffer.clear();
                }
                // Whole lines keep the later pieces aligned.
                let len = left.min(wire::longest_answer(self.transport.limits(link)) - 64);
                fields = Request::Get(len).emit(offset);
                (len, len, Piece::of(fields.as_bytes()))
            }
            (_, None) => {
                fields = Request::Locate.emit(offset);
                (0, size_of::<Located>(), Piece::of(fields.as_bytes()))
            }
        };
        self.transport.push(link, header, body, Urgency::Data).then(|| {
            entry.asked += len;
            Asked { result_len, ends_entry: entry.asked == entry.len, is_awaited: true }
        })
    }

    /// Has the adapter move the entry's buffer, or else a copy in memory that it can reach. Says whether it will.
    fn begin_rdma(&mut self, entry: &mut Entry<T::Buffer>, window: Remote) -> bool {
        let remote = Remote { address: window.address.wrapping_add(entry.place.offset), ..window };
        let (id, len) = (PullId(ACCESS | self.peer.0), entry.len);
        let is_put = matches!(entry.kind, Kind::Put);
        let mut begin = |mut buffer: T::Buffer| {
            let outcome = if is_put {
                self.transport.write(self.link, remote, buffer, id)
            } else {
                buffer.clear();
                self.transport.pull(self.link, remote, len, buffer, id)
            };
            match outcome {
                Pull::Started => None,
                // Only a link that is down ends it at once, and the peer's failure then follows.
                Pull::Unable(buffer) | Pull::Ended(buffer, _) => Some(buffer),
            }
        };
        entry.buffer = entry.buffer.take().and_then(&mut begin);
        let Some(own) = &mut entry.buffer else { return true };
        T::Buffer::allocate(self.store, len).is_some_and(|mut copy| {
            copy.append(own.piece(0..own.size()));
            begin(copy).is_none()
        })
    }
}

impl<A: Eq + Hash, B: Payload> State<A, B> {
    /// The adapter has finished with the first access in a peer's queue.
    pub(in crate::proto) fn end_rdma(
        &mut self,
        id: PullId,
        mut moved: B,
        result: Result<(), Cause>,
    ) {
        let index = PeerIndex(id.0 & !ACCESS);
        let peer = self.peers[index].handle;
        let origin = &mut Traffic::with(&mut self.windows.by_peer, peer).origin;
        let entry = origin.queue.front_mut().expect("an RDMA keeps its entry");
        match (&mut entry.buffer, &entry.kind) {
            (None, _) => entry.buffer = Some(moved),
            (Some(own), Kind::Get) => own.replace(moved.piece(0..moved.size())),
            (Some(_), _) => {}
        }
        entry.result = result.map(|()| 0);
        origin.end_first(&mut self.ops, peer);
        self.schedule(index);
    }
}

impl<T: Transport> Engine<T> {
    /// Whether `peer` is open and has no access unfinished, so that one made now by other means is in order.
    #[inline(always)]
    pub fn is_clear_for_access(&mut self, peer: Peer) -> bool {
        let State { peers, windows, .. } = &mut self.state;
        peers.get(peer).is_some_and(|record| {
            record.outbound.state == Sending::Open && record.outbound.fault.is_none()
        }) && Traffic::find(&mut windows.by_peer, peer)
            .is_none_or(|traffic| traffic.origin.queue.is_empty())
    }

    /// Gives an operation to an access that has ended by other means. An update's result is its old word.
    pub fn post_ended(&mut self, access: Access<T::Buffer>, result: Result<u64, Error>) -> OpId {
        let (kind, buffer) = match access {
            Access::Put(buffer) | Access::Get(buffer) => (OpKind::Transfer, Some(buffer)),
            Access::Update(_) => (OpKind::Update, None),
        };
        let (id, op) = self.state.ops.begin(kind, Phase::Running, buffer);
        op.detail = result.unwrap_or(0);
        self.state.ops.complete(id.index, result.map(drop));
        id
    }

    /// Starts an access, which completes when it has taken effect. Whatever goes wrong is reported then.
    #[inline(always)]
    pub fn post_access(&mut self, aim: Aim<'_>, access: Access<T::Buffer>) -> OpId {
        if let Err(error) = self.check_open(aim.peer) {
            return self.post_ended(access, Err(error));
        }
        let (op_kind, kind, buffer) = match access {
            Access::Put(buffer) => (OpKind::Transfer, Kind::Put, Some(buffer)),
            Access::Get(buffer) => (OpKind::Transfer, Kind::Get, Some(buffer)),
            Access::Update(update) => (OpKind::Update, Kind::Update(update), None),
        };
        let (id, _) = self.state.ops.begin(op_kind, Phase::Running, None);
        self.queue_access(Some(id.index), kind, aim, buffer);
        id
    }

    /// Starts a put of a copy of `bytes`, with no completion, unless too much is ahead of it.
    pub fn put_detached(
        &mut self,
        aim: Aim<'_>,
        bytes: <T::Buffer as Payload>::Piece<'_>,
    ) -> Result<(), Error> {
        self.check_open(aim.peer)?;
        let origin = &Traffic::with(&mut self.state.windows.by_peer, aim.peer).origin;
        if origin.begun < origin.queue.len() || origin.begun as u64 >= MOST_UNANSWERED {
            return Err(Error::Full(aim.peer));
        }
        let mut copy = T::Buffer::allocate(&self.state.store, bytes.size())
            .ok_or(Error::OutOfMemory(bytes.size()))?;
        copy.append(bytes);
        self.queue_access(None, Kind::Put, aim, Some(copy));
        Ok(())
    }

    #[inline(always)]
    fn queue_access(
        &mut self,
        op: Option<u32>,
        kind: Kind,
        aim: Aim<'_>,
        buffer: Option<T::Buffer>,
    ) {
        let windows = &mut self.state.windows;
        let origin = &mut Traffic::with(&mut windows.by_peer, aim.peer).origin;
        // A locate that is under way holds the other reference.
        if buffer.is_some() && aim.location.get().is_none() && Arc::strong_count(aim.location) == 1
        {
            origin.enqueue(None, Kind::Locate(Arc::clone(aim.location)), aim, None);
        }
        origin.enqueue(op, kind, aim, buffer);
        windows.next_look = windows.next_look.min(windows.next_probe);
        if !self.send_accesses(aim.peer.index) {
            self.state.schedule(aim.peer.index);
        }
    }

    /// Takes a peer's accesses, and the flushes that wait for them, as far as they can go. Returns false if the
    /// link has to be tried again.
    #[inline(never)]
    pub(super) fn send_accesses(&mut self, index: PeerIndex) -> bool {
        let State { peers, windows: Windows { by_peer, scratch, .. }, store, ops, groups, .. } =
            &mut self.state;
        let (peer, outbound) = (peers[index].handle, &peers[index].outbound);
        let Some(Traffic { origin, .. }) = Traffic::find(by_peer, peer) else { return true };
        if let Some(cause) = &outbound.fault {
            origin.give_up(ops, peer, **cause);
        }
        origin.account.end_drains(groups, ops, peer);
        let transport = &mut self.transport;
        outbound.route.is_none_or(|route| {
            origin.pump(Line { transport, link: route.link, peer: index, store, scratch })
        })
    }
}
