//! Ranks with a real engine each, on one simulated network. Every call and completion passes the checkers.

use std::{
    cell::{RefCell, RefMut},
    collections::BTreeMap,
    rc::Rc,
    time::Duration,
};

use drainline::{
    Awaiting, Claim, CloseReport, Direction, Envelope, Error, OpId, Peer, PeerStatus, Selector,
    proto::{Amount, Engine, Landing, Scope, SendMode},
};

use crate::{
    Faults, Filter, Message, Outcome, Rank, Room, Settings, Ticket,
    net::{Net, Port, Served, World},
    one_sided::Opened,
    oracle::{AccountId, Closing, Oracle, Purpose},
    payload::{Body, Load, Store},
};

/// A message that a rank has set aside.
#[derive(Clone, Copy, Debug)]
pub struct Claimed {
    claim: Claim,
    receive: Ticket,
}

pub(crate) struct Node {
    pub engine: Engine<Port>,
    pub store: Rc<Store>,
    /// The handle that the rank uses for each other.
    handles: Vec<Option<Peer>>,
    accounts: BTreeMap<Peer, AccountId>,
    /// The operations that have not completed.
    pub pending: BTreeMap<OpId, Ticket>,
    /// Those of them that are closes, with their deadlines.
    pub closes: Vec<(Ticket, Duration)>,
    pub loans: Vec<Load>,
    pub claims: Vec<Claimed>,
    pub opened: BTreeMap<Peer, Opened>,
}

impl Node {
    fn owes_answers(&mut self) -> bool {
        let is_owed = |status: PeerStatus| status.awaiting == Some(Awaiting::Answer);
        self.engine.peers().into_iter().any(|peer| self.engine.status(peer).is_ok_and(is_owed))
    }
}

/// A simulated job.
///
/// Calls name ranks, and connect them at first use. They may be made for a rank that is stopped, but not for one
/// that is gone.
pub struct Cluster {
    pub(crate) net: Rc<RefCell<Net>>,
    pub(crate) nodes: Vec<Option<Node>>,
    pub(crate) oracle: Oracle,
    pub(crate) polls: u64,
}

impl Cluster {
    /// Ranks that are all polling, and know nothing of each other.
    pub fn new(settings: Settings) -> Self {
        let (ranks, budget) = (settings.ranks, settings.budget);
        let net = Rc::new(RefCell::new(Net::new(settings)));
        let node = |rank| {
            let store = Rc::<Store>::default();
            let port = Port { rank, net: Rc::clone(&net), store: Rc::clone(&store) };
            let mut engine = Engine::new(port, Rc::clone(&store), budget, rank << 16);
            engine.serve(Box::new(Served { rank, windows: net.borrow().world.windows.clone() }));
            Some(Node {
                engine,
                store,
                handles: vec![None; ranks as usize],
                accounts: BTreeMap::new(),
                pending: BTreeMap::new(),
                closes: Vec::new(),
                loans: Vec::new(),
                claims: Vec::new(),
                opened: BTreeMap::new(),
            })
        };
        Self { nodes: (0..ranks).map(node).collect(), net, oracle: Oracle::default(), polls: 0 }
    }

