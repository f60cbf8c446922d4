//! The table of operations, which owns each one's buffer from posting until its completion is collected.
//!
//! An operation is completed exactly once and collected exactly once: in the order of completion by
//! [`Ops::take_next`], or by name by [`Ops::take`].

mod receives;

pub use receives::Landed;
pub(super) use receives::Whole;

use super::{
    Envelope, Error, OpId, Peer,
    chain::{Chain, END, Linked},
};

/// What an operation is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpKind {
    /// A send.
    Send,
    /// A receive into the caller's buffer.
    Receive,
    /// A receive into memory that the library provides.
    Loan,
    /// A flush.
    Flush,
    /// A close.
    Close,
    /// A put or a get.
    Transfer,
    /// An atomic update.
    Update,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Free,
    /// It has had no effect yet, and can be cancelled.
    Waiting,
    Running,
    /// Running, with nobody to collect it.
    Detached,
    Done,
    /// It was taken out of turn, and is still in the chain of those that are done.
    Collected,
}

#[repr(align(64))]
pub(super) struct Op<B> {
    /// Its [`OpId`], as one word that is read and written whole.
    name: u64,
    pub kind: OpKind,
    pub phase: Phase,
    pub buffer: Option<B>,
    /// The message that a receive matched, or the one that a send carries, with its destination as `source`. A receive
    /// that is posted keeps its pattern here, which lets an operation fit in one cache line.
    pub envelope: Envelope,
    /// A waiting send's place in the backlog, a loan's length limit, a flush's group, or a close's count
    /// of delivered messages.
    pub detail: u64,
    error: Option<Box<Error>>,
    /// The next that is free, posted or done, if this is one of those.
    next: u32,
}

impl<B> Linked for Op<B> {
    #[inline(always)]
    fn next(&mut self) -> &mut u32 {
        &mut self.next
    }
}

/// A collected operation.
pub struct Finished<B> {
    /// Its name, which is now stale.
    pub id: OpId,
    /// What it was.
    pub kind: OpKind,
    /// Why it did not succeed.
    pub error: Option<Box<Error>>,
    /// The buffer that it was given, or the loan.
    pub buffer: Option<B>,
    /// The message, if it was a receive that succeeded.
    pub envelope: Envelope,
    /// How many messages were delivered, if it was a close that succeeded, or the old word of an update.
    pub detail: u64,
}

/// The entry that was freed last.
struct FreeList(u32);

impl FreeList {
    #[inline(always)]
    fn take<'a, B>(&mut self, table: &'a mut [Op<B>]) -> Option<(u32, &'a mut Op<B>)> {
        let op = table.get_mut(self.0 as usize)?;
        Some((std::mem::replace(&mut self.0, op.next), op))
    }
}

pub(super) struct Ops<B> {
    pub table: Vec<Op<B>>,
    free: FreeList,
    /// Operations in the order of completion. The first is never [`Phase::Collected`], and `collected` others are.
    done: Chain,
    collected: usize,
    first_generation: u32,
}

impl<B> Ops<B> {
    pub fn new(first_generation: u32) -> Self {
        Self {
            table: Vec::new(),
            free: FreeList(END),
            done: Chain::default(),
            collected: 0,
            first_generation,
        }
    }

    #[inline(always)]
    pub fn begin(&mut self, kind: OpKind, phase: Phase, buffer: Option<B>) -> (OpId, &mut Op<B>) {
        let op = self.take_free();
        (op.begin(kind, phase, buffer), op)
    }

    #[inline(always)]
    fn take_free(&mut self) -> &mut Op<B> {
        let index =
            self.free.take(&mut self.table).map(|(index, _)| index).unwrap_or_else(|| self.grow());
        &mut self.table[index as usize]
    }

