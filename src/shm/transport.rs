//! The `sm` transport, and what it does for each frame.

use std::{os::fd::OwnedFd, rc::Rc, time::Duration};

use hashbrown::HashMap;
use rustix::event::epoll;
use slab::Slab;

use super::{
    bulk::{CHUNK, Holders, Traffic},
    connecting::{Doorway, NEWCOMER, Redial},
    failed_to,
    housekeeping::Rounds,
    link::{Connection, Link, Role},
    outlet::{INLINE, Outlet},
    roster::Roster,
    socket,
};
use crate::{
    Address,
    fork::Socket,
    memory::{
        Bytes, Lender, Memory, Pool, Ticket,
        prefetch::{self, Lines},
    },
    proto::{
        Cause, Exposure, Header, Limits, LinkId, Payload, PeerIndex, Pull, PullId, Remote, Sink,
        Transport, Urgency,
    },
    unix,
};

pub(super) const LIMITS: Limits = Limits {
    frame: CHUNK,
    eager: 256 << 10,
    window_messages: 4096,
    window_bytes: 2 << 20,
    hands_over: true,
};
/// From this size, a pool buffer is read where it lies. Below it, two copies cost less than the reply.
const LEAST_PULLED: usize = 8 << 10;

/// A burst begins in short pieces, so that the receiver soon has one to copy while the sender copies the next. It
/// goes on in whole chunks, which cost less for each byte.
const FIRST_PIECES: usize = 16 << 10;

/// In a conversation, the first polls that find no answer each pause. Between separate caches the answer is then seen
/// sooner, by up to a tenth. These span a round trip, and leave later polls as quick as any.
const PAUSES: u32 = 32;

/// What has been sent since a link was last read.
#[derive(Clone, Copy, Default)]
struct Burst {
    has_message: bool,
    /// The bytes of all but the shortest frames.
    bytes: usize,
}

pub(crate) struct SharedMemory {
    pub(super) links: Slab<Link>,
    pub(super) roster: Roster,
    burst: Burst,
    /// How many more polls that find no answer are to pause.
    pauses: u32,
    /// The link that last took a frame into its ring, and that body's length. The reply to what comes next is likely to
    /// be the same.
    last_written: (u32, usize),
    /// Where the next answer's body is likely to lie. Each poll asks for these lines, so that they come together with
    /// the record that announces them and not after it.
    pub(super) expected: Lines,
    /// It grows whenever a frame is read or a long one pushed, or a link begins or ends.
    pub(super) activity: u64,
    pub(super) lender: Rc<Lender>,
    pub(super) pool: Rc<Pool>,
    pub(super) holders: Holders,

    pub(super) address: Address,
    pub(super) listener: Socket,
    pub(super) epoll: OwnedFd,
    /// Connected sockets whose hello has not been read.
    pub(super) greeting: Vec<Socket>,
    pub(super) doorways: HashMap<Address, Doorway>,
    pub(super) redials: Vec<Redial>,
    /// Links that are no longer up, and have not been reported.
    pub(super) ending: Vec<u32>,
    pub(super) incarnations: u64,
    pub(super) rounds: Rounds,
    pub(super) connect_timeout: Duration,
    pub(super) handover_limit: usize,
}

