//! What only the adapter's transports have to get right.

use std::{
    iter::repeat_n,
    ptr::{self, NonNull},
    time::Duration,
};

use drainline::{
    Buffer, Direction, Error, Selector,
    TransportKind::{DcX, Rc, RcX, SharedMemory, Ud},
    Worker,
    verbs::Retries,
};

use rustix::{
    mm::{MapFlags, ProtFlags, mmap_anonymous},
    process::{Resource, Rlimit, geteuid, getrlimit, setrlimit},
};

use crate::{
    case,
    closing::{count_intact, shortfall},
    harness::*,
};

pub fn cases() -> Vec<Case> {
    let on_nic = |row: &Row| row.nic.is_some() || is_device(row);
    // An aborted receive uses up a buffer, which would spoil an exact count of them. On `ud` a buffer delivers nothing.
    let faultless = |row: &Row| {
        row.transport != Ud && row.nic.as_ref().is_some_and(|nic| nic.faults.is_empty())
    };
    let on_rc = |row: &Row| row.transport == RcX;
    let mut mixed = case!(one_worker_mixes_shared_memory_connections_and_dc)
        .ranks(4)
        .only(on_rc)
        .settings(|builder| builder.transports([SharedMemory, RcX, DcX]).dc_threshold(1));
    mixed.host_of = |rank| rank.saturating_sub(1) as u8;
    vec![
        mixed,
        case!(two_that_call_at_once_make_one_connection)
            .ranks(3)
            .only(on_rc)
            .settings(|builder| builder.transports([RcX, DcX]).dc_threshold(2)),
        case!(sixteen_talk_through_two_initiators_while_one_is_killed)
            .ranks(16)
            .rounds(2)
            .only(|row| row.transport == DcX)
            .settings(|builder| builder.dc_initiators(2).receive_buffers(31)),
        case!(peers_with_no_receive_posted_delay_nobody_and_lose_nothing)
            .ranks(4)
            .only(|row| row.nic.is_some())
            .settings(|builder| builder.dc_initiators(1).receive_buffers(7).ud_timeout(LONG)),
        case!(peers_with_no_receive_posted_delay_nobody_and_lose_nothing)
            .ranks(4)
            .only(is_device)
            .settings(|builder| builder.receive_buffers(7).ud_timeout(LONG).retries(SELDOM)),
        case!(a_close_counts_as_delivered_exactly_what_found_a_receive_posted)
            .only(faultless)
            .settings(|builder| builder.receive_buffers(15)),
        case!(replies_are_not_counted_as_delivered_messages)
            .only(|row| row.transport != Ud && row.nic.is_some())
            .settings(|builder| builder.receive_buffers(15)),
        case!(a_close_waits_for_an_answer_that_found_no_receive_posted)
            .only(|row| {
                row.transport == DcX && row.nic.as_ref().is_some_and(|nic| nic.faults.is_empty())
            })
            .settings(|builder| builder.receive_buffers(7)),
        case!(memory_that_is_mapped_again_sends_its_new_bytes).only(on_nic),
        case!(a_locked_memory_limit_costs_only_what_it_must).only(is_limited),
        case!(a_worker_that_runs_out_of_locked_memory_at_any_step_leaves_nothing).only(is_limited),
        case!(a_whole_window_is_delivered_to_a_peer_that_does_not_poll)
            .only(|row| row.transport != Ud && (row.nic.is_some() || is_device(row))),
        case!(a_flush_waits_for_the_peer_to_poll_and_one_that_never_does_counts_as_dead)
            .only(|row| row.transport == Ud),
        case!(order_holds_past_the_wrap_of_every_ring_counter)
            .only(|row| row.name.ends_with("_ib")),
        case!(clients_that_leave_in_mid_stream_take_no_receive_buffer_with_them)
            .only(faultless)
            .settings(|builder| builder.receive_buffers(7).close_timeout(Duration::ZERO)),
    ]
}

