/* Two UCX processes on two hosts exchange tagged messages of 8 bytes to 1 MiB, and check every byte. */
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)))

enum { LARGEST = 1 << 20, WINDOW = 8, LINK = 100 };

static ucp_worker_h worker;
static unsigned char outgoing[WINDOW][LARGEST], incoming[WINDOW][LARGEST];
static const ucp_request_param_t plain;

static void progress(void)
{
    if (!ucp_worker_progress(worker))
        sched_yield();
}

static void finish(ucs_status_ptr_t request)
{
    CHECK(!UCS_PTR_IS_ERR(request));
    if (!request)
        return;
    while (ucp_request_check_status(request) == UCS_INPROGRESS)
        progress();
    CHECK(ucp_request_check_status(request) == UCS_OK);
    ucp_request_free(request);
}

static void meet(void)
{
    char token = 0;
    CHECK(send(LINK, &token, 1, 0) == 1);
    while (recv(LINK, &token, 1, MSG_DONTWAIT) < 0)
        progress();
}

static unsigned char pattern(int sender, size_t size, int slot, size_t at)
{
    return (at + size + slot * 31 + sender * 101) % 251;
}

static void exchange(ucp_ep_h peer, int rank, size_t size)
{
    ucs_status_ptr_t requests[2 * WINDOW];
    for (int slot = 0; slot < WINDOW; slot++) {
        for (size_t at = 0; at < size; at++)
            outgoing[slot][at] = pattern(rank, size, slot, at);
        requests[slot] = ucp_tag_recv_nbx(worker, incoming[slot], size, size, -1, &plain);
        requests[WINDOW + slot] = ucp_tag_send_nbx(peer, outgoing[slot], size, size, &plain);
    }
    for (int i = 0; i < 2 * WINDOW; i++)
        finish(requests[i]);
    for (int slot = 0; slot < WINDOW; slot++)
        for (size_t at = 0; at < size; at++)
            CHECK(incoming[slot][at] == pattern(!rank, size, slot, at));
}

static void on_peer_exit(int signal, siginfo_t *info, void *unused)
{
    if (info->si_status)
        _exit(1);
}

/* Starts rank 1 on the other host, with a socket between the two. */
static void start_peer(char *program)
{
    int ends[2];
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends));
    CHECK(!sigaction(SIGCHLD, &(struct sigaction){.sa_sigaction = on_peer_exit, .sa_flags = SA_SIGINFO | SA_RESTART}, NULL));
    int child = !fork();
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    CHECK(dup2(ends[child], LINK) == LINK);
    if (child)
        CHECK(!setenv("SOFTNIC_HOST", "1", 1) && !execl(program, program, "peer", NULL));
    close(ends[0]);
    close(ends[1]);
}

int main(int count, char **arguments)
{
    int rank = count > 1, status;
    if (!rank)
        start_peer(arguments[0]);

    ucp_context_h context;
    ucp_address_t *address;
    ucp_ep_h peer;
    size_t length;
    char theirs[4096];
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    CHECK(!ucp_init(&features, NULL, &context) && !ucp_worker_create(context, &(ucp_worker_params_t){}, &worker));
    CHECK(!ucp_worker_get_address(worker, &address, &length));
    CHECK(send(LINK, address, length, 0) > 0 && recv(LINK, theirs, sizeof(theirs), 0) > 0);
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)theirs};
    CHECK(!ucp_ep_create(worker, &to, &peer));

    for (size_t size = 8; size <= LARGEST; size *= 2) {
        exchange(peer, rank, size - size / 4 + 2);
        exchange(peer, rank, size);
    }
    ucp_ep_print_info(peer, stdout);
    finish(ucp_worker_flush_nbx(worker, &plain));
    meet();
    finish(ucp_ep_close_nbx(peer, &plain));
    meet();
    ucp_worker_release_address(worker, address);
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
    CHECK(rank || (wait(&status) > 0 && status == 0));
    printf("UCX %s checked every byte\n", ucp_get_version_string());
}