impl SharedMemory {
    /// Starts listening. `address` must be complete, since it is what peers are told.
    pub fn new(
        address: Address,
        pool: Rc<Pool>,
        connect_timeout: Duration,
        handover_limit: usize,
    ) -> Result<Self, Cause> {
        let listener = socket::name_of(&address).and_then(|name| unix::listen(&name));
        let transport = Self {
            links: Slab::new(),
            roster: Roster::default(),
            burst: Burst::default(),
            pauses: 0,
            last_written: (0, 0),
            expected: Lines::default(),
            activity: 0,
            lender: Rc::default(),
            pool,
            holders: Holders::default(),
            address,
            listener: listener.map_err(failed_to("listen on a Unix socket"))?,
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)
                .map_err(failed_to("create an epoll descriptor"))?,
            greeting: Vec::new(),
            doorways: HashMap::new(),
            redials: Vec::new(),
            ending: Vec::new(),
            incarnations: 0,
            rounds: Rounds::default(),
            connect_timeout,
            handover_limit,
        };
        transport.watch(&transport.listener, NEWCOMER)?;
        Ok(transport)
    }

    /// Reads the hot link at `place` on the roster. As a call, this adds a tenth to the latency.
    #[inline(always)]
    fn read(&mut self, place: usize, sink: &mut impl Sink<Address, Memory>) {
        self.pauses = if self.burst.has_message { PAUSES } else { 0 };
        if self.burst.has_message
            && let Some(link) = self.links.get(self.last_written.0 as usize)
        {
            link.tx.prepare_next(self.last_written.1);
        }
        let link = &mut self.links[self.roster.hot_link(place) as usize];
        let Some(lookout) = link.read_first(sink, self.burst.has_message, &mut self.activity)
        else {
            return self.read_all(place, sink);
        };
        (self.burst, self.expected) = Default::default();
        // SAFETY: the lookout is that link's.
        unsafe { self.roster.watch(place, lookout) };
    }

    #[inline(never)]
    fn read_all(&mut self, place: usize, sink: &mut impl Sink<Address, Memory>) {
        let id = self.roster.hot_link(place);
        let (link, has_sent) =
            (&mut self.links[id as usize], std::mem::take(&mut self.burst).has_message);
        let polled = link.poll(sink, has_sent, &mut self.activity);
        // In a stream that would take each line from a sender that is still writing it.
        let next_body = std::mem::take(&mut link.next_body);
        self.expected = if has_sent { next_body } else { Lines::default() };
        match polled {
            // SAFETY: the lookout is that link's.
            Ok(lookout) => unsafe { self.roster.watch(place, lookout) },
            Err(cause) => self.sever(LinkId(id), cause),
        }
    }

    #[cold]
    fn pass_on_returns(&self, sink: &mut impl Sink<Address, Memory>) {
        self.lender.collect_returns(|ticket| {
            if let Some(link) = self
                .links
                .get(ticket.link as usize)
                .filter(|link| link.incarnation == ticket.incarnation)
            {
                sink.returned(link.peer, ticket.sequence);
            }
        });
    }

    #[inline(never)]
    fn push_slowly(
        &mut self,
        id: LinkId,
        header: Header,
        body: Bytes<'_>,
        urgency: Urgency,
    ) -> bool {
        if body.len() > self.piece(id) && urgency == Urgency::Data {
            return false;
        }
        let link = &mut self.links[id.0 as usize];
        let pushed = link.push_long_quickly(header, body) || link.push(header, body, urgency);
        if pushed {
            self.activity += 1;
            self.burst.bytes = self.burst.bytes.saturating_add(body.len());
            if header.ends_message() {
                let (length, traffic) = match std::mem::replace(&mut self.burst.has_message, true) {
                    false => (self.burst.bytes, Traffic::Conversation),
                    true => (body.len(), Traffic::Stream),
                };
                if body.len() > INLINE && urgency == Urgency::Data {
                    link.prepare(length, traffic);
                }
            }
        }
        // Only a whole message calls for no answer.
        if header.kind != Header::WHOLE && !std::mem::replace(&mut link.hot, true) {
            self.roster.warm(id.0);
        }
        pushed
    }

    fn outlet(&mut self, id: LinkId) -> Option<&mut Outlet> {
        match &mut self.links[id.0 as usize].role {
            Role::Opener(outlet) => Some(outlet),
            Role::Acceptor(_) => None,
        }
    }
}

impl Transport for SharedMemory {
    type Address = Address;
    type Buffer = Memory;

    fn open(&mut self, address: &Address, peer: PeerIndex) -> Result<LinkId, Cause> {
        self.call(address, peer)
    }

