//! Endpoints: creating, flushing and closing them, and their error handlers.
//!
//! An endpoint is a handle for sending, and several may name one peer. Closing the last of them closes the peer.
//! Closing any other is a flush, with the deadline of a close.

use std::{
    collections::{HashMap, VecDeque},
    ffi::{c_uint, c_void},
    mem::MaybeUninit,
    ptr::{self, NonNull},
    slice,
    time::{Duration, Instant},
};

use drainline::{Address, CloseReport, Completion, Direction, OpId, Peer};
use slab::Slab;

use crate::{
    abi::*,
    context::given,
    status::{Returned, Status},
    text::Stream,
    worker::{State, Worker},
};

pub struct Endpoint {
    worker: NonNull<Worker>,
    pub peer: Peer,
    key: usize,
    handler: ErrorHandler,
    argument: *mut c_void,
}

impl Endpoint {
    #[inline(always)]
    pub fn worker<'a>(&self) -> &'a Worker {
        // SAFETY: the worker owns its endpoints.
        unsafe { self.worker.as_ref() }
    }
}

/// A close that has not completed.
struct Closing {
    peer: Peer,
    /// When to give up, if this is only a flush.
    deadline: Option<Instant>,
}

/// A worker's endpoints.
pub struct Endpoints {
    open: Slab<Box<Endpoint>>,
    count_by_peer: HashMap<Peer, usize>,
    /// The keys of those whose error handler has yet to be called, in the order that they will be looked at.
    watched: VecDeque<usize>,
    closing: HashMap<OpId, Closing>,
    close_timeout: Duration,
}

impl Endpoints {
    pub fn new(close_timeout: Duration) -> Self {
        let (open, count_by_peer, watched, closing) = Default::default();
        Self { open, count_by_peer, watched, closing, close_timeout }
    }

    /// Frees an endpoint, and says whether it was the last for its peer.
    fn remove(&mut self, key: usize) -> bool {
        let endpoint = self.open.remove(key);
        self.watched.retain(|&watched| watched != key);
        let others = self.count_by_peer.remove(&endpoint.peer).map_or(0, |count| count - 1);
        if others > 0 {
            self.count_by_peer.insert(endpoint.peer, others);
        }
        others == 0
    }
}

impl State {
    fn connect(&mut self, address: &Address) -> Result<Peer, Status> {
        loop {
            let peer =
                self.inner.connect(address).map_err(|error| Status::UNREACHABLE.because(error))?;
            // A peer cannot be opened again before its close has ended, which it does by its deadline.
            if !self.inner.status(peer).is_ok_and(|status| status.sending == Direction::Closing) {
                return Ok(peer);
            }
            self.inner.progress();
        }
    }

    fn route(&mut self, peer: Peer) -> &'static str {
        let choice = self.inner.transport_to(peer).ok().flatten();
        choice.map_or("no transport", |choice| choice.transport.name())
    }

    /// Closes the peers that still have endpoints. Open MPI leaves one open for each rank on another host.
    pub fn close_remaining(&mut self) {
        let peers = std::mem::take(&mut self.endpoints.count_by_peer).into_keys();
        let closes: Vec<_> = peers.map(|peer| (peer, self.inner.post_close(peer, None))).collect();
        for (peer, close) in closes {
            match self.inner.wait(close, Duration::MAX).map(|closed| closed.result()) {
                Some(Ok(report)) => self.log_close(peer, report),
                Some(Err(error)) => log::error!("{error}"),
                None => {}
            }
        }
    }

    /// Forgets a close that has completed. One that failed has been logged with its status.
    pub fn note_completion(&mut self, completion: &Completion) {
        if let Some(Closing { peer, .. }) = self.endpoints.closing.remove(&completion.op())
            && let Completion::Closed(closed) = completion
            && let Ok(report) = closed.result()
        {
            self.log_close(peer, report);
        }
    }

    fn log_close(&mut self, peer: Peer, report: CloseReport) {
        log::info!("closed {peer} over {}: {report}", self.route(peer));
    }

    /// Looks at the next endpoint that has an error handler, and stops watching it if its peer has gone.
    fn next_failure(&mut self) -> Option<(NonNull<Endpoint>, Status)> {
        let key = self.endpoints.watched.pop_front()?;
        let failure = self.failure_of(key);
        if failure.is_none() {
            self.endpoints.watched.push_back(key);
        }
        Some((NonNull::from(&*self.endpoints.open[key]), failure?))
    }

    fn failure_of(&mut self, key: usize) -> Option<Status> {
        match self.inner.status(self.endpoints.open[key].peer).map(|status| status.sending) {
            Ok(Direction::Ended(cause)) => Some(cause.into()),
            Err(forgotten) => Some(forgotten.into()),
            Ok(_) => None,
        }
    }

    /// Whether an error handler is due, which no descriptor would announce.
    pub fn has_news_of_endpoints(&mut self) -> bool {
        (0..self.endpoints.watched.len())
            .any(|at| self.failure_of(self.endpoints.watched[at]).is_some())
    }
}

