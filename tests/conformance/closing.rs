//! Flush, close, abort and drop: each ends, and what it reports is what the other side finds.

use std::{iter::repeat_n, time::Duration};

use drainline::{Awaiting, Cause, CloseReport, Completion, Error, Selector, TransportKind, Worker};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::{case, harness::*};

const MIXED: [usize; 6] = [0, ONE_FRAME, RENDEZVOUS, SEVERAL_FRAMES, RENDEZVOUS, 8];

pub fn cases() -> Vec<Case> {
    vec![
        case!(an_unanswered_handshake_fails_the_send_the_flush_and_the_close)
            .only(|row| {
                matches!(
                    row.transport,
                    TransportKind::SharedMemory
                        | TransportKind::RcX
                        | TransportKind::Xrc
                        | TransportKind::Ud
                )
            })
            .settings(|builder| builder.connect_timeout(SHORT)),
        case!(an_unused_peer_closes_at_once_though_it_is_silent),
        case!(a_flush_covers_all_before_it_and_waits_for_no_match),
        case!(what_was_flushed_outlives_the_sender).apart(),
        case!(a_sender_that_closes_and_exits_loses_nothing).apart(),
        case!(dropping_a_worker_delivers_what_it_had_accepted).apart(),
        case!(a_close_completes_last_and_returns_every_buffer),
        case!(a_closed_peer_is_still_heard_and_can_be_connected_again),
        case!(a_close_that_needs_a_peer_that_has_stopped_polling_ends_with_an_exact_report)
            .apart()
            .settings(|builder| builder.handover_limit(0)),
        case!(a_receiver_with_no_room_refuses_a_closing_sender_at_once)
            .settings(|builder| builder.handover_limit(0).unexpected_bytes(RENDEZVOUS + 100_000)),
        case!(a_ring_of_closers_with_no_room_does_not_wait).ranks(3).apart().settings(|builder| {
            builder.handover_limit(0).unexpected_bytes(0).unexpected_messages(10)
        }),
        case!(an_abort_completes_everything_and_the_peer_never_gets_wrong_bytes).apart(),
        case!(closing_a_peer_that_has_received_everything_and_gone_is_clean).apart(),
    ]
}

/// The report of a close that fell short, and the cause.
#[track_caller]
pub fn shortfall(result: Result<CloseReport, Error>) -> (CloseReport, Cause) {
    match result {
        Err(Error::Undelivered { report, cause, .. }) => (report, cause),
        other => panic!("the close should fall short: {other:?}"),
    }
}

/// Receives numbered messages until their peer ends, and returns how many came whole.
pub fn count_intact(w: &mut Worker, peer: drainline::Peer) -> u64 {
    let mut intact = 0;
    for number in 0.. {
        let op = w.post_recv(Selector::ANY.from_peer(peer), Vec::with_capacity(RENDEZVOUS));
        let received = w.finish(op);
        match received.result() {
            Ok(envelope) => {
                assert_eq!(envelope.tag, number);
                check(&received.buffer, number, envelope.len);
                intact += 1;
            }
            Err(Error::Incomplete { envelope, .. }) => assert_eq!(envelope.tag, number),
            Err(Error::PeerClosed(_) | Error::PeerFailed { .. }) => break,
            Err(other) => panic!("{other}"),
        }
    }
    intact
}

/// Checks a sender's report against what the receiver found.
fn check_report(report: CloseReport, sent: usize, intact: u64) {
    assert_eq!(report.delivered + report.undelivered + report.unknown, sent as u64, "{report}");
    assert!(
        (report.delivered..=report.delivered + report.unknown).contains(&intact),
        "{intact} arrived of {report}"
    );
}

/// Has `B` count what arrived from `A`, and `A` hold its report against that.
fn compare_with_receiver(world: &mut World, report: Option<CloseReport>, sent: usize) {
    let intact = world.on(B, |w, to| count_intact(w, to[A]));
    let intact = world.share(B, intact);
    world.on(A, |_, _| check_report(report.unwrap(), sent, intact));
}

/// The abstract name at which a worker takes shared-memory links.
pub fn socket_name(of: drainline::Address) -> String {
    format!("drainline-{}", &format!("{of:?}")["Address(".len()..][..16])
}

/// On shared memory the kernel answers for a worker, until its backlog is full.
fn fill_backlog(of: drainline::Address) {
    let name = SocketAddrUnix::new_abstract_name(socket_name(of).as_bytes()).unwrap();
    let socket = || {
        net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::NONBLOCK, None)
            .unwrap()
    };
    assert_eq!(
        std::iter::repeat_with(|| net::connect(socket(), &name)).find_map(Result::err),
        Some(rustix::io::Errno::AGAIN)
    );
}

