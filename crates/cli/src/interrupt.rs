//! Lets Ctrl-C and a closed pipe unwind the command, so that it reaps its ranks, and then die of the signal as a
//! shell expects.

use std::{
    io,
    sync::{
        Arc, LazyLock,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::{Error, Result, ensure};
use signal_hook::{
    consts::{SIGINT, SIGPIPE, SIGTERM},
    flag, low_level,
};

/// The signal that has come, or 0.
static CAUGHT: LazyLock<Arc<AtomicUsize>> = LazyLock::new(Arc::default);

/// From now on the first signal fails [`check`], and a second Ctrl-C ends the process at once.
pub fn catch() -> io::Result<()> {
    let repeated = Arc::default();
    flag::register_conditional_default(SIGINT, Arc::clone(&repeated))?;
    flag::register(SIGINT, repeated)?;
    for signal in [SIGINT, SIGTERM] {
        flag::register_usize(signal, Arc::clone(&CAUGHT), signal as usize)?;
    }
    Ok(())
}

pub fn check() -> Result<()> {
    ensure!(CAUGHT.load(Ordering::Relaxed) == 0, "interrupted");
    Ok(())
}

/// Dies of the signal that was caught, or of SIGPIPE if that is what `error` stands for.
pub fn obey(error: Option<&Error>) {
    let kind = error.and_then(|error| error.downcast_ref()).map(io::Error::kind);
    let signal = match CAUGHT.load(Ordering::Relaxed) {
        0 if kind == Some(io::ErrorKind::BrokenPipe) => SIGPIPE,
        0 => return,
        signal => signal as i32,
    };
    let _ = low_level::emulate_default_handler(signal);
}
