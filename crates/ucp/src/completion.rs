//! From drainline's completions to the statuses and callbacks of requests.

use std::{cell::RefMut, ffi::c_uint, ptr::NonNull};

use drainline::{Completion, Envelope, Error, Flushed, Op, OpId, Received, Sent, Transferred};

use crate::{
    abi::*,
    request::Request,
    status::{Returned, Status},
    worker::{State, Worker},
};

/// The most callbacks in one progress call, so that one which keeps posting cannot hold the caller for ever.
const COMPLETIONS_PER_PROGRESS: c_uint = 256;

impl ucp_request_param_t {
    /// The parameters of an `_nb` call.
    #[inline(always)]
    pub(crate) fn calling(cb: Callback) -> Self {
        Self { op_attr_mask: UCP_OP_ATTR_FIELD_CALLBACK, cb, ..Self::default() }
    }

    /// The parameters of an `_nbr` call.
    #[inline(always)]
    pub(crate) fn using(request: Returned) -> Self {
        Self { op_attr_mask: UCP_OP_ATTR_FIELD_REQUEST, request, ..Self::default() }
    }

    #[inline(always)]
    pub(crate) fn typed(self, datatype: ucp_datatype_t) -> Self {
        Self { op_attr_mask: self.op_attr_mask | UCP_OP_ATTR_FIELD_DATATYPE, datatype, ..self }
    }

    /// Whether there is a parameter that the shortest paths do not look at.
    #[inline(always)]
    pub(crate) fn is_unusual(&self) -> bool {
        const UNUSUAL: u32 = UCP_OP_ATTR_FIELD_DATATYPE
            | UCP_OP_ATTR_FIELD_MEMORY_TYPE
            | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
        self.op_attr_mask & UNUSUAL != 0
    }

    /// Whether the buffer is plain bytes, and the call may end without a request.
    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        !self.is_unusual() && self.may_end_at_once()
    }

    #[inline(always)]
    pub(crate) fn has_callback(&self) -> bool {
        self.op_attr_mask & UCP_OP_ATTR_FIELD_CALLBACK != 0 && self.cb.is_some()
    }

    /// Whether the call may end without a request.
    #[inline(always)]
    pub(crate) fn may_end_at_once(&self) -> bool {
        self.op_attr_mask & UCP_OP_ATTR_FLAG_NO_IMM_CMPL == 0
    }

    /// Whether the call is to fail rather than return a request.
    #[inline(always)]
    pub(crate) fn must_end_at_once(&self) -> bool {
        self.op_attr_mask & UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL != 0
    }
}

impl From<Envelope> for ucp_tag_recv_info {
    #[inline(always)]
    fn from(envelope: Envelope) -> Self {
        Self { sender_tag: envelope.tag, length: envelope.len }
    }
}

/// Unpacks what a receive has got, and gives its final status.
///
/// # Safety
/// As for [`Request::take_unpacker`].
#[inline(never)]
unsafe fn unpacked(request: Request, bytes: &[u8], received: Status) -> Status {
    // SAFETY: the caller has promised the same.
    let unpacked = unsafe { request.take_unpacker() }.unpack(bytes);
    if received == Status::OK { unpacked } else { received }
}

impl Worker {
    /// Ends the requests of completed operations, and returns how many.
    #[inline(never)]
    pub fn finish_some(&self) -> c_uint {
        for count in 0..COMPLETIONS_PER_PROGRESS {
            let mut state = self.state();
            if let Some(received) = state.inner.next_received() {
                self.finish_receive(state, received);
            } else if !state.inner.has_completion() {
                return count;
            } else {
                self.finish_next(state);
            }
        }
        COMPLETIONS_PER_PROGRESS
    }

    #[inline(always)]
    fn finish_receive(&self, mut state: RefMut<'_, State>, received: Received) {
        let request = state.untrack(received.op);
        let (mut status, info) = self.outcome_of_receive(received.result());
        let landed = NonNull::from(&*received.buffer);
        state.recycle(received.buffer);
        drop(state);
        if request.has_landing() {
            // SAFETY: the bytes lie in the request, which was given an unpacker with its landing.
            status = unsafe { unpacked(request, landed.as_ref(), status) };
        }
        request.complete_receive(status, info);
    }

    #[inline(never)]
    fn finish_next(&self, mut state: RefMut<'_, State>) {
        if let Some(sent) = state.inner.next_sent() {
            let request = state.untrack(sent.op);
            state.empty_and_recycle(sent.buffer);
            drop(state);
            request.complete(Status::OK);
        } else if let Some(completion) = state.inner.next_completion() {
            self.finish(state, completion);
        }
    }

