//! Shared memory: a lock-free FIFO between two processes, and the `sm` transport built on it.
//!
//! [`fifo`] gives the FIFO on its own, for programs that want no tag layer:
//!
//! ```
//! use drainline::shm::{self, Consumer};
//! # fn main() -> std::io::Result<()> {
//! let (mut producer, segment) = shm::fifo(64 << 10)?;
//! // The descriptor would go to another process, by inheritance or over a Unix socket.
//! let mut consumer = Consumer::attach(&segment)?;
//!
//! assert!(producer.push(7, b"hello"));
//! let copied = consumer.pop(|word, bytes| (word, bytes.to_vec()))?;
//! assert_eq!(copied, Some((7, b"hello".to_vec())));
//! # Ok(())
//! # }
//! ```

mod bulk;
mod cells;
mod channel;
mod connecting;
mod housekeeping;
mod inlet;
mod link;
mod outlet;
mod overflow;
mod pace;
mod ring;
mod roster;
mod segment;
mod sleeping;
mod socket;
#[cfg(test)]
mod tests;
mod transport;

pub use channel::{Consumer, Producer, fifo};
pub(crate) use transport::SharedMemory;

pub use crate::memory::Bytes;
use crate::proto::Cause;

/// The cause for a failure of `action`, for use with `map_err`.
fn failed_to(action: &'static str) -> impl Fn(rustix::io::Errno) -> Cause {
    move |errno| Cause::System { action, errno: errno.raw_os_error() }
}
