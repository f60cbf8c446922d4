//! Completion queues: writing entries in order, noticing overruns, and completion events.

use std::collections::VecDeque;
use std::time::Instant;

use super::{Alarm, Device, Owner};
use crate::cqe::Cqe;
use crate::events::{Channel, Event};
use crate::fault::lateness;
use crate::{FaultKind, Rule};

const COUNT_MASK: u32 = 0xff_ffff;
const SOLICITED_ONLY: u32 = 1 << 24;

pub struct Cq {
    pub owner: Owner,
    /// The client's name for it in events.
    pub handle: u64,
    pub ring: u64,
    pub entries: u32,
    pub entry_size: usize,
    /// Word 0 counts consumed entries, and word 1 repeats the latest request for an event.
    pub record: u64,
    pub ignore_overrun: bool,
    pub channel: Option<i32>,
    pub progress: Progress,
}

#[derive(Default)]
pub struct Progress {
    produced: u32,
    /// The consumer's count when it was last read.
    consumed: u32,
    /// The count just after the latest solicited or failed entry.
    solicited: u32,
    /// A late entry, and those that must not overtake it.
    held: VecDeque<(Instant, Cqe)>,
    overrun: bool,
    /// The request for an event that is in force.
    armed: Option<u32>,
    /// The sequence number of the last request that was met.
    answered: Option<u32>,
    completion_events: u32,
    async_events: u32,
}

fn sequence(request: u32) -> u32 {
    request >> 28 & 3
}

impl Device {
    pub(super) fn complete(&mut self, cqn: u32, cqe: Cqe) {
        let Some(owner) = self.cqs.get(&cqn).map(|cq| cq.owner) else { return };
        let late = self.roll(owner, FaultKind::LateCompletion);
        let due = late.map(|strength| self.set_alarm(lateness(strength), Alarm::Completions(cqn)));
        let Some(held) = self.cqs.get_mut(&cqn).map(|cq| &mut cq.progress.held) else { return };
        match due.or(held.back().map(|&(due, _)| due)) {
            Some(due) => held.push_back((due, cqe)),
            None => self.write_entry(cqn, &cqe),
        }
    }

    /// Writes the held entries that are due by a given time, or all of them.
    pub(super) fn release(&mut self, cqn: u32, by: Option<Instant>) {
        let is_due = |(due, _): &mut (Instant, Cqe)| by.is_none_or(|now| *due <= now);
        while let Some((_, cqe)) =
            self.cqs.get_mut(&cqn).and_then(|cq| cq.progress.held.pop_front_if(is_due))
        {
            self.write_entry(cqn, &cqe);
        }
    }

    fn write_entry(&mut self, cqn: u32, cqe: &Cqe) {
        let Some(cq) = self.cqs.get_mut(&cqn).filter(|cq| !cq.progress.overrun) else { return };
        let (memory, progress) = (cq.owner.memory, &mut cq.progress);
        let is_full = |p: &Progress| p.produced.wrapping_sub(p.consumed) & COUNT_MASK >= cq.entries;
        if !cq.ignore_overrun && is_full(progress) {
            let Some(consumed) = self.log.dma(memory.record(cq.record)) else { return };
            progress.consumed = consumed;
            if is_full(progress) {
                (progress.overrun, progress.async_events) = (true, 1);
                let detail =
                    format!("all {} entries of CQ {cqn:#x} are unconsumed: {cqe}", cq.entries);
                self.log.violate(memory, Rule::CqOverrun, detail);
                let (owner, handle) = (cq.owner, cq.handle);
                self.raise(owner, Event::CqError, handle);
                return;
            }
        }
        let slot = u64::from(progress.produced % cq.entries) * cq.entry_size as u64;
        let bytes = cqe.bytes(cq.entry_size, progress.produced & cq.entries != 0);
        self.log.dma(memory.publish(cq.ring + slot, &bytes, 1));
        self.log.trace(memory, format_args!("cqe cq={cqn:#x} entry={} {cqe}", progress.produced));
        let counts = &mut self.log.counts;
        *if cqe.is_send() { &mut counts.send_cqes } else { &mut counts.receive_cqes } += 1;
        progress.produced = progress.produced.wrapping_add(1);
        let solicited = cqe.solicited || cqe.syndrome.is_some();
        if solicited {
            progress.solicited = progress.produced;
        }
        if progress.armed.is_some_and(|request| solicited || request & SOLICITED_ONLY == 0) {
            self.notify(cqn);
        }
    }

    /// Takes a request for an event: a sequence number, a mode and the consumer's count.
    pub fn arm(&mut self, cqn: u32, request: u32) {
        let Some(cq) = self.cqs.get_mut(&cqn) else { return };
        self.log.trace(cq.owner.memory, format_args!("arm cq={cqn:#x} request={request:#x}"));
        let progress = &mut cq.progress;
        // The client has not yet taken the event that answers this request.
        if progress.answered == Some(sequence(request)) {
            return;
        }
        // A request for any entry is not narrowed by a later one.
        let request = request & (progress.armed.unwrap_or(!0) | !SOLICITED_ONLY);
        progress.armed = Some(request);
        let latest =
            if request & SOLICITED_ONLY == 0 { progress.produced } else { progress.solicited };
        if (1..=cq.entries).contains(&(latest.wrapping_sub(request) & COUNT_MASK)) {
            self.notify(cqn);
        }
    }

    fn channel(&mut self, cqn: u32) -> Option<(&mut Cq, &mut Channel)> {
        let cq = self.cqs.get_mut(&cqn)?;
        let channel = self.contexts.get_mut(&cq.owner.context)?.channels.get_mut(&cq.channel?)?;
        Some((cq, channel))
    }

    fn notify(&mut self, cqn: u32) {
        if let Some((cq, channel)) = self.channel(cqn) {
            cq.progress.answered = cq.progress.armed.take().map(sequence);
            cq.progress.completion_events += channel.post(&cq.handle.to_ne_bytes());
        }
    }

    /// Returns how many completion events and asynchronous events the client has read.
    pub fn destroy_cq(&mut self, cqn: u32) -> Option<[u32; 2]> {
        let unread = self.channel(cqn).map_or(0, |(cq, channel)| channel.withdraw(cq.handle));
        let Cq { owner, handle, progress, .. } = self.cqs.remove(&cqn)?;
        let read = progress.completion_events.saturating_sub(unread);
        Some([read, self.reported(owner, handle, progress.async_events)])
    }
}
