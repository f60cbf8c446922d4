//! The life of a cluster's processes, and polling them as time passes.

use std::time::Duration;

use drainline::Cause;

use crate::{
    Cluster, Rank,
    net::{Life, Net},
};

impl Cluster {
    /// `rank` polls no more, as if it were in a blocking fence. Its adapter goes on.
    pub fn stop(&mut self, rank: Rank) {
        log::debug!("rank {rank} stops");
        self.world().process(rank).life = Life::Stopped;
    }

    /// `rank` polls again, if it was stopped.
    pub fn resume(&mut self, rank: Rank) {
        let mut world = self.world();
        let now = world.now;
        let process = world.process(rank);
        if process.life == Life::Stopped {
            log::debug!("rank {rank} resumes");
            (process.life, process.resumed) = (Life::Polling, Some(now));
            world.wake(rank, now);
        }
    }

    /// `rank` polls at most once in `pace`.
    pub fn slow(&mut self, rank: Rank, pace: Duration) {
        self.world().process(rank).pace = pace;
    }

    /// `rank` is killed.
    pub fn kill(&mut self, rank: Rank) {
        self.remove(rank, Cause::Died);
    }

    /// `rank` drops its worker, which is what follows its last close.
    pub fn exit(&mut self, rank: Rank) {
        self.remove(rank, Cause::Closed);
    }

    fn remove(&mut self, rank: Rank, cause: Cause) {
        log::debug!("rank {rank} goes: {cause}");
        self.nodes[rank as usize] = None;
        self.net.borrow_mut().leave(rank, cause);
    }

    /// Runs until some rank has been polled, and returns that rank, or until the time `until`.
    pub fn step(&mut self, until: Duration) -> Option<Rank> {
        let rank = self.net.borrow_mut().advance(until)?;
        self.poll(rank);
        Some(rank)
    }

    /// Lets `time` pass.
    pub fn run_for(&mut self, time: Duration) {
        let until = self.now() + time;
        while self.step(until).is_some() {}
    }

    /// Polls `rank` once, now, even if it is stopped.
    pub fn poll(&mut self, rank: Rank) {
        self.polls += 1;
        let now = self.now();
        {
            let mut world = self.world();
            let process = world.process(rank);
            (process.stirred, process.busy_until) = (false, now + process.pace);
        }
        let engine = &mut self.node(rank).engine;
        engine.tick(now);
        engine.progress();
        let completed = self.collect(rank);

        let Self { net, nodes, oracle, .. } = self;
        let (world, node) =
            (&mut net.borrow_mut().world, nodes[rank as usize].as_mut().expect("it was polled"));
        let timer = node.engine.next_timer();
        node.closes.retain(|&(ticket, deadline)| {
            let is_pending = oracle.operation(ticket).outcome.is_none();
            if is_pending && (deadline <= now || deadline < timer) {
                world.find(format!("the close {ticket:?} of rank {rank} outlives its deadline"));
            }
            is_pending && deadline > now
        });
        let (held, most) = (node.engine.held(), world.settings.most_held());
        if held.messages > most.messages || held.bytes > most.bytes {
            world.find(format!("rank {rank} holds {held:?}, which is more than {most:?}"));
        }
        let is_busy = completed || world.process(rank).stirred;
        // An idle rank sleeps, so a timer that the engine fails to ask for shows as a hang.
        world.wake(rank, if is_busy { now } else { timer });
    }

    /// Takes the completions of `rank` to the checkers, and says whether there were any.
    pub(crate) fn collect(&mut self, rank: Rank) -> bool {
        let node = self.nodes[rank as usize].as_mut().expect("the rank is gone");
        let mut any = false;
        while let Some(finished) = node.engine.take_next() {
            any = true;
            let Net { world, exposures, .. } = &mut *self.net.borrow_mut();
            let Some(ticket) = node.pending.remove(&finished.id) else {
                world.find(format!("rank {rank} got a completion of nothing that it posted"));
                continue;
            };
            if exposures.covers(ticket.0) {
                world.find(format!(
                    "{ticket:?} of rank {rank} gave back a buffer that a peer can read"
                ));
            }
            let rank_of = |peer| node.engine.locate(peer).ok().map(|(rank, _)| rank);
            self.oracle.finish(world, ticket, &finished, rank_of);
            node.loans.extend(finished.buffer.filter(|buffer| buffer.lease.is_some()));
        }
        any
    }
}
