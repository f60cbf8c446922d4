//! A send queue with its own completion queue, and the account of what is in flight on it.
//!
//! A connection has a lane for life, and a DC link borrows one. Because the completion queue is the
//! lane's alone it cannot overflow, no completion outlives its owner, and it need be read only
//! when room or an answer is wanted.

use std::{collections::VecDeque, time::Duration};

use super::{
    driver::Failure,
    staging::{Slot, Staging},
};
use crate::memory::Bytes;
use crate::mlx5::{
    Adapter, AddressVector, Completion, CompletionQueue, CqeSize, Error, LocalSlice, Payload,
    Position, RemoteAddress, Route, SavedRequest, SendQueue, SendRing, Work, kind,
};
use crate::proto::{Urgency, notices::Notices};

const BLOCKS: usize = 256;
/// The longest request, and a no-op after it.
const HEADROOM: usize = 5;
/// Data leaves this many blocks for control frames. Sending at once checks neither, since it keeps an eighth of the ring
/// free. Were there more room for data than that, the last frames before completions are read would all be slow.
const RESERVE: usize = BLOCKS / 8 - HEADROOM;
/// The most staged frames and reads in flight.
pub(super) const MOST_HELD: usize = 32;

/// A link's count of the frames that end a message.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub pushed: u64,
    /// Those that the peer's adapter has acknowledged.
    pub arrived: u64,
}

/// What a request keeps busy until it completes.
pub(super) enum Hold {
    Slot(Slot),
    /// A read of the peer's board, which follows the first `covered` frames that end a message.
    Board {
        slot: Slot,
        covered: u64,
    },
    /// A DC frame that a send of the peer's is waiting for.
    Answer,
    /// A piece of a pull or of a write, and whether it is the last.
    Transfer {
        last: bool,
    },
}

/// Which way an RDMA moves its bytes.
#[derive(Clone, Copy)]
pub(super) enum Toward {
    Us,
    Peer,
}

/// A piece of a pull or of a write.
#[derive(Clone, Copy)]
pub(super) struct Rdma {
    pub toward: Toward,
    pub ours: LocalSlice,
    pub theirs: RemoteAddress,
    pub last: bool,
}

/// A frame, wrapped for the wire.
#[derive(Clone, Copy)]
pub(super) struct Frame<'a> {
    pub immediate: u32,
    pub prefix: &'a [u8],
    pub body: Bytes<'a>,
    /// [`Tally::pushed`], counting this frame.
    pub pushed: u64,
}

/// A request taken off a failed lane, to be sent again.
pub(super) struct Unsent {
    request: SavedRequest<AddressVector>,
    pushed: u64,
    pub hold: Option<Hold>,
}

pub(super) struct Lane<R, K> {
    pub queue: SendQueue<R, K>,
    pub route: R,
    completions: CompletionQueue,
    held: VecDeque<(Position, Hold)>,
    /// The first fault, after which completions prove nothing. Its request stays in the ring until the lane
    /// is drained, in case it is to be sent again.
    fault: Option<Completion>,
    /// For each outstanding request, by its position, [`Tally::pushed`] as of that request.
    pushed_at: [u64; BLOCKS],
}

/// What the slow paths ask of a lane of any kind.
pub(super) trait AnyLane {
    fn is_idle(&self) -> bool;

    fn has_completions(&mut self) -> bool;

