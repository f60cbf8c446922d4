//! The short ways through the worker do what the long ways do. Both ends share this thread, over shared memory, so a
//! test decides how much has piled up in the ring when it is read.

use std::{collections::VecDeque, time::Duration};

use crate::{Claim, Completion, Error, OpId, Peer, Selector, TransportKind, Worker};

const TIMEOUT: Duration = Duration::from_secs(30);

struct Pair {
    sender: Worker,
    receiver: Worker,
    peer: Peer,
}

impl Pair {
    /// Linked, and with nothing in flight.
    fn new() -> Self {
        let settings = Worker::builder().transports([TransportKind::SharedMemory]);
        let (mut sender, receiver) = (settings.build().unwrap(), settings.build().unwrap());
        let peer = sender.connect(&receiver.address()).unwrap();
        let mut pair = Self { sender, receiver, peer };
        pair.arrive(0, &[]);
        assert_eq!(pair.receiver.recv(0, &mut [], TIMEOUT).map(|envelope| envelope.len), Ok(0));
        pair
    }

    fn until<T>(&mut self, mut condition: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = std::time::Instant::now();
        loop {
            if let Some(result) = condition(self) {
                return result;
            }
            assert!(start.elapsed() < TIMEOUT, "it never happened");
            self.sender.progress();
            self.receiver.progress();
        }
    }

    /// Sends a message, and waits until it is in the unexpected queue.
    fn arrive(&mut self, tag: u64, payload: &[u8]) {
        self.sender.try_send(self.peer, tag, payload).unwrap();
        self.until(|pair| pair.receiver.probe(tag).unwrap());
    }
}

fn payload(number: usize) -> Vec<u8> {
    let len = if number.is_multiple_of(23) { number % 3000 } else { number % 17 };
    (0..len).map(|at| (number + at) as u8).collect()
}

#[test]
fn bursts_of_short_messages_match_in_order_whichever_side_is_ahead() {
    for seed in 0..6 {
        let (mut pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(seed));
        let tags = 1 + seed % 3;
        // For each tag: the messages that no receive is known to be for, and the receives that no message is.
        let mut queues = vec![(VecDeque::new(), VecDeque::new()); tags as usize];
        let (mut sends, mut number, mut bytes) = (Vec::new(), 0, 0);
        for _ in 0..150 {
            let (synchronous_in_8, receives) = (random.u8(..3) * 4, random.bool());
            for _ in 0..random.usize(..300) {
                let tag = random.u64(..tags);
                let (messages, posted) = &mut queues[tag as usize];
                if receives {
                    let mut out = vec![0; 3000];
                    match random.bool().then(|| pair.receiver.recv_now(tag, &mut out)).flatten() {
                        Some(envelope) => posted.push_back(Err(out[..envelope.len].to_vec())),
                        None => posted.push_back(Ok(pair.receiver.post_recv(tag, out))),
                    }
                    continue;
                }
                number += 1;
                bytes += payload(number).len() as u64;
                messages.push_back(payload(number));
                sends.push(if random.u8(..8) < synchronous_in_8 {
                    pair.sender.post_send_sync(pair.peer, tag, payload(number))
                } else {
                    pair.sender.post_send(pair.peer, tag, payload(number))
                });
            }
            if random.bool() {
                pair.receiver.progress();
                pair.sender.progress();
            }
        }
        for (tag, (messages, mut posted)) in (0..).zip(queues) {
            for message in messages {
                let next = posted.pop_front();
                let got = match next
                    .unwrap_or_else(|| Ok(pair.receiver.post_recv(tag, vec![0; 3000])))
                {
                    Ok(receive) => pair.until(|pair| pair.receiver.test(receive)).buffer.to_vec(),
                    Err(at_once) => at_once,
                };
                assert_eq!(got, message, "seed {seed}");
            }
            assert!(posted.into_iter().all(|spare| pair.receiver.cancel(spare.unwrap())));
        }
        for send in sends {
            assert_eq!(pair.until(|pair| pair.sender.test(send)).result(), Ok(()));
        }
        let counters = pair.receiver.counters();
        assert_eq!(
            (counters.received_messages, counters.received_bytes),
            (number as u64 + 1, bytes)
        );
        assert_eq!((counters.unexpected_messages, counters.unexpected_bytes), (0, 0));
    }
}

