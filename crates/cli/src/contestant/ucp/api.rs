//! The part of libucp's C interface that the benchmarks call, looked up at run time.
//!
//! libucp reads only the fields of a parameter block that its mask names, so the blocks here end at the last
//! field in use.

use std::{
    ffi::{CStr, c_char, c_int, c_void},
    path::Path,
};

use anyhow::{Context, Result, anyhow};

pub type Handle = *mut c_void;
pub type Status = i8;

pub const OK: Status = 0;
pub const IN_PROGRESS: Status = 1;

/// The oldest interface that has the `_nbx` calls.
pub const API_VERSION: (u32, u32) = (1, 10);
pub const FEATURE_TAG: u64 = 1;
pub const FEATURE_RMA: u64 = 1 << 1;
pub const FEATURE_AMO64: u64 = 1 << 3;
pub const FEATURE_WAKEUP: u64 = 1 << 4;
pub const THREAD_MODE_SINGLE: u64 = 0;
pub const THREAD_MODE_MULTI: u64 = 2;
pub const ATOMIC_ADD: u32 = 0;
pub const DATATYPE_WORD: u64 = 8 << 3;
pub const OP_FIELD_REQUEST: u32 = 1;
pub const OP_FIELD_DATATYPE: u32 = 1 << 3;
pub const OP_FIELD_REPLY_BUFFER: u32 = 1 << 5;
pub const OP_NO_IMMEDIATE_COMPLETION: u32 = 1 << 16;

/// A parameter or attribute block whose first field, bit 0 of its mask, is the only one in use.
#[repr(C)]
pub struct FirstField {
    mask: u64,
    pub value: u64,
    /// `ucp_init_version` copies its whole block.
    unused: [u64; 30],
}

impl FirstField {
    pub fn new(value: u64) -> Self {
        Self { mask: 1, value, unused: [0; 30] }
    }

    /// In `ucp_params_t`, says that the context's workers run on different threads.
    pub fn with_workers_on_threads(mut self) -> Self {
        self.mask |= 1 << 5;
        self.unused[4] = 1;
        self
    }
}

/// `ucp_request_param_t`.
#[repr(C)]
pub struct RequestParams {
    mask: u32,
    flags: u32,
    pub request: Handle,
    callback: usize,
    datatype: u64,
    user_data: usize,
    pub reply_buffer: *mut u8,
    unused: [u64; 6],
}

impl RequestParams {
    pub fn new(mask: u32) -> Self {
        // SAFETY: every field is a number or a raw pointer.
        Self { mask, ..unsafe { std::mem::zeroed() } }
    }

    pub fn typed(self, datatype: Option<u64>) -> Self {
        let Some(datatype) = datatype else { return self };
        Self { mask: self.mask | OP_FIELD_DATATYPE, datatype, ..self }
    }
}

/// `ucp_tag_recv_info_t`.
#[repr(C)]
#[derive(Default)]
pub struct TagInfo {
    tag: u64,
    pub len: usize,
}

/// `ucp_mem_map_params_t`, and `ucp_mem_attr_t`, which begins alike.
#[repr(C)]
pub struct MemoryParams {
    mask: u64,
    pub address: *mut u8,
    len: usize,
    flags: u32,
}

impl MemoryParams {
    /// Asks libucp to allocate `len` bytes.
    pub fn allocate(len: usize) -> Self {
        Self { mask: 0b110, address: std::ptr::null_mut(), len, flags: 0b10 }
    }

    /// Asks libucp to register the caller's memory.
    pub fn register(address: *mut u8, len: usize) -> Self {
        Self { mask: 0b11, address, len, flags: 0 }
    }

    /// Asks where an allocation is.
    pub fn locate() -> Self {
        Self { mask: 1, address: std::ptr::null_mut(), len: 0, flags: 0 }
    }
}

/// `ucp_generic_dt_ops_t`, for a state of type `S`.
#[repr(C)]
pub struct GenericOps<S> {
    pub start_pack: extern "C" fn(Handle, *mut S, usize) -> *mut S,
    pub start_unpack: extern "C" fn(Handle, *mut S, usize) -> *mut S,
    pub packed_size: extern "C" fn(&S) -> usize,
    pub pack: unsafe extern "C" fn(&S, usize, *mut u8, usize) -> usize,
    pub unpack: unsafe extern "C" fn(&S, usize, *const u8, usize) -> Status,
    pub finish: extern "C" fn(*mut S),
}

pub type SendFunction =
    unsafe extern "C" fn(Handle, *const u8, usize, u64, &RequestParams) -> Handle;

