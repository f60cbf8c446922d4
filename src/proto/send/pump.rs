//! Moving one peer's messages from its outbox to its link, and acting on its replies.

use super::{
    Groups, SendMode,
    outbox::{self, Flush, Outbox, Outgoing, Queued, QueuedSend},
};
use crate::proto::{
    Cause, Engine, Error, Exposure, Header, Payload, Peer, PeerIndex, Transport, Urgency,
    counters::Offered,
    ops::{Ops, Phase},
    peers::{Outbound, PeerRecord, Route},
    wire::{Announcement, Carriage, Control, Reply, kind},
};

/// The most data frames sent to one peer in one poll, so that a long message cannot hog the worker.
const FRAMES_PER_VISIT: usize = 64;

/// Why the front of the backlog stays there.
pub(super) enum Blocked {
    /// The link must be tried again.
    Room,
    /// The peer will say when.
    Credit,
}

/// Everything that sending to one peer touches.
pub(super) struct Sender<'a, T: Transport> {
    pub transport: &'a mut T,
    pub ops: &'a mut Ops<T::Buffer>,
    pub groups: &'a mut Groups,
    pub peer: Peer,
    pub route: Route,
    pub outbound: &'a mut Outbound,
    pub outbox: &'a mut Outbox,
    offered: &'a mut Offered,
}

impl Outbox {
    /// Whether there is nothing to send, and no flush or close to take further.
    #[inline]
    fn is_at_rest(&self) -> bool {
        self.backlog.is_empty() && self.piping.is_empty() && self.drain.is_none()
    }
}

impl PeerRecord {
    #[inline]
    pub(in crate::proto) fn has_nothing_to_send(&self) -> bool {
        !self.outbound.goodbye_due && self.outbox.as_deref().is_none_or(Outbox::is_at_rest)
    }
}

impl<T: Transport> Engine<T> {
    pub(super) fn sender(&mut self, index: PeerIndex) -> Option<Sender<'_, T>> {
        let record = &mut self.state.peers[index];
        Some(Sender {
            offered: &mut record.offered,
            transport: &mut self.transport,
            ops: &mut self.state.ops,
            groups: &mut self.state.groups,
            peer: record.handle,
            route: record.outbound.route?,
            outbound: &mut record.outbound,
            outbox: record.outbox.as_mut()?,
        })
    }

    /// Sends what can be sent to a peer. Returns false if its link has to be tried again.
    pub(in crate::proto) fn send_messages(&mut self, index: PeerIndex) -> bool {
        let record = &mut self.state.peers[index];
        if record.has_nothing_to_send() {
            record.refresh_express();
            return true;
        }
        self.send_goodbye(index);
        let sent = self.sender(index).is_none_or(|mut sender| sender.pump());
        let settled = self.advance_drain(index);
        self.state.peers[index].refresh_express();
        sent & settled & self.send_goodbye(index)
    }

    pub(in crate::proto) fn hear(&mut self, index: PeerIndex, reply: Reply) {
        if let Some(mut sender) = self.sender(index) {
            sender.hear(reply);
            if sender.outbox.is_at_rest() {
                return;
            }
        }
        self.state.schedule(index);
    }
}

