//! Queues that the device's own provider library posts to and polls, which works on any adapter.
//!
//! The library is trusted as the device is: a completion that has succeeded names the request that it was given, and no more bytes than
//! that had room for.

mod completions;
mod queue;
mod receiver;

pub(crate) use completions::Status;
pub(crate) use queue::{Data, Operation, Prepared, ProviderQueue, Turn};
pub(crate) use receiver::{Polled, ProviderReceiver, REPOSTED_SHARE};

use drainline_rdma_core_sys::ibv_sge;

use super::{LocalSlice, check};

#[cold]
fn complain(action: &'static str, status: i32) {
    _ = check(action, status).inspect_err(|error| log::warn!("{error}"));
}

fn piece_of(slice: LocalSlice) -> ibv_sge {
    ibv_sge { addr: slice.address, length: slice.len, lkey: slice.key }
}
