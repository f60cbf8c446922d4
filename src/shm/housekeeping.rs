//! What the `sm` transport does between messages: looking at its sockets, ending links, and sorting the rest into
//! hot and cold.
//!
//! Sockets are looked at once in [`SWEEP_INTERVAL`] while there is traffic, and more often while there is none.

use std::{mem::MaybeUninit, time::Duration};

use rustix::event::{Timespec, epoll};

use super::{
    SharedMemory,
    link::{Connection, Link, Reading, Role},
    roster::Heat,
    segment::Farewell,
    transport::LIMITS,
};
use crate::{
    Address,
    memory::Memory,
    proto::{LinkId, PeerIndex, Sink},
};

const SWEEP_INTERVAL: Duration = Duration::from_millis(10);
/// The longest that an idle worker leaves its sockets alone.
const IDLE_LOOK_INTERVAL: Duration = Duration::from_millis(1);

/// When the chores were last done.
#[derive(Default)]
pub(super) struct Rounds {
    last_sweep: Duration,
    last_look: Duration,
    /// When a link last began or ended. More are likeliest just after.
    last_news: Duration,
    activity_at_last_look: u64,
    /// The next tick is to look, whatever the time.
    pub look_due: bool,
    /// Since when a waiting connection has lacked descriptors. Its socket says so only once.
    starved_since: Option<Duration>,
    /// The worker has gone to sleep since the last sweep.
    pub has_napped: bool,
}

impl Rounds {
    pub fn note_news(&mut self) {
        self.last_news = self.last_look;
    }

    pub fn note_starved(&mut self, is_starved: bool) {
        self.starved_since = is_starved.then(|| self.starved_since.unwrap_or(self.last_look));
    }
}

impl SharedMemory {
    pub(super) fn keep_house(&mut self, now: Duration, sink: &mut impl Sink<Address, Memory>) {
        let rounds = &mut self.rounds;
        let must_sweep = now - rounds.last_sweep >= SWEEP_INTERVAL;
        let must_look = std::mem::take(&mut rounds.look_due) || must_sweep;
        if must_look
            || now - rounds.last_look >= ((now - rounds.last_news) / 8).min(IDLE_LOOK_INTERVAL)
        {
            rounds.last_look = now;
            let is_idle = std::mem::replace(&mut rounds.activity_at_last_look, self.activity)
                == self.activity;
            if must_look || is_idle {
                self.look(sink);
            }
        }
        if must_sweep {
            (self.rounds.last_sweep, self.expected) = (now, Default::default());
            self.sweep();
        }
        if !self.redials.is_empty() {
            self.redial(now);
        }
        if !self.ending.is_empty() {
            self.report_ends(now, sink);
        }
    }

    /// Learns of new peers and dead ones, with one system call if there are none.
    fn look(&mut self, sink: &mut impl Sink<Address, Memory>) {
        let mut space = [MaybeUninit::uninit(); 256];
        let events = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
            .map_or(&[][..], |(ready, _)| ready);
        let mut has_newcomers = self.rounds.starved_since.is_some();
        for event in events {
            let Ok(id) = u32::try_from(event.data.u64()) else {
                has_newcomers = true;
                continue;
            };
            let refusal = self.links[id as usize].hear();
            if refusal.is_some() || { event.flags } != epoll::EventFlags::IN {
                self.end(id, |link| link.hang_up(refusal));
            }
        }
        if has_newcomers {
            self.accept(|link, address| sink.accepted(link, address, &LIMITS));
        }
    }

    /// Ends a link. It stays on the roster while it has frames to read, and then housekeeping reports its end.
    pub(super) fn end(&mut self, id: u32, how: impl FnOnce(&mut Link)) {
        let link = &mut self.links[id as usize];
        let was_up = link.is_open();
        if let Connection::Up(socket) = &link.connection {
            // Closing would not do while a child that is about to exec still has the socket.
            let _ = epoll::delete(&self.epoll, socket);
        }
        how(link);
        self.roster.remove(id);
        if link.is_readable() {
            // SAFETY: `release` takes a link off the roster.
            unsafe { self.roster.add(id, link.rx.lookout(), Heat::Hot) };
        }
        if was_up {
            self.redials.retain(|redial| redial.link != id);
            self.ending.push(id);
            self.rounds.note_news();
            self.activity += 1;
        }
    }

    /// Reports the links that have ended and have nothing left to read.
    fn report_ends(&mut self, now: Duration, sink: &mut impl Sink<Address, Memory>) {
        if self.ending.iter().any(|&id| !self.links[id as usize].checked_for_twin) {
            // A peer that is gone may have left a link of its own in our backlog, and data comes before the end.
            self.accept(|link, address| sink.accepted(link, address, &LIMITS));
        }
        let may_hide_twins =
            self.rounds.starved_since.is_some_and(|since| now - since < self.connect_timeout);
        self.ending.retain(|&id| {
            let link = &mut self.links[id as usize];
            if may_hide_twins && !link.checked_for_twin && matches!(link.role, Role::Opener(_)) {
                return true;
            }
            link.checked_for_twin = true;
            if matches!(link.connection, Connection::HungUp(_)) {
                match link.read(sink, &mut self.activity) {
                    Ok(Reading::Unfinished) => return true,
                    Ok(Reading::Drained) => {}
                    Err(cause) => link.sever(cause),
                }
            }
            if let Connection::HungUp(cause) | Connection::Severed(cause) = link.connection {
                sink.down(link.peer, LinkId(id), cause, link.receipt());
            }
            link.connection = Connection::Down;
            self.roster.remove(id);
            self.activity += 1;
            false
        });
    }

    /// Sorts the links into hot and cold, and has each give back what it can.
    fn sweep(&mut self) {
        let has_napped = std::mem::take(&mut self.rounds.has_napped);
        self.roster.clear();
        for (id, link) in self.links.iter_mut().filter(|(_, link)| link.is_readable()) {
            link.tidy();
            if !has_napped {
                link.stay_awake();
            }
            let read = link.rx.position();
            link.hot = std::mem::replace(&mut link.swept_at, read) != read || !link.rx.is_empty();
            let heat = if link.hot { Heat::Hot } else { Heat::Cold };
            // SAFETY: `release` takes a link off the roster.
            unsafe { self.roster.add(id as u32, link.rx.lookout(), heat) };
        }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // Peers that are still in the backlog are told too that this is no crash.
        self.accept(|_, _| Some(PeerIndex(0)));
        for (_, link) in self.links.iter().filter(|(_, link)| link.is_open()) {
            let has_loans = self.lender.has_loans_from(link.incarnation);
            link.segment.say(if has_loans { Farewell::ClosedWithLoans } else { Farewell::Closed });
        }
    }
}
