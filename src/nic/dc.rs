//! DC links: one target for all that comes in, and a few initiators that [`crate::proto::dci`] lends out.
//!
//! There is no handshake. The first frame in each direction introduces the sender, and the adapter checks
//! the recipient's secret, which is its target's key.

use std::{collections::VecDeque, time::Duration};

use super::{
    connect::PEER_ACCESS,
    driver::Path,
    lane::{AnyLane, Hold, Lane, Unsent},
    link::{Carrier, Link, Links, State, cause_of, id_of, index_of},
    proof::Board,
    receive::Protocol,
    table::Kind,
    wire::{self, DcTerms},
};
use crate::{
    Address,
    mlx5::{Adapter, AddressVector, DcTarget, Error, Receiver, Retries, kind},
    proto::{
        Cause, Header, Urgency,
        dci::{Numbering, Order, Scheduler},
        handshake::Tokens,
        notices::Proof,
    },
};

/// The most that is not for ever. After this many tries a link gives its initiator up.
const NOT_READY_TRIES: u8 = 6;
/// An initiator tries a silent peer for 0.2 s at most, and is then free for others.
const SHORT_TRY: Retries =
    Retries { timeout: 14, count: 2, not_ready_count: NOT_READY_TRIES, not_ready_delay: 0 };
/// How many ended links are remembered, so that a peer that missed the goodbye can be told again.
const REMEMBERED: usize = 1024;

type Initiator = Lane<AddressVector, kind::Initiator>;

pub(super) struct Dc {
    pub target_number: u32,
    pub scheduler: Scheduler,
    /// By seat. Each is made when first needed.
    initiators: Vec<Option<Box<Initiator>>>,
    ended: VecDeque<(u64, Address)>,
    adapter: Adapter,
    retries: Retries,
    /// The links that have something to send and no route yet, each with its deadline.
    unrouted: Vec<(usize, Duration)>,
    /// It drops first, so that no peer reads a board that is gone.
    target: DcTarget,
    pub board: Board,
}

/// Our end of a DC link.
#[derive(Default)]
pub(super) struct DcEnd {
    pub seat: Option<u16>,
    pub numbering: Numbering,
    pub introduced: bool,
    /// Its introduction crossed the peer's, so its next frame has to be [`wire::READY`].
    pub echo_due: bool,
    pub proof: Proof,
    /// The peer's board is to be read as soon as that can be done.
    pub read_due: bool,
    /// How many answers have yet to be acknowledged.
    pub answers: u16,
    /// What the peer was not ready for. It goes out first on the next seat.
    pub unsent: Box<[Unsent]>,
}

impl Dc {
    /// Fails if the adapter cannot do DC.
    pub fn new(
        adapter: &Adapter,
        receiver: &Receiver,
        key: u64,
        seats: usize,
        retries: Retries,
    ) -> Result<Self, Error> {
        let board = Board::new(adapter.device())?;
        let target = adapter.dc_target(receiver, key, PEER_ACCESS, retries)?;
        let retries = Retries {
            timeout: retries.timeout.wrapping_sub(1).min(SHORT_TRY.timeout - 1) + 1,
            count: retries.count.min(SHORT_TRY.count),
            ..SHORT_TRY
        };
        // The first initiator is part of the trial, and the rest can be done without.
        let mut initiators: Vec<_> = (0..seats).map(|_| None).collect();
        initiators[0] =
            Some(new_initiator(adapter, adapter.dc_route(&target.address())?, retries)?);
        Ok(Self {
            target_number: target.address().target.get(),
            scheduler: Scheduler::new(seats),
            initiators,
            ended: VecDeque::new(),
            adapter: adapter.clone(),
            retries,
            unrouted: Vec::new(),
            target,
            board,
        })
    }

    pub fn terms(&self) -> DcTerms {
        let (target, generation) = (self.target.address().target, self.adapter.dc_version());
        DcTerms { target, generation, board_key: self.board.key() }
    }

    #[inline(always)]
    pub fn initiator(&mut self, seat: u16) -> Option<&mut Initiator> {
        self.initiators.get_mut(usize::from(seat))?.as_deref_mut()
    }

