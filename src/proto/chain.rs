//! A first-in, first-out queue threaded through the entries of a table.
//!
//! Every operation passes through one. It never allocates, and the check that an index is in bounds
//! is also the check that the queue is not empty.

/// The end of a chain. No table is this long.
pub(super) const END: u32 = u32::MAX;

/// An entry that can be in one chain.
pub trait Linked {
    /// The index of the entry after it, which only the chain uses.
    fn next(&mut self) -> &mut u32;
}

/// The ends of a queue.
#[derive(Clone, Copy)]
pub struct Chain {
    first: u32,
    /// It means nothing while the chain is empty.
    last: u32,
}

impl Default for Chain {
    fn default() -> Self {
        Self { first: END, last: END }
    }
}

impl Chain {
    /// Whether it has no entry.
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.first == END
    }

    /// The index of the oldest entry, or [`END`].
    #[inline(always)]
    pub fn first(&self) -> u32 {
        self.first
    }

    /// A chain of the one `entry`, which is at `index`.
    #[inline(always)]
    pub fn of(entry: &mut impl Linked, index: u32) -> Self {
        *entry.next() = END;
        Self { first: index, last: index }
    }

    /// Adds the entry at `index`.
    #[inline(always)]
    pub fn push(&mut self, table: &mut [impl Linked], index: u32) {
        let alone = Self::of(&mut table[index as usize], index);
        self.append(table, alone);
    }

    /// Adds all the entries of a `run` that is not empty.
    #[inline(always)]
    pub fn append(&mut self, table: &mut [impl Linked], run: Self) {
        if self.is_empty() {
            self.first = run.first;
        } else if let Some(last) = table.get_mut(self.last as usize) {
            *last.next() = run.first;
        }
        self.last = run.last;
    }

    /// Removes the oldest entry, whose `next` is given.
    #[inline(always)]
    pub fn drop_first(&mut self, next: u32) {
        self.first = next;
    }

    /// Removes the oldest entry.
    #[inline(always)]
    pub fn pop(&mut self, table: &mut [impl Linked]) -> Option<u32> {
        let first = self.first;
        self.drop_first(*table.get_mut(first as usize)?.next());
        Some(first)
    }

    /// Offers the oldest entries to `takes` in turn, up to `most` of them. Those that it takes leave as one run, which
    /// is returned with its length.
    #[inline(always)]
    pub fn take_run<E: Linked>(
        &mut self,
        table: &mut [E],
        most: usize,
        mut takes: impl FnMut(&mut E) -> bool,
    ) -> Option<(Self, usize)> {
        let (mut run, mut next, mut count) = (*self, self.first, 0);
        while count < most
            && let Some(entry) = table.get_mut(next as usize)
            && takes(entry)
        {
            (run.last, next, count) = (next, *entry.next(), count + 1);
        }
        self.first = next;
        *table.get_mut(run.last as usize).filter(|_| count > 0)?.next() = END;
        Some((run, count))
    }
}
