//! The end of every run: the faults stop, the survivors must converge, and the books must balance.

use std::{fmt, time::Duration};

use drainline::{Direction, PeerStatus, proto::Amount};

use crate::{Cluster, Faults, Filter, Nic, Outcome, Rank, Room, Ticket, Traffic, oracle::Purpose};

/// Longer than any timeout of the protocol, so what has not happened by then never will.
const FOREVER: Duration = Duration::from_secs(200);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
/// Enough for a handshake with a dead peer to be given up.
const LONGEST_RECOVERY: Duration = Duration::from_secs(70);
/// No script or random run fills this.
pub(crate) const AMPLE_BUDGET: Amount = Amount { messages: 1 << 20, bytes: 1 << 28 };
/// More polls than this with no operation completing is a livelock.
const MOST_FRUITLESS_POLLS: u64 = 1_000_000;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Receiving,
    Closing,
}

/// What a run did.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Summary {
    /// The virtual time at its end.
    pub time: Duration,
    /// Messages received.
    pub messages: usize,
    /// Polls of all ranks.
    pub polls: u64,
    /// Links through shared memory.
    pub sm_links: usize,
    /// What crossed between hosts.
    pub traffic: Traffic,
}

/// The promises that a run broke.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Findings(pub Vec<String>);

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.join("\n"))
    }
}

impl std::error::Error for Findings {}

impl Cluster {
    /// The ranks that have neither exited nor been killed.
    pub fn survivors(&self) -> Vec<Rank> {
        (0..).zip(&self.nodes).filter(|(_, node)| node.is_some()).map(|(rank, _)| rank).collect()
    }

    /// What has crossed between hosts so far.
    pub fn traffic(&self) -> Traffic {
        self.net.borrow().nics.traffic
    }

    /// Runs until an operation completes. It returns `None` if that never happens.
    pub fn wait(&mut self, ticket: Ticket) -> Option<Outcome> {
        let (until, most_polls) = (self.now() + FOREVER, self.polls + MOST_FRUITLESS_POLLS);
        while self.outcome(ticket).is_none()
            && self.polls < most_polls
            && self.step(until).is_some()
        {}
        self.outcome(ticket).cloned()
    }

    /// Stops all faults and has every survivor poll and receive. Every send and flush must then complete. Each
    /// survivor then closes every other, which must end each receive from one peer. The run is then
    /// [audited](Self::audit).
    pub fn finish(mut self) -> Result<Summary, Findings> {
        log::debug!("the faults end");
        self.set_faults(Faults::default());
        let survivors = self.survivors();
        survivors.iter().for_each(|&rank| self.resume(rank));
        self.check_without_receives(&survivors);
        for &rank in &survivors {
            while self.receive_claimed(rank, Room::AMPLE).is_some() {}
        }
        self.converge(Stage::Receiving);
        for &rank in &survivors {
            for to in (0..self.nodes.len() as Rank).filter(|&to| to != rank) {
                self.connect(rank, to);
            }
            self.close(rank, None, CLOSE_TIMEOUT);
        }
        self.converge(Stage::Closing);
        self.linger();
        for &rank in &survivors {
            for ticket in self.node(rank).pending.clone().into_values() {
                self.cancel(ticket);
            }
        }
        self.audit()
    }

    /// While the budget has room for envelopes no send waits for a receive to begin, and while it has room for
    /// payloads neither does a flush.
    fn check_without_receives(&mut self, survivors: &[Rank]) {
        let budget = self.world().settings.budget;
        if budget.messages < AMPLE_BUDGET.messages {
            return;
        }
        self.run_for(LONGEST_RECOVERY);
        for &rank in survivors {
            let engine = &mut self.node(rank).engine;
            if engine
                .peers()
                .into_iter()
                .any(|peer| engine.status(peer).is_ok_and(|status| status.queued > 0))
            {
                self.world()
                    .find(format!("a send of rank {rank} is stuck behind unwanted messages"));
            }
            for ticket in self.node(rank).pending.clone().into_values() {
                let is_flush = matches!(self.oracle.operation(ticket).purpose, Purpose::Flush(..));
                if is_flush && budget.bytes >= AMPLE_BUDGET.bytes {
                    self.report_hang(ticket);
                }
            }
        }
    }

