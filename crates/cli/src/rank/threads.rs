//! The tests with threads. Each thread of rank 1 streams to its counterpart in rank 0, under tags of its own.
//!
//! The threads are never joined after an error, since they may be waiting for each other. The process ends instead.

use std::{
    ops::Range,
    sync::{
        Arc, Barrier,
        mpsc::{self, Receiver, Sender, TryRecvError},
    },
    thread,
    time::Instant,
};

use anyhow::{Context, Result, bail};

use super::{
    loops::{Place, Run},
    seat::Pause,
};
use crate::{
    contestant::{Contestant, Spin},
    control::Notes,
    job::{Job, Timing},
    machine,
};

/// What a thread tells its rank.
enum News {
    Address(Vec<u8>),
    Streamed { during: Range<Instant>, preempted: f64 },
    Closed,
}

pub fn run<C: Contestant>(
    worker: &C,
    job: &Job,
    (rank, spin): (usize, Spin),
    cpus: &[usize],
    pause: Pause,
) -> Result<Timing> {
    let (queue, news) = mpsc::channel();
    let together = Arc::new(Barrier::new(job.threads()));
    let (mut threads, mut inboxes, mut addresses) = (Vec::new(), Vec::new(), Notes::new());
    for index in 0..job.threads() {
        let (inbox, orders) = mpsc::channel();
        let (make, cpu) = (worker.for_thread(), cpus.get(index).copied());
        let (queue, together) = (queue.clone(), Arc::clone(&together));
        let lane = Lane { job: *job, rank, index, spin, together, queue, orders };
        threads.push(thread::Builder::new().spawn(move || {
            let work = || cpu.map(machine::pin).transpose().and_then(|_| lane.work(make()?));
            let _ = work().map_err(|error| lane.queue.send(Err(error)));
        })?);
        inboxes.push(inbox);
        let News::Address(address) = news.recv()?? else { bail!("a thread spoke out of turn") };
        addresses.push(address);
    }
    let theirs = pause(addresses, &mut || Ok(()))?.into_iter().nth(usize::from(rank == 0));
    for (inbox, address) in inboxes.iter().zip(theirs.context("there is no other rank")?) {
        inbox.send(address)?;
    }

    let (mut span, mut timing) = (None::<Range<Instant>>, Timing::default());
    for _ in 0..2 * job.threads() {
        if let News::Streamed { during, preempted } = news.recv()?? {
            let so_far = span.unwrap_or(during.clone());
            span = Some(so_far.start.min(during.start)..so_far.end.max(during.end));
            timing.preempted = timing.preempted.max(preempted);
        }
    }
    timing.elapsed = span.map(|span| span.end - span.start).unwrap_or_default();
    pause(Notes::new(), &mut || Ok(()))?;
    drop(inboxes);
    threads.into_iter().try_for_each(|thread| thread.join().ok().context("a thread panicked"))?;
    Ok(timing)
}

/// One thread's part.
struct Lane {
    job: Job,
    rank: usize,
    index: usize,
    spin: Spin,
    together: Arc<Barrier>,
    queue: Sender<Result<News>>,
    /// It gives the counterpart's address, and ends once both ranks have closed.
    orders: Receiver<Vec<u8>>,
}

impl Lane {
    fn tell(&self, news: News) -> Result<()> {
        self.queue.send(Ok(news)).ok().context("another thread has failed")
    }

    fn work<C: Contestant>(&self, mut worker: C) -> Result<()> {
        let Self { ref job, rank, index, spin, .. } = *self;
        self.tell(News::Address(worker.address()?))?;
        let peers = &[worker.connect(&self.orders.recv()?)?; 2];
        let mut run =
            Run::of(&mut worker, job, Place { rank, peers, spin, lane: (index as u64) << 8 })?;
        run.stream(job.warmup)?;
        // Rank 0 keeps the time, and its threads hold back their senders.
        if rank == 0 {
            self.together.wait();
        }
        let (elapsed, preempted) = machine::preempted_in(|| run.stream(job.iters))?;
        let end = Instant::now();
        run.finish(job, job.warmup + job.iters)?;
        run.meet()?;
        drop(run);
        self.tell(News::Streamed { during: end - elapsed..end, preempted })?;
        // On a shared worker, closing one endpoint makes UCX cancel the rendezvous of another thread that it also serves.
        self.together.wait();
        worker.close()?;
        self.tell(News::Closed)?;
        while self.orders.try_recv() == Err(TryRecvError::Empty) {
            worker.progress();
            thread::yield_now();
        }
        Ok(())
    }
}
