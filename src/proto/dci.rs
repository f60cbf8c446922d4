//! Shares a few DC initiators among any number of links, with no I/O and no clock.
//!
//! An initiator is a *seat*. A link keeps its seat until all that it posted there has completed, which is
//! what keeps its frames in order from one seat to the next. Links that find no seat wait in line, and while
//! any does, a seated link gets a bounded turn. A link whose peer has no receive posted gives up its seat and
//! rests, so stopped peers pin nothing; it sends its unfinished requests again when next seated. So does one
//! whose peer does not answer within a short try, until it has been silent for too long. Silent links are woken
//! for at most half of the seats, so dead peers cannot crowd out live ones.
//!
//! The transport drives it so:
//! - To post, it asks [`Scheduler::request`]. If there [is no vacancy](Scheduler::has_vacancy) it first
//!   reports the seats that are idle.
//! - While the scheduler [is contended](Scheduler::is_contended), each poll reports the idle seats and then
//!   takes every [grant](Scheduler::poll_grant). A grant that goes unused is idle at the next poll.

use std::{
    collections::{BTreeMap, VecDeque},
    time::Duration,
};

use hashbrown::HashSet;

use super::{LinkId, retry::Backoff};

/// How many requests a seated link may post while others wait.
const TURN: u32 = 32;

const RESTS: Backoff =
    Backoff::new(Duration::from_millis(1), 2, Duration::from_millis(256)).expect("valid");

#[derive(Clone, Copy)]
struct Seat {
    holder: LinkId,
    turn: u32,
}

struct Rest {
    length: Duration,
    /// `None` once the link is awake. The length is kept until it makes progress.
    until: Option<Duration>,
    /// Since when the peer has not answered at all.
    silent_since: Option<Duration>,
}

/// Who has each initiator, and who is next.
pub struct Scheduler {
    seats: Vec<Option<Seat>>,
    line: VecDeque<LinkId>,
    in_line: HashSet<LinkId>,
    rests: BTreeMap<u32, Rest>,
}

impl Scheduler {
    /// A scheduler of `seats` initiators.
    pub fn new(seats: usize) -> Self {
        let (line, in_line, rests) = Default::default();
        Self { seats: vec![None; seats], line, in_line, rests }
    }

    /// The link that has `seat`.
    pub fn holder(&self, seat: usize) -> Option<LinkId> {
        self.seats.get(seat)?.map(|seat| seat.holder)
    }

    /// The seat that `link` has.
    pub fn seat_of(&self, link: LinkId) -> Option<usize> {
        (0..self.seats.len()).find(|&seat| self.holder(seat) == Some(link))
    }

    /// Whether some seat is free.
    pub fn has_vacancy(&self) -> bool {
        self.seats.iter().any(Option::is_none)
    }

    /// Whether some link is waiting. While none is, seated links may post without asking.
    #[inline]
    pub fn is_contended(&self) -> bool {
        !self.line.is_empty()
    }

    /// The seat on which `link` may post one request now. If it has none it joins the line, unless it rests.
    pub fn request(&mut self, link: LinkId) -> Option<usize> {
        let contended = self.is_contended();
        if let Some(index) = self.seat_of(link) {
            let turn = &mut self.seats[index].as_mut()?.turn;
            *turn = turn.checked_sub(contended.into())?;
            return Some(index);
        }
        if self.rests.get(&link.0).is_some_and(|rest| rest.until.is_some()) {
            return None;
        }
        let seat = if contended { None } else { self.seat(link) };
        if seat.is_none() && self.in_line.insert(link) {
            self.line.push_back(link);
        }
        seat
    }

    /// Gives a free seat to the link that has waited longest.
    pub fn poll_grant(&mut self) -> Option<(usize, LinkId)> {
        let link = *self.line.front()?;
        let seat = self.seat(link)?;
        self.line.pop_front();
        self.in_line.remove(&link);
        Some((seat, link))
    }

    /// Everything posted on `seat` has completed, so it is free.
    pub fn handle_idle(&mut self, seat: usize) {
        self.seats[seat] = None;
    }

    /// A request of `link` has succeeded, so its next rest is the shortest.
    pub fn handle_progress(&mut self, link: LinkId) {
        self.rests.remove(&link.0);
    }

