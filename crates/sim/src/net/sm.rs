//! A transport like `sm`.
//!
//! A link has a FIFO each way. The opener's messages go one way and the acceptor's replies the other. What the
//! opener has pushed or handed over outlives it, and a peer's end is noticed at the next tick.

use std::collections::VecDeque;

use drainline::proto::{Cause, Flow, LinkId, PeerIndex, Receipt, Sink, Urgency};

use super::{DROPPED, Frame, world::World};
use crate::{Rank, payload::Load};

/// What a frame takes of handover memory, besides its body.
const SPILL_OVERHEAD: usize = 40;
/// A link can always spill this much, so that a goodbye fits.
const SPARE_SPILL: usize = 150;
const NO_DESCRIPTOR: Cause = Cause::System { action: "make a socket", errno: 24 };

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Up,
    /// The peer is gone. What it sent is still to be read.
    HungUp(Cause),
    Severed(Cause),
    Down,
    Released,
}

/// One end of a link. The opener's has an even number, and the acceptor's the next.
struct End {
    rank: Rank,
    /// `None` until it is accepted.
    peer: Option<PeerIndex>,
    state: State,
    /// The frames on their way to this end, each with what it takes of handover memory.
    frames: VecDeque<(Frame, usize)>,
    pushed: u64,
    taken: u64,
    handed_over: usize,
    /// It is in its rank's list of ends to look at.
    listed: bool,
}

pub(crate) struct SharedMemory {
    ends: Vec<End>,
    to_look_at: Vec<Vec<u32>>,
}

impl SharedMemory {
    pub fn new(ranks: Rank) -> Self {
        Self { ends: Vec::new(), to_look_at: vec![Vec::new(); ranks as usize] }
    }

    pub fn links(&self) -> usize {
        self.ends.len() / 2
    }

    fn end(&mut self, id: u32) -> &mut End {
        let end = &mut self.ends[id as usize];
        assert!(end.state != State::Released, "a link was used after its release");
        end
    }

    fn far(&self, id: u32) -> &End {
        &self.ends[id as usize ^ 1]
    }

    pub fn far_rank(&self, id: u32) -> Rank {
        self.far(id).rank
    }

    /// The peer of an end that has not been released.
    pub fn peer(&self, id: u32) -> Option<PeerIndex> {
        let end = &self.ends[id as usize];
        end.peer.filter(|_| end.state != State::Released)
    }

    fn rouse(&mut self, world: &mut World, id: u32) {
        let end = &mut self.ends[id as usize];
        if !std::mem::replace(&mut end.listed, true) {
            self.to_look_at[end.rank as usize].push(id);
        }
        world.wake(end.rank, world.now);
    }

    pub fn open(
        &mut self,
        world: &mut World,
        rank: Rank,
        to: Rank,
        peer: PeerIndex,
    ) -> Result<u32, Cause> {
        // Opening is rare beside requests, and fails one direction while the other may go on.
        let fails = world.chance(10 * world.settings.faults.errors);
        if fails {
            world.trouble(rank, to);
            if world.random.bool() {
                return Err(NO_DESCRIPTOR);
            }
        }
        let id = self.ends.len() as u32;
        self.ends.extend([(rank, Some(peer)), (to, None)].map(|(rank, peer)| End {
            rank,
            peer,
            state: State::Up,
            frames: VecDeque::new(),
            pushed: 0,
            taken: 0,
            handed_over: 0,
            listed: false,
        }));
        if fails || world.is_gone(to) {
            self.end(id + 1).state = State::Released;
            self.sever(world, id, if fails { NO_DESCRIPTOR } else { Cause::Absent });
        } else {
            self.rouse(world, id + 1);
        }
        Ok(id)
    }

    pub fn push(&mut self, world: &mut World, id: u32, frame: Frame, urgency: Urgency) -> bool {
        let End { rank, state, .. } = *self.end(id);
        let may_spill = urgency == Urgency::Parting && id.is_multiple_of(2);
        // Until its next tick, a worker pushes to a dead peer as to any other.
        if !matches!(state, State::Up | State::HungUp(_)) || (!may_spill && world.refuses(rank)) {
            return false;
        }
        let is_full = self.far(id).frames.len() >= world.settings.ring;
        let spill = if is_full { SPILL_OVERHEAD + frame.body.len() } else { 0 };
        let room = world.settings.handover_limit + SPARE_SPILL;
        if is_full && !(may_spill && self.take_handover(id, spill, room)) {
            return false;
        }
        self.end(id).pushed += u64::from(frame.header.ends_message());
        self.ends[id as usize ^ 1].frames.push_back((frame, spill));
        self.rouse(world, id ^ 1);
        true
    }

    /// Takes `bytes` of a link's handover memory, if that leaves it with no more than `limit` in use.
    pub fn take_handover(&mut self, id: u32, bytes: usize, limit: usize) -> bool {
        let end = self.end(id);
        let fits = end.handed_over + bytes <= limit;
        end.handed_over += if fits { bytes } else { 0 };
        fits
    }

