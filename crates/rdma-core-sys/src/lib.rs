//! The part of libibverbs that drainline uses, loaded at run time.
//!
//! Names and meanings are those of `infiniband/verbs.h` and its manual pages. Building needs
//! neither the headers nor the library; a test holds every layout and constant to the headers.
#![allow(non_camel_case_types, missing_docs)]

pub mod abi;
mod load;
mod types;

use std::ffi::{c_char, c_int, c_void};

pub use load::{Library, LoadError};
pub use types::*;

library! {
    /// The exported functions of libibverbs.
    Verbs from c"libibverbs.so.1" in "libibverbs1 and ibverbs-providers" {
        c"IBVERBS_1.1" fn ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
        c"IBVERBS_1.1" fn ibv_free_device_list(*mut *mut ibv_device);
        c"IBVERBS_1.1" fn ibv_open_device(*mut ibv_device) -> *mut ibv_context;
        c"IBVERBS_1.1" fn ibv_close_device(*mut ibv_context) -> c_int;
        c"IBVERBS_1.1" fn ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
        c"IBVERBS_1.1" fn ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
        c"IBVERBS_1.1" fn ibv_query_gid(*mut ibv_context, u8, c_int, *mut ibv_gid) -> c_int;
        c"IBVERBS_1.1" fn ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
        c"IBVERBS_1.1" fn ibv_get_async_event(*mut ibv_context, *mut ibv_async_event) -> c_int;
        c"IBVERBS_1.1" fn ibv_ack_async_event(*mut ibv_async_event);
        c"IBVERBS_1.1" fn ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
        c"IBVERBS_1.1" fn ibv_dealloc_pd(*mut ibv_pd) -> c_int;
        c"IBVERBS_1.7" fn ibv_reg_mr_iova(*mut ibv_pd, *mut c_void, usize, u64, u32) -> *mut ibv_mr;
        c"IBVERBS_1.1" fn ibv_dereg_mr(*mut ibv_mr) -> c_int;
        c"IBVERBS_1.0" fn ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
        c"IBVERBS_1.0" fn ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
        c"IBVERBS_1.1" fn ibv_get_cq_event(
            *mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void
        ) -> c_int;
        c"IBVERBS_1.1" fn ibv_ack_cq_events(*mut ibv_cq, u32);
        c"IBVERBS_1.1" fn ibv_wc_status_str(u32) -> *const c_char;
        c"IBVERBS_1.1" fn ibv_create_cq(
            *mut ibv_context, u32, *mut c_void, *mut ibv_comp_channel, c_int
        ) -> *mut ibv_cq;
        // C takes an `ibv_qp_init_attr`, with which the extended struct begins.
        c"IBVERBS_1.1" fn ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr_ex) -> *mut ibv_qp;
        c"IBVERBS_1.1" fn ibv_destroy_cq(*mut ibv_cq) -> c_int;
        c"IBVERBS_1.1" fn ibv_create_srq(*mut ibv_pd, *mut ibv_srq_init_attr) -> *mut ibv_srq;
        c"IBVERBS_1.1" fn ibv_destroy_srq(*mut ibv_srq) -> c_int;
        c"IBVERBS_1.1" fn ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, u32) -> c_int;
        c"IBVERBS_1.1" fn ibv_destroy_qp(*mut ibv_qp) -> c_int;
        c"IBVERBS_1.1" fn ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
        c"IBVERBS_1.1" fn ibv_destroy_ah(*mut ibv_ah) -> c_int;
    }
}

/// Declares a call that is inline in C, and goes through the operations of its object's context. Those are fixed when
/// the device is opened, so each object need look its own up only once.
macro_rules! inline_call {
    ($name:ident = $c:literal($object:ty $(, $argument:ident: $type:ty)*) at $index:ident) => {
        #[doc = concat!("`", $c, "` on one object.")]
        #[derive(Clone, Copy)]
        pub struct $name {
            object: *mut $object,
            call: unsafe extern "C" fn(*mut $object $(, $type)*) -> c_int,
        }

        impl $name {
            /// # Safety
            /// The object must be live.
            pub unsafe fn on(object: *mut $object) -> Self {
                // SAFETY: every provider fills in this entry, with a function of this type.
                Self { object, call: unsafe { std::mem::transmute_copy(&(*(*object).context).ops[$index]) } }
            }

            /// # Safety
            /// As for the C function: the object must be live, and the pointers valid.
            #[inline(always)]
            pub unsafe fn call(&self $(, $argument: $type)*) -> c_int {
                // SAFETY: as the caller promised.
                unsafe {
                    (self.call)(self.object $(, $argument)*)
                }
            }
        }
    };
}

