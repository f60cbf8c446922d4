//! Credits and the budget: memory stays bounded, and nothing is dropped or stuck.

use std::iter::repeat_n;

use drainline::{Awaiting, Error, Selector};

use crate::{case, harness::*};

/// More messages than any transport's window, and a bound on the bytes of one.
const FLOOD: usize = 20_000;
const WINDOW_BYTES: u64 = 2 << 20;

pub fn cases() -> Vec<Case> {
    vec![
        case!(past_the_budget_only_envelopes_travel_and_a_wanted_message_gets_through)
            .settings(|builder| builder.unexpected_bytes(100_000)),
        case!(past_the_envelope_limit_a_sender_waits_and_can_cancel)
            .settings(|builder| builder.unexpected_messages(100)),
        case!(a_flooding_peer_does_not_hold_up_another)
            .ranks(3)
            .apart()
            .settings(|builder| builder.unexpected_messages(100)),
        case!(two_peers_that_flood_each_other_both_finish).apart(),
        case!(the_counters_add_up_to_the_traffic).apart(),
        case!(copied_sends_push_back_and_stay_in_order).apart(),
    ]
}

fn past_the_budget_only_envelopes_travel_and_a_wanted_message_gets_through(world: &mut World) {
    const COUNT: usize = 1000;
    let sizes = || repeat_n(4000, COUNT + 1);
    let sends = world.on(A, |w, to| w.post_numbered(to[B], sizes()));
    world.on(B, |w, to| {
        w.expect(COUNT as u64, COUNT as u64, 4000);
        assert!(
            (100_000..=100_000 + WINDOW_BYTES).contains(&w.counters().unexpected_bytes),
            "{}",
            w.counters().unexpected_bytes
        );
        w.expect_numbered(to[A], sizes().take(COUNT));
    });
    world.on(A, |w, _| w.finish_sends(sends.unwrap()));
}

fn past_the_envelope_limit_a_sender_waits_and_can_cancel(world: &mut World) {
    let sends = world.on(A, |w, to| {
        let mut sends = w.post_numbered(to[B], repeat_n(8, FLOOD + 1));
        let last = sends.pop().unwrap();
        assert!(w.wait(last, SHORT).is_none());
        w.until(|w| (w.status(to[B]).unwrap().awaiting == Some(Awaiting::Credit)).then_some(()));
        assert!(w.cancel(last));
        let sent = w.finish(last);
        assert_eq!(sent.result(), Err(Error::Cancelled));
        check(&sent.buffer, FLOOD as u64, 8);
        sends
    });
    world.on(B, |w, to| {
        assert!(w.status(to[A]).unwrap().unreceived <= 100 + 4096);
        w.expect_numbered(to[A], repeat_n(8, FLOOD));
    });
    world.on(A, |w, to| {
        w.finish_sends(sends.unwrap());
        assert_eq!(w.close(to[B], LONG).unwrap().delivered, FLOOD as u64);
    });
    world.on(B, |w, to| assert_eq!(w.expect_end(to[A]), Error::PeerClosed(to[A])));
}

fn a_flooding_peer_does_not_hold_up_another(world: &mut World) {
    world.on(A, |w, to| w.post_numbered(to[C], repeat_n(8, FLOOD)));
    world.on(C, |w, to| w.until(|w| (w.status(to[A]).unwrap().unreceived >= 100).then_some(())));
    world.on(B, |w, to| w.post_numbered(to[C], repeat_n(8, FLOOD)));
    world.on(C, |w, to| w.expect_numbered(to[B], repeat_n(8, FLOOD)));
}

fn two_peers_that_flood_each_other_both_finish(world: &mut World) {
    let sizes = || {
        (0..scaled(FLOOD)).map(|number| if number % 500 == 0 { RENDEZVOUS } else { number % 3000 })
    };
    let other = 1 - world.rank;
    world.all(|w, to| {
        let sends = w.post_numbered(to[other], sizes());
        w.expect_numbered(to[other], sizes());
        w.finish_sends(sends);
    });
}

fn copied_sends_push_back_and_stay_in_order(world: &mut World) {
    world.introduce(A, B);
    world.set_polling(B, false);
    world.on(A, |w, to| {
        let refusal = (0..FLOOD as u64).find_map(|tag| {
            w.try_send(to[B], tag, &pattern(tag, 200)).err().map(|error| (tag, error))
        });
        let (taken, error) = refusal.expect("a peer that does not poll has room for only so much");
        assert_eq!(error, Error::Full(to[B]));
        w.post_send(to[B], taken, Vec::new());
    });
    world.on(B, |w, _| {
        for number in 0.. {
            let len = w.until(|w| w.probe(Selector::ANY).unwrap()).len;
            assert_eq!(w.expect(Selector::ANY, number, len).tag, number);
            if len == 0 {
                break;
            }
        }
    });
}

fn the_counters_add_up_to_the_traffic(world: &mut World) {
    let sizes = || [RENDEZVOUS, SEVERAL_FRAMES].into_iter().chain(repeat_n(8, FLOOD));
    let (count, bytes) = (sizes().count() as u64, sizes().sum::<usize>() as u64);
    world.set_polling(B, false);
    let sends = world.on(A, |w, to| {
        let sends = w.post_numbered(to[B], sizes());
        let counters = w.peer_counters(to[B]).unwrap();
        assert!(counters.stalls > 0 && counters.backlog > 0, "{counters:?}");
        assert_eq!(counters.sent_messages + counters.backlog, count);
        sends
    });
    world.on(B, |w, to| {
        w.until(|w| w.probe(count - 1).unwrap());
        assert_eq!(w.counters().unexpected_messages, count);
        w.expect_numbered(to[A], sizes());
        let counters = w.peer_counters(to[A]).unwrap();
        assert_eq!(
            (counters.received_messages, counters.received_bytes, counters.unexpected_messages),
            (count, bytes, 0)
        );
    });
    world.on(A, |w, _| {
        w.finish_sends(sends.unwrap());
        let counters = w.counters();
        assert_eq!(
            (counters.sent_messages, counters.sent_bytes, counters.backlog),
            (count, bytes, 0)
        );
    });
}