    /// The holder of `seat` found its peer not ready. The initiator has been reset, and is free.
    pub fn handle_not_ready(&mut self, seat: usize, now: Duration) {
        if let Some(rest) = self.begin_rest(seat, now) {
            rest.silent_since = None;
        }
    }

    /// As [`handle_not_ready`](Self::handle_not_ready), for a peer that did not answer. Returns for how long
    /// it has not, by which the transport judges it dead.
    pub fn handle_silence(&mut self, seat: usize, now: Duration) -> Duration {
        self.begin_rest(seat, now)
            .map_or(Duration::ZERO, |rest| now - *rest.silent_since.get_or_insert(now))
    }

    fn begin_rest(&mut self, seat: usize, now: Duration) -> Option<&mut Rest> {
        let holder = self.seats[seat].take()?.holder.0;
        let earlier = self.rests.remove(&holder);
        let length = RESTS.after(earlier.as_ref().map(|rest| rest.length));
        let silent_since = earlier.and_then(|rest| rest.silent_since);
        Some(self.rests.entry(holder).or_insert(Rest {
            length,
            until: Some(now + length),
            silent_since,
        }))
    }

    /// Puts the links whose rest is over in line, the longest overdue first.
    pub fn handle_time(&mut self, now: Duration) {
        let awake = |rest: &&Rest| rest.until.is_none() && rest.silent_since.is_some();
        let mut silent = self.rests.values().filter(awake).count();
        let due =
            self.rests.iter_mut().filter(|(_, rest)| rest.until.is_some_and(|until| until <= now));
        let mut due: Vec<_> = due.collect();
        due.sort_by_key(|(_, rest)| rest.until);
        for (&link, rest) in due {
            silent += usize::from(rest.silent_since.is_some());
            if rest.silent_since.is_none() || silent <= self.seats.len().div_ceil(2) {
                rest.until = None;
                if self.in_line.insert(LinkId(link)) {
                    self.line.push_back(LinkId(link));
                }
            }
        }
    }

    /// Gives up `seat` and those after it, whose initiators cannot be made. It has just been granted, and is
    /// not the first.
    pub fn handle_missing(&mut self, seat: usize) {
        self.seats.truncate(seat);
    }

    /// When the first rest is over.
    pub fn wake_at(&self) -> Option<Duration> {
        self.rests.values().filter_map(|rest| rest.until).min()
    }

    /// `link` will post no more. Any seat stays its own until reported idle.
    pub fn forget(&mut self, link: LinkId) {
        self.rests.remove(&link.0);
        if self.in_line.remove(&link) {
            self.line.retain(|&other| other != link);
        }
    }

    fn seat(&mut self, holder: LinkId) -> Option<usize> {
        let index = self.seats.iter().position(Option::is_none)?;
        self.seats[index] = Some(Seat { holder, turn: TURN });
        Some(index)
    }
}

/// Where an arriving frame stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// It is the next.
    Next,
    /// It was sent again after it had arrived, and is dropped.
    Repeat,
    /// Some before it are missing, which a correct sender never causes.
    Gap,
}

/// Counts a link's frames in each direction, modulo 2^24. A frame that is sent again keeps its number.
#[derive(Clone, Copy, Debug, Default)]
pub struct Numbering {
    sent: u32,
    expected: u32,
}

impl Numbering {
    const BITS: u32 = 24;

    /// The number for the next frame. Only its low 24 bits need travel.
    #[inline(always)]
    pub fn next(&self) -> u32 {
        self.sent
    }

    /// That frame was posted.
    #[inline(always)]
    pub fn handle_sent(&mut self) {
        self.sent = self.sent.wrapping_add(1);
    }

