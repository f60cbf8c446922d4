//! Queue pairs, and what happens when one fails, is reset or is destroyed.

use std::collections::BTreeMap;
use std::time::Instant;

use softnic_wire::Ring;

use super::receive::Receive;
use super::requester::Work;
use super::{Device, Owner, Receives, XrcDomain};
use crate::address::Path;
use crate::cqe::Syndrome;
use crate::events::Event;
use crate::wqe::Transport;

/// A QP's state, by its number in the verbs interface.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum State {
    Reset = 0,
    Init = 1,
    Rtr = 2,
    Rts = 3,
    Error = 6,
}

#[derive(Clone, Copy, Default)]
pub struct Attributes {
    pub access: u32,
    pub qkey: u32,
    pub path: Path,
    pub mtu: u8,
    pub peer: u32,
    pub send_psn: u32,
    pub receive_psn: u32,
    pub timeout: u8,
    pub retries: u8,
    pub rnr_retries: u8,
    pub rnr_timer: u8,
    pub reads_out: u8,
    pub reads_in: u8,
}

pub struct SendQueue {
    pub ring: Ring,
    pub record: u64,
    /// Its doorbell register's offset in the file of UAR pages.
    pub register: u64,
    pub cq: u32,
    /// The longest reply that travels in a CQE.
    pub scatter: u64,
    /// Block counters: the end of what was rung, of what was done, and of what a CQE has freed.
    pub(super) rung: u16,
    pub(super) done: u16,
    pub(super) freed: u16,
    pub(super) work: Option<Work>,
    pub(super) asleep_until: Option<Instant>,
}

impl SendQueue {
    pub fn new(ring: Ring, record: u64, register: u64, cq: u32, scatter: u64) -> Self {
        Self {
            ring,
            record,
            register,
            cq,
            scatter,
            rung: 0,
            done: 0,
            freed: 0,
            work: None,
            asleep_until: None,
        }
    }
}

pub struct Qp {
    pub owner: Owner,
    /// The client's name for it in events.
    pub handle: u64,
    pub domain: u32,
    pub transport: Transport,
    pub user_index: u32,
    pub state: State,
    pub attributes: Attributes,
    pub dc_key: u64,
    /// That of an XRC target.
    pub xrc_domain: Option<XrcDomain>,
    pub send: Option<SendQueue>,
    pub receives: Receives,
    pub receive_cq: u32,
    /// The longest message that travels in a CQE.
    pub scatter: u64,
    /// The receives that messages are being written into, by the sender's QP number.
    pub inbound: BTreeMap<u32, Receive>,
    pub events: u32,
}

impl Qp {
    pub fn uses_cq(&self, cqn: u32) -> bool {
        self.receive_cq == cqn || self.send.as_ref().is_some_and(|send| send.cq == cqn)
    }
}

impl Device {
    pub(super) fn raise_on_qp(&mut self, qpn: u32, event: Event) {
        let Some(qp) = self.qps.get(&qpn) else { return };
        let queued = self.raise(qp.owner, event, qp.handle);
        self.qps.entry(qpn).and_modify(|qp| qp.events += queued);
    }

    /// Moves a QP to the error state, in which all of its work is flushed.
    pub fn fail(&mut self, qpn: u32) {
        let Some(qp) = self.qps.get_mut(&qpn).filter(|qp| qp.state != State::Error) else { return };
        qp.state = State::Error;
        let (shared, receive_cq, xrc_domain) =
            (matches!(qp.receives, Receives::Shared(_)), qp.receive_cq, qp.xrc_domain);
        let inbound = std::mem::take(&mut qp.inbound);
        if let Some(send) = &mut qp.send {
            send.asleep_until = None;
            self.ready.push_back(qpn);
        }
        for receive in inbound.values() {
            self.fail_receive(qpn, receive, Syndrome::Flushed);
        }
        self.flush_receives(qpn);
        // No source says that an XRC target tells of its last receive, so here it does not.
        let queues = self.srqs.values().filter_map(|srq| srq.extension);
        for xrc in queues.filter(|xrc| Some(xrc.domain) == xrc_domain).collect::<Vec<_>>() {
            self.release(xrc.cq, None);
        }
        if shared {
            self.release(receive_cq, None);
            self.raise_on_qp(qpn, Event::LastWqeReached);
        }
    }

    /// Forgets a QP's work without completing it. No CQE for the QP appears after this.
    pub fn reset(&mut self, qpn: u32) {
        let Some(qp) = self.qps.get_mut(&qpn) else { return };
        (qp.state, qp.attributes) = (State::Reset, Attributes::default());
        qp.inbound.clear();
        if let Receives::Own(queue) = &mut qp.receives {
            (queue.taken, queue.posted) = (0, 0);
        }
        let receive_cq = qp.receive_cq;
        if let Some(send) = &mut qp.send {
            let fresh =
                SendQueue::new(send.ring, send.record, send.register, send.cq, send.scatter);
            let old = std::mem::replace(send, fresh);
            self.abandon(qpn, old.work);
            self.release(old.cq, None);
        }
        self.release(receive_cq, None);
    }

    /// Returns how many of its events the client has read.
    pub fn destroy_qp(&mut self, qpn: u32) -> Option<u32> {
        self.reset(qpn);
        let qp = self.qps.remove(&qpn)?;
        Some(self.reported(qp.owner, qp.handle, qp.events))
    }

    /// Gives up a WQE that may be half sent. A DCT aborts the receive that it was filling; an RC
    /// responder cannot know, and keeps it until it is flushed.
    pub(super) fn abandon(&mut self, sender: u32, work: Option<Work>) {
        let Some(target) = work.and_then(|work| work.wqe.vector).map(|vector| vector.qpn) else {
            return;
        };
        let dct = self.qps.get_mut(&target).filter(|qp| qp.transport == Transport::Dct);
        if let Some(receive) = dct.and_then(|dct| dct.inbound.remove(&sender)) {
            self.fail_receive(target, &receive, Syndrome::Aborted);
        }
    }
}