impl<T: Transport> Sender<'_, T> {
    /// Returns false if the link has to be tried again.
    fn pump(&mut self) -> bool {
        let mut frames = FRAMES_PER_VISIT;
        let mut piped = self.pipe(&mut frames);
        while let Some((place, &entry)) = self.outbox.backlog.first() {
            match self.begin(place, entry, Urgency::Data) {
                Ok(()) => piped = piped && self.pipe(&mut frames),
                Err(Blocked::Room) => return false,
                Err(Blocked::Credit) => break,
            }
        }
        piped
    }

    /// Starts the entry at the front of the backlog. With [`Urgency::Parting`] it needs no credit, and goes
    /// whole or by way of handover memory.
    pub fn begin(&mut self, place: u64, entry: Queued, urgency: Urgency) -> Result<(), Blocked> {
        match entry {
            Queued::Send(send) => self.begin_send(place, send, urgency)?,
            Queued::Flush(group) => {
                self.outbox.queued_flushes -= 1;
                self.outbox.flushes.push_back(Flush {
                    group,
                    below: self.outbound.credit.sent.messages,
                    ended: None,
                });
            }
        }
        self.outbox.backlog.discard(place);
        Ok(())
    }

    fn begin_send(
        &mut self,
        place: u64,
        send: QueuedSend,
        urgency: Urgency,
    ) -> Result<(), Blocked> {
        let (Route { link, limits }, parting) = (self.route, urgency == Urgency::Parting);
        if !parting && !self.outbound.credit.allows_message() {
            return Err(Blocked::Credit);
        }
        // The messages of a new connect must not overtake the goodbye of the last.
        if self.outbound.goodbye_due {
            return Err(Blocked::Room);
        }
        let op = self.ops.at(send.op);
        let (tag, length) = (op.envelope.tag, op.envelope.len);
        let buffer = op.buffer.as_mut().expect("a send keeps its buffer");
        let eager = send.exposure.is_none()
            && length <= limits.eager
            && self.outbound.credit.allows_payload(length)
            && !self.transport.prefers_pull(link, buffer);

        if eager && length <= self.transport.piece(link) {
            let mode = if send.synchronous { SendMode::Synchronous } else { SendMode::Standard };
            if !self.transport.push(link, mode.whole(tag), buffer.piece(0..length), urgency) {
                return Err(Blocked::Room);
            }
            let sequence = self.outbound.credit.spend(length);
            if send.synchronous {
                op.phase = Phase::Running;
                self.outbox.await_match(sequence, send.op);
            } else {
                self.complete(send.op, Ok(()));
            }
            return Ok(());
        }
        if eager && !parting {
            // Announcing more than the link is carrying would only use up credit early.
            if !self.outbox.piping.is_empty() {
                return Err(Blocked::Room);
            }
            return self.announce(send, Carriage::Eager, None, urgency);
        }

        let own = send.exposure.or_else(|| self.transport.expose(link, buffer));
        if let Some(Queued::Send(queued)) = self.outbox.backlog.get_mut(place) {
            queued.exposure = own;
        }
        if !parting || own.is_some_and(|exposure| exposure.remote.durable) {
            let carriage =
                own.map_or(Carriage::OnRequest, |exposure| Carriage::At(exposure.remote));
            return self.announce(send, carriage, own.map(|exposure| (exposure, true)), urgency);
        }
        let copy = self.transport.hand_over(link, buffer).ok_or(Blocked::Room)?;
        let result = self.announce(send, Carriage::At(copy.remote), Some((copy, false)), urgency);
        self.unexpose(if result.is_ok() { own } else { Some(copy) });
        result
    }

    /// Sends a message's first frame and makes it active. `exposure` says whether it is of the send's buffer.
    fn announce(
        &mut self,
        send: QueuedSend,
        carriage: Carriage,
        exposure: Option<(Exposure, bool)>,
        urgency: Urgency,
    ) -> Result<(), Blocked> {
        let envelope = self.ops.at(send.op).envelope;
        let announcement = Announcement {
            tag: envelope.tag,
            length: envelope.len as u64,
            synchronous: send.synchronous,
            carriage,
        };
        if !Control::Announce(announcement).push(self.transport, self.route.link, urgency) {
            return Err(Blocked::Room);
        }
        let eager = carriage == Carriage::Eager;
        let sequence = self.outbound.credit.spend(if eager { envelope.len } else { 0 });
        if !eager {
            self.offered.sent += envelope.len as u64;
        }
        let op = self.ops.at(send.op);
        if op.phase == Phase::Waiting {
            op.phase = Phase::Running;
        }
        self.outbox.active_ops += 1;
        self.outbox.active.push(
            sequence,
            Outgoing {
                op: Some(send.op),
                awaits_match: send.synchronous,
                exposure: exposure.map(|(exposure, _)| exposure),
                buffer_is_exposed: exposure.is_some_and(|(_, own)| own),
                pipe: eager.then_some((0, envelope.len)),
            },
        );
        if matches!(carriage, Carriage::At(remote) if remote.durable) {
            self.conclude(sequence);
            return Ok(());
        }
        self.outbox.unended += 1;
        self.outbox.owed.push(sequence, ());
        if eager {
            self.outbox.piping.push_back(sequence);
        }
        Ok(())
    }

    /// Sends data frames, at most `frames` of them. Returns whether none is left to send.
    fn pipe(&mut self, frames: &mut usize) -> bool {
        while let Some(&sequence) = self.outbox.piping.front() {
            // A message that was handed over or given up leaves its turn behind.
            let Some(Outgoing { op: Some(op), pipe: Some((sent, wanted)), .. }) =
                self.outbox.active.get_mut(sequence)
            else {
                self.outbox.piping.pop_front();
                continue;
            };
            let buffer = self.ops.at(*op).buffer.as_mut().expect("a send keeps its buffer");
            loop {
                let end = (*wanted).min(*sent + self.transport.piece(self.route.link));
                let header = Header {
                    kind: if end == *wanted { kind::LAST_DATA } else { kind::DATA },
                    word: sequence,
                };
                if *frames == 0
                    || !self.transport.push(
                        self.route.link,
                        header,
                        buffer.piece(*sent..end),
                        Urgency::Data,
                    )
                {
                    return false;
                }
                *frames -= 1;
                *sent = end;
                if end == *wanted {
                    break;
                }
            }
            self.outbox.piping.pop_front();
            self.note_ended(sequence);
        }
        true
    }

    /// Accounts for the frame that ended an owed message.
    pub fn note_ended(&mut self, sequence: u64) {
        self.outbox.unended -= 1;
        self.outbox.owed.remove(sequence);
        self.conclude(sequence);
    }

    /// Completes a message's send if it waits for nothing more, and forgets the message if the peer needs
    /// nothing more of it.
    pub fn conclude(&mut self, sequence: u64) {
        let owed = self.outbox.owed.get(sequence).is_some();
        let Some(message) = self.outbox.active.get_mut(sequence).filter(|_| !owed) else { return };
        message.pipe = None;
        let finished = message.op.take_if(|_| !message.awaits_match && !message.buffer_is_exposed);
        if message.op.is_none() && message.exposure.is_none() {
            self.outbox.active.discard(sequence);
        }
        if let Some(op) = finished {
            self.outbox.active_ops -= 1;
            self.complete(op, Ok(()));
        }
    }

    /// Completes a message's send with `result` whatever it waits for, leaving its buffer safe to reuse.
    pub fn conclude_early(&mut self, sequence: u64, result: Result<(), Error>) {
        let Some(message) = self.outbox.active.get_mut(sequence) else { return };
        if let Some(op) = message.op.take() {
            if let Some(exposure) = message.exposure.filter(|_| message.buffer_is_exposed) {
                let buffer = self.ops.at(op).buffer.as_mut().expect("a send keeps its buffer");
                self.transport.retract(self.route.link, exposure, buffer);
            }
            self.outbox.active_ops -= 1;
            self.complete(op, result);
        }
        self.conclude(sequence);
    }

    #[inline(always)]
    pub fn complete(&mut self, op: u32, result: Result<(), Error>) {
        self.outbox.weight -= outbox::weight(self.ops.at(op).envelope.len);
        self.ops.complete(op, result);
    }

    /// Undoes the queueing of a send that will not begin, short of completing it.
    pub fn discard(&mut self, send: QueuedSend) {
        self.outbox.weight -= outbox::weight(self.ops.at(send.op).envelope.len);
        self.unexpose(send.exposure);
    }

    pub fn unexpose(&mut self, exposure: Option<Exposure>) {
        if let Some(exposure) = exposure {
            self.transport.unexpose(self.route.link, exposure);
        }
    }

    /// Ends a message's exposure, which the peer will not use again.
    pub fn withdraw(&mut self, sequence: u64) {
        let Some(message) = self.outbox.active.get_mut(sequence) else { return };
        message.buffer_is_exposed = false;
        let exposure = message.exposure.take();
        self.unexpose(exposure);
    }

    #[inline(always)]
    fn on_matched(&mut self, sequence: u64) {
        let Outbox { active, owed, .. } = self.outbox;
        let is_only_wait = |message: &Outgoing| owed.is_empty() && message.exposure.is_none();
        if let Some(op) = active.take_first(sequence, |it| it.op.filter(|_| is_only_wait(it))) {
            self.outbox.active_ops -= 1;
            self.complete(op, Ok(()));
        } else if let Some(message) = active.get_mut(sequence) {
            message.awaits_match = false;
            self.conclude(sequence);
        }
    }

    /// A reply may name a message that has since been handed over or given up, and then does nothing.
    fn hear(&mut self, reply: Reply) {
        match reply {
            Reply::Matched { first, more } => {
                (0..=more).for_each(|nth| self.on_matched(first.wrapping_add(nth.into())));
            }
            Reply::Pipe { sequence, length } => {
                if self.outbox.owed.get(sequence).is_some()
                    && let Some(Outgoing { op: Some(op), pipe: pipe @ None, .. }) =
                        self.outbox.active.get_mut(sequence)
                {
                    *pipe = Some((0, length.min(self.ops.at(*op).envelope.len as u64) as usize));
                    self.outbox.piping.push_back(sequence);
                    self.withdraw(sequence);
                }
            }
            Reply::Done(sequence) => {
                self.withdraw(sequence);
                self.outbox.owed.remove(sequence);
                self.conclude(sequence);
            }
            Reply::Refused(sequence) => {
                self.withdraw(sequence);
                if self.outbox.owed.remove(sequence).is_some() {
                    self.outbox.ledger.lost += 1;
                    self.note_shortfall(Cause::NoRoom);
                }
                self.conclude_early(sequence, Err(Error::ended(self.peer, Cause::NoRoom)));
            }
            Reply::Full | Reply::Grant { .. } => {}
        }
    }
}
