//! One library in one rank: its worker, its peers, and each test put together from the loops.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use hdrhistogram::Histogram;
use serde_json::{Value, to_value};

use super::{
    access,
    loops::{Place, Run, tag},
    threads,
};
use crate::{
    contestant::{Contestant, Port, Spin, Wanted},
    control::{Notes, Step, Task},
    job::{Duty, Job, Test, Timing},
    machine,
};

/// The masked tests ignore the top 16 bits of a tag, as MPI does for a wildcard.
const PARTLY: u64 = u64::MAX >> 16;

/// Waits until every rank has paused too, calling its second argument meanwhile, and returns the notes of each.
pub type Pause<'a> = &'a dyn Fn(Notes, &mut dyn FnMut() -> Result<()>) -> Result<Vec<Notes>>;

pub struct Seat<C: Contestant> {
    pub worker: C,
    pub peers: Vec<C::Peer>,
    addresses: Vec<Vec<u8>>,
    idlers: Vec<C>,
    rank: usize,
    spin: Spin,
    thread_cpus: Vec<usize>,
    /// How much the process has grown during this seat's tasks.
    memory: i64,
}

impl<C: Contestant> Seat<C> {
    pub fn open(
        rank: usize,
        spin: Spin,
        thread_cpus: &[usize],
        open: impl FnOnce() -> Result<C>,
    ) -> Result<Self> {
        let before = machine::resident() as i64;
        let worker = open()?;
        let memory = machine::resident() as i64 - before;
        Ok(Self {
            worker,
            peers: Vec::new(),
            addresses: Vec::new(),
            idlers: Vec::new(),
            rank,
            spin,
            thread_cpus: thread_cpus.into(),
            memory,
        })
    }

    pub fn progress(&mut self) {
        self.worker.progress();
        self.idlers.iter_mut().for_each(C::progress);
    }

    pub fn perform(&mut self, task: Task, pause: Pause) -> Result<Value> {
        let before = machine::resident() as i64;
        let mut timing = None;
        let mut answer = Value::Null;
        match task {
            Task::Address => answer = to_value(self.worker.address()?)?,
            Task::Connect(addresses) => {
                self.peers =
                    addresses.iter().map(|to| self.worker.connect(to)).collect::<Result<_>>()?;
                self.addresses = addresses;
            }
            Task::MakeIdlers(count) => {
                self.idlers = (0..count).map(|_| self.worker.sibling()).collect::<Result<_>>()?;
                answer = to_value(self.idlers.iter().map(C::address).collect::<Result<Vec<_>>>()?)?;
            }
            Task::Greet(idlers) => self.greet(&idlers)?,
            Task::Run(job) => timing = Some(self.run(&job, pause)?),
            Task::Close => {
                self.idlers.iter_mut().chain([&mut self.worker]).try_for_each(C::close)?
            }
        }
        self.memory += machine::resident() as i64 - before;
        let memory = self.memory.max(0) as u64;
        timing.map_or(Ok(answer), |timing| Ok(to_value(Step::Done(Timing { memory, ..timing }))?))
    }

    /// Each idle peer in turn speaks to the ranks and is answered, so that its links exist both ways.
    fn greet(&mut self, idlers: &[Vec<u8>]) -> Result<()> {
        for idler in &mut self.idlers {
            for address in &self.addresses {
                let rank = idler.connect(address)?;
                idler.signal(rank, tag::GREETING, self.spin)?;
                idler.await_signal(tag::GREETING, self.spin)?;
            }
        }
        for address in idlers.iter().filter(|_| self.idlers.is_empty()) {
            self.worker.await_signal(tag::GREETING, self.spin)?;
            let idler = self.worker.connect(address)?;
            self.worker.signal(idler, tag::GREETING, self.spin)?;
        }
        Ok(())
    }

    fn run(&mut self, job: &Job, pause: Pause) -> Result<Timing> {
        let (rank, ranks) = (self.rank, self.peers.len());
        ensure!(rank < ranks && job.window > 0, "the run does not fit this team");
        machine::check_memory("the run", job.bytes_needed(rank, ranks))?;
        if job.test.is_threaded() {
            return threads::run(&self.worker, job, (rank, self.spin), &self.thread_cpus, pause);
        }
        let mut timing = Timing::default();
        let ((), preempted) = machine::preempted_in(|| self.run_alone(job, pause, &mut timing))?;
        Ok(Timing { preempted, ..timing })
    }

