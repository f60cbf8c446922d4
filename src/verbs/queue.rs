//! The lifetimes of completion queues, shared receive queues and queue pairs, and the states that
//! take each kind of queue pair into service.
//!
//! A provider's own constructor is passed in as a closure, so that its extensions stay with it.

use std::cell::{Cell, OnceCell};
use std::hash::{BuildHasher, RandomState};
use std::ptr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use drainline_rdma_core_sys::{self as sys, ibv_qp_attr};

use super::address::path;
use super::{
    Access, Buffer, Device, Error, Handle, PortAddress, QpNumber, XrcAddress, XrcDomain, check,
};

/// How long a reliable queue keeps trying before it fails a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Retries {
    /// Wait 4.096 µs × 2^`timeout` for an acknowledgement. 0 is for ever; at most 31.
    pub timeout: u8,
    /// How often to send again after that. At most 7.
    pub count: u8,
    /// How often to send again to a peer with no receive posted. 7 is for ever.
    pub not_ready_count: u8,
    /// How long senders wait when we have none posted, in InfiniBand's 5-bit code: 13 is 0.96 ms.
    pub not_ready_delay: u8,
}

impl Default for Retries {
    /// Gives up on a silent peer after about 8 s, and never on a slow one.
    fn default() -> Self {
        Self { timeout: 18, count: 7, not_ready_count: 7, not_ready_delay: 13 }
    }
}

impl Retries {
    /// How long a silent peer is tried for.
    pub fn patience(&self) -> Duration {
        match self.timeout {
            0 => Duration::MAX,
            timeout => Duration::from_nanos(4096 << timeout.min(31)) * (u32::from(self.count) + 1),
        }
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        Error::check_range("the acknowledgement timeout", self.timeout.into(), 0, 31)?;
        Error::check_range("the retry count", self.count.into(), 0, 7)?;
        Error::check_range("the not-ready retry count", self.not_ready_count.into(), 0, 7)?;
        Error::check_range("the not-ready delay", self.not_ready_delay.into(), 0, 31)
    }
}

/// What one end of a reliable connection must learn of the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RcAddress {
    /// Its port.
    pub port: PortAddress,
    /// Its queue pair.
    pub qp: QpNumber,
    /// Its first packet sequence number, of 24 bits.
    pub first_packet: u32,
    /// How many reads and atomics it can answer at once.
    pub read_depth: u8,
}

pub(crate) struct Cq {
    pub(crate) handle: Handle<sys::ibv_cq>,
    /// Counted through the queue's context pointer by [`Device::clear_wakeups`].
    pub(crate) wakeups: Rc<Cell<u32>>,
    device: Device,
}

impl Cq {
    /// # Safety
    /// `create` must return a new queue of `device` with the given attributes, or null.
    pub(crate) unsafe fn new(
        device: &Device,
        entries: usize,
        create: impl FnOnce(&mut sys::ibv_cq_init_attr_ex) -> *mut sys::ibv_cq,
    ) -> Result<Rc<Self>, Error> {
        let most = device.limits().max_cqe as usize;
        Error::check_range("the size of a completion queue", entries, 1, most)?;
        let wakeups = Rc::new(Cell::new(0));
        let mut attr = sys::ibv_cq_init_attr_ex {
            cqe: entries as u32,
            cq_context: Rc::as_ptr(&wakeups).cast_mut().cast(),
            channel: device.channel(),
            ..Default::default()
        };
        // SAFETY: the caller vouches for the queue, and `device` keeps its context open.
        let handle = unsafe { Handle::new(create(&mut attr), device.verbs().ibv_destroy_cq) }
            .map_err(|cause| Error::creating("create a completion queue", cause))?;
        Ok(Rc::new(Self { handle, wakeups, device: device.clone() }))
    }
}

pub(crate) struct Srq {
    pub(crate) handle: Handle<sys::ibv_srq>,
    buffers: OnceCell<Rc<Buffer>>,
    _xrc: Option<(XrcDomain, Rc<Cq>)>,
    _device: Device,
}

