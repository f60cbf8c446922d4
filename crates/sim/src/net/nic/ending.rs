//! How a link ends: its queue is flushed, what had arrived is handed over, and only then is it reported down.

use std::rc::Rc;

use drainline::proto::{Cause, LinkId, Receipt, Sink};

use super::{Adapter, Completion, Link, NO_LINK, Nics, State, connect::Says};
use crate::{
    Nic, Rank,
    net::{NIC, world::World},
    payload::Load,
};

impl Nics {
    /// Stops a link's queue, unless that has been done. The first cause stands.
    pub(super) fn end(&mut self, world: &mut World, rank: Rank, id: u32, cause: Cause) {
        if matches!(self.link(rank, id).state, State::Connecting(_) | State::Up) {
            self.set_state(rank, id, State::Ending(Box::new(cause)));
            self.adapter(rank).ending.push(id);
            self.adapter(rank).scheduler.forget(LinkId(id));
            if world.settings.nic == Nic::Dc && cause != Cause::Closed {
                let tokens = self.link(rank, id).tokens;
                Rc::make_mut(&mut self.adapter(rank).board).post(tokens);
            }
            self.fail_queue(world, rank, id, cause);
            world.process(rank).stirred = true;
        }
    }

    pub fn sever(&mut self, world: &mut World, rank: Rank, id: u32, cause: Cause) {
        self.link(rank, id).severed = true;
        self.end(world, rank, id, cause);
    }

    /// Ends a link at once, because the frames of its peer's next are arriving.
    pub(super) fn supersede(
        &mut self,
        world: &mut World,
        rank: Rank,
        id: u32,
        sink: &mut impl Sink<Rank, Load>,
    ) {
        self.end(world, rank, id, Cause::Died);
        let is_its = |completion: &Completion| completion.queue.link == id;
        while let Some(at) = self.adapter(rank).completions.iter().position(is_its)
            && let Some(completion) = self.adapter(rank).completions.remove(at)
        {
            self.act_on(world, completion, sink);
        }
        self.adapter(rank).ending.retain(|&other| other != id);
        self.report_end(world, rank, id, sink);
    }

    pub(super) fn report_ends(
        &mut self,
        world: &mut World,
        rank: Rank,
        sink: &mut impl Sink<Rank, Load>,
    ) {
        while !self.adapter(rank).ending.is_empty() && self.read_frame(world, rank, sink).is_some()
        {
        }
        for id in std::mem::take(&mut self.adapter(rank).ending) {
            if self.link(rank, id).outstanding == 0 {
                self.report_end(world, rank, id, sink);
            } else {
                self.adapter(rank).ending.push(id);
            }
        }
    }

    fn report_end(
        &mut self,
        world: &mut World,
        rank: Rank,
        id: u32,
        sink: &mut impl Sink<Rank, Load>,
    ) {
        let link = self.link(rank, id);
        let State::Ending(cause) = std::mem::replace(&mut link.state, State::Down) else {
            unreachable!("it was ending");
        };
        let Link { to, peer, tokens, .. } = *link;
        let arrived = link.delivered(world.settings.nic);
        link.end = None;
        self.adapter(rank).current[to as usize] = NO_LINK;
        self.vacate(rank, id);
        self.send_datagram(world, rank, to, tokens, Says::Bye(Cause::Died));
        log::debug!("rank {rank}: the link to {to} is down: {cause}");
        match peer {
            Some(_) if world.settings.swallows_connect_failures && tokens.theirs == 0 => {}
            Some(peer) => {
                sink.down(peer, LinkId(id | NIC), *cause, Receipt { arrived, rest_unknown: true })
            }
            None => self.release(rank, id),
        }
    }

    pub fn release(&mut self, rank: Rank, id: u32) {
        let link = self.adapter(rank).links.remove(id as usize);
        assert!(matches!(link.state, State::Down), "a link was released before it was down");
    }

    /// The process of `rank` has ended, and its queues with it. One that was killed says nothing.
    pub fn leave(&mut self, world: &mut World, rank: Rank, cause: Cause) {
        let adapter = std::mem::replace(self.adapter(rank), Adapter::new(&world.settings));
        for (_, link) in adapter.links.iter().filter(|_| cause == Cause::Closed) {
            let stands = matches!(link.state, State::Connecting(_) | State::Up);
            if stands && world.settings.nic == Nic::Dc {
                self.say_farewell(world, rank, link);
            }
            let cause = if stands { cause } else { Cause::Died };
            self.send_datagram(world, rank, link.to, link.tokens, Says::Bye(cause));
        }
        for queue in adapter.held_off {
            self.run_soon(world, queue);
        }
    }
}
