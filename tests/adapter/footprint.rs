//! What a peer costs in memory, as the allocator counts it.

use std::{alloc::System, time::Duration};

use drainline::{Address, Buffer, Selector, TransportKind::DcX, Worker};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

use crate::{on, pattern, plain, wait};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const MOST_BYTES: isize = 256;
/// This many fill the tables that double, and leave the hash tables half empty.
const PEERS: usize = 128;

/// A worker, and the bytes that its calls have left allocated.
struct Hub {
    worker: Worker,
    bytes: isize,
}

impl Hub {
    fn new() -> Self {
        Self { worker: dc_worker(), bytes: 0 }
    }

    fn call<T>(&mut self, call: impl FnOnce(&mut Worker) -> T) -> T {
        let region = Region::new(ALLOCATOR);
        let outcome = call(&mut self.worker);
        let change = region.change();
        self.bytes += change.bytes_allocated as isize - change.bytes_deallocated as isize;
        outcome
    }

    /// Sends `spoke` a short message and a long one, and receives the same.
    fn exchange(&mut self, spoke: &mut Worker) {
        let there = self.call(|hub| hub.connect(&spoke.address())).unwrap();
        let back = spoke.connect(&self.worker.address()).unwrap();
        for len in [8, 70_000] {
            let [out, echo] = [(); 2].map(|()| Buffer::from(pattern(len)));
            let [landing, echo_landing] = [(); 2].map(|()| Buffer::from(Vec::with_capacity(len)));
            let (_, theirs) = (spoke.post_send(back, 0, echo), spoke.post_recv(0, landing));
            let (send, ours) =
                self.call(|hub| (hub.post_send(there, 0, out), hub.post_recv(0, echo_landing)));
            let echoed = wait(|| (spoke.progress(), self.call(|hub| hub.test(ours))).1);
            let arrived = wait(|| (self.call(Worker::progress), spoke.test(theirs)).1);
            wait(|| (spoke.progress(), self.call(|hub| hub.test(send))).1).result().unwrap();
            assert!(*echoed.buffer == pattern(len) && *arrived.buffer == pattern(len));
        }
    }

    fn wait_until_each_peer_costs_little(&mut self) {
        wait(|| {
            self.call(|hub| hub.wait_any(Duration::from_millis(100)));
            println!("{} bytes for each peer", self.bytes / PEERS as isize);
            (self.bytes <= MOST_BYTES * PEERS as isize).then_some(())
        });
    }
}

fn dc_worker() -> Worker {
    Worker::builder().transports([DcX]).dc_initiators(1).receive_buffers(31).build().unwrap()
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn an_unused_peer_costs_at_most_256_bytes() {
    on(plain(), || {
        let mut hub = Hub::new();
        for number in 1..=PEERS {
            let mut bytes = hub.worker.address().as_bytes().to_vec();
            bytes[2] ^= number as u8;
            let address = Address::from_bytes(&bytes).unwrap();
            hub.call(|hub| hub.connect(&address)).unwrap();
        }
        assert_eq!(hub.worker.peers().len(), PEERS);
        assert!(hub.bytes <= MOST_BYTES * PEERS as isize, "{}", hub.bytes);
    });
}

#[test]
#[ignore = "needs libibverbs1 and ibverbs-providers"]
fn an_idle_dc_peer_costs_at_most_256_bytes_and_goes_on_where_it_left_off() {
    on(plain(), || {
        let (mut hub, mut spokes) = (Hub::new(), [(); PEERS].map(|()| dc_worker()));
        // The first makes what all of them share, and stays as it is while a receive awaits it.
        hub.exchange(&mut spokes[0]);
        let first = hub.worker.peers()[0];
        hub.worker.post_recv(Selector::masked(1, u64::MAX).from_peer(first), Buffer::default());
        hub.bytes = 0;
        spokes[1..].iter_mut().for_each(|spoke| hub.exchange(spoke));
        let counters = hub.worker.counters();
        hub.wait_until_each_peer_costs_little();
        assert_eq!(hub.worker.counters(), counters);

        spokes.iter_mut().for_each(|spoke| hub.exchange(spoke));
        assert_eq!(hub.worker.close_all(None).unwrap().delivered, 4 * PEERS as u64);
        drop(hub);
    });
}
