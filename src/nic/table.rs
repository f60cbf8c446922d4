//! All of a worker's links, found by number, by worker or by token.
//!
//! An idle DC link is *stowed*: it keeps only its tokens and counts, and its address is the protocol's copy. Indexing the
//! table unpacks it, so the rest of the transport sees only whole links.

use std::{
    cell::OnceCell,
    hash::BuildHasher,
    ops::{Index, IndexMut},
};

use hashbrown::{DefaultHashBuilder, HashTable};
use slab::Slab;

use super::{
    dc::DcEnd,
    lane::Tally,
    link::{Carrier, Link, State},
};
use crate::{
    Address,
    proto::{Addresses, PeerIndex, dci::Numbering, handshake::Tokens, notices::Proof},
};

/// A worker has at most one link of each kind to another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Connected,
    Dc,
}

#[derive(Clone, Copy, Default)]
struct Stowed {
    tokens: Tokens,
    numbering: Numbering,
    /// All of these are delivered.
    pushed: u64,
    standing_at: u32,
    peer: u32,
    retries: u32,
    opened: bool,
    introduced: bool,
    echo_due: bool,
}

impl Stowed {
    /// The short form of a DC link that has nothing under way.
    fn of(link: &Link) -> Option<Self> {
        let Link {
            state: State::Up,
            watched: false,
            carrier: Carrier::Dc(end),
            peer: Some(peer),
            ..
        } = link
        else {
            return None;
        };
        let DcEnd {
            seat: None,
            numbering,
            introduced,
            proof,
            read_due: false,
            echo_due,
            answers: 0,
            unsent,
        } = end
        else {
            return None;
        };
        let is_quiet = unsent.is_empty()
            && link.transfers.as_ref().is_none_or(|transfers| transfers.is_empty());
        Some(Self {
            tokens: link.tokens,
            numbering: *numbering,
            pushed: link.tally.pushed,
            standing_at: proof.standing_if_settled(link.tally.pushed).filter(|_| is_quiet)?,
            peer: peer.0,
            retries: link.retries,
            opened: link.opened,
            introduced: *introduced,
            echo_due: *echo_due,
        })
    }

    fn unpack(self, addresses: &Addresses<Address>) -> Link {
        let Self {
            tokens,
            numbering,
            pushed,
            standing_at,
            peer,
            retries,
            opened,
            introduced,
            echo_due,
        } = self;
        let end = DcEnd {
            numbering,
            introduced,
            echo_due,
            proof: Proof::settled(pushed, standing_at),
            ..DcEnd::default()
        };
        Link {
            opened,
            peer: Some(PeerIndex(peer)),
            tally: Tally { pushed, arrived: pushed },
            retries,
            ..Link::new(
                addresses.with(PeerIndex(peer), |address| *address),
                tokens,
                Carrier::Dc(end),
            )
        }
    }
}

/// Each link's two forms.
#[derive(Default)]
struct Places {
    /// Empty for a link that is stowed, and where there is none.
    whole: Vec<OnceCell<Box<Link>>>,
    /// While a link is whole, only the token that it is listed by means anything here.
    stowed: Slab<Stowed>,
    addresses: Addresses<Address>,
}

impl Places {
    #[inline(always)]
    fn token(&self, index: u32) -> u64 {
        self.stowed[index as usize].tokens.theirs
    }

    /// The worker and the kind of a link that is not down.
    fn name(&self, index: u32) -> (u64, Kind) {
        match self.whole[index as usize].get().map(Box::as_ref) {
            Some(Link { address, carrier: Carrier::Connected(_), .. }) => {
                (address.id(), Kind::Connected)
            }
            Some(Link { address, .. }) => (address.id(), Kind::Dc),
            None => (
                self.addresses.with(PeerIndex(self.stowed[index as usize].peer), Address::id),
                Kind::Dc,
            ),
        }
    }
}

