//! Commands about the device as a whole: its limits, its port, domains, regions and addresses.

use nix::errno::Errno;
use nix::unistd::{SysconfVar, sysconf};
use softnic_wire::{BUFFER, REGISTERS, Reply};

use super::abi::*;
use super::{Call, Outcome, require};
use crate::address::{GID_TABLE_LENGTH, Global, Path, mtu_code};
use crate::device::{Device, LOCAL_WRITE, REMOTE_ATOMIC, REMOTE_WRITE, Region};
use crate::events::{Channel, Event, borrow};
use crate::wqe::MAX_MESSAGE;
use crate::{FaultKind, Link, Rule};

pub const MAX_QUEUE: u32 = 1 << 15;
pub const MAX_CQ: u32 = 1 << 22;
pub const MAX_READS: u8 = 16;
pub const MAX_RECEIVE_WQE: u16 = 512;
const STATIC_REGISTERS: u32 = 16;
/// The static registers that libmlx5 locks, so that QPs may share them. The first has no BlueFlame.
const SHARED_REGISTERS: std::ops::Range<u32> = 1..12;
const DYNAMIC_REGISTERS: u32 = 512;
/// The `mmap` offset of the first dynamic page, in pages.
const DYNAMIC_PAGES: u32 = 6 << 8;

/// A doorbell register. Each UAR page has two.
#[derive(Clone, Copy)]
pub struct Register(u32);

impl Register {
    /// The static register for a QP outside any thread domain.
    pub fn shared(qpn: u32) -> Self {
        Self(SHARED_REGISTERS.start + qpn % SHARED_REGISTERS.len() as u32)
    }

    pub fn dynamic(index: u32) -> Option<Self> {
        (index < DYNAMIC_REGISTERS).then_some(Self(2 * DYNAMIC_PAGES + index))
    }

    /// libmlx5's number for a static register, which counts four to a page.
    pub fn library_index(self) -> u32 {
        self.0 / 2 * 4 + self.0 % 2
    }

    /// Its page's offset in the file of pages.
    pub fn page(self) -> u64 {
        let size = sysconf(SysconfVar::PAGE_SIZE).ok().flatten().unwrap_or(4096);
        u64::from(self.0 / 2) * size as u64
    }

    /// Its own offset. Without BlueFlame, a page's registers coincide.
    pub fn offset(self, blueflame: bool) -> u64 {
        self.page() + (REGISTERS + usize::from(blueflame && self.0 % 2 == 1) * 2 * BUFFER) as u64
    }
}

/// The size of a file that holds every UAR page.
pub fn pages_size() -> u64 {
    Register(2 * DYNAMIC_PAGES + DYNAMIC_REGISTERS).page()
}

fn channel(call: &Call, fd: i32, event_size: usize) -> Result<Channel, Errno> {
    let pipe = borrow(call.owner.memory, fd).map_err(|_| Errno::EMFILE)?;
    Ok(Channel { pipe, event_size })
}

impl Device {
    pub(super) fn get_context(&mut self, call: &Call) -> Outcome {
        // The only flag asks for DEVX. When it is refused, libmlx5 asks again without it.
        require(call.driver::<(), ContextRequest>().flags == 0, Errno::EOPNOTSUPP)?;
        let Some(fd) = call.pipe else { return Ok(Reply::NeedPipe) };
        self.context(call)?.events = Some(channel(call, fd, Event::SIZE)?);
        let driver = ContextResponse {
            qp_table_size: 1 << 18,
            register_size: if self.options.no_blueflame { 0 } else { 2 * BUFFER as u32 },
            registers: STATIC_REGISTERS,
            cache_line: 64,
            max_send_wqe: 1024,
            max_receive_wqe: MAX_RECEIVE_WQE,
            max_send_blocks: MAX_QUEUE,
            max_receives: MAX_QUEUE,
            max_srq_receives: MAX_QUEUE - 1,
            ports: 1,
            response_length: size_of::<ContextResponse>() as u32,
            cqe_version: 1,
            // QUERY_DEVICE and CREATE_AH have driver data.
            driver_commands: 3,
            log_uar_size: 12,
            uars_per_page: 1,
            dynamic_registers: DYNAMIC_REGISTERS,
            ..Default::default()
        };
        let completion_vectors = 1;
        call.respond([fd, completion_vectors], driver)
    }

    pub(super) fn create_channel(&mut self, call: &Call) -> Outcome {
        let Some(fd) = call.pipe else { return Ok(Reply::NeedPipe) };
        self.context(call)?.channels.insert(fd, channel(call, fd, size_of::<u64>())?);
        call.respond(fd, ())
    }

    pub(super) fn query_device(&mut self, call: &Call) -> Outcome {
        const PORT_EVENTS_IMAGE_GUID_AND_RNR: u32 = 7 << 10;
        const XRC: u32 = 1 << 20;
        const SCATTER_TO_CQE_ON_DCT: u32 = 1 << 3;
        let guid = call.owner.host.guid();
        let core = DeviceResponse {
            firmware: 16 << 32 | 35 << 16 | 1012,
            node_guid: guid,
            image_guid: guid,
            max_region: u64::MAX,
            page_sizes: !0xfff,
            vendor: 0x02c9,
            part: 0x1017,
            max_qp: 1 << 18,
            max_qp_wr: MAX_QUEUE,
            capabilities: PORT_EVENTS_IMAGE_GUID_AND_RNR
                | if self.options.no_xrc { 0 } else { XRC },
            max_sge: 30,
            max_read_sge: 30,
            max_cq: 1 << 24,
            max_cqe: MAX_CQ - 1,
            max_mr: 1 << 24,
            max_pd: 1 << 23,
            max_reads_in: MAX_READS.into(),
            max_reads_total: u32::from(MAX_READS) << 18,
            max_reads_out: MAX_READS.into(),
            atomics: 1,
            max_ah: i32::MAX as u32,
            max_srq: 1 << 23,
            max_srq_wr: MAX_QUEUE - 1,
            max_srq_sge: 31,
            pkeys: 1,
            ack_delay: 16,
            ports: 1,
            ..Default::default()
        };
        let response_length = size_of::<DeviceDriverResponse>() as u32;
        call.respond(
            core,
            DeviceDriverResponse {
                response_length,
                flags: SCATTER_TO_CQE_ON_DCT,
                ..Default::default()
            },
        )
    }

