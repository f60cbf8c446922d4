use std::collections::VecDeque;
use std::rc::Rc;

use drainline_mlx5dv_sys::mlx5_wqe_av;

use super::{Memory, big_endian, pattern};
use crate::mlx5::doorbell::Doorbell;
use crate::mlx5::{
    AddressVector, Completion, LocalSlice, Outcome, Payload, PostError, QpNumber, RemoteAddress,
    Route, SendRing, Work,
};

const BLOCKS: usize = 16;
const QP: QpNumber = QpNumber::new(0xab_cdef);
const SLICE: LocalSlice = LocalSlice { address: 0x0102_0304_0506_0708, len: 8, key: 0x0a0b_0c0d };
const SLICE_BYTES: [u8; 16] = [0, 0, 0, 8, 10, 11, 12, 13, 1, 2, 3, 4, 5, 6, 7, 8];
const REMOTE: RemoteAddress = RemoteAddress { address: 0x1112_1314_1516_1718, key: 0x191a_1b1c };
const REMOTE_BYTES: [u8; 16] = [17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 0, 0, 0, 0];

struct Bench<R> {
    ring: SendRing<R>,
    memory: Memory,
    record: Memory,
    register: Rc<Memory>,
    doorbell: Rc<Doorbell>,
    /// The block at which the adapter will read next.
    next: usize,
}

struct Wqe {
    counter: u16,
    opcode: u8,
    flags: u8,
    immediate: u64,
    body: Vec<u8>,
    /// Every block, with its padding.
    raw: Vec<u8>,
}

impl<R: Route> Bench<R> {
    fn new(blueflame: usize) -> Self {
        let register = Rc::new(Memory::new(512));
        // SAFETY: the bench keeps the register.
        let doorbell = Rc::new(unsafe { Doorbell::new(register.start(), blueflame) });
        Self::sharing(register, doorbell)
    }

    fn sharing(register: Rc<Memory>, doorbell: Rc<Doorbell>) -> Self {
        // Twice the size, so that a write past the end is seen.
        let (memory, record) = (Memory::new(2 * BLOCKS * 64), Memory::new(4));
        let (blocks, bell) = (memory.start().cast(), doorbell.clone());
        // SAFETY: the bench keeps the memory.
        let ring = unsafe { SendRing::new(blocks, BLOCKS, QP, record.record(), bell, Rc::new(())) };
        Self { ring, memory, record, register, doorbell, next: 0 }
    }

    fn fetch(&mut self) -> Wqe {
        let block = |n: usize| self.memory.read((self.next + n) % BLOCKS * 64, 64);
        let segments = usize::from(block(0)[7]);
        let raw: Vec<u8> = (0..segments.div_ceil(4)).flat_map(block).collect();
        let counter = self.next as u16;
        assert_eq!(big_endian(&raw[..3]), counter.into());
        assert_eq!(raw[4..7], [0xab, 0xcd, 0xef]);
        assert_eq!(raw[8..11], [0; 3]);
        assert_eq!(self.memory.read(BLOCKS * 64, 256), [0; 256], "written past the end");
        self.next += raw.len() / 64;
        let (immediate, body) = (big_endian(&raw[12..16]), raw[16..segments * 16].to_vec());
        Wqe { counter, opcode: raw[3], flags: raw[11], immediate, body, raw }
    }

    fn complete(&mut self, counter: u16) {
        self.ring.complete(&Completion(Outcome { qp: QP, counter, result: Ok(()) })).unwrap();
    }

    /// Submits one request, and has it fetched and completed.
    fn run(&mut self, to: &R, work: Work) -> Wqe {
        self.register.write(0, &[0; 512]);
        let position = self.ring.submit(to, work).unwrap();
        let wqe = self.fetch();
        assert_eq!(self.recorded(), self.next as u16 as u64);
        self.complete(wqe.counter);
        assert_eq!((self.ring.completed(), self.ring.outstanding()), (position, 0));
        wqe
    }

    fn recorded(&self) -> u64 {
        big_endian(&self.record.read(0, 4))
    }
}

fn vector() -> (AddressVector, Vec<u8>) {
    let path = mlx5_wqe_av { rlid: 0x3132u16.to_be(), rgid: [9; 16], ..Default::default() };
    let mut bytes = vec![1, 2, 3, 4, 5, 6, 7, 8, 0x80, 0x21, 0x22, 0x23, 0, 0, 0x31, 0x32];
    bytes.extend([[0; 16], [9; 16]].concat());
    (AddressVector::new(path, QpNumber::new(0x21_2223), 0x0102_0304_0506_0708), bytes)
}

