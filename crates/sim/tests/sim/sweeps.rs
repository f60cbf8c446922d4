//! Seeded runs. Those named `long_` are the long tier, and want a release build.

use std::ops::Range;

use drainline_sim::{
    Cluster, Faults, Filter, Nic, Rank, Room, Settings, Summary, finalize, random,
};

use crate::{EAGER, LARGE, SHORT, TIMEOUT, finish, pair, report, result, send_each};

const FULL_SIZE: Rank = 2496;

fn random_runs(seeds: Range<u64>) {
    let (runs, mut messages) = (seeds.clone().count(), 0);
    for seed in seeds {
        messages += random::seeded(seed)
            .unwrap_or_else(|findings| panic!("seed {seed}: {findings}"))
            .messages;
    }
    assert!(messages > 10 * runs, "the runs hardly did anything");
}

fn job(ranks: Rank, nic: Nic, seed: u64, wire_all: bool) -> Summary {
    let job = finalize::Job { wire_all, ..Default::default() };
    let summary = finalize::run(finalize::settings(ranks, nic, seed), job)
        .unwrap_or_else(|findings| panic!("seed {seed} on {nic:?}: {findings}"));
    assert_eq!(summary.messages, 2 * 23 * 5 * (ranks as usize - 1));
    summary
}

/// Plays a job in which every rank makes a link to every other.
fn wired_job(ranks: Rank, nic: Nic) {
    let Summary { sm_links, traffic, .. } = job(ranks, nic, 0, true);
    assert_eq!(sm_links as u64 + traffic.link_ends, u64::from(ranks * (ranks - 1)));
}

#[test]
fn random_runs_break_no_promise() {
    random_runs(0..10_000);
}

#[test]
fn one_seed_replays_a_run() {
    for seed in 0..50 {
        assert_eq!(random::seeded(seed), random::seeded(seed));
    }
    assert_eq!(job(40, Nic::Rc, 3, true), job(40, Nic::Rc, 3, true));
    assert_ne!(job(40, Nic::Rc, 3, true), job(40, Nic::Rc, 4, true));
}

#[test]
fn a_small_job_with_real_bytes_gets_every_byte_and_reaches_the_fence() {
    for nic in [Nic::Rc, Nic::Dc, Nic::Ud] {
        let settings =
            Settings { real_bytes: true, ranks_per_host: 2, ..finalize::settings(3, nic, 0) };
        assert_eq!(finalize::run(settings, Default::default()).unwrap().messages, 460);
    }
}

#[test]
fn a_job_with_every_pair_wired_reaches_the_fence() {
    for nic in [Nic::Rc, Nic::Dc, Nic::Ud] {
        wired_job(150, nic);
    }
}

#[test]
fn the_founding_job_reaches_the_fence_at_full_size() {
    assert!(job(FULL_SIZE, Nic::Rc, 0, false).traffic.overflowed > 0);
}

#[test]
fn ud_delivers_everything_in_order_under_loss_repeats_and_reordering() {
    let faults = Faults { lost: 100, late: 100, repeated: 100, ..Faults::default() };
    for seed in 0..20 {
        let mut cluster =
            Cluster::new(Settings { faults, ..Settings::cramped(3, Some(Nic::Ud), seed) });
        let lengths = [SHORT, EAGER, LARGE].repeat(20);
        let sends = [(0, 1), (1, 0), (2, 0)].map(|(from, to)| {
            for _ in &lengths {
                cluster.receive(to, Filter::from(from), Room::AMPLE);
            }
            send_each(&mut cluster, from, to, &lengths)
        });
        sends.concat().into_iter().for_each(|send| result(&mut cluster, send).unwrap());
        assert!(cluster.traffic().resent > 0);
        assert_eq!(finish(cluster), 3 * lengths.len());
    }
}

#[test]
fn on_ud_a_peer_that_is_not_polling_leaves_messages_unknown_and_gets_them_later() {
    let mut cluster = pair(Some(Nic::Ud));
    cluster.stop(1);
    send_each(&mut cluster, 0, 1, &[SHORT; 3]);
    let close = cluster.close(0, Some(1), TIMEOUT);
    assert_eq!(report(&mut cluster, close), [0, 0, 3]);
    assert_eq!(finish(cluster), 3);
}

#[test]
fn the_founding_job_reaches_the_fence_on_ud_though_receive_queues_overflow() {
    assert!(job(600, Nic::Ud, 0, false).traffic.overflowed > 0);
}

#[test]
fn a_job_whose_receivers_are_often_not_ready_reaches_the_fence() {
    let faults = Faults { not_ready: 400, ..Faults::default() };
    for (seed, nic) in (0..10).flat_map(|seed| [(seed, Nic::Rc), (seed, Nic::Dc)]) {
        let settings = Settings { faults, ranks_per_host: 2, ..finalize::settings(8, nic, seed) };
        assert_eq!(
            finalize::run(settings, Default::default()).map(|summary| summary.messages),
            Ok(7 * 230)
        );
    }
}

#[test]
#[ignore = "long"]
fn long_a_hundred_thousand_random_runs_break_no_promise() {
    random_runs(0..100_000);
}

#[test]
#[ignore = "long"]
fn long_the_founding_job_reaches_the_fence_for_fifty_seeds_on_each_transport() {
    for (seed, nic) in (0..50).flat_map(|seed| [(seed, Nic::Rc), (seed, Nic::Dc)]) {
        job(FULL_SIZE, nic, seed, false);
    }
}

#[test]
#[ignore = "long"]
fn long_the_founding_job_reaches_the_fence_with_three_million_connections() {
    wired_job(FULL_SIZE, Nic::Rc);
}
