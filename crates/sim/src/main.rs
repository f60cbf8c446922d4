//! The `drainline-sim` command.

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    process::ExitCode,
    time::{Duration, Instant},
};

use clap::{Args, Parser, ValueEnum};
use drainline::proto::{handshake::HELLOS, retry::Backoff};
use drainline_sim::{Findings, Nic, Rank, Summary, finalize, random};

/// Runs drainline's protocol on a virtual clock, and exits 0 only if every check held.
///
/// Set RUST_LOG=debug to see each call and completion, and RUST_LOG=trace to see frames too.
#[derive(Parser)]
#[command(version)]
enum Command {
    /// An MPI job that runs probe_unexp, closes, and enters a fence in which it never polls again
    Finalize {
        /// How many ranks, on hosts of 28
        #[arg(long, default_value_t = 2496, value_parser = clap::value_parser!(Rank).range(2..=8192))]
        ranks: Rank,
        /// The transport between hosts
        #[arg(long, value_enum, default_value_t = Nic::Rc)]
        nic: Nic,
        /// Make a link between every pair of ranks first
        #[arg(long)]
        wire_all: bool,
        /// Give one rank a message for a peer that never answers
        #[arg(long)]
        lose_handshake: bool,
        /// Put back a fault of the founding bug, to see the run fail
        #[arg(long, value_enum)]
        plant: Option<Plant>,
        #[command(flatten)]
        seeds: Seeds,
    },
    /// Small runs with random sizes, calls and faults
    Random {
        #[command(flatten)]
        seeds: Seeds,
    },
}

#[derive(Args)]
struct Seeds {
    /// The seed of the first run
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// How many runs, with consecutive seeds
    #[arg(long, default_value_t = 1)]
    runs: u64,
}

impl Seeds {
    fn range(&self) -> Range<u64> {
        self.seed..self.seed.saturating_add(self.runs)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Plant {
    /// The transport reports no failed handshake, so a flush stays parked (implies --lose-handshake)
    SwallowedFailure,
    /// Hellos are repeated at a fixed rate
    NoBackoff,
}

fn main() -> ExitCode {
    env_logger::Builder::from_env(env_logger::Env::new().default_filter_or("off"))
        .format_target(false)
        .init();
    let start = Instant::now();
    let (seeds, failed) = match Command::parse() {
        Command::Finalize { ranks, nic, wire_all, lose_handshake, plant, seeds } => {
            let swallows = plant == Some(Plant::SwallowedFailure);
            let job = finalize::Job { wire_all, lose_handshake: lose_handshake || swallows };
            let failed = sweep(&seeds, |seed| {
                let mut settings = finalize::settings(ranks, nic, seed);
                settings.swallows_connect_failures = swallows;
                if plant == Some(Plant::NoBackoff) {
                    let gap = HELLOS.after(None);
                    settings.backoff =
                        Backoff::new(gap, 1, Duration::MAX).expect("it does not shrink");
                }
                finalize::run(settings, job).inspect(|summary| describe(seed, ranks, summary))
            });
            (seeds, failed)
        }
        Command::Random { seeds } => {
            let mut messages = 0;
            let failed = sweep(&seeds, |seed| {
                random::seeded(seed).inspect(|summary| messages += summary.messages)
            });
            println!("{messages} messages received");
            (seeds, failed)
        }
    };
    println!("{} of {} runs held, in {:.1?}", seeds.runs - failed, seeds.runs, start.elapsed());
    if failed == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Returns how many runs failed.
fn sweep(seeds: &Seeds, mut run: impl FnMut(u64) -> Result<Summary, Findings>) -> u64 {
    let mut failed = 0;
    for seed in seeds.range() {
        let result = catch_unwind(AssertUnwindSafe(|| run(seed)));
        if let Err(Findings(findings)) =
            result.unwrap_or_else(|_| Err(Findings(vec!["it panicked".into()])))
        {
            findings.iter().for_each(|finding| println!("seed {seed} FAILED: {finding}"));
            failed += 1;
        }
    }
    failed
}

fn describe(seed: u64, ranks: Rank, summary: &Summary) {
    let Summary { time, messages, polls, sm_links, traffic } = summary;
    println!(
        "seed {seed}: all {ranks} ranks closed and reached the fence after {time:.2?} of virtual time"
    );
    println!("  {messages} messages received in {polls} polls");
    println!("  {sm_links} links within hosts and {} between them", traffic.link_ends / 2);
    println!(
        "  {} datagrams, of which {} found a full inbox; {} frames found their receiver not ready",
        traffic.datagrams, traffic.overflowed, traffic.not_ready
    );
}