    pub(crate) fn world(&self) -> RefMut<'_, World> {
        RefMut::map(self.net.borrow_mut(), |net| &mut net.world)
    }

    pub(crate) fn node(&mut self, rank: Rank) -> &mut Node {
        self.nodes[rank as usize].as_mut().expect("the rank is gone")
    }

    /// The virtual time.
    pub fn now(&self) -> Duration {
        self.world().now
    }

    /// Changes what goes wrong from now on.
    pub fn set_faults(&mut self, faults: Faults) {
        self.world().settings.faults = faults;
    }

    /// Connects `rank` to `to`, which opens a peer that was closed.
    pub fn connect(&mut self, rank: Rank, to: Rank) -> Peer {
        self.retire_account(rank, to);
        let node = self.node(rank);
        let peer = node.engine.connect(&to);
        node.handles[to as usize] = Some(peer);
        peer
    }

    /// Forgets the account of a peer that has been closed, since connecting begins another.
    fn retire_account(&mut self, rank: Rank, to: Rank) {
        if let Some(peer) = self.node(rank).handles[to as usize]
            && self.is_closed(rank, peer)
        {
            log::debug!("rank {rank} connects again to {to}");
            self.node(rank).accounts.remove(&peer);
        }
    }

    fn is_closed(&mut self, rank: Rank, peer: Peer) -> bool {
        let account = self.node(rank).accounts.get(&peer).copied();
        account.is_some_and(|id| self.oracle.accounts[id].is_closing)
            && self
                .node(rank)
                .engine
                .status(peer)
                .is_ok_and(|status| status.sending != Direction::Closing)
    }

    pub(crate) fn peer(&mut self, rank: Rank, to: Rank) -> Peer {
        self.node(rank).handles[to as usize].unwrap_or_else(|| self.connect(rank, to))
    }

    fn selector(&mut self, rank: Rank, filter: Filter) -> (Selector, Option<Peer>) {
        let source = filter.source.map(|source| self.peer(rank, source));
        (source.map_or(filter.tags(), |peer| filter.tags().from_peer(peer)), source)
    }

    /// The scope of a flush or close, and the accounts in it.
    fn scope(&mut self, rank: Rank, to: Option<Rank>) -> (Scope, Vec<AccountId>) {
        if let Some(peer) = to.map(|to| self.peer(rank, to)) {
            return (
                Scope::Peer(peer),
                self.node(rank).accounts.get(&peer).copied().into_iter().collect(),
            );
        }
        let accounts = self.node(rank).accounts.clone().into_iter();
        (
            Scope::Worker,
            accounts.filter(|&(peer, _)| !self.is_closed(rank, peer)).map(|(_, id)| id).collect(),
        )
    }

    pub(crate) fn begin(&mut self, rank: Rank, purpose: Purpose) -> Ticket {
        self.oracle.begin(self.now(), rank, purpose)
    }

    fn posted(&mut self, rank: Rank, op: OpId, ticket: Ticket) -> Ticket {
        self.node(rank).pending.insert(op, ticket);
        self.called(rank);
        if self.oracle.operation(ticket).waits_for_nothing()
            && !self.oracle.accesses.were_made_by(rank)
            && !self.node(rank).owes_answers()
        {
            self.world()
                .find(format!("{ticket:?} of rank {rank} waits, though it covers no message"));
        }
        ticket
    }

    pub(crate) fn called(&mut self, rank: Rank) {
        self.collect(rank);

        self.world().wake(rank, Duration::ZERO);
    }

    fn begin_send(&mut self, rank: Rank, to: Rank, message: Message) -> (Ticket, Load) {
        let ticket = self.begin(rank, Purpose::Send { message, to, account: None, taken_by: None });
        log::debug!("rank {rank}: {ticket:?} sends {message:?} to {to}");
        let mut load = Load::new(&self.node(rank).store, message.len);
        load.body = Body::of_message(ticket.0, message.len, self.world().settings.real_bytes);
        (load.owner, load.pooled) = (Some(ticket.0), message.pooled);
        (ticket, load)
    }

    /// The account of what `rank` sends to `to` now.
    pub(crate) fn account(&mut self, rank: Rank, to: Rank) -> AccountId {
        let peer = self.peer(rank, to);
        let known = self.node(rank).accounts.get(&peer).copied();
        let account = known.unwrap_or_else(|| self.oracle.open_account(rank, to));
        self.node(rank).accounts.insert(peer, account);
        account
    }

    fn accept(&mut self, rank: Rank, to: Rank, send: Ticket, detached: bool) {
        let account = self.account(rank, to);
        self.oracle.accept(&mut self.net.borrow_mut().world, send, account, detached);
    }

    /// Posts a send.
    pub fn send(&mut self, rank: Rank, to: Rank, message: Message) -> Ticket {
        let peer = self.peer(rank, to);
        let (ticket, load) = self.begin_send(rank, to, message);
        let mode = if message.synchronous { SendMode::Synchronous } else { SendMode::Standard };
        let engine = &mut self.node(rank).engine;
        let op = engine.post_send(peer, message.tag(ticket.0), load, mode);
        if engine.status(peer).is_ok_and(|status| status.sending == Direction::Open) {
            self.accept(rank, to, ticket, false);
        }
        self.posted(rank, op, ticket)
    }

    /// Sends a copy of a message, with no completion, as `Worker::try_send` does.
    pub fn try_send(&mut self, rank: Rank, to: Rank, len: usize) -> Result<Ticket, Error> {
        let (peer, message) = (self.peer(rank, to), Message::of(len));
        let (ticket, load) = self.begin_send(rank, to, message);
        let (engine, tag) = (&mut self.node(rank).engine, message.tag(ticket.0));
        let result = engine.admits_detached(peer).map(|()| {
            if !(engine.send_small(peer, tag, load.body.slice())
                || engine.send_now(peer, tag, load.body.slice()))
            {
                engine.send_detached(peer, tag, load);
            }
        });
        if result.is_ok() {
            self.accept(rank, to, ticket, true);
        }
        self.called(rank);
        result.map(|()| ticket)
    }

    fn landing(&mut self, rank: Rank, receive: Ticket, room: Room) -> Landing<Load> {
        let (Room::Buffer(size) | Room::Loan(size)) = room;
        self.oracle.set_room(receive, size);
        if let Room::Loan(limit) = room {
            return Landing::Loan { limit };
        }
        let mut load = Load::new(&self.node(rank).store, size);
        load.owner = Some(receive.0);
        Landing::Buffer(load)
    }

    /// Posts a receive.
    pub fn receive(&mut self, rank: Rank, filter: Filter, room: Room) -> Ticket {
        let (selector, source) = self.selector(rank, filter);
        let ticket = self.begin(rank, Purpose::Receive { filter, room: 0, source });
        log::debug!("rank {rank}: {ticket:?} receives {filter:?} into {room:?}");
        let landing = self.landing(rank, ticket, room);
        let op = self.node(rank).engine.post_receive(selector, landing);
        self.posted(rank, op, ticket)
    }

    /// Looks for a message, without polling.
    pub fn probe(&mut self, rank: Rank, filter: Filter) -> Result<Option<Envelope>, Error> {
        let (selector, source) = self.selector(rank, filter);
        let found = self.node(rank).engine.probe(selector);
        if let Ok(Some(envelope)) = found
            && !self
                .oracle
                .sender_of(rank, envelope)
                .is_some_and(|sender| filter.admits(sender, envelope.tag as u8))
        {
            self.world()
                .find(format!("a probe of rank {rank} found {envelope:?}, which was not for it"));
        }
        if source.is_some() {
            self.called(rank);
        }
        found
    }

    /// Sets a message aside for [`receive_claimed`](Self::receive_claimed), and says whether there was one.
    pub fn claim(&mut self, rank: Rank, filter: Filter) -> bool {
        let (selector, source) = self.selector(rank, filter);
        let claim = self.node(rank).engine.claim(selector).ok().flatten();
        if let Some(claim) = claim {
            let receive = self.begin(rank, Purpose::Receive { filter, room: 0, source });
            log::debug!("rank {rank}: {receive:?} claims {filter:?}");
            self.node(rank).claims.push(Claimed { claim, receive });
        }
        self.called(rank);
        claim.is_some()
    }

    /// Posts the receive of the message that was claimed last, if one is waiting.
    pub fn receive_claimed(&mut self, rank: Rank, room: Room) -> Option<Ticket> {
        let Claimed { claim, receive } = self.node(rank).claims.pop()?;
        log::debug!("rank {rank}: {receive:?} receives its claim into {room:?}");
        let landing = self.landing(rank, receive, room);
        let op = self.node(rank).engine.post_claimed(claim, landing);
        Some(self.posted(rank, op, receive))
    }

    /// Drops the loans that `rank` has received.
    pub fn return_loans(&mut self, rank: Rank) {
        self.node(rank).loans.clear();
        self.called(rank);
    }

    /// Posts a flush of `to`, or of every peer.
    pub fn flush(&mut self, rank: Rank, to: impl Into<Option<Rank>>) -> Ticket {
        let (now, (scope, accounts)) = (self.now(), self.scope(rank, to.into()));
        let covered = accounts.into_iter().map(|id| self.oracle.covered_by_flush(id)).collect();
        let drain = self.oracle.begin_drain(rank, scope, false);
        let ticket = self.begin(rank, Purpose::Flush(covered, drain));
        log::debug!("rank {rank}: {ticket:?} flushes {scope:?}");
        let engine = &mut self.node(rank).engine;
        let done = engine.flush_at_once(scope);
        let op = done.unwrap_or_else(|| engine.post_flush(scope, now));
        self.posted(rank, op, ticket)
    }

    /// Posts a close of `to`, or of every peer.
    pub fn close(&mut self, rank: Rank, to: impl Into<Option<Rank>>, timeout: Duration) -> Ticket {
        let (now, (scope, accounts)) = (self.now(), self.scope(rank, to.into()));
        let deadline = now + timeout;
        let drain = self.oracle.begin_drain(rank, scope, true);
        let closing = Closing { accounts, deadline, drain };
        let ticket = self.begin(rank, Purpose::Close(Box::new(closing)));
        log::debug!("rank {rank}: {ticket:?} closes {scope:?} within {timeout:?}");
        let node = self.node(rank);
        node.closes.push((ticket, deadline));
        let op = node.engine.post_close(scope, now, deadline);
        self.posted(rank, op, ticket)
    }

    /// Aborts `to`.
    pub fn abort(&mut self, rank: Rank, to: Rank) -> Result<CloseReport, Error> {
        let peer = self.peer(rank, to);
        let account = self.node(rank).accounts.get(&peer).copied();
        let result = self.node(rank).engine.abort(peer);
        log::debug!("rank {rank} aborts {to}: {result:?}");
        let drain = self.oracle.begin_drain(rank, Scope::Peer(peer), true);
        self.oracle.begin_abort(rank, account);
        self.called(rank);
        self.oracle.end_abort(&mut self.net.borrow_mut().world, rank, account, drain, result);
        result
    }

    /// Cancels an operation, and says whether that took effect.
    pub fn cancel(&mut self, ticket: Ticket) -> bool {
        let rank = self.oracle.operation(ticket).rank;
        let node = self.node(rank);
        let op = node.pending.iter().find(|(_, pending)| **pending == ticket).map(|(op, _)| *op);
        let cancelled = op.is_some_and(|op| node.engine.cancel(op));
        log::debug!("rank {rank} cancels {ticket:?}: {cancelled}");
        self.called(rank);
        cancelled
    }

    /// The state of the traffic between `rank` and `to`.
    pub fn status(&mut self, rank: Rank, to: Rank) -> PeerStatus {
        let peer = self.peer(rank, to);
        let status = self.node(rank).engine.status(peer).expect("peers are remembered");
        // That a peer was killed shows only at the next tick.
        if (status.sending, status.awaiting) == (Direction::Closing, None)
            && !self.world().is_gone(to)
        {
            self.world().find(format!("rank {rank} cannot say what its close of {to} waits for"));
        }
        status
    }

    /// What `rank` holds of messages that it has not received.
    pub fn held(&mut self, rank: Rank) -> Amount {
        self.node(rank).engine.held()
    }

    /// How an operation ended, if it has.
    pub fn outcome(&self, ticket: Ticket) -> Option<&Outcome> {
        self.oracle.operation(ticket).outcome.as_ref()
    }

    /// The rank that posted an operation.
    pub fn rank_of(&self, ticket: Ticket) -> Rank {
        self.oracle.operation(ticket).rank
    }
}
