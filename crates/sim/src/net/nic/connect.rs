//! Drives the library's handshake over datagrams that can be lost, late or repeated, into inboxes that
//! overflow and are served at a fixed rate.

use std::{cmp::Reverse, time::Duration};

use drainline::proto::{
    Cause, Header, PeerIndex, Sink, Urgency,
    handshake::{Reaction, Tokens, answerer},
    retry::{Due, Schedule},
};

use super::{Link, Nics, State};
use crate::{
    Nic, Rank,
    net::{
        Frame,
        world::{Event, World},
    },
    payload::{Body, Load},
};

const DATAGRAMS_PER_TICK: usize = 16;
/// The first frame from the end that knows both to be ready.
pub(super) const READY: Frame =
    Frame { header: Header { kind: Header::KINDS, word: 0 }, body: Body::EMPTY };

/// A caller backs off if, past this many hellos, it sends no more than one in [`LEAST_LONG_GAP`].
const EARLY_HELLOS: u32 = 10;
const LEAST_LONG_GAP: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(super) enum Says {
    /// A packet for the channel of the link with this number.
    Packet(u32, Box<[u8]>),
    /// Connect to the link with this number.
    Hello(u32),
    Bye(Cause),
    /// Does this DC link stand? Your board does not say.
    Ask,
    /// It does, and this many notices have been posted.
    Standing(u32),
}

#[derive(Clone)]
pub(super) struct Datagram {
    from: Rank,
    tokens: Tokens,
    says: Says,
}

/// A link's handshake.
pub(super) struct Attempt {
    schedule: Schedule,
    since: Duration,
    hellos: u32,
}

impl Nics {
    /// The connection to `to`, which sends hellos from now on if it is not up.
    pub(super) fn call(&mut self, world: &mut World, rank: Rank, to: Rank, peer: PeerIndex) -> u32 {
        let settings = &world.settings;
        let schedule =
            Schedule::new(settings.connect_timeout, settings.backoff, world.random.u64(..));
        let connecting =
            State::Connecting(Box::new(Attempt { schedule, since: world.now, hellos: 0 }));
        let id = self.current(rank, to).unwrap_or_else(|| self.add_link(rank, to, State::Down));
        let link = self.link(rank, id);
        if link.peer.replace(peer).is_none()
            && matches!(link.state, State::Connecting(_) | State::Down)
        {
            link.state = connecting;
            self.adapter(rank).calling += 1;
            self.set_timer(world, rank, id, world.now);
        }
        id
    }

    pub(super) fn set_timer(&mut self, world: &mut World, rank: Rank, id: u32, at: Duration) {
        let queue = self.queue(rank, id);
        self.adapter(rank).timers.push(Reverse((at, queue)));
        world.wake(rank, at);
    }

    pub(super) fn send_datagram(
        &mut self,
        world: &mut World,
        from: Rank,
        to: Rank,
        tokens: Tokens,
        says: Says,
    ) {
        let (datagram, faults) = (Datagram { from, tokens, says }, world.settings.faults);
        self.traffic.datagrams += 1;
        for _ in 0..1 + u32::from(world.chance(faults.repeated)) {
            if world.chance(faults.lost) {
                continue;
            }
            if world.chance(faults.late) {
                let delay = Duration::from_micros(1 << world.random.u32(..22));
                let key = self.late.insert((to, datagram.clone())) as u32;
                world.schedule(world.now + delay, Event::Late(key));
            } else {
                self.deliver(world, to, datagram.clone());
            }
        }
    }

    pub fn deliver_late(&mut self, world: &mut World, key: u32) {
        let (to, datagram) = self.late.remove(key as usize);
        self.deliver(world, to, datagram);
    }

    fn deliver(&mut self, world: &mut World, to: Rank, datagram: Datagram) {
        let adapter = &mut self.adapters[to as usize];
        let is_full = match datagram.says {
            Says::Packet(..) => adapter.packets.len() >= world.settings.receive_queue,
            _ => adapter.inbox.len() >= world.settings.inbox,
        };
        if is_full {
            self.traffic.overflowed += 1;
        } else if !world.is_gone(to) {
            let visible = world.after_latency();
            match datagram.says {
                Says::Packet(id, bytes) => adapter.packets.push_back((visible, id, bytes)),
                _ => adapter.inbox.push_back((visible, datagram)),
            }
            world.wake(to, visible);
        }
    }

