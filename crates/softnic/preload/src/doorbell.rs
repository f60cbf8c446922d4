//! Judges each store to a UAR page at the instant it is made, when the record and the ring can
//! still be compared with it, and turns doorbells into messages for the NIC.

use std::collections::BTreeMap;
use std::io;

use softnic_wire::{BLOCK, BUFFER, Head, Misuse, Queue, REGISTERS, Request, Ring};

const PAGE: usize = 4096;
const CQ_DOORBELL: usize = 0x20;

/// The doorbell pages of one open device.
#[derive(Default)]
pub struct Doorbells {
    /// The inode of the file that the pages map.
    inode: u64,
    /// The file offset of the page at each address.
    pages: BTreeMap<usize, u64>,
    queues: BTreeMap<u32, Queue>,
    /// The latest doorbell of each register, by the register's address.
    registers: BTreeMap<usize, Burst>,
    copies: u64,
    outbox: Vec<Request>,
}

/// A doorbell and the stores that continue it.
///
/// The processor combines the stores to one block, so after the first they may come in any order
/// and overlap, as those of `memmove` do. Blocks must be finished in turn.
struct Burst {
    head: Head,
    buffer: usize,
    /// One bit for each eight bytes stored.
    words: u64,
    /// The first store has been made a second time.
    echoed: bool,
    /// The register's previous doorbell used the same buffer.
    out_of_turn: bool,
    /// A fault has been reported, and the remaining stores would only repeat it.
    condemned: bool,
}

impl Burst {
    fn whole(&self) -> usize {
        usize::from(self.head.blocks()) * BLOCK
    }

    /// The bytes stored before the first gap.
    fn written(&self) -> usize {
        self.words.trailing_ones() as usize * 8
    }

    fn is_whole(&self) -> bool {
        self.written() == self.whole()
    }

    fn cut_short(&self) -> Option<Request> {
        (self.words > 1 && !self.is_whole() && !self.condemned).then(|| {
            let detail =
                format!("the copy ended after {} of {} bytes", self.written(), self.whole());
            Request::Misuse { kind: Misuse::Copy, head: Some(self.head), detail }
        })
    }

    fn extend(&mut self, ring: Ring, offset: usize, bytes: &[u8]) -> Result<(), (Misuse, String)> {
        let end = offset + bytes.len();
        if end > 8 && !ring.blueflame {
            return Err((Misuse::Store, "a WQE was copied to a register with no BlueFlame".into()));
        }
        if end > 8 && self.out_of_turn {
            return Err((Misuse::Turn, "the register's last doorbell used the same buffer".into()));
        }
        if offset / BLOCK > self.written() / BLOCK || end > self.whole().min(BUFFER) {
            let detail = format!("bytes {offset}..{end} came after the first {}", self.written());
            return Err((Misuse::Copy, detail));
        }
        self.words |= (1 << (end / 8)) - (1 << (offset / 8));
        for (at, &copied) in (offset..self.head.size()).zip(bytes) {
            // SAFETY: the ring of a live QP is mapped, and `locate` stays inside it.
            let held = unsafe { (ring.locate(self.head.index(), at) as *const u8).read_volatile() };
            if held != copied {
                let detail = format!("byte {at} is {copied:#04x}, but {held:#04x} in the ring");
                return Err((if at < 8 { Misuse::Store } else { Misuse::Copy }, detail));
            }
        }
        Ok(())
    }
}

fn register_of(address: usize) -> usize {
    address & !(2 * BUFFER - 1)
}

impl Doorbells {
    pub fn new(inode: u64) -> Self {
        Self { inode, ..Self::default() }
    }

    pub fn watch(&mut self, number: u32, queue: Queue) -> io::Result<()> {
        self.queues.insert(number, queue);
        if !self.pages.values().any(|&page| page == queue.page) {
            // `mmap` cannot be interposed, since UCX patches calls to it.
            let maps = std::fs::read("/proc/self/maps")?;
            let maps = String::from_utf8_lossy(&maps);
            self.pages = maps.lines().filter_map(|line| self.mapped(line)).flatten().collect();
        }
        Ok(())
    }

    /// The pages of this device in one line of `/proc/self/maps`.
    fn mapped(&self, line: &str) -> Option<impl Iterator<Item = (usize, u64)> + use<>> {
        let fields: Vec<_> = line.split_whitespace().collect();
        let [range, _, offset, _, inode, "/memfd:softnic-uar", ..] = fields[..] else {
            return None;
        };
        let hex = |text| usize::from_str_radix(text, 16).ok();
        let (start, end) = range.split_once('-')?;
        let pages =
            (hex(start)?..hex(end)?).step_by(PAGE).zip((hex(offset)? as u64..).step_by(PAGE));
        (inode.parse() == Ok(self.inode)).then_some(pages)
    }

    pub fn forget(&mut self, number: u32) {
        self.queues.remove(&number);
    }

