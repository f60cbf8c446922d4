//! The bodies of the targets in `fuzz/`. Each takes any bytes, and panics only if a property is broken.

#![forbid(unsafe_code)]

mod datagrams;
mod fifo;
mod hostile;
mod matching;
mod parsers;
mod sm_link;

pub use datagrams::datagrams;
pub use fifo::fifo;
pub use hostile::hostile_peer;
pub use matching::matching;
pub use parsers::{address, completion, control_frame, handshake, window_frame};
pub use sm_link::sm_link;

/// Two workers make any calls under any faults, and the simulator's checkers must hold.
pub fn closing(mut input: &[u8]) {
    if let Err(findings) = drainline_sim::random::play(&mut input, 2) {
        panic!("{findings}");
    }
}

/// The next `N` bytes of the input, which is followed by zeros.
fn take<const N: usize>(input: &mut &[u8]) -> [u8; N] {
    std::array::from_fn(|_| input.split_off_first().copied().unwrap_or(0))
}