fn check_every_size_at_every_offset<R: Route>(to: R, route: &[u8]) {
    let mut bench = Bench::<R>::new(256);
    for (rest, tail) in [(LocalSlice::EMPTY, &[][..]), (SLICE, &SLICE_BYTES[..])] {
        let most = SendRing::<R>::MAX_INLINE - tail.len();
        for (len, offset) in (0..=most).flat_map(|len| (0..BLOCKS).map(move |at| (len, at))) {
            while bench.next % BLOCKS != offset {
                bench.run(&to, Work::nop());
            }
            let bytes = pattern(len, offset);
            let (header, body) = bytes.split_at(len.min(offset * 3));
            let wqe = bench.run(&to, Work::send(Payload::gather(header, body, rest)));

            let data = wqe.body.strip_prefix(route).unwrap().strip_suffix(tail).unwrap();
            if len == 0 {
                assert_eq!(data, []);
            } else {
                assert_eq!(big_endian(&data[..4]), 0x8000_0000 | len as u64);
                assert_eq!((&data[4..4 + len], data.len()), (&bytes[..], (len + 19) / 16 * 16));
            }
            let buffers = [0, 256].map(|at| bench.register.read(at, wqe.raw.len()));
            assert!(buffers.contains(&wqe.raw), "the BlueFlame copy differs from the ring");
        }
        let too_long = pattern(most + 1, 0);
        let work = Work::send(Payload::gather(&[], &too_long[..], rest));
        assert_eq!(bench.ring.post(&to, work), Err(PostError::TooLong));
    }
}

#[test]
fn every_size_at_every_offset_decodes_on_a_connection() {
    assert_eq!(SendRing::<()>::MAX_INLINE, 236);
    check_every_size_at_every_offset((), &[]);
}

#[test]
fn every_size_at_every_offset_decodes_behind_an_address_vector() {
    assert_eq!(SendRing::<AddressVector>::MAX_INLINE, 188);
    let (vector, bytes) = vector();
    check_every_size_at_every_offset(vector, &bytes);
}

#[test]
fn each_operation_has_its_opcode_and_segments_in_order() {
    let operands = |a: u64, b: u64| [a.to_be_bytes(), b.to_be_bytes()].concat();
    let atomic = |a, b| [&REMOTE_BYTES[..], &operands(a, b), &SLICE_BYTES].concat();
    let (data, rdma) = (Payload::registered(SLICE), [REMOTE_BYTES, SLICE_BYTES].concat());
    let cases = [
        (Work::send_with(data, 0x0102_0304), 0x0b, 0x0102_0304, SLICE_BYTES.to_vec()),
        (Work::write(data, REMOTE), 0x08, 0, rdma.clone()),
        (Work::write_with(Payload::empty(), REMOTE, 5), 0x09, 5, REMOTE_BYTES.to_vec()),
        (Work::read(REMOTE, SLICE), 0x10, 0, rdma),
        (Work::compare_swap(REMOTE, 3, 4, SLICE), 0x11, 0, atomic(4, 3)),
        (Work::fetch_add(REMOTE, 6, SLICE), 0x12, 0, atomic(6, 0)),
    ];
    let (vector, route) = vector();
    let mut bench = Bench::new(256);
    // An odd number of blocks in each round moves every request across the end of the ring.
    for _ in 0..BLOCKS {
        for (work, opcode, immediate, body) in &cases {
            let wqe = bench.run(&vector, work.signalled().fenced());
            assert_eq!((wqe.opcode, wqe.immediate, wqe.flags), (*opcode, *immediate, 0x88));
            assert_eq!(wqe.body, [&route[..], body].concat());
        }
        bench.run(&vector, Work::nop());
    }
}

#[test]
fn a_batch_rings_once_with_eight_bytes_of_its_last_request() {
    let mut bench = Bench::new(256);
    for len in [8, 100, 30] {
        bench.ring.post(&(), Work::send(Payload::inline(&pattern(len, 0)))).unwrap();
    }
    assert_eq!((bench.recorded(), bench.register.read(0, 512)), (0, vec![0; 512]));
    bench.ring.ring();
    bench.ring.ring();
    let [_, _, last] = [(); 3].map(|()| bench.fetch());
    assert_eq!(bench.recorded(), 4);
    assert_eq!(bench.register.read(0, 512), [&last.raw[..8], &[0; 504]].concat());
}

#[test]
fn rings_that_share_a_register_take_its_buffers_in_turn() {
    let first = Bench::<()>::new(256);
    let second = Bench::sharing(first.register.clone(), first.doorbell.clone());
    let mut benches = [first, second];
    for (turn, which) in [0, 1, 1, 0, 0, 0, 1].into_iter().enumerate() {
        let wqe = benches[which].run(&(), Work::send(Payload::inline(b"turn")));
        assert_eq!(benches[which].register.read(turn % 2 * 256, 64), wqe.raw);
    }
}