    /// Posts a frame, unless there is no room, or it needs a slot and can have none.
    fn send(&mut self, frame: Frame<'_>, urgency: Urgency, staging: &mut Staging) -> bool;

    /// Posts an RDMA, if there is room.
    fn transfer(&mut self, rdma: Rdma, tally: &Tally) -> bool;

    /// Makes sure that all in flight will complete. With nothing in flight, `probe` posts an empty
    /// write, which the peer's adapter answers without its program.
    fn ask(&mut self, probe: bool, tally: &Tally);

    /// Does the timed work that no adapter does for it.
    fn keep_time(&mut self, _now: Duration) {}

    /// Reads completions, up to and including the first fault.
    fn reap(&mut self, tally: &mut Tally, done: &mut dyn FnMut(Hold)) -> Result<(), Failure>;

    /// Asks for a wake-up at the next completion, and says whether none is waiting.
    fn arm(&mut self) -> bool;

    /// Stops the queue. If that fails, it never drains.
    fn stop(&mut self);

    fn is_drained(&mut self) -> bool;

    /// Gives up what unfinished requests hold, once the queue can run none of them.
    fn abandon(&mut self, release: &mut dyn FnMut(Hold));
}

impl<R: Route, K> Lane<R, K> {
    /// A DC initiator is lent until its work completes, so it signals everything.
    const SIGNALS_ALL: bool = size_of::<R>() == size_of::<AddressVector>();

    pub fn new(
        adapter: &Adapter,
        route: R,
        make: impl FnOnce(usize, &CompletionQueue) -> Result<SendQueue<R, K>, Error>,
    ) -> Result<Self, Error> {
        // The headroom keeps the requests in flight below this.
        let completions = adapter.completion_queue(BLOCKS - 1, CqeSize::Bytes64)?;
        let queue = make(BLOCKS, &completions)?;
        let held = VecDeque::with_capacity(MOST_HELD);
        Ok(Self { queue, route, completions, held, fault: None, pushed_at: [0; BLOCKS] })
    }

    #[inline(always)]
    fn has_room(&self, urgency: Urgency) -> bool {
        let kept = if urgency == Urgency::Data { RESERVE } else { 0 };
        self.queue.outstanding() < BLOCKS - HEADROOM - kept
    }

    /// Posts a frame that fits inline, if nothing at all is in the way.
    #[inline(always)]
    pub fn send_at_once(&mut self, frame: Frame<'_>) -> bool {
        let position = self.queue.submit_at_once(&self.route, Self::inline(frame));
        position.inspect(|&position| self.pushed_at[note(position)] = frame.pushed).is_some()
    }

    #[inline(always)]
    fn inline(frame: Frame<'_>) -> Work<'_> {
        let payload = Payload::gather(frame.prefix, frame.body, LocalSlice::EMPTY);
        let work = Work::send_with(payload, frame.immediate);
        if Self::SIGNALS_ALL { work.signalled() } else { work }
    }

    #[inline(always)]
    fn submit(&mut self, work: Work<'_>, pushed: u64) -> Option<Position> {
        let position = self.queue.submit(&self.route, work).ok()?;
        self.pushed_at[note(position)] = pushed;
        Some(position)
    }

    fn submit_holding(&mut self, work: Work<'_>, pushed: u64, hold: Hold) {
        let position = self.submit(work.signalled(), pushed).expect("room was checked");
        self.held.push_back((position, hold));
    }
}

impl Lane<AddressVector, kind::Initiator> {
    /// Marks the newest request, which holds nothing else, as an answer.
    pub fn mark_answer(&mut self) {
        self.held.push_back((self.queue.posted(), Hold::Answer));
    }

    /// Posts a read of a peer's board, if there is room.
    pub fn read_board(
        &mut self,
        board: RemoteAddress,
        covered: u64,
        staging: &mut Staging,
    ) -> bool {
        let reserved = self.has_room(Urgency::Control).then(|| {
            staging.reserve(size_of::<Notices>(), self.held.len(), || self.completions.is_ready())
        });
        let Some((slot, landing)) = reserved.flatten() else { return false };
        self.submit_holding(Work::read(board, landing), covered, Hold::Board { slot, covered });
        true
    }

    /// Takes everything off the lane from its first fault on.
    pub fn take_unsent(&mut self) -> Vec<Unsent> {
        let unsent = self.queue.unfinished().map(|(position, request)| Unsent {
            request,
            pushed: self.pushed_at[note(position)],
            hold: self.held.pop_front_if(|(at, _)| *at == position).map(|(_, hold)| hold),
        });
        unsent.collect()
    }

