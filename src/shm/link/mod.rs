//! One link: pushing frames into it, waking its peer, and the account that it leaves when it ends. Frames come out
//! in `read`.

mod read;

pub(super) use read::Reading;

use super::{
    bulk::Traffic,
    inlet::Inlet,
    outlet::{INLINE, Outlet},
    overflow::Spare,
    pace::Pace,
    ring::{News, RingConsumer, RingProducer},
    segment::{Farewell, Segment},
    socket::{self, Call},
};
use crate::{
    fork::Socket,
    memory::{Bytes, prefetch::Lines},
    proto::{Cause, Header, PeerIndex, Receipt, Urgency},
    unix,
};

pub(super) enum Role {
    Opener(Outlet),
    Acceptor(Inlet),
}

pub(super) enum Connection {
    /// Frames can be pushed, but the peer has not been told of the link.
    Calling(Box<Call>),
    Up(Socket),
    /// The peer is gone. What it sent before is still to be read.
    HungUp(Cause),
    /// We have dropped the link, and have yet to say so.
    Severed(Cause),
    /// Its end has been reported.
    Down,
}

#[repr(C)]
pub(super) struct Link {
    pub rx: RingConsumer,
    /// How many frames that end a message have been read.
    taken: u64,
    pace: Pace,
    /// Where the next body will lie if it is like the last, and that was of a few lines.
    pub next_body: Lines,
    pub peer: PeerIndex,
    /// It is in the list of links that every poll reads.
    pub hot: bool,
    /// The peer may go on reading our arena, though the link is no longer up.
    pub peer_may_read: bool,
    /// Since it ended, the listener has been checked for a link from the same peer.
    pub checked_for_twin: bool,
    pub tx: RingProducer,
    /// How many frames that end a message have been pushed.
    ended: u64,
    /// The rings point into this.
    pub segment: Segment,
    pub role: Role,
    spare: Spare,
    pub connection: Connection,
    /// Tells it from the other links that have had its place.
    pub incarnation: u64,
    /// How far it had been read at the last sweep.
    pub swept_at: u64,
    /// How often its hello had to be tried again.
    pub retries: u64,
    /// The last frame to be pushed found no room.
    is_blocked: bool,
    /// The peer has been told that we may sleep.
    naps: bool,
    /// The released position when the peer was last told of room.
    announced_room: u64,
}

impl Link {
    pub fn new(
        segment: Segment,
        role: Role,
        connection: Connection,
        peer: PeerIndex,
        incarnation: u64,
    ) -> Self {
        // SAFETY: the rings and the segment live and die together, in this value.
        let [forward, reply, overflow] = unsafe { segment.rings() };
        let (tx, rx, spare) = match role {
            Role::Opener(_) => (forward, reply, Spare::Reading(RingConsumer::new(overflow, 0))),
            Role::Acceptor(_) => (
                reply,
                forward,
                Spare::Writing { ring: RingProducer::new(overflow, 0), overflowing: false },
            ),
        };
        let (tx, rx) = (RingProducer::new(tx, 0), RingConsumer::new(rx, 0));
        Self {
            rx,
            taken: 0,
            pace: Pace::new(),
            next_body: Lines::default(),
            peer,
            hot: true,
            peer_may_read: true,
            checked_for_twin: false,
            tx,
            ended: 0,
            segment,
            role,
            spare,
            connection,
            incarnation,
            swept_at: 0,
            retries: 0,
            is_blocked: false,
            naps: false,
            announced_room: 0,
        }
    }

    /// Whether frames can still be pushed.
    #[inline]
    pub fn is_open(&self) -> bool {
        matches!(self.connection, Connection::Up(_) | Connection::Calling(_))
    }

    /// Whether frames can still be read, which puts it on the roster.
    pub fn is_readable(&self) -> bool {
        self.is_open() || matches!(self.connection, Connection::HungUp(_))
    }

    /// Pushes a short frame for which room is already known of.
    #[inline(always)]
    pub fn push_quickly(&mut self, header: Header, body: Bytes<'_>) -> bool {
        let pushed = self.tx.push_quickly_within(INLINE, header.kind, header.word, body);
        if pushed {
            self.note_pushed(header);
        }
        pushed
    }

    /// Pushes a frame by way of the arena, if room is already known of.
    #[inline(always)]
    pub fn push_long_quickly(&mut self, header: Header, body: Bytes<'_>) -> bool {
        let Role::Opener(outlet) = &mut self.role else { return false };
        let pushed = body.len() > INLINE
            && !self.is_blocked
            && outlet.push_quickly(&mut self.tx, header, body);
        if pushed {
            self.note_pushed(header);
        }
        pushed
    }

    #[inline(always)]
    fn note_pushed(&mut self, header: Header) {
        self.ended += u64::from(header.ends_message());
        self.announce(News::Record);
    }

    /// Gets ready for another message like the one of `length` bytes that has just gone by way of the arena.
    #[inline(always)]
    pub fn prepare(&mut self, length: usize, traffic: Traffic) {
        if let Role::Opener(outlet) = &mut self.role {
            outlet.bulk.prepare(length, &self.tx, traffic);
        }
    }

