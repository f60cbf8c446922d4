//! Payloads of every size arrive intact, in every kind of memory.

use drainline::{Buffer, Completion, Error, Selector, TransportKind};

use crate::{ALLOCATOR, case, harness::*};

pub fn cases() -> Vec<Case> {
    vec![
        case!(every_size_arrives_whether_or_not_its_receive_is_posted_first),
        case!(every_kind_of_memory_can_be_sent_into_every_other),
        case!(blocking_calls_carry_every_size).apart(),
        case!(a_blocking_call_that_times_out_midway_loses_nothing).apart(),
        case!(a_short_buffer_gets_the_beginning_and_later_messages_are_unharmed),
        case!(a_synchronous_send_completes_only_once_matched),
        case!(a_stranger_is_known_by_its_message_and_can_be_answered).apart(),
        case!(two_sides_that_begin_at_once_see_one_peer_each).apart(),
        case!(operations_whose_handles_are_dropped_keep_their_buffers_until_polled),
        case!(steady_traffic_allocates_nothing),
        case!(a_message_beyond_four_gibibytes_arrives = beyond_four_gibibytes).on_shared_memory(),
        case!(long_a_message_beyond_four_gibibytes_arrives = beyond_four_gibibytes)
            .only(|row| row.transport != TransportKind::SharedMemory),
    ]
}

/// Each power of two up to 1 MiB, with its neighbours, and the sizes around a header's worth below it.
fn sizes() -> impl Iterator<Item = usize> + Clone {
    (0..=20).flat_map(|power| {
        [17, 16, 8, 1, 0]
            .map(|less| (1_usize << power).saturating_sub(less))
            .into_iter()
            .chain([(1 << power) + 1])
    })
}

fn every_size_arrives_whether_or_not_its_receive_is_posted_first(world: &mut World) {
    let receives = world.on(B, |w, _| {
        sizes().map(|len| w.post_recv(Selector::ANY, vec![0; len])).collect::<Vec<_>>()
    });
    let sends = world.on(A, |w, to| w.post_numbered(to[B], sizes()));
    world.on(B, |w, to| {
        for ((number, len), op) in (0..).zip(sizes()).zip(receives.unwrap()) {
            let received = w.finish(op);
            let envelope = received.result().unwrap();
            assert_eq!((envelope.source, envelope.tag, envelope.len), (to[A], number, len));
            check(&received.buffer, number, len);
        }
    });
    world.on(A, |w, _| w.finish_sends(sends.unwrap()));

    let sends = world.on(A, |w, to| w.post_numbered(to[B], sizes()));
    world.on(B, |w, to| {
        w.until(|w| w.probe(sizes().count() as u64 - 1).unwrap());
        w.expect_numbered(to[A], sizes());
        assert_eq!(w.counters().unexpected_bytes, 0);
    });
    world.on(A, |w, _| w.finish_sends(sends.unwrap()));
}

fn every_kind_of_memory_can_be_sent_into_every_other(world: &mut World) {
    for len in [0, ONE_FRAME, 5000, SEVERAL_FRAMES, RENDEZVOUS] {
        for (from, into) in (0..4).flat_map(|from| (0..3).map(move |into| (from, into))) {
            let seed = from * 3 + into;
            let mut foreign = pattern(seed, len);
            let send = world.on(A, |w, to| match from {
                0 => Some(w.post_send(to[B], seed, pattern(seed, len))),
                1 => Some(w.post_send(to[B], seed, w.pooled(seed, len))),
                2 => {
                    let start = std::ptr::NonNull::from(foreign.as_mut_slice()).cast();
                    // SAFETY: `foreign` is left alone until the send has completed.
                    Some(w.post_send(to[B], seed, unsafe { Buffer::from_raw_parts(start, len) }))
                }
                _ => w.until(|w| w.try_send(to[B], seed, &foreign).ok().map(|()| None)),
            });
            world.on(B, |w, _| {
                let bytes = if into == 2 {
                    let op = w.post_recv_loan(seed, len);
                    let loaned = w.finish(op);
                    loaned.result().map(|_| loaned.loan.to_vec())
                } else {
                    let op = w.post_recv(
                        seed,
                        if into == 0 {
                            Vec::with_capacity(len).into()
                        } else {
                            w.alloc(len).unwrap()
                        },
                    );
                    let received = w.finish(op);
                    received.result().map(|_| received.buffer.into_vec())
                };
                check(&bytes.unwrap(), seed, len);
            });
            world.on(A, |w, _| {
                if let Some(sent) = send.unwrap().map(|op| w.finish(op)) {
                    sent.result().unwrap();
                    check(&sent.buffer, seed, len);
                }
            });
        }
    }
}

