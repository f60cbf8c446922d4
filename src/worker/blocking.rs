//! The calls that run one operation to its end, each for no longer than its timeout.
//!
//! Those that borrow a slice hand the engine a raw view of it, and do not return or unwind while the engine
//! still has that view.

use std::{ptr::NonNull, time::Duration};

use super::{Wanted, Worker};
use crate::{
    CloseReport, Envelope, Error, Op, OpId, Outcome, Peer, Received, Sent,
    memory::Memory,
    proto::{Landing, Payload, SendMode},
};

/// Stands for a slice of which the engine has a view. A panic must not end the borrow while the view lives on.
struct Borrow;

impl Borrow {
    #[inline(always)]
    fn begin() -> Self {
        Self
    }

    #[inline(always)]
    fn end(self) {
        std::mem::forget(self);
    }
}

impl Drop for Borrow {
    fn drop(&mut self) {
        std::process::abort();
    }
}

impl Worker {
    /// Sends `payload`, and returns when the slice is no longer needed. For a large message that is when a
    /// receive has taken it.
    ///
    /// After `timeout` it fails with [`Error::TimedOut`] if nothing was sent, and otherwise with
    /// [`Error::Unfinished`].
    #[inline]
    pub fn send(
        &mut self,
        peer: Peer,
        tag: u64,
        payload: &[u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        if self.send_now(peer, tag, payload) {
            return Ok(());
        }
        self.send_borrowed(peer, tag, payload, SendMode::Standard, timeout)
    }

    /// As [`send`](Self::send), and it does not return before a receive has matched the message.
    pub fn send_sync(
        &mut self,
        peer: Peer,
        tag: u64,
        payload: &[u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        self.send_borrowed(peer, tag, payload, SendMode::Synchronous, timeout)
    }

    #[inline(never)]
    fn send_borrowed(
        &mut self,
        peer: Peer,
        tag: u64,
        payload: &[u8],
        mode: SendMode,
        timeout: Duration,
    ) -> Result<(), Error> {
        self.leave_parent();
        // SAFETY: a send only reads, and `finish_borrowed` takes the view back before the borrow ends.
        let view = unsafe { Memory::borrowed(NonNull::from(payload)) };
        let borrow = Borrow::begin();
        let op = self.engine.post_send(peer, tag, view, mode);
        self.finish_borrowed::<Sent>(op, timeout, borrow)?.result()
    }

    /// Receives a message into the start of `buffer`.
    ///
    /// After `timeout` it fails with [`Error::TimedOut`] if no message had matched, and otherwise with
    /// [`Error::Unfinished`]. Either way no message is lost.
    #[inline]
    pub fn recv(
        &mut self,
        wanted: impl Into<Wanted>,
        buffer: &mut [u8],
        timeout: Duration,
    ) -> Result<Envelope, Error> {
        let wanted = wanted.into();
        if let Some(envelope) = self.recv_now(wanted, buffer) {
            return Ok(envelope);
        }
        // SAFETY: `finish_borrowed` takes the view back before the exclusive borrow ends.
        let landing = Landing::Buffer(unsafe { Memory::borrowed(NonNull::from(buffer)) });
        let borrow = Borrow::begin();
        let op = self.post_landing(wanted, landing);
        self.finish_borrowed::<Received>(op, timeout, borrow)?.result()
    }

    /// Waits for an operation on a borrowed slice, and leaves the engine with no view of the slice.
    #[inline(always)]
    fn finish_borrowed<T: Outcome>(
        &mut self,
        op: OpId,
        timeout: Duration,
        borrow: Borrow,
    ) -> Result<T, Error> {
        if !self.wait_until_done(op, timeout)
            && let Err(error) = self.let_go(op)
        {
            borrow.end();
            return Err(error);
        }
        let outcome = self.collect(op);
        borrow.end();
        Ok(outcome.expect("the operation is done"))
    }

    /// Cancels an overdue operation or moves it to a copy of its borrowed slice, unless it turns out to be done.
    #[cold]
    fn let_go(&mut self, op: OpId) -> Result<(), Error> {
        if self.engine.cancel(op) {
            self.engine.take(op);
            return Err(Error::TimedOut);
        }
        while !self.engine.is_done(op) {
            // An adapter that is filling the slice finishes without help from the peer.
            let Some(buffer) = self.engine.buffer_of(op) else {
                self.progress();
                continue;
            };
            let mut copy = Memory::from(Vec::with_capacity(buffer.capacity()));
            copy.append(buffer.bytes());
            *buffer = copy;
            return Err(Error::Unfinished(op));
        }
        Ok(())
    }

    /// Runs a [flush](Self::post_flush) of `peer`. After `timeout` it fails with [`Error::TimedOut`], and the messages
    /// stay under way.
    pub fn flush(&mut self, peer: Peer, timeout: Duration) -> Result<(), Error> {
        let op = self.post_flush(peer);
        self.finish_flush(op, timeout)
    }

    /// As [`flush`](Self::flush), for every peer that has not been closed.
    pub fn flush_all(&mut self, timeout: Duration) -> Result<(), Error> {
        let op = self.post_flush_all();
        self.finish_flush(op, timeout)
    }

    fn finish_flush(&mut self, op: Op<crate::Flushed>, timeout: Duration) -> Result<(), Error> {
        let timed_out = !self.wait_until_done(op.id(), timeout) && self.cancel(op);
        self.test(op)
            .filter(|_| !timed_out)
            .map_or(Err(Error::TimedOut), |flushed| flushed.result())
    }

    /// Runs a [close](Self::post_close) of `peer`. Anything short of every message delivered is an
    /// [`Error::Undelivered`], with the report in it.
    pub fn close(
        &mut self,
        peer: Peer,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<CloseReport, Error> {
        let op = self.post_close(peer, timeout);
        self.wait(op, Duration::MAX).ok_or(Error::StaleHandle)?.result()
    }

    /// As [`close`](Self::close), for every peer that has not been closed, with one report for them all.
    pub fn close_all(
        &mut self,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<CloseReport, Error> {
        let op = self.post_close_all(timeout);
        self.wait(op, Duration::MAX).ok_or(Error::StaleHandle)?.result()
    }
}
