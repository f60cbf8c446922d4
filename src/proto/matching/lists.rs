//! Doubly linked lists of small numbers, with the links kept in an array.

use std::hash::Hash;

use hashbrown::{HashMap, hash_map::Entry};

/// The end of a list.
pub(super) const NONE: u32 = u32::MAX;

/// The first and last member of one list.
#[derive(Clone, Copy)]
pub(super) struct Ends {
    pub first: u32,
    last: u32,
}

impl Default for Ends {
    fn default() -> Self {
        Self { first: NONE, last: NONE }
    }
}

#[derive(Clone, Copy, Default)]
struct Node<T> {
    value: T,
    before: u32,
    after: u32,
}

/// The links of any number of lists that have no member in common, with a value for each member.
#[derive(Default)]
pub(super) struct Links<T = ()>(Vec<Node<T>>);

impl<T: Copy + Default> Links<T> {
    #[inline(always)]
    pub fn append(&mut self, list: &mut Ends, id: u32, value: T) {
        let before = std::mem::replace(&mut list.last, id);
        set(&mut self.0, id, Node { value, before, after: NONE });
        self.set_after(list, before, id);
    }

    #[inline(always)]
    pub fn unlink(&mut self, list: &mut Ends, id: u32) {
        let Node { before, after, .. } = self.0[id as usize];
        self.set_after(list, before, after);
        match after {
            NONE => list.last = before,
            _ => self.0[after as usize].before = before,
        }
    }

    #[inline(always)]
    fn set_after(&mut self, list: &mut Ends, id: u32, after: u32) {
        match id {
            NONE => list.first = after,
            _ => self.0[id as usize].after = after,
        }
    }

    /// The value of a member, or nothing for [`NONE`].
    #[inline(always)]
    pub fn get(&self, id: u32) -> Option<T> {
        self.0.get(id as usize).map(|node| node.value)
    }

    #[inline]
    pub fn after(&self, id: u32) -> u32 {
        self.0[id as usize].after
    }
}

/// Stores `value` at `id`, growing the table if it must.
#[inline(always)]
pub(super) fn set<T: Default>(table: &mut Vec<T>, id: u32, value: T) {
    #[cold]
    fn grow<T: Default>(table: &mut Vec<T>, id: usize) -> &mut T {
        table.resize_with(id + 1, T::default);
        &mut table[id]
    }
    let id = id as usize;
    *(if id < table.len() { &mut table[id] } else { grow(table, id) }) = value;
}

/// One list for each key. The hasher is seeded at random, since peers choose the tags.
pub(super) struct KeyedLists<K> {
    lists: HashMap<K, Ends>,
    links: Links,
}

impl<K> Default for KeyedLists<K> {
    fn default() -> Self {
        Self { lists: HashMap::new(), links: Links::default() }
    }
}

impl<K: Hash + Eq> KeyedLists<K> {
    #[inline]
    pub fn append(&mut self, key: K, id: u32) {
        self.links.append(self.lists.entry(key).or_default(), id, ());
    }

    #[inline]
    pub fn first(&self, key: K) -> Option<u32> {
        self.lists.get(&key).map(|list| list.first)
    }

    /// Takes `id` out of the list of `key`, where it must be.
    #[inline]
    pub fn remove(&mut self, key: K, id: u32) {
        if let Entry::Occupied(mut list) = self.lists.entry(key) {
            self.links.unlink(list.get_mut(), id);
            if list.get().first == NONE {
                list.remove();
            }
        }
    }
}
