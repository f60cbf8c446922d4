//! The life of a message that could not be received in one step.
//!
//! Its bytes go to its *stash*, memory charged to the budget, if it has one, and otherwise to the buffer of
//! the receive that it has been paired with.

use std::{collections::VecDeque, hash::Hash};

use super::room::Settle;
use crate::proto::{
    Cause, Engine, Envelope, Error, OpKind, Payload, PeerIndex, Pull, PullId, Remote, Transport,
    Violation,
    credit::charge,
    engine::{Chore, State},
    ops::Phase,
    seq_map::SeqMap,
    wire::Reply,
};

const NO_MEMORY: Cause = Cause::Unreachable("there was no memory to hold it");

pub(super) enum Stage {
    /// The payload is with the sender, and has nowhere to go yet.
    Offered(Option<Remote>),
    /// It has somewhere to go, and a [`Chore::Fetch`] will see to it.
    Wanted(Option<Remote>),
    /// Data frames are bringing it.
    Flowing { left: usize },
    /// The transport is pulling it, and has the buffer.
    Pulling { into_stash: bool },
    /// It is in the stash.
    Complete,
    /// It will never come. The envelope stays, so that the receive that it was meant for learns of the loss.
    Void(Box<Cause>),
}

impl Stage {
    /// Whether the payload is lost if the sender goes.
    pub fn needs_sender(&self) -> bool {
        match self {
            Self::Offered(remote) | Self::Wanted(remote) => {
                !remote.is_some_and(|remote| remote.durable)
            }
            Self::Flowing { .. } => true,
            Self::Pulling { .. } | Self::Complete | Self::Void(_) => false,
        }
    }
}

pub struct Incoming<B> {
    pub(super) envelope: Envelope,
    pub(super) sequence: u64,
    /// Tells it from the other messages that have had its place.
    pub(super) arrival: u64,
    pub(super) stage: Stage,
    pub(super) receive: Option<u32>,
    pub(super) stash: Option<B>,
    /// Its length is counted in the budget.
    charged: bool,
    pub(super) synchronous: bool,
    /// Its stash is of a size that [`Spares`](super::Spares) keeps.
    pub(super) reusable: bool,
}

/// The queues of one peer's incoming messages.
#[derive(Default)]
pub struct Inbox {
    /// The records of messages whose payload is not all here, by message number.
    pub(super) unfinished: SeqMap<u32>,
    /// Those of them that are offered and would be lost with the sender.
    pub(super) unsettled: SeqMap<u32>,
    pub(super) settle: Option<Settle>,
    /// The peer has been told that its present grant of messages is all that there is room for.
    pub(super) said_full: bool,
    pub(super) replies: VecDeque<Reply>,
}

impl Inbox {
    /// Whether a reply that a send waits for has yet to be pushed.
    pub fn has_answers(&self) -> bool {
        self.replies.iter().any(|reply| matches!(reply, Reply::Done(_) | Reply::Matched { .. }))
    }

    /// Whether a new one would serve as well.
    pub fn is_idle(&self) -> bool {
        !self.is_waiting()
            && self.replies.is_empty()
            && !self.said_full
            && self.settle.is_none_or(|settle| !settle.closing)
    }

    /// Whether a message depends on the peer.
    pub fn is_waiting(&self) -> bool {
        !self.unfinished.is_empty()
    }
}

impl<A: Eq + Hash, B: Payload> State<A, B> {
    /// Makes the record of a peer's next message.
    pub(super) fn begin_incoming(
        &mut self,
        index: PeerIndex,
        tag: u64,
        len: usize,
        synchronous: bool,
        stage: Stage,
    ) -> u32 {
        let record = &mut self.peers[index];
        let (id, sequence) =
            (self.incoming.vacant_key() as u32, record.inbound.credit.received.messages);
        if !matches!(stage, Stage::Complete) {
            record.inbox.get_or_insert_default().unfinished.push(sequence, id);
        }
        record.inbound.credit.held.messages += 1;
        self.budget.held.messages += 1;
        self.ever_incoming += 1;
        self.incoming.insert(Incoming {
            envelope: Envelope { source: record.handle, tag, len },
            sequence,
            arrival: self.ever_incoming,
            stage,
            receive: None,
            stash: None,
            charged: false,
            reusable: false,
            synchronous,
        });
        id
    }

    /// Gives a message a stash for its whole payload, or voids it.
    pub(super) fn stash(&mut self, id: u32) -> Option<&mut B> {
        self.stash_with_room(id, self.incoming[id as usize].envelope.len)
    }

    pub(super) fn stash_with_room(&mut self, id: u32, capacity: usize) -> Option<&mut B> {
        let envelope = self.incoming[id as usize].envelope;
        let Some(stash) = B::allocate(&self.store, capacity) else {
            self.void(id, NO_MEMORY);
            return None;
        };
        self.budget.held.bytes += charge(envelope.len);
        self.peers[envelope.source.index].inbound.credit.held.bytes += charge(envelope.len);
        let message = &mut self.incoming[id as usize];
        message.charged = true;
        Some(message.stash.insert(stash))
    }

