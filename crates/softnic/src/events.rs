//! The descriptors on which a client reads asynchronous events and completion events.

use std::fs::{File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use crate::memory::Memory;

/// The kernel's numbers for asynchronous events.
#[derive(Debug, Clone, Copy)]
pub enum Event {
    CqError = 0,
    QpRequestError = 2,
    QpAccessError = 3,
    PortActive = 9,
    PortError = 10,
    LastWqeReached = 16,
}

impl Event {
    pub const SIZE: usize = 16;

    /// The event as it is read, about the object that the client calls `handle`.
    pub fn about(self, handle: u64) -> Vec<u8> {
        [&handle.to_ne_bytes()[..], &(self as u32).to_ne_bytes(), &[0; 4]].concat()
    }
}

/// Opens, for reading and writing without blocking, what a client holds as descriptor `fd`.
pub fn borrow(client: Memory, fd: i32) -> io::Result<File> {
    let path = format!("/proc/{}/fd/{fd}", client.pid());
    OpenOptions::new().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)
}

/// A pipe of fixed-size events, each of which starts with its object's handle.
pub struct Channel {
    pub pipe: File,
    pub event_size: usize,
}

impl Channel {
    /// Returns how many events were queued: none if thousands are already unread.
    pub fn post(&mut self, event: &[u8]) -> u32 {
        self.pipe.write_all(event).is_ok().into()
    }

    /// Takes back the unread events of an object that is being destroyed, as the kernel does, and
    /// returns how many there were.
    pub fn withdraw(&mut self, handle: u64) -> u32 {
        let mut unread = Vec::new();
        // Ends in `WouldBlock`, with everything read.
        let _ = self.pipe.read_to_end(&mut unread);
        let (withdrawn, kept): (Vec<_>, Vec<_>) = unread
            .chunks(self.event_size)
            .partition(|event| event.starts_with(&handle.to_ne_bytes()));
        for event in kept {
            self.post(event);
        }
        withdrawn.len() as u32
    }
}
