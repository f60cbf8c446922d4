//! One link, and what all of them share.
//!
//! A link is `Connecting`, `Up`, `Ending` while its queue drains, and `Down` until it is released. Work on
//! links is found through short lists, so an idle link costs no time.

use std::{rc::Rc, time::Duration};

use super::{
    Settings,
    connect::Connection,
    datagram_queue::Destination,
    dc::{Dc, DcEnd},
    driver::Failure,
    ending::Ending,
    gate::Gates,
    lane::{AnyLane, Hold, Tally},
    mailbox::Mailbox,
    rendezvous::Exposures,
    routes::Routes,
    staging::Staging,
    table::Table,
    transfers::Transfers,
    ud::Ud,
    wire::{self, Packet, Says},
};
use crate::{
    Address,
    memory::Pool,
    proto::{Cause, LinkId, PeerIndex, handshake::Tokens},
    verbs::{Device, Error, QpNumber},
};

/// Set in the number of each of our links, to tell them from those of other transports.
pub(super) const OURS: u32 = 1 << 31;

#[inline(always)]
pub(super) fn index_of(link: LinkId) -> usize {
    (link.0 ^ OURS) as usize
}

#[inline(always)]
pub(super) fn id_of(index: usize) -> LinkId {
    LinkId(index as u32 | OURS)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum State {
    Connecting,
    Up,
    Ending,
    Down,
}

/// The tag is explicit because each frame tests it.
#[repr(u8)]
pub(super) enum Carrier {
    Connected(Box<Connection>),
    Dc(DcEnd),
    /// The link is down, and has given up its queue.
    Gone,
}

pub(super) struct Link {
    pub state: State,
    /// It is up, watched and has a lane, so a frame can be posted without more ado.
    pub express: bool,
    /// It is in [`Links::watched`].
    pub watched: bool,
    /// It carries this worker's messages, and not only replies.
    pub opened: bool,
    /// Its frames are dropped.
    pub severed: bool,
    /// The peer has not said goodbye, and the link has not been destroyed under it.
    pub peer_may_read: bool,
    /// The protocol's name for the peer. A link that the peer began has none until it is up.
    pub peer: Option<PeerIndex>,
    pub tally: Tally,
    /// The low bits of [`Tally::pushed`] at the last sweep.
    pub swept_at: u16,
    /// How many hellos, and how many DC requests, have been sent again.
    pub retries: u32,
    /// Dropped before `transfers`, so that the device has stopped before their buffers are freed.
    pub carrier: Carrier,
    pub transfers: Option<Box<Transfers>>,
    pub tokens: Tokens,
    pub address: Address,
}

impl Link {
    pub fn new(address: Address, tokens: Tokens, carrier: Carrier) -> Self {
        Self {
            state: if matches!(carrier, Carrier::Dc(_)) { State::Up } else { State::Connecting },
            express: false,
            watched: false,
            opened: false,
            severed: false,
            peer_may_read: true,
            peer: None,
            tally: Tally::default(),
            swept_at: 0,
            retries: 0,
            carrier,
            transfers: None,
            tokens,
            address,
        }
    }

    pub fn is_live(&self) -> bool {
        matches!(self.state, State::Connecting | State::Up)
    }

    /// How many frames that end a message are known to be delivered.
    pub fn delivered(&self) -> u64 {
        match &self.carrier {
            Carrier::Dc(end) => end.proof.delivered(self.tally.arrived),
            _ => self.tally.arrived,
        }
    }

    /// Whether it has sent what only a new read of its peer's board can prove.
    pub fn needs_proof(&self) -> bool {
        self.state == State::Up
            && matches!(&self.carrier, Carrier::Dc(end) if end.proof.needs_read_for(self.tally.pushed))
    }

    pub fn is_connected_by(&self, queue: QpNumber) -> bool {
        matches!(&self.carrier, Carrier::Connected(connection) if connection.own_queue() == Some(queue))
    }

    /// The queue that the link can post on now, with its account.
    pub fn lane<'a>(
        &'a mut self,
        dc: &'a mut Option<Box<Dc>>,
    ) -> Option<(&'a mut dyn AnyLane, &'a mut Tally)> {
        let lane: &mut dyn AnyLane = match &mut self.carrier {
            Carrier::Connected(connection) => connection.lane.any()?,
            Carrier::Dc(end) => dc.as_mut()?.initiator(end.seat?)?,
            Carrier::Gone => return None,
        };
        Some((lane, &mut self.tally))
    }
}

