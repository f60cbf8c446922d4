//! A link's RDMA transfers: pulls of large payloads, and gets and puts on windows. They are posted in pieces, and
//! finish in order.

use std::collections::VecDeque;

use super::{
    lane::{Rdma, Toward},
    link::{Links, State},
    receive::Protocol,
    rendezvous::Pinned,
};
use crate::{
    memory::Memory,
    mlx5::{Access, RemoteAddress},
    proto::{Cause, Pull, PullId, Remote},
};

/// The longest read, which bounds how long a pull keeps its lane from other work.
const PIECE: usize = 4 << 20;
/// The same on Soft-RoCE, where long requests on a lossy link make a live peer seem dead. Each packet that a write loses
/// costs a retry, which only an acknowledgement gives back, and each that a read loses has all later reads served again.
const SOFT_ROCE_PIECE: usize = 16 << 10;
const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;

struct Transfer {
    id: PullId,
    /// Drops before the buffer.
    pinned: Pinned,
    buffer: Memory,
    from: RemoteAddress,
    toward: Toward,
    length: usize,
}

#[derive(Default)]
pub(super) struct Transfers {
    queue: VecDeque<Transfer>,
    /// How many at the front have been posted whole, and how much of the next.
    posted: usize,
    posted_bytes: usize,
    /// How many at the front have completed.
    pub finished: usize,
}

impl Transfers {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    fn report_finished(&mut self, sink: &mut impl Protocol) {
        self.posted -= self.finished;
        for transfer in self.queue.drain(..std::mem::take(&mut self.finished)) {
            let Transfer { id, pinned, mut buffer, length, .. } = transfer;
            drop(pinned);
            // SAFETY: the device has written that many bytes, which the buffer had room for.
            unsafe { buffer.set_len(length) };
            sink.pulled(id, buffer, Ok(()));
        }
    }

    /// Ends every pull of a link that is down. Unless the device is known to have `stopped`, the buffers of
    /// unfinished ones are leaked.
    pub fn end(mut self, cause: Cause, stopped: bool, sink: &mut impl Protocol) {
        self.report_finished(sink);
        for Transfer { id, pinned, mut buffer, .. } in self.queue {
            drop(pinned);
            if !stopped {
                std::mem::forget(std::mem::replace(&mut buffer, Vec::new().into()));
            }
            sink.pulled(id, buffer, Err(cause));
        }
    }
}

impl Links {
    pub fn transfer(
        &mut self,
        index: usize,
        toward: Toward,
        remote: Remote,
        length: usize,
        buffer: Memory,
        id: PullId,
    ) -> Pull<Memory> {
        let link = &mut self.table[index];
        if link.state == State::Down {
            return Pull::Ended(buffer, Err(Cause::Died));
        } else if link.datagrams().is_some() {
            return Pull::Unable(buffer);
        }
        let access = match toward {
            Toward::Us => Access::LOCAL_WRITE,
            Toward::Peer => Access::empty(),
        };
        let Some(pinned) = self.exposures.pin(&self.device, &buffer, length, access) else {
            return Pull::Unable(buffer);
        };
        let from = RemoteAddress { address: remote.address, key: remote.key };
        let transfers = link.transfers.get_or_insert_default();
        if transfers.queue.is_empty() {
            self.transferring.push(index);
        }
        transfers.queue.push_back(Transfer { id, pinned, buffer, from, toward, length });
        self.busy = true;
        self.post_transfers(index);
        Pull::Started
    }

    /// Reports the pulls that have finished and posts more. Returns whether any is left.
    pub fn keep_transferring(&mut self, sink: &mut impl Protocol) -> bool {
        let mut links = std::mem::take(&mut self.transferring);
        links.retain(|&index| {
            self.reap(index);
            self.post_transfers(index);
            self.table[index].transfers.as_mut().is_some_and(|transfers| {
                transfers.report_finished(sink);
                !transfers.queue.is_empty()
            })
        });
        self.transferring = links;
        !self.transferring.is_empty()
    }

    fn post_transfers(&mut self, index: usize) {
        let piece = match self.device.limits().vendor_id {
            SOFT_ROCE_VENDOR => SOFT_ROCE_PIECE,
            _ => PIECE.min(self.device.port().max_message as usize).max(1),
        };
        while let Some(transfers) = &self.table[index].transfers
            && let Some(transfer) = transfers.queue.get(transfers.posted)
        {
            let (start, Pinned { registration, offset }) =
                (transfers.posted_bytes, &transfer.pinned);
            let end = transfer.length.min(start + piece);
            let (into, last) =
                (registration.slice(offset + start..offset + end), end == transfer.length);
            let address = transfer.from.address.wrapping_add(start as u64);
            let from = RemoteAddress { address, ..transfer.from };
            let rdma = Rdma { toward: transfer.toward, ours: into, theirs: from, last };
            if !self.make_ready(index) {
                return;
            }
            let link = &mut self.table[index];
            let lane = link.lane(&mut self.dc);
            let posted = lane.is_some_and(|(lane, tally)| lane.transfer(rdma, tally));
            let Some(transfers) = link.transfers.as_mut().filter(|_| posted) else { return };
            transfers.posted += usize::from(last);
            transfers.posted_bytes = if last { 0 } else { end };
        }
    }
}
