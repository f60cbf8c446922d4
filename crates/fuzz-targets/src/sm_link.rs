//! Two workers on shared memory, whose link and arena a third party rewrites between their calls.
//!
//! Payloads are all zeros, so any other word in the arena is part of a descriptor: of a body that was too long for the
//! ring, of a frame that went by a detour, or of a payload that was handed over. Rewrites aim at those, and so need no
//! knowledge of the layout.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    os::unix::fs::FileExt,
    path::Path,
    time::{Duration, Instant},
};

use drainline::{Completion, Direction, Error, OpId, Peer, Selector, TransportKind, Worker};
use drainline_sim::random::Choices;

use crate::take;

/// In the ring, in the arena, read in place if pooled, in pieces, and by rendezvous.
const LENGTHS: [usize; 6] = [8, 176, 177, 9000, 70_000, 300_000];
const LONGEST: usize = LENGTHS[LENGTHS.len() - 1];
/// More short messages than the ring holds.
const BURST: usize = 600;
const MOST_SENT: usize = 3 * BURST;
const ARENA_LEN: u64 = 64 << 20;
const PAGE: usize = 4096;
/// Only a hang lasts this long.
const PATIENCE: Duration = Duration::from_secs(30);

/// The start of the link's segment or of the arena.
struct Memory {
    file: File,
    start: u64,
    len: usize,
}

fn open(path: impl AsRef<Path>) -> File {
    File::options().read(true).write(true).open(path).expect("a process can open its own memory")
}

impl Memory {
    /// That of the only worker in this process.
    fn arena() -> Self {
        let is_arena = |target: &Path| target.to_string_lossy().contains("drainline-arena");
        let mut files = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
        let path = files.find(|path| fs::read_link(path).is_ok_and(|target| is_arena(&target)));
        Self { file: open(path.expect("a worker has an arena")), start: 0, len: 2 << 20 }
    }

    /// That of the only link, until both ends have dropped it, and short of its overflow. Its file is closed.
    fn segment() -> Option<Self> {
        let maps = fs::read_to_string("/proc/self/maps").unwrap();
        let line = maps.lines().find(|line| line.contains("drainline-link"))?;
        let start = u64::from_str_radix(line.split('-').next().unwrap(), 16).unwrap();
        Some(Self { file: open("/proc/self/mem"), start, len: 5 * PAGE })
    }

    /// The place and value of each word that is not zero, and of the one after.
    fn words(&self) -> Vec<(u64, u64)> {
        let (mut page, mut words) = ([0; PAGE], Vec::new());
        for start in (self.start..).step_by(PAGE).take(self.len / PAGE) {
            if self.file.read_exact_at(&mut page, start).is_ok() && page != [0; PAGE] {
                let values = page.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
                let mut before = 0;
                let is_near = |&(_, value): &_| std::mem::replace(&mut before, value) | value != 0;
                words.extend((start..).step_by(8).zip(values).filter(is_near));
            }
        }
        words
    }

    fn rewrite(&self, input: &mut &[u8]) {
        let words = self.words();
        let mut choose = || words[usize::from(u16::from_le_bytes(take(input))) % words.len()];
        let Some([(at, old), (_, other)]) = (!words.is_empty()).then(|| [choose(), choose()])
        else {
            return;
        };
        let new = match input.below(6) {
            0 => old ^ 1 << input.below(64),
            1 => old.wrapping_add_signed(i8::from_le_bytes(take(input)).into()),
            2 => other,
            3 => ARENA_LEN - input.below(256) as u64,
            4 => !(input.below(256) as u64),
            _ => u64::from_le_bytes(take(input)),
        };
        self.file.write_all_at(&new.to_le_bytes(), at).expect("shared memory is writable");
    }
}

/// A worker, its handle for the other, and its operations that have not completed.
struct End {
    worker: Worker,
    other: Peer,
    pending: BTreeSet<OpId>,
}

impl End {
    fn poll(&mut self) -> Option<Completion> {
        let completion = self.worker.poll()?;
        assert!(self.pending.remove(&completion.op()), "an operation completed twice");
        Some(completion)
    }
}

struct Sender {
    end: End,
    /// The lengths of the messages that were accepted, by tag.
    lengths: Vec<usize>,
}

impl Sender {
    fn send(&mut self, len: usize, pooled: bool) {
        let End { worker, other, pending } = &mut self.end;
        if self.lengths.len() == MOST_SENT {
            return;
        }
        let mut buffer = if pooled { worker.alloc(len).unwrap() } else { vec![0; len].into() };
        buffer.fill(0);
        pending.insert(worker.post_send(*other, self.lengths.len() as u64, buffer).id());
        let is_accepted = worker.status(*other).unwrap().sending == Direction::Open;
        self.lengths.extend(is_accepted.then_some(len));
    }

