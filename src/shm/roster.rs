//! Which links a poll looks at.
//!
//! Every poll looks at the *hot* links, those that have brought something lately or are about to, and now and then at
//! one *cold* link in turn. So a poll costs the same however many peers are idle, and a sender needs no flag or fence to
//! wake a link.

use super::ring::Lookout;

/// How many polls go by for each look at a cold link, while some link is hot.
const POLLS_PER_COLD_LINK: u64 = 8;

#[derive(Clone, Copy)]
pub(super) enum Heat {
    Hot,
    Cold,
}

#[derive(Clone, Copy)]
struct Entry {
    lookout: Lookout,
    link: u32,
}

impl Entry {
    #[inline(always)]
    fn is_ready(&self) -> bool {
        // SAFETY: `Roster::add` was promised that the ring stays mapped while its link is here.
        unsafe { self.lookout.is_ready() }
    }
}

#[derive(Default)]
pub(super) struct Roster {
    hot: Vec<Entry>,
    cold: Vec<Entry>,
    next_cold: usize,
    polls: u64,
}

impl Roster {
    /// # Safety
    /// The link's ring must stay mapped until the link is removed or the roster cleared.
    pub unsafe fn add(&mut self, link: u32, lookout: Lookout, heat: Heat) {
        match heat {
            Heat::Hot => self.hot.push(Entry { lookout, link }),
            Heat::Cold => self.cold.push(Entry { lookout, link }),
        }
    }

    pub fn remove(&mut self, link: u32) {
        self.hot.retain(|entry| entry.link != link);
        self.cold.retain(|entry| entry.link != link);
    }

    pub fn clear(&mut self) {
        self.hot.clear();
        self.cold.clear();
    }

    /// Makes a link hot, if it is cold.
    #[cold]
    pub fn warm(&mut self, link: u32) {
        if let Some(place) = self.cold.iter().position(|entry| entry.link == link) {
            self.hot.push(self.cold.swap_remove(place));
        }
    }

    /// Makes hot every cold link that has a record.
    pub fn warm_all_ready(&mut self) {
        self.hot.extend(self.cold.extract_if(.., |entry| entry.is_ready()));
    }

    /// Makes the next cold link hot if it has a record.
    #[inline(always)]
    pub fn check_one_cold(&mut self) {
        if self.cold.is_empty() {
            return;
        }
        self.polls += 1;
        // A cold link's line is seldom near at hand, and waiting for it would delay a hot link's message.
        if !self.polls.is_multiple_of(POLLS_PER_COLD_LINK) && !self.hot.is_empty() {
            return;
        }
        self.next_cold = if self.next_cold + 1 < self.cold.len() { self.next_cold + 1 } else { 0 };
        if let Some(entry) = self.cold.get(self.next_cold).filter(|entry| entry.is_ready()) {
            self.warm(entry.link);
        }
    }

    /// The place of the first hot link, from `from` on, that has a record.
    #[inline(always)]
    pub fn next_ready(&self, from: usize) -> Option<usize> {
        (from..self.hot.len()).find(|&place| self.hot[place].is_ready())
    }

    #[inline(always)]
    pub fn hot_link(&self, place: usize) -> u32 {
        self.hot[place].link
    }

    pub fn hot_links(&self) -> impl Iterator<Item = u32> {
        self.hot.iter().map(|entry| entry.link)
    }

    /// # Safety
    /// `lookout` must be on the ring of the hot link at `place`, or on none.
    #[inline(always)]
    pub unsafe fn watch(&mut self, place: usize, lookout: Lookout) {
        self.hot[place].lookout = lookout;
    }
}
