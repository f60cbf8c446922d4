//! Proves a DC link's frames delivered, by reading the peer's board as [`crate::proto::notices`] lays down.

use std::{
    sync::atomic::{Ordering, fence},
    time::Duration,
};

use zerocopy::IntoBytes;

use super::{
    link::{Carrier, Links, State},
    staging::Slot,
    table::Kind,
    wire::{self, Packet, Says},
};
use crate::{
    proto::{
        Cause,
        handshake::Tokens,
        notices::{Notices, Verdict},
    },
    verbs::{Buffer, Device, Error},
};

/// How often links that nobody is flushing are proven, which bounds what a peer's death leaves unknown.
const PROOF_INTERVAL: Duration = Duration::from_millis(10);

/// This worker's notices, and the copy that peers read.
pub(super) struct Board {
    notices: Box<Notices>,
    published: Buffer,
}

impl Board {
    pub fn new(device: &Device) -> Result<Self, Error> {
        let published = Buffer::well_known(device, size_of::<Notices>())?;
        Ok(Self { notices: Box::default(), published })
    }

    pub fn key(&self) -> u32 {
        self.published.remote(0).key
    }

    pub fn post(&mut self, tokens: Tokens) {
        self.notices.post(tokens);
        self.published.write(0, self.notices.as_bytes());
        // The partner is the peer's read, which follows its frames: either that sees this notice, or our next look at
        // the receive queue sees those.
        fence(Ordering::SeqCst);
    }
}

impl Links {
    /// Has a DC link read its peer's board, now or when it next gets an initiator.
    pub fn prove(&mut self, index: usize) {
        let Carrier::Dc(end) = &mut self.table[index].carrier else { return };
        end.read_due = !end.proof.is_reading();
        if end.read_due && self.make_ready(index) {
            self.post_due_read(index, self.table[index].tally.pushed);
        }
    }

    /// Posts the read on a seated link, where the first `covered` are ahead of it.
    pub fn post_due_read(&mut self, index: usize, covered: u64) {
        let link = &mut self.table[index];
        if let (Carrier::Dc(end), Some(dc)) = (&mut link.carrier, &mut self.dc)
            && end.read_due
            && let Some(lane) = end.seat.and_then(|seat| dc.initiator(seat))
            && lane.read_board(wire::board(&link.address), covered, &mut self.staging)
        {
            end.read_due = false;
            end.proof.handle_read_posted();
        }
    }

    /// Acts on a board that has been read into `slot`.
    pub fn judge(&mut self, index: usize, slot: Slot, covered: u64) {
        let mut board = Notices::default();
        self.staging.take_landed(slot, board.as_mut_bytes());
        let link = &mut self.table[index];
        let Carrier::Dc(end) = &mut link.carrier else { return };
        match end.proof.handle_read(&board, link.tokens, covered) {
            Verdict::Standing => {}
            Verdict::Failed => self.fail(index, Cause::Died),
            Verdict::Unclear => self.tell(index, Says::Question),
        }
    }

    /// Proves what has been sent lately, now and then.
    pub fn prove_unasked(&mut self) {
        if self.now < self.next_proof {
            return;
        }
        self.next_proof = self.now + PROOF_INTERVAL;
        for place in 0..self.watched.len() {
            let index = self.watched[place];
            if self.table[index].needs_proof() {
                self.prove(index);
            }
        }
    }

    /// A peer asks whether we still have its link.
    pub fn hear_question(&mut self, packet: &Packet) {
        let Some(dc) = &self.dc else { return };
        let Tokens { ours: theirs, theirs: ours } = packet.tokens;
        let found = self.table.find(&packet.from, Kind::Dc);
        let link = found.map(|index| (index, &self.table[index]));
        if dc.has_ended(theirs)
            || ours != 0 && link.is_none_or(|(_, link)| link.tokens.ours != ours)
        {
            self.refuse(&packet.from, packet.tokens);
        } else if let Some((index, link)) = link
            && link.tokens.theirs == theirs
            && link.state == State::Up
        {
            self.tell(index, Says::Standing { notices: dc.board.notices.count() });
        }
    }

    pub fn hear_standing(&mut self, packet: &Packet, notices: u32) {
        let Some(index) = self.table.find(&packet.from, Kind::Dc) else { return };
        let link = &mut self.table[index];
        if let (Carrier::Dc(end), true) =
            (&mut link.carrier, packet.tokens.theirs == link.tokens.ours)
        {
            end.proof.handle_standing(notices);
            self.stirred = true;
        }
    }
}
