use super::{Memory, big_endian, pattern};
use crate::mlx5::cq::CqRing;
use crate::mlx5::receiver::ReceiveRings;
use crate::mlx5::srq::SrqRing;
use crate::mlx5::{Cqe, Fault, LocalSlice, Message, Outcome, QpNumber};

const SLOTS: usize = 8;
const CQES: usize = SLOTS;
const LEN: usize = 128;

struct Bench {
    rings: ReceiveRings,
    cq: Memory,
    srq: Memory,
    srq_record: Memory,
    buffers: Memory,
    stride: usize,
    produced: usize,
    /// The next entry of the list, and how many have been taken from it.
    head: usize,
    taken: u16,
}

fn entry(op_own: u8, counter: u16, len: u32) -> [u8; 64] {
    let mut entry = [0xee; 64];
    entry[36..40].copy_from_slice(&[1, 2, 3, 4]);
    entry[44..48].copy_from_slice(&len.to_be_bytes());
    entry[54..60].copy_from_slice(&[0x93, 0x22, 0x0a, 0x12, 0x34, 0x56]);
    entry[60..62].copy_from_slice(&counter.to_be_bytes());
    entry[63] = op_own;
    entry
}

impl Bench {
    fn new(stride: usize) -> Self {
        let [cq, srq, srq_record, buffers] =
            [CQES * stride, SLOTS * 32, 4, SLOTS * LEN].map(Memory::new);
        let buffer = |slot| LocalSlice { address: (slot * LEN) as u64, len: LEN as u32, key: 7 };
        // SAFETY: the bench keeps all of the memory.
        let rings = unsafe {
            ReceiveRings::new(
                CqRing::new(cq.start(), CQES, stride),
                SrqRing::new(srq.start().cast(), SLOTS, srq_record.record(), buffer),
                buffers.start(),
                LEN,
            )
        };
        let (produced, head, taken) = (0, 0, 0);
        Self { rings, cq, srq, srq_record, buffers, stride, produced, head, taken }
    }

    /// Takes the next posted entry, following the links.
    fn take(&mut self) -> Option<usize> {
        if big_endian(&self.srq_record.read(0, 4)) == self.taken.into() {
            return None;
        }
        let (slot, wqe) = (self.head, self.srq.read(self.head * 32, 32));
        let data = [16..20, 20..24, 24..32].map(|field| big_endian(&wqe[field]) as usize);
        assert_eq!(data, [LEN, 7, slot * LEN]);
        self.head = big_endian(&wqe[2..4]) as usize;
        self.taken = self.taken.wrapping_add(1);
        Some(slot)
    }

    /// Writes a completion, and returns where its entry starts.
    fn complete(&mut self, mut entry: [u8; 64]) -> usize {
        entry[63] |= (self.produced / CQES % 2) as u8;
        let at = self.produced % CQES * self.stride;
        self.cq.write(at + self.stride - 64, &entry);
        self.produced += 1;
        at
    }

    fn deliver(&mut self, slot: usize, bytes: &[u8]) {
        let entry = |format: u8| entry(0x20 | format, slot as u16, bytes.len() as u32);
        if bytes.len() <= 32 {
            let at = self.complete(entry(4));
            self.cq.write(at + self.stride - 64, bytes);
        } else if bytes.len() <= 64 && self.stride == 128 {
            let at = self.complete(entry(8));
            self.cq.write(at, bytes);
        } else {
            self.buffers.write(slot * LEN, bytes);
            self.complete(entry(0));
        }
    }

    fn receive(&mut self) -> Option<Vec<u8>> {
        self.rings.poll().map(|arrival| arrival.message.unwrap().bytes.to_vec())
    }
}

#[test]
fn every_length_arrives_once_wherever_the_adapter_puts_it() {
    for mut bench in [64, 128].map(Bench::new) {
        for len in 0..=LEN {
            assert_eq!(bench.receive(), None);
            let slot = bench.take().unwrap();
            bench.deliver(slot, &pattern(len, len));
            assert_eq!(bench.receive(), Some(pattern(len, len)));
        }
    }
}

