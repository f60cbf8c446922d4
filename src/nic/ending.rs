//! The one way in which a link ends.
//!
//! Its queue is stopped and drained. Then every frame that had arrived is handed over, then its pulls
//! end, and only then is it reported down.

use std::time::{Duration, Instant};

use super::{
    driver::Inbox,
    link::{Carrier, Links, State, id_of},
    receive::Protocol,
    table::Kind,
    wire::{self, Packet, Says},
};
use crate::proto::{Cause, Header, Receipt, Urgency};

/// An adapter flushes a queue in microseconds. One that has not in this long never will.
const DRAIN_TIME: Duration = Duration::from_secs(5);
/// How long a DC link that is ending stays open to frames, unless its farewell comes. An adapter may acknowledge a
/// frame a moment before it completes the receive, and a shared target cannot be drained for one link.
const STRAGGLE_TIME: Duration = Duration::from_millis(100);
/// How long a worker that is dropped waits for its last replies and goodbyes to be acknowledged.
const LINGER: Duration = Duration::from_millis(250);

pub(super) struct Ending {
    index: usize,
    cause: Cause,
    /// When a tick first saw it.
    since: Option<Duration>,
    pub drained: bool,
    /// The least time that it takes.
    grace: Duration,
}

impl Ending {
    /// When the link is to be reported down, as things stand.
    pub fn over_at(&self) -> Option<Duration> {
        self.since.map(|since| since + if self.drained { self.grace } else { DRAIN_TIME })
    }
}

impl Links {
    /// Begins to end a link. The first cause stands.
    #[cold]
    pub fn fail(&mut self, index: usize, cause: Cause) {
        let link = &mut self.table[index];
        if !link.is_live() {
            return;
        }
        (link.state, link.express) = (State::Ending, false);
        let (mut drained, dc) = (false, &mut self.dc);
        match (&mut link.carrier, dc.as_mut()) {
            (Carrier::Connected(connection), _) => drained = !connection.joined,
            (_, Some(dc)) => {
                dc.scheduler.forget(id_of(index));
                if cause != Cause::Closed {
                    dc.board.post(link.tokens);
                }
            }
            _ => {}
        }
        if let Some((lane, _)) = link.lane(dc).filter(|_| !drained) {
            lane.stop();
        }
        let may_straggle = !link.severed && matches!(link.carrier, Carrier::Dc(_));
        let grace = if may_straggle { STRAGGLE_TIME } else { Duration::ZERO };
        self.ending.push(Ending { index, cause, since: None, drained, grace });
    }

    /// Ends a link, and drops the frames that have not been handed over.
    #[cold]
    pub fn sever(&mut self, index: usize, cause: Cause) {
        self.table[index].severed = true;
        self.gates.shut(index);
        self.fail(index, cause);
    }

    pub fn hear_goodbye(&mut self, packet: &Packet, closed: bool) {
        for kind in [Kind::Connected, Kind::Dc] {
            // A worker that closes ends both kinds of link, even one that it has not seen yet.
            let named = |&index: &usize| {
                let link = &self.table[index];
                link.address == packet.from && (closed || link.tokens.are_named_by(packet.tokens))
            };
            if let Some(index) = self.table.find(&packet.from, kind).filter(named) {
                if closed {
                    self.hear_of_close(index, packet.tokens.theirs);
                } else {
                    self.table[index].peer_may_read = false;
                    self.fail(index, Cause::Died);
                }
            }
        }
    }

    /// The peer's worker has closed, with the link that it knew by our token `echo` still standing.
    fn hear_of_close(&mut self, index: usize, echo: u64) {
        let link = &mut self.table[index];
        link.peer_may_read = false;
        if let (Carrier::Dc(end), true) = (&mut link.carrier, echo == link.tokens.ours) {
            end.proof.handle_farewell();
        }
        self.fail(index, Cause::Closed);
    }

    /// The peer's worker has closed, and no frame follows this one.
    #[cold]
    pub fn hear_farewell(&mut self, index: usize, echo: u64) {
        self.hear_of_close(index, echo);
        if let Some(ending) = self.ending.iter_mut().find(|ending| ending.index == index) {
            ending.grace = Duration::ZERO;
        }
    }

    /// Notes which links have drained. Hand over what has arrived, then [`finish_drained`](Self::finish_drained).
    pub fn check_drains(&mut self) {
        for place in 0..self.ending.len() {
            let Ending { index, drained, .. } = self.ending[place];
            self.reap(index);
            let lane = self.table[index].lane(&mut self.dc);
            self.ending[place].drained = drained || lane.is_none_or(|(lane, _)| lane.is_drained());
            self.ending[place].since.get_or_insert(self.now);
        }
    }

    pub fn finish_drained(&mut self, sink: &mut impl Protocol) {
        let now = self.now;
        let over = |ending: &mut Ending| ending.over_at().is_some_and(|at| now >= at);
        for ending in self.ending.extract_if(.., over).collect::<Vec<_>>() {
            self.finish(ending, sink);
        }
    }

