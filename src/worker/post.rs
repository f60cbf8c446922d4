//! The calls that start work and return at once.

use std::time::Duration;

use super::Worker;
use crate::{
    Buffer, Claim, CloseReport, Closed, Envelope, Error, Flushed, Loaned, Op, OpId, Peer, Received,
    Selector, Sent,
    fabric::Fabric,
    memory::{Bytes, Memory},
    proto::{Engine, Landing, Payload, SMALL, Scope, SendMode},
};

/// Which message a receive is for. A `u64` tag, a [`Selector`] and a [`Claim`] each convert to this.
#[derive(Clone, Copy, Debug)]
pub enum Wanted {
    /// The oldest that matches.
    Matching(Selector),
    /// One that was claimed.
    Claimed(Claim),
}

impl<S: Into<Selector>> From<S> for Wanted {
    #[inline(always)]
    fn from(selector: S) -> Self {
        Self::Matching(selector.into())
    }
}

impl From<Claim> for Wanted {
    #[inline]
    fn from(claim: Claim) -> Self {
        Self::Claimed(claim)
    }
}

impl Worker {
    /// Copies a message and sends it, with no operation and no completion. This is the fastest way to send a
    /// small one. A flush or close says whether it was delivered.
    ///
    /// If the link has no room, the copy waits in the worker and leaves in a later poll. Until it has, or while
    /// sends of more than 4 MiB to this peer are unfinished, the call fails with [`Error::Full`].
    #[inline(always)]
    pub fn try_send(&mut self, peer: Peer, tag: u64, payload: &[u8]) -> Result<(), Error> {
        if self.send_quickly(peer, tag, payload) {
            Ok(())
        } else {
            self.send_copy(peer, tag, payload)
        }
    }

    /// Copies a message straight into the link if that can be done at once, and says whether it was. Otherwise
    /// nothing has happened: unlike [`try_send`](Self::try_send), this never leaves a copy that needs a later poll.
    #[inline(always)]
    #[must_use]
    pub fn send_now(&mut self, peer: Peer, tag: u64, payload: &[u8]) -> bool {
        self.send_quickly(peer, tag, payload) || self.send_any_now(peer, tag, payload)
    }

    /// The usual cases, which are all that the caller's own code has to hold.
    #[inline(always)]
    fn send_quickly(&mut self, peer: Peer, tag: u64, payload: &[u8]) -> bool {
        if payload.len() <= SMALL {
            !self.is_inherited() && self.engine.send_small(peer, tag, payload.into())
        } else {
            !self.is_inherited() && self.engine.send_now(peer, tag, payload.into())
        }
    }

    #[inline(never)]
    fn send_any_now(&mut self, peer: Peer, tag: u64, payload: &[u8]) -> bool {
        self.leave_parent();
        self.engine.send_now(peer, tag, payload.into())
    }

    #[inline(never)]
    fn send_copy(&mut self, peer: Peer, tag: u64, payload: &[u8]) -> Result<(), Error> {
        if self.send_any_now(peer, tag, payload) {
            return Ok(());
        }
        self.progress();
        self.engine.admits_detached(peer)?;
        if !self.send_any_now(peer, tag, payload) {
            let mut copy = Memory::allocate(&self.pool, payload.len())
                .ok_or(Error::OutOfMemory(payload.len()))?;
            copy.append(payload.into());
            self.engine.send_detached(peer, tag, copy);
        }
        Ok(())
    }

    /// Starts sending the contents of `buffer`. It completes when the buffer is free again, which for a large
    /// message is once a receive has taken it, or a flush or close has moved it.
    #[inline(always)]
    pub fn post_send(&mut self, peer: Peer, tag: u64, buffer: impl Into<Buffer>) -> Op<Sent> {
        self.leave_parent();
        Op::new(self.engine.post_send(peer, tag, buffer.into().0, SendMode::Standard))
    }

