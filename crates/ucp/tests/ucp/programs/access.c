/* One-sided operations from `a` on memory that `b` serves. The argument names a scenario. */
#include "rig.h"
#include <sys/mman.h>

#define FEATURES (UCP_FEATURE_RMA | UCP_FEATURE_AMO32 | UCP_FEATURE_AMO64)
#define LENGTH (1 << 20)

static ucp_mem_h memory;
static ucp_rkey_h key;
static unsigned char *window;
static uint64_t base;

static void map(void *address, unsigned flags)
{
    ucp_mem_map_params_t params = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH | UCP_MEM_MAP_PARAM_FIELD_FLAGS,
        .address = address,
        .length = LENGTH,
        .flags = flags,
    };
    ucp_mem_attr_t attr = {.field_mask = UCP_MEM_ATTR_FIELD_ADDRESS | UCP_MEM_ATTR_FIELD_LENGTH};
    void *packed;
    size_t size;
    OK(ucp_mem_map(context, &params, &memory));
    OK(ucp_mem_query(memory, &attr));
    CHECK(attr.length == LENGTH);
    base = (uintptr_t)(window = attr.address);
    OK(ucp_rkey_pack(context, memory, &packed, &size));
    OK(ucp_ep_rkey_unpack(to_b, packed, &key));
    ucp_rkey_buffer_release(packed);
}

static void on_each_kind_of_memory(void (*check)(void))
{
    start(FEATURES, UCS_THREAD_MODE_SINGLE);
    for (int allocated = 0; allocated < 2; allocated++) {
        map(allocated ? NULL : calloc(1, LENGTH), allocated ? UCP_MEM_MAP_ALLOCATE : 0);
        check();
        ucp_rkey_destroy(key);
        OK(ucp_mem_unmap(context, memory));
    }
}

static ucs_status_t flush(void)
{
    return finish(ucp_worker_flush_nbx(a, &plain));
}

static void put_and_get(void)
{
    static const size_t sizes[] = {0, 8, 9000, LENGTH - 1};
    static const ucp_request_param_t later = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    for (int round = 0; round < 3 * COUNT(sizes); round++) {
        size_t length = sizes[round / 3];
        void *out = pattern(length, round), *in = calloc(1, length + 1), *request;
        switch (round % 3) {
        case 0:
            CHECK(request = ucp_put_nbx(to_b, out, length, base + 1, key, &later));
            OK(finish(request));
            OK(finish(ucp_get_nbx(to_b, in, length, base + 1, key, &plain)));
            break;
        case 1:
            forget(ucp_put_nb(to_b, out, length, base + 1, key, NULL));
            OK(ucp_worker_fence(a));
            OK(finish(ucp_get_nb(to_b, in, length, base + 1, key, NULL)));
            break;
        default:
            CHECK(ucp_put_nbi(to_b, out, length, base + 1, key) >= 0);
            CHECK(ucp_get_nbi(to_b, in, length, base + 1, key) >= 0);
            OK(flush());
        }
        CHECK(holds(in, length, round) && holds(window + 1, length, round) && window[0] == 0);
    }
}

static void every_form_of_put_and_get_moves_its_bytes(void)
{
    on_each_kind_of_memory(put_and_get);
}

