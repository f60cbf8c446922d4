//! The address of each peer. It is most of what an idle peer costs, so it is held once, and shared with any transport
//! that [stows](super::Transport::stow) links.

use std::{cell::RefCell, rc::Rc};

use super::PeerIndex;

/// A handle on one engine's addresses. A peer's entry stands until its links have been released.
pub struct Addresses<A>(Rc<RefCell<Vec<A>>>);

impl<A> Addresses<A> {
    /// What `read` makes of the address of `peer`.
    pub fn with<T>(&self, peer: PeerIndex, read: impl FnOnce(&A) -> T) -> T {
        read(&self.0.borrow()[peer.0 as usize])
    }

    /// Enters a peer that has a place, or takes the next.
    pub(super) fn set(&self, peer: PeerIndex, address: A) {
        let addresses = &mut *self.0.borrow_mut();
        match addresses.get_mut(peer.0 as usize) {
            Some(place) => *place = address,
            None => addresses.push(address),
        }
    }
}

impl<A> Clone for Addresses<A> {
    fn clone(&self) -> Self {
        Self(Rc::clone(&self.0))
    }
}

impl<A> Default for Addresses<A> {
    fn default() -> Self {
        Self(Rc::default())
    }
}
