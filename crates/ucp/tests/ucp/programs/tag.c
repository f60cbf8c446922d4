/* The tag interface. The argument names a scenario. */
#include "rig.h"
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>

static const size_t sizes[] = {0, 8, 300, 5000, 70000, 1 << 20};
static int sent, received;
static ucs_status_t last_status;
static ucp_tag_recv_info_t last_info;

static void on_sent(void *request, ucs_status_t status)
{
    OK(status);
    ++*((struct area *)request)->calls;
}

static void on_sent_x(void *request, ucs_status_t status, void *calls)
{
    OK(status);
    ++*(int *)calls;
}

static void on_received_x(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *calls)
{
    last_status = status;
    last_info = *info;
    ++*(int *)calls;
}

static void on_received(void *request, ucs_status_t status, ucp_tag_recv_info_t *info)
{
    on_received_x(request, status, info, &received);
}

static ucp_request_param_t calling(void *callback, void *data)
{
    return (ucp_request_param_t){
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .cb.send = callback,
        .user_data = data,
    };
}

/* The end of as many bytes of rubbish as the library asks for. */
static void *own_request(void)
{
    ucp_context_attr_t attr = {.field_mask = UCP_ATTR_FIELD_REQUEST_SIZE};
    OK(ucp_context_query(context, &attr));
    return pattern(attr.request_size, 3) + attr.request_size;
}

static void exchange(int send_form, int receive_form, size_t length)
{
    void *out = pattern(length, send_form), *in = calloc(1, length + 1), *send, *receive;
    ucp_request_param_t sending = calling(on_sent_x, &sent), receiving = calling(on_received_x, &received);
    ucp_tag_recv_info_t info;
    sent = received = 0;
    switch (send_form) {
    case 0: send = ucp_tag_send_nbx(to_b, out, length, 0x51, &sending); CHECK(send); break;
    case 1: send = ucp_tag_send_sync_nbx(to_b, out, length, 0x51, &sending); break;
    case 2: send = ucp_tag_send_nb(to_b, out, length / 4, ucp_dt_make_contig(4), 0x51, on_sent); break;
    case 3: send = ucp_tag_send_sync_nb(to_b, out, length, BYTES, 0x51, on_sent); break;
    default:
        send = own_request();
        if (ucp_tag_send_nbr(to_b, out, length, BYTES, 0x51, send) == UCS_OK)
            send = NULL;
    }
    CHECK(!UCS_PTR_IS_ERR(send) && sent == 0);
    if (send && send_form < 4)
        ((struct area *)send)->calls = &sent;
    if (send_form == 1 || send_form == 3) {
        UNTIL(ucp_tag_probe_nb(b, 0x51, EXACT, 0, &info));
        CHECK(ucp_request_check_status(send) == UCS_INPROGRESS);
    }
    switch (receive_form) {
    case 0: receive = ucp_tag_recv_nbx(b, in, length + 1, 0x50, 0xf0, &receiving); break;
    case 1: receive = ucp_tag_recv_nb(b, in, length + 1, BYTES, 0x50, 0xf0, on_received); break;
    default: OK(ucp_tag_recv_nbr(b, in, length + 1, BYTES, 0x50, 0xf0, receive = own_request()));
    }
    UNTIL(ucp_request_test(receive, &info) == UCS_OK && (!send || ucp_request_check_status(send) == UCS_OK));
    CHECK(info.sender_tag == 0x51 && info.length == length && holds(in, length, send_form));
    CHECK(sent == (send && send_form < 4) && received == (receive_form < 2));
    CHECK(!received || !memcmp(&last_info, &info, sizeof info));
    if (sent)
        ucp_request_free(send);
    if (received)
        ucp_request_free(receive);
    free(in), free(out);
}

static void every_form_of_send_meets_every_form_of_receive(void)
{
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    for (int form = 0; form < 5 * 3; form++)
        for (size_t i = 0; i < COUNT(sizes); i++)
            exchange(form % 5, form / 5, sizes[i]);
    CHECK(live_areas == 2);
}

/* A generic datatype of every other byte, which packs no more than 1000 at a time. */
struct cursor {
    unsigned char *bytes;
    size_t count;
};
static int cursors;

static void *start_unpack(void *unused, void *buffer, size_t count)
{
    struct cursor *cursor = malloc(sizeof *cursor);
    *cursor = (struct cursor){buffer, count};
    cursors++;
    return cursor;
}

static void *start_pack(void *unused, const void *buffer, size_t count)
{
    return start_unpack(unused, (void *)buffer, count);
}

static size_t packed_size(void *cursor)
{
    return ((struct cursor *)cursor)->count;
}

