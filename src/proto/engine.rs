//! The protocol's state, and the loop that drives it.
//!
//! While a transport is handing over frames it is borrowed, so the handlers change only [`State`] and leave
//! whatever needs the transport as a [`Chore`]. Chores are done before control returns to the caller.

use std::{collections::VecDeque, hash::Hash, time::Duration};

use slab::Slab;

use super::{
    Amount, Cause, Envelope, Error, Finished, Landed, OpId, OpKind, Payload, Peer, PeerIndex,
    Receipt, Transport,
    credit::{Budget, ReceiveCredit, SendCredit},
    matching::{Posted, Unexpected},
    ops::{Ops, Phase},
    peers::{Peers, Route, Sending},
    receive::{Carried, Incoming, Spares},
    send::Groups,
    window::Windows,
    wire::Reply,
};

/// How often a peer that is awaited is asked whether it lives.
pub(super) const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// Work that needs the transport.
pub(super) enum Chore {
    /// Send what can be sent to this peer.
    Visit(PeerIndex),
    /// Act on what a peer said about our messages.
    Hear(PeerIndex, Reply),
    /// Get the payload of this incoming message.
    Fetch(u32),
    /// The link that carried our messages is down.
    Abandon(PeerIndex, Cause, Receipt),
    /// The peer broke the protocol.
    Sever(PeerIndex, Cause),
}

pub(super) struct State<A, B: Payload> {
    pub peers: Peers<A>,
    pub ops: Ops<B>,
    pub posted: Posted,
    pub unexpected: Unexpected,
    pub chores: VecDeque<Chore>,
    /// Every message that has begun to arrive and has not been received, and the `spares`.
    pub incoming: Slab<Incoming<B>>,
    pub spares: Spares,
    pub ever_incoming: u64,
    pub budget: Budget,
    pub store: B::Store,
    /// Peers that wait for room in the budget.
    pub starved: VecDeque<PeerIndex>,
    /// Peers with a flush or close under way.
    pub draining: Vec<PeerIndex>,
    pub groups: Groups,
    pub windows: Windows<B>,
}

impl<A: Eq + Hash, B: Payload> State<A, B> {
    #[inline(never)]
    pub fn schedule(&mut self, index: PeerIndex) {
        if !std::mem::replace(&mut self.peers[index].scheduled, true) {
            self.chores.push_back(Chore::Visit(index));
        }
    }
}

/// One worker's protocol, on one transport.
// The transport stays first, so that a worker can have its own at its start.
#[repr(C)]
pub struct Engine<T: Transport> {
    /// The transport. Its `poll` and `tick` are the engine's to call.
    pub transport: T,
    pub(super) state: State<T::Address, T::Buffer>,
    /// Peers whose link had no room, to be visited again at the next poll.
    blocked: Vec<PeerIndex>,
    next_probe: Duration,
}

impl<T: Transport> Engine<T> {
    /// An engine that holds up to `budget` of unexpected messages, in memory from `store`. Handles get
    /// generations from `seed`, so those of two engines are unlikely to be mistaken for each other.
    pub fn new(
        transport: T,
        store: <T::Buffer as Payload>::Store,
        budget: Amount,
        seed: u32,
    ) -> Self {
        let state = State {
            peers: Peers::new(seed),
            ops: Ops::new(seed),
            posted: Posted::default(),
            unexpected: Unexpected::default(),
            chores: VecDeque::new(),
            incoming: Slab::new(),
            spares: Spares::default(),
            ever_incoming: u64::from(seed) << 32,
            budget: Budget { held: Amount::default(), limit: budget },
            store,
            starved: VecDeque::new(),
            draining: Vec::new(),
            groups: Groups::default(),
            windows: Windows::default(),
        };
        Self { transport, state, blocked: Vec::new(), next_probe: PROBE_INTERVAL }
    }

    /// The peer at `address`, open for sending. Nothing is sent until it is used.
    ///
    /// A peer that was closed is opened again, with a new account. One that is still closing stays so.
    pub fn connect(&mut self, address: &T::Address) -> Peer {
        let peers = &mut self.state.peers;
        let known = peers.find(address).filter(|&index| {
            let record = &peers[index];
            !(record.is_gone()
                && record.outbound.state == Sending::Closed
                && record.inbound.credit.held.messages == 0)
        });
        let Some(index) = known else { return peers.insert(address.clone()) };
        peers[index].reopen();
        peers[index].handle
    }