#[test]
fn without_blueflame_only_eight_bytes_are_rung_and_always_in_one_place() {
    let mut bench = Bench::new(0);
    for _ in 0..2 {
        let wqe = bench.run(&(), Work::send(Payload::inline(b"plain")));
        assert_eq!(bench.register.read(0, 512), [&wqe.raw[..8], &[0; 504]].concat());
    }
}

#[test]
fn room_is_exact_across_the_counter_wrap_with_unsignalled_work_of_mixed_sizes() {
    let mut bench = Bench::new(256);
    let mut signalled = VecDeque::new();
    let (bytes, mut freed, mut completions, mut was_exactly_full) = ([1; 236], 0, 0, false);
    let mut random = 1u32;
    while bench.next < 3 << 16 {
        random = random.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let blocks = (random >> 30) as usize + 1;
        let fits = bench.next + blocks - freed <= BLOCKS;
        let posted =
            bench.ring.submit(&(), Work::send(Payload::inline(&bytes[..blocks * 64 - 20])));
        assert_eq!(posted.err(), (!fits).then_some(PostError::Full));
        if fits {
            let wqe = bench.fetch();
            if wqe.flags & 0x08 != 0 {
                signalled.push_back((wqe.counter, bench.next));
            }
        } else {
            let (counter, end) = signalled.pop_front().expect("full, with no completion to come");
            bench.complete(counter);
            (freed, completions) = (end, completions + 1);
        }
        assert_eq!(bench.ring.outstanding(), bench.next - freed);
        was_exactly_full |= bench.ring.outstanding() == BLOCKS;
    }
    assert!(was_exactly_full);
    assert!(completions <= bench.next / (BLOCKS / 4), "signalled more than once a quarter");
}

#[test]
fn a_completion_of_another_queue_or_of_nothing_outstanding_is_refused() {
    let mut bench = Bench::new(256);
    let done = bench.run(&(), Work::nop());
    bench.ring.submit(&(), Work::nop()).unwrap();
    for (qp, counter) in [(QP, done.counter), (QP, 2), (QpNumber::new(1), 1)] {
        assert_eq!(bench.ring.complete(&Completion(Outcome { qp, counter, result: Ok(()) })), None);
    }
    assert_eq!(bench.ring.outstanding(), 1);
}

#[test]
fn asking_for_a_completion_adds_a_no_op_only_behind_unsignalled_work() {
    let mut bench = Bench::new(256);
    bench.ring.request_completion().unwrap();
    bench.ring.post(&vector().0, Work::send(Payload::empty())).unwrap();
    bench.ring.request_completion().unwrap();
    bench.ring.request_completion().unwrap();
    let [send, nop] = [(); 2].map(|()| bench.fetch());
    assert_eq!((send.flags, nop.opcode, nop.flags, nop.body.len()), (0, 0, 0x88, 48));
    assert_eq!(nop.body, send.body, "it goes where the work before it went");
    assert_eq!(bench.recorded(), 2);
}

#[test]
fn a_restarted_ring_begins_at_block_zero_and_its_positions_still_grow() {
    let mut bench = Bench::new(256);
    let before = bench.ring.submit(&(), Work::nop()).unwrap();
    bench.ring.restart();
    assert_eq!(bench.run(&(), Work::nop()).counter, 0);
    assert!(bench.ring.completed() > before);
}

#[test]
fn requests_from_a_failed_one_on_can_be_posted_again_on_another_ring() {
    for offset in 0..BLOCKS {
        let [mut failed, mut other] = [(); 2].map(|()| Bench::new(256));
        (0..offset).for_each(|_| drop(failed.run(&(), Work::nop())));
        let sent = [8, 200, 100, 0].map(|len| {
            let bytes = pattern(len, offset);
            let work = Work::send_with(Payload::inline(&bytes), len as u32).signalled();
            (failed.ring.submit(&(), work).unwrap(), failed.fetch())
        });
        let fault = Completion(Outcome { qp: QP, counter: sent[1].1.counter, result: Ok(()) });
        assert_eq!(failed.ring.complete_before(&fault), Some(sent[0].0));

        let saved: Vec<_> = failed.ring.unfinished().collect();
        assert_eq!(saved.len(), 3);
        for ((position, request), (first_position, first)) in saved.iter().zip(&sent[1..]) {
            other.ring.post_again(request).unwrap();
            let again = other.fetch();
            assert_eq!((position, &again.body), (first_position, &first.body));
            assert_eq!((again.opcode, again.immediate), (first.opcode, first.immediate));
        }
    }
}
