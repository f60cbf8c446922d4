//! When a polled worker does its timed work.
//!
//! A worker may be polled once a second or a hundred million times. So polls consult the processor's counter,
//! only every so many do even that while they come quickly, and the system's clock is read only when the
//! counter has moved.

use std::time::{Duration, Instant};

/// About how often timed work is done while the worker is polled without pause and has nothing to do.
const IDLE_TICK_NANOSECONDS: u64 = 20_000;
/// The same while operations keep completing. A tick delays a message, so fewer than one in a thousand may meet one.
const BUSY_TICK_NANOSECONDS: u64 = 2_000_000;
/// How many polls go by between looks at the counter, while that many take less than an idle tick.
const QUICK_POLLS: u32 = 32;

/// A rough and very cheap measure of short times.
#[derive(Clone, Copy)]
pub(crate) struct Stopwatch(u64);

impl Stopwatch {
    #[inline(always)]
    pub fn start() -> Self {
        Self(counter())
    }

    #[inline(always)]
    pub fn has_passed(self, nanoseconds: u64) -> bool {
        self.precedes(Self::start(), nanoseconds)
    }

    /// A counter that jumps, even backwards, makes the time pass early and does no other harm.
    #[inline(always)]
    fn precedes(self, later: Self, nanoseconds: u64) -> bool {
        u128::from(later.0.wrapping_sub(self.0)) * 1_000_000_000
            >= u128::from(counts_per_second()) * u128::from(nanoseconds)
    }
}

pub(crate) struct Clock {
    polls_until_look: u32,
    /// What that was set to at the last look. It grows by steps, so that a short burst of polls does not blind a slow caller.
    stride: u32,
    /// An operation has been collected since the last look.
    busy: bool,
    since_look: Stopwatch,
    since_busy: Stopwatch,
    since_tick: Option<Stopwatch>,
    origin: Instant,
}

impl Clock {
    /// A clock whose first tick is due.
    pub fn new() -> Self {
        let start = Stopwatch::start();
        Self {
            polls_until_look: 1,
            stride: 1,
            busy: false,
            since_look: start,
            since_busy: start,
            since_tick: None,
            origin: Instant::now(),
        }
    }

    #[inline(always)]
    pub fn note_busy(&mut self) {
        self.busy = true;
    }

    /// Counts a poll, and says whether to [`look`](Self::look), which must then be done.
    #[inline(always)]
    pub fn should_look(&mut self) -> bool {
        self.polls_until_look -= 1;
        self.polls_until_look == 0
    }

    pub fn look_at_next_poll(&mut self) {
        self.polls_until_look = 1;
    }

    /// Whether a tick is due.
    #[inline]
    pub fn look(&mut self) -> bool {
        let now = Stopwatch::start();
        let is_slow =
            std::mem::replace(&mut self.since_look, now).precedes(now, IDLE_TICK_NANOSECONDS);
        self.stride = if is_slow { 1 } else { QUICK_POLLS.min(self.stride + 1) };
        self.polls_until_look = self.stride;
        if std::mem::take(&mut self.busy) {
            self.since_busy = now;
        }
        let is_idle = self.since_busy.precedes(now, IDLE_TICK_NANOSECONDS);
        let interval = if is_idle { IDLE_TICK_NANOSECONDS } else { BUSY_TICK_NANOSECONDS };
        self.since_tick.is_none_or(|tick| tick.precedes(now, interval))
    }

    /// Notes that timed work has just been done.
    pub fn ticked(&mut self) {
        self.since_tick = Some(Stopwatch::start());
    }

    /// The time since the clock was made.
    pub fn now(&self) -> Duration {
        self.origin.elapsed()
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn counter() -> u64 {
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

/// The true rate is within a factor of two of this, which is close enough.
#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn counts_per_second() -> u64 {
    2_500_000_000
}

#[cfg(target_arch = "aarch64")]
#[inline(always)]
fn counter() -> u64 {
    let count;
    // SAFETY: Linux lets every process read this register.
    unsafe {
        std::arch::asm!("mrs {}, cntvct_el0", out(reg) count, options(nomem, nostack, preserves_flags))
    };
    count
}

#[cfg(target_arch = "aarch64")]
fn counts_per_second() -> u64 {
    let rate;
    // SAFETY: Linux lets every process read this register.
    unsafe {
        std::arch::asm!("mrs {}, cntfrq_el0", out(reg) rate, options(nomem, nostack, preserves_flags))
    };
    rate
}