    /// Takes in what has arrived and sends what can be sent.
    #[inline(always)]
    pub fn progress(&mut self) {
        self.transport.poll(&mut self.state);
        self.do_chores();
    }

    /// As [`progress`](Self::progress), and it may collect the first receive that this completes, which is quicker than
    /// [taking](Self::take_next) it.
    #[inline(always)]
    pub fn progress_directly(&mut self) -> Option<Landed<T::Buffer>> {
        let landed = self.transport.poll_directly(&mut self.state);
        if landed.is_none() {
            self.do_chores();
        }
        landed
    }

    /// Does timed work. `now` never goes back.
    pub fn tick(&mut self, now: Duration) {
        self.transport.tick(now, &mut self.state);
        self.state.review_starved();
        self.do_chores();
        self.check_deadlines(now);
        if now >= self.next_probe {
            self.next_probe = now + PROBE_INTERVAL;
            self.probe_awaited();
            self.stow_idle();
        }
        self.do_chores();
    }

    /// When a tick is next needed, though nothing arrives.
    pub fn next_timer(&self) -> Duration {
        let peers = &self.state.peers;
        let draining = self.state.draining.iter().filter(|&&index| peers.contains(index));
        let drains = draining.filter_map(|&index| peers[index].outbox.as_ref()?.drain);
        drains
            .flat_map(|drain| [drain.patience, drain.deadline])
            .flatten()
            .chain(self.state.groups.next_look())
            .fold(self.next_probe.min(self.state.windows.next_look), Duration::min)
    }

    /// Whether some flush or close may be under way.
    #[inline]
    pub fn is_draining(&self) -> bool {
        !self.state.draining.is_empty()
    }

    /// The message that the receive `op` has matched, while its payload is on the way.
    pub fn arriving(&mut self, op: OpId) -> Option<Envelope> {
        let op = self.state.ops.get(op)?;
        (matches!(op.kind, OpKind::Receive | OpKind::Loan) && op.phase == Phase::Running)
            .then_some(op.envelope)
    }

    /// Whether [`take_next`](Self::take_next) has something without further progress.
    #[inline(always)]
    pub fn has_finished(&self) -> bool {
        self.state.ops.has_done()
    }

    /// Collects the operation that completed first.
    #[inline(always)]
    pub fn take_next(&mut self) -> Option<Finished<T::Buffer>> {
        self.state.ops.take_next()
    }

    /// As [`take_next`](Self::take_next), if that operation is of `kind` and has succeeded.
    #[inline(always)]
    pub fn take_next_success(&mut self, kind: OpKind) -> Option<Finished<T::Buffer>> {
        self.state.ops.take_next_success(kind)
    }

    /// Collects `op`, if it has completed.
    #[inline(always)]
    pub fn take(&mut self, op: OpId) -> Option<Finished<T::Buffer>> {
        self.state.ops.take(op)
    }

    /// Whether `op` has completed, and has yet to be collected.
    #[inline(always)]
    pub fn is_done(&self, op: OpId) -> bool {
        self.state.ops.is_done(op)
    }

    /// Whether `op` has yet to be collected.
    #[inline]
    pub fn knows(&mut self, op: OpId) -> bool {
        self.state.ops.get(op).is_some()
    }

    /// The buffer of `op`, unless a transport has it. It may be replaced by a copy if it is not exposed.
    pub fn buffer_of(&mut self, op: OpId) -> Option<&mut T::Buffer> {
        self.state.ops.get(op)?.buffer.as_mut()
    }

    /// Completes `op` with [`Error::Cancelled`] if it has had no effect yet, and says whether it did.
    pub fn cancel(&mut self, id: OpId) -> bool {
        let Some(op) = self.state.ops.get(id).filter(|op| op.phase == Phase::Waiting) else {
            return false;
        };
        let (destination, detail) = (op.envelope.source.index, op.detail);
        match op.kind {
            OpKind::Receive | OpKind::Loan => {
                self.state.posted.cancel(&mut self.state.ops.table, id.index)
            }
            OpKind::Send => self.unqueue(destination, detail),
            OpKind::Flush => self.state.groups.orphan(detail),
            OpKind::Close | OpKind::Transfer | OpKind::Update => return false,
        }
        self.state.ops.complete(id.index, Err(Error::Cancelled));
        self.do_chores();
        true
    }

