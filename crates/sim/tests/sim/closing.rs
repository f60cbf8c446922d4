//! Flush, close and abort.

use std::time::Duration;

use drainline::{Awaiting, Cause, Error, proto::Amount};
use drainline_sim::{Cluster, Faults, Filter, Message, Nic, Room, Settings};

use crate::*;

const NO_BUDGET: Amount = Amount { messages: 0, bytes: 0 };
/// More than a window, of every kind.
const MIXED: [usize; 7] = [SHORT, LARGE, EAGER, SHORT, LARGE, EAGER, SHORT];

/// Plays `script` once for each number of steps that it can be interrupted after. It says whether it was.
fn at_every_step(mut script: impl FnMut(usize) -> bool) {
    let steps = (0..1000).take_while(|&steps| script(steps)).count();
    assert!((3..1000).contains(&steps), "{steps}");
}

fn take_steps(cluster: &mut Cluster, steps: usize) {
    (0..steps).for_each(|_| _ = cluster.step(Duration::MAX));
}

#[test]
fn on_shared_memory_a_close_needs_nothing_of_a_peer_that_polls_no_more() {
    let mut cluster = Cluster::new(Settings::cramped(2, None, 1));
    cluster.stop(1);
    send_each(&mut cluster, 0, 1, &MIXED.repeat(20));
    let close = cluster.close(0, 1, TIMEOUT);
    assert_eq!(report(&mut cluster, close), [140, 0, 0]);
    assert!(cluster.now() < SECOND);
    cluster.exit(0);
    assert_eq!(finish(cluster), 140);
}

#[test]
fn on_a_nic_what_is_within_the_window_needs_nothing_of_a_peer_that_polls_no_more() {
    for nic in NICS {
        let mut cluster = pair(nic);
        cluster.stop(1);
        send_each(&mut cluster, 0, 1, &[SHORT, EAGER, EAGER, SHORT]);
        let close = cluster.close(0, 1, TIMEOUT);
        assert_eq!(report(&mut cluster, close), [4, 0, 0]);
        assert!(cluster.now() < SECOND);
        cluster.kill(0);
        assert_eq!(finish(cluster), 4);
    }
}

#[test]
fn a_close_that_needs_credit_from_a_peer_that_polls_no_more_ends_at_its_deadline_with_an_exact_report()
 {
    for nic in NICS {
        let mut cluster = pair(nic);
        cluster.close(1, 0, TIMEOUT);
        cluster.stop(1);
        send_each(&mut cluster, 0, 1, &[SHORT; WINDOW + 3]);
        let (deadline, close) = (cluster.now() + TIMEOUT, cluster.close(0, 1, TIMEOUT));
        cluster.run_for(SECOND);
        assert_eq!(cluster.status(0, 1).awaiting, Some(Awaiting::Credit));
        assert_eq!((cause(&mut cluster, close), cluster.now()), (Cause::CloseTimedOut, deadline));
        assert_eq!(report(&mut cluster, close), [WINDOW as u64, 3, 0]);
        assert_eq!(finish(cluster), WINDOW);
    }
}

#[test]
fn a_flush_does_not_overtake_sends_that_are_queued_when_room_appears() {
    for nic in TRANSPORTS {
        let mut cluster = pair(nic);
        let sends = send_each(&mut cluster, 0, 1, &[SHORT; WINDOW + 3]);
        cluster.stop(0);
        cluster.run_for(SECOND);
        assert_eq!(cluster.status(0, 1).queued > 0, cluster.outcome(sends[WINDOW + 2]).is_none());
        let flush = cluster.flush(0, 1);
        cluster.resume(0);
        let flushed = cluster.wait(flush).unwrap();
        assert!(
            flushed.error.is_none()
                && sends.iter().all(|&send| cluster.outcome(send).unwrap().order < flushed.order)
        );
        cluster.kill(0);
        assert_eq!(finish(cluster), WINDOW + 3);
    }
}

#[test]
fn a_flush_completes_once_whatever_is_refused_or_fails_at_whichever_step() {
    let faults = [
        Faults { refusals: 700, ..Faults::default() },
        Faults { errors: 1000, ..Faults::default() },
    ];
    for (nic, faults) in TRANSPORTS.into_iter().flat_map(|nic| faults.map(|faults| (nic, faults))) {
        at_every_step(|steps| {
            let mut cluster = linked(Settings {
                budget: Amount { messages: 16, bytes: 8000 },
                ..Settings::cramped(2, nic, 1)
            });
            send_each(&mut cluster, 0, 1, &MIXED);
            let flush = cluster.flush(0, 1);
            take_steps(&mut cluster, steps);
            let interrupted = cluster.outcome(flush).is_none();
            cluster.set_faults(faults);
            let flushed = result(&mut cluster, flush).is_ok();
            assert!(flushed || faults.errors > 0);
            assert!(finish(cluster) == MIXED.len() || !flushed);
            interrupted
        });
    }
}

