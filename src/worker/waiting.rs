//! Waiting for something to happen: spinning while that is likely to pay, and sleeping after.
//!
//! Going to sleep has three steps, always in this order: ask every source of work to wake us, poll once more, and
//! sleep only if that poll found nothing.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, epoll},
    io::Errno,
    time::{
        Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create,
        timerfd_settime,
    },
};

use super::Worker;
use crate::{Completion, Op, Outcome, Waker};

/// How many polls a spinning wait makes for each reading of the clock.
const POLLS_PER_READING: u32 = 128;
/// After spinning this long, a wait lets other threads run between readings.
const YIELD_AFTER: Duration = Duration::from_micros(15);
/// The most descriptors that can wake a worker: its two kinds of transport, its listeners and its waker.
const SOURCES: usize = 4;

/// One descriptor that stands for all the sources and the next timer, for the caller's own event loop.
pub(super) struct Descriptor {
    epoll: OwnedFd,
    timer: OwnedFd,
    /// How many sources it covers. They only grow in number.
    sources: usize,
}

impl Worker {
    /// Waits until `op` completes. It returns `None` after `timeout`, with the operation still going on, and at once
    /// if the completion has been collected already. Other completions stay to be collected.
    #[inline(always)]
    pub fn wait<T: Outcome>(&mut self, op: impl Into<Op<T>>, timeout: Duration) -> Option<T> {
        let op = op.into().id();
        self.wait_until_done(op, timeout);
        self.collect(op)
    }

    #[inline(always)]
    pub(super) fn wait_until_done(&mut self, op: crate::OpId, timeout: Duration) -> bool {
        self.leave_parent();
        if !self.engine.is_done(op) {
            self.work();
        }
        self.engine.is_done(op)
            || (self.engine.knows(op)
                && self
                    .keep_waiting(timeout, |worker| worker.engine.is_done(op).then_some(()))
                    .is_some())
    }

    /// Waits for the oldest completion. It returns `None` after `timeout`, or when a [`Waker`] has been used.
    #[inline]
    pub fn wait_any(&mut self, timeout: Duration) -> Option<Completion> {
        self.wait_until(timeout, |worker| {
            (worker.engine.has_finished() || worker.waker.as_ref().is_some_and(Waker::take))
                .then_some(())
        })?;
        self.next_completion()
    }

    /// Waits until `condition` returns something, for up to `timeout`.
    ///
    /// The condition is tried whenever the worker may have changed: when a message or a peer has come, a peer has
    /// ended, room has been freed, an operation has completed, or a [`Waker`] has been used. It should start no work
    /// unless it also returns something.
    ///
    /// ```
    /// # use std::time::Duration;
    /// # fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let mut worker = drainline::Worker::new()?;
    /// # let itself = worker.connect(&worker.address())?;
    /// # worker.try_send(itself, 7, b"hello")?;
    /// let envelope = worker.wait_until(Duration::from_secs(5), |worker| worker.probe(7).transpose());
    /// # assert_eq!(envelope.unwrap()?.len, 5);
    /// # Ok(())
    /// # }
    /// ```
    #[inline]
    pub fn wait_until<T>(
        &mut self,
        timeout: Duration,
        mut condition: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        condition(self).or_else(|| {
            self.progress();
            condition(self).or_else(|| self.keep_waiting(timeout, condition))
        })
    }

    #[inline(never)]
    fn keep_waiting<T>(
        &mut self,
        timeout: Duration,
        mut condition: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        let mut now = self.clock.now();
        let deadline = now.saturating_add(timeout);
        let (mut activity, mut quiet_since) = (self.engine.transport.activity(), now);
        while now < deadline {
            let quiet = now - quiet_since;
            if quiet < self.spin {
                if quiet >= YIELD_AFTER {
                    std::thread::yield_now();
                }
                for _ in 0..POLLS_PER_READING {
                    self.progress();
                    if let Some(result) = condition(self) {
                        return Some(result);
                    }
                }
            } else {
                let wake_by = self.prepare_to_sleep();
                if let Some(result) =
                    self.nap(wake_by.map(|time| time.min(deadline)), &mut condition)
                {
                    return Some(result);
                }
                if wake_by.is_none() {
                    quiet_since = self.now;
                }
            }
            now = self.clock.now();
            if std::mem::replace(&mut activity, self.engine.transport.activity()) != activity {
                quiet_since = now;
            }
        }
        None
    }

