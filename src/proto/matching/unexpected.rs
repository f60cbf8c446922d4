//! Messages that wait for a receive.
//!
//! They form one list in order of arrival. Each shape of receive that has had to look past the first gets
//! an [`Index`], which covers that list up to a cursor and is extended only as far as a search needs.

use super::{
    Pattern, Shape,
    lists::{Ends, KeyedLists, Links, NONE},
};
use crate::proto::PeerIndex;

/// Each index adds to the cost of every unexpected message, so past this many the oldest is dropped. MPI
/// uses four shapes.
const MOST_INDEXES: usize = 16;

#[derive(Clone, Copy, Default)]
struct Arrival {
    tag: u64,
    source: PeerIndex,
    order: u64,
}

struct Index {
    shape: Shape,
    lists: KeyedLists<Pattern>,
    /// The oldest message that is not in `lists`. All before it are.
    cursor: u32,
}

/// The unmatched messages of one worker, each named by a small number of the caller's.
#[derive(Default)]
pub struct Unexpected {
    queue: Ends,
    arrivals: Links<Arrival>,
    indexes: Vec<Index>,
    ever_arrived: u64,
}

impl Unexpected {
    /// Whether no message waits.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.queue.first == NONE
    }

    /// Adds the newest message.
    #[inline(always)]
    pub fn push(&mut self, id: u32, tag: u64, source: PeerIndex) {
        self.ever_arrived += 1;
        self.arrivals.append(
            &mut self.queue,
            id,
            Arrival { tag, source, order: self.ever_arrived },
        );
        if !self.indexes.is_empty() {
            self.wake_indexes(id);
        }
    }

    /// Points the indexes that had covered every message at the newest.
    #[inline(never)]
    fn wake_indexes(&mut self, id: u32) {
        for index in self.indexes.iter_mut().filter(|index| index.cursor == NONE) {
            index.cursor = id;
        }
    }

    /// The oldest message that `pattern` matches.
    #[inline(always)]
    pub fn find(&mut self, pattern: Pattern) -> Option<u32> {
        let oldest = self.arrivals.get(self.queue.first)?;
        if pattern.matches(oldest.tag, oldest.source) {
            return Some(self.queue.first);
        }
        self.look_up(pattern.tag, pattern.mask, pattern.source)
    }

    /// The pattern comes in parts, so that the fast path need not lay it out in memory.
    #[inline(never)]
    fn look_up(&mut self, tag: u64, mask: u64, source: PeerIndex) -> Option<u32> {
        let pattern = Pattern { tag, mask, source };
        let position = self.index_for(pattern.shape());
        let index = &mut self.indexes[position];
        if let Some(id) = index.lists.first(pattern) {
            return Some(id);
        }
        while let Some(next) = self.arrivals.get(index.cursor) {
            if pattern.matches(next.tag, next.source) {
                return Some(index.cursor);
            }
            index.lists.append(index.shape.pattern_for(next.tag, next.source), index.cursor);
            index.cursor = self.arrivals.after(index.cursor);
        }
        None
    }

    /// Removes a message that is here.
    #[inline(always)]
    pub fn remove(&mut self, id: u32) {
        if !self.indexes.is_empty() {
            self.unindex(id);
        }
        self.arrivals.unlink(&mut self.queue, id);
    }

    #[inline(never)]
    fn unindex(&mut self, id: u32) {
        let Some(arrival) = self.arrivals.get(id) else { return };
        for index in &mut self.indexes {
            if index.cursor == id {
                index.cursor = self.arrivals.after(id);
            } else if self.arrivals.get(index.cursor).is_none_or(|next| arrival.order < next.order)
            {
                index.lists.remove(index.shape.pattern_for(arrival.tag, arrival.source), id);
            }
        }
    }

    fn index_for(&mut self, shape: Shape) -> usize {
        self.indexes.iter().position(|index| index.shape == shape).unwrap_or_else(|| {
            if self.indexes.len() == MOST_INDEXES {
                self.indexes.remove(0);
            }
            self.indexes.push(Index {
                shape,
                lists: KeyedLists::default(),
                cursor: self.queue.first,
            });
            self.indexes.len() - 1
        })
    }
}
