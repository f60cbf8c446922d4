//! Runs the library's reliable channels over datagrams that can be lost, late or repeated, into receive queues that
//! overflow. No adapter acknowledges anything, so nothing is delivered to a rank that is not polling.

use std::time::Duration;

use drainline::proto::{
    Cause, Flow, Header, SMALL, Sink, Urgency,
    reliable::{Channel, OVERHEAD, Spares, Terms, UNANSWERED},
    window,
};

use super::{Link, Nics, State, connect::Says, hardware::INJECTED};
use crate::{
    Rank, Settings,
    net::{Frame, world::World},
    payload::{Body, Load, Run},
};

/// Set in the kind of a frame whose body stands for modelled bytes.
const MODELLED: u8 = 0x80;
/// How often the driver does a channel's timed work, at most.
const SWEEP_INTERVAL: Duration = Duration::from_millis(1);

pub(super) struct End {
    channel: Channel,
    /// When its timer is set for.
    timer: Option<Duration>,
}

fn longest_frame(settings: &Settings) -> usize {
    settings.nic_limits.frame.max(window::wire::LONGEST)
}

/// About the least that the longest frame allows, so that as many frames as can be are cut into pieces.
pub(super) fn mtu(settings: &Settings) -> usize {
    OVERHEAD + longest_frame(settings).div_ceil(40).max(SMALL)
}

impl Link {
    /// It has heard from its peer for the first time.
    pub(super) fn join(&mut self, settings: &Settings) {
        let (longest_frame, patience) = (longest_frame(settings), settings.connect_timeout);
        let terms = Terms { tokens: self.tokens, mtu: mtu(settings), longest_frame, patience };
        self.end = Some(Box::new(End { channel: Channel::new(terms), timer: None }));
    }
}

impl Nics {
    /// Acts on a link's channel, if it has one. While the link is up, what that sends or makes due leaves.
    fn drive<T: Default>(
        &mut self,
        world: &mut World,
        (rank, id): (Rank, u32),
        act: impl FnOnce(&mut Channel, &mut Spares, &mut dyn FnMut(&[u8]) -> bool) -> T,
    ) -> T {
        let link = &mut self.adapters[rank as usize].links[id as usize];
        let Some(End { channel, timer }) = link.end.as_deref_mut() else { return T::default() };
        let (mut packets, resent) = (Vec::new(), channel.resent());
        let mut send = |bytes: &[u8]| {
            // The shared queue is full now and then.
            let has_room = !world.refuses(rank);
            packets.extend(has_room.then(|| bytes.into()));
            has_room
        };
        let outcome = act(channel, &mut self.spares, &mut send);
        link.arrived = channel.arrived();
        if !matches!(link.state, State::Up) {
            return outcome;
        }
        channel.transmit(send);
        self.traffic.resent += channel.resent() - resent;
        let next = channel.wake_at().map(|at| at.max(world.now + SWEEP_INTERVAL));
        let sooner = next.filter(|&at| timer.is_none_or(|set| at < set));
        *timer = sooner.or(*timer);
        let Link { to, far, tokens, .. } = *link;
        sooner.into_iter().for_each(|at| self.set_timer(world, rank, id, at));
        for bytes in packets {
            self.send_datagram(world, rank, to, tokens, Says::Packet(far, bytes));
        }
        outcome
    }

    pub(super) fn push_by_ud(
        &mut self,
        world: &mut World,
        rank: Rank,
        id: u32,
        frame: Frame,
        urgency: Urgency,
    ) -> bool {
        let Link { state: State::Up, to, .. } = *self.link(rank, id) else { return false };
        if world.chance(world.settings.faults.errors) {
            world.trouble(rank, to);
            self.end(world, rank, id, INJECTED);
            return false;
        }
        let (header, bytes) = match frame.body {
            Body::Real(bytes) => (frame.header, bytes),
            Body::Model(run) => {
                (Header { kind: frame.header.kind | MODELLED, ..frame.header }, run.describe())
            }
        };
        self.drive(world, (rank, id), |channel, spares, send| {
            let fill =
                |start: usize, out: &mut [u8]| out.copy_from_slice(&bytes[start..][..out.len()]);
            let room = channel.has_room(bytes.len(), urgency);
            room.then(|| channel.push((header, bytes.len()), fill, spares, send)).is_some()
        })
    }

    /// Calls one of the channel's methods that take nothing.
    pub(super) fn nudge<T: Default>(
        &mut self,
        world: &mut World,
        rank: Rank,
        id: u32,
        method: fn(&mut Channel) -> T,
    ) -> T {
        match self.link(rank, id).state {
            State::Up => self.drive(world, (rank, id), |channel, _, _| method(channel)),
            _ => T::default(),
        }
    }

    /// A timer of a link that is up has run out.
    pub(super) fn keep_time(&mut self, world: &mut World, rank: Rank, id: u32) {
        let (now, end) = (world.now, self.link(rank, id).end.as_mut());
        if end.and_then(|end| end.timer.take_if(|at| *at <= now)).is_some()
            && !self.drive(world, (rank, id), |channel, spares, _| channel.handle_time(now, spares))
        {
            self.end(world, rank, id, UNANSWERED);
        }
    }

    /// Returns `None` if no packet has arrived.
    pub(super) fn read_packet(
        &mut self,
        world: &mut World,
        rank: Rank,
        sink: &mut impl Sink<Rank, Load>,
    ) -> Option<Flow> {
        let (packets, now) = (&mut self.adapter(rank).packets, world.now);
        let next = packets.pop_front_if(|(visible, ..)| *visible <= now);
        packets.front().into_iter().for_each(|&(visible, ..)| world.wake(rank, visible));
        let (_, id, bytes) = next?;
        world.process(rank).stirred = true;
        let is_named = |link: &&Link| {
            !link.severed && link.end.as_ref().is_some_and(|end| end.channel.is_named_by(&bytes))
        };
        let mut flow = Flow::Continue;
        if self.adapter(rank).links.get(id as usize).filter(is_named).is_some() {
            self.come_up(world, rank, id, sink);
            let Some(peer) = self.link(rank, id).peer else { return Some(flow) };
            let mut deliver = |Header { kind, word }, body: &[u8]| {
                let header = Header { kind: kind & !MODELLED, word };
                let body = if kind == header.kind {
                    Body::Real(body.into())
                } else {
                    Body::Model(Run::described_by(body))
                };
                if header.kind < Header::KINDS
                    && (Frame { header, body }).hand_to(sink, rank, peer) == Flow::Pause
                {
                    flow = Flow::Pause;
                }
            };
            let violation = self.drive(world, (rank, id), |channel, spares, _| {
                match channel
                    .take_quickly(&bytes, |channel, news| channel.hear_with_whole(news, spares))
                {
                    Some((word, body)) => {
                        deliver(Header { kind: Header::WHOLE, word }, body);
                        None
                    }
                    None => channel.handle_datagram(&bytes, spares, deliver).err(),
                }
            });
            if let Some(violation) = violation {
                world.find(format!(
                    "rank {rank} refused an honest packet: {}",
                    Cause::Protocol(violation)
                ));
            }
        }
        Some(flow)
    }
}
