//! What one `ud` link sends: frames, reports and lost pieces.

use std::{cell::RefCell, collections::VecDeque, rc::Rc, time::Duration};

use super::{Shared, Ud};
use crate::{
    memory::Bytes,
    mlx5::{RcAddress, UdAddress},
    nic::{
        FRAME,
        datagram_queue::{Correspondent, DatagramQueue, Destination, Signal},
        driver::{Failure, Path},
        lane::{AnyLane, Frame, Hold, Rdma, Tally},
        staging::Staging,
        wire,
    },
    proto::{
        Header, SMALL, Urgency,
        handshake::Tokens,
        reliable::{Channel, News, Spares, Terms},
    },
};

/// A link's share of the queue, from when it knows its peer's.
pub(in crate::nic) struct DatagramLane {
    pub(super) shared: Rc<RefCell<Shared>>,
    pub channel: Channel,
    to: Correspondent,
    index: usize,
    /// It is in [`Shared::due`].
    pub(super) is_listed: bool,
    pub(super) stopped: bool,
    /// What [`AnyLane::reap`] last reported as arrived.
    reported: u64,
    failure: Option<Failure>,
}

/// What a [`DatagramLane`] needs to know of its link, besides the peer's queue.
pub(in crate::nic) struct Joining {
    pub index: usize,
    pub path: Path,
    pub key: u32,
    pub tokens: Tokens,
    pub patience: Duration,
}

impl DatagramLane {
    pub fn new(ud: &Ud, peer: &RcAddress, their_index: u32, joining: Joining) -> Self {
        let Joining { index, path, key, tokens, patience } = joining;
        let mtu = peer.port.mtu.min(ud.shared.borrow().queue.address.port.mtu).bytes();
        let destination = Destination::new(path, &UdAddress { port: peer.port, qp: peer.qp, key });
        Self {
            shared: Rc::clone(&ud.shared),
            channel: Channel::new(Terms { tokens, mtu, longest_frame: FRAME, patience }),
            to: Correspondent::new(destination, wire::immediate(0, their_index)),
            index,
            is_listed: false,
            stopped: false,
            reported: 0,
            failure: None,
        }
    }

    /// Sends a short frame through the provider, if nothing at all is in the way.
    #[inline(always)]
    pub fn send_at_once(&mut self, header: Header, body: Bytes<'_>, tally: &mut Tally) -> bool {
        self.send_prepared(Signal::None, header, body, tally)
    }

    #[inline(always)]
    fn send_prepared(
        &mut self,
        signal: Signal,
        header: Header,
        body: Bytes<'_>,
        tally: &mut Tally,
    ) -> bool {
        let Self { shared, channel, to, .. } = self;
        let Shared { queue, spares, due, stirred } = &mut *shared.borrow_mut();
        if body.len() > SMALL || !due.is_empty() || !channel.is_clear() {
            return false;
        }
        let Some(mut post) = queue.clear_way(to, signal) else { return false };
        channel.push(
            (header, body.len()),
            copy_of(body),
            spares,
            #[inline(always)]
            |bytes| {
                *stirred = true;
                tally.pushed += u64::from(header.ends_message());
                post(bytes);
                true
            },
        );
        true
    }

    /// Sends a short frame, if there is room for data.
    #[inline(always)]
    pub fn send_short(&mut self, header: Header, body: Bytes<'_>, tally: &mut Tally) -> bool {
        self.send_prepared(Signal::Due, header, body, tally)
            || self.send_unprepared(header, body, tally)
    }

    #[inline(never)]
    fn send_unprepared(&mut self, header: Header, body: Bytes<'_>, tally: &mut Tally) -> bool {
        let sent = body.len() <= SMALL && self.push(header, body, Urgency::Data);
        tally.pushed += u64::from(sent && header.ends_message());
        sent
    }

    /// Sends a frame, if there is room.
    #[inline(always)]
    fn push(&mut self, header: Header, body: Bytes<'_>, urgency: Urgency) -> bool {
        let Self { shared, channel, to, .. } = self;
        let Shared { queue, spares, due, stirred } = &mut *shared.borrow_mut();
        if !channel.has_room(body.len(), urgency) {
            return false;
        }
        *stirred = true;
        // Only data waits for the queue. Anything else is kept, and leaves as a lost piece would.
        (urgency != Urgency::Data || (due.is_empty() && queue.has_room())) && {
            channel.push(
                (header, body.len()),
                copy_of(body),
                spares,
                #[inline(always)]
                |bytes| queue.post(&to.destination, to.immediate, bytes, false),
            );
            true
        }
    }

