//! Runs a send queue: fetches each WQE, tries it until it ends, and completes it.
//!
//! WQEs of one queue run in order. A queue with work is always either asleep or ready.

use std::time::{Duration, Instant};

use softnic_wire::{BLOCK, Head, Ring};

use super::{Alarm, Attributes, Device, Owner, Qp, SendQueue, State};
use crate::cqe::{Cqe, Kind, Syndrome};
use crate::memory::{Inaccessible, Memory};
use crate::rule::Breach;
use crate::wqe::{Opcode, Transport, Wqe};
use crate::{FaultKind, Rule};

/// The WQEs that one queue may run before the others get a turn.
const TURN: usize = 64;
const ENDLESS_RNR_RETRIES: u8 = 7;

/// A WQE that has been fetched and has not ended.
pub struct Work {
    pub wqe: Wqe,
    /// Payload bytes moved so far.
    pub moved: u64,
    /// The responder has accepted it.
    pub begun: bool,
    /// What a read or an atomic returns in the CQE.
    pub scattered: Vec<u8>,
    fate: Option<Fate>,
    timeouts: u32,
    rnr_naks: u32,
}

/// What the network does to a message, decided once.
#[derive(Clone, Copy)]
enum Fate {
    Arrives,
    Lost,
    Unacknowledged,
}

/// The requester's side of a message.
#[derive(Clone, Copy)]
pub struct Sender {
    pub qpn: u32,
    pub owner: Owner,
    pub domain: u32,
    pub transport: Transport,
    pub attributes: Attributes,
    pub scatter: u64,
}

/// Why an attempt did not end a WQE well.
pub enum Stop {
    /// Part of the payload has moved, and other queues should have a turn.
    Yield,
    Pause(Duration),
    /// The responder has no receive, and asks for a wait of this code.
    NotReady(u8),
    NoAnswer,
    Fail(Syndrome),
}

/// The blocks of the WQE at block `index`.
pub fn read_wqe(memory: Memory, ring: Ring, index: u16) -> Result<Vec<u8>, Inaccessible> {
    let first: [u8; BLOCK] = memory.array(ring.locate(index, 0))?;
    let mut bytes = first.to_vec();
    for block in 1..usize::from(head_of(&bytes).blocks()) {
        bytes.extend(memory.array::<BLOCK>(ring.locate(index, block * BLOCK))?);
    }
    Ok(bytes)
}

fn head_of(bytes: &[u8]) -> Head {
    Head(std::array::from_fn(|i| bytes[i]))
}

