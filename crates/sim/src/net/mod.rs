//! The simulated transports, and the [`Port`] through which one rank's engine uses them.

mod exposures;
mod nic;
mod sm;
mod windows;
mod world;

use std::{cell::RefCell, rc::Rc, time::Duration};

use drainline::proto::{
    Cause, Exposure, Flow, Header, Limits, LinkId, Payload, PeerIndex, Piece, Pull, PullId, Remote,
    Sink, Transport, Urgency, window,
};

pub use self::nic::Traffic;
use self::{
    exposures::Exposures,
    nic::{Nics, Read},
    sm::SharedMemory,
    world::Event,
};
pub(crate) use self::{
    windows::{Served, Windows},
    world::{Life, World},
};
use crate::{
    Nic, Rank, Settings,
    payload::{Body, Lease, Load, Slice, Store},
};

/// Set in the number of a link between hosts.
const NIC: u32 = 1 << 31;
const DROPPED: Cause = Cause::Unreachable("it dropped the connection");

#[derive(Clone)]
pub(crate) struct Frame {
    header: Header,
    body: Body,
}

impl Frame {
    fn hand_to(&self, sink: &mut impl Sink<Rank, Load>, rank: Rank, peer: PeerIndex) -> Flow {
        let flow = sink.frame(peer, self.header, self.body.slice());
        log::trace!(
            "rank {rank} from {peer:?}: {:?}, {} bytes: {flow:?}",
            self.header,
            self.body.len()
        );
        flow
    }
}

pub(crate) struct Net {
    pub world: World,
    pub sm: SharedMemory,
    pub nics: Nics,
    pub exposures: Exposures,
}

enum Medium {
    Sm(u32),
    Nic(u32),
}

impl From<LinkId> for Medium {
    fn from(LinkId(id): LinkId) -> Self {
        if id & NIC == 0 { Self::Sm(id) } else { Self::Nic(id & !NIC) }
    }
}

impl Net {
    pub fn new(settings: Settings) -> Self {
        let (sm, nics) = (SharedMemory::new(settings.ranks), Nics::new(&settings));
        Self { world: World::new(settings), sm, nics, exposures: Exposures::default() }
    }

    /// Lets time pass until a rank has to be polled, but not beyond `until`.
    pub fn advance(&mut self, until: Duration) -> Option<Rank> {
        let Self { world, nics, exposures, .. } = self;
        loop {
            match world.next_event(until)? {
                Event::Poll(rank) if world.process(rank).life == Life::Polling => {
                    return Some(rank);
                }
                Event::Poll(_) => {}
                Event::Execute(queue) => nics.execute(world, exposures, queue),
                Event::Exhausted(queue) => nics.exhaust(world, queue),
                Event::Late(key) => nics.deliver_late(world, key),
            }
        }
    }

    /// Ends the process of `rank`, which its peers see as `cause`.
    pub fn leave(&mut self, rank: Rank, cause: Cause) {
        self.world.process(rank).life = Life::Gone;
        self.sm.leave(&mut self.world, rank, cause);
        self.nics.leave(&mut self.world, rank, cause);
    }

    /// Finds what the transports still hold for ranks that have nothing left to do.
    pub fn audit(&mut self) {
        let Self { world, sm, nics, exposures } = self;
        world.windows.take_findings().into_iter().for_each(|finding| world.find(finding));
        for rank in sm.unreleased(world).into_iter().chain(nics.unreleased()) {
            if !world.is_gone(rank) {
                world.find(format!("rank {rank} never released a link that is down"));
            }
        }
        for (rank, link) in exposures.holders() {
            if world.is_gone(rank) {
                continue;
            }
            let far = match link.into() {
                Medium::Sm(id) => sm.far_rank(id),
                Medium::Nic(id) => nics.far_rank(rank, id),
            };
            if !world.is_gone(far) && !world.is_troubled(rank, far) {
                world.find(format!("rank {rank} still exposes memory to rank {far}"));
            }
        }
    }
}

/// One rank's transport.
pub(crate) struct Port {
    pub rank: Rank,
    pub net: Rc<RefCell<Net>>,
    pub store: Rc<Store>,
}

impl Port {
    fn with<R>(&self, work: impl FnOnce(&mut Net, Rank) -> R) -> R {
        work(&mut self.net.borrow_mut(), self.rank)
    }
}

impl Transport for Port {
    type Address = Rank;
    type Buffer = Load;

    fn open(&mut self, &to: &Rank, peer: PeerIndex) -> Result<LinkId, Cause> {
        self.with(|Net { world, sm, nics, .. }, rank| {
            if !world.settings.share_host(rank, to) {
                return Ok(LinkId(nics.open(world, rank, to, peer) | NIC));
            }
            sm.open(world, rank, to, peer).map(LinkId)
        })
    }

