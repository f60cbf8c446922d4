/* Flush, close and failure. The argument names a scenario. */
#include "rig.h"
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define LARGE (3 << 20)

static void every_form_of_close_delivers_what_was_sent(void)
{
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    for (int form = 0; form < 7; form++) {
        forget(send_pattern(to_b, 8, form));
        void *large = send_pattern(to_b, LARGE, form);
        switch (form) {
        case 0: OK(finish(ucp_ep_flush_nb(to_b, 0, NULL))); break;
        case 1: OK(finish(ucp_ep_flush_nbx(to_b, &plain))); break;
        case 2: OK(finish(ucp_worker_flush_nb(a, 0, NULL))); break;
        case 3: OK(finish(ucp_worker_flush_nbx(a, &plain))); break;
        case 4: OK(finish(ucp_disconnect_nb(to_b))); break;
        case 5: OK(finish(ucp_ep_close_nb(to_b, UCP_EP_CLOSE_MODE_FLUSH))); break;
        default: OK(finish(ucp_ep_close_nbx(to_b, &plain)));
        }
        /* Nothing has been received yet, and the sender has finished. */
        OK(ucp_request_check_status(large));
        ucp_request_free(large);
        if (form >= 4)
            to_b = connect_to(a, b);
        receive_pattern(8, form);
        receive_pattern(LARGE, form);
    }
}

static void closing_one_endpoint_leaves_the_others_working(void)
{
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    ucp_ep_h second = connect_to(a, b), third = connect_to(a, b);
    forget(send_pattern(second, LARGE, 1));
    OK(finish(ucp_ep_close_nbx(second, &plain)));
    OK(finish(ucp_ep_close_nb(third, UCP_EP_CLOSE_MODE_FORCE)));
    OK(finish(send_pattern(to_b, 100, 2)));
    receive_pattern(LARGE, 1);
    receive_pattern(100, 2);
}

static void a_close_needs_nothing_of_a_peer_on_this_host(void)
{
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    forget(send_pattern(to_b, LARGE, 1));
    OK(ucp_ep_flush(to_b));
    forget(send_pattern(to_b, LARGE, 2));
    OK(ucp_worker_flush(a));
    forget(send_pattern(to_b, LARGE, 3));
    /* A new endpoint is made while the last is still closing. */
    void *close = ucp_disconnect_nb(to_b);
    to_b = connect_to(a, b);
    forget(send_pattern(to_b, LARGE, 4));
    ucp_ep_destroy(to_b);
    OK(finish(close));
    forget(send_pattern(connect_to(a, b), LARGE, 5));
    ucp_worker_destroy(a);
    a = NULL;
    for (int tag = 1; tag <= 5; tag++)
        receive_pattern(LARGE, tag);
}

/* A first message over rc_x waits for a handshake, which a worker that is never polled does not answer. */
static void a_close_that_cannot_deliver_ends_and_says_so(void)
{
    setenv("UCX_DRAINLINE_CLOSE_TIMEOUT", "0.2", 1);
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    ucp_ep_h second = connect_to(a, b);
    b_is_idle = 1;
    void *send = send_pattern(to_b, 8, 1);
    CHECK(finish(ucp_disconnect_nb(second)) == UCS_ERR_TIMED_OUT);
    CHECK(finish(ucp_disconnect_nb(to_b)) == UCS_ERR_ENDPOINT_TIMEOUT);
    CHECK(ucp_request_check_status(send) == UCS_ERR_ENDPOINT_TIMEOUT);
}

static void a_forced_close_ends_its_sends_at_once(void)
{
    setenv("UCX_DRAINLINE_CLOSE_TIMEOUT", "1000", 1);
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    b_is_idle = 1;
    void *send = send_pattern(to_b, LARGE, 1);
    CHECK(ucp_ep_close_nb(to_b, UCP_EP_CLOSE_MODE_FORCE) == UCS_STATUS_PTR(UCS_ERR_CANCELED));
    CHECK(finish(send) == UCS_ERR_CANCELED);
}

static void on_failure(void *calls, ucp_ep_h ep, ucs_status_t status)
{
    CHECK(ep == to_b && (status == UCS_ERR_CONNECTION_RESET || status == UCS_ERR_ENDPOINT_TIMEOUT));
    ++*(int *)calls;
    CHECK(finish(ucp_ep_close_nbx(ep, &plain)) == status);
}

static void a_killed_peer_fails_its_sends_and_calls_the_handler_once(void)
{
    int ends[2], calls = 0;
    CHECK(!pipe(ends));
    pid_t child = fork();
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    if (child == 0) {
        ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        OK(ucp_worker_query(b, &attr));
        CHECK(write(ends[1], attr.address, attr.address_length) > 0);
        UNTIL(0);
    }
    char address[512];
    CHECK(read(ends[0], address, sizeof address) > 0);
    ucp_ep_h living = to_b;
    ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = (void *)address,
        .err_handler = {on_failure, &calls},
    };
    OK(ucp_ep_create(a, &params, &to_b));
    forget(send_pattern(to_b, 8, 1));
    OK(finish(ucp_ep_flush_nbx(to_b, &plain)));
    CHECK(!kill(child, SIGKILL) && waitpid(child, NULL, 0) == child);

    ucs_status_t status = finish(send_pattern(to_b, LARGE, 2));
    CHECK(status == UCS_ERR_CONNECTION_RESET || status == UCS_ERR_ENDPOINT_TIMEOUT);
    UNTIL(calls > 0);
    OK(finish(send_pattern(living, 8, 3)));
    receive_pattern(8, 3);
    CHECK(calls == 1);
}

static void a_destroyed_worker_leaves_posted_buffers_alone(void)
{
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    unsigned char *in = pattern(8, 0);
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(b, in, 8, 1, EXACT, &plain)));
    forget(send_pattern(to_b, 8, 2));
    receive_pattern(8, 2);
    forget(send_pattern(to_b, 8, 1));
    OK(ucp_ep_flush(to_b));
    ucp_worker_destroy(b);
    b = NULL;
    CHECK(holds(in, 8, 0));
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        SCENARIO(every_form_of_close_delivers_what_was_sent),
        SCENARIO(closing_one_endpoint_leaves_the_others_working),
        SCENARIO(a_close_needs_nothing_of_a_peer_on_this_host),
        SCENARIO(a_close_that_cannot_deliver_ends_and_says_so),
        SCENARIO(a_forced_close_ends_its_sends_at_once),
        SCENARIO(a_killed_peer_fails_its_sends_and_calls_the_handler_once),
        SCENARIO(a_destroyed_worker_leaves_posted_buffers_alone),
    };
    return run_named(argv[1], scenarios, COUNT(scenarios));
}