impl Srq {
    /// A queue of at least `entries` receives, of one buffer each. One for XRC has a domain and a completion queue
    /// of its own, and no queue pair can be attached to it.
    pub(crate) fn new(
        device: &Device,
        entries: usize,
        xrc: Option<(XrcDomain, Rc<Cq>)>,
    ) -> Result<Rc<Self>, Error> {
        let most = device.limits().max_srq_wr as usize;
        Error::check_range("the size of a receive queue", entries, 1, most)?;
        let (verbs, max_wr) = (device.verbs(), entries as u32);
        let create = || match &xrc {
            None => {
                let mut attr = sys::ibv_srq_init_attr { max_wr, max_sge: 1, ..Default::default() };
                // SAFETY: the protection domain is live.
                unsafe { (verbs.ibv_create_srq)(device.pd(), &mut attr) }
            }
            Some((domain, cq)) => {
                let (xrcd, ops) = domain.on(device);
                let mut attr = sys::ibv_srq_init_attr_ex {
                    max_wr,
                    max_sge: 1,
                    comp_mask: sys::IBV_SRQ_INIT_ATTR_TYPE
                        | sys::IBV_SRQ_INIT_ATTR_PD
                        | sys::IBV_SRQ_INIT_ATTR_XRCD
                        | sys::IBV_SRQ_INIT_ATTR_CQ,
                    srq_type: sys::IBV_SRQT_XRC,
                    pd: device.pd(),
                    xrcd,
                    cq: cq.handle.as_ptr(),
                    ..Default::default()
                };
                // SAFETY: all that the attributes name is live.
                unsafe { (ops.create_srq_ex)(device.context(), &mut attr) }
            }
        };
        // SAFETY: the queue keeps all that it was made from.
        let handle = unsafe { Handle::new(create(), verbs.ibv_destroy_srq) }
            .map_err(|cause| Error::creating("create a shared receive queue", cause))?;
        Ok(Rc::new(Self { handle, buffers: OnceCell::new(), _xrc: xrc, _device: device.clone() }))
    }

    /// Keeps the memory that its receives name registered for as long as any queue pair can use them.
    pub(crate) fn keep(&self, buffers: Buffer) -> &Rc<Buffer> {
        self.buffers.get_or_init(|| Rc::new(buffers))
    }
}

/// What a queue pair feeds, all of one device.
pub(crate) enum QpParts {
    Queues {
        send_cq: Rc<Cq>,
        receive_cq: Rc<Cq>,
        srq: Option<Rc<Srq>>,
    },
    /// An XRC target feeds whichever receive queue of the domain each message names.
    Domain(XrcDomain, Device),
}

impl QpParts {
    pub(crate) fn device(&self) -> &Device {
        match self {
            Self::Queues { send_cq, .. } => &send_cq.device,
            Self::Domain(_, device) => device,
        }
    }
}

/// Some providers never say that a stopped queue has finished its receives, and no source says that an XRC target
/// does. It has, after this long.
const LAST_RECEIVE_TIME: Duration = Duration::from_millis(50);

/// The fields drop in order, so the queue pair goes before all that it points to.
pub(crate) struct Qp {
    pub(crate) handle: Handle<sys::ibv_qp>,
    /// Set through the queue pair's context pointer by [`Device::check_health`].
    last_receive_done: Rc<Cell<bool>>,
    failed_at: Cell<Option<Instant>>,
    parts: QpParts,
}

impl Qp {
    /// # Safety
    /// `create` must return a new queue pair with the given attributes, or null. It may replace
    /// the protection domain by one that outlives the result.
    pub(crate) unsafe fn new(
        kind: u32,
        cap: sys::ibv_qp_cap,
        parts: QpParts,
        create: impl FnOnce(&mut sys::ibv_qp_init_attr_ex) -> *mut sys::ibv_qp,
    ) -> Result<Self, Error> {
        let last_receive_done = Rc::new(Cell::new(false));
        let qp_context = Rc::as_ptr(&last_receive_done).cast_mut().cast();
        let mut attr =
            sys::ibv_qp_init_attr_ex { qp_context, cap, qp_type: kind, ..Default::default() };
        let device = parts.device();
        match &parts {
            QpParts::Queues { send_cq, receive_cq, srq } => {
                assert!(device.context() == receive_cq.device.context(), "queues of two devices");
                (attr.comp_mask, attr.pd) = (sys::IBV_QP_INIT_ATTR_PD, device.pd());
                (attr.send_cq, attr.recv_cq) =
                    (send_cq.handle.as_ptr(), receive_cq.handle.as_ptr());
                attr.srq = srq.as_ref().map_or(ptr::null_mut(), |srq| srq.handle.as_ptr());
            }
            QpParts::Domain(domain, _) => {
                (attr.comp_mask, attr.xrcd) = (sys::IBV_QP_INIT_ATTR_XRCD, domain.on(device).0);
            }
        }
        // SAFETY: the caller vouches for the queue pair, and `parts` keeps all else that it uses.
        let handle = unsafe { Handle::new(create(&mut attr), device.verbs().ibv_destroy_qp) }
            .map_err(|cause| Error::creating("create a queue pair", cause))?;
        Ok(Self { handle, last_receive_done, failed_at: Cell::new(None), parts })
    }

