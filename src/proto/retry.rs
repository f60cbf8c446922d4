//! Trying again ever less often, until a deadline. Handshakes and reliable channels both go by this.

use std::time::Duration;

/// Gaps between tries that grow to a cap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Backoff {
    first: Duration,
    multiplier: u32,
    cap: Duration,
}

impl Backoff {
    /// Refuses gaps that are zero, would shrink, or start above the cap.
    pub const fn new(first: Duration, multiplier: u32, cap: Duration) -> Option<Self> {
        if multiplier < 1 || first.is_zero() || first.as_nanos() > cap.as_nanos() {
            return None;
        }
        Some(Self { first, multiplier, cap })
    }

    /// The gap that follows `previous`, or the first.
    pub fn after(&self, previous: Option<Duration>) -> Duration {
        previous.map_or(self.first, |gap| gap.saturating_mul(self.multiplier).min(self.cap))
    }
}

/// What a [`Schedule`] calls for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// Wait.
    Nothing,
    /// Send, or send again.
    Try,
    /// The deadline has passed.
    GiveUp,
}

/// When to try, and when to give up. Its clock starts at its first poll, because a worker that is
/// not being polled does not know the time. Read the datagrams that have come before polling it.
#[derive(Clone, Debug)]
pub struct Schedule {
    patience: Duration,
    deadline: Option<Duration>,
    next_try: Duration,
    backoff: Backoff,
    gap: Option<Duration>,
    jitter: u64,
}

impl Schedule {
    /// One whose first try is due at once. `seed` keeps its tries out of step with everyone else's.
    pub fn new(patience: Duration, backoff: Backoff, seed: u64) -> Self {
        Self {
            patience,
            deadline: None,
            next_try: Duration::ZERO,
            backoff,
            gap: None,
            jitter: seed,
        }
    }

    /// The same deadline, and no tries.
    #[must_use]
    pub fn without_tries(self) -> Self {
        Self { next_try: Duration::MAX, ..self }
    }

    /// What is due at `now`.
    pub fn poll(&mut self, now: Duration) -> Due {
        if now >= *self.deadline.get_or_insert(now.saturating_add(self.patience)) {
            return Due::GiveUp;
        }
        if now < self.next_try {
            return Due::Nothing;
        }
        let gap = *self.gap.insert(self.backoff.after(self.gap));
        // A step of a linear congruential generator, whose top bits stretch the gap by up to half.
        self.jitter = self.jitter.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        self.next_try = now + gap + gap * (self.jitter >> 56) as u32 / 512;
        Due::Try
    }

    /// When [`poll`](Self::poll) next has something to say.
    pub fn wake_at(&self) -> Duration {
        self.next_try.min(self.deadline.unwrap_or_default())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::handshake::HELLOS;

    const SECOND: Duration = Duration::from_secs(1);

    /// The times of a caller's hellos to a silent peer, and the time at which it gives up.
    fn call_in_vain(start: Duration, patience: Duration, seed: u64) -> (Vec<Duration>, Duration) {
        let mut schedule = Schedule::new(patience, HELLOS, seed);
        let (mut now, mut hellos) = (start, vec![]);
        while schedule.poll(now) == Due::Try {
            assert_eq!(schedule.poll(schedule.wake_at() - Duration::from_nanos(1)), Due::Nothing);
            hellos.push(now);
            now = schedule.wake_at();
        }
        assert_eq!(schedule.poll(now), Due::GiveUp);
        (hellos, now)
    }

    #[test]
    fn retries_back_off_to_a_cap_and_end_at_the_deadline() {
        let (hellos, end) = call_in_vain(1000 * SECOND, 300 * SECOND, 7);
        assert_eq!((hellos[0], end), (1000 * SECOND, 1300 * SECOND));
        let gaps: Vec<_> = hellos.windows(2).map(|pair| pair[1] - pair[0]).collect();
        assert!(gaps[..8].is_sorted_by(|earlier, later| earlier < later), "{gaps:?}");
        assert!(gaps[8..].iter().all(|gap| (4 * SECOND..6 * SECOND).contains(gap)), "{gaps:?}");
        assert!(hellos.len() < 85);
    }

    #[test]
    fn gaps_that_would_not_grow_or_hold_are_refused() {
        assert!(Backoff::new(SECOND, 1, SECOND).is_some());
        assert_eq!(Backoff::new(SECOND, 0, SECOND), None);
        assert_eq!(Backoff::new(Duration::ZERO, 2, SECOND), None);
        assert_eq!(Backoff::new(2 * SECOND, 2, SECOND), None);
    }

    #[test]
    fn callers_that_start_together_do_not_retry_together() {
        let third = |seed| call_in_vain(Duration::ZERO, SECOND, seed).0[2];
        let times: std::collections::HashSet<_> = (0..64).map(third).collect();
        assert!(times.len() > 48, "{}", times.len());
    }
}
