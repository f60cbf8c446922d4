//! The bodies of `write` commands, as in the kernel's `ib_user_verbs.h` and `mlx5-abi.h`.
//!
//! A request starts after the address of its response. Trailing fields that the adapter neither
//! reads nor sets are left out of driver data, and runs of unused fields are merged.

use bytemuck::{Pod, Zeroable};

use crate::address::{Global, Path};

macro_rules! layouts {
    ($($name:ident { $($field:ident: $type:ty),* $(,)? })*) => {$(
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        #[repr(C)]
        pub struct $name { $(pub $field: $type),* }
    )*};
}

layouts! {
    Header { command: u32, in_words: u16, out_words: u16 }
    ExtendedHeader { response: u64, driver_in_words: u16, driver_out_words: u16, _reserved: u32 }

    ContextRequest { registers: u32, low_latency_registers: u32, flags: u32 }
    ContextResponse {
        qp_table_size: u32, register_size: u32, registers: u32, cache_line: u32,
        max_send_wqe: u16, max_receive_wqe: u16, max_send_blocks: u32, max_receives: u32,
        max_srq_receives: u32, ports: u16, _flow_flags: u16, _comp_mask: u32, response_length: u32,
        cqe_version: u8, driver_commands: u8, _inline_and_clock: [u8; 2], _clock_offset: u64,
        log_uar_size: u32, uars_per_page: u32, dynamic_registers: u32, _fill_key: u32,
    }
    DeviceResponse {
        firmware: u64, node_guid: [u8; 8], image_guid: [u8; 8], max_region: u64, page_sizes: u64,
        vendor: u32, part: u32, _hardware: u32, max_qp: u32, max_qp_wr: u32, capabilities: u32,
        max_sge: u32, max_read_sge: u32, max_cq: u32, max_cqe: u32, max_mr: u32, max_pd: u32,
        max_reads_in: u32, _ee_reads: u32, max_reads_total: u32, max_reads_out: u32,
        _ee_reads_out: u32, atomics: u32, _windows_and_multicast: [u32; 8], max_ah: u32,
        _fmr: [u32; 2], max_srq: u32, max_srq_wr: u32, max_srq_sge: u32, pkeys: u16,
        ack_delay: u8, ports: u8, _reserved: u32,
    }
    DeviceDriverResponse { _comp_mask: u32, response_length: u32, _offloads: [u32; 13], flags: u32 }
    PortResponse {
        capabilities: u32, max_message: u32, _counters: [u32; 2], gids: u32, pkeys: u16, lid: u16,
        sm_lid: u16, state: u8, max_mtu: u8, active_mtu: u8, _lmc: u8, virtual_lanes: u8,
        _sm_sl: u8, subnet_timeout: u8, _init_type: u8, width: u8, speed: u8, physical_state: u8,
        link_layer: u8, flags: u8, _reserved: u8,
    }

    RegisterRequest { start: u64, length: u64, base: u64, domain: u32, access: u32 }
    AddressRequest {
        _handle: u64, domain: u32, _reserved: u32, gid: [u8; 16], flow_label: u32, source_index: u8,
        hop_limit: u8, traffic_class: u8, _reserved_too: u8, _local: [u8; 5], is_global: u8,
        _port: [u8; 2],
    }

    CqRequest { handle: u64, entries: u32, _vector: u32, channel: i32, _comp_mask: u32 }
    CqDriverRequest { ring: u64, record: u64, entry_size: u32, compress: u8, _rest: [u8; 3] }
    SrqRequest { _handle: u64, domain: u32, max_wr: u32, max_sge: u32, _limit: u32 }
    XrcSrqRequest {
        _handle: u64, kind: u32, domain: u32, max_wr: u32, max_sge: u32, _limit_and_tags: [u32; 2],
        xrc_domain: u32, cq: u32,
    }
    SrqDriverRequest { ring: u64, record: u64, _flags: [u32; 2], user_index: u32, _reserved: u32 }
    QpRequest {
        handle: u64, domain: u32, send_cq: u32, receive_cq: u32, srq: u32, capacities: [u32; 5],
        signal_all: u8, kind: u8, has_srq: u8, _reserved: u8,
    }
    QpDriverRequest {
        ring: u64, record: u64, send_blocks: u32, receive_entries: u32, receive_shift: u32,
        flags: u32, user_index: u32, register: u32, dc_key: u64,
    }

    Destination {
        gid: [u8; 16], flow_label: u32, lid: u16, _reserved: u16, source_index: u8, hop_limit: u8,
        traffic_class: u8, service_level: u8, _path_bits_and_rate: [u8; 2], is_global: u8, port: u8,
    }
    ModifyRequest {
        destination: Destination, _alternate: Destination, qpn: u32, mask: u32, qkey: u32,
        receive_psn: u32, send_psn: u32, peer: u32, access: u32, pkey_index: u16,
        _alternate_pkey: u16, state: u8, current_state: u8, mtu: u8, _migration: [u8; 2],
        reads_out: u8, reads_in: u8, rnr_timer: u8, port: u8, timeout: u8, retries: u8,
        rnr_retries: u8, _rest: [u8; 4],
    }
    QueryQpResponse {
        destination: Destination, _alternate: Destination, capacities: [u32; 5], qkey: u32,
        receive_psn: u32, send_psn: u32, peer: u32, access: u32, _pkeys: [u16; 2], state: u8,
        current_state: u8, mtu: u8, _migration: [u8; 2], reads_out: u8, reads_in: u8,
        rnr_timer: u8, port: u8, timeout: u8, retries: u8, rnr_retries: u8, _rest: [u8; 8],
    }
}

impl From<Destination> for Path {
    fn from(to: Destination) -> Self {
        let Destination { source_index, flow_label, traffic_class, hop_limit, .. } = to;
        let global = Global {
            destination: to.gid.into(),
            source_index,
            flow_label,
            traffic_class,
            hop_limit,
        };
        Self {
            lid: to.lid,
            service_level: to.service_level,
            global: (to.is_global != 0).then_some(global),
        }
    }
}

impl From<Path> for Destination {
    fn from(Path { lid, service_level, global }: Path) -> Self {
        let local = Self { lid, service_level, port: 1, ..Self::default() };
        global.map_or(
            local,
            |Global { destination, source_index, flow_label, traffic_class, hop_limit }| Self {
                gid: destination.octets(),
                source_index,
                flow_label,
                traffic_class,
                hop_limit,
                is_global: 1,
                ..local
            },
        )
    }
}
