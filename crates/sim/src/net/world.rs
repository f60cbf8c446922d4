//! The virtual clock, the events that are due, and the state of each process.
//!
//! A rank is polled only when something has happened to it or one of its timers may have run out, so
//! idle time costs nothing.

use std::{cmp::Reverse, collections::BinaryHeap, time::Duration};

use hashbrown::HashSet;

use super::Windows;
use crate::{Rank, Settings};

/// Past the first few, findings are mostly consequences.
const MOST_FINDINGS: usize = 8;

/// One incarnation of a link of an adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Queue {
    pub rank: Rank,
    pub link: u32,
    pub token: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Event {
    Poll(Rank),
    /// An adapter gets to the requests of a link.
    Execute(Queue),
    /// A link's retries have run out.
    Exhausted(Queue),
    /// The late datagram with this key arrives.
    Late(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Life {
    Polling,
    /// It is alive, and its adapter answers, but it does not poll.
    Stopped,
    /// It has exited or was killed.
    Gone,
}

pub(crate) struct Process {
    pub life: Life,
    /// The least time between two polls.
    pub pace: Duration,
    pub busy_until: Duration,
    /// The last time at which it was not polling.
    pub resumed: Option<Duration>,
    /// Its transport has done something since this was cleared, so there may be more to do.
    pub stirred: bool,
    next_poll: Duration,
}

pub(crate) struct World {
    pub settings: Settings,
    pub now: Duration,
    pub random: fastrand::Rng,
    pub processes: Vec<Process>,
    pub windows: Windows,
    /// The broken promises.
    pub findings: Vec<String>,
    /// The pairs whose link was broken by a fault, lower rank first.
    troubled: HashSet<(Rank, Rank)>,
    /// The senders and receivers between which frames were acknowledged for a link that had failed.
    events: BinaryHeap<Reverse<(u64, Event)>>,
}

impl World {
    pub fn new(settings: Settings) -> Self {
        let process = |_| Process {
            life: Life::Polling,
            pace: Duration::from_nanos(200),
            busy_until: Duration::ZERO,
            resumed: None,
            stirred: false,
            next_poll: Duration::MAX,
        };
        Self {
            now: Duration::ZERO,
            random: fastrand::Rng::with_seed(settings.seed),
            processes: (0..settings.ranks).map(process).collect(),
            windows: Windows::default(),
            findings: Vec::new(),
            troubled: HashSet::new(),
            events: BinaryHeap::new(),
            settings,
        }
    }

    pub fn process(&mut self, rank: Rank) -> &mut Process {
        &mut self.processes[rank as usize]
    }

    pub fn is_gone(&self, rank: Rank) -> bool {
        self.processes[rank as usize].life == Life::Gone
    }

    /// Whether `rank` has been polling all the time since `since`.
    pub fn has_polled_since(&self, rank: Rank, since: Duration) -> bool {
        let process = &self.processes[rank as usize];
        process.life == Life::Polling && process.resumed.is_none_or(|resumed| resumed < since)
    }

    pub fn trouble(&mut self, one: Rank, other: Rank) {
        self.troubled.insert((one.min(other), one.max(other)));
    }

    pub fn is_troubled(&self, one: Rank, other: Rank) -> bool {
        self.troubled.contains(&(one.min(other), one.max(other)))
    }

    pub fn find(&mut self, finding: String) {
        log::error!("{:?}: {finding}", self.now);
        if self.findings.len() < MOST_FINDINGS {
            self.findings.push(format!("at {:?}, {finding}", self.now));
        }
    }

    /// Whether something happens that does so `rate` times in a thousand.
    pub fn chance(&mut self, rate: u32) -> bool {
        rate > 0 && self.random.u32(..1000) < rate
    }

    /// Whether the transport of `rank` declines something for no reason. It is then asked again.
    pub fn refuses(&mut self, rank: Rank) -> bool {
        let refuses = self.chance(self.settings.faults.refusals);
        self.process(rank).stirred |= refuses;
        refuses
    }

    /// When something that leaves now gets to another host.
    pub fn after_latency(&mut self) -> Duration {
        self.now + Duration::from_nanos(self.random.u64(500..2000))
    }

    pub fn schedule(&mut self, at: Duration, event: Event) {
        self.events.push(Reverse((at.as_nanos() as u64, event)));
    }

    /// Has `rank` polled at `at`, or as soon after as it can. A poll that is due earlier takes the place of this one.
    pub fn wake(&mut self, rank: Rank, at: Duration) {
        let now = self.now;
        let process = self.process(rank);
        let at = at.max(now).max(process.busy_until);
        if process.life == Life::Polling && at < process.next_poll {
            process.next_poll = at;
            self.schedule(at, Event::Poll(rank));
        }
    }

    /// Moves the clock to the next event, or to `until` if that is sooner.
    pub fn next_event(&mut self, until: Duration) -> Option<Event> {
        while let Some(&Reverse((nanos, event))) = self.events.peek()
            && let at = Duration::from_nanos(nanos)
            && at <= until
        {
            self.events.pop();
            if let Event::Poll(rank) = event {
                let process = self.process(rank);
                if process.next_poll != at {
                    continue;
                }
                process.next_poll = Duration::MAX;
                if at < process.busy_until {
                    self.wake(rank, at);
                    continue;
                }
            }
            self.now = at;
            return Some(event);
        }
        self.now = self.now.max(until);
        None
    }
}
