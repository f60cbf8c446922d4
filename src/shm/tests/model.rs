//! The ring's own source under loom, over memory that loom watches.
//!
//! The user's word stands for a record's contents: loom fails a read or write of it that is not ordered after the
//! other side's. Each scenario is also run with one ordering weakened, and must then fail.

#[allow(dead_code, unused_imports, reason = "the scenarios use part of it")]
#[expect(clippy::duplicate_mod, reason = "this copy is built on the stand-in for `cells`")]
#[path = "../ring/mod.rs"]
mod ring;

use std::{cell::Cell, rc::Rc, sync::atomic::Ordering};

use loom::thread;
use ring::{CELL, Nap, News, Ring, RingConsumer, RingProducer, Signal};

const CAPACITY: usize = 512;

/// Which of the orderings is made relaxed.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Weaken {
    Nothing,
    StampStore,
    StampLoad,
    SignalStore,
    SignalLoad,
    /// The one of the thread that the scenario spawns, or of the other.
    Fence {
        spawned: bool,
    },
}

thread_local! {
    /// Loom runs all its threads on this one.
    static WEAKEN: Cell<Weaken> = const { Cell::new(Weaken::Nothing) };
}

loom::thread_local! {
    static IS_SPAWNED: Cell<bool> = Cell::new(false);
}

mod cells {
    use super::*;

    #[derive(Default)]
    pub struct AtomicU64 {
        value: loom::sync::atomic::AtomicU64,
        is_stamp: bool,
    }

    impl AtomicU64 {
        fn ordering(&self, asked: Ordering, [of_stamp, of_signal]: [Weaken; 2]) -> Ordering {
            if WEAKEN.get() == if self.is_stamp { of_stamp } else { of_signal } {
                Ordering::Relaxed
            } else {
                asked
            }
        }

        pub fn load(&self, ordering: Ordering) -> u64 {
            self.value.load(self.ordering(ordering, [Weaken::StampLoad, Weaken::SignalLoad]))
        }

        pub fn swap(&self, value: u64, ordering: Ordering) -> u64 {
            self.value.swap(value, ordering)
        }

        pub fn store(&self, value: u64, ordering: Ordering) {
            self.value
                .store(value, self.ordering(ordering, [Weaken::StampStore, Weaken::SignalStore]));
        }
    }

    pub fn fence(ordering: Ordering) {
        if WEAKEN.get() != (Weaken::Fence { spawned: IS_SPAWNED.with(Cell::get) }) {
            loom::sync::atomic::fence(ordering);
        }
    }

    pub struct Head {
        pub stamp: AtomicU64,
        word: loom::cell::Cell<u64>,
    }

    impl Head {
        pub fn new() -> Self {
            Self {
                stamp: AtomicU64 { is_stamp: true, ..AtomicU64::default() },
                word: loom::cell::Cell::new(0),
            }
        }

        pub fn word(&self) -> u64 {
            self.word.get()
        }

        pub fn set_word(&self, word: u64) {
            self.word.set(word);
        }
    }

    #[derive(Clone, Copy)]
    pub struct Cells(pub *const Shared);

    impl Cells {
        pub fn capacity(&self) -> usize {
            CAPACITY
        }

        pub fn offset(&self, position: u64) -> usize {
            position as usize % CAPACITY / CELL * CELL
        }

        pub fn address(&self, position: u64) -> *mut u8 {
            self.shared().bodies.as_ptr().cast::<u8>().wrapping_add(self.offset(position))
        }

        pub fn head(&self, position: u64) -> &Head {
            &self.shared().heads[self.offset(position) / CELL]
        }

        fn shared(&self) -> &Shared {
            // SAFETY: a scenario holds the memory until its threads have ended.
            unsafe { &*self.0 }
        }
    }
}

#[repr(C)]
pub struct Shared {
    released: Signal,
    closed: Signal,
    nap: Nap,
    bodies: Cell<[u8; CAPACITY]>,
    heads: [cells::Head; CAPACITY / CELL],
}

