//! The memory that peers may read, and the checks that none is read after it has gone back to its owner.

use drainline::proto::{Exposure, LinkId, Remote};
use hashbrown::{HashMap, HashSet};

use super::world::World;
use crate::{
    Rank,
    payload::{Body, Load},
};

struct Exposed {
    rank: Rank,
    link: LinkId,
    /// `None` once its key has been revoked.
    body: Option<Body>,
    /// The send whose buffer this is, until it is retracted.
    owner: Option<u32>,
    pooled: bool,
    loans: u32,
    /// Its link was released, so nothing will end it.
    abandoned: bool,
}

#[derive(Default)]
pub(crate) struct Exposures {
    table: HashMap<u64, Exposed>,
    owners: HashSet<u32>,
    issued: u64,
}

impl Exposures {
    /// Exposes `buffer` itself, or with `copy` a copy in handover memory.
    pub fn add(
        &mut self,
        rank: Rank,
        link: LinkId,
        buffer: &Load,
        durable: bool,
        copy: bool,
    ) -> Exposure {
        self.issued += 1;
        let owner = buffer.owner.filter(|_| !copy);
        self.owners.extend(owner);
        let (body, pooled) = (Some(buffer.body.clone()), buffer.pooled || copy);
        let exposed = Exposed { rank, link, body, owner, pooled, loans: 0, abandoned: false };
        self.table.insert(self.issued, exposed);
        let token = if copy { buffer.body.len() as u32 } else { 0 };
        Exposure { remote: Remote { address: self.issued, key: pooled.into(), durable }, token }
    }

    /// Whether a peer can read the buffer of the send `owner`.
    pub fn covers(&self, owner: u32) -> bool {
        self.owners.contains(&owner)
    }

    /// A pool buffer is swapped for a copy and stays readable. Any other loses its key.
    pub fn retract(&mut self, exposure: Exposure) {
        let exposed = self.table.get_mut(&exposure.remote.address).expect("a live exposure");
        if let Some(owner) = exposed.owner.take() {
            self.owners.remove(&owner);
        }
        exposed.body.take_if(|_| !exposed.pooled);
    }

    pub fn remove(&mut self, world: &mut World, exposure: Exposure) {
        self.retract(exposure);
        if let Some(Exposed { rank, loans: 1.., .. }) = self.table.remove(&exposure.remote.address)
        {
            world.find(format!("rank {rank} reused memory that was on loan"));
        }
    }

    /// What `reader` gets from `remote`, or `None` if the key is no longer good.
    pub fn read(&self, world: &mut World, reader: Rank, remote: Remote) -> Option<&Body> {
        let exposed = self.table.get(&remote.address);
        // The key of pool memory is never revoked, so nothing would stop this read.
        if exposed.is_none() && remote.key == 1 {
            world.find(format!("rank {reader} read pool memory that had been reused"));
        }
        exposed?.body.as_ref()
    }

    pub fn count_loan(&mut self, address: u64, change: i32) {
        if let Some(exposed) = self.table.get_mut(&address) {
            exposed.loans = exposed.loans.strict_add_signed(change);
        }
    }

    pub fn abandon(&mut self, rank: Rank, link: LinkId) {
        for exposed in self.table.values_mut() {
            exposed.abandoned |= (exposed.rank, exposed.link) == (rank, link);
        }
    }

    /// The links that have an exposure which is theirs to end.
    pub fn holders(&self) -> impl Iterator<Item = (Rank, LinkId)> {
        let held = self.table.values().filter(|exposed| !exposed.abandoned);
        held.map(|exposed| (exposed.rank, exposed.link))
    }
}