    fn take_stash(&mut self, id: u32) -> Option<B> {
        let message = &mut self.incoming[id as usize];
        if std::mem::take(&mut message.charged) {
            self.budget.held.bytes -= charge(message.envelope.len);
            self.peers[message.envelope.source.index].inbound.credit.held.bytes -=
                charge(message.envelope.len);
        }
        message.stash.take()
    }

    /// The place of the buffer that a message's bytes go to.
    fn destination_slot(&mut self, id: u32, into_stash: bool) -> &mut Option<B> {
        let message = &mut self.incoming[id as usize];
        match message.receive {
            Some(op) if !into_stash => &mut self.ops.at(op).buffer,
            _ => &mut message.stash,
        }
    }

    pub(super) fn destination(&mut self, id: u32) -> Option<&mut B> {
        self.destination_slot(id, self.incoming[id as usize].charged).as_mut()
    }

    /// The buffer of a matched receive. A loan that cannot be lent gets one now.
    pub(super) fn landing(&mut self, op: u32) -> Result<&mut B, Cause> {
        let receive = self.ops.at(op);
        if receive.buffer.is_none() {
            receive.buffer =
                B::allocate(&self.store, receive.envelope.len.min(receive.detail as usize));
        }
        receive.buffer.as_mut().ok_or(NO_MEMORY)
    }

    /// Joins a message that is in no queue with a receive.
    #[inline(always)]
    pub(in crate::proto) fn pair(&mut self, id: u32, op: u32) {
        if !self.receive_reusable(id, op) {
            self.pair_any(id, op);
        }
    }

    #[inline(never)]
    fn pair_any(&mut self, id: u32, op: u32) {
        let message = &mut self.incoming[id as usize];
        message.receive = Some(op);
        let (envelope, sequence) = (message.envelope, message.sequence);
        let receive = self.ops.at(op);
        (receive.envelope, receive.phase) = (envelope, Phase::Running);
        if message.synchronous && !matches!(message.stage, Stage::Void(_)) {
            self.say_matched(envelope.source.index, sequence);
        }
        match self.incoming[id as usize].stage {
            Stage::Offered(remote) | Stage::Wanted(remote) => {
                self.take_stash(id);
                self.want(id, remote);
            }
            Stage::Flowing { .. } => {
                if let Err(cause) = self.move_stash(id, op) {
                    self.void(id, cause);
                }
            }
            Stage::Pulling { .. } => {}
            Stage::Complete | Stage::Void(_) => self.finish(id),
        }
    }

    /// Gives a receive what its message has so far. A loan takes the stash itself.
    fn move_stash(&mut self, id: u32, op: u32) -> Result<(), Cause> {
        let stash = self.take_stash(id);
        let receive = self.ops.at(op);
        if receive.buffer.is_none()
            && stash.is_some()
            && receive.envelope.len as u64 <= receive.detail
        {
            receive.buffer = stash;
            return Ok(());
        }
        let buffer = self.landing(op)?;
        if let Some(mut stash) = stash {
            let length = stash.size();
            buffer.append(stash.piece(0..length));
        }
        Ok(())
    }

    pub(super) fn want(&mut self, id: u32, remote: Option<Remote>) {
        let message = &mut self.incoming[id as usize];
        message.stage = Stage::Wanted(remote);
        if let Some(inbox) = &mut self.peers[message.envelope.source.index].inbox {
            inbox.unsettled.remove(message.sequence);
        }
        self.chores.push_back(Chore::Fetch(id));
    }

    /// Starts a message afresh from handover memory, where it can wait without using the budget.
    pub(super) fn restart(&mut self, id: u32, remote: Remote) {
        self.take_stash(id);
        self.want(id, Some(remote));
        if let Some(buffer) = self.destination(id) {
            buffer.clear();
        }
        let message = &mut self.incoming[id as usize];
        if message.receive.is_none() {
            message.stage = Stage::Offered(Some(remote));
        }
    }

    pub(super) fn end_pull(&mut self, id: u32, buffer: B, result: Result<(), Cause>) {
        let into_stash =
            matches!(self.incoming[id as usize].stage, Stage::Pulling { into_stash: true });
        *self.destination_slot(id, into_stash) = Some(buffer);
        let message = &self.incoming[id as usize];
        let (index, sequence) = (message.envelope.source.index, message.sequence);
        match result {
            Ok(()) => {
                self.reply(index, Reply::Done(sequence));
                self.arrive(id);
            }
            Err(cause) => {
                if matches!(cause, Cause::Protocol(_)) {
                    self.chores.push_back(Chore::Sever(index, cause));
                }
                self.void(id, cause);
            }
        }
    }

    /// All of a message that is wanted has come.
    pub(super) fn arrive(&mut self, id: u32) {
        self.stop_expecting(id, Stage::Complete);
    }

    /// Gives up on a message's payload, and tells the sender if it is still there.
    pub(super) fn void(&mut self, id: u32, cause: Cause) {
        self.take_stash(id);
        let message = &self.incoming[id as usize];
        self.reply(message.envelope.source.index, Reply::Refused(message.sequence));
        self.stop_expecting(id, Stage::Void(Box::new(cause)));
    }

