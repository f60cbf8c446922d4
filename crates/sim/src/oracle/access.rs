//! What one-sided accesses are told, and what flushes and closes say of them, against what the windows saw.

use drainline::{
    Error, Peer,
    proto::{Finished, Scope},
};
use hashbrown::HashMap;

use super::{Oracle, Purpose};
use crate::{
    Rank, Ticket, Verb,
    net::{Windows, World},
    payload::Load,
};

/// A flush, close or abort of a rank that has made accesses.
struct Drain {
    rank: Rank,
    scope: Scope,
    closes: bool,
    /// Its own ticket, or for an abort the next one.
    posted: Ticket,
    /// Its place among all calls and completions.
    order: u64,
    end: Option<End>,
}

struct End {
    failed: bool,
    /// The next ticket at that time.
    before: Ticket,
    /// The accesses that it covers which had failed, or had not taken effect.
    short: Vec<Ticket>,
    /// The accesses in its scope that had not been seen to succeed when it was posted.
    unproved: Vec<Ticket>,
}

pub(crate) type DrainId = usize;

/// How many accesses a close report may count.
#[derive(Debug, Default)]
pub(super) struct Shortfall {
    pub least: u64,
    pub most: u64,
    /// The most that may be called undelivered.
    pub without_effect: u64,
}

#[derive(Default)]
pub(crate) struct Accesses {
    accepted: HashMap<Rank, Vec<(Peer, Ticket)>>,
    drains: Vec<Drain>,
}

impl Accesses {
    pub fn accept(&mut self, rank: Rank, peer: Peer, access: Ticket) {
        self.accepted.entry(rank).or_default().push((peer, access));
    }

    pub fn were_made_by(&self, rank: Rank) -> bool {
        self.accepted.contains_key(&rank)
    }

    fn within(&self, drain: &Drain) -> impl Iterator<Item = Ticket> {
        let is_within = |peer| [Scope::Worker, Scope::Peer(peer)].contains(&drain.scope);
        let accepted = self.accepted[&drain.rank].iter();
        accepted.filter(move |&&(peer, _)| is_within(peer)).map(|&(_, access)| access)
    }

    /// The accesses that fell short of a drain, and that no earlier one is the place to learn of.
    fn untold(&self, id: DrainId) -> impl Iterator<Item = Ticket> {
        let drain = &self.drains[id];
        let tells = move |earlier: &Drain, access: Ticket| {
            // A close that gives up does so for all that is queued by then.
            let ended = earlier.end.as_ref().map_or(u32::MAX, |end| end.before.0);
            earlier.rank == drain.rank
                && (earlier.closes || !drain.closes)
                && earlier.end.as_ref().is_none_or(|end| end.failed)
                && access.0 < if earlier.closes { ended } else { earlier.posted.0 }
                && self.within(earlier).any(|covered| covered == access)
        };
        let short = drain.end.iter().flat_map(|end| end.short.iter().copied());
        short.filter(move |&access| !self.drains[..id].iter().any(|it| tells(it, access)))
    }

    pub(super) fn shortfall(&self, id: DrainId, windows: &Windows) -> Shortfall {
        let unproved = self.drains[id].end.as_ref().map_or(&[][..], |end| &end.unproved);
        Shortfall {
            least: self.untold(id).count() as u64,
            most: unproved.len() as u64,
            without_effect: unproved.iter().filter(|&&it| !windows.has_seen(it)).count() as u64,
        }
    }

    pub(super) fn audit(&self, findings: &mut Vec<String>) {
        for (id, drain) in self.drains.iter().enumerate() {
            if drain.end.as_ref().is_some_and(|end| !end.failed)
                && let Some(access) = self.untold(id).next()
            {
                findings.push(format!("{:?} succeeded, though {access:?} had not", drain.posted));
            }
        }
    }
}

impl Oracle {
    pub fn begin_drain(&mut self, rank: Rank, scope: Scope, closes: bool) -> Option<DrainId> {
        let (posted, order, accesses) = (self.next_ticket(), self.steps, &mut self.accesses);
        accesses.were_made_by(rank).then(|| {
            accesses.drains.push(Drain { rank, scope, closes, posted, order, end: None });
            accesses.drains.len() - 1
        })
    }

    pub(super) fn end_drain(&mut self, world: &World, id: Option<DrainId>, failed: bool) {
        let Some(id) = id else { return };
        let drain = &self.accesses.drains[id];
        // A denial that a completion reports is no concern of a flush or close.
        let is_settled_by = |access, order| {
            self.operation(access).outcome.as_ref().is_some_and(|outcome| {
                outcome.order <= order
                    && matches!(outcome.result(), Ok(()) | Err(Error::Denied { .. }))
            })
        };
        let unproved: Vec<_> =
            self.accesses.within(drain).filter(|&it| !is_settled_by(it, drain.order)).collect();
        let is_short = |&access: &Ticket| {
            let is_detached = matches!(
                self.operation(access).purpose,
                Purpose::Access { verb: Verb::TryPut(_), .. }
            );
            access.0 < drain.posted.0
                && !is_settled_by(access, u64::MAX)
                && !(is_detached && world.windows.has_seen(access))
        };
        let short = unproved.iter().copied().filter(is_short).collect();
        let end = End { failed, before: self.next_ticket(), short, unproved };
        self.accesses.drains[id].end = Some(end);
    }

    pub(super) fn judge_access(
        &self,
        world: &World,
        access: Ticket,
        finished: &Finished<Load>,
        returns_buffer: bool,
    ) -> Result<(), String> {
        let Purpose::Access { to, window, verb } = self.operation(access).purpose else {
            unreachable!("it is an access");
        };
        let is_right = match (verb, &finished.buffer) {
            (Verb::Update, _) => finished.detail == Windows::old_word_of(access),
            (_, Some(buffer)) if returns_buffer => buffer.body.is_start_of(access.0, verb.bytes()),
            _ => return Err("kept its buffer".into()),
        };
        match finished.error.as_deref() {
            None if !world.windows.has_seen(access) => Err("succeeded with no effect".into()),
            None if !is_right => Err("gave back wrong bytes".into()),
            Some(Error::Denied { .. }) if window == world.windows.current(to) => {
                Err("was denied for no reason".into())
            }
            _ => Ok(()),
        }
    }
}
