//! The functions of features that drainline does not have, and UCX's memory hooks.
//!
//! They are exported so that any program loads, and one that calls them is told which it was. They read no
//! argument, so the C calling conventions let them declare none.

use crate::status::{Returned, Status};

macro_rules! refuse {
    ($(-> $result:ty = $convert:expr; $($name:ident),*;)*) => {$($(
        #[unsafe(no_mangle)]
        extern "C" fn $name() -> $result {
            $convert(Status::unsupported(stringify!($name)))
        }
    )*)*};
}

refuse! {
    -> Status = std::convert::identity;
    ucp_conn_request_query, ucp_listener_create, ucp_listener_query, ucp_listener_reject,
    ucp_worker_set_am_handler, ucp_worker_set_am_recv_handler, ucp_stream_recv_request_test,
    ucp_ep_evaluate_perf, ucp_ep_query, ucp_request_query, ucp_worker_address_query,
    ucp_atomic_add32, ucp_atomic_add64, ucp_atomic_cswap32, ucp_atomic_cswap64,
    ucp_atomic_fadd32, ucp_atomic_fadd64, ucp_atomic_swap32, ucp_atomic_swap64;

    -> Returned = Status::returned;
    ucp_am_recv_data_nbx, ucp_am_send_nb, ucp_am_send_nbx, ucp_ep_modify_nb,
    ucp_stream_recv_data_nb, ucp_stream_recv_nb, ucp_stream_recv_nbx,
    ucp_stream_send_nb, ucp_stream_send_nbx;

    -> isize = |status: Status| isize::from(status.0);
    ucp_stream_worker_poll;

    -> Returned = |_| std::ptr::null_mut();
    ucp_request_alloc;

    -> () = |_| ();
    ucp_am_data_release, ucp_listener_destroy, ucp_mem_print_info, ucp_stream_data_release;
}

// Open MPI reports unmapped memory for the sake of UCX's registration cache. No registration of the caller's memory
// outlives its operation here, so there is no event to miss.

#[unsafe(no_mangle)]
extern "C" fn ucm_set_external_event() {}

#[unsafe(no_mangle)]
extern "C" fn ucm_vm_munmap() {}

#[unsafe(no_mangle)]
extern "C" fn ucm_test_events() -> Status {
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucm_test_external_events() -> Status {
    Status::OK
}