    pub(crate) fn device(&self) -> &Device {
        self.parts.device()
    }

    /// A DC target has a number only once it is ready to receive.
    pub(crate) fn number(&self) -> QpNumber {
        // SAFETY: the queue pair is live.
        QpNumber::new(unsafe { (*self.handle.as_ptr()).qp_num })
    }

    /// Our end of a reliable connection.
    pub(crate) fn new_rc_address(&self) -> RcAddress {
        // A fresh sequence keeps out stray packets of an earlier queue with this number.
        let first_packet = RandomState::new().hash_one(self.number()) as u32;
        RcAddress {
            port: self.device().port().address,
            qp: self.number(),
            first_packet: first_packet & 0xff_ffff,
            read_depth: read_depth(self.device().limits().max_qp_rd_atom),
        }
    }

    pub(crate) fn start_rc(
        &self,
        ours: &RcAddress,
        peer: &RcAddress,
        access: Access,
        retries: Retries,
    ) -> Result<(), Error> {
        self.respond_to(peer, ours.read_depth, access, retries)?;
        self.send_reliably(ours.first_packet, peer.read_depth, retries)
    }

    /// Starts an XRC initiator, and the `target` at the same end.
    pub(crate) fn start_xrc(
        &self,
        target: &Self,
        (ours, peer): (&RcAddress, &XrcAddress),
        access: Access,
        retries: Retries,
    ) -> Result<(), Error> {
        target.respond_to(&peer.initiator, ours.read_depth, access, retries)?;
        let mask = sys::IBV_QP_TIMEOUT | sys::IBV_QP_SQ_PSN;
        target.modify("start an XRC target", sys::IBV_QPS_RTS, mask, |attr| {
            attr.timeout = retries.timeout
        })?;
        self.init(sys::IBV_QP_ACCESS_FLAGS, |_| {})?;
        self.route(&peer.initiator.port, sys::IBV_QP_DEST_QPN | sys::IBV_QP_RQ_PSN, |attr| {
            attr.dest_qp_num = peer.target.get();
        })?;
        self.send_reliably(ours.first_packet, peer.initiator.read_depth, retries)
    }

    fn respond_to(
        &self,
        peer: &RcAddress,
        reads: u8,
        access: Access,
        retries: Retries,
    ) -> Result<(), Error> {
        retries.check()?;
        self.init(sys::IBV_QP_ACCESS_FLAGS, |attr| attr.qp_access_flags = access.bits())?;
        let mask = sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        self.route(&peer.port, mask, |attr| {
            attr.dest_qp_num = peer.qp.get();
            attr.rq_psn = peer.first_packet & 0xff_ffff;
            attr.max_dest_rd_atomic = reads;
            attr.min_rnr_timer = retries.not_ready_delay;
        })
    }

    pub(crate) fn start_ud(&self, key: u32) -> Result<(), Error> {
        self.init(sys::IBV_QP_QKEY, |attr| attr.qkey = key)?;
        self.modify("ready a datagram queue to receive", sys::IBV_QPS_RTR, 0, |_| {})?;
        self.modify("ready a datagram queue to send", sys::IBV_QPS_RTS, sys::IBV_QP_SQ_PSN, |_| {})
    }

