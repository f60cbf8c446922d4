//! Mapped memory and its keys. Each mapping is a window, which every worker of the context serves.
//!
//! UCP names remote memory by its owner's addresses, so a packed key is a window's key and then its start.

use std::{
    ffi::c_uint,
    mem::MaybeUninit,
    ptr::{self, NonNull},
};

use drainline::{RemoteWindow, Window, WindowKey};

use crate::{
    abi::*,
    context::{Context, given},
    datatype::check_memory_type,
    endpoint::Endpoint,
    status::Status,
};

const REMOTE_ACCESS: c_uint = UCP_MEM_MAP_PROT_REMOTE_READ | UCP_MEM_MAP_PROT_REMOTE_WRITE;

pub struct Mapped {
    window: Window,
    /// A window is open to reads and writes alike, so one that should not be gives out no key.
    has_key: bool,
}

#[derive(Clone, Copy)]
#[repr(C)]
struct PackedKey {
    key: [u8; WindowKey::LEN],
    start: [u8; 8],
}

/// A `ucp_rkey_h`.
pub struct RemoteKey {
    pub window: RemoteWindow,
    start: u64,
}

impl RemoteKey {
    /// An address before the window gives an offset far beyond it.
    #[inline(always)]
    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.start)
    }
}

/// # Safety
/// `params` must be as UCP defines them.
unsafe fn map(context: &Context, params: &ucp_mem_map_params) -> Result<Mapped, Status> {
    let invalid = |reason| Status::INVALID_PARAM.because(format_args!("ucp_mem_map {reason}"));
    given!(params.memory_type, UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE)
        .map_or(Ok(()), check_memory_type)?;
    let len = given!(params.length, UCP_MEM_MAP_PARAM_FIELD_LENGTH)
        .ok_or_else(|| invalid("was given no length"))?;
    let start = given!(params.address, UCP_MEM_MAP_PARAM_FIELD_ADDRESS).and_then(NonNull::new);
    let flags = given!(params.flags, UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
    let (allocates, is_fixed) = (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0);
    let windows = &context.windows;
    let window = match (allocates, is_fixed, start) {
        (true, true, Some(start)) => windows.allocate_at(start, len),
        (_, true, _) => return Err(invalid("needs an address and UCP_MEM_MAP_ALLOCATE to fix it")),
        (true, false, _) => windows.allocate(len),
        (false, false, None) if len > 0 => return Err(invalid("was given no memory to map")),
        // SAFETY: the caller keeps the memory until it is unmapped, and its key goes out only if it is writable.
        (false, false, _) => unsafe { windows.expose(start.unwrap_or(NonNull::dangling()), len) },
    };
    let protection = given!(params.prot, UCP_MEM_MAP_PARAM_FIELD_PROT).unwrap_or(REMOTE_ACCESS);
    Ok(Mapped {
        window: window.map_err(|error| Status::NO_MEMORY.because(error))?,
        has_key: protection & REMOTE_ACCESS == REMOTE_ACCESS,
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_mem_map(
    context: &Context,
    params: &ucp_mem_map_params,
    out: &mut MaybeUninit<Box<Mapped>>,
) -> Status {
    // SAFETY: the caller gives such parameters.
    Status::of(unsafe { map(context, params) }.map(|mapped| _ = out.write(Box::new(mapped))))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_unmap(_: *const Context, _: Option<Box<Mapped>>) -> Status {
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_mem_query(mapped: &Mapped, attr: &mut ucp_mem_attr) -> Status {
    if attr.field_mask & UCP_MEM_ATTR_FIELD_ADDRESS != 0 {
        attr.address = mapped.window.as_ptr();
    }
    if attr.field_mask & UCP_MEM_ATTR_FIELD_LENGTH != 0 {
        attr.length = mapped.window.len();
    }
    if attr.field_mask & UCP_MEM_ATTR_FIELD_MEM_TYPE != 0 {
        attr.mem_type = UCS_MEMORY_TYPE_HOST;
    }
    Status::OK
}

/// Advice may be ignored, and this is.
#[unsafe(no_mangle)]
extern "C" fn ucp_mem_advise() -> Status {
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_pack(
    _: *const Context,
    Mapped { window, has_key }: &Mapped,
    packed: &mut MaybeUninit<Box<PackedKey>>,
    len: &mut MaybeUninit<usize>,
) -> Status {
    if !has_key {
        return Status::unsupported(
            "a key to memory that is not both remotely readable and writable",
        );
    }
    let start = (window.as_ptr().addr() as u64).to_le_bytes();
    packed.write(Box::new(PackedKey { key: window.key().to_bytes(), start }));
    len.write(size_of::<PackedKey>());
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_buffer_release(_: Option<Box<PackedKey>>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_rkey_unpack(
    endpoint: &Endpoint,
    &PackedKey { key, start }: &PackedKey,
    out: &mut MaybeUninit<Box<RemoteKey>>,
) -> Status {
    let (key, start) = (WindowKey::from_bytes(key), u64::from_le_bytes(start));
    Status::of(endpoint.worker().enter(|worker| {
        let opened = worker.state().inner.open_window(endpoint.peer, &key);
        let window = opened.map_err(|error| worker.failure(error))?;
        out.write(Box::new(RemoteKey { window, start }));
        Ok(())
    }))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_destroy(_: Option<Box<RemoteKey>>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_rkey_ptr(
    key: &RemoteKey,
    address: u64,
    out: &mut MaybeUninit<*mut u8>,
) -> Status {
    let offset = key.offset_of(address);
    let (status, pointer) = match key.window.mapping() {
        Some(start) if offset < key.window.len() => {
            (Status::OK, start.as_ptr().wrapping_add(offset as usize))
        }
        _ => (Status::INVALID_ADDR, ptr::null_mut()),
    };
    out.write(pointer);
    status
}
