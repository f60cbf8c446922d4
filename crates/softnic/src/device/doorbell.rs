//! Turns doorbells, trapped or found by looking, into work that may run.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use softnic_wire::{BUFFER, Head, Misuse};

use super::{Alarm, Device, Owner, State};
use crate::fault::lateness;
use crate::wqe::{describe, describe_head};
use crate::{Doorbells, FaultKind, Rule};

const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// Left in a CQ's arm word once it is read, because a first request is all zeros.
const ARM_SEEN: u32 = u32::MAX;

impl Device {
    /// Takes a trapped doorbell, with the record as it stood at that instant.
    pub fn doorbell(&mut self, head: Head, mut record: u16) {
        let qpn = head.qpn();
        let Some((qp, send)) = self.qps.get(&qpn).and_then(|qp| Some((qp, qp.send.as_ref()?)))
        else {
            return;
        };
        let (memory, end) = (qp.owner.memory, head.index().wrapping_add(head.blocks()));
        // A doorbell beyond the record may instead be a WQE with a wrong index, which is reported
        // when it is fetched.
        let in_ring =
            || memory.array(send.ring.locate(head.index(), 0)).is_ok_and(|held| held == head.0);
        if end.wrapping_sub(record) as i16 > 0 && (record == send.rung || in_ring()) {
            let why =
                format!("the record held {record} when the doorbell rang for blocks up to {end}");
            self.condemn(qpn, head.index(), Rule::RecordOrder, &why);
            record = end;
        }
        self.ring(qpn, record);
    }

    /// Takes a complaint about a trapped store.
    pub fn misuse(&mut self, owner: Owner, kind: Misuse, head: Option<Head>, why: String) {
        let rule = match kind {
            Misuse::Store => Rule::Doorbell,
            Misuse::Record => Rule::RecordOrder,
            Misuse::Copy => Rule::BlueflameCopy,
            Misuse::Turn => Rule::BlueflameTurn,
        };
        let wqe = head.map(|head| {
            self.decode(head.qpn(), head.index()).unwrap_or_else(|| describe_head(head))
        });
        self.log.violate(
            owner.memory,
            rule,
            why + &wqe.map_or_else(String::new, |wqe| format!(": {wqe}")),
        );
    }

    fn decode(&self, qpn: u32, index: u16) -> Option<String> {
        let qp = self.qps.get(&qpn)?;
        let bytes =
            super::requester::read_wqe(qp.owner.memory, qp.send.as_ref()?.ring, index).ok()?;
        Some(describe(&bytes, qp.transport, self.options.link))
    }

    /// Records a violation by the WQE at block `index` of a QP.
    pub(super) fn condemn(&mut self, qpn: u32, index: u16, rule: Rule, why: &str) {
        let Some(memory) = self.qps.get(&qpn).map(|qp| qp.owner.memory) else { return };
        let wqe = self.decode(qpn, index).unwrap_or_default();
        self.log.violate(memory, rule, format!("{why}: {wqe}"));
    }

    /// Lets a QP run up to block `end`.
    fn ring(&mut self, qpn: u32, end: u16) {
        let Some(qp) = self.qps.get_mut(&qpn) else { return };
        let Some(send) = &mut qp.send else { return };
        let (owner, first, idle) = (qp.owner, send.rung, send.rung == send.done);
        self.log.counts.doorbells += 1;
        self.log.trace(owner.memory, format_args!("doorbell qp={qpn:#x} blocks={first}..{end}"));
        if !matches!(qp.state, State::Rts | State::Error) {
            let why = format!("a doorbell rang in state {:?}", qp.state);
            return self.condemn(qpn, first, Rule::QpState, &why);
        }
        let outstanding = end.wrapping_sub(send.freed);
        if u32::from(outstanding) > send.ring.blocks || outstanding < first.wrapping_sub(send.freed)
        {
            let (freed, blocks) = (send.freed, send.ring.blocks);
            let why = format!(
                "the record went to {end} while CQEs had freed {freed} blocks of a ring of {blocks}"
            );
            self.condemn(qpn, first, Rule::SendOverrun, &why);
            return self.fail(qpn);
        }
        send.rung = end;
        if !idle {
            return;
        }
        match self.roll(owner, FaultKind::LateWqe) {
            Some(strength) => self.sleep(qpn, lateness(strength)),
            None => self.run(qpn),
        }
    }

    pub(super) fn poll_later(&mut self) {
        if self.options.doorbells == Doorbells::Poll {
            self.set_alarm(POLL_INTERVAL, Alarm::Poll);
        }
    }

    /// Looks for doorbells that were not trapped. One overwrites another, so any store to a
    /// register rings all the QPs that share it, up to their records.
    pub fn poll_doorbells(&mut self) {
        if self.options.doorbells == Doorbells::Trap {
            return;
        }
        let queues = || {
            let senders =
                self.qps.iter().filter(|(_, qp)| matches!(qp.state, State::Rts | State::Error));
            senders.filter_map(|(&qpn, qp)| Some((qpn, qp.owner, qp.send.as_ref()?)))
        };
        let mut registers: BTreeSet<_> =
            queues().map(|(_, owner, send)| (owner.context, send.register)).collect();
        // A doorbell that is wiped unseen loses nothing: its record is read afterwards.
        registers.retain(|&(context, register)| self.wipe(context, register).unwrap_or(false));
        let rung: Vec<_> = queues()
            .filter(|(_, owner, send)| registers.contains(&(owner.context, send.register)))
            .filter_map(|(qpn, owner, send)| {
                let record = owner.memory.record(send.record).ok()? as u16;
                (record != send.rung).then_some((qpn, record))
            })
            .collect();
        for (qpn, record) in rung {
            self.ring(qpn, record);
        }
        let waiters = self.cqs.iter().filter(|(_, cq)| cq.channel.is_some());
        let requests: Vec<_> = waiters
            .filter_map(|(&cqn, cq)| {
                let request =
                    cq.owner.memory.record(cq.record + 4).ok().filter(|&word| word != ARM_SEEN)?;
                self.mark_arm_seen(cqn).then_some((cqn, request))
            })
            .collect();
        for (cqn, request) in requests {
            self.arm(cqn, request);
        }
    }

    pub fn mark_arm_seen(&self, cqn: u32) -> bool {
        let cq = self.cqs.get(&cqn);
        cq.is_some_and(|cq| cq.owner.memory.write(cq.record + 4, &ARM_SEEN.to_be_bytes()).is_ok())
    }

    /// Clears a register, and returns whether it had been stored to.
    fn wipe(&self, context: u64, register: u64) -> Option<bool> {
        let pages = self.contexts.get(&context)?.pages.as_ref()?;
        let mut buffers = [0; 2 * BUFFER];
        pages.read_exact_at(&mut buffers, register).ok()?;
        let stored = buffers[..8] != [0; 8] || buffers[BUFFER..BUFFER + 8] != [0; 8];
        Some(stored && pages.write_all_at(&[0; 2 * BUFFER], register).is_ok())
    }
}