#[test]
fn a_run_of_matches_completes_only_the_sends_that_matched() {
    let mut pair = Pair::new();
    let tag_of = |number: usize| u64::from(number == 300);
    let receives: Vec<_> = (0..600).map(|_| pair.receiver.post_recv(0, vec![0; 1])).collect();
    let sends: Vec<OpId> =
        (0..=600).map(|n| pair.sender.post_send_sync(pair.peer, tag_of(n), vec![1]).id()).collect();
    for receive in receives {
        pair.until(|pair| pair.receiver.test(receive));
    }
    for &send in sends.iter().filter(|&&send| send != sends[300]) {
        assert_eq!(pair.until(|pair| pair.sender.test(send)).error(), None);
    }
    assert!(pair.sender.test(sends[300]).is_none());
    assert!(pair.receiver.recv_now(1, &mut [0]).is_some());
    assert_eq!(pair.until(|pair| pair.sender.test(sends[300])).error(), None);
}

#[test]
fn a_message_that_recv_now_does_not_take_stays_as_it_was() {
    let mut pair = Pair::new();
    pair.arrive(7, b"hello");
    let mut out = [0; 5];
    assert_eq!(pair.receiver.recv_now(8, &mut out), None);
    assert_eq!(pair.receiver.recv_now(7, &mut out[..4]), None);
    assert_eq!(pair.receiver.recv_now(Selector::ANY.from_peer(pair.peer), &mut out), None);
    assert_eq!(out, [0; 5]);
    assert_eq!(pair.receiver.recv_now(7, &mut out).map(|it| (it.tag, it.len)), Some((7, 5)));
    assert_eq!((&out, pair.receiver.has_unexpected()), (b"hello", false));
}

#[test]
fn a_claim_is_good_once_though_its_record_is_used_again() {
    let mut pair = Pair::new();
    let is_stale = |pair: &mut Pair, claim: Claim| {
        pair.receiver.recv(claim, &mut [0; 8], TIMEOUT) == Err(Error::StaleHandle)
    };
    pair.arrive(7, b"one");
    let claim = pair.receiver.claim(7).unwrap().unwrap();
    assert!(pair.receiver.recv_now(claim, &mut [0; 8]).is_some());
    assert!(is_stale(&mut pair, claim));
    pair.arrive(7, b"two");
    assert!(is_stale(&mut pair, claim) && pair.receiver.has_unexpected());
}

#[test]
fn flush_now_says_no_while_a_payload_is_still_with_the_sender() {
    let mut pair = Pair::new();
    assert!(pair.sender.flush_now(pair.peer) && pair.sender.flush_all_now());
    let send = pair.sender.post_send(pair.peer, 7, vec![1; 1 << 20]);
    assert!(!pair.sender.flush_now(pair.peer) && !pair.sender.flush_all_now());
    pair.receiver.post_recv(7, vec![0; 1 << 20]);
    pair.until(|pair| pair.sender.test(send));
    assert!(pair.sender.flush_now(pair.peer) && pair.sender.flush_all_now());
}

#[test]
fn typed_collecting_leaves_failures_and_other_kinds_in_their_turn() {
    let mut pair = Pair::new();
    pair.arrive(1, b"too long");
    pair.arrive(2, b"fits");
    let worker = &mut pair.receiver;
    let (short, flush) = (worker.post_recv(1, vec![0; 4]), worker.post_flush_all());
    let fitting = worker.post_recv(2, vec![0; 4]);
    for op in [short.id(), flush.id()] {
        assert!(worker.next_received().is_none() && worker.next_sent().is_none());
        assert_eq!(worker.next_completion().as_ref().map(Completion::op), Some(op));
    }
    assert!(worker.has_completion() && worker.next_sent().is_none());
    assert_eq!(worker.next_received().map(|received| received.op), Some(fitting.id()));
    assert!(!worker.has_completion());
}
