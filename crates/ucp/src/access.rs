//! Put, get, atomics and fence.
//!
//! Every form becomes the `_nbx` one. A form with no request lets go of one, whose failure the next flush reports.

use std::{
    ffi::{c_uint, c_void},
    ptr::{self, NonNull},
    sync::atomic::{Ordering, fence},
};

use drainline::{Atomic, Error, OpId, Update};

use crate::{
    abi::*,
    datatype::{Data, span},
    endpoint::Endpoint,
    memory::RemoteKey,
    request::Request,
    status::{Returned, Status},
    worker::{State, Worker},
};

/// Where the old word of an update goes.
#[derive(Clone, Copy)]
pub enum Reply {
    Nowhere,
    U32(NonNull<u32>),
    U64(NonNull<u64>),
}

impl Reply {
    #[inline(always)]
    pub fn store(self, old: u64) {
        // SAFETY: the caller keeps a reply buffer until its operation completes.
        unsafe {
            match self {
                Self::Nowhere => {}
                Self::U32(word) => word.write_unaligned(old as u32),
                Self::U64(word) => word.write_unaligned(old),
            }
        }
    }
}

impl Worker {
    /// Tries an access with `now`, where that is allowed, and otherwise gives it a request with `post`.
    #[inline(always)]
    fn access(
        &self,
        params: &ucp_request_param_t,
        reply: Reply,
        now: impl FnOnce(&mut State) -> Option<Result<(), Error>>,
        post: impl FnOnce(&mut State) -> OpId,
    ) -> Returned {
        self.enter(|worker| {
            if let Some(result) =
                params.may_end_at_once().then(|| now(&mut worker.state())).flatten()
            {
                return Status::of(result.map_err(|error| worker.failure(error))).returned();
            }
            if params.must_end_at_once() {
                return Status::NO_RESOURCE.returned();
            }
            let request = Request::begin(worker, params, false);
            request.set_reply(reply);
            let mut state = worker.state();
            state.accesses += 1;
            let op = post(&mut state);
            state.track(op, request)
        })
    }
}