impl Worker {
    /// Calls an error handler or ends an overdue close, and returns how many it did.
    #[inline(never)]
    pub fn watch(&self) -> c_uint {
        let mut state = self.state();
        if let Some((endpoint, status)) = state.next_failure() {
            drop(state);
            // SAFETY: the endpoint is open until its handler closes it, and these are the handler's arguments.
            unsafe {
                let Endpoint { handler, argument, .. } = *endpoint.as_ptr();
                handler.inspect(|handler| handler(argument, endpoint.as_ptr().cast(), status.0));
            }
            return 1;
        }
        let Endpoints { watched, closing, .. } = &mut state.endpoints;
        self.is_watching.set(!watched.is_empty() || !closing.is_empty());
        let overdue = closing
            .extract_if(|_, close| close.deadline.is_some_and(|end| end <= Instant::now()))
            .next();
        let Some((op, Closing { peer, .. })) = overdue else { return 0 };
        if state.cancel(op).is_none() {
            return 0;
        }
        let request = state.untrack(op);
        drop(state);
        request.complete(Status::TIMED_OUT.because(format_args!(
            "an endpoint to {peer} was closed with messages not yet delivered: the close deadline passed"
        )));
        1
    }

    fn close(&self, key: usize, peer: Peer, params: &ucp_request_param_t) -> Returned {
        let is_forced = params.op_attr_mask & UCP_OP_ATTR_FIELD_FLAGS != 0
            && params.flags & UCP_EP_CLOSE_FLAG_FORCE != 0;
        let mut state = self.state();
        let timeout = if is_forced { Duration::ZERO } else { state.endpoints.close_timeout };
        let (op, deadline) = if state.endpoints.remove(key) {
            if is_forced {
                // The close below reports what this does.
                let _ = state.inner.abort(peer);
            }
            (state.inner.post_close(peer, timeout).id(), None)
        } else {
            (state.inner.post_flush(peer).id(), Instant::now().checked_add(timeout))
        };
        state.endpoints.closing.insert(op, Closing { peer, deadline });
        self.is_watching.set(true);
        drop(state);
        self.conclude(op, params)
    }
}

