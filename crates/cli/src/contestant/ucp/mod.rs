//! Any libucp, in its fastest fair form: no lock or feature that the test does not need, `_nbx` calls, requests owned
//! by the caller and no callbacks.

mod api;
mod memory;
mod origin;
mod port;
mod stock;

use std::{path::Path, ptr::null_mut, sync::Arc};

use anyhow::{Result, bail, ensure};
use api::{Api, FirstField, Handle, RequestParams, Status};
use drainline::TransportKind;
use memory::Mapped;
use origin::UcpOrigin;
use port::UcpPort;

use super::{Contestant, Exposed, Spin, Wanted};
use crate::job::{Buffers, Duty, Job};

struct Context {
    api: &'static Api,
    handle: Handle,
    /// How many bytes libucp needs in front of a request.
    request_size: usize,
    duty: Duty,
}

// SAFETY: only a context that was made for use on several threads is taken to another.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: every worker has gone.
        unsafe { (self.api.ucp_cleanup)(self.handle) };
    }
}

/// Destroys a worker when its last user has gone.
struct Owned {
    context: Arc<Context>,
    worker: Handle,
}

// SAFETY: only a worker that has said that it is safe for several threads is used on another.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Owned {
    fn new(context: Arc<Context>) -> Result<Arc<Self>> {
        let (api, is_shared, mut worker) = (context.api, context.duty == Duty::Shared, null_mut());
        let asked = if is_shared { api::THREAD_MODE_MULTI } else { api::THREAD_MODE_SINGLE };
        // SAFETY: the context is live.
        let status = unsafe {
            (api.ucp_worker_create)(context.handle, &FirstField::new(asked), &mut worker)
        };
        api.check("create a worker", status)?;
        let owned = Arc::new(Self { context, worker });
        if is_shared {
            let mut given = FirstField::new(0);
            // SAFETY: the worker is live.
            api.check("describe a worker", unsafe { (api.ucp_worker_query)(worker, &mut given) })?;
            ensure!(
                given.value == asked,
                "this libucp cannot share a worker among threads; UCX needs --enable-mt for that"
            );
        }
        Ok(owned)
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is the worker's last use.
        unsafe { (self.context.api.ucp_worker_destroy)(self.worker) };
    }
}

/// An endpoint, which is valid until its worker closes.
#[derive(Clone, Copy)]
pub struct Endpoint(Handle);

/// What a receive for a signal returned.
pub struct Request(Handle);

/// A worker. Its siblings share its context.
pub struct Ucp {
    api: &'static Api,
    owned: Arc<Owned>,
    worker: Handle,
    endpoints: Vec<Handle>,
    /// How a close waits.
    spin: Spin,
}

impl Ucp {
    /// Loads `library` and confines it to its namesake of `transport`, so that it opens no TCP socket.
    ///
    /// # Safety
    /// No other thread may be using the environment.
    pub unsafe fn open(
        library: &Path,
        transport: TransportKind,
        device: Option<&str>,
        duty: Duty,
        spin: Spin,
    ) -> Result<Self> {
        // UCX's plain names take in its accelerated transports too.
        let namesake = match transport.name() {
            "rc" => "rc_v",
            "ud" => "ud_v",
            name => name,
        };
        // SAFETY: the caller vouches for the other threads.
        unsafe {
            std::env::set_var("UCX_TLS", namesake);
            if let Some(device) = device {
                let port = if device.contains(':') { "" } else { ":1" };
                std::env::set_var("UCX_NET_DEVICES", format!("{device}{port}"));
            }
        }
        let api = Api::load(library)?;
        let (major, minor) = api::API_VERSION;
        let (mut handle, mut request_size) = (null_mut(), FirstField::new(0));
        let with = |more| FirstField::new(api::FEATURE_TAG | more);
        let features = match duty {
            Duty::Poll | Duty::Shared => with(0),
            Duty::Sleep => with(api::FEATURE_WAKEUP),
            Duty::Access => with(api::FEATURE_RMA | api::FEATURE_AMO64),
            Duty::OneOfMany => with(0).with_workers_on_threads(),
        };
        // SAFETY: each block is valid for its mask, and the context is used only once it has been made.
        unsafe {
            let status = (api.ucp_init_version)(major, minor, &features, null_mut(), &mut handle);
            api.check(&format!("start with UCX_TLS={namesake}"), status)?;
            api.check("describe itself", (api.ucp_context_query)(handle, &mut request_size))?;
        }
        let request_size = request_size.value as usize;
        Ok(Self::using(Owned::new(Arc::new(Context { api, handle, request_size, duty }))?, spin))
    }

    fn using(owned: Arc<Owned>, spin: Spin) -> Self {
        Self { api: owned.context.api, worker: owned.worker, owned, endpoints: Vec::new(), spin }
    }

    pub fn version(&self) -> String {
        self.api.version()
    }

