//! Receive queues, shared or a QP's own: taking entries, and completing them.

use std::time::Duration;

use super::{Alarm, Device, Owner, State};
use crate::Rule;
use crate::cqe::{Cqe, Kind, Syndrome};
use crate::log::Log;
use crate::wqe::{Pointer, SEGMENT};

const FLUSH_INTERVAL: Duration = Duration::from_millis(2);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum XrcDomain {
    Private(u32),
    /// Named by a file's device and inode.
    Shared {
        host: u8,
        file: (u64, u64),
    },
}

/// What an XRC SRQ has of its own, and any other takes from the QP that a message came on.
#[derive(Clone, Copy)]
pub struct Extension {
    pub domain: XrcDomain,
    pub cq: u32,
    pub user_index: u32,
}

pub struct ReceiveQueue {
    pub owner: Owner,
    pub domain: u32,
    pub ring: u64,
    pub entries: u32,
    pub stride: usize,
    pub record: u64,
    /// An SRQ's next entry. Its entries form a list, where a QP's own queue is a plain ring.
    pub head: Option<u16>,
    pub extension: Option<Extension>,
    pub taken: u16,
    /// The record when it was last read.
    pub posted: u16,
}

/// Where a QP's receives come from.
pub enum Receives {
    None,
    Own(ReceiveQueue),
    Shared(u32),
}

/// An entry that has been taken from its queue and not yet completed.
#[derive(Clone)]
pub struct Receive {
    counter: u16,
    extension: Option<Extension>,
    pub domain: u32,
    pub buffers: Vec<Pointer>,
}

impl Receive {
    pub fn room(&self) -> u64 {
        self.buffers.iter().map(|buffer| buffer.length).sum()
    }
}

impl ReceiveQueue {
    fn take(&mut self, log: &mut Log) -> Option<Receive> {
        let memory = self.owner.memory;
        if self.posted == self.taken {
            let posted = log.dma(memory.record(self.record))? as u16;
            let waiting = posted.wrapping_sub(self.taken);
            if u32::from(waiting) > self.entries {
                let detail =
                    format!("the record claims {waiting} receives in a ring of {}", self.entries);
                log.violate(memory, Rule::ReceiveOverrun, detail);
                return None;
            }
            self.posted = (waiting > 0).then_some(posted)?;
        }
        let index = self.head.map_or(u32::from(self.taken) % self.entries, u32::from);
        if index >= self.entries {
            let detail = format!("an SRQ of {} entries links to entry {index}", self.entries);
            log.violate(memory, Rule::WqeIndex, detail);
            return None;
        }
        let mut entry = vec![0; self.stride];
        log.dma(memory.read(self.ring + u64::from(index) * self.stride as u64, &mut entry))?;
        let (counter, segments) = match &mut self.head {
            Some(head) => (
                std::mem::replace(head, u16::from_be_bytes([entry[2], entry[3]])),
                &entry[SEGMENT..],
            ),
            None => (self.taken, &entry[..]),
        };
        self.taken = self.taken.wrapping_add(1);
        Some(Receive {
            counter,
            extension: self.extension,
            domain: self.domain,
            buffers: Pointer::list(segments),
        })
    }
}

impl Device {
    /// Takes an entry of the XRC SRQ that a message names.
    pub(super) fn take_named(&mut self, srqn: u32) -> Option<Receive> {
        self.srqs.get_mut(&srqn)?.take(&mut self.log)
    }

    pub(super) fn take_receive(&mut self, qpn: u32) -> Option<Receive> {
        match &mut self.qps.get_mut(&qpn)?.receives {
            Receives::None => None,
            Receives::Own(queue) => queue.take(&mut self.log),
            Receives::Shared(srqn) => self.srqs.get_mut(srqn)?.take(&mut self.log),
        }
    }

    pub(super) fn complete_receive(&mut self, qpn: u32, receive: &Receive, cqe: Cqe) {
        let Some(qp) = self.qps.get(&qpn) else { return };
        let (cq, user_index) = receive
            .extension
            .map_or((qp.receive_cq, qp.user_index), |xrc| (xrc.cq, xrc.user_index));
        self.complete(cq, Cqe { qpn, user_index, counter: receive.counter, ..cqe });
    }

    pub(super) fn fail_receive(&mut self, qpn: u32, receive: &Receive, syndrome: Syndrome) {
        let cqe = Cqe { kind: Kind::ReceiveError, syndrome: Some(syndrome), ..Cqe::default() };
        self.complete_receive(qpn, receive, cqe);
    }

    /// Flushes a failed QP's own queue, now and for as long as it stays failed.
    pub(super) fn flush_receives(&mut self, qpn: u32) {
        let qp = self.qps.get(&qpn);
        if qp.is_some_and(|qp| qp.state == State::Error && matches!(qp.receives, Receives::Own(_)))
        {
            while let Some(receive) = self.take_receive(qpn) {
                self.fail_receive(qpn, &receive, Syndrome::Flushed);
            }
            self.set_alarm(FLUSH_INTERVAL, Alarm::Flush(qpn));
        }
    }
}
