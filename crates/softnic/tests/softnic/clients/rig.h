/* What the verbs clients share: one open device, connecting QPs, and posting through libmlx5 or
 * straight into the rings. Layouts come from the real headers. Any failed check exits with 1. */
#define _GNU_SOURCE
#include <endian.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 \
                 : (fprintf(stderr, "%s:%d: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno), exit(1)))

/* Defines a function that runs when its name is the program's argument. */
#define SCENARIO(name) \
    static void name(void); \
    __attribute__((constructor)) static void enrol_##name(void) \
    { \
        scenarios[scenario_count++] = (struct scenario){#name, name}; \
    } \
    static void name(void)

enum { SIZE = 1 << 20, DEPTH = 64, QKEY = 0x1234, DC_KEY = 0x5eed, RIGHTS = 15, ROCE_V2_IPV4 = 5 };

static struct scenario {
    const char *name;
    void (*run)(void);
} scenarios[64];
static int scenario_count;

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *send_cq, *recv_cq;
static struct ibv_mr *mr;
static struct ibv_ah_attr here;
/* Two halves of `mr`. */
static unsigned char *source, *sink;
/* Two QPs that `open_pair` connects. */
static struct ibv_qp *a, *b;
static int rnr_retry = 7, timeout = 14;

static void *map(size_t size, int sharing)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(memory != MAP_FAILED);
    return memory;
}

static void open_context(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_port_attr port;
    CHECK(devices && devices[0] && (context = ibv_open_device(devices[0])));
    CHECK((pd = ibv_alloc_pd(context)) && !ibv_query_port(context, 1, &port));
    here = (struct ibv_ah_attr){.dlid = port.lid, .port_num = 1};
    if (port.link_layer == IBV_LINK_LAYER_ETHERNET) {
        here.is_global = 1;
        here.grh = (struct ibv_global_route){.sgid_index = ROCE_V2_IPV4, .hop_limit = 64};
        CHECK(!ibv_query_gid(context, 1, ROCE_V2_IPV4, &here.grh.dgid));
    }
}

static void open_device(void)
{
    open_context();
    CHECK((send_cq = ibv_create_cq(context, 255, NULL, NULL, 0)));
    CHECK((recv_cq = ibv_create_cq(context, 255, NULL, NULL, 0)));
    source = map(2 * SIZE, MAP_PRIVATE);
    sink = source + SIZE;
    for (int i = 0; i < SIZE; i++)
        source[i] = i % 251 + 1;
    CHECK((mr = ibv_reg_mr(pd, source, 2 * SIZE, RIGHTS)));
}

static struct ibv_srq *make_srq(void)
{
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {DEPTH - 1, 1}});
    CHECK(srq);
    return srq;
}

static struct ibv_qp *make_qp(enum ibv_qp_type type, struct ibv_srq *srq)
{
    struct ibv_qp_init_attr init = {NULL, send_cq, recv_cq, srq, {DEPTH, DEPTH, 2, 2, 0}, type};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    CHECK(qp);
    return qp;
}

/* Takes a QP from RESET to `last`, with the attributes that each step requires. */
static void bring_up(struct ibv_qp *qp, enum ibv_qp_state last, struct ibv_ah_attr to, uint32_t peer)
{
    static const int rc[] = {0x39, 0x129181, 0x12e01}, ud[] = {0x71, 0x1, 0x10001},
                     dci[] = {0x31, 0x181, 0x12e01}, dct[] = {0x39, 0x8181};
    const int *masks = qp->qp_type == IBV_QPT_RC ? rc : qp->qp_type == IBV_QPT_UD ? ud : qp->srq ? dct : dci;
    struct ibv_qp_attr attr = {
        .port_num = 1, .qp_access_flags = RIGHTS, .qkey = QKEY, .ah_attr = to, .dest_qp_num = peer,
        .path_mtu = IBV_MTU_1024, .max_rd_atomic = 4, .max_dest_rd_atomic = 4, .min_rnr_timer = 1,
        .timeout = timeout, .retry_cnt = 7, .rnr_retry = rnr_retry};
    for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= last; attr.qp_state++)
        CHECK(!ibv_modify_qp(qp, &attr, masks[attr.qp_state - IBV_QPS_INIT]));
}

static void set_state(struct ibv_qp *qp, enum ibv_qp_state state)
{
    CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state}, IBV_QP_STATE));
}

static void connect_pair(void)
{
    bring_up(a, IBV_QPS_RTS, here, b->qp_num);
    bring_up(b, IBV_QPS_RTS, here, a->qp_num);
}

static void make_pair(enum ibv_qp_type type, struct ibv_srq *srq)
{
    a = make_qp(type, NULL);
    b = make_qp(type, srq);
    connect_pair();
}

static void open_pair(void)
{
    open_device();
    make_pair(IBV_QPT_RC, NULL);
}

static struct ibv_sge span(void *start, uint32_t length)
{
    return (struct ibv_sge){(uintptr_t)start, length, mr->lkey};
}

static void post_receive(struct ibv_qp *qp, struct ibv_sge sge)
{
    struct ibv_recv_wr wr = {.wr_id = sge.addr, .sg_list = &sge, .num_sge = 1}, *bad;
    CHECK(!(qp->srq ? ibv_post_srq_recv(qp->srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad)));
}

