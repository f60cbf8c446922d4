/* Two workers in one process, `a` and `b`, with an endpoint from the first to the second. */
#include "check.h"
#include <sched.h>
#include <ucp/api/ucp.h>

#define OK(call) CHECK((call) == UCS_OK)
#define UNTIL(condition) while (!(condition)) progress()
#define BYTES ucp_dt_make_contig(1)
#define EXACT (~0ull)
#define SCENARIO(name) {#name, name}

/* Our area of each request. */
struct area {
    int initialised;
    int *calls;
};

struct scenario {
    const char *name;
    void (*run)(void);
};

static const ucp_request_param_t plain;
static ucp_context_h context;
static ucp_worker_h a, b;
static ucp_ep_h to_b;
static int live_areas, b_is_idle;

static inline void init_area(void *request)
{
    ((struct area *)request)->initialised = 1;
    __atomic_fetch_add(&live_areas, 1, __ATOMIC_RELAXED);
}

static inline void clean_area(void *request)
{
    live_areas -= ((struct area *)request)->initialised;
}

static inline ucs_status_t init(uint64_t features, ucp_config_t *config, ucp_context_h *out)
{
    ucp_params_t params = {
        .field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_REQUEST_SIZE |
                      UCP_PARAM_FIELD_REQUEST_INIT | UCP_PARAM_FIELD_REQUEST_CLEANUP,
        .features = features,
        .request_size = sizeof(struct area),
        .request_init = init_area,
        .request_cleanup = clean_area,
    };
    return ucp_init(&params, config, out);
}

static inline ucp_worker_h new_worker(ucs_thread_mode_t mode)
{
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE, .thread_mode = mode};
    ucp_worker_attr_t attr = {.field_mask = UCP_WORKER_ATTR_FIELD_THREAD_MODE};
    ucp_worker_h worker;
    OK(ucp_worker_create(context, &params, &worker));
    OK(ucp_worker_query(worker, &attr));
    CHECK(attr.thread_mode == mode);
    return worker;
}

static inline ucp_ep_h connect_to(ucp_worker_h from, ucp_worker_h to)
{
    ucp_address_t *address;
    size_t length;
    ucp_ep_h ep;
    OK(ucp_worker_get_address(to, &address, &length));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    OK(ucp_ep_create(from, &params, &ep));
    ucp_worker_release_address(to, address);
    return ep;
}

static inline void start(uint64_t features, ucs_thread_mode_t mode)
{
    OK(init(features, NULL, &context));
    a = new_worker(mode);
    b = new_worker(mode);
    to_b = connect_to(a, b);
}

static inline void progress(void)
{
    if (!((a ? ucp_worker_progress(a) : 0) + (b && !b_is_idle ? ucp_worker_progress(b) : 0)))
        sched_yield();
}

static inline ucs_status_t finish(ucs_status_ptr_t returned)
{
    if (!UCS_PTR_IS_PTR(returned))
        return UCS_PTR_STATUS(returned);
    CHECK(((struct area *)returned)->initialised);
    UNTIL(ucp_request_check_status(returned) != UCS_INPROGRESS);
    ucs_status_t status = ucp_request_check_status(returned);
    ucp_request_free(returned);
    return status;
}

static inline void forget(ucs_status_ptr_t returned)
{
    CHECK(!UCS_PTR_IS_ERR(returned));
    if (returned)
        ucp_request_free(returned);
}

static inline ucs_status_ptr_t send_pattern(ucp_ep_h ep, size_t length, int tag)
{
    return ucp_tag_send_nbx(ep, pattern(length, tag), length, tag, &plain);
}

static inline void receive_pattern(size_t length, int tag)
{
    void *bytes = calloc(1, length + 1);
    OK(finish(ucp_tag_recv_nbx(b, bytes, length, tag, EXACT, &plain)));
    CHECK(holds(bytes, length, tag));
    free(bytes);
}

static inline int run_named(const char *name, const struct scenario *scenario, size_t count)
{
    for (; strcmp(scenario->name, name); scenario++)
        CHECK(--count > 0);
    scenario->run();
    if (a)
        ucp_worker_destroy(a);
    if (b)
        ucp_worker_destroy(b);
    ucp_cleanup(context);
    CHECK(live_areas == 0);
    return 0;
}
