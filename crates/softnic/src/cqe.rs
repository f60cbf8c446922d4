//! Builds and describes completion queue entries, as laid out in rdma-core's `mlx5dv.h`.

use std::fmt;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Request = 0,
    WriteImm = 1,
    Send = 2,
    SendImm = 3,
    RequestError = 13,
    ReceiveError = 14,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Syndrome {
    LocalLength = 0x01,
    LocalOperation = 0x02,
    LocalProtection = 0x04,
    Flushed = 0x05,
    RemoteInvalidRequest = 0x12,
    RemoteAccess = 0x13,
    RemoteOperation = 0x14,
    RetriesExceeded = 0x15,
    RnrRetriesExceeded = 0x16,
    Aborted = 0x22,
}

/// Who sent a message that was received.
#[derive(Debug, Clone, Copy, Default)]
pub struct Source {
    pub qpn: u32,
    pub lid: u16,
    /// The service level, or on RoCE the packet type, with bit 4 set if a header was received.
    pub flags: u8,
}

#[derive(Debug, Default)]
pub struct Cqe {
    pub kind: Kind,
    pub syndrome: Option<Syndrome>,
    pub qpn: u32,
    pub user_index: u32,
    /// A send WQE's first block, a receive's count, or an SRQ entry's index.
    pub counter: u16,
    pub send_opcode: u8,
    pub length: u32,
    pub immediate: u32,
    pub solicited: bool,
    pub source: Source,
    /// A payload that travels in the entry: at most half of it.
    pub scattered: Vec<u8>,
}

impl Cqe {
    pub fn is_send(&self) -> bool {
        matches!(self.kind, Kind::Request | Kind::RequestError)
    }

    /// The entry for a ring of 64- or 128-byte entries, on a pass of the given parity.
    pub fn bytes(&self, size: usize, owner: bool) -> Vec<u8> {
        let mut entry = vec![0; size];
        let start = size - 64;
        let mut put = |at: usize, bytes: &[u8]| entry[at..at + bytes.len()].copy_from_slice(bytes);
        put(start + 22, &self.source.lid.to_be_bytes());
        put(start + 24, &(u32::from(self.source.flags) << 24 | self.source.qpn).to_be_bytes());
        put(start + 32, &self.user_index.to_be_bytes());
        put(start + 36, &self.immediate.to_be_bytes());
        put(start + 44, &self.length.to_be_bytes());
        if let Some(syndrome) = self.syndrome {
            // The vendor code that drivers know to mean a message that its sender gave up.
            let vendor = if syndrome == Syndrome::Aborted { 0x99 } else { 0 };
            put(start + 54, &[vendor, syndrome as u8]);
        }
        put(start + 56, &(u32::from(self.send_opcode) << 24 | self.qpn).to_be_bytes());
        put(start + 60, &self.counter.to_be_bytes());
        let (format, at) = match self.scattered.len() {
            0 => (0, 0),
            1..=32 => (1, start),
            _ => (2, 0),
        };
        put(at, &self.scattered);
        let op_own =
            (self.kind as u8) << 4 | format << 2 | u8::from(self.solicited) << 1 | u8::from(owner);
        put(start + 63, &[op_own]);
        entry
    }
}

impl fmt::Display for Cqe {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} qp={:#x} counter={}", self.kind, self.qpn, self.counter)?;
        if let Some(syndrome) = self.syndrome {
            return write!(f, " syndrome={:#04x} ({syndrome:?})", syndrome as u8);
        }
        write!(f, " length={}", self.length)?;
        if !self.is_send() {
            write!(f, " from={:#x} imm={:#x}", self.source.qpn, self.immediate)?;
        }
        f.write_str(if self.scattered.is_empty() { "" } else { " scattered" })
    }
}