    /// Opens the link for our messages to a peer that has not failed, if this is its first use.
    pub(super) fn open_link(&mut self, index: PeerIndex) -> Result<(), Error> {
        if self.state.peers[index].outbound.route.is_some() {
            return Ok(());
        }
        let opened =
            self.state.peers.addresses.with(index, |address| self.transport.open(address, index));
        let record = &mut self.state.peers[index];
        let link = match opened {
            Ok(link) => link,
            Err(cause) => {
                let (peer, is_only_link) = (record.handle, record.inbound.accepted.is_none());
                self.state.lose_link(
                    index,
                    Carried { ours: true, theirs: is_only_link },
                    cause,
                    Receipt::default(),
                );
                self.do_chores();
                return Err(Error::ended(peer, cause));
            }
        };
        let route = Route { link, limits: self.transport.limits(link) };
        record.outbound.route = Some(route);
        record.outbound.credit = SendCredit::new(route.limits);
        if record.inbound.accepted.is_none() {
            record.inbound.credit = ReceiveCredit::new(route.limits);
        }
        record.refresh_express();
        Ok(())
    }

    #[inline(always)]
    pub(super) fn do_chores(&mut self) {
        if !self.state.chores.is_empty() {
            self.do_each_chore();
        }
    }

    #[inline(never)]
    fn do_each_chore(&mut self) {
        while let Some(chore) = self.state.chores.pop_front() {
            match chore {
                Chore::Visit(index) => self.visit(index),
                Chore::Hear(index, reply) => self.hear(index, reply),
                Chore::Fetch(id) => self.fetch(id),
                Chore::Abandon(index, cause, receipt) => self.abandon(index, cause, receipt),
                Chore::Sever(index, cause) => self.state.peers[index]
                    .links()
                    .for_each(|link| self.transport.sever(link, cause)),
            }
        }
        while let Some(index) = self.blocked.pop() {
            self.state.chores.push_front(Chore::Visit(index));
        }
    }

    fn visit(&mut self, index: PeerIndex) {
        // A peer can be forgotten between polls with a visit still due.
        if !self.state.peers.contains(index) {
            return;
        }
        let blocked =
            !self.send_replies(index) | !self.send_messages(index) | !self.send_one_sided(index);
        self.state.peers[index].scheduled = blocked;
        if blocked {
            self.blocked.push(index);
        }
        self.retire_if_finished(index);
    }

    /// Lets go of the links of a peer that is gone, once none of its messages needs them.
    fn retire_if_finished(&mut self, index: PeerIndex) {
        let record = &self.state.peers[index];
        if record.is_gone()
            && record.inbound.credit.held.messages == 0
            && self.state.peers.retire(index)
        {
            self.state.peers[index].links().for_each(|link| self.transport.release(link));
            let record = &mut self.state.peers[index];
            (record.outbound.route, record.inbound.accepted, record.inbox) = (None, None, None);
            record.refresh_express();
            record.shed_queues();
        }
    }

    fn stow_idle(&mut self) {
        let State { peers, posted, ops, .. } = &mut self.state;
        peers.stow_idle(|record, addresses| {
            let is_delivered =
                |route: Route| self.transport.confirm(route.link, false) >= record.ended();
            !posted.awaits(&mut ops.table, record.handle.index)
                && record.outbound.route.is_none_or(is_delivered)
                && record.links().all(|link| self.transport.stow(link, addresses))
        });
    }

    fn probe_awaited(&mut self) {
        let State { peers, posted, ops, .. } = &mut self.state;
        for record in peers.in_use() {
            if let Some(route) = record.outbound.route
                && record.outbound.fault.is_none()
                && record.outbox.as_ref().is_some_and(|outbox| outbox.is_waiting())
            {
                self.transport.probe(route.link);
            } else if let Some(route) = record.reply_route()
                && !record.inbound.down
                && (record.inbox.as_ref().is_some_and(|inbox| inbox.is_waiting())
                    || posted.awaits(&mut ops.table, record.handle.index))
            {
                self.transport.probe(route.link);
            }
        }
    }
}
