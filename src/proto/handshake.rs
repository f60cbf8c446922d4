//! The rules of making a connection over datagrams, with no I/O and no clock.
//!
//! Each end of a link has a token. A *hello* carries the sender's token and its queue's address, and
//! echoes the recipient's token once the sender's queue is connected. An end that sees its own token
//! echoed knows that both queues are ready. It says so over the connection itself, which is reliable,
//! and any frame tells the other end the same. The rules are symmetric, so two ends that call at once
//! make one connection. Only a caller repeats itself.
//!
//! A transport keeps [`Tokens`] for each link, and a [`Schedule`] while the link is connecting.

use std::time::Duration;

use super::retry::{Backoff, Schedule};

/// How long an answered call is kept for a caller that may merely not be polling.
const ANSWER_LIFETIME: Duration = Duration::from_secs(600);

/// The gaps between hellos.
pub const HELLOS: Backoff =
    Backoff::new(Duration::from_millis(20), 2, Duration::from_secs(4)).expect("valid");

/// The schedule of an end that was called, and only answers. One that wants the link, even if it was called first, sends
/// hellos by [`Schedule::new`].
pub fn answerer(patience: Duration) -> Schedule {
    Schedule::new(patience.max(ANSWER_LIFETIME), HELLOS, 0).without_tries()
}

/// Names for the two ends of a link. A worker's tokens ascend from a random start, and 0 is "not known".
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tokens {
    /// This end's.
    pub ours: u64,
    /// The other end's.
    pub theirs: u64,
}

/// What to do about a hello.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reaction {
    /// Nothing: it is a repeat, or of a link that its sender has since replaced.
    Ignore,
    /// Send a goodbye with its tokens [reversed](Tokens::reversed): it names a link that we no longer have.
    Refuse,
    /// Take the link down: the peer has given it up and begun another, and will call again.
    Supersede,
    /// Send a hello back, after connecting our queue to the peer's if `connect`.
    Answer {
        /// Whether this is the first that we have heard of the peer's queue.
        connect: bool,
    },
    /// The link is up, after connecting our queue if `connect`. Tell the peer with a frame.
    Establish {
        /// Whether this is the first that we have heard of the peer's queue.
        connect: bool,
    },
}

impl Tokens {
    /// The tokens as the other end has them.
    pub fn reversed(self) -> Self {
        Self { ours: self.theirs, theirs: self.ours }
    }

    /// Whether a hello with these tokens, from a worker with which there is no link, begins one. If it does,
    /// make a link and have that handle it. If not, [refuse](Reaction::Refuse) it.
    pub fn is_call(self) -> bool {
        self.theirs == 0
    }

    /// Takes in a hello, whose tokens are as its sender has them.
    pub fn handle_hello(&mut self, hello: Self, connecting: bool) -> Reaction {
        if !hello.is_call() && hello.theirs != self.ours {
            return Reaction::Refuse;
        }
        let connect = self.theirs == 0;
        if !connect && hello.ours > self.theirs {
            return Reaction::Supersede;
        }
        if hello.ours < self.theirs || !connecting {
            return Reaction::Ignore;
        }
        self.theirs = hello.ours;
        if hello.is_call() { Reaction::Answer { connect } } else { Reaction::Establish { connect } }
    }

    /// Whether a goodbye, whose tokens are as its sender has them, ends this link.
    pub fn are_named_by(self, goodbye: Self) -> bool {
        goodbye.theirs == self.ours || (self.theirs != 0 && goodbye.ours == self.theirs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::retry::Due;

    #[test]
    fn an_answerer_never_repeats_itself_and_gives_up_in_the_end() {
        let mut schedule = answerer(Duration::from_secs(1));
        assert_eq!(schedule.poll(Duration::ZERO), Due::Nothing);
        assert_eq!(schedule.wake_at(), ANSWER_LIFETIME);
        assert_eq!(schedule.poll(ANSWER_LIFETIME), Due::GiveUp);
    }

    #[test]
    fn late_and_repeated_hellos_never_disturb_a_newer_link() {
        let link = Tokens { ours: 10, theirs: 20 };
        for (ours, theirs, reaction) in [
            (20, 0, Reaction::Ignore),
            (20, 10, Reaction::Ignore),
            (19, 0, Reaction::Ignore),
            (20, 9, Reaction::Refuse),
            (21, 0, Reaction::Supersede),
        ] {
            let mut tokens = link;
            assert_eq!(tokens.handle_hello(Tokens { ours, theirs }, false), reaction);
            assert_eq!(tokens, link);
        }
    }

    #[test]
    fn under_loss_repeats_and_reordering_each_queue_connects_once_before_either_end_sends() {
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut ends = [10, 20].map(|ours| Tokens { ours, theirs: 0 });
            let (callers, mut connects, mut flying) = (random.usize(1..=2), [0; 2], vec![]);
            let established = (0..1000).any(|_| {
                let caller = random.usize(..callers);
                flying.push((1 - caller, ends[caller]));
                let (to, hello) = flying[random.usize(..flying.len())];
                flying.retain(|_| random.bool());
                let reaction = ends[to].handle_hello(hello, true);
                match reaction {
                    Reaction::Answer { connect } | Reaction::Establish { connect } => {
                        connects[to] += u32::from(connect);
                    }
                    other => panic!("{other:?}"),
                }
                flying.push((1 - to, ends[to]));
                matches!(reaction, Reaction::Establish { .. })
            });
            assert_eq!((established, connects, ends[0]), (true, [1, 1], ends[1].reversed()));
        }
    }
}
