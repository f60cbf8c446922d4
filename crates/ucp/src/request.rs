//! Requests. The caller's pointer is the end of our header, and the start of its own area.
//!
//! Only `status` is read without the worker's lock. Storing it hands the request back, perhaps to a thread that
//! has it on its stack, so nothing touches the header afterwards unless the caller has released it.

use std::{
    alloc::{self, Layout},
    cell::{Cell, RefCell},
    ffi::c_void,
    mem::MaybeUninit,
    ptr::{self, NonNull},
    sync::atomic::{AtomicI8, Ordering},
};

use drainline::OpId;

use crate::{
    abi::*,
    access::Reply,
    datatype::Unpacker,
    status::{Returned, Status},
    worker::Worker,
};

/// How many bytes below a request pointer are ours. It keeps the caller's area aligned as `malloc` would.
pub const HEADER_SIZE: usize = size_of::<Header>().next_multiple_of(16);

/// The most bytes that a receive which is not contiguous keeps in its request, where a loan would cost more.
const LANDING: usize = 64;

/// Who lets go of a request's memory.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    /// The caller, who provided it.
    Caller,
    /// The pool, when the caller frees it.
    Pool,
    /// The pool, when it completes.
    Nobody,
}

/// In a request of the caller's this begins uninitialised, so each field that is not always set says so.
struct Header {
    status: AtomicI8,
    owner: Cell<Owner>,
    is_receive: bool,
    has_landing: Cell<bool>,
    callback: Cell<Callback>,
    /// Set if there is a callback.
    user_data: MaybeUninit<*mut c_void>,
    worker: NonNull<Worker>,
    /// Set once the operation is posted.
    op: Cell<MaybeUninit<OpId>>,
    /// Set when a receive completes.
    info: Cell<MaybeUninit<ucp_tag_recv_info>>,
    /// Set for a receive that is not contiguous.
    unpacker: Cell<MaybeUninit<Unpacker>>,
    /// Set if it `has_landing`.
    landing: Cell<MaybeUninit<[u8; LANDING]>>,
    /// Set for a one-sided access.
    reply: Cell<MaybeUninit<Reply>>,
    /// Set while it is free.
    next: Cell<MaybeUninit<Option<Request>>>,
}

/// The caller's pointer to a request whose header is valid.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Request(NonNull<c_void>);

impl Request {
    /// Takes the request that `params` gives, or else one from the worker's pool.
    #[inline(always)]
    pub fn begin(worker: &Worker, params: &ucp_request_param_t, is_receive: bool) -> Self {
        let mask = params.op_attr_mask;
        let (request, owner) = if mask & UCP_OP_ATTR_FIELD_REQUEST != 0 {
            // SAFETY: the caller gives a request with room for a header below it.
            (Self(unsafe { NonNull::new_unchecked(params.request) }), Owner::Caller)
        } else {
            (worker.requests.take(), Owner::Pool)
        };
        let has = |bit| mask & bit != 0;
        // Only a callback is given the user's data.
        let (callback, user_data) = if has(UCP_OP_ATTR_FIELD_CALLBACK) {
            let given =
                if has(UCP_OP_ATTR_FIELD_USER_DATA) { params.user_data } else { ptr::null_mut() };
            (params.cb, MaybeUninit::new(given))
        } else {
            (None, MaybeUninit::uninit())
        };
        let header = Header {
            status: AtomicI8::new(Status::IN_PROGRESS.0),
            owner: Cell::new(owner),
            is_receive,
            has_landing: Cell::new(false),
            callback: Cell::new(callback),
            user_data,
            worker: worker.into(),
            op: Cell::new(MaybeUninit::uninit()),
            info: Cell::new(MaybeUninit::uninit()),
            unpacker: Cell::new(MaybeUninit::uninit()),
            landing: Cell::new(MaybeUninit::uninit()),
            reply: Cell::new(MaybeUninit::uninit()),
            next: Cell::new(MaybeUninit::uninit()),
        };
        // SAFETY: the room is there, and no operation is using it.
        unsafe { request.start().write(header) };
        request
    }

    #[inline(always)]
    fn start(self) -> *mut Header {
        self.0.as_ptr().wrapping_byte_sub(HEADER_SIZE).cast()
    }

