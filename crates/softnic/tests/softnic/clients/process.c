/* The adapter and the life of its clients: signals, stepping, and peers that stop or die. */
#include <dlfcn.h>
#include <setjmp.h>
#include <sys/prctl.h>

#include "rig.h"

static void round_trip(void)
{
    post_receive(b, span(sink, 100));
    post_send(a, 100);
    expect(send_cq, IBV_WC_SUCCESS);
    CHECK(expect(recv_cq, IBV_WC_SUCCESS).byte_len == 100);
}

static sigjmp_buf escape;
static void *volatile fault_address;

static void on_fault(int signal, siginfo_t *info, void *unused)
{
    fault_address = info->si_addr;
    siglongjmp(escape, signal);
}

/* A page whose every access raises SIGBUS. */
static volatile char *beyond_a_file(void)
{
    return mmap(NULL, 4096, PROT_WRITE, MAP_SHARED, memfd_create("empty", 0), 0);
}

static void handle_faults(void)
{
    struct sigaction action = {.sa_sigaction = on_fault, .sa_flags = SA_SIGINFO};
    CHECK(!sigaction(SIGBUS, &action, NULL) && !sigaction(SIGSEGV, &action, NULL));
}

static void check_faults_are_handled(void)
{
    struct sigaction action;
    volatile char *page = beyond_a_file();
    CHECK(!sigaction(SIGBUS, NULL, &action) && action.sa_sigaction == on_fault);
    round_trip();
    CHECK(!fault_address);
    if (!sigsetjmp(escape, 1))
        page[5] = 1;
    CHECK(fault_address == page + 5 && !mprotect((void *)page, 4096, PROT_NONE));
    if (!sigsetjmp(escape, 1))
        page[6] = 1;
    CHECK(fault_address == page + 6);
    round_trip();
}

SCENARIO(handler_installed_first)
{
    handle_faults();
    open_pair();
    check_faults_are_handled();
}

SCENARIO(handler_installed_later)
{
    open_pair();
    handle_faults();
    check_faults_are_handled();
}

SCENARIO(unhandled_fault)
{
    open_pair();
    round_trip();
    prctl(PR_SET_DUMPABLE, 0);
    *beyond_a_file() = 1;
}

SCENARIO(all_signals_blocked)
{
    sigset_t all;
    sigfillset(&all);
    CHECK(!pthread_sigmask(SIG_BLOCK, &all, NULL));
    open_pair();
    round_trip();
}

SCENARIO(stepped)
{
    void (*step)(void) = dlsym(RTLD_DEFAULT, "softnic_step");
    CHECK(step);
    open_pair();
    for (int i = 0; i < 3; i++) {
        post_receive(b, span(sink, 100));
        post_send(a, 100);
        CHECK(is_empty(send_cq) && is_empty(recv_cq));
        step();
        CHECK(!is_empty(send_cq) && !is_empty(recv_cq) && !memcmp(sink, source, 100));
    }
    take_rings();
    produced = 3;
    union wqe wqe = next_nop();
    write_ring(&wqe, 1);
    write_record();
    step();
    CHECK(is_empty(send_cq));
}

enum { RANKS = 64 };

static volatile struct {
    int arrivals;
    struct {
        uint32_t qpns[RANKS], rkey;
        unsigned char *source;
    } ranks[RANKS];
} *board;
static struct ibv_qp *qps[RANKS];
static pid_t pids[RANKS];
static int rank;

static void wait_for_arrivals(int count)
{
    while (board->arrivals < count)
        usleep(1000);
}

static void meet(int arrivals)
{
    __sync_fetch_and_add(&board->arrivals, 1);
    wait_for_arrivals(arrivals);
}

/* Becomes `count` processes, each with a QP to every other and one receive posted on each. */
static void fan_out(int count)
{
    board = map(sizeof(*board), MAP_SHARED);
    for (int i = 1; i < count && !rank; i++) {
        CHECK((pids[i] = fork()) >= 0);
        rank = pids[i] ? 0 : i;
    }
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    open_device();
    for (int i = 0; i < count; i++)
        board->ranks[rank].qpns[i] = (qps[i] = make_qp(IBV_QPT_RC, NULL))->qp_num;
    board->ranks[rank].source = source;
    board->ranks[rank].rkey = mr->rkey;
    meet(count);
    for (int i = 0; i < count; i++) {
        bring_up(qps[i], IBV_QPS_RTS, here, board->ranks[i].qpns[rank]);
        post_receive(qps[i], span(sink + 100 * i, 100));
    }
    meet(2 * count);
}

static void read_from(int peer, unsigned length)
{
    post_to(qps[peer], IBV_WR_RDMA_READ, span(sink, length), board->ranks[peer].source, board->ranks[peer].rkey);
}

static void signal_and_wait(int peer, int signal)
{
    CHECK(!kill(pids[peer], signal) && waitpid(pids[peer], NULL, WUNTRACED) == pids[peer]);
}

static void join(int peer)
{
    int status;
    CHECK(waitpid(pids[peer], &status, 0) == pids[peer] && status == 0);
}

SCENARIO(stopped_peer)
{
    fan_out(2);
    if (rank) {
        wait_for_arrivals(5);
        CHECK(!is_empty(recv_cq) && !memcmp(sink, source, 100));
        return;
    }
    signal_and_wait(1, SIGSTOP);
    post_send(qps[1], 100);
    expect(send_cq, IBV_WC_SUCCESS);
    read_from(1, SIZE);
    expect(send_cq, IBV_WC_SUCCESS);
    CHECK(!memcmp(sink, source, SIZE));
    meet(0);
    CHECK(!kill(pids[1], SIGCONT));
    join(1);
}

SCENARIO(all_to_all)
{
    fan_out(RANKS);
    for (int i = 0; i < RANKS; i++)
        post_to(qps[i], IBV_WR_SEND, span(source + rank, 100), NULL, 0);
    for (int i = 0; i < RANKS; i++) {
        expect(send_cq, IBV_WC_SUCCESS);
        expect(recv_cq, IBV_WC_SUCCESS);
    }
    for (int i = 0; i < RANKS; i++)
        CHECK(!memcmp(sink + 100 * i, source + i, 100));
    for (int i = 1; i < RANKS && !rank; i++)
        join(i);
}

/* Every other rank hammers rank 0, which stops or kills them one by one and keeps working. */
SCENARIO(casualties)
{
    enum { COUNT = 9 };
    fan_out(COUNT);
    while (rank) {
        post_send(qps[0], 100);
        next_completion(send_cq);
        read_from(0, SIZE);
        next_completion(send_cq);
        ibv_dereg_mr(ibv_reg_mr(pd, source, 8, 0));
    }
    for (int victim = 1; victim < COUNT; victim++) {
        for (int i = 0; i < 20 + victim; i++) {
            uint64_t address = expect(recv_cq, IBV_WC_SUCCESS).wr_id;
            post_receive(qps[(address - (uintptr_t)sink) / 100], span((void *)address, 100));
        }
        signal_and_wait(victim, victim % 2 ? SIGSTOP : SIGKILL);
        read_from(victim, 100);
        expect(send_cq, victim % 2 ? IBV_WC_SUCCESS : IBV_WC_RETRY_EXC_ERR);
        /* The QP to a dead rank has failed, and flushes its receive. */
        for (struct ibv_wc wc; victim % 2 == 0 && !(wc = next_completion(recv_cq)).status;)
            post_receive(qps[(wc.wr_id - (uintptr_t)sink) / 100], span((void *)wc.wr_id, 100));
    }
}