static size_t pack(void *cursor, size_t offset, void *out, size_t room)
{
    size_t i = 0;
    for (; i < room && i < 1000 && offset + i < packed_size(cursor); i++)
        ((unsigned char *)out)[i] = ((struct cursor *)cursor)->bytes[2 * (offset + i)];
    return i;
}

static ucs_status_t unpack(void *cursor, size_t offset, const void *in, size_t length)
{
    CHECK(offset + length <= packed_size(cursor));
    for (size_t i = 0; i < length; i++)
        ((struct cursor *)cursor)->bytes[2 * (offset + i)] = ((const unsigned char *)in)[i];
    return UCS_OK;
}

static void end_cursor(void *cursor)
{
    cursors--;
    free(cursor);
}

static ucp_datatype_t every_other_byte(void)
{
    ucp_generic_dt_ops_t ops = {start_pack, start_unpack, packed_size, pack, unpack, end_cursor};
    ucp_datatype_t datatype;
    OK(ucp_dt_create_generic(&ops, NULL, &datatype));
    return datatype;
}

static void scatter_lists_and_generic_types_match_contiguous_data(void)
{
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        size_t length = sizes[i], third = length / 3;
        unsigned char *first = pattern(length, 1), *spread = calloc(2, length + 1), *last = calloc(1, length + 1);
        ucp_dt_iov_t gather[] = {{first, third}, {NULL, 0}, {first + third, length - third}};
        ucp_dt_iov_t scatter[] = {{last, length - third}, {last + length - third, third + 1}};
        ucp_datatype_t generic = every_other_byte();

        void *send = ucp_tag_send_nb(to_b, gather, 3, ucp_dt_make_iov(), 1, NULL);
        OK(finish(ucp_tag_recv_nb(b, spread, length, generic, 1, EXACT, on_received)));
        OK(finish(send));
        send = ucp_tag_send_nb(to_b, spread, length, generic, 1, NULL);
        OK(finish(ucp_tag_recv_nb(b, scatter, 2, ucp_dt_make_iov(), 1, EXACT, on_received)));
        OK(finish(send));
        CHECK(last_info.length == length && holds(last, length, 1) && last[length] == 0);

        /* The datatype need not outlive the receive. */
        void *receive = ucp_tag_recv_nb(b, spread, length, generic, 2, EXACT, on_received);
        ucp_dt_destroy(generic);
        OK(finish(send_pattern(to_b, length, 2)));
        OK(finish(receive));
        for (size_t at = 0; at < length; at++)
            CHECK(spread[2 * at] == byte_at(at, 2) && spread[2 * at + 1] == 0);
        CHECK(cursors == 0);
    }
}

static void truncation_reports_the_senders_tag_and_spares_what_follows_the_buffer(void)
{
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    ucp_datatype_t datatypes[] = {BYTES, every_other_byte()};
    for (size_t i = 2; i < 2 * COUNT(sizes); i++) {
        unsigned char in[9] = {0};
        void *send = send_pattern(to_b, sizes[i / 2], 77);
        CHECK(finish(ucp_tag_recv_nb(b, in, 4, datatypes[i % 2], 0, 0, on_received)) == UCS_ERR_MESSAGE_TRUNCATED);
        CHECK(last_status == UCS_ERR_MESSAGE_TRUNCATED && last_info.sender_tag == 77 && in[i % 2 ? 8 : 4] == 0);
        OK(finish(send));
    }
}

static void a_probed_message_goes_only_to_its_handle(void)
{
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    ucp_tag_recv_info_t info;
    ucp_tag_message_h first, second;
    unsigned char *in = malloc(1 << 20);
    CHECK(!ucp_tag_probe_nb(b, 0, 0, 1, &info));
    void *sends[] = {send_pattern(to_b, 1 << 20, 1), send_pattern(to_b, 20, 2), send_pattern(to_b, 30, 1)};
    UNTIL(first = ucp_tag_probe_nb(b, 0, 0, 0, &info));
    CHECK(info.sender_tag == 1 && info.length == 1 << 20);
    CHECK(finish(ucp_tag_msg_recv_nbx(b, in, 1 << 20, first, &plain)) == UCS_ERR_INVALID_PARAM);
    first = ucp_tag_probe_nb(b, 0, 0, 1, &info);
    UNTIL(second = ucp_tag_probe_nb(b, 0, 0, 1, &info));
    receive_pattern(30, 1);
    OK(finish(ucp_tag_msg_recv_nb(b, in, 20, BYTES, second, on_received)));
    CHECK(last_info.sender_tag == 2 && holds(in, 20, 2));
    OK(finish(ucp_tag_msg_recv_nbx(b, in, 1 << 20, first, &plain)));
    CHECK(holds(in, 1 << 20, 1));
    for (size_t i = 0; i < COUNT(sends); i++)
        OK(finish(sends[i]));
}

