//! Makes connections, by carrying out what [`crate::proto::handshake`] decides.

use std::time::Duration;

use super::{
    driver::{Inbox, Path},
    inboxes::Inboxes,
    lane::{AnyLane, Lane},
    link::{Carrier, Links, State, cause_of},
    provider_lane::ProviderLane,
    receive::Protocol,
    table::Kind,
    ud::{DatagramLane, Joining},
    wire::{self, Endpoint, Packet, Says},
};
use crate::{
    Address, TransportKind,
    mlx5::{Access, Error, QpNumber, Retries, XrcAddress, XrcRoute, kind},
    proto::{
        Cause, Header, Urgency,
        handshake::{HELLOS, Reaction, answerer},
        retry::{Due, Schedule},
    },
};

/// Making a queue takes the adapter's firmware a while, so a tick reads only so many datagrams.
const PACKETS_PER_TICK: usize = 64;

/// Probes are empty writes. The only memory that is registered for a peer to write is a window.
pub(super) const PEER_ACCESS: Access = Access::REMOTE_READ.union(Access::REMOTE_WRITE);

/// A worker's RC lanes are all of one driver, so the difference in size wastes little. The tag is explicit because each
/// frame tests it.
#[allow(clippy::large_enum_variant)]
#[repr(u8)]
pub(super) enum ConnectedLane {
    Provider(ProviderLane),
    Rings(Lane<(), kind::Connection>),
    Xrc(Lane<XrcRoute, kind::Extended>),
    Datagrams(DatagramLane),
    /// A `ud` link has no lane until it has heard from its peer.
    AwaitingDatagrams,
}

impl ConnectedLane {
    pub fn any(&mut self) -> Option<&mut dyn AnyLane> {
        Some(match self {
            Self::Rings(lane) => lane,
            Self::Provider(lane) => lane,
            Self::Xrc(lane) => lane,
            Self::Datagrams(lane) => lane,
            Self::AwaitingDatagrams => return None,
        })
    }
}

pub(super) struct Connection {
    pub their_index: u32,
    pub end: Endpoint,
    pub lane: ConnectedLane,
    /// Whether the queue has been joined to the peer's, and so may have anything to drain.
    pub joined: bool,
    called: bool,
    schedule: Schedule,
}

impl Connection {
    pub fn is_by_datagrams(&self) -> bool {
        matches!(self.lane, ConnectedLane::Datagrams(_) | ConnectedLane::AwaitingDatagrams)
    }

    /// The queue on which its frames arrive, unless it shares that with others.
    pub fn own_queue(&self) -> Option<QpNumber> {
        (!self.is_by_datagrams()).then_some(self.end.target)
    }
}

/// A lane of the given kind, which this worker offers.
fn new_lane(
    kind: TransportKind,
    inboxes: &mut Inboxes,
) -> Result<(Endpoint, ConnectedLane), Error> {
    if kind == TransportKind::Xrc
        && let Some((Inbox::Rings(receiver, adapter), domain)) = inboxes.xrc()?
    {
        let lane =
            Lane::new(adapter, XrcRoute::default(), |blocks, cq| adapter.xrc(blocks, cq, domain))?;
        let XrcAddress { initiator: queue, target } = lane.queue.address();
        let receiver = receiver.xrc_route().unwrap_or_default();
        return Ok((Endpoint { queue, target, receiver }, ConnectedLane::Xrc(lane)));
    }
    Ok(match &inboxes.first {
        Inbox::Rings(receiver, adapter) => {
            let lane = Lane::new(adapter, (), |blocks, cq| adapter.rc(blocks, cq, receiver))?;
            (lane.queue.address().into(), ConnectedLane::Rings(lane))
        }
        Inbox::Provider(receiver) => {
            let lane = ProviderLane::new(receiver)?;
            (lane.queue.qp.new_rc_address().into(), ConnectedLane::Provider(lane))
        }
    })
}

impl Links {
    /// A link that answers hellos until [`call`](Self::call) makes it send them.
    pub fn new_connection(
        &mut self,
        worker: &Address,
        kind: TransportKind,
        inboxes: &mut Inboxes,
    ) -> Result<usize, Cause> {
        let made = match kind {
            TransportKind::Ud => {
                self.datagram_end(&inboxes.first).map(|end| (end, ConnectedLane::AwaitingDatagrams))
            }
            _ => self.with_room(|| new_lane(kind, inboxes)),
        };
        let (end, lane) = made.map_err(cause_of)?;
        // A second inbox is read only by polls that have more to do.
        self.busy |= inboxes.second.is_some();
        let schedule = answerer(self.connect_timeout);
        let connection =
            Connection { their_index: 0, end, lane, joined: false, called: false, schedule };
        let index = self.insert(worker, Carrier::Connected(Box::new(connection)))?;
        self.connections += 1;
        self.connecting.push(index);
        self.next_call = Duration::ZERO;
        Ok(index)
    }

