//! A FIFO whose segment a third party rewrites between the calls of its two ends.

use std::{collections::VecDeque, fs::File, io::ErrorKind, os::unix::fs::FileExt};

use drainline::shm::{self, Consumer};
use drainline_sim::random::Choices;

use crate::take;

/// The segment is the consumer's count of released bytes, and from here the cells.
const CELLS_AT: usize = 128;
const CELL: usize = 32;
/// A record's stamp and word.
const HEAD: usize = 16;

/// Until the first rewrite the FIFO must behave as a queue. After it, each end must stay within the cells, and a
/// consumer must run out of records.
pub fn fifo(mut input: &[u8]) {
    let capacity = input.pick(&[512, 1024]);
    let (mut producer, segment) = shm::fifo(capacity).expect("a segment can be made");
    let mut consumer = Consumer::attach(&segment).expect("it can be attached");
    let segment = File::from(segment);
    let read = || {
        let mut bytes = vec![0; CELLS_AT + capacity];
        segment.read_exact_at(&mut bytes, 0).expect("the segment keeps its length");
        bytes
    };
    let (mut model, mut pops_since_write) = (Some(VecDeque::new()), 0);
    while input.goes_on() {
        match input.below(8) {
            0..=2 => {
                let word = u64::from_le_bytes(take(&mut input));
                // Bodies made of the word can spell a stamp.
                let length = input.below(producer.longest_body() + 1);
                let body: Vec<u8> = word.to_le_bytes().into_iter().cycle().take(length).collect();
                let (before, pushed) = (read(), producer.push(word, &body));
                assert_eq!(
                    read()[..CELLS_AT],
                    before[..CELLS_AT],
                    "the producer wrote outside the cells"
                );
                pops_since_write = 0;
                if let Some(model) = &mut model {
                    assert!(pushed || !model.is_empty(), "an empty FIFO has room");
                    model.extend(pushed.then_some((word, body)));
                }
            }
            3..=5 => {
                let popped = consumer.pop(|word, bytes| (word, bytes.to_vec()));
                match (&mut model, popped) {
                    (Some(model), popped) => assert_eq!(popped.ok(), Some(model.pop_front())),
                    (None, Ok(Some((word, body)))) => {
                        let (bytes, record) = (read(), [&word.to_le_bytes()[..], &body].concat());
                        let mut starts = (CELLS_AT..bytes.len()).step_by(CELL);
                        assert!(
                            starts.any(|cell| bytes[cell + HEAD / 2..].starts_with(&record)),
                            "a record left the ring"
                        );
                        pops_since_write += 1;
                        assert!(pops_since_write <= capacity / CELL, "a record was read twice");
                    }
                    (None, Ok(None)) => {}
                    (None, Err(error)) => assert_eq!(error.kind(), ErrorKind::InvalidData),
                }
            }
            choice => {
                let cell = CELLS_AT + CELL * input.below(capacity / CELL);
                let at = if choice == 6 { cell + input.below(CELL) } else { input.below(8) };
                let bytes: [u8; 8] = take(&mut input);
                let length = (1 + input.below(8)).min(CELLS_AT + capacity - at);
                segment.write_all_at(&bytes[..length], at as u64).expect("the segment is writable");
                (model, pops_since_write) = (None, 0);
            }
        }
    }
}
