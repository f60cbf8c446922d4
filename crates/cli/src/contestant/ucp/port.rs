//! One run's sends and receives on a libucp.
//!
//! The port owns every buffer and request. If it is dropped with an operation unfinished, it leaks them.

use std::{collections::VecDeque, slice};

use anyhow::Result;

use super::{
    Endpoint, Ucp,
    api::{self, Api, Handle, RequestParams, SendFunction, TagInfo},
    stock::{Slot, Stock},
};
use crate::{
    contestant::{Contestant, Port, Spin, Wanted},
    job::{Job, Test},
    pattern::Checker,
};

pub struct UcpPort<'a> {
    ucp: &'a mut Ucp,
    api: &'static Api,
    size: usize,
    send: SendFunction,
    send_params: RequestParams,
    receive_params: RequestParams,
    free: Vec<Slot>,
    sending: VecDeque<Slot>,
    receiving: VecDeque<Slot>,
    stock: Stock,
}

impl<'a> UcpPort<'a> {
    pub fn new(ucp: &'a mut Ucp, job: &Job, send_buffers: usize) -> Result<Self> {
        let (api, mut stock) = (ucp.api, Stock::new(ucp, job)?);
        Ok(Self {
            api,
            ucp,
            size: job.size,
            send: if job.test == Test::Sync {
                api.ucp_tag_send_sync_nbx
            } else {
                api.ucp_tag_send_nbx
            },
            send_params: RequestParams::new(api::OP_FIELD_REQUEST).typed(stock.datatype),
            // Only a request can give the length of what was received.
            receive_params: RequestParams::new(
                api::OP_FIELD_REQUEST | api::OP_NO_IMMEDIATE_COMPLETION,
            )
            .typed(stock.datatype),
            free: (0..send_buffers).map(|_| stock.slot()).collect::<Result<_>>()?,
            sending: VecDeque::with_capacity(send_buffers),
            receiving: VecDeque::with_capacity(job.window),
            stock,
        })
    }

    /// The message that has come, or null once progress has been made.
    #[inline(always)]
    fn look_for(&mut self, Wanted { tag, mask }: Wanted, removes: bool) -> Handle {
        let (worker, mut info) = (self.ucp.worker, TagInfo::default());
        // SAFETY: the worker is live.
        let message =
            unsafe { (self.api.ucp_tag_probe_nb)(worker, tag, mask, removes.into(), &mut info) };
        if message.is_null() {
            self.ucp.progress();
        }
        message
    }

    /// Starts a receive into `slot` with `call`, which is given the buffer.
    #[inline(always)]
    fn receive(&mut self, slot: Slot, call: impl FnOnce(&Self, *mut u8) -> Handle) -> Result<()> {
        self.receive_params.request = slot.request;
        self.api.is_pending("receive", call(self, slot.argument))?;
        self.receiving.push_back(slot);
        Ok(())
    }

    #[inline(always)]
    fn reap_sends(&mut self) -> Result<()> {
        while let Some(&Slot { bytes, argument, request }) = self.sending.front() {
            // SAFETY: the request was given to a send that returned it.
            match unsafe { (self.api.ucp_request_check_status)(request) } {
                api::IN_PROGRESS => break,
                status => self.api.check("send", status)?,
            }
            self.sending.pop_front();
            self.free.push(Slot { bytes, argument, request });
        }
        Ok(())
    }

    /// The length received, if the oldest receive has finished.
    #[inline(always)]
    fn test_receive(&self) -> Result<Option<usize>> {
        let Some(slot) = self.receiving.front() else { return Ok(None) };
        let mut info = TagInfo::default();
        // SAFETY: the request was given to a receive that returned it.
        match unsafe { (self.api.ucp_tag_recv_request_test)(slot.request, &mut info) } {
            api::IN_PROGRESS => Ok(None),
            status => self.api.check("receive", status).map(|()| Some(info.len)),
        }
    }
}