    /// Posts what one lane held on this one, where the headroom leaves it a place behind a read of a board.
    pub fn send_again(&mut self, unsent: Box<[Unsent]>) {
        for Unsent { request, pushed, hold } in unsent {
            let position = self.queue.post_again(&request).expect("it fitted before");
            self.pushed_at[note(position)] = pushed;
            self.held.extend(hold.map(|hold| (position, hold)));
        }
        self.queue.ring();
    }

    /// A reset queue completes nothing more, so what is left in its completion queue can be dropped.
    pub fn restart(&mut self) -> Result<(), Error> {
        self.queue.reset()?;
        while self.completions.poll().is_some() {}
        self.fault = None;
        Ok(())
    }
}

#[inline(always)]
fn note(position: Position) -> usize {
    position.blocks() as usize % BLOCKS
}

impl<R: Route, K> AnyLane for Lane<R, K> {
    fn has_completions(&mut self) -> bool {
        self.completions.is_ready()
    }

    fn is_idle(&self) -> bool {
        self.queue.outstanding() == 0
    }

    fn send(&mut self, frame: Frame<'_>, urgency: Urgency, staging: &mut Staging) -> bool {
        if !self.has_room(urgency) {
            return false;
        }
        if frame.prefix.len() + frame.body.len() <= SendRing::<R>::MAX_INLINE {
            return self.submit(Self::inline(frame), frame.pushed).is_some();
        }
        let staged =
            staging.stage(&[], frame.body, self.held.len(), || self.completions.is_ready());
        let Some((slot, body)) = staged else { return false };
        let work = Work::send_with(Payload::gather(frame.prefix, &[][..], body), frame.immediate);
        self.submit_holding(work, frame.pushed, Hold::Slot(slot));
        true
    }

    fn transfer(&mut self, Rdma { toward, ours, theirs, last }: Rdma, tally: &Tally) -> bool {
        // Half, so that pulls leave room for our own frames.
        let room = self.has_room(Urgency::Data) && self.held.len() < MOST_HELD / 2;
        if room {
            let work = match toward {
                Toward::Us => Work::read(theirs, ours),
                Toward::Peer => Work::write(Payload::registered(ours), theirs),
            };
            self.submit_holding(work, tally.pushed, Hold::Transfer { last });
        }
        room
    }

    fn ask(&mut self, probe: bool, tally: &Tally) {
        if !self.is_idle() {
            // The headroom leaves the no-op a place.
            _ = self.queue.request_completion();
            self.pushed_at[note(self.queue.posted())] = tally.pushed;
        } else if probe {
            let nothing = Work::write(Payload::empty(), RemoteAddress::default());
            self.submit(nothing.signalled(), tally.pushed);
        }
    }

    fn reap(&mut self, tally: &mut Tally, done: &mut dyn FnMut(Hold)) -> Result<(), Failure> {
        // A completion stands for all before it, so only the last one is acted on.
        let mut last = None;
        while let Some(completion) = self.completions.poll_latest() {
            if last.insert(completion).result.is_err() && self.fault.is_none() {
                break;
            }
        }
        let Some(last) = last else { return Ok(()) };
        let before = self.queue.completed();
        match last.result {
            Err(_) if self.fault.is_none() => self.queue.complete_before(&last),
            _ => self.queue.complete(&last),
        };
        if self.fault.is_some() {
            return Ok(());
        }
        let succeeded = self.queue.completed();
        if succeeded > before {
            tally.arrived = self.pushed_at[note(succeeded)];
        }
        while let Some((_, hold)) = self.held.pop_front_if(|(position, _)| *position <= succeeded) {
            done(hold);
        }
        let result = last.result;
        self.fault = result.is_err().then_some(last);
        Ok(result?)
    }

    fn arm(&mut self) -> bool {
        self.completions.arm()
    }

    fn stop(&mut self) {
        _ = self.queue.stop();
    }

    fn is_drained(&mut self) -> bool {
        if let Some(fault) = &self.fault {
            self.queue.complete(fault);
        }
        self.queue.is_drained()
    }

    fn abandon(&mut self, release: &mut dyn FnMut(Hold)) {
        self.held.drain(..).for_each(|(_, hold)| release(hold));
    }
}
