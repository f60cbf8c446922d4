//! UCX's `libucp`, as a C interface over drainline's public API. It has no protocol logic of its own.
//!
//! Each exported function has the contract that `ucp/api/ucp.h` gives it, and "the caller" in a safety comment means
//! that contract. A parameter block is read only where its mask says so, since the rest may be uninitialised.
//!
//! Callbacks may call back into the library, so no foreign code runs while a worker's state is borrowed.

pub mod abi;
mod access;
mod completion;
mod config;
mod context;
mod datatype;
mod endpoint;
mod logger;
mod memory;
mod refused;
mod request;
mod status;
mod tag;
mod text;
mod wakeup;
mod worker;
