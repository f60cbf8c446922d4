//! The adapters of all hosts, as one state machine on one thread.
//!
//! It never waits for a client and shares no lock with one. Every object has one number, unique in
//! the fabric, which is both its handle and its QP, CQ or SRQ number. An object outlives those
//! that refer to it, except that a context's objects all go together.

mod completion;
mod doorbell;
mod qp;
mod receive;
mod region;
mod requester;
mod responder;
mod transfer;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fs::File;
use std::time::{Duration, Instant};

pub use completion::Cq;
pub use qp::{Attributes, Qp, SendQueue, State};
pub use receive::{Extension, ReceiveQueue, Receives, XrcDomain};
pub use region::{LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_WRITE, Region, Regions};

use crate::address::Host;
use crate::events::{Channel, Event};
use crate::fault::Dice;
use crate::log::Log;
use crate::memory::Memory;
use crate::{FaultKind, Options};

/// The context that an object was made in.
#[derive(Clone, Copy)]
pub struct Owner {
    pub context: u64,
    pub host: Host,
    pub memory: Memory,
}

/// One open device file.
pub struct Context {
    pub owner: Owner,
    /// The file behind the UAR pages, unless stores to them are trapped.
    pub pages: Option<File>,
    pub events: Option<Channel>,
    /// Completion channels, by the client's descriptor.
    pub channels: BTreeMap<i32, Channel>,
    pub domains: BTreeSet<u32>,
    pub xrc_domains: BTreeMap<u32, XrcDomain>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Alarm {
    SendQueue(u32),
    Completions(u32),
    /// Receives have no doorbell, so a failed QP must keep looking for new ones to flush.
    Flush(u32),
    PortUp(u8),
    Poll,
}

pub struct Device {
    pub options: Options,
    pub log: Log,
    pub contexts: BTreeMap<u64, Context>,
    pub regions: Regions,
    pub cqs: BTreeMap<u32, Cq>,
    pub srqs: BTreeMap<u32, ReceiveQueue>,
    pub qps: BTreeMap<u32, Qp>,
    last_number: u32,
    ports_down: BTreeSet<u8>,
    dice: Dice,
    alarms: BTreeSet<(Instant, Alarm)>,
    /// Send queues that gave up their turn with work left.
    ready: VecDeque<u32>,
    /// Carries a payload from one process to another.
    bounce: Vec<u8>,
}

impl Device {
    pub fn new(options: Options, log: Log) -> Self {
        let mut device = Self {
            dice: Dice::new(&options.faults, options.seed),
            options,
            log,
            contexts: BTreeMap::new(),
            regions: Regions::default(),
            cqs: BTreeMap::new(),
            srqs: BTreeMap::new(),
            qps: BTreeMap::new(),
            // Past 16 bits, so that a driver that truncates a QP number is found out.
            last_number: 0x1_0100,
            ports_down: BTreeSet::new(),
            alarms: BTreeSet::new(),
            ready: VecDeque::new(),
            bounce: vec![0; transfer::CHUNK],
        };
        device.poll_later();
        device
    }

    /// A 24-bit number that no queue has, and none had for as long as possible.
    pub fn new_number(&mut self) -> u32 {
        loop {
            self.last_number = (self.last_number + 1) % 0xff_ffff;
            let n = &self.last_number;
            let taken =
                self.qps.contains_key(n) || self.cqs.contains_key(n) || self.srqs.contains_key(n);
            if *n > 0xff && !taken {
                return *n;
            }
        }
    }

    /// If the fault strikes now, how hard, from 0 to 1.
    pub fn roll(&mut self, victim: Owner, kind: FaultKind) -> Option<f64> {
        let strength = self.dice.roll(kind)?;
        self.log.counts.faults += 1;
        self.log.trace(victim.memory, format_args!("fault {kind}"));
        Some(strength)
    }

    fn set_alarm(&mut self, after: Duration, alarm: Alarm) -> Instant {
        let due = Instant::now() + after;
        self.alarms.insert((due, alarm));
        due
    }

    pub fn next_alarm(&self) -> Option<Instant> {
        self.alarms.first().map(|&(due, _)| due)
    }

    pub fn is_busy(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Gives one turn to everything that is due or ready.
    pub fn advance(&mut self) {
        let now = Instant::now();
        while let Some(&(due, alarm)) = self.alarms.first().filter(|(due, _)| *due <= now) {
            self.alarms.pop_first();
            match alarm {
                Alarm::SendQueue(qpn) => self.wake(qpn, due),
                Alarm::Completions(cqn) => self.release(cqn, Some(now)),
                Alarm::Flush(qpn) => self.flush_receives(qpn),
                Alarm::PortUp(host) => self.set_port(Host(host), true),
                Alarm::Poll => {
                    self.poll_doorbells();
                    self.poll_later();
                }
            }
        }
        for qpn in std::mem::take(&mut self.ready) {
            self.run(qpn);
        }
    }

    pub fn port_is_up(&self, host: Host) -> bool {
        !self.ports_down.contains(&host.0)
    }

    pub fn set_port(&mut self, host: Host, up: bool) {
        let changed =
            if up { self.ports_down.remove(&host.0) } else { self.ports_down.insert(host.0) };
        let event = if up { Event::PortActive } else { Event::PortError };
        let owners = self.contexts.values().map(|context| context.owner);
        for owner in owners.filter(|owner| changed && owner.host == host).collect::<Vec<_>>() {
            self.raise(owner, event, 1);
        }
    }

    /// Posts an asynchronous event, and returns how many were queued.
    fn raise(&mut self, owner: Owner, event: Event, handle: u64) -> u32 {
        self.log.trace(owner.memory, format_args!("event {event:?}"));
        self.events(owner).map_or(0, |events| events.post(&event.about(handle)))
    }

    fn events(&mut self, owner: Owner) -> Option<&mut Channel> {
        self.contexts.get_mut(&owner.context)?.events.as_mut()
    }

    /// Of the `raised` asynchronous events of an object, how many the client has read. The rest
    /// are taken back.
    fn reported(&mut self, owner: Owner, handle: u64, raised: u32) -> u32 {
        let events = self.events(owner).filter(|_| raised > 0);
        raised.saturating_sub(events.map_or(0, |events| events.withdraw(handle)))
    }

    /// Frees all that a context holds. Its process may be dead, so its memory is left alone.
    pub fn close(&mut self, context: u64) {
        self.contexts.remove(&context);
        self.regions.retain(|region| region.owner.context != context);
        self.cqs.retain(|_, cq| cq.owner.context != context);
        self.srqs.retain(|_, srq| srq.owner.context != context);
        let gone: Vec<_> = self.qps.extract_if(.., |_, qp| qp.owner.context == context).collect();
        for (qpn, qp) in gone {
            self.abandon(qpn, qp.send.and_then(|send| send.work));
        }
    }
}