static void a_cancelled_receive_calls_back_at_once_and_takes_nothing(void)
{
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    ucp_datatype_t datatypes[] = {BYTES, every_other_byte()};
    for (int i = 0; i < 2; i++) {
        char in[16];
        void *receive = ucp_tag_recv_nb(b, in, 8, datatypes[i], 5, EXACT, on_received);
        ucp_request_cancel(b, receive);
        ucp_request_cancel(b, receive);
        CHECK(received == i + 1 && last_status == UCS_ERR_CANCELED && cursors == 0);
        CHECK(finish(receive) == UCS_ERR_CANCELED);
        OK(finish(send_pattern(to_b, 8, 5)));
        receive_pattern(8, 5);
    }
}

static void a_freed_request_finishes_silently_and_a_released_one_calls_back(void)
{
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    unsigned char *freed = malloc(1 << 20), released[8];
    ucp_request_param_t sending = calling(on_sent_x, &sent);
    for (int round = 1; round <= 20; round++) {
        ucp_request_free(ucp_tag_recv_nb(b, freed, 1 << 20, BYTES, 1, EXACT, on_received));
        ucp_request_release(ucp_tag_recv_nb(b, released, 8, BYTES, 2, EXACT, on_received));
        ucp_request_free(ucp_tag_send_nbx(to_b, pattern(1 << 20, round), 1 << 20, 1, &sending));
        OK(finish(send_pattern(to_b, 8, 2)));
        OK(finish(ucp_ep_flush_nbx(to_b, &plain)));
        UNTIL(received >= round && holds(freed, 1 << 20, round));
        CHECK(received == round && last_info.sender_tag == 2 && sent == 0);
    }
    CHECK(live_areas < 10);
}

static long token;

static void pass_on(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused)
{
    static long next;
    ucp_request_param_t again = calling(pass_on, NULL);
    OK(status);
    CHECK(token == received++);
    ucp_request_free(request);
    ucp_worker_progress(b);
    if (received == 1000)
        return;
    CHECK(UCS_PTR_IS_PTR(ucp_tag_recv_nbx(b, &token, sizeof token, 0, 0, &again)));
    next = received;
    forget(ucp_tag_send_nbx(to_b, &next, sizeof next, 0, &plain));
}

static void callbacks_may_free_post_and_progress(void)
{
    /* The lock of a shared worker must let its own thread in again. */
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_MULTI);
    to_b = connect_to(b, b);
    ucp_request_param_t first = calling(pass_on, NULL);
    long zero = 0;
    ucp_tag_recv_nbx(b, &token, sizeof token, 0, 0, &first);
    OK(finish(ucp_tag_send_nbx(to_b, &zero, sizeof zero, 0, &plain)));
    UNTIL(received == 1000);
    CHECK(live_areas < 5);
}

static void *exchange_on_thread(void *argument)
{
    int tag = (long)argument;
    for (int i = 0; i < 300; i++) {
        size_t length = sizes[i % 5];
        void *send = send_pattern(to_b, length, tag);
        receive_pattern(length, tag);
        OK(finish(send));
    }
    return NULL;
}

static void threads_share_a_worker(void)
{
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_MULTI);
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT(threads); i++)
        CHECK(!pthread_create(&threads[i], NULL, exchange_on_thread, (void *)i));
    for (size_t i = 0; i < COUNT(threads); i++)
        CHECK(!pthread_join(threads[i], NULL));
}

static void *wake_b(void *unused)
{
    for (int tag = 0; tag < 20; tag++) {
        forget(send_pattern(to_b, 8, tag));
        OK(ucp_ep_flush(to_b));
    }
    return NULL;
}

static void a_sleeping_worker_wakes_for_a_message_or_a_signal(void)
{
    start(UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP, UCS_THREAD_MODE_SERIALIZED);
    struct pollfd readable = {.events = POLLIN};
    OK(ucp_worker_get_efd(b, &readable.fd));
    UNTIL(ucp_worker_arm(b) == UCS_OK);
    OK(ucp_worker_signal(b));
    CHECK(poll(&readable, 1, 0) == 1 && ucp_worker_arm(b) == UCS_ERR_BUSY);

    pthread_t sender;
    long in[20];
    for (int tag = 0; tag < 20; tag++)
        ucp_request_release(ucp_tag_recv_nb(b, &in[tag], 8, BYTES, tag, EXACT, on_received));
    CHECK(!pthread_create(&sender, NULL, wake_b, NULL));
    while (received < 20)
        if (!ucp_worker_progress(b))
            OK(ucp_worker_wait(b));
    CHECK(!pthread_join(sender, NULL) && holds(&in[19], 8, 19));
}

