//! What shared memory promises beyond the other transports.

use std::iter::repeat_n;

use drainline::{Cause, Direction, Error, Selector};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

use crate::{case, closing::shortfall, harness::*};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(a_close_delivers_everything_to_a_peer_that_has_never_polled),
        case!(repeated_flushes_to_a_peer_that_comes_and_goes_keep_their_order),
        case!(what_is_handed_over_beyond_the_envelope_limit_waits_outside_the_receiver)
            .settings(|builder| builder.unexpected_messages(100)),
        case!(answers_reach_a_sender_that_polls_only_after_the_receiver_has_stopped),
        case!(a_loan_is_the_senders_memory_and_holds_its_send),
        case!(a_loan_outlives_both_workers_and_is_not_reused),
        case!(the_report_on_a_killed_peer_counts_what_it_had_read),
        case!(a_flush_needs_no_more_of_a_reader_that_took_exactly_what_filled_the_ring)
            .settings(|builder| builder.handover_limit(0)),
        case!(a_link_that_has_gone_cold_is_heard_again).ranks(3),
        case!(a_receiver_out_of_descriptors_takes_the_link_once_it_has_some),
        case!(a_refused_allocation_leaves_the_arena_fit_to_map),
        case!(a_departed_senders_messages_are_read_at_each_poll),
    ];
    cases.map(Case::on_shared_memory).to_vec()
}

fn a_close_delivers_everything_to_a_peer_that_has_never_polled(world: &mut World) {
    let sizes = || {
        (0..10_000)
            .map(|number| if number % 1000 == 500 { 4 << 20 } else { number % 300 })
            .chain([SEVERAL_FRAMES; 100])
    };
    let builder = world.builder.clone();
    let mut receiver = world.on(B, |_, _| builder.build().unwrap());
    let words = receiver.as_ref().map(|receiver| receiver.address().as_bytes().to_vec());
    world.on(B, |w, to| w.send(to[A], 1, &words.unwrap(), LONG).unwrap());
    world.on(A, |w, _| {
        let mut address = [0; drainline::Address::LEN];
        w.recv(1, &mut address, LONG).unwrap();
        let peer = w.connect(&drainline::Address::from_bytes(&address).unwrap()).unwrap();
        let sends = w.post_numbered(peer, sizes());
        assert_eq!(w.close(peer, None).unwrap().delivered, 10_100);
        w.finish_sends(sends);
    });
    world.exit(A);
    world.on(B, |_, _| {
        let receiver = receiver.as_mut().unwrap();
        let peer = receiver.until(|w| w.probe(Selector::ANY).unwrap()).source;
        receiver.expect_numbered(peer, sizes());
        assert_eq!(receiver.expect_end(peer), Error::PeerClosed(peer));
    });
}

fn repeated_flushes_to_a_peer_that_comes_and_goes_keep_their_order(world: &mut World) {
    let mut random = fastrand::Rng::with_seed(5);
    let (mut sizes, mut received) = (Vec::new(), 0);
    world.set_polling(B, false);
    for _ in 0..60 {
        let first = sizes.len();
        let largest = [16, 2000, 200_000][random.usize(..3)];
        sizes.extend(
            (0..random.usize(1..=4_000_000 / largest).min(1500)).map(|_| random.usize(..largest)),
        );
        world.on(A, |w, to| {
            let sends: Vec<_> = (first..sizes.len())
                .map(|at| w.post_send(to[B], 1, pattern(at as u64, sizes[at])))
                .collect();
            w.flush(to[B], LONG).unwrap();
            w.finish_sends(sends);
        });
        let until = random.usize(received..=sizes.len());
        world.on(B, |w, _| {
            (received..until).for_each(|at| assert_eq!(w.expect(1, at as u64, sizes[at]).tag, 1))
        });
        received = until;
    }
}

fn what_is_handed_over_beyond_the_envelope_limit_waits_outside_the_receiver(world: &mut World) {
    world.on(A, |w, to| {
        w.post_numbered(to[B], repeat_n(ONE_FRAME, 30_000));
        assert_eq!(w.close(to[B], LONG).unwrap().delivered, 30_000);
    });
    world.exit(A);
    world.on(B, |w, to| {
        assert_eq!(w.recv(u64::MAX, &mut [], SHORT), Err(Error::TimedOut));
        assert!(w.status(to[A]).unwrap().unreceived <= 100 + 4096);
        w.expect_numbered(to[A], repeat_n(ONE_FRAME, 30_000));
    });
}

fn answers_reach_a_sender_that_polls_only_after_the_receiver_has_stopped(world: &mut World) {
    const COUNT: u64 = 3000;
    [A, B].into_iter().for_each(|rank| world.set_polling(rank, false));
    for _ in 0..4 {
        let sends = world.on(A, |w, to| {
            let sends: Vec<_> =
                (0..COUNT).map(|tag| w.post_send_sync(to[B], tag, pattern(tag, 8))).collect();
            w.flush(to[B], LONG).unwrap();
            sends
        });
        world.on(B, |w, to| w.expect_numbered(to[A], repeat_n(8, COUNT as usize)));
        world.on(A, |w, _| w.finish_sends(sends.unwrap()));
        // Housekeeping on both sides takes the replies back to their own ring.
        for rank in [A, B] {
            world.on(rank, |w, _| assert!(w.wait_any(SHORT).is_none()));
        }
    }
}