impl Port for UcpPort<'_> {
    type Worker = Ucp;
    type Slot = Slot;

    fn worker(&mut self) -> &mut Ucp {
        self.ucp
    }

    fn slot(&mut self) -> Result<Slot> {
        self.stock.slot()
    }

    #[inline(always)]
    fn try_send(
        &mut self,
        Endpoint(to): Endpoint,
        tag: u64,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<bool> {
        let Some(slot) = self.free.last() else { return Ok(false) };
        self.send_params.request = slot.request;
        // SAFETY: no operation uses a free slot, and one that the send keeps stops being free.
        let returned = unsafe {
            fill(slice::from_raw_parts_mut(slot.bytes, self.size));
            (self.send)(to, slot.argument, self.size, tag, &self.send_params)
        };
        if self.api.is_pending("send", returned)?
            && let Some(slot) = self.free.pop()
        {
            self.sending.push_back(slot);
        }
        Ok(true)
    }

    #[inline(always)]
    fn post(&mut self, Wanted { tag, mask }: Wanted, slot: Slot) -> Result<()> {
        // SAFETY: the slot is kept out of use until the receive has finished.
        self.receive(slot, |it, buffer| unsafe {
            (it.api.ucp_tag_recv_nbx)(it.ucp.worker, buffer, it.size, tag, mask, &it.receive_params)
        })
    }

    #[inline(always)]
    fn probe(&mut self, wanted: Wanted) -> Result<bool> {
        Ok(!self.look_for(wanted, false).is_null())
    }

    #[inline(always)]
    fn claim(&mut self, wanted: Wanted, slot: Slot) -> Result<Option<Slot>> {
        let message = self.look_for(wanted, true);
        if message.is_null() {
            return Ok(Some(slot));
        }
        // SAFETY: as in `post`, and the probe has removed the message.
        let posted = self.receive(slot, |it, buffer| unsafe {
            (it.api.ucp_tag_msg_recv_nbx)(
                it.ucp.worker,
                buffer,
                it.size,
                message,
                &it.receive_params,
            )
        });
        posted.map(|()| None)
    }

    #[inline(always)]
    fn flush(&mut self, to: Endpoint, spin: Spin) -> Result<()> {
        self.ucp.flush(to, spin)
    }

    #[inline(always)]
    fn poll(&mut self, checker: &mut Checker) -> Result<Option<Slot>> {
        let mut received = self.test_receive()?;
        if received.is_none() {
            // SAFETY: the worker is live.
            if unsafe { (self.api.ucp_worker_progress)(self.ucp.worker) } != 0 {
                received = self.test_receive()?;
            }
        }
        let Some(len) = received else { return self.reap_sends().map(|()| None) };
        let Some(slot) = self.receiving.pop_front() else { return Ok(None) };
        // SAFETY: libucp has finished with the buffer.
        checker.check(unsafe { slice::from_raw_parts(slot.bytes, len.min(self.size)) })?;
        Ok(Some(slot))
    }

    fn wait(&mut self, checker: &mut Checker) -> Result<Option<Slot>> {
        // SAFETY: the worker is live. It may sleep only once a progress has found nothing.
        unsafe {
            if self.test_receive()?.is_none()
                && (self.api.ucp_worker_progress)(self.ucp.worker) == 0
            {
                self.api.check("wait", (self.api.ucp_worker_wait)(self.ucp.worker))?;
            }
        }
        self.poll(checker)
    }

    fn is_sending(&self) -> bool {
        !self.sending.is_empty()
    }

    /// UCX's close does not wait for a rendezvous, so the sends are finished first.
    fn close(&mut self) -> Result<()> {
        let mut spin = self.ucp.spin;
        while self.is_sending() {
            self.ucp.progress();
            self.reap_sends()?;
            spin.idle(self.ucp)?;
        }
        self.ucp.close()
    }
}

impl Drop for UcpPort<'_> {
    fn drop(&mut self) {
        if self.is_sending() || !self.receiving.is_empty() {
            self.stock.leak();
        }
    }
}
