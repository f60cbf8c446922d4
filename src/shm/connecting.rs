//! How links begin: dialling, with retries, and accepting.
//!
//! Workers in different network namespaces cannot reach each other's names. If they have met over a socket in a
//! shared folder, that socket is a *doorway* for the one that dialled, and its hello brings the other a doorway back.

use std::{os::fd::AsFd, rc::Rc, time::Duration};

use rustix::{event::epoll, io::Errno};

use super::{
    SharedMemory, failed_to,
    inlet::Inlet,
    link::{Connection, Link, Role},
    outlet::Outlet,
    roster::Heat,
    segment::Segment,
    socket::{self, Call, Greeting, Hello, Refusal},
};
use crate::{
    Address,
    fork::Socket,
    proto::{Cause, LinkId, PeerIndex},
    unix,
};

/// The epoll token of the listener and of sockets whose hello has not come. That of a link is its place.
pub(super) const NEWCOMER: u64 = u64::MAX;
/// The bounds on the wait between two tries at a hello.
const REDIAL_AFTER: [Duration; 2] = [Duration::from_micros(100), Duration::from_millis(100)];

/// A link whose hello has yet to go.
pub(super) struct Redial {
    pub link: u32,
    /// When it was first tried again.
    since: Option<Duration>,
    pub next: Duration,
}

/// A way to a worker whose name is out of reach.
pub(super) struct Doorway {
    /// It is taken by the call.
    socket: Option<Socket>,
    /// The link that brought or used it, with which it goes.
    pub link: Option<u32>,
}

impl SharedMemory {
    /// Takes a connected socket on which a hello may come.
    pub fn expect_hello(&mut self, socket: Socket) {
        if self.watch(&socket, NEWCOMER).is_ok() {
            self.greeting.push(socket);
        }
    }

    /// Takes a socket that is connected to the worker at `address`, for the first link to it.
    pub fn add_doorway(&mut self, address: Address, socket: Socket) {
        self.doorways.entry(address).or_insert(Doorway { socket: Some(socket), link: None });
    }

    pub fn has_doorway(&self, address: &Address) -> bool {
        self.doorways.contains_key(address)
    }

    pub(super) fn watch(&self, socket: &Socket, token: u64) -> Result<(), Cause> {
        let mut flags = epoll::EventFlags::IN | epoll::EventFlags::RDHUP;
        // A newcomer for which there are no descriptors stays readable, and must not keep the worker awake.
        flags.set(epoll::EventFlags::ET, token == NEWCOMER);
        let data = epoll::EventData::new_u64(token);
        match epoll::add(&self.epoll, socket, data, flags) {
            Err(Errno::EXIST) => epoll::modify(&self.epoll, socket, data, flags),
            added => added,
        }
        .map_err(failed_to("watch a socket"))
    }

    fn add(
        &mut self,
        segment: Segment,
        role: Role,
        connection: Connection,
        peer: PeerIndex,
    ) -> u32 {
        self.incarnations += 1;
        let id =
            self.links.insert(Link::new(segment, role, connection, peer, self.incarnations)) as u32;
        // SAFETY: `release` takes a link off the roster.
        unsafe { self.roster.add(id, self.links[id as usize].rx.lookout(), Heat::Hot) };
        self.rounds.note_news();
        self.activity += 1;
        id
    }

    pub(super) fn call(&mut self, callee: &Address, peer: PeerIndex) -> Result<LinkId, Cause> {
        let (segment, file) =
            Segment::create().map_err(failed_to("create a 20 KiB shared segment"))?;
        let mut call = Call { callee: *callee, segment: file, socket: None, callback: None };
        let id = self.links.vacant_key() as u32;
        if let Some(doorway) = self.doorways.get_mut(callee) {
            call.socket = doorway.socket.take();
            if doorway.link.is_none() {
                let (near, far) = unix::pair().map_err(failed_to("create a pair of sockets"))?;
                (doorway.link, call.callback) = (Some(id), Some(far));
                self.expect_hello(near);
            }
        }
        let role = Role::Opener(Outlet::new(
            Rc::clone(&self.pool),
            self.holders.clone(),
            self.handover_limit,
        ));
        self.add(segment, role, Connection::Calling(Box::new(call)), peer);
        if self.dial(id) {
            self.redials.push(Redial { link: id, since: None, next: Duration::ZERO });
        }
        Ok(LinkId(id))
    }

