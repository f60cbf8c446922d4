//! A client's address space, as the adapter reaches it.

use std::io::{IoSlice, IoSliceMut};

use nix::errno::Errno;
use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use nix::unistd::Pid;

#[derive(Debug, Clone, Copy)]
pub struct Memory(pub Pid);

#[derive(Debug, Clone, Copy)]
pub enum Inaccessible {
    /// The process has died, which is no fault of its driver.
    Gone,
    Unmapped {
        client: Memory,
        address: u64,
    },
}

impl Memory {
    pub fn pid(self) -> i32 {
        self.0.as_raw()
    }

    /// The process's locked-memory limit in bytes, if it has one.
    pub fn lock_limit(self) -> Option<u64> {
        let limits = std::fs::read_to_string(format!("/proc/{}/limits", self.0)).ok()?;
        let line = limits.lines().find_map(|line| line.strip_prefix("Max locked memory"))?;
        line.split_whitespace().next()?.parse().ok()
    }

    fn judge(
        self,
        moved: nix::Result<usize>,
        wanted: usize,
        address: u64,
    ) -> Result<(), Inaccessible> {
        match moved {
            Ok(moved) if moved == wanted => Ok(()),
            Err(Errno::ESRCH) => Err(Inaccessible::Gone),
            _ => Err(Inaccessible::Unmapped { client: self, address }),
        }
    }

    /// Why a read of address 0 fails, which is `EFAULT` for a process within reach.
    fn probe(self) -> Option<Errno> {
        process_vm_readv(
            self.0,
            &mut [IoSliceMut::new(&mut [0])],
            &[RemoteIoVec { base: 0, len: 1 }],
        )
        .err()
    }

    pub fn check_permission(self) -> nix::Result<()> {
        self.probe().filter(|&errno| errno != Errno::EFAULT).map_or(Ok(()), Err)
    }

    /// Whether the process has died, which its connection may not show yet.
    pub fn is_gone(self) -> bool {
        self.probe() == Some(Errno::ESRCH)
    }

    pub fn read(self, address: u64, out: &mut [u8]) -> Result<(), Inaccessible> {
        let remote = RemoteIoVec { base: address as usize, len: out.len() };
        let moved = process_vm_readv(self.0, &mut [IoSliceMut::new(out)], &[remote]);
        self.judge(moved, remote.len, address)
    }

    pub fn array<const N: usize>(self, address: u64) -> Result<[u8; N], Inaccessible> {
        let mut bytes = [0; N];
        self.read(address, &mut bytes).map(|()| bytes)
    }

    /// One word of a doorbell record.
    pub fn record(self, address: u64) -> Result<u32, Inaccessible> {
        // The kernel may copy byte by byte, and so see half of an update.
        let mut word = self.array(address)?;
        loop {
            match self.array(address)? {
                again if again == word => return Ok(u32::from_be_bytes(word)),
                again => word = again,
            }
        }
    }

    pub fn write(self, address: u64, bytes: &[u8]) -> Result<(), Inaccessible> {
        let remote = RemoteIoVec { base: address as usize, len: bytes.len() };
        self.judge(
            process_vm_writev(self.0, &[IoSlice::new(bytes)], &[remote]),
            remote.len,
            address,
        )
    }

    /// Writes so that whoever sees the last `tail` bytes also sees the rest, and all earlier writes.
    pub fn publish(self, address: u64, bytes: &[u8], tail: usize) -> Result<(), Inaccessible> {
        let (body, last) = bytes.split_at(bytes.len().saturating_sub(tail));
        self.write(address, body)?;
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        self.write(address + body.len() as u64, last)
    }

    /// Whether the kernel could pin this range.
    pub fn is_mapped(self, mut start: u64, end: u64, writable: bool) -> bool {
        let maps = std::fs::read(format!("/proc/{}/maps", self.0)).unwrap_or_default();
        let rights = if writable { "rw" } else { "r" };
        for (low, high, granted) in String::from_utf8_lossy(&maps).lines().filter_map(mapping) {
            if (low..high).contains(&start) && granted.starts_with(rights) {
                start = high;
            }
        }
        start >= end
    }
}

fn mapping(line: &str) -> Option<(u64, u64, &str)> {
    let (low, rest) = line.split_once('-')?;
    let (high, rights) = rest.split_once(' ')?;
    Some((u64::from_str_radix(low, 16).ok()?, u64::from_str_radix(high, 16).ok()?, rights))
}