    /// A frame with `number` arrived.
    #[inline(always)]
    pub fn handle_arrival(&mut self, number: u32) -> Order {
        match (number.wrapping_sub(self.expected) << (u32::BITS - Self::BITS)).cast_signed() {
            0 => {
                self.expected = self.expected.wrapping_add(1);
                Order::Next
            }
            ..0 => Order::Repeat,
            _ => Order::Gap,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LINKS: [LinkId; 3] = [LinkId(0), LinkId(1), LinkId(2)];
    const MILLISECOND: Duration = Duration::from_millis(1);

    #[test]
    fn continuous_senders_take_bounded_turns_in_the_order_they_asked() {
        let mut scheduler = Scheduler::new(1);
        assert!((0..10 * TURN).all(|_| scheduler.request(LINKS[0]) == Some(0)));
        for holder in LINKS.into_iter().cycle().take(9) {
            assert_eq!(scheduler.holder(0), Some(holder));
            for other in LINKS.into_iter().filter(|&other| other != holder) {
                assert_eq!(scheduler.request(other), None);
            }
            assert_eq!(std::iter::from_fn(|| scheduler.request(holder)).count(), TURN as usize);
            scheduler.handle_idle(0);
            assert_eq!(scheduler.request(holder), None, "it went ahead of the line");
            assert!(scheduler.poll_grant().is_some());
        }
    }

    #[test]
    fn a_grant_that_goes_unused_passes_to_the_next_in_line() {
        let mut scheduler = Scheduler::new(1);
        assert_eq!(LINKS.map(|link| scheduler.request(link)), [Some(0), None, None]);
        for link in &LINKS[1..] {
            assert_eq!(scheduler.poll_grant(), None);
            scheduler.handle_idle(0);
            assert_eq!(scheduler.poll_grant(), Some((0, *link)));
        }
        assert!(!scheduler.is_contended());
    }

    #[test]
    fn a_peer_that_is_not_ready_pins_no_seat_and_is_tried_ever_less_often() {
        let (mut scheduler, mut now) = (Scheduler::new(1), Duration::ZERO);
        let [stopped, other, _] = LINKS;
        scheduler.request(stopped);
        let mut rest = |scheduler: &mut Scheduler| {
            let start = now;
            scheduler.handle_not_ready(0, now);
            while scheduler.poll_grant() != Some((0, stopped)) {
                assert_eq!((scheduler.request(stopped), scheduler.request(other)), (None, Some(0)));
                scheduler.handle_idle(0);
                now += MILLISECOND;
                scheduler.handle_time(now);
            }
            (now - start).as_millis()
        };
        let rests = [(); 10].map(|()| rest(&mut scheduler));
        assert_eq!(rests, [1, 2, 4, 8, 16, 32, 64, 128, 256, 256]);
        scheduler.handle_progress(stopped);
        assert_eq!(rest(&mut scheduler), 1);
    }

    #[test]
    fn silent_peers_take_turns_on_half_of_the_seats() {
        let (mut scheduler, mut now) = (Scheduler::new(4), Duration::ZERO);
        for link in 0..10 {
            let seat = scheduler.request(LinkId(link)).unwrap();
            assert_eq!(scheduler.handle_silence(seat, now), Duration::ZERO);
        }
        for round in 0..10 {
            now += Duration::from_secs(1);
            scheduler.handle_time(now);
            scheduler.handle_time(now);
            let grants: Vec<_> = std::iter::from_fn(|| scheduler.poll_grant()).collect();
            assert_eq!(grants, [0, 1].map(|seat| (seat as usize, LinkId((2 * round + seat) % 10))));
            assert_eq!([0, 1].map(|seat| scheduler.handle_silence(seat, now)), [now; 2]);
        }
    }

    #[test]
    fn a_forgotten_link_is_granted_nothing() {
        let mut scheduler = Scheduler::new(1);
        assert_eq!(LINKS.map(|link| scheduler.request(link)), [Some(0), None, None]);
        scheduler.handle_not_ready(0, Duration::ZERO);
        LINKS[..2].iter().for_each(|&link| scheduler.forget(link));
        scheduler.handle_time(Duration::MAX);
        assert_eq!(scheduler.poll_grant(), Some((0, LINKS[2])));
        assert!(!scheduler.is_contended());
    }

    #[test]
    fn repeats_and_gaps_are_told_apart_across_both_wraps() {
        for start in [(1 << 24) - 3, u32::MAX - 2] {
            let mut numbering = Numbering { sent: start, expected: start };
            for _ in 0..6 {
                let number = numbering.next() & 0xff_ffff;
                numbering.handle_sent();
                assert_eq!(numbering.handle_arrival(numbering.next() & 0xff_ffff), Order::Gap);
                assert_eq!(numbering.handle_arrival(number), Order::Next);
                assert_eq!(numbering.handle_arrival(number), Order::Repeat);
            }
        }
    }
}