static void update(void)
{
    /* The word starts as 12. A compare-and-swap has its new value in the reply buffer. */
    static const struct {
        int nbx, fetch, post;
        uint64_t operand, after;
    } steps[] = {
        {UCP_ATOMIC_OP_ADD, UCP_ATOMIC_FETCH_OP_FADD, UCP_ATOMIC_POST_OP_ADD, 10, 22},
        {UCP_ATOMIC_OP_AND, UCP_ATOMIC_FETCH_OP_FAND, UCP_ATOMIC_POST_OP_AND, 10, 8},
        {UCP_ATOMIC_OP_OR, UCP_ATOMIC_FETCH_OP_FOR, UCP_ATOMIC_POST_OP_OR, 10, 14},
        {UCP_ATOMIC_OP_XOR, UCP_ATOMIC_FETCH_OP_FXOR, UCP_ATOMIC_POST_OP_XOR, 10, 6},
        {UCP_ATOMIC_OP_SWAP, UCP_ATOMIC_FETCH_OP_SWAP, -1, 10, 10},
        {UCP_ATOMIC_OP_CSWAP, UCP_ATOMIC_FETCH_OP_CSWAP, -1, 10, 12},
        {UCP_ATOMIC_OP_CSWAP, UCP_ATOMIC_FETCH_OP_CSWAP, -1, 12, 77},
    };
    for (int round = 0; round < 6 * COUNT(steps); round++) {
        size_t size = round % 2 ? 8 : 4, step = round / 6, form = round / 2 % 3;
        uint64_t beyond = size == 4 ? 5ull << 32 : 0, reply = beyond | 77, *word = (uint64_t *)window;
        ucp_request_param_t params = {
            .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
            .datatype = ucp_dt_make_contig(size),
            .reply_buffer = &reply,
        };
        *word = beyond | 12;
        if (form == 0)
            OK(finish(ucp_atomic_op_nbx(to_b, steps[step].nbx, &steps[step].operand, 1, base, key, &params)));
        else if (form == 1 || steps[step].post < 0)
            forget(ucp_atomic_fetch_nb(to_b, steps[step].fetch, steps[step].operand, &reply, size, base, key, NULL));
        else
            OK(ucp_atomic_post(to_b, steps[step].post, steps[step].operand, size, base, key)), reply = beyond | 12;
        OK(flush());
        CHECK(*word == (beyond | steps[step].after) && reply == (beyond | 12));
    }
}

static void every_form_of_atomic_does_what_it_is_named_for(void)
{
    on_each_kind_of_memory(update);
}

static void be_denied(void)
{
    uint64_t word = 1;
    CHECK(finish(ucp_put_nbx(to_b, &word, 8, base - 1, key, &plain)) == UCS_ERR_OUT_OF_RANGE);
    CHECK(finish(ucp_get_nbx(to_b, &word, 8, base + LENGTH - 7, key, &plain)) == UCS_ERR_OUT_OF_RANGE);
    CHECK(ucp_atomic_post(to_b, UCP_ATOMIC_POST_OP_ADD, 1, 2, base, key) == UCS_ERR_INVALID_PARAM);
    OK(flush());

    OK(ucp_mem_unmap(context, memory));
    CHECK(finish(ucp_get_nbx(to_b, &word, 8, base, key, &plain)) == UCS_ERR_REJECTED);
    OK(flush());
    CHECK(ucp_put_nbi(to_b, &word, 8, base, key) == UCS_ERR_REJECTED || flush() == UCS_ERR_REJECTED);
    CHECK(ucp_get_nbi(to_b, &word, 8, base, key) == UCS_ERR_REJECTED || flush() == UCS_ERR_REJECTED);
    OK(flush());
    ucp_rkey_destroy(key);
    map(NULL, UCP_MEM_MAP_ALLOCATE);
}

static void a_denied_access_shows_in_its_request_or_the_next_flush(void)
{
    on_each_kind_of_memory(be_denied);
}

static void allocated_memory_can_be_placed_and_reached_by_pointer(void)
{
    start(FEATURES, UCS_THREAD_MODE_SINGLE);
    void *place = mmap(NULL, LENGTH, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *pointer;
    munmap(place, LENGTH);
    map(place, UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED);
    OK(ucp_rkey_ptr(key, base + 100, &pointer));
    strcpy(pointer, "stored");
    CHECK(window == place && !strcmp((char *)window + 100, "stored"));
    CHECK(ucp_rkey_ptr(key, base + LENGTH, &pointer) == UCS_ERR_INVALID_ADDR);

    char in[6];
    OK(ucp_put(to_b, "hello", 6, base, key));
    OK(ucp_get(to_b, in, 6, base, key));
    CHECK(!strcmp(in, "hello"));
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        SCENARIO(every_form_of_put_and_get_moves_its_bytes),
        SCENARIO(every_form_of_atomic_does_what_it_is_named_for),
        SCENARIO(a_denied_access_shows_in_its_request_or_the_next_flush),
        SCENARIO(allocated_memory_can_be_placed_and_reached_by_pointer),
    };
    return run_named(argv[1], scenarios, COUNT(scenarios));
}
