//! The system's clock, as the counted program sees it.
//!
//! Under valgrind a message takes a hundred times too long. What a library does every millisecond, such as reading its
//! completions or acknowledging, would be done every few messages, and would take work off them or add to it. So
//! from the first counted message, time passes as it would at full speed.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const NANOSECONDS_PER_MESSAGE: u64 = 1000;
const SECOND: u64 = 1_000_000_000;

/// The monotonic time in nanoseconds, or zero while it is the real one.
static NOW: AtomicU64 = AtomicU64::new(0);

/// Stands in for the C library's function, in this program's own code.
///
/// # Safety
/// `time` must be valid for writes.
#[unsafe(no_mangle)]
unsafe extern "C" fn clock_gettime(
    clock: libc::clockid_t,
    time: *mut libc::timespec,
) -> libc::c_int {
    let now = NOW.load(Relaxed);
    // SAFETY: as the caller promised.
    unsafe {
        if now == 0 || clock != libc::CLOCK_MONOTONIC {
            return libc::syscall(libc::SYS_clock_gettime, clock, time) as libc::c_int;
        }
        time.write(libc::timespec {
            tv_sec: (now / SECOND) as i64,
            tv_nsec: (now % SECOND) as i64,
        });
    }
    0
}

/// Lets the time of one message pass, and no more until the next call.
pub fn step() {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it is a local.
    unsafe { clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    NOW.store(time.tv_sec as u64 * SECOND + time.tv_nsec as u64 + NANOSECONDS_PER_MESSAGE, Relaxed);
}
