//! The worker: making one, its peers and its pool, and polling it. `post` has the calls that start operations,
//! `waiting` and `blocking` those that wait, and `meeting` those that find other workers.

mod blocking;
mod meeting;
mod post;
#[cfg(test)]
mod tests;
mod waiting;
mod window;

use std::{fmt, mem::ManuallyDrop, rc::Rc, time::Duration};

pub use post::Wanted;

use crate::{
    Address, Buffer, Builder, Choice, Completion, Counters, Envelope, Error, Op, OpId, Outcome,
    Peer, PeerStatus, Received, Sent, SetupError, TransportKind, Waker,
    clock::Clock,
    completion::sealed::{FromFinished, Raw},
    directory::Directory,
    fabric::Fabric,
    fork::Epoch,
    memory::Pool,
    proto::{Engine, OpKind},
};

/// One end of any number of conversations.
///
/// A worker belongs to the thread that made it, and does its work only when that thread calls it. The
/// `post_` methods start an operation and never block. Each operation ends in exactly one completion, which
/// gives back its buffer, and which comes from [`poll`](Self::poll), [`test`](Self::test) or
/// [`wait`](Self::wait), whichever asks first.
///
/// Dropping a worker closes all its peers, waiting up to the [close timeout](Builder::close_timeout), and
/// reports any message that was not delivered through `log`, or on standard error if nothing is logging.
///
/// A forked child has none of its parent's workers: there, each is an empty one that reaches only itself, and its
/// old handles are stale.
// The engine stays first: see `Fabric`.
#[repr(C)]
pub struct Worker {
    /// These two are not dropped in a forked child, which must leave the parent's links alone.
    engine: ManuallyDrop<Engine<Fabric>>,
    directory: ManuallyDrop<Option<Box<Directory>>>,
    epoch: Epoch,
    clock: Clock,
    /// The time of the last tick.
    now: Duration,
    /// A close has been posted since the engine last had nothing to drain.
    is_closing: bool,
    pool: Rc<Pool>,
    waker: Option<Waker>,
    descriptor: Option<waiting::Descriptor>,
    spin: Duration,
    close_timeout: Duration,
}

impl Worker {
    /// A worker with the default settings.
    pub fn new() -> Result<Self, SetupError> {
        Self::builder().build()
    }