#[test]
fn a_close_completes_last_and_early_at_whichever_step_its_peer_dies() {
    for nic in TRANSPORTS {
        at_every_step(|steps| {
            let mut cluster = pair(nic);
            let mut earlier = send_each(&mut cluster, 0, 1, &MIXED);
            earlier.push(cluster.flush(0, 1));
            let close = cluster.close(0, 1, TIMEOUT);
            take_steps(&mut cluster, steps);
            let interrupted = cluster.outcome(close).is_none();
            cluster.kill(1);
            let closed = cluster.wait(close).unwrap();
            assert!(cluster.now() < 3 * SECOND);
            assert!(
                earlier.iter().all(|&ticket| cluster.outcome(ticket).unwrap().order < closed.order)
            );
            finish(cluster);
            interrupted
        });
    }
}

#[test]
fn an_abort_at_any_step_completes_everything_and_the_peer_gets_right_bytes_or_an_error() {
    for (nic, pooled) in TRANSPORTS.into_iter().flat_map(|nic| [(nic, false), (nic, true)]) {
        at_every_step(|steps| {
            let mut cluster = pair(nic);
            let mut tickets = MIXED
                .map(|len| cluster.send(0, 1, Message { pooled, ..Message::of(len) }))
                .to_vec();
            tickets.extend([cluster.flush(0, 1), cluster.close(0, 1, TIMEOUT)]);
            (0..3).for_each(|_| _ = cluster.receive(1, Filter::ANY, Room::AMPLE));
            take_steps(&mut cluster, steps);
            let aborted = cluster.abort(0, 1);
            assert!(tickets.iter().all(|&ticket| cluster.outcome(ticket).is_some()));
            finish(cluster);
            aborted.is_err()
        });
    }
}

#[test]
fn ranks_with_no_room_that_close_each_other_in_a_cycle_are_refused_at_once() {
    for nic in TRANSPORTS {
        let mut cluster = Cluster::new(Settings {
            budget: NO_BUDGET,
            handover_limit: 0,
            ..Settings::cramped(3, nic, 1)
        });
        let closes = [0, 1, 2].map(|rank| {
            send_each(&mut cluster, rank, (rank + 1) % 3, &MIXED.repeat(3));
            cluster.close(rank, None, TIMEOUT)
        });
        assert_eq!(closes.map(|close| cause(&mut cluster, close)), [Cause::NoRoom; 3]);
        assert!(cluster.now() < SECOND);
        finish(cluster);
    }
}

#[test]
fn a_full_receiver_refuses_a_closing_sender_whose_handover_has_run_out_every_time() {
    let mut cluster = linked(Settings {
        budget: NO_BUDGET,
        handover_limit: 500,
        ..Settings::cramped(2, None, 1)
    });
    for _ in 0..2 {
        cluster.connect(0, 1);
        send_each(&mut cluster, 0, 1, &[SHORT; 50]);
        let close = cluster.close(0, 1, TIMEOUT);
        assert_eq!(cause(&mut cluster, close), Cause::NoRoom);
    }
    assert!(cluster.now() < SECOND);
    finish(cluster);
}

#[test]
fn what_an_earlier_close_left_on_the_link_delays_no_later_flush_or_close() {
    for nic in NICS {
        let mut cluster =
            linked(Settings { receive_queue: 1, send_queue: 1, ..Settings::cramped(2, nic, 1) });
        cluster.stop(1);
        // Each round leaves a message unconfirmed, until not even a goodbye has room.
        for _ in 0..4 {
            cluster.send(0, 1, Message::of(SHORT));
            let close = cluster.close(0, 1, MILLISECOND);
            cluster.wait(close);
            cluster.connect(0, 1);
            for ticket in [cluster.flush(0, 1), cluster.close(0, 1, TIMEOUT)] {
                assert_eq!(cluster.outcome(ticket).map(|outcome| outcome.result()), Some(Ok(())));
            }
            cluster.connect(0, 1);
        }
        finish(cluster);
    }
}

#[test]
fn a_message_reported_undelivered_is_not_received_even_into_an_empty_buffer() {
    let mut cluster = pair(None);
    cluster.send(0, 1, Message::of(LARGE));
    cluster.run_for(MILLISECOND);
    let receive = cluster.receive(1, Filter::ANY, Room::Buffer(0));
    assert!(
        matches!(cluster.abort(0, 1), Err(Error::Undelivered { report, .. }) if report.undelivered == 1)
    );
    assert_eq!(cause(&mut cluster, receive), Cause::Closed);
    finish(cluster);
}

#[test]
fn a_copy_that_was_accepted_just_as_the_link_failed_is_in_the_report() {
    let mut cluster = pair(Some(Nic::Rc));
    cluster.kill(1);
    cluster.stop(0);
    send_each(&mut cluster, 0, 1, &[SHORT; WINDOW]);
    cluster.run_for(SECOND);
    cluster.try_send(0, 1, SHORT).unwrap();
    cluster.resume(0);
    let close = cluster.close(0, 1, TIMEOUT);
    assert_eq!(report(&mut cluster, close), [0, 1, WINDOW as u64]);
    finish(cluster);
}

