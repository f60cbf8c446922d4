//! The timed loops. They are generic, so each library runs the same code with its own calls inlined.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::{
    contestant::{Contestant, PeerOf, Port, Spin, Wanted},
    job::{Job, Payload},
    pattern::{self, Checker},
};

/// The tags in use. Decoys and threads have their number from bit 8 up.
pub mod tag {
    pub const DATA: u64 = 1;
    pub const READY: u64 = 2;
    pub const GO: u64 = 3;
    pub const GREETING: u64 = 4;
    pub const DECOY: u64 = 5;
    pub const BATCH: u64 = 6;
}

/// A rank's place among the others.
#[derive(Clone, Copy)]
pub struct Place<'a, Peer> {
    pub rank: usize,
    /// Every rank, this one included.
    pub peers: &'a [Peer],
    pub spin: Spin,
    /// What this thread adds to its tags.
    pub lane: u64,
}

/// One rank's part in one run.
pub struct Run<'a, P: Port> {
    pub port: P,
    pub place: Place<'a, PeerOf<P>>,
    pub checker: Checker,
    /// The number of the last message sent to each peer.
    pub sent: u64,
    pub wanted: Wanted,
    payload: Payload,
    window: usize,
    slots: Vec<P::Slot>,
}

impl<'a, P: Port> Run<'a, P> {
    pub fn of<C>(worker: &'a mut C, job: &Job, place: Place<'a, C::Peer>) -> Result<Self>
    where
        C: Contestant<Port<'a> = P>,
        P: Port<Worker = C>,
    {
        let (rank, ranks) = (place.rank, place.peers.len());
        let mut port = worker.port(job, job.send_buffers(rank, ranks))?;
        let slots = job.receive_buffers(rank, ranks);
        Ok(Self {
            slots: (0..slots).map(|_| port.slot()).collect::<Result<_>>()?,
            port,
            place,
            checker: Checker::new(job.payload, job.size),
            sent: 0,
            wanted: Wanted::exactly(place.lane | tag::DATA),
            payload: job.payload,
            window: job.window,
        })
    }

    #[inline(always)]
    fn poll(&mut self) -> Result<Option<P::Slot>> {
        let slot = self.port.poll(&mut self.checker)?;
        if slot.is_none() {
            self.place.spin.idle(self.port.worker())?;
        }
        Ok(slot)
    }

    #[inline(always)]
    fn try_send(&mut self, to: PeerOf<P>, number: u64) -> Result<bool> {
        let payload = self.payload;
        self.port.try_send(to, self.wanted.tag, |bytes| pattern::fill(payload, number, bytes))
    }

    /// Sends the next message. No receive may be able to finish meanwhile.
    #[inline(always)]
    pub fn send(&mut self, to: PeerOf<P>) -> Result<()> {
        self.sent += 1;
        while !self.try_send(to, self.sent)? {
            self.poll_sends()?;
        }
        Ok(())
    }

    #[inline(never)]
    fn poll_sends(&mut self) -> Result<()> {
        self.poll().map(drop)
    }

    pub fn finish_sends(&mut self) -> Result<()> {
        while self.port.is_sending() {
            self.poll_sends()?;
        }
        Ok(())
    }

    /// Finishes the sends, and checks that `each` messages came from every sender.
    pub fn finish(&mut self, job: &Job, each: u64) -> Result<()> {
        self.finish_sends()?;
        self.checker.finish(job.senders_to(self.place.rank, self.place.peers.len()), each)
    }

    #[inline(always)]
    fn receive<const SLEEPS: bool>(&mut self) -> Result<P::Slot> {
        loop {
            let slot = if SLEEPS { self.port.wait(&mut self.checker)? } else { self.poll()? };
            if let Some(slot) = slot {
                return Ok(slot);
            }
        }
    }

    /// Posts as many of `count` receives as the window allows, and returns how many are left.
    fn post_window(&mut self, count: u64) -> Result<u64> {
        let posted = count.min(self.slots.len() as u64);
        for slot in self.slots.drain(..posted as usize) {
            self.port.post(self.wanted, slot)?;
        }
        Ok(count - posted)
    }

    #[inline(always)]
    fn repost(&mut self, slot: P::Slot, unposted: &mut u64) -> Result<()> {
        if *unposted == 0 {
            self.slots.push(slot);
            return Ok(());
        }
        *unposted -= 1;
        self.port.post(self.wanted, slot)
    }

    /// Waits for every rank. Rank 0 reads the clock before it lets the others go.
    pub fn meet(&mut self) -> Result<Instant> {
        let (Place { rank, peers, spin, lane }, worker) = (self.place, self.port.worker());
        let (ready, go) = (lane | tag::READY, lane | tag::GO);
        if rank != 0 {
            worker.signal(peers[0], ready, spin)?;
            worker.await_signal(go, spin)?;
            return Ok(Instant::now());
        }
        peers[1..].iter().try_for_each(|_| worker.await_signal(ready, spin))?;
        let now = Instant::now();
        peers[1..].iter().try_for_each(|&peer| worker.signal(peer, go, spin))?;
        Ok(now)
    }

    fn partner(&self) -> PeerOf<P> {
        self.place.peers[(self.place.rank + 1) % self.place.peers.len()]
    }

    /// Makes `count` round trips from rank 0. Reposting and `in_flight` happen while a message is on its way.
    #[inline(never)]
    pub fn ping_pong<const SLEEPS: bool>(
        &mut self,
        count: u64,
        mut in_flight: impl FnMut(),
    ) -> Result<Duration> {
        let mut unposted = self.post_window(count)?;
        let start = self.meet()?;
        let (leads, partner) = (self.place.rank == 0, self.partner());
        if leads && count > 0 {
            self.send(partner)?;
            in_flight();
        }
        for left in (0..count).rev() {
            let slot = self.receive::<SLEEPS>()?;
            if left > 0 || !leads {
                self.send(partner)?;
                in_flight();
            }
            self.repost(slot, &mut unposted)?;
        }
        Ok(start.elapsed())
    }

