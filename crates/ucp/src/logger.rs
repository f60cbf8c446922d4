//! Prints this library's log, and drainline's, on standard error at the level in `UCX_LOG_LEVEL`.

use std::io::Write;

use log::{LevelFilter, Log, Metadata, Record};

struct StandardError;

impl Log for StandardError {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= log::max_level()
    }

    fn log(&self, record: &Record<'_>) {
        // One write for each line keeps the lines of many ranks apart.
        let line =
            format!("drainline[{}] {}: {}\n", std::process::id(), record.level(), record.args());
        let _ = std::io::stderr().write_all(line.as_bytes());
    }

    fn flush(&self) {}
}

/// Starts the log, unless it has been.
pub fn start() {
    if log::set_logger(&StandardError).is_err() {
        return;
    }
    let name = std::env::var("UCX_LOG_LEVEL").unwrap_or_default().to_ascii_lowercase();
    log::set_max_level(match name.as_str() {
        "fatal" => LevelFilter::Off,
        "req" | "data" | "async" | "func" | "poll" => LevelFilter::Trace,
        other => other.parse().unwrap_or(LevelFilter::Warn),
    });
}