/// Whether `scenario` holds in every execution.
fn holds(weaken: Weaken, scenario: fn(Rc<Shared>, RingProducer, RingConsumer)) -> bool {
    let check = move || {
        WEAKEN.set(weaken);
        loom::model(move || {
            let heads = std::array::from_fn(|_| cells::Head::new());
            let shared = Rc::new(Shared {
                released: Signal::default(),
                closed: Signal::default(),
                nap: Nap::default(),
                bodies: Cell::new([0; _]),
                heads,
            });
            // SAFETY: the scenario is given the memory to hold.
            let ring = unsafe { Ring::new(cells::Cells(Rc::as_ptr(&shared)), &shared.released) };
            scenario(shared, RingProducer::new(ring, 0), RingConsumer::new(ring, 0));
        });
    };
    std::thread::spawn(check).join().is_ok()
}

fn push(producer: &mut RingProducer, word: u64) -> bool {
    producer.push(1, word, [][..].into())
}

fn pop(consumer: &mut RingConsumer) -> Option<u64> {
    let word = consumer.peek().unwrap()?.word;
    consumer.advance(0);
    Some(word)
}

#[track_caller]
fn needs(orderings: [Weaken; 2], scenario: fn(Rc<Shared>, RingProducer, RingConsumer)) {
    assert!(holds(Weaken::Nothing, scenario));
    for weaken in orderings {
        assert!(!holds(weaken, scenario), "it holds even with {weaken:?} relaxed");
    }
}

#[test]
fn a_record_is_whole_once_its_stamp_is_seen() {
    needs([Weaken::StampStore, Weaken::StampLoad], |_shared, mut producer, mut consumer| {
        let writer =
            thread::spawn(move || assert!(push(&mut producer, 7) && push(&mut producer, 8)));
        let mut seen = Vec::from_iter(pop(&mut consumer));
        seen.extend(consumer.peek_short(1).map(|record| record.word));
        assert!([7, 8].starts_with(&seen));
        writer.join().unwrap();
    });
}

#[test]
fn a_cell_is_reused_only_after_the_consumer_has_finished_with_it() {
    needs([Weaken::SignalStore, Weaken::SignalLoad], |_shared, mut producer, mut consumer| {
        while push(&mut producer, 1) {}
        let reader = thread::spawn(move || {
            (0..3).for_each(|_| assert_eq!(pop(&mut consumer), Some(1)));
            consumer.release();
        });
        while push(&mut producer, 2) {}
        reader.join().unwrap();
    });
}

#[test]
fn a_close_is_never_seen_without_the_last_record() {
    needs([Weaken::SignalStore, Weaken::SignalLoad], |shared, mut producer, mut consumer| {
        let closer = Rc::clone(&shared);
        let writer = thread::spawn(move || {
            assert!(push(&mut producer, 7));
            closer.closed.set(1);
        });
        if shared.closed.get() == 1 {
            assert_eq!(pop(&mut consumer), Some(7));
        }
        writer.join().unwrap();
    });
}

const FENCES: [Weaken; 2] = [Weaken::Fence { spawned: true }, Weaken::Fence { spawned: false }];

/// Runs `act` against a side that goes to sleep for `news` unless `finds` it, and checks that the two do not miss each other.
fn race_with_sleep(
    shared: &Rc<Shared>,
    news: News,
    act: impl FnOnce() + 'static,
    finds: impl FnOnce() -> bool,
) {
    shared.nap.end();
    let other = Rc::clone(shared);
    let waking = thread::spawn(move || {
        IS_SPAWNED.with(|is_spawned| is_spawned.set(true));
        act();
        other.nap.is_possible() && other.nap.claim(news)
    });
    shared.nap.begin(news);
    Nap::settle();
    let found = finds();
    assert!(waking.join().unwrap() || found, "it sleeps through the news");
}

#[test]
fn a_consumer_never_sleeps_through_a_record() {
    needs(FENCES, |shared, mut producer, consumer| {
        race_with_sleep(
            &shared,
            News::Record,
            move || assert!(push(&mut producer, 7)),
            || !consumer.is_empty(),
        );
    });
}

#[test]
fn a_producer_never_sleeps_through_freed_room() {
    needs(FENCES, |shared, mut producer, mut consumer| {
        while push(&mut producer, 1) {}
        let free_room = move || {
            pop(&mut consumer);
            consumer.release();
        };
        race_with_sleep(&shared, News::Room, free_room, || push(&mut producer, 2));
    });
}
