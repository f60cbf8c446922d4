//! Which receive gets which message: order, masks, probing, claiming and cancelling.

use drainline::{Error, Selector};

use crate::{case, harness::*};

pub fn cases() -> Vec<Case> {
    vec![
        case!(messages_of_one_tag_match_in_the_order_sent_whatever_their_sizes),
        case!(receives_match_in_the_order_posted_whatever_their_masks),
        case!(a_receive_for_one_peer_passes_over_the_others).ranks(3).apart(),
        case!(deep_queues_match_in_any_order),
        case!(two_claimed_messages_are_not_mixed_when_received_out_of_order),
        case!(an_ordinary_receive_passes_over_a_claimed_message),
        case!(claims_hold_with_unequal_lengths_in_flight_from_two_senders).ranks(3),
        case!(receiving_a_claimed_rendezvous_leaves_the_next_message),
        case!(a_claim_or_handle_that_is_used_up_or_foreign_is_refused),
        case!(a_cancelled_receive_returns_its_buffer_and_takes_no_message),
        case!(a_loop_of_nothing_but_probes_sees_the_message).apart(),
        case!(a_root_answers_probing_ranks_at_every_size_and_all_close).ranks(4),
    ]
}

fn messages_of_one_tag_match_in_the_order_sent_whatever_their_sizes(world: &mut World) {
    let sizes =
        || (0..).zip([RENDEZVOUS, 0, SEVERAL_FRAMES, ONE_FRAME, 5000].into_iter().cycle().take(60));
    let sends = world.on(A, |w, to| {
        let send = |(seed, len)| match seed % 3 {
            0 => w.post_send(to[B], 7, pattern(seed, len)),
            1 => w.post_send(to[B], 7, w.pooled(seed, len)),
            _ => w.post_send_sync(to[B], 7, pattern(seed, len)),
        };
        sizes().map(send).collect::<Vec<_>>()
    });
    world.on(B, |w, to| {
        let selectors = [
            Selector::tag(7),
            Selector::ANY,
            Selector::masked(3, 3),
            Selector::tag(7).from_peer(to[A]),
        ];
        for ((seed, len), selector) in sizes().zip(selectors.into_iter().cycle()) {
            w.expect(selector, seed, len);
        }
    });
    world.on(A, |w, _| w.finish_sends(sends.unwrap()));
}

fn receives_match_in_the_order_posted_whatever_their_masks(world: &mut World) {
    const HIGH: u64 = 1 << 63;
    let receives = world.on(B, |w, to| {
        let selectors = [
            Selector::tag(HIGH | 1),
            Selector::masked(HIGH, HIGH).from_peer(to[A]),
            Selector::tag(2),
            Selector::ANY,
            Selector::tag(HIGH | 2),
            Selector::masked(0xff02, 0xf),
        ];
        selectors.map(|selector| w.post_recv(selector, Vec::with_capacity(8)))
    });
    world.on(A, |w, to| {
        for (seed, tag) in (0..).zip([HIGH | 2, HIGH | 2, HIGH | 2, 2, 2, HIGH | 1]) {
            w.send(to[B], tag, &pattern(seed, 8), LONG).unwrap();
        }
    });
    world.on(B, |w, _| {
        for (op, seed) in receives.unwrap().into_iter().zip([5, 0, 3, 1, 2, 4]) {
            check(&w.finish(op).buffer, seed, 8);
        }
    });
}

fn a_receive_for_one_peer_passes_over_the_others(world: &mut World) {
    world.on(A, |w, to| w.send(to[C], 1, &pattern(10, 8), LONG).unwrap());
    let receive = world.on(C, |w, to| {
        w.until(|w| w.probe(1).unwrap());
        w.post_recv(Selector::tag(1).from_peer(to[B]), Vec::with_capacity(8))
    });
    world.on(B, |w, to| w.send(to[C], 1, &pattern(11, 8), LONG).unwrap());
    world.on(C, |w, to| {
        check(&w.finish(receive.unwrap()).buffer, 11, 8);
        assert_eq!(w.expect(1, 10, 8).source, to[A]);
    });
}

