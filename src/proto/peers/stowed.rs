//! The short form of a peer that is unused, or has been idle for a second or two.
//!
//! It holds all that the record of such a peer does, so stowing changes nothing but the memory in use. A peer whose
//! record does not fit is left as it is.

use super::{Inbound, Outbound, PeerRecord, Route, Sending};
use crate::proto::{
    Limits, LinkId, Peer, PeerIndex, counters::Offered, credit::PackedCredit, send::Outbox,
};

#[derive(Clone, Copy, Default)]
pub(super) struct Stowed {
    pub generation: u32,
    credit: PackedCredit,
    offered: Offered,
    stalls: u32,
    unended: u32,
    /// The link of each direction, which means nothing unless the flag for it is set.
    links: [u32; 2],
    has_link: [bool; 2],
    /// Those of both links.
    limits: Option<&'static Limits>,
}

impl Stowed {
    /// A peer that has not been used.
    pub fn new(generation: u32) -> Self {
        Self { generation, ..Self::default() }
    }

    /// The short form of `record`, if nothing is under way and nothing has ended.
    pub fn of(record: &PeerRecord) -> Option<Self> {
        let PeerRecord {
            handle,
            outbound:
                Outbound {
                    route,
                    credit: sending,
                    express_below: _,
                    express_link: _,
                    stalls,
                    state: Sending::Open,
                    goodbye_due: false,
                    fault: None,
                },
            inbound:
                Inbound {
                    accepted,
                    credit: receiving,
                    grant_due: false,
                    starved: false,
                    down: false,
                    end: None,
                },
            outbox,
            inbox,
            offered,
            scheduled: false,
            draining: false,
            retired: false,
        } = record
        else {
            return None;
        };
        let routes = [*route, *accepted];
        let limits = route.or(*accepted).map(|route| route.limits);
        let is_alike = |route: &Route| limits == Some(route.limits);
        if !routes.iter().flatten().all(is_alike)
            || inbox.as_ref().is_some_and(|inbox| !inbox.is_idle())
        {
            return None;
        }
        Some(Self {
            generation: handle.generation,
            credit: PackedCredit::of(sending, receiving)?,
            offered: *offered,
            stalls: *stalls,
            unended: outbox.as_deref().map_or(Some(0), Outbox::unended_if_idle)?.try_into().ok()?,
            links: routes.map(|route| route.map_or(0, |route| route.link.0)),
            has_link: routes.map(|route| route.is_some()),
            limits,
        })
    }

    /// Whether no message has passed between this and `later`.
    pub fn is_as_of(&self, later: &Self) -> bool {
        self.credit == later.credit
    }

    pub fn unpack(&self, index: PeerIndex) -> PeerRecord {
        let [route, accepted] = [0, 1].map(|direction| {
            let limits = self.limits.filter(|_| self.has_link[direction])?;
            Some(Route { link: LinkId(self.links[direction]), limits })
        });
        let (sending, receiving) = self.credit.unpack();
        let mut record = PeerRecord {
            handle: Peer { index, generation: self.generation },
            outbound: Outbound {
                route,
                credit: sending,
                stalls: self.stalls,
                ..Outbound::default()
            },
            inbound: Inbound { accepted, credit: receiving, ..Inbound::default() },
            outbox: None,
            inbox: None,
            offered: self.offered,
            scheduled: false,
            draining: false,
            retired: false,
        };
        if self.unended > 0 {
            record.outbox.get_or_insert_default().unended = self.unended.into();
        }
        record.refresh_express();
        record
    }
}