fn blocking_calls_carry_every_size(world: &mut World) {
    let rank = world.rank;
    world.all(|w, to| {
        for (number, len) in (0..).zip(sizes()) {
            let mut bytes = vec![0; len];
            if rank == A {
                w.send(to[B], number, &pattern(number, len), LONG).unwrap();
            }
            w.recv(number, &mut bytes, LONG).unwrap();
            check(&bytes, number, len);
            if rank == B {
                w.send_sync(to[A], number, &bytes, LONG).unwrap();
            }
        }
    });
}

fn a_blocking_call_that_times_out_midway_loses_nothing(world: &mut World) {
    world.introduce(A, B);
    world.set_polling(A, false);
    world.on(B, |w, _| assert_eq!(w.recv(1, &mut [0; 8], SHORT), Err(Error::TimedOut)));
    let send = world.on(A, |w, to| {
        let mut bytes = pattern(1, RENDEZVOUS);
        let Err(Error::Unfinished(op)) = w.send(to[B], 1, &bytes, SHORT) else {
            panic!("nothing is receiving")
        };
        bytes.fill(0);
        op
    });
    let receive = world.on(B, |w, _| {
        w.until(|w| w.probe(1).unwrap());
        let Err(Error::Unfinished(op)) = w.recv(1, &mut vec![0; RENDEZVOUS], SHORT) else {
            panic!("nothing is sending")
        };
        op
    });
    // A send that has completed is not yet delivered, and on `ud` its sender has to repeat what is lost.
    world.set_polling(A, true);
    world.on(A, |w, _| assert_eq!(w.wait(send.unwrap(), LONG).unwrap().error(), None));
    world.on(B, |w, _| {
        let Some(Completion::Received(received)) = w.wait(receive.unwrap(), LONG) else {
            panic!("the receive goes on")
        };
        received.result().unwrap();
        check(&received.buffer, 1, RENDEZVOUS);
    });
}

fn a_short_buffer_gets_the_beginning_and_later_messages_are_unharmed(world: &mut World) {
    for len in [ONE_FRAME, SEVERAL_FRAMES, RENDEZVOUS] {
        for (capacity, pooled, as_loan) in [
            (0, false, false),
            (len - 1, false, false),
            (9, true, false),
            (9, true, true),
            (9, false, true),
        ] {
            let sends = world.on(A, |w, to| {
                let payload = if pooled { w.pooled(1, len) } else { pattern(1, len).into() };
                [w.post_send(to[B], 1, payload), w.post_send(to[B], 1, pattern(2, len))]
            });
            world.on(B, |w, _| {
                let (result, kept) = if as_loan {
                    let op = w.post_recv_loan(1, capacity);
                    let loaned = w.finish(op);
                    (loaned.result(), loaned.loan.to_vec())
                } else {
                    let op = w.post_recv(1, vec![0; capacity]);
                    let received = w.finish(op);
                    (received.result(), received.buffer.into_vec())
                };
                assert!(
                    matches!(result, Err(Error::Truncated { envelope, .. }) if envelope.len == len),
                    "{result:?}"
                );
                check(&kept, 1, capacity);
                w.expect(1, 2, len);
            });
            world.on(A, |w, _| w.finish_sends(sends.unwrap()));
        }
    }
}

fn a_synchronous_send_completes_only_once_matched(world: &mut World) {
    for len in [0, ONE_FRAME, SEVERAL_FRAMES, RENDEZVOUS] {
        let send = world.on(A, |w, to| {
            let op = w.post_send_sync(to[B], 1, pattern(1, len));
            w.flush(to[B], LONG).unwrap();
            op
        });
        let claim = world.on(B, |w, _| w.until(|w| w.claim(1).unwrap()));
        world.on(A, |w, _| {
            assert!(
                w.wait(send.unwrap(), SHORT).is_none(),
                "delivered and claimed is not yet matched"
            )
        });
        world.on(B, |w, _| w.expect(claim.unwrap(), 1, len));
        world.on(A, |w, _| w.finish_sends(send));
    }
}

