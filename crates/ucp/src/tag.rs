//! Tagged sends, receives and probes.
//!
//! A send that the link takes at once has no request. Every other operation has one. If that has a callback it
//! ends in a later progress call, so no callback runs before its request has been returned.

use std::{
    ffi::c_int,
    mem::{self, MaybeUninit},
    num::NonZeroUsize,
    ptr::NonNull,
};

use drainline::{Buffer, Peer, Selector, Wanted};

use crate::{
    abi::*,
    datatype::{Data, Packer, Scattered, Unpacker, span},
    endpoint::Endpoint,
    request::Request,
    status::{Returned, Status},
    worker::Worker,
};

/// A packed message up to this long is sent as the caller's own memory would be, without waiting for a match. A
/// longer one goes from a pool buffer, which a receiver on this host unpacks where it lies.
const PACKED_EAGERLY: usize = 64 << 10;

/// A `ucp_tag_message_h`: one more than the key of a claim.
type Message = NonZeroUsize;

/// What a probe returns for a message that it leaves in place.
const UNCLAIMED: Message = Message::MAX;

#[derive(Clone, Copy)]
struct Send<'a> {
    peer: Peer,
    tag: u64,
    is_synchronous: bool,
    params: &'a ucp_request_param_t,
}

impl Send<'_> {
    /// What to return, if the send needs no request.
    #[inline(always)]
    fn try_now(self, worker: &Worker, bytes: &[u8]) -> Option<Returned> {
        if !self.is_synchronous
            && self.params.may_end_at_once()
            && worker.state().inner.send_now(self.peer, self.tag, bytes)
        {
            return Some(Status::OK.returned());
        }
        self.params.must_end_at_once().then(|| Status::NO_RESOURCE.returned())
    }

    #[inline(always)]
    fn post(self, worker: &Worker, buffer: Buffer) -> Returned {
        let request = Request::begin(worker, self.params, false);
        let mut state = worker.state();
        let op = if self.is_synchronous {
            state.inner.post_send_sync(self.peer, self.tag, buffer)
        } else {
            state.inner.post_send(self.peer, self.tag, buffer)
        };
        state.track(op, request)
    }

    #[inline(never)]
    fn pack(self, worker: &Worker, data: Scattered) -> Result<Returned, Status> {
        let (packer, len) = Packer::start(data);
        if len > PACKED_EAGERLY && !self.params.must_end_at_once() {
            let allocated = worker.state().inner.alloc(len);
            let mut buffer = allocated.map_err(|error| Status::NO_MEMORY.because(error))?;
            packer.pack(&mut buffer)?;
            return Ok(self.post(worker, buffer));
        }
        let mut bytes = mem::take(&mut worker.state().scratch);
        bytes.resize(len, 0);
        packer.pack(&mut bytes)?;
        let Some(returned) = self.try_now(worker, &bytes) else {
            return Ok(self.post(worker, bytes.into()));
        };
        worker.state().scratch = bytes;
        Ok(returned)
    }
}

