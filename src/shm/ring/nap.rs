//! How one side of a link goes to sleep without missing what the other does.
//!
//! The sleeper says so and then looks once more; the other side publishes and then looks whether it sleeps. Each
//! needs a full fence in between. So that a pair which never sleeps pays for none, the other side fences only
//! once it has seen that the sleeper *may* sleep. Before it has seen that, a record can be missed for as long as
//! a store takes to arrive, which is why the sleeper keeps its first nap short.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::super::cells::{AtomicU64, fence};

const NEVER_SLEEPS: u64 = 0;
const AWAKE: u64 = 1;

/// What the other side has done.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum News {
    /// It has published a record.
    Record = 2,
    /// It has released room. A side that sleeps for this is woken by a record too.
    Room = 3,
}

/// One side's state, which has a pair of lines to itself.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Nap(AtomicU64);

impl Nap {
    /// Asks to be woken by `news`. [`settle`](Self::settle) comes next, and then a last look at the rings.
    pub fn begin(&self, news: News) {
        // An idle link is asleep already, and its line stays shared.
        if self.0.load(Relaxed) != news as u64 {
            self.0.store(news as u64, Relaxed);
        }
    }

    /// One of these serves any number of links. It pairs with the fence in [`claim`](Self::claim).
    pub fn settle() {
        fence(SeqCst);
    }

    pub fn end(&self) {
        self.0.store(AWAKE, Relaxed);
    }

    /// Lets the other side stop fencing.
    pub fn stay_awake(&self) {
        self.0.store(NEVER_SLEEPS, Relaxed);
    }

    /// Whether the other side, having published or released, has to [`claim`](Self::claim).
    #[inline(always)]
    pub fn is_possible(&self) -> bool {
        self.0.load(Relaxed) != NEVER_SLEEPS
    }

    /// Whether it falls to the caller to wake the sleeper, which is so once for each nap.
    pub fn claim(&self, news: News) -> bool {
        fence(SeqCst);
        self.0.load(Relaxed) >= news as u64 && self.0.swap(AWAKE, Relaxed) > AWAKE
    }
}