    #[inline(never)]
    pub fn push(&mut self, header: Header, body: Bytes<'_>, urgency: Urgency) -> bool {
        let (is_open, spilled) = (self.is_open(), self.spilled());
        let Self { tx, segment, spare, .. } = self;
        let pushed = is_open
            && match &mut self.role {
                Role::Acceptor(_) => {
                    tx.push(header.kind, header.word, body)
                        || (spare.overflow(tx) && tx.push(header.kind, header.word, body))
                }
                Role::Opener(outlet) => {
                    outlet.push(tx, segment, header, body)
                        || (urgency == Urgency::Parting && outlet.spill(tx, segment, header, body))
                }
            };
        self.is_blocked = !pushed;
        self.ended += u64::from(pushed && header.ends_message());
        if pushed || self.spilled() != spilled {
            self.announce(News::Record);
        }
        pushed
    }

    /// How many records have gone by a detour. The one that ends it is news too, since reading it frees room.
    fn spilled(&self) -> u64 {
        match &self.role {
            Role::Opener(outlet) => outlet.spilled(),
            Role::Acceptor(_) => 0,
        }
    }

    /// Wakes the peer if it sleeps for `news`.
    #[inline(always)]
    fn announce(&mut self, news: News) {
        if self.segment.their_nap().is_possible() {
            self.wake_peer(news);
        }
    }

    #[cold]
    fn wake_peer(&mut self, news: News) {
        let is_new = news == News::Record
            || std::mem::replace(&mut self.announced_room, self.rx.released())
                != self.rx.released();
        if let Connection::Up(socket) = &self.connection
            && is_new
            && self.segment.their_nap().claim(news)
        {
            socket::wake(socket);
        }
    }

    /// Asks the peer to wake us. Returns whether it has only now been told that we may sleep.
    pub fn begin_nap(&mut self) -> bool {
        self.pace.stop_resting();
        self.segment.our_nap().begin(if self.is_blocked { News::Room } else { News::Record });
        !std::mem::replace(&mut self.naps, true)
    }

    pub fn end_nap(&self) {
        if self.naps {
            self.segment.our_nap().end();
        }
    }

    pub fn stay_awake(&mut self) {
        if std::mem::take(&mut self.naps) {
            self.segment.our_nap().stay_awake();
        }
    }

    /// Gives back all the room that can be, on both rings.
    pub fn tidy(&mut self) {
        self.rx.release();
        self.announce(News::Room);
        self.spare.end_overflow(&mut self.tx);
        let spilled = self.spilled();
        if let Role::Opener(outlet) = &mut self.role {
            outlet.tidy(&mut self.tx, &self.segment);
        }
        if self.spilled() != spilled {
            self.announce(News::Record);
        }
    }

    fn taken_by_peer(&self) -> u64 {
        self.segment.words().taken.get().min(self.ended)
    }

    /// A frame is safe as soon as it is pushed, provided that the peer has the segment and still lives.
    pub fn confirm(&self, last_word: bool) -> u64 {
        match &self.connection {
            Connection::Up(socket)
                if self.segment.heard().is_none()
                    && !(last_word
                        && self.taken_by_peer() < self.ended
                        && unix::has_hung_up(socket)) =>
            {
                self.ended
            }
            _ => self.taken_by_peer(),
        }
    }

    /// Takes a byte from the socket, and returns the cause if it is a refusal.
    pub fn hear(&self) -> Option<Cause> {
        let Connection::Up(socket) = &self.connection else { return None };
        socket::hear(socket)
    }

    /// Notes that the peer's socket has closed.
    pub fn hang_up(&mut self, refusal: Option<Cause>) {
        let farewell = self.segment.heard();
        self.peer_may_read =
            matches!(farewell, Some(Farewell::ClosedWithLoans | Farewell::Severed));
        self.connection = Connection::HungUp(match farewell {
            Some(Farewell::Closed | Farewell::ClosedWithLoans) => Cause::Closed,
            Some(Farewell::Severed) => Cause::Unreachable("it dropped the connection"),
            None => refusal.unwrap_or(Cause::Died),
        });
        self.tx.hold();
    }

    /// Drops the link, unless it is down already.
    pub fn sever(&mut self, cause: Cause) {
        match self.connection {
            Connection::Calling(_) => self.peer_may_read = false,
            Connection::Up(_) | Connection::HungUp(_) => self.segment.say(Farewell::Severed),
            Connection::Severed(_) | Connection::Down => return,
        }
        self.connection = Connection::Severed(cause);
        self.tx.hold();
    }

    /// What became of the frames pushed on a link that is no longer up.
    pub fn receipt(&self) -> Receipt {
        let still_reading = self.peer_may_read && matches!(self.connection, Connection::Severed(_));
        Receipt { arrived: self.taken_by_peer(), rest_unknown: still_reading }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if let (Role::Opener(outlet), true) = (&mut self.role, self.peer_may_read) {
            outlet.abandon(self.segment.heard().is_none());
        }
    }
}
