//! The book of loans: views of peers' memory that the caller holds.

use std::{
    cell::{Cell, RefCell},
    rc::Rc,
};

use slab::Slab;

use super::{Mapping, Memory};
use crate::Waker;

/// Which message a loan is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Ticket {
    /// The link's place in its transport.
    pub link: u32,
    /// Tells the link from others that have had that place.
    pub incarnation: u64,
    pub sequence: u64,
}

/// Keeps the memory under each loan mapped, and collects the tickets of dropped ones for the next poll.
#[derive(Default)]
pub(crate) struct Lender {
    loans: RefCell<Slab<(Ticket, Rc<Mapping>)>>,
    returned: RefCell<Vec<Ticket>>,
    has_returns: Cell<bool>,
    /// The worker is asleep, and would not otherwise pass a return on.
    sleeper: Cell<Option<Waker>>,
}

impl Lender {
    /// A loan of the `len` bytes at `offset` in `mapping`, if they lie within it.
    pub(crate) fn lend(
        self: &Rc<Self>,
        mapping: &Rc<Mapping>,
        offset: u64,
        len: usize,
        ticket: Ticket,
    ) -> Option<Memory> {
        let bytes = mapping.bytes(offset, len)?;
        let loan = self.loans.borrow_mut().insert((ticket, Rc::clone(mapping)));
        // SAFETY: the entry just made keeps the bytes mapped until the loan is taken back.
        Some(unsafe { Memory::lent(bytes, Rc::clone(self), loan as u32) })
    }

    pub(super) fn take_back(&self, loan: u32) {
        let (ticket, _) = self.loans.borrow_mut().remove(loan as usize);
        self.returned.borrow_mut().push(ticket);
        self.has_returns.set(true);
        if let Some(sleeper) = self.sleeper.take() {
            sleeper.stir();
        }
    }

    pub(crate) fn wake_on_return(&self, sleeper: Option<Waker>) {
        self.sleeper.set(sleeper);
    }

    #[inline(always)]
    pub(crate) fn has_returns(&self) -> bool {
        self.has_returns.get()
    }

    /// Passes on the ticket of each loan dropped since the last call.
    pub(crate) fn collect_returns(&self, each: impl FnMut(Ticket)) {
        self.has_returns.set(false);
        self.returned.borrow_mut().drain(..).for_each(each);
    }

    /// Whether the caller still holds a loan from this incarnation of a link.
    pub(crate) fn has_loans_from(&self, incarnation: u64) -> bool {
        self.loans.borrow().iter().any(|(_, (ticket, _))| ticket.incarnation == incarnation)
    }
}