fn a_stranger_is_known_by_its_message_and_can_be_answered(world: &mut World) {
    let (builder, server, rank, transport) =
        (world.builder.clone(), world.address(B), world.rank, world.transport);
    world.all(|w, to| {
        if rank == A {
            let mut stranger = builder.build().unwrap();
            let peer = stranger.connect(&server).unwrap();
            stranger.send(peer, 1, stranger.address().as_bytes(), LONG).unwrap();
            assert_eq!(stranger.expect(2, 2, RENDEZVOUS).source, peer);
        } else {
            let mut claimed = [0; drainline::Address::LEN];
            let source = w.recv(1, &mut claimed, LONG).unwrap().source;
            assert!(!to.contains(&source));
            assert_eq!(w.peer_address(source).unwrap().as_bytes(), claimed);
            w.send(source, 2, &pattern(2, RENDEZVOUS), LONG).unwrap();
            assert_eq!(w.transport_to(source).unwrap().unwrap().transport, transport);
        }
    });
}

fn two_sides_that_begin_at_once_see_one_peer_each(world: &mut World) {
    let other = 1 - world.rank;
    [A, B].into_iter().for_each(|rank| world.set_polling(rank, false));
    let sends = world.all(|w, to| w.post_numbered(to[other], [ONE_FRAME, RENDEZVOUS]));
    // On `ud` the first to finish may still have to repeat a datagram.
    [A, B].into_iter().for_each(|rank| world.set_polling(rank, true));
    world.all(|w, to| {
        w.expect_numbered(to[other], [ONE_FRAME, RENDEZVOUS]);
        w.finish_sends(sends);
        assert_eq!(w.peers().len(), 2, "itself and the other");
    });
}

fn operations_whose_handles_are_dropped_keep_their_buffers_until_polled(world: &mut World) {
    world.on(B, |w, _| {
        w.post_recv(1, w.alloc(RENDEZVOUS).unwrap());
        std::mem::forget(w.alloc(RENDEZVOUS).unwrap());
    });
    world.on(A, |w, to| w.post_send(to[B], 1, w.pooled(1, RENDEZVOUS)));
    world.on(B, |w, _| {
        let other = w.pooled(2, RENDEZVOUS);
        let received = w.until(|w| {
            if let Some(Completion::Received(received)) = w.poll() { Some(received) } else { None }
        });
        check(&received.buffer, 1, RENDEZVOUS);
        check(&other, 2, RENDEZVOUS);
    });
}

fn steady_traffic_allocates_nothing(world: &mut World) {
    // More than a window of credit, so that grants are among the traffic.
    // On `ud` each round is hundreds of packets.
    let rounds = if world.transport == TransportKind::Ud { 50 } else { scaled(700) };
    let other = if world.transport == TransportKind::Loopback { A } else { 1 - world.rank };
    world.all(|w, to| {
        let kinds = [
            (8, false),
            (2000, false),
            (SEVERAL_FRAMES, false),
            (8, true),
            (SEVERAL_FRAMES, true),
            (200_000, true),
        ];
        let make =
            |(len, pooled)| if pooled { w.alloc(len).unwrap() } else { Buffer::from(vec![0; len]) };
        let mut buffers = kinds.map(|kind| [make(kind), make(kind)]);
        let mut exchange = |w: &mut drainline::Worker| {
            let before = ALLOCATOR.stats();
            for round in 0..rounds {
                w.until(|w| w.try_send(to[other], 1, &[0; 8]).ok());
                for [outgoing, incoming] in &mut buffers {
                    let send = w.post_send(to[other], 2, std::mem::take(outgoing));
                    if round % 2 == 0 {
                        w.until(|w| w.probe(2).unwrap());
                    }
                    let receive = w.post_recv(2, std::mem::take(incoming));
                    (*incoming, *outgoing) = (w.finish(receive).buffer, w.finish(send).buffer);
                }
                w.recv(1, &mut [0; 8], LONG).unwrap();
            }
            let change = ALLOCATOR.stats() - before;
            change.allocations + change.reallocations
        };
        // A queue may still grow when the two sides first fall into some rhythm, but only so often.
        let allocations: [usize; 5] = std::array::from_fn(|_| exchange(w));
        assert!(
            allocations.contains(&0),
            "allocations in each {} messages: {allocations:?}",
            rounds * 7
        );
    });
}

fn beyond_four_gibibytes(world: &mut World) {
    const LEN: usize = (4 << 30) + 12_345;
    let send = world.on(A, |w, to| w.post_send(to[B], 1, pattern(1, LEN)));
    world.on(B, |w, _| {
        // On `ud` it can be four million packets, and the software adapter takes a trap for each.
        let receive = w.post_recv(1, Vec::with_capacity(LEN + 1));
        let received = w.wait(receive, 10 * LONG).expect("the receive completes");
        assert_eq!(received.result().unwrap().len, LEN);
        check(&received.buffer, 1, LEN);
    });
    world.on(A, |w, _| w.finish_sends(send));
}
