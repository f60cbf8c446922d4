//! The one-sided tests. Rank 0 opens a window with one place for each access that may be unfinished, and only polls.
//! Rank 1 accesses it in rounds, each of which ends in a flush.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{
    loops::{Place, tag},
    seat::{Pause, tend, warmed},
};
use crate::{
    contestant::{Contestant, Exposed, Origin, Spin},
    control::Notes,
    job::{Job, Payload, Test},
    pattern::{self, Checker},
};

pub fn run<C: Contestant>(
    worker: &mut C,
    job: &Job,
    Place { rank, peers, spin, .. }: Place<C::Peer>,
    pause: Pause,
) -> Result<Duration> {
    ensure!(peers.len() == 2, "{} needs two ranks", job.test);
    ensure!(job.test != Test::Atomic || job.size == 8, "an atomic is of 8 bytes");
    let mut books =
        Books { job, spin, checker: Checker::new(job.payload, job.size), made: 0, sum: 0 };
    if rank == 0 {
        let mut window = worker.expose(job.window * job.size, job.buffers)?;
        if job.test == Test::Get {
            for index in 0..job.window {
                pattern::fill(job.payload, index as u64 + 1, books.place(&mut window, index));
            }
        }
        pause(vec![window.key.clone()], &mut || tend(worker))?;
        return warmed(&mut books, job, |books, count| {
            books.serve(worker, peers[1], &mut window, count)
        });
    }
    let notes = pause(Notes::new(), &mut || tend(worker))?;
    let key = notes.first().and_then(|notes| notes.first()).context("rank 0 gave no key")?;
    let mut origin = worker.origin(job, peers[0], key)?;
    let elapsed = warmed(&mut books, job, |books, count| match job.test {
        Test::Put => books.rounds(&mut origin, count, Books::put),
        Test::Get => books.rounds(&mut origin, count, Books::get),
        _ => books.rounds(&mut origin, count, Books::add),
    })?;
    let made = u128::from(books.made);
    ensure!(
        job.test != Test::Atomic || books.sum == (made * made.saturating_sub(1) / 2) as u64,
        "a payload was wrong: the adds did not return each count once"
    );
    Ok(elapsed)
}

/// What either rank needs to know which bytes should be where.
struct Books<'a> {
    job: &'a Job,
    spin: Spin,
    checker: Checker,
    /// How many accesses the rounds so far have held.
    made: u64,
    /// The sum of the words that the adds returned.
    sum: u64,
}

impl Books<'_> {
    /// The lengths of the rounds of a pass. A short one goes first, so that the last fills the window.
    fn lengths(&self, count: u64) -> impl Iterator<Item = usize> + use<> {
        let window = self.job.window;
        let short = Some((count % window as u64) as usize).filter(|&len| len > 0);
        short.into_iter().chain((0..count / window as u64).map(move |_| window))
    }

    /// Whether the target looks at its window once `made` accesses have been, in a pass that ends at `end`.
    fn is_audited(&self, end: u64) -> bool {
        self.made == end || self.job.test == Test::Put && self.job.payload == Payload::Verified
    }

    fn place<'w, W>(&self, window: &'w mut Exposed<W>, index: usize) -> &'w mut [u8] {
        // SAFETY: the window is live, and the target looks only while the origin is waiting for it.
        let bytes = unsafe { window.bytes.as_mut() };
        &mut bytes[index * self.job.size..][..self.job.size]
    }

    /// The target's side of a pass.
    fn serve<C: Contestant>(
        &mut self,
        worker: &mut C,
        origin: C::Peer,
        window: &mut Exposed<C::Window>,
        count: u64,
    ) -> Result<Duration> {
        let end = self.made + count;
        for len in self.lengths(count) {
            let first = self.made + 1;
            self.made += len as u64;
            if !self.is_audited(end) {
                continue;
            }
            worker.await_signal(tag::BATCH, self.spin)?;
            match self.job.test {
                Test::Put => (0..len).try_for_each(|index| {
                    self.checker.check_is(first + index as u64, self.place(window, index))
                })?,
                Test::Atomic => ensure!(
                    *self.place(window, 0) == self.made.to_ne_bytes(),
                    "a payload was wrong: an add was lost or repeated"
                ),
                _ => {}
            }
            worker.signal(origin, tag::BATCH, self.spin)?;
        }
        Ok(Duration::ZERO)
    }

    /// The origin's side of a pass. The last audit is not timed.
    #[inline(never)]
    fn rounds<O: Origin>(
        &mut self,
        origin: &mut O,
        count: u64,
        round: impl Fn(&mut Self, &mut O, usize) -> Result<()>,
    ) -> Result<Duration> {
        let (start, end, mut elapsed) = (Instant::now(), self.made + count, Duration::ZERO);
        for len in self.lengths(count) {
            round(self, origin, len)?;
            self.made += len as u64;
            if self.is_audited(end) {
                elapsed = start.elapsed();
                origin.consult(tag::BATCH, self.spin)?;
            }
        }
        Ok(elapsed)
    }

    #[inline(always)]
    fn put(&mut self, origin: &mut impl Origin, len: usize) -> Result<()> {
        let Job { payload, size, .. } = *self.job;
        for index in 0..len {
            pattern::fill(payload, self.made + 1 + index as u64, origin.buffer(index));
            origin.put(index, (index * size) as u64)?;
        }
        origin.flush(self.spin)
    }

    /// A buffer's first byte is spoiled beforehand, so a get that did nothing shows. Its place moves on with each
    /// round, so a stale piece does too.
    #[inline(always)]
    fn get(&mut self, origin: &mut impl Origin, len: usize) -> Result<()> {
        let Job { payload, size, window, .. } = *self.job;
        let turn = (self.made / window as u64 % window as u64) as usize;
        let places = || (0..len).zip((turn..window).chain(0..turn));
        for (index, place) in places() {
            if payload != Payload::Resent
                && let Some(first) = origin.buffer(index).first_mut()
            {
                *first = place as u8;
            }
            origin.get(index, (place * size) as u64)?;
        }
        origin.flush(self.spin)?;
        places().try_for_each(|(index, place)| {
            self.checker.check_is(place as u64 + 1, origin.buffer(index))
        })
    }

    #[inline(always)]
    fn add(&mut self, origin: &mut impl Origin, len: usize) -> Result<()> {
        (0..len).try_for_each(|index| origin.add(index))?;
        origin.flush(self.spin)?;
        for index in 0..len {
            self.sum =
                self.sum.wrapping_add(u64::from_ne_bytes((&*origin.buffer(index)).try_into()?));
        }
        Ok(())
    }
}
