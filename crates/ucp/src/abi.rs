//! The structs and constants of UCX 1.13's headers, under the names that they have there.
//!
//! A `prefix` is the leading part of a struct that is longer in C.

#![allow(missing_docs, non_camel_case_types)]

use std::ffi::{c_char, c_int, c_uint, c_void};

pub type ucs_status_t = i8;
pub type ucp_datatype_t = u64;

pub type RequestHook = Option<unsafe extern "C" fn(request: *mut c_void)>;

pub type ErrorHandler =
    Option<unsafe extern "C" fn(argument: *mut c_void, endpoint: *mut c_void, ucs_status_t)>;

/// Every kind of completion callback. A receive's is given its tag information and then the user's data, and any
/// other the user's data. Those of the `_nb` calls take fewer arguments, which the C calling conventions allow.
pub type Callback =
    Option<unsafe extern "C" fn(request: *mut c_void, ucs_status_t, *mut c_void, *mut c_void)>;

drainline_rdma_core_sys::abi! {
    const UCP_API_MAJOR: c_uint = 1;
    const UCP_API_MINOR: c_uint = 13;
    const UCP_ENTITY_NAME_MAX: usize = 32;

    const UCP_FEATURE_TAG: u64 = 1;
    const UCP_FEATURE_RMA: u64 = 1 << 1;
    const UCP_FEATURE_AMO32: u64 = 1 << 2;
    const UCP_FEATURE_AMO64: u64 = 1 << 3;
    const UCP_FEATURE_WAKEUP: u64 = 1 << 4;
    const UCP_FEATURE_STREAM: u64 = 1 << 5;
    const UCP_FEATURE_AM: u64 = 1 << 6;

    const UCP_PARAM_FIELD_FEATURES: u64 = 1;
    const UCP_PARAM_FIELD_REQUEST_SIZE: u64 = 1 << 1;
    const UCP_PARAM_FIELD_REQUEST_INIT: u64 = 1 << 2;
    const UCP_PARAM_FIELD_REQUEST_CLEANUP: u64 = 1 << 3;
    const UCP_PARAM_FIELD_NAME: u64 = 1 << 8;
    const UCP_LIB_ATTR_FIELD_MAX_THREAD_LEVEL: u64 = 1;
    const UCP_ATTR_FIELD_REQUEST_SIZE: u64 = 1;
    const UCP_ATTR_FIELD_THREAD_MODE: u64 = 1 << 1;
    const UCP_ATTR_FIELD_MEMORY_TYPES: u64 = 1 << 2;
    const UCP_ATTR_FIELD_NAME: u64 = 1 << 3;

    const UCS_THREAD_MODE_SINGLE: c_uint = 0;
    const UCS_THREAD_MODE_MULTI: c_uint = 2;
    const UCS_MEMORY_TYPE_HOST: c_uint = 0;
    const UCS_MEMORY_TYPE_UNKNOWN: c_uint = 5;

    const UCP_WORKER_PARAM_FIELD_THREAD_MODE: u64 = 1;
    const UCP_WORKER_PARAM_FIELD_EVENTS: u64 = 1 << 2;
    const UCP_WORKER_PARAM_FIELD_EVENT_FD: u64 = 1 << 4;
    const UCP_WAKEUP_EDGE: c_uint = 1 << 16;
    const UCP_WORKER_PARAM_FIELD_NAME: u64 = 1 << 6;
    const UCP_WORKER_ATTR_FIELD_THREAD_MODE: u64 = 1;
    const UCP_WORKER_ATTR_FIELD_ADDRESS: u64 = 1 << 1;
    const UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER: u64 = 1 << 3;
    const UCP_WORKER_ATTR_FIELD_NAME: u64 = 1 << 4;
    const UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING: u64 = 1 << 5;

    const UCP_EP_PARAM_FIELD_REMOTE_ADDRESS: u64 = 1;
    const UCP_EP_PARAM_FIELD_ERR_HANDLER: u64 = 1 << 2;
    const UCP_EP_PARAM_FIELD_USER_DATA: u64 = 1 << 3;
    const UCP_EP_PARAM_FIELD_SOCK_ADDR: u64 = 1 << 4;
    const UCP_EP_PARAM_FIELD_CONN_REQUEST: u64 = 1 << 6;
    const UCP_EP_CLOSE_FLAG_FORCE: u32 = 1;
    const UCP_EP_CLOSE_MODE_FORCE: c_uint = 0;

    const UCP_DATATYPE_CONTIG: u64 = 0;
    const UCP_DATATYPE_IOV: u64 = 2;
    const UCP_DATATYPE_GENERIC: u64 = 7;
    const UCP_DATATYPE_SHIFT: u64 = 3;
    const UCP_DATATYPE_CLASS_MASK: u64 = 7;

    const UCP_OP_ATTR_FIELD_REQUEST: u32 = 1;
    const UCP_OP_ATTR_FIELD_CALLBACK: u32 = 1 << 1;
    const UCP_OP_ATTR_FIELD_USER_DATA: u32 = 1 << 2;
    const UCP_OP_ATTR_FIELD_DATATYPE: u32 = 1 << 3;
    const UCP_OP_ATTR_FIELD_FLAGS: u32 = 1 << 4;
    const UCP_OP_ATTR_FIELD_REPLY_BUFFER: u32 = 1 << 5;
    const UCP_OP_ATTR_FIELD_MEMORY_TYPE: u32 = 1 << 6;
    const UCP_OP_ATTR_FLAG_NO_IMM_CMPL: u32 = 1 << 16;
    const UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL: u32 = 1 << 18;

    const UCP_MEM_MAP_PARAM_FIELD_ADDRESS: u64 = 1;
    const UCP_MEM_MAP_PARAM_FIELD_LENGTH: u64 = 1 << 1;
    const UCP_MEM_MAP_PARAM_FIELD_FLAGS: u64 = 1 << 2;
    const UCP_MEM_MAP_PARAM_FIELD_PROT: u64 = 1 << 3;
    const UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE: u64 = 1 << 4;
    const UCP_MEM_MAP_ALLOCATE: c_uint = 1 << 1;
    const UCP_MEM_MAP_FIXED: c_uint = 1 << 2;
    const UCP_MEM_MAP_PROT_REMOTE_READ: c_uint = 1 << 8;
    const UCP_MEM_MAP_PROT_REMOTE_WRITE: c_uint = 1 << 9;
    const UCP_MEM_ATTR_FIELD_ADDRESS: u64 = 1;
    const UCP_MEM_ATTR_FIELD_LENGTH: u64 = 1 << 1;
    const UCP_MEM_ATTR_FIELD_MEM_TYPE: u64 = 1 << 2;

    const UCP_ATOMIC_OP_ADD: c_uint = 0;
    const UCP_ATOMIC_OP_SWAP: c_uint = 1;
    const UCP_ATOMIC_OP_CSWAP: c_uint = 2;
    const UCP_ATOMIC_OP_AND: c_uint = 3;
    const UCP_ATOMIC_OP_OR: c_uint = 4;
    const UCP_ATOMIC_OP_XOR: c_uint = 5;
    ---
    whole struct ucp_mem_map_params {
        field_mask: u64,
        address: *mut u8,
        length: usize,
        flags: c_uint,
        prot: c_uint,
        memory_type: c_uint,
    }
    whole struct ucp_mem_attr { field_mask: u64, address: *mut u8, length: usize, mem_type: c_uint }
    whole struct ucp_params {
        field_mask: u64,
        features: u64,
        request_size: usize,
        request_init: RequestHook,
        request_cleanup: RequestHook,
        tag_sender_mask: u64,
        mt_workers_shared: c_int,
        estimated_num_eps: usize,
        estimated_num_ppn: usize,
        name: *const c_char,
    }
    whole struct ucp_lib_attr { field_mask: u64, max_thread_level: c_uint }
    whole struct ucp_context_attr {
        field_mask: u64,
        request_size: usize,
        thread_mode: c_uint,
        memory_types: u64,
        name: [u8; UCP_ENTITY_NAME_MAX],
    }
    prefix struct ucp_worker_params {
        field_mask: u64,
        thread_mode: c_uint,
        cpu_mask: [u64; 16],
        events: c_uint,
        user_data: *mut c_void,
        event_fd: c_int,
        flags: u64,
        name: *const c_char,
    }
    whole struct ucp_worker_attr {
        field_mask: u64,
        thread_mode: c_uint,
        address_flags: u32,
        address: *mut u8,
        address_length: usize,
        max_am_header: usize,
        name: [u8; UCP_ENTITY_NAME_MAX],
        max_debug_string: usize,
    }
    prefix struct ucp_ep_params {
        field_mask: u64,
        address: *const u8,
        err_mode: c_uint,
        handler as "err_handler.cb": ErrorHandler,
        argument as "err_handler.arg": *mut c_void,
        user_data: *mut c_void,
    }
    whole struct ucp_tag_recv_info { sender_tag: u64, length: usize }
    prefix struct ucp_request_param_t {
        op_attr_mask: u32,
        flags: u32,
        request: *mut c_void,
        cb: Callback,
        datatype: ucp_datatype_t,
        user_data: *mut c_void,
        reply_buffer: *mut c_void,
        memory_type: c_uint,
    }
    whole struct ucp_dt_iov { buffer: *mut u8, length: usize }
}

