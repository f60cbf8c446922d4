//! One run's one-sided accesses on a libucp.

use std::{ptr::null_mut, slice};

use anyhow::{Context, Result};

use super::{
    Endpoint, Ucp,
    api::{self, Api, Handle, RequestParams},
    stock::{Slot, Stock},
};
use crate::{
    contestant::{Contestant, Origin, Spin},
    job::{Job, Test},
};

pub struct UcpOrigin<'a> {
    ucp: &'a mut Ucp,
    api: &'static Api,
    target: Endpoint,
    key: Handle,
    /// The window's address in its owner.
    start: u64,
    size: usize,
    params: RequestParams,
    slots: Vec<Slot>,
    /// The requests that have been returned since the last flush.
    pending: Vec<Handle>,
    stock: Stock,
}

impl<'a> UcpOrigin<'a> {
    pub fn new(ucp: &'a mut Ucp, job: &Job, target: Endpoint, key: &[u8]) -> Result<Self> {
        let (&start, packed) = key.split_first_chunk().context("a window's key is misshapen")?;
        let (api, mut key, mut stock) = (ucp.api, null_mut(), Stock::new(ucp, job)?);
        let slots = (0..job.window).map(|_| stock.slot()).collect::<Result<_>>()?;
        // SAFETY: the endpoint is live, and the key is one that its libucp packed.
        let status = unsafe { (api.ucp_ep_rkey_unpack)(target.0, packed.as_ptr(), &mut key) };
        api.check("unpack a key", status)?;
        let params = if job.test == Test::Atomic {
            RequestParams::new(api::OP_FIELD_REQUEST | api::OP_FIELD_REPLY_BUFFER)
                .typed(Some(api::DATATYPE_WORD))
        } else {
            RequestParams::new(api::OP_FIELD_REQUEST)
        };
        let (start, pending) = (u64::from_le_bytes(start), Vec::with_capacity(job.window));
        Ok(Self { ucp, api, target, key, start, size: job.size, params, slots, pending, stock })
    }

    /// Makes a call with a slot's bytes and request.
    #[inline(always)]
    fn access(
        &mut self,
        action: &str,
        index: usize,
        call: impl FnOnce(&Self, *mut u8) -> Handle,
    ) -> Result<()> {
        let Slot { bytes, request, .. } = self.slots[index];
        (self.params.request, self.params.reply_buffer) = (request, bytes);
        if self.api.is_pending(action, call(self, bytes))? {
            self.pending.push(request);
        }
        Ok(())
    }
}

impl Origin for UcpOrigin<'_> {
    #[inline(always)]
    fn buffer(&mut self, index: usize) -> &mut [u8] {
        // SAFETY: the stock keeps the bytes, and the caller asks for none that an access is using.
        unsafe { slice::from_raw_parts_mut(self.slots[index].bytes, self.size) }
    }

    #[inline(always)]
    fn put(&mut self, index: usize, offset: u64) -> Result<()> {
        // SAFETY: the slot is left alone until the flush.
        self.access("put", index, |it, bytes| unsafe {
            (it.api.ucp_put_nbx)(it.target.0, bytes, it.size, it.start + offset, it.key, &it.params)
        })
    }

    #[inline(always)]
    fn get(&mut self, index: usize, offset: u64) -> Result<()> {
        // SAFETY: the slot is left alone until the flush.
        self.access("get", index, |it, bytes| unsafe {
            (it.api.ucp_get_nbx)(it.target.0, bytes, it.size, it.start + offset, it.key, &it.params)
        })
    }

    #[inline(always)]
    fn add(&mut self, index: usize) -> Result<()> {
        // SAFETY: the slot is left alone until the flush, and holds a word in this test.
        self.access("add", index, |it, _| unsafe {
            (it.api.ucp_atomic_op_nbx)(
                it.target.0,
                api::ATOMIC_ADD,
                &1,
                1,
                it.start,
                it.key,
                &it.params,
            )
        })
    }

    #[inline(always)]
    fn flush(&mut self, spin: Spin) -> Result<()> {
        self.ucp.flush(self.target, spin)?;
        while let Some(&request) = self.pending.last() {
            self.api.check("access a window", self.ucp.wait(request, spin)?)?;
            self.pending.pop();
        }
        Ok(())
    }

    fn consult(&mut self, tag: u64, spin: Spin) -> Result<()> {
        self.ucp.signal(self.target, tag, spin)?;
        self.ucp.await_signal(tag, spin)
    }
}

impl Drop for UcpOrigin<'_> {
    fn drop(&mut self) {
        if !self.pending.is_empty() {
            return self.stock.leak();
        }
        // SAFETY: no access is using the key.
        unsafe { (self.api.ucp_rkey_destroy)(self.key) };
    }
}
