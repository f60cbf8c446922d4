//! Drives the library's initiator scheduler and frame numbering.
//!
//! There is no handshake: the first frame in each direction introduces its sender. A link's requests run only
//! while it has a seat, which it loses when its peer is not ready.

use std::rc::Rc;

use drainline::proto::{Cause, Header, LinkId, Sink, dci::Order, handshake::Tokens};

use super::{
    Arrival, Link, Nics, State,
    connect::{READY, Says},
    hardware::RETRY_TIME,
};
use crate::{
    Rank,
    net::{Frame, world::World},
    payload::{Body, Load},
};

/// Its word is the recipient's token, if the sender knows that.
pub(super) const INTRODUCTION: u8 = Header::KINDS + 2;

impl Nics {
    /// Gets a link a seat for one request, or a place in line for one.
    pub(super) fn take_seat(&mut self, world: &mut World, rank: Rank, id: u32) -> bool {
        let seated = self.link(rank, id).seat.is_some();
        let scheduler = &self.adapter(rank).scheduler;
        if !seated && !scheduler.has_vacancy() && !scheduler.is_contended() {
            self.free_idle_seats(world, rank);
        }
        let seat = self.adapter(rank).scheduler.request(LinkId(id));
        if let Some(seat) = seat.filter(|_| !seated) {
            self.sit(world, rank, id, seat);
        }
        seat.is_some()
    }

    /// Hands idle seats to the links in line.
    pub(super) fn pass_seats_on(&mut self, world: &mut World, rank: Rank) {
        let scheduler = &mut self.adapter(rank).scheduler;
        scheduler.handle_time(world.now);
        // A rest that is over and goes on is of a silent link, which waits for another's turn to end.
        if let Some(at) = scheduler.wake_at().filter(|&at| at > world.now) {
            world.wake(rank, at);
        }
        if self.adapter(rank).scheduler.is_contended() {
            self.free_idle_seats(world, rank);
            while let Some((seat, LinkId(id))) = self.adapter(rank).scheduler.poll_grant() {
                self.sit(world, rank, id, seat);
                world.process(rank).stirred = true;
            }
        }
    }

    fn free_idle_seats(&mut self, world: &World, rank: Rank) {
        for seat in 0..world.settings.initiators {
            if let Some(LinkId(id)) = self.adapter(rank).scheduler.holder(seat)
                && let Link { state: State::Up, outstanding: 0, seat: held, .. } =
                    self.link(rank, id)
            {
                *held = None;
                self.adapter(rank).scheduler.handle_idle(seat);
            }
        }
    }

    fn sit(&mut self, world: &mut World, rank: Rank, id: u32, seat: usize) {
        let link = self.link(rank, id);
        link.seat = Some(seat as u8);
        if !std::mem::replace(&mut link.introduced, true) {
            let (header, to) = (Header { kind: INTRODUCTION, word: link.tokens.theirs }, link.to);
            if header.word != 0 && self.adapter(rank).ended.iter().any(|&(peer, _)| peer == to) {
                self.link(rank, id).proof.doubt();
            }
            self.traffic.link_ends += 1;
            self.post_frame(world, rank, id, Frame { header, body: Body::EMPTY });
        }
        self.start(world, rank, id);
    }

    /// The peer was not ready, or was `silent`. The link's requests wait for its next seat.
    pub(super) fn rest(&mut self, world: &mut World, rank: Rank, id: u32, silent: bool) {
        let link = self.link(rank, id);
        link.running = false;
        let Some(seat) = link.seat.take_if(|_| matches!(link.state, State::Up)) else { return };
        self.prove_what_arrived(rank, id);
        let scheduler = &mut self.adapter(rank).scheduler;
        if !silent {
            scheduler.handle_not_ready(seat.into(), world.now);
        } else if scheduler.handle_silence(seat.into(), world.now) >= RETRY_TIME {
            self.end(world, rank, id, Cause::Died);
        }
    }

    /// Whether a peer's link, whose tokens are as it has them, has ended at this end.
    pub(super) fn has_ended(&mut self, rank: Rank, from: Rank, said: Tokens) -> bool {
        let ours = self.current(rank, from).map(|id| self.link(rank, id).tokens.ours);
        (!said.is_call() && ours != Some(said.theirs))
            || self.adapter(rank).ended.contains(&(from, said.ours))
    }

    /// The link that an introduction is for.
    fn welcome(
        &mut self,
        world: &mut World,
        rank: Rank,
        from: Rank,
        said: Tokens,
        sink: &mut impl Sink<Rank, Load>,
    ) -> Option<u32> {
        if self.has_ended(rank, from, said) {
            return None;
        }
        if let Some(id) = self.current(rank, from) {
            let Link { tokens, state, severed, .. } = self.link(rank, id);
            // Even a link that is ending takes a call, whose frames may have been proven while it stood.
            if tokens.theirs == 0 && !(said.is_call() && *severed) {
                if !matches!(state, State::Up) {
                    Rc::make_mut(&mut self.adapter(rank).board).post(said.reversed());
                }
                return Some(id);
            }
            if !said.is_call() || said.ours < tokens.theirs {
                return None;
            }
            self.supersede(world, rank, id, sink);
        }
        Some(self.add_link(rank, from, State::Up))
    }

    /// A link is down.
    pub(super) fn vacate(&mut self, rank: Rank, id: u32) {
        let Link { seat, to, tokens, .. } = *self.link(rank, id);
        let adapter = self.adapter(rank);
        seat.into_iter().for_each(|seat| adapter.scheduler.handle_idle(seat.into()));
        adapter.ended.push((to, tokens.theirs));
    }

    /// The link that a frame belongs to, unless the frame is a repeat or its link has ended here.
    pub(super) fn sort(
        &mut self,
        world: &mut World,
        rank: Rank,
        arrival: &Arrival,
        sink: &mut impl Sink<Rank, Load>,
    ) -> Option<u32> {
        let Arrival { from, token, number, .. } = *arrival;
        let Header { kind, word } = arrival.frame.header;
        let known =
            self.current(rank, from).filter(|&id| self.link(rank, id).tokens.theirs == token);
        let said = Tokens { ours: token, theirs: word };
        let Some(id) = known.or_else(|| {
            (kind == INTRODUCTION).then(|| self.welcome(world, rank, from, said, sink))?
        }) else {
            let (adapter, tokens) = (self.adapter(rank), Tokens { ours: 0, theirs: token });
            if !adapter.ended.contains(&(from, token)) {
                adapter.ended.push((from, token));
                Rc::make_mut(&mut adapter.board).post(tokens);
            }
            self.send_datagram(world, rank, from, tokens, Says::Bye(Cause::Died));
            return None;
        };
        let link = self.link(rank, id);
        link.tokens.theirs = token;
        if known.is_none() && said.is_call() && link.introduced && matches!(link.state, State::Up) {
            // The two introductions crossed, so this says whose frames the later ones answer.
            let echo = Frame { header: Header { word: token, ..READY.header }, ..READY };
            self.take_seat(world, rank, id);
            self.post_frame(world, rank, id, echo);
        }
        if kind == READY.header.kind && word != self.link(rank, id).tokens.ours {
            self.sever(world, rank, id, Cause::Died);
        }
        self.come_up(world, rank, id, sink);
        match self.link(rank, id).numbering.handle_arrival(number) {
            Order::Next => return Some(id),
            Order::Repeat => {}
            Order::Gap => world.find(format!("rank {rank} missed a frame from rank {from}")),
        }
        None
    }
}
