//! The ring on real memory, with both ends in one thread.

use std::{
    collections::VecDeque,
    ptr::NonNull,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use crate::shm::{
    cells::Cells,
    ring::{Ring, RingConsumer, RingProducer, Signal},
};

const CAPACITY: usize = 1024;

/// The ring lies between guards, which nothing may write.
#[repr(C)]
struct Shared {
    released: Signal,
    words: [[AtomicU64; CAPACITY / 8]; 3],
}

/// Both ends of a ring that has already carried `carried` bytes.
fn ends(carried: u64) -> (&'static Shared, RingProducer, RingConsumer) {
    let words = [const { [const { AtomicU64::new(0) }; _] }; _];
    let shared: &Shared = Box::leak(Box::new(Shared { released: Signal::default(), words }));
    shared.released.set(carried);
    // SAFETY: the memory is leaked, aligned, and mutable through its atomics.
    let ring = unsafe {
        Ring::new(Cells::new(NonNull::from(&shared.words[1]).cast(), CAPACITY), &shared.released)
    };
    (shared, RingProducer::new(ring, carried), RingConsumer::new(ring, carried))
}

fn pop(consumer: &mut RingConsumer) -> Option<(u64, Vec<u8>)> {
    let short = consumer.peek_short(1).map(|record| (record.word, record.body.to_vec()));
    let (word, body) =
        consumer.peek().unwrap().map(|record| (record.word, record.body.to_vec()))?;
    assert!(short.is_none_or(|short| short == (word, body.clone())));
    consumer.advance(body.len());
    consumer.release_lazily();
    Some((word, body))
}

#[test]
fn old_bodies_that_spell_the_next_laps_stamps_are_never_taken_for_records() {
    for carried in [0, (1 << 32) - 4096] {
        let mut random = fastrand::Rng::with_seed(3);
        let (_, mut producer, mut consumer) = ends(carried);
        let mut model = VecDeque::new();
        for word in 0..50_000 {
            if random.bool() {
                assert_eq!(pop(&mut consumer), model.pop_front());
                continue;
            }
            let length = random.usize(..=if word % 8 == 0 { producer.longest_body() } else { 17 });
            if !producer.make_room(length) {
                assert!(!model.is_empty(), "an empty ring has room for any record");
                continue;
            }
            let next_lap = producer.position() + CAPACITY as u64 + 16;
            let body: Vec<u8> = (0..)
                .flat_map(|at| ((next_lap + 8 * at) << 32 | 1).to_ne_bytes())
                .take(length)
                .collect();
            assert!(producer.push_quickly(1, word, body.as_slice().into()));
            model.push_back((word, body));
        }
    }
}

#[test]
fn a_full_ring_takes_one_last_record_and_loses_nothing() {
    for length in [0, 40, 100] {
        let (_, mut producer, mut consumer) = ends(0);
        let pushed = (0..)
            .take_while(|&word| producer.push(1, word, vec![0xff; length].as_slice().into()))
            .count() as u64;
        producer.push_last(2, pushed);
        assert!(!producer.push_quickly(1, 0, [][..].into()));
        let words: Vec<u64> =
            std::iter::from_fn(|| pop(&mut consumer)).map(|(word, _)| word).collect();
        assert_eq!(words, (0..=pushed).collect::<Vec<_>>());
    }
}

#[test]
fn a_producer_that_is_billions_of_bytes_ahead_of_its_last_look_still_sees_a_full_ring() {
    let (shared, mut producer, _) = ends(5 << 30);
    shared.released.set(1 << 30);
    assert!(!producer.push(1, 0, [][..].into()));
}

#[test]
fn both_ends_stay_within_a_ring_that_is_scribbled_on() {
    let mut random = fastrand::Rng::with_seed(4);
    let (shared, mut producer, mut consumer) = ends(0);
    let [before, ring, after] = &shared.words;
    let (bounds, mut refused) = (ring.as_ptr_range(), 0);
    for _ in 0..50_000 {
        shared.released.set(random.u64(..) >> random.u32(..64));
        producer.push(1, u64::MAX, vec![0xff; random.usize(..300)].as_slice().into());
        let stamp = consumer.position() << 32 | u64::from(random.u32(..) >> random.u32(8..24));
        ring[consumer.position() as usize % CAPACITY / 8].store(stamp, Relaxed);
        match consumer
            .peek()
            .map(|record| record.map(|record| (record.body.as_ptr(), record.body.len())))
        {
            Ok(Some((start, length))) => {
                assert!(
                    start >= bounds.start.cast() && start.wrapping_add(length) <= bounds.end.cast()
                );
                consumer.advance(length);
            }
            Ok(None) => {}
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 0 && before.iter().chain(after).all(|word| word.load(Relaxed) == 0));
}