    /// The default settings, to be changed.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn with_config(config: &Builder) -> Result<Self, SetupError> {
        let epoch = Epoch::current();
        let pool = Pool::shared().map_err(SetupError::system("create an anonymous file"))?;
        let store = Pool::private();
        let fabric = Fabric::new(config, &pool, &store)?;
        let seed = fabric.address().id() as u32;
        Ok(Self {
            engine: ManuallyDrop::new(Engine::new(fabric, store, config.budget, seed)),
            clock: Clock::new(),
            now: Duration::ZERO,
            is_closing: false,
            pool,
            close_timeout: config.close_timeout,
            directory: ManuallyDrop::new(None),
            epoch,
            waker: None,
            descriptor: None,
            spin: config.spin,
        })
    }

    /// Whether this is a forked child's copy of its parent's worker.
    #[inline(always)]
    fn is_inherited(&self) -> bool {
        self.epoch.has_ended()
    }

    /// Every call that could touch a link begins with this.
    #[inline(always)]
    fn leave_parent(&mut self) {
        #[cold]
        fn disown(worker: &mut Worker) {
            *worker = Builder::unconfigured()
                .transports([])
                .build()
                .expect("a forked child can make an anonymous file");
        }
        if self.is_inherited() {
            disown(self);
        }
    }

    /// What other workers need to connect to this one.
    pub fn address(&self) -> Address {
        self.engine.transport.address()
    }

    /// Why this worker does not have `transport`, or `None` if it does.
    pub fn why_unavailable(&self, transport: TransportKind) -> Option<&str> {
        self.engine.transport.why_unavailable(transport)
    }

    /// The peer at `address`, ready to be sent to.
    ///
    /// This does not block, needs nothing of the other side, and costs nothing until the peer is used. The same
    /// address gives the same peer, as do the envelopes of its messages. Connecting to a peer that was closed opens
    /// it again.
    pub fn connect(&mut self, address: &Address) -> Result<Peer, SetupError> {
        self.leave_parent();
        let ours = self.address();
        if self.engine.transport.choose(address).is_none() {
            let same_host = ours.shares_host_with(address);
            return Err(SetupError::NoTransport {
                ours: ours.transports(),
                theirs: address.transports(),
                same_host,
            });
        }
        Ok(self.engine.connect(address))
    }

    /// Every peer that this worker has connected to or heard from. Of those that are gone and have no message left
    /// here, the latest 1,024 are remembered.
    pub fn peers(&self) -> Vec<Peer> {
        self.engine.peers()
    }

    /// The adapter's port, if the worker has one.
    pub fn port(&self) -> Option<&crate::verbs::Port> {
        self.engine.transport.port()
    }

    /// The address of `peer`.
    pub fn peer_address(&mut self, peer: Peer) -> Result<Address, Error> {
        self.engine.locate(peer).map(|(address, _)| address)
    }

    /// The transport that carries messages to `peer`, and why. It is `None` if none can.
    pub fn transport_to(&mut self, peer: Peer) -> Result<Option<Choice>, Error> {
        let address = self.peer_address(peer)?;
        Ok(self.engine.transport.choose(&address))
    }

    /// The state of the traffic with `peer`, including what a flush or close of it is waiting for.
    pub fn status(&mut self, peer: Peer) -> Result<PeerStatus, Error> {
        self.leave_parent();
        self.engine.status(peer)
    }

    /// Running totals of the traffic with every peer that there has been.
    pub fn counters(&self) -> Counters {
        self.engine.counters()
    }

    /// Running totals of the traffic with `peer`.
    pub fn peer_counters(&mut self, peer: Peer) -> Result<Counters, Error> {
        self.engine.peer_counters(peer)
    }

    /// A buffer of `len` bytes from this worker's pool, with whatever contents were left there.
    ///
    /// Pool memory is shared with the peers on this host and stays registered with the adapter. A large send from it
    /// costs one copy, and none if it is received as a [`Loan`](crate::Loan). Dropping the buffer returns it.
    pub fn alloc(&self, len: usize) -> Result<Buffer, SetupError> {
        if self.is_inherited() {
            return Ok(vec![0; len].into());
        }
        let memory = self
            .pool
            .allocate(len)
            .map_err(|errno| SetupError::Allocation { bytes: len, source: errno.into() })?;
        let mut buffer = Buffer(memory);
        buffer.set_len(len);
        Ok(buffer)
    }

    /// Does what work there is, and leaves the completions to be collected.
    #[inline(always)]
    pub fn progress(&mut self) {
        self.leave_parent();
        self.work();
    }

    #[inline(always)]
    fn work(&mut self) {
        self.count_poll();
        self.engine.progress();
    }

    #[inline(always)]
    fn count_poll(&mut self) {
        if self.clock.should_look() {
            self.tick_if_due();
        }
    }

    #[cold]
    fn tick_if_due(&mut self) {
        if self.clock.look() {
            self.tick();
        }
        // A deadline must hold even if the polls suddenly come far apart.
        if self.is_closing {
            self.is_closing = self.engine.is_draining();
            self.clock.look_at_next_poll();
        }
    }

    fn tick(&mut self) {
        self.now = self.clock.now();
        if let Some(directory) = &mut *self.directory {
            let fabric = &mut self.engine.transport;
            directory.tick(self.now, &fabric.address(), |socket| {
                if let Some(transport) = fabric.shared_memory() {
                    transport.expect_hello(socket);
                }
            });
        }
        self.engine.tick(self.now);
        self.clock.ticked();
    }

    /// Leaves no timed work undone, however long ago the last poll was.
    #[inline]
    fn keep_time(&mut self) {
        self.leave_parent();
        self.tick_if_due();
    }

    /// As [`progress`](Self::progress), after [keeping time](Self::keep_time).
    fn catch_up(&mut self) {
        self.keep_time();
        self.engine.progress();
    }

    /// The oldest completion, after doing what work there is if none was ready. It never blocks.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Completion> {
        self.leave_parent();
        if !self.engine.has_finished() {
            self.count_poll();
            if let Some(landed) = self.engine.progress_directly() {
                self.clock.note_busy();
                return Some(Completion::Received(Received::new(landed)));
            }
        }
        self.collect_next()
    }

    /// Whether a completion is ready to be collected.
    #[inline(always)]
    pub fn has_completion(&self) -> bool {
        self.engine.has_finished()
    }

    /// The oldest completion, without doing any work.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.leave_parent();
        self.collect_next()
    }

    /// The oldest completion if it is of a receive into a buffer and succeeded, without doing any work. It is
    /// quicker than [`next_completion`](Self::next_completion), which has to be asked for the others.
    #[inline(always)]
    pub fn next_received(&mut self) -> Option<Received> {
        self.next_success(OpKind::Receive)
    }

    /// As [`next_received`](Self::next_received), for a send.
    #[inline(always)]
    pub fn next_sent(&mut self) -> Option<Sent> {
        self.next_success(OpKind::Send)
    }

    #[inline(always)]
    fn next_success<T: Outcome>(&mut self, kind: OpKind) -> Option<T> {
        self.leave_parent();
        let finished = self.engine.take_next_success(kind)?;
        self.clock.note_busy();
        Some(T::from_finished(Raw(finished)))
    }

    #[inline(always)]
    fn collect_next(&mut self) -> Option<Completion> {
        let finished = self.engine.take_next()?;
        self.clock.note_busy();
        Some(Completion::from_finished(Raw(finished)))
    }

    /// The completion of `op`, after doing what work there is if it was not ready. It never blocks.
    #[inline(always)]
    pub fn test<T: Outcome>(&mut self, op: impl Into<Op<T>>) -> Option<T> {
        let id = op.into().id();
        self.leave_parent();
        if !self.engine.is_done(id) {
            self.work();
        }
        self.collect(id)
    }

    #[inline(always)]
    fn collect<T: Outcome>(&mut self, op: OpId) -> Option<T> {
        let finished = self.engine.take(op)?;
        // Names come round again, and lent memory must never pass for a buffer that can be written.
        assert!(
            T::HOLDS_LOANS || finished.kind != OpKind::Loan,
            "the handle is not this operation's"
        );
        self.clock.note_busy();
        Some(T::from_finished(Raw(finished)))
    }

    /// Ends `op` with [`Error::Cancelled`] if it has had no effect yet, and says whether it did. That is so for a
    /// receive that has not matched, a send that is still waiting its turn, and a flush. Its completion comes as usual.
    pub fn cancel(&mut self, op: impl Into<OpId>) -> bool {
        self.leave_parent();
        self.engine.cancel(op.into())
    }

    /// The message that a receive has matched, while its payload is on the way.
    pub fn arriving(&mut self, receive: impl Into<OpId>) -> Option<Envelope> {
        self.engine.arriving(receive.into())
    }

    /// How many operations have been posted and not collected.
    pub fn outstanding(&self) -> usize {
        self.engine.completions_due()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.is_inherited() {
            return;
        }
        if let Err(error) = self.close_all(None) {
            if log::log_enabled!(log::Level::Error) {
                log::error!("a worker was dropped with messages that were not delivered: {error}");
            } else {
                let complaint = format!(
                    "drainline: a worker was dropped with messages that were not delivered: {error}\n"
                );
                let _ = std::io::Write::write_all(&mut std::io::stderr(), complaint.as_bytes());
            }
        }
        // Loans that were dropped since the last poll go back to their senders.
        self.progress();
        // SAFETY: this is their last use.
        unsafe {
            ManuallyDrop::drop(&mut self.directory);
            ManuallyDrop::drop(&mut self.engine);
        }
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Worker").field("address", &self.address()).finish_non_exhaustive()
    }
}
