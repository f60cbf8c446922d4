//! Receives that wait for a message.
//!
//! A receive starts in `fresh`, a queue that is threaded through the table of operations. It is *filed* only when a
//! message passes it over. Filing goes in posting order, so every filed receive is older than every fresh one.

use super::{
    ANY_PEER, Pattern, Shape,
    lists::{self, KeyedLists},
};
use crate::proto::{
    PeerIndex,
    chain::{Chain, Linked},
};

/// An entry of the table that holds the receives.
pub trait Receive: Linked {
    /// What it waits for, which is asked only while it is posted.
    fn pattern(&self) -> Pattern;
}

/// A [`Receive`] and no more, for trying the queue on its own.
#[derive(Clone, Copy, Default)]
pub struct Bare {
    /// What it waits for.
    pub pattern: Pattern,
    next: u32,
}

impl Linked for Bare {
    fn next(&mut self) -> &mut u32 {
        &mut self.next
    }
}

impl Receive for Bare {
    fn pattern(&self) -> Pattern {
        self.pattern
    }
}

#[derive(Clone, Copy, Default)]
struct Filed {
    pattern: Pattern,
    order: u64,
}

/// The posted receives of one worker, each named by its index in a table. Every call is given the same table.
#[derive(Default)]
pub struct Posted {
    fresh: Chain,
    /// The shapes of the filed receives, with how many have each.
    shapes: Vec<(Shape, u32)>,
    filed: Vec<Filed>,
    by_pattern: KeyedLists<Pattern>,
    by_source: KeyedLists<PeerIndex>,
    ever_filed: u64,
}

impl Posted {
    /// Adds the newest receives.
    #[inline(always)]
    pub fn push(&mut self, table: &mut [impl Receive], receives: Chain) {
        self.fresh.append(table, receives);
    }

    /// Offers `takes` the receive that [`take`](Self::take) would remove, if finding that needs no more than one
    /// comparison, and removes it if it is taken.
    #[inline(always)]
    pub fn take_quickly<'a, R: Receive, T>(
        &mut self,
        table: &'a mut [R],
        (tag, source): (u64, PeerIndex),
        takes: impl FnOnce(&mut R) -> Option<T>,
    ) -> Option<(u32, &'a mut R, T)> {
        let op = self.fresh.first();
        let oldest = table.get_mut(op as usize)?;
        if !(self.shapes.is_empty() && oldest.pattern().matches(tag, source)) {
            return None;
        }
        let taken = takes(oldest)?;
        self.fresh.drop_first(*oldest.next());
        Some((op, oldest, taken))
    }

    /// [Takes a run](Chain::take_run) of the oldest receives, unless some are filed.
    #[inline(always)]
    pub(in crate::proto) fn take_run<R: Receive>(
        &mut self,
        table: &mut [R],
        most: usize,
        takes: impl FnMut(&mut R) -> bool,
    ) -> Option<(Chain, usize)> {
        if self.shapes.is_empty() { self.fresh.take_run(table, most, takes) } else { None }
    }

    /// Removes the oldest receive that matches a message.
    #[inline(always)]
    pub fn take(&mut self, table: &mut [impl Receive], tag: u64, source: PeerIndex) -> Option<u32> {
        if self.shapes.is_empty() && self.is_drained() {
            return None;
        }
        match self.take_quickly(table, (tag, source), |_| Some(())) {
            Some((op, ..)) => Some(op),
            None => self.search(table, tag, source),
        }
    }

    #[inline(never)]
    fn search(&mut self, table: &mut [impl Receive], tag: u64, source: PeerIndex) -> Option<u32> {
        let candidates = self
            .shapes
            .iter()
            .filter_map(|(shape, _)| self.by_pattern.first(shape.pattern_for(tag, source)));
        if let Some(op) = candidates.min_by_key(|&op| self.filed[op as usize].order) {
            self.unfile(op);
            return Some(op);
        }
        while let Some(op) = self.fresh.pop(table) {
            let pattern = table[op as usize].pattern();
            if pattern.matches(tag, source) {
                return Some(op);
            }
            self.file(pattern, op);
        }
        None
    }

    /// Whether every receive posted lately has been used.
    #[inline(always)]
    pub fn is_drained(&self) -> bool {
        self.fresh.is_empty()
    }

    /// Removes a receive that is here.
    pub fn cancel(&mut self, table: &mut [impl Receive], op: u32) {
        if self.fresh.first() == op {
            self.fresh.pop(table);
        } else {
            self.file_all(table);
            self.unfile(op);
        }
    }

    /// Whether some receive is for messages from `source` alone.
    pub fn awaits(&mut self, table: &mut [impl Receive], source: PeerIndex) -> bool {
        self.oldest_directed(table, source).is_some()
    }

    /// Removes the oldest receive that is for messages from `source` alone.
    pub fn take_directed(&mut self, table: &mut [impl Receive], source: PeerIndex) -> Option<u32> {
        self.oldest_directed(table, source).inspect(|&op| self.unfile(op))
    }

    fn oldest_directed(&mut self, table: &mut [impl Receive], source: PeerIndex) -> Option<u32> {
        self.file_all(table);
        self.by_source.first(source)
    }

    fn file_all(&mut self, table: &mut [impl Receive]) {
        while let Some(op) = self.fresh.pop(table) {
            self.file(table[op as usize].pattern(), op);
        }
    }

    fn file(&mut self, pattern: Pattern, op: u32) {
        lists::set(&mut self.filed, op, Filed { pattern, order: self.ever_filed });
        self.ever_filed += 1;
        self.by_pattern.append(pattern, op);
        if pattern.source != ANY_PEER {
            self.by_source.append(pattern.source, op);
        }
        match self.shapes.iter_mut().find(|(shape, _)| *shape == pattern.shape()) {
            Some((_, count)) => *count += 1,
            None => self.shapes.push((pattern.shape(), 1)),
        }
    }

    fn unfile(&mut self, op: u32) {
        let pattern = self.filed[op as usize].pattern;
        self.by_pattern.remove(pattern, op);
        if pattern.source != ANY_PEER {
            self.by_source.remove(pattern.source, op);
        }
        self.shapes.retain_mut(|(shape, count)| {
            *count -= u32::from(*shape == pattern.shape());
            *count > 0
        });
    }
}