/// The fields drop in order: initiators stop before the buffers of links' pulls are freed.
pub(super) struct Links {
    pub dc: Option<Box<Dc>>,
    pub ud: Option<Box<Ud>>,
    pub table: Table,
    pub gates: Gates,
    /// Links that have posted lately, whose completions a sweep reads.
    pub watched: Vec<usize>,
    /// Links with transfers, whose completions every poll reads.
    pub transferring: Vec<usize>,
    pub connecting: Vec<usize>,
    pub ending: Vec<Ending>,
    /// A poll has more to do than receive, or the first inbox is holding an arrival that only a full poll finds.
    pub busy: bool,
    /// Room or an answer has come since the last attempt to sleep, perhaps unseen by whoever wanted it.
    pub stirred: bool,
    pub connections: usize,
    /// When some connecting link next has something to do.
    pub next_call: Duration,
    pub next_proof: Duration,
    pub now: Duration,
    pub last_token: u64,
    pub last_refused: Option<Tokens>,
    pub routes: Routes,
    pub exposures: Exposures,
    pub staging: Staging,
    pub mailbox: Box<Mailbox>,
    pub device: Device,
    pub address: Address,
    pub store: Rc<Pool>,
    pub settings: Settings,
    pub connect_timeout: Duration,
}

impl Links {
    /// Enters a new link to `worker`, which has no other of this kind.
    pub fn insert(&mut self, worker: &Address, carrier: Carrier) -> Result<usize, Cause> {
        let (mailbox, _) = wire::locate(worker)
            .ok_or(Cause::Unreachable("its address does not say where its adapter is"))?;
        // Only InfiniBand ports have a LID.
        if (mailbox.port.lid == 0) != (self.device.port().address.lid == 0) {
            return Err(Cause::Unreachable("one worker is on InfiniBand and the other on RoCE"));
        }
        self.routes.forget_if_old(&mailbox.port);
        if self.table.next_index() >= wire::NUMBER_MASK as usize {
            return Err(Cause::Unreachable("this worker has too many links"));
        }
        self.last_token += 1;
        Ok(self.table.insert(Link::new(
            *worker,
            Tokens { ours: self.last_token, theirs: 0 },
            carrier,
        )))
    }

    /// Sends a datagram about a link.
    pub fn tell(&mut self, index: usize, says: Says) {
        let Link { address, tokens, .. } = self.table[index];
        self.send_datagram(&address, tokens, says);
    }

    /// Tells `worker` that we have no link with these tokens, which are as it has them. Many frames may call
    /// for the same refusal, and it is sent once a sweep.
    pub fn refuse(&mut self, worker: &Address, tokens: Tokens) {
        if self.last_refused.replace(tokens) != Some(tokens) {
            self.send_datagram(worker, tokens.reversed(), Says::Goodbye { closed: false });
        }
    }

    /// With no route the datagram is lost, as any may be.
    fn send_datagram(&mut self, worker: &Address, tokens: Tokens, says: Says) {
        if let Some((to, _)) = wire::locate(worker)
            && let Some(path) = self.routes.find(&to)
        {
            self.mailbox.send(
                Destination::new(path, &to),
                Packet { from: self.address, tokens, says }.emit(worker),
            );
        }
    }

    /// Makes a queue. Idle pool registrations may be what stands in its way, and can be made again.
    pub fn with_room<T>(&mut self, mut make: impl FnMut() -> Result<T, Error>) -> Result<T, Error> {
        match make() {
            Err(Error::LockedMemory { .. }) if self.exposures.evict() => make(),
            outcome => outcome,
        }
    }

