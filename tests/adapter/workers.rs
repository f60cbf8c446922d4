//! Workers on adapters that fail, or count.

use std::{ptr::NonNull, time::Duration};

use drainline::{
    Buffer, Cause, CloseReport, Error, Op, Outcome, Peer, Selector,
    TransportKind::{self, DcX, Rc, RcX, Ud, Xrc},
    Worker,
};
use softnic::{Link, Options, Rule};

use crate::{on, pattern, plain, wait, with_fault};

const LONG: Duration = Duration::from_secs(60);
const ONE_READ: usize = 1 << 20;
const SEVERAL_READS: usize = 9 << 20;

/// Two workers of one thread. A wait of either polls both.
struct Pair {
    sender: Worker,
    receiver: Worker,
    to: Peer,
    from: Peer,
}

impl Pair {
    fn new(transport: TransportKind) -> Self {
        Self::between([transport; 2])
    }

    fn between([one, other]: [TransportKind; 2]) -> Self {
        Self::of([&[one], &[other]])
    }

    /// Tries until it has both, since an adapter may be failing registrations.
    fn of(transports: [&[TransportKind]; 2]) -> Self {
        let builder = |kinds: &[_]| {
            Worker::builder().transports(kinds.to_vec()).close_timeout(Duration::ZERO)
        };
        let [mut sender, mut receiver] = transports.map(|kind| wait(|| builder(kind).build().ok()));
        let to = sender.connect(&receiver.address()).unwrap();
        let from = receiver.connect(&sender.address()).unwrap();
        Self { sender, receiver, to, from }
    }

    fn sent<T: Outcome>(&mut self, op: Op<T>) -> T {
        wait(|| (self.receiver.progress(), self.sender.test(op)).1)
    }

    fn receive(&mut self, buffer: impl Into<Buffer>) -> Result<Buffer, Error> {
        let op = self.receiver.post_recv(Selector::ANY.from_peer(self.from), buffer);
        let received = wait(|| (self.sender.progress(), self.receiver.test(op)).1);
        assert!(received.buffer.capacity() > 0, "the buffer was leaked");
        received.result().map(|_| received.buffer)
    }

    fn pass(&mut self, len: usize) {
        let op = self.sender.post_send(self.to, 0, pattern(len));
        assert!(*self.receive(Vec::with_capacity(len)).unwrap() == pattern(len));
        self.sent(op).result().unwrap();
    }
}

/// Has a DC link fail at the receiver's end alone, by a read that finds its key gone. The sender is not polled
/// after that.
fn break_the_receivers_end() -> Pair {
    let (mut pair, mut raw) = (Pair::new(DcX), pattern(ONE_READ));
    // SAFETY: `raw` outlives the buffer, and is used only through it.
    let buffer = unsafe { Buffer::from_raw_parts(NonNull::from(&mut raw[..]).cast(), ONE_READ) };
    let send = pair.sender.post_send(pair.to, 0, buffer);
    wait(|| (pair.sender.progress(), pair.receiver.probe(0).unwrap()).1);
    pair.sender.abort(pair.to).unwrap_err();
    pair.sender.test(send).unwrap();
    let receive = pair.receiver.post_recv(0, Vec::with_capacity(ONE_READ));
    pair.receiver.wait(receive, LONG).unwrap().result().unwrap_err();
    pair
}

