//! The two matching queues, used together as the engine uses them, against lists that are scanned.

use drainline::proto::{
    PeerIndex,
    matching::{Bare, Chain, Pattern, Posted, Unexpected},
};
use drainline_sim::random::Choices;

#[derive(Clone, Copy)]
struct Wish {
    tag: u64,
    mask: u64,
    source: Option<PeerIndex>,
}

impl Wish {
    fn admits(self, (tag, source): (u64, PeerIndex)) -> bool {
        (self.tag ^ tag) & self.mask == 0 && self.source.is_none_or(|only| only == source)
    }
}

/// Entries in order of age, each under the lowest number that was free.
struct List<T>(Vec<(u32, T)>);

impl<T: Copy> List<T> {
    fn push(&mut self, entry: T) -> u32 {
        let id =
            (0..).find(|&id| self.0.iter().all(|(taken, _)| *taken != id)).expect("one is free");
        self.0.push((id, entry));
        id
    }

    fn oldest(&self, wanted: impl Fn(T) -> bool) -> Option<u32> {
        self.0.iter().find(|(_, entry)| wanted(*entry)).map(|(id, _)| *id)
    }

    fn remove(&mut self, id: Option<u32>) -> Option<u32> {
        self.0.retain(|(other, _)| Some(*other) != id);
        id
    }
}

/// Arrivals, receives, probes, cancellations and peers' ends, in any order.
pub fn matching(mut input: &[u8]) {
    let (mut posted, mut unexpected) = (Posted::default(), Unexpected::default());
    let (mut receives, mut messages) = (List::<Wish>(Vec::new()), List(Vec::new()));
    let mut table = Vec::<Bare>::new();
    // Tags differ at both ends of the word.
    let spread = |bits: usize| (bits as u64).rotate_right(3);
    while input.goes_on() {
        let (tag, source) = (spread(input.below(64)), PeerIndex(input.below(3) as u32));
        match input.below(8) {
            0..=2 => {
                let expected = receives.remove(receives.oldest(|wish| wish.admits((tag, source))));
                let quick =
                    posted.take_quickly(&mut table, (tag, source), |_| Some(())).map(|(op, ..)| op);
                assert_eq!(quick.or_else(|| posted.take(&mut table, tag, source)), expected);
                if expected.is_none() {
                    unexpected.push(messages.push((tag, source)), tag, source);
                }
            }
            choice @ 3..=5 => {
                let wish = Wish {
                    tag,
                    mask: !spread(input.below(64)),
                    source: input.pick(&[None, Some(source)]),
                };
                let pattern = Pattern::new(tag, wish.mask, wish.source);
                let expected = messages.oldest(|message| wish.admits(message));
                assert_eq!(unexpected.find(pattern), expected);
                let is_probe = choice == 5;
                match messages.remove(expected.filter(|_| !is_probe)) {
                    Some(id) => unexpected.remove(id),
                    None if is_probe => {}
                    None => {
                        let op = receives.push(wish);
                        table.resize(table.len().max(op as usize + 1), Bare::default());
                        table[op as usize].pattern = pattern;
                        let alone = Chain::of(&mut table[op as usize], op);
                        posted.push(&mut table, alone);
                    }
                }
            }
            6 => {
                let chosen = receives.0.get(input.below(16)).map(|(id, _)| *id);
                receives.remove(chosen).into_iter().for_each(|op| posted.cancel(&mut table, op));
            }
            _ => {
                let expected = receives.remove(receives.oldest(|wish| wish.source == Some(source)));
                assert_eq!(posted.awaits(&mut table, source), expected.is_some());
                assert_eq!(posted.take_directed(&mut table, source), expected);
            }
        }
        assert_eq!(unexpected.is_empty(), messages.0.is_empty());
    }
}