    /// Sleeps at most once, if the worker is prepared to and `condition` does not hold.
    fn nap<T>(
        &mut self,
        wake_by: Option<Duration>,
        condition: &mut impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<T> {
        let before = (self.now, self.engine.transport.activity());
        let mut result = condition(self);
        // A condition that polls may have used up a wake-up.
        let is_still_ready = before == (self.now, self.engine.transport.activity());
        if let Some(wake_by) = wake_by.filter(|_| result.is_none() && is_still_ready) {
            self.sleep(wake_by.saturating_sub(self.clock.now()));
            self.engine.progress();
            result = condition(self);
        }
        self.engine.transport.end_nap();
        result
    }

    /// The time by which to wake, or `None` if there is work.
    fn prepare_to_sleep(&mut self) -> Option<Duration> {
        self.leave_parent();
        let activity = self.engine.transport.activity();
        self.engine.transport.clear_wakes();
        self.directory.iter_mut().for_each(|directory| directory.look_at_next_tick());
        self.tick();
        let wake_by = self.engine.transport.begin_nap(self.now, self.waker.as_ref());
        self.engine.progress();
        self.clock.ticked();
        let is_idle =
            !self.engine.transport.is_restless() && self.engine.transport.activity() == activity;
        is_idle.then(|| wake_by.min(self.engine.next_timer()))
    }

    fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let others = self.directory.iter().map(|directory| directory.wake_source());
        self.waker
            .iter()
            .map(Waker::source)
            .chain(others)
            .chain(self.engine.transport.wake_sources())
    }

    fn sleep(&self, time: Duration) {
        let unused = PollFd::from_borrowed_fd(rustix::fs::CWD, PollFlags::empty());
        let mut sources =
            self.sources().map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
        // `poll` passes over a negative descriptor, which `CWD` is.
        let mut watched: [_; SOURCES] =
            std::array::from_fn(|_| sources.next().unwrap_or_else(|| unused.clone()));
        // A signal or a lack of memory only makes the sleep short.
        let _ = rustix::event::poll(&mut watched, Timespec::try_from(time).ok().as_ref());
        if let Some(waker) = self.waker.as_ref().filter(|_| !watched[0].revents().is_empty()) {
            waker.drain();
        }
    }

    /// A handle by which another thread can wake this worker.
    pub fn waker(&mut self) -> io::Result<Waker> {
        self.leave_parent();
        match &self.waker {
            Some(waker) => Ok(waker.clone()),
            None => Ok(self.waker.insert(Waker::new()?).clone()),
        }
    }

    /// A descriptor for the caller's own `epoll` or `poll`. Once [`arm`](Self::arm) has returned true, it becomes
    /// readable when the worker should be polled. It is the same for the worker's whole life, and is never read.
    pub fn descriptor(&mut self) -> io::Result<BorrowedFd<'_>> {
        self.waker()?;
        let mut descriptor = match self.descriptor.take() {
            Some(descriptor) => descriptor,
            None => {
                let timer = timerfd_create(
                    TimerfdClockId::Monotonic,
                    TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
                )?;
                Descriptor { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?, timer, sources: 0 }
            }
        };
        let covered = descriptor.cover(self.sources());
        let descriptor = self.descriptor.insert(descriptor);
        Ok(covered.map(|()| descriptor.epoll.as_fd())?)
    }

    /// Gets ready to sleep on the [descriptor](Self::descriptor). It returns false if the worker should be polled
    /// instead: it has a completion, has just done some work, or has been woken. Any other call on the worker undoes this.
    ///
    /// ```no_run
    /// # fn sleep_until_readable(_: std::os::fd::BorrowedFd) {}
    /// # fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let mut worker = drainline::Worker::new()?;
    /// loop {
    ///     while let Some(completion) = worker.poll() {
    ///         println!("{completion:?}");
    ///     }
    ///     if worker.arm()? {
    ///         sleep_until_readable(worker.descriptor()?);
    ///     }
    /// }
    /// # }
    /// ```
    pub fn arm(&mut self) -> io::Result<bool> {
        self.descriptor()?;
        let is_woken = self.waker.as_ref().is_some_and(|waker| {
            waker.drain();
            waker.take()
        });
        let wake_by = self.prepare_to_sleep().filter(|_| !is_woken && !self.engine.has_finished());
        let (Some(wake_by), Some(descriptor)) = (wake_by, &self.descriptor) else {
            self.engine.transport.end_nap();
            return Ok(false);
        };
        // A time of zero would stop the timer.
        let time = wake_by.saturating_sub(self.clock.now()).max(Duration::from_nanos(1));
        let once = Itimerspec {
            it_interval: Timespec::default(),
            it_value: time.try_into().map_err(io::Error::other)?,
        };
        timerfd_settime(&descriptor.timer, TimerfdTimerFlags::empty(), &once)?;
        Ok(true)
    }
}

impl Descriptor {
    fn cover<'a>(
        &mut self,
        sources: impl Iterator<Item = BorrowedFd<'a>>,
    ) -> rustix::io::Result<()> {
        let mut all = [None; SOURCES];
        all.iter_mut().zip(sources).for_each(|(place, source)| *place = Some(source));
        let count = all.iter().flatten().count();
        if count != self.sources {
            for source in all.into_iter().flatten().chain([self.timer.as_fd()]) {
                match epoll::add(
                    &self.epoll,
                    source,
                    epoll::EventData::new_u64(0),
                    epoll::EventFlags::IN,
                ) {
                    Ok(()) | Err(Errno::EXIST) => {}
                    Err(errno) => return Err(errno),
                }
            }
            self.sources = count;
        }
        Ok(())
    }
}
