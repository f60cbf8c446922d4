/* Each scenario breaks one rule, and checks that the adapter answers as hardware would. */
#include "rig.h"

static void open_raw(void)
{
    open_pair();
    take_rings();
}

static void refused(union wqe wqe, int syndrome)
{
    post_raw(wqe, 1);
    CHECK(next_syndrome() == syndrome);
}

SCENARIO(wrong_block_counter)
{
    open_raw();
    union wqe wqe = next_nop();
    wqe.bytes[1] = 0xff;
    refused(wqe, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR);
}

SCENARIO(srq_link_outside_the_ring)
{
    struct mlx5dv_srq ring = {};
    open_device();
    rnr_retry = 0;
    make_pair(IBV_QPT_RC, make_srq());
    CHECK(!mlx5dv_init_obj(&(struct mlx5dv_obj){.srq = {b->srq, &ring}}, MLX5DV_OBJ_SRQ));
    post_receive(b, span(sink, 8));
    post_receive(b, span(sink, 8));
    ((struct mlx5_wqe_srq_next_seg *)ring.buf)->next_wqe_index = htobe16(0x7000);
    post_send(a, 8);
    expect(send_cq, IBV_WC_SUCCESS);
    post_send(a, 8);
    expect(send_cq, IBV_WC_RNR_RETRY_EXC_ERR);
}

SCENARIO(too_few_segments)
{
    open_raw();
    refused(next_wqe(MLX5_OPCODE_RDMA_WRITE, 1, 0), MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR);
}

SCENARIO(inline_data_beyond_the_segments)
{
    open_raw();
    union wqe wqe = next_wqe(MLX5_OPCODE_SEND, 2, 0);
    wqe.data.byte_count = htobe32(MLX5_INLINE_SEG | 13);
    refused(wqe, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR);
}

SCENARIO(unknown_opcode)
{
    open_raw();
    refused(next_wqe(0x77, 1, 0), MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR);
}

SCENARIO(short_address_vector)
{
    open_device();
    make_pair(IBV_QPT_UD, NULL);
    take_rings();
    union wqe wqe = next_wqe(MLX5_OPCODE_SEND, 4, 0);
    memset(&wqe.data, 0, sizeof(wqe.data));
    refused(wqe, MLX5_CQE_SYNDROME_LOCAL_QP_OP_ERR);
}

SCENARIO(path_from_an_empty_gid_entry)
{
    open_device();
    a = make_qp(IBV_QPT_RC, NULL);
    bring_up(a, IBV_QPS_INIT, here, 0);
    here.is_global = 1;
    here.grh.sgid_index = 2;
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR, .ah_attr = here, .path_mtu = IBV_MTU_1024};
    CHECK(ibv_modify_qp(a, &attr, 0x129181) == EINVAL);
}

SCENARIO(message_longer_than_its_receive)
{
    open_pair();
    post_receive(b, span(sink, 99));
    post_send(a, 100);
    expect(send_cq, IBV_WC_REM_INV_REQ_ERR);
    expect(recv_cq, IBV_WC_LOC_LEN_ERR);
    CHECK(sink[99] == 0);
}

SCENARIO(datagram_longer_than_the_mtu)
{
    open_device();
    make_pair(IBV_QPT_UD, NULL);
    post_datagram(a, ibv_create_ah(pd, &here), b->qp_num, span(source, 4097));
    expect(send_cq, IBV_WC_LOC_LEN_ERR);
}

SCENARIO(empty_data_pointer)
{
    open_raw();
    union wqe wqe = next_wqe(MLX5_OPCODE_SEND, 2, 0);
    wqe.data.byte_count = 0;
    refused(wqe, MLX5_CQE_SYNDROME_LOCAL_PROT_ERR);
}

SCENARIO(unknown_local_key)
{
    open_pair();
    mr->lkey ^= 1;
    post_send(a, 8);
    expect(send_cq, IBV_WC_LOC_PROT_ERR);
}

SCENARIO(key_of_another_domain)
{
    open_pair();
    CHECK((mr = ibv_reg_mr(ibv_alloc_pd(context), source, SIZE, RIGHTS)));
    post_send(a, 8);
    expect(send_cq, IBV_WC_LOC_PROT_ERR);
}

SCENARIO(write_past_the_region)
{
    open_pair();
    post_to(a, IBV_WR_RDMA_WRITE, span(source, 8), sink + SIZE - 7, mr->rkey);
    expect(send_cq, IBV_WC_REM_ACCESS_ERR);
    expect_event(IBV_EVENT_QP_ACCESS_ERR);
    CHECK(sink[SIZE - 7] == 0);
}

SCENARIO(write_without_the_right)
{
    open_pair();
    post_to(a, IBV_WR_RDMA_WRITE, span(source, 8), sink, ibv_reg_mr(pd, sink, 8, IBV_ACCESS_REMOTE_READ)->rkey);
    expect(send_cq, IBV_WC_REM_ACCESS_ERR);
}