    /// Puts a failed initiator back into service, or destroys it. Either way it runs nothing more.
    pub fn restart(&mut self, seat: u16) {
        self.initiators[usize::from(seat)].take_if(|lane| lane.restart().is_err());
    }

    /// Whether a link waits for an initiator that no completion will announce as free.
    pub fn has_seat_to_pass_on(&self) -> bool {
        self.scheduler.is_contended()
            && self.initiators.iter().any(|lane| lane.as_ref().is_none_or(|lane| lane.is_idle()))
    }

    /// Whether a link is waiting for a route.
    pub fn is_routing(&self) -> bool {
        !self.unrouted.is_empty()
    }

    /// Forgets link `index`, but for what it takes to refuse its peer's frames.
    pub fn forget(&mut self, index: usize, token: u64, worker: Address) {
        self.scheduler.forget(id_of(index));
        self.unrouted.retain(|&(unrouted, _)| unrouted != index);
        self.remember(token, worker);
    }

    /// Whether the link that a peer calls `token` is known to have ended here.
    pub fn has_ended(&self, token: u64) -> bool {
        self.ended.iter().any(|&(ended, _)| ended == token)
    }

    fn remember(&mut self, token: u64, worker: Address) {
        self.ended.truncate(REMEMBERED - 1);
        self.ended.push_front((token, worker));
    }
}

fn new_initiator(
    adapter: &Adapter,
    route: AddressVector,
    retries: Retries,
) -> Result<Box<Initiator>, Error> {
    Lane::new(adapter, route, |blocks, cq| adapter.dci(blocks, cq, retries)).map(Box::new)
}

impl Links {
    pub fn new_dc_link(&mut self, worker: &Address) -> Result<usize, Cause> {
        self.insert(worker, Carrier::Dc(DcEnd::default()))
    }

    /// Gets a link an initiator for one request, or a place in line for one.
    pub fn take_seat(&mut self, index: usize) -> bool {
        let seated = matches!(self.table[index].carrier, Carrier::Dc(DcEnd { seat: Some(_), .. }));
        let full = |dc: &Dc| !dc.scheduler.has_vacancy() && !dc.scheduler.is_contended();
        if !seated && self.dc.as_deref().is_some_and(full) {
            self.free_idle_seats();
        }
        let Some(dc) = &mut self.dc else { return false };
        let was_contended = dc.scheduler.is_contended();
        match dc.scheduler.request(id_of(index)) {
            Some(seat) => seated || self.sit(index, seat),
            None => {
                if dc.scheduler.is_contended() && !was_contended {
                    self.begin_contention();
                }
                false
            }
        }
    }

    /// Makes seated links ask before each request, and polls pass seats on.
    fn begin_contention(&mut self) {
        let Some(dc) = &self.dc else { return };
        for holder in (0..dc.initiators.len()).filter_map(|seat| dc.scheduler.holder(seat)) {
            self.table[index_of(holder)].express = false;
        }
        self.busy = true;
    }

    pub fn wake_rested(&mut self) {
        let Some(dc) = &mut self.dc else { return };
        let mut unrouted = std::mem::take(&mut dc.unrouted);
        unrouted.retain(|&(index, deadline)| {
            if self.dc_route(index).is_some() {
                // This takes a seat, which sends whatever had been waiting.
                self.make_ready(index);
                return false;
            }
            if self.now >= deadline {
                self.fail(index, Cause::Unreachable("there is no route to its port"));
            }
            true
        });
        let Some(dc) = &mut self.dc else { return };
        dc.unrouted.append(&mut unrouted);
        dc.scheduler.handle_time(self.now);
        if dc.scheduler.is_contended() {
            self.begin_contention();
        }
    }

    /// Hands idle initiators to the links in line. Returns whether any still waits.
    pub fn pass_seats_on(&mut self) -> bool {
        if !self.dc.as_ref().is_some_and(|dc| dc.scheduler.is_contended()) {
            return false;
        }
        self.free_idle_seats();
        while let Some((seat, link)) = self.dc.as_mut().and_then(|dc| dc.scheduler.poll_grant()) {
            self.sit(index_of(link), seat);
        }
        self.dc.as_ref().is_some_and(|dc| dc.scheduler.is_contended())
    }