/// The operation that each `ucp_atomic_post_op_t` stands for.
pub const POST_OPS: [c_uint; 4] =
    [UCP_ATOMIC_OP_ADD, UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_OR, UCP_ATOMIC_OP_XOR];

/// The same for each `ucp_atomic_fetch_op_t`.
pub const FETCH_OPS: [c_uint; 6] = [
    UCP_ATOMIC_OP_ADD,
    UCP_ATOMIC_OP_SWAP,
    UCP_ATOMIC_OP_CSWAP,
    UCP_ATOMIC_OP_AND,
    UCP_ATOMIC_OP_OR,
    UCP_ATOMIC_OP_XOR,
];

/// `ucp_generic_dt_ops_t`, none of whose functions may be null.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ucp_generic_dt_ops {
    pub start_pack: unsafe extern "C" fn(*mut c_void, *const u8, usize) -> *mut c_void,
    pub start_unpack: unsafe extern "C" fn(*mut c_void, *mut u8, usize) -> *mut c_void,
    pub packed_size: unsafe extern "C" fn(*mut c_void) -> usize,
    pub pack: unsafe extern "C" fn(*mut c_void, usize, *mut u8, usize) -> usize,
    pub unpack: unsafe extern "C" fn(*mut c_void, usize, *const u8, usize) -> ucs_status_t,
    pub finish: unsafe extern "C" fn(*mut c_void),
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use drainline_rdma_core_sys::abi::{Fact, check};

    use super::*;

    macro_rules! operations {
        ($($field:ident),*) => {[$((
            concat!("offsetof(ucp_generic_dt_ops_t, ", stringify!($field), ")"),
            offset_of!(ucp_generic_dt_ops, $field) as u64,
        )),*]};
    }

    #[test]
    #[ignore = "needs a C compiler and libucx-dev"]
    fn layouts_and_constants_match_the_headers() {
        // That struct has only a typedef for a name.
        let untagged = |&(fact, value): &Fact| -> Fact {
            (fact.replace("struct ucp_request_param_t", "ucp_request_param_t").leak(), value)
        };
        let facts: Vec<_> = (FACTS.iter().map(untagged))
            .chain(crate::status::FACTS.iter().copied())
            .chain(operations!(start_pack, start_unpack, packed_size, pack, unpack, finish))
            .chain([("sizeof(ucs_status_t)", size_of::<ucs_status_t>() as u64)])
            .collect();
        check("ucp/api/ucp.h", &facts).unwrap_or_else(|error| panic!("{error}"));
    }
}
