//! A worker on tokio, whose dials, sends, receives, flushes and closes are futures.
//!
//! An operation starts when its method is called, and each future can be dropped at any point. A dropped send,
//! flush or close goes on. A dropped receive gives its message, if it had matched one, to the next receive that
//! wants it, so `select!` loses nothing.
//!
//! ```
//! use drainline::{Worker, tokio::AsyncWorker};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
//! tokio::task::LocalSet::new().block_on(&runtime, async {
//!     let (client, server) = (AsyncWorker::new(Worker::new()?)?, AsyncWorker::new(Worker::new()?)?);
//!     let address = server.with(|worker| worker.address());
//!     let peer = client.with(|worker| worker.connect(&address))?;
//!
//!     client.send(peer, 7, b"hello".to_vec()).await.result()?;
//!     let message = server.recv(7, 1024).await;
//!     assert_eq!((message.result()?.len, message.loan.to_vec()), (5, b"hello".to_vec()));
//!     client.close_all(None).await.result()?;
//!     Ok(())
//! })
//! # }
//! ```

use std::{
    cell::RefCell,
    collections::BTreeMap,
    io,
    ops::ControlFlow,
    os::fd::OwnedFd,
    pin::Pin,
    rc::{Rc, Weak},
    sync::Arc,
    task::{self, Context, Poll},
    time::Duration,
};

use ::tokio::{
    io::{Interest, unix::AsyncFd},
    task::{JoinHandle, spawn_blocking, spawn_local, yield_now},
};
use hashbrown::HashMap;
use slab::Slab;

use crate::{
    Buffer, Closed, Completion, Envelope, Flushed, Loaned, OpId, Peer, Place, Selector, Sent,
    SetupError, Worker, directory,
};

/// What is known of an operation that a future waits for, or that is [stray](State::strays).
struct Slot {
    op: OpId,
    completion: Option<Completion>,
    task: Option<task::Waker>,
    /// A receive's place in the order of the calls. It stays with the message if that is passed on.
    order: Option<u64>,
}

struct State {
    worker: Worker,
    slots: Slab<Slot>,
    /// The slots of the operations that have not completed.
    running: HashMap<OpId, usize>,
    /// The slots of the receives that may not have matched yet, in order.
    wanting: BTreeMap<u64, (Selector, usize)>,
    /// The slots of the receives that had matched when their futures were dropped, in order.
    strays: BTreeMap<u64, (Envelope, usize)>,
    receives: u64,
    driver: Option<JoinHandle<()>>,
    /// The driver, while it sleeps. Any use of the worker has to wake it, since that undoes the arming.
    sleeper: Option<task::Waker>,
}

impl State {
    /// Hands each completion to its future. It follows every use of the worker, so none is ever left there.
    fn dispatch(&mut self) {
        while let Some(completion) = self.worker.next_completion() {
            if let Some(key) = self.running.remove(&completion.op()) {
                let slot = &mut self.slots[key];
                slot.order.and_then(|order| self.wanting.remove(&order));
                slot.completion = Some(completion);
                slot.task.take().into_iter().for_each(task::Waker::wake);
            }
        }
    }

    fn after_use(&mut self) {
        self.dispatch();
        self.sleeper.take().into_iter().for_each(task::Waker::wake);
    }

    fn insert(&mut self, op: OpId, order: Option<u64>) -> usize {
        let key = self.slots.insert(Slot { op, completion: None, task: None, order });
        self.running.insert(op, key);
        key
    }

    fn remove(&mut self, key: usize) -> Slot {
        let slot = self.slots.remove(key);
        self.running.remove(&slot.op);
        slot
    }

    /// The slot of the oldest stray that `selector` matches, or else of a new receive.
    fn receive(&mut self, selector: Selector, limit: usize) -> usize {
        let stray =
            self.strays.extract_if(.., |_, (envelope, _)| selector.matches(envelope)).next();
        if let Some((_, (_, key))) = stray {
            return key;
        }
        self.receives += 1;
        let op = self.worker.post_recv_loan(selector, limit).id();
        let key = self.insert(op, Some(self.receives));
        self.wanting.insert(self.receives, (selector, key));
        key
    }