/// # Safety
/// As for [`Data::new`].
#[inline(always)]
unsafe fn contiguous(
    buffer: *mut u8,
    count: usize,
    params: &ucp_request_param_t,
) -> Result<NonNull<[u8]>, Status> {
    // SAFETY: the caller has promised the same.
    match unsafe { Data::new(buffer, count, params) }? {
        Data::Contiguous(bytes) => Ok(bytes),
        Data::Scattered(_) => {
            Err(Status::unsupported("a put or get of data that is not contiguous"))
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_put_nbx(
    endpoint: &Endpoint,
    buffer: *mut u8,
    count: usize,
    address: u64,
    key: &RemoteKey,
    params: &ucp_request_param_t,
) -> Returned {
    let worker = endpoint.worker();
    // SAFETY: the caller describes a buffer, which is of bytes if there is no datatype.
    unsafe {
        if params.is_plain()
            && worker.is_unlocked()
            && let bytes = span(buffer, count).as_ref()
            && worker
                .state()
                .inner
                .put_now(&key.window, key.offset_of(address), bytes)
                .is_some_and(|result| result.is_ok())
        {
            return Status::OK.returned();
        }
        put(endpoint, buffer, count, address, key, params)
    }
}

/// # Safety
/// As for [`Data::new`].
#[inline(never)]
unsafe extern "C" fn put(
    endpoint: &Endpoint,
    buffer: *mut u8,
    count: usize,
    address: u64,
    key: &RemoteKey,
    params: &ucp_request_param_t,
) -> Returned {
    let (window, offset) = (&key.window, key.offset_of(address));
    // SAFETY: the caller describes a buffer, which stays as it is until the put completes, and is only read.
    unsafe {
        contiguous(buffer, count, params).map_or_else(Status::returned, |bytes| {
            let now = |state: &mut State| {
                let result = state.inner.try_put(window, offset, bytes.as_ref());
                Some(result).filter(|result| !matches!(result, Err(Error::Full(_))))
            };
            endpoint.worker().access(params, Reply::Nowhere, now, |state| {
                let view = state.view(bytes);
                state.inner.post_put(window, offset, view).id()
            })
        })
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_get_nbx(
    endpoint: &Endpoint,
    buffer: *mut u8,
    count: usize,
    address: u64,
    key: &RemoteKey,
    params: &ucp_request_param_t,
) -> Returned {
    let (window, offset) = (&key.window, key.offset_of(address));
    // SAFETY: the caller describes a buffer, which is ours until the get completes.
    unsafe {
        contiguous(buffer, count, params).map_or_else(Status::returned, |bytes| {
            let now = |state: &mut State| state.inner.get_now(window, offset, &mut *bytes.as_ptr());
            endpoint.worker().access(params, Reply::Nowhere, now, |state| {
                let view = state.view(bytes);
                state.inner.post_get(window, offset, view).id()
            })
        })
    }
}

/// Defines the older forms of a put or get.
macro_rules! older_forms {
    ($nbx:ident: $nb:ident, $nbi:ident, $blocking:ident) => {
        older_forms!(@ $nb(endpoint, callback: Callback) -> Returned, $nbx with callback, |returned| returned);
        older_forms!(@ $nbi(endpoint) -> Status, $nbx with None, leave_to_flush);
        older_forms!(@ $blocking(endpoint) -> Status, $nbx with None, |returned| endpoint.worker().wait(returned));
    };
    (@ $name:ident($endpoint:ident $(, $last:ident: $type:ty)?) -> $result:ty, $nbx:ident with $callback:expr, $then:expr) => {
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name(
            $endpoint: &Endpoint,
            buffer: *mut u8,
            len: usize,
            address: u64,
            key: &RemoteKey,
            $($last: $type)?
        ) -> $result {
            let params = ucp_request_param_t::calling($callback);
            // SAFETY: the caller describes a buffer.
            $then(unsafe { $nbx($endpoint, buffer, len, address, key, &params) })
        }
    };
}

older_forms!(ucp_put_nbx: ucp_put_nb, ucp_put_nbi, ucp_put);
older_forms!(ucp_get_nbx: ucp_get_nb, ucp_get_nbi, ucp_get);

#[inline(always)]
fn leave_to_flush(returned: Returned) -> Status {
    Request::in_returned(returned)
        .inspect(|request| request.release(false))
        .err()
        .unwrap_or(Status::IN_PROGRESS)
}

/// # Safety
/// `operand` must point at a `T`, and so must `reply` unless it is null.
#[inline(always)]
unsafe fn atomic<T>(opcode: c_uint, operand: *const T, reply: *mut T) -> Result<Atomic<T>, Status> {
    // SAFETY: the caller has promised that.
    let (operand, in_reply) = unsafe { (operand.read_unaligned(), || reply.read_unaligned()) };
    Ok(match (opcode, reply.is_null()) {
        (UCP_ATOMIC_OP_ADD, _) => Atomic::Add(operand),
        (UCP_ATOMIC_OP_AND, _) => Atomic::And(operand),
        (UCP_ATOMIC_OP_OR, _) => Atomic::Or(operand),
        (UCP_ATOMIC_OP_XOR, _) => Atomic::Xor(operand),
        (UCP_ATOMIC_OP_SWAP, false) => Atomic::Swap(operand),
        (UCP_ATOMIC_OP_CSWAP, false) => Atomic::CompareSwap { expected: operand, new: in_reply() },
        _ => {
            return Err(
                Status::INVALID_PARAM.because("an atomic is unknown, or lacks its reply buffer")
            );
        }
    })
}

/// # Safety
/// The arguments must be as `ucp_atomic_op_nbx` defines them.
#[inline(always)]
unsafe fn update(
    opcode: c_uint,
    operand: *const c_void,
    count: usize,
    params: &ucp_request_param_t,
) -> Result<(Update, Reply), Status> {
    let has = |bit| params.op_attr_mask & bit != 0;
    let reply =
        if has(UCP_OP_ATTR_FIELD_REPLY_BUFFER) { params.reply_buffer } else { ptr::null_mut() };
    let place = NonNull::new(reply);
    // SAFETY: the operand and any reply buffer are of the datatype's size.
    unsafe {
        match (count, if has(UCP_OP_ATTR_FIELD_DATATYPE) { params.datatype } else { 0 }) {
            (1, WORD_32) => Ok((
                atomic::<u32>(opcode, operand.cast(), reply.cast())?.into(),
                place.map_or(Reply::Nowhere, |place| Reply::U32(place.cast())),
            )),
            (1, WORD_64) => Ok((
                atomic::<u64>(opcode, operand.cast(), reply.cast())?.into(),
                place.map_or(Reply::Nowhere, |place| Reply::U64(place.cast())),
            )),
            _ => {
                Err(Status::INVALID_PARAM.because("an atomic must be of one word of 4 or 8 bytes"))
            }
        }
    }
}

const WORD_32: ucp_datatype_t = 4 << UCP_DATATYPE_SHIFT;
const WORD_64: ucp_datatype_t = 8 << UCP_DATATYPE_SHIFT;

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_op_nbx(
    endpoint: &Endpoint,
    opcode: c_uint,
    operand: *const c_void,
    count: usize,
    address: u64,
    key: &RemoteKey,
    params: &ucp_request_param_t,
) -> Returned {
    let (window, offset) = (&key.window, key.offset_of(address));
    // SAFETY: the caller gives such arguments.
    unsafe { update(opcode, operand, count, params) }.map_or_else(
        Status::returned,
        |(update, reply)| {
            endpoint.worker().access(
                params,
                reply,
                |state| {
                    Some(
                        state.inner.update_now(window, offset, update)?.map(|old| reply.store(old)),
                    )
                },
                |state| state.inner.post_update(window, offset, update).id(),
            )
        },
    )
}

/// An atomic in the older forms, which pass the operand by value and number the operations their own ways.
///
/// # Safety
/// `params` may have a reply buffer of `size`.
unsafe fn atomic_by_value(
    endpoint: &Endpoint,
    opcode: Option<&c_uint>,
    (value, size): (u64, usize),
    (address, key): (u64, &RemoteKey),
    params: ucp_request_param_t,
) -> Returned {
    let (opcode, narrow) = (opcode.copied().unwrap_or(c_uint::MAX), value as u32);
    let operand = if size == 4 { (&raw const narrow).cast() } else { (&raw const value).cast() };
    let params = params.typed((size as u64) << UCP_DATATYPE_SHIFT);
    // SAFETY: the operand is read before this returns, and only if `size` is that of one of the two.
    unsafe { ucp_atomic_op_nbx(endpoint, opcode, operand, 1, address, key, &params) }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_post(
    endpoint: &Endpoint,
    opcode: c_uint,
    value: u64,
    size: usize,
    address: u64,
    key: &RemoteKey,
) -> Status {
    let (opcode, params) = (POST_OPS.get(opcode as usize), ucp_request_param_t::default());
    // SAFETY: there is no reply buffer.
    match leave_to_flush(unsafe {
        atomic_by_value(endpoint, opcode, (value, size), (address, key), params)
    }) {
        Status::IN_PROGRESS => Status::OK,
        status => status,
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_atomic_fetch_nb(
    endpoint: &Endpoint,
    opcode: c_uint,
    value: u64,
    reply_buffer: *mut c_void,
    size: usize,
    address: u64,
    key: &RemoteKey,
    cb: Callback,
) -> Returned {
    let op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_REPLY_BUFFER;
    let params = ucp_request_param_t { op_attr_mask, cb, reply_buffer, ..Default::default() };
    // SAFETY: the caller gives a reply buffer of that size.
    unsafe {
        atomic_by_value(
            endpoint,
            FETCH_OPS.get(opcode as usize),
            (value, size),
            (address, key),
            params,
        )
    }
}

/// Accesses to one peer keep their order anyway, which leaves this processor's own loads and stores.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence() -> Status {
    fence(Ordering::SeqCst);
    Status::OK
}