/// # Safety
/// `params` must be as UCP defines them.
unsafe fn create(worker: &Worker, params: &ucp_ep_params) -> Result<NonNull<Endpoint>, Status> {
    if params.field_mask & (UCP_EP_PARAM_FIELD_SOCK_ADDR | UCP_EP_PARAM_FIELD_CONN_REQUEST) != 0 {
        return Err(Status::unsupported("connecting by socket address"));
    }
    let start = given!(params.address, UCP_EP_PARAM_FIELD_REMOTE_ADDRESS)
        .filter(|start| !start.is_null())
        .ok_or_else(|| Status::INVALID_PARAM.because("ucp_ep_create was given no address"))?;
    // SAFETY: no length comes with an address, but one that begins with our version is as long as ours.
    let parse = |len| Address::from_bytes(unsafe { slice::from_raw_parts(start, len) });
    let address = match parse(1) {
        Err(drainline::AddressError::Length(_)) => parse(Address::LEN),
        other => other,
    };
    let address = address.map_err(|error| {
        Status::INVALID_ADDR.because(format_args!("{error}; is the peer running on UCX itself?"))
    })?;
    let handler = given!(params.handler, UCP_EP_PARAM_FIELD_ERR_HANDLER).flatten();
    let argument = given!(params.user_data, UCP_EP_PARAM_FIELD_USER_DATA)
        .or(given!(params.argument, UCP_EP_PARAM_FIELD_ERR_HANDLER))
        .unwrap_or(ptr::null_mut());

    let mut state = worker.state();
    let peer = state.connect(&address)?;
    let key = state.endpoints.open.vacant_key();
    if handler.is_some() {
        // Asking after a peer's messages opens the link by which its death is noticed.
        let _ = state.inner.probe(drainline::Selector::ANY.from_peer(peer));
        state.endpoints.watched.push_back(key);
        worker.is_watching.set(true);
    }
    let Endpoints { open, count_by_peer, .. } = &mut state.endpoints;
    *count_by_peer.entry(peer).or_default() += 1;
    open.insert(Box::new(Endpoint { worker: worker.into(), peer, key, handler, argument }));
    Ok(NonNull::from(&*open[key]))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_create(
    worker: &Worker,
    params: &ucp_ep_params,
    out: &mut MaybeUninit<NonNull<Endpoint>>,
) -> Status {
    // SAFETY: the caller gives such parameters.
    let endpoint = worker.enter(|worker| unsafe { create(worker, params) });
    Status::of(endpoint.map(|endpoint| _ = out.write(endpoint)))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_close_nbx(
    endpoint: NonNull<Endpoint>,
    params: &ucp_request_param_t,
) -> Returned {
    // SAFETY: the caller gives an open endpoint, and the reference ends before that is freed.
    let (worker, &Endpoint { key, peer, .. }) =
        unsafe { (endpoint.as_ref().worker(), endpoint.as_ref()) };
    worker.enter(|worker| worker.close(key, peer, params))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_close_nb(endpoint: NonNull<Endpoint>, mode: c_uint) -> Returned {
    let flags = if mode == UCP_EP_CLOSE_MODE_FORCE { UCP_EP_CLOSE_FLAG_FORCE } else { 0 };
    let params =
        ucp_request_param_t { op_attr_mask: UCP_OP_ATTR_FIELD_FLAGS, flags, ..Default::default() };
    // SAFETY: the caller gives an open endpoint.
    unsafe { ucp_ep_close_nbx(endpoint, &params) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_disconnect_nb(endpoint: NonNull<Endpoint>) -> Returned {
    // SAFETY: the caller gives an open endpoint.
    unsafe { ucp_ep_close_nbx(endpoint, &ucp_request_param_t::default()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn ucp_ep_destroy(endpoint: NonNull<Endpoint>) {
    // SAFETY: the caller gives an open endpoint, whose worker outlives it.
    unsafe {
        let worker = endpoint.as_ref().worker();
        worker.wait(ucp_disconnect_nb(endpoint));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nbx(endpoint: &Endpoint, params: &ucp_request_param_t) -> Returned {
    let peer = endpoint.peer;
    endpoint.worker().flush(params, |inner| inner.flush_now(peer), |inner| inner.post_flush(peer))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nb(endpoint: &Endpoint, _flags: c_uint, callback: Callback) -> Returned {
    ucp_ep_flush_nbx(endpoint, &ucp_request_param_t::calling(callback))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush(endpoint: &Endpoint) -> Status {
    endpoint.worker().wait(ucp_ep_flush_nb(endpoint, 0, None))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_print_info(endpoint: &Endpoint, stream: Stream) {
    let route = endpoint.worker().enter(|worker| worker.state().route(endpoint.peer));
    stream.print(&format!("# UCP endpoint of drainline: {} over {route}\n", endpoint.peer));
}