    /// Lets go of a slot whose future has been dropped.
    fn abandon(&mut self, key: usize) {
        let slot = &mut self.slots[key];
        slot.task = None;
        let matched = slot.order.and_then(|order| {
            self.wanting.remove(&order);
            let envelope = match &slot.completion {
                Some(Completion::Loaned(loaned)) => loaned.envelope(),
                _ if self.worker.cancel(slot.op) => None,
                _ => self.worker.arriving(slot.op),
            };
            Some((order, envelope?))
        });
        match matched {
            Some((order, envelope)) => self.pass_on(order, envelope, key),
            None => drop(self.remove(key)),
        }
    }

    /// Gives a matched receive to the oldest future that wants its message and has none, or keeps it for a later one.
    fn pass_on(&mut self, order: u64, envelope: Envelope, stray: usize) {
        let heir = self
            .wanting
            .extract_if(.., |_, (selector, _)| selector.matches(&envelope))
            .map(|(_, (_, key))| key)
            .find(|&key| self.worker.cancel(self.slots[key].op));
        let Some(key) = heir else {
            self.strays.insert(order, (envelope, stray));
            return;
        };
        let stray = self.remove(stray);
        let heir = &mut self.slots[key];
        self.running.remove(&heir.op);
        *heir = Slot { task: heir.task.take(), ..stray };
        match heir.completion {
            Some(_) => heir.task.take().into_iter().for_each(task::Waker::wake),
            None => self.running.extend([(heir.op, key)]),
        }
    }
}

impl Drop for State {
    fn drop(&mut self) {
        self.driver.iter().for_each(JoinHandle::abort);
    }
}

/// A [`Worker`] that a task of its own keeps polled. Clones share it, on one thread.
///
/// When the last clone and future have gone the worker is dropped, which blocks while messages are undelivered.
/// Await [`close_all`](Self::close_all) first.
#[derive(Clone)]
pub struct AsyncWorker(Rc<RefCell<State>>);

impl AsyncWorker {
    /// Takes over a worker, whose operations so far are left to finish unseen.
    ///
    /// # Panics
    /// Outside a `LocalSet` or `LocalRuntime`, or on a runtime without I/O.
    pub fn new(mut worker: Worker) -> io::Result<Self> {
        let descriptor = worker.descriptor()?.try_clone_to_owned()?;
        // SAFETY: an owned descriptor stays open, and the same, until its owner drops it.
        let descriptor =
            unsafe { AsyncFd::register_with_interest(descriptor, Interest::READABLE) }?;
        let (slots, running, wanting, strays) = Default::default();
        let state = Rc::new(RefCell::new(State {
            worker,
            slots,
            running,
            wanting,
            strays,
            receives: 0,
            driver: None,
            sleeper: None,
        }));
        state.borrow_mut().driver = Some(spawn_local(drive(Rc::downgrade(&state), descriptor)));
        Ok(Self(state))
    }

    /// Lends the worker for a call that does not wait, such as `connect`, `listen`, `alloc`, `try_send` or `status`.
    /// An operation that `call` posts finishes unseen.
    ///
    /// # Panics
    /// If `call` uses this handle or one of its futures.
    pub fn with<T>(&self, call: impl FnOnce(&mut Worker) -> T) -> T {
        let mut state = self.0.borrow_mut();
        let result = call(&mut state.worker);
        state.after_use();
        result
    }

    fn start<T>(
        &self,
        post: impl FnOnce(&mut State) -> usize,
        outcome: fn(Completion) -> Option<T>,
    ) -> Pending<T> {
        let mut state = self.0.borrow_mut();
        let key = post(&mut state);
        state.after_use();
        Pending { state: Rc::clone(&self.0), key: Some(key), outcome }
    }

    fn post<T>(
        &self,
        post: impl FnOnce(&mut Worker) -> OpId,
        outcome: fn(Completion) -> Option<T>,
    ) -> Pending<T> {
        let post = |state: &mut State| {
            let op = post(&mut state.worker);
            state.insert(op, None)
        };
        self.start(post, outcome)
    }

