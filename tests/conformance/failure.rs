//! Peers that die, stop or were never there.

use std::iter::repeat_n;

use drainline::{Address, Error, Selector};

use crate::{case, closing::shortfall, harness::*};

pub fn cases() -> Vec<Case> {
    let cases = [
        case!(a_killed_peer_fails_its_own_operations_and_no_others).ranks(3),
        case!(a_receive_notices_a_peer_that_dies_without_ever_sending),
        case!(half_sent_messages_fail_whether_posted_unexpected_or_claimed),
        case!(a_peer_that_leaves_with_work_posted_to_it_costs_the_next_nothing),
        case!(a_stopped_peer_is_not_dead_and_loses_nothing)
            .ranks(3)
            .settings(|builder| builder.ud_timeout(LONG)),
        case!(a_peer_that_is_gone_before_the_first_send_is_an_error)
            .settings(|builder| builder.connect_timeout(10 * SHORT)),
        case!(an_address_with_the_wrong_key_delivers_nothing),
    ];
    cases.map(Case::apart).to_vec()
}

#[track_caller]
fn assert_failed(error: Option<Error>, expected: drainline::Peer) {
    assert!(matches!(error, Some(Error::PeerFailed { peer, .. }) if peer == expected), "{error:?}");
}

fn a_killed_peer_fails_its_own_operations_and_no_others(world: &mut World) {
    world.introduce(A, B);
    world.set_polling(B, false);
    let ops = world.on(A, |w, to| {
        let doomed = [
            w.post_send(to[B], 1, pattern(1, RENDEZVOUS)).id(),
            w.post_send(to[B], 1, w.pooled(1, RENDEZVOUS)).id(),
            w.post_send_sync(to[B], 1, Vec::new()).id(),
            w.post_recv(Selector::ANY.from_peer(to[B]), Vec::new()).id(),
        ];
        (
            doomed,
            w.post_send(to[C], 1, pattern(2, RENDEZVOUS)),
            w.post_recv(3, Vec::with_capacity(8)),
        )
    });
    world.kill(B);
    world.on(A, |w, to| {
        for op in ops.unwrap().0 {
            assert_failed(w.wait(op, LONG).unwrap().error(), to[B]);
        }
        assert_failed(w.try_send(to[B], 1, &[]).err(), to[B]);
        assert_failed(w.flush(to[B], LONG).err(), to[B]);
        let (report, _) = shortfall(w.close(to[B], LONG));
        assert_eq!(report.delivered + report.undelivered + report.unknown, 4);
    });
    world.on(C, |w, to| {
        w.expect(1, 2, RENDEZVOUS);
        w.send(to[A], 3, &pattern(3, 8), LONG).unwrap();
    });
    world.on(A, |w, _| {
        w.finish_sends([ops.unwrap().1]);
        check(&w.finish(ops.unwrap().2).buffer, 3, 8);
    });
}

fn a_receive_notices_a_peer_that_dies_without_ever_sending(world: &mut World) {
    let receive = world.on(A, |w, to| {
        let op = w.post_recv(Selector::ANY.from_peer(to[B]), Vec::new());
        assert!(w.wait(op, 10 * SHORT).is_none());
        op
    });
    world.kill(B);
    world.on(A, |w, to| assert_failed(w.finish(receive.unwrap()).result().err(), to[B]));
}