    /// Receives until nothing has moved for longer than it takes to notice a dead peer.
    fn linger(&mut self) {
        let is_ud = self.world().settings.nic == Nic::Ud;
        let noticing = if is_ud { LONGEST_RECOVERY } else { Duration::from_secs(3) };
        let mut quiet = self.now() + noticing;
        while let Some(rank) = self.step(quiet) {
            if self.receive_all(rank) {
                quiet = self.now() + noticing;
            }
        }
    }

    /// Has `rank` receive what it holds and return its loans, and says whether there was anything.
    fn receive_all(&mut self, rank: Rank) -> bool {
        let mut any = !self.node(rank).loans.is_empty();
        if any {
            self.return_loans(rank);
        }
        while self.probe(rank, Filter::ANY) != Ok(None) {
            self.receive(rank, Filter::ANY, Room::AMPLE);
            any = true;
        }
        any
    }

    /// A peer whose link broke comes back as a new peer, which is open.
    fn close_newcomers(&mut self, rank: Rank) {
        let engine = &mut self.node(rank).engine;
        let is_open = |status: PeerStatus| status.sending == Direction::Open;
        if engine.peers().into_iter().any(|peer| engine.status(peer).is_ok_and(is_open)) {
            self.close(rank, None, CLOSE_TIMEOUT);
        }
    }

    /// Runs, receiving whatever comes, until only receives that nothing need end are left.
    fn converge(&mut self, stage: Stage) {
        let must_end = |purpose: &Purpose| match purpose {
            Purpose::Receive { filter, .. } => stage == Stage::Closing && filter.source.is_some(),
            _ => true,
        };
        let (until, most_polls) = (self.now() + FOREVER, self.polls + MOST_FRUITLESS_POLLS);
        loop {
            let mut pending = self.nodes.iter().flatten().flat_map(|node| node.pending.values());
            let Some(&stuck) =
                pending.find(|&&ticket| must_end(&self.oracle.operation(ticket).purpose))
            else {
                return;
            };
            let Some(rank) = self.step(until).filter(|_| self.polls < most_polls) else {
                return self.report_hang(stuck);
            };
            self.receive_all(rank);
            if stage == Stage::Closing {
                self.close_newcomers(rank);
            }
        }
    }

    pub(crate) fn report_hang(&mut self, ticket: Ticket) {
        let operation = self.oracle.operation(ticket);
        let (rank, (what, other)) = (
            operation.rank,
            match operation.purpose {
                Purpose::Send { to, .. } => ("send", Some(to)),
                Purpose::Receive { filter, .. } => ("receive", filter.source),
                Purpose::Access { to, .. } => ("access", Some(to)),
                Purpose::Flush(..) => ("flush", None),
                Purpose::Close(_) => ("close", None),
            },
        );
        let status = other.map(|other| format!("; rank {other} is {:?}", self.status(rank, other)));
        let status = status.unwrap_or_default();
        self.world().find(format!("the {what} {ticket:?} of rank {rank} never completed{status}"));
    }

    /// Ends a run in which every survivor has received all that was sent to it and has nothing posted. Reports must
    /// agree with what was received, and nothing may be left in any worker or transport.
    pub fn audit(mut self) -> Result<Summary, Findings> {
        for rank in self.survivors() {
            let node = self.node(rank);
            let left = (
                node.engine.outstanding(),
                node.engine.held(),
                node.store.live() - node.engine.spare_stashes(),
            );
            if left != (0, Amount::default(), 0) {
                let (operations, held, buffers) = left;
                self.world().find(format!("rank {rank} is left with {operations} operations, {buffers} buffers and {held:?}"));
            }
        }
        let net = &mut *self.net.borrow_mut();
        net.audit();
        self.oracle.audit(&mut net.world);
        if !net.world.findings.is_empty() {
            return Err(Findings(std::mem::take(&mut net.world.findings)));
        }
        Ok(Summary {
            time: net.world.now,
            messages: self.oracle.received(),
            polls: self.polls,
            sm_links: net.sm.links(),
            traffic: net.nics.traffic,
        })
    }
}