    fn abort(mut self) -> u64 {
        let report = match self.end.worker.abort(self.end.other) {
            Ok(report) | Err(Error::Undelivered { report, .. }) => report,
            Err(error) => panic!("{error}"),
        };
        let counted = report.delivered + report.undelivered + report.unknown;
        assert_eq!(counted, self.lengths.len() as u64, "{report}");
        while self.end.poll().is_some() {}
        assert!(self.end.pending.is_empty(), "an operation outlived its abort");
        report.delivered
    }
}

struct Receiver {
    end: End,
    /// The tag and length of each message that came whole, and whether it was all zeros.
    received: Vec<(u64, usize, bool)>,
    has_heard_the_end: bool,
}

impl Receiver {
    fn receive(&mut self, as_loan: bool) {
        let End { worker, other, pending } = &mut self.end;
        let from = Selector::ANY.from_peer(*other);
        // A sanitizer makes large allocations slow.
        let room = worker.probe(from).ok().flatten().map_or(LONGEST, |next| next.len.min(LONGEST));
        pending.insert(match as_loan {
            true => worker.post_recv_loan(from, room).id(),
            false => worker.post_recv(from, Vec::with_capacity(room)).id(),
        });
    }

    fn poll(&mut self) {
        while let Some(completion) = self.end.poll() {
            let (result, bytes) = match completion {
                Completion::Received(received) => (received.result(), received.buffer.into_vec()),
                Completion::Loaned(loaned) => (loaned.result(), loaned.loan.to_vec()),
                other => panic!("{other:?}"),
            };
            match result {
                Ok(envelope) => {
                    assert_eq!(bytes.len(), envelope.len);
                    self.received.push((envelope.tag, bytes.len(), bytes == vec![0; bytes.len()]));
                }
                Err(Error::Incomplete { .. } | Error::Truncated { .. }) => {}
                Err(Error::PeerClosed(_) | Error::PeerFailed { .. }) => {
                    self.has_heard_the_end = true
                }
                Err(error) => panic!("{error}"),
            }
        }
    }
}

fn worker() -> Worker {
    let builder = Worker::builder().transports([TransportKind::SharedMemory]);
    builder.close_timeout(Duration::ZERO).build().expect("a worker can be made")
}

/// With no rewrite, all that is reported delivered must arrive. With any, nothing may be read out of bounds, each
/// operation must end once, the report must add up, and the receiver must still hear a third worker.
pub fn sm_link(mut input: &[u8]) {
    let (mut sender, arena, mut receiver) = (worker(), Memory::arena(), worker());
    let to = sender.connect(&receiver.address()).unwrap();
    let from = receiver.connect(&sender.address()).unwrap();
    let end = |worker, other| End { worker, other, pending: BTreeSet::new() };
    let mut sender = Sender { end: end(sender, to), lengths: Vec::new() };
    let mut receiver =
        Receiver { end: end(receiver, from), received: Vec::new(), has_heard_the_end: false };
    sender.send(0, false);
    // The link is taken up at a time that no input decides, so that is waited for.
    receiver.end.worker.wait_until(PATIENCE, |worker| worker.probe(0).unwrap()).unwrap();

    let mut is_honest = true;
    while input.goes_on() {
        match input.below(12) {
            0..=2 => sender.send(input.pick(&LENGTHS), input.one_in(3)),
            3 => (0..BURST).for_each(|_| sender.send(8, false)),
            4 => _ = sender.end.pending.insert(sender.end.worker.post_flush(to).id()),
            5 => while sender.end.poll().is_some() {},
            6 | 7 => receiver.receive(input.one_in(3)),
            8 | 9 => receiver.poll(),
            choice => {
                let segment = (choice == 10).then(Memory::segment).flatten();
                segment.as_ref().unwrap_or(&arena).rewrite(&mut input);
                is_honest = false;
            }
        }
    }

    let (lengths, delivered) = (sender.lengths.clone(), sender.abort());
    let start = Instant::now();
    while !(receiver.has_heard_the_end && receiver.end.pending.is_empty()) {
        assert!(start.elapsed() < PATIENCE, "a receive outlived its peer");
        if receiver.end.pending.is_empty() {
            receiver.receive(false);
        }
        receiver.poll();
    }
    if is_honest {
        let is_right = |&(tag, len, is_zero): &_| lengths[tag as usize] == len && is_zero;
        assert!(receiver.received.iter().all(is_right), "{:?}", receiver.received);
        assert_eq!(receiver.received.len() as u64, delivered);
    }

    let (mut third, receiver) = (worker(), &mut receiver.end.worker);
    let (to, from) = (third.connect(&receiver.address()), receiver.connect(&third.address()));
    third.try_send(to.unwrap(), 1, &[7; 200]).unwrap();
    let mut bytes = [0; 200];
    receiver.recv(Selector::ANY.from_peer(from.unwrap()), &mut bytes, PATIENCE).unwrap();
    assert_eq!(bytes, [7; 200]);
}