    /// As [`post_send`](Self::post_send), and it does not complete before a receive has matched the message.
    #[inline(always)]
    pub fn post_send_sync(&mut self, peer: Peer, tag: u64, buffer: impl Into<Buffer>) -> Op<Sent> {
        self.leave_parent();
        Op::new(self.engine.post_send(peer, tag, buffer.into().0, SendMode::Synchronous))
    }

    /// Starts receiving into `buffer`. Messages from one peer match in the order sent, and receives in the order
    /// posted.
    #[inline(always)]
    pub fn post_recv(
        &mut self,
        wanted: impl Into<Wanted>,
        buffer: impl Into<Buffer>,
    ) -> Op<Received> {
        Op::new(self.post_landing(wanted.into(), Landing::Buffer(buffer.into().0)))
    }

    /// Copies a short message that is already waiting into the start of `out`, with no operation and no completion.
    /// If it returns `None` nothing has happened, and [`post_recv`](Self::post_recv) is the way: the message has not
    /// been seen yet, does not fit, is longer than 8 KiB, or came in several frames.
    #[inline(always)]
    pub fn recv_now(&mut self, wanted: impl Into<Wanted>, out: &mut [u8]) -> Option<Envelope> {
        self.leave_parent();
        #[inline(always)]
        fn land(payload: Bytes<'_>, out: &mut [u8]) -> bool {
            let out = out.get_mut(..payload.len());
            out.map(
                #[inline(always)]
                |out| payload.copy_into(out),
            )
            .is_some()
        }
        match wanted.into() {
            Wanted::Matching(selector) => self.engine.receive_now(
                selector,
                #[inline(always)]
                |it| land(it, out),
            ),
            Wanted::Claimed(claim) => self.engine.receive_claimed_now(
                claim,
                #[inline(always)]
                |it| land(it, out),
            ),
        }
    }

    /// Whether any message is waiting for a receive, as of the last poll. Those that were claimed do not count.
    #[inline(always)]
    pub fn has_unexpected(&self) -> bool {
        self.engine.has_unexpected()
    }

    /// Starts receiving a message of up to `limit` bytes as a [`Loan`](crate::Loan), which needs no buffer.
    #[inline]
    pub fn post_recv_loan(&mut self, wanted: impl Into<Wanted>, limit: usize) -> Op<Loaned> {
        Op::new(self.post_landing(wanted.into(), Landing::Loan { limit }))
    }

    #[inline(always)]
    pub(super) fn post_landing(&mut self, wanted: Wanted, landing: Landing<Memory>) -> OpId {
        match wanted {
            Wanted::Matching(selector) if self.is_inherited() => self.post_after_fork(
                selector.tag,
                selector.mask,
                selector.source.is_some(),
                landing,
            ),
            Wanted::Matching(selector) => self.engine.post_receive(selector, landing),
            Wanted::Claimed(claim) => {
                self.leave_parent();
                self.engine.post_claimed(claim, landing)
            }
        }
    }

    /// Being apart, with arguments that fit in registers, this leaves the usual case no need of a stack. A peer from before
    /// the fork is stale, whichever it is.
    #[cold]
    #[inline(never)]
    fn post_after_fork(
        &mut self,
        tag: u64,
        mask: u64,
        is_directed: bool,
        landing: Landing<Memory>,
    ) -> OpId {
        self.leave_parent();
        self.engine.post_receive(
            Selector { tag, mask, source: is_directed.then_some(Peer::NOBODY) },
            landing,
        )
    }

    /// The message that a receive for `selector` would get now. If none is waiting it does what work there is, so a
    /// loop on it alone will see the message come. It fails as that receive would, if the selector's peer has ended.
    #[inline(always)]
    pub fn probe(&mut self, selector: impl Into<Selector>) -> Result<Option<Envelope>, Error> {
        let selector = selector.into();
        self.look_around(
            #[inline(always)]
            |engine| engine.probe(selector),
        )
    }

