//! The structs and constants of `infiniband/mlx5dv.h` that are in use.
//!
//! In the ring formats, from `mlx5_wqe_ctrl_seg` on, every field is big-endian.

use std::ffi::c_void;

use drainline_rdma_core_sys::{abi, ibv_ah, ibv_cq, ibv_qp, ibv_srq};

abi! {
    const MLX5DV_OBJ_QP: u64 = 1;
    const MLX5DV_OBJ_CQ: u64 = 2;
    const MLX5DV_OBJ_SRQ: u64 = 4;
    const MLX5DV_OBJ_AH: u64 = 32;
    const MLX5DV_SRQ_MASK_SRQN: u64 = 1;
    const MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE: u64 = 4;
    const MLX5DV_QP_INIT_ATTR_MASK_QP_CREATE_FLAGS: u64 = 1;
    const MLX5DV_QP_INIT_ATTR_MASK_DC: u64 = 2;
    const MLX5DV_QP_CREATE_DISABLE_SCATTER_TO_CQE: u32 = 8;
    const MLX5DV_DCTYPE_DCT: u32 = 1;
    const MLX5DV_DCTYPE_DCI: u32 = 2;

    const MLX5_SND_DBR: usize = 1;
    const MLX5_CQ_DOORBELL: usize = 0x20;
    const MLX5_SEND_WQE_BB: usize = 64;
    const MLX5_INLINE_SEG: u32 = 0x8000_0000;
    const MLX5_EXTENDED_UD_AV: u32 = 0x8000_0000;
    const MLX5_WQE_CTRL_CQ_UPDATE: u8 = 0x08;
    const MLX5_WQE_CTRL_FENCE: u8 = 0x80;
    const MLX5_OPCODE_NOP: u8 = 0x00;
    const MLX5_OPCODE_RDMA_WRITE: u8 = 0x08;
    const MLX5_OPCODE_RDMA_WRITE_IMM: u8 = 0x09;
    const MLX5_OPCODE_SEND: u8 = 0x0a;
    const MLX5_OPCODE_SEND_IMM: u8 = 0x0b;
    const MLX5_OPCODE_RDMA_READ: u8 = 0x10;
    const MLX5_OPCODE_ATOMIC_CS: u8 = 0x11;
    const MLX5_OPCODE_ATOMIC_FA: u8 = 0x12;

    const MLX5_INLINE_SCATTER_32: u8 = 4;
    const MLX5_INLINE_SCATTER_64: u8 = 8;
    const MLX5_CQE_OWNER_MASK: u8 = 1;
    const MLX5_CQE_REQ: u8 = 0;
    const MLX5_CQE_RESP_WR_IMM: u8 = 1;
    const MLX5_CQE_RESP_SEND: u8 = 2;
    const MLX5_CQE_RESP_SEND_IMM: u8 = 3;
    const MLX5_CQE_REQ_ERR: u8 = 13;
    const MLX5_CQE_RESP_ERR: u8 = 14;
    const MLX5_CQE_INVALID: u8 = 15;

    const MLX5_CQE_SYNDROME_LOCAL_LENGTH_ERR: u8 = 0x01;
    const MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR: u8 = 0x02;
    const MLX5_CQE_SYNDROME_LOCAL_PROT_ERR: u8 = 0x04;
    const MLX5_CQE_SYNDROME_WR_FLUSH_ERR: u8 = 0x05;
    const MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR: u8 = 0x12;
    const MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR: u8 = 0x13;
    const MLX5_CQE_SYNDROME_REMOTE_OP_ERR: u8 = 0x14;
    const MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR: u8 = 0x15;
    const MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR: u8 = 0x16;
    const MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR: u8 = 0x22;
    ---
    prefix struct mlx5dv_cq_init_attr {
        comp_mask: u64,
        cqe_comp_res_format: u8,
        flags: u32,
        cqe_size: u16,
    }
    prefix struct mlx5dv_qp_init_attr {
        comp_mask: u64,
        create_flags: u32,
        dc_init_attr: mlx5dv_dc_init_attr,
        send_ops_flags: u64,
    }
    whole struct mlx5dv_dc_init_attr {
        dc_type: u32,
        dct_access_key: u64,
    }
    prefix struct mlx5dv_qp {
        dbrec: *mut u32,
        sq_buf as "sq.buf": *mut u8,
        sq_wqe_cnt as "sq.wqe_cnt": u32,
        sq_stride as "sq.stride": u32,
        rq_buf as "rq.buf": *mut u8,
        rq_wqe_cnt as "rq.wqe_cnt": u32,
        rq_stride as "rq.stride": u32,
        bf_reg as "bf.reg": *mut u8,
        bf_size as "bf.size": u32,
        comp_mask: u64,
    }
    prefix struct mlx5dv_cq {
        buf: *mut u8,
        dbrec: *mut u32,
        cqe_cnt: u32,
        cqe_size: u32,
        cq_uar: *mut c_void,
        cqn: u32,
        comp_mask: u64,
    }
    prefix struct mlx5dv_srq {
        buf: *mut u8,
        dbrec: *mut u32,
        stride: u32,
        head: u32,
        tail: u32,
        comp_mask: u64,
        srqn: u32,
    }
    prefix struct mlx5dv_ah {
        av: *mut mlx5_wqe_av,
        comp_mask: u64,
    }
    prefix struct mlx5dv_obj {
        qp_in as "qp.in": *mut ibv_qp,
        qp_out as "qp.out": *mut mlx5dv_qp,
        cq_in as "cq.in": *mut ibv_cq,
        cq_out as "cq.out": *mut mlx5dv_cq,
        srq_in as "srq.in": *mut ibv_srq,
        srq_out as "srq.out": *mut mlx5dv_srq,
        rwq: [usize; 2],
        dm: [usize; 2],
        ah_in as "ah.in": *mut ibv_ah,
        ah_out as "ah.out": *mut mlx5dv_ah,
    }

    whole struct mlx5_wqe_ctrl_seg {
        opmod_idx_opcode: u32,
        qpn_ds: u32,
        signature: u8,
        dci_stream_channel_id: [u8; 2],
        fm_ce_se: u8,
        imm: u32,
    }
    whole struct mlx5_wqe_av {
        key: u64,
        dqp_dct: u32,
        stat_rate_sl: u8,
        fl_mlid: u8,
        rlid: u16,
        reserved0: [u8; 4],
        rmac: [u8; 6],
        tclass: u8,
        hop_limit: u8,
        grh_gid_fl: u32,
        rgid: [u8; 16],
    }
    whole struct mlx5_wqe_raddr_seg { raddr: u64, rkey: u32, reserved: u32 }
    whole struct mlx5_wqe_atomic_seg { swap_add: u64, compare: u64 }
    whole struct mlx5_wqe_data_seg { byte_count: u32, lkey: u32, addr: u64 }
    whole struct mlx5_wqe_inl_data_seg { byte_count: u32 }
    whole struct mlx5_wqe_srq_next_seg {
        rsvd0: [u8; 2],
        next_wqe_index: u16,
        signature: u8,
        rsvd1: [u8; 11],
    }
    whole struct mlx5_cqe64 {
        rsvd0: [u8; 2],
        wqe_id: u16,
        rsvd4: [u8; 13],
        ml_path: u8,
        rsvd20: [u8; 4],
        slid: u16,
        flags_rqpn: u32,
        hds_ip_ext: u8,
        l4_hdr_type_etc: u8,
        vlan_info: u16,
        srqn_uidx: u32,
        imm_inval_pkey: u32,
        app: u8,
        app_op: u8,
        app_info: u16,
        byte_cnt: u32,
        timestamp: u64,
        sop_drop_qpn: u32,
        wqe_counter: u16,
        signature: u8,
        op_own: u8,
    }
    whole struct mlx5_err_cqe {
        rsvd0: [u8; 32],
        srqn: u32,
        rsvd1: [u8; 18],
        vendor_err_synd: u8,
        syndrome: u8,
        s_wqe_opcode_qpn: u32,
        wqe_counter: u16,
        signature: u8,
        op_own: u8,
    }
}
