//! What a close owes to the peer's sends.
//!
//! A large or synchronous send waits for the receiver's *answer*. A receiver that closed and then polled no more
//! would leave it waiting for ever if that answer were still here, so a close also waits until the answers have
//! left. They never fail it.

use std::time::Duration;

use super::groups::GroupId;
use crate::proto::{CloseReport, Engine, Peer, Transport};

/// On a link that hands over, a peer that has stopped polling may delay a close no longer than this.
const SHORT_WAIT: Duration = Duration::from_millis(100);

/// Nothing wakes a sleeping worker when its answers have left, so it looks this often.
const LOOK_INTERVAL: Duration = Duration::from_millis(1);

/// The part of a close that waits for the answers to one peer.
pub struct Answering {
    peer: Peer,
    group: GroupId,
    until: Duration,
    pub(super) next_look: Duration,
}

impl<T: Transport> Engine<T> {
    /// Whether a send of `peer` could depend on this worker being polled for an answer that it has given.
    pub(in crate::proto) fn owes_answers(&mut self, peer: Peer) -> bool {
        // A peer that has closed has no send left.
        let record = self.state.peers.get(peer).filter(|record| record.inbound.end.is_none());
        let Some((record, route)) =
            record.and_then(|record| record.reply_route().map(|route| (record, route)))
        else {
            return false;
        };
        record.inbox.as_ref().is_some_and(|inbox| inbox.has_answers())
            || self.transport.is_answering(route.link)
    }

    /// Has the close `group` wait for the answers to `peer`, if it is owed any.
    pub(super) fn await_answers(
        &mut self,
        peer: Peer,
        group: GroupId,
        now: Duration,
        deadline: Duration,
    ) {
        if self.owes_answers(peer) {
            let hands_over = self.state.peers[peer.index]
                .reply_route()
                .is_some_and(|route| route.limits.hands_over);
            let until = if hands_over { deadline.min(now + SHORT_WAIT) } else { deadline };
            self.state.groups.add_part(group);
            self.state.groups.answering.push(Answering { peer, group, until, next_look: now });
        }
    }

    /// Ends the waits whose answers have left, or whose time is up.
    pub(super) fn check_answers(&mut self, now: Duration) {
        self.end_waits(|engine, wait| {
            wait.next_look = wait.until.min(now + LOOK_INTERVAL);
            wait.until <= now || !engine.owes_answers(wait.peer)
        });
    }

    pub(super) fn give_up_answers(&mut self, peer: Peer) {
        self.end_waits(|_, wait| wait.peer == peer);
    }

    fn end_waits(&mut self, mut is_over: impl FnMut(&mut Self, &mut Answering) -> bool) {
        let mut waits = std::mem::take(&mut self.state.groups.answering);
        waits.retain_mut(|wait| {
            let is_over = is_over(self, wait);
            if is_over {
                self.state.groups.end_part(
                    wait.group,
                    &mut self.state.ops,
                    CloseReport::default(),
                    None,
                );
            }
            !is_over
        });
        self.state.groups.answering = waits;
    }
}
