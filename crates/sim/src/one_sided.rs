//! A cluster's one-sided calls. Each rank serves one window at a time, and none is mapped by a peer.

use drainline::{
    Error,
    proto::window::{Access, Aim, Location, Place},
};

use crate::{
    Cluster, Rank, Ticket, Verb,
    net::Windows,
    oracle::Purpose,
    payload::{Body, Load},
};

/// A peer's window, as an origin holds it.
#[derive(Clone)]
pub(crate) struct Opened {
    name: u64,
    location: Location,
}

impl Cluster {
    /// `rank` drops its window, which revokes the key, and serves another.
    pub fn replace_window(&mut self, rank: Rank) {
        log::debug!("rank {rank} replaces its window");
        self.world().windows.replace(rank);
    }

    /// `rank` takes the key of the window that `to` serves now, for its later accesses.
    pub fn open_window(&mut self, rank: Rank, to: Rank) {
        let (peer, name) = (self.peer(rank, to), self.world().windows.current(to));
        let is_local = self.world().settings.share_host(rank, to);
        let location = if is_local { Location::new(None.into()) } else { Location::default() };
        let node = self.node(rank);
        node.engine.expect_accesses(peer);
        node.opened.insert(peer, Opened { name, location });
    }

    /// Accesses the window of `to`, which it opens at first use. Only a [`Verb::TryPut`] can be refused.
    pub fn access(&mut self, rank: Rank, to: Rank, verb: Verb) -> Result<Ticket, Error> {
        let peer = self.peer(rank, to);
        if !self.node(rank).opened.contains_key(&peer) {
            self.open_window(rank, to);
        }
        let window = self.node(rank).opened[&peer].name;
        let ticket = self.begin(rank, Purpose::Access { to, window, verb });
        log::debug!("rank {rank}: {ticket:?} makes {verb:?} in window {window} of {to}");
        let offset = self.world().windows.watch(ticket, (rank, peer), to, verb);

        let node = self.node(rank);
        let mut load = Load::new(&node.store, verb.bytes());
        load.owner = Some(ticket.0);
        // A get starts with bytes that are not the ones it is to fetch.
        let contents = if let Verb::Get(_) = verb { !ticket.0 } else { ticket.0 };
        load.body = Body::of_message(contents, verb.bytes(), true);
        let location = &node.opened[&peer].location;
        let aim = Aim { peer, place: Place { window, offset }, location };
        let engine = &mut node.engine;
        let op = match verb {
            Verb::Put(_) => Some(engine.post_access(aim, Access::Put(load))),
            Verb::Get(_) => Some(engine.post_access(aim, Access::Get(load))),
            Verb::Update => {
                Some(engine.post_access(aim, Access::Update(Windows::update_of(ticket))))
            }
            Verb::TryPut(_) => engine.put_detached(aim, load.body.slice()).map(|()| None)?,
        };
        if op.is_none_or(|op| !engine.is_done(op)) {
            self.account(rank, to);
            self.oracle.accesses.accept(rank, peer, ticket);
        }
        self.node(rank).pending.extend(op.map(|op| (op, ticket)));
        self.called(rank);
        Ok(ticket)
    }
}
