//! Small runs in which everything is chosen: the sizes, the faults, and each call of each rank.

use std::time::Duration;

use drainline::proto::{Amount, Limits, window::wire::CHUNK};

use crate::{
    Cluster, Faults, Filter, Findings, Message, Nic, Rank, Room, Settings, Summary, Ticket, Verb,
    settings::limits,
};

const SM_LIMITS: [&Limits; 3] =
    [&limits(100, 1, 100, true), &limits(100, 4, 800, true), &limits(64, 32, 4000, true)];
const NIC_LIMITS: [&Limits; 3] =
    [&limits(100, 1, 100, false), &limits(100, 4, 800, false), &limits(64, 32, 4000, false)];
/// On both sides of each boundary in the limits.
const LENGTHS: [usize; 12] = [0, 1, 8, 64, 65, 100, 101, 256, 400, 401, 900, 2500];
/// On both sides of what one request of an access moves.
const ACCESS_LENGTHS: [usize; 8] = [0, 1, 8, 8, 100, 100, CHUNK, 2 * CHUNK + 1];

/// Where a run's decisions come from.
pub trait Choices {
    /// A number below `bound`, which is at most 256.
    fn below(&mut self, bound: usize) -> usize;

    /// Whether the ranks make another call.
    fn goes_on(&mut self) -> bool;

    /// One of `options`.
    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())]
    }

    /// True once in `times`. A source that has run dry says false.
    fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }
}

impl Choices for fastrand::Rng {
    fn below(&mut self, bound: usize) -> usize {
        self.usize(..bound)
    }

    fn goes_on(&mut self) -> bool {
        !self.one_in(150)
    }
}

/// A fuzzer's input: one byte a decision.
impl Choices for &[u8] {
    fn below(&mut self, bound: usize) -> usize {
        self.split_off_first().map_or(0, |&byte| usize::from(byte) % bound)
    }

    fn goes_on(&mut self) -> bool {
        !self.is_empty()
    }
}

/// Plays the run that `seed` stands for, of two to five ranks.
pub fn seeded(seed: u64) -> Result<Summary, Findings> {
    let mut random = fastrand::Rng::with_seed(seed);
    let ranks = random.pick(&[2, 2, 3, 4, 5]);
    play(&mut random, ranks)
}

/// Plays a run of `ranks` ranks.
pub fn play(choices: &mut impl Choices, ranks: Rank) -> Result<Summary, Findings> {
    let settings = choose_settings(choices, ranks);
    log::debug!("{settings:?}");
    // Leaving some kinds of call out of each run lets the others reach deeper states.
    let calls: Vec<Call> = CALLS
        .into_iter()
        .filter(|_| !choices.one_in(3))
        .flat_map(|(call, weight)| vec![call; weight])
        .collect();
    let mut run =
        Run { cluster: Cluster::new(settings), ranks, posted: Vec::new(), exits: Vec::new() };
    while choices.goes_on() && !calls.is_empty() {
        let (call, rank) = (choices.pick(&calls), choices.pick(&run.cluster.survivors()));
        if run.exits.iter().all(|&close| run.cluster.rank_of(close) != rank) {
            run.make(call, rank, choices);
        }
        let pause = choices.pick(&[0, 0, 0, 0, 0, 1, 1, 3, 3, 20, 500, 3000]);
        run.pass(Duration::from_micros(pause));
    }
    run.cluster.finish()
}

fn choose_settings(choices: &mut impl Choices, ranks: Rank) -> Settings {
    let seed = (0..4).fold(0, |seed, _| seed << 8 | choices.below(256) as u64);
    let nic = choices.pick(&[Nic::Rc, Nic::Dc, Nic::Ud]);
    let mut rate = |rates: [u32; 2]| choices.pick(&[0, 0, rates[0], rates[1]]);
    let faults = Faults {
        lost: rate([50, 200]),
        late: rate([50, 400]),
        repeated: rate([50, 400]),
        not_ready: rate([10, 200]),
        errors: rate([0, 15]),
        refusals: rate([20, 300]),
    };
    Settings {
        ranks_per_host: choices.pick(&[1, 1, 2, ranks]),
        budget: Amount {
            messages: choices.pick(&[0, 2, 8, 1 << 20]),
            bytes: choices.pick(&[0, 500, 3000, 1 << 30]),
        },
        sm_limits: choices.pick(&SM_LIMITS),
        nic_limits: choices.pick(&NIC_LIMITS),
        ring: choices.pick(&[1, 3, 64]),
        handover_limit: choices.pick(&[0, 600, 4000, 1 << 30]),
        send_queue: choices.pick(&[1, 4, 64]),
        receive_queue: choices.pick(&[1, 6, 511]),
        initiators: choices.pick(&[1, 2]),
        inbox: choices.pick(&[2, 511]),
        datagram_cost: Duration::from_micros(1),
        faults,
        ..Settings::cramped(ranks, Some(nic), seed)
    }
}

#[derive(Clone, Copy)]
enum Call {
    Send,
    Burst,
    TrySend,
    Receive,
    Claim,
    ReceiveClaimed,
    ReturnLoans,
    Cancel,
    Flush,
    Close,
    Abort,
    Connect,
    Status,
    Stop,
    Resume,
    Slow,
    Sleep,
    Exit,
    Kill,
    Access,
    AccessBurst,
    OpenWindow,
    ReplaceWindow,
}

