//! The checkers. They keep their own record of every call and completion, and share no state with the protocol.
//!
//! What can be judged when an operation completes is judged here. What needs the whole run is in `audit`.

mod access;
mod audit;

use std::time::Duration;

use drainline::{
    Cause, CloseReport, Envelope, Error, Peer,
    proto::{Finished, Payload, reliable::UNANSWERED},
};

use self::access::{Accesses, DrainId};
use crate::{
    Filter, Message, Outcome, Rank, Ticket, Verb, ending::AMPLE_BUDGET, net::World, payload::Load,
};

/// A close with this long has no reason to run out while both sides are polling.
const AMPLE_TIME: Duration = Duration::from_secs(8);
/// No run sends this much to one peer.
const AMPLE_HANDOVER: usize = 1 << 30;

/// The messages that one close report is about: those to one peer, from a connect to a close.
pub(crate) struct Account {
    pub from: Rank,
    pub to: Rank,
    /// The sends that were accepted, in order.
    sends: Vec<Ticket>,
    /// How many of them have not completed.
    pending: usize,
    /// How many of them a flush has vouched for.
    flushed: usize,
    pub is_closing: bool,
}

pub(crate) type AccountId = usize;

pub(crate) enum Purpose {
    Send {
        message: Message,
        to: Rank,
        /// `None` if it was refused at once.
        account: Option<AccountId>,
        /// The receive that matched it.
        taken_by: Option<Ticket>,
    },
    Receive {
        filter: Filter,
        /// The most bytes that it takes.
        room: usize,
        /// The peer that it was for, and once it has matched, the message's source.
        source: Option<Peer>,
    },
    Access {
        to: Rank,
        window: u64,
        verb: Verb,
    },
    /// With how many sends of each account it covers.
    Flush(Vec<(AccountId, usize)>, Option<DrainId>),
    Close(Box<Closing>),
}

pub(crate) struct Closing {
    pub accounts: Vec<AccountId>,
    pub deadline: Duration,
    pub drain: Option<DrainId>,
}

pub(crate) struct Operation {
    pub rank: Rank,
    pub purpose: Purpose,
    /// The place of its call among all calls and completions. That of a claimed receive is its claim's.
    order: u64,
    posted: Duration,
    pub outcome: Option<Outcome>,
}

impl Operation {
    /// Whether it is a close that had little time, or during which its rank or `other` was not polling.
    fn is_rushed(&self, world: &World, other: Rank) -> bool {
        matches!(&self.purpose, Purpose::Close(it) if it.deadline < self.posted + AMPLE_TIME)
            || [self.rank, other].iter().any(|&rank| !world.has_polled_since(rank, self.posted))
    }

    /// Whether it is a flush or close that has not completed, though no message is its concern.
    pub fn waits_for_nothing(&self) -> bool {
        self.outcome.is_none()
            && match &self.purpose {
                Purpose::Flush(covered, _) => covered.is_empty(),
                Purpose::Close(closing) => closing.accounts.is_empty(),
                Purpose::Send { .. } | Purpose::Receive { .. } | Purpose::Access { .. } => false,
            }
    }
}

#[derive(Default)]
pub(crate) struct Oracle {
    operations: Vec<Operation>,
    pub accounts: Vec<Account>,
    /// Each close report, with the accounts that it adds up.
    reports: Vec<(Vec<AccountId>, Option<DrainId>, CloseReport)>,
    pub accesses: Accesses,
    /// The place of each rank's first close or abort.
    first_close: hashbrown::HashMap<Rank, u64>,
    steps: u64,
}

impl Oracle {
    pub fn operation(&self, ticket: Ticket) -> &Operation {
        &self.operations[ticket.0 as usize]
    }

    pub fn next_ticket(&self) -> Ticket {
        Ticket(self.operations.len() as u32)
    }

