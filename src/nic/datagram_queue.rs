//! A queue that sends datagrams, on either driver.
//!
//! Each datagram is copied as it is posted: into its request, or into a registered slot. Requests complete in
//! order and there is a slot for each that can be in flight, so the slots are simply used in turn.

use std::{collections::VecDeque, rc::Rc};

use drainline_rdma_core_sys::IBV_QPT_UD;

use super::driver::{Failure, Inbox, Path};
use crate::{
    mlx5::{
        AddressVector, CompletionQueue, CqeSize, Payload, Position, SendRing, Ud, UdAddress, Work,
    },
    verbs::{
        Access, AddressHandle, Buffer, Data, Error, LocalSlice, Operation, Prepared, ProviderQueue,
        QpNumber,
    },
};

/// The most datagrams in flight.
const DEPTH: usize = 64;
/// One that lies in a slot takes this many blocks of a ring, and one that does not at most twice as many.
const BLOCKS_EACH: usize = 2;

/// Another datagram queue, with the way there.
#[derive(Clone)]
pub(super) enum Destination {
    Rings(AddressVector),
    Provider { path: Rc<AddressHandle>, qp: QpNumber, key: u32 },
}

impl Destination {
    pub fn new(path: Path, to: &UdAddress) -> Self {
        match path {
            Path::Rings(route) => Self::Rings(route.to_datagrams(to)),
            Path::Provider(path) => Self::Provider { path, qp: to.qp, key: to.key },
        }
    }
}

/// A destination that gets many datagrams, all with the same immediate.
pub(super) struct Correspondent {
    pub destination: Destination,
    pub immediate: u32,
    /// The provider's request for short ones.
    short: Option<Prepared<false>>,
}

impl Correspondent {
    pub fn new(destination: Destination, immediate: u32) -> Self {
        let short = match &destination {
            Destination::Rings(_) => None,
            Destination::Provider { path, qp, key } => {
                Some(Prepared::new(Operation::Datagram { path, qp: *qp, key: *key, immediate }))
            }
        };
        Self { destination, immediate, short }
    }
}

/// Whether it is time for a request to be signalled, and so to read the completion of the last that was.
#[derive(Clone, Copy)]
pub(super) enum Signal {
    None,
    Due,
}

enum Queue {
    Rings {
        queue: Ud,
        completions: CompletionQueue,
        /// The newest request that was followed.
        followed: Position,
    },
    Provider {
        queue: ProviderQueue,
        /// The paths of destinations that are gone, each with the last request that may use it.
        retired: VecDeque<(u64, Rc<AddressHandle>)>,
    },
}

struct Slots {
    memory: Buffer,
    len: usize,
    next: usize,
}

impl Slots {
    #[inline(never)]
    fn fill(&mut self, bytes: &[u8]) -> LocalSlice {
        let at = self.next * self.len;
        self.next = (self.next + 1) % DEPTH;
        self.memory.write(at, &bytes[..bytes.len().min(self.len)]);
        self.memory.slice(at..at + bytes.len())
    }
}

/// The fields drop in order, so the queue has stopped before its slots go.
pub(super) struct DatagramQueue {
    queue: Queue,
    slots: Slots,
    pub address: UdAddress,
    /// The first request that failed, after which the queue sends nothing more.
    pub failure: Option<Failure>,
}

impl DatagramQueue {
    /// A queue for datagrams of up to `longest` bytes, whose own arrivals go to `inbox`.
    pub fn new(inbox: &Inbox, key: u32, longest: usize) -> Result<Self, Error> {
        let (qp, queue) = match inbox {
            Inbox::Rings(receiver, adapter) => {
                let completions = adapter.completion_queue(DEPTH, CqeSize::Bytes64)?;
                let queue = adapter.ud(DEPTH * BLOCKS_EACH, &completions, receiver, key)?;
                (queue.number(), Queue::Rings { queue, completions, followed: Position::default() })
            }
            Inbox::Provider(receiver) => {
                let queue = ProviderQueue::new(IBV_QPT_UD, DEPTH, receiver)?;
                queue.qp.start_ud(key)?;
                (queue.qp.number(), Queue::Provider { queue, retired: VecDeque::new() })
            }
        };
        let memory = Buffer::new(inbox.device(), DEPTH * longest, Access::empty())?;
        let address = UdAddress { port: inbox.device().port().address, qp, key };
        Ok(Self { queue, slots: Slots { memory, len: longest, next: 0 }, address, failure: None })
    }