    pub fn covers(&self, address: usize) -> bool {
        self.pages.contains_key(&(address & !(PAGE - 1)))
    }

    /// The count of BlueFlame copies, and a complaint for each that was left unfinished.
    pub fn finish(&mut self) -> (u64, Vec<Request>) {
        let registers = std::mem::take(&mut self.registers);
        (
            std::mem::take(&mut self.copies),
            registers.values().filter_map(Burst::cut_short).collect(),
        )
    }

    /// What the NIC must hear about a store of `bytes`, or of something unknown, at `address`.
    pub fn store(&mut self, address: usize, bytes: Option<&[u8]>) -> Vec<Request> {
        let offset = address % PAGE;
        match bytes.map(|bytes| (bytes, bytes.first_chunk())) {
            Some((bytes, Some(&word))) if offset == CQ_DOORBELL && bytes.len() == 8 => {
                self.arm(address, u64::from_be_bytes(word));
            }
            Some((bytes, Some(&word))) if offset >= REGISTERS && offset.is_multiple_of(8) => {
                if offset.is_multiple_of(BUFFER)
                    && !(bytes.len() > 8 && self.is_echo(address, Head(word)))
                {
                    self.ring(address, Head(word));
                }
                self.copy(address, bytes);
            }
            Some((bytes, _)) => {
                let detail =
                    format!("{} bytes were stored at page offset {offset:#x}", bytes.len());
                self.complain(Misuse::Store, None, detail);
            }
            None => {
                let detail =
                    format!("page offset {offset:#x} was touched by more than a plain store");
                self.complain(Misuse::Store, None, detail);
            }
        }
        std::mem::take(&mut self.outbox)
    }

    fn complain(&mut self, kind: Misuse, head: Option<Head>, detail: String) {
        self.outbox.push(Request::Misuse { kind, head, detail });
    }

    /// The record of queue `number`, if it is of the right kind and belongs to this page.
    fn record(&self, address: usize, number: u32, sends: bool) -> Option<u32> {
        let page = *self.pages.get(&(address & !(PAGE - 1)))?;
        let queue =
            self.queues.get(&number).filter(|q| q.page == page && q.ring.is_some() == sends)?;
        // SAFETY: the record of a live queue is mapped and aligned.
        Some(u32::from_be(unsafe { (queue.record as *const u32).read_volatile() }))
    }

    fn arm(&mut self, address: usize, doorbell: u64) {
        let (word, cq) = ((doorbell >> 32) as u32, doorbell as u32);
        let Some(record) = self.record(address, cq, false) else {
            return self.complain(Misuse::Store, None, format!("CQ {cq:#x} is not on this page"));
        };
        if record != word {
            let detail =
                format!("CQ {cq:#x} was armed with {word:#x} while its record held {record:#x}");
            self.complain(Misuse::Record, None, detail);
        }
        self.outbox.push(Request::Arm { cq, word });
    }

    fn is_echo(&mut self, buffer: usize, head: Head) -> bool {
        self.registers.get_mut(&register_of(buffer)).is_some_and(|last| {
            (last.buffer, last.head) == (buffer, head) && !std::mem::replace(&mut last.echoed, true)
        })
    }

    fn ring(&mut self, buffer: usize, head: Head) {
        let register = register_of(buffer);
        let last = self.registers.get(&register);
        self.outbox.extend(last.and_then(Burst::cut_short));
        let out_of_turn = last.is_some_and(|last| last.buffer == buffer);
        let record = self.record(buffer, head.qpn(), true);
        let burst = Burst {
            head,
            buffer,
            words: 0,
            echoed: false,
            out_of_turn,
            condemned: record.is_none(),
        };
        self.registers.insert(register, burst);
        match record {
            Some(record) => self.outbox.push(Request::Doorbell { head, record: record as u16 }),
            None => {
                let detail = format!("QP {:#x} has no send queue on this page", head.qpn());
                self.complain(Misuse::Store, Some(head), detail);
            }
        }
    }

    fn copy(&mut self, address: usize, bytes: &[u8]) {
        let (buffer, offset) = (address & !(BUFFER - 1), address % BUFFER);
        let burst = self.registers.get_mut(&register_of(address));
        let Some(burst) = burst.filter(|burst| burst.buffer == buffer) else {
            let detail = format!("byte {offset} of a buffer was stored before its first");
            return self.complain(Misuse::Copy, None, detail);
        };
        let ring = self.queues.get(&burst.head.qpn()).and_then(|queue| queue.ring);
        let Some(ring) = ring.filter(|_| !burst.condemned) else { return };
        let was_whole = burst.is_whole();
        match burst.extend(ring, offset, bytes) {
            Ok(()) => self.copies += u64::from(burst.is_whole() && !was_whole),
            Err((kind, detail)) => {
                burst.condemned = true;
                self.outbox.push(Request::Misuse { kind, head: Some(burst.head), detail });
            }
        }
    }
}
