//! The `drainline` command, run as its users run it.

mod bench;
mod ending;
mod harness;
mod hosts;
mod nic;
mod report;
mod ucx;