fn is_device(row: &Row) -> bool {
    row.name.ends_with("_device")
}

/// Only a real kernel counts locked memory, and not for root.
fn is_limited(row: &Row) -> bool {
    is_device(row) && !geteuid().is_root()
}

fn limit_locked_memory(bytes: u64) {
    setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), ..getrlimit(Resource::Memlock) })
        .unwrap();
}

fn pinned_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
}

const D: usize = 3;
/// Soft-RoCE spends a retry on each lost packet and gets none back for a "not ready". So that a stopped peer outlasts
/// them, it is tried as seldom as can be.
const SELDOM: Retries = Retries { timeout: 14, count: 7, not_ready_count: 7, not_ready_delay: 0 };

const MIXED: [usize; 6] = [8, 150, 3000, SEVERAL_FRAMES, RENDEZVOUS, 0];

fn one_worker_mixes_shared_memory_connections_and_dc(world: &mut World) {
    for (rank, transport) in [(B, SharedMemory), (C, RcX), (D, DcX)] {
        world.introduce(A, rank);
        for (from, other) in [(A, rank), (rank, A)] {
            world.on(from, |w, to| {
                assert_eq!(w.transport_to(to[other]).unwrap().unwrap().transport, transport);
            });
        }
    }
    let others = if world.rank == A { vec![B, C, D] } else { vec![A] };
    world.finish_alone(|w, to| {
        others.iter().for_each(|&rank| drop(w.post_numbered(to[rank], MIXED)));
        others.iter().for_each(|&rank| w.expect_numbered(to[rank], MIXED));
        assert!(w.close_all(LONG).unwrap().is_clean());
    });
}

fn two_that_call_at_once_make_one_connection(world: &mut World) {
    [A, B].into_iter().for_each(|rank| world.set_polling(rank, false));
    for (from, other) in [(A, B), (B, A)] {
        world.on(from, |w, to| drop(w.post_numbered(to[other], MIXED)));
    }
    let rank = world.rank;
    world.all(|w, to| {
        if rank != C {
            w.expect_numbered(to[A + B - rank], MIXED);
            w.flush(to[A + B - rank], LONG).unwrap();
            // A second connection would have reached the threshold.
            assert_eq!(w.transport_to(to[C]).unwrap().unwrap().transport, RcX);
        }
    });
}

fn sixteen_talk_through_two_initiators_while_one_is_killed(world: &mut World) {
    let sizes = || repeat_n([8, 150, 3000], 15).flatten().chain([RENDEZVOUS / 2, 8]);
    let (rank, delay) = (world.rank, Duration::from_millis(5 + 100 * world.seed));
    world.all_while_killing(C, delay, |w, to| {
        let others = || (0..to.len()).filter(|&other| other != rank);
        others().for_each(|other| drop(w.post_numbered(to[other], sizes())));
        let closes: Vec<_> = others().map(|other| w.post_close(to[other], LONG)).collect();
        for (other, close) in others().zip(closes) {
            let (intact, closed) = (count_intact(w, to[other]), w.finish(close).result());
            if other != C {
                assert_eq!(intact, sizes().count() as u64, "from rank {other}");
                assert_eq!(closed.unwrap().delivered, intact, "to rank {other}");
            }
        }
    });
}

fn peers_with_no_receive_posted_delay_nobody_and_lose_nothing(world: &mut World) {
    let sizes = || repeat_n(MIXED, scaled(20)).flatten();
    for rank in [B, C] {
        world.introduce(A, rank);
        world.stop(rank);
    }
    world.on(A, |w, to| [B, C, D].map(|rank| w.post_numbered(to[rank], sizes())));
    world.on(D, |w, to| w.expect_numbered(to[A], sizes()));
    for rank in [B, C] {
        world.resume(rank, A);
        world.on(rank, |w, to| w.expect_numbered(to[A], sizes()));
    }
    world.on(A, |w, _| assert!(w.close_all(LONG).unwrap().is_clean()));
}

