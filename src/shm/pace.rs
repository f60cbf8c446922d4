//! When a receiver should leave the ring alone: for a moment in a stream, and past the first frame in a conversation.
//!
//! A receiver that reads right behind the sender takes each line away while it is still being written, and
//! both then run at the speed of the interconnect. A short rest puts it well behind again, where lines move in
//! bulk. A rest delays whatever comes next, though, so it is taken only while runs of frames show a stream, and
//! is tried out ever more rarely when they do not. A fast receiver may be slowed so much that it never catches up, so
//! after a long batch it rests too, unless it finds itself well behind.

use crate::clock::Stopwatch;

/// Long enough for a fast sender to get well ahead, and too short for it to fill the ring.
const REST_NANOSECONDS: u64 = 1500;
/// A run of this many frames with no gap is a stream.
const STREAM: u32 = 4;
/// So is a run of this many accesses, though it has not ended.
const ACCESS_STREAM: u32 = 8;
/// A batch of this many short frames, read at one go after the first, leaves time to look ahead.
const LONG_BATCH: u64 = 15;
/// The bounds on how many shorter runs go by before a rest is tried anyway.
const TRIAL_AFTER: std::ops::RangeInclusive<u32> = 1..=4096;
/// After one frame that came alone, how many are assumed to before the ring is checked for more again.
const LONE_ANSWERS: u32 = 2000;

pub(super) struct Pace {
    /// Frames read since the ring was last found empty.
    run: u32,
    short_runs: u32,
    /// How many more answers to take for lone ones.
    lone: u32,
    trial_after: u32,
    rest: Option<Stopwatch>,
    /// The rest is to be called off if the receiver is well behind.
    is_provisional: bool,
}

impl Pace {
    pub fn new() -> Self {
        Self {
            run: 0,
            short_runs: 0,
            lone: 0,
            trial_after: *TRIAL_AFTER.start(),
            rest: None,
            is_provisional: false,
        }
    }

    #[inline(always)]
    pub fn count(&mut self, frames: u32) {
        self.run = self.run.saturating_add(frames);
        self.lone = 0;
    }

    /// Notes that the ring was found empty, and says whether a rest begins. Frames that come singly to a worker that
    /// says nothing may be a stream too, slowed to the pace of the interconnect by our reading right behind it.
    #[inline(always)]
    pub fn caught_up(&mut self, has_sent: bool) -> bool {
        let run = std::mem::take(&mut self.run);
        self.lone = if run == 1 { LONE_ANSWERS } else { 0 };
        run > u32::from(has_sent) && self.consider(run)
    }

    fn consider(&mut self, run: u32) -> bool {
        self.short_runs += 1;
        if run >= STREAM {
            self.trial_after = *TRIAL_AFTER.start();
        } else if self.short_runs >= self.trial_after {
            self.trial_after = (2 * self.trial_after).min(*TRIAL_AFTER.end());
        } else {
            return false;
        }
        self.short_runs = 0;
        (self.rest, self.is_provisional) = (Some(Stopwatch::start()), false);
        true
    }

    /// Counts a one-sided access, and says whether a rest begins. Each takes a line of its own, which is as slow to read
    /// as the next is to come, so the ring is never found empty.
    #[inline(always)]
    pub fn accessed(&mut self) -> bool {
        self.count(1);
        if self.run == ACCESS_STREAM {
            (self.rest, self.is_provisional) = (Some(Stopwatch::start()), false);
        }
        self.run == ACCESS_STREAM
    }

    /// Notes that reading stopped after `frames` with the ring not found empty, and says whether a rest may follow.
    #[inline(always)]
    pub fn paused(&mut self, frames: u64) -> bool {
        if frames >= LONG_BATCH {
            (self.rest, self.is_provisional) = (Some(Stopwatch::start()), true);
        }
        frames >= LONG_BATCH
    }

    /// Whether answers have been coming singly, so that this one need not be looked past.
    #[inline(always)]
    pub fn expects_lone_answer(&mut self) -> bool {
        self.lone.checked_sub(1).map(|left| self.lone = left).is_some()
    }

    #[inline(always)]
    pub fn may_be_resting(&self) -> bool {
        self.rest.is_some()
    }

    pub fn stop_resting(&mut self) {
        self.rest = None;
    }

    /// Whether the ring is to be left alone. A worker that `has_sent` may be waiting for the answer, so it is not.
    #[inline(always)]
    pub fn is_resting(&mut self, has_sent: bool, is_well_behind: impl FnOnce() -> bool) -> bool {
        self.rest.take_if(|rest| {
            has_sent
                || std::mem::take(&mut self.is_provisional) && is_well_behind()
                || rest.has_passed(REST_NANOSECONDS)
        });
        self.rest.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rests_in(runs: u32, of: u32, has_sent: bool) -> usize {
        let mut pace = Pace::new();
        (0..runs).filter(|_| (pace.count(of), pace.caught_up(has_sent)).1).count()
    }

    #[test]
    fn a_long_batch_brings_no_rest_to_a_receiver_that_is_well_behind_or_has_sent() {
        let mut pace = Pace::new();
        assert!(!pace.paused(LONG_BATCH - 1) && !pace.is_resting(false, || false));
        assert!(pace.paused(LONG_BATCH) && !pace.is_resting(false, || true));
        assert!(pace.paused(LONG_BATCH) && !pace.is_resting(true, || false));
    }

    #[test]
    fn streams_rest_always_short_runs_rarely_and_lone_answers_never() {
        assert_eq!(rests_in(100_000, STREAM, false), 100_000);
        assert!((1..50).contains(&rests_in(100_000, 2, true)));
        assert!((1..50).contains(&rests_in(100_000, 1, false)));
        assert_eq!(rests_in(100_000, 1, true), 0);
    }
}
