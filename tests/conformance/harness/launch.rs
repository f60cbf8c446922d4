//! Starting the processes of one run of a case, and judging how they end.

use std::{
    fs::File,
    io::{Read, Seek},
    process::{Child, Command},
    sync::atomic::{AtomicU64, Ordering::SeqCst},
    time::{Duration, Instant},
};

use drainline::TransportKind;
use rustix::{
    fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create},
    process::{Pid, WaitId, WaitIdOptions, waitid},
};

use super::{Case, Row, board::Board};

const VARIABLE: &str = "CONFORMANCE_PART";
/// Only a fault makes a run last this long, or one of the long tier ten times as long.
const LONGEST_RUN: Duration = Duration::from_secs(400);

/// What one process is to do.
pub struct Part {
    pub trial: String,
    pub rank: usize,
    pub seed: u64,
}

impl Part {
    pub fn of_this_process() -> Option<Self> {
        let text = std::env::var(VARIABLE).ok()?;
        let [trial, rank, seed] = *text.split(' ').collect::<Vec<_>>() else {
            panic!("{VARIABLE} is {text:?}")
        };
        Some(Self {
            trial: trial.to_owned(),
            rank: rank.parse().unwrap(),
            seed: seed.parse().unwrap(),
        })
    }
}

/// Runs the rounds of a case, or those that `CONFORMANCE_ROUNDS` names as `3..5`, until one fails.
pub fn run_rounds(trial: &str, row: &Row, case: &Case) -> Result<(), String> {
    let rounds = std::env::var("CONFORMANCE_ROUNDS").map_or(0..case.rounds, |text| {
        let (first, end) = text.split_once("..").expect("CONFORMANCE_ROUNDS is a range");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let next = AtomicU64::new(rounds.start);
    let take_rounds = || {
        std::iter::repeat_with(|| next.fetch_add(1, SeqCst))
            .take_while(|seed| rounds.contains(seed))
            .try_for_each(|seed| run(trial, row, case, seed))
            .inspect_err(|_| next.store(rounds.end, SeqCst))
    };
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..case.at_once).map(|_| scope.spawn(take_rounds)).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap())
    })
}

fn run(trial: &str, row: &Row, case: &Case, seed: u64) -> Result<(), String> {
    let processes = if row.transport == TransportKind::Loopback { 1 } else { case.ranks };
    let extra_hosts = (0..processes).map(case.host_of).max().unwrap_or(0);
    let options = row.nic.clone().map(|options| softnic::Options {
        seed: options.seed + seed,
        extra_hosts,
        ..options
    });
    let nic = options.map(softnic::Fabric::new).transpose().map_err(|error| error.to_string())?;
    let (board, board_file) = Board::create();
    let mut output = File::from(memfd_create("output", MemfdFlags::CLOEXEC).unwrap());
    fcntl_setfl(&output, OFlags::APPEND).unwrap();

    let broken_libraries = (!row.has_rings).then(|| {
        let folder = tempfile::tempdir().unwrap();
        File::create(folder.path().join("libmlx5.so.1")).unwrap();
        folder
    });

    let spawn = |rank| {
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.env(VARIABLE, format!("{trial} {rank} {seed}"));
        command
            .stdin(board_file.try_clone().unwrap())
            .stdout(output.try_clone().unwrap())
            .stderr(output.try_clone().unwrap());
        command.envs(broken_libraries.iter().map(|folder| ("LD_LIBRARY_PATH", folder.path())));
        if let Some(nic) = &nic {
            nic.configure_on((case.host_of)(rank), &mut command);
        }
        (rank, command.spawn().unwrap())
    };
    let mut running: Vec<_> = (0..processes).map(spawn).collect();
    let longest = LONGEST_RUN * if case.name.starts_with("long_") { 10 } else { 1 };
    let verdict = supervise(&board, &mut running, longest);
    for (_, child) in &mut running {
        let _ = child.kill();
        let _ = child.wait();
    }
    let rules = nic.map_or(Ok(()), |nic| nic.finish().map(drop).map_err(|error| error.to_string()));

    let failures: Vec<_> = [verdict, rules].into_iter().filter_map(Result::err).collect();
    if failures.is_empty() {
        return Ok(());
    }
    let mut said = String::new();
    output.rewind().and_then(|()| output.read_to_string(&mut said)).unwrap();
    Err(format!(
        "seed {seed}, after {} turns: {}\n{said}",
        board.turns.load(SeqCst),
        failures.join("\n")
    ))
}

fn supervise(
    board: &Board,
    running: &mut Vec<(usize, Child)>,
    longest: Duration,
) -> Result<(), String> {
    let start = Instant::now();
    while !running.is_empty() {
        if start.elapsed() > longest {
            return Err(format!("the run did not end in {longest:?}"));
        }
        std::thread::sleep(Duration::from_micros(500));
        for position in (0..running.len()).rev() {
            let (rank, child) = &mut running[position];
            let seat = &board.seats[*rank];
            if seat.stopping.load(SeqCst) && has_stopped(child) {
                seat.stopping.store(false, SeqCst);
                board.turns.fetch_add(1, SeqCst);
            }
            let Some(status) = child.try_wait().unwrap() else { continue };
            let leaving = seat.leaving.load(SeqCst);
            let killed =
                std::os::unix::process::ExitStatusExt::signal(&status) == Some(libc::SIGKILL);
            if !(status.success() || leaving && killed) {
                return Err(format!("rank {rank} ended with {status}"));
            }
            board.turns.fetch_add(leaving.into(), SeqCst);
            drop(running.swap_remove(position));
        }
    }
    Ok(())
}

fn has_stopped(child: &Child) -> bool {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG;
    waitid(WaitId::Pid(Pid::from_child(child)), options).is_ok_and(|status| status.is_some())
}
