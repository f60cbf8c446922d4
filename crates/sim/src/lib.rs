//! Runs drainline's own protocol, handshake and initiator scheduler for many ranks on a virtual clock, over
//! simulated transports with seeded faults, and checks every call against what the library promises.
//!
//! [`Cluster`] plays a script. [`random`] makes scripts up, and [`finalize`] plays an MPI job.

#![forbid(unsafe_code)]

mod calls;
mod cluster;
mod ending;
pub mod finalize;
mod net;
mod one_sided;
mod oracle;
mod payload;
pub mod random;
mod settings;
mod stepping;

pub use calls::{Filter, Message, Outcome, Rank, Room, Ticket, Verb};
pub use cluster::Cluster;
pub use ending::{Findings, Summary};
pub use net::Traffic;
pub use payload::{Load, Run, Slice, Store};
pub use settings::{Faults, Nic, Settings};