    /// Tries to send a link's hello. Returns whether that has to be tried again.
    fn dial(&mut self, id: u32) -> bool {
        let (Connection::Calling(call), Some(arena)) =
            (&mut self.links[id as usize].connection, self.pool.arena())
        else {
            return false;
        };
        let result = match call.dial(&self.address, arena) {
            Ok(None) => return true,
            Ok(Some(socket)) => {
                let watched = self.watch(&socket, id.into());
                self.links[id as usize].connection = Connection::Up(socket);
                self.activity += 1;
                watched
            }
            Err(cause) => Err(cause),
        };
        if let Err(cause) = result {
            self.end(id, |link| link.sever(cause));
        }
        false
    }

    /// Each wait is as long as all before it, up to a limit.
    pub(super) fn redial(&mut self, now: Duration) {
        for mut redial in std::mem::take(&mut self.redials) {
            let waited = now - *redial.since.get_or_insert(now);
            if now < redial.next {
                self.redials.push(redial);
            } else if self.dial(redial.link) {
                if waited >= self.connect_timeout {
                    self.end(redial.link, |link| link.sever(Cause::ConnectTimedOut));
                } else {
                    self.links[redial.link as usize].retries += 1;
                    redial.next = now + waited.clamp(REDIAL_AFTER[0], REDIAL_AFTER[1]);
                    self.redials.push(redial);
                }
            }
        }
    }

    /// Takes up the waiting connections whose hello has come. `welcome` says which peer each is.
    pub(super) fn accept(
        &mut self,
        mut welcome: impl FnMut(LinkId, &Address) -> Option<PeerIndex>,
    ) {
        let mut is_starved = false;
        let mut watched = std::mem::take(&mut self.greeting).into_iter();
        loop {
            let is_watched = watched.len() > 0;
            let next =
                watched.next().map_or_else(|| unix::accept(&self.listener), |it| Ok(Some(it)));
            let Ok(Some(socket)) = next else {
                return self.rounds.note_starved(is_starved || next.is_err());
            };
            let refused = match socket::read_hello(&socket, &self.address) {
                Ok(Greeting::Hello(hello)) => self.attach(socket, hello, &mut welcome),
                Ok(waiting) => {
                    is_starved |= matches!(waiting, Greeting::NoDescriptors);
                    if is_watched {
                        self.greeting.push(socket)
                    } else {
                        self.expect_hello(socket)
                    }
                    Ok(())
                }
                Err(refusal) => Err((socket, refusal)),
            };
            if let Err((socket, refusal)) = refused {
                log::debug!("refused a shared-memory connection: {refusal:?}");
                socket::refuse(&socket, refusal);
                let _ = epoll::delete(&self.epoll, &socket);
            }
        }
    }

    fn attach(
        &mut self,
        socket: Socket,
        hello: Hello,
        welcome: impl FnOnce(LinkId, &Address) -> Option<PeerIndex>,
    ) -> Result<(), (Socket, Refusal)> {
        let id = self.links.vacant_key() as u32;
        let (Ok(segment), Ok(())) =
            (Segment::attach(hello.segment.as_fd()), self.watch(&socket, id.into()))
        else {
            return Err((socket, Refusal::CannotAttach));
        };
        let Some(peer) = welcome(LinkId(id), &hello.caller) else {
            return Err((socket, Refusal::AlreadyLinked));
        };
        if hello.callback.is_some() {
            self.doorways
                .entry(hello.caller)
                .or_insert(Doorway { socket: hello.callback, link: Some(id) });
        }
        self.add(segment, Role::Acceptor(Inlet::new(hello.arena)), Connection::Up(socket), peer);
        Ok(())
    }
}
