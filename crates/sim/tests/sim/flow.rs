//! Credit, queues and initiators.

use drainline::{Cause, proto::Amount};
use drainline_sim::{Cluster, Faults, Filter, Message, Nic, Room, Settings};

use crate::*;

#[test]
fn two_sides_with_no_credit_full_queues_and_data_waiting_both_get_through() {
    for nic in TRANSPORTS {
        let mut cluster = linked(Settings {
            ring: 1,
            send_queue: 1,
            receive_queue: 1,
            ..Settings::cramped(2, nic, 1)
        });
        let mut receives = Vec::new();
        for (rank, other) in [(0, 1), (1, 0)] {
            send_each(&mut cluster, rank, other, &[EAGER; 10 * WINDOW]);
            receives
                .extend((0..10 * WINDOW).map(|_| cluster.receive(rank, Filter::ANY, Room::AMPLE)));
        }
        assert!(receives.into_iter().all(|receive| result(&mut cluster, receive).is_ok()));
        finish(cluster);
    }
}

#[test]
fn grants_that_are_late_repeated_or_behind_a_dead_peers_initiator_keep_to_the_window() {
    for seed in 0..20 {
        let faults = Faults { not_ready: 400, ..Faults::default() };
        let budget = Amount { messages: 0, bytes: 0 };
        let mut cluster =
            linked(Settings { faults, budget, ..Settings::cramped(3, Some(Nic::Dc), seed) });
        cluster.kill(2);
        let doomed = cluster.send(0, 2, Message::of(LARGE));
        for send in send_each(&mut cluster, 1, 0, &[SHORT; 5 * WINDOW]) {
            cluster.run_for(SECOND);
            assert!(cluster.held(0).messages <= WINDOW as u64);
            let receive = cluster.receive(0, Filter::ANY, Room::AMPLE);
            assert_eq!(cluster.wait(receive).unwrap().matched, Some(send));
        }
        assert_eq!(cause(&mut cluster, doomed), Cause::Died);
        finish(cluster);
    }
}

#[test]
fn a_grant_that_comes_after_the_close_neither_delays_it_nor_upsets_the_next_connect() {
    for nic in TRANSPORTS {
        let mut cluster = pair(nic);
        cluster.stop(1);
        send_each(&mut cluster, 0, 1, &[SHORT; WINDOW]);
        let close = cluster.close(0, 1, TIMEOUT);
        assert_eq!(report(&mut cluster, close), [WINDOW as u64, 0, 0]);
        cluster.connect(0, 1);
        send_each(&mut cluster, 0, 1, &[SHORT; WINDOW + 1]);
        cluster.resume(1);
        let close = cluster.close(0, 1, TIMEOUT);
        assert_eq!(report(&mut cluster, close), [WINDOW as u64 + 1, 0, 0]);
        assert_eq!(finish(cluster), 2 * WINDOW + 1);
    }
}

#[test]
fn a_new_send_does_not_pass_queued_ones_however_room_was_freed() {
    for (nic, frees) in TRANSPORTS.into_iter().flat_map(|nic| [0, 1, 2].map(|way| (nic, way))) {
        let mut cluster = linked(Settings::cramped(3, nic, 1));
        cluster.stop(0);
        cluster.send(0, 2, Message::of(SHORT));
        let mut sends = send_each(&mut cluster, 0, 1, &[SHORT; WINDOW + 3]);
        match frees {
            0 => cluster.run_for(SECOND),
            1 => assert!(cluster.cancel(sends.remove(WINDOW))),
            _ => {
                cluster.kill(2);
                cluster.run_for(SECOND);
                cluster.poll(0);
            }
        }
        sends.push(cluster.send(0, 1, Message::of(SHORT)));
        cluster.resume(0);
        for send in sends {
            let receive = cluster.receive(1, Filter::ANY, Room::AMPLE);
            assert_eq!(cluster.wait(receive).unwrap().matched, Some(send));
        }
        finish(cluster);
    }
}

#[test]
fn a_flood_that_nobody_receives_is_held_within_bounds_and_its_close_gets_through() {
    for nic in TRANSPORTS {
        let settings = Settings::cramped(2, nic, 1);
        let (budget, most) = (settings.budget, settings.most_held());
        let mut cluster = linked(settings);
        send_each(&mut cluster, 0, 1, &[SHORT, EAGER].repeat(500));
        cluster.run_for(SECOND);
        assert!((budget.messages..=most.messages).contains(&cluster.held(1).messages));
        let close = cluster.close(0, 1, TIMEOUT);
        let [delivered, _, unknown] = report(&mut cluster, close);
        assert!(unknown == 0 && cluster.now() < 2 * SECOND);
        assert_eq!(finish(cluster) as u64, delivered);
    }
}

#[test]
fn one_initiator_serves_a_peer_while_others_are_stopped_out_of_credit_or_idle() {
    let mut cluster =
        linked(Settings { receive_queue: 2, ..Settings::cramped(5, Some(Nic::Dc), 1) });
    [1, 2].into_iter().for_each(|rank| cluster.stop(rank));
    for to in [1, 2, 3] {
        send_each(&mut cluster, 0, to, &[SHORT; 10 * WINDOW]);
    }
    cluster.run_for(SECOND);
    send_each(&mut cluster, 0, 4, &[SHORT, EAGER, LARGE]);
    let close = cluster.close(0, 4, TIMEOUT);
    assert_eq!(report(&mut cluster, close), [3, 0, 0]);
    assert!(cluster.now() < 2 * SECOND);
    assert_eq!(finish(cluster), 30 * WINDOW + 3);
}

#[test]
fn a_dc_sender_learns_that_its_link_failed_at_the_other_end_though_the_goodbye_was_lost() {
    let mut cluster = Cluster::new(Settings::cramped(2, Some(Nic::Dc), 1));
    let send = cluster.send(0, 1, Message::of(LARGE));
    cluster.run_for(MILLISECOND);
    cluster.set_faults(Faults { errors: 1000, lost: 1000, ..Faults::default() });
    let receive = cluster.receive(1, Filter::ANY, Room::AMPLE);
    assert!(result(&mut cluster, receive).is_err());
    cluster.set_faults(Faults::default());
    assert_eq!(cause(&mut cluster, send), Cause::Died);
    finish(cluster);
}