/// The wait that an RNR timer's code stands for: 10 µs for 1, doubling every second code.
fn rnr_wait(code: u8) -> Duration {
    let code = if code == 0 { 32 } else { code };
    let tens = match code {
        1 => 1,
        _ => (2 + u64::from(code % 2)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * tens)
}

impl Device {
    fn send_queue(&mut self, qpn: u32) -> Option<&mut SendQueue> {
        self.qps.get_mut(&qpn)?.send.as_mut()
    }

    pub(super) fn sleep(&mut self, qpn: u32, time: Duration) {
        let until = self.set_alarm(time, Alarm::SendQueue(qpn));
        if let Some(send) = self.send_queue(qpn) {
            send.asleep_until = Some(until);
        }
    }

    pub(super) fn wake(&mut self, qpn: u32, due: Instant) {
        if self
            .send_queue(qpn)
            .and_then(|send| send.asleep_until.take_if(|until| *until == due))
            .is_some()
        {
            self.run(qpn);
        }
    }

    pub(super) fn run(&mut self, qpn: u32) {
        if (0..TURN).all(|_| self.run_one(qpn).is_some()) {
            self.ready.push_back(qpn);
        }
    }

    /// Returns `Some` if a WQE ended, so that the next may run.
    fn run_one(&mut self, qpn: u32) -> Option<()> {
        let Qp { owner, domain, transport, attributes, state, ref mut send, .. } =
            *self.qps.get_mut(&qpn)?;
        let send =
            send.as_mut().filter(|send| send.asleep_until.is_none() && send.done != send.rung)?;
        let sender = Sender { qpn, owner, domain, transport, attributes, scatter: send.scatter };
        let mut work = match send.work.take() {
            Some(work) => work,
            None => match self.fetch(sender, state)? {
                Ok(work) => work,
                Err((head, syndrome)) => return self.retire(qpn, head, Err(syndrome)),
            },
        };
        let outcome = match state {
            State::Error => Err(Stop::Fail(Syndrome::Flushed)),
            _ => self.attempt(sender, &mut work),
        };
        let head = work.wqe.head;
        match outcome.map_err(|stop| self.patience(sender, &mut work, stop)) {
            Ok(()) => self.retire(qpn, head, Ok(work)),
            Err(Err(syndrome)) => {
                self.abandon(qpn, Some(work));
                self.retire(qpn, head, Err(syndrome))
            }
            Err(Ok(wait)) => {
                self.send_queue(qpn)?.work = Some(work);
                match wait {
                    Duration::ZERO => self.ready.push_back(qpn),
                    _ => self.sleep(qpn, wait),
                }
                None
            }
        }
    }

    /// The next WQE, or how it ends if it cannot run.
    fn fetch(&mut self, sender: Sender, state: State) -> Option<Result<Work, (Head, Syndrome)>> {
        let (link, memory) = (self.options.link, sender.owner.memory);
        let SendQueue { ring, done, rung, .. } = *self.send_queue(sender.qpn)?;
        let bytes = self.log.dma(read_wqe(memory, ring, done))?;
        let head = head_of(&bytes);
        self.log.counts.wqes += 1;
        let parse = || -> Result<Wqe, Breach> {
            if (head.index(), head.qpn()) != (done, sender.qpn) {
                return Err((
                    Rule::WqeIndex,
                    format!("this is block {done} of QP {:#x}", sender.qpn),
                ));
            }
            if head.blocks() > rung.wrapping_sub(done) {
                return Err((Rule::WqeSize, format!("the WQE runs past the record, {rung}")));
            }
            let wqe = Wqe::parse(&bytes, sender.transport, link)?;
            wqe.vector.map(|vector| vector.check(link, sender.owner.host)).transpose()?;
            Ok(wqe)
        };
        Some(match parse() {
            Ok(wqe) => {
                self.log.trace(memory, format_args!("wqe {wqe}"));
                Ok(Work {
                    wqe,
                    moved: 0,
                    begun: false,
                    scattered: vec![],
                    fate: None,
                    timeouts: 0,
                    rnr_naks: 0,
                })
            }
            Err(_) if state == State::Error => Err((head, Syndrome::Flushed)),
            Err((rule, why)) => {
                self.condemn(sender.qpn, done, rule, &why);
                let length = rule == Rule::Length;
                Err((head, if length { Syndrome::LocalLength } else { Syndrome::LocalOperation }))
            }
        })
    }

    /// How long to wait before trying again, or how the WQE ends.
    fn patience(
        &mut self,
        sender: Sender,
        work: &mut Work,
        stop: Stop,
    ) -> Result<Duration, Syndrome> {
        let Attributes { timeout, rnr_retries, .. } = sender.attributes;
        let (memory, qpn) = (sender.owner.memory, sender.qpn);
        // Any answer starts the count of retries afresh.
        if !matches!(stop, Stop::NoAnswer) {
            work.timeouts = 0;
        }
        match stop {
            Stop::Yield => Ok(Duration::ZERO),
            Stop::Pause(time) => Ok(time),
            Stop::Fail(syndrome) => Err(syndrome),
            Stop::NotReady(code) => {
                self.log.counts.rnr_naks += 1;
                self.log.trace(memory, format_args!("rnr qp={qpn:#x}"));
                work.rnr_naks = work.rnr_naks.saturating_add(1);
                if rnr_retries != ENDLESS_RNR_RETRIES && work.rnr_naks > rnr_retries.into() {
                    return Err(Syndrome::RnrRetriesExceeded);
                }
                // The timer is a minimum. Backing off keeps an endless retry from eating a core.
                Ok(rnr_wait(code).max(Duration::from_micros(20 << work.rnr_naks.min(8))))
            }
            Stop::NoAnswer => {
                self.log.trace(memory, format_args!("no answer qp={qpn:#x}"));
                // A timeout of 0 never expires, so nothing is sent again.
                if timeout == 0 {
                    return Ok(Duration::from_secs(u32::MAX.into()));
                }
                work.timeouts += 1;
                let limit =
                    self.options.max_timeout_ms.map_or(Duration::MAX, Duration::from_millis);
                Ok(Duration::from_nanos(4096 << timeout).min(limit))
            }
        }
    }

    /// Ends the WQE at the front of a queue.
    fn retire(&mut self, qpn: u32, head: Head, outcome: Result<Work, Syndrome>) -> Option<()> {
        let qp = self.qps.get_mut(&qpn)?;
        let send = qp.send.as_mut()?;
        let (counter, cq) = (send.done, send.cq);
        send.done = counter.wrapping_add(head.blocks().min(send.rung.wrapping_sub(counter)));
        let cqe = Cqe {
            qpn,
            user_index: qp.user_index,
            counter,
            send_opcode: head.opcode(),
            ..Cqe::default()
        };
        let cqe = match outcome {
            Ok(work) if !work.wqe.signalled() => return Some(()),
            Ok(work) => Cqe { length: work.wqe.length() as u32, scattered: work.scattered, ..cqe },
            Err(syndrome) => Cqe { kind: Kind::RequestError, syndrome: Some(syndrome), ..cqe },
        };
        send.freed = send.done;
        let failed = cqe.syndrome.is_some();
        self.complete(cq, cqe);
        if failed {
            self.fail(qpn);
        }
        Some(())
    }

    /// Rolls the faults that strike a WQE as a whole, and sends it.
    fn attempt(&mut self, sender: Sender, work: &mut Work) -> Result<(), Stop> {
        let Sender { owner, transport, .. } = sender;
        if work.wqe.opcode == Opcode::Nop {
            return Ok(());
        }
        // The last retry has had its whole timeout.
        if work.timeouts > sender.attributes.retries.into() {
            return Err(Stop::Fail(Syndrome::RetriesExceeded));
        }
        if work.fate.is_none()
            && let Some(strength) = self.roll(owner, FaultKind::PortDown)
            && self.port_is_up(owner.host)
        {
            self.set_port(owner.host, false);
            self.set_alarm(
                Duration::from_millis(20).mul_f64(strength),
                Alarm::PortUp(owner.host.0),
            );
        }
        let fate = *work.fate.get_or_insert_with(|| match transport {
            Transport::Ud => {
                self.roll(owner, FaultKind::LostDatagram).map_or(Fate::Arrives, |_| Fate::Lost)
            }
            _ => match self.roll(owner, FaultKind::RetriesExceeded) {
                None => Fate::Arrives,
                Some(..0.5) => Fate::Lost,
                Some(_) => Fate::Unacknowledged,
            },
        });
        self.check_local(sender, &work.wqe)?;
        let exceeded = Err(Stop::Fail(Syndrome::RetriesExceeded));
        match (transport, fate) {
            (Transport::Ud, Fate::Lost) => Ok(()),
            (Transport::Ud, _) => self.send_datagram(sender, work),
            (_, Fate::Arrives) => self.send_reliably(sender, work),
            (_, Fate::Lost) => exceeded,
            (_, Fate::Unacknowledged) => self.send_reliably(sender, work).and(exceeded),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rnr_timer_codes_follow_the_verbs_table() {
        let waits = [1, 2, 3, 4, 5, 12, 13, 31, 0].map(|code| rnr_wait(code).as_micros());
        assert_eq!(waits, [10, 20, 30, 40, 60, 640, 960, 491_520, 655_360]);
    }
}