    /// Starts a queue that only sends, reliably, to the peer that each request names.
    pub(crate) fn start_initiator(&self, retries: Retries) -> Result<(), Error> {
        retries.check()?;
        self.init(0, |_| {})?;
        self.route(&self.device().port().address, 0, |_| {})?;
        // The limit on reads in flight may be lower than on a connection, and only a refusal tells.
        let mut outcome = Ok(());
        for reads in [16, 8, 4, 2, 1] {
            outcome = self.send_reliably(0, reads, retries);
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }

    /// Starts a queue that only receives, from any initiator.
    pub(crate) fn start_target(&self, access: Access, retries: Retries) -> Result<(), Error> {
        retries.check()?;
        self.init(sys::IBV_QP_ACCESS_FLAGS, |attr| attr.qp_access_flags = access.bits())?;
        // The kernel takes the hop limit and source GID, which routed initiators need, only from a global path.
        let port = PortAddress { global: true, ..self.device().port().address };
        self.route(&port, sys::IBV_QP_MIN_RNR_TIMER, |attr| {
            attr.min_rnr_timer = retries.not_ready_delay
        })
    }

    /// Enters the error state, in which every request, present or future, is flushed.
    pub(crate) fn fail(&self) -> Result<(), Error> {
        self.modify("stop a queue pair", sys::IBV_QPS_ERR, 0, |_| {})?;
        self.failed_at.update(|at| at.or(Some(Instant::now())));
        Ok(())
    }

    pub(crate) fn reset(&self) -> Result<(), Error> {
        self.modify("reset a queue pair", sys::IBV_QPS_RESET, 0, |_| {})
    }

    /// Whether a failed queue pair has completed every shared receive that it took.
    pub(crate) fn receives_are_done(&self) -> bool {
        // A dead device completes nothing more.
        matches!(self.parts, QpParts::Queues { srq: None, .. })
            || self.last_receive_done.get()
            || self.device().check_health().is_err()
            || self.last_receive_done.get()
    }

    /// The same, for a queue pair that may never say so.
    pub(crate) fn receives_are_done_or_overdue(&self) -> bool {
        self.receives_are_done()
            || self.failed_at.get().is_some_and(|at| at.elapsed() > LAST_RECEIVE_TIME)
    }

    fn init(&self, mask: u32, fill: impl FnOnce(&mut ibv_qp_attr)) -> Result<(), Error> {
        let mask = mask | sys::IBV_QP_PKEY_INDEX | sys::IBV_QP_PORT;
        self.modify("bind a queue pair to its port", sys::IBV_QPS_INIT, mask, |attr| {
            attr.pkey_index = self.device().port().pkey_index;
            attr.port_num = self.device().port().number;
            fill(attr);
        })
    }

    fn route(
        &self,
        peer: &PortAddress,
        mask: u32,
        fill: impl FnOnce(&mut ibv_qp_attr),
    ) -> Result<(), Error> {
        let mask = mask | sys::IBV_QP_AV | sys::IBV_QP_PATH_MTU;
        self.modify("give a queue pair its path", sys::IBV_QPS_RTR, mask, |attr| {
            attr.ah_attr = path(self.device(), peer);
            attr.path_mtu = peer.mtu.min(self.device().port().address.mtu).code();
            fill(attr);
        })
    }

    fn send_reliably(&self, first_packet: u32, reads: u8, retries: Retries) -> Result<(), Error> {
        let mask = sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY
            | sys::IBV_QP_MAX_QP_RD_ATOMIC;
        self.modify("ready a queue pair to send", sys::IBV_QPS_RTS, mask, |attr| {
            attr.sq_psn = first_packet;
            attr.timeout = retries.timeout;
            attr.retry_cnt = retries.count;
            attr.rnr_retry = retries.not_ready_count;
            attr.max_rd_atomic = reads.min(read_depth(self.device().limits().max_qp_init_rd_atom));
        })
    }

    fn modify(
        &self,
        action: &'static str,
        state: u32,
        mask: u32,
        fill: impl FnOnce(&mut ibv_qp_attr),
    ) -> Result<(), Error> {
        let mut attr = ibv_qp_attr { qp_state: state, ..Default::default() };
        fill(&mut attr);
        let modify = self.device().verbs().ibv_modify_qp;
        // SAFETY: the queue pair is live, and the kernel checks the attributes.
        check(action, unsafe { modify(self.handle.as_ptr(), &mut attr, mask | sys::IBV_QP_STATE) })
    }
}

/// A device's limit on reads in flight, within the 16 that every mlx5 can answer.
fn read_depth(limit: u32) -> u8 {
    limit.min(16) as u8
}
