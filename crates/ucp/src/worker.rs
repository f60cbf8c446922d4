//! The worker: its lock, its table of requests, and progress.
//!
//! A drainline worker is not `Send` only because it counts references among its own parts. All of those are
//! reached through [`Worker::enter`], so a lock here, or the caller's own, makes it safe to use from any thread.

use std::{
    cell::{Cell, RefCell, RefMut},
    ffi::c_uint,
    mem::MaybeUninit,
    ptr::NonNull,
};

use drainline::{Address, Buffer, Claim, Completion, Error, OpId, Waker};
use parking_lot::ReentrantMutex;
use slab::Slab;

use crate::{
    abi::*,
    context::{Context, given},
    endpoint::Endpoints,
    request::{Pool, Request},
    status::{Returned, Status},
    text::{self, Name, Stream, Text},
};

pub struct Worker {
    /// Only a multi-threaded worker has one. It is held during callbacks, which may enter again.
    lock: Option<ReentrantMutex<()>>,
    /// Whether there are error handlers or deadlines to look after.
    pub is_watching: Cell<bool>,
    state: RefCell<State>,
    pub requests: Pool,
    /// The failure that was logged last, so that a dead peer's thousand sends make one line.
    pub last_failure: Cell<Option<Error>>,
    /// It has one if it may sleep.
    pub waker: Option<Waker>,
    thread_mode: c_uint,
    name: Name,
}

pub struct State {
    pub inner: drainline::Worker,
    /// The request of each operation, by its index.
    table: Vec<Option<Request>>,
    /// Buffers over the caller's memory that have come back, to be pointed at more.
    spare: Vec<Buffer>,
    /// Where a short message is packed.
    pub scratch: Vec<u8>,
    pub claims: Slab<Claim>,
    pub endpoints: Endpoints,
    /// How many one-sided accesses have a request that has not ended.
    pub accesses: usize,
    /// The first failure, since the last flush, of one that nobody was waiting for.
    pub unreported: Option<Status>,
}

impl State {
    /// # Safety
    /// As for [`Buffer::from_raw_parts`], until the buffer is recycled.
    #[inline(always)]
    pub unsafe fn view(&mut self, bytes: NonNull<[u8]>) -> Buffer {
        let mut buffer = self.spare.pop().unwrap_or_else(empty_buffer);
        // SAFETY: the caller has promised the same, and a spare buffer is never read.
        unsafe { buffer.set_raw_parts(bytes.cast(), bytes.len()) };
        buffer
    }

    /// Keeps a buffer that owns no memory for a later [`view`](Self::view).
    #[inline(always)]
    pub fn recycle(&mut self, buffer: Buffer) {
        if self.spare.len() < self.spare.capacity() {
            self.spare.push(buffer);
        } else {
            self.recycle_with_room(buffer);
        }
    }

    #[cold]
    fn recycle_with_room(&mut self, buffer: Buffer) {
        if self.spare.len() < self.table.len() {
            self.spare.push(buffer);
        }
    }

    /// As [`recycle`](Self::recycle), for a buffer that may own memory, which it gives back now.
    #[inline(always)]
    pub fn empty_and_recycle(&mut self, mut buffer: Buffer) {
        // SAFETY: there are no bytes.
        unsafe { buffer.set_raw_parts(NonNull::dangling(), 0) };
        self.recycle(buffer);
    }

    /// Ties `request` to `op`, and gives the pointer to return to the caller.
    #[inline(always)]
    pub fn track(&mut self, op: impl Into<OpId>, request: Request) -> Returned {
        let op = op.into();
        match self.table.get_mut(op.index()) {
            Some(entry) => *entry = Some(request),
            None => self.grow_table(op.index(), request),
        }
        request.posted(op)
    }

    #[cold]
    fn grow_table(&mut self, index: usize, request: Request) {
        self.table.resize(index, None);
        self.table.push(Some(request));
    }

    #[inline(always)]
    pub fn untrack(&mut self, op: OpId) -> Request {
        self.table[op.index()].take().expect("every operation has a request")
    }

    /// The completion of `op`, if it could be cancelled.
    pub fn cancel(&mut self, op: OpId) -> Option<Completion> {
        self.inner.cancel(op).then(|| self.inner.test(op)).flatten()
    }
}

#[cold]
fn empty_buffer() -> Buffer {
    Buffer::default()
}

impl Drop for State {
    /// The worker is about to be polled while it closes, and the caller has finished with its receive buffers.
    fn drop(&mut self) {
        for op in self.table.iter().flatten().filter_map(|request| request.pending_receive()) {
            self.inner.cancel(op);
        }
        self.close_remaining();
    }
}

impl Worker {
    /// Runs `work` under the lock, if there is one.
    #[inline(always)]
    pub fn enter<R>(&self, work: impl FnOnce(&Self) -> R) -> R {
        #[inline(never)]
        fn locked<R>(lock: &ReentrantMutex<()>, work: impl FnOnce() -> R) -> R {
            let _held = lock.lock();
            work()
        }
        match &self.lock {
            None => work(self),
            Some(lock) => locked(lock, move || work(self)),
        }
    }