    fn limits(&self, _: LinkId) -> &'static Limits {
        &LIMITS
    }

    #[inline]
    fn piece(&self, _: LinkId) -> usize {
        if self.burst.bytes < CHUNK || self.holders.are_many() { FIRST_PIECES } else { CHUNK }
    }

    fn is_connecting(&self, link: LinkId) -> bool {
        matches!(self.links[link.0 as usize].connection, Connection::Calling(_))
    }

    #[inline(always)]
    fn push(&mut self, link: LinkId, header: Header, body: Bytes<'_>, urgency: Urgency) -> bool {
        self.push_small(link, header, body) || self.push_slowly(link, header, body, urgency)
    }

    /// It takes any body that fits in the ring.
    #[inline(always)]
    fn push_small(&mut self, link: LinkId, header: Header, body: Bytes<'_>) -> bool {
        if !self.links[link.0 as usize].push_quickly(header, body) {
            return false;
        }
        self.burst.has_message |= header.ends_message();
        self.last_written = (link.0, body.len());
        true
    }

    #[inline(always)]
    fn poll(&mut self, sink: &mut impl Sink<Address, Memory>) {
        self.expected.each(prefetch::for_reading);
        self.roster.check_one_cold();
        let mut from = 0;
        while let Some(place) = self.roster.next_ready(from) {
            self.read(place, sink);
            from = place + 1;
        }
        if self.burst.has_message && self.pauses > 0 {
            self.pauses -= 1;
            std::hint::spin_loop();
        }
        if self.lender.has_returns() {
            self.pass_on_returns(sink);
        }
    }

    fn tick(&mut self, now: Duration, sink: &mut impl Sink<Address, Memory>) {
        self.keep_house(now, sink);
    }

    fn retries(&self, link: LinkId) -> u64 {
        self.links[link.0 as usize].retries
    }

    fn confirm(&mut self, link: LinkId, last_word: bool) -> u64 {
        self.links[link.0 as usize].confirm(last_word)
    }

    /// Death is never silent here: the peer's socket closes.
    fn probe(&mut self, _: LinkId) {}

    #[inline]
    fn prefers_pull(&self, _: LinkId, buffer: &Memory) -> bool {
        buffer.len() >= LEAST_PULLED && buffer.region(&self.pool).is_some()
    }

    fn expose(&mut self, link: LinkId, buffer: &Memory) -> Option<Exposure> {
        self.outlet(link)?.expose(buffer)
    }

    fn hand_over(&mut self, link: LinkId, buffer: &mut Memory) -> Option<Exposure> {
        self.links[link.0 as usize].is_open().then(|| self.outlet(link)?.hand_over(buffer))?
    }

    fn retract(&mut self, link: LinkId, exposure: Exposure, buffer: &mut Memory) {
        if self.links[link.0 as usize].peer_may_read
            && let Some(outlet) = self.outlet(link)
        {
            outlet.swap_for_copy(exposure, buffer);
        }
    }

    fn unexpose(&mut self, link: LinkId, exposure: Exposure) {
        if let Some(outlet) = self.outlet(link) {
            outlet.unexpose(exposure);
        }
    }

    fn pull(
        &mut self,
        link: LinkId,
        remote: Remote,
        length: usize,
        mut buffer: Memory,
        _: PullId,
    ) -> Pull<Memory> {
        let Role::Acceptor(inlet) = &mut self.links[link.0 as usize].role else {
            return Pull::Unable(buffer);
        };
        let result = inlet.bytes(remote.address, length).map(|bytes| buffer.append(bytes));
        Pull::Ended(buffer, result)
    }

    fn lend(&mut self, id: LinkId, remote: Remote, length: usize, sequence: u64) -> Option<Memory> {
        let link = &mut self.links[id.0 as usize];
        let Role::Acceptor(inlet) = &mut link.role else { return None };
        let ticket = Ticket { link: id.0, incarnation: link.incarnation, sequence };
        self.lender.lend(inlet.view(remote.address, length).ok()?, remote.address, length, ticket)
    }

    #[cold]
    fn sever(&mut self, link: LinkId, cause: Cause) {
        self.end(link.0, |link| link.sever(cause));
    }

    fn release(&mut self, link: LinkId) {
        self.roster.remove(link.0);
        self.links.remove(link.0 as usize);
        self.doorways.retain(|_, doorway| doorway.link != Some(link.0));
    }
}