    pub fn return_handover(&mut self, id: u32, bytes: usize) {
        self.ends[id as usize].handed_over -= bytes;
    }

    pub fn confirm(&mut self, world: &World, id: u32, last_word: bool) -> u64 {
        let End { state, pushed, .. } = *self.end(id);
        match state {
            State::Up => pushed,
            // Only a system call shows that a peer was killed.
            State::HungUp(Cause::Died) if !last_word && world.is_gone(self.far_rank(id)) => pushed,
            _ => self.far(id).taken,
        }
    }

    pub fn poll(&mut self, world: &mut World, rank: Rank, sink: &mut impl Sink<Rank, Load>) {
        let mut ids = std::mem::take(&mut self.to_look_at[rank as usize]);
        ids.retain(|&id| {
            self.read(world, id, sink);
            let end = &mut self.ends[id as usize];
            end.listed = match end.state {
                State::Up => end.peer.is_none() || !end.frames.is_empty(),
                State::HungUp(_) | State::Severed(_) => true,
                State::Down | State::Released => false,
            };
            end.listed
        });
        self.to_look_at[rank as usize] = ids;
    }

    fn read(&mut self, world: &mut World, id: u32, sink: &mut impl Sink<Rank, Load>) {
        for _ in 0..world.random.usize(1..=2 * world.settings.ring) {
            let end = &mut self.ends[id as usize];
            let (State::Up | State::HungUp(_), Some(peer), Some((frame, spill))) =
                (end.state, end.peer, end.frames.front())
            else {
                return;
            };
            let (flow, spill) = (frame.hand_to(sink, end.rank, peer), *spill);
            if flow == Flow::Later {
                return;
            }
            end.taken += u64::from(frame.header.ends_message());
            world.process(end.rank).stirred = true;
            let was_full = end.frames.len() >= world.settings.ring;
            end.frames.pop_front();
            self.return_handover(id ^ 1, spill);
            if was_full {
                world.wake(self.far_rank(id), world.now);
            }
            if flow == Flow::Pause {
                return;
            }
        }
    }

    /// Accepts new links, and then reports those that have ended, since data comes before the end.
    pub fn tick(&mut self, world: &mut World, rank: Rank, sink: &mut impl Sink<Rank, Load>) {
        for at in 0..self.to_look_at[rank as usize].len() {
            let id = self.to_look_at[rank as usize][at];
            if self.ends[id as usize].peer.is_none() {
                let peer = sink.accepted(LinkId(id), &self.far_rank(id), world.settings.sm_limits);
                self.ends[id as usize].peer =
                    Some(peer.expect("a worker opens one link to a peer"));
            }
        }
        for &id in &self.to_look_at[rank as usize] {
            let (end, far) = (&self.ends[id as usize], self.far(id));
            let (cause, rest_unknown) = match end.state {
                State::HungUp(cause) if end.frames.is_empty() => (cause, false),
                State::Severed(cause) => (cause, !world.is_gone(far.rank)),
                _ => continue,
            };
            let peer = end.peer.expect("it was accepted");
            log::debug!("rank {rank}: the link to {} is down: {cause}", far.rank);
            sink.down(peer, LinkId(id), cause, Receipt { arrived: far.taken, rest_unknown });
            self.ends[id as usize].state = State::Down;
            world.process(rank).stirred = true;
        }
    }

    pub fn sever(&mut self, world: &mut World, id: u32, cause: Cause) {
        if matches!(self.end(id).state, State::Up | State::HungUp(_)) {
            self.end(id).state = State::Severed(cause);
            self.rouse(world, id);
            self.hang_up(world, id ^ 1, DROPPED);
        }
    }

    fn hang_up(&mut self, world: &mut World, id: u32, cause: Cause) {
        if self.ends[id as usize].state == State::Up {
            self.ends[id as usize].state = State::HungUp(cause);
            self.rouse(world, id);
        }
    }

    pub fn release(&mut self, id: u32) {
        assert!(self.end(id).state == State::Down, "a link was released before it was down");
        self.end(id).state = State::Released;
    }

    /// The process of `rank` has ended.
    pub fn leave(&mut self, world: &mut World, rank: Rank, cause: Cause) {
        for id in 0..self.ends.len() as u32 {
            if self.far_rank(id) == rank {
                self.hang_up(world, id, cause);
            }
        }
    }

    /// The ranks that have a link which is down and has not been released, though its peer is gone. Until then it may
    /// wait for the link that goes the other way.
    pub fn unreleased(&self, world: &World) -> Vec<Rank> {
        let is_leaked =
            |&(id, end): &(u32, &End)| end.state == State::Down && world.is_gone(self.far_rank(id));
        (0..).zip(&self.ends).filter(is_leaked).map(|(_, end)| end.rank).collect()
    }
}
