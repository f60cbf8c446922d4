//! Starting, timing and ending a flush, a close or an abort. What they do to a peer's sends is in `settle`.
//!
//! A flush or close first waits for the peer to take things in its own time. When its *patience* runs out it
//! presses: it moves what is left into handover memory if the link has that, and otherwise asks the peer to
//! settle. Patience lasts about as long as the handover would take, so the wait at most doubles the cost of
//! the better choice. At its deadline a close gives up, and accounts for every message.

use std::time::Duration;

use super::{
    groups::GroupId,
    outbox::{Drain, Queued},
};
use crate::proto::{
    Cause, CloseReport, Engine, Error, OpId, OpKind, Peer, PeerIndex, Receipt, Transport, Urgency,
    ops::Phase,
    peers::{Route, Sending},
    wire::Control,
};

const LEAST_PATIENCE: Duration = Duration::from_millis(1);
const MOST_PATIENCE: Duration = Duration::from_millis(100);
/// About how fast fresh shared pages can be filled.
const HANDOVER_BYTES_PER_NANOSECOND: u64 = 2;

/// Which peers a flush or close is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// One.
    Peer(Peer),
    /// All that have not been closed.
    Worker,
}

impl<T: Transport> Engine<T> {
    /// Starts a flush, which completes when every message accepted so far is delivered.
    pub fn post_flush(&mut self, scope: Scope, now: Duration) -> OpId {
        self.post_group(scope, now, None, |engine, index, group| {
            let outbox = engine.state.peers[index].outbox.get_or_insert_default();
            outbox.queued_flushes += 1;
            outbox.enqueue(Queued::Flush(group));
            engine.start_drain(index, now, None);
        })
    }

    /// Stops sending and starts a close, which completes by the first tick at or after `deadline`.
    pub fn post_close(&mut self, scope: Scope, now: Duration, deadline: Duration) -> OpId {
        let id = self.post_group(scope, now, Some(deadline), |engine, index, group| {
            let record = &mut engine.state.peers[index];
            record.outbound.state = Sending::Closing;
            record.outbox.get_or_insert_default().closes.push(group);
            engine.start_drain(index, now, Some(deadline));
        });
        if deadline <= now {
            self.check_deadlines(now);
            self.do_chores();
        }
        self.check_answers(now);
        id
    }

    /// Stops sending to `peer` and completes all its sends, flushes and closes, without waiting.
    pub fn abort(&mut self, peer: Peer) -> Result<CloseReport, Error> {
        let record = self.state.peers.get(peer).ok_or(Error::StaleHandle)?;
        let is_open = record.outbound.state != Sending::Closed;
        let (accesses, their_cause) = self.abort_accesses(peer);
        if is_open {
            self.cut_short(peer.index, Cause::Aborted);
            self.do_chores();
        }
        self.give_up_answers(peer);
        let (mut report, cause) = self.state.peers[peer.index].report();
        report += accesses;
        match cause.or(their_cause) {
            None => Ok(report),
            Some(cause) => Err(Error::Undelivered { report, peer, cause }),
        }
    }

    /// Begins a flush, or with a `deadline` a close, that has a part for each peer in `scope`. `start` is called
    /// for those that may have something to wait for.
    fn post_group(
        &mut self,
        scope: Scope,
        now: Duration,
        deadline: Option<Duration>,
        mut start: impl FnMut(&mut Self, PeerIndex, GroupId),
    ) -> OpId {
        let kind = if deadline.is_some() { OpKind::Close } else { OpKind::Flush };
        let (id, _) = self.state.ops.begin(kind, Phase::Waiting, None);
        if matches!(scope, Scope::Peer(peer) if self.state.peers.get(peer).is_none()) {
            self.state.ops.complete(id.index, Err(Error::StaleHandle));
            return id;
        }
        let group = self.state.groups.begin(id.index);
        self.state.ops.at(id.index).detail = group.into();

        let mut add_part = |engine: &mut Self, peer: Peer| {
            if let Some(deadline) = deadline {
                engine.await_answers(peer, group, now, deadline);
            }
            engine.cover_accesses(peer, group, deadline);
            let record = &engine.state.peers[peer.index];
            let outbound = &record.outbound;
            let closed = outbound.state == Sending::Closed;
            if closed && scope == Scope::Worker {
                return;
            }
            engine.state.groups.add_part(group);
            if !closed && outbound.fault.is_none() && outbound.route.is_some() {
                return start(engine, peer.index, group);
            }
            let (report, cause) = record.report();
            if kind == OpKind::Close && !closed {
                engine.finish_close(peer.index);
            }
            engine.state.groups.end_part(
                group,
                &mut engine.state.ops,
                report,
                cause.map(|cause| (peer, cause)),
            );
        };
        let mut forgotten = Default::default();
        match scope {
            Scope::Peer(peer) => add_part(self, peer),
            Scope::Worker => {
                self.state.peers.handles().into_iter().for_each(|peer| add_part(self, peer));
                if kind == OpKind::Close {
                    forgotten = std::mem::take(&mut self.state.peers.forgotten);
                }
            }
        }
        self.state.groups.end_part(group, &mut self.state.ops, forgotten.0, forgotten.1);
        self.do_chores();
        id
    }

