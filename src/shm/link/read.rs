//! Reading a link's frames, by three ways from the quickest to the most general: a first short message, a run of one-cell
//! messages, and any frame, whose body may lie in the peer's arena.

use super::{Link, Role};
use crate::{
    Address,
    memory::{
        Bytes, Memory,
        prefetch::{LINE, Lines},
    },
    proto::{Cause, Flow, Header, PeerIndex, ShortFrames, Sink, Violation},
    shm::{
        bulk::{Extent, LONGEST_EXPECTED},
        cells::AtomicU64,
        outlet::{DETOUR, IN_ARENA, RETURN},
        ring::{Lookout, News, RingConsumer},
    },
};

/// The most frames read from one link in one poll, so that a busy peer cannot starve the others.
const FRAMES_PER_POLL: usize = 128;
/// After reading this much of the arena, a receiver says so though it has more to read. A sender that is waiting for
/// room polls that line, so saying so for each frame would cost a miss for each.
const RELEASED_AFTER: u64 = 16 << 10;
/// What the roster watches while a link rests, so that every poll asks whether the rest is over.
static ZERO: AtomicU64 = AtomicU64::new(0);
const BAD_FRAME: Cause = Cause::Protocol(Violation::BadFrame);

/// Whether a link has more to read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::shm) enum Reading {
    /// The ring was found empty.
    Drained,
    /// The sink or the limit on a poll stopped it.
    Unfinished,
}

impl Link {
    /// Reads one short message if it finds its receive at once. If that is all that this poll should read, it returns
    /// what to watch next: the last receive has been used, or answers have been coming singly. All that it leaves
    /// out would otherwise stand between the message and the caller's reply.
    #[inline(always)]
    pub fn read_first(
        &mut self,
        sink: &mut impl Sink<Address, Memory>,
        has_sent: bool,
        activity: &mut u64,
    ) -> Option<Lookout> {
        let record = self.rx.peek_short(Header::WHOLE).filter(|_| !self.pace.may_be_resting())?;
        let flow = sink.whole_quickly(self.peer, record.word, record.body)?;
        self.rx.advance(0);
        self.taken += 1;
        *activity += 1;
        if !(has_sent && self.pace.expects_lone_answer()) {
            self.pace.count(1);
            if flow == Flow::Continue {
                return None;
            }
        }
        self.account_for_reading();
        Some(self.rx.lookout())
    }

    /// Reads a link whose lookout is ready, unless it is resting, and returns what to watch next.
    #[inline(always)]
    pub fn poll(
        &mut self,
        sink: &mut impl Sink<Address, Memory>,
        has_sent: bool,
        activity: &mut u64,
    ) -> Result<Lookout, Cause> {
        if self.pace.is_resting(has_sent, || self.rx.is_well_behind()) {
            return Ok(Lookout::always(&ZERO));
        }
        // The line past a lone answer is the sender's, and looking at it would cost as much as the answer did.
        if has_sent && self.pace.expects_lone_answer() {
            self.read_frames(1, sink)?;
            *activity += 1;
            self.account_for_reading();
        } else if self.read(sink, activity)? == Reading::Drained && self.pace.caught_up(has_sent) {
            return Ok(Lookout::always(&ZERO));
        }
        Ok(self.rx.lookout())
    }

    /// Hands `sink` what has arrived. It adds to `activity` if that was anything, and fails if the peer wrote nonsense.
    #[inline(always)]
    pub fn read(
        &mut self,
        sink: &mut impl Sink<Address, Memory>,
        activity: &mut u64,
    ) -> Result<Reading, Cause> {
        let (taken, position) = (self.taken, self.rx.position());
        let reading = match read_short_messages(&mut self.rx, &mut self.taken, self.peer, sink) {
            Flow::Continue if self.rx.is_empty() => Ok(Reading::Drained),
            Flow::Continue => self.read_frames(FRAMES_PER_POLL, sink),
            Flow::Pause | Flow::Later => {
                if self.pace.paused(self.taken - taken) {
                    self.rx.prepare_to_look_ahead();
                }
                Ok(Reading::Unfinished)
            }
        };
        self.pace.count((self.taken - taken) as u32);
        *activity += u64::from((self.taken, self.rx.position()) != (taken, position));
        self.account_for_reading();
        reading
    }

    #[inline(always)]
    fn account_for_reading(&mut self) {
        self.rx.release_lazily();
        if matches!(self.role, Role::Acceptor(_)) {
            self.segment.words().taken.set(self.taken);
        }
        self.announce(News::Room);
    }