    fn stop_expecting(&mut self, id: u32, stage: Stage) {
        let message = &mut self.incoming[id as usize];
        message.stage = stage;
        if let Some(inbox) = &mut self.peers[message.envelope.source.index].inbox {
            inbox.unfinished.remove(message.sequence);
            inbox.unsettled.remove(message.sequence);
        }
        self.finish(id);
    }

    /// Completes the receive of a message that is complete or void, if it has one, and forgets the message.
    fn finish(&mut self, id: u32) {
        let message = &self.incoming[id as usize];
        let (Some(op), index) = (message.receive, message.envelope.source.index) else { return };
        let result = match &message.stage {
            Stage::Void(cause) => Err(**cause),
            _ => self.move_stash(id, op),
        };
        self.incoming.remove(id as usize);
        self.stop_holding(index);
        self.complete_receive(op, result);
    }

    /// Accounts for a peer's message having been received.
    #[inline(always)]
    pub(super) fn stop_holding(&mut self, index: PeerIndex) {
        self.budget.held.messages -= 1;
        let inbound = &mut self.peers[index].inbound;
        inbound.credit.held.messages -= 1;
        if inbound.down && inbound.credit.held.messages == 0 {
            self.schedule(index);
        }
    }

    #[inline]
    pub(super) fn complete_receive(&mut self, op: u32, result: Result<(), Cause>) {
        let receive = self.ops.at(op);
        let (envelope, kept) = (receive.envelope, receive.buffer.as_ref().map_or(0, B::size));
        let result = match result {
            Err(cause) => Err(Error::Incomplete { envelope, cause }),
            Ok(()) if kept < envelope.len => Err(Error::Truncated { envelope, capacity: kept }),
            Ok(()) => Ok(()),
        };
        self.ops.complete(op, result);
    }

    /// Matches that follow each other share a reply, as long as that has not left.
    #[inline(always)]
    pub(super) fn say_matched(&mut self, index: PeerIndex, sequence: u64) {
        match self.peers[index].inbox.as_mut().and_then(|inbox| inbox.replies.back_mut()) {
            Some(Reply::Matched { first, more })
                if *more < u8::MAX && *first + u64::from(*more) + 1 == sequence =>
            {
                *more += 1
            }
            _ => self.reply(index, Reply::Matched { first: sequence, more: 0 }),
        }
    }

    #[inline(never)]
    pub(super) fn reply(&mut self, index: PeerIndex, reply: Reply) {
        let record = &mut self.peers[index];
        if !record.inbound.down {
            record.inbox.get_or_insert_default().replies.push_back(reply);
            self.schedule(index);
        }
    }
}

impl<T: Transport> Engine<T> {
    /// Gets the payload of a wanted message: as a loan, by pulling it, or by asking for it.
    pub(in crate::proto) fn fetch(&mut self, id: u32) {
        let state = &mut self.state;
        let Some(&Incoming {
            stage: Stage::Wanted(remote),
            envelope,
            sequence,
            receive,
            charged,
            ..
        }) = state.incoming.get(id as usize)
        else {
            return;
        };
        let index = envelope.source.index;
        let link =
            state.peers[index].reply_route().expect("a link is kept while its messages are").link;

        if let Some(op) = receive {
            let receive = state.ops.at(op);
            if let (OpKind::Loan, None, Some(remote)) = (receive.kind, &receive.buffer, remote) {
                receive.buffer = self.transport.lend(
                    link,
                    remote,
                    envelope.len.min(receive.detail as usize),
                    sequence,
                );
                if receive.buffer.is_some() {
                    return state.arrive(id);
                }
            }
            if let Err(cause) = state.landing(op) {
                return state.void(id, cause);
            }
        }

        let buffer = state
            .destination_slot(id, charged)
            .take()
            .expect("a wanted message has somewhere to go");
        let length = envelope.len.min(buffer.capacity());
        state.incoming[id as usize].stage = Stage::Pulling { into_stash: charged };
        let pull = match remote {
            Some(_) if length == 0 => Pull::Ended(buffer, Ok(())),
            Some(remote) => self.transport.pull(link, remote, length, buffer, PullId(id)),
            // Even for no bytes: a sender that has exposed nothing takes it that nothing arrives without it.
            None => Pull::Unable(buffer),
        };
        match pull {
            Pull::Started => {}
            Pull::Ended(buffer, result) => state.end_pull(id, buffer, result),
            // Its sender may have gone, and nobody would answer a request.
            Pull::Unable(buffer) if remote.is_some_and(|remote| remote.durable) => {
                state.end_pull(id, buffer, Err(Cause::Protocol(Violation::OutOfBounds)));
            }
            Pull::Unable(buffer) => {
                *state.destination_slot(id, charged) = Some(buffer);
                state.incoming[id as usize].stage = Stage::Flowing { left: length };
                state.reply(index, Reply::Pipe { sequence, length: length as u64 });
            }
        }
    }
}
