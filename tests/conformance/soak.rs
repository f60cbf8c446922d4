//! The same trouble many times over. Each case has a short form, and a long one for the long tier.

use std::{
    collections::{BTreeSet, VecDeque},
    ops::Range,
    path::PathBuf,
    time::Duration,
};

use drainline::{Direction, Error, Peer, Selector, TransportKind, Worker};
use rustix::process::{Signal, kill_process};

use crate::{
    case,
    closing::{count_intact, socket_name},
    harness::*,
};

pub fn cases() -> Vec<Case> {
    let killing = |case: Case| {
        case.ranks(3)
            .apart()
            .settings(|builder| builder.connect_timeout(Duration::from_secs(2)))
            .at_once(10)
    };
    let many = |case: Case| case.ranks(64).rounds(100);
    vec![
        killing(case!(a_kill_at_any_moment_harms_no_other_peer = kill_at_random)).rounds(5),
        killing(case!(long_a_kill_at_any_moment_harms_no_other_peer = kill_at_random))
            .rounds(1000)
            .only(plain),
        case!(a_stop_at_any_moment_loses_nothing = stop_at_random).ranks(3).apart().rounds(5),
        case!(long_a_stop_at_any_moment_loses_nothing = stop_at_random)
            .ranks(3)
            .rounds(1000)
            .only(plain),
        case!(all_exchange_with_all_and_close_with_no_barrier = |world| all_to_all(world, 1))
            .ranks(12)
            .apart(),
        many(case!(
            long_all_exchange_with_all_and_close_with_no_barrier = |world| all_to_all(world, 1)
        ))
        .on_shared_memory(),
        // One thread is the software adapter of all 64, and takes a trap for each frame.
        many(case!(
            long_all_exchange_with_all_and_close_with_no_barrier = |world| all_to_all(world, 16)
        ))
        .settings(|builder| builder.spin(Duration::ZERO))
        .only(|row| plain(row) && row.nic.is_some()),
        case!(clients_that_come_and_go_leave_nothing_behind = |world| come_and_go(world, 1500))
            .ranks(1)
            .settings(with_every_initiator_made)
            .only(plain),
        case!(
            long_clients_that_come_and_go_leave_nothing_behind =
                |world| come_and_go(world, 100_000)
        )
        .ranks(1)
        .settings(with_every_initiator_made)
        .only(plain),
    ]
}

fn plain(row: &Row) -> bool {
    matches!(row.name, "sm" | "rc_x_ib" | "dc_x_ib")
}

const TRAFFIC: [usize; 8] =
    [8, SEVERAL_FRAMES, RENDEZVOUS, 0, ONE_FRAME, RENDEZVOUS, 3000, SEVERAL_FRAMES];

/// Spread evenly over the orders of magnitude that connecting, transferring and closing take.
fn random_delay(world: &World) -> Duration {
    let longest = if world.transport == TransportKind::SharedMemory { 5e3_f64 } else { 1e5 };
    Duration::from_micros(longest.powf(fastrand::Rng::with_seed(world.seed).f64()) as u64)
}

/// Sends [`TRAFFIC`] to each of `peers`, receives theirs, and closes. Returns whether each exchange was whole.
fn exchange(w: &mut Worker, peers: &[Peer]) -> Vec<bool> {
    let begin = |&peer: &Peer| {
        // A victim may be known to be dead already, and then no send to it is accepted.
        let is_open = w.status(peer).unwrap().sending == Direction::Open;
        w.post_numbered(peer, TRAFFIC);
        (if is_open { TRAFFIC.len() as u64 } else { 0 }, w.post_close(peer, LONG))
    };
    let closes: Vec<_> = peers.iter().map(begin).collect();
    let whole = |(&peer, (accepted, close))| {
        let intact = count_intact(w, peer);
        let closed: drainline::Closed = w.finish(close);
        let (Ok(report) | Err(Error::Undelivered { report, .. })) = closed.result() else {
            panic!("{closed:?}")
        };
        assert_eq!(report.delivered + report.undelivered + report.unknown, accepted);
        intact == TRAFFIC.len() as u64 && report.is_clean()
    };
    peers.iter().zip(closes).map(whole).collect()
}

fn others(rank: usize, to: &[Peer]) -> Vec<Peer> {
    to.iter().copied().filter(|&peer| peer != to[rank]).collect()
}