#[test]
fn sending_flushing_and_closing_in_answer_to_each_completion_keeps_order() {
    for nic in TRANSPORTS {
        let mut cluster = pair(nic);
        let mut sends = Vec::new();
        for len in MIXED {
            let receive = cluster.receive(1, Filter::ANY, Room::AMPLE);
            sends.push(cluster.send(0, 1, Message::of(len)));
            for call in 0..3 {
                let ticket = match call {
                    0 => sends[sends.len() - 1],
                    1 => cluster.flush(0, 1),
                    _ => cluster.close(0, 1, TIMEOUT),
                };
                assert_eq!(result(&mut cluster, ticket), Ok(()));
            }
            cluster.connect(0, 1);
            assert_eq!(cluster.wait(receive).unwrap().matched.as_ref(), sends.last());
        }
        assert_eq!(finish(cluster), MIXED.len());
    }
}

#[test]
fn a_worker_whose_own_link_failed_still_tells_its_peer_that_it_has_closed() {
    for seed in 0..8 {
        let mut cluster = linked(Settings::cramped(2, None, seed));
        let receive = cluster.receive(0, Filter::from(1), Room::AMPLE);
        cluster.set_faults(Faults { errors: 1000, ..Faults::default() });
        let send = cluster.send(1, 0, Message::of(LARGE));
        assert!(matches!(cause(&mut cluster, send), Cause::System { .. }));
        cluster.close(1, 0, TIMEOUT);
        assert_eq!(cause(&mut cluster, receive), Cause::Closed);
        finish(cluster);
    }
}

#[test]
fn a_receiver_that_closes_and_polls_no_more_leaves_no_send_waiting_for_its_answer() {
    for (nic, synchronous) in TRANSPORTS.into_iter().flat_map(|nic| [(nic, false), (nic, true)]) {
        let mut cluster = linked(Settings {
            ring: 1,
            send_queue: 1,
            receive_queue: 1,
            ..Settings::cramped(2, nic, 1)
        });
        let message = Message {
            synchronous,
            pooled: true,
            ..Message::of(if synchronous { SHORT } else { LARGE })
        };
        let sends = [(); 8].map(|()| cluster.send(0, 1, message));
        cluster.run_for(SECOND);
        cluster.stop(0);
        let receives = [(); 8].map(|()| cluster.receive(1, Filter::ANY, Room::AMPLE));
        assert_eq!(receives.map(|receive| result(&mut cluster, receive)), [Ok(()); 8]);

        let close = cluster.close(1, None, TIMEOUT);
        assert_eq!(cluster.status(1, 0).awaiting, Some(Awaiting::Answer));
        cluster.resume(0);
        assert_eq!(report(&mut cluster, close), [0, 0, 0]);
        cluster.stop(1);
        assert_eq!(sends.map(|send| result(&mut cluster, send)), [Ok(()); 8]);
        finish(cluster);
    }
}

#[test]
fn answers_that_a_stopped_sender_has_no_room_for_never_fail_a_close() {
    for (nic, aborts) in TRANSPORTS.into_iter().flat_map(|nic| [(nic, false), (nic, true)]) {
        let mut cluster = linked(Settings {
            ring: 1,
            send_queue: 1,
            receive_queue: 1,
            ..Settings::cramped(2, nic, 1)
        });
        // Neighbours would share an answer.
        for synchronous in [true, false].repeat(8) {
            cluster.send(0, 1, Message { synchronous, ..Message::of(SHORT) });
        }
        cluster.run_for(SECOND);
        cluster.stop(0);
        (0..16).for_each(|_| _ = cluster.receive(1, Filter::ANY, Room::AMPLE));
        let (start, close) = (cluster.now(), cluster.close(1, 0, TIMEOUT));
        assert!(cluster.outcome(close).is_none() && (!aborts || cluster.abort(1, 0).is_ok()));
        assert_eq!(report(&mut cluster, close), [0, 0, 0]);
        assert_eq!(cluster.now() < start + SECOND, aborts || nic.is_none());
        finish(cluster);
    }
}

#[test]
fn what_was_flushed_on_a_crossed_dc_link_is_received_though_news_of_its_failure_comes_first() {
    let mut cluster = Cluster::new(Settings::cramped(2, Some(Nic::Dc), 1));
    cluster.stop(1);
    for (from, to) in [(0, 1), (1, 0), (0, 1)] {
        send_each(&mut cluster, from, to, &[SHORT]);
        cluster.run_for(MILLISECOND);
    }
    let flush = cluster.flush(0, Some(1));
    result(&mut cluster, flush).unwrap();
    cluster.set_faults(drainline_sim::Faults { errors: 1000, ..Default::default() });
    send_each(&mut cluster, 0, 1, &[SHORT]);
    cluster.run_for(MILLISECOND);
    assert!(finish(cluster) >= 3);
}