fn a_loan_is_the_senders_memory_and_holds_its_send(world: &mut World) {
    let send = world.on(A, |w, to| w.post_send(to[B], 1, w.pooled(1, RENDEZVOUS)));
    let loan = world.on(B, |w, _| {
        let op = w.post_recv_loan(1, usize::MAX);
        w.finish(op).loan
    });
    world.on(A, |w, _| assert!(w.wait(send.unwrap(), SHORT).is_none()));
    world.on(B, |_, _| {
        let loan = loan.unwrap();
        assert!(loan.is_in_place());
        // SAFETY: the sender is this script, which does not write to it.
        check(unsafe { loan.as_slice() }, 1, RENDEZVOUS);
    });
    world.on(A, |w, _| w.finish_sends(send));
}

fn a_loan_outlives_both_workers_and_is_not_reused(world: &mut World) {
    let builder = world.builder.clone();
    world.on(A, |_, _| {
        let [mut sender, mut receiver] = [(); 2].map(|()| builder.build().unwrap());
        let peer = sender.connect(&receiver.address()).unwrap();
        let send = sender.post_send(peer, 1, sender.pooled(1, RENDEZVOUS));
        let op = receiver.post_recv_loan(1, RENDEZVOUS);
        let loan = receiver.finish(op).loan;
        drop(receiver);
        sender.finish(send).buffer.fill(0);
        sender.until(|w| {
            matches!(w.status(peer).unwrap().sending, Direction::Ended(Cause::Closed)).then_some(())
        });
        drop([2, 3, 4].map(|seed| sender.pooled(seed, RENDEZVOUS)));
        drop(sender);
        check(&loan.to_vec(), 1, RENDEZVOUS);
    });
}

fn the_report_on_a_killed_peer_counts_what_it_had_read(world: &mut World) {
    world.set_polling(A, false);
    world.on(A, |w, to| w.post_numbered(to[B], [8; 5]));
    world.on(B, |w, to| w.expect_numbered(to[A], [8; 5]));
    world.set_polling(B, false);
    world.on(A, |w, to| w.post_numbered(to[B], [8; 3]));
    world.kill(B);
    world.on(A, |w, to| {
        let (report, cause) = shortfall(w.close(to[B], LONG));
        assert_eq!(
            (report.delivered, report.undelivered, report.unknown, cause),
            (5, 3, 0, Cause::Died)
        );
    });
}

fn a_flush_needs_no_more_of_a_reader_that_took_exactly_what_filled_the_ring(world: &mut World) {
    world.introduce(A, B);
    [A, B].into_iter().for_each(|rank| world.set_polling(rank, false));
    let count = world.on(A, |w, to| {
        let is_full = |&tag: &u64| {
            let send = w.post_send(to[B], tag, pattern(tag, 8));
            w.cancel(send)
        };
        (0..).find(is_full).unwrap()
    });
    let count = world.share(A, count);
    world.on(B, |w, to| w.expect_numbered(to[A], repeat_n(8, count as usize)));
    world.on(A, |w, to| w.flush(to[B], LONG).unwrap());
}

fn a_link_that_has_gone_cold_is_heard_again(world: &mut World) {
    for round in 0..3 {
        for sender in [A, B] {
            world.on(sender, |w, to| w.send(to[C], round, &pattern(round, 8), LONG).unwrap());
            world.on(C, |w, to| {
                assert_eq!(w.expect(round, round, 8).source, to[sender]);
                assert_eq!(w.recv(Selector::ANY, &mut [], SHORT), Err(Error::TimedOut));
            });
        }
    }
}

fn a_receiver_out_of_descriptors_takes_the_link_once_it_has_some(world: &mut World) {
    world.set_polling(B, false);
    world.on(B, |w, to| w.try_send(to[A], 2, &[]).unwrap());
    world.on(A, |w, to| w.send(to[B], 1, &pattern(1, 8), LONG).unwrap());
    world.exit(A);
    world.on(B, |w, to| {
        setrlimit(Resource::Nofile, Rlimit { current: Some(64), ..getrlimit(Resource::Nofile) })
            .unwrap();
        w.descriptor().unwrap();
        let mut hoard: Vec<_> =
            std::iter::from_fn(|| rustix::io::dup(std::io::stdin()).ok()).collect();
        // The socket to the departed peer gives back one of the three that its link needs.
        for _ in 0..2 {
            assert_eq!(
                w.recv(Selector::tag(1).from_peer(to[A]), &mut [0; 8], SHORT),
                Err(Error::TimedOut)
            );
            let stays_asleep = |_| {
                w.arm().unwrap() && {
                    let source = PollFd::from_borrowed_fd(w.descriptor().unwrap(), PollFlags::IN);
                    poll(&mut [source], Some(&Default::default())) == Ok(0)
                }
            };
            assert!((0..100).any(stays_asleep));
            hoard.pop();
        }
        assert_eq!(w.expect(1, 1, 8).source, to[A]);
    });
}

fn a_refused_allocation_leaves_the_arena_fit_to_map(world: &mut World) {
    let sends = world.on(A, |w, to| {
        let _first = w.alloc(8).unwrap();
        assert!((40..50).all(|power| w.alloc(1 << power).is_err()));
        w.post_numbered(to[B], [SEVERAL_FRAMES])
    });
    world.on(B, |w, to| w.expect_numbered(to[A], [SEVERAL_FRAMES]));
    world.on(A, |w, _| w.finish_sends(sends.unwrap()));
}

fn a_departed_senders_messages_are_read_at_each_poll(world: &mut World) {
    world.introduce(A, B);
    world.set_polling(B, false);
    world.on(A, |w, to| {
        w.post_numbered(to[B], repeat_n(8, 20_000));
        assert!(w.close(to[B], LONG).is_ok());
    });
    world.exit(A);
    world.on(B, |w, _| {
        for tag in 0..20_000 {
            let op = w.post_recv(tag, Vec::with_capacity(8));
            assert!((0..if tag == 0 { usize::MAX } else { 8 }).any(|_| w.test(op).is_some()));
        }
    });
}
