//! What a program that embeds the library relies on besides messages: finding peers, futures, and the examples.

mod completions;
mod examples;
mod futures;
mod meeting;

use std::time::Duration;

/// A timeout that only a fault reaches.
const LONG: Duration = Duration::from_secs(60);