static void post_wr(struct ibv_qp *qp, struct ibv_send_wr wr, struct ibv_sge sge)
{
    struct ibv_send_wr *bad;
    wr.sg_list = &sge;
    wr.num_sge = 1;
    wr.imm_data = htobe32(0xfeedbeef);
    wr.send_flags |= IBV_SEND_SIGNALED;
    CHECK(!ibv_post_send(qp, &wr, &bad));
}

static void post_to(struct ibv_qp *qp, enum ibv_wr_opcode opcode, struct ibv_sge sge, void *remote, uint32_t rkey)
{
    post_wr(qp, (struct ibv_send_wr){.opcode = opcode, .wr.rdma = {(uintptr_t)remote, rkey}}, sge);
}

static void post_send(struct ibv_qp *qp, uint32_t length)
{
    post_to(qp, IBV_WR_SEND, span(source, length), NULL, 0);
}

static void post_datagram(struct ibv_qp *qp, struct ibv_ah *ah, uint32_t qpn, struct ibv_sge sge)
{
    CHECK(ah);
    post_wr(qp, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .wr.ud = {ah, qpn, QKEY}}, sge);
}

static struct ibv_wc next_completion(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    int count;
    while (!(count = ibv_poll_cq(cq, 1, &wc)))
        sched_yield();
    CHECK(count == 1);
    return wc;
}

static struct ibv_wc expect(struct ibv_cq *cq, enum ibv_wc_status status)
{
    struct ibv_wc wc = next_completion(cq);
    if (wc.status != status)
        fprintf(stderr, "got \"%s\", not \"%s\"\n", ibv_wc_status_str(wc.status), ibv_wc_status_str(status));
    CHECK(wc.status == status);
    return wc;
}

/* A command is answered only after the doorbells before it have been heard. */
static void settle(void)
{
    struct ibv_port_attr port;
    CHECK(!ibv_query_port(context, 1, &port));
}

static int is_empty(struct ibv_cq *cq)
{
    struct ibv_wc wc;
    settle();
    return ibv_poll_cq(cq, 1, &wc) == 0;
}

static void expect_event(enum ibv_event_type type)
{
    struct ibv_async_event event;
    CHECK(!ibv_get_async_event(context, &event) && event.event_type == type);
    ibv_ack_async_event(&event);
}

/* The rings of `a` and of `send_cq`, once `take_rings` has been called. */
static struct mlx5dv_qp sq;
static struct mlx5dv_cq scq;
static uint16_t produced;
static unsigned turn, consumed;

static void take_rings(void)
{
    struct mlx5dv_obj objects = {.qp = {a, &sq}, .cq = {send_cq, &scq}};
    CHECK(!mlx5dv_init_obj(&objects, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ));
}

union wqe {
    struct {
        struct mlx5_wqe_ctrl_seg control;
        struct mlx5_wqe_data_seg data;
    };
    uint64_t words[32];
    unsigned char bytes[256];
};

static union wqe next_wqe(int opcode, int segments, int flags)
{
    union wqe wqe = {};
    mlx5dv_set_ctrl_seg(&wqe.control, produced, opcode, 0, a->qp_num, flags, segments, 0, 0);
    mlx5dv_set_data_seg(&wqe.data, 8, mr->lkey, (uintptr_t)source);
    return wqe;
}

static union wqe next_nop(void)
{
    return next_wqe(MLX5_OPCODE_NOP, 1, MLX5_WQE_CTRL_CQ_UPDATE);
}

static void write_ring(const union wqe *wqe, int blocks)
{
    for (int i = 0; i < blocks; i++)
        memcpy((char *)sq.sq.buf + produced++ % sq.sq.wqe_cnt * 64, wqe->bytes + 64 * i, 64);
}

static void write_record(void)
{
    __sync_synchronize();
    sq.dbrec[MLX5_SND_DBR] = htobe32(produced);
    __sync_synchronize();
}

static void ring(const union wqe *wqe, int words)
{
    for (int i = 0; i < words; i++)
        ((volatile uint64_t *)((char *)sq.bf.reg + turn))[i] = wqe->words[i];
    turn ^= sq.bf.size;
}

static void post_raw(union wqe wqe, int doorbell_words)
{
    write_ring(&wqe, 1);
    write_record();
    ring(&wqe, doorbell_words);
}

static struct mlx5_cqe64 next_cqe(struct mlx5dv_cq *cq, unsigned *count)
{
    volatile struct mlx5_cqe64 *cqe = (void *)((char *)cq->buf + (*count % cq->cqe_cnt + 1) * cq->cqe_size - 64);
    while (cqe->op_own >> 4 == MLX5_CQE_INVALID || (cqe->op_own & 1) != (*count / cq->cqe_cnt & 1))
        sched_yield();
    __sync_synchronize();
    struct mlx5_cqe64 copy = *(struct mlx5_cqe64 *)cqe;
    cq->dbrec[0] = htobe32(++*count);
    return copy;
}

/* The syndrome of the next send CQE, or 0 for success. */
static int next_syndrome(void)
{
    struct mlx5_cqe64 cqe = next_cqe(&scq, &consumed);
    struct mlx5_err_cqe error;
    memcpy(&error, &cqe, sizeof(error));
    return cqe.op_own >> 4 == MLX5_CQE_REQ ? 0 : error.syndrome;
}

int main(int count, char **arguments)
{
    setvbuf(stdout, NULL, _IONBF, 0);
    for (int i = 0; count == 2 && i < scenario_count; i++)
        if (!strcmp(arguments[1], scenarios[i].name))
            return scenarios[i].run(), 0;
    CHECK(!"no such scenario");
}