fn deep_queues_match_in_any_order(world: &mut World) {
    const DEPTH: u64 = 20_000;
    let selector =
        |tag| if tag % 2 == 0 { Selector::tag(tag) } else { Selector::masked(tag, 0xffff) };
    let receives = world.on(B, |w, _| {
        (0..DEPTH)
            .rev()
            .map(|tag| w.post_recv(selector(tag), Vec::with_capacity(8)))
            .collect::<Vec<_>>()
    });
    for round in 0..2 {
        world.on(A, |w, to| {
            let sends = w.post_numbered(to[B], (0..DEPTH).map(|_| 8));
            w.finish_sends(sends);
        });
        world.on(B, |w, _| {
            for (position, tag) in (0..DEPTH).rev().enumerate() {
                match round {
                    0 => check(&w.finish(receives.as_ref().unwrap()[position]).buffer, tag, 8),
                    _ => assert_eq!(w.expect(selector(tag), tag, 8).tag, tag),
                }
            }
        });
    }
}

/// 20,000 integers, as in the report of two probed messages being mixed.
const INTEGERS: usize = 20_000 * 4;

fn two_claimed_messages_are_not_mixed_when_received_out_of_order(world: &mut World) {
    for len in [INTEGERS, SEVERAL_FRAMES] {
        let sends =
            world.on(A, |w, to| [1, 2].map(|seed| w.post_send(to[B], 5, pattern(seed, len))));
        world.on(B, |w, _| {
            let [first, second] = [(); 2].map(|()| w.until(|w| w.claim(5).unwrap()));
            assert_eq!(w.probe(5), Ok(None));
            w.expect(second, 2, len);
            w.expect(first, 1, len);
        });
        world.on(A, |w, _| w.finish_sends(sends.unwrap()));
    }
}

fn an_ordinary_receive_passes_over_a_claimed_message(world: &mut World) {
    for len in [INTEGERS, SEVERAL_FRAMES] {
        let sends =
            world.on(A, |w, to| [1, 2].map(|seed| w.post_send(to[B], 5, pattern(seed, len))));
        world.on(B, |w, _| {
            let first = w.until(|w| w.claim(5).unwrap());
            w.expect(5, 2, len);
            w.expect(first, 1, len);
        });
        world.on(A, |w, _| w.finish_sends(sends.unwrap()));
    }
}

fn claims_hold_with_unequal_lengths_in_flight_from_two_senders(world: &mut World) {
    // The length says which message it is. Together they are more than a link holds, and the senders stop
    // polling, so some are claimed with only their first frames here.
    let lengths = |sender: usize| (0..12).map(move |number| 30_000 + 9000 * number + sender);
    let sends = [A, B].map(|sender| {
        world.introduce(sender, C);
        world.set_polling(sender, false);
        world.on(sender, |w, to| {
            lengths(sender)
                .map(|len| w.post_send(to[C], 5, pattern(len as u64, len)))
                .collect::<Vec<_>>()
        })
    });
    let early = world.on(C, |w, _| {
        let mut claims = vec![w.until(|w| w.claim(5).unwrap())];
        claims.extend(std::iter::from_fn(|| w.claim(5).unwrap()));
        let post = |claim: drainline::Claim| {
            (claim.envelope().len, w.post_recv(claim, vec![0; claim.envelope().len]))
        };
        claims.into_iter().rev().map(post).collect::<Vec<_>>()
    });
    [A, B].into_iter().for_each(|sender| world.set_polling(sender, true));
    world.on(C, |w, _| {
        let early = early.unwrap();
        let late: Vec<_> = (early.len()..24).map(|_| w.until(|w| w.claim(5).unwrap())).collect();
        for claim in late.into_iter().rev() {
            w.expect(claim, claim.envelope().len as u64, claim.envelope().len);
        }
        early.into_iter().for_each(|(len, op)| check(&w.finish(op).buffer, len as u64, len));
    });
    for (sender, sends) in [A, B].into_iter().zip(sends) {
        world.on(sender, |w, _| w.finish_sends(sends.unwrap()));
    }
}

