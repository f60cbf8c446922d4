//! Registered memory, and the checks that a key must pass.

use std::collections::btree_map::{BTreeMap, Entry};

use super::Owner;
use crate::Rule;
use crate::memory::Memory;
use crate::rule::Breach;
use crate::wqe::Pointer;

pub const LOCAL_WRITE: u32 = 1;
pub const REMOTE_WRITE: u32 = 2;
pub const REMOTE_READ: u32 = 4;
pub const REMOTE_ATOMIC: u32 = 8;

const FIRST_INDEX: u32 = 0x1000;
const INDICES: u32 = (1 << 24) - FIRST_INDEX;

pub struct Region {
    pub owner: Owner,
    pub domain: u32,
    /// The address that WQEs use for its first byte.
    pub base: u64,
    /// Where that byte lies in the process.
    pub start: u64,
    pub length: u64,
    pub access: u32,
}

/// Keys are not reused for millions of registrations, so a stale one is told from a wrong one.
#[derive(Default)]
pub struct Regions {
    live: BTreeMap<u32, Region>,
    issued: u64,
}

fn key_of(index: u32) -> u32 {
    index << 8 | index.wrapping_mul(0x9d) & 0xff
}

impl Regions {
    pub fn insert(&mut self, region: Region) -> u32 {
        loop {
            let key = key_of(FIRST_INDEX + (self.issued % u64::from(INDICES)) as u32);
            self.issued += 1;
            if let Entry::Vacant(entry) = self.live.entry(key) {
                entry.insert(region);
                return key;
            }
        }
    }

    pub fn remove(&mut self, owner: Owner, key: u32) -> Option<Region> {
        self.live.get(&key).filter(|region| region.owner.context == owner.context)?;
        self.live.remove(&key)
    }

    pub fn retain(&mut self, keep: impl Fn(&Region) -> bool) {
        self.live.retain(|_, region| keep(region));
    }

    pub fn any_in(&self, domain: u32) -> bool {
        self.live.values().any(|region| region.domain == domain)
    }

    /// How much one process has registered.
    pub fn bytes_of(&self, process: Memory) -> u64 {
        let its = self.live.values().filter(|region| region.owner.memory.pid() == process.pid());
        its.map(|region| region.length).sum()
    }

    fn was_issued(&self, key: u32) -> bool {
        let serial = (key >> 8).checked_sub(FIRST_INDEX);
        key == key_of(key >> 8) && serial.is_some_and(|serial| u64::from(serial) < self.issued)
    }

    /// Where `pointer` lies in its process, if a queue of `domain` may use it with `right`, which
    /// is 0 for a local read.
    pub fn translate(&self, pointer: Pointer, domain: u32, right: u32) -> Result<u64, Breach> {
        let (wrong, stale) = match right {
            0 | LOCAL_WRITE => (Rule::LocalKey, Rule::DeregisteredLocal),
            _ => (Rule::RemoteKey, Rule::DeregisteredRemote),
        };
        let refuse = |rule, why: &str| Err((rule, format!("{pointer} {why}")));
        let Some(region) = self.live.get(&pointer.key) else {
            return match self.was_issued(pointer.key) {
                true => refuse(stale, "names a region that was deregistered"),
                false => refuse(wrong, "names no region"),
            };
        };
        let offset = pointer.address.wrapping_sub(region.base);
        if region.domain != domain {
            refuse(wrong, "names a region of another protection domain")
        } else if offset.checked_add(pointer.length).is_none_or(|end| end > region.length) {
            refuse(wrong, &format!("lies outside its region, {:#x}+{}", region.base, region.length))
        } else if region.access & right != right {
            refuse(wrong, &format!("needs access {right:#x}, and has {:#x}", region.access))
        } else {
            Ok(region.start + offset)
        }
    }
}
