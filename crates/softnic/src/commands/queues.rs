//! Commands that create and destroy queues. Their rings are the client's own memory.

use std::collections::BTreeMap;

use nix::errno::Errno;
use softnic_wire::{Queue, Reply, Ring};

use super::abi::*;
use super::context::{MAX_CQ, MAX_QUEUE, MAX_RECEIVE_WQE, Register};
use super::{Call, Outcome, require};
use crate::Doorbells;
use crate::device::{
    Attributes, Cq, Device, Extension, Qp, ReceiveQueue, Receives, SendQueue, State,
};
use crate::wqe::{SEGMENT, Transport};

const SCATTER: u32 = 1 << 1;
const OWN_REGISTER: u32 = 1 << 3;
const DCT: u32 = 1 << 4;
const DCI: u32 = 1 << 5;
const SCATTER_REPLIES: u32 = 1 << 8;

fn receive_queue(
    call: &Call,
    domain: u32,
    ring: u64,
    record: u64,
    entries: u32,
    stride: usize,
) -> Result<ReceiveQueue, Errno> {
    let fits = entries.is_power_of_two() && entries <= MAX_QUEUE;
    require(fits && (SEGMENT..=MAX_RECEIVE_WQE.into()).contains(&stride), Errno::EINVAL)?;
    Ok(ReceiveQueue {
        owner: call.owner,
        domain,
        ring,
        entries,
        stride,
        record,
        head: None,
        extension: None,
        taken: 0,
        posted: 0,
    })
}

impl Device {
    pub(super) fn create_cq(&mut self, call: &Call) -> Outcome {
        const IGNORE_OVERRUN: u32 = 2;
        let CqRequest { handle, entries, channel, .. } = call.core();
        let CqDriverRequest { ring, record, entry_size, compress, .. } =
            call.driver::<CqRequest, _>();
        let flags: u32 = call.extension::<CqRequest, _>();
        require(flags & !IGNORE_OVERRUN == 0 && compress == 0, Errno::EOPNOTSUPP)?;
        require(entries < MAX_CQ && matches!(entry_size, 64 | 128), Errno::EINVAL)?;
        require(channel < 0 || self.context(call)?.channels.contains_key(&channel), Errno::EBADF)?;
        let (number, entries) = (self.new_number(), (entries + 1).next_power_of_two());
        call.respond([number, entries - 1], number)?;
        let cq = Cq {
            owner: call.owner,
            handle,
            ring,
            entries,
            entry_size: entry_size as usize,
            record,
            ignore_overrun: flags != 0,
            channel: (channel >= 0).then_some(channel),
            progress: Default::default(),
        };
        self.cqs.insert(number, cq);
        if self.options.doorbells != Doorbells::Trap {
            self.mark_arm_seen(number);
        }
        Ok(Reply::Created { number, queue: Queue { page: 0, record: record + 4, ring: None } })
    }

    pub(super) fn free_cq(&mut self, call: &Call) -> Outcome {
        let number = call.core();
        call.own(self.cqs.get(&number), |cq| cq.owner)?;
        let used = self.qps.values().any(|qp| qp.uses_cq(number))
            || self.srqs.values().any(|srq| srq.extension.is_some_and(|xrc| xrc.cq == number));
        require(!used, Errno::EBUSY)?;
        call.respond(self.destroy_cq(number).ok_or(Errno::EINVAL)?, ())?;
        Ok(Reply::Destroyed(number))
    }

    pub(super) fn create_srq(&mut self, call: &Call) -> Outcome {
        self.add_srq(call, call.core(), call.driver::<SrqRequest, _>(), None)
    }

    pub(super) fn add_srq(
        &mut self,
        call: &Call,
        SrqRequest { domain, max_wr, max_sge, .. }: SrqRequest,
        SrqDriverRequest { ring, record, .. }: SrqDriverRequest,
        extension: Option<Extension>,
    ) -> Outcome {
        self.check_domain(call, domain)?;
        require(max_wr < MAX_QUEUE, Errno::EINVAL)?;
        let stride = (SEGMENT * (1 + max_sge.max(1) as usize)).next_power_of_two();
        let queue =
            receive_queue(call, domain, ring, record, (max_wr + 1).next_power_of_two(), stride)?;
        let number = self.new_number();
        call.respond([number, queue.entries - 1, max_sge, number], number)?;
        self.srqs.insert(number, ReceiveQueue { head: Some(0), extension, ..queue });
        Ok(Reply::Done)
    }

    pub(super) fn query_srq(&mut self, call: &Call) -> Outcome {
        let srq = call.own(self.srqs.get(&call.core()), |srq| srq.owner)?;
        call.respond([srq.entries - 1, (srq.stride / SEGMENT - 1) as u32], ())
    }

    pub(super) fn free_srq(&mut self, call: &Call) -> Outcome {
        let number = call.core();
        call.own(self.srqs.get(&number), |srq| srq.owner)?;
        let used =
            self.qps.values().any(|qp| matches!(qp.receives, Receives::Shared(n) if n == number));
        require(!used, Errno::EBUSY)?;
        self.srqs.remove(&number);
        call.respond((), ())
    }

    /// The longest payload that an entry of this CQ has room for.
    fn scatter_room(&self, call: &Call, cqn: u32) -> Result<u64, Errno> {
        Ok(call.own(self.cqs.get(&cqn), |cq| cq.owner)?.entry_size as u64 / 2)
    }

