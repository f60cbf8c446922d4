//! The software NIC, judged by programs that share nothing with it: Debian's own, and small C
//! clients built against the real headers.

mod faults;
mod harness;
mod launcher;
mod process;
mod rules;
mod stock;
mod transport;
mod ucx;
