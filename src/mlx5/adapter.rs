//! Creates queues through libmlx5, and takes over their rings.
//!
//! An adapter has a device context of its own, on which libmlx5 never posts. So every doorbell
//! register in it is ours, and needs no lock.

use std::cell::RefCell;
use std::rc::Rc;

use drainline_mlx5dv_sys::{self as dv, Mlx5};
use drainline_rdma_core_sys as sys;

use super::cq::CqRing;
use super::doorbell::{Alarm, Doorbell, Record};
use super::queue::{DomainQp, kind};
use super::receiver::ReceiveRings;
use super::srq::{Entry, SrqRing};
use super::{
    Access, AddressVector, Buffer, CompletionQueue, CqeSize, DcAddress, DcTarget, Dci,
    DeviceOptions, Error, PortAddress, Receiver, Retries, Route, SendQueue, SendRing, Ud,
    UdAddress, Xrc, XrcDomain, XrcRoute,
};
use crate::verbs::{AddressHandle, Cq, Device, Handle, Qp, QpParts, Srq, check};

/// The most entries in a ring whose counters have 16 bits.
const MAX_RING: usize = 1 << 15;

/// One port of an mlx5 adapter, for one thread. Clones share it.
#[derive(Clone)]
pub struct Adapter(Rc<Shared>);

struct Shared {
    /// Absent when the device has no register to spare. Queues then share the context's own.
    domain: Option<ThreadDomain>,
    doorbells: RefCell<Vec<Rc<Doorbell>>>,
    mlx5: &'static Mlx5,
    device: Device,
}

/// Queues made in `parent` all get one register, which has BlueFlame if the device does.
struct ThreadDomain {
    parent: Handle<sys::ibv_pd>,
    _domain: Handle<sys::ibv_td>,
}

impl ThreadDomain {
    /// # Safety
    /// The result must be dropped before `device`.
    unsafe fn new(device: &Device) -> Option<Self> {
        let context = device.context();
        // SAFETY: the context is open, and outlives both objects, which drop in the right order.
        unsafe {
            let ops = sys::ThreadDomainOps::of(context)?;
            let domain = (ops.alloc_td)(context, &mut Default::default());
            let domain = Handle::new(domain, ops.dealloc_td).ok()?;
            let (pd, td) = (device.pd(), domain.as_ptr());
            let mut attr = sys::ibv_parent_domain_init_attr { pd, td, comp_mask: 0 };
            let parent = (ops.alloc_parent_domain)(context, &mut attr);
            let parent = Handle::new(parent, device.verbs().ibv_dealloc_pd).ok()?;
            Some(Self { parent, _domain: domain })
        }
    }
}

impl Adapter {
    /// Opens the first active mlx5 port that `options` allow.
    ///
    /// # Errors
    /// With the reason why each device or port was passed over.
    pub fn open(options: &DeviceOptions) -> Result<Self, Error> {
        let mlx5 = Mlx5::get()?;
        let device = Device::open_where(options, &|device| {
            // SAFETY: the device is from a live list.
            let supported = unsafe { (mlx5.mlx5dv_is_supported)(device.as_ptr()) };
            supported.then_some(()).ok_or_else(|| "it is not an mlx5 adapter".to_owned())
        })?;
        // SAFETY: `Shared` drops the domain before the device.
        let domain = unsafe { ThreadDomain::new(&device) };
        Ok(Self(Rc::new(Shared { domain, doorbells: RefCell::default(), mlx5, device })))
    }

    /// The device, for its port, its health, and registering memory.
    pub fn device(&self) -> &Device {
        &self.0.device
    }

    /// The generation of DC that the adapter speaks. Two generations cannot talk to each other.
    pub fn dc_version(&self) -> u8 {
        // Connect-IB, ConnectX-4 and ConnectX-4 Lx, and their virtual functions.
        if (4113..=4118).contains(&self.device().limits().vendor_part_id) { 1 } else { 2 }
    }

    /// Allocates and registers `len` bytes.
    pub fn buffer(&self, len: usize, access: Access) -> Result<Buffer, Error> {
        Buffer::new(self.device(), len, access)
    }

    /// A queue that can hold at least `entries` completions.
    pub fn completion_queue(
        &self,
        entries: usize,
        size: CqeSize,
    ) -> Result<CompletionQueue, Error> {
        self.cq(entries, size, 0)
    }