const CALLS: [(Call, usize); 23] = [
    (Call::Send, 40),
    (Call::Burst, 6),
    (Call::TrySend, 8),
    (Call::Receive, 40),
    (Call::Claim, 5),
    (Call::ReceiveClaimed, 5),
    (Call::ReturnLoans, 4),
    (Call::Cancel, 5),
    (Call::Flush, 8),
    (Call::Close, 6),
    (Call::Abort, 3),
    (Call::Connect, 20),
    (Call::Status, 10),
    (Call::Stop, 3),
    (Call::Resume, 6),
    (Call::Slow, 1),
    (Call::Sleep, 2),
    (Call::Exit, 1),
    (Call::Kill, 1),
    (Call::Access, 20),
    (Call::AccessBurst, 1),
    (Call::OpenWindow, 3),
    (Call::ReplaceWindow, 2),
];

struct Run {
    cluster: Cluster,
    ranks: Rank,
    posted: Vec<Ticket>,
    /// The closes after which their ranks exit.
    exits: Vec<Ticket>,
}

impl Run {
    fn make(&mut self, call: Call, rank: Rank, choices: &mut impl Choices) {
        let cluster = &mut self.cluster;
        let other = (rank + 1 + choices.below(self.ranks as usize - 1) as Rank) % self.ranks;
        let may_leave = cluster.survivors().len() > self.exits.len() + 1;
        match call {
            Call::Send => self.posted.push(cluster.send(rank, other, choose_message(choices))),
            Call::Burst => {
                let message = choose_message(choices);
                self.posted
                    .extend((0..choices.below(12)).map(|_| cluster.send(rank, other, message)));
            }
            Call::TrySend => _ = cluster.try_send(rank, other, choices.pick(&LENGTHS)),
            Call::Receive => {
                self.posted.push(cluster.receive(
                    rank,
                    choose_filter(choices, other),
                    choose_room(choices),
                ));
            }
            Call::Claim => _ = cluster.claim(rank, choose_filter(choices, other)),
            Call::ReceiveClaimed => {
                self.posted.extend(cluster.receive_claimed(rank, choose_room(choices)))
            }
            Call::ReturnLoans => cluster.return_loans(rank),
            Call::Cancel => {
                let mut latest =
                    self.posted.iter().rev().filter(|&&ticket| cluster.rank_of(ticket) == rank);
                if let Some(&ticket) = latest.nth(choices.below(6)) {
                    cluster.cancel(ticket);
                }
            }
            Call::Flush => {
                self.posted.push(cluster.flush(rank, choices.pick(&[Some(other), None])))
            }
            Call::Close => {
                _ = cluster.close(rank, choices.pick(&[Some(other), None]), choose_timeout(choices))
            }
            Call::Abort => _ = cluster.abort(rank, other),
            Call::Connect => _ = cluster.connect(rank, other),
            Call::Status => _ = cluster.status(rank, other),
            Call::Stop => cluster.stop(rank),
            Call::Resume => cluster.resume(rank),
            Call::Slow => cluster.slow(rank, Duration::from_micros(choices.pick(&[1, 30, 2000]))),
            Call::Sleep => self.pass(Duration::from_millis(choices.pick(&[30, 30, 1200, 11_000]))),
            Call::Exit if may_leave => {
                self.exits.push(cluster.close(rank, None, choose_timeout(choices)))
            }
            Call::Kill if may_leave => cluster.kill(rank),
            Call::Exit | Call::Kill => {}
            Call::Access => {
                let len = choices.pick(&ACCESS_LENGTHS);
                _ = cluster.access(rank, other, choose_verb(choices, len));
            }
            Call::AccessBurst => {
                // It can be more than may go unanswered.
                let verb = choose_verb(choices, 8);
                (0..choices.below(80)).for_each(|_| _ = cluster.access(rank, other, verb));
            }
            Call::OpenWindow => cluster.open_window(rank, other),
            Call::ReplaceWindow => cluster.replace_window(rank),
        }
    }

    /// Lets time pass. A rank exits in the very step in which its last close completes.
    fn pass(&mut self, time: Duration) {
        let cluster = &mut self.cluster;
        let until = cluster.now() + time;
        loop {
            while let Some(at) =
                self.exits.iter().position(|&close| cluster.outcome(close).is_some())
            {
                cluster.exit(cluster.rank_of(self.exits.swap_remove(at)));
            }
            if cluster.step(until).is_none() {
                return;
            }
        }
    }
}

fn choose_message(choices: &mut impl Choices) -> Message {
    let (class, len) = (choices.below(3) as u8, choices.pick(&LENGTHS));
    Message { class, len, synchronous: choices.one_in(6), pooled: choices.one_in(3) }
}

fn choose_verb(choices: &mut impl Choices, len: usize) -> Verb {
    choices.pick(&[Verb::Put(len), Verb::TryPut(len), Verb::Get(len), Verb::Update])
}

fn choose_filter(choices: &mut impl Choices, other: Rank) -> Filter {
    Filter {
        source: choices.pick(&[None, Some(other)]),
        class: choices.pick(&[None, None, Some(0), Some(1), Some(2)]),
    }
}

fn choose_room(choices: &mut impl Choices) -> Room {
    let size = if choices.one_in(5) { choices.pick(&LENGTHS) } else { usize::MAX };
    if choices.one_in(4) { Room::Loan(size) } else { Room::Buffer(size) }
}

fn choose_timeout(choices: &mut impl Choices) -> Duration {
    Duration::from_micros(choices.pick(&[10_000_000, 10_000_000, 10_000_000, 0, 10, 2000]))
}
