//! Pairing messages with receives, in order, without scanning either queue.
//!
//! Both queues first try their oldest entry, which settles the usual case with one comparison. Otherwise
//! they file entries in hash lists by [`Pattern`], each at most once for each `Shape`. A match therefore
//! costs one lookup for each distinct mask in use, however long the queues are.

mod lists;
mod posted;
mod unexpected;

pub use super::chain::{Chain, Linked};
pub use posted::{Bare, Posted, Receive};
pub use unexpected::Unexpected;

use super::{PeerIndex, Selector};

/// Stands for "from any peer". No table has that many.
const ANY_PEER: PeerIndex = PeerIndex(u32::MAX);

/// The messages that one receive is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Pattern {
    /// Has no bit outside `mask`.
    pub(super) tag: u64,
    pub(super) mask: u64,
    pub(super) source: PeerIndex,
}

impl Pattern {
    /// Messages from `source`, or from anyone, whose tag equals `tag` under `mask`.
    #[inline(always)]
    pub fn new(tag: u64, mask: u64, source: Option<PeerIndex>) -> Self {
        Self { tag: tag & mask, mask, source: source.unwrap_or(ANY_PEER) }
    }

    /// Whether a message with this tag and source is among them.
    #[inline(always)]
    pub fn matches(self, tag: u64, source: PeerIndex) -> bool {
        tag & self.mask == self.tag && (self.source == ANY_PEER || self.source == source)
    }

    fn shape(self) -> Shape {
        Shape { mask: self.mask, directed: self.source != ANY_PEER }
    }
}

impl From<Selector> for Pattern {
    #[inline(always)]
    fn from(selector: Selector) -> Self {
        Self::new(selector.tag, selector.mask, selector.source.map(|peer| peer.index))
    }
}

/// What patterns that look at the same parts of a message have in common.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    mask: u64,
    directed: bool,
}

impl Shape {
    /// The one pattern of this shape that matches the message.
    #[inline]
    fn pattern_for(self, tag: u64, source: PeerIndex) -> Pattern {
        Pattern::new(tag, self.mask, self.directed.then_some(source))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn any_pattern(random: &mut fastrand::Rng, masks: u64) -> Pattern {
        Pattern::new(
            random.u64(..32),
            31 - random.u64(..masks),
            random.bool().then(|| PeerIndex(random.u32(..3))),
        )
    }

    fn free_id(random: &mut fastrand::Rng, taken: impl Fn(u32) -> bool) -> Option<u32> {
        Some(random.u32(..200)).filter(|&id| !taken(id))
    }

    #[test]
    fn a_message_takes_the_oldest_receive_that_a_scan_would_find() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut posted, mut model) = (Posted::default(), Vec::<(Pattern, u32)>::new());
            let table = &mut [Bare::default(); 200];
            for _ in 0..2000 {
                let (tag, source) = (random.u64(..32), PeerIndex(random.u32(..3)));
                match random.u8(..20) {
                    0..8 => {
                        let Some(op) =
                            free_id(&mut random, |id| model.iter().any(|entry| entry.1 == id))
                        else {
                            continue;
                        };
                        let pattern = any_pattern(&mut random, 1 + seed % 32);
                        table[op as usize].pattern = pattern;
                        let alone = Chain::of(&mut table[op as usize], op);
                        posted.push(table, alone);
                        model.push((pattern, op));
                    }
                    8 if !model.is_empty() => {
                        posted.cancel(table, model.remove(random.usize(..model.len())).1)
                    }
                    9 => {
                        let expected = model.iter().position(|entry| entry.0.source == source);
                        assert_eq!(posted.awaits(table, source), expected.is_some());
                        assert_eq!(
                            posted.take_directed(table, source),
                            expected.map(|at| model.remove(at).1)
                        );
                    }
                    _ => {
                        let expected = model.iter().position(|entry| entry.0.matches(tag, source));
                        assert_eq!(
                            posted.take(table, tag, source),
                            expected.map(|at| model.remove(at).1)
                        );
                    }
                }
            }
        }
    }

    #[test]
    fn a_receive_finds_the_oldest_message_that_a_scan_would_find() {
        for seed in 0..40 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut unexpected, mut model) =
                (Unexpected::default(), Vec::<(u64, PeerIndex, u32)>::new());
            for _ in 0..2000 {
                if random.u8(..5) < 2 {
                    let Some(id) =
                        free_id(&mut random, |id| model.iter().any(|entry| entry.2 == id))
                    else {
                        continue;
                    };
                    let (tag, source) = (random.u64(..32), PeerIndex(random.u32(..3)));
                    unexpected.push(id, tag, source);
                    model.push((tag, source, id));
                    continue;
                }
                let pattern = any_pattern(&mut random, 1 + seed % 32);
                let expected = model.iter().position(|entry| pattern.matches(entry.0, entry.1));
                assert_eq!(unexpected.find(pattern), expected.map(|at| model[at].2));
                if let Some(at) = expected.filter(|_| random.u8(..4) != 0) {
                    unexpected.remove(model.remove(at).2);
                }
            }
        }
    }
}