    fn start_drain(&mut self, index: PeerIndex, now: Duration, deadline: Option<Duration>) {
        let record = &mut self.state.peers[index];
        record.outbound.express_below = 0;
        let hands_over = record.outbound.route.is_some_and(|route| route.limits.hands_over);
        let outbox = record.outbox.get_or_insert_default();
        let copying = Duration::from_nanos(if hands_over {
            outbox.weight / HANDOVER_BYTES_PER_NANOSECOND
        } else {
            0
        });
        let patience = now + (LEAST_PATIENCE + copying).min(MOST_PATIENCE);
        let drain = outbox.drain.get_or_insert(Drain { patience: Some(patience), deadline });
        drain.deadline = drain.deadline.into_iter().chain(deadline).min();
        if !std::mem::replace(&mut record.draining, true) {
            self.state.draining.push(index);
        }
        self.state.schedule(index);
    }

    pub(in crate::proto) fn check_deadlines(&mut self, now: Duration) {
        self.check_accesses(now);
        let mut draining = std::mem::take(&mut self.state.draining);
        draining
            .retain(|&index| self.state.peers.contains(index) && self.check_deadline(index, now));
        self.state.draining = draining;
        self.check_answers(now);
    }

    /// Returns whether the peer still has a flush or close under way.
    fn check_deadline(&mut self, index: PeerIndex, now: Duration) -> bool {
        let record = &mut self.state.peers[index];
        let Some(drain) = record.outbox.as_mut().and_then(|outbox| outbox.drain.as_mut()) else {
            record.draining = false;
            return false;
        };
        let overdue = drain.deadline.is_some_and(|deadline| deadline <= now);
        if drain.patience.take_if(|patience| overdue || *patience <= now).is_some() {
            self.state.schedule(index);
        }
        if overdue {
            self.send_messages(index);
            let outbound = &self.state.peers[index].outbound;
            if outbound.state == Sending::Closing {
                let connecting =
                    outbound.route.is_some_and(|route| self.transport.is_connecting(route.link));
                self.cut_short(
                    index,
                    if connecting { Cause::ConnectTimedOut } else { Cause::CloseTimedOut },
                );
            }
        }
        true
    }

    /// Takes a peer's flushes and close as far as they can go. Returns false if the link has to be asked again.
    pub(super) fn advance_drain(&mut self, index: PeerIndex) -> bool {
        let Some(mut sender) = self.sender(index).filter(|sender| sender.outbox.drain.is_some())
        else {
            return true;
        };
        let pressed = !sender.outbox.is_pressing() || sender.press();
        let flushed = sender.complete_flushes();
        if sender.outbound.state != Sending::Closing {
            if sender.outbox.flushes.is_empty() && sender.outbox.queued_flushes == 0 {
                sender.outbox.drain = None;
            }
            return pressed && flushed;
        }
        let outbox = &*sender.outbox;
        if !outbox.backlog.is_empty()
            || !outbox.owed.is_empty()
            || (outbox.active_ops > 0 && !outbox.is_pressing())
        {
            return pressed && flushed;
        }
        if !sender.has_confirmed(sender.ended(), true) {
            return false;
        }
        sender.give_up(Cause::Closed, None);
        self.finish_close(index);
        true
    }

    /// Closes a peer now, though its link is up.
    fn cut_short(&mut self, index: PeerIndex, cause: Cause) {
        let record = &mut self.state.peers[index];
        if record.outbound.fault.is_none() && record.outbound.route.is_some() {
            record.outbox.get_or_insert_default();
            if let Some(mut sender) = self.sender(index) {
                let arrived = sender.transport.confirm(sender.route.link, true);
                sender.give_up(cause, Some(Receipt { arrived, rest_unknown: true }));
            }
        }
        self.finish_close(index);
    }

    /// Gives up all sending to a peer whose link is down.
    pub(in crate::proto) fn abandon(&mut self, index: PeerIndex, cause: Cause, receipt: Receipt) {
        let record = &mut self.state.peers[index];
        record.outbound.fault = Some(Box::new(cause));

        record.refresh_express();
        let state = record.outbound.state;
        record.outbox.get_or_insert_default();
        if let Some(mut sender) = self.sender(index) {
            if state != Sending::Closed {
                sender.give_up(cause, Some(receipt));
            }
            sender.outbox.active = Default::default();
        }
        if state == Sending::Closing {
            self.finish_close(index);
        }
        self.state.schedule(index);
    }

    /// Marks a peer closed and completes its closes, which is the last thing to complete for it.
    fn finish_close(&mut self, index: PeerIndex) {
        let record = &mut self.state.peers[index];
        record.outbound.state = Sending::Closed;
        record.outbound.goodbye_due = true;
        record.refresh_express();
        let (report, cause) = record.report();
        for group in record.outbox.iter_mut().flat_map(|outbox| outbox.closes.drain(..)) {
            self.state.groups.end_part(
                group,
                &mut self.state.ops,
                report,
                cause.map(|cause| (record.handle, cause)),
            );
        }
        record.shed_queues();
        self.state.schedule(index);
    }

    /// Returns false if a goodbye is due and its link has to be tried again. With no link it stays due, for
    /// the peer to hear if it ever opens one.
    pub(super) fn send_goodbye(&mut self, index: PeerIndex) -> bool {
        let record = &mut self.state.peers[index];
        let outbound = &mut record.outbound;
        if !outbound.goodbye_due {
            return true;
        }
        let (route, begun) = match outbound.fault {
            None => (outbound.route.or(record.inbound.accepted), outbound.credit.sent.messages),
            // If our link failed before the peer had it, only the peer's own link can tell it of the end.
            Some(_) => (record.inbound.accepted.filter(|_| !record.inbound.down), 0),
        };
        let Some(Route { link, .. }) = route else { return true };
        outbound.goodbye_due =
            !Control::Goodbye { begun }.push(&mut self.transport, link, Urgency::Parting);
        !outbound.goodbye_due
    }
}