    fn limits(&self, link: LinkId) -> &'static Limits {
        let settings = &self.net.borrow().world.settings;
        match link.into() {
            Medium::Sm(_) => settings.sm_limits,
            Medium::Nic(_) => settings.nic_limits,
        }
    }

    fn is_connecting(&self, link: LinkId) -> bool {
        matches!(link.into(), Medium::Nic(id) if self.net.borrow().nics.is_connecting(self.rank, id))
    }

    fn push(&mut self, link: LinkId, header: Header, body: Slice<'_>, urgency: Urgency) -> bool {
        // Real frames are never shorter than those of an access, which cramped ones are.
        let is_access = window::wire::KINDS.contains(&header.kind);
        body.size()
            <= self.limits(link).frame.max(if is_access { window::wire::LONGEST } else { 0 })
            && self.with(|Net { world, sm, nics, .. }, rank| {
                let frame = Frame { header, body: body.into() };
                let pushed = match link.into() {
                    Medium::Sm(id) => sm.push(world, id, frame, urgency),
                    Medium::Nic(id) => nics.push(world, rank, id, frame, urgency),
                };
                world.process(rank).stirred |= pushed;
                pushed
            })
    }

    fn poll(&mut self, sink: &mut impl Sink<Rank, Load>) {
        self.with(|Net { world, sm, nics, exposures }, rank| {
            sm.poll(world, rank, sink);
            nics.poll(world, rank, sink);
            for Lease { end, sequence, exposure } in self.store.returns.take() {
                exposures.count_loan(exposure, -1);
                if let Some(peer) = sm.peer(end) {
                    sink.returned(peer, sequence);
                }
            }
        });
    }

    fn tick(&mut self, _: Duration, sink: &mut impl Sink<Rank, Load>) {
        self.with(|Net { world, sm, nics, .. }, rank| {
            sm.tick(world, rank, sink);
            nics.tick(world, rank, sink);
        });
    }

    fn confirm(&mut self, link: LinkId, last_word: bool) -> u64 {
        self.with(|net, rank| match link.into() {
            Medium::Sm(id) => net.sm.confirm(&net.world, id, last_word),
            Medium::Nic(id) => net.nics.confirm(&mut net.world, rank, id),
        })
    }

    fn is_answering(&mut self, link: LinkId) -> bool {
        matches!(link.into(), Medium::Nic(id) if self.with(|net, rank| net.nics.is_answering(&mut net.world, rank, id)))
    }

    fn probe(&mut self, link: LinkId) {
        if let Medium::Nic(id) = link.into() {
            self.with(|net, rank| net.nics.probe(&mut net.world, rank, id));
        }
    }

    fn prefers_pull(&self, link: LinkId, buffer: &Load) -> bool {
        buffer.pooled && buffer.size() >= self.limits(link).frame
    }

    fn expose(&mut self, link: LinkId, buffer: &Load) -> Option<Exposure> {
        self.with(|net, rank| {
            let is_shared = matches!(link.into(), Medium::Sm(_));
            let possible = if is_shared {
                buffer.pooled
            } else {
                net.world.settings.nic != Nic::Ud && !net.world.refuses(rank)
            };
            possible.then(|| net.exposures.add(rank, link, buffer, is_shared, false))
        })
    }

    fn hand_over(&mut self, link: LinkId, buffer: &mut Load) -> Option<Exposure> {
        let Medium::Sm(id) = link.into() else { return None };
        self.with(|net, rank| {
            let fits = net.sm.take_handover(id, buffer.size(), net.world.settings.handover_limit);
            fits.then(|| net.exposures.add(rank, link, buffer, true, true))
        })
    }

    fn retract(&mut self, _: LinkId, exposure: Exposure, _: &mut Load) {
        self.with(|net, _| net.exposures.retract(exposure));
    }

    fn unexpose(&mut self, link: LinkId, exposure: Exposure) {
        self.with(|net, _| {
            net.exposures.remove(&mut net.world, exposure);
            if let Medium::Sm(id) = link.into() {
                net.sm.return_handover(id, exposure.token as usize);
            }
        });
    }

    fn pull(
        &mut self,
        link: LinkId,
        remote: Remote,
        length: usize,
        mut buffer: Load,
        id: PullId,
    ) -> Pull<Load> {
        self.with(|Net { world, nics, exposures, .. }, rank| match link.into() {
            Medium::Sm(_) => {
                let body = exposures.read(world, rank, remote).ok_or(DROPPED);
                let result = body.map(|body| buffer.append(body.prefix(length)));
                Pull::Ended(buffer, result)
            }
            Medium::Nic(_) if world.settings.nic == Nic::Ud || world.refuses(rank) => {
                Pull::Unable(buffer)
            }
            Medium::Nic(link) => nics
                .pull(world, rank, link, Read { remote, length, buffer, id })
                .map_or(Pull::Started, |read| Pull::Ended(read.buffer, Err(DROPPED))),
        })
    }

    /// An adapter takes it as a pull whose buffer is full already.
    fn write(&mut self, link: LinkId, remote: Remote, buffer: Load, id: PullId) -> Pull<Load> {
        match link.into() {
            Medium::Sm(_) => Pull::Unable(buffer),
            Medium::Nic(_) => self.pull(link, remote, buffer.size(), buffer, id),
        }
    }

    fn lend(&mut self, link: LinkId, remote: Remote, length: usize, sequence: u64) -> Option<Load> {
        let Medium::Sm(end) = link.into() else { return None };
        self.with(|Net { world, exposures, .. }, rank| {
            let body = exposures.read(world, rank, remote).filter(|_| !world.refuses(rank))?;
            let mut loan = Load::new(&self.store, length);
            loan.append(body.prefix(length));
            loan.lease = Some(Lease { end, sequence, exposure: remote.address });
            exposures.count_loan(remote.address, 1);
            Some(loan)
        })
    }

    fn sever(&mut self, link: LinkId, cause: Cause) {
        self.with(|Net { world, sm, nics, .. }, rank| {
            world.find(format!("rank {rank} severed an honest peer: {cause}"));
            match link.into() {
                Medium::Sm(id) => sm.sever(world, id, cause),
                Medium::Nic(id) => nics.sever(world, rank, id, cause),
            }
        });
    }

    fn release(&mut self, link: LinkId) {
        self.with(|net, rank| {
            net.exposures.abandon(rank, link);
            match link.into() {
                Medium::Sm(id) => net.sm.release(id),
                Medium::Nic(id) => net.nics.release(rank, id),
            }
        });
    }
}