    #[inline(always)]
    fn header(&self) -> &Header {
        // SAFETY: a request is used only between `begin` and the caller's letting go of it, or in the pool.
        unsafe { &*self.start() }
    }

    #[inline(always)]
    fn worker<'a>(self) -> &'a Worker {
        // SAFETY: the caller uses no request after its worker is destroyed.
        unsafe { self.header().worker.as_ref() }
    }

    #[inline(always)]
    pub fn status(self) -> Status {
        Status(self.header().status.load(Ordering::Acquire))
    }

    /// Notes the operation, and gives the pointer to return to the caller.
    #[inline(always)]
    pub fn posted(self, op: OpId) -> Returned {
        self.header().op.set(MaybeUninit::new(op));
        self.0.as_ptr()
    }

    /// The operation, if this is a receive in progress.
    pub fn pending_receive(self) -> Option<OpId> {
        let is_pending = self.header().is_receive && self.status() == Status::IN_PROGRESS;
        // SAFETY: a request is posted before anyone else learns of it.
        is_pending.then(|| unsafe { self.header().op.get().assume_init() })
    }

    pub fn set_unpacker(self, unpacker: Unpacker) {
        self.header().unpacker.set(MaybeUninit::new(unpacker));
    }

    /// Room for `len` packed bytes, if they are few. It lasts until the request ends.
    pub fn make_landing(self, len: usize) -> Option<NonNull<[u8]>> {
        let header = self.header();
        (len <= LANDING).then(|| {
            header.has_landing.set(true);
            header.landing.set(MaybeUninit::new([0; LANDING]));
            NonNull::slice_from_raw_parts(NonNull::from(&header.landing).cast(), len)
        })
    }

    #[inline(always)]
    pub fn has_landing(self) -> bool {
        self.header().has_landing.get()
    }

    /// # Safety
    /// One must have been set, and not taken.
    pub unsafe fn take_unpacker(self) -> Unpacker {
        // SAFETY: the caller has promised that.
        unsafe { self.header().unpacker.replace(MaybeUninit::uninit()).assume_init() }
    }

    pub fn set_reply(self, reply: Reply) {
        self.header().reply.set(MaybeUninit::new(reply));
    }

    /// # Safety
    /// One must have been set.
    pub unsafe fn reply(self) -> Reply {
        // SAFETY: the caller has promised that.
        unsafe { self.header().reply.get().assume_init() }
    }

    /// Whether nobody will learn how it ended.
    pub fn is_abandoned(self) -> bool {
        self.header().owner.get() == Owner::Nobody && self.header().callback.get().is_none()
    }

    /// Ends a request that is not a receive.
    #[inline(always)]
    pub fn complete(self, status: Status) {
        self.end(status, None);
    }

    #[inline(always)]
    pub fn complete_receive(self, status: Status, info: ucp_tag_recv_info) {
        self.header().info.set(MaybeUninit::new(info));
        self.end(status, Some(info));
    }

    /// Ends a receive that has just begun and has no callback, and gives the pointer to return to the caller.
    #[inline(always)]
    pub fn received_at_once(self, info: ucp_tag_recv_info) -> Returned {
        self.header().info.set(MaybeUninit::new(info));
        self.header().status.store(Status::OK.0, Ordering::Relaxed);
        self.0.as_ptr()
    }

    #[inline(always)]
    fn end(self, status: Status, info: Option<ucp_tag_recv_info>) {
        let header = self.header();
        let (callback, owner) = (header.callback.get(), header.owner.get());
        if let Some(callback) = callback {
            // SAFETY: the data was set with the callback, and these are the arguments of this kind of callback.
            unsafe {
                let (request, data) = (self.0.as_ptr(), header.user_data.assume_init());
                header.status.store(status.0, Ordering::Release);
                match info {
                    Some(mut info) => callback(request, status.0, (&raw mut info).cast(), data),
                    None => callback(request, status.0, data, ptr::null_mut()),
                }
            }
        } else {
            header.status.store(status.0, Ordering::Release);
        }
        if owner == Owner::Nobody {
            self.worker().requests.put(self);
        }
    }

