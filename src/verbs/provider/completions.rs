//! A completion queue that can be looked into, which verbs alone do not allow.

use std::{ffi::CStr, rc::Rc};

use drainline_rdma_core_sys as sys;

use crate::verbs::{Cq, Device, Error};

/// Why a request or a receive failed.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Status {
    pub code: u32,
    pub cause: &'static str,
}

pub(super) struct Completions {
    /// The one last read from the queue, and whether it has yet to be taken.
    pub last: sys::ibv_wc,
    pub is_waiting: bool,
    poll: sys::PollCq,
    pub cq: Rc<Cq>,
    pub device: Device,
}

impl Completions {
    pub fn new(device: &Device, entries: usize) -> Result<Self, Error> {
        let (create, context) = (device.verbs().ibv_create_cq, device.context());
        // SAFETY: the context is open.
        let cq = unsafe {
            Cq::new(device, entries, |attr| {
                create(context, attr.cqe, attr.cq_context, attr.channel, 0)
            })
        }?;
        // SAFETY: the queue is live.
        let poll = unsafe { sys::PollCq::on(cq.handle.as_ptr()) };
        Ok(Self { last: Default::default(), is_waiting: false, poll, cq, device: device.clone() })
    }

    /// Puts the next completion in `last` if there is one. None may be waiting there.
    #[inline(always)]
    pub fn read(&mut self) -> bool {
        debug_assert!(!self.is_waiting, "a completion would be lost");
        // SAFETY: `cq` keeps the queue live, and there is room for the one entry asked for.
        unsafe { self.poll.call(1, &mut self.last) == 1 }
    }

    #[inline(always)]
    pub fn is_ready(&mut self) -> bool {
        self.is_waiting = self.is_waiting || self.read();
        self.is_waiting
    }

    /// Takes the next completion if there is one, and leaves it in `last`.
    #[inline(always)]
    pub fn take(&mut self) -> bool {
        std::mem::take(&mut self.is_waiting) || self.read()
    }

    #[inline(always)]
    pub fn poll(&mut self) -> Option<(&sys::ibv_wc, Result<(), Status>)> {
        self.take().then_some(())?;
        let succeeded = self.last.status == sys::IBV_WC_SUCCESS;
        Some((&self.last, if succeeded { Ok(()) } else { Err(self.failure()) }))
    }

    #[cold]
    fn failure(&self) -> Status {
        let code = self.last.status;
        // SAFETY: the library gives a static string for any number, and is never unloaded.
        let cause = unsafe { CStr::from_ptr((self.device.verbs().ibv_wc_status_str)(code)) };
        Status { code, cause: cause.to_str().unwrap_or("an error") }
    }

    pub fn arm(&mut self) -> bool {
        // SAFETY: the queue is live.
        (unsafe { sys::ReqNotifyCq::on(self.cq.handle.as_ptr()).call(0) } == 0) && !self.is_ready()
    }
}