    /// Rank 0's side of `count` round trips, one due every `pace`. Each is timed from when it was due, so a stall
    /// counts against every ping that it held up.
    pub fn ping_on_schedule<const SLEEPS: bool>(
        &mut self,
        count: u64,
        pace: Duration,
        mut record: impl FnMut(Duration),
    ) -> Result<()> {
        let mut unposted = self.post_window(count)?;
        let (mut due, partner) = (self.meet()?, self.partner());
        for _ in 0..count {
            due += pace;
            while Instant::now() < due {
                if self.port.is_sending() {
                    self.poll_sends()?;
                }
                self.place.spin.idle(self.port.worker())?;
            }
            self.send(partner)?;
            let slot = self.receive::<SLEEPS>()?;
            record(due.elapsed());
            self.repost(slot, &mut unposted)?;
        }
        Ok(())
    }

    /// Receives `count` messages, and returns the time since `begin`, which is called once the window is posted.
    #[inline(never)]
    pub fn drain(
        &mut self,
        count: u64,
        begin: fn(&mut Self) -> Result<Instant>,
    ) -> Result<Duration> {
        let unposted = self.post_window(count)?;
        let start = begin(self)?;
        self.receive_posted(count, unposted)?;
        Ok(start.elapsed())
    }

    #[inline(always)]
    fn receive_posted(&mut self, count: u64, mut unposted: u64) -> Result<()> {
        for _ in 0..count {
            let slot = self.receive::<false>()?;
            self.repost(slot, &mut unposted)?;
        }
        Ok(())
    }

    /// Every other rank sends `count` messages to rank 0.
    #[inline(never)]
    pub fn stream(&mut self, count: u64) -> Result<Duration> {
        if self.place.rank == 0 {
            return self.drain(count * (self.place.peers.len() as u64 - 1), Self::meet);
        }
        let (start, to) = (self.meet()?, self.place.peers[0]);
        for _ in 0..count {
            self.send(to)?;
        }
        Ok(start.elapsed())
    }

    /// A stream from rank 1, which flushes after each message.
    #[inline(never)]
    pub fn flushed(&mut self, count: u64) -> Result<Duration> {
        if self.place.rank == 0 {
            return self.stream(count);
        }
        let (start, to) = (self.meet()?, self.partner());
        for _ in 0..count {
            self.send(to)?;
            self.port.flush(to, self.place.spin)?;
        }
        Ok(start.elapsed())
    }

    /// A stream to rank 0, which posts each receive only when a probe has found its message.
    #[inline(never)]
    pub fn probed<const CLAIMS: bool>(&mut self, count: u64) -> Result<Duration> {
        let Some(mut slot) = self.slots.pop() else { return self.stream(count) };
        let start = self.meet()?;
        for _ in 0..count {
            if CLAIMS {
                while let Some(unused) = self.port.claim(self.wanted, slot)? {
                    slot = unused;
                    self.place.spin.idle(self.port.worker())?;
                }
            } else {
                while !self.port.probe(self.wanted)? {
                    self.place.spin.idle(self.port.worker())?;
                }
                self.port.post(self.wanted, slot)?;
            }
            slot = self.receive::<false>()?;
        }
        self.slots.push(slot);
        Ok(start.elapsed())
    }

    /// A stream to rank 0 in batches of a window, each with a signal behind it. Rank 0 posts no receive before it has
    /// heard that signal, and lets the next batch come meanwhile.
    #[inline(never)]
    pub fn unexpected(&mut self, mut count: u64) -> Result<Duration> {
        let (start, partner, spin) = (self.meet()?, self.partner(), self.place.spin);
        while count > 0 {
            let batch = count.min(self.window as u64);
            count -= batch;
            if self.place.rank == 0 {
                self.port.worker().await_signal(tag::BATCH, spin)?;
                self.port.worker().signal(partner, tag::BATCH, spin)?;
                self.post_window(batch)?;
                self.receive_posted(batch, 0)?;
            } else {
                (0..batch).try_for_each(|_| self.send(partner))?;
                self.port.worker().signal(partner, tag::BATCH, spin)?;
                self.port.worker().await_signal(tag::BATCH, spin)?;
            }
        }
        Ok(start.elapsed())
    }

    /// Every rank sends `count` messages to each of the others in turn, or to itself if it is alone.
    #[inline(never)]
    pub fn exchange(&mut self, count: u64) -> Result<Duration> {
        let Place { rank, peers, .. } = self.place;
        let others = (peers.len() - 1).max(1);
        let targets: Vec<_> = peers.iter().copied().cycle().skip(rank + 1).take(others).collect();
        let (last, mut turn) = (self.sent + count, 0);
        let mut awaited = count * others as u64;
        let mut unposted = self.post_window(awaited)?;
        let start = self.meet()?;
        while self.sent < last || awaited > 0 {
            for _ in 0..self.window {
                if self.sent == last || !self.try_send(targets[turn], self.sent + 1)? {
                    break;
                }
                turn += 1;
                if turn == others {
                    (turn, self.sent) = (0, self.sent + 1);
                }
            }
            while let Some(slot) = self.poll()? {
                awaited -= 1;
                self.repost(slot, &mut unposted)?;
            }
        }
        Ok(self.meet()? - start)
    }
}