    /// Whether a datagram can be posted. Completions are read only if they are in the way.
    #[inline(always)]
    pub fn has_room(&mut self) -> bool {
        self.has_room_now() || {
            self.reap();
            self.has_room_now()
        }
    }

    #[inline(always)]
    fn has_room_now(&self) -> bool {
        match &self.queue {
            Queue::Rings { queue, .. } => queue.outstanding() <= (DEPTH - 2) * BLOCKS_EACH,
            Queue::Provider { queue, .. } => queue.has_room_for_data(),
        }
    }

    /// What posts one datagram of up to [`ProviderQueue::LONGEST_PREPARED`] bytes with no check, if there is such a way now.
    #[inline(always)]
    pub fn clear_way<'a>(
        &'a mut self,
        to: &'a mut Correspondent,
        signal: Signal,
    ) -> Option<impl FnMut(&[u8]) + 'a> {
        let Queue::Provider { queue, .. } = &mut self.queue else { return None };
        let mut short = to.short.as_mut()?.ready();
        let turn = match signal {
            Signal::None => queue.clear_turn()?,
            Signal::Due => {
                queue.take_success();
                queue.signalled_turn()?
            }
        };
        Some(
            #[inline(always)]
            move |bytes: &[u8]| queue.post_prepared(turn, &mut short, bytes.into()),
        )
    }

    /// Keeps what the datagrams posted so far need of a destination that is about to be dropped.
    pub fn retire(&mut self, gone: &Destination) {
        if let (Queue::Provider { queue, retired }, Destination::Provider { path, .. }) =
            (&mut self.queue, gone)
        {
            retired.push_back((queue.posted(), Rc::clone(path)));
        }
    }

    /// Posts a datagram, unless there is no room. If it is `followed`, [`reap`](Self::reap) tells when it has left.
    /// The destination must be [retired](Self::retire) after its last.
    #[inline(always)]
    pub fn post(&mut self, to: &Destination, immediate: u32, bytes: &[u8], followed: bool) -> bool {
        if !self.has_room() {
            return false;
        }
        match (&mut self.queue, to) {
            (Queue::Rings { queue, followed: newest, .. }, Destination::Rings(route)) => {
                let mut submit = |payload| {
                    let work = Work::send_with(payload, immediate);
                    queue.submit(route, if followed { work.signalled() } else { work })
                };
                let posted = if bytes.len() <= SendRing::<AddressVector>::MAX_INLINE {
                    submit(Payload::inline(bytes))
                } else {
                    submit(Payload::registered(self.slots.fill(bytes)))
                };
                *newest = posted.ok().filter(|_| followed).unwrap_or(*newest);
            }
            (Queue::Provider { queue, .. }, Destination::Provider { path, qp, key }) => {
                let datagram = Operation::Datagram { path, qp: *qp, key: *key, immediate };
                // One that is refused is lost, as any datagram may be.
                _ = if bytes.len() <= queue.max_inline {
                    queue.post(datagram, Data::Inline(bytes, [][..].into()), followed)
                } else {
                    queue.post(datagram, Data::Registered(self.slots.fill(bytes)), followed)
                };
            }
            _ => unreachable!("a worker's routes and queues are of one driver"),
        }
        true
    }

    /// Reads completions, and says whether every datagram that was followed has left.
    #[inline(never)]
    pub fn reap(&mut self) -> bool {
        let mut note = |result: Result<(), Failure>| {
            if let (Err(failure), None) = (result, self.failure) {
                log::error!("datagram queue {} has stopped: {}", self.address.qp, failure.cause());
                self.failure = Some(failure);
            }
        };
        match &mut self.queue {
            Queue::Rings { queue, completions, followed } => {
                while let Some(completion) = completions.poll_latest() {
                    queue.complete(&completion);
                    note(completion.result.map_err(Into::into));
                }
                queue.completed() >= *followed
            }
            Queue::Provider { queue, retired } => {
                while let Some(result) = queue.poll() {
                    note(result.map_err(Into::into));
                }
                while retired.pop_front_if(|(last, _)| *last <= queue.completed()).is_some() {}
                !queue.awaits_completion()
            }
        }
    }
}