fn kill_at_random(world: &mut World) {
    let rank = world.rank;
    let (before, victim) = (world.all(|_, _| (resources(), named_files())), world.address(C));
    world.all_while_killing(C, random_delay(world), |w, to| {
        let whole = exchange(w, &others(rank, to));
        assert!(rank == C || whole[0], "the survivors' own exchange");
    });
    let ((descriptors, segments), files) = before;
    // On shared memory the other survivor has a socket and a segment each way, and its arena.
    let remaining = match world.transport {
        TransportKind::SharedMemory => (descriptors + 3, segments + 2),
        _ => (descriptors, segments),
    };
    world.all(|w, to| {
        // A peer that closed before it died is not known to be dead until something waits on it.
        w.connect(&victim).unwrap();
        w.send_sync(to[C], 0, &[], LONG).unwrap_err();
        w.until(|w| has_ended(w, to[C]));
        w.until(|_| (resources() == remaining).then_some(()));
        assert_eq!(named_files(), files);
        let sockets = std::fs::read_to_string("/proc/self/net/unix").unwrap();
        assert!(!sockets.contains(&socket_name(victim)));
    });
}

fn has_ended(w: &mut Worker, peer: Peer) -> Option<()> {
    matches!(w.status(peer).unwrap().receiving, Direction::Ended(_)).then_some(())
}

/// The files that this process has open and that would outlive it.
fn named_files() -> BTreeSet<PathBuf> {
    let open = std::fs::read_dir("/proc/self/fd").unwrap();
    let targets = open.filter_map(|entry| std::fs::read_link(entry.unwrap().path()).ok());
    targets.filter(|target| target.exists()).collect()
}

fn stop_at_random(world: &mut World) {
    let (rank, delay, victim) = (world.rank, random_delay(world), world.process(C));
    world.all(|w, to| {
        let stopper = (rank == A).then(|| {
            std::thread::spawn(move || {
                for (pause, signal) in
                    [(delay, Signal::STOP), (Duration::from_millis(15), Signal::CONT)]
                {
                    std::thread::sleep(pause);
                    kill_process(victim, signal).unwrap();
                }
            })
        });
        assert_eq!(exchange(w, &others(rank, to)), [true; 2]);
        stopper.into_iter().for_each(|stopper| stopper.join().unwrap());
    });
}

/// One pair in `large_one_in` has a large message too, and the next round has other pairs.
fn all_to_all(world: &mut World, large_one_in: usize) {
    let (rank, round) = (world.rank, world.seed as usize);
    let sizes = |other: usize| {
        let has_large = (rank + other + round).is_multiple_of(large_one_in);
        [8, 3000].into_iter().chain(has_large.then_some(150_000))
    };
    world.finish_alone(|w, to| {
        let others = || (0..to.len()).filter(|&other| other != rank);
        let sends = others().flat_map(|other| w.post_numbered(to[other], sizes(other))).count();
        others().for_each(|other| w.expect_numbered(to[other], sizes(other)));
        assert_eq!(w.close_all(LONG).unwrap().delivered, sends as u64);
    });
}

/// The bytes of heap in use, by Rust and by the RDMA libraries, and the number of mappings.
fn memory() -> (usize, usize) {
    // SAFETY: it only reads the allocator's counts.
    let heap = unsafe { libc::mallinfo2() };
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap().lines().count();
    (heap.uordblks + heap.hblkhd, mappings)
}

/// A worker makes its first DC initiator at once, and each other when it first needs it, which may be at any time.
fn with_every_initiator_made(builder: drainline::Builder) -> drainline::Builder {
    builder.dc_initiators(1)
}

fn come_and_go(world: &mut World, cycles: u64) {
    /// A worker remembers this many departed peers, so its memory is flat only from here on.
    const REMEMBERED: u64 = 1100;
    /// It takes a while to be sure that a peer has gone, so this many may be going at once.
    const GOING: usize = 32;
    let builder = world.builder.clone().receive_buffers(7).dc_initiators(1);
    world.on(A, |w, _| {
        let mut serve = |cycles: Range<u64>| {
            let mut going = VecDeque::new();
            for cycle in cycles {
                let mut client = builder.build().unwrap();
                let server = client.connect(&w.address()).unwrap();
                client.try_send(server, 1, &pattern(cycle, ONE_FRAME)).unwrap();
                let close = client.post_close(server, LONG);
                w.until(|_| client.test(close)).result().unwrap();
                going.push_back(w.expect(Selector::ANY, cycle, ONE_FRAME).source);
                drop(client);
                let gone = going.len().saturating_sub(GOING);
                going.drain(..gone).for_each(|peer| w.until(|w| has_ended(w, peer)));
            }
            going.into_iter().for_each(|peer| w.until(|w| has_ended(w, peer)));
            w.progress();
            (resources(), memory())
        };
        let (before, (heap_before, mappings_before)) = serve(0..REMEMBERED);
        let (after, (heap, mappings)) = serve(REMEMBERED..cycles);
        assert_eq!(after, before);
        assert!(heap < heap_before + (32 << 10), "the heap grew from {heap_before} to {heap}");
        assert!(mappings <= mappings_before, "{mappings_before} mappings became {mappings}");
    });
}
