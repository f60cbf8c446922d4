//! What adapters do by themselves, whether or not their workers are polling.

use std::time::Duration;

use drainline::proto::{Cause, Payload};

use super::{Arrival, Completion, Link, News, Nics, Request, State};
use crate::{
    Nic, Rank,
    net::{
        Windows,
        exposures::Exposures,
        world::{Event, Queue, World},
    },
};

const BYTES_PER_NANOSECOND: u64 = 25;
/// How long a peer that does not answer is tried. On DC that is made of several shorter tries.
pub(super) const RETRY_TIME: Duration = Duration::from_millis(500);
const NOT_READY_WAIT: Duration = Duration::from_micros(640);

pub(super) const INJECTED: Cause = Cause::Device("an injected error");
const DENIED: Cause = Cause::Device("a remote access error");

/// What keeps a request from completing now.
enum Obstacle {
    Silence,
    /// The peer's receive queue is full.
    Full,
    /// The peer said that it was not ready, and will be in a moment.
    NotReady,
    Error(Cause),
}

impl Nics {
    pub(super) fn post(&mut self, world: &mut World, rank: Rank, id: u32, request: Request) {
        let link = self.link(rank, id);
        link.outstanding += 1;
        link.queue.push_back(request);
        self.start(world, rank, id);
    }

    /// Has the adapter work on a link's queue, if there is work and the link may use the adapter.
    pub(super) fn start(&mut self, world: &mut World, rank: Rank, id: u32) {
        let link = self.link(rank, id);
        let may_run = world.settings.nic == Nic::Rc || link.seat.is_some();
        if link.broken {
            self.fail_queue(world, rank, id, INJECTED);
        } else if may_run && !link.queue.is_empty() && !std::mem::replace(&mut link.running, true) {
            let queue = self.queue(rank, id);
            self.run_soon(world, queue);
        }
    }

    pub(super) fn run_soon(&mut self, world: &mut World, queue: Queue) {
        let at = world.after_latency();
        world.schedule(at, Event::Execute(queue));
    }

    /// A place in the receive queue of `rank` is free again.
    pub(super) fn admit_held_off(&mut self, world: &mut World, rank: Rank) {
        while let Some(queue) = self.adapter(rank).held_off.pop_front() {
            if self.named(queue).is_some_and(|link| !link.broken) {
                return self.run_soon(world, queue);
            }
        }
    }

    /// Runs the next few requests of a link.
    pub fn execute(&mut self, world: &mut World, exposures: &Exposures, queue: Queue) {
        let Some(&mut Link { to, broken: false, .. }) = self.named(queue) else { return };
        let Queue { rank, link: id, .. } = queue;
        let mut busy = Duration::ZERO;
        for _ in 0..world.random.usize(1..=16) {
            let Some(mut request) = self.link(rank, id).queue.pop_front() else { break };
            let outcome = self.carry_out(world, exposures, queue, &mut request);
            let Err(obstacle) = outcome.map(|bytes| {
                busy += Duration::from_nanos(bytes as u64 / BYTES_PER_NANOSECOND);
            }) else {
                let visible = world.after_latency() + busy;
                self.complete(
                    world,
                    rank,
                    Completion { visible, queue, news: News::Ended(request, Ok(())) },
                );
                continue;
            };
            self.link(rank, id).queue.push_front(request);
            self.traffic.not_ready +=
                u64::from(matches!(obstacle, Obstacle::Full | Obstacle::NotReady));
            return match obstacle {
                Obstacle::Silence if world.settings.nic == Nic::Dc => {
                    world.schedule(world.now + RETRY_TIME / 4, Event::Exhausted(queue))
                }
                Obstacle::Silence => {
                    world.schedule(world.now + RETRY_TIME, Event::Exhausted(queue))
                }
                Obstacle::Full | Obstacle::NotReady if world.settings.nic == Nic::Dc => {
                    let visible = world.now + NOT_READY_WAIT;
                    self.complete(
                        world,
                        rank,
                        Completion { visible, queue, news: News::HeldUp { silent: false } },
                    );
                }
                Obstacle::Full => self.adapter(to).held_off.push_back(queue),
                Obstacle::NotReady => {
                    world.schedule(world.now + NOT_READY_WAIT, Event::Execute(queue))
                }
                Obstacle::Error(cause) => {
                    world.trouble(rank, to);
                    self.fail_queue(world, rank, id, cause);
                }
            };
        }
        let link = self.link(rank, id);
        link.running = !link.queue.is_empty();
        if link.running {
            world.schedule(world.now + busy, Event::Execute(queue));
        } else {
            link.queue.shrink_to_fit();
        }
    }