    /// Ends a receive that has completed as it was posted. The progress call that this spares would read more
    /// messages, and a caller who probes for each would fall ever further behind.
    #[inline(always)]
    pub fn finish_if_done(&self, request: Request) {
        let mut state = self.state();
        if state.inner.has_completion()
            && let Some(completion) = request.pending_receive().and_then(|op| state.inner.test(op))
        {
            self.finish(state, completion);
        }
    }

    /// Ends the request of a completed operation of any kind, after letting go of the state.
    #[inline(never)]
    pub fn finish(&self, mut state: RefMut<'_, State>, completion: Completion) {
        if let Completion::Received(received) = completion {
            return self.finish_receive(state, received);
        }
        let request = state.untrack(completion.op());
        if let Completion::Loaned(loaned) = completion {
            drop(state);
            let (status, info) = self.outcome_of_receive(loaned.result());
            // SAFETY: only a receive with an unpacker asks for a loan. UCP trusts a peer with what it has sent.
            let status = unsafe { unpacked(request, loaned.loan.as_slice(), status) };
            drop(loaned);
            return request.complete_receive(status, info);
        }
        if let Completion::Updated(updated) = &completion
            && let Ok(old) = updated.result()
        {
            // SAFETY: every access sets one.
            unsafe { request.reply() }.store(old);
        }
        let is_access = matches!(completion, Completion::Transferred(_) | Completion::Updated(_));
        let status = self.retire(&mut state, completion);
        if is_access {
            state.accesses -= 1;
            if status != Status::OK && request.is_abandoned() {
                state.unreported.get_or_insert(status);
            }
        }
        drop(state);
        request.complete(status);
    }

    /// The status of anything but a receive.
    fn retire(&self, state: &mut State, completion: Completion) -> Status {
        let status = completion.error().map_or(Status::OK, |error| self.failure(error));
        match completion {
            Completion::Sent(Sent { buffer, .. })
            | Completion::Transferred(Transferred { buffer, .. }) => {
                state.empty_and_recycle(buffer)
            }
            Completion::Flushed(_) | Completion::Closed(_) => {
                state.note_completion(&completion);
                return state.unreported.take().filter(|_| status == Status::OK).unwrap_or(status);
            }
            _ => {}
        }
        status
    }

    /// What a flush returns. It has no operation if `now` says that there is nothing to wait for.
    #[inline(always)]
    pub fn flush(
        &self,
        params: &ucp_request_param_t,
        now: impl FnOnce(&mut drainline::Worker) -> bool,
        post: impl FnOnce(&mut drainline::Worker) -> Op<Flushed>,
    ) -> Returned {
        self.enter(|worker| {
            let mut state = worker.state();
            if params.may_end_at_once() && state.accesses == 0 && now(&mut state.inner) {
                return state.unreported.take().unwrap_or(Status::OK).returned();
            }
            let op = post(&mut state.inner);
            drop(state);
            worker.conclude(op.id(), params)
        })
    }

    /// What a call returns for `op`: its status if it has ended and may say so, and otherwise a request.
    pub fn conclude(&self, op: OpId, params: &ucp_request_param_t) -> Returned {
        // An access that has ended may have yet to store its reply or report its failure.
        if params.may_end_at_once() && self.state().accesses == 0 {
            let mut state = self.state();
            if let Some(completion) = state.inner.test(op) {
                return self.retire(&mut state, completion).returned();
            }
        }
        let request = Request::begin(self, params, false);
        self.state().track(op, request)
    }

    #[inline(always)]
    fn outcome_of_receive(&self, result: Result<Envelope, Error>) -> (Status, ucp_tag_recv_info) {
        match result {
            Ok(envelope) => (Status::OK, envelope.into()),
            Err(
                error @ (Error::Truncated { envelope, .. } | Error::Incomplete { envelope, .. }),
            ) => (self.failure(error), envelope.into()),
            Err(error) => (self.failure(error), ucp_tag_recv_info::default()),
        }
    }

    /// The status for `error`. A status cannot name the peer or the cause, so the log does.
    #[cold]
    pub fn failure(&self, error: Error) -> Status {
        let is_routine = matches!(error, Error::Cancelled | Error::Truncated { .. });
        if !is_routine && self.last_failure.replace(Some(error)) != Some(error) {
            log::error!("{error}");
        }
        error.into()
    }
}