static void memory_mapped_again_at_one_address_sends_its_new_contents(void)
{
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    size_t length = 1 << 20;
    char *place = NULL;
    for (int round = 0; round < 4; round++) {
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | (place ? MAP_FIXED : 0);
        place = mmap(place, 2 * length, PROT_READ | PROT_WRITE, flags, -1, 0);
        CHECK(!mprotect(fill(place, length, round), length, PROT_READ));
        void *send = ucp_tag_send_nbx(to_b, place, length, 1, &plain);
        OK(finish(ucp_tag_recv_nbx(b, place + length, length, 1, EXACT, &plain)));
        OK(finish(send));
        CHECK(holds(place + length, length, round));
    }
}

static void a_missing_feature_is_refused_by_name(void)
{
    CHECK(init(UCP_FEATURE_TAG | UCP_FEATURE_STREAM, NULL, &context) == UCS_ERR_UNSUPPORTED);
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    ucp_request_param_t gpu = {.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE, .memory_type = UCS_MEMORY_TYPE_CUDA};
    ucp_ep_params_t socket = {.field_mask = UCP_EP_PARAM_FIELD_SOCK_ADDR};
    ucp_ep_params_t foreign = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (void *)"\x20"};
    CHECK(finish(ucp_tag_send_nbx(to_b, "", 1, 0, &gpu)) == UCS_ERR_UNSUPPORTED);
    CHECK(finish(ucp_tag_send_nb(to_b, "", 1, UCP_DATATYPE_STRIDED, 0, NULL)) == UCS_ERR_UNSUPPORTED);
    CHECK(finish(ucp_am_send_nbx(to_b, 0, NULL, 0, NULL, 0, &plain)) == UCS_ERR_UNSUPPORTED);
    CHECK(ucp_listener_create(a, NULL, NULL) == UCS_ERR_UNSUPPORTED);
    CHECK(ucp_ep_create(a, &socket, &to_b) == UCS_ERR_UNSUPPORTED);
    CHECK(ucp_ep_create(a, &foreign, &to_b) == UCS_ERR_INVALID_ADDR);
}

/* Whether a context with these settings lists `resource`. */
static int offers(const char *tls, const char *devices, const char *resource)
{
    ucp_config_t *config;
    ucp_context_h other;
    char text[2000] = "";
    OK(ucp_config_read(NULL, NULL, &config));
    OK(ucp_config_modify(config, "TLS", tls));
    OK(ucp_config_modify(config, "NET_DEVICES", devices));
    if (init(UCP_FEATURE_TAG, config, &other) == UCS_OK) {
        FILE *stream = fmemopen(text, sizeof text, "w");
        ucp_context_print_info(other, stream);
        fclose(stream);
        ucp_cleanup(other);
    }
    ucp_config_release(config);
    return strstr(text, resource) != NULL;
}

static void settings_choose_transports_and_devices(void)
{
    start(UCP_FEATURE_TAG, UCS_THREAD_MODE_SINGLE);
    CHECK(offers("rc,sm", "mlx5_0:1", "rc_mlx5/mlx5_0:1") && !offers("rc,sm", "all", "dc_mlx5"));
    CHECK(offers("^dc", "eth0,mlx5_0:1", "rc_mlx5") && !offers("^dc", "all", "dc_mlx5"));
    CHECK(offers("dc", "^mlx5_1:1", "dc_mlx5") && !offers("all", "^mlx5_0:1", "mlx5"));
    CHECK(offers("rc,sm", "mlx5_7:1", "posix") && !offers("rc,sm", "mlx5_7:1", "mlx5"));
    CHECK(!offers("tcp", "all", "resource"));
}

int main(int argc, char **argv)
{
    static const struct scenario scenarios[] = {
        SCENARIO(every_form_of_send_meets_every_form_of_receive),
        SCENARIO(scatter_lists_and_generic_types_match_contiguous_data),
        SCENARIO(truncation_reports_the_senders_tag_and_spares_what_follows_the_buffer),
        SCENARIO(a_probed_message_goes_only_to_its_handle),
        SCENARIO(a_cancelled_receive_calls_back_at_once_and_takes_nothing),
        SCENARIO(a_freed_request_finishes_silently_and_a_released_one_calls_back),
        SCENARIO(callbacks_may_free_post_and_progress),
        SCENARIO(threads_share_a_worker),
        SCENARIO(a_sleeping_worker_wakes_for_a_message_or_a_signal),
        SCENARIO(memory_mapped_again_at_one_address_sends_its_new_contents),
        SCENARIO(a_missing_feature_is_refused_by_name),
        SCENARIO(settings_choose_transports_and_devices),
    };
    return run_named(argv[1], scenarios, COUNT(scenarios));
}
