//! The structs and constants of `infiniband/verbs.h` that are in use.

use std::ffi::{c_char, c_int, c_void};
use std::mem::offset_of;

/// `union ibv_gid`, which its 64-bit view aligns.
#[repr(C, align(8))]
#[derive(Clone, Copy, Default)]
pub struct ibv_gid {
    pub raw: [u8; 16],
}

crate::abi! {
    const IBV_PORT_ACTIVE: u32 = 4;
    const IBV_MTU_256: u32 = 1;
    const IBV_MTU_4096: u32 = 5;
    const IBV_ATOMIC_NONE: u32 = 0;
    const IBV_LINK_LAYER_ETHERNET: u8 = 2;
    const IBV_QPF_GRH_REQUIRED: u8 = 1;

    const IBV_ACCESS_LOCAL_WRITE: u32 = 1;
    const IBV_ACCESS_REMOTE_WRITE: u32 = 2;
    const IBV_ACCESS_REMOTE_READ: u32 = 4;
    const IBV_ACCESS_REMOTE_ATOMIC: u32 = 8;

    const IBV_EVENT_CQ_ERR: u32 = 0;
    const IBV_EVENT_DEVICE_FATAL: u32 = 8;
    const IBV_EVENT_SRQ_ERR: u32 = 14;
    const IBV_EVENT_QP_LAST_WQE_REACHED: u32 = 16;

    const IBV_CQ_INIT_ATTR_MASK_FLAGS: u32 = 1;
    const IBV_CREATE_CQ_ATTR_IGNORE_OVERRUN: u32 = 2;

    const IBV_XRCD_INIT_ATTR_FD: u32 = 1;
    const IBV_XRCD_INIT_ATTR_OFLAGS: u32 = 2;
    const IBV_SRQT_XRC: u32 = 1;
    const IBV_SRQ_INIT_ATTR_TYPE: u32 = 1;
    const IBV_SRQ_INIT_ATTR_PD: u32 = 2;
    const IBV_SRQ_INIT_ATTR_XRCD: u32 = 4;
    const IBV_SRQ_INIT_ATTR_CQ: u32 = 8;

    const IBV_WR_RDMA_WRITE: u32 = 0;

    const IBV_WR_SEND_WITH_IMM: u32 = 3;
    const IBV_WR_RDMA_READ: u32 = 4;
    const IBV_SEND_SIGNALED: u32 = 2;
    const IBV_SEND_INLINE: u32 = 8;
    const IBV_WC_RECV: u32 = 128;
    const IBV_WC_WITH_IMM: u32 = 2;
    const IBV_WC_SUCCESS: u32 = 0;
    const IBV_WC_RETRY_EXC_ERR: u32 = 12;
    const IBV_WC_RNR_RETRY_EXC_ERR: u32 = 13;
    const IBV_WC_REM_ABORT_ERR: u32 = 16;

    const IBV_QPT_RC: u32 = 2;
    const IBV_QPT_UD: u32 = 4;
    const IBV_QPT_XRC_SEND: u32 = 9;
    const IBV_QPT_XRC_RECV: u32 = 10;
    const IBV_QPT_DRIVER: u32 = 0xff;
    const IBV_QP_INIT_ATTR_PD: u32 = 1;
    const IBV_QP_INIT_ATTR_XRCD: u32 = 2;
    const IBV_QPS_RESET: u32 = 0;
    const IBV_QPS_INIT: u32 = 1;
    const IBV_QPS_RTR: u32 = 2;
    const IBV_QPS_RTS: u32 = 3;
    const IBV_QPS_ERR: u32 = 6;

    const IBV_QP_STATE: u32 = 1;
    const IBV_QP_ACCESS_FLAGS: u32 = 1 << 3;
    const IBV_QP_PKEY_INDEX: u32 = 1 << 4;
    const IBV_QP_PORT: u32 = 1 << 5;
    const IBV_QP_QKEY: u32 = 1 << 6;
    const IBV_QP_AV: u32 = 1 << 7;
    const IBV_QP_PATH_MTU: u32 = 1 << 8;
    const IBV_QP_TIMEOUT: u32 = 1 << 9;
    const IBV_QP_RETRY_CNT: u32 = 1 << 10;
    const IBV_QP_RNR_RETRY: u32 = 1 << 11;
    const IBV_QP_RQ_PSN: u32 = 1 << 12;
    const IBV_QP_MAX_QP_RD_ATOMIC: u32 = 1 << 13;
    const IBV_QP_MIN_RNR_TIMER: u32 = 1 << 15;
    const IBV_QP_SQ_PSN: u32 = 1 << 16;
    const IBV_QP_MAX_DEST_RD_ATOMIC: u32 = 1 << 17;
    const IBV_QP_DEST_QPN: u32 = 1 << 20;

    // Where the inline calls lie in a context's `ops`, in words.
    const OP_POLL_CQ as "offsetof(struct ibv_context_ops, poll_cq) / 8": usize = 11;
    const OP_REQ_NOTIFY_CQ as "offsetof(struct ibv_context_ops, req_notify_cq) / 8": usize = 12;
    const OP_POST_SRQ_RECV as "offsetof(struct ibv_context_ops, post_srq_recv) / 8": usize = 20;
    const OP_POST_SEND as "offsetof(struct ibv_context_ops, post_send) / 8": usize = 25;

    // A datagram's fields overlay those of a read or write.
    const UD_PATH_AT as "offsetof(struct ibv_send_wr, wr.ud.ah)": usize = offset_of!(ibv_send_wr, target);
    const UD_QP_AT as "offsetof(struct ibv_send_wr, wr.ud.remote_qpn)": usize = offset_of!(ibv_send_wr, key);

    // How far before an `ibv_context` the fields of its `verbs_context` lie.
    const BEHIND_SZ
        as "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, sz)":
        usize = 8;
    const BEHIND_CLOSE_XRCD
        as "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, close_xrcd)":
        usize = 24;
    const BEHIND_OPEN_XRCD
        as "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, open_xrcd)":
        usize = 32;
    const BEHIND_CREATE_SRQ_EX
        as "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, create_srq_ex)":
        usize = 40;
    const BEHIND_ALLOC_TD
        as "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, alloc_td)":
        usize = 192;
    const BEHIND_DEALLOC_TD
        as "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, dealloc_td)":
        usize = 200;
    const BEHIND_ALLOC_PARENT_DOMAIN
        as "offsetof(struct verbs_context, context) - offsetof(struct verbs_context, alloc_parent_domain)":
        usize = 208;
    ---
    whole struct ibv_device {
        _ops: [usize; 2],
        node_type: c_int,
        transport_type: c_int,
        name: [c_char; 64],
        dev_name: [c_char; 64],
        dev_path: [c_char; 256],
        ibdev_path: [c_char; 256],
    }
    whole struct ibv_context {
        device: *mut ibv_device,
        ops: [usize; 32],
        cmd_fd: c_int,
        async_fd: c_int,
        num_comp_vectors: c_int,
        mutex: libc::pthread_mutex_t,
        abi_compat: *mut c_void,
    }
    whole struct ibv_device_attr {
        fw_ver: [c_char; 64],
        node_guid: u64,
        sys_image_guid: u64,
        max_mr_size: u64,
        page_size_cap: u64,
        vendor_id: u32,
        vendor_part_id: u32,
        hw_ver: u32,
        max_qp: u32,
        max_qp_wr: u32,
        device_cap_flags: u32,
        max_sge: u32,
        max_sge_rd: u32,
        max_cq: u32,
        max_cqe: u32,
        max_mr: u32,
        max_pd: u32,
        max_qp_rd_atom: u32,
        max_ee_rd_atom: u32,
        max_res_rd_atom: u32,
        max_qp_init_rd_atom: u32,
        max_ee_init_rd_atom: u32,
        atomic_cap: u32,
        max_ee: u32,
        max_rdd: u32,
        max_mw: u32,
        max_raw_ipv6_qp: u32,
        max_raw_ethy_qp: u32,
        max_mcast_grp: u32,
        max_mcast_qp_attach: u32,
        max_total_mcast_qp_attach: u32,
        max_ah: u32,
        max_fmr: u32,
        max_map_per_fmr: u32,
        max_srq: u32,
        max_srq_wr: u32,
        max_srq_sge: u32,
        max_pkeys: u16,
        local_ca_ack_delay: u8,
        phys_port_cnt: u8,
    }
    // The exported `ibv_query_port` fills only this much, whatever the release.
    prefix struct ibv_port_attr {
        state: u32,
        max_mtu: u32,
        active_mtu: u32,
        gid_tbl_len: u32,
        port_cap_flags: u32,
        max_msg_sz: u32,
        bad_pkey_cntr: u32,
        qkey_viol_cntr: u32,
        pkey_tbl_len: u16,
        lid: u16,
        sm_lid: u16,
        lmc: u8,
        max_vl_num: u8,
        sm_sl: u8,
        subnet_timeout: u8,
        init_type_reply: u8,
        active_width: u8,
        active_speed: u8,
        phys_state: u8,
        link_layer: u8,
        flags: u8,
    }
    whole struct ibv_async_event {
        element: *mut c_void,
        event_type: u32,
    }
    prefix struct ibv_comp_channel { context: *mut ibv_context, fd: c_int }
    prefix struct ibv_pd { context: *mut ibv_context }
    prefix struct ibv_td { context: *mut ibv_context }
    prefix struct ibv_cq { context: *mut ibv_context }
    prefix struct ibv_srq { context: *mut ibv_context }
    prefix struct ibv_ah { context: *mut ibv_context }
    prefix struct ibv_td_init_attr { comp_mask: u32 }
    prefix struct ibv_parent_domain_init_attr {
        pd: *mut ibv_pd,
        td: *mut ibv_td,
        comp_mask: u32,
    }
    whole struct ibv_mr {
        context: *mut ibv_context,
        pd: *mut ibv_pd,
        addr: *mut c_void,
        length: usize,
        handle: u32,
        lkey: u32,
        rkey: u32,
    }
    whole struct ibv_global_route {
        dgid: ibv_gid,
        flow_label: u32,
        sgid_index: u8,
        hop_limit: u8,
        traffic_class: u8,
    }
    whole struct ibv_ah_attr {
        grh: ibv_global_route,
        dlid: u16,
        sl: u8,
        src_path_bits: u8,
        static_rate: u8,
        is_global: u8,
        port_num: u8,
    }
    prefix struct ibv_cq_init_attr_ex {
        cqe: u32,
        cq_context: *mut c_void,
        channel: *mut ibv_comp_channel,
        comp_vector: u32,
        wc_flags: u64,
        comp_mask: u32,
        flags: u32,
        parent_domain: *mut ibv_pd,
    }
    whole struct ibv_srq_init_attr {
        srq_context: *mut c_void,
        max_wr as "attr.max_wr": u32,
        max_sge as "attr.max_sge": u32,
        srq_limit as "attr.srq_limit": u32,
    }
    prefix struct ibv_xrcd { context: *mut ibv_context }
    prefix struct ibv_xrcd_init_attr { comp_mask: u32, fd: c_int, oflags: c_int }
    prefix struct ibv_srq_init_attr_ex {
        srq_context: *mut c_void,
        max_wr as "attr.max_wr": u32,
        max_sge as "attr.max_sge": u32,
        srq_limit as "attr.srq_limit": u32,
        comp_mask: u32,
        srq_type: u32,
        pd: *mut ibv_pd,
        xrcd: *mut ibv_xrcd,
        cq: *mut ibv_cq,
        tm_cap: [u32; 2],
    }
    whole struct ibv_qp_cap {
        max_send_wr: u32,
        max_recv_wr: u32,
        max_send_sge: u32,
        max_recv_sge: u32,
        max_inline_data: u32,
    }
    prefix struct ibv_qp_init_attr_ex {
        qp_context: *mut c_void,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        cap: ibv_qp_cap,
        qp_type: u32,
        sq_sig_all: c_int,
        comp_mask: u32,
        pd: *mut ibv_pd,
        xrcd: *mut ibv_xrcd,
        create_flags: u32,
        max_tso_header: u16,
        rwq_ind_tbl: *mut c_void,
        rx_hash_conf: [u64; 3],
        source_qpn: u32,
        send_ops_flags: u64,
    }
    prefix struct ibv_qp {
        context: *mut ibv_context,
        qp_context: *mut c_void,
        pd: *mut ibv_pd,
        send_cq: *mut ibv_cq,
        recv_cq: *mut ibv_cq,
        srq: *mut ibv_srq,
        handle: u32,
        qp_num: u32,
    }
    whole struct ibv_qp_attr {
        qp_state: u32,
        cur_qp_state: u32,
        path_mtu: u32,
        path_mig_state: u32,
        qkey: u32,
        rq_psn: u32,
        sq_psn: u32,
        dest_qp_num: u32,
        qp_access_flags: u32,
        cap: ibv_qp_cap,
        ah_attr: ibv_ah_attr,
        alt_ah_attr: ibv_ah_attr,
        pkey_index: u16,
        alt_pkey_index: u16,
        en_sqd_async_notify: u8,
        sq_draining: u8,
        max_rd_atomic: u8,
        max_dest_rd_atomic: u8,
        min_rnr_timer: u8,
        port_num: u8,
        timeout: u8,
        retry_cnt: u8,
        rnr_retry: u8,
        alt_port_num: u8,
        alt_timeout: u8,
        rate_limit: u32,
    }
    whole struct ibv_sge { addr: u64, length: u32, lkey: u32 }
    whole struct ibv_recv_wr { wr_id: u64, next: *mut ibv_recv_wr, sg_list: *mut ibv_sge, num_sge: u32 }
    whole struct ibv_send_wr {
        wr_id: u64,
        next: *mut ibv_send_wr,
        sg_list: *mut ibv_sge,
        num_sge: u32,
        opcode: u32,
        send_flags: u32,
        imm_data: u32,
        target as "wr.rdma.remote_addr": u64,
        key as "wr.rdma.rkey": u32,
        qkey as "wr.ud.remote_qkey": u32,
        ; [u64; 9]
    }
    whole struct ibv_wc {
        wr_id: u64,
        status: u32,
        opcode: u32,
        vendor_err: u32,
        byte_len: u32,
        imm_data: u32,
        qp_num: u32,
        src_qp: u32,
        wc_flags: u32,
        pkey_index: u16,
        slid: u16,
        sl: u8,
        dlid_path_bits: u8,
    }
}