    /// Gives a request its effect, and returns how many bytes that moved.
    fn carry_out(
        &mut self,
        world: &mut World,
        exposures: &Exposures,
        queue: Queue,
        request: &mut Request,
    ) -> Result<usize, Obstacle> {
        let Link { to, far, tokens, .. } = *self.link(queue.rank, queue.link);
        let target = Queue { rank: to, link: far, token: tokens.theirs };
        let answers = |link: &mut Link| !link.broken && link.tokens.theirs == tokens.ours;
        let is_dc = world.settings.nic == Nic::Dc;
        if world.is_gone(to) || !(is_dc || self.named(target).is_some_and(answers)) {
            return Err(Obstacle::Silence);
        }
        let faults = world.settings.faults;
        let fails = world.chance(faults.errors);
        if fails && world.random.bool() {
            return Err(Obstacle::Error(INJECTED));
        }
        let bytes = match request {
            Request::Send(..)
                if self.adapter(to).arrivals.len() >= world.settings.receive_queue =>
            {
                return Err(Obstacle::Full);
            }
            Request::Send(frame, number) => {
                let not_ready = world.chance(faults.not_ready);
                // On DC, what was refused may be a repeat of a frame whose acknowledgement was lost.
                if !not_ready || (is_dc && world.random.bool()) {
                    let number = if is_dc { *number } else { far };
                    let arrival = Arrival {
                        from: queue.rank,
                        token: tokens.ours,
                        number,
                        frame: frame.clone(),
                    };
                    self.adapter(to).arrivals.push_back(arrival);
                    world.wake(to, world.now);
                }
                if not_ready {
                    return Err(Obstacle::NotReady);
                }
                frame.body.len()
            }
            Request::Read(read) => {
                let is_allowed = if Windows::cover(read.remote) {
                    world.windows.transfer(to, read.remote, read.length, &mut read.buffer)
                } else {
                    let body = exposures.read(world, queue.rank, read.remote);
                    body.map(|body| read.buffer.append(body.prefix(read.length))).is_some()
                };
                if !is_allowed {
                    if !is_dc {
                        self.fail_queue(world, to, far, DENIED);
                    }
                    return Err(Obstacle::Error(DENIED));
                }
                read.length
            }
            Request::Probe => 0,
            Request::Board { read, .. } => {
                size_of_val(&**read.insert(self.adapter(to).board.clone()))
            }
        };
        // The acknowledgement is what was lost.
        if fails { Err(Obstacle::Error(INJECTED)) } else { Ok(bytes) }
    }

    /// The adapter has given up on a silent peer.
    pub fn exhaust(&mut self, world: &mut World, queue: Queue) {
        match (self.named(queue), world.settings.nic) {
            (None, _) => {}
            (Some(_), Nic::Rc | Nic::Ud) => {
                self.fail_queue(world, queue.rank, queue.link, Cause::Died)
            }
            (Some(_), Nic::Dc) => {
                let news = News::HeldUp { silent: true };
                self.complete(world, queue.rank, Completion { visible: world.now, queue, news });
            }
        }
    }

    /// Puts a queue in the error state, and flushes its requests.
    pub(super) fn fail_queue(&mut self, world: &mut World, rank: Rank, id: u32, cause: Cause) {
        let queue = self.queue(rank, id);
        let link = self.link(rank, id);
        link.broken = true;
        let is_ending = matches!(link.state, State::Ending(_));
        for request in std::mem::take(&mut link.queue) {
            let visible = if is_ending { world.now } else { world.after_latency() };
            self.complete(
                world,
                rank,
                Completion { visible, queue, news: News::Ended(request, Err(cause)) },
            );
        }
    }

    fn complete(&mut self, world: &mut World, rank: Rank, completion: Completion) {
        world.wake(rank, completion.visible);
        self.adapter(rank).completions.push_back(completion);
    }
}
