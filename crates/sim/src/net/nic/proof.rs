//! Drives the library's proof of delivery on DC: reads of the peer's board, and the farewell of a worker that closes.

use drainline::proto::{
    Cause, Header,
    handshake::Tokens,
    notices::{Notices, Verdict},
};

use super::{Arrival, Link, Nics, Request, State, connect::Says, dc::INTRODUCTION};
use crate::{
    Nic, Rank,
    net::{Frame, world::World},
    payload::Body,
};

/// Its word is the recipient's token, if the sender knows that.
pub(super) const FAREWELL: u8 = Header::KINDS + 4;

impl Link {
    pub(super) fn delivered(&self, nic: Nic) -> u64 {
        if nic == Nic::Dc { self.proof.delivered(self.arrived) } else { self.arrived }
    }
}

impl Nics {
    /// Has a link read its peer's board behind all that it has posted.
    pub(super) fn prove(&mut self, world: &mut World, rank: Rank, id: u32) {
        let link = self.link(rank, id);
        if matches!(link.state, State::Up) && !link.proof.is_reading() {
            link.proof.handle_read_posted();
            let covered = link.pushed;
            self.post_in_turn(world, rank, id, Request::Board { covered, read: None });
        }
    }

    /// Moves the read of a link that is held up ahead of its frames, if some before those are not yet proven.
    pub(super) fn prove_what_arrived(&mut self, rank: Rank, id: u32) {
        let Link { queue, proof, arrived, .. } = self.link(rank, id);
        let read = queue.iter().position(|request| matches!(request, Request::Board { .. }));
        if let Some(read) = read.filter(|_| proof.delivered(*arrived) < *arrived) {
            queue.remove(read);
            queue.push_front(Request::Board { covered: *arrived, read: None });
        }
    }

    pub(super) fn judge(
        &mut self,
        world: &mut World,
        rank: Rank,
        id: u32,
        board: &Notices,
        covered: u64,
    ) {
        let Link { proof, to, tokens, .. } = self.link(rank, id);
        let (to, tokens) = (*to, *tokens);
        match proof.handle_read(board, tokens, covered) {
            Verdict::Standing => {}
            Verdict::Failed => self.end(world, rank, id, Cause::Died),
            Verdict::Unclear => self.send_datagram(world, rank, to, tokens, Says::Ask),
        }
    }

    /// Answers a peer that is unsure of its link, whose tokens are as it has them.
    pub(super) fn hear_question(
        &mut self,
        world: &mut World,
        rank: Rank,
        from: Rank,
        said: Tokens,
    ) {
        let link = self.current(rank, from).map(|id| self.link(rank, id));
        let stands =
            link.filter(|link| link.tokens.theirs == said.ours && matches!(link.state, State::Up));
        if let Some(&mut Link { tokens, .. }) = stands {
            let notices = self.adapter(rank).board.count();
            self.send_datagram(world, rank, from, tokens, Says::Standing(notices));
        } else if self.has_ended(rank, from, said) {
            self.send_datagram(world, rank, from, said.reversed(), Says::Bye(Cause::Died));
        }
    }

    /// The peer's worker has closed, with the link that it knew by our token `echo` still standing.
    pub(super) fn hear_of_close(&mut self, world: &mut World, rank: Rank, id: u32, echo: u64) {
        let link = self.link(rank, id);
        if echo == link.tokens.ours {
            link.proof.handle_farewell();
        }
        self.end(world, rank, id, Cause::Closed);
    }

    /// Has the last frames of a worker that is leaving arrive, if nothing is in their way.
    pub(super) fn say_farewell(&mut self, world: &mut World, rank: Rank, link: &Link) {
        let mut numbering = link.numbering;
        let kinds = [INTRODUCTION, FAREWELL].into_iter().skip(link.introduced.into());
        for kind in kinds.filter(|_| link.queue.is_empty() && !link.broken) {
            let arrivals = &mut self.adapter(link.to).arrivals;
            if arrivals.len() < world.settings.receive_queue && !world.is_gone(link.to) {
                let frame =
                    Frame { header: Header { kind, word: link.tokens.theirs }, body: Body::EMPTY };
                let (token, number) = (link.tokens.ours, numbering.next());
                arrivals.push_back(Arrival { from: rank, token, number, frame });
                numbering.handle_sent();
                world.wake(link.to, world.now);
            }
        }
    }
}