#[derive(Default)]
pub(super) struct Table {
    places: Places,
    /// The links that are not down.
    by_worker: HashTable<u32>,
    /// The DC links among those whose peer has introduced itself.
    by_token: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl Table {
    /// The number that the next link will have.
    pub fn next_index(&self) -> usize {
        self.places.stowed.vacant_key()
    }

    /// Enters a link to a worker which has no other of this kind.
    pub fn insert(&mut self, link: Link) -> usize {
        let Places { whole, stowed, .. } = &mut self.places;
        let index = stowed.insert(Stowed::default());
        whole.resize_with(whole.len().max(index + 1), OnceCell::new);
        whole[index] = Box::new(link).into();
        let hash = |&index: &u32| self.hasher.hash_one(self.places.name(index).0);
        self.by_worker.insert_unique(hash(&(index as u32)), index as u32, hash);
        index
    }

    /// Gives a DC link its peer's token, by which it can be found from now on.
    pub fn set_token(&mut self, index: usize, token: u64) {
        self[index].tokens.theirs = token;
        self.places.stowed[index].tokens.theirs = token;
        let hash = |&index: &u32| self.hasher.hash_one(self.places.token(index));
        self.by_token.insert_unique(hash(&(index as u32)), index as u32, hash);
    }

    /// Leaves a link that is going down to be found by its number alone.
    pub fn unlist(&mut self, index: usize) {
        let Link { address, tokens, .. } = self[index];
        for (list, key) in
            [(&mut self.by_worker, address.id()), (&mut self.by_token, tokens.theirs)]
        {
            if let Ok(entry) =
                list.find_entry(self.hasher.hash_one(key), |&listed| listed as usize == index)
            {
                entry.remove();
            }
        }
    }

    /// Forgets a link that is down.
    pub fn remove(&mut self, index: usize) {
        self.places.whole[index].take();
        self.places.stowed.remove(index);
    }

    pub fn find(&self, worker: &Address, kind: Kind) -> Option<usize> {
        let is_it = |&index: &u32| self.places.name(index) == (worker.id(), kind);
        self.by_worker.find(self.hasher.hash_one(worker.id()), is_it).map(|&index| index as usize)
    }

    #[inline(always)]
    pub fn find_token(&self, token: u64) -> Option<usize> {
        let is_it = |&index: &u32| self.places.token(index) == token;
        self.by_token.find(self.hasher.hash_one(token), is_it).map(|&index| index as usize)
    }

    /// The links that are not down.
    pub fn listed(&self) -> Vec<usize> {
        self.by_worker.iter().map(|&index| index as usize).collect()
    }

    pub fn lists_any(&self) -> bool {
        !self.by_worker.is_empty()
    }

    /// Link `index`, if there is one and it is not stowed.
    #[inline(always)]
    pub fn whole(&mut self, index: usize) -> Option<&mut Link> {
        Some(self.places.whole.get_mut(index)?.get_mut()?)
    }

    /// The links that are not stowed.
    pub fn all_whole(&mut self) -> impl Iterator<Item = (usize, &mut Link)> {
        let places = self.places.whole.iter_mut().enumerate();
        places.filter_map(|(index, place)| Some((index, &mut **place.get_mut()?)))
    }

    /// What `read` makes of link `index`, which it leaves stowed.
    pub fn peek<T>(&self, index: usize, read: impl FnOnce(&Link) -> T) -> T {
        let Places { whole, stowed, addresses } = &self.places;
        match whole[index].get() {
            Some(link) => read(link),
            None => read(&stowed[index].unpack(addresses)),
        }
    }

    /// Stows a DC link whose peer is in `addresses`, unless it has something under way.
    pub fn stow(&mut self, index: usize, addresses: &Addresses<Address>) -> bool {
        let Some(stowed) = Stowed::of(&self[index]) else { return false };
        self.places.addresses = addresses.clone();
        self.places.stowed[index] = stowed;
        self.places.whole[index].take();
        true
    }
}

impl Index<usize> for Table {
    type Output = Link;

    #[inline(always)]
    fn index(&self, index: usize) -> &Link {
        let Places { whole, stowed, addresses } = &self.places;
        whole[index].get_or_init(|| Box::new(stowed[index].unpack(addresses)))
    }
}

impl IndexMut<usize> for Table {
    #[inline(always)]
    fn index_mut(&mut self, index: usize) -> &mut Link {
        let Places { whole, stowed, addresses } = &mut self.places;
        let place = &mut whole[index];
        place.get_or_init(|| Box::new(stowed[index].unpack(addresses)));
        place.get_mut().expect("it has been unpacked")
    }
}
