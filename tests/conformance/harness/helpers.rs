//! Payloads that can be checked, and waits that fail rather than hang.

use std::time::{Duration, Instant};

use drainline::{Buffer, Envelope, Error, Op, Outcome, Peer, Selector, Sent, Wanted, Worker};

/// A timeout that only a fault reaches.
pub const LONG: Duration = Duration::from_secs(120);
/// A timeout that is meant to be reached.
pub const SHORT: Duration = Duration::from_millis(30);

/// Sizes that take one frame, several eager frames, and a rendezvous, on every transport.
pub const ONE_FRAME: usize = 100;
pub const SEVERAL_FRAMES: usize = 20_000;
pub const RENDEZVOUS: usize = 600_000;

/// `count`, or a tenth of it where `CONFORMANCE_EMULATED` says that moving bytes is slow. Even a tenth has to be
/// enough for its case on a network.
pub fn scaled(count: usize) -> usize {
    if std::env::var_os("CONFORMANCE_EMULATED").is_some() { count.div_ceil(10) } else { count }
}

fn word(seed: u64, at: usize) -> [u8; 8] {
    (seed.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)
        ^ (at as u64).wrapping_mul(0xd134_2543_de82_ef95))
    .to_le_bytes()
}

/// Fills `bytes` so that every word depends on `seed` and on its place.
pub fn fill(bytes: &mut [u8], seed: u64) {
    let (words, rest) = bytes.as_chunks_mut();
    words.iter_mut().enumerate().for_each(|(at, place)| *place = word(seed, at));
    rest.copy_from_slice(&word(seed, words.len())[..rest.len()]);
}

pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed);
    bytes
}

#[track_caller]
pub fn check(bytes: &[u8], seed: u64, len: usize) {
    assert_eq!(bytes.len(), len, "the length of message {seed}");
    let (words, rest) = bytes.as_chunks();
    let wrong = words.iter().enumerate().position(|(at, found)| *found != word(seed, at));
    assert_eq!(wrong, None, "the first wrong word of message {seed}, of {len} bytes");
    assert_eq!(
        rest,
        &word(seed, words.len())[..rest.len()],
        "the end of message {seed}, of {len} bytes"
    );
}

pub trait Steps {
    /// The completion of `op`.
    fn finish<T: Outcome>(&mut self, op: Op<T>) -> T;

    /// Waits for each send to succeed.
    fn finish_sends(&mut self, sends: impl IntoIterator<Item = Op<Sent>>);

    /// Posts a send for each size, numbered from 0 in both tag and pattern.
    fn post_numbered(
        &mut self,
        peer: Peer,
        sizes: impl IntoIterator<Item = usize>,
    ) -> Vec<Op<Sent>>;

    /// A pool buffer with a pattern in it.
    fn pooled(&self, seed: u64, len: usize) -> Buffer;

    /// Receives a message and checks its payload.
    fn expect(&mut self, wanted: impl Into<Wanted>, seed: u64, len: usize) -> Envelope;

    /// Receives what `post_numbered` sent, with no help from the tags.
    fn expect_numbered(&mut self, peer: Peer, sizes: impl IntoIterator<Item = usize>);

    /// The error that a receive for any message of `peer` ends with.
    fn expect_end(&mut self, peer: Peer) -> Error;

    /// Polls until `condition` gives something.
    fn until<T>(&mut self, condition: impl FnMut(&mut Self) -> Option<T>) -> T;
}

impl Steps for Worker {
    #[track_caller]
    fn finish<T: Outcome>(&mut self, op: Op<T>) -> T {
        self.wait(op, LONG).expect("the operation completes")
    }

    #[track_caller]
    fn finish_sends(&mut self, sends: impl IntoIterator<Item = Op<Sent>>) {
        for send in sends {
            self.finish(send).result().unwrap();
        }
    }

    fn post_numbered(
        &mut self,
        peer: Peer,
        sizes: impl IntoIterator<Item = usize>,
    ) -> Vec<Op<Sent>> {
        (0..)
            .zip(sizes)
            .map(|(number, len)| self.post_send(peer, number, pattern(number, len)))
            .collect()
    }

    fn pooled(&self, seed: u64, len: usize) -> Buffer {
        let mut buffer = self.alloc(len).unwrap();
        fill(&mut buffer, seed);
        buffer
    }

    #[track_caller]
    fn expect(&mut self, wanted: impl Into<Wanted>, seed: u64, len: usize) -> Envelope {
        let op = self.post_recv(wanted, Vec::with_capacity(len + 1));
        let received = self.finish(op);
        let envelope = received.result().unwrap();
        assert_eq!(envelope.len, len, "the length of message {seed}");
        check(&received.buffer, seed, len);
        envelope
    }

    #[track_caller]
    fn expect_numbered(&mut self, peer: Peer, sizes: impl IntoIterator<Item = usize>) {
        for (number, len) in (0..).zip(sizes) {
            assert_eq!(self.expect(Selector::ANY.from_peer(peer), number, len).tag, number);
        }
    }

    #[track_caller]
    fn expect_end(&mut self, peer: Peer) -> Error {
        self.recv(Selector::ANY.from_peer(peer), &mut [], LONG)
            .expect_err("the peer has no message left")
    }

    #[track_caller]
    fn until<T>(&mut self, mut condition: impl FnMut(&mut Self) -> Option<T>) -> T {
        let start = Instant::now();
        loop {
            if let Some(result) = condition(self) {
                return result;
            }
            assert!(start.elapsed() < LONG, "the condition never came to hold");
            self.progress();
            std::thread::yield_now();
        }
    }
}

/// How many descriptors, and how many mappings of the library's files, this process has.
pub fn resources() -> (usize, usize) {
    let mappings = std::fs::read_to_string("/proc/self/maps").unwrap();
    (
        std::fs::read_dir("/proc/self/fd").unwrap().count(),
        mappings.matches("drainline-link").count(),
    )
}