    fn cq(&self, entries: usize, size: CqeSize, flags: u32) -> Result<CompletionQueue, Error> {
        let mut extra = dv::mlx5dv_cq_init_attr {
            comp_mask: dv::MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE,
            cqe_size: size as u16,
            ..Default::default()
        };
        // SAFETY: the context is an open mlx5 one.
        let cq = unsafe {
            Cq::new(self.device(), entries, |attr| {
                if flags != 0 {
                    (attr.comp_mask, attr.flags) = (sys::IBV_CQ_INIT_ATTR_MASK_FLAGS, flags);
                }
                (self.0.mlx5.mlx5dv_create_cq)(self.device().context(), attr, &mut extra)
            })
        }?;
        let mut raw = dv::mlx5dv_cq::default();
        self.expose(dv::MLX5DV_OBJ_CQ, |o| (o.cq_in, o.cq_out) = (cq.handle.as_ptr(), &mut raw))?;
        let (count, stride) = (raw.cqe_cnt as usize, raw.cqe_size as usize);
        // SAFETY: these are the ring and record of `cq`, which is new and is kept with them.
        let (ring, record, alarm) = unsafe {
            (CqRing::new(raw.buf, count, stride), Record::new(raw.dbrec), Alarm::new(&raw))
        };
        Ok(CompletionQueue { ring, consumed: 0, record, alarm, cq })
    }

    /// A receiver with at least `buffers` buffers posted, each of at least `len` bytes. It makes the
    /// next power of two above `buffers`, so one less than a power of two wastes nothing.
    pub fn receiver(&self, buffers: usize, len: usize, size: CqeSize) -> Result<Receiver, Error> {
        self.any_receiver(None, buffers, len, size)
    }

    /// As [`receiver`](Self::receiver), for the messages of every [`Xrc`] in `domain` that name its
    /// [route](Receiver::xrc_route). No other kind of queue can feed it. A request that names one which has been
    /// dropped fails its connection at both ends.
    pub fn xrc_receiver(
        &self,
        domain: &XrcDomain,
        buffers: usize,
        len: usize,
        size: CqeSize,
    ) -> Result<Receiver, Error> {
        self.any_receiver(Some(domain), buffers, len, size)
    }

    fn any_receiver(
        &self,
        domain: Option<&XrcDomain>,
        buffers: usize,
        len: usize,
        size: CqeSize,
    ) -> Result<Receiver, Error> {
        Error::check_range("the number of receive buffers", buffers, 1, MAX_RING - 1)?;
        Error::check_range("the length of a receive buffer", len, 1, 1 << 30)?;
        let (count, len) = ((buffers + 1).next_power_of_two(), len.next_multiple_of(64));
        // Every completion uses up a posted entry, so this queue cannot overflow and needs no record.
        let unchecked = sys::IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN;
        let CompletionQueue { ring, alarm, cq, .. } = self.cq(count - 1, size, unchecked)?;
        let srq =
            Srq::new(self.device(), buffers, domain.map(|domain| (domain.clone(), cq.clone())))?;
        let mut raw = dv::mlx5dv_srq { comp_mask: dv::MLX5DV_SRQ_MASK_SRQN, ..Default::default() };
        let (handle, stride) = (srq.handle.as_ptr(), size_of::<Entry>());
        self.expose(dv::MLX5DV_OBJ_SRQ, |o| (o.srq_in, o.srq_out) = (handle, &mut raw))?;
        Error::check_range(
            "the size of libmlx5's receive ring",
            raw.tail as usize + 1,
            count,
            MAX_RING,
        )?;
        Error::check_range("libmlx5's receive entry size", raw.stride as usize, stride, stride)?;

        let memory = self.buffer(count * len, Access::LOCAL_WRITE)?;
        // SAFETY: these are the ring and record of `srq`. The receiver keeps it and the buffers,
        // lends neither, and is the only way to attach a queue pair to either queue.
        let rings = unsafe {
            let buffer = |index: usize| memory.slice(index * len..(index + 1) * len);
            let posted = SrqRing::new(raw.buf.cast(), count, Record::new(raw.dbrec), buffer);
            ReceiveRings::new(ring, posted, memory.as_ptr(), len)
        };
        srq.keep(memory);
        Ok(Receiver {
            rings,
            alarm,
            srq,
            cq,
            xrc_route: domain.and_then(|_| XrcRoute::new(raw.srqn)),
        })
    }