    pub fn begin(&mut self, now: Duration, rank: Rank, purpose: Purpose) -> Ticket {
        let (ticket, order) = (self.next_ticket(), self.step());
        if let Purpose::Close(closing) = &purpose {
            self.first_close.entry(rank).or_insert(order);
            closing.accounts.iter().for_each(|&id| self.accounts[id].is_closing = true);
        }
        self.operations.push(Operation { rank, purpose, order, posted: now, outcome: None });
        ticket
    }

    fn step(&mut self) -> u64 {
        self.steps += 1;
        self.steps
    }

    pub fn open_account(&mut self, from: Rank, to: Rank) -> AccountId {
        self.accounts.push(Account {
            from,
            to,
            sends: Vec::new(),
            pending: 0,
            flushed: 0,
            is_closing: false,
        });
        self.accounts.len() - 1
    }

    /// A send was accepted. One that is `detached` has no completion.
    pub fn accept(&mut self, world: &mut World, send: Ticket, id: AccountId, detached: bool) {
        let account = &mut self.accounts[id];
        if account.is_closing {
            world.find(format!(
                "rank {} accepted {send:?} for a peer that it had closed",
                account.from
            ));
        }
        account.sends.push(send);
        account.pending += usize::from(!detached);
        if let Purpose::Send { account, .. } = &mut self.operations[send.0 as usize].purpose {
            *account = Some(id);
        }
    }

    pub fn covered_by_flush(&self, id: AccountId) -> (AccountId, usize) {
        (id, self.accounts[id].sends.len())
    }

    /// The rank that sent the message which `envelope` describes, if that is true to a message for `rank`.
    pub fn sender_of(&self, rank: Rank, envelope: Envelope) -> Option<Rank> {
        let number = Message::number_in(envelope.tag);
        let send = self.operations.get(number as usize)?;
        let Purpose::Send { message, to, account: Some(_), .. } = send.purpose else { return None };
        (to == rank && (message.tag(number), message.len) == (envelope.tag, envelope.len))
            .then_some(send.rank)
    }

    /// Records and checks a completion. `rank_of` says whom a handle of the operation's rank names.
    pub fn finish(
        &mut self,
        world: &mut World,
        ticket: Ticket,
        finished: &Finished<Load>,
        mut rank_of: impl FnMut(Peer) -> Option<Rank>,
    ) {
        let error = finished.error.as_deref().copied();
        let mut outcome = Outcome {
            order: self.step(),
            error: finished.error.clone(),
            matched: None,
            delivered: 0,
        };
        let operation = &self.operations[ticket.0 as usize];
        let rank = operation.rank;
        log::debug!("{:?}: rank {rank}: {ticket:?} ended with {error:?}", world.now);
        let returns_buffer =
            finished.buffer.as_ref().is_some_and(|buffer| buffer.owner == Some(ticket.0));
        let mut verdict = self.judge_error(world, operation, error, &mut rank_of);
        match &operation.purpose {
            _ if operation.outcome.is_some() => verdict = Err("completed twice".into()),
            Purpose::Send { .. } if !returns_buffer => verdict = Err("kept its buffer".into()),
            &Purpose::Send { account, .. } => {
                account.into_iter().for_each(|id| self.accounts[id].pending -= 1)
            }
            Purpose::Receive { .. } => {
                let matched = self.judge_receive(ticket, finished, returns_buffer, &mut rank_of);
                verdict = verdict.and(matched.map(|matched| outcome.matched = matched));
            }
            Purpose::Access { .. } => {
                verdict = verdict.and(self.judge_access(world, ticket, finished, returns_buffer));
            }
            &Purpose::Flush(ref covered, drain) => {
                for &(id, count) in covered.iter().filter(|_| error.is_none()) {
                    self.accounts[id].flushed = self.accounts[id].flushed.max(count);
                }
                self.end_drain(world, drain, error.is_some());
            }
            Purpose::Close(closing) => {
                outcome.delivered = finished.detail;
                let mut clean = CloseReport::default();
                clean.delivered = finished.detail;
                let (accounts, result) = (closing.accounts.clone(), error.map_or(Ok(clean), Err));
                verdict = verdict.and(self.judge_close(world, accounts, closing.drain, result));
            }
        }
        if let Err(fault) = verdict {
            world.find(format!("{ticket:?} of rank {rank} {fault}"));
        }
        self.operations[ticket.0 as usize].outcome = Some(outcome);
    }

