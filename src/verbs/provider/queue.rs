//! The sending side of a queue pair.
//!
//! Requests are numbered from 1. Only some are signalled, and a completion stands for all before it.

use std::{marker::PhantomData, mem::MaybeUninit, ptr::NonNull, rc::Rc};

use drainline_rdma_core_sys::{self as sys, ibv_send_wr, ibv_sge};

use super::{ProviderReceiver, Status, complain, completions::Completions, piece_of};
use crate::{
    memory::Bytes,
    verbs::{AddressHandle, Error, LocalSlice, Qp, QpNumber, QpParts, RemoteAddress},
};

/// The inline sizes to ask for. A device does not say how much it allows.
const INLINE_SIZES: [u32; 4] = [220, 128, 32, 0];

/// The bytes of a request.
#[derive(Clone, Copy)]
pub(crate) enum Data<'a> {
    /// Copied as it is posted. The first is not empty, and both together are within [`ProviderQueue::max_inline`].
    Inline(&'a [u8], Bytes<'a>),
    Registered(LocalSlice),
}

#[derive(Clone, Copy)]
pub(crate) enum Operation<'a> {
    Send {
        immediate: u32,
    },
    Write(RemoteAddress),
    Read(RemoteAddress),
    /// The path must be kept until this completes.
    Datagram {
        path: &'a Rc<AddressHandle>,
        qp: QpNumber,
        key: u32,
        immediate: u32,
    },
}

/// A request, with all that it points to but the bytes.
#[derive(Default)]
#[repr(C)]
struct Request {
    wr: ibv_send_wr,
    pieces: [ibv_sge; 2],
    /// The first piece, for a request that is [`Prepared`] to have one.
    word: [u8; 8],
}

impl Request {
    /// Fills in all but the number. The request must not move between this and its posting.
    ///
    /// # Safety
    /// `this` must be valid for reads and writes.
    #[inline(always)]
    unsafe fn describe(this: *mut Self, operation: Operation<'_>, pieces: u32, flags: u32) {
        // SAFETY: as the caller promised.
        let (wr, first) = unsafe { (&mut (*this).wr, &raw mut (*this).pieces) };
        (wr.sg_list, wr.num_sge, wr.send_flags) = (first.cast(), pieces, flags);
        let send = |immediate: u32| (sys::IBV_WR_SEND_WITH_IMM, immediate.to_be());
        match operation {
            Operation::Send { immediate } => (wr.opcode, wr.imm_data) = send(immediate),
            Operation::Write(to) => {
                (wr.opcode, wr.target, wr.key) = (sys::IBV_WR_RDMA_WRITE, to.address, to.key)
            }
            Operation::Read(from) => {
                (wr.opcode, wr.target, wr.key) = (sys::IBV_WR_RDMA_READ, from.address, from.key)
            }
            Operation::Datagram { path, qp, key, immediate } => {
                (wr.opcode, wr.imm_data) = send(immediate);
                wr.target = path.handle.as_ptr().expose_provenance() as u64;
                (wr.key, wr.qkey) = (qp.get(), key);
            }
        }
    }
}

#[inline(always)]
fn unregistered(bytes: Bytes<'_>) -> ibv_sge {
    ibv_sge { addr: bytes.as_ptr().expose_provenance() as u64, length: bytes.len() as u32, lkey: 0 }
}

/// An inline send to one place, of which all but the bytes is filled in once. With `WORD`, a word goes before those.
pub(crate) struct Prepared<const WORD: bool> {
    /// From a box, which would lose the request its pointers to itself whenever it moved.
    request: NonNull<Request>,
    _path: Option<Rc<AddressHandle>>,
}

impl<const WORD: bool> Drop for Prepared<WORD> {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        drop(unsafe { Box::from_raw(self.request.as_ptr()) });
    }
}

impl<const WORD: bool> Prepared<WORD> {
    pub fn new(operation: Operation<'_>) -> Self {
        let path = if let Operation::Datagram { path, .. } = operation {
            Some(Rc::clone(path))
        } else {
            None
        };
        let prepared = Self { request: NonNull::from(Box::leak(Box::default())), _path: path };
        let request = prepared.request.as_ptr();
        // SAFETY: nothing else uses the request.
        unsafe {
            Request::describe(request, operation, 1 + u32::from(WORD), sys::IBV_SEND_INLINE);
            let word = &raw const (*request).word;
            (*request).pieces[0] = unregistered(Bytes::from_raw(word.cast(), 8));
        }
        prepared
    }
}

impl Prepared<true> {
    #[inline(always)]
    pub fn set_immediate(&mut self, immediate: u32) -> &mut Self {
        // SAFETY: only this value reaches the request.
        unsafe { (*self.request.as_ptr()).wr.imm_data = immediate.to_be() };
        self
    }

