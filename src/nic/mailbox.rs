//! The datagram queue that carries handshakes.
//!
//! It has receive buffers of its own, so that calls and frames cannot crowd each other out.

use std::collections::VecDeque;

use super::{
    datagram_queue::{DatagramQueue, Destination},
    driver::{Driver, Inbox},
    wire::{self, Packet},
};
use crate::{
    Address,
    mlx5::{CqeSize, Error, Message, UdAddress},
};

const BUFFERS: usize = 511;
/// Past this many waiting for the send queue, packets are lost, as any datagram may be.
const MOST_WAITING: usize = 1 << 14;

pub(super) struct Mailbox {
    outbox: DatagramQueue,
    inbox: Inbox,
    waiting: VecDeque<(Destination, [u8; Packet::LEN])>,
}

impl Mailbox {
    pub fn new(driver: &Driver, worker: &Address) -> Result<Self, Error> {
        let inbox =
            driver.inbox(BUFFERS, Message::DATAGRAM_GAP + Packet::LEN, CqeSize::Bytes64, None)?;
        let outbox = DatagramQueue::new(&inbox, wire::mailbox_key(worker), Packet::LEN)?;
        Ok(Self { outbox, inbox, waiting: VecDeque::new() })
    }

    pub fn address(&self) -> UdAddress {
        self.outbox.address
    }

    pub fn send(&mut self, to: Destination, bytes: [u8; Packet::LEN]) {
        if self.waiting.len() < MOST_WAITING {
            self.waiting.push_back((to, bytes));
        }
        self.flush();
    }

    /// Posts what is waiting, and says whether everything has left.
    pub fn flush(&mut self) -> bool {
        let was_done = self.outbox.reap() && self.waiting.is_empty();
        while let Some((to, _)) =
            self.waiting.pop_front_if(|(to, bytes)| self.outbox.post(to, 0, bytes, true))
        {
            self.outbox.retire(&to);
        }
        was_done
    }

    #[inline]
    pub fn needs_attention(&mut self) -> bool {
        self.inbox.is_ready() || !self.waiting.is_empty()
    }

    /// Asks for a wake-up at the next datagram, and says whether nothing needs attention.
    pub fn arm(&mut self) -> bool {
        self.inbox.arm() && self.waiting.is_empty()
    }

    /// The next valid packet for `worker`, among at most one queue's worth of datagrams.
    pub fn receive(&mut self, worker: &Address) -> Option<Packet> {
        for _ in 0..BUFFERS {
            let (_, received) = self.inbox.poll()?;
            let bytes = received.ok().and_then(|(_, bytes)| bytes.get(Message::DATAGRAM_GAP..));
            if let Some(packet) = bytes.and_then(|bytes| Packet::parse(bytes, worker)) {
                return Some(packet);
            }
        }
        None
    }
}