fn an_unanswered_handshake_fails_the_send_the_flush_and_the_close(world: &mut World) {
    let (builder, transport) = (world.builder.clone(), world.transport);
    world.on(A, |w, _| {
        for close_first in [true, false] {
            let silent = builder.build().unwrap();
            if transport == TransportKind::SharedMemory {
                fill_backlog(silent.address());
            }
            let peer = w.connect(&silent.address()).unwrap();
            let (send, flush) = (w.post_send(peer, 1, pattern(1, RENDEZVOUS)), w.post_flush(peer));
            assert!(matches!(w.status(peer).unwrap().awaiting, Some(Awaiting::Connection) | None));
            let close = close_first.then(|| w.post_close(peer, LONG));

            let timed_out = Err(Error::PeerFailed { peer, cause: Cause::ConnectTimedOut });
            assert_eq!(w.finish(flush).result(), timed_out);
            let sent = w.test(send).expect("the send has completed before the flush");
            // A payload that was copied to handover memory has left its send, and shows in the flush alone.
            assert!(
                sent.result() == timed_out
                    || (sent.result().is_ok() && transport == TransportKind::SharedMemory)
            );
            check(&sent.buffer, 1, RENDEZVOUS);
            let close = close.unwrap_or_else(|| w.post_close(peer, LONG));
            let (report, cause) = shortfall(w.finish(close).result());
            assert_eq!(
                (report.delivered, report.undelivered, report.unknown, cause),
                (0, 1, 0, Cause::ConnectTimedOut)
            );
            assert_eq!(w.outstanding(), 0);
        }
    });
}

fn an_unused_peer_closes_at_once_though_it_is_silent(world: &mut World) {
    world.set_polling(B, false);
    world.on(A, |w, to| {
        let before = resources();
        let close = w.post_close(to[B], LONG);
        assert_eq!(
            w.test(close).expect("there is nothing to wait for").result(),
            Ok(CloseReport::default())
        );
        assert_eq!(resources(), before);
        assert_eq!(w.try_send(to[B], 1, &[]), Err(Error::SendingClosed(to[B])));
    });
}

fn a_flush_covers_all_before_it_and_waits_for_no_match(world: &mut World) {
    let sizes = || repeat_n(ONE_FRAME, 6000).chain(MIXED);
    world.on(A, |w, to| {
        let sends = w.post_numbered(to[B], sizes());
        w.flush_all(LONG).unwrap();
        for send in sends {
            w.test(send).expect("a send completes before a later flush").result().unwrap();
        }
    });
    world.set_polling(A, false);
    world.on(B, |w, to| w.expect_numbered(to[A], sizes()));
}

fn what_was_flushed_outlives_the_sender(world: &mut World) {
    world.on(A, |w, to| {
        w.post_numbered(to[B], MIXED);
        w.post_send(to[B], 6, w.pooled(6, RENDEZVOUS));
        w.flush(to[B], LONG).unwrap();
    });
    world.kill(A);
    world.on(B, |w, to| {
        w.expect_numbered(to[A], MIXED.into_iter().chain([RENDEZVOUS]));
        assert!(matches!(w.expect_end(to[A]), Error::PeerFailed { .. }));
    });
}

fn a_sender_that_closes_and_exits_loses_nothing(world: &mut World) {
    let sizes = || repeat_n(ONE_FRAME, 1000).chain(MIXED);
    world.on(A, |w, to| {
        w.post_numbered(to[B], sizes());
        assert_eq!(w.close(to[B], LONG).unwrap().delivered, 1006);
    });
    world.exit(A);
    world.on(B, |w, to| {
        w.expect_numbered(to[A], sizes());
        assert_eq!(w.expect_end(to[A]), Error::PeerClosed(to[A]));
    });
}

fn dropping_a_worker_delivers_what_it_had_accepted(world: &mut World) {
    world.on(A, |w, to| {
        w.post_numbered(to[B], MIXED);
        w.until(|w| w.try_send(to[B], 6, &pattern(6, RENDEZVOUS)).ok());
    });
    world.exit(A);
    world.on(B, |w, to| assert_eq!(count_intact(w, to[A]), 7));
}

fn a_close_completes_last_and_returns_every_buffer(world: &mut World) {
    world.on(A, |w, to| {
        let mut sends = w.post_numbered(to[B], MIXED);
        sends.push(w.post_send(to[B], 6, w.pooled(6, RENDEZVOUS)));
        let unmatched = w.post_send_sync(to[B], 7, pattern(7, ONE_FRAME));
        sends.push(unmatched);
        let (flush, close) = (w.post_flush(to[B]), w.post_close_all(LONG));
        let mut seen = Vec::new();
        while seen.last() != Some(&close.id()) {
            let completion = w.until(Worker::poll);
            seen.push(completion.op());
            assert_eq!(
                completion.error(),
                (completion.op() == unmatched.id()).then_some(Error::Unmatched(to[B]))
            );
            if let Completion::Sent(mut sent) = completion {
                let number = sends.iter().position(|send| send.id() == sent.op).unwrap();
                check(&sent.buffer, number as u64, sent.buffer.len());
                sent.buffer.fill(0);
            }
        }
        assert!(seen.len() == sends.len() + 2 && seen.contains(&flush.id()));
        assert_eq!(w.outstanding(), 0);
    });
    world.on(B, |w, to| assert_eq!(count_intact(w, to[A]), 8));
}