/// Has `quiet` stop polling with every receive posted. It hears last, so no grant of credit is on its way.
fn silence(world: &mut World, quiet: usize, other: usize) {
    world.introduce(quiet, other);
    world.set_polling(quiet, false);
}

fn a_close_counts_as_delivered_exactly_what_found_a_receive_posted(world: &mut World) {
    silence(world, B, A);
    world.on(A, |w, to| {
        w.post_numbered(to[B], repeat_n(8, 15));
        w.flush(to[B], LONG).unwrap();
        (15..40).for_each(|number| _ = w.post_send(to[B], number, pattern(number, 8)));
        let (report, _) = shortfall(w.close(to[B], SHORT));
        assert_eq!((report.delivered, report.unknown), (1 + 15, 25));
    });
    world.kill(A);
    // The adapter may deliver some of the unknown ones before it learns of the death.
    world.on(B, |w, to| assert!((15..=40).contains(&count_intact(w, to[A]))));
}

fn replies_are_not_counted_as_delivered_messages(world: &mut World) {
    let rank = world.rank;
    // Each is answered, on the link that will carry A's own messages.
    world.all(|w, to| {
        for number in 0..100 {
            match rank {
                A => _ = w.expect(number, number, 8),
                _ => w.send_sync(to[A], number, &pattern(number, 8), LONG).unwrap(),
            }
        }
    });
    silence(world, B, A);
    world.on(A, |w, to| {
        w.post_numbered(to[B], repeat_n(8, 40));
        let (report, _) = shortfall(w.close(to[B], SHORT));
        assert!(report.delivered <= 1 + 15, "{report:?}");
    });
    world.kill(A);
}

fn a_close_waits_for_an_answer_that_found_no_receive_posted(world: &mut World) {
    let send = world.on(A, |w, to| w.post_send(to[B], 0, pattern(0, RENDEZVOUS)));
    silence(world, A, B);
    let close = world.on(B, |w, to| {
        w.post_numbered(to[A], repeat_n(8, 7));
        w.flush(to[A], LONG).unwrap();
        w.expect(0, 0, RENDEZVOUS);
        let close = w.post_close(to[A], LONG);
        assert!(w.wait(close, 3 * SHORT).is_none(), "the sender has yet to hear of its message");
        close
    });
    world.set_polling(A, true);
    world.on(B, |w, _| w.finish(close.unwrap()).result().unwrap());
    world.set_polling(B, false);
    world.on(A, |w, _| w.finish_sends(send));
}

fn a_whole_window_is_delivered_to_a_peer_that_does_not_poll(world: &mut World) {
    // The sizes that take the most frames for their credit.
    let sizes = || repeat_n(8193, 127).chain(repeat_n(0, 64));
    world.introduce(A, B);
    world.set_polling(B, false);
    world.on(A, |w, to| {
        w.post_numbered(to[B], sizes());
        assert_eq!(w.close(to[B], LONG).unwrap().delivered, 192);
    });
    world.exit(A);
    world.on(B, |w, to| {
        w.expect_numbered(to[A], sizes());
        assert_eq!(w.expect_end(to[A]), Error::PeerClosed(to[A]));
    });
}

fn a_flush_waits_for_the_peer_to_poll_and_one_that_never_does_counts_as_dead(world: &mut World) {
    silence(world, B, A);
    let flush = world.on(A, |w, to| {
        w.post_numbered(to[B], MIXED);
        let flush = w.post_flush(to[B]);
        assert!(w.wait(flush, 3 * SHORT).is_none());
        flush
    });
    world.set_polling(B, true);
    world.on(A, |w, _| w.finish(flush.unwrap()).result().unwrap());
    world.set_polling(B, false);
    world.on(A, |w, to| {
        w.post_send(to[B], 6, pattern(6, 8));
        let (report, cause) = shortfall(w.close(to[B], LONG));
        assert_eq!((report.delivered, report.undelivered, report.unknown), (1 + 6, 0, 1));
        assert!(cause.to_string().contains("died or stopped polling"), "{cause}");
    });
    world.on(B, |w, to| assert!((6..=7).contains(&count_intact(w, to[A]))));
}