    #[cold]
    fn grow(&mut self) -> u32 {
        let index = self.table.len() as u32;
        self.table.push(Op {
            name: u64::from(self.first_generation) << 32 | u64::from(index),
            kind: OpKind::Send,
            phase: Phase::Free,
            buffer: None,
            envelope: Envelope { source: Peer::NOBODY, tag: 0, len: 0 },
            detail: 0,
            next: END,
            error: None,
        });
        index
    }

    #[inline(always)]
    pub fn at(&mut self, index: u32) -> &mut Op<B> {
        &mut self.table[index as usize]
    }

    /// The operation that `id` names, unless it has been collected.
    #[inline(always)]
    pub fn get(&mut self, id: OpId) -> Option<&mut Op<B>> {
        self.table
            .get_mut(id.index as usize)
            .filter(|op| op.id().generation == id.generation && op.is_live())
    }

    /// Whether `id` names an operation that can be taken.
    #[inline(always)]
    pub fn is_done(&self, id: OpId) -> bool {
        self.table
            .get(id.index as usize)
            .is_some_and(|op| op.id().generation == id.generation && op.phase == Phase::Done)
    }

    #[inline(always)]
    pub fn succeed(&mut self, index: u32) {
        let op = &mut self.table[index as usize];
        debug_assert!(op.is_live() && op.phase != Phase::Done, "an operation completes once");
        op.phase = Phase::Done;
        self.done.push(&mut self.table, index);
    }

    /// Completes an operation that may be detached.
    #[inline(always)]
    pub fn complete(&mut self, index: u32, result: Result<(), Error>) {
        match result {
            Ok(()) if self.table[index as usize].phase != Phase::Detached => self.succeed(index),
            result => self.complete_otherwise(index, result.err()),
        }
    }

    #[inline(never)]
    fn complete_otherwise(&mut self, index: u32, error: Option<Error>) {
        let op = &mut self.table[index as usize];
        if op.phase == Phase::Detached {
            op.finish();
            op.free(index, &mut self.free);
        } else {
            op.error = error.map(Box::new);
            self.succeed(index);
        }
    }

    /// Whether [`take_next`](Self::take_next) has something.
    #[inline(always)]
    pub fn has_done(&self) -> bool {
        !self.done.is_empty()
    }

    #[inline(always)]
    pub fn take_next(&mut self) -> Option<Finished<B>> {
        self.take_next_if(|_| true)
    }

    /// Takes the oldest completed operation if it is a success of `kind`, which then needs no more looking into.
    #[inline(always)]
    pub fn take_next_success(&mut self, kind: OpKind) -> Option<Finished<B>> {
        let mut finished = self.take_next_if(|op| op.kind == kind && op.error.is_none())?;
        // It is known to be none, and saying so spares the caller its check.
        std::mem::forget(finished.error.take());
        Some(finished)
    }

    #[inline(always)]
    fn take_next_if(&mut self, is_wanted: impl FnOnce(&Op<B>) -> bool) -> Option<Finished<B>> {
        let index = self.done.first();
        let op = self.table.get_mut(index as usize).filter(|op| is_wanted(op))?;
        self.done.drop_first(op.next);
        op.free(index, &mut self.free);
        if self.collected > 0 {
            return Some(self.finish_and_skip(index));
        }
        Some(op.finish())
    }

    #[inline(always)]
    pub fn take(&mut self, id: OpId) -> Option<Finished<B>> {
        if !self.is_done(id) {
            return None;
        }
        if self.done.first() == id.index {
            return self.take_next();
        }
        self.table[id.index as usize].phase = Phase::Collected;
        self.collected += 1;
        Some(self.finish_and_skip(id.index))
    }

    #[inline(always)]
    fn finish_and_skip(&mut self, index: u32) -> Finished<B> {
        self.free_collected();
        self.table[index as usize].finish()
    }