    /// The status that a request ends with.
    #[inline(always)]
    fn wait(&mut self, request: Handle, mut spin: Spin) -> Result<Status> {
        let api = self.api;
        let ended = || {
            // SAFETY: the caller keeps the request live.
            Some(unsafe { (api.ucp_request_check_status)(request) })
                .filter(|&status| status != api::IN_PROGRESS)
        };
        if let Some(status) = ended() {
            return Ok(status);
        }
        loop {
            self.progress();
            match ended() {
                Some(status) => return Ok(status),
                None => spin.idle(self)?,
            }
        }
    }

    /// Waits for what an `_nbx` call returned, if libucp allocated the request.
    #[inline(always)]
    fn finish(&mut self, action: &str, request: Handle, spin: Spin) -> Result<()> {
        if !self.api.is_pending(action, request)? {
            return Ok(());
        }
        let status = self.wait(request, spin)?;
        // SAFETY: this is the request's last use.
        unsafe { (self.api.ucp_request_free)(request) };
        self.api.check(action, status)
    }

    #[inline(always)]
    fn flush(&mut self, Endpoint(to): Endpoint, spin: Spin) -> Result<()> {
        // SAFETY: the endpoint is live.
        let request = unsafe { (self.api.ucp_ep_flush_nbx)(to, &RequestParams::new(0)) };
        self.finish("flush", request, spin)
    }
}

impl Contestant for Ucp {
    type Peer = Endpoint;
    type Listening = Request;
    type Port<'a> = UcpPort<'a>;
    type Origin<'a> = UcpOrigin<'a>;
    type Window = Mapped;

    fn sibling(&self) -> Result<Self> {
        Ok(Self::using(Owned::new(Arc::clone(&self.owned.context))?, self.spin))
    }

    fn for_thread(&self) -> Box<dyn FnOnce() -> Result<Self> + Send> {
        let (owned, spin) = (Arc::clone(&self.owned), self.spin);
        Box::new(move || match owned.context.duty {
            Duty::Shared => Ok(Self::using(owned, spin)),
            Duty::OneOfMany => Ok(Self::using(Owned::new(Arc::clone(&owned.context))?, spin)),
            _ => bail!("this worker was not made for use with threads"),
        })
    }

    fn address(&self) -> Result<Vec<u8>> {
        let (mut start, mut len) = (null_mut(), 0);
        // SAFETY: the worker is live, and its address is read before it is released.
        unsafe {
            let status = (self.api.ucp_worker_get_address)(self.worker, &mut start, &mut len);
            self.api.check("give its address", status)?;
            let address = std::slice::from_raw_parts(start, len).to_vec();
            (self.api.ucp_worker_release_address)(self.worker, start);
            Ok(address)
        }
    }

    fn connect(&mut self, address: &[u8]) -> Result<Endpoint> {
        let (params, mut endpoint) = (FirstField::new(address.as_ptr() as u64), null_mut());
        // SAFETY: the worker is live, and the address is one that a libucp gave.
        let status = unsafe { (self.api.ucp_ep_create)(self.worker, &params, &mut endpoint) };
        self.api.check("connect", status)?;
        self.endpoints.push(endpoint);
        Ok(Endpoint(endpoint))
    }

    fn port(&mut self, job: &Job, send_buffers: usize) -> Result<UcpPort<'_>> {
        UcpPort::new(self, job, send_buffers)
    }

    fn expose(&mut self, len: usize, buffers: Buffers) -> Result<Exposed<Mapped>> {
        Mapped::new(&self.owned.context, len, buffers, 0)?.expose(len)
    }

    fn origin(&mut self, job: &Job, target: Endpoint, key: &[u8]) -> Result<UcpOrigin<'_>> {
        UcpOrigin::new(self, job, target, key)
    }

    #[inline(always)]
    fn progress(&mut self) {
        // SAFETY: the worker is live.
        unsafe { (self.api.ucp_worker_progress)(self.worker) };
    }

    fn signal(&mut self, Endpoint(to): Endpoint, tag: u64, spin: Spin) -> Result<()> {
        let params = RequestParams::new(0);
        // SAFETY: the endpoint is live, and there are no bytes to read.
        let request = unsafe { (self.api.ucp_tag_send_nbx)(to, null_mut(), 0, tag, &params) };
        self.finish("send", request, spin)
    }

    fn listen(&mut self, Wanted { tag, mask }: Wanted) -> Result<Request> {
        let params = RequestParams::new(0);
        // SAFETY: the worker is live, and there are no bytes to write.
        let request =
            unsafe { (self.api.ucp_tag_recv_nbx)(self.worker, null_mut(), 0, tag, mask, &params) };
        Ok(Request(request))
    }

    fn hear(&mut self, Request(request): Request, spin: Spin) -> Result<()> {
        self.finish("receive", request, spin)
    }

    fn close(&mut self) -> Result<()> {
        while let Some(endpoint) = self.endpoints.pop() {
            // SAFETY: the endpoint is live, and no run is left to use it.
            let request = unsafe { (self.api.ucp_ep_close_nbx)(endpoint, &RequestParams::new(0)) };
            self.finish("close", request, self.spin)?;
        }
        Ok(())
    }
}