    /// Serves some of the inbox, and then the handshakes that are due.
    pub fn tick(&mut self, world: &mut World, rank: Rank, sink: &mut impl Sink<Rank, Load>) {
        let (now, cost) = (world.now, world.settings.datagram_cost);
        for _ in 0..DATAGRAMS_PER_TICK {
            let inbox = &mut self.adapter(rank).inbox;
            let Some((_, datagram)) = inbox.pop_front_if(|(visible, _)| *visible <= now) else {
                break;
            };
            world.process(rank).busy_until += cost;
            self.handle(world, rank, datagram, sink);
        }
        if let Some(&(visible, _)) = self.adapter(rank).inbox.front() {
            world.wake(rank, visible);
        }
        while let Some(&Reverse((at, queue))) = self.adapter(rank).timers.peek() {
            if at > now {
                return world.wake(rank, at);
            }
            self.adapter(rank).timers.pop();
            match self.named(queue) {
                Some(Link { state: State::Up, .. }) => self.keep_time(world, rank, queue.link),
                Some(_) => self.pursue(world, rank, queue.link),
                None => {}
            }
        }
        self.adapter(rank).timers.shrink_to_fit();
    }

    fn pursue(&mut self, world: &mut World, rank: Rank, id: u32) {
        let Link { state: State::Connecting(attempt), to, tokens, .. } = self.link(rank, id) else {
            return;
        };
        let (to, tokens, due) = (*to, *tokens, attempt.schedule.poll(world.now));
        let (next, waited) = (attempt.schedule.wake_at(), world.now - attempt.since);
        match due {
            Due::GiveUp => return self.end(world, rank, id, Cause::ConnectTimedOut),
            Due::Nothing => {}
            Due::Try => {
                attempt.hellos += 1;
                let hellos = attempt.hellos;
                if hellos > EARLY_HELLOS + waited.div_duration_f32(LEAST_LONG_GAP) as u32 {
                    world.find(format!(
                        "rank {rank} does not back off: {hellos} hellos to rank {to} in {waited:?}"
                    ));
                }
                self.send_datagram(world, rank, to, tokens, Says::Hello(id));
            }
        }
        self.set_timer(world, rank, id, next);
    }

    fn handle(
        &mut self,
        world: &mut World,
        rank: Rank,
        datagram: Datagram,
        sink: &mut impl Sink<Rank, Load>,
    ) {
        let Datagram { from, tokens, says } = datagram;
        let known = self.current(rank, from);
        let far = match says {
            Says::Hello(far) => far,
            Says::Packet(..) => unreachable!("packets have a queue of their own"),
            Says::Ask => return self.hear_question(world, rank, from, tokens),
            Says::Standing(notices) => {
                if let Some(id) =
                    known.filter(|&id| self.link(rank, id).tokens.ours == tokens.theirs)
                {
                    self.link(rank, id).proof.handle_standing(notices);
                    world.process(rank).stirred = true;
                }
                return;
            }
            Says::Bye(cause) => {
                match known {
                    Some(id) if cause == Cause::Closed => {
                        self.hear_of_close(world, rank, id, tokens.theirs)
                    }
                    Some(id) if self.link(rank, id).tokens.are_named_by(tokens) => {
                        self.end(world, rank, id, cause)
                    }
                    _ => {}
                }
                return;
            }
        };
        let Some(id) = known.or_else(|| tokens.is_call().then(|| self.answer(world, rank, from)))
        else {
            return self.send_datagram(
                world,
                rank,
                from,
                tokens.reversed(),
                Says::Bye(Cause::Died),
            );
        };
        let connecting = self.is_connecting(rank, id);
        let link = self.link(rank, id);
        let reaction = link.tokens.handle_hello(tokens, connecting);
        log::trace!("rank {rank}: hello from {from} with {tokens:x?}: {reaction:?}");
        if let Reaction::Answer { connect: true } | Reaction::Establish { connect: true } = reaction
        {
            link.far = far;
            if world.settings.nic == Nic::Ud {
                link.join(&world.settings);
            }
        }
        let ours = link.tokens;
        match reaction {
            Reaction::Ignore => {}
            Reaction::Refuse => {
                self.send_datagram(world, rank, from, tokens.reversed(), Says::Bye(Cause::Died))
            }
            Reaction::Supersede => self.end(world, rank, id, Cause::Died),
            Reaction::Answer { .. } => self.send_datagram(world, rank, from, ours, Says::Hello(id)),
            Reaction::Establish { .. } => {
                self.come_up(world, rank, id, sink);
                if world.settings.nic == Nic::Ud {
                    self.push_by_ud(world, rank, id, READY, Urgency::Control);
                } else {
                    self.post_frame(world, rank, id, READY);
                }
            }
        }
    }

    fn answer(&mut self, world: &mut World, rank: Rank, from: Rank) -> u32 {
        let schedule = answerer(world.settings.connect_timeout);
        let attempt = Attempt { schedule, since: world.now, hellos: 0 };
        let id = self.add_link(rank, from, State::Connecting(Box::new(attempt)));
        self.set_timer(world, rank, id, world.now);
        id
    }
}