    /// The state, for use inside [`enter`](Self::enter) and between calls of foreign code.
    #[inline(always)]
    pub fn state(&self) -> RefMut<'_, State> {
        self.state.borrow_mut()
    }

    /// Whether calls need no lock.
    #[inline(always)]
    pub fn is_unlocked(&self) -> bool {
        self.lock.is_none()
    }

    /// Returns how many callbacks were due.
    #[inline(always)]
    fn progress(&self) -> c_uint {
        let mut state = self.state();
        state.inner.progress();
        let has_completion = state.inner.has_completion();
        drop(state);
        let count = if has_completion { self.finish_some() } else { 0 };
        if self.is_watching.get() { count + self.watch() } else { count }
    }

    /// Progresses until what a call returned has ended.
    pub fn wait(&self, returned: Returned) -> Status {
        let request = match Request::in_returned(returned) {
            Ok(request) => request,
            Err(status) => return status,
        };
        while request.status() == Status::IN_PROGRESS {
            if ucp_worker_progress(self) == 0 {
                std::thread::yield_now();
            }
        }
        let status = request.status();
        request.release(false);
        status
    }

    /// A copy of the address, for the caller to release.
    fn address(&self) -> *mut u8 {
        let address = self.enter(|worker| worker.state().inner.address());
        Box::into_raw(Box::<[u8]>::from(address.as_bytes())).cast()
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_create(
    context: &Context,
    params: &ucp_worker_params,
    out: &mut MaybeUninit<Box<Worker>>,
) -> Status {
    let thread_mode = given!(params.thread_mode, UCP_WORKER_PARAM_FIELD_THREAD_MODE)
        .unwrap_or(UCS_THREAD_MODE_SINGLE);
    if thread_mode > UCS_THREAD_MODE_MULTI {
        return Status::INVALID_PARAM
            .because(format_args!("there is no thread mode {thread_mode}"));
    }
    let events = given!(params.events, UCP_WORKER_PARAM_FIELD_EVENTS).unwrap_or(0);
    if events & UCP_WAKEUP_EDGE != 0 || params.field_mask & UCP_WORKER_PARAM_FIELD_EVENT_FD != 0 {
        return Status::unsupported("UCP_WAKEUP_EDGE or UCP_WORKER_PARAM_FIELD_EVENT_FD");
    }
    // SAFETY: the caller gives a string there.
    let name =
        given!(params.name, UCP_WORKER_PARAM_FIELD_NAME).map(|name| unsafe { Text::new(name) });
    Status::of(context.settings.build().and_then(|mut inner| {
        inner.serve(&context.windows);
        let waker = (context.features & UCP_FEATURE_WAKEUP != 0).then(|| inner.waker());
        let waker = waker.transpose().map_err(|error| Status::IO_ERROR.because(error))?;
        log::info!("created a worker with {}", inner.address().transports());
        let state = State {
            inner,
            table: Vec::new(),
            spare: Vec::new(),
            scratch: Vec::new(),
            claims: Slab::new(),
            endpoints: Endpoints::new(context.settings.close_timeout),
            accesses: 0,
            unreported: None,
        };
        out.write(Box::new(Worker {
            lock: (thread_mode == UCS_THREAD_MODE_MULTI).then(ReentrantMutex::default),
            is_watching: Cell::new(false),
            state: RefCell::new(state),
            requests: Pool::new(context.shape),
            last_failure: Cell::new(None),
            waker,
            thread_mode,
            name: text::name(name),
        }));
        Ok(())
    }))
}

/// Closes the endpoints that are still open, and runs no callback.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_destroy(_: Box<Worker>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_progress(worker: &Worker) -> c_uint {
    worker.enter(
        #[inline(always)]
        |worker| worker.progress(),
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_query(worker: &Worker, attr: &mut ucp_worker_attr) -> Status {
    if attr.field_mask & UCP_WORKER_ATTR_FIELD_THREAD_MODE != 0 {
        attr.thread_mode = worker.thread_mode;
    }
    if attr.field_mask & UCP_WORKER_ATTR_FIELD_ADDRESS != 0 {
        (attr.address, attr.address_length) = (worker.address(), Address::LEN);
    }
    if attr.field_mask & UCP_WORKER_ATTR_FIELD_MAX_AM_HEADER != 0 {
        attr.max_am_header = 0;
    }
    if attr.field_mask & UCP_WORKER_ATTR_FIELD_NAME != 0 {
        attr.name = worker.name;
    }
    if attr.field_mask & UCP_WORKER_ATTR_FIELD_MAX_INFO_STRING != 0 {
        attr.max_debug_string = 0;
    }
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_address(
    worker: &Worker,
    address: &mut MaybeUninit<*mut u8>,
    len: &mut MaybeUninit<usize>,
) -> Status {
    address.write(worker.address());
    len.write(Address::LEN);
    Status::OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_release_address(_: *const Worker, _: Option<Box<[u8; Address::LEN]>>) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_print_info(worker: &Worker, stream: Stream) {
    let address = worker.enter(|worker| worker.state().inner.address());
    stream.print(&format!("# UCP worker of drainline: {address:?}\n"));
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nbx(worker: &Worker, params: &ucp_request_param_t) -> Returned {
    worker.flush(params, drainline::Worker::flush_all_now, drainline::Worker::post_flush_all)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nb(worker: &Worker, _flags: c_uint, callback: Callback) -> Returned {
    ucp_worker_flush_nbx(worker, &ucp_request_param_t::calling(callback))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush(worker: &Worker) -> Status {
    worker.wait(ucp_worker_flush_nb(worker, 0, None))
}