    /// Lets the request finish with nobody waiting for it.
    #[inline(always)]
    pub fn release(self, keeps_callback: bool) {
        self.worker().enter(move |worker| match self.header().owner.get() {
            Owner::Pool if self.status() != Status::IN_PROGRESS => worker.requests.put(self),
            Owner::Pool => {
                self.header().owner.set(Owner::Nobody);
                self.header().callback.update(|callback| callback.filter(|_| keeps_callback));
            }
            Owner::Caller | Owner::Nobody => {}
        });
    }

    /// The request in what a call returned, or else the status that it ended with.
    #[inline(always)]
    pub fn in_returned(returned: Returned) -> Result<Self, Status> {
        match (Status::in_returned(returned), NonNull::new(returned)) {
            (Status::IN_PROGRESS, Some(request)) => Ok(Self(request)),
            (status, _) => Err(status),
        }
    }
}

/// The size of a context's requests, and the hooks for the caller's area.
#[derive(Clone, Copy)]
pub struct Shape {
    layout: Layout,
    init: RequestHook,
    cleanup: RequestHook,
}

impl Shape {
    pub fn new(size: usize, init: RequestHook, cleanup: RequestHook) -> Result<Self, Status> {
        let layout = Layout::from_size_align(size.saturating_add(HEADER_SIZE), 64)
            .map_err(|_| Status::INVALID_PARAM.because("request_size is impossibly large"))?;
        Ok(Self { layout, init, cleanup })
    }
}

/// A worker's requests. The caller's area is initialised once for each, as in UCX, and not at each reuse.
pub struct Pool {
    shape: Shape,
    first_free: Cell<Option<Request>>,
    all: RefCell<Vec<Request>>,
}

impl Pool {
    pub fn new(shape: Shape) -> Self {
        Self { shape, first_free: Cell::new(None), all: RefCell::default() }
    }

    #[inline(always)]
    fn take(&self) -> Request {
        let Some(request) = self.first_free.get() else { return self.grow() };
        // SAFETY: `put` set it.
        self.first_free.set(unsafe { request.header().next.get().assume_init() });
        request
    }

    #[inline(always)]
    fn put(&self, request: Request) {
        request.header().owner.set(Owner::Nobody);
        request.header().next.set(MaybeUninit::new(self.first_free.replace(Some(request))));
    }

    #[cold]
    fn grow(&self) -> Request {
        let Shape { layout, init, .. } = self.shape;
        // SAFETY: the layout has room for a header, after which the hook expects the area that it asked for.
        let request = unsafe {
            let start = NonNull::new(alloc::alloc_zeroed(layout))
                .unwrap_or_else(|| alloc::handle_alloc_error(layout));
            let request = Request(start.add(HEADER_SIZE).cast());
            init.inspect(|init| init(request.0.as_ptr()));
            request
        };
        self.all.borrow_mut().push(request);
        request
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for request in self.all.take() {
            // SAFETY: `grow` made it, and the caller uses no request after its worker is destroyed.
            unsafe {
                self.shape.cleanup.inspect(|cleanup| cleanup(request.0.as_ptr()));
                alloc::dealloc(request.start().cast(), self.shape.layout);
            }
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_check_status(request: Request) -> Status {
    request.status()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_is_completed(request: Request) -> i32 {
    (request.status() != Status::IN_PROGRESS).into()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_request_test(
    request: Request,
    info: Option<&mut MaybeUninit<ucp_tag_recv_info>>,
) -> Status {
    let status = request.status();
    if status != Status::IN_PROGRESS
        && request.header().is_receive
        && let Some(info) = info
    {
        *info = request.header().info.get();
    }
    status
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_test(
    request: Request,
    info: Option<&mut MaybeUninit<ucp_tag_recv_info>>,
) -> Status {
    ucp_tag_recv_request_test(request, info)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_free(request: Request) {
    request.release(false);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_request_release(request: Request) {
    request.release(true);
}

/// As in UCX, only a receive that has not matched is cancelled, and its callback runs before this returns.
#[unsafe(no_mangle)]
extern "C" fn ucp_request_cancel(worker: &Worker, request: Request) {
    worker.enter(|worker| {
        let cancelled = request.pending_receive().and_then(|op| worker.state().cancel(op));
        if let Some(completion) = cancelled {
            worker.finish(worker.state(), completion);
        }
    });
}