    /// As [`probe`](Self::probe), and sets the message aside for the receive that is given the claim.
    #[inline(always)]
    pub fn claim(&mut self, selector: impl Into<Selector>) -> Result<Option<Claim>, Error> {
        let selector = selector.into();
        self.look_around(
            #[inline(always)]
            |engine| engine.claim(selector),
        )
    }

    /// Reading more while a message is waiting would only pile up copies of those behind it.
    #[inline(always)]
    fn look_around<T>(
        &mut self,
        look: impl Fn(&mut Engine<Fabric>) -> Result<Option<T>, Error>,
    ) -> Result<Option<T>, Error> {
        #[inline(never)]
        fn work(worker: &mut Worker) {
            worker.work();
        }
        self.leave_parent();
        if self.has_unexpected()
            && let Ok(Some(found)) = look(&mut self.engine)
        {
            return Ok(Some(found));
        }
        work(self);
        look(&mut self.engine)
    }

    /// Starts a flush, which completes when every message accepted for `peer` so far is *delivered*: it would
    /// still be receivable if this process exited. It does not wait for the messages to be matched.
    #[inline]
    pub fn post_flush(&mut self, peer: Peer) -> Op<Flushed> {
        self.keep_time();
        self.post_flush_of(Scope::Peer(peer))
    }

    /// Starts a flush of every peer that has not been closed.
    pub fn post_flush_all(&mut self) -> Op<Flushed> {
        self.catch_up();
        self.post_flush_of(Scope::Worker)
    }

    /// Whether a [flush](Self::post_flush) of `peer` would succeed at once, in which case this has had all of its
    /// effect, with no operation and no completion.
    #[inline]
    #[must_use]
    pub fn flush_now(&mut self, peer: Peer) -> bool {
        self.keep_time();
        self.engine.is_flushed(Scope::Peer(peer))
    }

    /// As [`flush_now`](Self::flush_now), for every peer that has not been closed.
    #[must_use]
    pub fn flush_all_now(&mut self) -> bool {
        self.catch_up();
        self.engine.is_flushed(Scope::Worker)
    }

    #[inline(always)]
    fn post_flush_of(&mut self, scope: Scope) -> Op<Flushed> {
        Op::new(self.engine.flush_at_once(scope).unwrap_or_else(|| self.begin_flush(scope)))
    }

    #[inline(never)]
    fn begin_flush(&mut self, scope: Scope) -> OpId {
        self.engine.progress();
        self.engine.post_flush(scope, self.clock.now())
    }

    /// Stops sending to `peer`, and starts delivering what was accepted. Receiving from it goes on.
    ///
    /// The close completes after all of the peer's sends and flushes, and no later than `timeout`, or the
    /// [default](crate::Builder::close_timeout) if that is `None`.
    pub fn post_close(&mut self, peer: Peer, timeout: impl Into<Option<Duration>>) -> Op<Closed> {
        self.post_close_of(Scope::Peer(peer), timeout.into())
    }

    /// Starts a close of every peer that has not been closed, with one report for them all.
    pub fn post_close_all(&mut self, timeout: impl Into<Option<Duration>>) -> Op<Closed> {
        self.post_close_of(Scope::Worker, timeout.into())
    }

    fn post_close_of(&mut self, scope: Scope, timeout: Option<Duration>) -> Op<Closed> {
        self.catch_up();
        let now = self.clock.now();
        let deadline = now.saturating_add(timeout.unwrap_or(self.close_timeout));
        self.is_closing = true;
        self.clock.look_at_next_poll();
        Op::new(self.engine.post_close(scope, now, deadline))
    }

    /// Closes `peer` without waiting. All its sends, flushes and closes have completed when this returns. A
    /// receive there of a message that was cut off fails, or gets the bytes that were sent.
    pub fn abort(&mut self, peer: Peer) -> Result<CloseReport, Error> {
        self.catch_up();
        self.engine.abort(peer)
    }
}
