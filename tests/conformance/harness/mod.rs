//! Runs each case on each row.
//!
//! A case is one script that every rank's process runs. Its steps happen one after another, each in the
//! process of the rank that it names, while the other ranks keep polling unless told not to. On `self`, one
//! worker plays every rank.

mod board;
mod helpers;
mod launch;
mod world;

use drainline::{Builder, TransportKind};
pub use helpers::*;
use libtest_mimic::{Arguments, Completion, Trial};
pub use world::{A, B, C, World};

/// A transport, and the software NIC that it runs on.
#[derive(Clone)]
pub struct Row {
    pub name: &'static str,
    pub transport: TransportKind,
    pub nic: Option<softnic::Options>,
    /// Without the library of the raw rings, `ud` runs on the provider.
    pub has_rings: bool,
}

#[derive(Clone, Copy)]
pub struct Case {
    name: &'static str,
    script: fn(&mut World),
    ranks: usize,
    rounds: u64,
    at_once: usize,
    applies: fn(&Row) -> bool,
    settings: fn(Builder) -> Builder,
    /// The software host of each rank.
    pub host_of: fn(usize) -> u8,
}

/// A case named for its script, with two ranks and the default settings, for every row.
#[macro_export]
macro_rules! case {
    ($script:ident) => {
        $crate::harness::Case::new(stringify!($script), $script)
    };
    ($name:ident = $script:expr) => {
        $crate::harness::Case::new(stringify!($name), $script)
    };
}

impl Case {
    pub fn new(name: &'static str, script: fn(&mut World)) -> Self {
        Self {
            name,
            script,
            ranks: 2,
            rounds: 1,
            at_once: 1,
            applies: |_| true,
            settings: |builder| builder,
            host_of: |_| 0,
        }
    }

    pub fn ranks(self, ranks: usize) -> Self {
        Self { ranks, ..self }
    }

    /// Runs it this many times, each with new processes and another [`World::seed`].
    pub fn rounds(self, rounds: u64) -> Self {
        Self { rounds, ..self }
    }

    /// Lets this many rounds overlap, for a case that mostly waits for timeouts.
    pub fn at_once(self, at_once: usize) -> Self {
        Self { at_once, ..self }
    }

    pub fn only(self, applies: fn(&Row) -> bool) -> Self {
        Self { applies, ..self }
    }

    /// It needs each rank to have a worker of its own.
    pub fn apart(self) -> Self {
        self.only(|row| row.transport != TransportKind::Loopback)
    }

    pub fn on_shared_memory(self) -> Self {
        self.only(|row| row.transport == TransportKind::SharedMemory)
    }

    /// Changes the settings of every rank's worker. The row's transport has been chosen already.
    pub fn settings(self, settings: fn(Builder) -> Builder) -> Self {
        Self { settings, ..self }
    }
}

pub fn main(rows: Vec<Row>, cases: Vec<Case>) {
    let pairs = rows.iter().flat_map(|row| {
        cases.iter().filter(|case| (case.applies)(row)).map(move |case| (row.clone(), *case))
    });
    let mut named = pairs.map(|(row, case)| (format!("{}::{}", row.name, case.name), row, case));
    if let Some(part) = launch::Part::of_this_process() {
        let (_, row, case) =
            named.find(|(name, ..)| *name == part.trial).expect("the trial exists");
        return World::play(&row, &case, &part);
    }

    let arguments = Arguments::from_args();
    let everything = arguments.include_ignored || arguments.ignored;
    let trial = |(name, row, case): (String, Row, Case)| {
        Trial::ignorable_test(name.clone(), move || {
            if !everything && case.name.starts_with("long_") {
                return Ok(Completion::ignored_with("in the long tier"));
            }
            if !everything && row.nic.is_some() {
                return Ok(Completion::ignored_with("needs libibverbs1 and ibverbs-providers"));
            }
            launch::run_rounds(&name, &row, &case)?;
            Ok(Completion::Completed)
        })
    };
    libtest_mimic::run(&arguments, named.map(trial).collect()).exit();
}
