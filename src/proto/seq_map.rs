//! A map for keys that arrive in increasing order and mostly leave in it too.
//!
//! It is a sorted queue in which a removed entry leaves a gap. Gaps at the front go at once, and the rest
//! when they outnumber the entries, so each operation is amortised O(log n) at worst, O(1) in order, and
//! allocates only to grow.

use std::collections::VecDeque;

pub(super) struct SeqMap<T> {
    entries: VecDeque<(u64, Option<T>)>,
    len: usize,
}

impl<T> Default for SeqMap<T> {
    fn default() -> Self {
        Self { entries: VecDeque::new(), len: 0 }
    }
}

impl<T> SeqMap<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds an entry whose key is above all earlier ones.
    #[inline]
    pub fn push(&mut self, key: u64, value: T) {
        debug_assert!(self.entries.back().is_none_or(|&(last, _)| last < key));
        self.entries.push_back((key, Some(value)));
        self.len += 1;
    }

    #[inline]
    pub fn first(&self) -> Option<(u64, &T)> {
        self.entries.front().and_then(|(key, value)| Some((*key, value.as_ref()?)))
    }

    /// The lowest key that is at least `key`, for walking a map that changes on the way.
    pub fn key_from(&self, key: u64) -> Option<u64> {
        let start = self.entries.partition_point(|&(entry, _)| entry < key);
        self.entries.range(start..).find(|(_, value)| value.is_some()).map(|&(key, _)| key)
    }

    #[inline]
    pub fn get(&self, key: u64) -> Option<&T> {
        self.entries[self.position(key)?].1.as_ref()
    }

    #[inline]
    pub fn get_mut(&mut self, key: u64) -> Option<&mut T> {
        let position = self.position(key)?;
        self.entries[position].1.as_mut()
    }

    #[inline]
    pub fn remove(&mut self, key: u64) -> Option<T> {
        let position = self.position(key)?;
        let value = self.entries[position].1.take()?;
        self.len -= 1;
        self.close_gaps();
        Some(value)
    }

    /// Removes the first entry if it has `key` and `read` makes something of it, which is the quickest way out.
    #[inline(always)]
    pub fn take_first<R>(&mut self, key: u64, read: impl FnOnce(&T) -> Option<R>) -> Option<R> {
        let result =
            self.first().filter(|&(first, _)| first == key).and_then(|(_, it)| read(it))?;
        self.entries.pop_front();
        self.len -= 1;
        if self.entries.len() != self.len {
            self.close_gaps();
        }
        Some(result)
    }

    /// As [`remove`](Self::remove), without the cost of moving the value out.
    #[inline]
    pub fn discard(&mut self, key: u64) {
        if let Some(entry) = self
            .position(key)
            .map(|position| &mut self.entries[position].1)
            .filter(|entry| entry.is_some())
        {
            *entry = None;
            self.len -= 1;
            self.close_gaps();
        }
    }

    #[inline]
    fn close_gaps(&mut self) {
        while self.entries.front().is_some_and(|(_, value)| value.is_none()) {
            self.entries.pop_front();
        }
        if self.entries.len() > 2 * self.len + 8 {
            self.entries.retain(|(_, value)| value.is_some());
        }
    }

    #[inline]
    fn position(&self, key: u64) -> Option<usize> {
        let if_dense = usize::try_from(key.checked_sub(self.entries.front()?.0)?).ok()?;
        match self.entries.get(if_dense) {
            Some(&(found, _)) if found == key => Some(if_dense),
            _ => self.entries.binary_search_by_key(&key, |&(entry, _)| entry).ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn it_behaves_as_an_ordered_map_and_its_gaps_stay_bounded() {
        let mut random = fastrand::Rng::with_seed(2);
        let (mut map, mut model, mut next) = (SeqMap::default(), BTreeMap::new(), 0);
        for step in 0..20_000 {
            let key = next - random.u64(..=next.min(40));
            if random.u8(..4) == 0 {
                next += random.u64(1..3);
                map.push(next, step);
                model.insert(next, step);
            } else if let Some(first) = model.first_entry().filter(|_| random.u8(..8) == 0) {
                assert_eq!(map.take_first(first.key() + 1, |&value| Some(value)), None);
                assert_eq!(
                    map.take_first(*first.key(), |&value| Some(value)),
                    Some(first.remove())
                );
            } else {
                assert_eq!(map.remove(key), model.remove(&key));
            }
            assert_eq!(map.first(), model.first_key_value().map(|(key, value)| (*key, value)));
            assert_eq!(map.key_from(key), model.range(key..).next().map(|(key, _)| *key));
            assert!(map.entries.len() <= 2 * model.len() + 8);
        }
    }
}