    pub fn set_room(&mut self, receive: Ticket, size: usize) {
        if let Purpose::Receive { room, .. } = &mut self.operations[receive.0 as usize].purpose {
            *room = size;
        }
    }

    pub fn begin_abort(&mut self, rank: Rank, account: Option<AccountId>) {
        let order = self.step();
        self.first_close.entry(rank).or_insert(order);
        account.into_iter().for_each(|id| self.accounts[id].is_closing = true);
    }

    /// Checks an abort, once the completions that it caused are in.
    pub fn end_abort(
        &mut self,
        world: &mut World,
        rank: Rank,
        account: Option<AccountId>,
        drain: Option<DrainId>,
        result: Result<CloseReport, Error>,
    ) {
        if let Err(fault) = self.judge_close(world, account.into_iter().collect(), drain, result) {
            world.find(format!("an abort of rank {rank} {fault}"));
        }
    }

    fn judge_close(
        &mut self,
        world: &World,
        accounts: Vec<AccountId>,
        drain: Option<DrainId>,
        result: Result<CloseReport, Error>,
    ) -> Result<(), String> {
        self.end_drain(world, drain, result.is_err());
        let report = match result {
            Ok(report) if report.is_clean() => report,
            Err(Error::Undelivered { report, .. }) if !report.is_clean() => report,
            other => return Err(format!("ended with {other:?}")),
        };
        if accounts.iter().any(|&id| self.accounts[id].pending > 0) {
            return Err("completed before a send did".into());
        }
        self.reports.push((accounts, drain, report));
        Ok(())
    }

    /// Returns the send of the message that a receive matched.
    fn judge_receive(
        &mut self,
        ticket: Ticket,
        finished: &Finished<Load>,
        returns_buffer: bool,
        rank_of: &mut impl FnMut(Peer) -> Option<Rank>,
    ) -> Result<Option<Ticket>, String> {
        let Operation { rank, purpose: Purpose::Receive { filter, room, .. }, .. } =
            *self.operation(ticket)
        else {
            unreachable!("it is a receive");
        };
        if finished.kind == drainline::proto::OpKind::Receive && !returns_buffer {
            return Err("kept its buffer".into());
        }
        let error = finished.error.as_deref();
        let envelope = match error {
            None => finished.envelope,
            Some(&(Error::Truncated { envelope, .. } | Error::Incomplete { envelope, .. })) => {
                envelope
            }
            Some(_) => return Ok(None),
        };
        let number = Message::number_in(envelope.tag);
        let sender = self
            .sender_of(rank, envelope)
            .filter(|&sender| rank_of(envelope.source) == Some(sender));
        if !sender.is_some_and(|sender| filter.admits(sender, envelope.tag as u8)) {
            return Err(format!("got {envelope:?}, which was not for it"));
        }
        if let Purpose::Receive { source, .. } = &mut self.operations[ticket.0 as usize].purpose {
            *source = Some(envelope.source);
        }
        if let Purpose::Send { taken_by, .. } = &mut self.operations[number as usize].purpose
            && let Some(other) = taken_by.replace(ticket)
        {
            return Err(format!("got the message that {other:?} did"));
        }
        let is_right = |buffer: &Load| buffer.body.is_start_of(number, envelope.len.min(room));
        let is_whole = matches!(error, Some(Error::Incomplete { .. }))
            || (finished.buffer.as_ref().is_some_and(is_right)
                && error.is_some() == (envelope.len > room));
        if !is_whole {
            let size = finished.buffer.as_ref().map(Load::size);
            return Err(format!(
                "got wrong bytes for message {number}: {size:?} of {}",
                envelope.len
            ));
        }
        Ok(Some(Ticket(number)))
    }