    /// [`Worker::dial`], which waits on one of the runtime's blocking threads. Unlike the other futures, this one
    /// starts when it is awaited and stops when it is dropped.
    pub async fn dial(&self, place: &Place, timeout: Duration) -> Result<Peer, SetupError> {
        let awaited = Arc::new(());
        let (wanted, asked) = (Arc::downgrade(&awaited), place.clone());
        let found = spawn_blocking(move || {
            directory::look_up(&asked, timeout, || match wanted.strong_count() {
                0 => ControlFlow::Break(()),
                _ => ControlFlow::Continue(()),
            })
        });
        let found = found.await.map_err(|ended| SetupError::Dial {
            place: place.to_string(),
            source: ended.into(),
        })??;
        self.with(|worker| worker.connect_found(found))
    }

    /// [`Worker::post_send`].
    pub fn send(&self, peer: Peer, tag: u64, buffer: impl Into<Buffer>) -> Pending<Sent> {
        self.post(|worker| worker.post_send(peer, tag, buffer).id(), Completion::into_sent)
    }

    /// [`Worker::post_send_sync`].
    pub fn send_sync(&self, peer: Peer, tag: u64, buffer: impl Into<Buffer>) -> Pending<Sent> {
        self.post(|worker| worker.post_send_sync(peer, tag, buffer).id(), Completion::into_sent)
    }

    /// [`Worker::post_recv_loan`]. A message taken over from a dropped receive was cut to that one's limit.
    pub fn recv(&self, selector: impl Into<Selector>, limit: usize) -> Pending<Loaned> {
        self.start(|state| state.receive(selector.into(), limit), Completion::into_loaned)
    }

    /// [`Worker::post_flush`].
    pub fn flush(&self, peer: Peer) -> Pending<Flushed> {
        self.post(|worker| worker.post_flush(peer).id(), Completion::into_flushed)
    }

    /// [`Worker::post_flush_all`].
    pub fn flush_all(&self) -> Pending<Flushed> {
        self.post(|worker| worker.post_flush_all().id(), Completion::into_flushed)
    }

    /// [`Worker::post_close`].
    pub fn close(&self, peer: Peer, timeout: impl Into<Option<Duration>>) -> Pending<Closed> {
        self.post(|worker| worker.post_close(peer, timeout).id(), Completion::into_closed)
    }

    /// [`Worker::post_close_all`].
    pub fn close_all(&self, timeout: impl Into<Option<Duration>>) -> Pending<Closed> {
        self.post(|worker| worker.post_close_all(timeout).id(), Completion::into_closed)
    }
}

/// Polls the worker whenever it has work, until it is dropped.
async fn drive(state: Weak<RefCell<State>>, descriptor: AsyncFd<OwnedFd>) {
    loop {
        std::future::poll_fn(|context| {
            let Some(state) = state.upgrade() else { return Poll::Pending };
            let mut state = state.borrow_mut();
            // Readiness is cleared before the arming, which takes in whatever caused it.
            while let Poll::Ready(Ok(mut readiness)) = descriptor.poll_read_ready(context) {
                readiness.clear_ready();
            }
            state.worker.progress();
            state.dispatch();
            if !state.worker.arm().unwrap_or(false) {
                state.dispatch();
                return Poll::Ready(());
            }
            state.sleeper = Some(context.waker().clone());
            Poll::Pending
        })
        .await;
        yield_now().await;
    }
}

/// An operation that ends with a `T`.
#[must_use = "the operation has started; await this for its outcome"]
pub struct Pending<T> {
    state: Rc<RefCell<State>>,
    key: Option<usize>,
    outcome: fn(Completion) -> Option<T>,
}

impl<T> Future for Pending<T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<T> {
        let key = self.key.expect("the future has not finished already");
        let mut state = self.state.borrow_mut();
        let Some(completion) = state.slots[key].completion.take() else {
            state.slots[key].task = Some(context.waker().clone());
            return Poll::Pending;
        };
        state.slots.remove(key);
        drop(state);
        self.key = None;
        Poll::Ready((self.outcome)(completion).expect("a completion is of its operation's kind"))
    }
}

impl<T> Drop for Pending<T> {
    fn drop(&mut self) {
        if let Some(key) = self.key {
            let mut state = self.state.borrow_mut();
            state.abandon(key);
            state.after_use();
        }
    }
}