fn report(result: Result<CloseReport, Error>) -> CloseReport {
    match result {
        Ok(report) | Err(Error::Undelivered { report, .. }) => report,
        Err(error) => panic!("{error}"),
    }
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn large_messages_arrive_though_registrations_fail() {
    let counts = on((0..2).map(|seed| with_fault("failed-registration=0.4", seed)), || {
        for mut pair in [RcX, DcX, Rc, Xrc].map(Pair::new) {
            (0..8).for_each(|extra| pair.pass(300_000 + extra));
        }
    });
    assert!(counts.iter().all(|counts| counts.faults > 0));
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn a_close_report_is_true_wherever_a_request_fails() {
    const SIZES: [usize; 5] = [8, 150, 3000, 20_000, 300_000];
    let faulty = |seed| Options {
        allow: vec![Rule::DeregisteredRemote],
        ..with_fault("retries-exceeded=0.02", seed)
    };
    let counts = on((0..6).map(faulty), || {
        for mut pair in [RcX, DcX, Rc, Xrc].map(Pair::new) {
            let sizes = || SIZES.into_iter().cycle().take(40);
            sizes().for_each(|len| _ = pair.sender.post_send(pair.to, 0, pattern(len)));
            let close = pair.sender.post_close(pair.to, LONG);
            let report = report(pair.sent(close).result());
            assert_eq!(report.delivered + report.undelivered + report.unknown, 40);

            // If nothing got through, the receiver would wait for a sender that is still there.
            let Pair { sender, mut receiver, from, .. } = pair;
            drop(sender);
            let mut intact = 0;
            for len in sizes().take_while(|_| report.delivered > 0) {
                let op = receiver.post_recv(Selector::ANY.from_peer(from), Vec::with_capacity(len));
                let received = receiver.wait(op, LONG).unwrap();
                if received.result().is_ok() {
                    assert!(*received.buffer == pattern(len));
                    intact += 1;
                }
            }
            let possible = report.delivered..=report.delivered + report.unknown;
            assert!(possible.contains(&intact), "{intact} arrived of {report}");
        }
    });
    assert!(counts.is_empty() || counts.iter().any(|counts| counts.faults > 0));
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn a_pull_that_begins_after_an_abort_gets_the_original_bytes_or_an_error() {
    on([Options { allow: vec![Rule::DeregisteredRemote], ..Options::default() }], || {
        for (transport, kind) in
            [RcX, DcX, Rc].into_iter().flat_map(|t| (0..3).map(move |k| (t, k)))
        {
            let (mut pair, mut raw) = (Pair::new(transport), pattern(ONE_READ));
            let mut buffer = match kind {
                0 => pattern(ONE_READ).into(),
                1 => pair.sender.alloc(ONE_READ).unwrap(),
                // SAFETY: `raw` outlives the buffer, and is used only through it.
                _ => unsafe {
                    Buffer::from_raw_parts(NonNull::from(&mut raw[..]).cast(), ONE_READ)
                },
            };
            buffer.copy_from_slice(&pattern(ONE_READ));
            let send = pair.sender.post_send(pair.to, 0, buffer);
            wait(|| (pair.sender.progress(), pair.receiver.probe(0).unwrap()).1);

            pair.sender.abort(pair.to).unwrap_err();
            let mut returned = pair.sender.test(send).unwrap().buffer;
            returned.fill(0xee);
            // The receive is posted before the receiver has polled, so it has not heard of the abort.
            match pair.receive(Vec::with_capacity(ONE_READ)) {
                Ok(buffer) => assert!(*buffer == pattern(ONE_READ) && kind != 2),
                Err(error) => assert!(matches!(error, Error::Incomplete { .. }), "{error}"),
            }
        }
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn a_large_message_is_read_in_place_and_not_sent_in_frames() {
    let counts = on(plain(), || {
        for mut pair in [RcX, DcX].map(Pair::new) {
            pair.pass(SEVERAL_READS);
            let mut pooled = pair.sender.alloc(100_000).unwrap();
            pooled.copy_from_slice(&pattern(100_000));
            for _ in 0..20 {
                let op = pair.sender.post_send(pair.to, 0, pooled);
                let landing = pair.receiver.alloc(100_000).unwrap();
                assert!(*pair.receive(landing).unwrap() == pattern(100_000));
                pooled = pair.sent(op).buffer;
            }
        }
    });
    // Each pool message takes an offer and a reply. In frames it would take 13 more.
    assert!(counts.iter().all(|counts| counts.receive_cqes < 2 * 20 * 5), "{counts:?}");
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn a_short_message_on_a_connection_takes_one_doorbell_and_few_complete() {
    const MESSAGES: u64 = 6400;
    let counts = on(plain(), || {
        let mut pair = Pair::new(RcX);
        for _ in 0..MESSAGES / 64 {
            (0..64).for_each(|_| _ = pair.sender.post_send(pair.to, 0, pattern(8)));
            (0..64).for_each(|_| _ = pair.receive(Vec::with_capacity(8)).unwrap());
        }
    });
    for counts in counts {
        assert!((MESSAGES..MESSAGES * 11 / 10).contains(&counts.doorbells), "{counts}");
        assert!(
            counts.blueflame_copies >= MESSAGES && counts.send_cqes < MESSAGES / 10,
            "{counts}"
        );
    }
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn a_worker_that_is_dropped_is_closed_and_not_dead_to_its_peers() {
    on(plain(), || {
        for mut pair in [RcX, DcX, Rc, Xrc].map(Pair::new) {
            pair.pass(8);
            let Pair { mut sender, receiver, to, .. } = pair;
            let awaited = sender.post_recv(Selector::ANY.from_peer(to), Vec::new());
            drop(receiver);
            assert_eq!(sender.wait(awaited, LONG).unwrap().result(), Err(Error::PeerClosed(to)));
            let refusal = wait(|| (sender.progress(), sender.try_send(to, 0, &[]).err()).1);
            assert!(!matches!(refusal, Error::PeerFailed { cause: Cause::Died, .. }), "{refusal}");
        }
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn a_dc_peer_that_gave_the_link_up_is_noticed_though_its_goodbye_was_lost() {
    let lossy = |seed| Options {
        allow: vec![Rule::DeregisteredRemote],
        ..with_fault("lost-datagram=0.55", seed)
    };
    let counts = on((0..4).map(|n| lossy(n * 7919)), || {
        let mut pair = break_the_receivers_end();
        let awaited = pair.sender.post_recv(Selector::ANY.from_peer(pair.to), Vec::new());
        assert!(matches!(pair.sent(awaited).result(), Err(Error::PeerFailed { .. })));
    });
    assert!(counts.is_empty() || counts.iter().any(|counts| counts.faults > 0));
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn frames_that_a_dc_target_acknowledges_for_a_failed_link_are_not_delivered() {
    let no_goodbye =
        Options { allow: vec![Rule::DeregisteredRemote], ..with_fault("lost-datagram=1", 0) };
    on([no_goodbye], || {
        let Pair { mut sender, receiver, .. } = break_the_receivers_end();
        let to = sender.connect(&receiver.address()).unwrap();
        sender.send(to, 1, b"dropped", LONG).unwrap();
        let report = report(sender.close(to, LONG));
        assert_eq!((report.delivered, report.unknown), (0, 1));
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn what_a_dc_peer_took_before_it_closed_is_delivered_though_its_goodbye_was_lost() {
    on([with_fault("lost-datagram=1", 0)], || {
        let Pair { mut sender, mut receiver, to, .. } = Pair::new(DcX);
        sender.try_send(to, 1, b"taken").unwrap();
        receiver.recv(1, &mut [0; 5], LONG).unwrap();
        drop(receiver);
        assert_eq!(sender.close(to, LONG).unwrap().delivered, 1);
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn a_second_dc_link_is_heard_by_a_peer_that_missed_the_end_of_the_first() {
    on([Options { allow: vec![Rule::DeregisteredRemote], ..Options::default() }], || {
        let mut pair = break_the_receivers_end();
        let Pair { sender, receiver, from, .. } = &mut pair;
        let ended = receiver.post_recv(Selector::ANY.from_peer(*from), Vec::new());
        receiver.wait(ended, LONG).unwrap().result().unwrap_err();
        _ = receiver.close(*from, LONG);

        let again = receiver.connect(&sender.address()).unwrap();
        receiver.send(again, 9, b"again", LONG).unwrap();
        assert_eq!(receiver.close(again, LONG).unwrap().delivered, 1);
        assert_eq!(sender.recv(9, &mut [0; 5], LONG).unwrap().len, 5);
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn the_provider_and_the_raw_rings_talk_to_each_other() {
    on(plain(), || {
        for kinds in [[Rc, RcX], [RcX, Rc]] {
            let mut pair = Pair::between(kinds);
            [1, 8, 220, 3000, 20_000, ONE_READ].into_iter().for_each(|len| pair.pass(len));
            let chosen = [pair.sender.transport_to(pair.to), pair.receiver.transport_to(pair.from)];
            assert_eq!(chosen.map(|choice| choice.unwrap().unwrap().transport), kinds);
        }
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn a_worker_with_every_transport_serves_a_peer_of_each_at_once() {
    on(plain(), || {
        let mut hub = Worker::builder().close_timeout(Duration::ZERO).build().unwrap();
        let mut peers = [RcX, DcX, Rc, Xrc, Ud].map(|kind| {
            let worker =
                Worker::builder().transports([kind]).close_timeout(Duration::ZERO).build().unwrap();
            let peer = hub.connect(&worker.address()).unwrap();
            let chosen = hub.transport_to(peer).unwrap().unwrap().transport;
            assert_eq!(chosen, if kind == Rc { RcX } else { kind });
            (worker, peer)
        });
        for len in [8, 5000, ONE_READ] {
            for (worker, peer) in &mut peers {
                let back = worker.connect(&hub.address()).unwrap();
                hub.post_send(*peer, 0, pattern(len));
                let there = worker.post_recv(0, Vec::with_capacity(len));
                let echo = wait(|| (hub.progress(), worker.test(there)).1).buffer;
                worker.post_send(back, 1, echo);
                let again = hub.post_recv(1, Vec::with_capacity(len));
                assert!(*wait(|| (worker.progress(), hub.test(again)).1).buffer == pattern(len));
            }
        }
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn a_dc_frame_is_not_taken_for_one_of_the_link_whose_number_it_has() {
    on(plain(), || {
        let mut hub = Worker::builder().close_timeout(Duration::ZERO).build().unwrap();
        // The connections get the first numbers, and DC then counts its frames through them.
        let mut peers = [Ud, RcX, Xrc, Ud, DcX].map(|kind| {
            Worker::builder().transports([kind]).close_timeout(Duration::ZERO).build().unwrap()
        });
        for worker in &mut peers {
            let to_hub = worker.connect(&hub.address()).unwrap();
            for tag in 0..20 {
                worker.post_send(to_hub, tag, pattern(8));
                hub.post_recv(Selector::ANY, Vec::with_capacity(8));
                let received = wait(|| (worker.progress(), hub.poll()).1).into_received().unwrap();
                assert_eq!(received.result().unwrap().tag, tag);
            }
        }
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn ud_on_the_rings_talks_to_ud_on_the_provider_though_datagrams_are_lost() {
    let lossy = |link| Options { link, ..with_fault("lost-datagram=0.1", 1) };
    on([Link::InfiniBand, Link::Roce].map(lossy), || {
        // Beside `rc` alone it runs on the provider.
        for kinds in [[&[Ud][..], &[Rc, Ud]], [&[Rc, Ud], &[Ud]]] {
            let mut pair = Pair::of(kinds);
            [1, 8, 200, 1000, 5000, 8192, 300_000]
                .repeat(3)
                .into_iter()
                .for_each(|len| pair.pass(len));
            assert_eq!(pair.sender.transport_to(pair.to).unwrap().unwrap().transport, Ud);
            assert!(pair.sender.peer_counters(pair.to).unwrap().retries > 0);
        }
    });
}