    /// Reads the completions of a link, and deals with a fault among them.
    pub fn reap(&mut self, index: usize) {
        let link = &mut self.table[index];
        let (arrived, mut pulled, mut answered, mut board) = (link.tally.arrived, 0, 0, None);
        let Some((lane, tally)) = link.lane(&mut self.dc) else { return };
        if !lane.has_completions() {
            return;
        }
        self.stirred = true;
        let outcome = lane.reap(tally, &mut |hold| match hold {
            Hold::Transfer { last } => pulled += usize::from(last),
            Hold::Answer => answered += 1,
            Hold::Board { slot, covered } => board = Some((slot, covered)),
            slot => self.staging.release(slot),
        });
        if let Carrier::Dc(end) = &mut link.carrier {
            end.answers -= answered;
        }
        if let Some(transfers) = &mut link.transfers {
            transfers.finished += pulled;
        }
        let progressed = outcome.is_ok() || link.tally.arrived != arrived || pulled > 0;
        let is_dc = matches!(link.carrier, Carrier::Dc(_));
        if let Some(dc) = self.dc.as_mut().filter(|_| is_dc && progressed) {
            dc.scheduler.handle_progress(id_of(index));
        }
        if let Some((slot, covered)) = board {
            self.judge(index, slot, covered);
        }
        let link = &self.table[index];
        match outcome {
            Ok(()) => {}
            Err(failure @ (Failure::NotReady | Failure::Silent)) if is_dc && link.is_live() => {
                self.rest(index, failure == Failure::Silent);
            }
            Err(failure) => self.fail(index, failure.cause()),
        }
    }

    /// Has every request in flight complete with a wake-up, and says whether there is nothing to do till then.
    pub fn arm(&mut self) -> bool {
        let mut quiet = !std::mem::take(&mut self.stirred)
            && self.ending.iter().all(|ending| ending.drained)
            && self.dc.as_mut().is_none_or(|dc| !dc.has_seat_to_pass_on())
            && self.ud.as_mut().is_none_or(|ud| ud.arm())
            && self.mailbox.arm();
        for &index in &self.watched {
            let lane = self.table[index].lane(&mut self.dc);
            if let Some((lane, tally)) = lane.filter(|(lane, _)| quiet && !lane.is_idle()) {
                lane.ask(false, tally);
                quiet = lane.arm();
            }
        }
        quiet
    }

    /// Notes that a link is about to post, so that a fault is noticed even if nobody asks.
    pub fn watch(&mut self, index: usize) {
        if !std::mem::replace(&mut self.table[index].watched, true) {
            self.watched.push(index);
        }
    }

    /// Reads the completions of the links that have posted lately, and forgets those that have gone quiet.
    pub fn sweep(&mut self) {
        let mut watched = std::mem::take(&mut self.watched);
        watched.retain(|&index| {
            if let Some((lane, _)) = self.table[index].lane(&mut self.dc) {
                lane.keep_time(self.now);
            }
            self.reap(index);
            let link = &mut self.table[index];
            // A link that has paused sends its next frame by the slow path, which shows the next sweep that it has posted.
            let (posted, pushed) = (link.express, link.tally.pushed as u16);
            link.express &= std::mem::replace(&mut link.swept_at, pushed) != pushed;
            let (up, unproven) = (link.state == State::Up, link.needs_proof());
            let unfinished = link.lane(&mut self.dc).filter(|(lane, _)| up && !lane.is_idle());
            let keep = posted || unproven || unfinished.is_some();
            if let Some((lane, tally)) = unfinished.filter(|_| !posted) {
                lane.ask(false, tally);
            }
            link.watched = keep;
            keep
        });
        self.watched = watched;
        self.last_refused = None;
        if std::mem::take(&mut self.staging.exhausted) {
            self.exposures.evict();
        }
    }
}

/// How a refusal by the adapter ends a link.
pub(super) fn cause_of(error: Error) -> Cause {
    let system = |action, cause: std::io::Error| Cause::System {
        action,
        errno: cause.raw_os_error().unwrap_or(libc::EIO),
    };
    match error {
        Error::Refused { action, cause } => system(action, cause),
        Error::LockedMemory { cause, .. } => system("lock a queue within `ulimit -l`", cause),
        Error::Fatal(_) => Cause::Device("a fatal error"),
        _ => Cause::Device("a setting that it cannot use"),
    }
}