    /// One end of a reliable connection, with a send ring of at least `blocks` 64-byte blocks.
    ///
    /// # Panics
    /// Here and for the other kinds of queue, if an argument is of another adapter.
    pub fn rc(
        &self,
        blocks: usize,
        completions: &CompletionQueue,
        receiver: &Receiver,
    ) -> Result<super::Rc, Error> {
        let extra = dv::mlx5dv_qp_init_attr::default();
        let parts = parts(&completions.cq, Some(receiver));
        self.send_queue(sys::IBV_QPT_RC, blocks, parts, extra, |qp| {
            Ok(kind::Connection(qp.new_rc_address()))
        })
    }

    /// One end of an XRC connection, whose peer can send to any receiver of `domain`.
    pub fn xrc(
        &self,
        blocks: usize,
        completions: &CompletionQueue,
        domain: &XrcDomain,
    ) -> Result<Xrc, Error> {
        let in_domain = QpParts::Domain(domain.clone(), self.device().clone());
        let target =
            self.qp(sys::IBV_QPT_XRC_RECV, Default::default(), in_domain, Default::default())?;
        let parts = parts(&completions.cq, None);
        let mut queue =
            self.send_queue(sys::IBV_QPT_XRC_SEND, blocks, parts, Default::default(), |qp| {
                Ok(kind::Extended(qp.new_rc_address(), target.number()))
            })?;
        queue.target = Some(Box::new(target));
        Ok(queue)
    }

    /// A datagram queue, ready for use, that accepts only senders who know the low 31 bits of `key`.
    pub fn ud(
        &self,
        blocks: usize,
        completions: &CompletionQueue,
        receiver: &Receiver,
        key: u32,
    ) -> Result<Ud, Error> {
        let extra = dv::mlx5dv_qp_init_attr {
            comp_mask: dv::MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS,
            create_flags: dv::MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE,
            ..Default::default()
        };
        // Keys with the top bit set are for privileged users.
        let key = key & 0x7fff_ffff;
        let parts = parts(&completions.cq, Some(receiver));
        self.send_queue(sys::IBV_QPT_UD, blocks, parts, extra, |qp| {
            qp.start_ud(key)?;
            let port = self.device().port().address;
            Ok(kind::Datagram(UdAddress { port, qp: qp.number(), key }))
        })
    }

    /// A DC initiator, ready for use.
    pub fn dci(
        &self,
        blocks: usize,
        completions: &CompletionQueue,
        retries: Retries,
    ) -> Result<Dci, Error> {
        let (parts, extra) = (parts(&completions.cq, None), dc(dv::MLX5DV_DCTYPE_DCI, 0));
        self.send_queue(sys::IBV_QPT_DRIVER, blocks, parts, extra, |qp| {
            qp.start_initiator(retries).map(|()| kind::Initiator(retries))
        })
    }

    /// A DC target, ready for use. Initiators that know `key` may send to it, and do what `access`
    /// allows. Making one is the way to learn whether the adapter has DC.
    pub fn dc_target(
        &self,
        receiver: &Receiver,
        key: u64,
        access: Access,
        retries: Retries,
    ) -> Result<DcTarget, Error> {
        let (parts, extra) = (parts(&receiver.cq, Some(receiver)), dc(dv::MLX5DV_DCTYPE_DCT, key));
        let qp = self.qp(sys::IBV_QPT_DRIVER, Default::default(), parts, extra)?;
        qp.start_target(access, retries)?;
        let address = DcAddress { port: self.device().port().address, target: qp.number(), key };
        Ok(DcTarget { address, _qp: qp })
    }

    /// The route for datagrams to `peer`. On RoCE this waits if its MAC address is not cached.
    pub fn ud_route(&self, peer: &UdAddress) -> Result<AddressVector, Error> {
        Ok(self.path(&peer.port)?.to_datagrams(peer))
    }

    /// The route for DC requests to `peer`. On RoCE this waits if its MAC address is not cached.
    pub fn dc_route(&self, peer: &DcAddress) -> Result<AddressVector, Error> {
        Ok(self.path(&peer.port)?.to_target(peer))
    }

    fn path(&self, port: &PortAddress) -> Result<AddressVector, Error> {
        let ah = AddressHandle::new(self.device(), port)?;
        let mut raw = dv::mlx5dv_ah::default();
        self.expose(dv::MLX5DV_OBJ_AH, |o| (o.ah_in, o.ah_out) = (ah.handle.as_ptr(), &mut raw))?;
        // SAFETY: the vector lies in `ah`. It refers to nothing, so the copy outlives the handle.
        Ok(AddressVector::new(unsafe { raw.av.read() }, Default::default(), 0))
    }