inline_call!(PollCq = "ibv_poll_cq"(ibv_cq, most: c_int, completions: *mut ibv_wc) at OP_POLL_CQ);
inline_call!(ReqNotifyCq = "ibv_req_notify_cq"(ibv_cq, solicited_only: c_int) at OP_REQ_NOTIFY_CQ);
inline_call!(
    PostSrqRecv = "ibv_post_srq_recv"(ibv_srq, request: *mut ibv_recv_wr, refused: *mut *mut ibv_recv_wr) at OP_POST_SRQ_RECV
);
inline_call!(
    PostSend = "ibv_post_send"(ibv_qp, request: *mut ibv_send_wr, refused: *mut *mut ibv_send_wr) at OP_POST_SEND
);

/// The thread-domain calls, which are inline in C and so have no symbol.
#[derive(Clone, Copy)]
pub struct ThreadDomainOps {
    pub alloc_td: unsafe extern "C" fn(*mut ibv_context, *mut ibv_td_init_attr) -> *mut ibv_td,
    pub dealloc_td: unsafe extern "C" fn(*mut ibv_td) -> c_int,
    pub alloc_parent_domain:
        unsafe extern "C" fn(*mut ibv_context, *mut ibv_parent_domain_init_attr) -> *mut ibv_pd,
}

impl ThreadDomainOps {
    /// Takes the calls from the `verbs_context` that ends in `context`, if it has them.
    ///
    /// # Safety
    /// `context` must be open.
    pub unsafe fn of(context: *mut ibv_context) -> Option<Self> {
        // SAFETY: as the caller promised, and each entry has the type of its field.
        unsafe {
            Some(Self {
                alloc_td: extended_op(context, BEHIND_ALLOC_TD)?,
                dealloc_td: extended_op(context, BEHIND_DEALLOC_TD)?,
                alloc_parent_domain: extended_op(context, BEHIND_ALLOC_PARENT_DOMAIN)?,
            })
        }
    }
}

/// The XRC calls, which are inline in C and so have no symbol.
#[derive(Clone, Copy)]
pub struct XrcOps {
    pub open_xrcd: unsafe extern "C" fn(*mut ibv_context, *mut ibv_xrcd_init_attr) -> *mut ibv_xrcd,
    pub close_xrcd: unsafe extern "C" fn(*mut ibv_xrcd) -> c_int,
    pub create_srq_ex:
        unsafe extern "C" fn(*mut ibv_context, *mut ibv_srq_init_attr_ex) -> *mut ibv_srq,
}

impl XrcOps {
    /// Takes the calls from the `verbs_context` that ends in `context`, if it has them.
    ///
    /// # Safety
    /// `context` must be open.
    pub unsafe fn of(context: *mut ibv_context) -> Option<Self> {
        // SAFETY: as the caller promised, and each entry has the type of its field.
        unsafe {
            Some(Self {
                open_xrcd: extended_op(context, BEHIND_OPEN_XRCD)?,
                close_xrcd: extended_op(context, BEHIND_CLOSE_XRCD)?,
                create_srq_ex: extended_op(context, BEHIND_CREATE_SRQ_EX)?,
            })
        }
    }
}

/// # Safety
/// `context` must be open, and `F` the type of the entry that a `verbs_context` has `behind` bytes before it.
unsafe fn extended_op<F>(context: *mut ibv_context, behind: usize) -> Option<F> {
    // SAFETY: an extended context is the last field of a `verbs_context` of `sz` bytes, which
    // grows at its front. The entry is checked to lie within it.
    unsafe {
        let is_there = (*context).abi_compat.addr() == usize::MAX
            && context.byte_sub(BEHIND_SZ).cast::<usize>().read()
                >= size_of::<ibv_context>() + behind;
        if is_there { context.byte_sub(behind).cast::<Option<F>>().read() } else { None }
    }
}