fn half_sent_messages_fail_whether_posted_unexpected_or_claimed(world: &mut World) {
    const LEN: usize = 8 << 20;
    world.introduce(A, B);
    world.set_polling(A, false);
    world.on(A, |w, to| {
        // A borrowed payload is never read by the peer itself, so each of these needs us to go on.
        for tag in 0..3 {
            assert!(matches!(
                w.send(to[B], tag, &pattern(tag, LEN), SHORT),
                Err(Error::Unfinished(_))
            ));
        }
    });
    let taken = world.on(B, |w, _| {
        w.until(|w| w.probe(2).unwrap());
        (w.post_recv(0, Vec::with_capacity(LEN)), w.claim(1).unwrap().unwrap())
    });
    world.set_polling(B, false);
    world.on(A, |w, _| (0..3).for_each(|_| w.progress()));
    world.kill(A);
    world.on(B, |w, to| {
        let (posted, claim) = taken.unwrap();
        let first = w.finish(posted).result();
        let rest =
            [w.post_recv(claim, Vec::with_capacity(LEN)), w.post_recv(2, Vec::with_capacity(LEN))];
        for result in rest.map(|op| w.finish(op).result()).into_iter().chain([first]) {
            assert!(
                matches!(result, Err(Error::Incomplete { envelope, .. }) if envelope.len == LEN),
                "{result:?}"
            );
        }
        assert_eq!((w.counters().unexpected_bytes, w.status(to[A]).unwrap().unreceived), (0, 0));
    });
}

fn a_peer_that_leaves_with_work_posted_to_it_costs_the_next_nothing(world: &mut World) {
    // Together the backlogs are more than any queue holds, so room that each kept would run out.
    let (builder, backlog) = (world.builder.clone().receive_buffers(7), || repeat_n(3000, 150));
    world.on(A, |w, _| {
        let mut abandoned = Vec::new();
        for _ in 0..10 {
            let mut client = builder.build().unwrap();
            let peer = w.connect(&client.address()).unwrap();
            w.post_numbered(peer, [SEVERAL_FRAMES]);
            let receive = client.post_recv(0, Vec::with_capacity(SEVERAL_FRAMES));
            check(&w.until(|_| client.test(receive)).buffer, 0, SEVERAL_FRAMES);
            abandoned.extend(w.post_numbered(peer, backlog()));
            w.abort(peer).ok();
        }
        assert!(abandoned.into_iter().all(|send| w.test(send).is_some()));
    });
    world.on(A, |w, to| w.post_numbered(to[B], backlog()));
    world.on(B, |w, to| w.expect_numbered(to[A], backlog()));
}

fn a_stopped_peer_is_not_dead_and_loses_nothing(world: &mut World) {
    let sizes =
        || repeat_n([ONE_FRAME, 3000, SEVERAL_FRAMES], scaled(2000)).flatten().chain([RENDEZVOUS]);
    world.introduce(A, B);
    world.stop(B);
    let sends = world.on(A, |w, to| {
        let sends = w.post_numbered(to[B], sizes());
        assert!(
            w.wait(*sends.last().unwrap(), 50 * SHORT).is_none(),
            "it outlasts a liveness probe"
        );
        w.post_numbered(to[C], sizes());
        sends
    });
    world.on(C, |w, to| w.expect_numbered(to[A], sizes()));
    world.resume(B, A);
    world.on(B, |w, to| w.expect_numbered(to[A], sizes()));
    world.on(A, |w, _| w.finish_sends(sends.unwrap()));
}

fn a_peer_that_is_gone_before_the_first_send_is_an_error(world: &mut World) {
    world.exit(B);
    world.on(A, |w, to| {
        w.post_send(to[B], 1, Vec::new());
        let (report, _) = shortfall(w.close(to[B], LONG));
        assert_eq!((report.delivered, report.undelivered + report.unknown), (0, 1));
    });
}

fn an_address_with_the_wrong_key_delivers_nothing(world: &mut World) {
    const KEY_AT: usize = 10;
    let mut forged = world.address(B).as_bytes().to_vec();
    forged[KEY_AT] ^= 1;
    let builder = world.builder.clone().connect_timeout(10 * SHORT);
    world.on(A, |w, to| {
        let mut caller = builder.build().unwrap();
        let peer = caller.connect(&Address::from_bytes(&forged).unwrap()).unwrap();
        assert_failed(caller.send_sync(peer, 1, &pattern(1, 8), LONG).err(), peer);
        w.send(to[B], 1, &pattern(2, 8), LONG).unwrap();
    });
    world.on(B, |w, _| w.expect(1, 2, 8));
}
