//! The checks that compare what senders were told with what receivers got, once every rank that survives has
//! received all that it can.

use drainline::{Error, Peer};
use hashbrown::HashMap;

use super::{AccountId, Operation, Oracle, Purpose};
use crate::{Outcome, Rank, Ticket, net::World};

/// A message, with the receive that matched it.
struct Match {
    send: Ticket,
    sender: Rank,
    class: u8,
    receive_order: u64,
}

impl Oracle {
    pub fn audit(&self, world: &mut World) {
        let mut findings = Vec::new();
        self.audit_reports(world, &mut findings);
        self.audit_flushes(world, &mut findings);
        self.audit_matching(&mut findings);
        self.accesses.audit(&mut findings);
        findings.into_iter().for_each(|finding| world.find(finding));
    }

    /// How many messages were received.
    pub fn received(&self) -> usize {
        (0..self.operations.len() as u32).filter(|&send| self.was_received(Ticket(send))).count()
    }

    fn receive_of(&self, send: Ticket) -> Option<&Operation> {
        match self.operation(send).purpose {
            Purpose::Send { taken_by, .. } => Some(self.operation(taken_by?)),
            _ => None,
        }
    }

    fn was_received(&self, send: Ticket) -> bool {
        let outcome = self.receive_of(send).and_then(|receive| receive.outcome.as_ref());
        outcome.is_some_and(|outcome| {
            matches!(outcome.result(), Ok(()) | Err(Error::Truncated { .. }))
        })
    }

    /// Those of an account's first `count` sends that were not cancelled.
    fn counted(&self, id: AccountId, count: usize) -> impl Iterator<Item = Ticket> {
        self.accounts[id].sends.iter().copied().take(count).filter(|&send| {
            self.operation(send).outcome.as_ref().map(Outcome::result)
                != Some(Err(Error::Cancelled))
        })
    }

    fn audit_reports(&self, world: &World, findings: &mut Vec<String>) {
        for (accounts, drain, report) in &self.reports {
            let (mut accepted, mut received, mut untold) = (0, 0, 0);
            for &id in accounts {
                for send in self.counted(id, usize::MAX) {
                    let was_received = self.was_received(send);
                    accepted += 1;
                    received += u64::from(was_received);
                    untold += u64::from(!was_received && world.is_gone(self.accounts[id].to));
                }
            }
            let accesses =
                drain.map(|id| self.accesses.shortfall(id, &world.windows)).unwrap_or_default();
            let counted = report.delivered + report.undelivered + report.unknown;
            if !(accepted + accesses.least..=accepted + accesses.most).contains(&counted)
                || report.delivered > received + untold
                || report.undelivered > accepted - received + accesses.without_effect
            {
                let pairs: Vec<_> = accounts
                    .iter()
                    .take(8)
                    .map(|&id| (self.accounts[id].from, self.accounts[id].to))
                    .collect();
                findings.push(format!(
                    "a close of {pairs:?} reported {report}, but {accepted} were accepted and {received} received, with accesses {accesses:?}"
                ));
            }
        }
    }

    fn audit_flushes(&self, world: &World, findings: &mut Vec<String>) {
        for (id, account) in
            self.accounts.iter().enumerate().filter(|(_, account)| !world.is_gone(account.to))
        {
            if let Some(send) =
                self.counted(id, account.flushed).find(|&send| !self.was_received(send))
            {
                findings.push(format!(
                    "{send:?} of rank {} was flushed and never received",
                    account.from
                ));
            }
        }
    }

    fn audit_matching(&self, findings: &mut Vec<String>) {
        let mut streams: HashMap<(Rank, Peer), Vec<Match>> = HashMap::new();
        for (send, operation) in (0..).map(Ticket).zip(&self.operations) {
            let Purpose::Send { message, .. } = operation.purpose else { continue };
            let Some(receive) = self.receive_of(send) else { continue };
            let Purpose::Receive { filter, source: Some(source), .. } = receive.purpose else {
                continue;
            };
            let outcome = operation.outcome.as_ref().filter(|outcome| outcome.error.is_none());
            if message.synchronous && outcome.is_some_and(|outcome| outcome.order < receive.order) {
                findings.push(format!(
                    "the synchronous {send:?} completed before its receive was posted"
                ));
            }
            let (sender, class, receive_order) = (operation.rank, message.class, receive.order);
            let stream = streams.entry((receive.rank, source)).or_default();
            // An earlier message that this receive would take must have gone to an earlier receive.
            let overtaken = stream.iter().find(|earlier| {
                earlier.receive_order > receive_order && filter.admits(sender, earlier.class)
            });
            findings
                .extend(overtaken.map(|earlier| format!("{send:?} overtook {:?}", earlier.send)));
            stream.push(Match { send, sender, class, receive_order });
        }
        for (ticket, operation) in (0..).map(Ticket).zip(&self.operations) {
            if let Purpose::Receive { filter, source: Some(source), .. } = operation.purpose
                && let Some(Outcome { matched: None, error: Some(error), .. }) = &operation.outcome
                && matches!(**error, Error::PeerClosed(_) | Error::PeerFailed { .. })
                && let Some(hidden) =
                    streams.get(&(operation.rank, source)).into_iter().flatten().find(|later| {
                        later.receive_order > operation.order
                            && filter.admits(later.sender, later.class)
                            && self
                                .first_close
                                .get(&later.sender)
                                .is_none_or(|&close| self.operation(later.send).order < close)
                    })
            {
                findings.push(format!(
                    "{ticket:?} was told of its peer's end ahead of {:?}",
                    hidden.send
                ));
            }
        }
    }
}
