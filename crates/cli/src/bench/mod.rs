//! `drainline bench`. This process only coordinates, and sleeps while its ranks are timed.

mod args;
mod measure;
mod output;
pub mod session;
mod team;

use std::net::{TcpListener, TcpStream};

use anyhow::{Context, Result};
pub use args::Args;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use output::{Format, Output};
use session::{Session, Setup};

use crate::{
    control::{self, Greeted},
    figures::show_size,
    interrupt,
    job::Job,
    rank, say,
};

pub fn run(args: &Args) -> Result<()> {
    let setup = args.setup()?;
    if let Some(address) = &args.listen {
        return listen(address, &setup);
    }
    let (jobs, effort) = (args.jobs(&setup)?, args.effort());
    let mut remote = args.connect.as_deref().map(|address| connect(address, &setup)).transpose()?;
    let format = match (args.json, args.csv) {
        (true, _) => Format::Json,
        (_, true) => Format::Csv,
        _ => Format::Table(Default::default()),
    };
    let mut output = Output::new(format, args.save.as_deref())?;
    interrupt::catch()?;

    let style = ProgressStyle::with_template("{bar:30} {percent:>3}% {msg}")?;
    let bar = ProgressBar::new(jobs.len() as u64 * effort.repeats)
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    // Each test has new processes, so that its memory is its own. Another host has only the one process.
    let two_hosts = remote.is_some();
    let share_ranks = |a: &Job, b: &Job| {
        two_hosts || (a.test, a.api, a.scale, a.buffers) == (b.test, b.api, b.scale, b.buffers)
    };
    for jobs in jobs.chunk_by(share_ranks) {
        let mut session = Session::start(&setup, &jobs[0], remote.take(), None)?;
        for job in jobs {
            let cell = format!("{} at {}", job.test, show_size(job.size));
            bar.set_message(cell.clone());
            let records =
                measure::measure(&mut session, job, &effort, || bar.inc(1)).context(cell)?;
            bar.suspend(|| records.into_iter().try_for_each(|record| output.add(record)))?;
        }
        session.finish().context("the close was not clean")?;
    }
    bar.finish_and_clear();
    output.finish()
}

/// Serves as rank 1 for the first host that connects.
fn listen(address: &str, setup: &Setup) -> Result<()> {
    let listener = TcpListener::bind(address).with_context(|| {
        format!("cannot listen at {address:?}, which should be an address of this host and a port")
    })?;
    say(format_args!("listening at {}", listener.local_addr()?));
    let (stream, other) = listener.accept()?;
    drop(listener);
    let args = setup.rank_args(1);
    control::greet(&stream, args.cpu)?;
    say(format_args!("serving {other}, where the results will appear"));
    rank::serve(stream.into(), &args, || {
        say("error: the other host went away before it had finished")
    })
}

fn connect(address: &str, setup: &Setup) -> Result<(TcpStream, Greeted)> {
    let stream = TcpStream::connect(address).with_context(|| {
        format!("cannot reach {address:?}, where `drainline bench --listen ADDRESS:PORT` should be running")
    })?;
    let other = control::greet(&stream, setup.rank_args(0).cpu)?;
    Ok((stream, other))
}