    /// The request, with this word.
    #[inline(always)]
    pub fn with(&mut self, word: [u8; 8]) -> Ready<'_, true> {
        let request = self.request.as_ptr();
        // SAFETY: only this value reaches the request.
        unsafe { (*request).word = word };
        Ready(request, PhantomData)
    }
}

impl Prepared<false> {
    #[inline(always)]
    pub fn ready(&mut self) -> Ready<'_, false> {
        Ready(self.request.as_ptr(), PhantomData)
    }
}

/// A [`Prepared`] request that lacks only its bytes.
pub(crate) struct Ready<'a, const WORD: bool>(*mut Request, PhantomData<&'a mut Request>);

/// Leave to post the next request.
#[derive(Clone, Copy)]
pub(crate) struct Turn {
    number: u64,
    signalled: bool,
}

/// A queue pair with a completion queue of its own for its requests.
pub(crate) struct ProviderQueue {
    pub qp: Qp,
    pub max_inline: usize,
    pub depth: usize,
    /// The provider would not take some request. No [`Prepared`] one can overtake that.
    pub has_refused: bool,
    /// Data leaves an eighth of the queue free, and one place more.
    data_room: u64,
    post: sys::PostSend,
    posted: u64,
    /// While fewer than this are posted, the next need not be signalled and has room as data.
    clear_until: u64,
    /// The newest request that is signalled.
    signalled: u64,
    completed: u64,
    completions: Completions,
}

impl ProviderQueue {
    /// The most bytes that a [`Prepared`] request takes, with its word.
    pub const LONGEST_PREPARED: usize = 128;

    /// A queue of the given type for `depth` requests, or as many as the device allows.
    pub fn new(kind: u32, depth: usize, receiver: &ProviderReceiver) -> Result<Self, Error> {
        let device = receiver.device();
        let depth = depth.min(device.limits().max_qp_wr as usize);
        Error::check_range("the device's longest send queue", depth, 4, usize::MAX)?;
        let completions = Completions::new(device, depth)?;
        let make = |max_inline_data| {
            let (max_send_wr, max_send_sge) = (depth as u32, 2);
            let cap = sys::ibv_qp_cap {
                max_send_wr,
                max_send_sge,
                max_inline_data,
                ..Default::default()
            };
            let (send_cq, receive_cq) = (completions.cq.clone(), receiver.completions.cq.clone());
            let parts = QpParts::Queues { send_cq, receive_cq, srq: Some(receiver.srq.clone()) };
            // SAFETY: the plain attributes are the front of the extended ones, and name live objects.
            let qp = unsafe {
                Qp::new(kind, cap, parts, |attr| (device.verbs().ibv_create_qp)(attr.pd, attr))
            };
            qp.map(|qp| (qp, max_inline_data as usize))
        };
        let [first, rest @ ..] = INLINE_SIZES;
        let (qp, max_inline) =
            rest.into_iter().fold(make(first), |made, size| made.or_else(|_| make(size)))?;
        Ok(Self {
            // SAFETY: the queue is live.
            post: unsafe { sys::PostSend::on(qp.handle.as_ptr()) },
            qp,
            max_inline,
            depth,
            has_refused: false,
            data_room: (depth - 1 - depth / 8) as u64,
            posted: 0,
            clear_until: 0,
            signalled: 0,
            completed: 0,
            completions,
        })
    }

    /// The turn of a [`Prepared`] request, if one can be posted as it is.
    #[inline(always)]
    pub fn clear_turn(&self) -> Option<Turn> {
        (self.posted < self.clear_until)
            .then_some(Turn { number: self.posted + 1, signalled: false })
    }

    /// The same for one that is signalled, which needs only room.
    #[inline(always)]
    pub fn signalled_turn(&self) -> Option<Turn> {
        (self.takes_prepared() && self.has_room_for_data())
            .then_some(Turn { number: self.posted + 1, signalled: true })
    }

    /// Posts `bytes`, which are within [`LONGEST_PREPARED`](Self::LONGEST_PREPARED). The provider may
    /// [refuse](Self::has_refused) them. They may be empty, since it copies them and the adapter never sees their piece.
    #[inline(always)]
    pub fn post_prepared<const WORD: bool>(
        &mut self,
        turn: Turn,
        &mut Ready(request, _): &mut Ready<'_, WORD>,
        bytes: Bytes<'_>,
    ) {
        debug_assert_eq!(turn.number, self.posted + 1);
        debug_assert!(bytes.len() + 8 * usize::from(WORD) <= self.max_inline);
        let ibv_sge { addr, length, .. } = unregistered(bytes);
        // SAFETY: the request is borrowed, and its pieces are now both readable.
        unsafe {
            let piece = &raw mut (*request).pieces[usize::from(WORD)];
            ((*piece).addr, (*piece).length) = (addr, length);
            if turn.signalled {
                (*request).wr.send_flags |= sys::IBV_SEND_SIGNALED;
            }
            let posted = self.submit(request, turn.number);
            if turn.signalled {
                (*request).wr.send_flags = sys::IBV_SEND_INLINE;
                self.look_ahead(posted);
            }
        }
    }