    fn send_queue<R: Route, K>(
        &self,
        qp_type: u32,
        blocks: usize,
        parts: QpParts,
        extra: dv::mlx5dv_qp_init_attr,
        start: impl FnOnce(&Qp) -> Result<K, Error>,
    ) -> Result<SendQueue<R, K>, Error> {
        Error::check_range("the size of a send ring", blocks, 16, MAX_RING)?;
        // libmlx5 sizes a ring for the longest request that it might itself post there.
        let blocks_per_request = if qp_type == sys::IBV_QPT_UD { 2 } else { 4 };
        let max_send_wr = blocks.div_ceil(blocks_per_request) as u32;
        let cap = sys::ibv_qp_cap { max_send_wr, max_send_sge: 1, ..Default::default() };
        let verbs = self.qp(qp_type, cap, parts, extra)?;
        let kind = start(&verbs)?;

        let mut raw = dv::mlx5dv_qp::default();
        let (handle, number) = (verbs.handle.as_ptr(), verbs.number());
        self.expose(dv::MLX5DV_OBJ_QP, |o| (o.qp_in, o.qp_out) = (handle, &mut raw))?;
        let capacity = raw.sq_wqe_cnt as usize;
        Error::check_range("the size of libmlx5's send ring", capacity, blocks, MAX_RING)?;
        let qp = Rc::new(DomainQp { verbs, _adapter: self.clone() });
        // SAFETY: these are the ring, record and register of `qp`, which the ring keeps.
        let ring = unsafe {
            let record = Record::new(raw.dbrec.add(dv::MLX5_SND_DBR));
            let doorbell = self.doorbell(raw.bf_reg, raw.bf_size as usize);
            SendRing::new(raw.sq_buf.cast(), capacity, number, record, doorbell, qp.clone())
        };
        Ok(SendQueue { ring, kind, qp, target: None })
    }

    fn qp(
        &self,
        qp_type: u32,
        cap: sys::ibv_qp_cap,
        parts: QpParts,
        mut extra: dv::mlx5dv_qp_init_attr,
    ) -> Result<Qp, Error> {
        let context = self.device().context();
        assert!(parts.device().context() == context, "a queue of another adapter");
        // SAFETY: the context is an open mlx5 one, and the queues are checked to be of it. A queue
        // pair that sends is wrapped in a `DomainQp`, which keeps the thread domain.
        unsafe {
            Qp::new(qp_type, cap, parts, |attr| {
                if let Some(domain) = self.0.domain.as_ref().filter(|_| cap.max_send_wr != 0) {
                    attr.pd = domain.parent.as_ptr();
                }
                (self.0.mlx5.mlx5dv_create_qp)(context, attr, &mut extra)
            })
        }
    }

    /// # Safety
    /// `register` and `size` must be as libmlx5 gave them for a queue pair of this adapter.
    unsafe fn doorbell(&self, register: *mut u8, size: usize) -> Rc<Doorbell> {
        let mut known = self.0.doorbells.borrow_mut();
        known.iter().find(|doorbell| doorbell.is_at(register)).cloned().unwrap_or_else(|| {
            // SAFETY: a register stays mapped as long as its context, which every ring keeps.
            let doorbell = Rc::new(unsafe { Doorbell::new(register, size) });
            known.push(doorbell.clone());
            doorbell
        })
    }

    /// Has libmlx5 describe the object of this adapter that `select` names.
    fn expose(&self, kind: u64, select: impl FnOnce(&mut dv::mlx5dv_obj)) -> Result<(), Error> {
        let mut objects = dv::mlx5dv_obj::default();
        select(&mut objects);
        // SAFETY: each caller names a live object of this kind, and a zeroed place for the answer.
        check("take over a ring", unsafe { (self.0.mlx5.mlx5dv_init_obj)(&mut objects, kind) })
    }
}

fn parts(send_cq: &Rc<Cq>, receiver: Option<&Receiver>) -> QpParts {
    QpParts::Queues {
        send_cq: send_cq.clone(),
        receive_cq: receiver.map_or(send_cq, |receiver| &receiver.cq).clone(),
        srq: receiver.map(|receiver| receiver.srq.clone()),
    }
}

fn dc(dc_type: u32, dct_access_key: u64) -> dv::mlx5dv_qp_init_attr {
    dv::mlx5dv_qp_init_attr {
        comp_mask: dv::MLX5DV_QP_INIT_ATTR_MASK_DC,
        dc_init_attr: dv::mlx5dv_dc_init_attr { dc_type, dct_access_key },
        ..Default::default()
    }
}