    /// As [`Channel::take_quickly`].
    #[inline(always)]
    pub(super) fn take_quickly<'a>(&mut self, datagram: &'a [u8]) -> Option<(u64, &'a [u8])> {
        let Self { shared, channel, to, stopped, .. } = self;
        channel.take_quickly(datagram, |channel, news| {
            hear(channel, news, (!*stopped).then_some(&*to), shared)
        })
    }

    /// Acts on the channel, unless the lane is stopped, and then sends what that has made due.
    pub(super) fn with<T: Default>(
        &mut self,
        act: impl FnOnce(&mut Channel, &mut Spares) -> T,
    ) -> T {
        if self.stopped {
            return T::default();
        }
        let Shared { queue, spares, due, .. } = &mut *self.shared.borrow_mut();
        let outcome = act(&mut self.channel, spares);
        if self.channel.is_due() {
            transmit(&mut self.channel, &self.to, queue);
            list(&self.channel, self.index, &mut self.is_listed, due);
        }
        outcome
    }
}

/// Has a link join the line, if it has something due and is not there yet. Returns whether it has.
#[inline(always)]
pub(super) fn list(
    channel: &Channel,
    index: usize,
    is_listed: &mut bool,
    due: &mut VecDeque<usize>,
) -> bool {
    let is_due = channel.is_due();
    if is_due && !std::mem::replace(is_listed, true) {
        due.push_back(index);
    }
    is_due
}

#[inline(always)]
fn copy_of(body: Bytes<'_>) -> impl Fn(usize, &mut [u8]) {
    #[inline(always)]
    move |start, out| _ = body.split_at(start).1.copy_into(out)
}

impl Drop for DatagramLane {
    fn drop(&mut self) {
        self.shared.borrow_mut().queue.retire(&self.to.destination);
    }
}

impl AnyLane for DatagramLane {
    fn is_idle(&self) -> bool {
        self.stopped || self.channel.is_idle()
    }

    fn has_completions(&mut self) -> bool {
        self.failure.is_some() || self.reported != self.channel.arrived()
    }

    fn send(&mut self, frame: Frame<'_>, urgency: Urgency, _: &mut Staging) -> bool {
        let (kind, _) = wire::kind_and_number(frame.immediate);
        wire::split_word(frame.prefix)
            .is_some_and(|(word, _)| self.push(Header { kind, word }, frame.body, urgency))
    }

    fn transfer(&mut self, _: Rdma, _: &Tally) -> bool {
        false
    }

    fn ask(&mut self, probe: bool, _: &Tally) {
        self.with(|channel, _| if probe { channel.probe() } else { channel.hurry() });
    }

    fn keep_time(&mut self, now: Duration) {
        let broken = self.shared.borrow().queue.failure.filter(|_| !self.stopped);
        let unanswered = self.with(|channel, spares| !channel.handle_time(now, spares));
        self.failure = self.failure.or(broken).or(unanswered.then_some(Failure::Unanswered));
    }

    fn reap(&mut self, tally: &mut Tally, _: &mut dyn FnMut(Hold)) -> Result<(), Failure> {
        (self.reported, tally.arrived) = (self.channel.arrived(), self.channel.arrived());
        self.failure.map_or(Ok(()), Err)
    }

    /// Reports arrive as frames do, and so wake the worker.
    fn arm(&mut self) -> bool {
        true
    }

    fn stop(&mut self) {
        self.stopped = true;
    }

    fn is_drained(&mut self) -> bool {
        true
    }

    fn abandon(&mut self, _: &mut dyn FnMut(Hold)) {}
}

/// A report that the piece calls for goes `to` the peer at once, which a stream is waiting for, or failing that at the next
/// sweep. A lane that is stopped sends none.
#[inline(never)]
fn hear(
    channel: &mut Channel,
    news: News,
    to: Option<&Correspondent>,
    shared: &RefCell<Shared>,
) -> Option<()> {
    let Shared { queue, spares, .. } = &mut *shared.borrow_mut();
    channel.hear_with_whole(news, spares)?;
    if let Some(to) = to.filter(|_| channel.is_due()) {
        transmit(channel, to, queue);
    }
    Some(())
}

#[inline(never)]
fn transmit(channel: &mut Channel, to: &Correspondent, queue: &mut DatagramQueue) {
    channel.transmit(
        #[inline(always)]
        |bytes| queue.post(&to.destination, to.immediate, bytes, true),
    );
}