    #[inline(always)]
    fn takes_prepared(&self) -> bool {
        self.max_inline >= Self::LONGEST_PREPARED && !self.has_refused
    }

    /// Notes whether the newest request has just been signalled, and how far the queue is clear.
    #[inline(always)]
    fn look_ahead(&mut self, signalled: bool) {
        if signalled {
            self.signalled = self.posted;
        }
        if self.takes_prepared() {
            self.clear_until = (self.completed + self.data_room).min(self.last_unsignalled());
        }
    }

    /// Posts a request for which there is room, and says whether the provider took it. The queue also signals by
    /// itself, twice in each filling.
    #[inline(always)]
    pub fn post(&mut self, operation: Operation<'_>, data: Data<'_>, signalled: bool) -> bool {
        let (pieces, inline) = match data {
            Data::Inline(head, rest) => {
                ([head.into(), rest].map(unregistered), sys::IBV_SEND_INLINE)
            }
            Data::Registered(slice) => ([piece_of(slice), ibv_sge::default()], 0),
        };
        let signalled = signalled || self.posted >= self.last_unsignalled();
        let flags = if signalled { inline | sys::IBV_SEND_SIGNALED } else { inline };
        // To some adapters a length of zero means 2 GiB.
        let count = u32::from(pieces[0].length != 0) + u32::from(pieces[1].length != 0);
        let mut request = Request { pieces, ..Request::default() };
        let (number, request) = (self.posted + 1, &raw mut request);
        // SAFETY: the request stays where it is, and its pieces are readable or registered.
        let posted = unsafe {
            Request::describe(request, operation, count, flags);
            self.submit(request, number)
        };
        self.look_ahead(posted && signalled);
        posted
    }

    #[inline(always)]
    pub fn has_room_for_data(&self) -> bool {
        self.posted < self.completed + self.data_room
    }

    /// In a stream, the request that has to be signalled is also the one that finds no room.
    #[inline(always)]
    fn last_unsignalled(&self) -> u64 {
        self.signalled + self.data_room / 2
    }

    /// # Safety
    /// `request` must be valid for writes, and complete but for its number.
    #[inline(always)]
    unsafe fn submit(&mut self, request: *mut Request, number: u64) -> bool {
        self.posted = number;
        // SAFETY: the queue is live, the call copies the request and any inline bytes, and it only writes its last argument.
        let status = unsafe {
            (*request).wr.wr_id = number;
            self.post.call(&raw mut (*request).wr, MaybeUninit::uninit().as_mut_ptr())
        };
        if status != 0 {
            self.note_refusal(status);
        }
        status == 0
    }

    #[cold]
    fn note_refusal(&mut self, status: i32) {
        (self.posted, self.clear_until, self.has_refused) = (self.posted - 1, 0, true);
        complain("post a request", status);
    }

    /// As [`poll`](Self::poll), and leaves a failure where it is.
    #[inline(always)]
    pub fn take_success(&mut self) {
        if self.completions.is_ready() && self.completions.last.status == sys::IBV_WC_SUCCESS {
            self.poll();
        }
    }

    /// The next completion. The request that it names is then the last that has [`completed`](Self::completed).
    #[inline(always)]
    pub fn poll(&mut self) -> Option<Result<(), Status>> {
        let (completion, result) = self.completions.poll()?;
        self.completed = completion.wr_id.min(self.posted).max(self.completed);
        Some(result)
    }

    #[inline(always)]
    pub fn posted(&self) -> u64 {
        self.posted
    }

    pub fn completed(&self) -> u64 {
        self.completed
    }

    #[inline(always)]
    pub fn outstanding(&self) -> usize {
        (self.posted - self.completed) as usize
    }

    /// Whether a signalled request is outstanding.
    pub fn awaits_completion(&self) -> bool {
        self.completed < self.signalled
    }

    /// How many requests have followed the newest that is signalled.
    #[inline(always)]
    pub fn unsignalled(&self) -> usize {
        (self.posted - self.signalled) as usize
    }

    pub fn is_ready(&mut self) -> bool {
        self.completions.is_ready()
    }

    pub fn arm(&mut self) -> bool {
        self.completions.arm()
    }
}