    pub fn free_idle_seats(&mut self) {
        for seat in 0..self.settings.initiators {
            let Some(holder) = self.dc.as_ref().and_then(|dc| dc.scheduler.holder(seat)) else {
                continue;
            };
            self.reap(index_of(holder));
            let link = &mut self.table[index_of(holder)];
            if let (Carrier::Dc(end), Some(dc), State::Up) =
                (&mut link.carrier, &mut self.dc, link.state)
                && end
                    .seat
                    .take_if(|seat| dc.initiator(*seat).is_some_and(|l| l.is_idle()))
                    .is_some()
            {
                link.express = false;
                dc.scheduler.handle_idle(seat);
            }
        }
    }

    fn dc_route(&mut self, index: usize) -> Option<AddressVector> {
        let (mailbox, target) = wire::locate(&self.table[index].address)?;
        let Path::Rings(route) = self.routes.find(&mailbox)? else { return None };
        Some(route.to_target(&target))
    }

    /// Points an initiator at a link's peer, or gives the seat back.
    fn aim(&mut self, index: usize, seat: usize) -> Option<()> {
        let (route, deadline) =
            (self.dc_route(index), self.now.saturating_add(self.connect_timeout));
        let dc = self.dc.as_mut()?;
        let Some(route) = route else {
            dc.scheduler.handle_idle(seat);
            if dc.unrouted.iter().all(|&(unrouted, _)| unrouted != index) {
                dc.unrouted.push((index, deadline));
            }
            return None;
        };
        if let Some(lane) = &mut dc.initiators[seat] {
            lane.route = route;
            return Some(());
        }
        let (adapter, retries) = (dc.adapter.clone(), dc.retries);
        let made = self.with_room(|| new_initiator(&adapter, route, retries));
        let dc = self.dc.as_mut()?;
        match made {
            Ok(lane) => {
                dc.initiators[seat] = Some(lane);
                return Some(());
            }
            Err(error) if seat > 0 && dc.initiators[seat..].iter().all(Option::is_none) => {
                log::warn!("{error}; going on with {seat} DC initiators");
                dc.initiators.truncate(seat);
                dc.scheduler.handle_missing(seat);
                self.take_seat(index);
            }
            Err(error) => {
                dc.scheduler.handle_idle(seat);
                self.fail(index, cause_of(error));
            }
        }
        None
    }

    /// Gives a link the seat that it was granted, and posts what must go before anything new.
    fn sit(&mut self, index: usize, seat: usize) -> bool {
        let aimed = self.aim(index, seat);
        let link = &mut self.table[index];
        let (Carrier::Dc(end), Some(dc), Some(())) = (&mut link.carrier, &mut self.dc, aimed)
        else {
            return false;
        };
        end.seat = Some(seat as u16);
        let (unsent, arrived) = (std::mem::take(&mut end.unsent), link.tally.arrived);
        if !std::mem::replace(&mut end.introduced, true) {
            if !link.tokens.is_call() && dc.ended.iter().any(|(_, worker)| *worker == link.address)
            {
                end.proof.doubt();
            }
            let (header, address) =
                (Header { kind: wire::INTRODUCTION, word: link.tokens.theirs }, self.address);
            let sent = self.post(index, header, address.as_bytes().into(), Urgency::Control);
            debug_assert!(sent, "an idle ring has room");
        } else if !unsent.is_empty() {
            // Behind frames that find no room, a read would prove nothing of those that did.
            end.read_due = end.proof.needs_read_for(arrived);
        }
        self.post_due_read(index, arrived);
        if let Some(lane) = self.dc.as_mut().and_then(|dc| dc.initiator(seat as u16)) {
            lane.send_again(unsent);
        }
        self.watch(index);
        true
    }