    pub(super) fn create_qp(&mut self, call: &Call) -> Outcome {
        let core: QpRequest = call.core();
        let driver: QpDriverRequest = call.driver::<QpRequest, _>();
        let [_, create_flags]: [u32; 2] = call.extension::<QpRequest, _>();
        let known = SCATTER | OWN_REGISTER | DCT | DCI | SCATTER_REPLIES;
        require(create_flags == 0 && driver.flags & !known == 0, Errno::EOPNOTSUPP)?;
        let transport = match (core.kind, driver.flags & (DCT | DCI)) {
            (2, 0) => Transport::Rc,
            (4, 0) => Transport::Ud,
            (9, 0) if !self.options.no_xrc => Transport::XrcInitiator,
            (10, 0) => Transport::XrcTarget,
            (0xff, DCI) if !self.options.no_dc => Transport::Dci,
            (0xff, DCT) if !self.options.no_dc => Transport::Dct,
            _ => return Err(Errno::EOPNOTSUPP),
        };
        // A target's request has its XRC domain where others have their protection domain.
        let xrc_domain = match transport {
            Transport::XrcTarget => Some(self.xrc_domain(call, core.domain)?),
            _ => self.check_domain(call, core.domain).map(|()| None)?,
        };
        let stride = 1usize.checked_shl(driver.receive_shift).ok_or(Errno::EINVAL)?;
        let receives = match (transport, core.has_srq, driver.receive_entries) {
            (Transport::Dct, 0, _) => return Err(Errno::EINVAL),
            (Transport::Dci | Transport::XrcInitiator | Transport::XrcTarget, ..) | (_, 0, 0) => {
                Receives::None
            }
            (_, 0, entries) => Receives::Own(receive_queue(
                call,
                core.domain,
                driver.ring,
                driver.record,
                entries,
                stride,
            )?),
            _ => call
                .own(self.srqs.get(&core.srq).filter(|srq| srq.extension.is_none()), |srq| {
                    srq.owner
                })
                .map(|_| Receives::Shared(core.srq))?,
        };
        let room = match transport {
            Transport::XrcInitiator | Transport::XrcTarget => 0,
            _ => self.scatter_room(call, core.receive_cq)?,
        };
        let scatter = match (transport, room) {
            _ if driver.flags & SCATTER == 0 => 0,
            (Transport::Rc, room) | (Transport::Dct, room @ 64) => room,
            _ => 0,
        };
        let number = self.new_number();
        let register = match driver.flags & OWN_REGISTER {
            0 => Register::shared(number),
            _ => Register::dynamic(driver.register).ok_or(Errno::EINVAL)?,
        };
        let sends =
            !matches!(transport, Transport::Dct | Transport::XrcTarget) && driver.send_blocks > 0;
        let send =
            sends.then(|| self.send_queue_for(call, &core, &driver, register)).transpose()?;
        let queue = send.as_ref().map(|send| Queue {
            page: register.page(),
            record: send.record,
            ring: Some(send.ring),
        });

        // A DCT has no number to show until it reaches RTR.
        let shown = if transport == Transport::Dct { 0 } else { number };
        let [a, b, c, d, e] = core.capacities;
        call.respond([number, shown, a, b, c, d, e, 0], register.library_index())?;
        self.log.trace(call.owner.memory, format_args!("create {transport:?} qp={number:#x}"));
        let qp = Qp {
            owner: call.owner,
            handle: core.handle,
            domain: core.domain,
            transport,
            user_index: driver.user_index,
            state: State::Reset,
            attributes: Attributes::default(),
            dc_key: driver.dc_key,
            xrc_domain,
            send,
            receives,
            receive_cq: core.receive_cq,
            scatter,
            inbound: BTreeMap::new(),
            events: 0,
        };
        self.qps.insert(number, qp);
        Ok(queue.map_or(Reply::Done, |queue| Reply::Created { number, queue }))
    }

    fn send_queue_for(
        &self,
        call: &Call,
        core: &QpRequest,
        driver: &QpDriverRequest,
        register: Register,
    ) -> Result<SendQueue, Errno> {
        let blocks = driver.send_blocks;
        require(blocks.is_power_of_two() && blocks <= MAX_QUEUE, Errno::EINVAL)?;
        let room = self.scatter_room(call, core.send_cq)?;
        let scatters = driver.flags & SCATTER != 0
            && (core.signal_all != 0 || driver.flags & SCATTER_REPLIES != 0);
        let blueflame = !self.options.no_blueflame;
        // The receive ring comes first in the buffer, and its count first in the record.
        let address = driver.ring + (u64::from(driver.receive_entries) << driver.receive_shift);
        let (ring, scatter) =
            (Ring { address, blocks, blueflame }, if scatters { room } else { 0 });
        Ok(SendQueue::new(
            ring,
            driver.record + 4,
            register.offset(blueflame),
            core.send_cq,
            scatter,
        ))
    }

    pub(super) fn free_qp(&mut self, call: &Call) -> Outcome {
        let number = call.core();
        call.own(self.qps.get(&number), |qp| qp.owner)?;
        call.respond(self.destroy_qp(number).ok_or(Errno::EINVAL)?, ())?;
        self.log.trace(call.owner.memory, format_args!("destroy qp={number:#x}"));
        Ok(Reply::Destroyed(number))
    }
}
