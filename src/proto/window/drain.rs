//! How flush, close and abort cover accesses.
//!
//! A flush or close gets one more part for a peer with accesses, which ends when those posted before it have taken
//! effect. The messages' part runs beside it, since frames of accesses still flow after a goodbye.

use std::{
    collections::VecDeque,
    sync::atomic::{Ordering, fence},
    time::Duration,
};

use super::{
    Traffic,
    origin::{Origin, Way},
};
use crate::proto::{
    Cause, CloseReport, Engine, Peer, Transport,
    engine::{PROBE_INTERVAL, State},
    ops::Ops,
    send::{GroupId, Groups},
};

/// A flush or close that waits for accesses.
struct Drain {
    group: GroupId,
    /// The count of ended accesses that it waits for.
    until: u64,
    /// How many accesses were posted before it.
    covers: u64,
    /// Only a close has one.
    deadline: Option<Duration>,
}

/// What has become of the accesses to one peer.
#[derive(Default)]
pub(super) struct Account {
    posted: u64,
    ended: u64,
    drains: VecDeque<Drain>,
    /// The accesses that have fallen short since the last close, and why the first did.
    shortfall: (CloseReport, Option<Cause>),
    /// Why one has that no flush has covered yet, and the number of the latest such.
    unflushed: Option<(Cause, u64)>,
}

impl Account {
    /// Returns the access's number.
    #[inline]
    pub fn note_post(&mut self) -> u64 {
        self.posted += 1;
        self.posted - 1
    }

    /// A denial that a completion reports is no concern of a flush or close.
    #[inline]
    pub fn note_end(&mut self, number: u64, failure: Option<Cause>, has_completion: bool) {
        self.ended += 1;
        match failure {
            None => {}
            Some(Cause::Denied(_)) if has_completion => {}
            Some(cause) => self.note_shortfall(number, cause, !matches!(cause, Cause::Denied(_))),
        }
    }

    fn note_shortfall(&mut self, number: u64, cause: Cause, may_have_arrived: bool) {
        let (report, first) = &mut self.shortfall;
        *(if may_have_arrived { &mut report.unknown } else { &mut report.undelivered }) += 1;
        first.get_or_insert(cause);
        self.unflushed.get_or_insert((cause, number)).1 = number;
    }

    #[inline]
    pub fn end_drains<B>(&mut self, groups: &mut Groups, ops: &mut Ops<B>, peer: Peer) {
        if self.drains.is_empty() {
            return;
        }
        let (cause, mut closed) = (self.unflushed.map(|(cause, _)| cause), None);
        while let Some(drain) = self.drains.pop_front_if(|drain| drain.until <= self.ended) {
            self.unflushed.take_if(|&mut (_, latest)| latest < drain.covers);
            let (report, cause) = match drain.deadline {
                Some(_) => *closed.get_or_insert_with(|| std::mem::take(&mut self.shortfall)),
                None => (CloseReport::default(), cause),
            };
            groups.end_part(drain.group, ops, report, cause.map(|cause| (peer, cause)));
        }
    }
}

impl<B> Origin<B> {
    /// Stops waiting for every access. One that an adapter is working on keeps its buffer until that has finished.
    pub fn give_up(&mut self, ops: &mut Ops<B>, peer: Peer, cause: Cause) {
        for (position, entry) in self.queue.iter_mut().enumerate() {
            if std::mem::take(&mut entry.counts) {
                let may_have_arrived = position < self.begun || entry.asked > 0;
                self.account.note_shortfall(entry.number, cause, may_have_arrived);
            }
        }
        if self.way == Way::Served {
            self.begun = 0;
        }
        self.queue.drain(self.begun..).for_each(|entry| entry.end(ops, peer, Some(cause)));
        self.asked.iter_mut().for_each(|asked| asked.is_awaited = false);
        self.account.drains.iter_mut().for_each(|drain| drain.until = 0);
    }
}

impl<T: Transport> Engine<T> {
    /// Makes the stores to `peer`'s mapped windows take effect, and says whether that leaves a flush nothing to wait
    /// for or to report.
    #[inline]
    pub(in crate::proto) fn settle_accesses(&mut self, peer: Peer) -> bool {
        Traffic::find(&mut self.state.windows.by_peer, peer).is_none_or(
            |Traffic { origin, .. }| {
                fence(Ordering::SeqCst);
                origin.queue.is_empty() && origin.account.unflushed.is_none()
            },
        )
    }

    /// Whether an access to `peer` is unfinished.
    pub(in crate::proto) fn is_accessing(&mut self, peer: Peer) -> bool {
        Traffic::find(&mut self.state.windows.by_peer, peer)
            .is_some_and(|traffic| !traffic.origin.queue.is_empty())
    }

    /// Makes a flush, or a close with this `deadline`, wait for the accesses to `peer` so far.
    pub(in crate::proto) fn cover_accesses(
        &mut self,
        peer: Peer,
        group: GroupId,
        deadline: Option<Duration>,
    ) {
        if self.settle_accesses(peer) && deadline.is_none() {
            return;
        }
        let windows = &mut self.state.windows;
        let Some(Traffic { origin, .. }) = Traffic::find(&mut windows.by_peer, peer) else {
            return;
        };
        let until = origin.account.ended + origin.queue.len() as u64;
        let covers = origin.account.posted;
        origin.account.drains.push_back(Drain { group, until, covers, deadline });
        windows.next_look = windows.next_look.min(deadline.unwrap_or(Duration::MAX));
        self.state.groups.add_part(group);
        self.state.schedule(peer.index);
    }

    /// Gives up the accesses to `peer`, and returns those that have fallen short since its last close.
    pub(in crate::proto) fn abort_accesses(&mut self, peer: Peer) -> (CloseReport, Option<Cause>) {
        let State { windows, ops, groups, .. } = &mut self.state;
        let Some(Traffic { origin, .. }) = Traffic::find(&mut windows.by_peer, peer) else {
            return Default::default();
        };
        origin.give_up(ops, peer, Cause::Aborted);
        let shortfall = origin.account.shortfall;
        origin.account.end_drains(groups, ops, peer);
        (origin.account.shortfall, origin.account.unflushed) = Default::default();
        shortfall
    }

    /// Enforces the deadlines of closes, and probes the peers whose answers are awaited.
    #[inline(always)]
    pub(in crate::proto) fn check_accesses(&mut self, now: Duration) {
        if now >= self.state.windows.next_look {
            self.look_after_accesses(now);
        }
    }

    #[cold]
    fn look_after_accesses(&mut self, now: Duration) {
        let State { windows, peers, ops, groups, .. } = &mut self.state;
        let probes = now >= windows.next_probe;
        if probes {
            windows.next_probe = now + PROBE_INTERVAL;
        }
        windows.next_look = Duration::MAX;
        for traffic in windows.by_peer.iter_mut().flatten() {
            let Traffic { peer, origin, .. } = &mut **traffic;
            let deadline = origin.account.drains.iter().filter_map(|drain| drain.deadline).min();
            if deadline.is_some_and(|deadline| deadline <= now) {
                origin.give_up(ops, *peer, Cause::CloseTimedOut);
                origin.account.end_drains(groups, ops, *peer);
            } else if !origin.queue.is_empty() {
                let due = windows.next_probe.min(deadline.unwrap_or(Duration::MAX));
                windows.next_look = windows.next_look.min(due);
                if probes && let Some(route) = peers.get(*peer).and_then(|r| r.outbound.route) {
                    self.transport.probe(route.link);
                }
            }
        }
    }
}