static uint32_t stale_key(void)
{
    struct ibv_mr *gone = ibv_reg_mr(pd, sink, SIZE, RIGHTS);
    uint32_t key = gone->lkey;
    CHECK(!ibv_dereg_mr(gone));
    return key;
}

SCENARIO(receive_into_deregistered_memory)
{
    open_pair();
    post_receive(b, (struct ibv_sge){(uintptr_t)sink, 100, stale_key()});
    post_send(a, 100);
    expect(recv_cq, IBV_WC_LOC_PROT_ERR);
    expect(send_cq, IBV_WC_REM_OP_ERR);
    CHECK(sink[0] == 0);
}

SCENARIO(read_of_deregistered_memory)
{
    open_pair();
    post_to(a, IBV_WR_RDMA_READ, span(source, 100), sink, stale_key());
    expect(send_cq, IBV_WC_REM_ACCESS_ERR);
}

SCENARIO(send_from_unmapped_memory)
{
    open_pair();
    CHECK(!munmap(source, SIZE));
    post_receive(b, span(sink, 8));
    post_send(a, 8);
    expect(send_cq, IBV_WC_LOC_PROT_ERR);
}

SCENARIO(doorbell_before_rts)
{
    open_device();
    a = make_qp(IBV_QPT_RC, NULL);
    bring_up(a, IBV_QPS_RTR, here, a->qp_num);
    take_rings();
    post_raw(next_nop(), 1);
    CHECK(is_empty(send_cq));
}

static void modification_refused(enum ibv_qp_state state, int mask)
{
    open_device();
    struct ibv_qp_attr attr = {.qp_state = state, .port_num = 1};
    CHECK(ibv_modify_qp(make_qp(IBV_QPT_RC, NULL), &attr, mask) == EINVAL);
}

SCENARIO(skipped_state)
{
    modification_refused(IBV_QPS_RTS, 0x12e01);
}

SCENARIO(missing_attribute)
{
    modification_refused(IBV_QPS_INIT, 0x39 & ~IBV_QP_PORT);
}

SCENARIO(surplus_attribute)
{
    modification_refused(IBV_QPS_INIT, 0x39 | IBV_QP_QKEY);
}

/* Here and for the CQ, each WQE is left to run before the next, so that none is overwritten. */
SCENARIO(send_ring_overrun)
{
    open_raw();
    for (unsigned i = 0; i <= sq.sq.wqe_cnt; i++, settle())
        post_raw(next_wqe(MLX5_OPCODE_NOP, 1, 0), 1);
}

SCENARIO(receive_ring_overrun)
{
    rnr_retry = 0;
    open_raw();
    sq.dbrec[MLX5_RCV_DBR] = htobe32(sq.rq.wqe_cnt + 1);
    post_send(b, 8);
    CHECK(next_syndrome() == MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR);
}

SCENARIO(completion_ring_overrun)
{
    open_raw();
    for (unsigned i = 0; i <= scq.cqe_cnt; i++, settle())
        post_raw(next_nop(), 1);
    expect_event(IBV_EVENT_CQ_ERR);
}

SCENARIO(record_after_the_doorbell)
{
    open_raw();
    union wqe wqe = next_nop();
    write_ring(&wqe, 1);
    ring(&wqe, 1);
    write_record();
}

SCENARIO(arm_before_its_record)
{
    open_raw();
    *(volatile uint64_t *)((char *)scq.cq_uar + MLX5_CQ_DOORBELL) = htobe64(1ull << 60 | scq.cqn);
}

SCENARIO(doorbell_in_two_halves)
{
    open_raw();
    *(volatile uint32_t *)sq.bf.reg = next_nop().control.opmod_idx_opcode;
}

SCENARIO(doorbell_on_another_page)
{
    open_raw();
    void *own = sq.bf.reg;
    struct ibv_qp *sender = a;
    while (((uintptr_t)sq.bf.reg ^ (uintptr_t)own) < 4096) {
        a = make_qp(IBV_QPT_RC, NULL);
        take_rings();
    }
    a = sender;
    post_raw(next_nop(), 1);
    CHECK(is_empty(send_cq));
}

SCENARIO(whole_wqe_to_the_register)
{
    open_raw();
    post_raw(next_nop(), 8);
}

SCENARIO(blueflame_copy_differs)
{
    open_raw();
    union wqe wqe = next_nop();
    write_ring(&wqe, 1);
    write_record();
    wqe.control.fm_ce_se = 0;
    ring(&wqe, 8);
}

SCENARIO(blueflame_copy_cut_short)
{
    open_raw();
    post_raw(next_nop(), 2);
}

SCENARIO(blueflame_buffer_used_twice)
{
    open_raw();
    sq.bf.size = 0;
    post_raw(next_nop(), 8);
    post_raw(next_nop(), 8);
}