    fn run_alone(&mut self, job: &Job, pause: Pause, timing: &mut Timing) -> Result<()> {
        let place = Place { rank: self.rank, peers: &self.peers, spin: self.spin, lane: 0 };
        match job.test {
            Test::Connect if self.rank != 0 => timing.elapsed = self.visit_repeatedly(job)?,
            Test::Close if self.rank != 0 => {
                timing.elapsed = self.close_with_backlog(job, pause)?
            }
            test if test.duty() == Duty::Access => {
                timing.elapsed = access::run(&mut self.worker, job, place, pause)?;
            }
            _ => {
                let mut run = Run::of(&mut self.worker, job, place)?;
                let each = traffic(&mut run, job, pause, timing)?;
                run.finish(job, each)?;
            }
        }
        Ok(())
    }

    /// Does `work` as a new worker that is connected to rank 0 alone, and then drops that worker.
    fn visit<R>(
        &self,
        job: &Job,
        work: impl FnOnce(&mut Run<C::Port<'_>>, C::Peer) -> Result<R>,
    ) -> Result<R> {
        let mut visitor = self.worker.sibling()?;
        let host = visitor.connect(&self.addresses[0])?;
        // The visitor is rank 1 of a team of its own, and sends only to rank 0.
        let place = Place { rank: self.rank, peers: &[host; 2], spin: self.spin, lane: 0 };
        let mut run = Run::of(&mut visitor, job, place)?;
        let result = work(&mut run, host)?;
        run.finish_sends()?;
        Ok(result)
    }

    fn visit_repeatedly(&self, job: &Job) -> Result<Duration> {
        let mut start = Instant::now();
        for sent in 0..job.warmup + job.iters {
            if sent == job.warmup {
                start = Instant::now();
            }
            self.visit(job, |run, host| {
                run.sent = sent;
                run.send(host)?;
                run.port.close()
            })?;
        }
        Ok(start.elapsed())
    }

    /// Connects, piles up sends while rank 0 does not poll, and times the close as rank 0 begins to receive.
    fn close_with_backlog(&self, job: &Job, pause: Pause) -> Result<Duration> {
        self.visit(job, |run, host| {
            run.port.worker().signal(host, tag::GREETING, self.spin)?;
            pause(Notes::new(), &mut || tend(run.port.worker()))?;
            (0..job.scale).try_for_each(|_| run.send(host))?;
            pause(Notes::new(), &mut || Ok(()))?;
            let start = Instant::now();
            run.port.close()?;
            Ok(start.elapsed())
        })
    }
}

/// Keeps a worker's links going while its rank is paused.
pub fn tend(worker: &mut impl Contestant) -> Result<()> {
    worker.progress();
    worker.check_peers()
}

/// Runs `job` on the rank's own worker, and returns how many messages each sender sent.
fn traffic<P: Port>(run: &mut Run<P>, job: &Job, pause: Pause, timing: &mut Timing) -> Result<u64> {
    let mut each = job.warmup + job.iters;
    let at_once = |_: &mut Run<P>| Ok(Instant::now());
    match job.test {
        Test::Latency | Test::Idle => each = latency::<P, false>(run, job, timing)?,
        Test::Sleep => each = latency::<P, true>(run, job, timing)?,
        Test::Connect => drop(run.drain(each, at_once)?),
        Test::Close => {
            each = job.scale as u64;
            run.port.worker().await_signal(tag::GREETING, run.place.spin)?;
            pause(Notes::new(), &mut || tend(run.port.worker()))?;
            pause(Notes::new(), &mut || Ok(()))?;
            run.drain(each, at_once)?;
        }
        Test::Deep | Test::Masked | Test::DeepUnexpected | Test::MaskedUnexpected => {
            timing.elapsed = past_decoys(run, job)?;
        }
        Test::Stream | Test::FanIn | Test::Sync | Test::Generic if run.place.peers.len() > 1 => {
            timing.elapsed = warmed(run, job, Run::stream)?;
        }
        Test::Stream | Test::TwoWay | Test::AllToAll => {
            timing.elapsed = warmed(run, job, Run::exchange)?;
        }
        Test::Unexpected => timing.elapsed = warmed(run, job, Run::unexpected)?,
        Test::Probe => timing.elapsed = warmed(run, job, Run::probed::<false>)?,
        Test::Claim => timing.elapsed = warmed(run, job, Run::probed::<true>)?,
        Test::Flush => timing.elapsed = warmed(run, job, Run::flushed)?,
        test => bail!("{test} does not fit this team"),
    }
    Ok(each)
}

/// Runs a loop untimed, and then timed.
pub fn warmed<R>(
    runner: &mut R,
    job: &Job,
    mut pass: impl FnMut(&mut R, u64) -> Result<Duration>,
) -> Result<Duration> {
    pass(runner, job.warmup)?;
    pass(runner, job.iters)
}

/// Unless it is paced, the mean comes from a pass with no clock in it and the histogram from a second one. Returns
/// the number of round trips.
fn latency<P: Port, const SLEEPS: bool>(
    run: &mut Run<P>,
    job: &Job,
    timing: &mut Timing,
) -> Result<u64> {
    let mut histogram =
        Histogram::<u64>::new_with_max(Duration::from_secs(3600).as_nanos() as u64, 3)?;
    // The clock is read while a message is in flight, where it costs nothing, unless there is no such time.
    let is_hidden = job.pace.is_none() && run.place.peers.len() > 1;
    let timer = if is_hidden { 0 } else { machine::timer_cost() };
    let mut record = |trip: Duration| {
        histogram.saturating_record((trip.as_nanos() as u64).saturating_sub(timer))
    };
    let leads = run.place.rank == 0;

    run.ping_pong::<SLEEPS>(job.warmup, || ())?;
    match job.pace {
        Some(pace) if leads => {
            run.ping_on_schedule::<SLEEPS>(job.iters, pace, record)?;
            timing.elapsed = Duration::from_secs_f64(histogram.mean() * job.iters as f64 / 1e9);
        }
        Some(_) => drop(run.ping_pong::<SLEEPS>(job.iters, || ())?),
        None => {
            timing.elapsed = run.ping_pong::<SLEEPS>(job.iters, || ())?;
            let mut last = None;
            run.ping_pong::<SLEEPS>(job.iters + 1, || {
                if leads {
                    let now = Instant::now();
                    last.replace(now).into_iter().for_each(|last| record(now - last));
                }
            })?;
        }
    }
    timing.round_trips = histogram
        .iter_recorded()
        .map(|bin| (bin.value_iterated_to(), bin.count_at_value()))
        .collect();
    Ok(run.sent)
}

/// A stream whose matching has to get past receives, or messages, that are paired up only afterwards.
fn past_decoys<P: Port>(run: &mut Run<P>, job: &Job) -> Result<Duration> {
    let Place { rank, peers, spin, .. } = run.place;
    let mask =
        if matches!(job.test, Test::Masked | Test::MaskedUnexpected) { PARTLY } else { u64::MAX };
    let receives_wait = matches!(job.test, Test::Deep | Test::Masked);
    let mut listening = Vec::new();
    let mut place_decoys = |worker: &mut P::Worker| {
        (0..job.scale as u64).map(|number| number << 8 | tag::DECOY).try_for_each(|tag| {
            if rank != 0 {
                return worker.signal(peers[0], tag, spin);
            }
            worker.listen(Wanted { tag, mask }).map(|receive| listening.push(receive))
        })
    };
    let goes_first = receives_wait == (rank == 0);

    if goes_first {
        place_decoys(run.port.worker())?;
    }
    run.wanted.mask = mask;
    let elapsed = warmed(run, job, Run::stream)?;
    run.meet()?;
    if !goes_first {
        place_decoys(run.port.worker())?;
    }
    listening.into_iter().try_for_each(|receive| run.port.worker().hear(receive, spin))?;
    Ok(elapsed)
}
