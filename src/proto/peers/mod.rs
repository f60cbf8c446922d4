//! What a worker knows of each peer.
//!
//! The part that every message touches is inline. Queues are boxed and made on first need. The records lie in a `table`,
//! where those of idle peers are `stowed`.

mod stowed;
mod table;

pub(super) use table::Peers;

use super::{
    Cause, CloseReport, Limits, LinkId, Peer,
    counters::Offered,
    credit::{ReceiveCredit, SendCredit},
    receive::Inbox,
    send::Outbox,
};

/// A link with its sizes.
#[derive(Clone, Copy)]
pub(super) struct Route {
    pub link: LinkId,
    pub limits: &'static Limits,
}

/// How far this worker has got with closing a peer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Sending {
    #[default]
    Open,
    Closing,
    Closed,
}

/// Our messages to a peer.
#[derive(Default)]
pub(super) struct Outbound {
    pub route: Option<Route>,
    pub credit: SendCredit,
    /// Messages numbered below this may go straight to the link. It is zero whenever anything but credit
    /// stands in the way, so that the fast path makes one comparison.
    pub express_below: u64,
    /// The link of `route`, while that is above zero.
    pub express_link: LinkId,
    pub stalls: u32,
    pub state: Sending,
    pub goodbye_due: bool,
    /// Why no more can be sent, ever.
    pub fault: Option<Box<Cause>>,
}

/// A peer's messages to us.
#[derive(Default)]
pub(super) struct Inbound {
    /// The link that the peer opened, if it did not use ours.
    pub accepted: Option<Route>,
    pub credit: ReceiveCredit,
    pub grant_due: bool,
    /// It is in the list of peers that wait for room in the budget.
    pub starved: bool,
    /// The link that carried its messages is down.
    pub down: bool,
    /// Why no more are expected. A peer that closed can begin again, unless it is `down`.
    pub end: Option<Box<Cause>>,
}

pub(super) struct PeerRecord {
    pub handle: Peer,
    pub outbound: Outbound,
    pub inbound: Inbound,
    pub outbox: Option<Box<Outbox>>,
    pub inbox: Option<Box<Inbox>>,
    pub offered: Offered,
    /// A visit to it is among the chores.
    pub scheduled: bool,
    /// It is in the list of peers with a flush or close under way.
    pub draining: bool,
    retired: bool,
}

impl PeerRecord {
    /// The link on which the peer's messages come and our replies go.
    #[inline(always)]
    pub fn reply_route(&self) -> Option<Route> {
        self.inbound.accepted.or(self.outbound.route)
    }

    /// Each of its links, once.
    pub fn links(&self) -> impl Iterator<Item = LinkId> + use<> {
        let [ours, theirs] =
            [self.outbound.route, self.inbound.accepted].map(|route| route.map(|route| route.link));
        ours.into_iter().chain(theirs.filter(|&link| Some(link) != ours))
    }

    /// Whether neither direction can carry anything again.
    pub fn is_gone(&self) -> bool {
        self.inbound.down && self.outbound.fault.is_some()
    }

    /// How many frames that end a message have ever been pushed.
    #[inline]
    pub fn ended(&self) -> u64 {
        self.outbound.credit.sent.messages - self.outbox.as_ref().map_or(0, |outbox| outbox.unended)
    }

    /// Recomputes [`Outbound::express_below`].
    pub fn refresh_express(&mut self) {
        let outbound = &mut self.outbound;
        let clear = outbound.state == Sending::Open
            && outbound.fault.is_none()
            && !outbound.goodbye_due
            && self.outbox.as_ref().is_none_or(|outbox| outbox.backlog.is_empty());
        (outbound.express_below, outbound.express_link) = match outbound.route {
            Some(route) if clear => (outbound.credit.message_limit(), route.link),
            _ => Default::default(),
        };
    }

    /// The account of messages since the last connect. It is final once the peer is closed or has failed.
    pub fn report(&self) -> (CloseReport, Option<Cause>) {
        let ledger = self.outbox.as_ref().map(|outbox| outbox.ledger).unwrap_or_default();
        (ledger.report(self.outbound.credit.sent.messages), ledger.first_cause)
    }
}
