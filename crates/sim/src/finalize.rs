//! The founding job: MPICH's `probe_unexp` test, then a finalize in which each rank closes and polls no more.
//!
//! For each size from 1 B to 4 MiB, five times, every rank sends rank 0 an empty message, probes with wildcards,
//! and receives the reply. As in Open MPI's disconnect, a flush comes before the close.

use std::time::Duration;

use drainline::proto::Transport;

use crate::{
    Cluster, Faults, Filter, Findings, Message, Nic, Rank, Room, Settings, Summary, Ticket,
};

const ROOT: Rank = 0;
const SIZES: u32 = 23;
const ROUNDS_PER_SIZE: u32 = 5;
const ROUNDS: u32 = SIZES * ROUNDS_PER_SIZE;
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);
/// The job hangs if no rank gets any further in this time, which is longer than the connect deadline.
const STALL: Duration = Duration::from_secs(90);

/// The settings of the job: realistic sizes, and a network that is unkind but breaks no link.
pub fn settings(ranks: Rank, nic: Nic, seed: u64) -> Settings {
    let faults = Faults { lost: 20, late: 20, repeated: 20, not_ready: 2, errors: 0, refusals: 2 };
    Settings { faults, ..Settings::realistic(ranks, nic, seed) }
}

/// What the job does besides its messages.
#[derive(Clone, Copy, Debug, Default)]
pub struct Job {
    /// Each rank waits for a link to every other before it begins.
    pub wire_all: bool,
    /// The last rank has a message for one that never answers. It must be told so, and still reach the fence.
    pub lose_handshake: bool,
}

/// What a rank does next, once the operation that it is waiting for has completed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Next {
    Wire,
    /// The root receives a request, and any other rank sends one.
    Request,
    /// The root replies, and any other rank probes for that.
    Reply,
    Flush,
    Close,
    Fence,
    Nothing,
}

struct Program {
    rank: Rank,
    next: Next,
    awaited: Option<Ticket>,
    /// How many requests it has seen answered.
    exchanges: u32,
    /// Its flush and close are right to fail.
    expects_failure: bool,
}

/// Runs the job. Unless a handshake is lost, no operation may fail.
pub fn run(mut settings: Settings, job: Job) -> Result<Summary, Findings> {
    let (ranks, mut random) = (settings.ranks, fastrand::Rng::with_seed(settings.seed));
    let outsider = job.lose_handshake.then(|| ranks.next_multiple_of(settings.ranks_per_host));
    settings.ranks = outsider.map_or(ranks, |outsider| outsider + 1);
    let mut cluster = Cluster::new(settings);
    (ranks..cluster.nodes.len() as Rank).for_each(|extra| cluster.kill(extra));

    let mut programs: Vec<_> =
        (0..ranks).map(|rank| Program::start(&mut cluster, rank, ranks, job)).collect();
    for rank in (0..ranks).filter(|_| random.u32(..50) == 0).filter(|&rank| rank != ROOT) {
        cluster.slow(rank, Duration::from_micros(100));
    }
    if let (Some(outsider), Some(last)) = (outsider, programs.last_mut()) {
        last.expects_failure = cluster.try_send(last.rank, outsider, 8).is_ok();
    }

    let (mut fenced, mut stall) = (0, STALL);
    while fenced < ranks && cluster.world().findings.is_empty() {
        let Some(rank) = cluster.step(stall) else {
            let stuck = programs.iter().filter_map(|program| program.awaited);
            stuck.for_each(|ticket| cluster.report_hang(ticket));
            cluster
                .world()
                .find(format!("{fenced} of {ranks} ranks are in the fence, and the rest hang"));
            break;
        };
        let program = &mut programs[rank as usize];
        while program.advance(&mut cluster, ranks) {
            stall = cluster.now() + STALL;
            fenced += u32::from(program.next == Next::Nothing);
        }
    }
    let findings = std::mem::take(&mut cluster.world().findings);
    if findings.is_empty() { cluster.audit() } else { Err(Findings(findings)) }
}

impl Program {
    fn start(cluster: &mut Cluster, rank: Rank, ranks: Rank, job: Job) -> Self {
        for other in (1..ranks).map(|step| (rank + step) % ranks) {
            let peer = cluster.connect(rank, other);
            if job.wire_all {
                // Looking for a peer's messages takes a link, and a probe makes a DC link introduce itself.
                _ = cluster.probe(rank, Filter::from(other));
                let engine = &mut cluster.node(rank).engine;
                if let Ok((_, Some(link))) = engine.locate(peer) {
                    engine.transport.probe(link);
                }
            }
        }
        cluster.world().wake(rank, Duration::ZERO);
        Self { rank, next: Next::Wire, awaited: None, exchanges: 0, expects_failure: false }
    }

    /// Takes the next step if it can, and says whether it did.
    fn advance(&mut self, cluster: &mut Cluster, ranks: Rank) -> bool {
        let (rank, mut requester) = (self.rank, None);
        if let Some(ticket) = self.awaited {
            let Some(outcome) = cluster.outcome(ticket) else { return false };
            let must_fail = self.expects_failure && matches!(self.next, Next::Close | Next::Fence);
            if outcome.error.is_some() != must_fail {
                let finding =
                    format!("{ticket:?} of rank {rank} ended with {:?}", outcome.result());
                cluster.world().find(finding);
                return false;
            }
            requester = outcome.matched.map(|send| cluster.rank_of(send));
            self.awaited = None;
        }
        let round = self.exchanges / if rank == ROOT { ranks - 1 } else { 1 };
        let class = round as u8;
        (self.awaited, self.next) = match (self.next, requester) {
            (Next::Wire, _)
                if !self.expects_failure && cluster.net.borrow().nics.is_calling(rank) =>
            {
                return false;
            }
            (Next::Wire, _) => (None, Next::Request),
            (Next::Request, _) if round == ROUNDS => (None, Next::Flush),
            (Next::Request, _) if rank == ROOT => {
                let filter = Filter { source: None, class: Some(class) };
                (Some(cluster.receive(rank, filter, Room::Buffer(0))), Next::Reply)
            }
            (Next::Request, _) => {
                (Some(cluster.send(rank, ROOT, Message { class, ..Message::of(0) })), Next::Reply)
            }
            (Next::Reply, Some(requester)) => {
                self.exchanges += 1;
                let reply = Message { class, ..Message::of(1 << (round / ROUNDS_PER_SIZE)) };
                (Some(cluster.send(rank, requester, reply)), Next::Request)
            }
            (Next::Reply, None) => {
                let Ok(Some(envelope)) = cluster.probe(rank, Filter::ANY) else { return false };
                self.exchanges += 1;
                let filter = Filter { source: Some(ROOT), class: Some(class) };
                (Some(cluster.receive(rank, filter, Room::Buffer(envelope.len))), Next::Request)
            }
            (Next::Flush, _) => (Some(cluster.flush(rank, None)), Next::Close),
            (Next::Close, _) => (Some(cluster.close(rank, None, CLOSE_TIMEOUT)), Next::Fence),
            (Next::Fence, _) => {
                cluster.stop(rank);
                (None, Next::Nothing)
            }
            (Next::Nothing, _) => return false,
        };
        true
    }
}