fn receiving_a_claimed_rendezvous_leaves_the_next_message(world: &mut World) {
    let sends = world.on(A, |w, to| {
        [(5, 1, RENDEZVOUS), (5, 2, ONE_FRAME), (6, 3, 0)]
            .map(|(tag, seed, len)| w.post_send(to[B], tag, pattern(seed, len)))
    });
    world.on(B, |w, _| {
        w.expect(6, 3, 0);
        let first = w.claim(5).unwrap().unwrap();
        w.expect(first, 1, RENDEZVOUS);
        assert_eq!(w.probe(5).unwrap().map(|envelope| envelope.len), Some(ONE_FRAME));
        w.expect(5, 2, ONE_FRAME);
    });
    world.on(A, |w, _| w.finish_sends(sends.unwrap()));
}

fn a_claim_or_handle_that_is_used_up_or_foreign_is_refused(world: &mut World) {
    let builder = world.builder.clone();
    world.on(A, |w, to| w.send(to[B], 1, &pattern(1, 8), LONG).unwrap());
    let used = world.on(B, |w, _| {
        let claim = w.until(|w| w.claim(1).unwrap());
        w.expect(claim, 1, 8);
        claim
    });
    world.on(A, |w, to| w.send(to[B], 1, &pattern(2, 8), LONG).unwrap());
    world.on(B, |w, _| {
        let fresh = w.until(|w| w.claim(1).unwrap());
        assert_eq!(w.recv(used.unwrap(), &mut [0; 8], LONG), Err(Error::StaleHandle));
        w.expect(fresh, 2, 8);

        let mut other = builder.build().unwrap();
        let foreign = other.connect(&other.address()).unwrap();
        assert_eq!(w.try_send(foreign, 1, &[]), Err(Error::StaleHandle));
        assert_eq!(w.probe(Selector::ANY.from_peer(foreign)), Err(Error::StaleHandle));
        assert_eq!(w.close(foreign, None), Err(Error::StaleHandle));
    });
}

fn a_cancelled_receive_returns_its_buffer_and_takes_no_message(world: &mut World) {
    let kept = world.on(B, |w, _| {
        let [first, second, third] = [16, 17, 18].map(|len| w.post_recv(1, vec![0; len]));
        for (op, capacity) in [(first, 16), (third, 18)] {
            assert!(w.cancel(op) && !w.cancel(op));
            let received = w.finish(op);
            assert_eq!(
                (received.result(), received.buffer.capacity()),
                (Err(Error::Cancelled), capacity)
            );
        }
        second
    });
    world.on(A, |w, to| [1, 2].map(|tag| w.send(to[B], tag, &pattern(tag, 8), LONG).unwrap()));
    world.on(B, |w, _| {
        w.expect(2, 2, 8);
        assert!(!w.cancel(kept.unwrap()), "it has matched");
        check(&w.finish(kept.unwrap()).buffer, 1, 8);
        assert_eq!(w.outstanding(), 0);
    });
}

/// The shape of MPICH's `probe_unexp`, the test that hung in the job that this library answers.
fn a_loop_of_nothing_but_probes_sees_the_message(world: &mut World) {
    world.set_polling(B, false);
    world.on(A, |w, to| w.post_numbered(to[B], [RENDEZVOUS]));
    world.on(B, |w, _| {
        let start = std::time::Instant::now();
        while w.probe(0).unwrap().is_none() {
            assert!(start.elapsed() < LONG);
        }
    });
}

fn a_root_answers_probing_ranks_at_every_size_and_all_close(world: &mut World) {
    const ROOT: usize = A;
    let rounds = scaled(5);
    for len in (0..=22).flat_map(|power| std::iter::repeat_n(1_usize << power, rounds)) {
        for rank in 1..4 {
            world.on(rank, |w, to| w.send(to[ROOT], 0, &[], LONG).unwrap());
            let reply = world.on(ROOT, |w, _| {
                let source = w.expect(0, 0, 0).source;
                w.post_send(source, 1, pattern(len as u64, len))
            });
            world.on(rank, |w, to| {
                let envelope = w.until(|w| w.probe(Selector::ANY).unwrap());
                assert_eq!((envelope.source, envelope.tag, envelope.len), (to[ROOT], 1, len));
                w.expect(Selector::tag(envelope.tag).from_peer(envelope.source), len as u64, len);
            });
            world.on(ROOT, |w, _| w.finish_sends(reply));
        }
    }
    world.all(|w, _| assert!(w.close_all(LONG).unwrap().delivered >= 23 * rounds as u64));
}