    /// Frees the entries that were taken out of turn and have reached the front, and all of them once they are
    /// half of the table.
    #[cold]
    fn free_collected(&mut self) {
        let is_collected = |op: &Op<B>| op.phase == Phase::Collected;
        if 2 * self.collected > self.table.len() {
            let mut all = std::mem::take(&mut self.done);
            while let Some(index) = all.pop(&mut self.table) {
                let op = &mut self.table[index as usize];
                if is_collected(op) {
                    op.free(index, &mut self.free);
                } else {
                    self.done.push(&mut self.table, index);
                }
            }
            self.collected = 0;
        }
        while self.table.get(self.done.first() as usize).is_some_and(is_collected)
            && let Some(index) = self.done.pop(&mut self.table)
        {
            self.table[index as usize].free(index, &mut self.free);
            self.collected -= 1;
        }
    }

    /// How many operations have not been collected.
    pub fn outstanding(&self) -> usize {
        self.table.iter().filter(|op| op.is_live()).count()
    }

    /// How many of those nobody will collect.
    pub fn detached(&self) -> usize {
        self.table.iter().filter(|op| op.phase == Phase::Detached).count()
    }
}

impl<B> Op<B> {
    #[inline(always)]
    fn begin(&mut self, kind: OpKind, phase: Phase, buffer: Option<B>) -> OpId {
        (self.kind, self.phase) = (kind, phase);
        // A free entry has no buffer, and saying so spares the check.
        std::mem::forget(std::mem::replace(&mut self.buffer, buffer));
        self.id()
    }

    #[inline(always)]
    fn is_live(&self) -> bool {
        !matches!(self.phase, Phase::Free | Phase::Collected)
    }

    #[inline(always)]
    fn id(&self) -> OpId {
        OpId { index: self.name as u32, generation: (self.name >> 32) as u32 }
    }

    /// The entry's name, which this makes stale.
    #[inline(always)]
    fn retire(&mut self) -> OpId {
        let id = self.id();
        self.name = self.name.wrapping_add(1 << 32);
        id
    }

    /// Empties the entry.
    #[inline(always)]
    fn finish(&mut self) -> Finished<B> {
        let id = self.retire();
        let Envelope { source, tag, len } = self.envelope;
        let (error, buffer) = (self.error.take(), self.buffer.take());
        Finished {
            id,
            kind: self.kind,
            error,
            buffer,
            envelope: Envelope { source, tag, len },
            detail: self.detail,
        }
    }

    #[inline(always)]
    fn free(&mut self, index: u32, free: &mut FreeList) {
        self.phase = Phase::Free;
        self.next = std::mem::replace(&mut free.0, index);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_operation_is_collected_once_by_name_or_in_order_and_the_table_stays_small() {
        let mut random = fastrand::Rng::with_seed(6);
        let (mut ops, mut running, mut done, mut most_live) =
            (Ops::new(u32::MAX - 5), Vec::new(), Vec::new(), 0);
        for buffer in 0..50_000 {
            match random.u8(..10) {
                0..3 => running
                    .push((ops.begin(OpKind::Send, Phase::Running, Some(buffer)).0, Some(buffer))),
                3..6 if !running.is_empty() => {
                    done.push(running.swap_remove(random.usize(..running.len())));
                    ops.succeed(done[done.len() - 1].0.index);
                }
                6 if buffer % 4000 < 1000 => {
                    assert_eq!(
                        ops.take_next().map(|op| (op.id, op.buffer)),
                        (!done.is_empty()).then(|| done.remove(0))
                    );
                }
                7.. if done.len() > 1 => {
                    let (id, buffer) = done.remove(random.usize(1..done.len()));
                    assert_eq!(ops.take(id).map(|op| op.buffer), Some(buffer));
                    assert!(ops.take(id).is_none() && ops.get(id).is_none());
                }
                _ => assert!(running.iter().all(|&(id, _)| ops.take(id).is_none())),
            }
            most_live = most_live.max(running.len() + done.len());
            assert_eq!(ops.outstanding(), running.len() + done.len());
            assert!(ops.table.len() <= 2 * most_live + 2);
        }
    }
}