    pub(super) fn query_port(&mut self, call: &Call) -> Outcome {
        const IP_BASED_GIDS: u32 = 1 << 26;
        const GRH_REQUIRED: u8 = 1;
        require(call.core::<u8>() == 1, Errno::EINVAL)?;
        let (link, host) = (self.options.link, call.owner.host);
        let (state, physical_state) = if self.port_is_up(host) { (4, 5) } else { (1, 2) };
        let port = PortResponse {
            max_message: MAX_MESSAGE as u32,
            gids: GID_TABLE_LENGTH.into(),
            pkeys: 1,
            state,
            physical_state,
            max_mtu: 5,
            active_mtu: mtu_code(link),
            virtual_lanes: 3,
            // Four lanes of 25 Gb/s.
            width: 2,
            speed: 32,
            ..Default::default()
        };
        let port = match link {
            Link::InfiniBand => PortResponse {
                link_layer: 1,
                lid: host.lid(),
                sm_lid: 1,
                subnet_timeout: 18,
                ..port
            },
            Link::Roce => PortResponse {
                link_layer: 2,
                capabilities: IP_BASED_GIDS,
                flags: GRH_REQUIRED,
                ..port
            },
        };
        call.respond(port, ())
    }

    pub(super) fn allocate_domain(&mut self, call: &Call) -> Outcome {
        let domain = self.new_number();
        self.context(call)?.domains.insert(domain);
        call.respond(domain, domain)
    }

    pub(super) fn free_domain(&mut self, call: &Call) -> Outcome {
        let domain = call.core();
        self.check_domain(call, domain)?;
        let used = self.regions.any_in(domain)
            || self.qps.values().any(|qp| qp.domain == domain)
            || self.srqs.values().any(|srq| srq.domain == domain);
        require(!used, Errno::EBUSY)?;
        self.context(call)?.domains.remove(&domain);
        Ok(Reply::Done)
    }

    pub(super) fn register(&mut self, call: &Call) -> Outcome {
        const ON_DEMAND: u32 = 1 << 6;
        let RegisterRequest { start, length, base, domain, access } = call.core();
        let (owner, writable) = (call.owner, access & LOCAL_WRITE != 0);
        self.check_domain(call, domain)?;
        require(access & ON_DEMAND == 0, Errno::EOPNOTSUPP)?;
        require(writable || access & (REMOTE_WRITE | REMOTE_ATOMIC) == 0, Errno::EINVAL)?;
        let end = start.checked_add(length).filter(|_| length > 0).ok_or(Errno::EINVAL)?;
        require(owner.memory.is_mapped(start, end, writable), Errno::EFAULT)?;
        require(self.roll(owner, FaultKind::FailedRegistration).is_none(), Errno::ENOMEM)?;
        if let Some(limit) = self.options.memlock.then(|| owner.memory.lock_limit()).flatten() {
            require(self.regions.bytes_of(owner.memory) + length <= limit, Errno::ENOMEM)?;
        }
        let key = self.regions.insert(Region { owner, domain, base, start, length, access });
        self.log.trace(
            owner.memory,
            format_args!("register {start:#x}+{length} key={key:#x} access={access:#x}"),
        );
        call.respond([key; 3], ())
    }

    pub(super) fn deregister(&mut self, call: &Call) -> Outcome {
        let key = call.core();
        self.regions.remove(call.owner, key).ok_or(Errno::EINVAL)?;
        self.log.trace(call.owner.memory, format_args!("deregister key={key:#x}"));
        Ok(Reply::Done)
    }

    /// Only RoCE has this command, which finds the MAC that goes with a GID.
    pub(super) fn create_address(&mut self, call: &Call) -> Outcome {
        let AddressRequest {
            domain,
            gid,
            flow_label,
            source_index,
            hop_limit,
            traffic_class,
            is_global,
            ..
        } = call.core();
        self.check_domain(call, domain)?;
        let global =
            Global { destination: gid.into(), source_index, flow_label, traffic_class, hop_limit };
        let path = Path { global: (is_global != 0).then_some(global), ..Path::default() };
        self.check_path(call, path)?;
        let host =
            path.destination(self.options.link, call.owner.host).ok_or(Errno::EHOSTUNREACH)?;
        let mut driver = [0; 16];
        driver[..4].copy_from_slice(&10u32.to_ne_bytes());
        driver[4..10].copy_from_slice(&host.mac());
        call.respond(self.new_number(), driver)
    }

    pub(super) fn check_path(&mut self, call: &Call, path: Path) -> Result<(), Errno> {
        path.source(self.options.link, call.owner.host).map(drop).map_err(|why| {
            self.log.violate(call.owner.memory, Rule::Address, why);
            Errno::EINVAL
        })
    }
}
