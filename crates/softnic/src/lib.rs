//! A software ConnectX that runs under the stock libibverbs and libmlx5.
//!
//! A [`Fabric`] is the adapter of every process started on it. It executes the WQE bytes that they
//! write and answers in CQE bytes, from a thread of the process that made it, so like hardware it
//! needs nothing of a client that is stopped or dead. Clients reach it through a small preloaded
//! library, which this crate never links.
//!
//! ```no_run
//! let fabric = softnic::Fabric::new(softnic::Options::default())?;
//! let status = fabric.configure(&mut std::process::Command::new("ibv_devinfo")).status()?;
//! assert!(status.success());
//! fabric.finish()?; // an error if any process broke one of the adapter's rules
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod address;
mod commands;
mod cqe;
mod device;
mod error;
mod events;
mod fabric;
mod fault;
mod log;
mod memory;
mod options;
mod rule;
mod run;
mod server;
mod sysfs;
mod wqe;

pub use error::Error;
pub use fabric::Fabric;
pub use fault::{Fault, FaultKind};
pub use log::Counts;
pub use options::{Doorbells, Link, Options};
pub use rule::{Rule, Violation};
pub use run::run;