#[test]
fn entries_completed_out_of_order_are_all_posted_again_across_the_counter_wrap() {
    let mut bench = Bench::new(64);
    let mut held = Vec::new();
    let mut lent = None;
    for round in 0..70_000 {
        while let Some(slot) = bench.take() {
            assert!(!held.contains(&slot), "posted twice");
            assert_ne!(Some(slot), lent, "posted while its bytes are lent");
            held.push(slot);
        }
        assert_eq!(held.len(), SLOTS - 1);
        let slot = held.swap_remove(round * round / 3 % held.len());
        bench.deliver(slot, &pattern(70, round));
        assert_eq!(bench.receive(), Some(pattern(70, round)));
        lent = Some(slot);
    }
}

#[test]
fn the_quick_poll_takes_only_intact_sends_with_a_word() {
    let mut bench = Bench::new(64);
    bench.buffers.write(3 * LEN, b"third");
    for opcode in [1, 2, 3, 14].into_iter().cycle().take(3 * CQES + 1) {
        assert_eq!(bench.rings.poll_send_with(), None);
        bench.complete(entry(opcode << 4, 3, 5));
        let quick = (QpNumber::new(0x12_3456), 0x0102_0304, &b"third"[..]);
        assert_eq!(bench.rings.poll_send_with(), (opcode == 3).then_some(quick));
        assert_eq!(bench.rings.poll().is_some(), opcode != 3);
    }
}

#[test]
fn an_aborted_receive_is_reported_and_its_entry_posted_again() {
    let mut bench = Bench::new(128);
    for _ in 0..3 * SLOTS {
        let slot = bench.take().unwrap();
        bench.complete(entry(0xe0, slot as u16, 0));
        let arrival = bench.rings.poll().unwrap();
        assert_eq!(arrival.qp, QpNumber::new(0x12_3456));
        assert_eq!(arrival.message, Err(Fault { syndrome: 0x22, vendor: 0x93 }));
    }
}

#[test]
fn a_write_with_an_immediate_lends_no_bytes() {
    let mut bench = Bench::new(64);
    bench.complete(entry(0x10, 0, 1 << 20));
    let message = Message { bytes: &[], immediate: Some(0x0102_0304) };
    assert_eq!(bench.rings.poll().unwrap().message, Ok(message));
}

#[test]
fn impossible_lengths_and_indices_stay_in_bounds() {
    for (stride, format, len) in [(64, 0, LEN), (64, 4, 32), (64, 8, 0), (128, 8, 64)] {
        let mut bench = Bench::new(stride);
        bench.complete(entry(0x20 | format, u16::MAX, u32::MAX));
        assert_eq!(bench.receive().unwrap().len(), len);
    }
}

#[test]
fn every_last_byte_parses_as_its_opcode_says() {
    let (qp, counter) = (QpNumber::new(0x12_3456), 0xfffe);
    let fault = Fault { syndrome: 0x22, vendor: 0x93 };
    for op_own in 0..=u8::MAX {
        match (op_own >> 4, Cqe::parse(&entry(op_own, counter, 9))) {
            (0, cqe) => assert_eq!(cqe, Cqe::Send(Outcome { qp, counter, result: Ok(()) })),
            (13, cqe) => assert_eq!(cqe, Cqe::Send(Outcome { qp, counter, result: Err(fault) })),
            (opcode @ (1..=3 | 14), Cqe::Receive(receipt)) => {
                assert_eq!((receipt.qp, receipt.slot), (qp, counter));
                assert_eq!(receipt.immediate, (opcode % 2 == 1).then_some(0x0102_0304));
                assert_eq!(receipt.result.err(), (opcode == 14).then_some(fault));
            }
            (opcode, cqe) => assert_eq!(cqe, Cqe::Other(opcode)),
        }
    }
}