fn a_closed_peer_is_still_heard_and_can_be_connected_again(world: &mut World) {
    let b = world.address(B);
    for round in 1..4 {
        world.on(A, |w, to| {
            assert_eq!(w.connect(&b).unwrap(), to[B]);
            w.post_numbered(to[B], repeat_n(SEVERAL_FRAMES, round));
            assert_eq!(w.close(to[B], LONG).unwrap().delivered, round as u64);
            assert_eq!(
                w.close(to[B], LONG).unwrap().delivered,
                round as u64,
                "a second close repeats the report"
            );
        });
        world.on(B, |w, to| {
            w.until(|w| w.probe(0).unwrap());
            assert_eq!(count_intact(w, to[A]), round as u64);
        });
        if world.transport != TransportKind::Loopback {
            let send = world.on(B, |w, to| w.post_send(to[A], 9, pattern(9, RENDEZVOUS)));
            world.on(A, |w, to| w.expect(Selector::tag(9).from_peer(to[B]), 9, RENDEZVOUS));
            world.on(B, |w, _| w.finish_sends(send));
        }
    }
}

fn a_close_that_needs_a_peer_that_has_stopped_polling_ends_with_an_exact_report(world: &mut World) {
    const SENT: usize = 6006;
    let is_ud = world.transport == TransportKind::Ud;
    world.introduce(A, B);
    let b = world.address(B);
    world.on(A, |w, to| w.close(to[B], LONG).map(|_| w.connect(&b).unwrap()).unwrap());
    world.set_polling(B, false);
    let report = world.on(A, |w, to| {
        w.post_numbered(to[B], MIXED.into_iter().chain(repeat_n(ONE_FRAME, 6000)));
        let close = w.post_close(to[B], 10 * SHORT);
        assert!(w.status(to[B]).unwrap().awaiting.is_some());
        let (report, cause) = shortfall(w.finish(close).result());
        assert!(
            // On `ud` only the peer's program acknowledges, so what has left is unknown.
            (report.delivered == 0) == is_ud
                && report.unknown + report.delivered > 0
                && report.undelivered > 0
                && cause == Cause::CloseTimedOut,
            "{report}: {cause}"
        );
        report
    });
    world.on(B, |w, _| w.until(|w| w.probe(0).unwrap()));
    compare_with_receiver(world, report, SENT);
}

fn a_receiver_with_no_room_refuses_a_closing_sender_at_once(world: &mut World) {
    world.on(A, |w, to| {
        let sends = w.post_numbered(to[B], MIXED);
        let (report, cause) = shortfall(w.close(to[B], Duration::MAX));
        assert_eq!(
            (report.delivered, report.undelivered, report.unknown, cause),
            (5, 1, 0, Cause::NoRoom)
        );
        assert_eq!(
            w.finish(sends[4]).result(),
            Err(Error::PeerFailed { peer: to[B], cause: Cause::NoRoom })
        );
    });
    world.on(B, |w, to| assert_eq!(count_intact(w, to[A]), 5));
}

fn a_ring_of_closers_with_no_room_does_not_wait(world: &mut World) {
    const SENT: usize = 10_006;
    let rank = world.rank;
    let report = world.all(|w, to| {
        w.post_numbered(to[(rank + 1) % 3], MIXED.into_iter().chain(repeat_n(8, 10_000)));
        let (report, cause) = shortfall(w.close_all(Duration::MAX));
        assert_eq!((cause, report.unknown), (Cause::NoRoom, 0));
        report
    });
    compare_with_receiver(world, Some(report), SENT);
}

fn an_abort_completes_everything_and_the_peer_never_gets_wrong_bytes(world: &mut World) {
    const SENT: usize = 5007;
    world.introduce(A, B);
    let b = world.address(B);
    world.on(A, |w, to| w.close(to[B], LONG).map(|_| w.connect(&b).unwrap()).unwrap());
    world.set_polling(B, false);
    let report = world.on(A, |w, to| {
        w.post_send(to[B], 0, w.pooled(0, RENDEZVOUS));
        for (number, len) in (1..).zip(MIXED.into_iter().chain(repeat_n(8, 5000))) {
            w.post_send(to[B], number, pattern(number, len));
        }
        w.post_flush(to[B]);
        let (report, cause) = shortfall(w.abort(to[B]));
        assert_eq!(cause, Cause::Aborted);
        for _ in 0..=SENT {
            if let Completion::Sent(mut sent) = w.poll().expect("everything has completed") {
                sent.buffer.fill(0);
            }
        }
        assert_eq!(w.outstanding(), 0);
        drop(w.pooled(99, RENDEZVOUS));
        report
    });
    world.on(B, |w, _| w.until(|w| w.probe(0).unwrap()));
    compare_with_receiver(world, report, SENT);
}

fn closing_a_peer_that_has_received_everything_and_gone_is_clean(world: &mut World) {
    world.on(A, |w, to| w.post_numbered(to[B], MIXED));
    world.on(B, |w, to| w.expect_numbered(to[A], MIXED));
    world.exit(B);
    world.on(A, |w, to| assert_eq!(w.close(to[B], LONG).unwrap().delivered, 6));
}
