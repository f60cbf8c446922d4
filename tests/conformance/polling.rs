//! Collecting with `poll`, which can hand a receive over as its message arrives, without queueing it.

use std::{collections::VecDeque, time::Instant};

use drainline::{Completion, Error, Received, Selector, TransportKind, Worker};

use crate::{case, harness::*};

pub fn cases() -> Vec<Case> {
    // On `ud` a flush needs its peer to poll, so messages cannot be left waiting.
    let takes_unpolled =
        |row: &Row| !matches!(row.transport, TransportKind::Ud | TransportKind::Loopback);
    vec![
        case!(a_stream_of_short_messages_completes_its_receives_in_order_at_any_depth).apart(),
        case!(a_conversation_of_short_messages_is_all_delivered).apart(),
        case!(a_poll_gives_each_kind_of_receive_its_own_ending),
        case!(a_message_that_is_waiting_overtakes_no_completion).only(takes_unpolled),
        case!(messages_that_keep_coming_hold_up_no_other_work).only(takes_unpolled),
        case!(a_message_that_comes_while_arming_is_found_by_the_next_poll).apart(),
    ]
}

/// The next completion, with no call on the worker but `poll`.
#[track_caller]
fn next(worker: &mut Worker) -> Completion {
    let start = Instant::now();
    loop {
        if let Some(completion) = worker.poll() {
            return completion;
        }
        assert!(start.elapsed() < LONG, "nothing has completed");
        std::thread::yield_now();
    }
}

#[track_caller]
fn next_received(worker: &mut Worker) -> Received {
    next(worker).into_received().expect("only receives are posted")
}

/// Every length up to past the last that has a way of its own, with a longer one now and then.
fn length_of(number: u64) -> usize {
    if number % 97 == 96 { 3000 } else { number as usize % 71 }
}

fn send_numbered(worker: &mut Worker, to: drainline::Peer, number: u64) {
    worker.send(to, number, &pattern(number, length_of(number)), LONG).unwrap();
}

#[track_caller]
fn check_numbered(received: &Received, from: drainline::Peer, number: u64) {
    let envelope = received.result().unwrap();
    assert_eq!((envelope.source, envelope.tag, envelope.len), (from, number, length_of(number)));
    check(&received.buffer, number, envelope.len);
}

fn a_stream_of_short_messages_completes_its_receives_in_order_at_any_depth(world: &mut World) {
    // Several times the credit, and the requests that a queue holds.
    const EACH: u64 = 500;
    let rank = world.rank;
    for depth in [1, 3, 200] {
        world.all(|w, to| {
            if rank == A {
                (0..EACH).for_each(|number| send_numbered(w, to[B], number));
                return;
            }
            let post = |w: &mut Worker| w.post_recv(Selector::ANY, Vec::with_capacity(3000));
            let mut posted: VecDeque<_> = (0..depth).map(|_| post(w)).collect();
            for number in 0..EACH {
                let (received, op) = (next_received(w), posted.pop_front().unwrap());
                check_numbered(&received, to[A], number);
                if number + depth < EACH {
                    posted.push_back(post(w));
                }
                assert_eq!(received.op, op.id());
                assert!(!w.cancel(op), "its name is stale, though its place is taken");
            }
            assert_eq!(w.outstanding(), 0);
        });
    }
    world.on(B, |w, to| {
        let bytes: usize = (0..EACH).map(length_of).sum();
        let counters = w.peer_counters(to[A]).unwrap();
        assert_eq!(
            (counters.received_messages, counters.received_bytes),
            (3 * EACH, 3 * bytes as u64)
        );
    });
    world.on(A, |w, to| assert_eq!(w.close(to[B], LONG).unwrap().delivered, 3 * EACH));
}

fn a_conversation_of_short_messages_is_all_delivered(world: &mut World) {
    let (rounds, rank) = (scaled(1000) as u64, world.rank);
    world.all(|w, to| {
        for number in 0..rounds {
            w.post_recv(Selector::tag(number).from_peer(to[1 - rank]), Vec::with_capacity(3000));
            if rank == A {
                send_numbered(w, to[B], number);
            }
            check_numbered(&next_received(w), to[1 - rank], number);
            if rank == B {
                send_numbered(w, to[A], number);
            }
        }
    });
    for closer in [A, B] {
        world.on(closer, |w, to| {
            assert_eq!(w.close(to[1 - closer], LONG).unwrap().delivered, rounds)
        });
    }
}