    fn finish(&mut self, ending: Ending, sink: &mut impl Protocol) {
        let Ending { index, cause, drained, .. } = ending;
        if !drained {
            log::warn!("the adapter did not drain the queue to {:?}", self.table[index].address);
        }
        if self.table[index].peer_may_read {
            self.tell(index, Says::Goodbye { closed: false });
        }
        self.give_up_queue(index);
        for list in [&mut self.watched, &mut self.transferring, &mut self.connecting] {
            list.retain(|&listed| listed != index);
        }
        let link = &mut self.table[index];
        link.state = State::Down;
        self.gates.shut(index);
        if let Some(transfers) = link.transfers.take() {
            transfers.end(cause, drained, sink);
        }
        let receipt = Receipt { arrived: link.tally.arrived, rest_unknown: true };
        match link.peer {
            Some(peer) => sink.down(peer, id_of(index), cause, receipt),
            None => self.release(index),
        }
    }

    /// Ends a link at once, because its peer has begun another whose frames are arriving and cannot wait. Its own
    /// all came before those, and its queue is reset or destroyed, which also stops it.
    pub fn supersede(&mut self, index: usize, sink: &mut impl Protocol) {
        self.reap(index);
        self.fail(index, Cause::Died);
        if let Some(place) = self.ending.iter().position(|ending| ending.index == index) {
            let ending = Ending { drained: true, ..self.ending.swap_remove(place) };
            self.finish(ending, sink);
        }
    }

    fn give_up_queue(&mut self, index: usize) {
        let link = &mut self.table[index];
        link.tally.arrived = link.delivered();
        let mut release = |hold| self.staging.release(hold);
        if let Some((lane, _)) = link.lane(&mut self.dc) {
            lane.abandon(&mut release);
        }
        match (std::mem::replace(&mut link.carrier, Carrier::Gone), &mut self.dc) {
            (Carrier::Dc(end), Some(dc)) => {
                end.unsent.into_iter().filter_map(|unsent| unsent.hold).for_each(release);
                if let Some(seat) = end.seat {
                    dc.restart(seat);
                    dc.scheduler.handle_idle(seat.into());
                }
                dc.forget(index, link.tokens.theirs, link.address);
            }
            _ => {
                // Reads need the connection, which is now destroyed.
                link.peer_may_read = false;
                self.connections -= 1;
            }
        }
        self.table.unlist(index);
    }

    pub fn release(&mut self, index: usize) {
        self.exposures.end_all(index, self.table[index].peer_may_read);
        self.table.remove(index);
    }

    /// Lets what was posted leave, and tells each peer that this worker has closed.
    pub fn leave(&mut self, inbox: &mut Inbox) {
        let (start, then) = (Instant::now(), self.now);
        let mut untold = self.table.listed();
        untold.retain(|&index| matches!(self.table[index].carrier, Carrier::Dc(_)));
        while start.elapsed() < LINGER && (!untold.is_empty() || self.is_sending()) {
            self.now = then + start.elapsed();
            // A peer that has left first will acknowledge nothing.
            while let Some(packet) = self.mailbox.receive(&self.address) {
                if let Says::Goodbye { closed } = packet.says {
                    self.hear_goodbye(&packet, closed);
                }
            }
            self.read_last_reports(inbox);
            self.sweep();
            self.answer_datagrams();
            self.wake_rested();
            self.pass_seats_on();
            untold
                .retain(|&index| self.table[index].state == State::Up && !self.say_farewell(index));
            std::thread::yield_now();
        }
        // A goodbye must not overtake the last reports.
        let start = Instant::now();
        while self.ud.as_mut().is_some_and(|ud| !ud.flush()) && start.elapsed() < LINGER {
            std::thread::yield_now();
        }
        for index in self.table.listed() {
            if self.table[index].peer_may_read {
                self.tell(index, Says::Goodbye { closed: self.table[index].is_live() });
            }
        }
        let start = Instant::now();
        while !self.mailbox.flush() && start.elapsed() < LINGER {
            std::thread::yield_now();
        }
    }

    /// A datagram can be lost, and a DC peer needs to hear that its link stood to the last: our board is about to go.
    fn say_farewell(&mut self, index: usize) -> bool {
        let header = Header { kind: wire::FAREWELL, word: self.table[index].tokens.theirs };
        self.push(index, header, [][..].into(), Urgency::Control)
    }

    fn is_sending(&mut self) -> bool {
        self.table.all_whole().filter(|(_, link)| link.state == State::Up).any(|(_, link)| {
            matches!(&link.carrier, Carrier::Dc(end) if !end.unsent.is_empty())
                || link.lane(&mut self.dc).is_some_and(|(lane, _)| !lane.is_idle())
        })
    }
}
