//! What a receiver gets when its peer closes or dies, and when messages are set aside.

use drainline::{Cause, Error};
use drainline_sim::{Filter, Message, Room, Settings, Verb};

use crate::*;

#[test]
fn what_arrived_is_received_before_the_peer_is_said_to_have_closed() {
    for nic in TRANSPORTS {
        let mut cluster = pair(nic);
        let sends = send_each(&mut cluster, 0, 1, &[SHORT, LARGE, EAGER]);
        let close = cluster.close(0, 1, TIMEOUT);
        assert_eq!(report(&mut cluster, close), [3, 0, 0]);
        cluster.exit(0);
        cluster.run_for(SECOND);
        for send in sends {
            let receive = cluster.receive(1, Filter::from(0), Room::AMPLE);
            assert_eq!(
                cluster.wait(receive).map(|outcome| (outcome.result(), outcome.matched)),
                Some((Ok(()), Some(send)))
            );
        }
        let receive = cluster.receive(1, Filter::from(0), Room::AMPLE);
        assert!(matches!(result(&mut cluster, receive), Err(Error::PeerClosed(_))));
        finish(cluster);
    }
}

#[test]
fn a_message_whose_sender_dies_after_one_fragment_fails_whether_posted_unexpected_or_claimed() {
    for (nic, way) in TRANSPORTS
        .into_iter()
        .flat_map(|nic| ["posted", "unexpected", "claimed"].map(|way| (nic, way)))
    {
        let mut cluster =
            linked(Settings { ring: 2, send_queue: 2, ..Settings::cramped(2, nic, 1) });
        let posted = (way == "posted").then(|| cluster.receive(1, Filter::ANY, Room::AMPLE));
        cluster.stop(0);
        cluster.send(0, 1, Message::of(EAGER));
        cluster.run_for(SECOND);
        assert_eq!(cluster.held(1).messages, 1);
        assert!(way != "claimed" || cluster.claim(1, Filter::ANY));
        cluster.kill(0);
        cluster.run_for(3 * SECOND);
        assert_eq!(cluster.held(1).bytes, 0);
        let receive = posted.or_else(|| cluster.receive_claimed(1, Room::AMPLE));
        let receive = receive.unwrap_or_else(|| cluster.receive(1, Filter::ANY, Room::AMPLE));
        assert!(matches!(
            result(&mut cluster, receive),
            Err(Error::Incomplete { cause: Cause::Died, .. })
        ));
        finish(cluster);
    }
}

#[test]
fn a_dead_peer_fails_alone() {
    for nic in TRANSPORTS {
        let mut cluster = linked(Settings::cramped(3, nic, 1));
        let tickets = [1, 2].map(|other| {
            [
                cluster.send(0, other, Message::of(LARGE)),
                cluster.receive(0, Filter::from(other), Room::AMPLE),
            ]
        });
        cluster.kill(1);
        assert_eq!(tickets[0].map(|ticket| cause(&mut cluster, ticket)), [Cause::Died; 2]);
        cluster.send(2, 0, Message::of(LARGE));
        cluster.receive(2, Filter::ANY, Room::AMPLE);
        assert_eq!(tickets[1].map(|ticket| result(&mut cluster, ticket)), [Ok(()); 2]);
        finish(cluster);
    }
}

#[test]
fn claimed_messages_under_one_tag_keep_their_own_bytes_in_whichever_order_they_are_received() {
    let lengths = [[EAGER, EAGER], [EAGER, 201], [LARGE, EAGER]];
    for (nic, lengths) in
        TRANSPORTS.into_iter().flat_map(|nic| lengths.map(|lengths| (nic, lengths)))
    {
        for claims in [1, 2] {
            let mut cluster = pair(nic);
            let sends = send_each(&mut cluster, 0, 1, &lengths);
            // Each is claimed as soon as its first frame is in.
            for _ in 0..claims {
                while !cluster.claim(1, Filter::ANY) {
                    cluster.step(TIMEOUT).expect("the message never came");
                }
            }
            let second = if claims == 2 { cluster.receive_claimed(1, Room::AMPLE) } else { None };
            let second = second.unwrap_or_else(|| cluster.receive(1, Filter::ANY, Room::AMPLE));
            assert_eq!(cluster.wait(second).unwrap().matched, Some(sends[1]));
            let first = cluster.receive_claimed(1, Room::AMPLE).unwrap();
            assert_eq!(cluster.wait(first).unwrap().matched, Some(sends[0]));
            assert_eq!(finish(cluster), 2);
        }
    }
}

#[test]
fn a_dc_call_that_its_workers_goodbye_overtakes_is_still_of_the_link_that_it_answered() {
    let mut cluster = Cluster::new(Settings::cramped(2, Some(Nic::Dc), 1));
    [0, 1].into_iter().for_each(|rank| cluster.stop(rank));
    let update = cluster.access(0, 1, Verb::Update).unwrap();
    cluster.send(1, 0, Message::of(SHORT));
    cluster.resume(1);
    cluster.run_for(SECOND);
    cluster.send(1, 0, Message::of(SHORT));
    let close = cluster.close(1, 0, TIMEOUT);
    assert_eq!(report(&mut cluster, close), [2, 0, 0]);
    cluster.exit(1);
    cluster.run_for(SECOND);
    cluster.resume(0);
    assert_eq!(result(&mut cluster, update), Ok(()));
    assert_eq!(finish(cluster), 2);
}