fn a_poll_gives_each_kind_of_receive_its_own_ending(world: &mut World) {
    world.introduce(A, B);
    world.set_polling(B, world.transport == TransportKind::Loopback);
    let ops = world.on(B, |w, _| {
        [
            w.post_recv(0, Vec::with_capacity(4)).id(),
            w.post_recv_loan(1, 8).id(),
            w.post_recv(3, Vec::with_capacity(8)).id(),
            w.post_recv(2, Vec::with_capacity(8)).id(),
        ]
    });
    world.on(A, |w, to| (0..4).for_each(|tag| w.send(to[B], tag, &pattern(tag, 8), LONG).unwrap()));
    world.on(B, |w, _| {
        let [short, loan, passed_over, out_of_turn] = ops.unwrap();
        let received = next_received(w);
        assert!(matches!(received.result(), Err(Error::Truncated { capacity: 4, .. })));
        assert_eq!((received.op, &received.buffer[..]), (short, &pattern(0, 8)[..4]));
        let loaned = next(w).into_loaned().unwrap();
        assert_eq!((loaned.op, loaned.loan.to_vec()), (loan, pattern(1, 8)));
        for (tag, op) in [(2, out_of_turn), (3, passed_over)] {
            let received = next_received(w);
            assert_eq!((received.op, received.result().unwrap().tag), (op, tag));
            check(&received.buffer, tag, 8);
        }
    });
}

/// Leaves `count` messages from A, each with tag 1, where B has yet to poll for them.
fn leave_waiting(world: &mut World, count: usize) {
    world.introduce(A, B);
    // A first message to itself would have it poll.
    world.on(B, |w, to| {
        w.try_send(to[B], 0, &[]).unwrap();
        w.expect(0, 0, 0);
    });
    world.set_polling(B, false);
    world.on(A, |w, to| {
        (0..count).for_each(|_| w.send(to[B], 1, &[0; 8], LONG).unwrap());
        w.flush(to[B], LONG).unwrap();
    });
}

fn a_message_that_is_waiting_overtakes_no_completion(world: &mut World) {
    const ROUNDS: usize = 40;
    leave_waiting(world, ROUNDS);
    world.on(B, |w, to| {
        for _ in 0..ROUNDS {
            let ops = [(); 2].map(|()| w.post_recv(1, Vec::with_capacity(8)).id());
            w.try_send(to[B], 1, &[0; 8]).unwrap();
            assert_eq!([(); 2].map(|()| next_received(w).op), ops);
        }
    });
}

fn messages_that_keep_coming_hold_up_no_other_work(world: &mut World) {
    const WAITING: usize = 60;
    leave_waiting(world, WAITING);
    world.on(B, |w, to| {
        // Taking this in leaves its payload to be fetched, and completes nothing.
        let own = w.post_recv(2, Vec::with_capacity(RENDEZVOUS)).id();
        (0..WAITING).for_each(|_| _ = w.post_recv(1, Vec::with_capacity(8)));
        w.post_send(to[B], 2, pattern(2, RENDEZVOUS));
        let first = next(w);
        let mut completed =
            std::iter::once(first).chain(std::iter::from_fn(|| w.next_completion()));
        assert!(completed.any(|completion| completion.op() == own), "the poll left work undone");
    });
}

fn a_message_that_comes_while_arming_is_found_by_the_next_poll(world: &mut World) {
    let (count, rank) = (scaled(3000) as u64, world.rank);
    world.all(|w, to| {
        for number in 0..count {
            if rank == A {
                send_numbered(w, to[B], number);
                std::thread::yield_now();
                continue;
            }
            w.post_recv(Selector::ANY, Vec::with_capacity(3000));
            let start = Instant::now();
            while w.arm().unwrap() {
                assert!(start.elapsed() < LONG, "message {number} never came");
            }
            check_numbered(&next_received(w), to[A], number);
        }
    });
}