    /// The peer has no receive posted, or is `silent`. Takes the link's requests off its initiator, which others
    /// then use.
    pub fn rest(&mut self, index: usize, silent: bool) {
        let link = &mut self.table[index];
        let (Carrier::Dc(end), Some(dc)) = (&mut link.carrier, &mut self.dc) else { return };
        let Some(seat) = end.seat.take() else { return };
        link.express = false;
        let mut unsent = dc.initiator(seat).map(Lane::take_unsent).unwrap_or_default();
        link.retries = link.retries.saturating_add(unsent.len() as u32);
        dc.restart(seat);
        for read in unsent.extract_if(.., |unsent| matches!(unsent.hold, Some(Hold::Board { .. })))
        {
            read.hold.into_iter().for_each(|hold| self.staging.release(hold));
            end.proof.handle_read_dropped();
            end.read_due = true;
        }
        end.unsent = unsent.into();
        if !silent {
            dc.scheduler.handle_not_ready(seat.into(), self.now);
        } else if dc.scheduler.handle_silence(seat.into(), self.now)
            >= self.settings.retries.patience()
        {
            self.fail(index, Cause::Died);
        }
    }

    /// Whether an answer may have to be sent again. On a connection the adapter would do that by itself.
    pub fn is_answering(&mut self, index: usize) -> bool {
        let owes = |link: &Link| {
            link.is_live() && matches!(&link.carrier, Carrier::Dc(end) if end.answers > 0)
        };
        owes(&self.table[index]) && {
            self.reap(index);
            owes(&self.table[index])
        }
    }

    /// A frame with a token that no link has: an introduction, or one of a link that has ended here.
    #[cold]
    pub fn arrive_from_stranger(
        &mut self,
        token: u64,
        immediate: u32,
        bytes: &[u8],
        sink: &mut impl Protocol,
    ) {
        let Some(dc) = self.dc.as_ref().filter(|_| token != 0) else { return };
        let theirs = Tokens { ours: token, theirs: 0 };
        if let Some(&(_, worker)) = dc.ended.iter().find(|(ended, _)| *ended == token) {
            return self.refuse(&worker, theirs);
        }
        let (kind, number) = wire::kind_and_number(immediate);
        let Some((echo, body)) = wire::split_word(bytes).filter(|_| kind == wire::INTRODUCTION)
        else {
            return;
        };
        let Ok(worker) = Address::from_bytes(body) else { return };
        let index = self.link_for(&worker, Tokens { ours: token, theirs: echo }, sink);
        let Some(dc) = &mut self.dc else { return };
        let Some(index) = index else {
            dc.remember(token, worker);
            dc.board.post(theirs.reversed());
            return self.refuse(&worker, theirs);
        };
        self.table.set_token(index, token);
        let link = &mut self.table[index];
        let Carrier::Dc(end) = &mut link.carrier else { return };
        end.echo_due = end.introduced && echo == 0;
        link.express &= !end.echo_due;
        if end.numbering.handle_arrival(number) == Order::Next && !link.severed {
            self.open_gate(index, sink);
        } else {
            self.sever(index, super::receive::BAD_FRAME);
        }
    }

    /// Posts the echo that a seated link may owe, and says whether it owes none now.
    pub fn post_due_echo(&mut self, index: usize) -> bool {
        let link = &self.table[index];
        let header = Header { kind: wire::READY, word: link.tokens.theirs };
        let is_due = matches!(link.carrier, Carrier::Dc(DcEnd { echo_due: true, .. }))
            && !self.post(index, header, [][..].into(), Urgency::Control);
        if let Carrier::Dc(end) = &mut self.table[index].carrier {
            end.echo_due = is_due;
        }
        !is_due
    }

    /// The link that an introduction is for, whose tokens are as its sender has them.
    fn link_for(
        &mut self,
        worker: &Address,
        said: Tokens,
        sink: &mut impl Protocol,
    ) -> Option<usize> {
        if let Some(index) = self.table.find(worker, Kind::Dc) {
            let link = &self.table[index];
            let Tokens { ours, theirs } = link.tokens;
            // Even a link that is ending takes a call, whose frames may have been proven while it stood.
            if theirs == 0 && (said.theirs == ours || said.is_call() && !link.severed) {
                if let Some(dc) = self.dc.as_mut().filter(|_| !link.is_live()) {
                    // Its notice could not name the caller's link.
                    dc.board.post(said.reversed());
                }
                return Some(index);
            }
            if said.is_call() && said.ours > theirs {
                self.supersede(index, sink);
            } else {
                return None;
            }
        }
        // One that answers a link which we no longer have must not begin another.
        said.is_call().then(|| self.new_dc_link(worker).ok())?
    }
}
