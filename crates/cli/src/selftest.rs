//! `drainline selftest`: runs the benchmark's traffic with every byte checked, on each transport that works here.
//!
//! Each check has processes of its own and a deadline, so one that crashes or hangs is a line in the report.

use std::{
    io::{self, Write},
    process::ExitCode,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use drainline::TransportKind;
use itertools::Itertools;

use crate::{
    bench::session::{Session, Setup},
    control::Side,
    figures::show_size,
    info::Info,
    interrupt,
    job::{Buffers, Job, Payload, Test},
};

#[derive(clap::Args)]
pub struct Args {
    /// The RDMA device or port to test, such as mlx5_0 or mlx5_0:1 [default: the first active one]
    #[arg(short, long, value_name = "NAME")]
    device: Option<String>,
}

/// How long one check may take.
const LIMIT: Duration = Duration::from_secs(25);

/// A transport that has failed a check starts no more once it has had this long.
const AFTER_FAILURE: Duration = Duration::from_secs(5);

/// Only this tells a killed `ud` peer from a slow one, and the default would outlast a check.
const UD_TIMEOUT: &str = "5s";

/// How long each size is run for.
const BURST: Duration = Duration::from_millis(25);

struct Check {
    name: &'static str,
    test: Test,
    scale: usize,
    buffers: Buffers,
    sizes: &'static [usize],
    finish: fn(Session) -> Result<()>,
}

const fn check(name: &'static str, test: Test, scale: usize, sizes: &'static [usize]) -> Check {
    Check { name, test, scale, buffers: Buffers::Caller, sizes, finish: Session::finish }
}

const CHECKS: &[Check] = &[
    check("ping-pong", Test::Latency, 0, &[0, 1, 8, 33, 65, 200, 1025, 4097, 65_537, 1 << 20]),
    check("stream", Test::Stream, 0, &[0, 8, 100, 2000, 8193, 1 << 20, (16 << 20) + 1]),
    Check { buffers: Buffers::Pool, ..check("pool buffers", Test::Stream, 0, &[4096, 1 << 20]) },
    Check { buffers: Buffers::Loan, ..check("loans", Test::Stream, 0, &[8, 4096, 1 << 20]) },
    check("sleeping waits", Test::Sleep, 0, &[8, 65_537]),
    check("both ways at once", Test::TwoWay, 0, &[8, 4097, 1 << 20]),
    check("four ranks, all to all", Test::AllToAll, 4, &[8, 65_537]),
    check("unexpected messages", Test::MaskedUnexpected, 2000, &[8]),
    check("connect and close", Test::Connect, 0, &[8, 65_537]),
    check("close with a backlog", Test::Close, 1000, &[8, 8193]),
    Check { finish: Session::finish_by_killing, ..check("a killed peer", Test::Latency, 0, &[8]) },
];

impl Check {
    fn job(&self, size: usize) -> Job {
        Job::new(self.test, size, self.scale, Payload::Verified, self.buffers)
    }

    fn run(&self, setup: &Setup) -> Result<()> {
        let mut session = Session::start(setup, &self.job(0), None, Some(Instant::now() + LIMIT))?;
        for &size in self.sizes {
            let mut job = self.job(size);
            let mut run = || {
                if self.test != Test::Close {
                    job.iters = session.calibrate(Side::Drainline, &job, BURST)?;
                }
                session.run(Side::Drainline, &job)
            };
            run().with_context(|| format!("at {}", show_size(size)))?;
        }
        (self.finish)(session).context("at the end")
    }
}

pub fn run(args: &Args) -> Result<ExitCode> {
    // SAFETY: the process has only one thread so far.
    unsafe { std::env::set_var("DRAINLINE_UD_TIMEOUT", UD_TIMEOUT) };
    interrupt::catch()?;
    let (info, mut out) = (Info::gather(args.device.as_deref())?, io::stdout());
    writeln!(out, "{info}\nChecks, between processes on this host, with every byte verified")?;
    let offered: Vec<_> =
        info.transports.iter().filter(|it| it.available).map(|it| it.kind).collect();
    ensure!(!offered.is_empty(), "no transport is available, so nothing was checked");
    let mut failed = Vec::new();
    for &transport in &offered {
        let setup =
            Setup { transport: Some(transport), device: args.device.clone(), ..Setup::default() };
        // A worker that talks to itself runs only the checks that need no second process.
        let count = if transport == TransportKind::Loopback { 4 } else { CHECKS.len() };
        let began = Instant::now();
        for check in &CHECKS[..count] {
            let start = Instant::now();
            let is_worthwhile = !failed.contains(&transport) || start - began < AFTER_FAILURE;
            let verdict = match is_worthwhile.then(|| check.run(&setup)) {
                None => "skipped".into(),
                Some(Ok(())) => format!("ok in {:.1} s", start.elapsed().as_secs_f64()),
                Some(Err(error)) => {
                    interrupt::check()?;
                    failed.push(transport);
                    format!("FAILED: {error:#}")
                }
            };
            writeln!(out, "  {transport:6}{:24}{verdict}", check.name)?;
        }
    }
    if !failed.is_empty() {
        writeln!(
            out,
            "\nFAIL: {}. Please put all of this in a bug report.",
            failed.iter().dedup().join(", ")
        )?;
        return Ok(ExitCode::FAILURE);
    }
    let is_local = |kind: &_| matches!(kind, TransportKind::Loopback | TransportKind::SharedMemory);
    let (verdict, caveat, code) = match offered.iter().all(is_local) {
        true if args.device.is_some() => {
            ("FAIL, except for", " The device that was named is unusable.", ExitCode::FAILURE)
        }
        true => ("PASS:", " No RDMA adapter was tested.", ExitCode::SUCCESS),
        false if info.software_nic => {
            ("PASS:", " This was the software NIC, not an adapter.", ExitCode::SUCCESS)
        }
        false => ("PASS:", "", ExitCode::SUCCESS),
    };
    writeln!(out, "\n{verdict} {}.{caveat}", offered.iter().join(", "))?;
    Ok(code)
}