    #[inline(never)]
    fn read_frames(
        &mut self,
        most: usize,
        sink: &mut impl Sink<Address, Memory>,
    ) -> Result<Reading, Cause> {
        let reading = self.hand_over_frames(most, sink);
        // The sender may be waiting for the chunk, and the ring may now be empty.
        if let Role::Acceptor(inlet) = &mut self.role
            && inlet.is_release_due(1)
        {
            self.rx.release();
        }
        reading
    }

    #[inline(always)]
    fn hand_over_frames(
        &mut self,
        most: usize,
        sink: &mut impl Sink<Address, Memory>,
    ) -> Result<Reading, Cause> {
        for _ in 0..most {
            let Some(record) = self.rx.peek().map_err(|_| BAD_FRAME)? else {
                return Ok(Reading::Drained);
            };
            let (header, length) =
                (Header { kind: record.kind, word: record.word }, record.body.len());
            let flow = if header.kind < Header::KINDS {
                let flow = sink.frame(self.peer, header, record.body);
                if flow != Flow::Later {
                    self.rx.advance(length);
                    self.taken += u64::from(header.ends_message());
                    self.next_body = self.rx.later_lines(length);
                    if header.is_access() && self.pace.accessed() {
                        break;
                    }
                }
                flow
            } else {
                let extent = Extent::read(record.body);
                match self.read_from_arena(header, extent, length, sink)? {
                    Some(flow) => flow,
                    None => return Ok(Reading::Drained),
                }
            };
            if flow != Flow::Continue {
                break;
            }
        }
        Ok(Reading::Unfinished)
    }

    /// Acts on a ring record of `length` bytes that points into the arena or at the other reply ring. Returns
    /// `None` at the end of a detour that may yet go on.
    #[inline(always)]
    fn read_from_arena(
        &mut self,
        record: Header,
        extent: Extent,
        length: usize,
        sink: &mut impl Sink<Address, Memory>,
    ) -> Result<Option<Flow>, Cause> {
        let Role::Acceptor(inlet) = &mut self.role else {
            return self
                .spare
                .follow(&mut self.rx, record.kind)
                .then_some(Some(Flow::Continue))
                .ok_or(BAD_FRAME);
        };
        let (header, extent, next_spilled) = if record.kind == DETOUR {
            let Some(spilled) = inlet.next_spilled(&self.segment, record.word)? else {
                // The opener waits for room in the ring before it ends the detour.
                self.rx.release();
                return Ok(None);
            };
            if spilled.kind == u64::from(RETURN) {
                inlet.pass_spilled(None);
                self.rx.advance(length);
                self.rx.release();
                return Ok(Some(Flow::Continue));
            }
            (
                Header { kind: spilled.kind as u8, word: spilled.word },
                spilled.body,
                Some(spilled.next),
            )
        } else {
            (Header { kind: record.kind - IN_ARENA, ..record }, extent, None)
        };
        let body = inlet.body(extent)?;
        if body.len() <= LONGEST_EXPECTED {
            let next = body.as_ptr().wrapping_add(body.len().next_multiple_of(LINE));
            self.next_body = Lines::new(next, body.len());
        }
        let flow = sink.frame(self.peer, header, body);
        if flow != Flow::Later {
            self.taken += u64::from(header.ends_message());
            if next_spilled.is_some() {
                inlet.pass_spilled(next_spilled);
            } else {
                self.rx.advance(length);
                inlet.pass(extent);
                if inlet.is_release_due(RELEASED_AFTER) {
                    self.rx.release();
                }
            }
        }
        Ok(Some(flow))
    }
}

/// Offers the sink the messages of one cell that are next in the ring.
#[inline(always)]
fn read_short_messages(
    rx: &mut RingConsumer,
    taken: &mut u64,
    peer: PeerIndex,
    sink: &mut impl Sink<Address, Memory>,
) -> Flow {
    let (flow, count) = sink.short_frames(peer, rx);
    *taken += count;
    flow
}

impl ShortFrames<Memory> for RingConsumer {
    #[inline(always)]
    fn next_of(&self, kind: u8) -> Option<(u64, Bytes<'_>)> {
        self.peek_short(kind).map(|record| (record.word, record.body))
    }

    #[inline(always)]
    fn pass(&mut self) {
        self.advance(0);
    }
}
