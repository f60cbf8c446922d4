//! What a run leaves on record: violations, the trace and the counts.

use std::fmt;
use std::io::Write;
use std::time::Instant;

use crate::memory::{Inaccessible, Memory};
use crate::{Rule, Violation};

const KEPT: usize = 100;
const PRINTED: usize = 10;

/// What the adapter has done so far, for all processes together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Send doorbells. Without the trap, those between two looks count as one.
    pub doorbells: u64,
    /// Doorbells that carried the whole WQE, known once their process closes the device or exits.
    pub blueflame_copies: u64,
    /// Send WQEs fetched.
    pub wqes: u64,
    /// CQEs for send WQEs.
    pub send_cqes: u64,
    /// CQEs for receive WQEs.
    pub receive_cqes: u64,
    /// Times that a responder was not ready.
    pub rnr_naks: u64,
    /// Faults that struck.
    pub faults: u64,
}

impl fmt::Display for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { doorbells, blueflame_copies, wqes, send_cqes, receive_cqes, rnr_naks, faults } =
            self;
        write!(
            f,
            "{doorbells} doorbells ({blueflame_copies} BlueFlame), {wqes} WQEs, {send_cqes} send \
             CQEs, {receive_cqes} receive CQEs, {rnr_naks} RNR NAKs, {faults} faults"
        )
    }
}

pub struct Log {
    pub counts: Counts,
    pub violations: Vec<Violation>,
    allowed: Vec<Rule>,
    trace: Option<Box<dyn Write + Send>>,
    start: Instant,
}

impl Log {
    pub fn new(allowed: Vec<Rule>, trace: Option<Box<dyn Write + Send>>) -> Self {
        Self {
            counts: Counts::default(),
            violations: vec![],
            allowed,
            trace,
            start: Instant::now(),
        }
    }

    pub fn trace(&mut self, client: Memory, event: fmt::Arguments<'_>) {
        if let Some(out) = &mut self.trace {
            let line =
                format!("{:.6} [{}] {event}\n", self.start.elapsed().as_secs_f64(), client.pid());
            // A full disk must not change how the adapter behaves.
            let _ = out.write_all(line.as_bytes());
        }
    }

    /// Prints at once as well, since a broken rule often leaves its process waiting for ever.
    pub fn violate(&mut self, client: Memory, rule: Rule, detail: String) {
        self.trace(client, format_args!("violation {rule}: {detail}"));
        if self.allowed.contains(&rule) || self.violations.len() == KEPT {
            return;
        }
        let violation = Violation { rule, pid: client.pid(), detail };
        if self.violations.len() < PRINTED {
            eprintln!("softnic: {violation}");
        }
        self.violations.push(violation);
    }

    /// Passes on the outcome of an access to memory that a living client had to keep mapped.
    pub fn dma<T>(&mut self, result: Result<T, Inaccessible>) -> Option<T> {
        if let Err(Inaccessible::Unmapped { client, address }) = result {
            self.violate(client, Rule::Unmapped, format!("the adapter cannot reach {address:#x}"));
        }
        result.ok()
    }
}