    /// Every failure needs a reason in what was done to the cluster.
    fn judge_error(
        &self,
        world: &World,
        operation: &Operation,
        error: Option<Error>,
        rank_of: &mut impl FnMut(Peer) -> Option<Rank>,
    ) -> Result<(), String> {
        let (peer, cause) = match error {
            Some(Error::PeerClosed(peer)) => (peer, Cause::Closed),
            Some(Error::PeerFailed { peer, cause } | Error::Undelivered { peer, cause, .. }) => {
                (peer, cause)
            }
            Some(Error::Incomplete { envelope, cause }) => (envelope.source, cause),
            Some(error @ (Error::StaleHandle | Error::OutOfMemory(_))) => {
                return Err(format!("failed: {error}"));
            }
            _ => return Ok(()),
        };
        let (rank, other) = (operation.rank, rank_of(peer).ok_or("named an unknown peer")?);
        let settings = &world.settings;
        let is_local = settings.share_host(rank, other);
        let both_polled_since =
            |since| [rank, other].iter().all(|&rank| world.has_polled_since(rank, since));
        let is_justified = match (cause, &operation.purpose) {
            (Cause::Protocol(_), _) => false,
            _ if world.is_gone(other) || world.is_troubled(rank, other) => true,
            (Cause::Denied(_), _) => world.windows.current(other) > 0,
            (Cause::Closed, _) => self.first_close.contains_key(&other),
            (Cause::Aborted, _) => self.first_close.contains_key(&rank),
            (Cause::NoRoom | Cause::CloseTimedOut, _)
                if is_local
                    && settings.handover_limit >= AMPLE_HANDOVER
                    && !self.accesses.were_made_by(rank) =>
            {
                false
            }
            // On shared memory an access waits behind the messages that a full receiver leaves on the link.
            (Cause::CloseTimedOut, _)
                if is_local
                    && self.accesses.were_made_by(rank)
                    && settings.budget.messages < AMPLE_BUDGET.messages =>
            {
                true
            }
            _ if [Cause::ConnectTimedOut, UNANSWERED].contains(&cause)
                && !is_local
                && !both_polled_since(Duration::ZERO) =>
            {
                true
            }
            (Cause::CloseTimedOut | Cause::ConnectTimedOut, Purpose::Close(closing)) => {
                let was_rushed = |&id: &AccountId| self.was_rushed(world, id);
                closing.accounts.iter().any(was_rushed)
                    // Its accesses may have been given up by a close of another account.
                    || (self.accesses.were_made_by(rank)
                        && self.closes_of(rank).any(|it| it.is_rushed(world, other)))
            }
            (Cause::NoRoom | Cause::CloseTimedOut, _) => true,
            // The end that gives up a handshake says so, which the other takes for a death.
            (Cause::ConnectTimedOut | Cause::Died, _) => {
                !is_local
                    && ((cause == Cause::ConnectTimedOut && self.first_close.contains_key(&rank))
                        || !both_polled_since(Duration::ZERO))
            }
            _ => false,
        };
        if is_justified {
            Ok(())
        } else {
            Err(format!("failed for no reason with rank {other}: {cause}"))
        }
    }

    /// Whether some close of an account was rushed.
    fn was_rushed(&self, world: &World, id: AccountId) -> bool {
        let Account { from, to, .. } = self.accounts[id];
        self.closes_of(from).any(|close| {
            matches!(&close.purpose, Purpose::Close(closing) if closing.accounts.contains(&id))
                && close.is_rushed(world, to)
        })
    }

    fn closes_of(&self, rank: Rank) -> impl Iterator<Item = &Operation> {
        let all = self.operations.iter();
        all.filter(move |it| it.rank == rank && matches!(it.purpose, Purpose::Close(_)))
    }
}