fn order_holds_past_the_wrap_of_every_ring_counter(world: &mut World) {
    let sizes = || [8, 8, 100, 8, 220, 8, 1000].into_iter().cycle().take(70_000);
    world.on(A, |w, to| drop(w.post_numbered(to[B], sizes())));
    world.on(B, |w, to| w.expect_numbered(to[A], sizes()));
}

fn clients_that_leave_in_mid_stream_take_no_receive_buffer_with_them(world: &mut World) {
    let builder = world.builder.clone();
    world.on(A, |w, _| {
        for _ in 0..8 {
            let mut client = builder.build().unwrap();
            let server = client.connect(&w.address()).unwrap();
            client.post_numbered(server, repeat_n(SEVERAL_FRAMES, 20));
            let source = w.until(|w| (client.progress(), w.probe(Selector::ANY).unwrap()).1).source;
            drop(client);
            count_intact(w, source);
            assert!(matches!(w.status(source).unwrap().receiving, Direction::Ended(_)));
        }
    });
    silence(world, A, B);
    world.on(B, |w, to| {
        w.post_numbered(to[A], repeat_n(8, 7));
        w.flush(to[A], LONG).unwrap();
    });
}

fn memory_that_is_mapped_again_sends_its_new_bytes(world: &mut World) {
    let rank = world.rank;
    world.all(|w, to| {
        let (mut place, mut flags) = (ptr::null_mut(), MapFlags::PRIVATE);
        for seed in 0..3 {
            // SAFETY: a fixed mapping replaces only the last one, whose buffer is gone.
            let mut buffer = unsafe {
                place =
                    mmap_anonymous(place, RENDEZVOUS, ProtFlags::READ | ProtFlags::WRITE, flags)
                        .unwrap();
                Buffer::from_raw_parts(NonNull::new(place.cast()).unwrap(), RENDEZVOUS)
            };
            flags |= MapFlags::FIXED;
            if rank == A {
                fill(&mut buffer, seed);
                let send = w.post_send(to[B], seed, buffer);
                w.finish_sends([send]);
            } else {
                let receive = w.post_recv(seed, buffer);
                check(&w.finish(receive).buffer, seed, RENDEZVOUS);
            }
        }
    });
}

fn a_locked_memory_limit_costs_only_what_it_must(world: &mut World) {
    world.on(A, |_, _| {
        limit_locked_memory(pinned_bytes() + (2 << 20));
        assert_eq!(Worker::new().unwrap().why_unavailable(Rc), None);

        limit_locked_memory(64 << 10);
        let refusal = Worker::new().expect_err("its device is named").to_string();
        assert!(refusal.contains("the locked-memory limit is 64 KiB"), "{refusal}");
        // SAFETY: this process has one thread.
        unsafe { std::env::remove_var("DRAINLINE_DEVICE") };
        let worker = Worker::new().unwrap();
        assert_eq!(worker.why_unavailable(SharedMemory), None);
        let reason = worker.why_unavailable(Rc).unwrap();
        assert!(reason.contains("the locked-memory limit is 64 KiB"), "{reason}");
    });
}

fn a_worker_that_runs_out_of_locked_memory_at_any_step_leaves_nothing(world: &mut World) {
    let builder = world.builder.clone().receive_buffers(7);
    world.on(A, |_, _| {
        let held = || (pinned_bytes(), resources());
        let before = held();
        let refusals = (0..).step_by(32 << 10).map_while(|room| {
            limit_locked_memory(before.0 + room);
            let refusal = builder.build().err().map(|error| error.to_string());
            assert_eq!(held(), before);
            refusal.inspect(|text| assert!(text.contains("the locked-memory limit is"), "{text}"))
        });
        assert!(refusals.count() > 2);
    });
}