    /// Joins a connection's lane to the peer's. On `ud` that takes the `path` there.
    fn join(
        &mut self,
        index: usize,
        (peer, their_index): (&Endpoint, u32),
        path: Option<Path>,
    ) -> Result<(), Error> {
        let link = &mut self.table[index];
        let Carrier::Connected(connection) = &mut link.carrier else { return Ok(()) };
        let retries = self.settings.retries;
        match (&mut connection.lane, self.ud.as_deref().zip(path)) {
            (ConnectedLane::Rings(lane), _) => {
                lane.queue.connect(&peer.queue, PEER_ACCESS, retries)?
            }
            (ConnectedLane::Provider(lane), _) => {
                // Soft-RoCE takes a count of 7 to mean for ever, and would never report a dead peer.
                let retries = Retries { count: retries.count.min(6), ..retries };
                lane.queue.qp.start_rc(&connection.end.queue, &peer.queue, PEER_ACCESS, retries)?;
                lane.address_to(their_index);
            }
            (ConnectedLane::Xrc(lane), _) => {
                let far = XrcAddress { initiator: peer.queue, target: peer.target };
                lane.queue.connect(&far, PEER_ACCESS, retries)?;
                lane.route = peer.receiver;
            }
            (lane @ ConnectedLane::AwaitingDatagrams, Some((ud, path))) => {
                let (key, patience) = (wire::mailbox_key(&link.address), self.settings.ud_timeout);
                let joining = Joining { index, path, key, tokens: link.tokens, patience };
                *lane = ConnectedLane::Datagrams(DatagramLane::new(
                    ud,
                    &peer.queue,
                    their_index,
                    joining,
                ));
            }
            (ConnectedLane::AwaitingDatagrams | ConnectedLane::Datagrams(_), _) => {
                unreachable!("a link is joined once, and a hello with no path back is ignored")
            }
        }
        (connection.their_index, connection.joined) = (their_index, true);
        Ok(())
    }

    /// Starts sending hellos, if the link is still connecting.
    pub fn call(&mut self, index: usize) {
        let link = &mut self.table[index];
        if let (Carrier::Connected(connection), State::Connecting) = (&mut link.carrier, link.state)
        {
            connection.schedule = Schedule::new(self.connect_timeout, HELLOS, link.tokens.ours);
            self.next_call = Duration::ZERO;
        }
    }

    /// Sends the hellos that are due, and gives up on the links whose deadline has passed.
    pub fn keep_calling(&mut self) {
        let (now, mut connecting) = (self.now, std::mem::take(&mut self.connecting));
        self.next_call = Duration::MAX;
        connecting.retain(|&index| {
            let link = &mut self.table[index];
            let (Carrier::Connected(connection), State::Connecting) =
                (&mut link.carrier, link.state)
            else {
                return false;
            };
            let due = connection.schedule.poll(now);
            self.next_call = self.next_call.min(connection.schedule.wake_at());
            match due {
                Due::Nothing => {}
                Due::Try => {
                    link.retries += u32::from(std::mem::replace(&mut connection.called, true));
                    self.say_hello(index);
                }
                Due::GiveUp => self.fail(index, Cause::ConnectTimedOut),
            }
            true
        });
        self.connecting = connecting;
    }

    pub fn read_mail(&mut self, inboxes: &mut Inboxes, sink: &mut impl Protocol) {
        for _ in 0..PACKETS_PER_TICK {
            let Some(packet) = self.mailbox.receive(&self.address) else { break };
            match packet.says {
                Says::Hello { end, index } => {
                    self.hear_hello(&packet, (&end, index), inboxes, sink)
                }
                Says::Question => self.hear_question(&packet),
                Says::Standing { notices } => self.hear_standing(&packet, notices),
                Says::Goodbye { closed } => self.hear_goodbye(&packet, closed),
            }
        }
        self.mailbox.flush();
    }

    fn say_hello(&mut self, index: usize) {
        if let Carrier::Connected(connection) = &self.table[index].carrier {
            let end = connection.end;
            self.tell(index, Says::Hello { end, index: index as u32 });
        }
    }

    fn hear_hello(
        &mut self,
        packet: &Packet,
        far: (&Endpoint, u32),
        inboxes: &mut Inboxes,
        sink: &mut impl Protocol,
    ) {
        let index = match (
            self.table.find(&packet.from, Kind::Connected),
            wire::connection(&self.address, &packet.from),
        ) {
            (Some(index), _) => index,
            (None, Some(kind)) if packet.tokens.is_call() => {
                match self.new_connection(&packet.from, kind, inboxes) {
                    Ok(index) => index,
                    // The caller tries again until its deadline.
                    Err(cause) => return log::warn!("cannot answer {:?}: {cause}", packet.from),
                }
            }
            _ => return self.refuse(&packet.from, packet.tokens),
        };
        let is_ud = match &self.table[index].carrier {
            Carrier::Connected(connection) => connection.is_by_datagrams(),
            _ => false,
        };
        let mailbox = wire::locate(&packet.from).filter(|_| is_ud);
        let path = match mailbox.map(|(mailbox, _)| self.routes.find(&mailbox)) {
            Some(None) => return,
            found => found.flatten(),
        };
        let link = &mut self.table[index];
        let reaction = link.tokens.handle_hello(packet.tokens, link.state == State::Connecting);
        if let Reaction::Answer { connect: true } | Reaction::Establish { connect: true } = reaction
            && let Err(error) = self.join(index, far, path)
        {
            return self.fail(index, cause_of(error));
        }
        match reaction {
            Reaction::Ignore => {}
            Reaction::Refuse => self.refuse(&packet.from, packet.tokens),
            Reaction::Supersede => self.fail(index, Cause::Died),
            Reaction::Answer { .. } => self.say_hello(index),
            Reaction::Establish { .. } => {
                if self.open_gate(index, sink).is_some() {
                    let ready = Header { kind: wire::READY, word: 0 };
                    let sent = self.push(index, ready, [][..].into(), Urgency::Control);
                    debug_assert!(sent, "a new lane has room");
                }
            }
        }
    }
}