/// # Safety
/// As for [`Data::new`].
#[inline(never)]
unsafe extern "C" fn send(
    endpoint: &Endpoint,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    params: &ucp_request_param_t,
    is_synchronous: bool,
) -> Returned {
    let send = Send { peer: endpoint.peer, tag, is_synchronous, params };
    endpoint.worker().enter(
        #[inline(always)]
        // SAFETY: the buffer stays as it is until the send completes, and is only read.
        move |worker| unsafe {
            match Data::new(buffer, count, params) {
                Ok(Data::Contiguous(bytes)) => {
                    send.try_now(worker, bytes.as_ref()).unwrap_or_else(|| {
                        let view = worker.state().view(bytes);
                        send.post(worker, view)
                    })
                }
                Ok(Data::Scattered(data)) => {
                    send.pack(worker, data).unwrap_or_else(Status::returned)
                }
                Err(status) => status.returned(),
            }
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbx(
    endpoint: &Endpoint,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    params: &ucp_request_param_t,
) -> Returned {
    let worker = endpoint.worker();
    // SAFETY: the caller describes a buffer, which is of bytes if there is no datatype.
    unsafe {
        if params.is_plain()
            && worker.is_unlocked()
            && worker.state().inner.send_now(endpoint.peer, tag, span(buffer, count).as_ref())
        {
            return Status::OK.returned();
        }
        send(endpoint, buffer, count, tag, params, false)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: &Endpoint,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    params: &ucp_request_param_t,
) -> Returned {
    let worker = endpoint.worker();
    // SAFETY: the caller describes a buffer, which is of bytes if there is no datatype.
    unsafe {
        if params.is_unusual() || !worker.is_unlocked() {
            return send(endpoint, buffer, count, tag, params, true);
        }
        let view = worker.state().view(span(buffer, count));
        Send { peer: endpoint.peer, tag, is_synchronous: true, params }.post(worker, view)
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nb(
    endpoint: &Endpoint,
    buffer: *mut u8,
    count: usize,
    datatype: ucp_datatype_t,
    tag: u64,
    callback: Callback,
) -> Returned {
    let params = ucp_request_param_t::calling(callback).typed(datatype);
    // SAFETY: the caller describes a buffer.
    unsafe { send(endpoint, buffer, count, tag, &params, false) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_sync_nb(
    endpoint: &Endpoint,
    buffer: *mut u8,
    count: usize,
    datatype: ucp_datatype_t,
    tag: u64,
    callback: Callback,
) -> Returned {
    let params = ucp_request_param_t::calling(callback).typed(datatype);
    // SAFETY: the caller describes a buffer.
    unsafe { send(endpoint, buffer, count, tag, &params, true) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_send_nbr(
    endpoint: &Endpoint,
    buffer: *mut u8,
    count: usize,
    datatype: ucp_datatype_t,
    tag: u64,
    request: Returned,
) -> Status {
    let params = ucp_request_param_t::using(request).typed(datatype);
    // SAFETY: the caller describes a buffer.
    Status::in_returned(unsafe { send(endpoint, buffer, count, tag, &params, false) })
}

/// # Safety
/// As for [`Data::new`], inside [`Worker::enter`].
#[inline(always)]
unsafe fn receive(
    worker: &Worker,
    buffer: *mut u8,
    count: usize,
    wanted: Wanted,
    params: &ucp_request_param_t,
) -> Returned {
    if params.must_end_at_once() {
        return Status::unsupported("UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL on a receive").returned();
    }
    // SAFETY: the caller has promised the same.
    match unsafe { Data::new(buffer, count, params) } {
        Ok(Data::Contiguous(mut bytes)) => {
            let request = Request::begin(worker, params, true);
            // SAFETY: the buffer is ours until the receive completes.
            unsafe {
                if params.has_callback() {
                    return post_receive(worker, bytes, wanted, request);
                }
                if let Some(envelope) = worker.state().inner.recv_now(wanted, bytes.as_mut()) {
                    return request.received_at_once(envelope.into());
                }
                let returned = post_receive(worker, bytes, wanted, request);
                worker.finish_if_done(request);
                returned
            }
        }
        Ok(Data::Scattered(data)) => receive_scattered(worker, data, wanted, params),
        Err(status) => status.returned(),
    }
}

/// # Safety
/// The bytes must be ours until the receive completes.
#[inline(always)]
unsafe fn post_receive(
    worker: &Worker,
    bytes: NonNull<[u8]>,
    wanted: Wanted,
    request: Request,
) -> Returned {
    let mut state = worker.state();
    // SAFETY: the caller has promised that.
    let view = unsafe { state.view(bytes) };
    let op = state.inner.post_recv(wanted, view);
    state.track(op, request)
}

#[inline(never)]
fn receive_scattered(
    worker: &Worker,
    data: Scattered,
    wanted: Wanted,
    params: &ucp_request_param_t,
) -> Returned {
    let (unpacker, limit) = Unpacker::start(data);
    let request = Request::begin(worker, params, true);
    request.set_unpacker(unpacker);
    if let Some(bytes) = request.make_landing(limit) {
        // SAFETY: the request ends only when the receive has.
        return unsafe { post_receive(worker, bytes, wanted, request) };
    }
    let mut state = worker.state();
    let op = state.inner.post_recv_loan(wanted, limit);
    state.track(op, request)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbx(
    worker: &Worker,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    params: &ucp_request_param_t,
) -> Returned {
    // SAFETY: the caller describes a buffer, which is of bytes if there is no datatype.
    unsafe {
        if params.is_unusual() || !worker.is_unlocked() || worker.state().inner.has_unexpected() {
            return receive_matching(worker, buffer, count, tag, mask, params);
        }
        let request = Request::begin(worker, params, true);
        post_receive(worker, span(buffer, count), Selector::masked(tag, mask).into(), request)
    }
}

/// # Safety
/// As for [`Data::new`].
#[inline(never)]
unsafe extern "C" fn receive_matching(
    worker: &Worker,
    buffer: *mut u8,
    count: usize,
    tag: u64,
    mask: u64,
    params: &ucp_request_param_t,
) -> Returned {
    worker.enter(
        #[inline(always)]
        // SAFETY: the caller describes a buffer.
        move |worker| unsafe {
            receive(worker, buffer, count, Selector::masked(tag, mask).into(), params)
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nb(
    worker: &Worker,
    buffer: *mut u8,
    count: usize,
    datatype: ucp_datatype_t,
    tag: u64,
    mask: u64,
    callback: Callback,
) -> Returned {
    let params = ucp_request_param_t::calling(callback).typed(datatype);
    // SAFETY: the caller describes a buffer.
    unsafe { ucp_tag_recv_nbx(worker, buffer, count, tag, mask, &params) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_recv_nbr(
    worker: &Worker,
    buffer: *mut u8,
    count: usize,
    datatype: ucp_datatype_t,
    tag: u64,
    mask: u64,
    request: Returned,
) -> Status {
    let params = ucp_request_param_t::using(request).typed(datatype);
    // SAFETY: the caller describes a buffer.
    let returned = unsafe { ucp_tag_recv_nbx(worker, buffer, count, tag, mask, &params) };
    Status::of(Request::in_returned(returned).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: &Worker,
    tag: u64,
    mask: u64,
    remove: c_int,
    info: &mut MaybeUninit<ucp_tag_recv_info>,
) -> Option<Message> {
    worker.enter(
        #[inline(always)]
        move |worker| {
            let (mut state, selector) = (worker.state(), Selector::masked(tag, mask));
            // Only a selector that names a peer can fail.
            let (envelope, message) = if remove == 0 {
                (state.inner.probe(selector).ok()??, UNCLAIMED)
            } else {
                let claim = state.inner.claim(selector).ok()??;
                (claim.envelope(), Message::MIN.saturating_add(state.claims.insert(claim)))
            };
            info.write(envelope.into());
            Some(message)
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nbx(
    worker: &Worker,
    buffer: *mut u8,
    count: usize,
    message: Option<Message>,
    params: &ucp_request_param_t,
) -> Returned {
    worker.enter(
        #[inline(always)]
        move |worker| {
            let key = message.map_or(usize::MAX, |message| message.get() - 1);
            let Some(claim) = worker.state().claims.get(key).copied() else {
                let reason = "the message handle is not from a probe that removed its message";
                return Status::INVALID_PARAM.because(reason).returned();
            };
            // SAFETY: the caller describes a buffer.
            let returned = unsafe { receive(worker, buffer, count, claim.into(), params) };
            if Request::in_returned(returned).is_ok() {
                worker.state().claims.try_remove(key);
            }
            returned
        },
    )
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_tag_msg_recv_nb(
    worker: &Worker,
    buffer: *mut u8,
    count: usize,
    datatype: ucp_datatype_t,
    message: Option<Message>,
    callback: Callback,
) -> Returned {
    let params = ucp_request_param_t::calling(callback).typed(datatype);
    // SAFETY: the caller describes a buffer.
    unsafe { ucp_tag_msg_recv_nbx(worker, buffer, count, message, &params) }
}