macro_rules! api {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Api {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
        }

        impl Api {
            /// Loads the library for good: UCX patches the allocator, and cannot be unloaded.
            pub fn load(path: &Path) -> Result<&'static Self> {
                // SAFETY: the user has named this file as a libucp, whose functions have these types.
                let find = || unsafe {
                    let library = Box::leak(Box::new(libloading::Library::new(path)?));
                    anyhow::Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* })
                };
                let api = find().with_context(|| {
                    format!("cannot use {} as a libucp of UCX 1.10 or later", path.display())
                })?;
                Ok(Box::leak(Box::new(api)))
            }
        }
    };
}

api! {
    ucp_get_version_string() -> *const c_char;
    ucs_status_string(Status) -> *const c_char;
    ucp_init_version(u32, u32, &FirstField, Handle, &mut Handle) -> Status;
    ucp_context_query(Handle, &mut FirstField) -> Status;
    ucp_cleanup(Handle);
    ucp_worker_create(Handle, &FirstField, &mut Handle) -> Status;
    ucp_worker_query(Handle, &mut FirstField) -> Status;
    ucp_worker_destroy(Handle);
    ucp_worker_get_address(Handle, &mut *mut u8, &mut usize) -> Status;
    ucp_worker_release_address(Handle, *mut u8);
    ucp_worker_progress(Handle) -> u32;
    ucp_worker_wait(Handle) -> Status;
    ucp_ep_create(Handle, &FirstField, &mut Handle) -> Status;
    ucp_ep_close_nbx(Handle, &RequestParams) -> Handle;
    ucp_tag_send_nbx(Handle, *const u8, usize, u64, &RequestParams) -> Handle;
    ucp_tag_send_sync_nbx(Handle, *const u8, usize, u64, &RequestParams) -> Handle;
    ucp_tag_probe_nb(Handle, u64, u64, c_int, &mut TagInfo) -> Handle;
    ucp_tag_msg_recv_nbx(Handle, *mut u8, usize, Handle, &RequestParams) -> Handle;
    ucp_tag_recv_nbx(Handle, *mut u8, usize, u64, u64, &RequestParams) -> Handle;
    ucp_tag_recv_request_test(Handle, &mut TagInfo) -> Status;
    ucp_request_check_status(Handle) -> Status;
    ucp_request_free(Handle);
    ucp_mem_map(Handle, &MemoryParams, &mut Handle) -> Status;
    ucp_mem_query(Handle, &mut MemoryParams) -> Status;
    ucp_mem_unmap(Handle, Handle) -> Status;
    ucp_ep_flush_nbx(Handle, &RequestParams) -> Handle;
    ucp_dt_create_generic(*const c_void, Handle, &mut u64) -> Status;
    ucp_dt_destroy(u64);
    ucp_rkey_pack(Handle, Handle, &mut *mut u8, &mut usize) -> Status;
    ucp_rkey_buffer_release(*mut u8);
    ucp_ep_rkey_unpack(Handle, *const u8, &mut Handle) -> Status;
    ucp_rkey_destroy(Handle);
    ucp_put_nbx(Handle, *const u8, usize, u64, Handle, &RequestParams) -> Handle;
    ucp_get_nbx(Handle, *mut u8, usize, u64, Handle, &RequestParams) -> Handle;
    ucp_atomic_op_nbx(Handle, u32, &u64, usize, u64, Handle, &RequestParams) -> Handle;
}

impl Api {
    pub fn version(&self) -> String {
        // SAFETY: the function returns a static string.
        unsafe { CStr::from_ptr((self.ucp_get_version_string)()) }.to_string_lossy().into_owned()
    }

    #[inline(always)]
    pub fn check(&self, action: &str, status: Status) -> Result<()> {
        if status == OK { Ok(()) } else { Err(self.error(action, status)) }
    }

    /// Whether what an `_nbx` call returned is a request in progress.
    #[inline(always)]
    pub fn is_pending(&self, action: &str, returned: Handle) -> Result<bool> {
        match returned as isize {
            0 => Ok(false),
            status @ -100..0 => Err(self.error(action, status as Status)),
            _ => Ok(true),
        }
    }

    #[cold]
    fn error(&self, action: &str, status: Status) -> anyhow::Error {
        // SAFETY: the function returns a terminated string for any status.
        let text = unsafe { CStr::from_ptr((self.ucs_status_string)(status)) };
        anyhow!("libucp cannot {action}: {}", text.to_string_lossy())
    }
}
